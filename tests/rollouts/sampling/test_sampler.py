import json
import random
from collections import Counter
from pathlib import Path

import oracle
import pytest
import scipy.stats
import tiny
import torch
import transformers
from cases import each_once
from test_families import loaded

from common.kernels import reference
from common.messages import Stop
from common.model import Model
from common.rollouts.sampling.builtin import forward
from common.rollouts.sampling.builtin.decoder_choice import DecoderSelector
from common.rollouts.sampling.builtin.kvcache import BURST_TOKENS, KVCache, PagedAttention
from common.rollouts.sampling.builtin.sampler import Sampler
from common.rollouts.sampling.draws import Request

PROMPTS = [list(range(40, 60)), [77], list(range(200, 205)), list(range(90, 101))]
SEEDS = [[(row, sample) for sample in range(3)] for row in range(4)]
STOPS = set(range(0, 330, 13))


def make(folder, dtype=torch.float32, stops=STOPS, **changes):
    policy = loaded(folder, dtype)
    options = dict(temperature=0.8, max_new_tokens=15, max_prompt_tokens=20, prompts=4, samples=3) | changes
    sampler = Sampler(Model(policy.source, dtype, max_length=256, trainable=False), stops, **options)
    sampler.refresh(policy)
    return sampler


def tokens(groups):
    return [[sample.tokens for sample in group] for group in groups]


@pytest.mark.parametrize(("name", "disable"), each_once(["Llama", "gpt-oss", "Qwen3.5", "Gemma 2"], ["", "kernels"]))
def test_logprobs_are_the_models_and_the_cache_size_changes_nothing(family, monkeypatch, name, disable):
    monkeypatch.setenv("PLAINTUNE_DISABLE", disable)
    groups, plain = make(family(name)).generate(PROMPTS, SEEDS), oracle.load(family(name))
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for sample in group:
            assert sample.logps == pytest.approx(
                oracle.token_logps(plain, prompt, sample.tokens, 0.8).tolist(), abs=1e-4
            )
            assert not STOPS & set(sample.tokens[:-1])
            assert (
                sample.stop == "end"
                if sample.tokens[-1] in STOPS
                else (sample.stop, len(sample.tokens)) == ("length", 15)
            )
    assert {sample.stop for group in groups for sample in group} == {"end", "length"}
    for budget in (35, 120):
        assert tokens(make(family(name), cache_tokens=budget).generate(PROMPTS, SEEDS)) == tokens(groups)


@pytest.mark.parametrize("name", ["Llama", "Phi-MoE"])
@pytest.mark.slow
def test_frequencies_fit_the_full_distribution_whatever_the_checkpoint_asks_for(tmp_path, name):
    folder = tiny.save_model(tmp_path / "model", name)
    settings = {"do_sample": True, "top_k": 2, "top_p": 0.1, "repetition_penalty": 5.0}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    sampler = make(folder, temperature=0.5, max_new_tokens=1, samples=500)
    counts = Counter(sample.tokens[0] for sample in sampler.generate([[5, 6, 7]], [[(i,) for i in range(8000)]])[0])
    expected = 8000 * (oracle.load(folder)(torch.tensor([[5, 6, 7]])).logits[0, -1].detach().double() / 0.5).softmax(-1)
    observed, rare = torch.tensor([counts[token] for token in range(tiny.VOCAB)]), expected < 5
    observed, expected = ([*x[~rare].tolist(), x[rare].sum().item()] for x in (observed, expected))
    assert scipy.stats.chisquare(observed, expected).pvalue > 0.01


@pytest.fixture
def computed(monkeypatch):
    """The tokens in each forward pass."""
    sizes, hidden = [], forward._hidden_states
    monkeypatch.setattr(
        forward, "_hidden_states", lambda model, ids, *rest: sizes.append(len(ids)) or hidden(model, ids, *rest)
    )
    return sizes


def enqueue(sampler, request):
    """The test then decodes, so that it decides the timing."""
    sampler._decoder.waiting.append(sequence := sampler._new_sequence(request))
    return sequence.future


def finish(sampler, futures):
    while not all(future.done() for future in futures):
        sampler._step()
    return [future.result() for future in futures]


@pytest.mark.parametrize("name", ["Llama", "gpt-oss", "Qwen3.5"])
def test_a_common_opening_is_read_once_and_held_once(family, computed, name):
    """Two documents behind one system prompt. The cache could not hold two prompts apart, and takes them in turns."""
    system, documents = list(range(100, 228)), [list(range(3, 67)), list(range(230, 294))]
    prompts = [[*system, *documents[row % 2], 300 + row, 5, 6] for row in range(10)]
    seeds = [[(row, sample) for sample in range(2)] for row in range(10)]
    options = dict(max_prompt_tokens=195, max_new_tokens=4, prompts=2, samples=2, stops=())
    sampler, plain = make(family(name), cache_tokens=390, **options), oracle.load(family(name))
    for _ in range(2):  # new weights start from an empty cache
        computed.clear()
        groups = sampler.generate(prompts[:6], seeds[:6]) + sampler.generate(prompts[6:], seeds[6:])
        assert sum(computed) == 128 + 2 * 64 + 10 * 2 + 20 * 4
        sampler.refresh(sampler._model)
    assert sampler.most_at_once == 4
    for prompt, group in zip(prompts, groups, strict=True):
        for sample in group:
            expected = oracle.token_logps(plain, prompt, sample.tokens, 0.8).tolist()
            assert sample.logps == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["Llama", "gpt-oss"])
def test_a_prompt_is_read_once_and_so_are_an_episodes_earlier_turns(family, computed, name):
    sampler = make(family(name), max_prompt_tokens=100)
    computed.clear()
    groups = sampler.generate(PROMPTS, SEEDS)
    assert sum(computed) == sum(len(ids) - 1 for ids in PROMPTS) + sum(map(len, sum(tokens(groups), [])))

    context, plain = list(range(100, 130)), oracle.load(family(name))
    computed.clear()
    for turn in range(4):
        (reply,) = finish(sampler, [enqueue(sampler, Request(context, (turn,), 12, episode=(0,)))])
        assert reply.logps == pytest.approx(oracle.token_logps(plain, context, reply.tokens, 0.8).tolist(), abs=1e-4)
        context = [*context, *reply.tokens, 5, 6, 7]
    assert sum(computed) == len(context) - 4


PAGED = [name for name, (*_, packed) in tiny.FAMILIES.items() if packed and "linear_key_head_dim" not in _[1]]


@pytest.mark.parametrize(("name", "dtype"), each_once(PAGED, [torch.float32, torch.bfloat16]))
@pytest.mark.slow
def test_no_bit_depends_on_timing_or_on_preemption(family, name, dtype):
    generator = random.Random(0)
    starts = [[generator.randrange(330) for _ in range(20)] for _ in range(3)]
    requests = [
        Request(generator.choice(starts)[: generator.randint(1, 20)], (seed,), generator.randint(1, 40), episode=(0,))
        for seed in range(16)
    ]
    # As in real models, rows fill whole vectors. torch's own activations round what is left over in another way.
    results, wide = [], dict(intermediate_size=64)
    wide |= {"DeepSeek-V3": dict(n_routed_experts=32), "Gemma 4": dict(hidden_size_per_layer_input=32)}.get(name, {})
    for cache_tokens, pause in ((None, 0), (100, 3)):
        sampler = make(family(name, **wide), dtype, stops=(), max_new_tokens=40, prompts=8, cache_tokens=cache_tokens)
        futures = []
        for request in requests:
            futures.append(enqueue(sampler, request))
            for _ in range(generator.randint(0, pause)):
                sampler._step()
        results.append(finish(sampler, futures))
    assert results[0] == results[1]


@pytest.mark.parametrize(("name", "burst"), each_once(["Llama", "Mistral", "gpt-oss"], [1, BURST_TOKENS]))
@pytest.mark.slow
def test_sequences_are_preempted_and_every_page_comes_back(family, monkeypatch, name, burst):
    options = dict(stops={13}, max_new_tokens=120)
    expected, sampler = (
        make(family(name), **options).generate(PROMPTS, SEEDS),
        make(family(name), cache_tokens=200, **options),
    )
    decoder, aside = sampler._decoder, []
    preempt, decoder.tokens_per_burst = decoder._preempt, burst
    monkeypatch.setattr(decoder, "_preempt", lambda: aside.append(1) or preempt())
    assert sampler.generate(PROMPTS, SEEDS) == expected and sampler.most_at_once > 4
    assert aside or name == "Mistral"  # whose layers all have windows
    decoder._cache.evict_all()
    assert decoder._cache.allocate(200) is not None and decoder._cache.allocate(1) is None


@pytest.mark.parametrize("name", ["Llama", "gpt-oss", "Qwen3.5"])
@pytest.mark.slow
def test_bursts_and_prefills_ahead_change_no_token_of_a_queue(family, name):
    generator = random.Random(0)
    starts = [[generator.randrange(330) for _ in range(20)] for _ in range(3)]
    requests = [
        Request(
            generator.choice(starts)[: generator.choice([1, 7, 20])], (seed,), generator.randint(1, 60), episode=(0,)
        )
        for seed in range(30)
    ]
    results = []
    for burst, samples, cache_tokens in ((1, 30, None), (BURST_TOKENS, 6, None), (BURST_TOKENS, 6, 150)):
        sizes = dict(max_new_tokens=60, prompts=1, samples=samples, cache_tokens=cache_tokens)
        sampler = make(family(name), stops=range(0, 330, 40), **sizes)
        sampler._decoder.tokens_per_burst = burst
        results.append(finish(sampler, [enqueue(sampler, request) for request in requests]))
        assert [reply.tokens for reply in results[-1]] == [reply.tokens for reply in results[0]]
        assert sum((r.logps for r in results[-1]), []) == pytest.approx(
            sum((r.logps for r in results[0]), []), abs=1e-4
        )


@pytest.mark.slow
def test_window_layers_keep_only_their_window(family):
    sampler = make(family("gpt-oss"), stops=(), max_new_tokens=400)
    assert all(len(sample.tokens) == 400 for group in sampler.generate(PROMPTS, SEEDS) for sample in group)
    windowed, full = (len(keys) for _, keys, _ in sampler._decoder._cache.stores.values())
    assert sampler.most_at_once == 12 and full > 12 * 400 > 4 * windowed


def test_graphs_with_idle_rows_give_the_eager_result_and_wrong_graphs_are_dropped(llama, monkeypatch, capsys):
    sampler = make(llama)
    expected, decoder = tokens(sampler.generate(PROMPTS, SEEDS)), sampler._decoder
    monkeypatch.setattr(forward, "capture", lambda step, *_: step() or step() or step)
    decoder.close()
    decoder.ops, decoder.tokens_per_burst, decoder.temperature, choice = (
        reference,
        BURST_TOKENS,
        1.0,
        DecoderSelector(sampler._model, 20, 15),
    )
    with torch.no_grad():
        choice.try_graphs(decoder, 12, 1e-3)
        decoder.temperature = 0.8
        decoder.open(500, 12)
        assert tokens(sampler.generate(PROMPTS, SEEDS)) == expected and max(decoder._bursts.graphs) == (12, False)
        decoder.close()
        decoder.temperature = 1.0
        monkeypatch.setattr(forward, "capture", lambda step, *_: step() or (lambda: None))
        choice.try_graphs(decoder, 12, 1e-3)
    assert not decoder.use_graphs and "without CUDA graphs" in capsys.readouterr().out


def test_a_wrong_cache_falls_back_to_transformers(llama, monkeypatch, capsys):
    expected, attend = tokens(make(llama).generate(PROMPTS, SEEDS)), PagedAttention.__call__
    monkeypatch.setattr(PagedAttention, "__call__", lambda self, layer, q, k, *rest: attend(self, layer, q, -k, *rest))
    assert tokens(make(llama).generate(PROMPTS, SEEDS)) == expected
    assert "Using transformers' cache" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "Qwen3.5"])
def test_release_frees_the_memory_and_refresh_brings_the_same_samples_back(family, name):
    sampler = make(family(name), torch.bfloat16)
    expected = sampler.generate(PROMPTS, SEEDS)
    sampler.release()
    assert sum(tensor.untyped_storage().nbytes() for tensor in sampler._model.parameters()) == 0
    assert not any(isinstance(value, KVCache) for value in vars(sampler._decoder).values())
    with pytest.raises(Stop, match="refresh"):
        sampler.generate(PROMPTS, SEEDS)
    sampler.refresh(loaded(family(name), torch.bfloat16))
    assert sampler.generate(PROMPTS, SEEDS) == expected


def test_a_wrong_decoding_matmul_falls_back_to_transformers(llama, monkeypatch, capsys):
    monkeypatch.setattr("common.kernels.cpu.thin_linear", lambda x, weight, bias, wide: x @ weight.flip(0).T)
    assert make(llama).describe() == {"sampler": "transformers' cache"}
    assert "off in the start-up check" in capsys.readouterr().out


def test_a_copy_that_cannot_fit_is_refused(llama, monkeypatch):
    monkeypatch.setattr("common.memory.device_bytes", lambda: 50_000)
    with pytest.raises(Stop, match="More ranks will not help"):
        make(llama)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Llama", "Gemma 2", "gpt-oss"])
def test_cuda_graphs_give_the_eager_result(family, name):
    sampler = make(family(name), torch.bfloat16)
    assert "CUDA graphs" in sampler.describe()["sampler"]
    graphed = sampler.generate(PROMPTS, SEEDS)
    sampler._decoder.use_graphs = False
    for ours, eager in zip(sum(graphed, []), sum(sampler.generate(PROMPTS, SEEDS), []), strict=True):
        assert ours.tokens[:2] == eager.tokens[:2] and ours.logps[:2] == pytest.approx(eager.logps[:2], abs=0.03)


@pytest.mark.parametrize("name", ["Llama", "BLOOM"])
def test_a_requests_own_temperature_and_top_p_touch_no_other(family, name):
    sampler, prompt = make(family(name)), [5, 6, 7]
    plain = [Request(prompt, (seed,), 4) for seed in range(8)]
    own = [Request(prompt, (seed,), 1, temperature=2.0, top_p=0.3) for seed in range(600)]
    alone = finish(sampler, [enqueue(sampler, request) for request in plain])
    replies = finish(sampler, [enqueue(sampler, request) for request in [own[0], *plain, *own[1:]]])
    assert [reply.tokens for reply in replies[1:9]] == [reply.tokens for reply in alone]
    logits = oracle.load(family(name))(torch.tensor([prompt])).logits[:, -1].detach() / 2
    expected = transformers.TopPLogitsWarper(0.3)(None, logits).softmax(-1)[0]
    found = torch.tensor([reply.tokens[0] for reply in replies[9:]]).bincount(minlength=len(expected)) / 599
    assert not found[expected == 0].any() and (found - expected).abs().max() < 0.06 and found.count_nonzero() > 1
