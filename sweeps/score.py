"""Score a file with a reward model, or with any of grpo.py's rewards. Under torchrun, too.

    python -m sweeps.score --model runs/reward/model --data samples.jsonl --out scores.jsonl
    python -m sweeps.score --reward math --data samples.jsonl --out scores.jsonl

Each line has its row's columns, with `score`, or for a pair `chosen_score` and `rejected_score`. In a file from
sweeps.generate it is the sample that is scored, whatever other answers its row has.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from common import distributed
from common.data import Chat, Order, Rows
from common.data.columns import parse_columns
from common.data.readers import Row
from common.data.shapes import Example, to_example
from common.data.sources import find_source
from common.data.turns import Malformed, Text, Unusable, as_messages
from common.failure import first_error_ends_the_job
from common.flags import Sources, check_ranges, parse
from common.messages import Stop, require, say
from common.model import compute_dtype
from common.rollouts import Rewards, loop
from common.rollouts.rewards.model import load_scorer, scores_of, whole_ids
from common.rollouts.trajectory import Trajectory
from sweeps import rowwise
from sweeps.rowwise import Line
from sweeps.saved import Saved

_BATCH = 64  # rows
_ANSWERS = ("response", "chosen", "rejected")  # a sample is scored in their place


@dataclass
class Args:
    data: Sources
    """Samples from sweeps.generate, pairs, or prompts with one response."""
    out: Path
    """The JSONL file to write."""
    model: str | None = None
    """A reward model: a folder, a name on the Hub, an adapter, a run directory, or RUN/checkpoints/step-N."""
    reward: list[str] = field(default_factory=list)
    """In place of --model: one or more of `math`, FILE.py:FUNCTION, MODULE:FUNCTION and model:NAME_OR_DIR."""
    reward_weights: list[float] = field(default_factory=list)
    """One weight for each --reward. Default: 1 each."""
    reward_timeout: float = 1800.0
    """Seconds for one call of a reward function. 0 is no limit."""
    max_length: int | None = None
    """Longest prompt plus response, for --model. Default: 4096, or the model's context if that is shorter."""
    columns: list[str] = field(default_factory=list)
    """Your names for our columns, as in `--columns response=output`."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    pack_tokens: int | None = None
    """Tokens in one forward pass."""


class Item(NamedTuple):
    row: Row
    example: Example
    is_sample: bool


Score = Callable[[list[int]], list[list[Line]]]  # from indices of items to each one's lines


class Items(list[Item]):
    """Has what `Rewards` needs of `Rows`."""

    unused_columns: list[str] = []

    def columns(self, index: int) -> dict[str, Any]:
        return self[index].example.columns

    def where(self, index: int) -> str:
        return self[index].row.where


def read(row: Row, columns: dict[str, str], chat: Chat | None) -> Item:
    values, writes_calls = row.values, bool(chat and chat.writes_calls)
    if isinstance(values.get("dropped"), str) and "truncated" not in values:
        raise Unusable(values["dropped"])
    if "truncated" in values and isinstance(values.get("completion"), str):
        own = {name: value for name, value in values.items() if name not in ("completion_ids", "truncated")}
        others = {ours: theirs for ours, theirs in columns.items() if theirs != "completion" and ours not in _ANSWERS}
        example = to_example(own, 0, others | {"prompt": "prompt"}, writes_calls=writes_calls)
        example.responses = [example.columns.pop("completion")]
        return Item(row, example, is_sample=True)
    try:
        return Item(row, to_example(values, 2, columns, writes_calls=writes_calls), is_sample=False)
    except Malformed:
        if any("reject" in name.lower() for name in (*values, *columns)):
            raise
    return Item(row, to_example(values, 1, columns, writes_calls=writes_calls), is_sample=False)


def token_ids(item: Item, chat: Chat) -> list[list[int]]:
    """A sample is read as grpo.py's reward models read it: whatever it holds, and also if it is empty."""
    prompt, responses, tools = item.example.prompt, item.example.responses, item.example.tools
    if item.is_sample:
        return [whole_ids(chat, prompt, responses[0], tools)]
    encoded = chat.encode(prompt, responses, tools)
    return [encoded.prompt + ids for ids in encoded.responses]


def lines_of(scores: dict[str, list[float]]) -> list[Line]:
    """From each name's value for each response. NaN, where no reward applies, is null."""
    return [
        {
            prefix + name: None if math.isnan(value) else value
            for name, values in scores.items()
            for prefix, value in zip(("chosen_", "rejected_") if values[1:] else ("",), values, strict=True)
        }
    ]


def by_model(saved: Saved, items: Items, limit: int, args: Args) -> Score:
    dtype, chat = compute_dtype(args.precision), saved.chat()
    if saved.checkpoint:
        model, pad = saved.frozen(dtype, limit, args.pack_tokens), None
    else:
        model, pad = load_scorer(saved.source, dtype, limit, args.pack_tokens), saved.source.text_config.pad_token_id

    def score(indices: list[int]) -> list[list[Line]]:
        if not indices:
            return []
        groups = [token_ids(items[index], chat) for index in indices]
        scores = scores_of(model, groups, pad)
        require(scores.isfinite().all(), f"A score near {items.where(indices[0])} is non-finite. Try --precision fp32.")
        return [lines_of({"score": own.tolist()}) for own in scores.split(list(map(len, groups)))]

    return score


def by_rewards(items: Items, args: Args) -> Score:
    rows = cast(Rows, items)
    rewards = Rewards(None, None, [rows], Order(len(items), _BATCH, 0), args)
    rewards.load_models(compute_dtype(args.precision), args.pack_tokens)

    def trajectory(item: Item, response: Text) -> Trajectory:
        """As grpo.py would show it to a reward: a string after a string prompt, and otherwise messages."""
        prompt, values = item.example.prompt, item.row.values if item.is_sample else {}
        completion = response if isinstance(prompt, str) else as_messages(response, "assistant")
        counts = Counter(truncated=str(values.get("truncated")).lower() == "true")
        return Trajectory(prompt, completion, counts=counts, given_ids=values.get("completion_ids"))

    def score(indices: list[int]) -> list[list[Line]]:
        responses = [
            (index, trajectory(items[index], text)) for index in indices for text in items[index].example.responses
        ]
        groups = loop.run(loop.together(rewards.score(rows, index, [each], step=0) for index, each in responses))
        rewards.add_model_scores(groups, step=0)
        scores: dict[int, dict[str, list[float]]] = {index: defaultdict(list) for index in indices}
        for group in groups:
            total, by_source, *_ = rewards.totals(group)
            named = {f"score/{name}": own for name, own in by_source.items()} if len(by_source) > 1 else {}
            for name, value in ({"score": total} | named).items():
                scores[group.inputs.row][name].append(value.item())
        return list(map(lines_of, scores.values()))

    return score


def main(args: Args) -> None:
    check_ranges(vars(args), positive="max_length pack_tokens", non_negative="")
    require(args.data, "Pass --data.")
    require(bool(args.model) != bool(args.reward), "Pass either --model or --reward.")
    distributed.start()
    saved = Saved(args.model) if args.model else None
    require(not saved or saved.is_scorer, f"{args.model} is not a reward model. Pass one, such as reward.py's model/.")
    chat, limit = (saved.chat(), saved.source.max_length(args.max_length)) if saved else (None, 0)
    with rowwise.claim(args.out):
        items, rows, columns = Items(), list[tuple[Row, str]](), parse_columns(args.columns)
        for row in (row for spec in args.data for row in rowwise.as_written(find_source(spec, "any", 2), args.columns)):
            try:
                item = read(row, columns, chat)
                if chat and max(map(len, token_ids(item, chat))) > limit:
                    raise Unusable("too long")
            except Malformed as error:
                raise Stop(f"{row.where}: {error}") from None
            except Unusable as reason:
                rows.append((row, str(reason)))
            else:
                rows.append((row, ""))
                items.append(item)
        dropped = Counter(why for _, why in rows if why)
        account = "".join(f"\n  dropped {count:,}: {why}" for why, count in dropped.items())
        require(
            items, f"No usable rows in {' '.join(args.data)}.{account}\nCheck the rows, --columns and --max-length."
        )
        say(f"{len(items):,} of {len(rows):,} rows kept{account}")
        score = by_model(saved, items, limit, args) if saved else by_rewards(items, args)
        scored: Iterator[list[Line]] = rowwise.shared_out(range(len(items)), _BATCH, score)
        rowwise.write(args.out, ((row.values, [{"dropped": why}] if why else next(scored)) for row, why in rows))


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
