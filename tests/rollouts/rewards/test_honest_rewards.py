"""A lost episode is a failure, a fault is a gap, and solving is told apart from shaping."""

import contextlib
import json
import math

import pytest
import tiny
import torch
from launching import launch
from test_grpo import lines

import grpo
from common.messages import Stop
from common.rollouts import summaries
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
def test_a_lost_episode_is_last_in_its_group(episodes, odd, flags, bad):
    rollout, args = three_endings(episodes, odd, bad, **flags)
    assert rollout.rewards.tolist() == [1, bad, 2 * bad] and rollout.passes(-9).tolist() == [True, True, False]
    assert grpo.group_advantages(rollout.rewards[None], args)[0, 2] < 0
    metrics = summaries.of_evaluation([rollout], args.pass_reward)
    found = [metrics[f"eval/{name}"] for name in ("finished_reward", "min_reward", "pass@1", "failed", "unscored")]
    assert found == pytest.approx([(1 + bad) / 2, bad, 1 / 3, 1 / 3, 0])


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
        return [rollout.rewards.tolist() for rollout in run.step(step)]

    for step in (1, 0, 2):  # no other group, step or evaluation plays a part
        assert rewards(step, "1 lost lost", "2 500 3") == [[-2, -4, -4], [-4, -1000, -6]]
        assert rewards(step, "1 3 lost", "lost lost lost") == [[-2, -6, -12], [0, 0, 0]]


@pytest.mark.parametrize("failure_reward", [None, -7])
def test_failing_sooner_never_pays(episodes, failure_reward):
    """One wins at its third move, and the others ramble at their first and second."""

    def say(request):
        turn, episode = run.turn(request), request.seed[3]
        return "cat " * 99 if turn == episode - 1 else "aa" if turn == 2 else "a"

    given = dict(environment=["tests/players.py:CostsOneAMove"], reward=["MINE:f"], max_new_tokens=20)
    run = episodes(
        "f = lambda completions: [1 / len(c) for c in completions]", say, failure_reward=failure_reward, **given
    )
    won, first, second = run.step(rows=[0])[0].rewards.tolist()
    assert first == second == (failure_reward or -6) < won == pytest.approx(-3 + 1 / 5)


def test_a_bonus_does_not_lift_a_failure_above_0(episodes):
    rollout, _ = three_endings(episodes, "int(said)", reward=["MINE:shaping"])
    assert rollout.rewards.tolist() == [1.25, 0.25, 0]


def test_what_was_not_scored_is_in_no_pass_at_k(episodes):
    rows = [{"prompt": f"a {n}", "answer": gold} for n, gold in enumerate(["4", "4", "2,5"])]
    run = episodes("f = lambda: [1] * 3", ["4"], rows, reward=["math", "MINE:f"], batch_size=3)
    metrics = summaries.of_evaluation(run.step(), run.args.pass_reward)
    assert (metrics["eval/pass@1"], metrics["eval/task_unscored"]) == (1, pytest.approx(1 / 3))
    rollout, args = three_endings(episodes, "down()")
    metrics = summaries.of_evaluation([rollout], args.pass_reward)
    assert (metrics["eval/pass@1"], metrics["eval/pass@2"]) == (0.5, 1) and "eval/pass@3" not in metrics


@pytest.mark.parametrize(("limit", "stops"), [({}, True), (dict(max_new_tokens=512), False)])
def test_a_default_limit_that_cuts_off_most_first_episodes_stops_the_run(flags, model, limit, stops):
    options = flags("grpo.py", model=model, max_new_tokens=None, batch_size=1, group_size=2, max_steps=1) | limit
    result = launch("grpo.py", hooks=[("never_stop",)], **options | dict(reward=[f"{HERE}:at_random"]))
    if stops:
        assert not (
            result.failed_with("--max-new-tokens of 512 cuts off 2 of the first 2").dir / "metrics.jsonl"
        ).exists()
    else:
        assert result.succeeded().series("train/truncated") == [1]


@pytest.mark.parametrize(
    ("shares", "stopped_at"),
    [
        ([0, 0.1] + [0.9] * 20, 13),
        ([0, 0.1, 0.3, 0.7, 0.9], "the end"),
        ([0.6] * 2 + [0.9] * 20, None),
        ([0, 0] + [1] * 5 + [0.1] * 5, None),
    ],
)
def test_a_run_whose_replies_stop_ending_does_not_finish(shares, stopped_at):
    watch, step = guards.EndingWatch(is_on=True), 0
    with pytest.raises(Stop, match="of the replies are cut off") if stopped_at else contextlib.nullcontext():
        for step, share in enumerate(shares, 1):
            watch.see({"train/truncated": share, "train/samples": 16 * step})
            watch.judge(step)
        step = "the end"
        watch.judge(len(shares), finished=True)
    assert step == (stopped_at or "the end")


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
    result = launch("grpo.py", **options | dict(max_steps=1))
    assert result.failed_with("the gradient was zero").series("train/failed") == [1]


def test_a_function_that_passes_over_a_cut_off_completion_does_not_spare_it(episodes):
    code = "def f(completions, number): return [None if n or len(c) > 9 else -1 for c, n in zip(completions, number)]"
    run = episodes(code, lambda request: "cat " * 9 ** request.seed[3], reward=["MINE:f"], max_new_tokens=6)
    assert str([rollout.rewards.tolist() for rollout in run.step()]) == "[[-1.0, -2.0, -2.0], [nan, nan, nan]]"


def test_a_result_that_cannot_be_printed_is_an_error_of_its_episode(episodes):
    code = 'def huge():\n    "Huge."\n    return 2**20000\ndef f(completions): return [0, 1, 2]'
    run = episodes(code, ['<tool_call>{"name": "huge"}</tool_call>', "a"], tools=["MINE:huge"], reward=["MINE:f"])
    (rollout,) = run.step(rows=[0])
    assert "Exceeds the limit" in rollout.lines[0]["messages"][1]["content"] and rollout.episodes[0].tool_errors == 1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (dict(reward=["MINE:f", "math"]), [1, 1, 1]),
        (dict(reward=["MINE:f", "MINE:g"], reward_weights=[5, 1]), None),
        (dict(reward=["MINE:f"]), [0, -1, -2]),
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
    assert rollout.task_rewards.tolist() == (expected or rollout.rewards.tolist())
    assert (
        ("task reward, which says" in capsys.readouterr().out) == rollout.passes(1).isfinite().all() == bool(expected)
    )
    with pytest.raises(Stop, match="--task-reward h is no reward of this run. Choose from: .*total"):
        episodes(code, rows=[{"prompt": "a", "answer": 4}], **flags | dict(task_reward="h"))


@pytest.mark.slow
def test_a_length_penalty_hides_no_pass_and_stops_no_refill_and_runs_are_ranked_by_the_task(flags, tmp_path):
    shaped = dict(reward=[f"{HERE}:always_right", f"{HERE}:concise"], eval_size=2, refill_rounds=1, max_steps=1)
    shaped |= dict(task_reward="always_right")
    for weight in (1, 9):
        options = flags("grpo.py", run_dir=tmp_path / "runs" / str(weight), reward_weights=[1, weight], **shaped)
        result = launch("grpo.py", **options).succeeded()
    assert result.series("eval/pass@1") == [1, 1] and result.series("train/prompts_drawn") == [8]
    assert max(result.series("eval/reward")) < 1 and "solved: always_right" in result.output
    assert "ranked by eval/task_reward, not the total" in launch("sweeps.report", tmp_path / "runs").succeeded().output
    assert "are not ranked" in launch("sweeps.report", tmp_path / "runs", metric="eval/reward").succeeded().output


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
