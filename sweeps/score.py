"""Score a file with a reward model. Under torchrun, too.

    python -m sweeps.score --model runs/reward/model --data samples.jsonl --out scores.jsonl

Each line has its row's columns, with `score`, or for a pair `chosen_score` and `rejected_score`.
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
from common.rollouts.reward_model import load_scorer, scores_of
from sweeps import rowwise
from sweeps.saved import Saved


@dataclass
class Args:
    model: str
    """A reward model: a folder, a name on the Hub, an adapter, a run directory, or RUN/checkpoints/step-N."""
    data: Sources
    """Pairs, or prompts with one response, as sweeps.generate writes them."""
    out: Path
    """The JSONL file to write."""
    max_length: int | None = None
    """Longest prompt plus response. Default: 4096, or the model's context if that is shorter."""
    columns: list[str] = field(default_factory=list)
    """Your names for our columns, as in `--columns response=output`."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    pack_tokens: int | None = None
    """Tokens in one forward pass."""


def main(args: Args) -> None:
    check_ranges(vars(args), positive="max_length pack_tokens", non_negative="")
    distributed.start()
    saved, dtype = Saved(args.model), compute_dtype(args.precision)
    require(saved.is_scorer, f"{args.model} is not a reward model. Pass one, such as the model/ that reward.py wrote.")
    limit = saved.source.max_length(args.max_length)
    sources = rowwise.load(saved.chat(), args.data, args.columns, (2, 1), limit, args.out)
    if saved.checkpoint:
        model = saved.frozen(dtype, limit, args.pack_tokens)
    else:
        model = load_scorer(saved.source, dtype, limit, args.pack_tokens)
    pad = None if saved.checkpoint else saved.source.text_config.pad_token_id

    def score(data: Rows, rows: list[int]) -> list[list[rowwise.Line]]:
        groups = [[prompt + ids for ids in responses] for prompt, responses in data.groups(rows)]
        scores = scores_of(model, groups, pad).view(len(rows), -1)
        require(scores.isfinite().all(), f"A score near {data.where(rows[0])} is non-finite. Try --precision fp32.")
        names = ("chosen_score", "rejected_score") if scores.shape[1] == 2 else ("score",)
        return [[dict(zip(names, values, strict=True))] for values in scores.tolist()]

    rowwise.write(args.out, sources, args.columns, 64, score)


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
