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
from common.failure import StopTogether, job, stopping_together
from common.files import write_json
from common.flags import inert
from common.hub import ModelSource
from common.messages import Stop, require, say, warn
from common.model import Model, Pack, Teacher, compute_dtype, export_model
from common.run import checkpoint, claim, directory, guards, results, signals, state
from common.run.guards import Watch, WeightWatch
from common.run.logs import Logs
from common.run.memory_check import check_memory
from common.run.saving import Saver


class UserCode(Protocol):
    """GRPO's rewards, with the tools, environment or agent behind them."""

    files: list[Path]
    fingerprints: dict[str, str]
    worst: dict[str, dict[str, float]]


class Run:
    """Claims a run directory for a new run, or for the same run again. Every rank makes one; rank 0 writes.

    A run is the same if its flags, code, data, model, `reference` and `rewards` are, and any other `inputs`. Those are
    fingerprints, and a flag that has one under its name is compared by it. With the `rates` of all steps, a run can be
    extended. `args` must have run_dir, wandb_project, save_every and keep_checkpoints. It also reads init_from,
    on_edit, eval_only, eval_from, stop_at, keep_best, log_to and profile, where `args` has them.
    """

    def __init__(
        self,
        script: str,
        args: Any,
        data: Data,
        steps: int,
        inputs: dict[str, Any] | None = None,
        *,
        work: records.Workload | None = None,
        rates: Sequence[float] = (),
        reference: ModelSource | None = None,
        rewards: UserCode | None = None,
    ) -> None:
        for name in ("run_dir", "wandb_project", "save_every", "keep_checkpoints"):
            require(hasattr(args, name), f"Run reads the flag {name}, which this script lacks. Put it back in Args.")
        self._splits_groups = bool(work and work.every_turn)
        self._data, self._eval_only = data, getattr(args, "eval_only", False)
        require(
            len(data.eval) or not self._eval_only, "--eval-only needs rows: pass --eval-data, or raise --eval-size."
        )
        if rates or not steps:
            guards.check_schedule(rates, getattr(args, "warmup_steps", 0))
        self._steps, self._peak_rate = 0 if self._eval_only else steps, max(rates, default=math.inf)
        self._best = results.Best(args.keep_best) if getattr(args, "keep_best", None) else None
        require(len(data.eval) or not self._best, "--keep-best needs rows: pass --eval-data, or raise --eval-size.")

        self._eval_from = 0 if self._eval_only else getattr(args, "eval_from", 0)
        self._target = results.Target(args.stop_at) if getattr(args, "stop_at", None) and not self._eval_only else None
        require(len(data.eval) or not self._target, "--stop-at needs rows: pass --eval-data, or raise --eval-size.")
        inert.report(args, evaluates=len(data.eval) > 0, steps=steps)
        dtype = compute_dtype(getattr(args, "precision", "auto"))
        self._peak_flops = utilisation.peak_flops(dtype)
        known = {"model": data.chat.source.fingerprint, "precision": str(dtype)}
        known |= {"ref_model": reference.fingerprint} if reference else {}
        known |= rewards.fingerprints if rewards else {}
        self._config = claim.describe(
            Path(script), args, data, known | (inputs or {}), rewards.files if rewards else ()
        )
        self._config |= {"steps": self._steps, "step-samples": work and work.step_samples}
        self._claim = claim.Claim(Path(script), self._config, data, rates)
        self.dir: Path = self._claim.folder
        self.finished: bool = self._claim.finished
        """Whether this run had already ended. The script then has nothing to do."""
        if self.finished:
            early = self._claim.before.get("stopped-at")
            reason = "" if early is None else f": it reached --stop-at in step {early:,}"
            say(f"This run is already finished{reason}. Its model is {self.dir / 'model'}")
            return
        self.start_step = self._saved = checkpoint.step_of(self._claim.checkpoint) if self._claim.checkpoint else 0
        self._stored_state = state.load(self._claim.checkpoint)
        self.state: dict[str, Any] = dict(self._stored_state)
        """A fork's own numbers, lists and tensors. Every checkpoint holds them, and a resumed run has them back."""
        self._saved_state = ""  # its fingerprint
        self._state_after: tuple[int, dict[str, Any]] = 0, {}  # the last step that has ended, and a copy from then
        self._by_row: dict[str, Any] = {}
        self._model: Model | None = None
        self._optimizers: Sequence[Optimizer] = ()
        self._stepped: set[Optimizer] = set()
        self._updated_since_log = False
        self._watches: Sequence[Watch] = ()
        self._rewards = rewards
        self._worst_rewards: dict[str, Any] = {}  # as of the last log, since a later step may have begun by the save

    @property
    def history(self) -> list[dict[str, Any]]:
        """All that was logged so far, one record a step, on every rank. It is read when first asked for."""
        return self._logs.history

    def begin(
        self,
        model: Model,
        optimizers: Sequence[Optimizer],
        costliest: Pack,
        watches: Sequence[Watch] | None = None,
        kernels: dict[str, Any] | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        """Check that the `costliest` pack fits beside the optimizers' state, then load the checkpoint, if there is one.

        From here on, `save` stores the model and these optimizers, and `log` shows each step to the `watches`. By
        default there is one, which stops a run whose weights do not move. A `teacher` takes part in the check.
        """
        require(model.stage == "checked", "Call load_weights and then self_check on the model before `run.begin`.")
        owned = {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        for name in (name for name, p in model.named_parameters() if p.requires_grad and p not in owned):
            raise Stop(f"{name} is in none of the optimizers that `run.begin` got. Pass them all, or freeze it.")
        kernels, own_checkpoint, self._model = model.describe() | (kernels or {}), self._claim.checkpoint, model
        if self._eval_only:
            checkpoint.restore(self._claim.init_from, model)
            return self._commit(kernels)
        self._optimizers, self._watches = (
            optimizers,
            [WeightWatch(model, self._peak_rate)] if watches is None else watches,
        )
        guards.warn_of_filler(model, self._config["step-samples"])
        check_memory(model, optimizers, costliest, teacher)
        model.keep_gathered_if_roomy()
        model.stage = "training"
        distributed.from_rank_0(lambda: directory.clear_exports(self.dir, self._claim.before, self._config))
        self._catch_up_on_best()
        checkpoint.restore(own_checkpoint or self._claim.init_from, model, *optimizers)
        self.state.update(self._stored_state)  # over any starting values that the script has set since
        kernels["pack_tokens"] = model.pack_tokens
        self._commit(kernels | {"weights": "gathered once a step" if model.keeps_gathered else None})
        kept = self._config.get("kept-checkpoints", ())
        self._saver = Saver(self.dir / "checkpoints", self._config["keep_checkpoints"], kept)
        job.rescue, job.finish_saving = self._rescue, self._saver.wait
        stored = checkpoint.watches(own_checkpoint) if own_checkpoint else {}
        if self._rewards:
            self._worst_rewards = stored.get("worst rewards", {})
            self._rewards.worst |= self._worst_rewards
        for watch in self._watches:
            if isinstance(watch, WeightWatch) and self._claim.init_from:
                watch.start_here()
            watch.state = stored.get(_name(watch), watch.state)
            for record in self.history if own_checkpoint and watch.state and _name(watch) not in stored else ():
                watch.see(record)

    def steps(self, prefetch: Order | None = None) -> Iterator[int]:
        """The steps still to do, counted from 1, under a progress bar. A signal or --stop-at ends them early.

        Given the order of the training rows, each step's packs are planned during the step before.
        """
        require(self._model, "Call `run.begin` before `run.steps`, or nothing is resumed.")
        assert self._model
        with (
            signals.deferred(),
            register_optimizer_step_pre_hook(self._note_update),
            register_optimizer_step_post_hook(lambda optimizer, *_: utilisation.note_work(optimizer, False)),
            utilisation.watching_the_device(),
            self._logs.progress_bar() as bar,
        ):
            self._logs.track()
            for step in range(self.start_step + 1, self._steps + 1):
                if self._is_at_its_target():
                    break
                self._step_began = utilisation.read()
                if prefetch and step < self._steps:
                    self._model.prefetch(self._data.train.groups(prefetch.rows(step + 1)), self._splits_groups)
                memory.now.phase = f"step {step}"
                with self._profiled(step):
                    yield step
                bar.update()
                self._refuse_unknown_optimizers()
                has_changed = state.fingerprint(self.state) != self._saved_state
                stopping = distributed.any_rank(job.signalled_at is not None)
                if distributed.any_rank(has_changed) if self._saved == step else stopping:
                    self.save(step)  # perhaps again, if the script changed `state` after it saved
                self._state_after = step, copy.deepcopy(self.state)
                self._logs.track()
                self._saver.raise_if_failed()
                if stopping:
                    self._saver.wait()
                    raise StopTogether(f"Stopped by a signal after step {step}, which is saved.")
            if not self._eval_only:
                self._saver.wait()

    def is_due(self, step: int, every: int) -> bool:
        return every > 0 and step % every == 0

    def evaluation_is_due(self, step: int, every: int) -> bool:
        """At --eval-from, and from then on at `every` and after the last step, unless the step has one logged."""
        require(self._model, "Call `run.begin` before the first evaluation, or nothing is resumed.")
        done = self._logs.last.get("step") == step and "eval/count" in self._logs.last
        is_due = step >= self._eval_from and (step in (self._eval_from, self._steps) or self.is_due(step, every))
        return len(self._data.eval) > 0 and is_due and not done

    def evaluation(self, measure: Callable[[slice], dict[str, float]], by_row: dict[str, Tensor]) -> dict[str, float]:
        """The metrics to log, given those of any run of evaluation rows. `by_row` has values whose mean is a metric."""
        self._by_row = results.by_row(self._data.eval, self._data.chat, by_row) if distributed.rank() == 0 else {}
        count = len(self._data.eval)
        return self._data.eval.together_and_apart(lambda rows: measure(rows) | {"eval/count": len(range(count)[rows])})

    def perf(self, groups: Sequence[Group]) -> dict[str, float]:
        """Speed since this step began, over all ranks or of the worst. A prompt's tokens count once."""
        tokens = sum(map(count_tokens, groups))
        if distributed.device().type == "cuda":
            torch.cuda.synchronize()
        seconds, idle_seconds, flops = (
            now - then for now, then in zip(utilisation.read(), self._step_began, strict=True)
        )
        by_rank = torch.zeros(distributed.world(), 3, dtype=torch.float64)
        by_rank[distributed.rank()] = torch.tensor([memory.peak_gib(), idle_seconds / seconds, flops / seconds])
        peak_gib, host_share, rate = distributed.sum_over_ranks(by_rank).T
        metrics = {"step_seconds": seconds, "tokens_per_second": tokens / seconds}
        metrics |= {"peak_memory_gib": peak_gib.max().item(), "host_share": host_share.max().item()}
        metrics |= {"mfu": rate.mean().item() / self._peak_flops} if self._peak_flops else {}
        return {f"perf/{name}": value for name, value in metrics.items()}

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        """Write a step's one line of metrics.jsonl, or add to it. The watches see the first call."""
        require(self._model, "Call `run.begin` before `run.log`.")
        record = {"step": step} | {name: v.item() if isinstance(v, Tensor) else v for name, v in metrics.items()}
        for name, value in record.items():
            require(
                not name.startswith("eval/") or not isinstance(value, float) or math.isfinite(value),
                f"Step {step}: {name} is non-finite ({value}). The likely cause is that training diverged. Lower --lr.",
            )
        is_new, self._updated_since_log = self._logs.add(record), False
        if self._best and "eval/count" in record and not self._eval_only:  # first, so that no kill can skip it
            with stopping_together():
                is_best = distributed.rank() == 0 and self._best.is_beaten_by(record, self.dir / "best")
            if distributed.gather(is_best)[0]:
                self._export(self._data.chat, "best", self._logs.last)
        if self._by_row:
            write_json(self.dir / "evaluation.json", {"step": step} | self._by_row)
            self._by_row = {}
        self._logs.write(record)
        if self._rewards:
            self._worst_rewards = copy.deepcopy(self._rewards.worst)
        for watch in self._watches if step and is_new else ():
            for name in watch.metrics:
                require(name in record, f"Step {step} logs no {name}. Tell {type(watch).__name__} its new name.")
            watch.see(record)
            watch.judge(step)

    def log_episodes(self, step: int, lines: list[dict[str, Any]], evaluation: bool = False) -> None:
        """Add to rollouts.jsonl."""
        start = {"step": step} | ({"eval": True} if evaluation else {})
        self._logs.write_episodes([start | line for line in lines])

    def save(self, step: int) -> None:
        """Checkpoint `step` once it is logged. It is written while the next steps run. Every rank must call this."""
        require(
            self._model and self._logs.last.get("step") == step,
            f"Step {step} is saved before it is logged. Call `run.log` first.",
        )
        self._refuse_unknown_optimizers()
        self._logs.flush()
        ended, state_then = self._state_after
        own = state_then if ended == step else self.state  # a later step may have begun
        tensors = checkpoint.live_tensors(self._model, self._optimizers)
        watches = {_name(watch): watch.state for watch in self._watches}
        watches |= {"worst rewards": self._worst_rewards} if self._rewards else {}
        may_go_on = step < self._steps and job.signalled_at is None
        self._saver.save(step, tensors, watches, state.serialised(own), may_go_on)
        self._saved, self._saved_state = step, state.fingerprint(own)

    def finish(self, chat: Chat) -> None:
        """The watches' last check, a last checkpoint, then the export, with `chat`'s template."""
        require(self._model, "Call `run.begin` before `run.finish`.")
        if not self._eval_only:
            step = self._logs.last.get("step", self.start_step)
            if self._is_at_its_target():
                self._note_the_early_end(step)
            with signals.deferred():
                for watch in self._watches if step or not self._target else ():
                    watch.judge(step, finished=True)
                if self._config["save_every"] and self._saved != step:
                    self.save(step)
                self._saver.wait()
            self._export(chat, "model", self._logs.last | {"step": step})
        self._logs.close()
        self._claim.release()
        say(f"Done. The results are in {self.dir}" if self._eval_only else f"Done. The model is {self.dir / 'model'}")

    def _is_at_its_target(self) -> bool:
        return self._target is not None and self._target.is_met_by(self._logs.last)

    def _note_the_early_end(self, step: int) -> None:
        assert self._target
        metric, self._config["stopped-at"] = self._target.metric, step
        distributed.from_rank_0(lambda: write_json(self.dir / "config.json", self._config))
        say(f"Step {step}: {metric} is {self._logs.last[metric]:.4g}, which reaches --stop-at {self._target.value:g}.")
        if not step:
            warn("The starting model reaches --stop-at already, so nothing was trained.")

    def _commit(self, kernels: dict[str, Any]) -> None:
        """The run is now sure to go on from its checkpoint, so what an earlier start left after that may go."""
        self._config["kernels"] = kernels
        self._logs = Logs(self.dir, self._config, self.start_step)
        distributed.from_rank_0(self._claim.commit)
        shown = {name: ", ".join(value) if isinstance(value, list) else value for name, value in kernels.items()}
        say("kernels: " + "; ".join(f"{name} {value}" for name, value in shown.items() if value))
        resumed = f", resuming after step {self.start_step}" if self.start_step else ""
        say(f"run: {self._steps:,} steps on {distributed.world()} rank(s), in {self.dir}{resumed}")
        self._logs.start_trackers()
        job.last_words = lambda: self._logs.close(failed=True)

    def _catch_up_on_best(self) -> None:
        """--keep-best may be new to this run. The starting model and the checkpoints can still be had."""
        if not (self._best and self.start_step):
            return
        root = self.dir / "checkpoints"
        with stopping_together():
            steps = {*map(checkpoint.step_of, checkpoint.listed(root)), *([] if self._config.get("init_from") else [0])}
            logged = records.read_forwards(self.dir / "metrics.jsonl") if distributed.rank() == 0 else ()
            available = [line for line in logged if line["step"] in steps and line["step"] <= self.start_step]
            ranked = self._best.ranked(available, self.dir / "best")
        for record in distributed.gather(ranked)[0]:
            folder = root / f"step-{record['step']}" if record["step"] else None
            if not (folder and checkpoint.damage(folder)):
                checkpoint.restore(folder, self._model)
                return self._export(self._data.chat, "best", record)

    def _export(self, chat: Chat, name: str, record: dict[str, Any]) -> None:
        assert self._model
        source = self._model.source
        card = results.model_card(self._config, source, self._model.kind, len(self._data.train), record)
        export_model(self._model, chat, self.dir / name, results.export_note(self._config, source, record), card)

    def _profiled(self, step: int) -> AbstractContextManager[object]:
        """The second step that is taken, since the first warms up."""
        if not self._config.get("profile") or distributed.rank() or step != min(self.start_step + 2, self._steps):
            return nullcontext()
        return torch.profiler.profile(
            on_trace_ready=lambda done: done.export_chrome_trace(str(self.dir / "profile.json"))
        )

    def _refuse_unknown_optimizers(self) -> None:
        names = ", ".join(sorted(type(optimizer).__name__ for optimizer in self._stepped.difference(self._optimizers)))
        require(not names, f"{names} takes steps, but is left out of checkpoints. Pass every optimizer to `run.begin`.")

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        utilisation.note_work(optimizer, True)
        self._stepped.add(optimizer)
        self._updated_since_log = True

    def _rescue(self) -> str:
        """Save the last step that was logged, if the weights are still that step's."""
        step = self._logs.last.get("step", 0)
        with signals.deferred():
            if step > self._saved and not self._updated_since_log:
                self.save(step)
            self._saver.wait()
        return f"\nThe same command resumes after step {self._saved}, which is saved." if self._saved else ""


def _name(watch: Watch) -> str:
    return " ".join([type(watch).__name__, *watch.metrics])
