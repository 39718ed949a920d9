"""The self-check passes what is right, and catches what is planted."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from launching import launch
from test_families import loaded

from common.kernels import cpu, delta, flash, reference
from common.messages import Stop
from common.model import Model
from common.model.layers import attention, head
from common.model.layers.head import Head
from common.model.model import Route
from common.model.selfcheck import divergence_kernel, self_check
from common.rollouts import Sampler

WRONG = {
    "rms_norm_forward": lambda right: lambda x, weight, eps, offset: right(x, weight, eps, 1 - offset),
    "rms_norm_backward": lambda right: lambda *given: (right(*given)[0], 2 * right(*given)[1]),
    "rope": lambda right: lambda x, cos, sin, inverse: right(x, cos, sin, False),
    "add_norm_backward": lambda right: lambda dy, dtotal, *rest: right(dy, 0 * dtotal, *rest),
    "norm_rope_backward": lambda right: lambda dy, x, cos, sin, *rest: right(dy, x, cos, -sin, *rest),
    "swiglu_backward": lambda right: lambda *given: right(*given)[::-1],
    "head_backward": lambda right: lambda *given: 0.5 * right(*given),
    "head_forward": lambda right: lambda *given: (*right(*given)[:2], 0 * right(*given)[2]),  # the entropy alone
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WRONG)
def test_the_self_check_catches_a_wrong_kernel(family, monkeypatch, capsys, name, dtype):
    broken = type(sys)("broken")
    vars(broken).update(vars(reference), **{name: WRONG[name](getattr(reference, name))})
    monkeypatch.setattr("common.kernels.fastest", lambda *_: broken)
    route = loaded(family("Qwen3" if name == "norm_rope_backward" else "Llama"), dtype).route
    assert (route.layout, route.fused, route.chunked_head) == ("padded", False, True)
    assert "Falling back to the per-sequence path without fused kernels" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["swiglu_forward", "rms_norm_backward"])
def test_a_kernel_that_raises_stops_the_run_and_its_switch_gets_past_it(llama, monkeypatch, name):
    broken = type(sys)("broken")
    vars(broken).update(vars(reference), **{name: lambda *_: 1 / 0})
    monkeypatch.setattr("common.kernels.fastest", lambda *_: broken)
    with pytest.raises(Stop, match="raised ZeroDivisionError .* PLAINTUNE_DISABLE .* try =kernels"):
        loaded(llama)
    monkeypatch.setenv("PLAINTUNE_DISABLE", "kernels")
    assert loaded(llama).route.layout == "shared"


def test_a_model_that_differs_from_itself_stops_the_run(llama):
    model, calls = loaded(llama, check=False), itertools.count()
    model.blocks[-1].register_forward_hook(lambda _, __, output: output if next(calls) else output.flip(-1))
    with pytest.raises(Stop, match="does not give the same result twice"):
        self_check(model)


def test_a_fast_delta_rule_that_forgets_between_chunks_gives_way(family, capsys):
    def forgetful(q, k, v, g, beta, states, lengths):
        g = g - 9 * (torch.arange(len(g)) == delta.CHUNK)[:, None]
        return delta.plain(q, k, v, g, beta, states, lengths)

    for scan, is_kept in ((lambda *given: delta.plain(*given), True), (forgetful, False)):
        model = loaded(family("Qwen3.5"), torch.bfloat16, check=False)
        model.scan = scan
        self_check(model)
        assert model.route.layout == "shared" and (model.scan is scan) == is_kept
    assert capsys.readouterr().out.count("refused the flash-linear-attention kernel") == 1


def test_transformers_own_forward_does_not_call_flash_linear_attention(flags, family):
    options = flags("sft.py", model=family("Qwen3.5"), max_steps=1)
    launch("sft.py", hooks=[("fla_that_raises",)], **options).succeeded()


def without_window(function):
    return lambda *given: function(*given[:-1], given[-1]._replace(window=None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["window", "gradient"])
def test_a_wrong_attention_kernel_gives_way_to_the_next(family, capsys, dtype, fault):
    """The probe's text is far shorter than the window."""
    forward, backward = cpu.FLASH.forward, cpu.FLASH.backward
    changes = {
        "window": dict(forward=without_window(forward), backward=without_window(backward)),
        "gradient": dict(backward=lambda *given: [1.05 * grad for grad in backward(*given)]),
    }
    model = loaded(family("Mistral", sliding_window=128), dtype, check=False)
    model.attention_kernels.insert(0, cpu.FLASH._replace(name="planted", **changes[fault]))
    self_check(model)
    assert (model.route.layout, model.route.fused, model.describe()["attention"]) == ("shared", True, "cpu flash")
    assert "refused the planted kernel" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_catches_attention_that_the_plain_twin_has_wrong_too(llama, monkeypatch, capsys, dtype):
    backward = flash.PLAIN.backward
    monkeypatch.setattr(
        flash, "PLAIN", flash.PLAIN._replace(backward=lambda *x: (0 * backward(*x)[0], *backward(*x)[1:]))
    )
    model = loaded(llama, dtype, check=False)
    model.attention_kernels = [flash.PLAIN]
    self_check(model)
    assert model.route.layout == "padded" and "the per-sequence path" in capsys.readouterr().out


@pytest.mark.parametrize(
    "wrong",
    [
        without_window(reference.decode_attention),
        lambda *given: reference.decode_attention(
            *given[:5], given[5].clamp(max=64), given[6]
        ),  # the first split alone
    ],
)
def test_a_wrong_decoding_kernel_gives_way_to_its_reference(family, monkeypatch, capsys, wrong):
    policy = loaded(family("Mistral", sliding_window=128))
    monkeypatch.setattr(cpu, "decode_attention", wrong)
    copy = Model(policy.source, torch.float32, max_length=256, trainable=False)
    sampler = Sampler(copy, {1}, temperature=1, max_new_tokens=200, max_prompt_tokens=20, prompts=1, samples=2)
    sampler.refresh(policy)
    assert sampler._decoder.ops is reference and "refused the decoding kernel" in capsys.readouterr().out


def test_the_self_check_reaches_the_second_tile_of_the_head(llama, monkeypatch):
    tiles = Head._tiles
    monkeypatch.setattr(Head, "_tiles", lambda *given: ((slice(0, len(x.T)), x) for _, x in tiles(*given)))
    assert not loaded(llama).route.chunked_head


@pytest.fixture(params=[(32, 128), (60, 170)])
def biased(family, request):
    """As Qwen2 has them: in the first layer, on the pair of features that turns slowest."""
    model = loaded(family("Llama", attention_bias=True, head_dim=64, rope_theta=1e5), torch.bfloat16, check=False)
    layer = model.blocks[0].self_attn
    for projection, bias in zip((layer.q_proj, layer.k_proj), request.param, strict=True):
        projection.bias.data.view(-1, 64)[:, [31, 63]] = bias
    return model


def test_large_biases_stay_on_the_fast_path(biased, capsys):
    fastest = biased.route
    self_check(biased)
    assert biased.route == fastest and not capsys.readouterr().out


def test_with_large_biases_eager_attention_in_bf16_is_no_reference(biased, monkeypatch, capsys):
    monkeypatch.setattr(attention, "FP32_EAGER", "eager")
    self_check(biased)
    assert "warning" in capsys.readouterr().out


@pytest.mark.parametrize("halved", [(0, 1), (1,)], ids=["both", "the weight's"])
def test_large_biases_do_not_hide_a_halved_gradient_of_the_head(biased, monkeypatch, halved):
    backward = head._Logprobs.backward

    def wrong(*given):
        return tuple(grad / 2 if at in halved else grad for at, grad in enumerate(backward(*given)))

    monkeypatch.setattr(head._Logprobs, "backward", wrong)
    self_check(biased)
    assert (biased.route.layout, biased.route.chunked_head) == ("padded", False)


def test_the_self_check_catches_a_leak_that_the_config_does_not_announce(family, monkeypatch, capsys):
    monkeypatch.setattr("common.model.families.why_not_packed", lambda *given: None)
    monkeypatch.setattr("common.model.layers.deltanet.find", lambda _: [])  # so it keeps its own recurrent layers
    assert loaded(family("Qwen3.5"), torch.bfloat16).route.layout == "padded"
    assert "influence one another" in capsys.readouterr().out


def test_the_self_check_catches_an_unknown_habit_of_the_head(family, monkeypatch):
    monkeypatch.setattr(Head, "of", lambda *given: Head())
    route = loaded(family("Granite")).route
    assert (route.layout, route.chunked_head) == ("padded", False)


def test_where_rounding_could_hide_an_error_the_plain_forward_is_used(llama, capsys):
    model = loaded(llama, torch.bfloat16, check=False)
    for parameter in model.parameters():
        parameter.data *= 20
    self_check(model)
    assert model.route == Route(eager=True) and "--precision fp32" in capsys.readouterr().out


def test_a_wrong_divergence_kernel_gives_way_to_its_reference(llama, capsys):
    def wrong(*given):
        *values, dlogits = reference.divergence(*given)
        return *values, 0.9 * dlogits

    model = loaded(llama)
    model.ops = SimpleNamespace(divergence=reference.divergence)
    assert divergence_kernel(model) is model.ops
    model.ops.divergence = wrong
    assert divergence_kernel(model) is reference and "refused the divergence kernel" in capsys.readouterr().out
