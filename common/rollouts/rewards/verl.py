"""A reward function as verl calls one: `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from common.data.formats.turns import Text, as_messages
from common.data.readers.values import structure
from common.messages import require
from common.rollouts import usercode

COLUMNS = ("data_source", "reward_model", "ground_truth", "extra_info")
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def is_verls(function: Callable[..., Any]) -> bool:
    return any(parameter.name == "solution_str" for parameter in usercode.named_parameters(function))


def for_groups(spec: str, function: Callable[..., Any], columns: Sequence[str]) -> Callable[..., Any]:
    """A reward in TRL's form, which calls `function` for each completion. It takes those of `COLUMNS` that exist."""
    _check_parameters(spec, function, columns)
    named = [parameter.name for parameter in usercode.named_parameters(function)]
    wanted = [name for name in _ARGUMENTS if name in named or usercode.takes_any_keyword(function)]

    def call_for_each(completions: list[Text], given: dict[str, Any]) -> list[Any]:
        results = []
        for index, completion in enumerate(completions):
            arguments = _arguments(completion, {name: given[name][index] for name in COLUMNS if name in given})
            results.append(function(**{name: arguments[name] for name in wanted}))
        return results

    def plain(completions: list[Text], log_metric: Any, log_extra: Any, **given: Any) -> list[Any]:
        return _scores(call_for_each(completions, given), log_metric, log_extra)

    async def side_by_side(completions: list[Text], log_metric: Any, log_extra: Any, **given: Any) -> list[Any]:
        return _scores(await asyncio.gather(*call_for_each(completions, given)), log_metric, log_extra)

    return side_by_side if inspect.iscoroutinefunction(function) else plain


def _check_parameters(spec: str, function: Callable[..., Any], columns: Sequence[str]) -> None:
    for parameter in usercode.named_parameters(function):
        if parameter.default is not parameter.empty:
            continue
        require(
            parameter.name in _ARGUMENTS,
            f'--reward {spec} takes "{parameter.name}", but a reward in verl\'s form gets only '
            f"{', '.join(_ARGUMENTS)}. Give that argument a default.",
        )
        require(
            parameter.name != "ground_truth" or "reward_model" in columns or "ground_truth" in columns,
            f'--reward {spec} takes "ground_truth", which comes from a column "reward_model" or "ground_truth". The '
            f"data has neither (found: {', '.join(columns) or 'none'}). Rename the column.",
        )


def _arguments(completion: Text, row: dict[str, Any]) -> dict[str, Any]:
    reward_model = structure(row.get("reward_model"))  # in a table, a cell holds it as JSON
    is_nested = isinstance(reward_model, dict) and "ground_truth" in reward_model
    return {
        "data_source": row.get("data_source"),
        "solution_str": "\n".join(turn["content"] for turn in as_messages(completion, "assistant")),
        "ground_truth": reward_model["ground_truth"] if is_nested else row.get("ground_truth"),
        "extra_info": structure(row.get("extra_info")) or {},
    }


def _scores(results: list[Any], log_metric: Callable[..., None], log_extra: Callable[..., None]) -> list[Any]:
    """Each result's score. A dict's other entries are logged for each episode, and their numbers as metrics too."""
    details = [result if isinstance(result, dict) else {} for result in results]
    for name in dict.fromkeys(name for entries in details for name in entries if name != "score"):
        values = [usercode.as_json(entries.get(name)) for entries in details]
        log_extra(str(name), values)
        for value in values:
            if isinstance(value, int | float):
                log_metric(str(name), value)
    # A dict without a score stays as it is, and is then refused as no number.
    return [result.get("score", result) if isinstance(result, dict) else result for result in results]
