"""Runs a script's own model code on fake tensors, as rank 0, which has the largest shards."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import distributed, memory
from common.hub import ModelSource
from common.kernels import delta, flash
from common.model import Divergence, Model, Pack, head
from common.model.accumulation import gathered_bytes
from common.model.divergence import Logits, divergences
from common.model.model import States
from common.model.weights import allocate
from common.private import of_torch
from common.private.of_torch import FakeTensorMode
from common.records import Workload
from common.rollouts.sampling.forward import MAX_ROWS, cache_layout
from common.rollouts.sampling.kvcache import cache_size
from common.rollouts.sampling.sampler import BESIDE
from common.run.memory_check import allocate_state
from sweeps.command import workload
from sweeps.fit.traffic import traffic

STATE = ("weights", "gradients", "optimizer")
_FEWEST = 3  # layers, from which on FSDP holds as many gathered as it ever will


@dataclass
class Estimate:
    device: dict[str, int]  # bytes at the peak, by use
    host: int  # bytes for one rank
    sent: dict[str, int]  # bytes that one rank sends in a step, by cause
    sampling: str = ""  # what the sampler's cache holds
    held: int = 0  # bytes of weights that stay gathered above the peak, since there is room

    @property
    def peak(self) -> int:
        return sum(self.device.values())


class _Head(head.Head):
    """Two tiles of the vocabulary take as much memory as all."""

    def _tiles(self, *given: Any) -> Iterator[tuple[slice, Tensor]]:
        return islice(super()._tiles(*given), 2)


class _Scan(torch.autograd.Function):
    """Allocates about what flash-linear-attention does: each chunk's triangle, and in passing its state."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Any:
        ctx.save_for_backward(q, k, v, g, beta, states, v.new_empty(*g.shape, delta.CHUNK))
        _passing = v.new_empty(len(v) // delta.CHUNK + 1, *states.shape[1:]), torch.empty_like(k), torch.empty_like(v)
        return torch.empty_like(v), torch.empty_like(states)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        *inputs, _ = ctx.saved_tensors
        v, states = inputs[2], inputs[-1]
        _passing = v.new_empty(2, len(v) // delta.CHUNK + 1, *states.shape[1:]), v.new_empty(5, *v.shape)
        return tuple(map(torch.empty_like, inputs))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(distributed.local(tensor).untyped_storage().nbytes() for tensor in tensors)


def _taught(student: Model, pack: Pack, teacher: ModelSource) -> Tensor:
    """The teacher keeps its last states, its head and its embeddings. Its layers' activations are gone by then."""
    config, count = teacher.text_config, len(pack.targets) + 1
    rows = config.vocab_size * (1 if getattr(teacher.config, "tie_word_embeddings", False) else 2)
    hidden, weights = (torch.empty(size, config.hidden_size, dtype=student.dtype) for size in (count, rows))
    theirs, kind = Logits(hidden, weights[: config.vocab_size], None, student.head), Divergence(1, 0, 1)
    ops: Any = SimpleNamespace(divergence=_empty_divergence)

    def total(own: States) -> Tensor:
        at_own = theirs._replace(hidden=hidden[: len(own.targets)])
        return divergences(own.logits, at_own, kind, 1.0, own.targets, own.targets.float(), ops)[0]

    return student(pack, own_head=total)


def _empty_divergence(logits: tuple[Tensor, Tensor], *given: Any) -> tuple[Tensor, ...]:
    """Allocates what the kernel does."""
    return *logits[0].new_empty(3, len(logits[0]), dtype=torch.float32), torch.empty_like(logits[0], dtype=given[-1])


def _parameters(scorer: ModelSource) -> int:
    from transformers import AutoModelForSequenceClassification

    with torch.device("meta"):
        return AutoModelForSequenceClassification.from_config(scorer.config).num_parameters()


def shortened(source: ModelSource) -> list[tuple[ModelSource, float]]:
    """Models whose sizes, times these weights, add up to a deep model's: two short ones, a period of layers apart."""
    count, kinds = source.text_config.num_hidden_layers, getattr(source.text_config, "layer_types", None) or []
    period = next(n for n in range(1, count + 1) if kinds[n:] == kinds[: len(kinds) - n] or not kinds)
    short = period * -(-(_FEWEST + (getattr(source.text_config, "first_k_dense_replace", 0) or 0)) // period)
    if count <= 2 * short + period or getattr(source.text_config, "num_kv_shared_layers", 0):
        return [(source, 1.0)]
    models = []
    for layers, weight in ((short, (short + period - count) / period), (short + period, (count - short) / period)):
        cut = copy.copy(source)
        cut.config = copy.deepcopy(source.config)
        cut.text_config = cut.config.get_text_config()
        for name, value in vars(cut.text_config).items():
            if isinstance(value, list) and len(value) == count:
                setattr(cut.text_config, name, value[:layers])
        cut.text_config.num_hidden_layers = layers
        models.append((cut, weight))
    return models


class Tracer:
    """`device` has `size` bytes. `lengths` are as `Model.costliest_pack` takes them."""

    def __init__(
        self, script: ModuleType, source: ModelSource, lengths: np.ndarray, device: str, size: float, mean: int | None
    ) -> None:
        self._script, self._source, self._lengths = script, source, lengths
        self._device, self._size, self._mean_new_tokens = device, size, mean
        self._process_bytes = int(memory.peak_gib() * 2**30)  # Python, torch and the tokenizer
        self._traced: dict[str, Counter[str]] = {}
        self._copy_bytes = 0

    def estimate(self, flags: Any) -> Estimate:
        work, sizes = workload(self._script, flags), self._sizes(flags)
        device = {name: sizes[name] for name in (*STATE, "reference")}
        host = self._process_bytes + 2 * sizes["largest"]
        if flags.cpu_offload and self._device == "cuda":
            device, host = dict.fromkeys(device, 0), host + sum(device.values()) + sizes["gradients"]
        elif getattr(flags, "optimizer_offload", False) and self._device == "cuda":
            device, host = device | {"optimizer": 0}, host + sizes["optimizer"] + 2 * sizes["largest"]
        if (
            self._device == "cuda"
        ):  # a checkpoint is copied to the host whole. Trained weights are as large as gradients
            host += device["gradients"] + device["optimizer"]
        if scorers := [ModelSource(spec.removeprefix("model:")) for spec in work.rewards if spec.startswith("model:")]:
            device["reward models"] = (4 if flags.precision == "fp32" else 2) * sum(map(_parameters, scorers))
        weights, cache, sampling = 0, 0, ""
        if work.samples and not work.engine:
            weights, cache, sampling = self._sampler(flags, work, sum(device.values()))
        lent = sizes["trained"] + cache if weights and not work.staleness else 0  # by `Sampler.release`
        device |= {"sampler": weights + cache - min(lent, sizes["activations"]), "activations": sizes["activations"]}
        sent = {name.removeprefix("sent "): size for name, size in sizes.items() if name.startswith("sent ")}
        held, holds = sent.pop("held weights", 0), sum(device.values()) + sizes["gathered"] < memory.ROOMY * self._size
        return Estimate(device, host, sent | ({"weights": held} if holds else {}), sampling, sizes["gathered"] * holds)

    def _sizes(self, flags: Any) -> Counter[str]:
        elsewhere: dict[str, Any] = {"cpu_offload": False, "optimizer_offload": False, "engine": []}
        flags = dataclasses.replace(flags, **{name: off for name, off in elsewhere.items() if hasattr(flags, name)})
        if repr(flags) not in self._traced:
            self._traced[repr(flags)] = sizes = Counter[str]()
            for source, weight in shortened(self._source):
                sizes.update({name: round(weight * size) for name, size in self._trace(source, flags).items()})
            for name in workload(self._script, flags).frozen:
                for source, weight in shortened(ModelSource(name)):
                    frozen = self._script.shard(self._script.build(source, flags, trainable=False), flags)
                    sizes["reference"] += round(weight * _bytes(frozen.parameters()))
        return self._traced[repr(flags)]

    def _as_on_the_device(self, built: Model) -> Model:
        built.head = _Head(built.head.scale, built.head.softcap, head.TILE_ELEMENTS[self._device])
        if self._device == "cuda":
            half = built.dtype != torch.float32  # flash-attn, which also serves softcaps, allocates what torch's does
            built.attention_kernels = [flash.TORCH_FLASH._replace(serves=lambda *_: True)] if half else [flash.PLAIN]
            built.scan = (lambda *given: _Scan.apply(*given[:-1])) if half else delta.plain
        return built

    def _trace(self, source: ModelSource, flags: Any) -> dict[str, float]:
        script, work = self._script, workload(self._script, flags)
        policy = script.shard(self._as_on_the_device(script.build(source, flags)), flags)
        lengths = np.array(work.sampled_lengths(int(self._lengths[:, 0].max()))) if work.samples else self._lengths
        split, trees = bool(work.samples) or work.every_turn, work.every_turn or work.any_context
        pack = policy.costliest_pack(lengths, work.rows, split, trees)
        sent = traffic(policy, self._lengths, work, getattr(flags, "activation_checkpointing", False))
        gathered = gathered_bytes(policy)
        with FakeTensorMode(allow_non_fake_inputs=True):
            allocate(policy)
            trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
            optimizers = script.build_optimizers(policy, flags)
            allocate_state(*optimizers)
            state = [value for each in optimizers for values in each.state.values() for value in values.values()]
            sizes = dict(zip(STATE, map(_bytes, (policy.parameters(), [p.grad for p in trained], state)), strict=True))
            tracker = of_torch.fsdp_memory_tracker()(policy)
            with tracker:
                (_taught(policy, pack, ModelSource(work.teacher)) if work.teacher else policy(pack).sum()).backward()
            peak = sum(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values())
            sizes["largest"] = max(_bytes([parameter]) for parameter in policy.parameters())
        sizes["trained"] = policy.dtype.itemsize * sum(tensor.numel() for tensor in trained)
        sizes["gathered"] = gathered
        sizes["activations"] = peak - sizes["weights"] - sizes["gradients"]
        return sizes | {f"sent {name}": size for name, size in sent.items()}

    def _sampler(self, flags: Any, work: Workload, held: int) -> tuple[int, int, str]:
        """The bytes of its weights and of its cache, beside `held` others, and how many sequences it runs."""
        if self._copy_bytes > self._size:
            return self._copy_bytes, 0, ""
        model, prompt_tokens = self._script.build(self._source, flags, trainable=False), int(self._lengths[:, 0].max())
        self._copy_bytes = weights = _bytes(model.parameters())
        if weights > self._size:
            return weights, 0, ""
        longest = prompt_tokens + work.new_tokens
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            allocate(model)
            if model.route.layout == "padded":  # transformers' cache, for one group at a time
                output = model.hf.base_model(
                    input_ids=torch.zeros(work.samples, longest, dtype=torch.int64), use_cache=True
                )
                cache = getattr(output, "cache", None) or output.past_key_values
                states = [value for layer in cache.layers for value in of_torch.tree_leaves(vars(layer))]
                return weights, _bytes(v for v in states if isinstance(v, Tensor)), f"{work.samples} sequences at once"
            layout = cache_layout(model, longest)
        rows = min(MAX_ROWS, math.ceil(work.rows / distributed.world()) * work.samples * (1 + work.staleness))
        spare = BESIDE * self._size if work.staleness else memory.USABLE * self._size - held - weights
        tokens, rows = cache_size(model, layout, rows, spare, work.cache_tokens)
        lengths = sorted({work.new_tokens, self._mean_new_tokens or max(1, work.new_tokens // 4)})
        counts = {n: max(1, min(rows, int(tokens / (n + prompt_tokens / work.samples)))) for n in lengths}
        at_once = ", ".join(f"{count} sequences at once of {n:,} new tokens" for n, count in counts.items())
        return weights, layout.bytes(tokens, rows), f"a cache of {tokens:,} tokens: {at_once}"
