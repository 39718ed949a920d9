"""A run from its first step to its model: resuming, logging, saving and signals."""

import json
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm import tqdm

from common import distributed, memory, records
from common.data import Chat, Data, Group
from common.files import file_digest, sync, write_json
from common.flags import as_config
from common.messages import Stop, require, say, warn
from common.model import Model, Pack, export_model
from common.run import checkpoint, directory
from common.run.guards import StallWatch, WeightWatch

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Run:
    """Claims a run directory for a new run, or for the same run again. Every rank makes one; rank 0 writes.

    `args` must have run_dir, wandb_project and keep_checkpoints. `inputs` are fingerprints of whatever else fixes the
    result; a flag that has one under its name is compared by it. `code` are files, besides the script, whose change
    earns a warning. The first release's scripts pass `args` as a dict, and never call `begin`.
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
    ) -> None:
        self._steps, self._writes, self._must_begin = steps, distributed.rank() == 0, not isinstance(args, dict)
        for name in ("run_dir", "wandb_project", "keep_checkpoints") if self._must_begin else ():
            require(hasattr(args, name), f"Run reads the flag {name}, which this script lacks. Put it back in Args.")
        content = {"data": data.train.fingerprint, "eval_data": data.eval.fingerprint}
        content["other columns"] = data.train.columns_fingerprint + data.eval.columns_fingerprint
        self._config: dict[str, Any] = as_config(args) | {
            "format": records.FORMAT,
            "script": Path(script).name,
            "steps": steps,
            "step-samples": work and work.step_samples,
            "world_size": distributed.world(),
            "versions": directory.versions(),
            "inputs": inputs | content,
            "code": {path.name: file_digest(path) for path in (Path(script), *code)},
            "wandb_id": os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex(),
        }
        self._wandb: Any = None
        self._signal: int | None = None
        self._stopping, self._saved = False, 0
        self._bar: Any = None
        self._state: tuple[Any, ...] = ()  # what a checkpoint holds: the model, then the optimizers
        self._stepped: set[Optimizer] = set()
        self._watches: Sequence[WeightWatch | StallWatch] = ()

        self.dir: Path = distributed.gather(directory.find(self._config) if self._writes else Path())[0]
        self._lock = directory.claim(self.dir, self._config, Path(script), data.report) if self._writes else None
        self.finished: bool = distributed.gather(self._lock is None)[0]
        """Whether this run had already ended. The script then has nothing to do."""
        if self.finished:
            say(f"This run is already finished. Its model is {self.dir / 'model'}")
            return
        require(
            (self.dir / "config.json").is_file(),
            f"Rank {distributed.rank()} cannot see {self.dir}. Put --run-dir on a file system that all nodes share.",
        )
        self.start_step, self.checkpoint = checkpoint.latest(self.dir / "checkpoints")
        kept = directory.rewind(self.dir, self.start_step) if self._writes else []
        self.history: list[dict[str, Any]] = distributed.gather(kept)[0]
        """All that was logged so far, one record a step, on every rank."""
        if self._writes and self._config.get("wandb_project"):
            self._start_wandb()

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
        self.describe(model.describe() | (kernels or {}))
        with memory.phase("the memory rehearsal"):
            checkpoint.allocate_state(model, *optimizers)
            model(costliest).sum().backward()
        model.zero_grad(set_to_none=False)
        model.stage, self._state, self._watches = "training", (model, *optimizers), watches
        checkpoint.restore(self.checkpoint, *self._state)

    def describe(self, kernels: dict[str, Any]) -> None:
        """Record and show how the run will compute."""
        self._config["kernels"] = kernels
        if self._writes:
            write_json(self.dir / "config.json", self._config)
        shown = {name: ", ".join(value) if isinstance(value, list) else value for name, value in kernels.items()}
        say("kernels: " + "; ".join(f"{name} {value}" for name, value in shown.items() if value))
        resumed = f", resuming after step {self.start_step}" if self.start_step else ""
        say(f"run: {self._steps:,} steps on {distributed.world()} rank(s), in {self.dir}{resumed}")

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1, under a progress bar. A signal saves and ends them after a step."""
        require(self._state or not self._must_begin, "Call `run.begin` before `run.steps`, or nothing is resumed.")
        handlers = {number: signal.signal(number, self._note_signal) for number in _SIGNALS}
        hook = register_optimizer_step_pre_hook(lambda optimizer, *_: self._stepped.add(optimizer))
        self._bar = tqdm(
            initial=self.start_step, total=self._steps, unit="step", dynamic_ncols=True, disable=not self._writes
        )
        try:
            for step in range(self.start_step + 1, self._steps + 1):
                self._step_began = time.perf_counter()
                memory.now.phase = f"step {step}"
                yield step
                self._bar.update()
                if self._state:
                    require(not (problem := self._left_out(self._state)), problem)
                    if self.stop_requested() and self._saved != step:
                        self.save(step)
                if self._stopping:
                    saved = ", which is saved" * (self._saved == step)
                    raise Stop(f"Stopped by a signal after step {step}{saved}. Run the same command to resume.")
        finally:
            self._bar.close()
            hook.remove()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def perf(self, groups: Sequence[Group]) -> dict[str, float]:
        """Speed since this step began, and the highest memory peak of any rank. A prompt's tokens count once."""
        if distributed.device().type == "cuda":
            torch.cuda.synchronize()
        peaks = torch.zeros(distributed.world())
        peaks[distributed.rank()] = memory.peak_gib()
        peak = distributed.sum_over_ranks(peaks).max().item()
        seconds = time.perf_counter() - self._step_began
        tokens = sum(len(group.prompt) + sum(map(len, group.responses)) for group in groups)
        return {"perf/step_seconds": seconds, "perf/tokens_per_second": tokens / seconds, "perf/peak_memory_gib": peak}

    def is_due(self, step: int, every: int) -> bool:
        return every > 0 and step % every == 0

    def stop_requested(self) -> bool:
        """Whether any rank got a signal, after which `steps` ends. Every rank must ask."""
        self._stopping = distributed.any_rank(self._signal is not None)
        return self._stopping

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        """Write a step's one line of metrics.jsonl. Values may be one-element tensors."""
        record = {"step": step} | {k: v.item() if isinstance(v, torch.Tensor) else v for k, v in metrics.items()}
        for name, value in record.items():
            require(
                not name.startswith("eval/") or not isinstance(value, float) or math.isfinite(value),
                f"Step {step}: {name} is non-finite ({value}). The likely cause is that training diverged. Lower --lr.",
            )
        self.history.append(record)
        if self._writes:
            self._show(record)
        for watch in self._watches if step else ():
            for name in watch.metrics:
                require(name in record, f"Step {step} logs no {name}. Tell {type(watch).__name__} its new name.")
            watch.check(self.history)

    def log_rollouts(self, step: int, prompt: Any, completions: list[str], rewards: list[float]) -> None:
        """Add one group to rollouts.jsonl. A NaN reward, which means that none applied, becomes null."""
        lines = [
            {"step": step, "prompt": prompt, "completion": text, "reward": None if math.isnan(reward) else reward}
            for text, reward in zip(completions, rewards, strict=True)
        ]
        if self._writes:
            self._append("rollouts.jsonl", lines)

    def save(self, step: int, *state: Any) -> None:
        """Checkpoint `step` once it is logged. Every rank must call this. `state` stands in for `begin`'s."""
        logged = self.history[-1:] and self.history[-1]["step"] == step
        require(state or logged, f"Step {step} is saved before it is logged. Call `run.log` first.")
        model, *optimizers = state or self._state
        if problem := self._left_out(optimizers):
            warn(problem)
        for name in directory.LOGS if self._writes else ():
            if (self.dir / name).is_file():
                sync(self.dir / name)
        checkpoint.save(self.dir / "checkpoints", step, model, optimizers, self._config.get("keep_checkpoints", 2))
        self._saved = step

    def finish(self, chat: Chat | None = None) -> None:
        """After `begin`: the watches' last check, then the export, with `chat`'s template."""
        if self._state:
            assert chat, "run.finish needs the script's Chat, for the export"
            for watch in self._watches:
                watch.check(self.history, finished=True)
            export_model(self._state[0], chat, self.dir / "model")
        if self._wandb:
            self._wandb.finish()
        if self._lock:
            self._lock.release()
        say(f"Done. The model is {self.dir / 'model'}")

    def _left_out(self, saved: Sequence[Any]) -> str:
        names = ", ".join(sorted(type(optimizer).__name__ for optimizer in self._stepped.difference(saved)))
        return names and f"{names} takes steps, but is left out of checkpoints. Pass every optimizer to `run.begin`."

    def _show(self, record: dict[str, Any]) -> None:
        self._append("metrics.jsonl", [record])
        if self._wandb:
            self._wandb.log({k: value for k, value in record.items() if k != "step"}, step=record["step"], commit=True)
        if self._bar is not None:
            shown = [f"{k} {record[f'train/{k}']:.4f}" for k in ("loss", "reward") if f"train/{k}" in record]
            speed = f"{record.get('perf/tokens_per_second', 0):,.0f} tokens/s"
            self._bar.set_postfix_str(", ".join([*shown, speed]), False)
        if "eval/count" in record:
            say(f"step {record['step']}: {_describe_evaluation(record)}")

    def _note_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._signal == number:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        with (self.dir / name).open("a") as file:
            file.write("".join(json.dumps(line, default=str) + "\n" for line in lines))

    def _start_wandb(self) -> None:
        try:
            import wandb

            self._wandb = wandb.init(
                project=self._config["wandb_project"],
                id=self._config["wandb_id"],
                name=self.dir.name,
                resume="allow",
                config=records.flags_of(self._config),
                allow_val_change=True,
                dir=os.environ.get("WANDB_DIR") or self.dir,
            )
        except Exception as error:
            raise Stop(f"wandb did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None


def _describe_evaluation(record: dict[str, Any]) -> str:
    parts = []
    for name, value in record.items():
        if name.startswith("eval/") and name != "eval/count" and not name.endswith(("_low", "_high")):
            low, high = record.get(f"{name}_low"), record.get(f"{name}_high")
            interval = "" if low is None else f" (95%: {low:.3f} to {high:.3f})"
            parts.append(f"{name.removeprefix('eval/')} {value:.4f}{interval}")
    return f"eval on {record['eval/count']} rows: {', '.join(parts)}"
