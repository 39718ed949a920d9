"""Will it fit? Traces a script's own model code with fake tensors. It needs no GPU and no weights.

    python -m sweeps.fit dpo.py --devices 8 --device-gib 80 --model Qwen/Qwen2.5-7B-Instruct --max-length 2048

Flags other than those below go to the script. With --data, the longest rows are read from it; without, every row is
taken to fill --max-length. Exits with 0 if the run fits as given, and 1 if not.
"""

import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from tyro.conf import Positional

from common import distributed, memory
from common.data import load_data
from common.data.chat import Chat
from common.flags import check_ranges, parse
from common.hub import ModelSource
from common.kernels import flash
from common.memory import USABLE
from common.messages import require, say
from common.model import head, model
from common.model.weights import allocate
from common.records import Workload
from common.rollouts.decoding import MAX_ROWS, cache_layout
from common.rollouts.sampler import BESIDE, default_cache_tokens
from common.run import checkpoint
from sweeps.command import errors_exit_with_2, import_script, workload

GIB = 2**30
_SMALLEST_PACK = 1024
_STATE = ("weights", "gradients", "optimizer")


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


@dataclass
class Estimate:
    device: dict[str, int]  # bytes at the peak, by use
    host: int  # bytes for one rank
    sampling: str = ""  # what the sampler's cache holds

    @property
    def peak(self) -> int:
        return sum(self.device.values())


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(distributed.local(tensor).untyped_storage().nbytes() for tensor in tensors)


def _parameters(scorer: ModelSource) -> int:
    from transformers import AutoModelForSequenceClassification

    with torch.device("meta"):
        return AutoModelForSequenceClassification.from_config(scorer.config).num_parameters()


class Tracer:
    """Stands in for rank 0, which has the largest shards."""

    def __init__(self, args: Args, script: ModuleType, source: ModelSource, lengths: np.ndarray) -> None:
        self._args, self._script, self._source, self._lengths = args, script, source, lengths
        self._process_bytes = int(memory.peak_gib() * GIB)  # Python, torch and the tokenizer
        self._traced: dict[str, Estimate] = {}

    def estimate(self, flags: Any) -> Estimate:
        on_device = dataclasses.replace(flags, cpu_offload=False)
        if repr(on_device) not in self._traced:
            self._traced[repr(on_device)] = self._trace(on_device)
        found = self._traced[repr(on_device)]
        if not flags.cpu_offload or self._args.device == "cpu":
            return found
        moved = (*_STATE, "reference")
        host = found.host + sum(found.device[name] for name in moved)
        return Estimate(found.device | dict.fromkeys(moved, 0), host, found.sampling)

    def _as_on_the_device(self, built: model.Model) -> model.Model:
        if self._args.device == "cuda":
            built.head = dataclasses.replace(built.head, tile_elements=head.TILE_ELEMENTS["cuda"])
            half = built.dtype != torch.float32  # flash-attn, which also serves softcaps, allocates what torch's does
            built.attention_kernels = [flash.TORCH_FLASH._replace(serves=lambda *_: True)] if half else [flash.PLAIN]
        return built

    def _trace(self, flags: Any) -> Estimate:
        script, work = self._script, workload(self._script, flags)
        policy = script.shard(self._as_on_the_device(script.build(self._source, flags)), flags)
        lengths = np.array(work.sampled_lengths(int(self._lengths[:, 0].max()))) if work.samples else self._lengths
        trees = work.every_turn or work.any_context
        pack = policy.costliest_pack(lengths, work.rows, bool(work.samples) or work.every_turn, trees)
        others, sampling = {"reference": 0, "sampler": 0}, ""
        with FakeTensorMode(allow_non_fake_inputs=True):
            allocate(policy)
            trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
            of_first_release = lambda *_: [torch.optim.AdamW(trained, fused=True)]  # noqa: E731
            optimizers = getattr(script, "build_optimizers", of_first_release)(policy, flags)
            checkpoint.allocate_state(policy, *optimizers)
            state = [value for each in optimizers for values in each.state.values() for value in values.values()]
            resident = dict(
                zip(_STATE, map(_bytes, (policy.parameters(), [p.grad for p in trained], state)), strict=True)
            )
            tracker = FSDPMemTracker(policy)
            with tracker:
                policy(pack).sum().backward()
            peak = sum(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values())
            released = policy.dtype.itemsize * sum(tensor.numel() for tensor in trained)
            largest = max(_bytes([parameter]) for parameter in policy.parameters())
        activations = peak - resident["weights"] - resident["gradients"]
        for name in work.frozen:
            frozen = script.shard(script.build(ModelSource(name), flags, trainable=False), flags)
            others["reference"] += _bytes(frozen.parameters())
        if work.samples:
            scorers = [ModelSource(spec.removeprefix("model:")) for spec in work.rewards if spec.startswith("model:")]
            others |= {"reward models": policy.dtype.itemsize * sum(map(_parameters, scorers))} if scorers else {}
            held = sum(others.values()) + sum(resident.values())
            weights, cache, sampling = (0, 0, "") if work.engine else self._sampler(flags, work, held)
            lent = 0 if work.engine or work.staleness else released + cache  # by `Sampler.release`
            others["sampler"] = weights + cache - min(lent, activations)
        device = resident | others | {"activations": activations}
        host = self._process_bytes + 2 * largest  # a checkpoint passes through the host tensor by tensor
        return Estimate(device, host, sampling)

    def _sampler(self, flags: Any, work: Workload, held: int) -> tuple[int, int, str]:
        """The bytes of its weights and of its cache, beside `held` others, and how many sequences it runs."""
        copy = self._script.build(self._source, flags, trainable=False)
        weights, prompts = _bytes(copy.parameters()), math.ceil(work.rows / self._args.devices)
        prompt_tokens = int(self._lengths[:, 0].max())
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            allocate(copy)
            if copy.route.layout == "padded":  # transformers' cache, for one group at a time
                ids = torch.zeros(work.samples, prompt_tokens + work.new_tokens, dtype=torch.int64)
                output = copy.hf.base_model(input_ids=ids, use_cache=True)
                cache = getattr(output, "cache", None) or output.past_key_values
                states = [value for layer in cache.layers for value in torch.utils._pytree.tree_leaves(vars(layer))]
                return weights, _bytes(v for v in states if isinstance(v, Tensor)), f"{work.samples} sequences at once"
            layout = cache_layout(copy, longest := prompt_tokens + work.new_tokens)
        rows, device = min(MAX_ROWS, prompts * work.samples * (1 + work.staleness)), self._args.device_gib * GIB
        spare = BESIDE * device if work.staleness else USABLE * device - held - weights
        tokens = default_cache_tokens(copy, layout, rows * longest, rows, spare)
        tokens = min(work.cache_tokens or tokens, rows * longest)
        lengths = sorted({work.new_tokens, self._args.mean_new_tokens or max(1, work.new_tokens // 4)})
        counts = [max(1, min(rows, int(tokens / (n + prompt_tokens / work.samples)))) for n in lengths]
        at_once = ", ".join(
            f"{count} sequences at once of {n:,} new tokens" for count, n in zip(counts, lengths, strict=True)
        )
        return weights, layout.bytes(tokens, rows), f"a cache of {tokens:,} tokens: {at_once}"


def remedies(flags: Any, longest_row: int) -> Iterator[dict[str, Any]]:
    """Changes to the flags, cheapest first. Those that keep the objective come before LoRA, which does not."""
    packs = [flags.pack_tokens]
    while packs[-1] // 2 >= _SMALLEST_PACK and packs[-1] > longest_row:
        packs.append(packs[-1] // 2)
    steps: list[dict[str, Any]] = [
        {},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "cpu_offload": True},
    ]
    for lora in ({}, {"lora_rank": 16})[: 1 + (not flags.lora_rank)]:
        for step in steps:
            for pack_tokens in packs:
                changes = lora | step | {"pack_tokens": pack_tokens}
                if changes := {name: value for name, value in changes.items() if getattr(flags, name) != value}:
                    yield changes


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
        rows = load_data(
            chat, flags.data, flags.eval_data, max_length=limit, every_turn=work.every_turn, **options
        ).train
        lengths = rows.bounds(work.rows) if work.every_turn else rows.lengths
        if not new:
            return lengths
    prompt = int(lengths.max()) if read_data else args.prompt_tokens or (limit - new if new else 1)
    require(
        0 < prompt < limit, f"The prompt must have 1 to {limit - 1} tokens. Check --prompt-tokens and --max-length."
    )
    return np.array([[prompt, *([new] * work.samples if new else [limit - prompt] * work.responses)]] * work.rows)


def show(estimate: Estimate, args: Args) -> None:
    for name, size in (estimate.device | {"peak": estimate.peak}).items():
        say(f"  {name:14}{size / GIB:10.3f} GiB")
    if estimate.sampling:
        say(f"  sampling      {estimate.sampling}")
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
    flags.pack_tokens = flags.pack_tokens or model.PACK_TOKENS[args.device]
    if flags.precision == "auto":
        flags.precision = "bf16" if args.device == "cuda" or model.compute_dtype("auto") == torch.bfloat16 else "fp32"
    source = ModelSource(flags.model)
    if not hasattr(script, "workload"):
        say(f"{args.script} has no `workload`, so it is taken to hold what the first release's scripts do.")
    read_data = any(word.partition("=")[0] == "--data" for word in theirs)
    lengths = row_lengths(args, flags, workload(script, flags), source, read_data)

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.devices)
    tracer, room = Tracer(args, script, source, lengths), USABLE * args.device_gib * GIB
    estimate = tracer.estimate(flags)
    say(f"Estimate for each of {args.devices} ranks. Activations include the gathered layers and their gradients.")
    show(estimate, args)
    if estimate.peak <= room:
        say(f"It fits in {USABLE:.0%} of {args.device_gib:g} GiB.")
        return 0
    say(f"It does not fit in {USABLE:.0%} of {args.device_gib:g} GiB.")
    if estimate.device["sampler"] > room:
        say("The sampler's whole copy of the model is too large for a device. More ranks will not help: use --engine.")
        return 1
    for changes in remedies(flags, int(lengths.sum(1).max())):
        changed = dataclasses.replace(flags, **changes)
        state = 0 if changed.cpu_offload or changed.lora_rank else sum(estimate.device[name] for name in _STATE)
        if state < room and (better := tracer.estimate(changed)).peak <= room:
            words = [
                f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
                for name, value in changes.items()
            ]
            say(f"The cheapest flags that make it fit: {' '.join(words)}")
            show(better, args)
            return 1
    say("No flags make it fit. Use more or larger devices, or a lower --max-length.")
    return 1


if __name__ == "__main__":
    with errors_exit_with_2():
        sys.exit(main(sys.argv[1:]))
