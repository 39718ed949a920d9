"""Sharded checkpoints of the trainable weights and the optimizers. One is visible only when whole."""

import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import _init_optim_state
from torch.optim import Optimizer

from common import distributed, memory
from common.files import file_digest, publish, read_json, unpickle, write_json
from common.messages import Stop, require, warn

FORMAT = 1
_MANIFEST = "manifest.json"
_METADATA_NAMES = (
    "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata "
    "TensorProperties _MEM_FORMAT_ENCODING"
)
_METADATA_CLASSES = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in _METADATA_NAMES.split()),
    *(f"torch.{name}" for name in ("Size", "float32", "float64", "bfloat16", "int64", "serialization._get_layout")),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}


def allocate_state(model: nn.Module, *optimizers: Optimizer) -> None:
    """Create the gradients and the optimizers' state now, all zero. They would otherwise appear after step 1."""
    for optimizer in optimizers:
        _init_optim_state(optimizer)  # a step at a rate of 0, which leaves the weights alone
        for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
            parameter.grad = torch.zeros_like(parameter)
            for value in optimizer.state.get(parameter, {}).values():
                if isinstance(value, Tensor):
                    distributed.local(value).zero_()  # the step count too, or Adam's bias correction would start at 2


def _tensors(model: Any, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """The live tensors, and nothing else: reading any other kind of value back would mean unpickling it."""
    names = {parameter: name for name, parameter in model.hf.named_parameters() if parameter.requires_grad}
    tensors = {}
    for number, optimizer in enumerate(optimizers):
        for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
            name = names.setdefault(parameter, f"outside the model {len(names)}")
            require(parameter.grad is not None or optimizer.state, "Call `run.begin` before using checkpoints.")
            for kind, value in optimizer.state.get(parameter, {}).items():
                require(isinstance(value, Tensor), f"The optimizer's {kind!r} is not a tensor, so it cannot be saved.")
                tensors[f"optimizer{number or ''}/{kind}/{name}"] = value
    return {f"weights/{name}": parameter.detach() for parameter, name in names.items()} | tensors


@memory.phase("saving a checkpoint")
def save(
    root: Path, step: int, model: nn.Module, optimizers: Sequence[Optimizer], keep: int, watches: Any = None
) -> None:
    """Write root/step-N, then delete all but the newest `keep`. Every rank must call this."""
    partial, first = root / f".step-{step}.partial", distributed.rank() == 0
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(_tensors(model, optimizers), storage_writer=dcp.FileSystemWriter(partial))
        files = distributed.gather(sorted(path.name for path in partial.iterdir()))[0]
        manifest = {"format": FORMAT, "step": step, "files": dict(zip(files, _digests(partial, files), strict=True))}
        if first:
            write_json(partial / _MANIFEST, manifest | {"watches": watches})
            publish(partial, root / f"step-{step}")
    except (dcp.CheckpointException, OSError) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        if memory.is_out_of_memory(cause):
            raise cause from None
        shutil.rmtree(partial, ignore_errors=True)
        earlier = listed(root)
        raise Stop(
            f"Step {step}: the checkpoint could not be written to {root} ({cause.__context__ or cause}). "
            f"The likely cause is a full disk or quota. Free space and run the same command: it continues from "
            f"{earlier[0] if earlier else 'the start'}."
        ) from None
    for old in listed(root)[keep:] if first else ():
        shutil.rmtree(old.replace(root / f".{old.name}.partial"))  # renamed first, so that no half of it stays visible
    distributed.barrier()


def latest(root: Path) -> tuple[int, Path | None]:
    """The newest whole checkpoint and its step, or (0, None). Damaged ones are set aside. Every rank must call this."""
    first = distributed.rank() == 0
    for leftover in root.glob(".*.partial") if first else ():
        shutil.rmtree(leftover)
    for folder in distributed.gather(listed(root))[0]:
        if not (problem := damage(folder)):
            return int(folder.name.removeprefix("step-")), folder
        aside = root / f"damaged-{folder.name}"
        warn(f"The checkpoint {folder} is damaged ({problem}). It is now {aside.name}; going back to the one before.")
        if first:
            shutil.rmtree(aside, ignore_errors=True)
            folder.replace(aside)
    return 0, None


def watches(folder: Path) -> dict[str, Any]:
    """What `save` was told of them. The first release stored nothing."""
    return read_json(folder / _MANIFEST).get("watches") or {}


def damage(folder: Path) -> str:
    """What is wrong with a checkpoint, or "" if nothing is. Every rank must call this."""
    try:
        manifest = read_json(folder / _MANIFEST)
        version, files = manifest["format"], manifest["files"]
    except (Stop, KeyError, TypeError):
        distributed.barrier()
        return f"{_MANIFEST} is missing or cut short"
    require(version == FORMAT, f"{folder} has format {version}, but this release reads {FORMAT}. Upgrade plaintune.")
    wrong = [name for name, found in zip(files, _digests(folder, list(files)), strict=True) if found != files[name]]
    return f"{wrong[0]} is missing, cut short or altered" if wrong else ""


@memory.phase("loading a checkpoint")
def restore(folder: Path | None, model: Any, *optimizers: Optimizer) -> None:
    """Load a checkpoint, if there is one, in place. It may have been saved by any number of ranks."""
    if folder is None:
        return
    model.stage = "training"
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.load(_tensors(model, optimizers), storage_reader=_SafeReader(folder))
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise Stop(f"{folder} does not fit this model and optimizer ({cause}). Use another --run-dir.") from None


class _SafeReader(dcp.FileSystemReader):
    """torch's reader unpickles its index without limits. Tensors themselves it loads with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            self._index = unpickle((folder / ".metadata").read_bytes(), _METADATA_CLASSES)
            if not all(isinstance(entry, TensorStorageMetadata) for entry in self._index.state_dict_metadata.values()):
                raise ValueError("it lists values that are not tensors")
        except Exception as error:
            raise Stop(f"{folder} was not loaded: {error}. Use a checkpoint that plaintune wrote.") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


def listed(root: Path) -> list[Path]:
    """Newest first."""
    folders = [path for path in root.glob("step-*") if path.name.removeprefix("step-").isdigit()]
    return sorted(folders, key=lambda path: -int(path.name.removeprefix("step-")))


def _digests(folder: Path, names: list[str]) -> list[str]:
    mine = [folder / name for name in names[distributed.rank() :: distributed.world()]]
    return distributed.interleave([file_digest(path) if path.is_file() else "" for path in mine])
