"""Whether runs' figures are on one scale. Where they are not, their order says nothing, and the report ranks none."""

import math
import re
from itertools import combinations
from typing import Any

from common import records
from common.files import digest
from sweeps.lib.results import Record, Result, interval_radius

_ROUNDING = 0.02  # the share by which one model's figure may differ between precisions or devices

_LOSS_FLAGS = "loss beta label_smoothing sft_weight average_logps center_weight ref_model teacher teacher_context"
_FLAGS_BY_METRIC = {
    r"eval/.*loss": f"script {_LOSS_FLAGS} off_policy",
    r"train/.*loss": f"script {_LOSS_FLAGS} off_policy divergence jsd_beta temperature kl_coef advantage",
    r".*/(margin|chosen_reward|rejected_reward)": "script beta average_logps ref_model",
    r"eval/(.*/)?((task_|finished_)?reward(/.*)?|pass@\d+)": "eval_greedy eval_temperature eval_top_p",
    r"train/(.*/)?(task_|finished_)?reward(/.*)?": "temperature max_new_tokens",
    r".*/(task_)?reward(/.*)?": "failure_reward",
    r".*/pass@\d+": "pass_reward",
}
"""The flags that change what a metric means. A fork's new flags are not here, but show in the figures of step 0."""


def why_incomparable(results: list[Result], metric: str) -> str:
    """Why the runs that have `metric` cannot be ranked by it, or "" if they can."""
    results = [result for result in results if result.finished and result.records_with(metric)]
    scales = [_scale(result, metric, results) for result in results]
    names = dict.fromkeys(name for scale in scales for name in scale)
    if differing := [name for name in names if len({digest(scale.get(name)) for scale in scales}) > 1]:
        return f"They differ in {' and '.join(differing)}, and so in what {metric} means."
    for first, second in combinations(_one_run_per_start(results, metric), 2):
        if _start_alike(first, second) and _differ(first.metrics[0], second.metrics[0], metric):
            values = f"{first.metrics[0][metric]:.4g} and {second.metrics[0][metric]:.4g}"
            return (
                f"{first.path.name} and {second.path.name} start from one model, yet their {metric} at step 0 is "
                f"{values}. So a flag in which they differ changes what it means."
            )
    return ""


def weighting(result: Result) -> list[tuple[str, float]]:
    """The rewards that make up a run's total, each with its weight."""
    names = result.config.get("reward") or []
    weights = result.config.get("reward_weights") or [1.0] * len(names)
    return sorted(zip(names, weights, strict=True))


def task_reward(result: Result) -> str:
    """A name for the reward that says whether a run solved its task. A total is named by its weighting."""
    config = result.config
    rewards = config.get("reward") or [""]
    if "math" in rewards:
        default = "math"
    elif len(rewards) > 1:
        default = "total"
    else:
        default = rewards[0]
    name = str(config.get("task_reward") or config.get("environment") or config.get("agent") or default)
    return digest(weighting(result)) if name == "total" else name


def _scale(result: Result, metric: str, all_results: list[Result]) -> dict[str, Any]:
    """Everything but the trained model that `metric` depends on, keyed by the words that a message uses for it."""
    config = result.config | records.defaults_in_use(result.config)
    scale: dict[str, Any] = {}
    for pattern, names in _FLAGS_BY_METRIC.items():
        if re.fullmatch(pattern, metric):
            scale |= {f"--{name.replace('_', '-')}": config.get(name) for name in names.split()}
    if "--script" in scale:
        scale["their script"] = scale.pop("--script")
    if metric.endswith(("/reward", "/finished_reward")):
        scale["their rewards or weights"] = weighting(result)
    if re.search(r"/(task_reward|pass@\d+)$", metric):
        scale["their task reward"] = task_reward(result)
    if metric.startswith("eval/"):
        scale["--eval-max-new-tokens"] = config.get("eval_max_new_tokens") or config.get("max_new_tokens")
        # A loss depends on the tokens. Other metrics need only the same text, where every run has a digest of that.
        by_text = all(other.by_row for other in all_results) and not metric.endswith("loss")
        evaluated = result.by_row["rows"] if by_text else config["inputs"].get("eval_data")
        scale["the rows or tokens that they evaluate"] = evaluated
    return scale


def _one_run_per_start(results: list[Result], metric: str) -> list[Result]:
    """One run for each starting point and figure at step 0, since most runs of a large sweep share theirs."""
    by_start = {}
    for result in results:
        first = result.metrics[0]
        if first["step"] == 0 and metric in first:
            by_start[digest(_starting_point(result), first[metric])] = result
    return list(by_start.values())


def _starting_point(result: Result) -> list[Any]:
    """What decides a run's figures at step 0. The seed counts: it draws a new score head and evaluation samples."""
    config = result.config
    return [config["inputs"].get("model"), config["inputs"].get("init_from"), config.get("seed")]


def _start_alike(first: Result, second: Result) -> bool:
    """Whether both runs train, and from the same starting point."""
    return _starting_point(first) == _starting_point(second) and bool(first.config["steps"] and second.config["steps"])


def _differ(first: Record, second: Record, metric: str) -> bool:
    """Whether two values of `metric` differ beyond rounding, and beyond the noise of sampling."""
    noise = max(1e-6, interval_radius(first, metric), interval_radius(second, metric))
    return not math.isclose(first[metric], second[metric], rel_tol=_ROUNDING, abs_tol=noise)
