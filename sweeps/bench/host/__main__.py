"""Would the host keep a GPU waiting? Times and counts its work at real token counts and depths. It needs no GPU.

    python -m sweeps.bench.host

The GPU's side is arithmetic, at 400 TFLOP/s. Run nothing else meanwhile. It exits with 0 whatever it finds.
"""

import io
import os
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from common import distributed
from common.flags import parse
from common.messages import say
from sweeps.bench import flops
from sweeps.bench.host import batches, layers, sampling, saving, sharing, steps, text
from sweeps.lib.command import errors_exit_with_2

PARTS = {
    "batches": batches,
    "sharing": sharing,
    "steps": steps,
    "layers": layers,
    "sampling": sampling,
    "text": text,
    "saving": saving,
}


@dataclass
class Args:
    parts: list[Literal["batches", "sharing", "steps", "layers", "sampling", "text", "saving"]] = field(
        default_factory=list
    )
    """Default: all."""


def main(args: Args) -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)  # as under torchrun
    distributed.start()
    say(f"On {flops.hardware()}.\n\n| Where | Measured | Target | Met |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLAINTUNE_CACHE"] = scratch
        for name in args.parts or PARTS:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                findings = list(PARTS[name].findings(Path(scratch)))
            for where, measured, target, is_met in findings:
                say(f"| {where} | {measured} | {target} | {'yes' if is_met else '**no**'} |")


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
