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
from common.flags import as_config, parse
from common.messages import Stop
from common.run import directory
from sweeps.command import import_script
from sweeps.run.spec import Sweep


def validate(sweep: Sweep, path: Path, out: Path) -> set[str]:
    """Parse every trial's flags as its script will, and compare them with any run already in its place.

    Returns the finished trials whose length has changed. Whether they can go on is for their script to say.
    """
    longer = set()
    for trial in sweep.trials:
        now = as_config(trial.parse(import_script(sweep.script), path))
        if (out / trial.name / "model").is_dir():
            for name, then in records.changed_flags(records.read_config(out / trial.name), now).items():
                if name in records.LENGTH_FLAGS and (now[name] or math.inf) > (then or 0):
                    longer.add(trial.name)
                    continue
                raise Stop(
                    f"{out / trial.name} finished with {name} {then}, but the sweep now says {now[name]}. "
                    "Choose another --out."
                )
    return longer


def open_inputs(sweep: Sweep, out: Path) -> None:
    """Read the models, data and rewards, and compare them with the runs in `out`. It fills the caches too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:  # so that this process joins no group
        child.submit(_open_inputs, sweep, out).result()


def _open_inputs(sweep: Sweep, out: Path) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("RANK", None)
    script, directory.Checked.instead = import_script(sweep.script), True
    for trial in tqdm(sweep.trials if hasattr(script, "main") else [], "checking", delay=5, leave=False):
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(directory.Checked):
                script.main(parse(script.Args, trial.arguments(out / trial.name)))
        except Stop as error:
            remedy = "" if (out / trial.name).exists() else " If only the compute nodes see its input, pass --no-check."
            raise Stop(
                f"Trial {trial.name}: {error}\nNo trial was started.{remedy}".replace("--run-dir", "--out")
            ) from None
        except Exception as error:  # a fork may need its devices early. Then the trial itself will tell
            print(f"warning: {trial.name} could not be checked here ({error!r}).")
