"""Copies the sharded policy's weights into the sampler's unsharded model."""

from torch import Tensor

from common import distributed
from common.model.layers.experts import Experts
from common.model.model import Model
from common.model.parallel.gathering import gather_into


def shareable_weights(policy: Model, model: Model) -> dict[Tensor, Tensor]:
    """For each weight of `model` that needs no copy, the policy's: it is frozen, and whole on this rank's device."""
    if distributed.world() > 1 or policy.offloaded:
        return {}
    targets = model.state_dict(keep_vars=True)
    changed_by_merging = _adapted_expert_weights(model) | model.token_rows.weights
    return {
        targets[name]: distributed.local(parameter)
        for name, parameter in policy.named_parameters()
        if not parameter.requires_grad
        and parameter.dtype == targets[name].dtype
        and targets[name] not in changed_by_merging
    }


def copy_weights(policy: Model, model: Model, include_frozen: bool) -> list[Tensor]:
    """Copy the weights that training changes from `policy` to `model`, and return the copies in `model`.

    With `include_frozen`, the other weights are copied too. Every rank must call this, without gradients.
    """
    targets = model.state_dict(keep_vars=True)
    merge_targets = _adapted_expert_weights(model)
    trained_tensors = []
    copies = []
    for name, parameter in policy.named_parameters():
        target = targets[name]
        training_changes_it = parameter.requires_grad or target in merge_targets
        if training_changes_it:
            trained_tensors.append(target)
        if training_changes_it or (include_frozen and not _shares_memory(target, parameter)):
            copies.append((target, parameter))
    gather_into(copies)
    for experts, policy_experts in zip(model.experts, policy.experts, strict=True):
        _merge_adapters(experts, policy_experts.scale)
    model.token_rows.merge()
    return trained_tensors


def _shares_memory(target: Tensor, parameter: Tensor) -> bool:
    return target.untyped_storage() is distributed.local(parameter).untyped_storage()


def _adapted_expert_weights(model: Model) -> set[Tensor]:
    """These are frozen, but change in the sampler, because their adapters are merged into them."""
    return {getattr(experts.module, name) for experts in model.experts for name in _adapted_names(experts)}


def _adapted_names(experts: Experts) -> list[str]:
    """The names of the expert weights that have a LoRA adapter."""
    return list(getattr(experts.module, "lora_A", ()))


def _merge_adapters(experts: Experts, scale: float) -> None:
    """Merge the experts' adapters into their weights once, so that they need not be applied at every token."""
    module = experts.module
    experts.scale = 0.0  # turns the adapters off
    for name in _adapted_names(experts):
        weights = getattr(module, name)
        weights.copy_(experts.adapted(weights, module.lora_A[name], module.lora_B[name], scale))
