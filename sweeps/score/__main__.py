"""Score a file with a reward model, or with any of grpo.py's rewards. Under torchrun, too.

    python -m sweeps.score --model runs/reward/model --data samples.jsonl --out scores.jsonl
    python -m sweeps.score --reward math --data samples.jsonl --out scores.jsonl

Each line has its row's columns, with `score`, or for a pair `chosen_score` and `rejected_score`. In a file from
sweeps.generate it is the sample that is scored, whatever other answers its row has. The command ends with the mean
score and its interval, and with pass@k where the scores say what passes.
"""

import math
import os
import pickle
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, cast

from common import distributed
from common.data import Chat, Order, Rows
from common.data.formats import samples
from common.data.formats.columns import parse_columns
from common.data.formats.masks import ignored
from common.data.formats.meanings import Meanings
from common.data.formats.shapes import Example, to_example
from common.data.formats.turns import Malformed, Text, Unusable, as_messages
from common.data.readers.files import Row
from common.data.readers.sources import find_source
from common.data.readers.values import column_key
from common.failure import first_error_ends_the_job
from common.flags import EpisodeFlags, Sources, check_ranges, parse
from common.hub import ReadsNoImages
from common.messages import Stop, require, say
from common.model import compute_dtype
from common.rollouts import Rewards, loop
from common.rollouts.rewards.model import load_scorer, scores_of, whole_ids
from common.rollouts.trajectory import Trajectory
from common.run.saved import Saved, export_checkpoints
from sweeps.lib import rowwise
from sweeps.lib.images import ImagePaths
from sweeps.lib.rowwise import Line
from sweeps.lib.scores import TASK_SCORE, prompt_key
from sweeps.score.summary import Summary

_BATCH_ROWS = 64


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
    pass_reward: float | None = None
    """The task reward, or else the score, at which a sample passes. Default: 1, if that reward is always 0 or 1."""
    reward_timeout: float = 1800.0
    """Seconds for one call of a reward function. 0 is no limit."""
    max_length: int | None = None
    """Longest prompt plus response, for --model. Default: the model's context."""
    columns: list[str] = field(default_factory=list)
    """Your names for our columns, as in `--columns response=output`."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    pack_tokens: int | None = None
    """Tokens in one forward pass."""


class Item(NamedTuple):
    """A row that can be scored."""

    row: Row
    example: Example
    is_sample: bool  # whether sweeps.generate wrote it


class Scored(NamedTuple):
    """An item's scores. Each list has one for each of its responses, and NaN where no reward applies."""

    by_column: dict[str, list[float]]  # the total is "score"
    task_rewards: list[float] | None = None  # None if no reward is known to say whether a task is solved


Scorer = Callable[[list[int]], list[Scored]]  # from the indices of items


class Items:
    """A list of items, kept in a temporary `file` so that memory does not grow with it.

    It has the attributes of `Rows` that `Rewards` uses.
    """

    unused_columns: list[str] = []

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q", [0])
        self.has_images = False

    def append(self, item: Item) -> None:
        self.has_images |= bool(item.example.images)
        self._file.seek(self._offsets[-1])
        pickle.dump(item, self._file)
        self._offsets.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        start, end = self._offsets[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def columns(self, index: int) -> dict[str, Any]:
        return self[index].example.columns

    def where(self, index: int) -> str:
        return self[index].row.where


def read_item(row: Row, columns: dict[str, str], chat: Chat | None) -> Item:
    """Read a row as a sample, or else as a pair, or else as a prompt with one response."""
    writes_calls = bool(chat and chat.writes_calls)
    if samples.is_sample(row.values, columns):  # a sample is scored even if it is empty or cut off
        values = {name: value for name, value in row.values.items() if name != "completion_ids"}
        example = to_example(values, 0, columns, writes_calls=writes_calls)
        example.responses = [example.columns.pop("completion")]
        del example.columns["truncated"]
        return Item(row, example, is_sample=True)
    try:
        return Item(row, to_example(row.values, 2, columns, writes_calls=writes_calls), is_sample=False)
    except Malformed:
        is_meant_as_pair = any("reject" in name.lower() for name in (*row.values, *columns))
        if is_meant_as_pair:
            raise
    return Item(row, to_example(row.values, 1, columns, writes_calls=writes_calls), is_sample=False)


def token_ids(item: Item, chat: Chat) -> list[list[int]]:
    """The ids of the prompt with each response.

    A sample is encoded as for grpo.py's reward models: whatever it holds, and even if it is empty.
    """
    prompt, responses, tools = item.example.prompt, item.example.responses, item.example.tools
    chat = chat.with_arguments(item.example.template_args)
    if item.is_sample:
        return [whole_ids(chat, prompt, responses[0], tools)]
    encoded = chat.encode(prompt, responses, tools)
    return [encoded.prompt + ids for ids in encoded.responses]


def score_line(scores: dict[str, list[float]]) -> Line:
    """A row's new columns, from each score's value for each response. NaN, where no reward applies, becomes null."""
    line = {}
    for name, values in scores.items():
        prefixes = ["chosen_", "rejected_"] if len(values) > 1 else [""]
        for prefix, value in zip(prefixes, values, strict=True):
            line[prefix + name] = None if math.isnan(value) else value
    return line


def model_scorer(saved: Saved, items: Items, max_length: int, args: Args) -> Scorer:
    dtype = compute_dtype(args.precision)
    chat = saved.chat()
    if saved.checkpoint:
        model = saved.frozen(dtype, max_length, args.pack_tokens)
        pad_id = None
    else:
        model = load_scorer(saved.source, dtype, max_length, args.pack_tokens)
        pad_id = saved.source.text_config.pad_token_id

    def score(indices: list[int]) -> list[Scored]:
        if not indices:
            return []
        batch = [items[index] for index in indices]  # which holds their images
        groups = [token_ids(item, chat) for item in batch]
        scores = scores_of(model, groups, pad_id)
        require(scores.isfinite().all(), f"A score near {items.where(indices[0])} is non-finite. Try --precision fp32.")
        by_row = scores.split([len(group) for group in groups])
        return [Scored({"score": row_scores.tolist()}) for row_scores in by_row]

    return score


def as_trajectory(item: Item, response: Text) -> Trajectory:
    """A response as grpo.py would show it to a reward: a string after a string prompt, and otherwise messages."""
    prompt = item.example.prompt
    completion = response if isinstance(prompt, str) else as_messages(response, "assistant")
    sample = item.row.values if item.is_sample else {}
    return Trajectory(
        prompt,
        completion,
        counts=Counter(truncated=item.is_sample and samples.is_cut_off(sample)),
        given_ids=sample.get("completion_ids"),
        starts_in_reasoning=bool(sample.get("starts_in_reasoning")),
    )


def reward_scorer(items: Items, args: Args) -> Scorer:
    rows = cast(Rows, items)
    reward_flags = cast(EpisodeFlags, args)  # `args` has the three flags that rewards read
    rewards = Rewards(None, None, [rows], Order(len(items), _BATCH_ROWS, 0), reward_flags)
    rewards.load_models(compute_dtype(args.precision), args.pack_tokens)

    def score(indices: list[int]) -> list[Scored]:
        batch = {index: items[index] for index in indices}  # which holds their images
        responses = []
        for index, item in batch.items():
            for response in item.example.responses:
                responses.append((index, as_trajectory(item, response)))
        scoring = (rewards.score(rows, index, [trajectory], step=0) for index, trajectory in responses)
        groups = loop.run(loop.together(scoring))  # one group for each response
        rewards.add_model_scores(groups, step=0)

        by_row: dict[int, dict[str, list[float]]] = {index: defaultdict(list) for index in indices}
        task_rewards: dict[int, list[float]] = defaultdict(list)
        for group in groups:
            totals = rewards.totals(group)
            row_scores = by_row[group.inputs.row]
            row_scores["score"].append(totals.total.item())
            if len(totals.by_source) > 1:
                for name, value in totals.by_source.items():
                    row_scores[f"score/{name}"].append(value.item())
            if totals.has_task_reward:
                task_reward = totals.task.item()
                task_rewards[group.inputs.row].append(task_reward)
                if len(args.reward) > 1 or args.reward_weights:  # then it differs from the total
                    row_scores[TASK_SCORE].append(task_reward)
        return [Scored(by_row[index], task_rewards.get(index)) for index in indices]

    return score


def read_source(spec: str, items: Items, chat: Chat | None, max_length: int, args: Args) -> list[str]:
    """Add a source's usable rows to `items`. Returns for every row why it was dropped, or "" if it was kept."""
    columns = parse_columns(args.columns)
    meanings = Meanings()
    drop_reasons = []
    for number, row in enumerate(rows_of(spec, args)):
        try:
            if not samples.is_sample(row.values, columns):
                meanings.note_verdict(row.values, number)
            item = read_item(row, columns, chat)
            item.example.read_images(row.locate)
            meanings.note(item.example.meanings, number)
            if chat and max(map(len, token_ids(item, chat))) > max_length:
                raise Unusable("too long")
        except (Malformed, ReadsNoImages) as error:
            raise Stop(f"{row.where}: {error}") from None
        except Unusable as reason:
            drop_reasons.append(str(reason))
        else:
            drop_reasons.append("")
            items.append(item)
    for name, (number, message) in meanings.ambiguities().items():
        if column_key(name) not in (*columns.values(), *ignored(columns)):
            ambiguous_row = next(islice(rows_of(spec, args), number, None))
            raise Stop(f"{ambiguous_row.where}: {message}")
    return drop_reasons


def rows_of(spec: str, args: Args) -> Iterator[Row]:
    return rowwise.as_written(find_source(spec, "any", 2), args.columns)


def report_kept_rows(kept: int, drop_reasons: list[str], args: Args) -> None:
    """Say how many rows were dropped and why, and stop if none is left."""
    counts = Counter(reason for reason in drop_reasons if reason)
    dropped = "".join(f"\n  dropped {count:,}: {reason}" for reason, count in counts.items())
    require(kept, f"No usable rows in {' '.join(args.data)}.{dropped}\nCheck the rows, --columns and --max-length.")
    say(f"{kept:,} of {len(drop_reasons):,} rows kept{dropped}")


def rows_with_scores(
    scored: Iterator[Scored], items: Items, drop_reasons: list[str], summary: Summary, args: Args
) -> Iterator[tuple[Line, list[Line]]]:
    """Read the data again, and yield every row with its scores, which `summary` gets too, or why it has none."""
    rows = (row for spec in args.data for row in rows_of(spec, args))
    numbered = enumerate(scored)
    image_paths = ImagePaths(args.out, parse_columns(args.columns))
    for row, reason in zip(rows, drop_reasons, strict=True):
        if reason:
            yield image_paths.row(row), [{"dropped": reason}]
            continue
        index, scores = next(numbered)
        key = prompt_key(row.values | {"prompt": items[index].example.prompt})
        summary.add(key, scores.by_column["score"], scores.task_rewards)
        yield image_paths.row(row), [score_line(scores.by_column)]


def main(args: Args) -> None:
    check_ranges(vars(args), positive="max_length pack_tokens", non_negative="")
    require(args.data, "Pass --data.")
    require(bool(args.model) != bool(args.reward), "Pass either --model or --reward.")
    require(math.isfinite(args.pass_reward or 0), "--pass-reward must be a finite number.")
    distributed.start()
    export_checkpoints(*args.reward)
    saved = Saved(args.model) if args.model else None
    require(not saved or saved.is_scorer, f"{args.model} is not a reward model. Pass one, such as reward.py's model/.")
    chat = saved.chat() if saved else None
    max_length = saved.source.max_length(args.max_length, default=2**31) if saved else 0
    with rowwise.claim(args.out), tempfile.TemporaryFile(buffering=0) as file:
        items = Items(file)
        drop_reasons = []
        for spec in args.data:
            drop_reasons += read_source(spec, items, chat, max_length, args)
        report_kept_rows(len(items), drop_reasons, args)
        scorer = model_scorer(saved, items, max_length, args) if saved else reward_scorer(items, args)
        scored = rowwise.map_over_ranks(range(len(items)), _BATCH_ROWS, scorer)
        summary = Summary(args.pass_reward)
        rowwise.write(args.out, rows_with_scores(scored, items, drop_reasons, summary, args))
    say("\n".join(summary.lines()))


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
