"""Reference log-probs, computed once before training, so that no second model stays in memory."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common import distributed, memory
from common.data import Group, Rows
from common.files import cache_dir, code_digest, digest, library_versions, writing
from common.kernels import hardware
from common.messages import Stop, progress_bar, require, warn
from common.model.model import Model
from common.model.packs.packing import Pack
from common.model.packs.sizing import Demand
from common.model.parallel.accumulation import frozen_weights
from common.records import Workload

_ACTIVATION_BYTES = 128  # per token and per hidden feature: ample for one layer without gradients
_CHECKSUM_BYTES = 32  # at the start of each file in the cache

_Compute = Callable[[Model, list[Group], bool], np.ndarray]


@memory.phase("the reference pass")
@torch.no_grad()
def reference_logps(model: Model, rows: Rows, batches: list[list[int]]) -> Tensor:
    """Each response's summed log-prob under `model` as it is now, (rows, responses). Rows in no batch get NaN.

    Each batch is a list of indices into `rows`. The batches are packed just as training will pack them, because bf16
    rounding depends on the pack. Each batch is cached under a hash of all that its result depends on.
    """
    responses_per_row = rows.lengths.shape[1] - 1
    table = torch.full((len(rows), responses_per_row), torch.nan)
    for batch, seq_logp in _cached_batches(model, rows, batches, _sums_of_batch, split=False):
        # Fill in only the rows that are still NaN: a mixture of data sets may repeat a row of an earlier batch.
        earlier_logp = table[batch]
        new_logp = torch.tensor(seq_logp).view(-1, responses_per_row)
        table[batch] = torch.where(earlier_logp.isnan(), new_logp, earlier_logp)
    return table


class TokenLogps(dict[int, list[np.ndarray]]):
    """By row: for each of its responses, the log-probs of the trained tokens. Every rank holds all, on the host."""

    def of(self, pack: Pack, rows: list[int]) -> Tensor:
        """(R, L), for a pack of the batch that has these `rows`."""
        table = torch.zeros(pack.mask.shape, device=pack.mask.device)
        if pack.is_filler:
            return table
        by_response = [token_logp for row in rows for token_logp in self[row]]
        values = np.concatenate([by_response[index] for index in pack.responses.tolist()])
        return table.masked_scatter(pack.mask, distributed.put(values, table.device))


@memory.phase("the reference pass")
@torch.no_grad()
def reference_token_logps(model: Model, rows: Rows, batches: list[list[int]], split: bool = False) -> TokenLogps:
    """As `reference_logps`, but for each token. `split` is what training will pass to `Model.packs`."""
    logps = TokenLogps()
    for batch, values in _cached_batches(model, rows, batches, _tokens_of_batch, split):
        response_counts = [group.response_count for group in rows.groups(batch)]
        lengths, token_logp = np.split(values, [sum(response_counts)])
        by_response = iter(np.split(token_logp, lengths.astype(np.int64).cumsum()))
        for row, count in zip(batch, response_counts, strict=True):
            logps.setdefault(row, [next(by_response) for _ in range(count)])
    return logps


def _cached_batches(
    model: Model, rows: Rows, batches: list[list[int]], compute: _Compute, split: bool
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each batch, with what `compute` gives for it now or gave in an earlier run."""
    require(
        model.stage != "training",
        "reference_logps needs the weights that the model was loaded with. Call it before `run.begin`.",
    )
    cache = _Cache(model)
    rows_key = rows.fingerprint, rows.columns_fingerprint  # the first covers the ids, the second the masks
    if len(rows):
        work = Workload(len(rows), responses=rows.lengths.shape[1] - 1, every_turn=split)
        model.size_packs(Demand.of_stored(rows, work))
    model.keep_gathered_if_roomy(_activation_bytes(model, rows))
    with frozen_weights(model):
        for batch in progress_bar(batches, desc="reference", unit=" batches", delay=2, leave=False):
            groups = rows.groups(batch)
            pieces_by_pack = [[piece.first_response for piece in pack] for pack in model.plan(groups, split)]
            batch_key = digest(compute.__name__, rows_key, batch, pieces_by_pack)
            values = cache.read(batch_key)
            if values is None:
                values = compute(model, groups, split)
                cache.write(batch_key, values)
            yield batch, values


def _activation_bytes(model: Model, rows: Rows) -> int:
    """The memory that one rank's largest forward pass needs. A pack may be larger than its usual size."""
    largest_row = int(rows.lengths.sum(1).max(initial=0))
    tokens = max(model.pack_tokens, (largest_row + model.overflow) // model.ranks_per_pack)
    return _ACTIVATION_BYTES * tokens * model.config.hidden_size


def _sums_of_batch(model: Model, groups: list[Group], split: bool) -> np.ndarray:
    """Each response's summed log-prob, on every rank."""
    seq_logp = torch.zeros(sum(group.response_count for group in groups), device=distributed.device())
    for pack in model.packs(groups, split):
        seq_logp[pack.responses] = model(pack).sum(-1)
    # Each response is filled in on one rank and is zero on the others, so the sum collects them all.
    return distributed.sum_over_ranks(seq_logp).numpy()


def _tokens_of_batch(model: Model, groups: list[Group], split: bool) -> np.ndarray:
    """Each response's number of trained tokens, and then all those tokens' log-probs, on every rank."""
    on_this_rank = {}
    for pack in model.packs(groups, split):
        table = model(pack).cpu().numpy()
        for index, length, token_logp in zip(pack.responses.tolist(), pack.lengths.tolist(), table, strict=True):
            on_this_rank[index] = token_logp[:length]
    by_index = {index: logp for part in distributed.gather(on_this_rank) for index, logp in part.items()}
    in_order = [by_index[index] for index in sorted(by_index)]
    return np.concatenate([list(map(len, in_order)), *in_order]).astype(np.float32)


class _Cache:
    """One model's log-probs on disk, in a file for each batch. Only rank 0 touches the files."""

    def __init__(self, model: Model) -> None:
        processor, threads, kernel_build = hardware.identity(distributed.device(), model.dtype)
        software = torch.__version__, library_versions(), code_digest(), kernel_build
        source = model.source
        key = digest(source.fingerprint, source.processor_fingerprint, model.describe(), processor, threads, software)
        self._folder: Path | None = None
        with suppress(Stop):  # the run can do without a cache, and `write` warns of that
            self._folder = cache_dir("reference") / key
        self._should_write = distributed.rank() == 0

    def read(self, name: str) -> np.ndarray | None:
        """A batch's log-probs, flattened, or None if they are not cached. Every rank must call this."""
        return distributed.from_rank_0(lambda: _read(self._folder / name) if self._folder else None)

    def write(self, name: str, values: np.ndarray) -> None:
        """Store a batch's log-probs. The first failure gives a warning, and ends all writing."""
        if not self._should_write:
            return
        if self._folder is None or not _write(self._folder / name, values.tobytes()):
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
