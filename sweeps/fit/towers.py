"""The memory of vision towers, by arithmetic. Their shapes depend on an image's content, so they cannot be traced."""

from typing import NamedTuple

import PIL.Image

from common.data.images import store
from common.data.images.tokens import ImageTokens
from common.hub import ModelSource
from common.model import families
from common.model.building import build_on_meta
from common.model.vision.tower import tower_modules

_LARGE_IMAGE = 4096, 4096  # stands for the data's largest, where no data is read


class TowerMemory(NamedTuple):
    weights: int  # bytes, which every rank holds whole
    activations: int  # bytes, while the largest image is encoded


def memory_of(source: ModelSource, frozen: list[ModelSource], itemsize: int) -> TowerMemory:
    """For the policy's tower, and those of a reference or a teacher with other weights."""
    parameters = 0
    for model in (source, *frozen):
        for module in tower_modules(build_on_meta(model, _head_of(model))).values():
            parameters += sum(parameter.numel() for parameter in module.parameters())

    size = store.find(source.largest_image).size if source.largest_image else _LARGE_IMAGE
    tokens = ImageTokens(source)
    pixel_values = tokens.processed(PIL.Image.new("RGB", size), tokens.placeholder, return_tensors="pt")["pixel_values"]
    config = source.config.vision_config
    patches = pixel_values.numel() // (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
    # Without gradients, one layer's values are alive at a time: about eight of its width, and three of its MLP's.
    values_per_patch = 8 * config.hidden_size + 3 * config.intermediate_size
    return TowerMemory(itemsize * parameters, itemsize * (pixel_values.numel() + patches * values_per_patch))


def _head_of(source: ModelSource) -> str:
    return "score" if families.is_classifier(source) else "lm"
