"""Times GRPO's rollouts where they are hard. Run it from a clone, and nothing else meanwhile.

    python -m sweeps.bench.rollouts slow-tools --out runs/bench

slow-tools: a step beside its slowest episode. small-cache: sampling in 8,000 tokens beside an ample cache.
staleness: 1 beside 0, with tools as slow as training.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from tyro.conf import Positional

from common import distributed, records
from common.flags import parse
from common.hub import ModelSource
from common.messages import require
from common.model import Model, load_weights
from common.rollouts import Request, Sampler, loop
from sweeps.command import ROOT, errors_exit_with_2

EXAMPLE = ROOT / "examples/calculator"


@dataclass
class Args:
    case: Positional[Literal["slow-tools", "small-cache", "staleness"]]
    out: Path
    """A folder for the models, data and runs."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A random model of 4 layers and hidden size 64 is made from its config and tokenizer."""
    steps: int = 4
    """In each run."""


class Sleepy:
    """An environment in which a share of the calls sleep. Its clock is the reward functions' to read."""

    def reset(self, share: float, seconds: float, **row: Any) -> None:
        self._share, self._seconds, self.slept, self._began = share, seconds, 0.0, time.perf_counter()

    def wait(self) -> str:
        """Wait."""
        time.sleep(seconds := self._seconds * (random.SystemRandom().random() < self._share))
        self.slept += seconds
        return "ok"

    def get_reward(self) -> float:
        self.took = time.perf_counter() - self._began
        return random.random()


def clock(environments: list[Sleepy], log_metric: Any, **_: Any) -> list[None]:
    log_metric("slowest", max(each.took for each in environments))
    log_metric("asleep", max(each.slept for each in environments))
    return [None] * len(environments)


def train(script: str, folder: Path, *words: Any) -> list[dict[str, Any]]:
    shared = [f"--run-dir={folder}", "--eval-size=0", "--save-every=0", "--precision=fp32"]
    done = subprocess.run([sys.executable, ROOT / script, *shared, *map(str, words)], capture_output=True, text=True)
    require(not done.returncode, f"{script} failed:\n{done.stderr[-2000:]}")
    return records.read_lines(folder / "metrics.jsonl")


def write_rows(path: Path, rows: list[Any]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def small_model(args: Args) -> Path:
    from transformers import AutoModelForCausalLM

    if not (folder := args.out / "small").is_dir():
        source = ModelSource(args.model)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 32}
        source.config.update(sizes | {"num_attention_heads": 2, "num_key_value_heads": 2})
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(source.config, dtype=torch.float32).save_pretrained(folder)
        source.tokenizer.chat_template = (EXAMPLE / "template.jinja").read_text()
        source.tokenizer.save_pretrained(folder)
    return folder


def waiting(args: Args, name: str, share: float, seconds: float, *more: str) -> list[dict[str, Any]]:
    """Steps of 32 episodes, by a small model that was taught to call `wait` three times."""
    from transformers.utils import get_json_schema

    call = [{"role": "assistant", "tool_calls": [{"name": "wait"}]}, {"role": "tool", "content": "ok"}]
    chat = {"messages": [{"role": "user", "content": "Go"}, *call * 4], "tools": [get_json_schema(Sleepy().wait)]}
    chats = write_rows(args.out / "chats.jsonl", [chat] * 300)
    train("sft.py", args.out / "sft", "--model", small_model(args), "--data", chats, "--batch-size=1", "--lr=5e-3")
    rows = write_rows(args.out / f"{name}.jsonl", [{"prompt": "Go", "share": share, "seconds": seconds}] * 4)
    given = "--model", args.out / "sft/model", "--data", rows, f"--max-steps={args.steps}", "--temperature=0.7"
    ours = f"--environment={__spec__.name}:Sleepy", f"--reward={__spec__.name}:clock"
    sizes = "--batch-size=4", "--max-turns=4", "--max-new-tokens=160", "--max-length=256"
    return train("grpo.py", args.out / f"{name}-{os.getpid()}", *given, *ours, *sizes, *more)


def slow_tools(args: Args) -> None:
    for step in waiting(args, "slow-tools", 0.1, 5):
        took, slowest, asleep = (
            step[k] for k in ("perf/step_seconds", "train/reward/clock/slowest", "train/reward/clock/asleep")
        )
        print(
            f"{step['train/tool_calls']:.2f} calls an episode; step {took:.1f} s; slowest episode {slowest:.1f} s "
            f"(longest sleep {asleep:g} s): {took / slowest:.2f}x"
        )


def staleness(args: Args) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // 2)))  # sampling takes the rest

    def steady(name: str, pause: float, lag: int) -> list[float]:
        steps = waiting(args, name, 1, pause, f"--max-staleness={lag}", "--updates-per-step=8")[1 : args.steps - 1]
        return [
            statistics.fmean(step[f"perf/{part}_seconds"] for step in steps) for part in ("step", "generate", "train")
        ]

    _, sampling, training = steady("untimed", 0, 0)
    results = [steady(f"staleness-{lag}", max(0, training - sampling) / 3, lag) for lag in (0, 1)]
    for lag, (step, waited, trained) in enumerate(results):
        print(f"staleness {lag}: {step:.1f} s a step, {waited:.1f} waiting, {trained:.1f} training")
    print(f"{results[0][0] / results[1][0]:.2f}x as fast")


def stop_at(length: int, ids: list[int], seen: int) -> int | None:
    return length if len(ids) >= length else None


def small_cache(args: Args) -> None:
    distributed.start()
    policy = Model(ModelSource(str(small_model(args))), torch.float32, max_length=4096)
    load_weights(policy)
    generator = random.Random(0)
    for long in ([4000, 2000, 1000, 500], [4000, 4000, 3000, 1000]):
        lengths, results = long + [generator.randint(10, 100) for _ in range(60)], []
        generator.shuffle(lengths)
        for tokens in (None, 8000):
            copy = Model(policy.source, torch.float32, max_length=4096, trainable=False)
            sizes = {"max_new_tokens": 4000, "max_prompt_tokens": 40, "prompts": 8, "samples": 8}
            sampler = Sampler(copy, (), temperature=1.0, cache_tokens=tokens, **sizes)
            sampler.refresh(policy)
            requests = [Request([100 + i // 8] * 40, (i,), 4000, partial(stop_at, n)) for i, n in enumerate(lengths)]
            began = time.perf_counter()
            replies = loop.run(loop.together(map(sampler.sample, requests)))
            results.append((time.perf_counter() - began, replies))
        (ample, expected), (small, found) = results
        print(f"{long}: {ample:.1f} s ample, {small:.1f} s small: {small / ample:.2f}x; same: {found == expected}")


if __name__ == "__main__":
    with errors_exit_with_2():
        chosen = parse(Args, description=__doc__)
        chosen.out.mkdir(parents=True, exist_ok=True)
        {"slow-tools": slow_tools, "small-cache": small_cache, "staleness": staleness}[chosen.case](chosen)
