"""Export any checkpoint as a Hugging Face model. For a large model, run it under torchrun.

python -m sweeps.export RUN/checkpoints/step-200 OUT
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard
from tyro.conf import Positional

from common import distributed, records
from common.data.chat import Chat
from common.failure import first_error_ends_the_job
from common.flags import parse
from common.hub import ModelSource
from common.messages import require, say, warn
from common.model import Model
from common.model.export import export_model
from common.model.weights import load_weights
from common.run import checkpoint, directory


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
    require(not args.out.exists(), f"{args.out} exists already. Choose a new folder.")
    config = records.read_config(folder := args.checkpoint.resolve().parent.parent)
    problem = checkpoint.damage(args.checkpoint)
    require(not problem, f"{args.checkpoint} is damaged ({problem}). Export an earlier checkpoint.")
    source = ModelSource(args.model or config["model"])
    require(
        source.fingerprint == config["inputs"]["model"],
        f"{source.name} is not the model that this run started from. Pass that one as --model.",
    )
    model = Model(
        source,
        torch.bfloat16 if config["kernels"]["precision"] == "bf16" else torch.float32,
        max_length=source.max_length(config.get("max_length")),
        head="score" if config["kernels"]["head"] == "score" else "lm",
        lora_rank=config.get("lora_rank", 0),
        lora_alpha=config.get("lora_alpha"),
        lora_experts=config.get("lora_experts", False),
        freeze_router=config.get("freeze_router", False),
    )
    template = str(folder / directory.TEMPLATE) if (folder / directory.TEMPLATE).is_file() else "none"
    if "chat-scoring" not in config and (template := config.get("chat_template", "auto")) not in ("auto", "none"):
        warn(
            f"This run kept no copy of its template, so {template} is exported as it is now. Check that it is the same."
        )
    chat = Chat(source, template, config.get("template_args", "{}"), config.get("chat-scoring", model.kind == "score"))
    mesh = distributed.device_mesh()
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    load_weights(model)
    checkpoint.restore(args.checkpoint, model)
    export_model(model, chat, args.out)
    say(f"Done. The model is {args.out}")


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
