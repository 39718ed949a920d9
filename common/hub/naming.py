"""What the name of a model stands for. Every flag that names a model goes through `locate`."""

from pathlib import Path

from common.messages import require


def is_checkpoint(name: str) -> bool:
    path = Path(name).expanduser()
    return path.name.startswith("step-") and path.resolve().parent.name == "checkpoints"


def run_of(checkpoint: Path) -> Path:
    return checkpoint.resolve().parent.parent


def export_of(checkpoint: Path) -> Path:
    """Where a checkpoint is exported when it is named as a model. The export outlives the checkpoint."""
    return run_of(checkpoint) / "exports" / checkpoint.name


def locate(name: str) -> str:
    """The folder or the name on the Hub that holds the model `name`.

    A run directory stands for its model/, and a checkpoint for its export. Any other name stands for itself.
    """
    path = Path(name).expanduser()
    if is_checkpoint(name):
        export = export_of(path)
        require(export.is_dir() or path.is_dir(), f"There is no checkpoint {name}. Choose one in {path.parent}.")
        require(export.is_dir(), f"{name} is not exported yet. Run `python -m sweeps.export {name} {export}`.")
        return str(export)
    if (path / "data_report.json").is_file():
        require(
            (path / "model").is_dir(),
            f"The run in {name} has no model yet. Finish it, or name one of its checkpoints, as in "
            f"{path / 'checkpoints/step-N'}.",
        )
        return str(path / "model")
    return name
