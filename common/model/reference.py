"""Reference log-probs, computed once before training, so that no second model stays in memory."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import distributed, memory
from common.data import Rows
from common.files import cache_dir, code_digest, digest, writing
from common.kernels.cpu import native
from common.messages import require
from common.model.model import Model


@memory.phase("the reference pass")
@torch.no_grad()
def reference_logps(model: Model, rows: Rows, batches: list[list[int]]) -> Tensor:
    """Each response's summed log-prob under `model` as it is now, (rows, responses). Rows in no batch get NaN.

    The batches are packed just as training will pack them, because bf16 rounding depends on the pack. Each batch is
    cached under a hash of all that its result depends on.
    """
    import transformers

    require(
        model.stage != "training",
        "reference_logps needs the weights that the model was loaded with. Call it before `run.begin`.",
    )
    device = distributed.device()
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    threads = torch.get_num_threads() if device.type == "cpu" else None
    build = getattr(native.library(model.dtype), "fingerprint", None) if device.type == "cpu" else None
    software = torch.__version__, transformers.__version__, code_digest(), build
    folder = cache_dir("reference") / digest(model.source.fingerprint, model.describe(), hardware, threads, software)
    folder.mkdir(exist_ok=True)

    width = rows.lengths.shape[1] - 1
    table = torch.full((len(rows), width), torch.nan)
    for batch in tqdm(batches, "reference", unit=" batches", delay=2, leave=False, disable=distributed.rank() > 0):
        groups = rows.groups(batch)
        layout = [[piece.index for piece in pack] for pack in model.plan(groups)]
        path = folder / f"{digest(groups, layout)}.npy"
        cached = distributed.gather(_read(path, (len(batch), width)) if distributed.rank() == 0 else None)[0]
        if cached is None:
            seq_logp = torch.zeros(len(batch), width, device=device)
            for pack in model.packs(groups):
                seq_logp[pack.groups] = model(pack).sum(-1).view(-1, width)
            cached = distributed.sum_over_ranks(seq_logp).numpy()
            if distributed.rank() == 0:
                with writing(path) as partial, partial.open("wb") as file:
                    np.save(file, cached)
        table[batch] = torch.from_numpy(cached)
    return table


def _read(path: Path, shape: tuple[int, int]) -> np.ndarray | None:
    try:
        values = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None
    return values if (values.shape, values.dtype) == (shape, np.float32) else None
