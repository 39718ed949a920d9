"""Takes each trial of a sweep as far as its script goes without weights, before any is started."""

import contextlib
import io
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tqdm import tqdm

from common import records
from common.files import digest
from common.flags import as_config, inert, parse
from common.messages import Stop, require, warn
from common.run import directory
from sweeps.command import import_script
from sweeps.run.spec import Sweep


def validate(sweep: Sweep, path: Path, out: Path) -> None:
    """Parse every trial's flags as its script will, and compare them with any finished run in its place.

    Whether a longer one can go on is for its script to say.
    """
    first_of: dict[str, str] = {}  # by what a trial does
    for trial in sweep.trials:
        args = trial.parse(import_script(sweep.script), path)
        now = as_config(args)
        if sweep.engine:  # the job adds its servers
            args.engine = args.engine or ["URL"]
        inert.report(args)
        twin = first_of.setdefault(digest(records.fixed_flags(now | inert.in_effect(args))), trial.name)
        if twin != trial.name:
            warn(f"The trials {twin} and {trial.name} are the same run: what differs cannot affect the model.")
        if (out / trial.name / "model").is_dir() and now.get("on_edit") != "restart":
            for name, then in records.changed_flags(records.read_config(out / trial.name), now).items():
                require(
                    name in records.LENGTH_FLAGS and (now[name] or math.inf) > (then or 0),
                    f"{out / trial.name} finished with {name} {then}, but the sweep now says {now[name]}. "
                    "Choose another --out.",
                )


def open_inputs(sweep: Sweep, out: Path) -> set[str]:
    """Read the models, data and rewards, and compare them with the runs in `out`. It fills the caches too.

    Returns the trials that their script knows to be finished.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:  # so that this process joins no group
        return child.submit(_open_inputs, sweep, out).result()


def _open_inputs(sweep: Sweep, out: Path) -> set[str]:
    finished = set()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("RANK", None)
    script, directory.Checked.instead = import_script(sweep.script), True
    for trial in tqdm(sweep.trials if hasattr(script, "main") else [], "checking", delay=5, leave=False):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                script.main(parse(script.Args, trial.arguments(out / trial.name)))
        except directory.Checked as checked:
            finished |= {trial.name} if checked.finished else set()
        except Stop as error:
            remedy = "" if (out / trial.name).exists() else " If only the compute nodes see its input, pass --no-check."
            cause = str(error).replace("--run-dir", "--out").replace("--on-edit ", "--set on_edit=")
            raise Stop(f"Trial {trial.name}: {cause}\nNo trial was started.{remedy}") from None
        except Exception as error:  # a fork may need its devices early. Then the trial itself will tell
            warn(f"{trial.name} could not be checked here ({error!r}).")
    return finished
