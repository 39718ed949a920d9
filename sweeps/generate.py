"""Sample from a model, an adapter or a checkpoint, with the template that it was trained with. Under torchrun, too.

    python -m sweeps.generate --model runs/dpo/model --data prompts.jsonl --out samples.jsonl

Each line has its row's columns, with `prompt`, `completion`, `completion_ids`, and `truncated` if it was cut off.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

from common import distributed
from common.data import Chat, Rows, load_data
from common.data.columns import parse_columns
from common.data.shapes import to_example
from common.data.sources import find_source
from common.data.turns import Malformed, Unusable
from common.failure import first_error_ends_the_job
from common.flags import Sources, check_ranges, parse
from common.messages import require
from common.model import compute_dtype
from common.rollouts import Sampler, Seed
from sweeps import rowwise
from sweeps.rowwise import Line
from sweeps.saved import Saved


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
    """Longest prompt plus --max-new-tokens. Default: 4096, or the model's context if that is shorter."""
    seed: int = 0
    columns: list[str] = field(default_factory=list)
    """Your names for our columns, as in `--columns prompt=query`."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    batch_size: int = 64
    """Rows that one rank takes at a time."""


def load_prompts(chat: Chat, spec: str, columns: list[str], limit: int) -> Rows:
    """Of rows that are prompts, or else pairs or demonstrations. The first row decides."""
    first = next(rowwise.as_written(find_source(spec, "any", 0), columns), None)

    def fits(responses: int) -> bool:
        try:
            with suppress(Unusable):
                to_example(first.values if first else {}, responses, parse_columns(columns))
        except Malformed:
            return False
        return True

    responses = next(filter(fits, (0, 2, 1)), 0)
    return load_data(chat, spec, None, 0, limit, columns, responses=responses, trains=False).train


def main(args: Args) -> None:
    check_ranges(vars(args), positive="samples max_new_tokens max_length batch_size", non_negative="temperature seed")
    require(args.data, "Pass --data.")
    distributed.start()
    saved = Saved(args.model)
    require(not saved.is_scorer, f"{args.model} is a reward model, which writes no text. Use sweeps.score.")
    chat, limit = saved.chat(), saved.source.max_length(args.max_length)
    room = limit - args.max_new_tokens
    require(room > 0, f"--max-new-tokens leaves no room for a prompt in {limit} tokens. Lower it.")
    with rowwise.claim(args.out):
        sources = [load_prompts(chat, spec, args.columns, room) for spec in args.data]
        model = saved.frozen(compute_dtype(args.precision), limit, None)
        longest = max(int(rows.lengths[:, 0].max()) for rows in sources)
        sizes = {"max_new_tokens": args.max_new_tokens, "max_prompt_tokens": longest, "prompts": args.batch_size}
        sampler = Sampler(model, chat.stop_ids, temperature=args.temperature, samples=args.samples, **sizes)
        sampler.refresh(model)
        rowwise.write(args.out, chain(*(sampled(sampler, chat, rows, at, args) for at, rows in enumerate(sources))))


def sampled(sampler: Sampler, chat: Chat, data: Rows, source: int, args: Args) -> Iterator[tuple[Line, list[Line]]]:
    """Every row of one source, with its samples or the reason why it has none."""

    def line(row: int, ids: list[int], stop: str) -> Line:
        text = chat.decode(ids[:-1] if stop == "end" else ids)
        return {"prompt": data.prompt(row), "completion": text, "truncated": stop == "length", "completion_ids": ids}

    def sample(rows: list[int]) -> list[list[Line]]:
        seeds: list[list[Seed]] = [[(args.seed, source, row, n) for n in range(args.samples)] for row in rows]
        groups = sampler.generate([group.prompt for group in data.groups(rows)], seeds) if rows else []
        return [[line(row, ids, stop) for ids, _, stop in group] for row, group in zip(rows, groups, strict=True)]

    found = rowwise.shared_out(range(len(data)), args.batch_size, sample)
    is_renamed = "prompt" in parse_columns(args.columns)
    for row, why in zip(rowwise.as_written(data.sources[0], args.columns), data.why_dropped(), strict=True):
        lines = [{"dropped": why}] if why else next(found)
        if "prompt" in row.values and not is_renamed:  # it stays as it was written
            lines = [{name: value for name, value in each.items() if name != "prompt"} for each in lines]
        yield row.values, lines


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
