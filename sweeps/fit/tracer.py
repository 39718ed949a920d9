"""Runs a script's own model code on fake tensors, as rank 0, which has the largest shards."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from common import distributed, memory
from common.hub import ModelSource
from common.messages import Stop
from common.model import Model, compute_dtype, parallel
from common.model.packs.sizing import Demand, PackSize
from common.model.parallel.accumulation import gathered_bytes
from common.model.vision.tower import KEPT_FEATURE_BYTES
from common.model.weights.load import allocate
from common.private import of_torch
from common.private.of_torch import FakeTensorMode
from common.records import Workload
from common.rollouts.sampling.builtin.forward import MAX_ROWS, cache_layout
from common.rollouts.sampling.builtin.kvcache import cache_size
from common.rollouts.sampling.builtin.sampler import OVERLAP_CACHE_SHARE
from common.rollouts.sampling.builtin.weights import shareable_weights
from common.run.memory_check import allocate_state
from sweeps.fit import standins, towers
from sweeps.fit.traffic import traffic
from sweeps.lib.command import workload

_MIN_LAYERS = 3  # from this depth on, FSDP holds as many layers gathered as it ever will


@dataclass
class Estimate:
    device: dict[str, int]  # bytes at the peak, by use
    host: int  # bytes for one rank
    sent: dict[str, int]  # bytes that one rank sends in a step, by cause
    sampling: str  # a description of what the sampler's cache holds
    kept_gathered: int  # bytes of weights that stay gathered on top of the peak, since there is room

    @property
    def peak(self) -> int:
        return sum(self.device.values())


class _SamplerMemory(NamedTuple):
    weights: int = 0  # bytes
    cache: int = 0  # bytes
    description: str = ""  # of how many sequences run at once


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(distributed.local(tensor).untyped_storage().nbytes() for tensor in tensors)


def _pinned(size: int) -> int:
    """torch rounds each block of pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def _pinned_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(_pinned(_bytes([tensor])) for tensor in tensors)


def _scorer_bytes(scorer: ModelSource, flags: Any) -> int:
    from transformers import AutoModelForSequenceClassification

    dtype = compute_dtype(flags.precision)
    quantize = getattr(flags, "quantize_reward", None)
    with suppress(Stop):  # unless it is an encoder, or has a head of several layers
        return _bytes(Model(scorer, dtype, head="score", max_length=1, quantize=quantize, trainable=False).parameters())
    with torch.device("meta"):
        return dtype.itemsize * AutoModelForSequenceClassification.from_config(scorer.config).num_parameters()


def _optimizer_state(optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for optimizer in optimizers:
        for state in optimizer.state.values():
            tensors += state.values()
    return tensors


def shortened(source: ModelSource) -> list[tuple[ModelSource, float]]:
    """Models and coefficients, such that the weighted sum of any size over the models is that size for `source`.

    A deep model is extrapolated from two shallow ones, a period of layers apart. Any other stands for itself.
    """
    config = source.text_config
    depth = config.num_hidden_layers
    period = _period(getattr(config, "layer_types", None) or [])
    dense_layers = getattr(config, "first_k_dense_replace", 0) or 0
    shallow = period * math.ceil((_MIN_LAYERS + dense_layers) / period)
    deeper = shallow + period
    if depth <= shallow + deeper or getattr(config, "num_kv_shared_layers", 0):
        return [(source, 1.0)]
    return [
        (_with_depth(source, shallow), (deeper - depth) / period),
        (_with_depth(source, deeper), (depth - shallow) / period),
    ]


def _period(layer_types: list[str]) -> int:
    """The number of layers after which their types repeat."""
    for period in range(1, len(layer_types) + 1):
        if layer_types[period:] == layer_types[:-period]:
            return period
    return 1


def _with_depth(source: ModelSource, layers: int) -> ModelSource:
    """A copy of `source` with only its first `layers` layers."""
    shallow = copy.copy(source)
    shallow.config = copy.deepcopy(source.config)
    shallow.text_config = shallow.config.get_text_config()
    for name, value in vars(shallow.text_config).items():
        is_per_layer = isinstance(value, list) and len(value) == source.text_config.num_hidden_layers
        if is_per_layer:
            setattr(shallow.text_config, name, value[:layers])
    shallow.text_config.num_hidden_layers = layers
    return shallow


class Tracer:
    """Estimates a script's memory under any flags."""

    def __init__(
        self,
        script: ModuleType,
        source: ModelSource,
        demand: Demand,
        longest_prompt: int,
        device: str,
        device_bytes: float,
        mean_new_tokens: int | None,
    ) -> None:
        self._script = script
        self._source = source
        self._demand = demand
        self._longest_prompt = longest_prompt
        self._device = device
        self._device_bytes = device_bytes
        self._mean_new_tokens = mean_new_tokens
        self._process_bytes = int(memory.peak_gib() * 2**30)  # Python, torch and the tokenizer
        self._sizes_by_flags: dict[str, Counter[str]] = {}

    def estimate(self, flags: Any) -> Estimate:
        work = workload(self._script, flags)
        sizes = self._sizes(flags)
        device, host = self._place_state(sizes, flags, work)
        if scorers := [
            standins.source_like(spec.removeprefix("model:")) for spec in work.rewards if spec.startswith("model:")
        ]:
            device["reward models"] = sum(_scorer_bytes(scorer, flags) for scorer in scorers)

        activations = sizes["activations"]
        if self._source.largest_image or self._source.image_args:
            tower = self._tower_memory(flags, work)
            device["vision tower"] = tower.weights
            activations = max(activations, tower.activations)  # it has finished before the first layer begins
            host += KEPT_FEATURE_BYTES

        sampler = _SamplerMemory()
        if work.samples and not work.engine:
            sampler = self._sampler_memory(flags, work, bytes_in_use=sum(device.values()))
        device["sampler"] = sampler.weights + sampler.cache
        if sampler.weights and not work.staleness:  # `Sampler.release` lends these bytes to the activations
            device["sampler"] -= min(sizes["sampler's trained weights"] + sampler.cache, sizes["activations"])
        device["activations"] = activations

        sent = {name.removeprefix("sent "): size for name, size in sizes.items() if name.startswith("sent ")}
        sent_if_kept_gathered = sent.pop("held weights", 0)
        kept_gathered = 0
        if sum(device.values()) + sizes["gathered"] < memory.ROOMY * self._device_bytes:
            kept_gathered = sizes["gathered"]
            sent["weights"] = sent_if_kept_gathered
        return Estimate(device, host, sent, sampler.description, kept_gathered)

    def _tower_memory(self, flags: Any, work: Workload) -> towers.TowerMemory:
        sources = [self._source, *(standins.source_like(name) for name in work.frozen if name != flags.model)]
        policy, *others = (self._script.build(source, flags, trainable=False) for source in sources)
        return towers.memory_of(policy, others)

    def _place_state(self, sizes: Counter[str], flags: Any, work: Workload) -> tuple[dict[str, int], int]:
        """Where the models and the optimizer lie: the device's bytes by use, and the host's bytes."""
        device = {name: sizes[name] for name in ("weights", "gradients", "optimizer", "reference")}
        if work.critic:
            device["critic"] = sizes["critic"]
        host = self._process_bytes + 2 * sizes["largest"]
        if self._device != "cuda":
            return device, host
        if flags.cpu_offload:
            device = dict.fromkeys(device, 0)
            host += sizes["pinned"] + sizes["optimizer"] + sizes["critic"]
        elif flags.optimizer_offload:
            device["optimizer"] = 0
            host += sizes["optimizer"] + 2 * _pinned(sizes["largest"])
        # A checkpoint is copied to the host whole. The trained weights are as large as their gradients.
        host += device["gradients"] + device["optimizer"]
        return device, host

    def _sizes(self, flags: Any) -> Counter[str]:
        """Bytes by name, for the models at full depth. Offloading and an engine only move them, so need no trace."""
        no_engine: dict[str, Any] = {"engine": []} if hasattr(flags, "engine") else {}
        gathers_for_offload = flags.cpu_offload and distributed.world() == 1  # frozen weights, which else stay whole
        flags = dataclasses.replace(flags, cpu_offload=False, optimizer_offload=False, **no_engine)
        key = repr((flags, gathers_for_offload))
        if key not in self._sizes_by_flags:
            sharding_all = mock.patch.object(parallel, "left_whole", return_value=set())
            with sharding_all if gathers_for_offload else nullcontext():
                self._sizes_by_flags[key] = self._trace_all_models(flags)
        return self._sizes_by_flags[key]

    def _trace_all_models(self, flags: Any) -> Counter[str]:
        script = self._script
        work = workload(script, flags)
        sizes = Counter[str]()
        pack_size = self.pack_size(flags)
        for source, coefficient in shortened(self._source):
            for name, size in self._trace_policy(source, flags, work, pack_size).items():
                sizes[name] += round(coefficient * size)
        for name in work.frozen:
            for source, coefficient in shortened(standins.source_like(name)):
                frozen = script.shard(script.build(source, flags, trainable=False), flags)
                sizes["reference"] += round(coefficient * _bytes(frozen.parameters()))
                sizes["pinned"] += round(coefficient * _pinned_bytes(frozen.parameters()))
        if work.critic:
            for source, coefficient in shortened(self._source):
                critic = script.shard(script.build(source, flags, head="score"), flags)
                trained = _bytes(parameter for parameter in critic.parameters() if parameter.requires_grad)
                gradients_and_moments = 3 * trained
                sizes["critic"] += round(coefficient * (_bytes(critic.parameters()) + gradients_and_moments))
        return sizes

    def pack_size(self, flags: Any) -> PackSize:
        """The size of packs that the run would choose on the assumed devices."""
        model = self._script.build(self._source, flags)
        shard_count = flags.shard_size or distributed.world()
        return model.pack_size_for(self._demand, self._device, self._device_bytes, shard_count, flags.context_parallel)

    def _step_lengths(self, work: Workload) -> np.ndarray:
        """The rows' tokens for the traffic. An episode counts as one sequence, however often its history may change."""
        if work.samples:
            return np.array([[self._longest_prompt] + [work.new_tokens] * work.samples])
        return self._demand.lengths

    def _trace_policy(self, source: ModelSource, flags: Any, work: Workload, size: PackSize) -> dict[str, float]:
        """Bytes by name, from a forward and a backward pass of the costliest pack."""
        script = self._script
        policy = script.shard(standins.with_device_kernels(script.build(source, flags), self._device), flags)
        policy.pack_size = size
        pack = policy.costliest_pack(self._demand.lengths, work.rows, self._demand.split)
        sent = traffic(policy, self._step_lengths(work), work, flags.activation_checkpointing)
        sizes: dict[str, float] = {f"sent {cause}": size for cause, size in sent.items()}
        sizes["gathered"] = gathered_bytes(policy)
        with FakeTensorMode(allow_non_fake_inputs=True):
            allocate(policy)
            trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
            optimizers = script.build_optimizers(policy, flags)
            allocate_state(*optimizers)
            sizes["weights"] = _bytes(policy.parameters())
            sizes["gradients"] = _bytes(parameter.grad for parameter in trained)
            sizes["optimizer"] = _bytes(_optimizer_state(optimizers))
            tracker = of_torch.fsdp_memory_tracker()(policy)
            with tracker:
                # The tracker knows only of the parameters that FSDP manages.
                tracker.track_inputs(tuple(weight for weight in policy.parameters() if not isinstance(weight, DTensor)))
                if work.teacher:
                    standins.distillation_loss(policy, pack, standins.source_like(work.teacher)).backward()
                else:
                    policy(pack).sum().backward()
            peak = sum(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values())
            sizes["pinned"] = _pinned_bytes(policy.parameters()) + 2 * _pinned_bytes(trained)  # old and new gradients
            sizes["largest"] = max(_bytes([parameter]) for parameter in policy.parameters())
        sizes["sampler's trained weights"] = policy.dtype.itemsize * sum(parameter.numel() for parameter in trained)
        sizes["activations"] = peak - sizes["weights"] - sizes["gradients"]
        return sizes

    def _sampler_memory(self, flags: Any, work: Workload, bytes_in_use: int) -> _SamplerMemory:
        """What the built-in sampler takes on a device that already holds `bytes_in_use`."""
        model = self._script.build(self._source, flags, trainable=False)
        policy = self._script.build(self._source, flags)
        policy.offloaded = flags.cpu_offload
        weights = _bytes(model.parameters()) - _bytes(shareable_weights(policy, model).keys())
        if weights > self._device_bytes:
            return _SamplerMemory(weights)

        longest = self._longest_prompt + work.new_tokens
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            allocate(model)
            if model.route.layout == "padded":  # such a model samples one group at a time
                cache = _transformers_cache_bytes(model, work.samples, longest)
                return _SamplerMemory(weights, cache, f"{work.samples} sequences at once")
            layout = cache_layout(model, longest)
        sequences = min(MAX_ROWS, math.ceil(work.rows / distributed.world()) * work.samples * (1 + work.staleness))
        if work.staleness:
            spare = OVERLAP_CACHE_SHARE * self._device_bytes
        else:
            spare = memory.USABLE * self._device_bytes - bytes_in_use - weights
        tokens, sequences = cache_size(model, layout, sequences, spare, work.cache_tokens)
        return _SamplerMemory(weights, layout.bytes(tokens, sequences), self._describe_cache(tokens, sequences, work))

    def _describe_cache(self, tokens: int, max_sequences: int, work: Workload) -> str:
        """How many sequences a cache of `tokens` runs at once, at the usual and at the greatest length."""
        usual_length = self._mean_new_tokens or max(1, work.new_tokens // 4)
        share_of_prompt = self._longest_prompt / work.samples
        cases = []
        for length in sorted({work.new_tokens, usual_length}):
            count = max(1, min(max_sequences, int(tokens / (length + share_of_prompt))))
            cases.append(f"{count} sequences at once of {length:,} new tokens")
        return f"a cache of {tokens:,} tokens: {', '.join(cases)}"


def _transformers_cache_bytes(model: Model, sequences: int, length: int) -> int:
    output = model.hf.base_model(input_ids=torch.zeros(sequences, length, dtype=torch.int64), use_cache=True)
    cache = getattr(output, "cache", None) or output.past_key_values
    leaves = [leaf for layer in cache.layers for leaf in of_torch.tree_leaves(vars(layer))]
    return _bytes(leaf for leaf in leaves if isinstance(leaf, Tensor))
