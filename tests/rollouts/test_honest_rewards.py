"""A lost episode is a failure, a fault is a gap, and solving is told apart from shaping."""

import contextlib
import json
import math

import pytest
import tiny
import torch
from launching import launch
from test_grpo import lines
from test_resume import STEP

import grpo
from common.messages import Stop
from common.run import guards

HERE = "tests/players.py"
AGENT = """
    import asyncio, concurrent.futures, decimal, numpy, time, torch
    from players import post, user

    def down():
        raise ConnectionError("the grader is down")

    def throw(error):
        raise error

    def until_a_limit(base_url):
        while True:
            post(base_url, [user("more")])

    def retrying(base_url):
        while True:
            try:
                post(base_url, [user("more")])
            except OSError:
                pass

    {kind} agent(base_url):
        said = {first}
        return {{"good": lambda: 1, "bad": lambda: {bad}, "odd": lambda: {odd}}}[said]()

    def shaping(completions):
        return [0.25] * len(completions)
"""


def three_endings(episodes, odd, bad=0, kind="def", **flags):
    first = 'post(base_url, [user("a")])["content"]'
    first = first if kind == "def" else '(await asyncio.to_thread(post, base_url, [user("a")]))["content"]'
    code = AGENT.format(odd=odd, bad=bad, kind=kind, first=first)
    run = episodes(code, lambda request: ["good", "bad", "odd"][request.seed[3]], agent="MINE:agent", **flags)
    return run.step(rows=[0])[0], run.args


@pytest.mark.parametrize(
    ("odd", "flags"),
    [
        ("until_a_limit(base_url)", dict(max_turns=3)),
        ("until_a_limit(base_url)", dict(max_new_tokens=12)),
        ("post(base_url, [user('a ' * 999)])", {}),
        ("retrying(base_url)", dict(max_turns=2, tool_timeout=2)),
        ("time.sleep(600)", dict(tool_timeout=2)),
        ("int(said)", {}),
        ("eval(said)", {}),
        ("throw(RuntimeError(2**20000))", {}),
    ],
)
@pytest.mark.parametrize("bad", [0, -2])
def test_a_lost_episode_is_as_bad_as_the_worst_of_its_group(episodes, odd, flags, bad):
    rollout, args = three_endings(episodes, odd, bad, **flags)
    assert rollout.rewards.tolist() == [1, bad, bad] and rollout.passes(-9).tolist() == [True, True, False]
    assert grpo.group_advantages(rollout.rewards[None], args)[0, 2] < 0
    metrics = grpo.summarise_evaluation([rollout], args)
    found = [metrics[f"eval/{name}"] for name in ("reward", "pass@1", "failed", "unscored")]
    assert found == pytest.approx([(1 + 2 * bad) / 3, 1 / 3, 1 / 3, 0])


@pytest.mark.parametrize(("weight", "sign"), [(1, -1), (-1, 1)], ids=["reward", "penalty"])
def test_failing_never_pays_where_rewards_are_costs(episodes, weight, sign):
    code = f"""
        from players import post, user
        def agent(base_url):
            while (said := post(base_url, [user("a")])["content"]) == "lost":
                pass
            return -int(said)
        def cost(completions):
            return [None if (said := c[-1]["content"]) == "lost" else {sign} * int(said) for c in completions]
    """
    said = {}
    given = dict(agent="MINE:agent", reward=["MINE:cost"], reward_weights=[weight], max_turns=2, eval_size=2)
    rows = [{"prompt": f"a {number}"} for number in range(4)]
    run = episodes(code, lambda request: said[request.seed[2]][request.seed[3]], rows, **given)

    def rewards(step, *groups):
        said.update(enumerate(group.split() for group in groups))
        return [rollout.by_source["agent"].tolist() for rollout in run.step(step)]

    assert rewards(1, "1 lost lost", "2 5 3") == [[-1, -5, -5], [-2, -5, -3]]
    assert rewards(0, "1 1 1", "lost lost lost") == [[-1] * 3, [-5] * 3]
    assert rewards(0, "9 1 1", "lost 1 1") == [[-9, -1, -1], [-9, -1, -1]]
    assert rewards(2, "lost lost lost", "1 1 lost") == [[-5] * 3, [-1, -1, -5]]  # evaluation has changed nothing
    assert run.step(3)[1].rewards.tolist() == [-2, -2, -10]


def test_all_ranks_and_a_resumed_run_know_the_worst_reward(flags, tmp_path):
    options = flags("grpo.py", agent=f"{HERE}:costs_once", reward=[f"{HERE}:concise"], max_turns=1, shuffle=False)
    options |= dict(data=tiny.write_rows(tmp_path / "costs.jsonl", [{"prompt": f"a {n}"} for n in range(6)]))
    options |= dict(batch_size=2, max_steps=3, save_every=1, eval_size=0)
    assert all(launch("grpo.py", ranks=2, hooks=[("signal_at", STEP, 2)], **options).codes)
    resumed = launch("grpo.py", **options).succeeded()
    assert "resuming after step 1" in resumed.output and resumed.series("train/reward/costs_once") == [-7, -7, -7]
    assert resumed.series("train/failed") == [0.5, 1, 1]


@pytest.mark.parametrize(
    ("odd", "kind"),
    [
        ("down()", "def"),
        ("throw(asyncio.CancelledError())", "def"),
        ("throw(asyncio.CancelledError())", "async def"),
        ("throw(concurrent.futures.CancelledError())", "def"),
        ("post(base_url, [3])", "def"),
        ("throw(SystemExit())", "async def"),
    ],
)
def test_a_fault_leaves_an_episode_unscored_whatever_its_shaping(episodes, capsys, odd, kind):
    rollout, _ = three_endings(episodes, odd, kind=kind, reward=["MINE:shaping"])
    assert str(rollout.rewards.tolist()) == "[1.25, 0.25, nan]" and not rollout.episodes[2].failed
    assert "Such episodes count in train/unscored" in capsys.readouterr().err


@pytest.mark.parametrize(
    "odd", ["torch.tensor([3])", "torch.tensor(3.0)", "numpy.array([[3]])", "decimal.Decimal(3)", "[3]", "(3,)"]
)
def test_any_number_that_an_agent_returns_counts(episodes, odd):
    assert three_endings(episodes, odd, reward=["MINE:shaping"])[0].rewards.tolist() == [1.25, 0.25, 3.25]


@pytest.mark.parametrize("odd", ["'3'", "{'reward': 3}", "[1, 2]", "torch.ones(2)", "2**20000", "float('nan')"])
def test_any_other_value_stops_the_run(episodes, odd):
    with pytest.raises(Stop, match=r"mine.py:agent returned .* for .*rows.jsonl line 1.* Return "):
        three_endings(episodes, odd, reward=["MINE:shaping"])


@pytest.mark.parametrize("finishing", [0, 1])
@pytest.mark.parametrize("at_the_limit", ["return None", "raise"])
def test_shaping_never_passes_an_episode_that_an_agent_lost(episodes, at_the_limit, finishing):
    code = f"""
        from players import post, user
        def agent(base_url):
            try:
                while post(base_url, [user("a")])["content"] != "done":
                    pass
            except OSError:
                {at_the_limit}
        def tidy(completions): return [1] * 3
    """
    given = dict(agent="MINE:agent", reward=["MINE:tidy"], max_turns=2)
    (rollout,) = episodes(code, lambda request: "done" if request.seed[3] < finishing else "a", **given).step(rows=[0])
    assert rollout.passes(1).tolist() == [bool(finishing), False, False]


@pytest.mark.parametrize(
    ("shares", "stops"),
    [
        (dict(unscored=0.7, failed=0.3, truncated=0.3), True),
        (dict(failed=1), True),
        (dict(failed=1, truncated=1), False),
    ],
)
def test_steps_of_errors_without_a_verdict_stop_a_run_and_limits_alone_do_not(shares, stops):
    watch = guards.NoEpisodesWatch(3)
    with pytest.raises(Stop, match="for 3 steps") if stops else contextlib.nullcontext():
        for step in range(1, 9):
            watch.see({f"train/{name}": share for name, share in shares.items()})
            watch.judge(step)


def test_an_agent_that_retries_in_a_pool_of_its_own_cannot_hang_the_exit(flags):
    options = flags("grpo.py", agent=f"{HERE}:in_a_pool", reward=[f"{HERE}:concise"], tool_timeout=1, batch_size=1)
    assert launch("grpo.py", **options | dict(max_steps=1)).succeeded().series("train/failed") == [1]


def test_a_function_that_passes_over_a_cut_off_completion_does_not_spare_it(episodes):
    code = "def f(completions, number): return [None if n or len(c) > 9 else -1 for c, n in zip(completions, number)]"
    run = episodes(code, lambda request: "cat " * 9 ** request.seed[3], reward=["MINE:f"], max_new_tokens=6)
    assert str([rollout.rewards.tolist() for rollout in run.step()]) == "[[-1.0, -1.0, -1.0], [nan, nan, nan]]"


def test_a_result_that_cannot_be_printed_is_an_error_of_its_episode(episodes):
    code = 'def huge():\n    "Huge."\n    return 2**20000\ndef f(completions): return [0, 1, 2]'
    run = episodes(code, ['<tool_call>{"name": "huge"}</tool_call>', "a"], tools=["MINE:huge"], reward=["MINE:f"])
    (rollout,) = run.step(rows=[0])
    assert "Exceeds the limit" in rollout.lines[0]["messages"][1]["content"] and rollout.episodes[0].tool_errors == 1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (dict(reward=["MINE:f", "math"]), [1, 1, 1]),
        (dict(reward=["MINE:f", "MINE:g"], reward_weights=[5, 1]), [0, -1, -2]),
        (dict(reward=["MINE:f", "MINE:g"], task_reward="g"), [7, 7, 7]),
        (dict(reward=["MINE:f", "MINE:g"], task_reward="total"), [7, 6, 5]),
        (dict(reward=["math"], environment=["MINE:Own"]), [3, 3, 3]),
    ],
)
def test_which_reward_is_the_tasks(episodes, capsys, flags, expected):
    code = """
        f, g = lambda: [0, -1, -2], lambda: [7] * 3
        class Own:
            reset, get_reward = lambda self: None, lambda self: 3
    """
    (rollout,) = episodes(code, ["4"], [{"prompt": "a", "answer": 4}], **flags).step()
    assert rollout.task_rewards.tolist() == expected and "task reward, which says" in capsys.readouterr().out
    with pytest.raises(Stop, match="--task-reward h is no reward of this run. Choose from: .*total"):
        episodes(code, rows=[{"prompt": "a", "answer": 4}], **flags | dict(task_reward="h"))


def test_a_length_penalty_hides_no_pass_and_stops_no_refill_and_runs_are_ranked_by_the_task(flags, tmp_path):
    shaped = dict(reward=[f"{HERE}:always_right", f"{HERE}:concise"], eval_size=2, refill_rounds=1, max_steps=1)
    for weight in (1, 9):
        options = flags("grpo.py", run_dir=tmp_path / "runs" / str(weight), reward_weights=[1, weight], **shaped)
        result = launch("grpo.py", **options).succeeded()
    assert result.series("eval/pass@1") == [1, 1] and result.series("train/prompts_drawn") == [8]
    assert max(result.series("eval/reward")) < 1 and "solved: always_right" in result.output
    assert "ranked by eval/task_reward, not the total" in launch("sweeps.report", tmp_path / "runs").succeeded().output
    assert "says nothing" in launch("sweeps.report", tmp_path / "runs", metric="eval/reward").succeeded().output


def test_a_rising_shaping_reward_is_not_taken_for_a_solved_task():
    model = torch.nn.Linear(1, 1)
    (stalls,) = [
        w for w in guards.for_rollouts(model, grpo.Args("", max_stalled_steps=3), True) if "rewards" in w.state
    ]
    with pytest.raises(Stop, match="Step 4: for 3 steps"):
        for step in range(1, 9):
            stalls.see({"train/reward": min(step, 2), "train/task_reward": 0, "train/flat_groups": int(step > 1)})
            stalls.judge(step)


def test_a_run_whose_grader_stays_dead_saves_and_stops(flags):
    options = flags("grpo.py", agent=f"{HERE}:grader_dies", reward=[f"{HERE}:concise"], batch_size=2)
    result = launch("grpo.py", **options | dict(max_steps=30, max_stalled_steps=3))
    result.failed_with("for 3 steps, no episode has got a reward", "after step 5, which is saved", "grader is down")


def test_a_fault_in_a_later_steps_episode_saves_and_stops(flags, tmp_path):
    options = flags(
        "grpo.py", environment=f"{HERE}:FailsLater", reward=None, max_staleness=2, eval_size=1, eval_every=1
    )
    launch("grpo.py", **options | dict(max_steps=9)).failed_with("get_reward failed", "which is saved")


def test_each_source_has_its_own_metrics_and_evaluation_its_own_budget(flags, tmp_path):
    data = [tiny.write_rows(tmp_path / f"{name}.jsonl", flags.rows[at::2]) for at, name in enumerate(("even", "odd"))]
    options = flags("grpo.py", data=data, batch_size=9, eval_size=2, max_steps=1, logged_groups=9, max_new_tokens=4)
    result = launch("grpo.py", ranks=2, eval_max_new_tokens=30, **options).succeeded()
    assert result.series("train/length")[0] <= 4 and min(result.series("eval/length")) > 20
    trained = [line for line in lines(result.dir / "rollouts.jsonl") if not line.get("eval")]
    for name in ("even", "odd"):
        own = [line["reward"] for line in trained if line["source"] == name]
        assert math.isclose(result.series(f"train/{name}/reward")[0], sum(own) / len(own))
    for line in trained:
        path, _, number = line["where"].rpartition(" line ")
        with open(path) as file:
            assert json.loads(file.readlines()[int(number) - 1])["prompt"] == line["prompt"]
    too_long = options | dict(run_dir=tmp_path / "long", eval_max_new_tokens=90, max_length=90)
    launch("grpo.py", **too_long).failed_with("With --eval-max-new-tokens", "--max-length allows 90")
