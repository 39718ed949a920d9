"""The diffs in docs/forking.md, applied to today's scripts."""

import re
import shutil
import subprocess

import oracle
import pytest
import tiny
import torch.nn.functional as F
from launching import ROOT, launch
from transformers import AutoTokenizer

GRADIENTS = ("record_gradients",)


@pytest.fixture
def fork(tmp_path):
    def apply(base, name):
        diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.DOTALL)
        (diff,) = (diff for diff in diffs if f"+++ b/{name}" in diff)
        assert diff.count("+++ ") == 1 and len(re.findall(r"^\+", diff, re.MULTILINE)) <= 16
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


def test_sft(flags, fork, llama, tmp_path):
    rows = [
        {"instruction": row["prompt"], "context": row["rejected"] * row["flat"], "response": row["chosen"]}
        for row in flags.rows
    ]
    options = flags("reward.py", data=tiny.write_rows(tmp_path / "dolly.jsonl", rows))
    result = launch(fork("reward.py", "sft.py"), ranks=3, hooks=[GRADIENTS], **options).succeeded()
    model, tokenizer = oracle.load(llama), AutoTokenizer.from_pretrained(llama)

    def token_mean(batch, *_):
        prompts = ["\n\n".join(filter(None, (rows[i]["instruction"], rows[i]["context"]))) for i in batch]
        logps = [
            oracle.token_logps(model, *oracle.encode(tokenizer, prompt, rows[i]["response"]))
            for prompt, i in zip(prompts, batch, strict=True)
        ]
        return -sum(logp.sum() for logp in logps) / sum(map(len, logps))

    oracle.assert_matches(result, oracle.train(model, rows, token_mean, **options))
