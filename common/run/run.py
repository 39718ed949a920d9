"""A run as a script sees it: begin, step, log, save and finish."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from common import distributed, memory, records
from common.data import Chat, Data, Group, Order
from common.data.groups import count_tokens
from common.distributed import utilisation
from common.failure import StopTogether, job, release_interactive_run, stopping_together
from common.files import write_json
from common.flags import RunFlags, inert
from common.hub import ModelSource, parse_image_args
from common.messages import Stop, require, say
from common.model import Model, Pack, Teacher, compute_dtype, export_model
from common.records import Record, Workload
from common.run import checkpoint, claim, directory, guards, results, signals, state, token_rows
from common.run.logs import Logs
from common.run.memory_check import check_memory
from common.run.model_card import model_card
from common.run.saving import Saver
from common.run.watches import Watch, WeightWatch


class UserCode(Protocol):
    """GRPO's rewards, with the tools, environment or agent behind them."""

    files: list[Path]
    fingerprints: dict[str, str]


class Run:
    """Claims a run directory for a new run, or for the same run again. Every rank makes one; rank 0 writes.

    A run is the same if its flags, code, data, model, `reference`, `rewards` and `inputs` are. `inputs` maps names to
    fingerprints of anything else that fixes the result. A flag that is named there is compared by its fingerprint, not
    by its value. A run can be extended only if it is given `rates`, the learning rate of every step.
    """

    def __init__(
        self,
        script: str,
        args: RunFlags,
        data: Data,
        steps: int,
        inputs: dict[str, Any] | None = None,
        *,
        work: Workload | None = None,
        rates: Sequence[float] = (),
        reference: ModelSource | None = None,
        rewards: UserCode | None = None,
    ) -> None:
        release_interactive_run()
        self._data = data
        self._splits_groups = bool(work and work.every_turn)
        self._set_schedule(args, steps, rates)
        self._set_goals(args)
        inert.report(args, evaluates=len(data.eval) > 0, steps=steps)
        dtype = compute_dtype(args.precision)
        self._peak_flops = utilisation.peak_flops(dtype)

        require(
            data.chat.source.image_args == parse_image_args(vars(args).get("image_args", "{}")),
            f"{Path(script).name} would ignore --image-args. Pass `image_args=args.image_args` to its ModelSource.",
        )
        fingerprints = _fingerprints(data.chat.source, dtype, reference, rewards) | (inputs or {})
        self._config = claim.describe(Path(script), args, data, fingerprints, rewards.files if rewards else ())
        self._config["steps"] = self._steps
        self._config["step-samples"] = work.step_samples if work else None
        self._claim = claim.Claim(Path(script), self._config, data, rates)
        self.dir: Path = self._claim.folder
        self.finished: bool = self._claim.finished
        """Whether this run had already ended. The script then has nothing to do."""
        if self.finished:
            self._say_already_finished()
            return

        self._choose_token_rows(work)
        self.start_step = checkpoint.step_of(self._claim.checkpoint) if self._claim.checkpoint else 0
        self._stored_state = state.load(self._claim.checkpoint)
        self.state: dict[str, Any] = dict(self._stored_state)
        """A script's own numbers, lists and tensors. Every checkpoint holds them, and a resumed run has them back."""

        # `begin` sets these.
        self._model: Model | None = None
        self._optimizers: Sequence[Optimizer] = ()
        self._watches: Sequence[Watch] = ()

        # These change from step to step. A step has ended once the script's loop has asked for the next.
        self._saved_step = self.start_step
        self._saved_state_fingerprint = ""
        self._ended_step = 0
        self._state_after_ended_step: dict[str, Any] = {}
        self._stepped_optimizers: set[Optimizer] = set()
        self._updated_since_log = False
        self._row_results: dict[str, Any] = {}  # for evaluation.json, from `evaluation` until `log`

    def _set_schedule(self, args: RunFlags, steps: int, rates: Sequence[float]) -> None:
        self._eval_only = args.eval_only
        if args.eval_only:
            self._require_eval_rows("--eval-only")
        if rates or not steps:  # a script need not pass `rates`, but a run of zero steps is refused even then
            guards.check_schedule(rates, args.warmup_steps)
        self._steps = 0 if args.eval_only else steps
        self._eval_from = 0 if args.eval_only else args.eval_from
        self._peak_lr = max(rates, default=math.inf)

    def _set_goals(self, args: RunFlags) -> None:
        self._best: results.Best | None = None
        if args.keep_best:
            self._best = results.Best(args.keep_best, vars(args))
            self._require_eval_rows("--keep-best")
        self._target: results.Target | None = None
        if args.stop_at and not args.eval_only:
            self._target = results.Target(args.stop_at, vars(args))
            self._require_eval_rows("--stop-at")

    def _require_eval_rows(self, flag: str) -> None:
        require(len(self._data.eval), f"{flag} needs rows: pass --eval-data, or raise --eval-size.")

    def _say_already_finished(self) -> None:
        stopped_at = self._claim.before.get("stopped-at")
        reason = "" if stopped_at is None else f": it reached --stop-at in step {stopped_at:,}"
        say(f"This run is already finished{reason}. Its model is {self.dir / 'model'}")

    def _choose_token_rows(self, work: Workload | None) -> None:
        """Choose the tokens whose rows of the embedding and the head a LoRA run trains."""
        chat = self._data.chat
        chat.source.trained_ids = token_rows.choose(chat, self._claim, work)
        self._config["trained-token-rows"] = chat.source.trained_ids
        if chat.source.trained_ids and self._config.get("lora_rank") and not chat.scoring:
            token_rows.announce(chat, work)

    # Beginning

    def begin(
        self,
        model: Model,
        optimizers: Sequence[Optimizer],
        costliest: Pack,
        watches: Sequence[Watch] | None = None,
        kernels: dict[str, Any] | None = None,
        teacher: Teacher | None = None,
        critic: Model | None = None,
    ) -> None:
        """Check that the `costliest` pack fits beside the optimizers' state, then load the checkpoint, if there is one.

        From here on, `save` stores the model and these optimizers, and `log` shows each step's metrics to the
        `watches`, which are guards that may stop the run. The default watch stops a run whose weights do not move.
        A `teacher` or `critic` runs in the memory check too. `kernels` adds to the kernels that the run reports.
        """
        require(model.stage == "checked", "Call load_weights and then self_check on the model before `run.begin`.")
        _require_an_optimizer_for_each_weight(model, optimizers)
        self._model = model
        kernels = model.describe() | (kernels or {})
        if self._eval_only:
            checkpoint.restore(self._claim.init_from, model)
            self._commit(kernels)
            return

        self._optimizers = optimizers
        self._watches = [WeightWatch(model, self._peak_lr)] if watches is None else watches
        guards.warn_of_filler(model, self._config["step-samples"])
        if critic and critic.route.layout == model.route.layout:
            critic.pack_size = model.pack_size
        check_memory(model, optimizers, costliest, teacher, critic)
        model.keep_gathered_if_roomy()
        model.stage = "training"

        self._bring_exports_up_to_date()  # this may load older checkpoints, so it goes before the restore
        checkpoint.restore(self._claim.checkpoint or self._claim.init_from, model, *optimizers)
        self.state.update(self._stored_state)  # replaces starting values that the script set after making the `Run`

        kernels["pack_tokens"] = model.pack_tokens
        kernels["weights"] = "gathered once a step" if model.keeps_gathered else None
        self._commit(kernels)
        self._start_saver()
        self._restore_watches()

    def _bring_exports_up_to_date(self) -> None:
        """Clear away stale exports, and catch --keep-best and --stop-at up with the steps that were logged earlier."""
        distributed.from_rank_0(lambda: directory.clear_exports(self.dir, self._claim.before, self._config))
        if self.start_step and (self._best or self._target):
            self._note_lowest_reward(distributed.from_rank_0(self._lowest_logged_reward))
        if self.start_step and self._best:
            self._export_best_of_earlier_steps(self._best)

    def _logged_before_this_start(self) -> Iterator[Record]:
        for record in records.read_forwards(self.dir / records.METRICS_FILE):
            if record["step"] <= self.start_step:
                yield record

    def _lowest_logged_reward(self) -> float:
        return min((records.lowest_reward(record, "eval") for record in self._logged_before_this_start()), default=0)

    def _export_best_of_earlier_steps(self, best: results.Best) -> None:
        """Export the best earlier step whose weights can still be had, if it beats best/, as for a new --keep-best."""
        root = self.dir / "checkpoints"
        with stopping_together():
            available_steps = {checkpoint.step_of(folder) for folder in checkpoint.listed(root)}
            if not self._config["init_from"]:
                available_steps.add(0)  # the model still has its starting weights
            candidates = []
            if distributed.rank() == 0:
                candidates = [line for line in self._logged_before_this_start() if line["step"] in available_steps]
            ranked = best.ranked(candidates, self.dir / "best")
        for record in distributed.gather(ranked)[0]:  # rank 0's list, best first
            folder = root / f"step-{record['step']}" if record["step"] else None
            if folder and checkpoint.damage(folder):
                continue
            checkpoint.restore(folder, self._model)
            self._export(self._data.chat, "best", record)
            return

    def _commit(self, kernels: dict[str, Any]) -> None:
        """Open the logs and write the config. The run is now sure to start, so logs past its checkpoint are cut."""
        self._config["kernels"] = kernels
        self._logs = Logs(self.dir, self._config, self.start_step)
        distributed.from_rank_0(self._claim.commit)
        say(f"kernels: {_describe_kernels(kernels)}")
        resumed = f", resuming after step {self.start_step}" if self.start_step else ""
        say(f"run: {self._steps:,} steps on {distributed.world()} rank(s), in {self.dir}{resumed}")
        self._logs.start_trackers()
        job.close_trackers = lambda: self._logs.close(failed=True)

    def _start_saver(self) -> None:
        spared_steps = self._config.get("kept-checkpoints", ())
        self._saver = Saver(self.dir / "checkpoints", self._config["keep_checkpoints"], spared_steps)
        job.save_before_exit = self._save_before_exit
        job.finish_saving = self._saver.wait

    def _restore_watches(self) -> None:
        """Give each watch its state from the checkpoint. A watch that has none there sees the logged steps again."""
        resumed_from = self._claim.checkpoint
        stored_states = checkpoint.watch_states(resumed_from) if resumed_from else {}
        for watch in self._watches:
            if isinstance(watch, WeightWatch) and self._claim.init_from:
                watch.reset_starting_weights()
            if _watch_name(watch) in stored_states:
                watch.state = stored_states[_watch_name(watch)]
            elif resumed_from and watch.state:
                for record in self.history:
                    watch.see(record)

    # Stepping

    def steps(self, prefetch: Order | None = None) -> Iterator[int]:
        """The steps still to do, counted from 1. A signal or --stop-at ends them early.

        Given the order of the training rows, each step's packs are planned during the step before.
        """
        require(self._model, "Call `run.begin` before `run.steps`, or nothing is resumed.")
        assert self._model
        signals.defer()  # until `finish` has written the model
        with (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
            utilisation.polling_the_device(),
            self._logs.progress_bar() as bar,
        ):
            self._logs.send_to_trackers()
            for step in range(self.start_step + 1, self._steps + 1):
                if self._has_reached_target():
                    break
                self._counters_at_step_start = utilisation.read()
                if prefetch and step < self._steps:
                    self._model.prefetch(self._data.train.groups(prefetch.rows(step + 1)), self._splits_groups)
                memory.now.phase = f"step {step}"
                with self._profiler(step):
                    yield step
                bar.update()
                self._end_step(step)
            if not self._eval_only:
                self._saver.wait()

    def _end_step(self, step: int) -> None:
        """Save after a signal, or again if `state` has changed since this step was saved. A signal stops the run."""
        self._refuse_unknown_optimizers()
        state_has_changed = state.fingerprint(self.state) != self._saved_state_fingerprint
        is_signalled = distributed.any_rank(job.signalled_at is not None)
        if self._saved_step == step:
            if distributed.any_rank(state_has_changed):  # the script changed `state` after it saved
                self.save(step)
        elif is_signalled:
            self.save(step)
        self._state_after_ended_step = copy.deepcopy(self.state)
        self._ended_step = step
        self._logs.send_to_trackers()
        self._saver.raise_if_failed()
        if is_signalled:
            self._saver.wait()
            raise StopTogether(f"Stopped by a signal after step {step}, which is saved.")

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        utilisation.note_work(optimizer, True)
        self._stepped_optimizers.add(optimizer)
        self._updated_since_log = True

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        utilisation.note_work(optimizer, False)

    def _profiler(self, step: int) -> AbstractContextManager[object]:
        """With --profile, rank 0 profiles the second step of this start, since the first warms up."""
        profiled_step = min(self.start_step + 2, self._steps)
        is_profiled = self._config["profile"] and distributed.rank() == 0 and step == profiled_step
        if not is_profiled:
            return nullcontext()
        path = str(self.dir / "profile.json")
        return torch.profiler.profile(on_trace_ready=lambda profile: profile.export_chrome_trace(path))

    def is_due(self, step: int, every: int) -> bool:
        """Whether `step` is a multiple of `every`. With `every` at 0, no step is due."""
        return every > 0 and step % every == 0

    def perf(self, groups: Sequence[Group]) -> dict[str, float]:
        """The perf/ metrics since this step began. A prompt's tokens count once. Every rank must call this.

        Tokens and MFU cover all ranks. Peak memory and `host_share`, the share of the time in which the device was
        idle, are those of the worst rank.
        """
        tokens = sum(map(count_tokens, groups))
        if distributed.device().type == "cuda":
            torch.cuda.synchronize()
        counters = zip(utilisation.read(), self._counters_at_step_start, strict=True)
        seconds, idle_seconds, flops, tokens_on_rank = [now - at_start for now, at_start in counters]
        # Each rank fills in one row, so the sum over ranks gathers the rows.
        by_rank = torch.zeros(distributed.world(), 4, dtype=torch.float64)
        row = [memory.peak_gib(), idle_seconds / seconds, flops / seconds, tokens_on_rank]
        by_rank[distributed.rank()] = torch.tensor(row, dtype=torch.float64)
        peak_gib, host_share, flops_per_second, computed_tokens = distributed.sum_over_ranks(by_rank).T  # each (ranks,)
        metrics = {
            "perf/step_seconds": seconds,
            "perf/tokens_per_second": tokens / seconds,
            "perf/computed_tokens": int(computed_tokens.sum()),
            "perf/peak_memory_gib": peak_gib.max().item(),
            "perf/host_share": host_share.max().item(),
        }
        if self._peak_flops:
            metrics["perf/mfu"] = flops_per_second.mean().item() / self._peak_flops
        return metrics

    # Evaluating and logging

    def evaluation_is_due(self, step: int, every: int) -> bool:
        """Whether to evaluate: at --eval-from, multiples of `every` and the last step, but never twice in a step."""
        require(self._model, "Call `run.begin` before the first evaluation, or nothing is resumed.")
        if not len(self._data.eval) or step < self._eval_from:
            return False
        is_already_evaluated = self._logs.last.get("step") == step and "eval/count" in self._logs.last
        if is_already_evaluated:
            return False
        return step in (self._eval_from, self._steps) or self.is_due(step, every)

    def evaluation(self, measure: Callable[[slice], dict[str, float]], by_row: dict[str, Tensor]) -> dict[str, float]:
        """The metrics to log, for all evaluation rows and for each source.

        `measure` gives the metrics of a slice of the rows. `by_row` maps a metric to its (rows,) values, which go
        into evaluation.json.
        """
        eval_rows = self._data.eval
        if distributed.rank() == 0:
            self._row_results = results.row_results(eval_rows, self._data.chat, by_row)

        def measure_and_count(rows: slice) -> dict[str, float]:
            row_numbers = range(len(eval_rows))[rows]
            return measure(rows) | {"eval/count": len(row_numbers)}

        return eval_rows.together_and_apart(measure_and_count)

    @property
    def history(self) -> list[Record]:
        """All that was logged so far, one record a step, on every rank. It is read when first asked for."""
        return self._logs.history

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        """Write a step's one line of metrics.jsonl, or add to it. Watches see only a step's first call."""
        require(self._model, "Call `run.begin` before `run.log`.")
        record: Record = {"step": step}
        for name, value in metrics.items():
            record[name] = value.item() if isinstance(value, Tensor) else value
        _require_finite_evaluation(step, record)
        is_evaluation = "eval/count" in record
        if is_evaluation:
            record = self._without_means_that_hide_failures(record)
            self._note_lowest_reward(records.lowest_reward(record, "eval"))

        is_new_step = self._logs.add(record)
        self._updated_since_log = False
        if is_evaluation and self._best and not self._eval_only:
            self._export_if_best(self._best, record)  # before the line is written, so that no kill can skip it
        if self._row_results:
            write_json(self.dir / "evaluation.json", {"step": step} | self._row_results)
            self._logs.keep_thumbnails(str(self._row_results["worst"]))
            self._row_results = {}
        self._logs.write(record)
        if step and is_new_step:
            self._show_to_watches(step, record)

    def log_episodes(self, step: int, lines: list[Record], evaluation: bool = False) -> None:
        """Add lines to rollouts.jsonl."""
        labels = {"step": step, "eval": True} if evaluation else {"step": step}
        self._logs.write_episodes([labels | line for line in lines])

    def _without_means_that_hide_failures(self, record: Record) -> Record:
        """Drop the mean rewards that score a failed episode as 0 while other episodes score below 0.

        Their per-row values are dropped from evaluation.json too. The mean of the finished episodes always stays.
        """
        lowest = records.lowest_reward(record, "eval")
        kept = {}
        for name, value in record.items():
            may_be_dropped = name.startswith("eval/") and not name.endswith("/finished_reward")
            if may_be_dropped and records.hides_failures(record, name, self._config, lowest):
                self._row_results.get("values", {}).pop(name, None)
            else:
                kept[name] = value
        return kept

    def _note_lowest_reward(self, reward: float) -> None:
        if self._best:
            self._best.see_reward(reward)
        if self._target:
            self._target.see_reward(reward)

    def _export_if_best(self, best: results.Best, record: Record) -> None:
        with stopping_together():
            is_best = distributed.rank() == 0 and best.is_beaten_by(record, self.dir / "best")
        if distributed.gather(is_best)[0]:
            self._export(self._data.chat, "best", self._logs.last)

    def _show_to_watches(self, step: int, record: Record) -> None:
        for watch in self._watches:
            for name in watch.metrics:
                require(name in record, f"Step {step} logs no {name}. Tell {type(watch).__name__} its new name.")
            watch.see(record)
            watch.judge(step)

    # Saving

    def save(self, step: int) -> None:
        """Checkpoint `step` once it is logged. It is written while the next steps run. Every rank must call this."""
        require(
            self._model and self._logs.last.get("step") == step,
            f"Step {step} is saved before it is logged. Call `run.log` first.",
        )
        self._refuse_unknown_optimizers()
        self._logs.flush()
        # If `step` has ended, the next may have begun and changed `state`, so the copy from its end is saved.
        run_state = self._state_after_ended_step if self._ended_step == step else self.state
        tensors = checkpoint.live_tensors(self._model, self._optimizers)
        watch_states = {_watch_name(watch): watch.state for watch in self._watches}
        may_go_on = step < self._steps and job.signalled_at is None
        self._saver.save(step, tensors, watch_states, state.serialised(run_state), may_go_on)
        self._saved_step = step
        self._saved_state_fingerprint = state.fingerprint(run_state)

    def _refuse_unknown_optimizers(self) -> None:
        unknown = self._stepped_optimizers.difference(self._optimizers)
        names = ", ".join(sorted(type(optimizer).__name__ for optimizer in unknown))
        require(not names, f"{names} takes steps, but is left out of checkpoints. Pass every optimizer to `run.begin`.")

    def _save_before_exit(self) -> str:
        """Save the last logged step, if the weights are still that step's. Returns a line for the error message."""
        step = self._logs.last.get("step", 0)
        signals.defer()
        if step > self._saved_step and not self._updated_since_log:
            self.save(step)
        self._saver.wait()
        if not self._saved_step:
            return ""
        return f"\nThe same command resumes after step {self._saved_step}, which is saved."

    # Finishing

    def finish(self, chat: Chat) -> None:
        """Run the watches' last check, save a last checkpoint, and export the model with `chat`'s template."""
        require(self._model, "Call `run.begin` before `run.finish`.")
        signals.defer()
        step = self._logs.last.get("step", self.start_step)
        if self._has_reached_target():
            self._note_early_stop(step)
        for watch in self._watches:
            watch.judge(step, finished=True)
        self._config["passed-checks"] = True
        distributed.from_rank_0(lambda: write_json(self.dir / "config.json", self._config))
        if not self._eval_only:
            if self._config["save_every"] and self._saved_step != step:
                self.save(step)
            self._saver.wait()
            self._export(chat, "model", self._logs.last | {"step": step}, between_writes=_stop_export_if_signalled)
        signals.stop_deferring()
        self._logs.close()
        self._claim.release()
        release_interactive_run()
        say(f"Done. The results are in {self.dir}" if self._eval_only else f"Done. The model is {self.dir / 'model'}")

    def _has_reached_target(self) -> bool:
        return self._target is not None and self._target.is_met_by(self._logs.last)

    def _note_early_stop(self, step: int) -> None:
        assert self._target
        metric = self._target.metric
        reached = f"{metric} is {self._logs.last[metric]:.4g}, which reaches --stop-at {self._target.value:g}"
        require(
            step, f"Before step 1, {reached}. So nothing was trained, and no model was written. Set a harder target."
        )
        say(f"Step {step}: {reached}.")
        self._config["stopped-at"] = step

    def _export(self, chat: Chat, name: str, record: Record, between_writes: Callable[[], None] | None = None) -> None:
        """Export the present weights to the folder `name`. `record` has the metrics of their step."""
        assert self._model
        source = self._model.source
        card = model_card(self._config, source, self._model.kind, len(self._data.train), record)
        note = results.export_note(self._config, source, record)
        export_model(self._model, chat, self.dir / name, note, card, between_writes)


def _fingerprints(
    model: ModelSource, dtype: torch.dtype, reference: ModelSource | None, rewards: UserCode | None
) -> dict[str, str]:
    """The fingerprints of a run's models and rewards, each under the name of its flag."""
    fingerprints = {"model": model.fingerprint, "precision": str(dtype)}
    if reference:
        fingerprints["ref_model"] = reference.fingerprint
    if rewards:
        fingerprints |= rewards.fingerprints
    return fingerprints


def _require_an_optimizer_for_each_weight(model: Model, optimizers: Sequence[Optimizer]) -> None:
    optimized: set[Tensor] = set()
    for optimizer in optimizers:
        optimized.update(checkpoint.trained_parameters(optimizer))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in optimized:
            raise Stop(f"{name} is in none of the optimizers that `run.begin` got. Pass them all, or freeze it.")


def _require_finite_evaluation(step: int, record: Record) -> None:
    for name, value in record.items():
        if name.startswith("eval/") and isinstance(value, float) and not math.isfinite(value):
            raise Stop(
                f"Step {step}: {name} is non-finite ({value}). The likely cause is that training diverged. Lower --lr."
            )


def _stop_export_if_signalled() -> None:
    """Give up the export, which may outlast the grace period after a signal. The error handler saves a checkpoint."""
    if distributed.any_rank(job.signalled_at is not None):
        raise StopTogether("Stopped by a signal before the model was exported.")


def _describe_kernels(kernels: dict[str, Any]) -> str:
    parts = []
    for name, value in kernels.items():
        shown = ", ".join(value) if isinstance(value, list) else value
        if shown:
            parts.append(f"{name} {shown}")
    return "; ".join(parts)


def _watch_name(watch: Watch) -> str:
    """The key of a watch's state in a checkpoint."""
    return " ".join([type(watch).__name__, *watch.metrics])
