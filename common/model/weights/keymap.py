"""Matches the tensors in a model's files to the tensors of its module, by transformers' conversion rules.

A *key* is a tensor's name in the files, and a *name* is its name in the module.
"""

import copy
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from common.hub import ModelSource
from common.messages import require
from common.model import families, quantisation
from common.model.lora import added_tokens
from common.model.lora.peft_files import Adapter, Delta, TokenRows, read_adapter, unsupported_adapter
from common.model.weights.tensorfile import Stored, read_header

_HEAD = re.compile(r"^((model|language_model)\.)?(lm_head|embed_out|score|v_head)\.")
_OLD_BUFFER = re.compile(r"(inv_freq|\.att(n|ention)\.(masked_)?bias|position_ids)$")


@dataclass
class Origin:
    """Where one tensor of the module comes from. The kinds are:

    same: one stored tensor.
    stacked: one stored tensor for each expert and part, such as gate and up. Row e joins every part's e-th key.
    mxfp4: quantised blocks, and then their scales.
    converted: anything else that transformers converts. Such a tensor is converted whole.
    new: no file has the tensor.
    """

    kind: Literal["same", "stacked", "mxfp4", "converted", "new"]
    parts: dict[str, list[str]] = field(default_factory=dict)  # the keys in the files, by the converter's pattern
    converter: Any = None
    first_target: str = ""  # the name of the first tensor that the converter makes

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.parts.values() for key in keys]


class KeyMap:
    """The origin of every tensor of a model, and the changes from any adapters that the model starts from."""

    def __init__(self, source: ModelSource, hf: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self.source = source
        self._hf = hf
        self.stored: dict[str, Stored] = {}
        """Every tensor in the files, by key."""
        for path in source.weight_files:
            self.stored |= read_header(path)
        self.rules = get_model_conversion_mapping(hf)
        self._converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in self.rules if rule not in self._converters]

        self.origins: dict[str, Origin] = {}
        """The origins by name. Tied tensors appear once."""
        self.unused: list[str] = []
        """The keys for which the module has no tensor."""
        self.copies: list[tuple[str, str]] = []
        """Both keys of each tied tensor that the files hold twice."""
        self.deltas: dict[str, list[Delta]] = {}
        """What the source's adapters add, by name."""
        self.token_rows: dict[str, list[TokenRows]] = {}
        """The rows that the source's adapters replace, by name. Tied tensors have the same entries."""
        self.replaced: set[str] = set()
        """The names of the tensors that the source's adapters hold whole."""
        layers = added_tokens.layers_by_token(hf) if source.new_ids else {}
        self.by_token = {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
        """The names of the tensors that get rows for --add-tokens."""

        tensors = module_tensors(hf)
        self.tensors = tensors
        """The module's tensors as they were when this was made, by name."""
        found = self._match_stored_keys(tensors)
        for path in source.adapter_files:
            adapter = read_adapter(path).renamed(lambda key: self._name_of_adapter_key(key, tensors))
            self._add_adapter(path, adapter, found, tensors)
        self._choose_origins(found, tensors)

    def _match_stored_keys(self, tensors: dict[str, Tensor]) -> dict[str, Origin]:
        """Returns the origin of each name that the files have. Keys that match no name go into `unused`."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        prefix = self._hf.base_model_prefix
        found: dict[str, Origin] = {}
        for key in sorted(self.stored, key=dot_natural_key):
            mxfp4 = re.fullmatch(r"(.*)_(blocks|scales)", key)  # an mxfp4 tensor is stored under two such keys
            plain_key = mxfp4[1] if mxfp4 else key
            name, pattern = rename_source_key(plain_key, self._renamings, self._converters, prefix, tensors)
            if name not in tensors:  # the key may match as it is, without the rules
                name, pattern = rename_source_key(key, [], [], prefix, tensors)
                mxfp4 = None
            if name not in tensors:
                self.unused.append(key)
            elif pattern is None:
                origin = found.setdefault(name, Origin("mxfp4" if mxfp4 else "same"))
                origin.parts[key] = [key]
            else:
                self._add_converted_key(found, name, key, pattern)
        return found

    def _add_converted_key(self, found: dict[str, Origin], name: str, key: str, pattern: str) -> None:
        """Records that `key`, which matches a converter's source `pattern`, goes into the tensor `name`."""
        converter = next(rule for rule in self._converters if pattern in rule.source_patterns)
        if name not in found:
            parts: dict[str, list[str]] = {source: [] for source in converter.source_patterns}
            found[name] = Origin("stacked" if _only_stacks(converter) else "converted", parts, converter, name)
        found[name].parts[pattern].append(key)
        first_target, *other_targets = converter.target_patterns
        for target in other_targets:  # one stored tensor that is split into several
            found[name.replace(first_target, target)] = found[name]

    def _name_of_adapter_key(self, key: str, tensors: dict[str, Tensor]) -> str:
        """Returns the name of the tensor that an adapter's `key` refers to, or `key` if there is none.

        An adapter may use older names, or may have been trained on just the text model inside a multimodal model.
        """
        from transformers.core_model_loading import rename_source_key

        prefix = self._hf.base_model_prefix
        renamed, _ = rename_source_key(key, self._renamings, [], prefix, tensors)
        in_decoder = re.sub(rf"^{prefix}\.", f"{self._decoder_name}.", key)
        return next((name for name in (key, renamed, in_decoder) if name in tensors), key)

    @functools.cached_property
    def _decoder_name(self) -> str:
        decoder = self._hf.get_decoder()
        return next(name for name, module in self._hf.named_modules() if module is decoder)

    def _add_adapter(self, path: Path, adapter: Adapter, found: dict[str, Origin], tensors: dict[str, Tensor]) -> None:
        """Records an adapter's changes on top of those of any earlier one. `found` is from `_match_stored_keys`."""
        for name in (*adapter.deltas, *adapter.token_rows, *adapter.replaced):
            if name not in tensors:
                raise unsupported_adapter(path, f"the model has no {name}")
        for name in adapter.untied:
            tied_but_not_replaced = _tied_to(name, tensors) - adapter.replaced.keys()
            if tied_but_not_replaced:
                raise unsupported_adapter(path, f"it unties {name} from its other use")

        for name, stored in adapter.replaced.items():
            origin = found.setdefault(name, Origin("same", {name: [name]}))
            if origin.kind != "same":
                raise unsupported_adapter(path, f"it replaces {name}")
            self.stored[origin.keys[0]] = stored  # the base model's key now reads from the adapter's file
            self.replaced.add(name)
            self.deltas.pop(name, None)  # the changes of an earlier adapter no longer apply
            self.token_rows.pop(name, None)
        for name, rows in adapter.token_rows.items():
            for alias in (name, *_tied_to(name, tensors)):
                self.token_rows.setdefault(alias, []).append(rows)
        for name, delta in adapter.deltas.items():
            self._add_delta(path, name, delta, tensors)

    def _add_delta(self, path: Path, name: str, delta: Delta, tensors: dict[str, Tensor]) -> None:
        layer = self._hf.get_submodule(name.removesuffix(".weight"))
        if type(getattr(layer, "base_layer", layer)).__name__ == "Conv1D":  # its weight is (inputs, outputs)
            delta = delta._replace(transposed=True)
        if delta.shape != tensors[name].shape:
            raise unsupported_adapter(path, f"{name} has another shape")
        if _tied_to(name, tensors):
            raise unsupported_adapter(path, f"{name} is tied")
        self.deltas.setdefault(name, []).append(delta)

    def _choose_origins(self, found: dict[str, Origin], tensors: dict[str, Tensor]) -> None:
        """Fills `origins` and `copies`. A tied tensor goes by its first name, whichever of its names the files use."""
        source = self.source
        names_by_tensor: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            names_by_tensor.setdefault(id(tensor), []).append(name)
        for names in names_by_tensor.values():  # a tied tensor has several
            name = names[0]
            origins = [found[alias] for alias in names if alias in found]
            self.copies += [(origins[0].keys[0], other.keys[0]) for other in origins[1:]]
            is_new_score_head = name == "score.weight" and not families.is_classifier(source)
            is_new = ".lora_" in name or is_new_score_head
            require(
                origins or is_new,
                f"The files of {source.name} have no tensor for {name}. Its config.json may not belong to "
                "its weights, or a file is missing.",
            )
            self.origins[name] = origins[0] if origins else Origin("new")

    @property
    def passed_through(self) -> list[str]:
        """The unused keys that an export keeps: all except output heads, and buffers that only old files store."""
        return [key for key in self.unused if not _HEAD.search(key) and not _OLD_BUFFER.search(key)]

    @functools.lru_cache(maxsize=1)  # noqa: B019 (consecutive names share one conversion)
    def convert(self, first_target: str) -> dict[str, Tensor]:
        """Reads and converts the stored tensors of a "converted" origin. Returns all that they become, by name."""
        origin = self.origins[first_target]
        converter = copy.deepcopy(origin.converter)
        for pattern, keys in origin.parts.items():
            for key in keys:
                converter.add_tensor(first_target, key, pattern, self.stored[key].read)
        converted = converter.convert(first_target, model=self._hf, config=self._hf.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def module_tensors(hf: Any) -> dict[str, Tensor]:
    """Returns the parameters and saved buffers, under the names that they have without LoRA's wrappers.

    A quantised weight is there as a meta tensor of its shape. `quantisation.layers` has its codes and scales.
    """
    tensors = {name.replace(".base_layer.", "."): tensor for name, tensor in hf.state_dict(keep_vars=True).items()}
    for name, layer in quantisation.layers(hf).items():
        prefix = name.removesuffix("weight")
        del tensors[f"{prefix}codes"], tensors[f"{prefix}scales"]
        weight = torch.empty(layer.out_features, layer.in_features, dtype=layer.scales.dtype, device="meta")
        tensors[name] = nn.Parameter(weight, requires_grad=False)
    return tensors


def _tied_to(name: str, tensors: dict[str, Tensor]) -> set[str]:
    """Returns the other names of the tensor `name`."""
    return {other for other, tensor in tensors.items() if tensor is tensors[name] and other != name}


def _only_stacks(converter: Any) -> bool:
    """Whether a converter just stacks experts and perhaps joins their parts, which can be done one expert at a time."""
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
    stack = ("MergeModulelist", 0)
    join = ("Concatenate", 1)
    return len(converter.target_patterns) == 1 and steps in ([stack], [stack, join])
