"""Sharded checkpoints of the trainable weights and the optimizers. One is visible only when whole."""

import shutil
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.optim import Optimizer

from common import distributed, memory, records
from common.files import digest, file_digest, read_json, unpickle
from common.messages import Stop, require
from common.private import of_torch

FORMAT = 1
MANIFEST = "manifest.json"
_METADATA_NAMES = "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata TensorProperties"
_METADATA_CLASSES = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in _METADATA_NAMES.split()),
    *(f"torch.{name}" for name in ("Size", "float32", "float64", "bfloat16", "int64")),
    *of_torch.CHECKPOINT_CLASSES,
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}


def live_tensors(model: Any, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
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


def prune(root: Path, keep: int, spared: Collection[int]) -> None:
    """Delete all but the newest `keep`, and those of the `spared` steps."""
    for old in [folder for folder in listed(root) if step_of(folder) not in spared][keep:]:
        shutil.rmtree(old.replace(root / f".{old.name}.partial"))  # renamed first, so that no half of it stays visible


def latest(root: Path) -> tuple[Path | None, dict[Path, str]]:
    """The newest whole checkpoint, and what is wrong with each later one. Every rank must call this."""
    damaged: dict[Path, str] = {}
    for folder in distributed.from_rank_0(lambda: listed(root)):
        if not (problem := damage(folder)):
            return folder, damaged
        damaged[folder] = problem
    return None, damaged


def named(name: str) -> Path:
    """The checkpoint that --init-from names, itself or as a run's newest. It may not exist."""
    path = Path(name).expanduser()
    return [*listed(path / "checkpoints"), path][0]


def fingerprint(folder: Path) -> str | None:
    """Of its tensors, if it is a checkpoint."""
    with suppress(Stop, KeyError, TypeError):
        return digest([found for name, found in read_json(folder / MANIFEST)["files"].items() if name != ".metadata"])
    return None


def check_start(name: str, config: dict[str, Any]) -> Path:
    """The checkpoint that --init-from names, which must fit the run with this `config`. Every rank must call this."""
    path = distributed.from_rank_0(lambda: named(name))
    require(path.is_dir(), f"--init-from {name}: there is no such folder. Pass RUN/checkpoints/step-N.")
    problem = damage(path)
    require(not problem, f"--init-from {path} is no whole checkpoint ({problem}). Pass RUN/checkpoints/step-N.")
    if (path.parent.parent / "config.json").is_file():
        before = config["flag-defaults"] | records.read_config(path.parent.parent)
        require(
            before["inputs"]["model"] == config["inputs"]["model"],
            f"--init-from {path} was trained from {before['model']}. Pass that as --model: it stays the reference.",
        )
        for key in ("lora_rank", "lora_alpha", "lora_experts", "freeze_router", "add_tokens"):
            flag = f"--{key.replace('_', '-')}"
            require(
                (before.get(key) or None) == (config.get(key) or None),
                f"--init-from {path} had {flag} {before.get(key)}. Pass that too.",
            )
    return path


def watches(folder: Path) -> dict[str, Any]:
    """What `save` was told of them. The first release stored nothing."""
    return read_json(folder / MANIFEST).get("watches") or {}


def damage(folder: Path) -> str:
    """What is wrong with a checkpoint, or "" if nothing is. Every rank must call this."""
    try:
        manifest = read_json(folder / MANIFEST)
        version, files = manifest["format"], manifest["files"]
    except (Stop, KeyError, TypeError):
        distributed.barrier()
        return f"{MANIFEST} is missing or cut short"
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
            dcp.load(live_tensors(model, optimizers), storage_reader=_SafeReader(folder))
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
    return sorted(folders, key=step_of, reverse=True)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _digests(folder: Path, names: list[str]) -> list[str]:
    mine = [folder / name for name in names[distributed.rank() :: distributed.world()]]
    return distributed.interleave([file_digest(path) if path.is_file() else "" for path in mine])
