"""Episodes without a model: a real task, rewards and collector, over a sampler that says what it is told to."""

import asyncio
import sys
import textwrap

import tiny

import grpo
from common import distributed
from common.data import Chat, Order, load_data
from common.hub import ModelSource
from common.rollouts import Collector, Rewards, Task
from common.rollouts.sampling import Reply

ROWS = [{"prompt": "a", "number": 0}, {"prompt": "the", "number": 1}]


class Scripted:
    """`say(request)` is the text of a reply, and may be async."""

    fault, capacity = "", 99

    def __init__(self, chat, say):
        self.chat, self.say, self.requests = chat, say, []

    async def sample(self, request):
        self.requests.append(request)
        text = await said if asyncio.iscoroutine(said := self.say(request)) else said
        ids = [*self.chat.ids(text), 1][: request.limit]
        end = request.stops(ids, 0) if request.stops else None
        return Reply(ids[:end], [-0.5] * len(ids[:end]), "end" if end or ids[-1] == 1 else "length", 0)

    def pause(self):
        pass

    close = pause


class Episodes:
    """`code` is written to a file, which MINE stands for in the flags."""

    def __init__(self, model, folder, code, say, rows, flags):
        distributed.start()
        (path := folder / "mine.py").write_text(textwrap.dedent(code))
        named = {name: _with_path(value, path) for name, value in flags.items()}
        if isinstance(named.get("environment"), str):
            named["environment"] = [named["environment"]]
        data = [str(tiny.write_rows(folder / "rows.jsonl", rows))] if rows else []
        defaults = dict(data=data, batch_size=2, group_size=3, max_new_tokens=200, max_length=600, eval_size=0)
        self.args = args = grpo.Args(str(model), **defaults | named)
        self.chat = chat = Chat(ModelSource(args.model), args.chat_template)
        task = Task(chat, args)
        reading = dict(responses=0, tools=task.schemas, may_be_blank=True)
        self.data = load_data(chat, args.data, None, args.eval_size, args.max_length, [], **reading)
        order = Order(len(self.data.train), args.batch_size, args.seed, max_steps=99)
        rewards = Rewards(
            chat, task, [self.data.train, self.data.eval], order, args, failure_reward=args.failure_reward
        )
        self.sampler = Scripted(chat, say if callable(say) else lambda request: say[self.turn(request) % len(say)])
        self.collector = Collector(self.sampler, task, rewards, self.data.train, order, args)
        self.mine = next((m for m in list(sys.modules.values()) if vars(m).get("__file__") == str(path)), None)

    def turn(self, request):
        return self.context(request).count("<|turn|>assistant") - 1

    def context(self, request):
        return self.chat.decode(request.prompt, special=True)

    def step(self, step=1, rows=None):
        """Of the first rows, in their order. Step 0 is of the evaluation rows."""
        data = self.data.train if step else self.data.eval
        rows = rows or list(range(min(len(data), self.args.batch_size if step else 99)))
        return self.collector.collect(self.collector.submit(data, rows, self.args.group_size, step))


def _with_path(value, path):
    if isinstance(value, list):
        return [_with_path(item, path) for item in value]
    return value.replace("MINE", str(path)) if isinstance(value, str) else value


def prompts(rollouts):
    """For each group, the last message of each episode's prompt."""
    return [[line["prompt"][-1]["content"] for line in rollout.lines] for rollout in rollouts]
