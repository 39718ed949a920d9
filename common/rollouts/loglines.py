"""The lines of rollouts.jsonl, one for each episode."""

from typing import Any

from common.data.formats.turns import as_messages
from common.rollouts.rewards import ScoredGroup
from common.rollouts.rewards.total import Totals
from common.rollouts.trajectory import Trajectory

# A column of `log_extra` whose name, up to any "/", is one of these is logged as extra/NAME.
_RESERVED_KEYS = (
    "step",
    "eval",
    "failed",
    "prompt",
    "completion",
    "messages",
    "reward",
    "row",
    "where",
    "source",
    "environment",
    "calls",
)


def log_lines(group: ScoredGroup, totals: Totals, origin: dict[str, Any], is_one_turn: bool) -> list[dict[str, Any]]:
    """Each episode's line: the group's `origin`, the text, what was given to `log_extra`, and the rewards."""
    rewards_by_key = {"reward": totals.total}
    for name, rewards in totals.by_source.items():
        rewards_by_key[f"reward/{name}"] = rewards

    lines = []
    for index, (trajectory, extras) in enumerate(zip(group.trajectories, group.extras, strict=True)):
        line = origin | _transcript(trajectory, is_one_turn)
        for name, value in extras.items():
            is_reserved = name.partition("/")[0] in _RESERVED_KEYS
            line[f"extra/{name}" if is_reserved else name] = value
        if totals.failed[index]:
            line["failed"] = True
        for key, rewards in rewards_by_key.items():
            line[key] = None if rewards[index].isnan() else rewards[index].item()
        lines.append(line)
    return lines


def _transcript(trajectory: Trajectory, is_one_turn: bool) -> dict[str, Any]:
    """An episode's text. `completion` is its last turn's text. A multi-turn task has all turns in `messages`."""
    turns = as_messages(trajectory.completion, "assistant")
    transcript = {"prompt": trajectory.first_request or trajectory.prompt, "completion": turns[-1]["content"]}
    if not is_one_turn:
        transcript["messages"] = turns
    if any(call.reward is not None or call.info for call in trajectory.calls):
        transcript["calls"] = [{"reward": call.reward, "info": call.info} for call in trajectory.calls]
    return transcript
