"""Export any checkpoint as a Hugging Face model. For a large model, run it under torchrun.

python -m sweeps.export RUN/checkpoints/step-200 OUT
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard
from tyro.conf import Positional

from common import distributed
from common.failure import first_error_ends_the_job
from common.flags import parse
from common.messages import require, say
from common.model.parallel import parallel
from common.model.weights.export import adapter_beside, export_model
from common.run import checkpoint
from common.run.results import export_note
from sweeps.lib import rowwise
from sweeps.lib.saved import Saved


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
    dtype = torch.bfloat16 if saved.config["kernels"]["precision"] == "bf16" else torch.float32
    model = saved.build(dtype, saved.source.max_length(saved.config.get("max_length")))
    chat = saved.chat()
    outputs = [args.out, adapter_beside(args.out)] if model.lora else [args.out]
    with rowwise.claim(*outputs):
        mesh = distributed.device_mesh()
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh, shard_placement_fn=parallel.even_cut(model, mesh))
        note = export_note(saved.config, saved.source, {"step": checkpoint.step_of(args.checkpoint)})
        export_model(saved.fill(model), chat, args.out, note)
    say(f"Done. The model is {args.out}")


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
