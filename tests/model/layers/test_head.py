from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common import kernels, stats
from common.model.layers.head import Head


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1, 0, 1), (0.25, 0, 0.7), (2, 3.0, 1.5)])
def test_logprobs_entropy_and_their_gradients_without_whole_logits(device, scale, softcap, temperature):
    torch.manual_seed(0)
    hidden, weight, bias = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((70, 8), (1001, 8), (1001,))
    )
    targets, upstream = torch.randint(1001, (70,), device=device), tuple(torch.randn(2, 70, device=device))
    logits = (hidden @ weight.T + bias) * scale
    logp = ((softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature).log_softmax(-1)
    expected = logp[range(70), targets], -(logp.exp() * logp).sum(-1)
    with LargestTensor() as largest:
        layer, ops = SimpleNamespace(weight=weight, bias=bias), kernels.fastest(torch.device(device), torch.float32)
        actual = Head(scale, softcap, tile_elements=1).logprobs(hidden, layer, targets, temperature, True, ops)
        grads = torch.autograd.grad(actual, (hidden, weight, bias), upstream)
    assert largest.elements < 70 * 1001 / 7
    wanted = torch.autograd.grad(expected, (hidden, weight, bias), upstream)
    torch.testing.assert_close((actual, grads), (expected, wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_logprobs_are_fp32_and_survive_a_large_common_offset(device):
    torch.manual_seed(0)
    hidden = (1 + 0.3 * torch.randn(64, 512)).to(device, torch.bfloat16)
    weight = (2 + 0.05 * torch.randn(2048, 512)).to(device, torch.bfloat16)  # logits near 1000, as pythia-70m's are
    targets, ops = torch.arange(64, device=device), kernels.fastest(torch.device(device), torch.bfloat16)
    actual, _ = Head().logprobs(hidden, SimpleNamespace(weight=weight, bias=None), targets, 1.0, False, ops)
    expected = (hidden.double() @ weight.double().T).log_softmax(-1)[range(64), targets]
    assert actual.dtype == torch.float32 and (actual - expected).abs().max() < 0.03


def test_intervals_agree_with_scipy():
    import scipy.stats

    interval = scipy.stats.binomtest(18, 32).proportion_ci(method="wilson")
    found = stats.proportion("a", torch.tensor([1.0] * 17 + [0.5] * 2 + [0.0] * 13))
    assert list(found.values()) == pytest.approx([0.5625, interval.low, interval.high])
    values = torch.tensor([0.1, 0.5, 0.2, 0.9])
    assert list(stats.mean_with_interval("a", values).values())[1:] == pytest.approx(
        scipy.stats.ttest_1samp(values, 0).confidence_interval(), abs=1e-6
    )
    assert stats.pass_at_k(torch.tensor([[True, False, False, False], [False] * 4]), 2).tolist() == [0.5, 0]
