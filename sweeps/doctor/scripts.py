"""Runs the scripts themselves, in this process: a few steps beside the plain path, and a few for speed."""

import gc
import io
import json
import os
import random
import statistics
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from common import distributed, records
from common.distributed import utilisation
from common.files import read_json
from common.hub import ModelSource
from common.messages import require
from common.model import Model, model
from sweeps.bench import flops
from sweeps.lib.command import ROOT, import_script
from sweeps.lib.random_models import PREFIX, random_text, resolve_for_random_text
from sweeps.lib.results import Record

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}
DENSE_MODEL = "qwen3-tiny"
CASES = [(script, DENSE_MODEL) for script in ("sft.py", "reward.py", "dpo.py", "grpo.py", "distill.py")]
CASES += [("dpo.py", "gpt-oss-tiny"), ("grpo.py", "qwen3.5-tiny")]
QUANTISED = {"lora_rank": 4, "quantize": "nf4"}
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.1}  # relative
_COLUMNS = {
    "sft.py": ["prompt", "response"],
    "reward.py": ["prompt", "chosen", "rejected"],
    "dpo.py": ["prompt", "chosen", "rejected"],
    "grpo.py": ["prompt"],
    "distill.py": ["prompt", "response", "hint"],
}
_SCRIPT_FLAGS: dict[str, dict[str, Any]] = {
    "grpo.py": {"reward": [f"{__name__}:by_tokens"], "group_size": 2, "max_new_tokens": 6},
    "distill.py": {"off_policy": True, "teacher_context": "hint", "divergence": "jsd"},
}


def by_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that changes with any sampled token."""
    return [float(sum(ids)) for ids in completion_ids]


def shared_random_name() -> str:
    """A random name that is the same on every rank."""
    return distributed.gather(os.urandom(4).hex())[0]


def _run(
    script: str, rows: list[dict[str, str]], scratch: Path, disable: str = "", **flags: Any
) -> tuple[dict[str, Any], list[Record]]:
    """Train on `rows` without the fast paths in `disable`. Returns the kernels that the run chose, and its metrics."""
    folder = scratch / shared_random_name()
    data = folder / "rows.jsonl"
    module = import_script(ROOT / script)
    if distributed.rank() == 0:
        folder.mkdir()
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    distributed.barrier()
    with mock.patch.dict(os.environ, {"PLAINTUNE_DISABLE": disable} if disable else {}):
        module.main(module.Args(data=[str(data)], run_dir=str(folder / "run"), eval_size=0, save_every=0, **flags))
    gc.collect()
    distributed.barrier()
    return read_json(folder / "run/config.json")["kernels"], records.read_lines(folder / "run/metrics.jsonl")


def compare(script: str, model_name: str, dtype: torch.dtype, folder: Path, **more_flags: Any) -> str:
    """Take two steps on the fast path and two on the plain path, and require that their metrics agree."""
    batch_size = max(4, distributed.world())
    flags: dict[str, Any] = {
        "model": resolve_for_random_text(PREFIX + model_name, folder),
        "precision": PRECISIONS[dtype],
        "batch_size": batch_size,
        "max_steps": 2,
        "lr": 1e-4,
        "pack_tokens": 96,
        **_SCRIPT_FLAGS.get(script, {}),
        **more_flags,
    }
    generator = random.Random(0)
    rows = [
        {column: random_text(generator, generator.randint(5, 30)) for column in _COLUMNS[script]}
        for _ in range(2 * batch_size)
    ]
    kernels, fast = _run(script, rows, folder, **flags)
    # A run that fell back to the plain path would agree with it whatever the kernels do.
    require(_is_fast_path(kernels), "the self-check gave up the fast path")
    with redirect_stdout(io.StringIO()):  # this run warns of the paths that are turned off
        _, plain = _run(script, rows, folder, "packing,head,kernels,graphs,gathered", **flags)
    if script == "grpo.py":
        return _compare_sampled(fast, plain, _TOLERANCES[dtype])
    return _compare_metrics(fast, plain, ["train/loss", "train/grad_norm"], _TOLERANCES[dtype])


def _is_fast_path(kernels: dict[str, Any]) -> bool:
    fast_sampler = "CUDA graphs" if kernels["device"] == "cuda" else "paged"
    if "sampler" in kernels and fast_sampler not in kernels["sampler"]:
        return False
    return bool(
        kernels["layout"] == "shared-prefix packs" and kernels["fused_by"] and kernels["head"] != "whole logits"
    )


def _compare_sampled(fast: list[Record], plain: list[Record], tolerance: float) -> str:
    """Compare GRPO's runs, whose loss is near 0. Rounding may change a sample, and then only the entropy compares."""
    gap = max(record["train/sampler_gap"] for record in fast)
    require(gap <= tolerance / 2, f"the sampler's log-probs are {gap:.2g} from the trainer's")
    has_same_samples = all(a["train/reward"] == b["train/reward"] for a, b in zip(fast, plain, strict=True))
    names = ["train/entropy", "train/grad_norm"] if has_same_samples else ["train/entropy"]
    return f"{_compare_metrics(fast, plain, names, tolerance)}; sampler gap {gap:.1g}"


def _compare_metrics(fast: list[Record], plain: list[Record], names: list[str], tolerance: float) -> str:
    errors = {name: max(abs(a[name] / b[name] - 1) for a, b in zip(fast, plain, strict=True)) for name in names}
    finding = ", ".join(f"{name.removeprefix('train/')} within {error:.1g}" for name, error in errors.items())
    require(all(error <= tolerance for error in errors.values()), f"{finding}; the limit is {tolerance}")
    return finding


def speed(model_name: str, dtype: torch.dtype, folder: Path) -> str:
    """Time four steps of sft.py. The first is left out of the figures."""
    source = ModelSource(resolve_for_random_text(model_name, folder))
    rows = _two_packs_per_rank(source, dtype)
    flags: dict[str, Any] = {"model": source.name, "batch_size": len(rows), "max_steps": 4, "lr": 1e-4}
    stated_peak = utilisation.peak_flops(dtype)
    matmul_peak = flops.matmul_peak(dtype)
    with mock.patch.dict(os.environ, PLAINTUNE_PEAK_TFLOPS=str((stated_peak or matmul_peak) / 1e12)):
        _, metrics = _run("sft.py", rows, folder, precision=PRECISIONS[dtype], **flags)

    def median(name: str) -> float:
        return statistics.median(record[name] for record in metrics[1:])

    rate = median("perf/tokens_per_second")
    row_tokens = rate * median("perf/step_seconds") / len(rows)
    mfu = median("perf/mfu")
    peak = f"the {matmul_peak / 1e12:.3g} TFLOP/s that a large matmul reaches"
    if stated_peak:
        peak = f"its {stated_peak / 1e12:.4g} TFLOP/s, and {mfu * stated_peak / matmul_peak:.0%} of {peak}"
    return (
        f"{rate:,.0f} tokens/s in rows of {row_tokens:,.0f}; MFU {mfu:.0%} of {peak}; "
        f"host share {median('perf/host_share'):.0%}; peak {metrics[-1]['perf/peak_memory_gib']:.1f} GiB"
    )


def _two_packs_per_rank(source: ModelSource, dtype: torch.dtype) -> list[dict[str, str]]:
    """Rows of random text that fill two packs of the default size on each rank."""
    generator = random.Random(0)
    row_tokens = model.PACK_TOKENS[distributed.device().type] // 4
    rows_per_rank = 2 * Model(source, dtype, max_length=4096).pack_tokens // row_tokens
    tokens_in_999_words = len(source.tokenizer(random_text(generator, 999))["input_ids"])
    words = int((row_tokens - 64) * 999 / tokens_in_999_words)  # 64 tokens are left for the prompt and the template
    count = rows_per_rank * distributed.world()
    return [{"prompt": "Go", "response": random_text(generator, words)} for _ in range(count)]
