"""Lists, checks and loads sharded checkpoints of the trainable weights and the optimizers. saving.py writes them.

A checkpoint is a folder RUN/checkpoints/step-N, which gets that name only when it is whole.
"""

import shutil
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.optim import Optimizer

from common import distributed, memory, records
from common.files import digest, file_digest, read_json, unpickle
from common.flags.checks import as_option
from common.messages import Stop, require
from common.private import of_torch
from common.records import Config, earlier_releases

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
_FLAGS_OF_THE_TRAINED_WEIGHTS = ("lora_rank", "lora_alpha", "lora_experts", "freeze_router", "quantize", "add_tokens")


def listed(root: Path) -> list[Path]:
    """The checkpoints under `root`, newest first."""
    folders = [path for path in root.glob("step-*") if path.name.removeprefix("step-").isdigit()]
    return sorted(folders, key=step_of, reverse=True)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def newest(root: Path) -> Path | None:
    """The newest checkpoint under `root`, which may be damaged."""
    folders = listed(root)
    return folders[0] if folders else None


def newest_whole(root: Path) -> tuple[Path | None, dict[Path, str]]:
    """The newest whole checkpoint, and what is wrong with each later one. Every rank must call this."""
    damaged: dict[Path, str] = {}
    for folder in distributed.from_rank_0(lambda: listed(root)):
        problem = damage(folder)
        if not problem:
            return folder, damaged
        damaged[folder] = problem
    return None, damaged


def prune(root: Path, keep: int, spared_steps: Collection[int]) -> None:
    """Delete all checkpoints but those of the `spared_steps` and the newest `keep` of the others."""
    deletable = [folder for folder in listed(root) if step_of(folder) not in spared_steps]
    for folder in deletable[keep:]:
        hidden = folder.replace(root / f".{folder.name}.partial")  # so that no half of a checkpoint stays visible
        shutil.rmtree(hidden)


def damage(folder: Path) -> str:
    """What is wrong with a checkpoint, or "" if nothing is. Every rank must call this."""
    try:
        manifest = read_json(folder / MANIFEST)
        version = manifest["format"]
        expected_digests = manifest["files"]
    except (Stop, KeyError, TypeError):
        distributed.barrier()  # no rank goes on, and perhaps moves the folder, until all have looked
        return f"{MANIFEST} is missing or cut short"
    require(version == FORMAT, f"{folder} has format {version}, but this release reads {FORMAT}. Upgrade plaintune.")
    names = list(expected_digests)
    for name, actual_digest in zip(names, _file_digests(folder, names), strict=True):
        if actual_digest != expected_digests[name]:
            return f"{name} is missing, cut short or altered"
    return ""


def _file_digests(folder: Path, names: list[str]) -> list[str]:
    """The digest of each file, or "" for one that is missing. The ranks share the reading."""
    local_paths = [folder / name for name in names[distributed.rank() :: distributed.world()]]
    return distributed.interleave([file_digest(path) if path.is_file() else "" for path in local_paths])


def fingerprint(folder: Path) -> str | None:
    """A hash of a checkpoint's files but torch's index (.metadata), or None if `folder` is no checkpoint."""
    try:
        digests = read_json(folder / MANIFEST)["files"]
        return digest([file_hash for name, file_hash in digests.items() if name != ".metadata"])
    except (Stop, KeyError, TypeError):
        return None


def config_of(folder: Path) -> Config:
    """The config of a checkpoint's run, or {} if the checkpoint has been moved out of its run directory."""
    run_dir = folder.parent.parent
    return records.read_config(run_dir) if (run_dir / "config.json").is_file() else {}


def watch_states(folder: Path) -> dict[str, Any]:
    """The state that each watch had at this checkpoint, by the watch's name."""
    return earlier_releases.watch_states(read_json(folder / MANIFEST))


def resolve(init_from: str) -> Path:
    """The checkpoint that --init-from names, directly or as a run directory's newest. It may not exist."""
    path = Path(init_from).expanduser()
    return newest(path / "checkpoints") or path


def check_init_from(config: Config) -> Path:
    """The checkpoint of --init-from, which must be whole and fit the run of `config`. Every rank must call this."""
    name = config["init_from"]
    path = distributed.from_rank_0(lambda: resolve(name))
    require(path.is_dir(), f"--init-from {name}: there is no such folder. Pass RUN/checkpoints/step-N.")
    problem = damage(path)
    require(not problem, f"--init-from {path} is no whole checkpoint ({problem}). Pass RUN/checkpoints/step-N.")
    if stored := config_of(path):
        stored_or_default = config["flag-defaults"] | stored  # for the flags that were added since that run
        _require_same_model(path, stored_or_default, config)
    return path


def _require_same_model(path: Path, before: Config, now: Config) -> None:
    require(
        before["inputs"]["model"] == now["inputs"]["model"],
        f"--init-from {path} was trained from {before['model']}. Pass that as --model: it stays the reference.",
    )
    for name in _FLAGS_OF_THE_TRAINED_WEIGHTS:
        require(
            (before.get(name) or None) == (now.get(name) or None),  # 0, False, [] and a missing flag all mean off
            f"--init-from {path} had {as_option(name)} {before.get(name)}. Pass that too.",
        )


def live_tensors(model: Any, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """The trainable weights and the optimizers' state, uncopied, under their keys in a checkpoint.

    A checkpoint holds only tensors, because reading any other kind of value back would mean unpickling it.
    """
    names = {parameter: name for name, parameter in model.hf.named_parameters() if parameter.requires_grad}
    optimizer_state = {}
    for number, optimizer in enumerate(optimizers):
        prefix = f"optimizer{number}" if number else "optimizer"
        for parameter in trained_parameters(optimizer):
            # A parameter that the script trains beside the model has no name, so it gets a numbered one.
            name = names.setdefault(parameter, f"outside the model {len(names)}")
            # The memory check of `run.begin` leaves a gradient on every parameter, and creates any optimizer's state.
            has_begun = parameter.grad is not None or len(optimizer.state) > 0
            require(has_begun, "Call `run.begin` before using checkpoints.")
            for kind, value in optimizer.state.get(parameter, {}).items():
                require(isinstance(value, Tensor), f"The optimizer's {kind!r} is not a tensor, so it cannot be saved.")
                optimizer_state[f"{prefix}/{kind}/{name}"] = value
    weights = {f"weights/{name}": parameter.detach() for parameter, name in names.items()}
    return weights | optimizer_state


def trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]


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
        cause = first_cause(error)
        raise Stop(f"{folder} does not fit this model and optimizer ({cause}). Use another --run-dir.") from None


def first_cause(error: dcp.CheckpointException) -> BaseException:
    """The first of the ranks' errors that torch has collected."""
    cause, _traceback = next(iter(error.failures.values()))
    return cause


class _SafeReader(dcp.FileSystemReader):
    """Unpickles the index without running code, whereas torch's reader may run it. Tensors use `weights_only`."""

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
