"""The run directory: who may use it, where a run resumes, and what it logs."""

import importlib.metadata
import json
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from common import checkpoint, distributed, memory, records
from common.data import Data
from common.files import digest, file_digest, sync, write_json, writing
from common.messages import Stop, require, say, warn
from common.packing import Group

_BY_CONTENT = ("model", "ref_model", "data", "eval_data", "precision")  # compared through `inputs`, so files may move
_LOGS = ("metrics.jsonl", "rollouts.jsonl")
_LIBRARIES = ("plaintune", "torch", "transformers", "tokenizers", "datasets", "peft", "triton", "flash-attn")
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Run:
    """Claims a run directory for a new run, or for the same run again. Every rank makes one; rank 0 writes.

    `inputs` are fingerprints of whatever else fixes the result, and must not change. `code` are files, besides the
    script, whose change earns a warning.
    """

    def __init__(
        self,
        script: str,
        flags: dict[str, Any],
        data: Data,
        steps: int,
        inputs: dict[str, Any],
        code: Sequence[Path] = (),
    ) -> None:
        self._script, self._steps, self._writes = Path(script), steps, distributed.rank() == 0
        require(not flags.keys() & set(records.NOT_FLAGS), f"No flag may be named {', '.join(records.NOT_FLAGS)}.")
        fixed = {name: value for name, value in flags.items() if name not in records.FREE_FLAGS}
        self.dir = Path(flags.get("run_dir") or f"runs/{self._script.stem}-{digest(fixed)[:8]}").expanduser()
        self._config = json.loads(json.dumps(flags, default=str)) | {
            "format": records.FORMAT,
            "script": self._script.name,
            "steps": steps,
            "world_size": distributed.world(),
            "versions": _versions(),
            "inputs": inputs | {"data": data.train.fingerprint, "eval_data": data.eval.fingerprint},
            "code": {path.name: file_digest(path) for path in (self._script, *code)},
            "wandb_id": os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex(),
        }
        self._wandb: Any = None
        self._signal: int | None = None
        self._stopping = False
        self._bar: Any = None

        self.finished: bool = distributed.gather(self._writes and self._claim(data))[0]
        """Whether this run had already ended. The script then has nothing to do."""
        if self.finished:
            say(f"This run is already finished. Its model is {self.dir / 'model'}")
            return
        require(
            (self.dir / "config.json").is_file(),
            f"Rank {distributed.rank()} cannot see {self.dir}. Put --run-dir on a file system that all nodes share.",
        )
        self.start_step, self.checkpoint = checkpoint.latest(self.dir / "checkpoints")
        self.history: list[dict[str, Any]] = distributed.gather(self._rewind() if self._writes else [])[0]
        """All that was logged so far, one record a step, on every rank."""
        if self._writes and flags.get("wandb_project"):
            self._start_wandb()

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
        """The steps still to do, counted from 1, under a progress bar. A signal ends them at a step boundary."""
        handlers = {number: signal.signal(number, self._note_signal) for number in _SIGNALS}
        self._bar = tqdm(
            initial=self.start_step, total=self._steps, unit="step", dynamic_ncols=True, disable=not self._writes
        )
        try:
            for step in range(self.start_step + 1, self._steps + 1):
                self._step_began = time.perf_counter()
                memory.now.phase = f"step {step}"
                yield step
                self._bar.update()
                if self._stopping:
                    raise Stop(
                        f"Stopped by a signal after step {step}, which is saved. Run the same command to resume."
                    )
        finally:
            self._bar.close()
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
        """Whether any rank got a signal. Save now if so, because `steps` will then end. Every rank must ask."""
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
        if not self._writes:
            return
        self._append("metrics.jsonl", [record])
        if self._wandb:
            self._wandb.log({name: value for name, value in record.items() if name != "step"}, step=step, commit=True)
        if self._bar is not None:
            shown = [
                f"{name} {record[f'train/{name}']:.4f}" for name in ("loss", "reward") if f"train/{name}" in record
            ]
            self._bar.set_postfix_str(
                ", ".join([*shown, f"{record.get('perf/tokens_per_second', 0):,.0f} tokens/s"]), False
            )
        if "eval/count" in record:
            say(f"step {step}: {_describe_evaluation(record)}")

    def log_rollouts(self, step: int, prompt: Any, completions: list[str], rewards: list[float]) -> None:
        """Add one group to rollouts.jsonl. A NaN reward, which means that none applied, becomes null."""
        lines = [
            {"step": step, "prompt": prompt, "completion": text, "reward": None if math.isnan(reward) else reward}
            for text, reward in zip(completions, rewards, strict=True)
        ]
        if self._writes:
            self._append("rollouts.jsonl", lines)

    def save(self, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Checkpoint `step`, which must be logged already. Every rank must call this."""
        for name in _LOGS if self._writes else ():
            if (self.dir / name).is_file():
                sync(self.dir / name)
        checkpoint.save(self.dir / "checkpoints", step, model, optimizer, self._config.get("keep_checkpoints", 2))

    def finish(self) -> None:
        if self._wandb:
            self._wandb.finish()
        if self._writes:
            self._lock.release()
        say(f"Done. The model is {self.dir / 'model'}")

    def _note_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._signal == number:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number

    def _claim(self, data: Data) -> bool:
        """Lock the directory and check that it holds this run or nothing. Returns whether the run is finished."""
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            if any(path.name != ".lock" and not path.name.endswith(".partial") for path in self.dir.iterdir()):
                records.read_config(self.dir)
            self._lock = FileLock(self.dir / ".lock", blocking=False)  # the kernel frees it when its holder dies
            self._lock.acquire()
        except Timeout:
            raise Stop(f"Another process is running in {self.dir}. Wait for it, or choose another --run-dir.") from None
        except OSError as error:
            raise Stop(f"Cannot write to {self.dir}: {error.strerror}. Choose another --run-dir.") from None

        # A run that ended before its first step has nothing to lose, so corrected flags may take its place.
        began = any(record["step"] for record in records.read_lines(self.dir / "metrics.jsonl"))
        if began or (self.dir / "model").is_dir() or any(self.dir.glob("checkpoints/*step-*")):
            before = records.read_config(self.dir)
            if differences := _differences(before, self._config):
                self._lock.release()
                raise Stop(
                    f"{self.dir} holds a run that differs from this one:\n  " + "\n  ".join(differences) + "\n"
                    "Nothing was changed. Restore those to resume it, or choose another --run-dir."
                )
            if (self.dir / "model").is_dir():
                self._lock.release()
                return True
            for name, fingerprint in self._config["code"].items():
                if before["code"].get(name, fingerprint) != fingerprint:
                    warn(f"{name} has changed since this run last started. It resumes with the new code.")
            self._config |= {name: before[name] for name in ("wandb_id", "kernels") if name in before}
        write_json(self.dir / "config.json", self._config)
        write_json(self.dir / "data_report.json", data.report)
        copy, fingerprint = self.dir / self._script.name, self._config["code"][self._script.name]
        if began and copy.is_file() and file_digest(copy) != fingerprint:
            copy = copy.with_stem(f"{copy.stem}.{fingerprint[:8]}")
        with writing(copy) as partial:
            partial.write_bytes(self._script.read_bytes())
        return False

    def _rewind(self) -> list[dict[str, Any]]:
        """Cut the logs back to the checkpoint, and return the metrics that remain."""
        for path in (self.dir / name for name in _LOGS if (self.dir / name).is_file()):
            kept = [
                record for record in records.read_lines(path) if self.start_step and record["step"] <= self.start_step
            ]
            with writing(path) as partial:
                partial.write_text("".join(json.dumps(record) + "\n" for record in kept))
        return records.read_lines(self.dir / "metrics.jsonl")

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


def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if before["script"] != now["script"]:
        return [f"the script: {before['script']} then, {now['script']} now"]
    changed = {name for name in now["inputs"] if before["inputs"].get(name, now["inputs"][name]) != now["inputs"][name]}
    lines = []
    for name, value in records.flags_of(now).items():
        flag = f"--{name.replace('_', '-')}"
        moved = name in _BY_CONTENT and name in now["inputs"] and name not in changed
        if before.get(name, value) != value and name not in records.FREE_FLAGS and not moved:
            lines.append(f"{flag}: {before[name]} then, {value} now")
        elif name in changed:
            lines.append(f"{flag}: {value or 'what it stands for'} gives other content than it did")
    return lines + [f"{name}: its content has changed" for name in changed if name not in now]


def _describe_evaluation(record: dict[str, Any]) -> str:
    parts = []
    for name, value in record.items():
        if name.startswith("eval/") and name != "eval/count" and not name.endswith(("_low", "_high")):
            low, high = record.get(f"{name}_low"), record.get(f"{name}_high")
            interval = "" if low is None else f" (95%: {low:.3f} to {high:.3f})"
            parts.append(f"{name.removeprefix('eval/')} {value:.4f}{interval}")
    return f"eval on {record['eval/count']} rows: {', '.join(parts)}"
