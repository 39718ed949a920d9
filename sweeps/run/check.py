"""Takes each trial of a sweep as far as its script goes without weights, before any is started."""

import contextlib
import io
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType

from common import records
from common.files import digest
from common.flags import as_config, inert, parse
from common.messages import Stop, progress_bar, require, warn
from common.records import Config
from common.run import check_only
from sweeps.lib.command import import_script
from sweeps.run.spec import Sweep, Trial


def validate(sweep: Sweep, path: Path, out: Path) -> None:
    """Parse every trial's flags as its script will, and compare them with any finished run in its place.

    Whether a longer trial can extend that run is for its script to say.
    """
    first_trials: dict[str, str] = {}  # by a hash of the flags that are in effect: the first trial to have those
    for trial in sweep.trials:
        args = trial.parse(import_script(sweep.script), path)
        config = as_config(args)
        if sweep.engine:  # the job adds its servers
            args.engine = args.engine or ["URL"]
        inert.report(args)
        effective_flags = records.fixed_flags(config | inert.in_effect(args))
        first = first_trials.setdefault(digest(effective_flags), trial.name)
        if first != trial.name:
            warn(f"The trials {first} and {trial.name} are the same run: what differs cannot affect the model.")
        if (out / trial.name / "model").is_dir() and config.get("on_edit") != "restart":
            _require_same_flags(out / trial.name, config)


def _require_same_flags(run_dir: Path, config: Config) -> None:
    """Stop unless the finished run in `run_dir` has the flags of `config`, or is only shorter."""
    for name, earlier_value in records.changed_flags(records.read_config(run_dir), config).items():
        is_longer = name in records.LENGTH_FLAGS and (config[name] or math.inf) > (earlier_value or 0)
        require(
            is_longer,
            f"{run_dir} finished with {name} {earlier_value}, but the sweep now says {config[name]}. "
            "Choose another --out.",
        )


def open_inputs(sweep: Sweep, out: Path) -> set[str]:
    """Read the models, data and rewards, and compare them with the runs in `out`. This fills the caches too.

    Returns the trials that their script knows to be finished.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:  # so that this process joins no group
        return child.submit(_open_inputs, sweep, out).result()


def _open_inputs(sweep: Sweep, out: Path) -> set[str]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("RANK", None)
    script = import_script(sweep.script)
    if not hasattr(script, "main"):
        return set()
    finished = set()
    for trial in progress_bar(sweep.trials, desc="checking", delay=5, leave=False):
        if _check_trial(script, trial, out / trial.name):
            finished.add(trial.name)
    return finished


def _check_trial(script: ModuleType, trial: Trial, run_dir: Path) -> bool:
    """Run the script's `main` as far as its `Run`. Returns whether the trial is finished."""
    try:
        with check_only.enabled(), contextlib.redirect_stdout(io.StringIO()):
            script.main(parse(script.Args, trial.arguments(run_dir)))
    except check_only.Passed as passed:
        return passed.finished
    except Stop as error:
        remedy = "" if run_dir.exists() else " If only the compute nodes see its input, pass --no-check."
        cause = str(error).replace("--run-dir", "--out").replace("--on-edit ", "--set on_edit=")
        raise Stop(f"Trial {trial.name}: {cause}\nNo trial was started.{remedy}") from None
    except Exception as error:  # an edited script may need a GPU this early. The real run will show any error
        warn(f"{trial.name} could not be checked here ({error!r}).")
    return False
