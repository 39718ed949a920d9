"""Decides whether a command resumes, restarts or has finished the run in its directory.

`before` is the stored run's config, and `now` the command's. Only rank 0 calls these functions.
"""

from collections.abc import Sequence
from pathlib import Path

from common import records
from common.messages import Stop, require, say, warn
from common.model.weights.note import is_whole
from common.records import Config
from common.run import checkpoint, differences, directory, edits

_CARRIED_OVER = ("wandb_id", "kernels", "earlier-code", "extended", "kept-checkpoints")


def must_restart(folder: Path, before: Config, now: Config) -> bool:
    """Whether --on-edit restart applies: the user has edited the stored run's code."""
    return bool(before) and now["on_edit"] == "restart" and bool(_edited_files(folder, before, now))


def require_same_run(folder: Path, before: Config, now: Config, rates: Sequence[float]) -> None:
    """Stop unless the command is the stored run, or an extension of it."""
    is_longer = differences.is_longer(before, now)
    changes = differences.in_settings(before, now, ignore_length=is_longer)
    advice = _how_to_train_on(folder)
    if is_longer and not changes:
        rate_change = differences.in_learning_rates(folder, rates)
        require(
            not rate_change,
            f"{folder} cannot go on from {before['steps']:,} steps to {now['steps']:,}, because {rate_change}. "
            f"Nothing was changed.{advice}",
        )
    edited = _edited_files(folder, before, now)
    if edited and now["on_edit"] != "resume":
        raise Stop(
            f"The code of {' and '.join(edited)} has changed since the run in {folder} last started. Nothing was "
            "changed. Pass --on-edit resume to go on from the old code's weights, or --on-edit restart to set that "
            "run aside and start again."
        )
    require(
        not changes,
        f"{folder} holds a run that differs from this one:\n  " + "\n  ".join(changes) + "\n"
        f"Nothing was changed. Restore those to resume it, or choose another --run-dir.{advice}",
    )


def _edited_files(folder: Path, before: Config, now: Config) -> list[str]:
    """The files that the user has edited. A script of another name counts as a different run, not as an edit."""
    return edits.edited(folder, before, now) if before["script"] == now["script"] else []


def _how_to_train_on(folder: Path) -> str:
    """A sentence that says how another run can start from the weights in `folder`, or "" if there are none."""
    if newest := checkpoint.newest(folder / "checkpoints"):
        flag = f"--init-from {newest}"
    elif (folder / "model").is_dir():
        flag = f"--model {folder / 'model'}"
    else:
        return ""
    return f" To train on from its weights, pass {flag} with another --run-dir."


def has_nothing_to_do(folder: Path, before: Config, now: Config) -> bool:
    """Whether the stored run is finished, and the command asks for neither more steps nor a new best model."""
    if not directory.is_finished(folder) or _asks_for_more_steps(before, now):
        return False
    if directory.has_new_best_metric(before, now):
        newest = checkpoint.newest(folder / "checkpoints")
        if newest and checkpoint.step_of(newest) == records.last_step(before):
            return False
        warn("--keep-best comes too late: this run is finished, and has no checkpoint of its last step.")
    if before.get("common-code") != now["common-code"] or edits.changed(folder, before, now):
        warn("The code differs from this run's, as after an upgrade. To retrain, use another --run-dir.")
    return True


def _asks_for_more_steps(before: Config, now: Config) -> bool:
    """A run that reached --stop-at goes on if that flag changes. Any other run goes on if the command is longer."""
    if "stopped-at" in before:
        return now["stop_at"] != before.get("stop_at")
    return differences.is_longer(before, now)


def require_nothing_to_lose(folder: Path, before: Config) -> None:
    """Stop a stored run that has no whole checkpoint, if it has a model or should have saved one.

    A run starts again only if no checkpoint was due yet, as none ever is with --save-every 0.
    """
    steps = directory.last_logged_step(folder)
    model = folder / "model"
    was_due_to_save = 0 < before.get("save_every", 0) < steps
    would_lose_training = model.is_dir() or was_due_to_save
    if not would_lose_training:
        return
    damage = ""
    advice = ""
    if model.is_dir():
        if is_whole(model):
            advice = f"To train on from its model, pass --model {model} with another --run-dir. "
        else:
            damage = ", and its model is damaged"
    raise Stop(
        f"{folder} has trained for {steps:,} steps, but has no whole checkpoint to go on from{damage}. Nothing was "
        f"changed. {advice}To start again, choose another --run-dir."
    )


def carry_over(folder: Path, before: Config, now: Config) -> None:
    """Add to `now` what a resumed run inherits from its earlier starts, and tell the user what has changed."""
    now.update({name: before[name] for name in _CARRIED_OVER if name in before})
    if now["init_from"]:  # its checkpoint may be gone by now, so the stored path and fingerprint stay
        now["inputs"].pop("init_from", None)
        if "init_from" in before["inputs"]:
            now["inputs"]["init_from"] = before["inputs"]["init_from"]
        now["init-checkpoint"] = before.get("init-checkpoint")
    if "stopped-at" in before:
        now["extended"] = True
    if before["steps"] != now["steps"]:
        now["extended"] = True
        say(f"This run had {before['steps']:,} steps, and goes on to {now['steps']:,}.")
    if now["keep_checkpoints"] < before.get("keep_checkpoints", 0):
        now["kept-checkpoints"] = [checkpoint.step_of(path) for path in checkpoint.listed(folder / "checkpoints")]
        say("The checkpoints so far all stay. The lower --keep-checkpoints counts only those to come.")
    for name in edits.changed(folder, before, now):
        say(f"{name} has changed since this run last started. It resumes with the new code.")
        now["earlier-code"] = [*now.get("earlier-code", []), before["code"][name]]
