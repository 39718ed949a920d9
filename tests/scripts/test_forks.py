"""The diffs in examples/forks, applied to today's scripts."""

import csv
import itertools
import math
import random
import re
import shutil
import subprocess
from collections import defaultdict

import oracle
import pytest
import tiny
import torch
import torch.nn.functional as F
from cases import EVERYTHING, exhaustive
from launching import ROOT, launch
from players import user
from test_episodes import calls_of
from test_families import loaded
from test_grpo import lines
from test_resume import RUN, STEP, assert_same_run
from transformers import AutoTokenizer

GRADIENTS = ("record_gradients",)


@pytest.fixture
def fork(tmp_path):
    def apply(base, name):
        diff = (ROOT / "examples/forks" / name).with_suffix(".diff").read_text()
        shutil.copy(ROOT / base, tmp_path / name)
        subprocess.run(["git", "apply", "-"], input=diff, text=True, cwd=tmp_path, check=True)
        return tmp_path / name

    return apply


def test_simpo(flags, fork, llama):
    options = flags("dpo.py", beta=2, gamma=0.7)
    result = launch(fork("dpo.py", "simpo.py"), ranks=2, hooks=[GRADIENTS], **options).succeeded()
    model, tokenizer = oracle.load(llama), AutoTokenizer.from_pretrained(llama)

    def pair_loss(row):
        chosen, rejected = (
            oracle.token_logps(model, *oracle.encode(tokenizer, row["prompt"], row[side])).mean()
            for side in ("chosen", "rejected")
        )
        return -F.logsigmoid(2 * (chosen - rejected) - 0.7)

    expected = oracle.train(
        model, flags.rows, lambda batch, *_: sum(pair_loss(flags.rows[i]) for i in batch) / len(batch), **options
    )
    oracle.assert_matches(result, expected)


@pytest.mark.slow
def test_rloo(flags, fork, llama):
    options = flags("grpo.py", kl_coef=0.2)
    result = launch(
        fork("grpo.py", "rloo.py"), ranks=2, hooks=[GRADIENTS, ("fixed_completions",)], **options
    ).succeeded()
    model, ref, tokenizer = oracle.load(llama), oracle.load(llama), AutoTokenizer.from_pretrained(llama)

    def reinforce(batch, step, _):
        loss = 0
        for row in batch:
            prompt = oracle.prompt_ids(tokenizer, flags.rows[row]["prompt"])
            group = [oracle.fixed_completion((0, step, row, sample), 12) for sample in range(4)]
            logps = [oracle.token_logps(model, prompt, ids).sum() for ids in group]
            penalties = [
                0.2 * (logp - oracle.token_logps(ref, prompt, ids).sum()).item()
                for logp, ids in zip(logps, group, strict=True)
            ]
            rewards = [
                oracle.token_reward(ids, flags.rows[row]["flat"]) - kl for ids, kl in zip(group, penalties, strict=True)
            ]
            loss -= sum(
                (reward - (sum(rewards) - reward) / 3) * logp for reward, logp in zip(rewards, logps, strict=True)
            )
        return loss / (4 * len(batch))

    for actual, expected in zip(
        result.gradients, oracle.train(model, flags.rows, reinforce, **options)[1], strict=True
    ):
        oracle.assert_same_gradients(actual, expected)


@pytest.mark.parametrize(("ranks", "pack_tokens"), [(1, None), pytest.param(3, 32, marks=pytest.mark.slow)])
def test_high_entropy_tokens_are_chosen_over_the_whole_batch(flags, fork, llama, ranks, pack_tokens):
    options = flags("grpo.py", advantage="mean", entropy_share=0.3, max_steps=1, pack_tokens=pack_tokens)
    hooks = [GRADIENTS, ("fixed_completions",)]
    result = launch(fork("grpo.py", "high_entropy.py"), ranks=ranks, hooks=hooks, **options).succeeded()
    model, tokenizer = oracle.load(llama), AutoTokenizer.from_pretrained(llama)

    def masked_loss(batch, step, _):
        terms, entropies, tokens = [], [], 0
        for row in batch:
            prompt = oracle.prompt_ids(tokenizer, flags.rows[row]["prompt"])
            group = [oracle.fixed_completion((0, step, row, sample), 12) for sample in range(4)]
            rewards = [oracle.token_reward(ids, flags.rows[row]["flat"]) for ids in group]
            tokens += sum(map(len, group))
            for ids, reward in zip(group, rewards, strict=True):
                if len(set(rewards)) > 1 and reward != sum(rewards) / 4:
                    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
                    entropies.append(torch.distributions.Categorical(logits=logits).entropy().detach())
                    terms.append((sum(rewards) / 4 - reward) * oracle.token_logps(model, prompt, ids))
        entropy = torch.cat(entropies)
        threshold = entropy.topk(math.ceil(0.3 * len(entropy))).values[-1]
        return torch.cat(terms)[entropy >= threshold - 1e-5].sum() / tokens

    oracle.assert_same_gradients(result.gradients[0], oracle.train(model, flags.rows, masked_loss, **options)[1][0])
    assert 0.3 <= result.series("train/high_entropy_share")[0] < 0.4


BY_TOKEN = """
import oracle, torch, sft
from common import distributed
from common.data import Chat, load_data
from common.failure import first_error_ends_the_job
from common.flags import parse
from common.hub import ModelSource
from common.model import reference_token_logps

with first_error_ends_the_job():
    args = parse(sft.Args)
    distributed.start()
    source = ModelSource(args.model)
    data = load_data(Chat(source), args.data, None, 0, None, [], responses=2).train
    model, plain, rows = sft.load(source, args), oracle.load(args.model), [7, 2, 9, 4, 0]
    reference_token_logps(model, data, [rows], split=True)
    ref = reference_token_logps(model, data, [rows], split=True)  # from the cache
    sequences = [(group.prompt, ids) for group in data.groups(rows) for ids in group.responses]
    for pack in model.packs(data.groups(rows), split=True):
        by_logits = model.from_logits(pack, lambda logits, ids: -torch.nn.functional.cross_entropy(
            logits, ids, reduction="none"))
        by_logits.sum().backward()
        torch.testing.assert_close(by_logits, ref.of(pack, rows), atol=1e-5, rtol=0)
        for index, logp, mask in zip(pack.responses, ref.of(pack, rows), pack.mask, strict=True):
            torch.testing.assert_close(logp[mask], oracle.token_logps(plain, *sequences[index]), atol=1e-5, rtol=0)
            print("response checked", flush=True)
    assert distributed.total_norm(parameter.grad for parameter in model.sharded_parameters) > 0
"""


def test_a_fork_has_the_references_log_probs_by_token_and_the_logits(flags, family, tmp_path):
    (tmp_path / "by_token.py").write_text(BY_TOKEN)
    options = flags("dpo.py", model=family("Gemma 2"), pack_tokens=48)  # which has a softcap on its logits
    assert launch(tmp_path / "by_token.py", ranks=2, **options).succeeded().output.count("response checked") == 10


def labelled(rows, path):
    """As a spreadsheet would save them, where False is a string."""
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": not row["flat"]} for row in rows]
    with path.open("w") as file:
        csv.writer(file).writerows([("prompt", "completion", "Good"), *(row.values() for row in rows)])
    return rows, dict(data=path, columns=["label=good"])


@pytest.mark.slow
def test_kto(flags, fork, llama, tmp_path):
    rows, data = labelled(flags.rows, tmp_path / "labels.csv")
    options = flags("dpo.py", beta=0.5, max_steps=5, **data)
    result = launch(fork("dpo.py", "kto.py"), ranks=3, hooks=[GRADIENTS], **options).succeeded()
    model, ref, tokenizer = oracle.load(llama), oracle.load(llama), AutoTokenizer.from_pretrained(llama)
    baselines = []

    def log_ratio(asked, answered):
        ids = oracle.encode(tokenizer, rows[asked]["prompt"], rows[answered]["completion"])
        return oracle.token_logps(model, *ids).sum() - oracle.token_logps(ref, *ids).sum().detach()

    def kto(batch, *_):
        z = max(0, sum(log_ratio(row, batch[i - 1]).item() for i, row in enumerate(batch)) / len(batch))
        baselines.append(z)
        gaps = (log_ratio(row, row) - z if rows[row]["label"] else z - log_ratio(row, row) for row in batch)
        return sum(1 - torch.sigmoid(0.5 * gap) for gap in gaps) / len(batch)

    oracle.assert_matches(result, oracle.train(model, rows, kto, **options))
    assert max(baselines) > 0.01


@pytest.mark.slow
def test_distillation(flags, fork, llama, family):
    teacher = family("Llama", seed=1, hidden_size=48)
    # A low rate, because Adam turns the rounding in a gradient near 0 into a whole step.
    options = flags("grpo.py", teacher=teacher, reward=None, max_stalled_steps=2, lr=1e-4)
    hooks = [GRADIENTS, ("fixed_completions",)]
    result = launch(fork("grpo.py", "sampled_kl.py"), ranks=2, hooks=hooks, **options).succeeded()
    model, teacher, tokenizer = oracle.load(llama), oracle.load(teacher), AutoTokenizer.from_pretrained(llama)

    def reverse_kl(batch, step, _):
        terms = []
        for row, sample in ((row, sample) for row in batch for sample in range(4)):
            ids = (
                oracle.prompt_ids(tokenizer, flags.rows[row]["prompt"]),
                oracle.fixed_completion((0, step, row, sample), 12),
            )
            logp = oracle.token_logps(model, *ids)
            gap = (logp - oracle.token_logps(teacher, *ids)).detach()
            terms.append(gap + gap * (logp - logp.detach()))  # the estimate, with REINFORCE's gradient
        return torch.cat(terms).mean()

    oracle.assert_matches(result, oracle.train(model, flags.rows, reverse_kl, **options))
    assert result.series("train/skipped") == [0] * 3 and "warning" not in result.output


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_muon(flags, fork, llama, ranks):
    """The oracle's optimizers get the run's own gradients, because bf16 would magnify their last digits."""
    options = flags("dpo.py", muon_ratio=3, lr_schedule="linear", max_grad_norm=0)
    result = launch(fork("dpo.py", "muon.py"), ranks=ranks, hooks=[GRADIENTS], **options).succeeded()
    model, start = oracle.load(llama), oracle.load(llama).state_dict()
    matrices = {name: p for name, p in model.named_parameters() if name.endswith("proj.weight")}
    muon = torch.optim.Muon(matrices.values(), 3e-3, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.AdamW([p for name, p in model.named_parameters() if name not in matrices], 1e-3, weight_decay=0)
    for gradients, share in zip(result.gradients, (1, 2 / 3, 1 / 3), strict=True):
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        for optimizer, peak in ((muon, 3e-3), (adam, 1e-3)):
            optimizer.param_groups[0]["lr"] = peak * share
            optimizer.step()
    moves = [
        {name: weight - start[name] for name, weight in trained.state_dict().items()}
        for trained in (oracle.load(result.dir / "model"), model)
    ]
    oracle.assert_same_gradients(*moves, tolerance=1e-4 if ranks == 1 else 0.05)


def game_of(flags, model, **changes):
    options = flags("grpo.py", model=model, environment="tests/players.py:FirstOfThree", reward=None, batch_size=2)
    return options | dict(group_size=3, max_new_tokens=999, max_length=1200, logged_groups=9, lr=1e-4) | changes


def played(result, step):
    """For each episode of the step: each call's context and ids, and each call's reward."""
    calls, logged = calls_of(result), [line for line in lines(result.dir / "rollouts.jsonl") if line["step"] == step]
    return [
        (calls[step, line["row"], number % 3], [call["reward"] for call in line["calls"]])
        for number, line in enumerate(logged)
    ]


def test_advantages_for_each_turn(flags, fork, model):
    options = game_of(flags, model, max_steps=1)
    hooks = [GRADIENTS, ("scripted_turns", model, ["SAMPLE cat", "a SAMPLE", "the"])]
    result, policy = launch(fork("grpo.py", "per_turn.py"), hooks=hooks, **options).succeeded(), oracle.load(model)
    episodes = played(result, 1)
    returns = torch.tensor([[a + b / 2 + c / 4, b + c / 2, c] for _, (a, b, c) in episodes]).view(2, 3, 3)
    advantages = (returns - returns.mean(1, keepdim=True)) / (returns.std(1, keepdim=True) + 1e-4)
    terms = [
        -advantage * oracle.token_logps(policy, *call)
        for (calls, _), own in zip(episodes, advantages.flatten(0, 1), strict=True)
        for call, advantage in zip(calls, own, strict=True)
    ]
    torch.cat(terms).mean().backward()
    oracle.assert_same_gradients(result.gradients[0], {name: p.grad for name, p in policy.named_parameters()})


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.slow
def test_ppo(flags, fork, model, ranks):
    options = game_of(flags, model, max_steps=2, gamma=0.99, gae_lambda=0.9, updates_per_step=2, pack_tokens=150)
    hooks = [GRADIENTS, ("scripted_turns", model, ["SAMPLE cat", "a SAMPLE", "the"])]
    result = launch(fork("grpo.py", "ppo.py"), ranks=ranks, hooks=hooks, **options).succeeded()
    policy, critic = oracle.load(model), oracle.load(model, score=True, num_labels=1)
    critic.score.weight.data.copy_(loaded(model, check=False, head="score").hf.score.weight)
    optimizers = [
        torch.optim.AdamW(each.parameters(), lr, weight_decay=0) for each, lr in ((policy, 1e-4), (critic, 1e-3))
    ]

    def values_of(calls):
        hidden = (critic.model(torch.tensor([c + ids])).last_hidden_state[0, len(c) - 1 : -1] for c, ids in calls)
        return critic.score(torch.cat(list(hidden)))[:, 0]

    found = iter(result.gradients)
    for step in (1, 2):
        episodes, advantages, returns, old = played(result, step), [], [], None
        for calls, rewards in episodes:
            paid = [
                r * (at == len(ids))
                for (_, ids), r in zip(calls, rewards, strict=True)
                for at in range(1, len(ids) + 1)
            ]
            values, own = [*values_of(calls).tolist(), 0], [0]
            for at in reversed(range(len(paid))):
                own.insert(0, paid[at] + 0.99 * values[at + 1] - values[at] + 0.99 * 0.9 * own[0])
            advantages += own[:-1]
            returns += [a + v for a, v in zip(own[:-1], values, strict=False)]
        advantage = torch.tensor(advantages)
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
        for _ in range(2):
            logp = torch.cat([oracle.token_logps(policy, *call) for calls, _ in episodes for call in calls])
            ratio = (logp - (old := logp.detach() if old is None else old)).exp()
            loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage).mean()
            errors = torch.cat([values_of(calls) for calls, _ in episodes]) - torch.tensor(returns)
            for each, optimizer, own in zip(
                (policy, critic), optimizers, (loss, errors.square().mean() / 2), strict=True
            ):
                optimizer.zero_grad()
                own.backward()
                oracle.assert_same_gradients(next(found), {name: p.grad for name, p in each.named_parameters()})
                torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
                optimizer.step()
        assert result.series("train/value_loss")[step - 1] == pytest.approx(own.item(), rel=1e-4)


@pytest.mark.slow
def test_ppo_resumes_bit_identically(flags, fork, tmp_path):
    script, options = fork("grpo.py", "ppo.py"), flags("grpo.py", max_steps=4, save_every=2)
    assert all(launch(script, ranks=2, hooks=[("signal_at", STEP, 5)], **options).codes)
    resumed = launch(script, ranks=2, **options).succeeded()
    assert "resuming after step 2" in resumed.output
    assert_same_run(resumed, launch(script, ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded())


def test_a_curriculum_keeps_to_the_weights_of_its_sources(flags, fork, tmp_path):
    data = [tiny.write_rows(tmp_path / f"{name}.jsonl", flags.rows[at::2]) for at, name in enumerate(("even", "odd"))]
    options = flags("grpo.py", data=data, data_weights=[0, 1], logged_groups=4)
    run = launch(fork("grpo.py", "curriculum.py"), **options).succeeded().dir
    assert {line["source"] for line in lines(run / "rollouts.jsonl")} == {"odd"}


@pytest.mark.slow
def test_muon_trains_adapters(flags, fork):
    assert launch(fork("dpo.py", "muon.py"), **flags("dpo.py", lora_rank=2)).succeeded().series("train/loss")[-1] != 0


def test_sampled_kl_evaluates_its_kl_and_no_pass(flags, fork, family):
    options = flags("grpo.py", teacher=family("Llama", seed=1), reward=None, eval_size=3, eval_only=True)
    (line,) = launch(fork("grpo.py", "sampled_kl.py"), **options).succeeded().metrics
    assert line["eval/loss"] > 0.05 and not [name for name in line if "pass@" in name or "reward" in name]


@pytest.mark.slow
def test_the_memory_check_and_the_estimate_count_ppos_critic(flags, fork):
    script, hooks = fork("grpo.py", "ppo.py"), [("raise_in_the_critics_check",)]
    assert "the critic ran during the memory check" in launch(script, hooks=hooks, **flags("grpo.py")).output
    assert re.search(r"critic +\d", launch("sweeps.fit", script, **flags("grpo.py")).succeeded().output)


@pytest.mark.slow
def test_a_curriculum_resumes_bit_identically(flags, fork, tmp_path):
    script, options = fork("grpo.py", "curriculum.py"), flags("grpo.py", **RUN)
    assert all(launch(script, ranks=2, hooks=[("signal_at", STEP, 3, "SIGTERM")], **options).codes)
    weights = torch.load(options["run_dir"] / "checkpoints/step-3/state.pt")["weights"]
    assert weights.min() < 1 == weights.max()
    resumed = launch(script, ranks=2, **options).succeeded()
    assert "resuming after step 3" in resumed.output
    unbroken = launch(script, ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded()
    assert_same_run(resumed, unbroken)
    last = f"checkpoints/step-{RUN['max_steps']}/state.pt"
    assert torch.equal(*(torch.load(run.dir / last)["weights"] for run in (resumed, unbroken)))


@pytest.mark.parametrize("name", ["kto.py", pytest.param("sampled_kl.py", marks=exhaustive), "muon.py"])
@pytest.mark.slow
def test_a_fork_resumes_bit_identically_and_fits(flags, fork, family, tmp_path, name):
    base, changes = {
        "kto.py": ("dpo.py", labelled(flags.rows, tmp_path / "labels.csv")[1]),
        "sampled_kl.py": ("grpo.py", dict(teacher=family("Llama", seed=1, hidden_size=48), reward=None)),
        "muon.py": ("dpo.py", dict(muon_ratio=3)),
    }[name]
    script, options = fork(base, name), flags(base, **RUN, **changes)
    options["ranks"] = 2 if name == "muon.py" else 1  # its state is its own, and sharded
    assert all(launch(script, hooks=[("signal_at", STEP, 3, "SIGTERM")], **options).codes)
    resumed = launch(script, **options).succeeded()
    assert "resuming after step 3" in resumed.output
    assert_same_run(resumed, launch(script, **options | dict(run_dir=tmp_path / "unbroken")).succeeded())
    del options["ranks"]
    assert "has no `workload`" not in launch("sweeps.fit", script, **options).succeeded().output


def steps_to_learn(flags, script, warm, folder, seed, most):
    """Until three steps in a row say "cat" first in 80% of their episodes. One more than `most` if they never do."""
    options = game_of(flags, warm, max_steps=most, group_size=8, max_new_tokens=12, lr=1e-3, seed=seed, run_dir=folder)
    shares = defaultdict(list)
    for line in lines(launch(script, **options).succeeded().dir / "rollouts.jsonl"):
        shares[line["step"]].append("calls" in line and line["calls"][0]["reward"] == 1)
    learnt = torch.tensor([sum(own) / len(own) for own in shares.values()]).unfold(0, 3, 1).mean(1) > 0.8
    return int(learnt.int().argmax()) + 3 if learnt.any() else most + 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5 if EVERYTHING else 1))
@exhaustive
def test_credit_by_turn_learns_sooner_where_only_the_first_turn_matters(flags, fork, model, tmp_path, seed):
    generator, words = random.Random(0), ["cat", "the", "a", "dog"]
    turns = ([user("Move."), {"role": "assistant", "content": generator.choice(words)}] for _ in itertools.count())
    opening = ([user(row["prompt"] + " Move."), next(turns)[1]] for row in flags.rows * 8)
    chats = tiny.write_rows(
        tmp_path / "chats.jsonl", [{"messages": one + next(turns) + next(turns)} for one in opening]
    )
    warming = flags("sft.py", model=model, data=chats, run_dir=tmp_path / "warm", batch_size=16, max_steps=50, lr=1e-2)
    warm = launch("sft.py", **warming).succeeded().dir / "model"
    most = 120 if EVERYTHING else 40
    by_turn = steps_to_learn(flags, fork("grpo.py", "per_turn.py"), warm, tmp_path / "turn", seed, most)
    by_episode = steps_to_learn(flags, "grpo.py", warm, tmp_path / "episode", seed, most)
    print(f"steps: {by_turn} by turn, {by_episode} by episode")
    assert by_turn < 0.75 * by_episode
