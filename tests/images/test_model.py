"""The tower, the self-check and the sampler, with images."""

import numpy as np
import oracle
import pytest
import seeing
import torch
from cases import each_once
from seeing import picture, png
from test_families import loaded

from common.data import Chat, Group
from common.data.images.store import Image
from common.messages import Stop
from common.model import Model
from common.model.selfcheck import self_check_with_an_image
from common.model.vision import tower
from common.model.vision.vision import Vision
from common.rollouts import Sampler

PICTURES = [picture(0), picture(1), picture(2, (24, 48))]
IMAGES = [Image.of(png(image)) for image in PICTURES]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "method", "fault"),
    [
        ("Qwen2.5-VL", "_with_three_axes", lambda self, positions, *_: positions),
        ("Gemma 3", "two_way", lambda *_: None),
        ("Gemma 4", "two_way", lambda *_: None),
    ],
)
def test_the_self_check_catches_plain_positions_and_one_way_attention(seer, monkeypatch, name, method, fault, dtype):
    model = loaded(seer(name), dtype)
    self_check_with_an_image(model)
    monkeypatch.setattr(Vision, method, fault)
    with pytest.raises(Stop, match="with an image, the states of .* are .*% off"):
        self_check_with_an_image(model)


def count_calls(model, monkeypatch):
    calls, base = [], model.vision.tower.base_model
    monkeypatch.setattr(base.visual, "forward", lambda *a, f=base.visual.forward, **k: calls.append(1) or f(*a, **k))
    return calls


def test_the_tower_runs_once_for_each_distinct_image_of_a_pack(seer, monkeypatch):
    monkeypatch.setattr(tower, "KEPT_FEATURE_BYTES", 0)  # so that nothing is left from an earlier pack
    model = loaded(seer("Qwen3-VL"), check=False)
    chat, calls = Chat(model.source), count_calls(model, monkeypatch)
    cat, dog, _ = (image.marker for image in IMAGES)
    texts = [f"a{cat}the", f"a{dog}the", f"the dog{cat} {dog} {cat}a", "no image"]
    groups = [Group(chat.encode(text, []).prompt, [[5, 6], [5, 7], [8]]) for text in texts]
    (pack,) = model.packs(groups)
    model(pack).sum().backward()
    assert len(calls) == 2


def test_a_policy_and_its_sampler_encode_an_image_once_between_them(seer, monkeypatch):
    policy = loaded(seer("Qwen3-VL"))
    calls, sampler = count_calls(policy, monkeypatch), sampler_of(policy)
    prompt = Chat(policy.source).encode(f"{IMAGES[0].marker}the", []).prompt
    (samples,) = sampler.generate([prompt], [[(0,), (1,), (2,)]])
    (pack,) = policy.packs([Group(prompt, [sample.tokens for sample in samples])])
    policy(pack).sum().backward()
    assert len(calls) == 1


def sampler_of(policy, **options):
    model = Model(policy.source, policy.dtype, max_length=256, trainable=False, **options)
    sampler = Sampler(model, [], temperature=0.8, max_new_tokens=6, max_prompt_tokens=400, prompts=4, samples=2)
    sampler.refresh(policy)
    return sampler


FALLBACKS = [("Qwen2.5-VL", "packing"), ("Gemma 3", "packing"), ("SmolVLM", "packing")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "disable"), each_once(list(seeing.FAMILIES), ["", "kernels"]) + FALLBACKS)
def test_the_samplers_logprobs_are_those_of_pixel_values(seer, monkeypatch, name, disable):
    """Packs of 24 tokens and a shared opening of over 64 both ask for cuts inside an image."""
    monkeypatch.setenv("PLAINTUNE_DISABLE", disable)
    policy, eyes = loaded(seer(name)), seeing.Eyes(seer(name))
    plain, chat, sampler = eyes.watch(oracle.load(seer(name))), Chat(policy.source), sampler_of(policy, pack_tokens=24)
    opening = "the cat sat " * 15
    questions = [(f"{opening}<image>a", [0]), (f"{opening}<image>the", [0]), (f"{opening}<image>a", [1])]
    questions += [("<image><image> a", [2, 0]), ("no image", [])]
    prompts = []
    for text, numbers in questions:
        prompts.append(
            chat.encode(text.replace("<image>", "{}").format(*(IMAGES[n].marker for n in numbers)), []).prompt
        )
    groups = sampler.generate(prompts, [[(row, 0), (row, 1)] for row in range(len(prompts))])
    for (text, numbers), group in zip(questions, groups, strict=True):
        question = seeing.Prompt(text)
        question.images = [PICTURES[number] for number in numbers]
        prompt = oracle.prompt_ids(eyes, question)
        for sample in group:
            tokens = [token for token in sample.tokens if token != policy.source.image_token_id]  # which ends a turn
            expected = oracle.token_logps(plain, prompt, tokens, 0.8).tolist() if tokens else []
            assert sample.logps[: len(tokens)] == pytest.approx(expected, abs=1e-4)


def test_a_sampled_image_token_ends_the_turn_and_is_read_as_padding(seer):
    policy = loaded(seer("LLaVA"))
    image_token, prompt = policy.source.image_token_id, Chat(policy.source).encode(f"{IMAGES[0].marker}a", []).prompt
    groups = sampler_of(policy).generate([prompt], [[(seed,) for seed in range(300)]])
    ended = [sample for sample in groups[0] if image_token in sample.tokens]
    assert ended and all(sample.stop == "end" and image_token not in sample.tokens[:-1] for sample in ended)

    (pack,) = policy.packs([Group(prompt, [[5, image_token, 6], [5, policy.source.pad_id, 6]])])
    after_the_token, after_padding = policy(pack)[:, 2].tolist()
    assert np.isclose(after_the_token, after_padding)
