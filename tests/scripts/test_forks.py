"""The diffs in examples/forks, applied to today's scripts."""

import csv
import shutil
import subprocess

import oracle
import pytest
import torch
import torch.nn.functional as F
from launching import ROOT, launch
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


def labelled(rows, path):
    """As a spreadsheet would save them, where False is a string."""
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": not row["flat"]} for row in rows]
    with path.open("w") as file:
        csv.writer(file).writerows([("prompt", "completion", "Good"), *(row.values() for row in rows)])
    return rows, dict(data=path, columns=["label=good"])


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


def test_distillation(flags, fork, llama, family):
    teacher = family("Llama", seed=1, hidden_size=48)
    # A low rate, because Adam turns the rounding in a gradient near 0 into a whole step.
    options = flags("grpo.py", teacher=teacher, reward=None, max_stalled_steps=2, lr=1e-4)
    hooks = [GRADIENTS, ("fixed_completions",)]
    result = launch(fork("grpo.py", "distill.py"), ranks=2, hooks=hooks, **options).succeeded()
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


@pytest.mark.parametrize("name", ["kto.py", "distill.py", "muon.py"])
@pytest.mark.slow
def test_a_fork_resumes_bit_identically_and_fits(flags, fork, family, tmp_path, name):
    base, changes = {
        "kto.py": ("dpo.py", labelled(flags.rows, tmp_path / "labels.csv")[1]),
        "distill.py": ("grpo.py", dict(teacher=family("Llama", seed=1, hidden_size=48), reward=None)),
        "muon.py": ("dpo.py", dict(muon_ratio=3)),
    }[name]
    script, options = fork(base, name), flags(base, **RUN, **changes)
    assert all(launch(script, ranks=2, hooks=[("signal_at", STEP, 3, "SIGTERM")], **options).codes)
    resumed = launch(script, ranks=2, **options).succeeded()
    assert "resuming after step 3" in resumed.output
    assert_same_run(resumed, launch(script, ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded())
    assert "has no `workload`" not in launch("sweeps.fit", script, **options).succeeded().output
