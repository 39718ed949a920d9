"""The memory of vision towers, by arithmetic. Their shapes depend on an image's content, so they cannot be traced."""

from typing import NamedTuple

from common.model import Model

_LARGE_IMAGE = 4096, 4096  # stands for the data's largest, where no data is read


class TowerMemory(NamedTuple):
    weights: int  # bytes, which every rank holds whole
    activations: int  # bytes, while the largest image is encoded


def memory_of(policy: Model, others: list[Model]) -> TowerMemory:
    """For the policy's tower, and those of the `others`: a reference or a teacher with other weights."""
    assert policy.vision
    modules = [module for model in (policy, *others) if model.vision for module in model.vision.meta_modules.values()]
    parameters = sum(parameter.numel() for module in modules for parameter in module.parameters())
    activations = policy.vision.working_bytes or policy.vision.tower.working_bytes(_LARGE_IMAGE)
    return TowerMemory(policy.dtype.itemsize * parameters, activations)
