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
from sweeps import random_models
from sweeps.bench import flops
from sweeps.command import ROOT, import_script

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}
CASES = [(script, "qwen3-tiny") for script in ("sft.py", "reward.py", "dpo.py", "grpo.py", "distill.py")]
CASES += [("dpo.py", "gpt-oss-tiny"), ("grpo.py", "qwen3.5-tiny")]
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.1}  # relative
_WORDS = "a boat came down the river at dawn with tea and old maps for nobody on this island".split()  # noqa: SIM905


def _sentence(generator: random.Random, words: int) -> str:
    return " ".join(generator.choices(_WORDS, k=words))


def _model(name: str, folder: Path) -> str:
    return random_models.resolve(name, folder, [_sentence(random.Random(0), 999)])


def _run(script: str, rows: list[Any], folder: Path, disable: str = "", **flags: Any) -> tuple[Any, list[Any]]:
    """The kernels that it chose, and its metrics."""
    folder /= distributed.gather(os.urandom(4).hex())[0]
    data, module = folder / "rows.jsonl", import_script(ROOT / script)
    if distributed.rank() == 0:
        folder.mkdir()
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    distributed.barrier()
    with mock.patch.dict(os.environ, {"PLAINTUNE_DISABLE": disable} if disable else {}):
        module.main(module.Args(data=[str(data)], run_dir=str(folder / "run"), eval_size=0, save_every=0, **flags))
    gc.collect()
    distributed.barrier()
    return read_json(folder / "run/config.json")["kernels"], records.read_lines(folder / "run/metrics.jsonl")


def compare(script: str, name: str, dtype: torch.dtype, folder: Path) -> str:
    """The fast path must not have fallen back, since a run that does is right whatever the kernels do."""
    generator, size = random.Random(0), max(4, distributed.world())
    flags: dict[str, Any] = {"batch_size": size, "max_steps": 2, "lr": 1e-4, "pack_tokens": 96}
    flags |= {"model": _model(random_models.PREFIX + name, folder), "precision": PRECISIONS[dtype]}
    columns = {"sft.py": ["response"], "grpo.py": [], "distill.py": ["response", "hint"]}.get(
        script, ["chosen", "rejected"]
    )
    rows = [
        {key: _sentence(generator, generator.randint(5, 30)) for key in ["prompt", *columns]} for _ in range(2 * size)
    ]
    if script == "grpo.py":
        flags |= {"reward": [f"{__name__}:by_tokens"], "group_size": 2, "max_new_tokens": 6}
    if script == "distill.py":
        flags |= {"off_policy": True, "teacher_context": "hint", "divergence": "jsd"}
    kernels, fast = _run(script, rows, folder, **flags)
    is_fast = kernels["layout"] == "shared-prefix packs" and kernels["fused_by"] and kernels["head"] != "whole logits"
    sampler = "CUDA graphs" if kernels["device"] == "cuda" else "paged"
    require(is_fast and sampler in kernels.get("sampler", sampler), "the self-check gave up the fast path")
    with redirect_stdout(io.StringIO()):  # its warnings are of what we turn off
        _, plain = _run(script, rows, folder, "packing,head,kernels,graphs,gathered", **flags)

    names, note = ["train/loss", "train/grad_norm"], ""
    if script == "grpo.py":  # its loss is near 0. Rounding may change a sample, and then only its entropy compares
        gap = max(record["train/sampler_gap"] for record in fast)
        require(gap <= _TOLERANCES[dtype] / 2, f"the sampler's log-probs are {gap:.2g} from the trainer's")
        is_alike = all(a["train/reward"] == b["train/reward"] for a, b in zip(fast, plain, strict=True))
        names, note = ["train/entropy", "train/grad_norm"][: 1 + is_alike], f"; sampler gap {gap:.1g}"
    errors = {key: max(abs(a[key] / b[key] - 1) for a, b in zip(fast, plain, strict=True)) for key in names}
    found = ", ".join(f"{key.removeprefix('train/')} within {error:.1g}" for key, error in errors.items())
    require(
        all(error <= _TOLERANCES[dtype] for error in errors.values()), f"{found}; the limit is {_TOLERANCES[dtype]}"
    )
    return found + note


def by_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids)) for ids in completion_ids]


def speed(name: str, dtype: torch.dtype, folder: Path) -> str:
    """Two default packs for each rank in a step. The first step is left out."""
    source, generator, world = ModelSource(_model(name, folder)), random.Random(0), distributed.world()
    tokens = model.PACK_TOKENS[distributed.device().type] // 4
    count = 2 * Model(source, dtype, max_length=4096).pack_tokens // tokens
    words = int((tokens - 64) * 999 / len(source.tokenizer(_sentence(generator, 999))["input_ids"]))
    rows = [{"prompt": "Go", "response": _sentence(generator, words)} for _ in range(count * world)]
    flags: dict[str, Any] = {"model": source.name, "batch_size": len(rows), "max_steps": 4, "lr": 1e-4}
    stated, matmul = utilisation.peak_flops(dtype), flops.matmul_peak(dtype)
    with mock.patch.dict(os.environ, PLAINTUNE_PEAK_TFLOPS=str((stated or matmul) / 1e12)):
        _, metrics = _run("sft.py", rows, folder, precision=PRECISIONS[dtype], **flags)
    seconds, rate, mfu, host_share = (
        statistics.median(step[f"perf/{key}"] for step in metrics[1:])
        for key in ("step_seconds", "tokens_per_second", "mfu", "host_share")
    )
    measured = f"the {matmul / 1e12:.3g} TFLOP/s that a large matmul reaches"
    peak = f"its {stated / 1e12:.4g} TFLOP/s, and {mfu * stated / matmul:.0%} of {measured}" if stated else measured
    return (
        f"{rate:,.0f} tokens/s in rows of {rate * seconds / len(rows):,.0f}; MFU {mfu:.0%} of {peak}; "
        f"host share {host_share:.0%}; peak {metrics[-1]['perf/peak_memory_gib']:.1f} GiB"
    )
