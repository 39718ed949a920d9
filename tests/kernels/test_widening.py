import copy

import pytest
import torch
from test_families import loaded
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from common.kernels.cpu import widening
from common.model.packs.packing import Group


@pytest.fixture(autouse=True)
def a_cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(widening, "cpu_multiplies_bf16", lambda: False)


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(70, 9), lambda: nn.Linear(70, 9, bias=False), lambda: Conv1D(9, 70)]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_gives_the_fp32_result_rounded_once(make, frozen):
    torch.manual_seed(0)
    layer = make().bfloat16().requires_grad_(not frozen)
    for parameter in layer.parameters():  # whole numbers, so that fp32 sums are exact in any order
        parameter.data = torch.randint_like(parameter, -99, 99)
    wide, (_, forward) = copy.deepcopy(layer).float(), widening.find_linears(layer)[layer]
    x, dy = (torch.randint(-99, 99, (5, 2, size)).transpose(0, 1) for size in (70, 9))

    def results(module, call, x):
        y = call(x.requires_grad_()).mul_(2)  # models may write to a layer's output
        return y, *torch.autograd.grad(y, [x, *(p for p in module.parameters() if p.requires_grad)], dy.to(y))

    found, wanted = results(layer, forward, x.bfloat16()), results(wide, lambda x: wide(x.contiguous()), x.float())
    for one, other in zip(found, wanted, strict=True):
        assert one.dtype == torch.bfloat16 and torch.equal(one, other.bfloat16())
    assert all(gradient.is_contiguous() for gradient in found[2:])


@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_no_slow_matmul_is_left_in_a_step(family, name):
    model = loaded(family(name), torch.bfloat16)
    assert "widened_linear" in model.describe()["fused"]
    (pack,) = model.packs([Group([5, 6, 7], [[8, 9], [10]])])
    types = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, kinds, given=(), named=None):
            if function._opname in ("mm", "addmm") and given[-1].shape[-1] > 1:
                types.add(given[-1].dtype)
            return function(*given, **named or {})

    with Noting():
        model(pack).sum().backward()
    assert types == {torch.float32}


def test_fp32_and_cpus_with_bf16_keep_their_own_matmul(llama, monkeypatch):
    assert "widened_linear" not in loaded(llama, check=False).describe()["fused"]
    monkeypatch.setattr(widening, "cpu_multiplies_bf16", lambda: True)
    assert "widened_linear" not in loaded(llama, torch.bfloat16, check=False).describe()["fused"]


def test_the_self_check_catches_a_wrong_layer(llama, monkeypatch):
    right = widening._linear
    monkeypatch.setattr(widening, "_linear", lambda layer, x: 2 * right(layer, x))
    assert loaded(llama, torch.bfloat16).describe()["fused"] == []
