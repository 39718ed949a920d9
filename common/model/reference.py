"""Reference log-probs, computed once before training, so that no second model stays in memory."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import distributed, memory
from common.data import Rows
from common.files import cache_dir, code_digest, digest, writing
from common.kernels.cpu import native
from common.messages import Stop, require, warn
from common.model.accumulation import frozen_weights
from common.model.model import Model

_ACTIVATION_BYTES = 128  # for each token and hidden feature: ample for one layer without gradients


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
    key, folder = digest(model.source.fingerprint, model.describe(), hardware, threads, software), None
    with suppress(Stop):
        folder = cache_dir("reference") / key
    can_write = distributed.rank() == 0

    content, width = (rows.fingerprint, rows.columns_fingerprint), rows.lengths.shape[1] - 1  # the ids, and the masks
    table = torch.full((len(rows), width), torch.nan)
    tokens = max(model.pack_tokens, int(rows.lengths.sum(1).max(initial=0)) // model.sharing)
    model.keep_gathered_if_roomy(_ACTIVATION_BYTES * tokens * model.config.hidden_size)
    with frozen_weights(model):
        for batch in tqdm(batches, "reference", unit=" batches", delay=2, leave=False, disable=distributed.rank() > 0):
            groups = rows.groups(batch)
            layout = [[piece.index for piece in pack] for pack in model.plan(groups)]
            name = digest(content, batch, layout)
            cached = distributed.gather(_read(folder / name) if folder and distributed.rank() == 0 else None)[0]
            if cached is None:
                seq_logp = torch.zeros(len(batch), width, device=device)
                for pack in model.packs(groups):
                    seq_logp[pack.groups] = model(pack).sum(-1).view(-1, width)
                cached = distributed.sum_over_ranks(seq_logp).numpy()
                if can_write and not (can_write := bool(folder and _write(folder / name, cached.tobytes()))):
                    warn("The cache cannot be written, so the reference's log-probs are not kept. See PLAINTUNE_CACHE.")
            known = table[batch]  # of a row that a mixture repeats
            table[batch] = torch.where(known.isnan(), torch.tensor(cached).view(-1, width), known)
    return table


def _write(path: Path, values: bytes) -> bool:
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with writing(path) as partial:
            partial.write_bytes(digest(path.name, values).encode() + values)
        return True
    return False


def _read(path: Path) -> np.ndarray | None:
    """None unless every byte is as it was written."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == digest(path.name, content[32:]).encode():
            return np.frombuffer(content[32:], np.float32)
    return None
