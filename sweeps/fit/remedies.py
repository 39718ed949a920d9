"""The search for the cheapest flags with which a run fits."""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from common.model import Model, quantisation
from common.model.parallel import parallel

Changes = dict[str, Any]  # new values of a script's flags

USE_ENGINE: Changes = {"engine": ["URL"]}
_SMALLEST_PACK = 1024


def remedy_ladder(flags: Any, model: Model, longest_row: int, devices_per_node: int) -> list[Changes]:
    """Ever costlier changes to `flags`. Each includes all that come before it."""
    ladder = []
    changes: Changes = {}
    for remedy in _remedies(flags, model, longest_row, devices_per_node):
        changes = changes | remedy
        ladder.append(changes)
    return ladder


def _remedies(flags: Any, model: Model, longest_row: int, devices_per_node: int) -> Iterator[Changes]:
    """Each change that saves memory and is not in use, cheapest first. LoRA is last, since it changes the objective."""
    tokens = flags.pack_tokens
    while tokens // 2 >= _SMALLEST_PACK and tokens > longest_row:
        tokens //= 2
        yield {"pack_tokens": tokens}
    if not flags.activation_checkpointing:
        yield {"activation_checkpointing": True}

    layouts = _wider_layouts(flags, model, devices_per_node)
    yield from ({name: size} for name, size in layouts if size <= devices_per_node)
    if hasattr(flags, "engine") and not flags.engine:
        yield USE_ENGINE
    yield from ({name: size} for name, size in layouts if size > devices_per_node)

    may_quantise = hasattr(flags, "quantize") and not flags.quantize and not quantisation.why_not(model)
    if may_quantise and flags.lora_rank:  # offloading would then move the whole model for each pack, to train little
        yield {"quantize": "nf4"}
    if not flags.optimizer_offload:
        yield {"optimizer_offload": True}
    if not flags.cpu_offload:
        yield {"cpu_offload": True}
    if hasattr(flags, "lora_rank") and not flags.lora_rank:
        yield {"lora_rank": 16}
        if may_quantise:
            yield {"quantize": "nf4"}


def _wider_layouts(flags: Any, model: Model, devices_per_node: int) -> list[tuple[str, int]]:
    """The sizes of expert and of context parallelism that are worth trying, each with its flag."""
    expert_sizes, context_sizes = parallel.sizes(model, flags.shard_size)
    # Within a node, the widest split of the experts costs no more than a narrower one.
    widest_in_a_node = max(size for size in expert_sizes if size <= devices_per_node)
    expert_sizes = [size for size in expert_sizes if size >= widest_in_a_node]
    layouts = [("expert_parallel", size) for size in expert_sizes if size > flags.expert_parallel]
    return layouts + [("context_parallel", size) for size in context_sizes if size > flags.context_parallel]


def cheapest(ladder: list[Changes], fits: Callable[[Changes], bool]) -> Changes | None:
    """The first rung of `ladder` that fits, less every change that it can do without. None if no rung fits."""
    rung = _first_that_fits(ladder, fits)
    if rung == len(ladder):
        return None
    changes = ladder[rung]
    below = ladder[rung - 1] if rung else {}
    inherited = [name for name, value in changes.items() if below.get(name) == value]
    for name in reversed(inherited):
        fewer = {other: value for other, value in changes.items() if other != name}
        is_needed_to_quantise = name == "lora_rank" and "quantize" in changes
        if not is_needed_to_quantise and fits(fewer):
            changes = fewer
    return changes


def _first_that_fits(ladder: list[Changes], fits: Callable[[Changes], bool]) -> int:
    """The index of that rung, or len(ladder). The search gallops before it bisects: most runs need an early rung."""
    low = high = 0
    while high < len(ladder) and not fits(ladder[high]):
        low = high + 1
        high += 1 + high // 2
    return bisect.bisect(ladder, False, low, min(high, len(ladder)), key=fits)


def as_command_line(changes: Changes) -> str:
    words = []
    for name, value in changes.items():
        words.append(f"--{name.replace('_', '-')}")
        if isinstance(value, list):
            words += value
        elif value is not True:
            words.append(str(value))
    return " ".join(words)
