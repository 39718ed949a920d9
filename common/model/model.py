"""A transformers model behind one forward: a pack goes in, and log-probs or scores come out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, overload

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from common import distributed, kernels, memory
from common.data import Group
from common.data.images.stand_ins import images_in
from common.distributed import utilisation
from common.hub import ModelSource
from common.kernels import delta, hardware, reference
from common.kernels.hardware import PACK_TOKENS, FusedForwards
from common.messages import require
from common.model import families, quantisation
from common.model.building import apply_rope_by_row, build_on_meta, find_blocks
from common.model.layers import attention, deltanet, experts
from common.model.layers.divergence import Logits
from common.model.layers.fused import find_fused, install, recomputed, switchable
from common.model.layers.head import Head
from common.model.lora import added_tokens, lora
from common.model.lora.fused import find_adapters
from common.model.packs import exchange, made_up, planning, sizing
from common.model.packs.cost import Arithmetic, state_bytes
from common.model.packs.packing import Layout, Pack, Piece, Span
from common.model.packs.paths import Paths
from common.model.packs.sizing import Demand, PackSize
from common.model.parallel import accumulation
from common.model.parallel.context import Slice
from common.model.switches import disabled
from common.model.vision.two_way import TwoWayAttention
from common.model.vision.vision import Vision
from common.private import of_transformers

T = TypeVar("T")
_LAYOUT_NAMES = {"shared": "shared-prefix packs", "packed": "packs", "padded": "per-sequence"}


def compute_dtype(precision: str) -> torch.dtype:
    """The dtype for --precision. "auto" is bf16 if every rank's device multiplies it natively."""
    if precision == "auto":
        is_native = hardware.multiplies_bf16(distributed.device())
        precision = "bf16" if all(distributed.gather(is_native)) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


@dataclasses.dataclass(frozen=True)
class Route:
    """The speed-ups that a forward pass uses. With the defaults, the forward pass is transformers' own."""

    layout: Layout = "padded"
    fused: bool = False
    chunked_head: bool = False
    eager: bool = False  # in the padded layout: eager attention even if the model has SDPA


class _PreparedBatch(NamedTuple):
    """This rank's packs of a batch. The first is already built, and the others are built when they are reached."""

    key: object  # from `Model._batch_key`
    pack_count: int
    packs: Iterator[Pack]


class States(NamedTuple):
    """The last layer's states at the places in a pack that the head reads.

    A place is an index into the pack's tokens. With context parallelism, `logits` and `targets` cover only the places
    in this rank's slice of the pack, and then one spare place, so that they are never empty.
    """

    logits: Logits
    targets: Tensor
    place_count: int  # in the whole pack
    context_slice: Slice | None = None
    place_index: Tensor | None = None  # for each place in the slice, its index among the whole pack's places

    def joined(self, values: Tensor) -> Tensor:
        """The values at all of the pack's places, given the values at the places in this rank's slice."""
        if self.context_slice is None or self.place_index is None:
            return values
        return self.context_slice.joined(values, self.place_index, self.place_count)


class Model(nn.Module):
    """A model that starts on the meta device. Shard `blocks` and then the whole, and fill it with `load_weights`.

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
        quantize: quantisation.Quantize = None,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        self.source = source
        self.dtype = dtype
        self.kind = head
        self.max_length = max_length
        self.lora = lora.Settings(lora_rank, lora_alpha or 2 * lora_rank) if lora_rank else None
        self.quantize = quantize
        self._chosen_pack_tokens = pack_tokens
        self._init_run_state()

        with hardware.compiling_in_background(distributed.device(), dtype):  # while transformers is being imported
            self.hf: Any = build_on_meta(source, head)
        self.config: Any = self.hf.config.get_text_config()
        is_multimodal = self.config is not self.hf.config
        self.vision = Vision(source, self.hf, dtype, head) if is_multimodal else None
        self.blocks = find_blocks(self.hf)
        """The decoder's layers, each of which is worth a `fully_shard` call of its own."""
        decoder = self.hf.get_decoder() if is_multimodal else self.hf
        self.experts = self._wrap_experts(decoder, lora_experts, freeze_router)
        self.recurrent = deltanet.find(decoder)  # the layers of linear attention that we can replace

        # The order matters: each step below depends on which parameters the earlier steps added or froze.
        self._add_adapters(decoder, lora_experts)
        self._choose_trained_parameters(decoder, trainable, freeze_router)
        self.token_rows = added_tokens.TrainedRows(self.hf, source.trained_ids if self.lora and head == "lm" else ())
        self._cast_parameters()
        self.arithmetic = Arithmetic.of(self, find_blocks(decoder), activation_checkpointing)
        if quantize:  # only now, because the arithmetic counts FLOPs by the shapes of plain weights
            quantisation.quantise(self, decoder)
            self.arithmetic = self.arithmetic._replace(state_bytes=state_bytes(self))
        self.eval()

        self.why_padded = self._why_padded()
        """The reason that the model runs one sequence a row, or None if it can run packs."""
        self._replace_sequence_layers()
        self._choose_kernels()
        self._fused = self._install_fused_forwards(decoder, activation_checkpointing)
        self.use(self._fastest_route())

    def _init_run_state(self) -> None:
        """Give a first value to each attribute that changes as a run goes on."""
        self.stage: Literal["empty", "loaded", "checked", "training"] = "empty"
        """How far start-up has come. Calls that must be made in order check the stage."""
        self.teacher_layout: Layout = "shared"
        """The layout in which a teacher reads this model's packs. `Teacher.prepare` sets it."""
        self.offloaded = False
        """Whether the shards live on the host. `load_weights` sets it."""
        self.keeps_gathered = False
        """Whether weights stay gathered from one pack to the next. `keep_gathered_if_roomy` sets it."""
        self.context_parallel_group: Any = None
        """The process group of the ranks that share each pack, or None. `parallel.split` sets it."""
        self.shard_count = 1
        """The number of ranks that hold one replica of the model between them. `parallel.split` sets it."""
        self.pack_size: PackSize | None = None
        """The size of packs that suits the run's data. `size_packs` sets it."""
        self.last_attention: attention.PackAttention | None = None
        """The attention of the latest packed forward pass, which has noted the kernels and windows that it used."""
        self._batch_to_prefetch: tuple[Sequence[Group], bool] | None = None  # the arguments of `prefetch`
        self._prefetched: _PreparedBatch | None = None
        self._repeat_notice = sizing.RepeatNotice()

    def _wrap_experts(self, decoder: nn.Module, lora_experts: bool, freeze_router: bool) -> list[experts.Experts]:
        """Wrap each module of fused experts, and refuse --lora-experts or --freeze-router if it would do nothing."""
        routers_by_module = experts.find(decoder)
        has_routed_experts = any(routers_by_module.values())
        if not has_routed_experts:
            require(not lora_experts, f"{self.source.name} has no fused experts. Leave --lora-experts out.")
            require(not freeze_router, f"{self.source.name} has no fused experts. Leave --freeze-router out.")
        if lora_experts:
            require(self.lora, "--lora-experts does nothing without --lora-rank. Set both.")
        return [experts.Experts(module) for module in routers_by_module]

    def _add_adapters(self, decoder: nn.Module, lora_experts: bool) -> None:
        if not self.lora:
            return
        lora.add_adapters(self.hf, find_blocks(decoder), self.lora)
        if lora_experts:
            for layer in self.experts:
                layer.add_adapters(self.lora.rank, self.lora.alpha / self.lora.rank)

    def _choose_trained_parameters(self, decoder: nn.Module, trainable: bool, freeze_router: bool) -> None:
        self.hf.requires_grad_(False)
        if trainable:
            for module in self._trained_modules(decoder):
                module.requires_grad_(True)
        if freeze_router:
            for router in chain.from_iterable(experts.find(decoder).values()):
                router.requires_grad_(False)

    def _trained_modules(self, decoder: nn.Module) -> list[nn.Module]:
        adapters = [module for name, module in self.hf.named_modules() if name.endswith(("lora_A", "lora_B"))]
        if not adapters:
            return [decoder, self.output_layer]
        if self.kind == "score":
            return [*adapters, self.output_layer]  # a score head has no adapter, and trains whole
        return adapters

    def _cast_parameters(self) -> None:
        """Only a parameter that trains needs an fp32 master copy."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else self.dtype)

    def _why_padded(self) -> str | None:
        if disabled("packing"):
            return "PLAINTUNE_DISABLE says so"
        return families.why_not_packed(self.hf, self.config, self.max_length, len(self.recurrent))

    def _replace_sequence_layers(self) -> None:
        """Take over the layers that must know where each sequence lies: linear attention and length-dependent RoPE."""
        for layer in self.recurrent:
            deltanet.replace(layer)
        self._rope_by_row = families.rope_can_switch(self.config, self.max_length)
        if self._rope_by_row:
            apply_rope_by_row(self.hf)

    def _choose_kernels(self) -> None:
        """Take the device's fastest kernels. The self-check replaces any that it finds wrong."""
        device = distributed.device()
        self.scan = delta.fastest(device.type, self.dtype) if self.recurrent else delta.plain  # for linear attention
        self.head = Head.of(self.config, device)
        self.attention_kernels = kernels.attention_kernels(device)
        self.ops = kernels.fastest(device, self.dtype)  # the module that has the fused kernels

    def _install_fused_forwards(self, decoder: nn.Module, activation_checkpointing: bool) -> FusedForwards:
        """Give each module that has a fused kernel a forward that `use` can switch, and return those kernels.

        `use` never replaces a module's forward again, so a script may wrap that forward.
        """
        fused = find_fused(decoder, self.ops)
        linears = hardware.replacement_linears(decoder, distributed.device(), self.dtype)
        if linears is None:  # torch's own matmul is fast enough here
            fused |= find_adapters(decoder)
        else:
            fused |= linears

        forwards: dict[nn.Module, Any] = dict.fromkeys(fused, switchable)
        if activation_checkpointing:
            forwards |= dict.fromkeys(self.blocks, recomputed)
        for module, forward in forwards.items():
            install(module, forward)
        return fused

    def _fastest_route(self) -> Route:
        layout: Layout
        if self.why_padded:
            layout = "padded"
        elif disabled("prefix"):
            layout = "packed"
        else:
            layout = "shared"
        return Route(layout, fused=not disabled("kernels"), chunked_head=not disabled("head"))

    # Parts of the model.

    @property
    def output_layer(self) -> Any:
        return self.hf.score if self.kind == "score" else self.hf.get_output_embeddings()

    @functools.cached_property
    def sharded_modules(self) -> list[FSDPModule]:
        """The modules that FSDP manages. The list is cached, so read it only once the model has its weights."""
        return [module for module in self.modules() if isinstance(module, FSDPModule)]

    @functools.cached_property
    def sharded_parameters(self) -> list[nn.Parameter]:
        """`parameters()` as the optimizer has them, in a list. Walking the modules each time keeps a GPU waiting."""
        accumulation.reshard(self)
        return list(self.parameters())

    def keep_gathered_if_roomy(self, extra_bytes: int = 0) -> None:
        """Let all weights stay gathered, if they and `extra_bytes` fit in memory on top of its peak use so far.

        Every rank must call this.
        """
        # On one rank in fp32 there is nothing to communicate or cast, so gathered weights would be a mere copy.
        would_only_copy = distributed.world() == 1 and self.dtype == torch.float32
        has_room = accumulation.gathered_bytes(self) + extra_bytes < memory.room_above_the_peak()
        must_reshard = would_only_copy or not has_room or disabled("gathered")
        self.keeps_gathered = not distributed.any_rank(must_reshard)

    # The route and its kernels.

    def use(self, route: Route) -> None:
        """Take `route` in the forward passes from now on."""
        self.route = route
        of_transformers.set_attention(self.hf, self.config, self._attention_implementation())
        for module, (_, forward) in self._fused.items():
            module.fused_forward = forward if route.fused else None  # type: ignore[assignment]

    def _attention_implementation(self) -> str:
        """The name under which transformers knows the route's attention."""
        if self.route.layout != "padded":
            return attention.NAME
        has_softcap = getattr(self.config, "attn_logit_softcapping", None)  # which SDPA cannot apply
        if of_transformers.supports_sdpa(self.hf) and not has_softcap and not self.route.eager:
            return "sdpa"
        return "eager" if self.dtype == torch.float32 else attention.FP32_EAGER

    def match_kernels(self, other: "Model") -> None:
        """If `other` has the same source, take its route, so that equal weights give exactly equal log-probs."""
        if other.source is self.source:
            self.use(other.route)

    def attention_for(self, paths: Paths) -> attention.PackAttention:
        """The attention for one pack. Fused attention and the fast delta rule are off when the fused kernels are."""
        if self.route.fused:
            return attention.PackAttention(paths, list(self.attention_kernels), self.scan)
        return attention.PackAttention(paths, hardware.without_fused_attention(self.attention_kernels), delta.plain)

    def describe(self) -> dict[str, Any]:
        """The kernels in use. Call this after the self-check."""
        expert_ranks = next((layer.group.size() for layer in self.experts if layer.group), None)
        return {
            "device": distributed.device().type,
            "precision": "bf16" if self.dtype == torch.bfloat16 else "fp32",
            "quantize": self.quantize,
            "layout": _LAYOUT_NAMES[self.route.layout],
            "attention": self._describe_attention(),
            "head": self._describe_head(),
            "fused": sorted({name for name, _ in self._fused.values()}) if self.route.fused else [],
            "fused_by": self.ops.NAME if self.route.fused else None,
            "expert_parallel": expert_ranks,
            "context_parallel": self.ranks_per_pack if self.ranks_per_pack > 1 else None,
        }

    def _describe_attention(self) -> str:
        if self.route.layout != "padded" and self.last_attention:
            return " + ".join(sorted(self.last_attention.used))
        return of_transformers.attention_of(self.config)

    def _describe_head(self) -> str:
        if self.kind == "score":
            return "score"
        return "chunked" if self.route.chunked_head else "whole logits"

    # From a batch to packs.

    @property
    def ranks_per_pack(self) -> int:
        """The number of ranks that share each pack."""
        if self.context_parallel_group and self.route.layout != "padded":
            return self.context_parallel_group.size()
        return 1

    @property
    def pack_tokens(self) -> int:
        """The tokens in one rank's forward pass: the user's choice, or else what suits the model, device and data."""
        if self.pack_size:
            return self.pack_size.tokens
        gpu_bytes = distributed.smallest_gpu_bytes() if distributed.device().type == "cuda" else None
        return self._chosen_pack_tokens or self._usual_pack_tokens(gpu_bytes)

    def _usual_pack_tokens(self, gpu_bytes: float | None) -> int:
        """The tokens in a pack that suit a GPU with `gpu_bytes` of memory. None stands for having no GPU."""
        if gpu_bytes is None:
            return PACK_TOKENS["cpu"]
        if self.route.layout == "padded" or not self.route.chunked_head:  # padding and whole logits cost memory
            return PACK_TOKENS["cuda"]
        return self.arithmetic.gpu_pack_tokens(gpu_bytes, is_quantised=bool(self.quantize))

    def size_packs(self, demand: Demand) -> None:
        """Fit packs to the run's data. Every rank must call this.

        Only the first call counts, so that training packs a batch just as the reference pass did.
        """
        if self.pack_size is None:
            device_bytes = distributed.min_over_ranks(memory.device_bytes())
            device_type = distributed.device().type
            self.pack_size = self.pack_size_for(
                demand, device_type, device_bytes, self.shard_count, self.ranks_per_pack
            )

    def pack_size_for(
        self, demand: Demand, device_type: str, device_bytes: float, shard_count: int, ranks_per_pack: int
    ) -> PackSize:
        """The size that packs would have on such devices, and in such a layout over ranks."""
        gpu_bytes = device_bytes if device_type == "cuda" else None
        tokens = self._chosen_pack_tokens or self._usual_pack_tokens(gpu_bytes)
        tokens_that_fit = self.arithmetic.tokens_that_fit(device_bytes, shard_count)
        # Without a chunked head, whole logits take memory that `tokens_that_fit` does not count.
        may_grow = self.route.chunked_head and not self._chosen_pack_tokens
        return sizing.choose(demand, self.planning_layout, tokens, may_grow, tokens_that_fit, ranks_per_pack)

    @property
    def overflow(self) -> int:
        """The tokens by which a pack may exceed its largest sequence or row, to keep an opening from being repeated."""
        return self.pack_size.overflow if self.pack_size else 0

    @property
    def branch_tokens(self) -> int:
        """The least that a branch of a tree costs. In linear attention it has a state, and is padded to a chunk."""
        return delta.CHUNK if self.recurrent else 0

    @property
    def planning_layout(self) -> Layout:
        """The layout in which a pack must fit: this model's, or a teacher's if that one takes more room."""
        by_room: list[Layout] = ["shared", "packed", "padded"]
        return max(self.route.layout, self.teacher_layout, key=by_room.index)

    def plan(self, groups: Sequence[Group], split: bool = False, room: Sequence[int] = ()) -> list[list[Piece]]:
        """The pieces in each pack of a batch, over all ranks. The arguments are as for `packs`."""
        budget = self.pack_tokens * self.ranks_per_pack
        world = distributed.world() // self.ranks_per_pack
        layout = self.planning_layout
        return planning.plan(groups, budget, layout, split, world, room, self.overflow, self.branch_tokens)

    def packs(
        self, groups: Sequence[Group], split: bool = False, accumulate: bool = False, room: Sequence[int] = ()
    ) -> Iterator[Pack]:
        """This rank's packs of a batch. All ranks pass the same batch, and get the same number of packs.

        `split` lets a group's responses go to different packs, which suits any loss that is a sum over responses.
        `accumulate` saves communication, for a loop that treats all packs alike and updates only after its end.
        `room` is, for each group, a number of tokens to leave free in its pack, such as for a teacher's longer prompt.
        """
        # A prefetched batch was planned without `room`, so it serves only a call that asks for none.
        if self._prefetched and not room and self._prefetched.key == self._batch_key(groups, split):
            batch = self._prefetched
            self._prefetched = None
        else:
            batch = self._prepare(groups, split, room)
        packs = self._yield_then_prefetch(self._repeat_notice.watching(batch.packs, self.pack_tokens))
        return accumulation.accumulating(self, packs, batch.pack_count) if accumulate else packs

    def prefetch(self, groups: Sequence[Group], split: bool = False) -> None:
        """Plan this batch and read its first pack when the next loop over packs ends, while the device is busy."""
        self._batch_to_prefetch = groups, split

    def _batch_key(self, groups: Sequence[Group], split: bool) -> object:
        """A value that is equal for two batches only if they give the same packs."""
        return [group.place for group in groups], split, self.route.layout, self.pack_tokens, self.overflow

    def _prepare(self, groups: Sequence[Group], split: bool, room: Sequence[int] = ()) -> _PreparedBatch:
        key = self._batch_key(groups, split)
        pieces_by_pack = exchange.share_of_this_rank(self.plan(groups, split, room), self.ranks_per_pack)
        # Of the ranks that share a pack, only the first gets the results. The others compute their slices for it.
        for_another_rank = distributed.rank() % self.ranks_per_pack > 0
        packs = (self._pack(pieces, for_another_rank) for pieces in pieces_by_pack)
        built_now = list(islice(packs, 1))  # the first pack, if there is one
        return _PreparedBatch(key, len(pieces_by_pack), chain(built_now, packs))

    def _pack(self, pieces: list[Piece], for_another_rank: bool) -> Pack:
        pack = Pack(pieces, self.route.layout, distributed.device(), for_another_rank)
        if self.vision:
            self.vision.tower.prefetch(image.digest for span in pack.image_spans for image in images_in(span.ids))
        return pack

    def _yield_then_prefetch(self, packs: Iterator[Pack]) -> Iterator[Pack]:
        for pack in packs:
            with utilisation.computing():
                yield pack
        if self._batch_to_prefetch:
            self._prefetched = self._prepare(*self._batch_to_prefetch)
            self._batch_to_prefetch = None

    def costliest_pack(self, lengths: np.ndarray, batch_size: int, split: bool = False) -> Pack:
        """A made-up pack that needs as much memory as any real pack of this data can.

        `lengths` is (rows, 1 + responses): the tokens of each row's prompt, and then of each of its responses.
        """
        budget = self.pack_tokens * self.ranks_per_pack
        world = distributed.world() // self.ranks_per_pack
        pieces = made_up.costliest(lengths, batch_size, budget, self.planning_layout, split, world, self.overflow)
        return Pack(pieces, self.route.layout, distributed.device(), is_made_up=True)

    # The forward pass.

    @overload
    def forward(
        self, pack: Pack, temperature: float = 1.0, entropy: Literal[False] = False, per_token: bool = False
    ) -> Tensor: ...
    @overload
    def forward(self, pack: Pack, temperature: float = 1.0, *, entropy: Literal[True]) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(self, pack: Pack, *, custom_head: Callable[[States], T], per_token: bool = False) -> T: ...
    def forward(
        self,
        pack: Pack,
        temperature: float = 1.0,
        entropy: bool = False,
        per_token: bool = False,
        custom_head: Callable[[States], Any] | None = None,
    ) -> Any:
        """fp32 log-probs of the trained tokens, (R, L) for R responses, with zeros past each response's end.

        With `entropy`, the result is a pair: those log-probs, and the entropies in the same shape.

        A score head gives one score for each response, (R,), read at its last token. With `per_token` it gives a
        critic's values instead, (R, L): for each trained token, the score of all that comes before it.

        `custom_head` takes the place of the head. It is called with the final states while the head's weights are
        gathered, and its result is returned.
        """
        if self.stage == "training" and not pack.is_filler:
            utilisation.add_flops(self.arithmetic.flops(pack, torch.is_grad_enabled()))
            if torch.is_grad_enabled():
                utilisation.add_computed_tokens(pack.tokens)
        reads_as = "lm" if per_token else self.kind  # a critic's score head reads where an "lm" head would
        with self.token_rows.added():
            states = self._states(pack, reads_as)
            if custom_head:
                return custom_head(states)
            # Column 0 has each place's log-prob or score. With `entropy`, column 1 has its entropy.
            columns = states.joined(self._apply_head(states, temperature, entropy)).unbind(1)
        # The results are cloned because FSDP's hooks must not be given views.
        if reads_as == "score":
            return columns[0][: pack.count].clone()
        token_values = pack.by_response(columns[0]).clone()
        if entropy:
            return token_values, pack.by_response(columns[1]).clone()
        return token_values

    def from_logits(self, pack: Pack, measure: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """(R, L), from `measure(logits, targets)`, which gives one value for each of T tokens from (T, V) and (T,).

        The pack's logits then exist whole, in fp32.
        """

        def head(states: States) -> Tensor:
            values = states.joined(measure(states.logits.whole(), states.targets))
            return pack.by_response(values).clone()  # FSDP's hooks must not be given a view

        return self(pack, custom_head=head)

    def _states(self, pack: Pack, reads_as: str) -> States:
        """Run the layers. `reads_as` "lm" reads before each trained token, and "score" at each response's end."""
        memory.now.pack = f"a pack of {pack.tokens:,} tokens whose longest sequence has {pack.longest:,}"
        for layer in self.experts:
            layer.balanced = pack.is_made_up  # made-up tokens are alike, and would crowd a few experts

        if pack.layout == "padded":
            inputs = self._padded_inputs(pack)
        else:
            attend = self._pack_attention(pack)
            if self.context_parallel_group:
                return self._states_of_slice(pack, reads_as, Slice(attend, pack.tokens, self.context_parallel_group))
            inputs = self.inputs(pack.input_ids, pack.position_ids, pack.image_spans) | {"attend": attend}
        places = pack.predictors if reads_as == "lm" else pack.last
        return States(self._logits_at(places, inputs), pack.targets, len(pack.places[reads_as]))

    def inputs(self, ids: Tensor, positions: Tensor, image_spans: list[Span], first_place: int = 0) -> dict[str, Any]:
        """The inputs of transformers' model. The arguments are as for `Vision.inputs`."""
        if self.vision:
            return self.vision.inputs(ids, positions, image_spans, first_place)
        if image_spans:
            self.source.require_images()  # which stops the run, as this model reads only text
        return {"input_ids": ids, "position_ids": positions}

    def _padded_inputs(self, pack: Pack) -> dict[str, Any]:
        inputs = self.inputs(pack.input_ids, pack.position_ids, pack.image_spans)
        if not pack.image_spans and not self._rope_by_row:  # transformers' default positions are then right
            return {"input_ids": inputs["input_ids"]}
        if self.vision and pack.image_spans:
            inputs |= self.vision.token_types(pack.input_ids)
        # Without a mask, transformers would take each position 0 in the padding for the start of a new sequence.
        return inputs | {"attention_mask": torch.ones_like(pack.input_ids)}

    def _pack_attention(self, pack: Pack) -> attention.Attend:
        self.last_attention = self.attention_for(pack.paths)
        two_way = self.vision.two_way(pack.image_spans, pack.image_paths) if self.vision else None
        return TwoWayAttention(self.last_attention, two_way) if two_way else self.last_attention

    def _states_of_slice(self, pack: Pack, reads_as: str, context_slice: Slice) -> States:
        """Run the layers on this rank's slice of a pack that several ranks share."""
        ids, positions = context_slice.of(pack.input_ids), context_slice.of(pack.position_ids)
        inputs = self.inputs(ids, positions, pack.image_spans, context_slice.start) | {"attend": context_slice}
        all_places = pack.places[reads_as]
        place_index, places_in_slice = context_slice.locate(all_places, pack.targets.device)
        targets = pack.targets[place_index.clamp(max=len(pack.targets) - 1)]  # any target does for the spare place
        return States(self._logits_at(places_in_slice, inputs), targets, len(all_places), context_slice, place_index)

    def _logits_at(self, places: Tensor, inputs: dict[str, Any]) -> Logits:
        """Run transformers' model up to its head, so that the logits can be computed a tile at a time.

        If an "lm" head is not chunked, the model computes its own logits.
        """
        if self.kind == "lm" and not self.route.chunked_head:
            logits = self.hf(**inputs, use_cache=False).logits.flatten(0, 1)[places].float()
            return Logits.already_computed(logits)
        hidden = self.hf.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1).index_select(0, places)
        return Logits(hidden, self.output_layer.weight, self.output_layer.bias, self.head)

    def _apply_head(self, states: States, temperature: float, entropy: bool) -> Tensor:
        """Each place's score or log-prob, (places, 1). With `entropy`, its log-prob and entropy, (places, 2)."""
        hidden, weight = states.logits.hidden, states.logits.weight
        if weight is None:  # `hidden` is then the model's own logits
            columns = _logprobs_of_whole_logits(hidden, states.targets, temperature, entropy)
        elif self.kind == "score":
            columns = [(hidden.float() @ weight.float().T)[:, 0]]
        else:
            ops = self.ops if self.route.fused else reference
            logp, entropies = self.head.logprobs(hidden, self.output_layer, states.targets, temperature, entropy, ops)
            columns = [logp, entropies] if entropy else [logp]
        return torch.stack(columns, 1)

    if TYPE_CHECKING:
        __call__ = forward


def _logprobs_of_whole_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> list[Tensor]:
    """The targets' log-probs, and with `entropy` also the entropies, each (places,)."""
    logp = (logits / temperature).log_softmax(-1)
    # The clamp keeps a log-prob of -inf from giving 0 * -inf, which is NaN.
    entropies = [-(logp.exp() * logp.clamp(min=-1e4)).sum(-1)] if entropy else []
    token_logp = logp.gather(1, targets[:, None]).squeeze(1)
    return [token_logp, *entropies]
