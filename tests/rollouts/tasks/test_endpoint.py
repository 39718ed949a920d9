"""What an agent's client gets, and that only what it got is trained."""

import asyncio
import itertools
import json

import players
import pytest
from players import call, user
from transformers.utils import get_json_schema

RELAY = """
    import json, urllib.error, urllib.request
    bodies, answers = [], []

    def agent(base_url):
        for body in bodies:
            try:
                answer = urllib.request.urlopen(f"{base_url}/chat/completions", json.dumps(body).encode())
            except urllib.error.HTTPError as error:
                answer = error
            answers.append(json.load(answer))
        return 0
"""
ASSISTANT = {"role": "assistant", "content": "the"}


def one_episode(run):
    return run.collector.collect(run.collector.submit(run.data.train, [0], 1, 1))[0].episodes[0]


@pytest.fixture
def ask(episodes):
    """ask(reply, **fields) is the answer to one request, after an ordinary one."""

    def send(say="the cat sat", flags=None, **fields):
        run = episodes(RELAY, [say], agent="MINE:agent", **flags or {})
        run.mine.bodies += [{"messages": [user("first")], "max_tokens": 2}, {"messages": [user("a")]} | fields]
        one_episode(run)
        send.chat, send.context = run.chat, run.context(run.sampler.requests[-1])
        return run.mine.answers[-1]

    return send


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        (dict(messages=[user("a"), ASSISTANT]), "assistant\nthe</s><|turn|>assistant\n"),
        (dict(messages=[user("a"), ASSISTANT], continue_final_message=True), "a</s><|turn|>assistant\nthe"),
        (dict(messages=[user("a"), ASSISTANT | {"content": None}]), "assistant\n</s><|turn|>assistant\n"),
    ],
)
def test_what_the_model_is_shown(ask, fields, ending):
    assert "choices" in ask(**fields) and ask.context.endswith(ending)


def test_reasoning_effort_and_template_arguments_reach_the_template(ask, tmp_path, capsys):
    (tmp_path / "effort.jinja").write_text("{{ reasoning_effort }} {{ enable_thinking }} {{ mood }}" + players.TEMPLATE)
    own = dict(chat_template=str(tmp_path / "effort.jinja"))
    ask(flags=own, reasoning_effort="low", chat_template_kwargs={"mood": "glad"})
    assert ask.context.startswith("low True glad<s>") and "ignored" not in capsys.readouterr().err
    ask(reasoning_effort="low", top_p=1, never_heard_of=0)
    warnings = capsys.readouterr().err
    assert '"reasoning_effort", which is ignored' in warnings and '"never_heard_of"' in warnings
    assert "top_p" not in warnings


def test_stop_tokens_parallel_calls_and_token_ids(ask):
    whole = ask(return_token_ids=True, logprobs=True)
    ids, logprobs = whole["choices"][0]["token_ids"], whole["choices"][0]["logprobs"]["content"]
    assert ids == [*ask.chat.ids("the cat sat"), 1] and [each["logprob"] for each in logprobs] == [-0.5] * len(ids)
    assert ask.chat.decode(whole["prompt_token_ids"], special=True) == ask.context
    (stopped,) = ask(stop_token_ids=[ids[1]])["choices"]
    assert (stopped["finish_reason"], stopped["stop_reason"]) == ("stop", ids[1])
    assert stopped["message"]["content"] == ask.chat.decode(ids[:2])

    two, tools = call("add", a=1, b=2) + call("add", a=3, b=4), [get_json_schema(players.add)]
    for parallel, count in ((True, 2), (False, 1)):
        assert len(ask(two, tools=tools, parallel_tool_calls=parallel)["choices"][0]["message"]["tool_calls"]) == count


@pytest.mark.parametrize(
    ("flags", "fields", "flag"),
    [
        (dict(max_turns=1), {}, "--max-turns"),
        (dict(max_new_tokens=2), {}, "--max-new-tokens"),
        ({}, dict(messages=[user("a " * 999)]), "--max-length"),
    ],
)
def test_every_limit_reads_as_a_context_overflow(ask, flags, fields, flag):
    error = ask(flags=flags, **fields)["error"]
    assert (
        error["message"].startswith("This model's maximum context length is 600 tokens.") and flag in error["message"]
    )
    assert (error["type"], error["code"]) == ("BadRequestError", 400)


@pytest.mark.parametrize(
    "fields",
    [dict(messages=[]), dict(messages="a"), dict(messages=[3]), dict(n=0), dict(max_tokens=1e999), dict(stop=3)],
)
def test_a_request_that_cannot_be_used_gets_a_400(ask, fields):
    assert ask(**fields)["error"]["code"] == 400


@pytest.mark.parametrize(
    "asking",
    [
        "OpenAI(base_url=base_url, api_key='-', timeout=1).chat.completions.create(model='', messages=[user('a')])",
        # Its first answer was on its way when it gave up.
        "[send(base_url, retries) for retries in '01']",
    ],
)
def test_a_reply_that_the_client_gave_up_on_is_not_trained(episodes, asking):
    code = f"""
        import json, urllib.request
        from openai import OpenAI
        from players import user

        def send(base_url, retries):
            body, headers = json.dumps(dict(messages=[user("a")])).encode(), {{"X-Stainless-Retry-Count": retries}}
            urllib.request.urlopen(urllib.request.Request(base_url + "/chat/completions", body, headers)).read()

        def agent(base_url):
            {asking}
            return [1]
    """
    numbers = itertools.count()

    async def say(request):
        is_first = next(numbers) == 0
        await asyncio.sleep(600 if is_first and "OpenAI" in asking else 0)
        return "cat" if is_first else "dog"

    run = episodes(code, say, agent="MINE:agent")
    episode = one_episode(run)
    assert [run.chat.decode(list(each.tokens)) for each in episode.calls] == ["dog"] and episode.tool_errors == 1
    assert len({request.seed for request in run.sampler.requests}) == 1 < len(run.sampler.requests)


def test_an_agents_draws_depend_on_the_seed_alone(episodes):
    code = """
        import random, time
        from players import post, user

        def agent(base_url):
            for _ in range(3):
                time.sleep(random.SystemRandom().random() / 100)
                post(base_url, [user(str(random.random()))])
            return random.random()
    """
    runs = [episodes(code, agent="MINE:agent", seed=seed).step() for seed in (0, 0, 1)]
    first, again, other = (json.dumps([line | {"where": ""} for r in run for line in r.lines]) for run in runs)
    assert first == again != other and len({*runs[0][0].rewards.tolist()}) == 3
