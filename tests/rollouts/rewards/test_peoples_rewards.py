"""Rewards in verl's form, and the examples in examples/rewards."""

import asyncio
import json
import runpy

import pytest
import tiny
from aiohttp import web
from launching import ROOT, launch

from common.messages import Stop
from common.rollouts.rewards import verl

VERLS = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "sums"
    is_right = solution_str == ground_truth
    return {"score": is_right * extra_info["weight"], "acc": is_right, "pred": solution_str}
"""


def test_verls_compute_score_gets_verls_row(flags, tmp_path):
    (tmp_path / "verls.py").write_text(VERLS)
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "reward_model": {"style": "rule", "ground_truth": "7"},
            "extra_info": {"weight": number + 1},
        }
        for number, row in enumerate(flags.rows[:2])
    ]
    samples = [row | {"completion": text, "truncated": False} for row in rows for text in "78"]
    options = dict(data=tiny.write_rows(tmp_path / "samples.jsonl", samples), out=tmp_path / "out.jsonl")
    launch("sweeps.score", reward=f"{tmp_path}/verls.py:compute_score", **options).succeeded()
    assert [json.loads(line)["score"] for line in options["out"].read_text().splitlines()] == [1, 0, 2, 0]


def test_verls_function_may_be_async_and_its_dict_is_logged():
    async def compute_score(solution_str, ground_truth, scale=2):
        return {"score": scale, "acc": True, "pred": "a"} if solution_str == ground_truth else 0.5

    metrics, extras = [], {}
    reward = verl.for_groups("f", compute_score, ["reward_model"])
    cells = ['{"ground_truth": "a"}'] * 2
    scores = asyncio.run(reward(["a", "b"], lambda *pair: metrics.append(pair), extras.__setitem__, reward_model=cells))
    assert (scores, metrics, extras) == ([2, 0.5], [("acc", True)], {"acc": [True, None], "pred": ["a", None]})
    with pytest.raises(Stop, match="The data has neither"):
        verl.for_groups("f", compute_score, ["answer"])


def test_a_judge_that_fails_or_cannot_be_read_gives_no_score(monkeypatch):
    verdicts = {"a": "Fine.\nGrade: 7", "b": "**Grade:** 10/10.", "zero": "Grade: 0", "c": "Grade: 10 it says.\nHm."}
    verdicts |= {"d": "Grade: 11", "e": None, "f": "Grade: 3/5"}

    async def reply(request):
        assert request.headers["Authorization"] == "Bearer k"
        response = json.loads((await request.json())["messages"][1]["content"])["response"]
        if response not in verdicts:
            return web.Response(status=500 if response == "down" else 200, text="<html>")
        return web.json_response({"choices": [{"message": {"content": verdicts[response]}}]})

    async def judged(completions):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", reply)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        for name, value in dict(URL=f"http://127.0.0.1:{runner.addresses[0][1]}/v1", MODEL="m", API_KEY="k").items():
            monkeypatch.setenv(f"JUDGE_{name}", value)
        judge = runpy.run_path(str(ROOT / "examples/rewards/judge.py"))["judge"]
        monkeypatch.setitem(judge.__globals__, "TRIES", 1)
        rewards = await judge(["p"] * len(completions), completions, logged.__setitem__, logged.__setitem__)
        await runner.cleanup()
        return rewards

    logged = {}
    assert asyncio.run(judged([*verdicts, "down", "garbled"])) == [0.7, 1, 0] + [None] * 6
    assert logged["no_verdict"] == 6 / 9 and "500" in logged["verdict"][-2]


def test_generated_code_passes_only_if_its_tests_ran_to_their_end(monkeypatch):
    passes_tests = runpy.run_path(str(ROOT / "examples/rewards/unit_tests.py"))["passes_tests"]
    monkeypatch.setitem(passes_tests.__globals__, "SECONDS", 2)
    monkeypatch.setenv("MY_SECRET", "1")
    right = "def add(a, b):\n    return a + b\n"
    expected = {
        f"First ```python\nwrong\n``` and then\n```python\n{right}```": 1,
        f"{right}import os\nassert 'MY_SECRET' not in os.environ": 1,
        "def add(a, b):\n    return a - b": 0,
        "raise SystemExit(0)": 0,
        "import os\nos._exit(0)": 0,
        f"{right}import time\ntime.sleep(600)": 0,
        f"{right}memory = bytearray(2**31)": 0,
    }
    as_in_a_table = json.dumps(["assert add(1, 2) == 3"])
    rewards = asyncio.run(passes_tests([*expected, right], [as_in_a_table] * len(expected) + [None]))
    assert rewards == [*expected.values(), None]
