"""A run from its first step to its model: resuming, logging, saving and signals."""

import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm import tqdm

from common import distributed, memory, records
from common.data import Chat, Data, Group, Rows
from common.data.groups import count_tokens
from common.failure import StopTogether, job, stopping_together
from common.files import code_digest, sync, write_json
from common.flags import as_config
from common.kernels.cpu.hollow import Hollow
from common.messages import Stop, require, say, warn
from common.messages.credentials import hide_known, without_credentials
from common.model import Model, Pack, export_model
from common.run import checkpoint, directory, edits, results, signals
from common.run.guards import StallWatch, WeightWatch, warn_of_filler
from common.run.results import Best
from common.run.tracker import Tracker


class Run:
    """Claims a run directory for a new run, or for the same run again. Every rank makes one; rank 0 writes.

    `args` must have run_dir, wandb_project, save_every and keep_checkpoints. `inputs` are fingerprints of whatever else
    fixes the result; a flag that has one under its name is compared by it. `code` are the user's files besides the
    script. With the `rates` of all steps, a run can be extended. It also reads init_from, on_edit, eval_only,
    keep_best, log_to and profile, where `args` has them.
    """

    def __init__(
        self,
        script: str,
        args: Any,
        data: Data,
        steps: int,
        inputs: dict[str, Any],
        code: Sequence[Path] = (),
        work: records.Workload | None = None,
        rates: Sequence[float] = (),
    ) -> None:
        self._data, self._eval_only = data, getattr(args, "eval_only", False)
        require(
            len(data.eval) or not self._eval_only, "--eval-only needs rows: pass --eval-data, or raise --eval-size."
        )
        steps = 0 if self._eval_only else steps
        self._steps, self._writes = steps, distributed.rank() == 0
        for name in ("run_dir", "wandb_project", "save_every", "keep_checkpoints"):
            require(hasattr(args, name), f"Run reads the flag {name}, which this script lacks. Put it back in Args.")
        self._script = Path(script)
        self._config: dict[str, Any] = as_config(args) | edits.describe(self._script, code)
        self._config |= {
            "format": records.FORMAT,
            "script": self._script.name,
            "steps": steps,
            "step-samples": work and work.step_samples,
            "world_size": distributed.world(),
            "versions": directory.versions(),
            "inputs": inputs | _fingerprints(data.train, data.eval),
            "common-code": code_digest(),
            "chat-scoring": data.chat.scoring,
            "chat-arguments": without_credentials("", data.chat.arguments),
            "wandb_id": os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex(),
        }
        self._trackers: list[Tracker] = []
        self._episodes: list[dict[str, Any]] = []  # for the trackers
        self._by_row: dict[str, Any] = {}
        self._last: dict[str, Any] = {}
        self._unsent = self._updated_since_log = False
        self._evaluates = len(data.eval) > 0
        self._bar: Any = None
        self._state: tuple[Any, ...] = ()  # what a checkpoint holds: the model, then the optimizers
        self._stepped: set[Optimizer] = set()
        self._watches: Sequence[WeightWatch | StallWatch] = ()
        self._lock: BaseFileLock | None = None

        # Until the directory exists, only rank 0 looks: NFS would remember on the other nodes that it did not.
        if init_from := getattr(args, "init_from", None):
            start = distributed.from_rank_0(lambda: checkpoint.named(init_from))
            self._config["init-checkpoint"] = str(start.resolve())
            if content := distributed.from_rank_0(lambda: checkpoint.fingerprint(start)):
                self._config["inputs"]["init_from"] = content
        self.dir: Path = distributed.from_rank_0(lambda: directory.find(self._config, rates))
        self._best = Best(args.keep_best, self.dir / "best") if getattr(args, "keep_best", None) else None
        require(self._evaluates or not self._best, "--keep-best needs rows: pass --eval-data, or raise --eval-size.")
        self._init_from: Path | None = None
        if init_from and not distributed.from_rank_0(lambda: directory.stored_run(self.dir)):
            self._init_from = checkpoint.check_start(init_from, self._config)
        self._before, finished = distributed.from_rank_0(lambda: self._claim(rates))
        self.finished: bool = finished
        """Whether this run had already ended. The script then has nothing to do."""
        if self.finished:
            say(f"This run is already finished. Its model is {self.dir / 'model'}")
            return
        directory.await_visible(self.dir)
        self.checkpoint, self._damaged = checkpoint.latest(self.dir / "checkpoints")
        self.start_step = self._saved = checkpoint.step_of(self.checkpoint) if self.checkpoint else 0
        if self._before and not self.checkpoint:
            with stopping_together():
                if self._writes:
                    directory.refuse_to_start_again(self.dir, self._before)
        if init_from and not (self.checkpoint or self._init_from):  # later on, the other run may have removed it
            self._init_from = checkpoint.check_start(init_from, self._config)

    def _claim(self, rates: Sequence[float]) -> tuple[dict[str, Any], bool]:
        """Lock the directory. Returns the config of the run that it holds, if any, and whether that is finished."""
        folder, config, only_checks = self.dir, self._config, directory.Checked.instead
        self._lock = None if only_checks else directory.lock(folder)
        before = directory.stored_run(folder)
        if directory.must_restart(folder, before, config):
            before = {}
            if not only_checks:
                aside = directory.set_aside(folder.resolve(), f"{folder.resolve().name}.before-edit")
                say(f"The code has changed. The earlier run is now in {aside}, and this one starts again.")
                self._lock = directory.lock(folder.resolve())
        if before and "code-logic" not in before and before["inputs"]["data"] != config["inputs"]["data"]:
            in_full = _fingerprints(self._data.train.in_full(), self._data.eval.in_full())
            if all(before["inputs"].get(name, value) == value for name, value in in_full.items()):
                before["inputs"] |= _fingerprints(self._data.train, self._data.eval)
        if only_checks and config.get("precision") == "auto":  # the machine that asks may not be the one that trains
            config["inputs"].pop("precision", None)
        finished = bool(before) and directory.compare(folder, before, config, rates)
        if only_checks:
            raise directory.Checked(finished)
        if finished and self._lock:
            self._lock.release()
        elif before:
            directory.take_over(folder, before, config)
        elif not (folder / directory.LOGS[0]).exists():
            directory.record(folder, config, self._script, self._data)
        return before, finished

    def _commit(self, kernels: dict[str, Any]) -> None:
        """The run is now sure to go on from its checkpoint, so what an earlier start left after that may go."""
        self._config["kernels"] = kernels
        self._last, self._last_offset = distributed.from_rank_0(self._rewrite_directory)
        shown = {name: ", ".join(value) if isinstance(value, list) else value for name, value in kernels.items()}
        say("kernels: " + "; ".join(f"{name} {value}" for name, value in shown.items() if value))
        resumed = f", resuming after step {self.start_step}" if self.start_step else ""
        say(f"run: {self._steps:,} steps on {distributed.world()} rank(s), in {self.dir}{resumed}")
        names = ["wandb"] * bool(self._config.get("wandb_project")) + list(self._config.get("log_to", ()))
        self._trackers = [Tracker(name, self._config, self.dir, self.start_step) for name in names if self._writes]
        job.last_words = lambda: self._end_tracking(failed=True)

    def _rewrite_directory(self) -> tuple[dict[str, Any], int]:
        for leftover in self.dir.glob("checkpoints/.*.partial"):
            shutil.rmtree(leftover)
        for folder, problem in self._damaged.items():
            aside = directory.set_aside(folder, f"damaged-{folder.name}")
            warn(
                f"The checkpoint {folder} is damaged ({problem}). It is now {aside.name}; going back to the one before."
            )
        kept = directory.rewind(self.dir, self.start_step)
        directory.record(self.dir, self._config, self._script, self._data)
        return kept

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """All that was logged so far, one record a step, on every rank. It is read when first asked for."""
        logged = records.read_lines(self.dir / "metrics.jsonl")
        return [record for record in logged if record["step"] < self._last["step"]] + [self._last] if self._last else []

    def begin(
        self,
        model: Model,
        optimizers: Sequence[Optimizer],
        costliest: Pack,
        watches: Sequence[WeightWatch | StallWatch],
        kernels: dict[str, Any] | None = None,
    ) -> None:
        """Rehearse, then resume. The optimizers' state meets the costliest pack, so a run that survives has its memory.

        From here on, `save` stores the model and all these optimizers, and `log` shows each step to the `watches`.
        """
        require(model.stage == "checked", "Call load_weights and then self_check on the model before `run.begin`.")
        owned = {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        for name in (name for name, p in model.named_parameters() if p.requires_grad and p not in owned):
            raise Stop(f"{name} is in none of the optimizers that `run.begin` got. Pass them all, or freeze it.")
        kernels = model.describe() | (kernels or {})
        if self._eval_only:
            self._state = (model,)
            checkpoint.restore(self._init_from, model)
            return self._commit(kernels)
        warn_of_filler(model, self._config["step-samples"])
        with memory.phase("the memory rehearsal"), Hollow() if distributed.device().type == "cpu" else nullcontext():
            checkpoint.allocate_state(model, *optimizers)
            model(costliest).sum().backward()
        model.zero_grad(set_to_none=False)
        model.hold_if_roomy()
        model.stage, self._state, self._watches = "training", (model, *optimizers), watches
        distributed.from_rank_0(lambda: directory.clear_exports(self.dir, is_new_run=not self._before))
        self._catch_up_on_best()
        checkpoint.restore(self.checkpoint or self._init_from, *self._state)
        self._commit(kernels | {"weights": "gathered once a step" if model.holds_weights else None})
        for watch in watches if self._init_from else ():
            if isinstance(watch, WeightWatch):
                watch.start_here()
        job.rescue = self._rescue
        stored = checkpoint.watches(self.checkpoint) if self.checkpoint else {}
        for watch in watches:
            watch.state = stored.get(_name(watch), watch.state)
            for record in self.history if self.checkpoint and _name(watch) not in stored else ():
                watch.see(record)

    def _catch_up_on_best(self) -> None:
        """--keep-best may be new to this run. The starting model and the checkpoints can still be had."""
        if not (self._best and self.checkpoint):
            return
        best, root = self._best, self.dir / "checkpoints"
        with stopping_together():
            steps = {*map(checkpoint.step_of, checkpoint.listed(root)), *([] if self._config.get("init_from") else [0])}
            logged = records.read_forwards(self.dir / "metrics.jsonl") if self._writes else ()
            ranked = best.ranked([line for line in logged if line["step"] in steps and line["step"] <= self.start_step])
        for record in distributed.gather(ranked)[0]:
            folder = root / f"step-{record['step']}" if record["step"] else None
            if not (folder and checkpoint.damage(folder)):
                checkpoint.restore(folder, self._state[0])
                return self._export(self._data.chat, best.folder, record)

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1, under a progress bar. A signal saves and ends them after a step."""
        require(self._state, "Call `run.begin` before `run.steps`, or nothing is resumed.")
        hook = register_optimizer_step_pre_hook(self._note_update)
        self._bar = tqdm(
            initial=self.start_step, total=self._steps, unit="step", dynamic_ncols=True, disable=not self._writes
        )
        with signals.deferred(), hook, self._bar:
            self._track()
            for step in range(self.start_step + 1, self._steps + 1):
                self._step_began = time.perf_counter()
                memory.now.phase = f"step {step}"
                with self._profiled(step):
                    yield step
                self._bar.update()
                require(not (problem := self._left_out()), problem)
                stopping = distributed.any_rank(job.signalled_at is not None)
                if stopping and self._saved != step:
                    self.save(step)
                self._track()
                if stopping:
                    raise StopTogether(f"Stopped by a signal after step {step}, which is saved.")

    def _profiled(self, step: int) -> AbstractContextManager[object]:
        """The second step that is taken, since the first warms up."""
        if not (self._config.get("profile") and self._writes and step == min(self.start_step + 2, self._steps)):
            return nullcontext()
        return torch.profiler.profile(
            on_trace_ready=lambda done: done.export_chrome_trace(str(self.dir / "profile.json"))
        )

    def evaluation(
        self, measure: Callable[[slice], dict[str, float]], by_row: dict[str, torch.Tensor]
    ) -> dict[str, float]:
        """The metrics to log, given those of any run of evaluation rows. `by_row` has values whose mean is a metric."""
        self._by_row = results.by_row(self._data.eval, self._data.chat, by_row) if self._writes else {}
        count = len(self._data.eval)
        return self._data.eval.together_and_apart(lambda rows: measure(rows) | {"eval/count": len(range(count)[rows])})

    def perf(self, groups: Sequence[Group]) -> dict[str, float]:
        """Speed since this step began, and the highest memory peak of any rank. A prompt's tokens count once."""
        if distributed.device().type == "cuda":
            torch.cuda.synchronize()
        peaks = torch.zeros(distributed.world())
        peaks[distributed.rank()] = memory.peak_gib()
        peak = distributed.sum_over_ranks(peaks).max().item()
        seconds = time.perf_counter() - self._step_began
        tokens = sum(map(count_tokens, groups))
        return {"perf/step_seconds": seconds, "perf/tokens_per_second": tokens / seconds, "perf/peak_memory_gib": peak}

    def is_due(self, step: int, every: int) -> bool:
        return every > 0 and step % every == 0

    def evaluation_is_due(self, step: int, every: int) -> bool:
        """Before the first step, after the last and at `every`, if there are rows and the step has none logged yet."""
        done = self._last.get("step") == step and "eval/count" in self._last
        return self._evaluates and not done and (step in (0, self._steps) or self.is_due(step, every))

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        """Write a step's one line of metrics.jsonl, or add to it. The watches see the first call."""
        require(self._state, "Call `run.begin` before `run.log`.")
        record = {"step": step} | {k: v.item() if isinstance(v, torch.Tensor) else v for k, v in metrics.items()}
        for name, value in record.items():
            require(
                not name.startswith("eval/") or not isinstance(value, float) or math.isfinite(value),
                f"Step {step}: {name} is non-finite ({value}). The likely cause is that training diverged. Lower --lr.",
            )
        if again := self._last.get("step") == step:
            self._last |= record
        else:
            self._track()
            self._last = record
            vars(self).get("history", []).append(record)
        self._unsent, self._updated_since_log = True, False
        if self._best and "eval/count" in record and not self._eval_only:  # first, so that no kill can skip it
            with stopping_together():
                is_best = self._writes and self._best.is_beaten_by(record)
            if distributed.gather(is_best)[0]:
                self._export(self._data.chat, self._best.folder, self._last)
        if self._by_row:
            write_json(self.dir / "evaluation.json", {"step": step} | self._by_row)
            self._by_row = {}
        if self._writes:
            self._write_metrics(again)
            self._show(record)
        for watch in self._watches if step and not again else ():
            for name in watch.metrics:
                require(name in record, f"Step {step} logs no {name}. Tell {type(watch).__name__} its new name.")
            watch.see(record)
            watch.judge(step)

    def log_episodes(self, step: int, lines: list[dict[str, Any]], evaluation: bool = False) -> None:
        """Add to rollouts.jsonl."""
        start = {"step": step} | ({"eval": True} if evaluation else {})
        if self._writes and lines:
            self._episodes += [json.loads(_as_line(start | line)) for line in lines] if self._trackers else []
            with (self.dir / "rollouts.jsonl").open("ab") as file:
                file.write(b"".join(_as_line(start | line) for line in lines))

    def save(self, step: int) -> None:
        """Checkpoint `step` once it is logged. Every rank must call this."""
        require(self._last.get("step") == step, f"Step {step} is saved before it is logged. Call `run.log` first.")
        require(not (problem := self._left_out()), problem)
        model, *optimizers = self._state
        for name in directory.LOGS if self._writes else ():
            if (self.dir / name).is_file():
                sync(self.dir / name)
        root, watches = self.dir / "checkpoints", {_name(watch): watch.state for watch in self._watches}
        checkpoint.save(root, step, model, optimizers, watches)
        if self._writes:
            checkpoint.prune(root, self._config["keep_checkpoints"], self._config.get("kept-checkpoints", ()))
        self._saved = step

    def finish(self, chat: Chat | None = None) -> None:
        """After `begin`: the watches' last check, a last checkpoint, then the export, with `chat`'s template."""
        if self._state and not self._eval_only:
            assert chat, "run.finish needs the script's Chat, for the export"
            step = self._last.get("step", self.start_step)
            with signals.deferred():
                for watch in self._watches:
                    watch.judge(step, finished=True)
                if self._config["save_every"] and self._saved != step:
                    self.save(step)
            self._export(chat, self.dir / "model", self._last | {"step": step})
        self._end_tracking()
        if self._lock:
            self._lock.release()
        say(f"Done. The results are in {self.dir}" if self._eval_only else f"Done. The model is {self.dir / 'model'}")

    def _export(self, chat: Chat, folder: Path, record: dict[str, Any]) -> None:
        model, config = self._state[0], self._config
        card = results.model_card(config, model.source, len(self._data.train), record)
        export_model(model, chat, folder, results.export_note(config, model.source, record), card)

    def _left_out(self) -> str:
        names = ", ".join(sorted(type(optimizer).__name__ for optimizer in self._stepped.difference(self._state)))
        return names and f"{names} takes steps, but is left out of checkpoints. Pass every optimizer to `run.begin`."

    def _show(self, record: dict[str, Any]) -> None:
        if self._bar is not None:
            last = self._last
            shown = [f"{k} {last[f'train/{k}']:.4f}" for k in ("loss", "reward") if f"train/{k}" in last]
            speed = f"{last.get('perf/tokens_per_second', 0):,.0f} tokens/s"
            self._bar.set_postfix_str(", ".join([*shown, speed]), False)
        if "eval/count" in record:
            say(f"step {record['step']}: {_describe_evaluation(record)}")

    def _write_metrics(self, again: bool) -> None:
        (self.dir / "metrics.jsonl").touch()
        with (self.dir / "metrics.jsonl").open("r+b") as file:
            self._last_offset = file.seek(self._last_offset) if again else file.seek(0, os.SEEK_END)
            file.write(_as_line(self._last))
            file.truncate()

    def _track(self) -> None:
        if self._unsent:
            episodes = [line for line in self._episodes if line["step"] <= self._last["step"]]
            del self._episodes[: len(episodes)]
            for tracker in self._trackers:
                tracker.log(self._last, episodes)
        self._unsent = False

    def _end_tracking(self, failed: bool = False) -> None:
        self._track()
        for tracker in self._trackers:
            tracker.finish(failed)

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped.add(optimizer)
        self._updated_since_log = True

    def _rescue(self) -> str:
        """Save the last step that was logged, if the weights are still that step's."""
        step = self._last.get("step", 0)
        if step > self._saved and not self._updated_since_log:
            with signals.deferred():
                self.save(step)
        return f"\nThe same command resumes after step {self._saved}, which is saved." if self._saved else ""


def _fingerprints(train: Rows, held_out: Rows) -> dict[str, str]:
    columns = train.columns_fingerprint + held_out.columns_fingerprint
    return {"data": train.fingerprint, "eval_data": held_out.fingerprint, "other columns": columns}


def _name(watch: WeightWatch | StallWatch) -> str:
    return " ".join([type(watch).__name__, *watch.metrics])


def _as_line(record: dict[str, Any]) -> bytes:
    return hide_known(json.dumps(record, default=str)).encode() + b"\n"


def _describe_evaluation(record: dict[str, Any]) -> str:
    parts = []
    for name, value in record.items():
        if name.startswith("eval/") and not name.endswith(("_low", "_high", "/count")):
            low, high = record.get(f"{name}_low"), record.get(f"{name}_high")
            interval = "" if low is None else f" (95%: {low:.3f} to {high:.3f})"
            parts.append(f"{name.removeprefix('eval/')} {value:.4f}{interval}")
    return f"eval on {record['eval/count']} rows: {', '.join(parts)}"
