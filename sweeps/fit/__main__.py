"""Will it fit? Traces a script's own model code with fake tensors. It needs no GPU and no weights.

    python -m sweeps.fit dpo.py --devices 8 --device-gib 80 --model Qwen/Qwen2.5-7B-Instruct --max-length 2048

Flags other than those below go to the script. With --data, the longest rows are read from it; without, every row is
taken to fill --max-length, and a vision tower counts only with --image-args.
Exits with 0 if the run fits as given, and 1 if not.
"""

import dataclasses
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from tyro.conf import Positional

from common.data import Chat, load_data
from common.flags import check_ranges, parse
from common.hub import ModelSource
from common.memory import USABLE
from common.messages import require, say
from common.model import compute_dtype
from common.model.packs.sizing import Demand
from common.private import of_torch
from common.records import Workload
from common.run.memory_check import longest_prompt
from sweeps.fit.remedies import USE_ENGINE, Changes, as_command_line, cheapest, remedy_ladder
from sweeps.fit.standins import source_like
from sweeps.fit.tracer import Estimate, Tracer, shortened
from sweeps.lib.command import errors_exit_with_2, import_script, workload

GIB = 2**30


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


def split_command_line(argv: list[str]) -> tuple[list[str], list[str]]:
    """The words for this tool, and those for the script. Values go where the flag before them went."""
    tool_flags = {f"--{flag.name.replace('_', '-')}" for flag in dataclasses.fields(Args)} | {"--help"}
    tool_words: list[str] = []
    script_words: list[str] = []
    target = tool_words
    for word in argv:
        if word.startswith("--"):
            flag = word.partition("=")[0].replace("_", "-")
            target = tool_words if flag in tool_flags else script_words
        target.append(word)
    return tool_words, script_words


def demand_of(args: Args, flags: Any, work: Workload, source: ModelSource, read_data: bool) -> tuple[Demand, int]:
    """What the run's data would ask of its packs, and the tokens in its longest prompt.

    Without `read_data`, all rows are as long as they may be, and share nothing with one another. Reading the data also
    sets `flags.max_length` to the limit that the run would choose.
    """
    max_length = source.max_length(flags.max_length)
    rows = None
    if work.any_context:
        prompt = max_length - work.new_tokens
        return Demand.of_sampled(rows, prompt, work), prompt
    if read_data:
        data = load_data(
            Chat(source, flags.chat_template, flags.template_args),
            flags.data,
            flags.eval_data,
            eval_size=flags.eval_size,
            max_length=flags.max_length,
            columns=flags.columns,
            responses=work.responses,
            reserve=work.new_tokens,
            every_turn=work.every_turn,
        )
        max_length = flags.max_length = data.max_length
        rows = data.train
        if not work.samples:
            return Demand.of_stored(rows, work), int(rows.lengths[:, 0].max())
        prompt = longest_prompt(data, work, max_length)
    else:
        worst_case = max_length - work.new_tokens if work.new_tokens else 1
        prompt = args.prompt_tokens or worst_case
    require(
        0 < prompt < max_length,
        f"The prompt must have 1 to {max_length - 1} tokens. Check --prompt-tokens and --max-length.",
    )
    if work.samples:
        return Demand.of_sampled(rows, prompt, work), prompt
    lengths = np.array([[prompt] + [max_length - prompt] * work.responses] * work.rows)
    return Demand(lengths, split=work.every_turn), prompt


def show(estimate: Estimate, args: Args) -> None:
    for name, size in (estimate.device | {"peak": estimate.peak}).items():
        say(f"  {name:14}{size / GIB:10.3f} GiB")
    if estimate.kept_gathered and args.devices > 1:
        extra_gib = estimate.kept_gathered / GIB
        say(f"  for speed     {extra_gib:10.3f} GiB more, in which all weights stay gathered through a step")
    if estimate.sampling:
        say(f"  sampling      {estimate.sampling}")
    if causes := ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in estimate.sent.items() if size):
        sent_gb = sum(estimate.sent.values()) / 1e9
        say(f"  traffic       {sent_gb:10,.1f} GB sent in a step, by arithmetic alone: {causes}")
    per_node = min(args.devices, args.devices_per_node)
    say(f"  host memory   {estimate.host * per_node / GIB:10.3f} GiB for each node of {per_node} ranks")


def suggest_flags(tracer: Tracer, ladder: list[Changes], flags: Any, usable_bytes: float, args: Args) -> None:
    """Print the cheapest changes in `ladder` that make the run fit, with their estimate."""

    def estimate_with(changes: Changes) -> Estimate:
        return tracer.estimate(dataclasses.replace(flags, **changes))

    remedy = cheapest(ladder, fits=lambda changes: estimate_with(changes).peak <= usable_bytes)
    if remedy is None:
        say("No flags make it fit. Use more or larger devices, or a lower --max-length.")
    else:
        say(f"The cheapest flags that make it fit: {as_command_line(remedy)}")
        show(estimate_with(remedy), args)


def script_flags(script: ModuleType, words: list[str], device: str) -> Any:
    """The script's `Args`, with the precision that `auto` would mean on `device`."""
    flags = parse(script.Args, words)
    if flags.precision == "auto":
        flags.precision = "bf16" if device == "cuda" or compute_dtype("auto") == torch.bfloat16 else "fp32"
    return flags


def main(argv: list[str]) -> int:
    tool_words, script_words = split_command_line(argv)
    args = parse(Args, tool_words, description=__doc__)
    check_ranges(
        vars(args), positive="devices device_gib devices_per_node prompt_tokens mean_new_tokens", non_negative=""
    )
    script = import_script(args.script)
    flags = script_flags(script, script_words, args.device)
    source = source_like(flags.model, getattr(flags, "add_tokens", ()), getattr(flags, "image_args", "{}"))
    read_data = any(word.partition("=")[0] in ("--data", "--config") for word in script_words)
    work = workload(script, flags)
    demand, prompt_tokens = demand_of(args, flags, work, source, read_data)

    torch.distributed.init_process_group("fake", store=of_torch.fake_store(), rank=0, world_size=args.devices)
    tracer = Tracer(script, source, demand, prompt_tokens, args.device, args.device_gib * GIB, args.mean_new_tokens)
    flags.pack_tokens = tracer.pack_size(flags).tokens
    usable_bytes = USABLE * args.device_gib * GIB
    estimate = tracer.estimate(flags)
    say(f"Estimate for each of {args.devices} ranks. Activations include the gathered layers and their gradients.")
    show(estimate, args)
    if estimate.peak <= usable_bytes:
        say(f"It fits in {USABLE:.0%} of {args.device_gib:g} GiB.")
        return 0

    say(f"It does not fit in {USABLE:.0%} of {args.device_gib:g} GiB.")
    needs_engine = estimate.device["sampler"] > usable_bytes
    if needs_engine:
        say("The sampler's whole copy of the model is too large for a device. More ranks will not help: use --engine.")
    short_source, _ = shortened(source)[0]
    longest_row = int(demand.lengths.sum(1).max())
    ladder = remedy_ladder(flags, script.build(short_source, flags), longest_row, args.devices_per_node)
    if needs_engine and hasattr(flags, "engine"):
        ladder = [USE_ENGINE] + [USE_ENGINE | changes for changes in ladder]
    suggest_flags(tracer, ladder, flags, usable_bytes, args)
    return 1


if __name__ == "__main__":
    with errors_exit_with_2():
        sys.exit(main(sys.argv[1:]))
