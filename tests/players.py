"""Tools, environments and agents as users write them, and a script for a tiny model to follow."""

import asyncio
import functools
import itertools
import json
import os
import random
import sqlite3
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def scripted(tokenizer, context, sample, turns=None):
    """The next of `turns`, or else up to three calls and an answer, spelt as no tokenizer would spell them."""
    done = tokenizer.decode(context).count("<|turn|>assistant") - 1
    generator = random.Random(str([context, sample * (not done)]))
    if turns:
        text = turns[min(done, len(turns) - 1)].replace("SAMPLE", str(sample))
    elif done < 3 and generator.random() < 0.7:
        text = "".join(call("add", a=generator.randrange(9), b=done) for _ in range(generator.choice([1, 1, 2])))
    else:
        text = " ".join(generator.choices(["the", "cat", "sat", "good"], k=generator.randint(1, 5)))
    return [token for letter in text for token in tokenizer(letter, add_special_tokens=False)["input_ids"]] + [1]


def dawdle():
    time.sleep(float(os.environ.get("DAWDLE", 0)) * random.SystemRandom().random())


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Another.
    """
    dawdle()
    return a + b


def misbehave(how: str) -> str:
    """Go wrong.

    Args:
        how: In which way.
    """
    while how == "spin":
        pass
    time.sleep(600 * (how == "sleep"))
    if how == "exit":
        raise SystemExit(3)
    return {"flood": "start" + "x" * 5_000_000 + "end", "surrogate": "a\ud800b"}[how]


async def wait(seconds: float) -> str:
    """Wait.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "waited"


ARRIVED = []


def meet(count: int) -> str:
    """The first call returns only once others have called this often.

    Args:
        count: How often.
    """
    ARRIVED.append(mine := object())
    while ARRIVED[0] is mine and len(ARRIVED) <= count:
        time.sleep(0.01)
    return "met"


def undocumented(a):
    return a


def at_random(completions, **_):
    return [random.random() for _ in completions]


class Counter:
    def __init__(self):
        self._database = sqlite3.connect(":memory:")  # it works on one thread only

    def reset(self, number, **row):
        self.total, self.drawn = 0, random.randrange(1000)
        return f"row {number} drew {self.drawn}"

    def add(self, a: int, b: int) -> int:
        """Add both to the total.

        Args:
            a: One.
            b: Another.
        """
        self.total += self._database.execute("select ? + ?", (a, b)).fetchone()[0]
        return self.total

    async def get_reward(self):
        return self.total


class Tally(Counter):
    def reset(self, **row):
        self.total = 0
        return " Go."


class Broken:
    def reset(self, **row):
        return row["difficulty"]


def from_environments(environments, **_):
    return [environment.total for environment in environments]


def post(base_url, messages, **more):
    body = json.dumps({"messages": messages} | more).encode()
    with urllib.request.urlopen(f"{base_url}/chat/completions", body) as response:
        return json.load(response)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def game(base_url, prompt):
    messages = [user(prompt)]
    for _ in range(5):
        dawdle()
        messages += [post(base_url, messages, max_tokens=6), user("and then")]
    return sum(json.dumps(messages).encode()) % 7


def rewriter(base_url, prompt):
    """It goes on, retries, goes on from the first try, and then starts again from a summary."""
    messages, ask = [user(prompt)], functools.partial(post, base_url, max_tokens=60)
    messages += [ask(messages), user("and")]
    first, _ = ask(messages), ask(messages)
    ask([*messages, first, user("then")])
    return len(ask([{"role": "system", "content": first["content"][:9]}, user(prompt)])["content"])


def stopper(base_url, prompt):
    messages = [user(prompt)]
    for _ in range(3):
        messages += [post(base_url, messages, max_tokens=20, stop=list("aeiost")), user("and then")]
        assert not set(messages[-2]["content"]) & set("aeiost")
    return random.random()


def repair(base_url, prompt):
    """Two turns, and 1 if the first is a word with an "a" in it."""
    messages = [user(prompt)]
    for _ in range(2):
        messages += [post(base_url, messages, max_tokens=1), user("and then")]
    return float("a" in messages[1]["content"])


def endless(base_url, prompt):
    try:
        while True:
            post(base_url, [user(prompt)], max_tokens=3)
    except urllib.error.HTTPError as error:
        assert error.code == 400 and "--max-turns" in json.load(error)["error"]["message"]
        return random.random()


GRADED = itertools.count()


def grader_dies(base_url, prompt):
    post(base_url, [user(prompt)], max_tokens=2)
    if next(GRADED) >= 16:
        raise ConnectionError("the grader is down")
    return random.random()


def always_right(completions):
    return [1.0] * len(completions)


def concise(completions):
    return [-len(str(completion)) / 1000 for completion in completions]


class FailsLater:
    """In step 4, whose episodes run while step 2 trains."""

    def reset(self, seed):
        self.seed = seed

    def get_reward(self):
        if self.seed > 99 and next(GRADED) >= 44:
            raise ConnectionError("the grader is down")
        return random.random()


class FirstOfThree:
    """A game in which only the first reply matters. The later turns pay by chance."""

    def reset(self, seed=None):
        self.turn = 0
        return " Move.", {}

    def step(self, action):
        self.turn += 1
        reward = float(action == "cat") if self.turn == 1 else random.gauss(0, 2)
        return "Move.", reward, self.turn == 3, False, {}


def lost(base_url):
    raise KeyError("API_KEY")


def mute(base_url, prompt):
    post(base_url, [user(prompt)])


def with_openai(base_url, prompt):
    from openai import OpenAI
    from transformers.utils import get_json_schema

    client, messages = OpenAI(base_url=base_url, api_key="unused"), [user(prompt)]
    asking = dict(model=client.models.list().data[0].id, messages=messages, tools=[get_json_schema(add)])
    with client.chat.completions.stream(**asking, stream_options={"include_usage": True}) as stream:
        whole = stream.get_final_completion()
    assert whole.choices[0].finish_reason == "tool_calls" and whole.usage.completion_tokens > 20
    messages.append(whole.choices[0].message)
    for each in whole.choices[0].message.tool_calls:
        result = add(**json.loads(each.function.arguments))
        messages.append({"role": "tool", "tool_call_id": each.id, "content": str(result)})
    (choice,) = client.chat.completions.create(**asking, stop=["STOP"], temperature=0.2).choices
    assert (choice.message.content, choice.finish_reason) == ("It is 3. ", "stop")
    return random.random()


async def with_async_openai(base_url, prompt):
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        reply = await client.chat.completions.create(model="any", messages=[user(prompt)], n=2, max_tokens=4)
    assert [choice.finish_reason for choice in reply.choices] == ["length"] * 2
    return random.random()


def with_smolagents(base_url, prompt):
    from smolagents import OpenAIServerModel, ToolCallingAgent, tool

    model = OpenAIServerModel("policy", api_base=base_url, api_key="unused")
    agent = ToolCallingAgent([tool(add)], model, max_steps=3, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "Use tools."  # its own has thousands of a tiny tokenizer's tokens
    assert agent.run(prompt) == "3" and agent.memory.steps[1].observations == "3"
    return random.random()


def leisurely(base_url, prompt):
    """It outlasts an update."""
    for _ in range(4):
        post(base_url, [user(prompt)], max_tokens=2)
        time.sleep(random.random() / 2)
    return random.random()


def in_a_pool(base_url, prompt):
    def retry():
        while True:
            try:
                post(base_url, [user(prompt)])
            except OSError:
                time.sleep(0.1)

    ThreadPoolExecutor().submit(retry).result()


class CostsOneAMove:
    """It is won by a reply of an even length."""

    def reset(self, seed=None):
        return "Move.", {}

    def step(self, action):
        return "Again.", -1, len(action) % 2 == 0, False, {}
