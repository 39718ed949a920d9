"""grpo.py with several updates in a step, and the corrections for a sampler that is off."""

import oracle
import pytest
import torch
from launching import launch
from test_resume import STEP, assert_same_run, weights
from transformers import AutoTokenizer

from common.data import Order

DEALT = dict(minibatches=4, batch_size=7, max_steps=2, clip_low=0.02, clip_high=0.03)
HOOKS = [("record_gradients",), ("fixed_completions",)]


def expected(options, rows, **more):
    policy, tokenizer = oracle.load(options["model"]), AutoTokenizer.from_pretrained(options["model"])
    return oracle.grpo(policy, oracle.load(options["model"]), tokenizer, rows, **options, **more), policy


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(1, dict(loss="gspo", updates_per_step=2)), pytest.param(3, dict(pack_tokens=60), marks=pytest.mark.slow)],
)
def test_the_weights_after_two_steps_match_the_oracle(flags, ranks, changes):
    options = flags("grpo.py", **DEALT, **changes, lr=3e-4)
    result = launch("grpo.py", ranks=ranks, hooks=HOOKS, **options).succeeded()
    (losses, gradients), policy = expected(options, flags.rows)
    oracle.assert_matches(result, (losses, gradients))
    trained = weights(result)
    torch.testing.assert_close(trained, {name: policy.state_dict()[name] for name in trained}, rtol=0, atol=1e-5)
    stepped = sum(any(grad.any() for grad in each.values()) for each in gradients)
    assert sum(result.series("train/updates")) == stepped < len(gradients)  # some update had only flat groups
    assert min(result.series("train/clip_share")) > 0 and "cannot affect" not in result.output


@pytest.mark.slow
def test_it_resumes_bit_identically(flags, tmp_path):
    options = flags("grpo.py", **DEALT | dict(max_steps=3, save_every=1, kl_coef=0.1))
    assert all(launch("grpo.py", hooks=[("signal_at", STEP, 7)], **options).codes)
    resumed = launch("grpo.py", **options).succeeded()
    assert "resuming after step 1" in resumed.output
    assert_same_run(resumed, launch("grpo.py", **options | dict(run_dir=tmp_path / "unbroken")).succeeded())


@pytest.mark.slow
def test_each_clip_flag_and_each_loss_changes_the_result(flags, tmp_path):
    ways = [dict(clip_low=0.2), dict(clip_high=0.2), *({"loss": name} for name in ("dapo", "grpo", "gspo", "cispo"))]
    found = []
    for number, way in enumerate([*ways, dict(loss="dr_grpo")]):
        options = flags("grpo.py", **DEALT | dict(max_steps=1, run_dir=tmp_path / str(number)) | way)
        trained = weights(launch("grpo.py", hooks=HOOKS[1:], **options).succeeded())
        found.append(torch.cat([tensor.flatten() for tensor in trained.values()]))
    assert torch.pdist(torch.stack(found), p=float("inf")).min() > 1e-4


def test_the_deal_is_even_and_goes_by_seed_and_step():
    deals = [Order(99, 10, seed).deal(step, 10, 4) for seed, step in ((0, 1), (0, 1), (0, 2), (1, 1))]
    assert all(sorted(sum(deal, [])) == list(range(10)) and list(map(len, deal)) == [3, 3, 2, 2] for deal in deals)
    assert deals[0] == deals[1] not in deals[2:] and len(Order(99, 10, 0).deal(1, 3, 4)) == 3


def test_uncapped_weights_and_episodes_that_are_dropped_for_their_gap(flags):
    options = flags("grpo.py", importance_cap=float("inf"), drop_gap_above=2.0, max_sampler_gap=0, max_steps=2)
    result = launch("grpo.py", ranks=2, hooks=[HOOKS[0], ("fixed_completions", 1.0)], **options).succeeded()
    oracle.assert_matches(result, expected(options, flags.rows, shift=1.0)[0])
    assert all(0 < share < 1 for share in result.series("train/dropped")) and result.config["importance_cap"] == "inf"
    assert "already finished" in launch("grpo.py", config=result.dir, run_dir=result.dir).succeeded().output


def test_a_run_that_drops_every_episode_stops(flags):
    options = flags("grpo.py", drop_gap_above=1.001, max_sampler_gap=0, max_stalled_steps=2)
    launch("grpo.py", hooks=[("fixed_completions", 1.0)], **options).failed_with("has dropped every episode")
