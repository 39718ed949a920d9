"""Matches the tensors in a model's files to the tensors of its module, by transformers' own conversion rules."""

import copy
import functools
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from common.messages import require
from common.model import families, tokens
from common.model.adapters import Delta, check_adapter, read_adapter
from common.model.model import Model
from common.model.tensorfile import Stored, read_header

_OBSOLETE = re.compile(
    r"^((model|language_model)\.)?(lm_head|embed_out|score|v_head)\.|(inv_freq|\.att(n|ention)\.(masked_)?bias|position_ids)$"
)


@dataclass
class Origin:
    """Where one module tensor comes from.

    same: one stored tensor. stacked: row e joins the e-th key of each part (experts). mxfp4: blocks, then scales.
    converted: anything else that transformers converts, which is done whole. new: in no file.
    """

    kind: Literal["same", "stacked", "mxfp4", "converted", "new"]
    parts: dict[str, list[str]] = field(default_factory=dict)  # source pattern -> keys in the files
    converter: Any = None
    first_target: str = ""

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.parts.values() for key in keys]


class KeyMap:
    def __init__(self, model: Model) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        self._model = model
        self.stored: dict[str, Stored] = {}
        for path in model.source.weight_files:
            self.stored |= read_header(path)
        tensors = module_tensors(model)
        self.rules = get_model_conversion_mapping(model.hf)
        converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in self.rules if rule not in converters]
        prefix = model.hf.base_model_prefix

        found: dict[str, Origin] = {}
        self.unused: list[str] = []
        for key in sorted(self.stored, key=dot_natural_key):
            packed = re.fullmatch(r"(.*)_(blocks|scales)", key)
            name, pattern = rename_source_key(packed[1] if packed else key, renamings, converters, prefix, tensors)
            if name not in tensors:
                name, pattern = rename_source_key(key, [], [], prefix, tensors)
                packed = None
            if name not in tensors:
                self.unused.append(key)
            elif pattern is None:
                found.setdefault(name, Origin("mxfp4" if packed else "same")).parts[key] = [key]
            else:
                converter = next(rule for rule in converters if pattern in rule.source_patterns)
                parts: dict[str, list[str]] = {source: [] for source in converter.source_patterns}
                origin = Origin("stacked" if _only_stacks(converter) else "converted", parts, converter, name)
                found.setdefault(name, origin).parts[pattern].append(key)
                for target in converter.target_patterns[1:]:  # one stored tensor that is split into several
                    found[name.replace(converter.target_patterns[0], target)] = found[name]

        self.deltas: dict[str, list[Delta]] = {}
        """What the source's adapters add, by module name."""
        for path in model.source.adapter_files:
            deltas, replaced = read_adapter(path)
            for key, value in (replaced | deltas).items():
                name = key if key in tensors else rename_source_key(key, renamings, [], prefix, tensors)[0]
                check_adapter(path, name not in tensors and f"the model has no {key}")
                if isinstance(value, Stored):
                    origin = found.setdefault(name, Origin("same", {name: [name]}))
                    check_adapter(path, origin.kind != "same" and f"it replaces {key}")
                    self.stored[origin.keys[0]] = value
                    continue
                conv = (
                    type(getattr(layer := model.hf.get_submodule(name[:-7]), "base_layer", layer)).__name__ == "Conv1D"
                )
                delta = value._replace(transposed=value.transposed or conv)
                check_adapter(path, delta.shape != tensors[name].shape and f"{key} has another shape")
                check_adapter(path, sum(t is tensors[name] for t in tensors.values()) > 1 and f"{key} is tied")
                self.deltas.setdefault(name, []).append(delta)

        layers = tokens.layers_by_token(model.hf) if model.source.new_ids else {}
        self.by_token = {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
        """The module's tensors that have rows for --add-tokens."""
        self.origins: dict[str, Origin] = {}
        """By module name. Tied tensors appear once."""
        self.copies: list[tuple[str, str]] = []  # keys of a tied tensor that the files hold twice
        aliases: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            aliases.setdefault(id(tensor), []).append(name)
        for names in aliases.values():
            present = [found[name] for name in names if name in found]
            self.copies += [(present[0].keys[0], other.keys[0]) for other in present[1:]]
            is_new = ".lora_" in names[0] or (names[0] == "score.weight" and not families.is_classifier(model.source))
            require(
                present or is_new,
                f"The files of {model.source.name} have no tensor for {names[0]}. Its config.json may not belong to "
                "its weights, or a file is missing.",
            )
            self.origins[names[0]] = present[0] if present else Origin("new")

    @property
    def passed_through(self) -> list[str]:
        """The unused tensors that an export keeps: all but a head of another kind, and buffers that old files held."""
        return [key for key in self.unused if not _OBSOLETE.search(key)]

    @functools.lru_cache(maxsize=1)  # noqa: B019 (consecutive names share one conversion)
    def convert(self, first_target: str) -> dict[str, Tensor]:
        origin = self.origins[first_target]
        converter = copy.deepcopy(origin.converter)
        for pattern, keys in origin.parts.items():
            for key in keys:
                converter.add_tensor(first_target, key, pattern, self.stored[key].read)
        converted = converter.convert(first_target, model=self._model.hf, config=self._model.hf.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def module_tensors(model: Model) -> dict[str, Tensor]:
    """Parameters and saved buffers, under the names that they have without LoRA's wrappers."""
    return {name.replace(".base_layer.", "."): tensor for name, tensor in model.hf.state_dict(keep_vars=True).items()}


def _only_stacks(converter: Any) -> bool:
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
    return len(converter.target_patterns) == 1 and steps in (
        [("MergeModulelist", 0)],
        [("MergeModulelist", 0), ("Concatenate", 1)],
    )
