"""grpo.py over several turns: with tools, an environment and an agent."""

import re
import shutil
import textwrap

import oracle
import players
import pytest
import tiny
import torch
from cases import each_once
from launching import ROOT, launch
from players import call
from test_grpo import lines
from test_resume import STEP, assert_same_run
from transformers import AutoTokenizer

HERE = "tests/players.py"
RANDOM = [f"{HERE}:at_random"]
LOADS = ("count_calls", "common.model.weights.load:load_weights")


@pytest.fixture
def play(flags, model):
    """play(turns, **flags) is a run in which the model says these turns. Without any, it follows the usual script."""

    def run(turns=None, ranks=1, hooks=(), env=None, **changes):
        run.options = flags(
            "grpo.py", **dict(model=model, max_new_tokens=600, max_length=1000, max_steps=1, logged_groups=9) | changes
        )
        hooks = [("scripted_turns", model, turns), *hooks]
        if turns:  # episodes that say the same share all their tokens, and their advantages cancel
            hooks.append(("allow_zero_gradients",))
        return launch("grpo.py", ranks=ranks, hooks=hooks, env=env, **run.options)

    return run


def logged(result):
    return lines(result.dir / "rollouts.jsonl")


def calls_of(result):
    """What the sampler was asked and answered, by (step, row, episode)."""
    found = {}
    for entry in lines(result.dir.with_name("run-calls.jsonl")):
        found.setdefault(tuple(entry["seed"][1:4]), []).append((entry["context"], entry["ids"]))
    return found


@pytest.mark.parametrize(
    ("ranks", "changes"),
    each_once(
        [3, 1],
        [
            dict(tools=[f"{HERE}:add"], loss="dapo", mask_truncated=True, max_new_tokens=190),
            dict(tools=[f"{HERE}:add"], loss="gspo", updates_per_step=2, clip_low=0.01, clip_high=0.01),
            dict(agent=f"{HERE}:rewriter", reward=None, loss="grpo", kl_coef=0.3, pack_tokens=300, max_new_tokens=800),
        ],
    ),
)
def test_losses_and_gradients_match_one_call_at_a_time(play, flags, model, ranks, changes):
    settings = dict(batch_size=2, group_size=3, max_steps=2, lr=1e-4) | changes
    result = play(ranks=ranks, hooks=[("record_gradients",), ("record_rollouts",)], **settings).succeeded()
    calls, batches = calls_of(result), lines(result.dir.with_name("run-rollouts.jsonl"))
    policy, ref, old = oracle.load(model), oracle.load(model), {}

    def batch_loss(rows, step, _):
        terms = []
        for row, rewards in zip(rows, torch.tensor(batches[step - 1]["rewards"]), strict=True):
            for number, advantage in enumerate((rewards - rewards.mean()) / (rewards.std() + 1e-4)):
                own = calls[step, row, number]
                if changes.get("mask_truncated") and is_cut_off(own):
                    continue
                logp = torch.cat([oracle.token_logps(policy, *each) for each in own])
                log_ratio = logp - old.setdefault((step, row, number), logp.detach())
                ratio = (log_ratio.mean().expand_as(logp) if changes["loss"] == "gspo" else log_ratio).exp()
                term = -torch.minimum(ratio * advantage, ratio.clamp(0.99, 1.01) * advantage)
                if "kl_coef" in changes:
                    gap = torch.cat([oracle.token_logps(ref, *each) for each in own]).detach() - logp
                    term = term + 0.3 * (gap.exp() - gap - 1)
                terms.append(term)
        return torch.cat(terms).mean() if changes["loss"] == "dapo" else sum(term.mean() for term in terms) / 6

    def is_cut_off(own):
        return own[-1][1][-1] != 1 or "tool_call" in tokenizer.decode(own[-1][1])

    tokenizer = AutoTokenizer.from_pretrained(model)
    oracle.assert_matches(result, oracle.train(policy, flags.rows, batch_loss, **play.options))
    first = [own for (step, *_), own in calls.items() if step == 1]
    assert result.series("train/length")[0] == pytest.approx(sum(len(ids) for own in first for _, ids in own) / 6)
    assert result.series("train/turns")[0] == pytest.approx(sum(map(len, first)) / 6) and max(map(len, first)) > 2
    assert max(result.series("train/sampler_gap")) < 1e-5
    responses = {len(episode) for batch in batches for group in batch["groups"] for episode in group}
    assert min(responses) >= 3 if "agent" in changes else responses == {1}
    assert any(map(is_cut_off, calls.values())) or "mask_truncated" not in changes


@pytest.mark.slow
def test_a_context_is_what_was_sampled_and_the_results_and_rewards_get_it_as_messages(play, model, tmp_path):
    turns = ["So " + call("add", a=1, b=2) + call("add", a=3, b=4), "the cat"]
    spying = dict(reward=["tests/reward_functions.py:spy", *RANDOM], env={"SPY_FILE": str(tmp_path / "spy")})
    result = play(turns, tools=[f"{HERE}:add"], batch_size=1, eval_size=1, **spying).succeeded()
    tokenizer, seen = AutoTokenizer.from_pretrained(model), lines(tmp_path / "spy")[1]
    (context, ids), (later, last) = next(own for (step, *_), own in calls_of(result).items() if step)
    assert later[: len(context) + len(ids)] == context + ids != tokenizer.encode(tokenizer.decode(context[1:] + ids))
    assert tokenizer.decode(later[len(context + ids) :]) == "<|turn|>tool\n3</s><|turn|>tool\n7</s><|turn|>assistant\n"
    made = [{"type": "function", "function": {"name": "add", "arguments": dict(a=a, b=a + 1)}} for a in (1, 3)]
    messages = [
        {"role": "assistant", "content": "So", "tool_calls": made},
        *({"role": "tool", "name": "add", "content": text} for text in "37"),
        {"role": "assistant", "content": "the cat"},
    ]
    assert seen["completions"][0] == messages and seen["completion_ids"][0] == later[len(context) :] + last
    assert [line.get("eval", False) for line in logged(result)] == [True] * 4 + [False] * 4 + [True] * 4
    assert all(line["messages"] == messages and "reward/at_random" in line for line in logged(result))
    assert [result.metrics[1][f"train/{name}"] for name in ("turns", "tool_calls", "tool_errors")] == [2, 2, 0]

    launch("sweeps.report", result.dir).succeeded()
    page = (result.dir / "report.html").read_text()
    assert all(text in page for text in ("add({", "tool: 7", "at_random", "evaluation"))


def test_math_reads_the_last_turn_and_a_reward_model_the_conversation(play, flags, model, tmp_path):
    scorer = launch("reward.py", **flags("reward.py", model=model, run_dir=tmp_path / "rm")).succeeded().dir / "model"
    data = tiny.write_rows(tmp_path / "sums.jsonl", [{"prompt": "a", "answer": number} for number in (2, 5)])
    rewards = ["math", f"model:{scorer}", *RANDOM]
    result = play([call("add", a=1, b=2), "It is 5"], tools=[f"{HERE}:add"], data=data, reward=rewards).succeeded()
    assert sorted(line["reward/math"] for line in logged(result)) == [0] * 4 + [1] * 4
    line = logged(result)[0]
    ids = AutoTokenizer.from_pretrained(scorer).apply_chat_template(
        [players.user("a"), *line["messages"]], return_tensors="pt"
    )
    assert line["reward/model"] == pytest.approx(oracle.load(scorer, score=True)(**ids).logits.item(), abs=1e-5)


def test_whatever_goes_wrong_in_a_tool_is_shown_to_the_model_and_counted(play):
    wrong = {
        call("misbehave", how="raise"): "{'error': \"'raise'\"}",
        call("misbehave", how="exit"): "SystemExit",
        call("misbehave", how="sleep"): "no result within 0.5 s",
        call("misbehave", how="spin"): "no result within 0.5 s",
        call("wait", seconds=600): "no result within 0.5 s",
        call("wait", minutes=1): "unexpected keyword",
        call("nothing"): "Tool nothing not found",
        '<tool_call>{"name": "wait", </tool_call>': "cannot be read",
        call("misbehave", how="flood"): r"^startx+ \[\.\.\. \d+ characters \.\.\.\] x+end$",
    }
    turns = [*wrong, call("misbehave", how="surrogate"), "done SAMPLE"]
    big = dict(max_new_tokens=2400, max_length=2600, tool_timeout=0.5, batch_size=1, group_size=2, reward=RANDOM)
    result = play(turns, tools=[f"{HERE}:misbehave", f"{HERE}:wait"], **big).succeeded()
    *results, mended = (turn["content"] for turn in logged(result)[0]["messages"] if turn["role"] == "tool")
    assert all(re.search(phrase, text) for phrase, text in zip(wrong.values(), results, strict=True)), results
    assert mended == "a?b" and logged(result)[0]["completion"] == "done 0"
    assert result.series("train/tool_errors") == [len(wrong)] and result.series("train/truncated") == [0]
    assert result.output.count("failed with KeyError at players.py line") == 1


@pytest.mark.parametrize(
    ("changes", "counted"), [(dict(max_turns=1), "out_of_turns"), (dict(max_new_tokens=70), "truncated")]
)
def test_a_call_past_a_limit_is_never_run(play, changes, counted):
    turns = [call("add", a=1, b=2) + "and so on" * 3]
    result = play(turns, tools=[f"{HERE}:add"], reward=RANDOM, **changes).succeeded()
    assert result.series(f"train/{counted}") == [1] and result.series("train/tool_calls") == [0]
    assert [turn["role"] for turn in logged(result)[0]["messages"]] == ["assistant"]


def test_a_slow_tool_stalls_only_its_own_episode(play):
    """One call waits until the seven other episodes have made all three of theirs."""
    turns = [call("meet", count=21)] * 3 + ["done SAMPLE"]
    result = play(turns, tools=[f"{HERE}:meet"], reward=RANDOM, batch_size=2, tool_timeout=60).succeeded()
    assert result.series("train/tool_errors") == [0] and result.series("train/tool_calls") == [3]


def test_an_environment(play, tmp_path):
    data = tiny.write_rows(tmp_path / "tasks.jsonl", [{"number": number} for number in range(5)])
    given = dict(environment=f"{HERE}:Counter", reward=[f"{HERE}:from_environments"], reward_weights=[2], data=data)
    result = play(ranks=2, eval_size=1, **given).succeeded()
    for line in logged(result):
        total = sum(sum(c["function"]["arguments"].values()) for m in line["messages"] for c in m.get("tool_calls", ()))
        assert (line["reward/Counter"], line["reward"]) == (total, 3 * total)
    tasks = {line["prompt"][0]["content"] for line in logged(result)}
    assert len(tasks) == len({task.split()[-1] for task in tasks}) == 5 and result.series("train/tool_errors") == [0]


@pytest.mark.parametrize(
    ("agent", "turns", "calls"),
    [
        ("with_openai", [call("add", a=1, b=2), "It is 3. STOP and more"], 2),
        ("with_async_openai", ["the cat sat"], 2),
        ("with_smolagents", [call("add", a=1, b=2), call("final_answer", answer="3")], 2),
        ("endless", ["a"], 4),
    ],
)
@pytest.mark.slow
def test_real_clients_drive_episodes(play, agent, turns, calls):
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}
    result = play(turns, agent=f"{HERE}:{agent}", reward=None, max_turns=4, batch_size=1, env=quiet).succeeded()
    assert [result.metrics[0][f"train/{name}"] for name in ("turns", "tool_errors", "unscored")] == [calls, 0, 0]
    assert result.output.count('sends "temperature"') == (agent == "with_openai")


@pytest.mark.slow
def test_the_manuals_agent_and_environment_run(play, tmp_path):
    (tmp_path / "manual.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/episodes.md").read_text(), re.S))
    )
    data = tiny.write_rows(tmp_path / "games.jsonl", [{"prompt": "a", "secret": n, "target": n} for n in (3, 4)])
    for kind, name, turns in (("agent", "guess", ["1", "3"]), ("environment", "Counter", [call("add", amount=3), "a"])):
        given = {kind: f"{tmp_path}/manual.py:{name}", "run_dir": tmp_path / kind}
        assert play(turns, data=data, reward=RANDOM, **given).succeeded().series(f"train/reward/{name}") == [0.5]


@pytest.mark.parametrize(
    ("agent", "phrase"), [("lost", "raised KeyError at players.py line"), ("mute", "mute returned no number")]
)
def test_an_agent_that_gets_nowhere_stops_the_run(play, agent, phrase):
    play(["a"], ranks=2, agent=f"{HERE}:{agent}", reward=None).failed_with(phrase)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        (dict(tools=[f"{HERE}:undocumented"]), ["players.py line", "undocumented cannot be described", "Args:"]),
        (dict(tools=[f"{HERE}:add"], environment=f"{HERE}:Counter"), ["Two tools are called add"]),
        (dict(tools=[f"{HERE}:add"], chat_template="none"), ["no chat template is in use"]),
        (dict(environment=f"{HERE}:Broken"), ["reset failed for", "rows.jsonl line 1", "KeyError at players.py"]),
        (dict(agent=f"{HERE}:post"), ['takes "messages"', "rows.jsonl line 1"]),
        (dict(agent=f"{HERE}:user"), ['takes no "base_url"']),
        (dict(agent=f"{HERE}:game", tools=[f"{HERE}:add"]), ["brings its own tools"]),
        (dict(max_turns=3), ["--max-turns does nothing"]),
    ],
)
def test_a_wrong_set_up_is_reported_before_weights_load(play, changes, phrases):
    assert "[called" not in play(hooks=[LOADS], **changes).failed_with(*phrases).output


@pytest.fixture(scope="session")
def warmed_up(model, tmp_path_factory):
    """A model that mostly calls `add` four times, and then answers at random."""
    folder, schema = tmp_path_factory.mktemp("warm"), [{"type": "function", "function": {"name": "add"}}]
    made = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1, "b": 2}}}]}
    rows = [
        {"messages": [players.user(row["prompt"]), *[made, {"role": "tool", "content": "3"}] * 4], "tools": schema}
        for row in tiny.pairs(16)
    ]
    given = dict(data=tiny.write_rows(folder / "chats.jsonl", rows), batch_size=1, max_steps=150, lr=1e-2, eval_size=0)
    return launch("sft.py", model=model, run_dir=folder / "run", save_every=0, **given).succeeded().dir / "model"


@pytest.mark.parametrize("kind", ["tools", "agent"])
@pytest.mark.slow
def test_the_sampler_keeps_up_over_five_turns_and_a_killed_run_resumes_however_it_is_timed(
    flags, warmed_up, tmp_path, kind
):
    given = dict(tools=[f"{HERE}:add"], temperature=0.7) if kind == "tools" else dict(agent=f"{HERE}:game", reward=None)
    given |= dict(max_turns=5, max_new_tokens=400, save_every=2, importance_cap=2, batch_size=2, lr=1e-4)
    options = flags("grpo.py", model=warmed_up, max_length=500, **{"reward": RANDOM} | given)
    unbroken = launch("grpo.py", ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded()
    assert min(unbroken.series("train/turns")) > 3 and max(unbroken.series("train/sampler_gap")) < 1e-5
    slow = dict(ranks=2, env={"DAWDLE": "0.1"})
    assert all(launch("grpo.py", hooks=[("signal_at", STEP, 3)], **slow, **options).codes)
    resumed = launch("grpo.py", sampler_tokens=600, **slow, **options).succeeded()
    assert "resuming after step 2" in resumed.output and logged(resumed) == logged(unbroken)
    assert_same_run(resumed, unbroken)


def test_the_example_reads_its_own_data(tmp_path, llama):
    example = shutil.copytree(ROOT / "examples/calculator", tmp_path / "example")
    launch(str(example / "calculator.py"), tmp_path).succeeded()
    shutil.copytree(llama, tmp_path / "model")
    tiny.tokenizer(special=["<|im_start|>", "<|im_end|>"]).save_pretrained(tmp_path / "model")
    given = dict(
        model=tmp_path / "model", chat_template=example / "template.jinja", eval_size=0, max_length=512, dry_run=True
    )
    assert "192 of 192" in launch("sft.py", data=tmp_path / "chats.jsonl", **given).succeeded().output
    tools = dict(tools=[f"{example}/calculator.py:calculate"], max_new_tokens=96)
    assert '"name": "calculate"' in launch("grpo.py", data=tmp_path / "sums.jsonl", **tools, **given).succeeded().output


def test_a_tool_and_a_reward_share_an_async_client_and_a_group_is_scored_beside_the_others(play, tmp_path):
    """The second group's tool returns only once the first group has been scored."""
    (tmp_path / "shared.py").write_text(
        textwrap.dedent('''
        import asyncio, itertools
        calls, scored, loops = itertools.count(), asyncio.Event(), set()

        async def look():
            """Looks."""
            loops.add(asyncio.get_running_loop())
            if next(calls) == 3:
                await scored.wait()
            return "seen"

        async def judge(completions):
            loops.add(asyncio.get_running_loop())
            scored.set()
            return [0, 2 * len(loops)]
        ''')
    )
    given = dict(tools=[f"{tmp_path}/shared.py:look"], reward=[f"{tmp_path}/shared.py:judge"], tool_timeout=20)
    result = play([call("look"), "done SAMPLE"], batch_size=2, group_size=2, **given).succeeded()
    assert result.series("train/tool_errors") == [0] and result.series("train/reward") == [1]
