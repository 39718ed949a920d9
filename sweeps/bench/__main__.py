"""Time each script beside TRL, whole process against whole process, on the same model, rows, precision and steps.

    python -m sweeps.bench --pairs PAIRS.jsonl --prompts PROMPTS.jsonl

Without TRL, the peer is a plain padded transformers loop. Run nothing else meanwhile.
"""

import importlib.util
import itertools
import json
import os
import runpy
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from common import distributed, records
from common.data.chat import Chat
from common.data.columns import KNOWN_COLUMNS
from common.data.groups import trained_flags
from common.data.shapes import to_example
from common.data.sources import find_source
from common.data.turns import Malformed, Unusable, as_messages
from common.files import read_json, write_json
from common.flags import check_ranges, parse
from common.hub import ModelSource
from common.kernels.cpu import widening
from common.messages import Stop, require, say, warn
from common.model import Model
from sweeps import random_models
from sweeps.bench import flops
from sweeps.command import ROOT, errors_exit_with_2

BASELINE = Path(__file__).with_name("baseline.py")
CALCULATOR = ROOT / "examples/calculator/calculator.py"
SAMPLING = ("grpo", "distill")
GAINS = {"prefix": "prefix sharing", "packing": "packing", "head": "the chunked head", "kernels": "fused kernels"}


@dataclass
class Args:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Any model with a chat template, or a random one: random:llama-1b, random:qwen3.5-1b, random:qwen3.5-50m."""
    pairs: str = "demo"
    """Data for dpo.py and reward.py. sft.py takes its chosen chats. The first batch-size x steps usable rows count."""
    prompts: str = "demo"
    """Data for grpo.py."""
    tool_model: str | None = None
    """For `tools`: the warmed-up model of examples/calculator, which is sft/model in that example's folder."""
    teacher: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """For `distill`, which takes one sample each of grpo-batch-size x group-size of the prompts in a step."""
    scripts: list[Literal["dpo", "reward", "grpo", "sft", "tools", "distill"]] = field(
        default_factory=lambda: ["dpo", "reward", "grpo", "sft"]
    )
    """`tools` is grpo.py with the calculator, on that example's sums."""
    precision: Literal["bf16", "fp32"] = "bf16"
    batch_size: int = 16
    """Pairs or chats in a step."""
    steps: int = 4
    grpo_batch_size: int = 4
    grpo_steps: int = 2
    group_size: int = 8
    max_new_tokens: int = 128
    max_length: int = 2048
    repeats: int = 3
    """Timed runs of each side. The two sides alternate."""
    baseline: Literal["auto", "trl", "plain"] = "auto"
    micro_batches: list[int] = field(default_factory=lambda: [1, 2, 4, 8, 16, 32])
    """The peer tries these for one step each, in order, until it gets clearly slower."""
    peer_limit: float | None = None
    """Stop a timed run of the peer after this many seconds. Its figures and the speed-up are then lower bounds."""
    ablations: bool = True
    """Also run once with each of our gains switched off."""
    out: Path | None = None
    """Write every measurement to this JSON file."""


@dataclass
class Timing:
    seconds: float
    step_seconds: list[float]  # empty if the run was stopped
    peak_gib: float

    @property
    def steady(self) -> float:
        """Seconds a step, without the first."""
        return statistics.fmean(self.step_seconds[1:] or self.step_seconds)


def timed(command: list[str], folder: Path, limit: float | None, **environment: str) -> tuple[float, float, bool]:
    """Wall seconds and peak resident GiB of one process, with cold data and reference caches, and if it finished."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    environment |= {"PLAINTUNE_CACHE": str(folder / "cache"), "HF_DATASETS_CACHE": str(folder / "datasets")}
    with (folder / "log").open("wb") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        timer = threading.Timer(limit or 0, os.kill, (process.pid, signal.SIGKILL))
        if limit:
            timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    script, output = next(Path(part).name for part in command if part.endswith(".py")), (folder / "log").read_bytes()
    require(not status or (limit and seconds >= limit), f"{script} failed:\n{output[-2000:].decode(errors='replace')}")
    return seconds, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), not status


def run_ours(job: dict[str, Any], folder: Path, disable: str = "") -> tuple[Timing, list[dict[str, Any]]]:
    flags = {name: job[name] for name in ("model", "data", "batch_size", "lr", "precision", "max_length")}
    flags |= {"max_steps": job["steps"], "eval_size": 0, "run_dir": folder / "run", "save_every": 0}  # as the peer
    if job["script"] == "grpo":
        flags |= {
            "reward": f"{BASELINE}:varied",
            "group_size": job["group_size"],
            "max_new_tokens": job["max_new_tokens"],
        }
    if job["script"] == "distill":
        flags |= {"teacher": job["teacher"], "max_new_tokens": job["max_new_tokens"]}
    if "tool" in job:
        flags |= {"tools": job["tool"], "max_turns": 3}
    command = [
        sys.executable,
        str(ROOT / f"{job['script']}.py"),
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    seconds, resident, _ = timed(command, folder, None, PLAINTUNE_DISABLE=disable)
    metrics = records.read_lines(folder / "run/metrics.jsonl")
    peak = metrics[-1]["perf/peak_memory_gib"] if torch.cuda.is_available() else resident
    return Timing(seconds, [record["perf/step_seconds"] for record in metrics], peak), metrics


def run_peer(job: dict[str, Any], folder: Path, limit: float | None = None) -> Timing:
    write_json(folder.with_name("job.json"), job | {"out": folder / "run"})
    command = [sys.executable, "-P", str(BASELINE), str(folder.with_name("job.json"))]
    seconds, resident, finished = timed(command, folder, limit)
    if not finished:
        return Timing(seconds, [], 0 if torch.cuda.is_available() else resident)
    result = read_json(folder / "run/step_seconds.json")
    return Timing(seconds, result["step_seconds"], result["cuda_peak_gib"] or resident)


def tune_peer(job: dict[str, Any], folder: Path, sizes: list[int]) -> dict[str, Any]:
    """Its fastest setting. TRL checkpoints activations by default; that is used only if nothing fits without it."""
    per_step, problem = job["batch_size"] * (job["group_size"] if job["script"] == "grpo" else 1), ""
    if len(sizes) == 1:
        require(per_step % sizes[0] == 0, f"--micro-batches {sizes[0]} does not divide {per_step}.")
        return {"micro_batch": sizes[0], "checkpointing": False}
    for checkpointing in (False, True):
        best: tuple[float, dict[str, Any]] | None = None
        for size in (size for size in sizes if per_step % size == 0):
            setting = {"micro_batch": size, "checkpointing": checkpointing}
            try:
                seconds = run_peer(job | setting | {"steps": 1}, folder).step_seconds[0]
            except Stop as error:
                problem = str(error)
                break
            say(f"  the peer at micro-batch {size}: {seconds:.1f} s for a step")
            if best is None or seconds < best[0]:
                best = seconds, setting
            elif seconds > 1.1 * best[0]:  # less could be noise
                break
        if best:
            return best[1]
    raise Stop(problem or f"None of --micro-batches divides {per_step}.")


def source_rows(spec: str, responses: int) -> Iterator[Any]:
    return find_source(spec, "any", responses).rows(KNOWN_COLUMNS, Counter())


def write_rows(script: str, spec: str, count: int, chat: Chat, limit: int, path: Path) -> list[list[int]]:
    """Write the first usable rows as messages, which both sides read alike. Returns each one's lengths."""
    rows: list[dict[str, Any]] = []
    responses, lengths = 0 if script in SAMPLING else 2, []
    for row in source_rows(spec, responses):
        try:
            example = to_example(row.values, responses, {})
            prompt, ids, _ = chat.encode(example.prompt, example.responses)
            turns = chat.encode_turns(example.prompt, example.responses[0], None, False) if script == "sft" else None
        except Malformed as error:
            raise Stop(f"{row.where}: {error}") from None
        except Unusable:
            continue
        if len(prompt) + max(map(len, ids), default=0) <= limit and not (ids and ids[0] == ids[1]):
            sides = zip(("chosen", "rejected"), example.responses, strict=False)
            rows.append(
                {
                    "prompt": as_messages(example.prompt, "user"),
                    **{name: as_messages(text, "assistant") for name, text in sides},
                }
            )
            lengths.append([len(prompt), *map(len, ids)])
            if turns:
                trained = sum(sum(trained_flags(response)) for response in turns.responses)
                rows[-1] = {"messages": rows[-1]["prompt"] + rows[-1]["chosen"]}
                lengths[-1] = [len(prompt) + len(ids[0]) - trained, trained]
        if len(rows) == count:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            say(f"  using {count} rows of {spec}, up to {row.where}")
            return lengths
    raise Stop(
        f"{spec} has {len(rows)} usable rows, but the benchmark needs {count}. Lower the batch size or the steps."
    )


def bench(case: str, args: Args, peer: str, peak: float, scratch: Path) -> dict[str, Any]:
    script = "grpo" if case == "tools" else case
    say(f"\n{(title := f'{script}.py' + ' with a tool' * (case == 'tools'))}")
    job: dict[str, Any] = asdict(args) | {
        "script": script,
        "baseline": peer,
        "lr": 1e-6,
        "data": scratch / "rows.jsonl",
    }
    spec, limit = args.pairs, args.max_length
    samples = args.group_size if script == "grpo" else 1
    if script in SAMPLING:
        job |= {"batch_size": args.grpo_batch_size * args.group_size // samples, "steps": args.grpo_steps}
        spec, limit = args.prompts, limit - args.max_new_tokens
    if case == "tools":
        job |= {"model": args.tool_model, "tool": f"{CALCULATOR}:calculate"}
        runpy.run_path(str(CALCULATOR))["write"](scratch)
        spec = str(scratch / "sums.jsonl")
    chat = Chat(ModelSource(job["model"]))
    require(chat.template, f"{job['model']} has no chat template, which the peer needs. Choose an instruct model.")
    for source in [chat.source, *([ModelSource(args.teacher)] if script == "distill" else [])]:
        require(source.weight_files, "")  # downloads them before any clock runs
    lengths: list[Any] = write_rows(script, spec, job["batch_size"] * job["steps"], chat, limit, job["data"])
    job |= tune_peer(job, scratch / "peer", args.micro_batches)
    timings: dict[str, list[Timing]] = {peer: [], "plaintune": []}
    for _ in range(args.repeats):
        timings[peer].append(run_peer(job, scratch / "peer", args.peer_limit))
        timing, metrics = run_ours(job, scratch / "ours")
        timings["plaintune"].append(timing)
        stopped = "" if timings[peer][-1].step_seconds else "stopped at "
        say(f"  {peer} {stopped}{timings[peer][-1].seconds:.1f} s, plaintune {timing.seconds:.1f} s")
    for switch, gain in GAINS.items() if args.ablations else ():
        if (script, switch) != ("reward", "head"):
            timings[f"without {gain}"] = [run_ours(job, scratch / "ours", switch)[0]]

    if script in SAMPLING:
        mean_length = statistics.fmean(record["train/length"] for record in metrics)
        lengths = [[prompt, *[mean_length] * samples] for (prompt,) in lengths]
    model = Model(chat.source, torch.float32, max_length=1)
    work = flops.useful_flops(model, lengths, script != "reward") / job["steps"]
    tokens = sum(map(sum, lengths)) / job["steps"]
    peer_seconds = statistics.median(timing.seconds for timing in timings[peer])
    bound = "" if all(timing.step_seconds for timing in timings[peer]) else "at least "
    say(
        f"\n| {title} | Whole process (range) | Speed-up | Steady tokens/s | Peak GiB | Share of matmul peak "
        "|\n|---|---|---|---|---|---|"
    )
    for name, runs in timings.items():
        seconds, gib = [run.seconds for run in runs], max(run.peak_gib for run in runs)
        label = (
            f"{peer}, micro-batch {job['micro_batch']}{', checkpointing' * job['checkpointing']}"
            if name == peer
            else name
        )
        if name == peer and bound:
            say(f"| {label}, stopped | {bound}{peer_seconds:.1f} s | | | {bound}{gib:.2f} | |")
            continue
        steady = statistics.median(run.steady for run in runs)
        spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" if runs[1:] else ""
        say(
            f"| {label} | {statistics.median(seconds):.1f} s{spread} | "
            f"{bound}{peer_seconds / statistics.median(seconds):.2f}x "
            f"| {tokens / steady:,.0f} | {gib:.2f} | {work / steady / peak:.0%} |"
        )
    return {
        "micro_batch": job["micro_batch"],
        "tokens_per_step": tokens,
        "timings": {name: list(map(asdict, runs)) for name, runs in timings.items()},
    }


def main(args: Args) -> None:
    positive = "batch_size steps grpo_batch_size grpo_steps group_size max_new_tokens max_length repeats peer_limit"
    check_ranges(vars(args), positive, "")
    peer = args.baseline if args.baseline != "auto" else "trl" if importlib.util.find_spec("trl") else "plain"
    require(
        "tools" not in args.scripts or (args.tool_model and peer == "trl" and CALCULATOR.is_file()),
        "`tools` needs TRL, a clone of the project, and --tool-model. Run examples/calculator/run.sh for that model.",
    )
    require("distill" not in args.scripts or peer == "trl", "`distill` needs TRL as its peer. Install it.")
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    if widening.helps(distributed.device(), dtype):
        warn(
            "This CPU has no bf16 instructions, so the peer runs on torch's slow emulation. That flatters us, and may "
            "take hours. Pass --precision fp32 for a fair comparison, or --micro-batches 1 and a --peer-limit."
        )
    peak = flops.matmul_peak(dtype)
    hardware = flops.hardware()
    say(f"{args.model}, {args.precision}, on {hardware}; measured matmul peak {peak / 1e12:.2f} TFLOP/s")
    results: dict[str, Any] = {"format": 1, "flags": asdict(args), "hardware": hardware, "matmul_peak": peak}
    with tempfile.TemporaryDirectory() as scratch:
        rows = itertools.chain(
            *(itertools.islice(source_rows(*data), 2000) for data in ((args.pairs, 2), (args.prompts, 0)))
        )
        args.model = random_models.resolve(args.model, Path(scratch), (str(row.values) for row in rows))
        for case in args.scripts:
            results[case] = bench(case, args, peer, peak, Path(scratch))
            if args.out:
                write_json(args.out, results)


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
