"""Export any checkpoint as a Hugging Face model. For a large model, run it under torchrun.

python -m sweeps.export RUN/checkpoints/step-200 OUT
"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from common import distributed
from common.failure import first_error_ends_the_job
from common.flags import parse
from common.messages import require, say
from common.model.weights.export import adapter_beside
from common.run.saved import Saved
from sweeps.lib import rowwise


@dataclass
class Args:
    checkpoint: Positional[Path]
    """A step-N folder inside a run's checkpoints/."""
    out: Positional[Path]
    """The folder to create."""
    model: str | None = None
    """Where the run's starting model is now, if it has moved."""


def main(args: Args) -> None:
    distributed.start()
    require(args.checkpoint.is_dir(), f"{args.checkpoint} is not a folder. Pass RUN/checkpoints/step-N.")
    saved = Saved(str(args.checkpoint), args.model)
    require(saved.checkpoint, f"{args.checkpoint} is no checkpoint. Pass RUN/checkpoints/step-N.")
    outputs = [args.out, adapter_beside(args.out)] if saved.config.get("lora_rank") else [args.out]
    with rowwise.claim(*outputs):
        saved.export(args.out)
    say(f"Done. The model is {args.out}")


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
