"""Time each script beside TRL, whole process against whole process, on the same model, rows, precision and steps.

    python -m sweeps.bench --pairs PAIRS.jsonl --prompts PROMPTS.jsonl

Without TRL, the peer is a plain padded transformers loop. Run nothing else meanwhile.
"""

import importlib.util
import runpy
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch

from common import distributed
from common.data.chat.chat import Chat
from common.files import write_json
from common.flags import check_ranges, parse
from common.hub import ModelSource
from common.kernels.cpu import widening
from common.messages import require, say, warn
from common.model import Model
from sweeps.bench import flops
from sweeps.bench.rows import SAMPLING_SCRIPTS, source_rows, system_prompt, write_rows
from sweeps.bench.table import print_table
from sweeps.bench.timing import Job, Timing, run_ours, run_peer, tune_peer
from sweeps.lib import random_models
from sweeps.lib.command import ROOT, errors_exit_with_2
from sweeps.lib.results import Record

CALCULATOR = ROOT / "examples/calculator/calculator.py"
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
    system_tokens: int = 0
    """Put the same system prompt, of about this many tokens, before every row."""
    images: bool = False
    """Put another picture into every row, for dpo and grpo with a vision-language --model. No side trains the tower."""
    image_args: str = "{}"
    lora_rank: int = 0
    """Train adapters of this rank on every linear layer, on both sides. TRL uses peft."""
    quantize: Literal["nf4"] | None = None
    """With --lora-rank: both sides hold the base in NF4, without double quantisation. TRL uses bitsandbytes."""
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


def samples_per_prompt(script: str, args: Args) -> int:
    return args.group_size if script == "grpo" else 1


def make_job(case: str, args: Args, peer: str, scratch: Path) -> Job:
    script = "grpo" if case == "tools" else case
    job = asdict(args) | {"script": script, "baseline": peer, "lr": 1e-6, "data": scratch / "rows.jsonl"}
    if script in SAMPLING_SCRIPTS:
        job["batch_size"] = args.grpo_batch_size * args.group_size // samples_per_prompt(script, args)
        job["steps"] = args.grpo_steps
    if case == "tools":
        job |= {"model": args.tool_model, "tool": f"{CALCULATOR}:calculate"}
    return job


def prepare_inputs(job: Job, args: Args, scratch: Path) -> tuple[ModelSource, list[list[float]]]:
    """Download the job's models before any clock runs, and write its rows. Returns the model and the rows' lengths."""
    script = job["script"]
    spec = args.pairs
    max_length = args.max_length
    if script in SAMPLING_SCRIPTS:
        spec = args.prompts
        max_length -= args.max_new_tokens
    if "tool" in job:
        runpy.run_path(str(CALCULATOR))["write"](scratch)
        spec = str(scratch / "sums.jsonl")
    chat = Chat(ModelSource(job["model"], image_args=args.image_args))
    require(chat.template, f"{job['model']} has no chat template, which the peer needs. Choose an instruct model.")
    sources = [chat.source, ModelSource(args.teacher)] if script == "distill" else [chat.source]
    for source in sources:
        require(source.weight_files, "")  # listing the files downloads them
    count = job["batch_size"] * job["steps"]
    system = system_prompt(chat, args.system_tokens)
    return chat.source, write_rows(script, spec, count, system, chat, max_length, job["data"], args.images)


def time_both_sides(job: Job, args: Args, scratch: Path) -> tuple[dict[str, list[Timing]], list[Record]]:
    """Time the peer and our script in turns. Returns the timings by side, and the metrics of our last run."""
    peer = job["baseline"]
    timings: dict[str, list[Timing]] = {peer: [], "plaintune": []}
    for _ in range(args.repeats):
        theirs = run_peer(job, scratch / "peer", args.peer_limit)
        ours, metrics = run_ours(job, scratch / "ours")
        timings[peer].append(theirs)
        timings["plaintune"].append(ours)
        stopped = "" if theirs.step_seconds else "stopped at "
        say(f"  {peer} {stopped}{theirs.seconds:.1f} s, plaintune {ours.seconds:.1f} s")
    return timings, metrics


def time_ablations(job: Job, scratch: Path) -> dict[str, list[Timing]]:
    timings = {}
    for switch, gain in GAINS.items():
        if job["script"] == "reward" and switch == "head":  # a reward model has no head over the vocabulary
            continue
        timing, _ = run_ours(job, scratch / "ours", disable=switch)
        timings[f"without {gain}"] = [timing]
    return timings


def bench(case: str, args: Args, peer: str, peak_flops: float, scratch: Path) -> dict[str, Any]:
    """Time one of --scripts, print its table, and return its measurements."""
    title = "grpo.py with a tool" if case == "tools" else f"{case}.py"
    if args.system_tokens:
        title += ", behind a system prompt"
    if args.images:
        title += ", with images"
    if args.lora_rank:
        title += ", with LoRA on an NF4 base" if args.quantize else ", with LoRA"
    say(f"\n{title}")
    job = make_job(case, args, peer, scratch)
    script = job["script"]
    source, lengths = prepare_inputs(job, args, scratch)
    job |= tune_peer(job, scratch / "peer", args.micro_batches)
    timings, metrics = time_both_sides(job, args, scratch)
    if args.ablations:
        timings |= time_ablations(job, scratch)

    if script in SAMPLING_SCRIPTS:
        mean_length = statistics.fmean(record["train/length"] for record in metrics)
        completions = [mean_length] * samples_per_prompt(script, args)
        lengths = [[prompt, *completions] for (prompt,) in lengths]
    model = Model(source, torch.float32, max_length=1, lora_rank=args.lora_rank)
    opening = min(args.system_tokens, *(prompt for prompt, *_ in lengths))
    repeats = len(lengths) - job["steps"]  # each step needs the opening once
    repeated_flops = repeats * flops.useful_flops(model, [[opening]], with_head=False)
    step_flops = (flops.useful_flops(model, lengths, with_head=script != "reward") - repeated_flops) / job["steps"]
    step_tokens = sum(map(sum, lengths)) / job["steps"]
    print_table(title, job, timings, step_tokens, step_flops, peak_flops)
    return {
        "micro_batch": job["micro_batch"],
        "tokens_per_step": step_tokens,
        "timings": {name: list(map(asdict, runs)) for name, runs in timings.items()},
    }


def choose_peer(args: Args) -> str:
    peer = args.baseline
    if peer == "auto":
        peer = "trl" if importlib.util.find_spec("trl") else "plain"
    require(
        "tools" not in args.scripts or (args.tool_model and peer == "trl"),
        "`tools` needs TRL and --tool-model. Run examples/calculator/run.sh for that model.",
    )
    require("distill" not in args.scripts or peer == "trl", "`distill` needs TRL as its peer. Install it.")
    require(
        not args.images or (peer == "trl" and set(args.scripts) <= {"dpo", "grpo"}),
        "--images needs TRL as the peer, and --scripts dpo or grpo.",
    )
    require(not args.lora_rank or (peer == "trl" and not args.images), "--lora-rank needs TRL, and no --images.")
    require(args.lora_rank or not args.quantize, "--quantize needs --lora-rank.")
    return peer


def vocabulary_texts(args: Args) -> Iterator[str]:
    """The first rows of the data, from which a random model learns its vocabulary."""
    sources = [source_rows(args.pairs, responses=2), source_rows(args.prompts, responses=0)]
    return (str(row.values) for rows in sources for row in islice(rows, 2000))


def main(args: Args) -> None:
    positive = "batch_size steps grpo_batch_size grpo_steps group_size max_new_tokens max_length repeats peer_limit"
    check_ranges(vars(args), positive, non_negative="system_tokens lora_rank")
    peer = choose_peer(args)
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
        args.model = random_models.resolve(args.model, Path(scratch), vocabulary_texts(args))
        for case in args.scripts:
            results[case] = bench(case, args, peer, peak, Path(scratch))
            if args.out:
                write_json(args.out, results)


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
