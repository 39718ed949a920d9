"""Sample from a model, an adapter or a checkpoint, with the template that it was trained with. Under torchrun, too.

    python -m sweeps.generate --model runs/dpo/model --data prompts.jsonl --out samples.jsonl

Each line has its row's columns, with `prompt`, `completion`, and `truncated` if it ran into --max-new-tokens.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from common import distributed
from common.data import Rows
from common.failure import first_error_ends_the_job
from common.flags import Sources, check_ranges, parse
from common.messages import require
from common.model import compute_dtype
from common.rollouts import Sampler, Seed
from sweeps import rowwise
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


def main(args: Args) -> None:
    check_ranges(vars(args), positive="samples max_new_tokens max_length batch_size", non_negative="temperature seed")
    distributed.start()
    saved = Saved(args.model)
    require(not saved.is_scorer, f"{args.model} is a reward model, which writes no text. Use sweeps.score.")
    chat, limit = saved.chat(), saved.source.max_length(args.max_length)
    room = limit - args.max_new_tokens
    require(room > 0, f"--max-new-tokens leaves no room for a prompt in {limit} tokens. Lower it.")
    sources = rowwise.load(chat, args.data, args.columns, (0, 2, 1), room, args.out)
    model = saved.frozen(compute_dtype(args.precision), limit, None)
    longest = max(int(rows.lengths[:, 0].max()) for rows in sources)
    sizes = {"max_new_tokens": args.max_new_tokens, "max_prompt_tokens": longest, "prompts": args.batch_size}
    sampler = Sampler(model, chat.stop_ids, temperature=args.temperature, samples=args.samples, **sizes)
    sampler.refresh(model)

    def sample(data: Rows, rows: list[int]) -> list[list[rowwise.Line]]:
        seeds: list[list[Seed]] = [
            [(args.seed, sources.index(data), row, n) for n in range(args.samples)] for row in rows
        ]
        lines = []
        for row, group in zip(
            rows, sampler.generate([group.prompt for group in data.groups(rows)], seeds), strict=True
        ):
            texts = [(chat.decode(ids[:-1] if stop == "end" else ids), stop == "length") for ids, _, stop in group]
            lines.append([{"prompt": data.prompt(row), "completion": text, "truncated": cut} for text, cut in texts])
        return lines

    rowwise.write(args.out, sources, args.columns, args.batch_size, sample)


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
