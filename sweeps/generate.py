"""Sample from a model, an adapter or a checkpoint, with the template that it was trained with. Under torchrun, too.

    python -m sweeps.generate --model runs/dpo/model --data prompts.jsonl --out samples.jsonl

Each line has its row's columns, with `prompt`, `completion`, `completion_ids`, and `truncated` if it was cut off.
Its `row_hash` is the same for all samples of a row.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

from common import distributed
from common.data import Chat, Rows, load_data
from common.data.formats import samples
from common.data.formats.columns import parse_columns
from common.data.formats.images import digests_in
from common.data.formats.shapes import to_example
from common.data.formats.turns import Malformed, Text, Unusable, as_messages
from common.data.readers.files import Row
from common.data.readers.sources import find_source
from common.failure import first_error_ends_the_job
from common.flags import Sources, check_ranges, parse
from common.messages import require
from common.model import compute_dtype
from common.rollouts import Sampler, Seed
from common.rollouts.rewards.answers import opens_reasoning
from common.run.saved import Saved
from sweeps.lib import rowwise
from sweeps.lib.images import ImagePaths
from sweeps.lib.rowwise import Line
from sweeps.lib.scores import ROW_HASH, hash_row, is_score_column


@dataclass
class Args:
    model: str
    """A folder, a name on the Hub, an adapter, a run directory, or RUN/checkpoints/step-N."""
    data: Sources
    """Anything that the scripts take. Of pairs and demonstrations, the prompts are used."""
    out: Path
    """The JSONL file to write."""
    temperature: float = 1.0
    """0 is greedy."""
    samples: int = 1
    """Completions for each row. Each gets a line."""
    max_new_tokens: int = 512
    max_length: int | None = None
    """Longest prompt plus --max-new-tokens. Default: enough for every prompt that the model's context has room for."""
    seed: int = 0
    columns: list[str] = field(default_factory=list)
    """Your names for our columns, as in `--columns prompt=query`."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    batch_size: int = 64
    """Rows that one rank takes at a time."""


def load_prompts(chat: Chat, spec: str, columns: list[str], max_length: int | None, new_tokens: int) -> Rows:
    """Load the prompts of a source of prompts, or else of pairs or demonstrations. Its first row says which it is."""
    first_row = next(rowwise.as_written(find_source(spec, "any", 0), columns), None)
    responses = _count_responses(first_row.values if first_row else {}, parse_columns(columns))
    data = load_data(chat, spec, None, 0, max_length, columns, responses=responses, reserve=new_tokens, trains=False)
    return data.train


def _count_responses(values: Line, columns: dict[str, str]) -> int:
    """The first number of responses with which a row is well formed: 0 for a prompt, 2 for a pair, or else 1."""
    for responses in (0, 2, 1):
        try:
            to_example(values, responses, columns)
        except Unusable:  # the row will be dropped, but it has this shape
            pass
        except Malformed:
            continue
        return responses
    return 0


def build_sampler(saved: Saved, chat: Chat, sources: list[Rows], args: Args) -> Sampler:
    max_length = max(rows.max_length for rows in sources)
    model = saved.frozen(compute_dtype(args.precision), max_length, None)
    sampler = Sampler(
        model,
        chat.stop_ids,
        temperature=args.temperature,
        samples=args.samples,
        max_new_tokens=args.max_new_tokens,
        max_prompt_tokens=max(int(rows.lengths[:, 0].max()) for rows in sources),
        prompts=args.batch_size,
    )
    sampler.refresh(model)
    return sampler


def main(args: Args) -> None:
    check_ranges(vars(args), positive="samples max_new_tokens max_length batch_size", non_negative="temperature seed")
    require(args.data, "Pass --data.")
    distributed.start()
    saved = Saved(args.model)
    require(not saved.is_scorer, f"{args.model} is a reward model, which writes no text. Use sweeps.score.")
    chat = saved.chat()
    context = saved.source.max_length(args.max_length, default=2**31)
    require(
        context > args.max_new_tokens, f"--max-new-tokens leaves no room for a prompt in {context} tokens. Lower it."
    )
    with rowwise.claim(args.out):
        sources = [load_prompts(chat, spec, args.columns, args.max_length, args.max_new_tokens) for spec in args.data]
        sampler = build_sampler(saved, chat, sources, args)
        by_source = [sample_source(sampler, chat, rows, index, args) for index, rows in enumerate(sources)]
        rowwise.write(args.out, chain.from_iterable(by_source))


def sample_source(
    sampler: Sampler, chat: Chat, data: Rows, source_index: int, args: Args
) -> Iterator[tuple[Line, list[Line]]]:
    """Yield every row of one source, with its samples or the reason why it has none."""

    def sample_rows(rows: list[int]) -> list[list[Line]]:
        if not rows:
            return []
        seeds: list[list[Seed]] = [[(args.seed, source_index, row, n) for n in range(args.samples)] for row in rows]
        groups = sampler.generate([group.prompt for group in data.groups(rows)], seeds)
        return [
            [_sample_line(chat, data, row, ids, stop) for ids, _, stop in group]
            for row, group in zip(rows, groups, strict=True)
        ]

    sampled = rowwise.map_over_ranks(range(len(data)), args.batch_size, sample_rows)
    columns = parse_columns(args.columns)
    image_paths = ImagePaths(args.out, columns)
    for row, why_dropped in zip(rowwise.as_written(data.sources[0], args.columns), data.why_dropped(), strict=True):
        if why_dropped:
            yield image_paths.row(row), [{"dropped": why_dropped}]
            continue
        lines = next(sampled)
        prompt = lines[0]["prompt"]
        values = _without_earlier_scores(row.values) if samples.is_sample(row.values, columns) else row.values
        # A later round keeps the first round's hash. A path means an image only beside its file, so digests count too.
        identity = {} if ROW_HASH in values else {ROW_HASH: hash_row(values, *digests_in(prompt))}
        if digests_in(prompt):
            values = _with_prompt_and_images(row._replace(values=values), columns, image_paths)
        if digests_in(prompt) or _prompt_when_read_back(row.values, columns) == prompt:  # `values` has the prompt
            lines = [{name: value for name, value in line.items() if name != "prompt"} for line in lines]
        yield values, [line | identity for line in lines]


def _with_prompt_and_images(row: Row, columns: dict[str, str], image_paths: ImagePaths) -> Line:
    """The row's columns, with its prompt under "prompt" and all of the prompt's images under "images"."""
    example = to_example(row.values, _count_responses(row.values, columns), columns)
    values = image_paths.row(row)
    values.pop(example.image_column, None)
    return values | image_paths.prompt(example, row)


def _without_earlier_scores(values: Line) -> Line:
    """A scored sample's columns, renamed so that its scores are not taken for those of a new sample."""
    return {f"original_{name}" if is_score_column(name) else name: value for name, value in values.items()}


def _sample_line(chat: Chat, data: Rows, row: int, ids: list[int], stop: str) -> Line:
    """The new columns for one sample of a row."""
    completion = chat.decode(ids[:-1] if stop == "end" else ids)
    line = {"prompt": data.prompt(row), "completion": completion, "truncated": stop == "length", "completion_ids": ids}
    last_turn = as_messages(data.prompt(row), "user")[-1]
    prefill = last_turn["content"] if last_turn["role"] == "assistant" else ""
    rendered_prompt = chat.decode(data.groups([row])[0].prompt, special=True)
    if opens_reasoning(rendered_prompt, prefill):
        line["starts_in_reasoning"] = True
    return line


def _prompt_when_read_back(values: Line, columns: dict[str, str]) -> Text | None:
    """The prompt that the scripts would read from a sample's line, if the line kept this row's `prompt` column."""
    if "prompt" in values and "prompt" not in columns:
        with suppress(Malformed, Unusable):
            return to_example(values | {"completion": "", "truncated": False}, 0, columns).prompt
    return None


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
