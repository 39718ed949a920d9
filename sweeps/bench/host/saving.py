"""Writing weights and checkpoints."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from common.model.weights.write import assign_files
from common.run.saving import Saver
from sweeps.bench.host.batches import as_rank_0_of
from sweeps.bench.host.measuring import Finding, seconds

_LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (12_288, 4096), (12_288, 4096), (4096, 12_288)]
_QWEN3_8B = [(151_936, 4096), *_LAYER * 36, (151_936, 4096)]


def _share_of_the_weights() -> Finding:
    shapes = {str(number): (torch.bfloat16, shape) for number, shape in enumerate(_QWEN3_8B)}
    written = Counter[int]()
    with as_rank_0_of(8):
        for file in assign_files(dict(shapes), least_share=1):
            written[file.writer] += sum(2 * math.prod(shapes[key][1]) for key in file.keys)
    most = max(written.values())
    whole = written.total()
    measured = f"{most / 1e9:.1f} of {whole / 1e9:.1f} GB at most, by the plan of its files"
    is_met = most <= 1.2 * whole / 8
    return Finding("What one of 8 ranks writes of an 8B's weights", measured, "Its share, 2.0 GB", is_met)


def _checkpoint_pause(folder: Path) -> Finding:
    saver = Saver(folder / "checkpoints", 1, ())
    state = {str(n): torch.rand(2**23) for n in range(32)}
    saver.save(0, state, {}, b"", may_go_on=True)  # the process then has its pages, as after a run's first checkpoint
    saver.wait()
    pause = seconds(lambda: saver.save(1, state, {}, b"", may_go_on=True), repeats=1)
    writing = seconds(saver.wait, repeats=1)
    copying = seconds(lambda: [tensor.clone() for tensor in state.values()], repeats=1)
    measured = (
        f"Training waits {pause:.2f} s, and writing takes {writing:.2f} s more. A plain copy takes {copying:.2f} s"
    )
    return Finding("A checkpoint of 1 GiB a rank", measured, "Only the copy", pause < 2 * copying)


def findings(folder: Path) -> Iterator[Finding]:
    yield _share_of_the_weights()
    yield _checkpoint_pause(folder)
