"""Will it fit? Traces a script's own model code with fake tensors. It needs no GPU and no weights.

    python -m sweeps.fit dpo.py --devices 8 --device-gib 80 --model Qwen/Qwen2.5-7B-Instruct --max-length 2048

Flags other than those below go to the script. With --data, the longest rows are read from it; without, every row is
taken to fill --max-length. Exits with 0 if the run fits as given, and 1 if not.
"""

import bisect
import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from tyro.conf import Positional

from common.data import Chat, load_data
from common.flags import check_ranges, parse
from common.hub import ModelSource
from common.memory import USABLE
from common.messages import require, say
from common.model import model, parallel
from common.private import of_torch
from common.records import Workload
from common.run.memory_check import longest_prompt
from sweeps.command import errors_exit_with_2, import_script, workload
from sweeps.fit.tracer import Estimate, Tracer, shortened

GIB = 2**30
_SMALLEST_PACK = 1024


@dataclass
class Args:
    script: Positional[str]
    """One of the scripts, or a fork that keeps its `workload`, `build`, `shard` and `build_optimizers`."""
    devices: int = 8
    """Ranks over all nodes."""
    device_gib: float = 80.0
    """Memory of one device."""
    device: Literal["cuda", "cpu"] = "cuda"
    """Whose kernels and defaults to assume."""
    devices_per_node: int = 8
    """For the host memory."""
    prompt_tokens: int | None = None
    """Without --data: how much of --max-length is prompt. Default: the worst case."""
    mean_new_tokens: int | None = None
    """In GRPO: a completion's usual length, to count the sequences that run at once. Default: a quarter of the most."""


def remedies(flags: Any, args: Args, longest_row: int, built: model.Model) -> list[dict[str, Any]]:
    """Changes to the flags, cheapest first, each with all before it. LoRA is last, since it changes the objective."""
    for_experts, for_context = parallel.sizes(built, getattr(flags, "shard_size", None))
    near = max(size for size in for_experts if size <= args.devices_per_node)  # no dearer than a smaller one
    for_experts = [size for size in for_experts if size >= near]
    steps: list[tuple[str, Any]] = []
    tokens = flags.pack_tokens
    while tokens // 2 >= _SMALLEST_PACK and tokens > longest_row:
        steps.append(("pack_tokens", tokens := tokens // 2))
    steps.append(("activation_checkpointing", True))
    for inside_a_node in (True, False):
        for name, sizes in (("expert_parallel", for_experts), ("context_parallel", for_context)):
            steps += [(name, size) for size in sizes if (size <= args.devices_per_node) == inside_a_node]
        steps += [("engine", ["URL"])] * inside_a_node
    steps += [("optimizer_offload", True), ("cpu_offload", True), ("lora_rank", 16)]
    ladder: list[dict[str, Any]] = [{}]
    for name, value in steps:
        now = getattr(flags, name, value)
        if name == "pack_tokens" or (now < value if name.endswith("_parallel") else not now):
            ladder.append(ladder[-1] | {name: value})
    return ladder[1:]


def cheapest(ladder: list[dict[str, Any]], fits: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
    """The first that fits, less whatever it can do without."""
    at, failed = 0, -1
    while at < len(ladder) and not fits(ladder[at]):  # most runs need one of the first
        at, failed = at + 1 + at // 2, at
    if (at := bisect.bisect(ladder, False, failed + 1, min(at, len(ladder)), key=fits)) == len(ladder):
        return None
    changes = ladder[at]
    for name in [name for name in reversed(changes) if at and ladder[at - 1].get(name) == changes[name]]:
        fewer = {other: value for other, value in changes.items() if other != name}
        changes = fewer if fits(fewer) else changes
    return changes


def row_lengths(args: Args, flags: Any, work: Workload, source: ModelSource, read_data: bool) -> np.ndarray:
    """(rows, 1 + responses), as `Model.costliest_pack` takes them."""
    limit, new = source.max_length(flags.max_length), work.new_tokens
    if work.any_context:
        return np.array([[limit - new, *[new] * work.samples]] * work.rows)
    if read_data:
        chat = Chat(source, flags.chat_template, flags.template_args)
        options = {
            "eval_size": flags.eval_size,
            "columns": flags.columns,
            "responses": work.responses,
            "reserve": new,
        }
        data = load_data(chat, flags.data, flags.eval_data, max_length=limit, every_turn=work.every_turn, **options)
        if not new:
            return data.train.bounds(work.rows) if work.every_turn else data.train.lengths
    prompt = longest_prompt(data, work, limit) if read_data else args.prompt_tokens or (limit - new if new else 1)
    require(
        0 < prompt < limit, f"The prompt must have 1 to {limit - 1} tokens. Check --prompt-tokens and --max-length."
    )
    return np.array([[prompt, *([new] * work.samples if new else [limit - prompt] * work.responses)]] * work.rows)


def default_pack_tokens(built: model.Model, work: Workload, lengths: np.ndarray, args: Args) -> int:
    """As the run would choose on that device."""
    longest_sample = int(lengths[:, 0].max()) + work.new_tokens if work.samples else None
    return built.default_pack_tokens(args.device_gib * GIB if args.device == "cuda" else None, longest_sample)


def show(estimate: Estimate, args: Args) -> None:
    for name, size in (estimate.device | {"peak": estimate.peak}).items():
        say(f"  {name:14}{size / GIB:10.3f} GiB")
    if estimate.held and args.devices > 1:
        say(f"  for speed     {estimate.held / GIB:10.3f} GiB more, in which all weights stay gathered through a step")
    if estimate.sampling:
        say(f"  sampling      {estimate.sampling}")
    if sent := ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in estimate.sent.items() if size):
        say(
            f"  traffic       {sum(estimate.sent.values()) / 1e9:10,.1f} GB sent in a step, by arithmetic alone: {sent}"
        )
    per_node = min(args.devices, args.devices_per_node)
    say(f"  host memory   {estimate.host * per_node / GIB:10.3f} GiB for each node of {per_node} ranks")


def main(argv: list[str]) -> int:
    ours: list[str] = []
    theirs: list[str] = []
    names = {f"--{item.name.replace('_', '-')}" for item in dataclasses.fields(Args)} | {"--help"}
    target = ours
    for word in argv:
        if word.startswith("--"):
            target = ours if word.partition("=")[0].replace("_", "-") in names else theirs
        target.append(word)
    args = parse(Args, ours, description=__doc__)
    check_ranges(
        vars(args), positive="devices device_gib devices_per_node prompt_tokens mean_new_tokens", non_negative=""
    )
    script = import_script(args.script)
    flags = parse(script.Args, theirs)
    if flags.precision == "auto":
        flags.precision = "bf16" if args.device == "cuda" or model.compute_dtype("auto") == torch.bfloat16 else "fp32"
    source = ModelSource(flags.model, getattr(flags, "add_tokens", ()))
    read_data = any(word.partition("=")[0] in ("--data", "--config") for word in theirs)
    work = workload(script, flags)
    lengths = row_lengths(args, flags, work, source, read_data)

    torch.distributed.init_process_group("fake", store=of_torch.fake_store(), rank=0, world_size=args.devices)
    flags.pack_tokens = flags.pack_tokens or default_pack_tokens(script.build(source, flags), work, lengths, args)
    tracer = Tracer(script, source, lengths, args.device, args.device_gib * GIB, args.mean_new_tokens)
    room = USABLE * args.device_gib * GIB
    estimate = tracer.estimate(flags)
    say(f"Estimate for each of {args.devices} ranks. Activations include the gathered layers and their gradients.")
    show(estimate, args)
    if estimate.peak <= room:
        say(f"It fits in {USABLE:.0%} of {args.device_gib:g} GiB.")
        return 0
    say(f"It does not fit in {USABLE:.0%} of {args.device_gib:g} GiB.")
    if estimate.device["sampler"] > room:
        say("The sampler's whole copy of the model is too large for a device. More ranks will not help: use --engine.")
    ladder = remedies(flags, args, int(lengths.sum(1).max()), script.build(shortened(source)[0][0], flags))
    if estimate.device["sampler"] > room and hasattr(flags, "engine"):
        ladder = [{"engine": ["URL"]} | changes for changes in [{}, *ladder]]
    changes = cheapest(ladder, lambda changes: tracer.estimate(dataclasses.replace(flags, **changes)).peak <= room)
    if changes is None:
        say("No flags make it fit. Use more or larger devices, or a lower --max-length.")
        return 1
    words = (f"--{name.replace('_', '-')} {'URL' if name == 'engine' else value}" for name, value in changes.items())
    say(f"The cheapest flags that make it fit: {' '.join(words).replace(' True', '')}")
    show(tracer.estimate(dataclasses.replace(flags, **changes)), args)
    return 1


if __name__ == "__main__":
    with errors_exit_with_2():
        sys.exit(main(sys.argv[1:]))
