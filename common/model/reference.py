"""Reference log-probs, computed once before training, so that no second model stays in memory."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import distributed, memory
from common.data import Group, Rows
from common.files import cache_dir, code_digest, digest, library_versions, writing
from common.kernels import hardware
from common.messages import Stop, require, warn
from common.model.model import Model
from common.model.packs.sizing import Demand
from common.model.parallel.accumulation import frozen_weights
from common.records import Workload

_ACTIVATION_BYTES = 128  # per token and per hidden feature: ample for one layer without gradients
_CHECKSUM_BYTES = 32  # at the start of each file in the cache


@memory.phase("the reference pass")
@torch.no_grad()
def reference_logps(model: Model, rows: Rows, batches: list[list[int]]) -> Tensor:
    """Each response's summed log-prob under `model` as it is now, (rows, responses). Rows in no batch get NaN.

    Each batch is a list of indices into `rows`. The batches are packed just as training will pack them, because bf16
    rounding depends on the pack. Each batch is cached under a hash of all that its result depends on.
    """
    require(
        model.stage != "training",
        "reference_logps needs the weights that the model was loaded with. Call it before `run.begin`.",
    )
    cache = _Cache(model)
    rows_key = rows.fingerprint, rows.columns_fingerprint  # the first covers the ids, the second the masks
    responses_per_row = rows.lengths.shape[1] - 1
    table = torch.full((len(rows), responses_per_row), torch.nan)

    if len(rows):
        model.size_packs(Demand.of_stored(rows, Workload(len(rows), responses_per_row)))
    model.keep_gathered_if_roomy(_activation_bytes(model, rows))
    with frozen_weights(model):
        for batch in tqdm(batches, "reference", unit=" batches", delay=2, leave=False, disable=distributed.rank() > 0):
            groups = rows.groups(batch)
            group_indices_by_pack = [[piece.index for piece in pack] for pack in model.plan(groups)]
            batch_key = digest(rows_key, batch, group_indices_by_pack)
            seq_logp = cache.read(batch_key)
            if seq_logp is None:
                seq_logp = _compute_batch(model, groups, responses_per_row)
                cache.write(batch_key, seq_logp)
            # Fill in only the rows that are still NaN: a mixture of data sets may repeat a row of an earlier batch.
            earlier_logp = table[batch]
            new_logp = torch.tensor(seq_logp).view(-1, responses_per_row)
            table[batch] = torch.where(earlier_logp.isnan(), new_logp, earlier_logp)
    return table


def _activation_bytes(model: Model, rows: Rows) -> int:
    """The memory that one rank's largest forward pass needs. A pack may pass its size by a row at most."""
    largest_row = int(rows.lengths.sum(1).max(initial=0))
    tokens = model.pack_tokens + largest_row // model.ranks_per_pack
    return _ACTIVATION_BYTES * tokens * model.config.hidden_size


def _compute_batch(model: Model, groups: list[Group], responses_per_row: int) -> np.ndarray:
    """The summed log-probs of one batch, (groups, responses), on every rank."""
    seq_logp = torch.zeros(len(groups), responses_per_row, device=distributed.device())
    for pack in model.packs(groups):
        seq_logp[pack.groups] = model(pack).sum(-1).view(-1, responses_per_row)
    # Each group is filled in on one rank and is zero on the others, so the sum collects them all.
    return distributed.sum_over_ranks(seq_logp).numpy()


class _Cache:
    """One model's log-probs on disk, in a file for each batch. Only rank 0 touches the files."""

    def __init__(self, model: Model) -> None:
        processor, threads, kernel_build = hardware.identity(distributed.device(), model.dtype)
        software = torch.__version__, library_versions(), code_digest(), kernel_build
        key = digest(model.source.fingerprint, model.describe(), processor, threads, software)
        self._folder: Path | None = None
        with suppress(Stop):  # the run can do without a cache, and `write` warns of that
            self._folder = cache_dir("reference") / key
        self._should_write = distributed.rank() == 0

    def read(self, name: str) -> np.ndarray | None:
        """A batch's log-probs, flattened, or None if they are not cached. Every rank must call this."""
        return distributed.from_rank_0(lambda: _read(self._folder / name) if self._folder else None)

    def write(self, name: str, seq_logp: np.ndarray) -> None:
        """Store a batch's log-probs. The first failure gives a warning, and ends all writing."""
        if not self._should_write:
            return
        if self._folder is None or not _write(self._folder / name, seq_logp.tobytes()):
            self._should_write = False
            warn("The cache cannot be written, so the reference's log-probs are not kept. See PLAINTUNE_CACHE.")


def _checksum(path: Path, values: bytes) -> bytes:
    return digest(path.name, values).encode()


def _write(path: Path, values: bytes) -> bool:
    """Returns whether the file could be written."""
    try:
        path.parent.mkdir(exist_ok=True)
        with writing(path) as partial:
            partial.write_bytes(_checksum(path, values) + values)
    except OSError:
        return False
    return True


def _read(path: Path) -> np.ndarray | None:
    """The file's values, or None unless every byte is as it was written."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, values = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return np.frombuffer(values, np.float32) if checksum == _checksum(path, values) else None
