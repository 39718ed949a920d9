"""A transformers model behind one forward: a pack goes in, and log-probs or scores come out."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, overload

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from common import distributed, kernels, memory
from common.data import Group
from common.distributed import utilisation
from common.hub import ModelSource
from common.kernels import delta, twins
from common.kernels.cpu import native, widening
from common.messages import require
from common.model import accumulation, attention, deltanet, experts, families, lora, planning, tokens
from common.model.arithmetic import PACK_TOKENS, Arithmetic, cpu_pack_tokens
from common.model.context import Slice
from common.model.divergence import Logits
from common.model.fused import find_fused, install, recomputed, switchable
from common.model.fused_lora import find_adapters
from common.model.head import Head
from common.model.packing import Layout, Pack, Piece
from common.private import of_transformers

T = TypeVar("T")
_SWITCHES = ("prefix", "packing", "head", "kernels", "graphs", "gathered")


def disabled(name: str) -> bool:
    """Whether $PLAINTUNE_DISABLE, a list with commas, turns this speed-up off."""
    names = set(filter(None, os.environ.get("PLAINTUNE_DISABLE", "").split(",")))
    require(names <= set(_SWITCHES), f"PLAINTUNE_DISABLE has an unknown name. Choose from: {', '.join(_SWITCHES)}.")
    return name in names


def compute_dtype(precision: str) -> torch.dtype:
    """For "auto": bf16 where the hardware multiplies it natively."""
    if precision == "auto":
        if distributed.device().type == "cuda":
            native = torch.cuda.get_device_capability() >= (8, 0)
        else:
            native = widening.cpu_multiplies_bf16()
        precision = "bf16" if all(distributed.gather(native)) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


@dataclasses.dataclass(frozen=True)
class Route:
    """Which of our replacements a forward pass uses. With none of them, it is transformers' own."""

    layout: Layout = "padded"
    fused: bool = False
    chunked_head: bool = False
    eager: bool = False  # in the padded layout: eager attention even if the model has SDPA


class _Prepared(NamedTuple):
    """This rank's packs of a batch, of which the first is built."""

    key: object
    total: int
    packs: Iterator[Pack]


class States(NamedTuple):
    """Of the last layer, at the places that the head reads. Ranks that share a pack each have `which` of those."""

    logits: Logits
    targets: Tensor
    total: int  # places in the whole pack
    part: Slice | None
    which: Tensor | None

    def joined(self, values: Tensor) -> Tensor:
        """At all places, from those at this rank's."""
        return values if self.part is None or self.which is None else self.part.joined(values, self.which, self.total)


class Model(nn.Module):
    """Built on the meta device. Shard `blocks` and then the whole, and fill it with `load_weights`.

    `head` is "lm" for log-probs and "score" for a reward. The model stays in eval mode, which turns off dropout and
    router noise alike.
    """

    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        *,
        max_length: int,
        head: Literal["lm", "score"] = "lm",
        pack_tokens: int | None = None,
        activation_checkpointing: bool = False,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        lora_experts: bool = False,
        freeze_router: bool = False,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        device = distributed.device()
        self.source, self.dtype, self.kind, self.max_length = source, dtype, head, max_length
        self.stage: Literal["empty", "loaded", "checked", "training"] = "empty"  # for calls that have an order
        self.offloaded = self.keeps_gathered = (
            False  # `load_weights` sets the first, and `keep_gathered_if_roomy` the second
        )
        self._upcoming: tuple[Sequence[Group], bool] | None = None
        self._prepared: _Prepared | None = None
        self.lora = lora.Settings(lora_rank, lora_alpha or 2 * lora_rank) if lora_rank else None
        with ThreadPoolExecutor(1) as background:  # the compiler works while transformers is being imported
            builds = [native.keep_freed_pages, lambda: native.library(dtype)] * (device.type == "cpu")
            compiled = background.map(lambda build: build(), builds)
            self.hf: Any = _build(source, head)
        list(compiled)
        self.config: Any = self.hf.config.get_text_config()
        decoder = self.hf.get_decoder() if self.config is not self.hf.config else self.hf
        self.blocks = list(_blocks(self.hf))
        """The layers, each of which is worth a `fully_shard` call of its own."""
        routers = experts.find(decoder)
        self.experts, self.recurrent = [experts.Experts(module) for module in routers], deltanet.find(decoder)
        self.context: Any = None
        """The ranks that share each pack. `parallel.split` sets it."""
        for flag, is_set in (("--lora-experts", lora_experts), ("--freeze-router", freeze_router)):
            require(any(routers.values()) or not is_set, f"{source.name} has no fused experts. Leave {flag} out.")
        require(self.lora or not lora_experts, "--lora-experts does nothing without --lora-rank. Set both.")

        if self.lora:
            lora.add_adapters(self.hf, list(_blocks(decoder)), self.lora)
            for each in self.experts if lora_experts else ():
                each.add_adapters(self.lora.rank, self.lora.alpha / self.lora.rank)
        self.hf.requires_grad_(False)  # a vision tower stays frozen
        if trainable:
            adapters = [module for name, module in self.hf.named_modules() if name.endswith(("lora_A", "lora_B"))]
            for module in (adapters or [decoder]) + ([self.output_layer] if head == "score" or not adapters else []):
                module.requires_grad_(True)
        self._token_layers = tokens.add_adapters(self.hf, source.new_ids) if self.lora and source.new_ids else []
        for router in chain(*experts.find(decoder).values()) if freeze_router else ():
            router.requires_grad_(False)
        for parameter in self.parameters():  # only what trains needs an fp32 master copy
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        self.eval()
        self.arithmetic = Arithmetic.of(self, list(_blocks(decoder)), activation_checkpointing)
        self._chosen_pack_tokens = pack_tokens
        self.longest_sample: int | None = None
        """With its prompt, if the model trains on what it samples."""

        self.why_padded = families.why_not_packed(self.hf, self.config, max_length, len(self.recurrent))
        for layer in self.recurrent:
            deltanet.replace(layer)
        self.scan = delta.fastest(device.type, dtype) if self.recurrent else delta.plain
        self._rope_by_row = max_length > (families.rope_switch_length(self.config) or max_length)
        if self._rope_by_row:
            _rotate_rows_apart(self.hf)
        self.head = Head.of(self.config, device)
        self.attention_kernels, self.ops = kernels.attention_kernels(device), kernels.fastest(device, dtype)
        self._fused = find_fused(decoder, self.ops)
        if widening.helps(device, dtype):
            self._fused |= widening.find_linears(decoder)
        else:
            self._fused |= find_adapters(decoder)
        forwards: dict[nn.Module, Any] = dict.fromkeys(self._fused, switchable)
        forwards |= dict.fromkeys(self.blocks, recomputed) if activation_checkpointing else {}
        for module, forward in forwards.items():
            install(module, forward)  # once, so that a script may wrap it
        self.last_attention: attention.PackAttention | None = None
        if disabled("packing"):
            self.why_padded = "PLAINTUNE_DISABLE says so"
        layout: Layout = "padded" if self.why_padded else "packed" if disabled("prefix") else "shared"
        self.use(Route(layout, fused=not disabled("kernels"), chunked_head=not disabled("head")))

    @property
    def output_layer(self) -> Any:
        return self.hf.score if self.kind == "score" else self.hf.get_output_embeddings()

    @functools.cached_property
    def sharded_modules(self) -> list[FSDPModule]:
        """Once it has weights."""
        return [module for module in self.modules() if isinstance(module, FSDPModule)]

    @functools.cached_property
    def sharded_parameters(self) -> list[nn.Parameter]:
        """As the optimizer has them. Walking the modules for every loop over packs would keep a GPU waiting."""
        accumulation.reshard(self)
        return list(self.parameters())

    @property
    def pack_tokens(self) -> int:
        """The user's choice, or else what suits this model and device."""
        if self._chosen_pack_tokens:
            return self._chosen_pack_tokens
        gpu_bytes = distributed.smallest_gpu_bytes() if distributed.device().type == "cuda" else None
        return self.default_pack_tokens(gpu_bytes, self.longest_sample)

    def default_pack_tokens(self, gpu_bytes: float | None, longest_sample: int | None) -> int:
        """On a GPU of that size, or else on a CPU."""
        if gpu_bytes is None:
            return cpu_pack_tokens(longest_sample)
        if self.route.layout == "padded" or not self.route.chunked_head:  # these need more memory for a token
            return PACK_TOKENS["cuda"]
        return self.arithmetic.gpu_pack_tokens(gpu_bytes)

    def use(self, route: Route) -> None:
        self.route = route
        has_sdpa = of_transformers.supports_sdpa(self.hf) and not getattr(
            self.config, "attn_logit_softcapping", None
        )  # it has no cap
        eager = "eager" if self.dtype == torch.float32 else attention.WIDE_EAGER
        own = "sdpa" if has_sdpa and not route.eager else eager
        of_transformers.set_attention(self.hf, self.config, own if route.layout == "padded" else attention.NAME)
        for module, (_, forward) in self._fused.items():
            vars(module)["fused_forward"] = forward if route.fused else None

    def match_kernels(self, other: "Model") -> None:
        """If `other` has the same source, compute as it does, so that equal weights give exactly equal log-probs."""
        if other.source is self.source:
            self.use(other.route)

    def describe(self) -> dict[str, Any]:
        """The kernels in use, once the self-check has run."""
        packed = self.route.layout != "padded" and self.last_attention
        return {
            "device": distributed.device().type,
            "precision": "bf16" if self.dtype == torch.bfloat16 else "fp32",
            "layout": {"shared": "shared-prefix packs", "packed": "packs", "padded": "per-sequence"}[self.route.layout],
            "attention": " + ".join(sorted(packed.used)) if packed else of_transformers.attention_of(self.config),
            "head": "score" if self.kind == "score" else "chunked" if self.route.chunked_head else "whole logits",
            "fused": sorted({name for name, _ in self._fused.values()}) if self.route.fused else [],
            "fused_by": self.ops.NAME if self.route.fused else None,
            "expert_parallel": next((each.group.size() for each in self.experts if each.group), None),
            "context_parallel": self.sharing if self.sharing > 1 else None,
        }

    @property
    def sharing(self) -> int:
        """The ranks that share each pack."""
        return self.context.size() if self.context and self.route.layout != "padded" else 1

    def plan(self, groups: Sequence[Group], split: bool = False, room: Sequence[int] = ()) -> list[list[Piece]]:
        world = distributed.world() // self.sharing
        return planning.plan(groups, self.pack_tokens * self.sharing, self.route.layout, split, world, room)

    def packs(
        self, groups: Sequence[Group], split: bool = False, accumulate: bool = False, room: Sequence[int] = ()
    ) -> Iterator[Pack]:
        """This rank's packs of a batch. All ranks pass the same batch, and get the same number of packs.

        `split` lets a group's responses go to different packs, which suits any loss that is a sum over responses.
        `accumulate` saves communication, for a loop that treats all packs alike and updates only after its end.
        `room` has, for each group, tokens that its pack leaves free, as for a teacher's longer prompt.
        """
        if self._prepared and not room and self._prepared.key == self._key(groups, split):
            prepared, self._prepared = self._prepared, None
        else:
            prepared = self._prepare(groups, split, room)
        packs = self._then_prefetching(prepared.packs)
        return accumulation.accumulating(self, packs, prepared.total) if accumulate else packs

    def prefetch(self, groups: Sequence[Group], split: bool = False) -> None:
        """Plan this batch and read its first pack when the next loop over packs ends, while the device is busy."""
        self._upcoming = groups, split

    def _key(self, groups: Sequence[Group], split: bool) -> object:
        return [group.place for group in groups], split, self.route.layout, self.pack_tokens

    def _prepare(self, groups: Sequence[Group], split: bool, room: Sequence[int] = ()) -> _Prepared:
        """Of the ranks that share a pack, the first gets its results."""
        key, mine = self._key(groups, split), planning.my_share(self.plan(groups, split, room), self.sharing)
        helps = distributed.rank() % self.sharing > 0
        packs = (Pack(pieces, self.route.layout, distributed.device(), helps) for pieces in mine)
        return _Prepared(key, len(mine), chain(list(islice(packs, 1)), packs))

    def _then_prefetching(self, packs: Iterator[Pack]) -> Iterator[Pack]:
        for pack in packs:
            with utilisation.computing():
                yield pack
        if self._upcoming:
            self._prepared, self._upcoming = self._prepare(*self._upcoming), None

    def keep_gathered_if_roomy(self, to_come: int = 0) -> None:
        """Let all weights stay gathered, if they fit on top of the peak so far and `to_come` bytes. All ranks call."""
        only_copies = distributed.world() == 1 and self.dtype == torch.float32
        has_room = accumulation.gathered_bytes(self) + to_come < memory.room_above_the_peak()
        self.keeps_gathered = not distributed.any_rank(only_copies or not has_room or disabled("gathered"))

    def costliest_pack(self, lengths: np.ndarray, batch_size: int, split: bool = False, trees: bool = False) -> Pack:
        """A made-up pack that needs as much memory as any from rows of these `lengths`, (rows, 1 + responses).

        With `trees`, a row's responses may share long histories.
        """
        budget, world = self.pack_tokens * self.sharing, distributed.world() // self.sharing
        pieces = planning.costliest(lengths, batch_size, budget, self.route.layout, split, world)
        if trees and self.route.layout == "shared":
            pieces = planning.with_branches(pieces, lengths.shape[1] - 1, budget)
        pack = Pack(pieces, self.route.layout, distributed.device())
        pack.is_made_up = True
        return pack

    def attention_for(self, paths: attention.Paths) -> attention.PackAttention:
        """Our C attention and the fast delta rule come and go with the other fused kernels."""
        usable = [
            kernel for kernel in self.attention_kernels if self.route.fused or kernel.name != kernels.cpu.FLASH.name
        ]
        return attention.PackAttention(paths, usable, self.scan if self.route.fused else delta.plain)

    @overload
    def forward(
        self, pack: Pack, temperature: float = 1.0, entropy: Literal[False] = False, per_token: bool = False
    ) -> Tensor: ...
    @overload
    def forward(self, pack: Pack, temperature: float = 1.0, *, entropy: Literal[True]) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(self, pack: Pack, *, own_head: Callable[[States], T]) -> T: ...
    def forward(
        self,
        pack: Pack,
        temperature: float = 1.0,
        entropy: bool = False,
        per_token: bool = False,
        own_head: Callable[[States], Any] | None = None,
    ) -> Any:
        """fp32 log-probs of the trained tokens, (R, L) with zeros past each end; with `entropy`, a pair of such.

        With a score head: one score for each response, (R,), read at its last token. `per_token` gives a critic's
        values instead, (R, L): for each trained token, the score of all that comes before it. With `own_head`, what
        that makes of the last layer's states, while the head's weights are gathered.
        """
        if self.stage == "training" and not pack.is_filler:
            utilisation.add_flops(self.arithmetic.flops(pack, torch.is_grad_enabled()))
        reads = "lm" if per_token else self.kind
        with tokens.adapted(self._token_layers, self.source.new_ids):
            states = self._states(pack, reads)
            if own_head:
                return own_head(states)
            values = states.joined(torch.stack(self._values(states, temperature, entropy), 1)).unbind(1)
        if reads == "score":
            return values[0][: pack.count].clone()
        tables = [pack.by_response(value).clone() for value in values]  # FSDP's hooks need no views
        return (tables[0], tables[1]) if entropy else tables[0]

    def _states(self, pack: Pack, reads: str) -> States:
        memory.now.pack = f"a pack of {pack.tokens:,} tokens whose longest sequence has {pack.longest:,}"
        inputs: dict[str, Any] = {"input_ids": pack.input_ids, "use_cache": False}
        places, targets, part, which = pack.predictors if reads == "lm" else pack.last, pack.targets, None, None
        for each in self.experts:
            each.balanced = pack.is_made_up
        if pack.layout != "padded":
            self.last_attention = self.attention_for(attention.Paths(pack.spans, pack.key_index, pack.branches))
            inputs |= {"position_ids": pack.position_ids, "attend": self.last_attention}
            if self.context:
                part = Slice(self.last_attention, pack.tokens, self.context)
                inputs |= {
                    "input_ids": part.of(pack.input_ids),
                    "position_ids": part.of(pack.position_ids),
                    "attend": part,
                }
                which, places = part.own(pack.places[reads], targets.device)
                targets = targets[which.clamp(max=len(targets) - 1)]
        elif self._rope_by_row:  # the mask keeps transformers from reading the padding's zeros as new sequences
            inputs |= {"position_ids": pack.position_ids, "attention_mask": torch.ones_like(pack.input_ids)}

        if self.kind == "lm" and not self.route.chunked_head:
            logits = Logits(self.hf(**inputs).logits.flatten(0, 1)[places].float(), None, None, Head())
        else:
            hidden = self.hf.base_model(**inputs).last_hidden_state.flatten(0, 1).index_select(0, places)
            logits = Logits(hidden, self.output_layer.weight, self.output_layer.bias, self.head)
        return States(logits, targets, len(pack.places[reads]), part, which)

    def _values(self, states: States, temperature: float, entropy: bool) -> list[Tensor]:
        (hidden, weight, *_), targets = states.logits, states.targets
        if weight is None:
            logp = (hidden / temperature).log_softmax(-1)
            entropies = [-(logp.exp() * logp.clamp(min=-1e4)).sum(-1)] if entropy else []
            return [logp.gather(1, targets[:, None]).squeeze(1), *entropies]
        if self.kind == "score":
            return [(hidden.float() @ weight.float().T)[:, 0]]
        ops = self.ops if self.route.fused else twins
        return list(self.head.logprobs(hidden, self.output_layer, targets, temperature, entropy, ops))[: 1 + entropy]

    if TYPE_CHECKING:
        __call__ = forward


@memory.no_garbage_collection()
def _build(source: ModelSource, head: str) -> Any:
    attention.register()
    kind, config = families.model_class(source, head), copy.deepcopy(source.config)
    config.__dict__.pop("quantization_config", None)  # MXFP4 is dequantised as it is read
    if head == "score":
        config.num_labels = 1
    text = config.get_text_config()
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    with torch.device("meta"):
        model = of_transformers.from_config(kind, config)
    layer = getattr(model, "score", None) if head == "score" else model.get_output_embeddings()
    require(
        isinstance(layer, nn.Linear) and (head == "lm" or layer.bias is None),
        f"The head of {kind.__name__} is not a single linear layer, so it cannot be trained here. "
        "Choose another model.",
    )
    # Buffers such as RoPE's frequencies are in no file. Initialising sets them, and skips the meta parameters.
    for module in model.modules():
        of_transformers.mark_uninitialised(module)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)


def _rotate_rows_apart(model: nn.Module) -> None:
    """Length-dependent RoPE looks at the longest row of a batch. Show it one row at a time, without the padding."""

    def forward(own: Any, x: Tensor, position_ids: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(*(own(x, row[None], *rest, **named) for row in position_ids), strict=True)))

    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = functools.partial(forward, module.forward)
