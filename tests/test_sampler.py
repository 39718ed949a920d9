import json
from collections import Counter
from pathlib import Path

import oracle
import pytest
import scipy.stats
import tiny
import torch
from test_families import loaded

from common.kernels import twins
from common.messages import Stop
from common.model import Model
from common.rollouts import decoding
from common.rollouts.kvcache import KVCache
from common.rollouts.sampler import Sampler

PROMPTS = [list(range(40, 60)), [77], list(range(200, 205)), list(range(90, 101))]
SEEDS = [[(row, sample) for sample in range(3)] for row in range(4)]
STOPS = set(range(0, 330, 13))


def make(folder, dtype=torch.float32, **changes):
    policy = loaded(folder, dtype)
    options = dict(temperature=0.8, max_new_tokens=15, max_prompt_tokens=20, prompts=4, samples=3) | changes
    sampler = Sampler(Model(policy.source, dtype, max_length=256, trainable=False), STOPS, **options)
    sampler.refresh(policy)
    return sampler


def tokens(groups):
    return [[sample.tokens for sample in group] for group in groups]


@pytest.mark.parametrize("disable", ["", "kernels"])
@pytest.mark.parametrize("name", ["Llama", "gpt-oss", "Gemma 2", "Qwen3.5"])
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


def test_each_prompt_is_prefilled_once_and_waiting_sequences_enter(llama, monkeypatch):
    sampler, stored, sizes = make(llama, cache_tokens=140), [], []
    recording, decode = KVCache.recording, decoding.ContinuousBatch._decode
    monkeypatch.setattr(
        KVCache, "recording", lambda self, *given: stored.append(len(given[-1])) or recording(self, *given)
    )
    monkeypatch.setattr(
        decoding.ContinuousBatch, "_decode", lambda self, state: sizes.append(len(state)) or decode(self, state)
    )
    groups = sampler.generate(PROMPTS, SEEDS)
    assert sum(stored) == sum(map(len, PROMPTS)) and len(stored) > 1
    assert sum(sizes) == sum(len(sample.tokens) - 1 for group in groups for sample in group)  # no idle work
    assert max(sizes) == sampler._decoder.slots == 4


def test_graph_sizes_with_idle_slots_give_the_eager_result_and_wrong_graphs_are_dropped(llama, monkeypatch, capsys):
    sampler = make(llama)
    expected = tokens(sampler.generate(PROMPTS, SEEDS))
    monkeypatch.setattr(decoding, "capture", lambda step, pool: torch.no_grad()(step))
    sampler._decoder._ops = twins
    with torch.no_grad():
        sampler._try_graphs(sampler._decoder, 1e-3)
        assert sorted(sampler._decoder.graphs) == [4, 8, 12] and tokens(sampler.generate(PROMPTS, SEEDS)) == expected
        monkeypatch.setattr(decoding, "capture", lambda step, pool: step().clone)  # replays its first inputs for ever
        sampler._try_graphs(sampler._decoder, 1e-3)
    assert not sampler._decoder.graphs and "without CUDA graphs" in capsys.readouterr().out


def test_a_wrong_cache_falls_back_to_transformers(llama, monkeypatch, capsys):
    expected = tokens(make(llama).generate(PROMPTS, SEEDS))
    monkeypatch.setattr(KVCache, "recording", lambda self, attend, *rest: attend)
    assert tokens(make(llama).generate(PROMPTS, SEEDS)) == expected
    assert "Using transformers' cache" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "Qwen3.5"])
def test_release_frees_the_memory_and_refresh_brings_the_same_samples_back(family, name):
    sampler = make(family(name), torch.bfloat16)
    expected = sampler.generate(PROMPTS, SEEDS)
    sampler.release()
    held = [*sampler._model.parameters(), *getattr(sampler._decoder, "cache_tensors", [])]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == 0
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
    sampler._decoder.graphs = {}
    for ours, eager in zip(sum(graphed, []), sum(sampler.generate(PROMPTS, SEEDS), []), strict=True):
        assert ours.tokens[:2] == eager.tokens[:2] and ours.logps[:2] == pytest.approx(eager.logps[:2], abs=0.03)
