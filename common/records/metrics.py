"""Interprets logged metrics: which way is better, and whether a mean reward can be trusted."""

import re

from common.records import earlier_releases
from common.records.config import Config
from common.records.lines import Record

_LOWER_IS_BETTER = ("loss", "error", "seconds", "truncated", "unscored", "failed", "flat_groups", "out_of_turns")
# SPLIT[/SOURCE]/[task_|finished_]reward, then perhaps /NAME, _low or _high. The prefix is SPLIT[/SOURCE].
_MEAN_REWARD = re.compile(r"(?P<prefix>(eval|train)(/[^/]+)??)/(?P<kind>task_|finished_|)reward(/[^/]+|_low|_high)?")


def should_fall(metric: str, goal: str) -> bool:
    """Whether lower is better. `goal` is "min", "max", or "auto", which minimises losses, errors and the like."""
    if goal == "auto":
        last_part = metric.rpartition("/")[2]
        return any(word in last_part for word in _LOWER_IS_BETTER)
    return goal == "min"


def lowest_reward(record: Record, split: str) -> float:
    """The lowest reward that a line of metrics.jsonl shows for the split "train" or "eval", or 0 if none is lower."""
    return min(0, record.get(f"{split}/min_reward", 0), earlier_releases.bound_on_min_reward(record, split))


def hides_failures(record: Record, metric: str, config: Config, lowest: float) -> bool:
    """Whether `metric` is a mean reward that failed episodes make look better than it is.

    That is so if the mean leaves the failures out. It is also so if they score 0, as without --failure-reward, while
    `lowest`, the lowest reward among the figures being compared, is below 0.
    """
    mean_reward = _MEAN_REWARD.fullmatch(metric)
    if not mean_reward:
        return False
    failed_share = record.get(f"{mean_reward['prefix']}/failed", record.get("eval/failed"))
    if not failed_share:
        return False
    leaves_failures_out = mean_reward["kind"] == "finished_"
    return leaves_failures_out or (lowest < 0 and config.get("failure_reward") is None)
