"""The lines in which a run tells of its steps and its evaluations."""

from common.records import Record

_USUAL_VALUES = {  # an evaluation's line has these only when they differ
    **dict.fromkeys(("truncated", "out_of_turns", "tool_calls", "tool_errors", "failed"), 0),
    **dict.fromkeys(("unscored", "task_unscored"), 0),
    "turns": 1,
}
_ONLY_IN_THE_FILE = ("count", "min_reward", "flat_groups")


def describe_step(record: Record) -> str:
    parts = [f"{name} {record[f'train/{name}']:.4f}" for name in ("loss", "reward") if f"train/{name}" in record]
    parts.append(f"{record.get('perf/tokens_per_second', 0):,.0f} tokens/s")
    return ", ".join(parts)


def describe_evaluation(record: Record) -> str:
    """A line for all rows, and then one for each source or environment that was evaluated apart."""
    figures = {name.removeprefix("eval/"): value for name, value in record.items() if name.startswith("eval/")}
    parts = [name.removesuffix("count") for name in figures if name.endswith("/count") and name.count("/") == 1]
    of_all_rows = {name: value for name, value in figures.items() if not name.startswith(tuple(parts))}
    lines = [f"eval on {_describe_figures(of_all_rows)}"]
    for part in parts:
        of_part = {name.removeprefix(part): value for name, value in figures.items() if name.startswith(part)}
        lines.append(f"  {part.removesuffix('/')}, {_describe_figures(of_part)}")
    return "\n".join(lines)


def _describe_figures(figures: Record) -> str:
    left_out = {*_ONLY_IN_THE_FILE, *_repeats_of_the_reward(figures)}
    labels = {}
    if "pass@1" in figures and figures["pass@1"] == figures.get("reward"):  # the reward is then 0 or 1
        left_out.add("reward")
        labels["pass@1"] = "reward and pass@1"
    texts = []
    for name, value in figures.items():
        if name in left_out or name.endswith(("_low", "_high")) or value == _USUAL_VALUES.get(name):
            continue
        text = f"{labels.get(name, name)} {value:.4f}"
        if f"{name}_low" in figures:
            text += f" (95%: {figures[f'{name}_low']:.3f} to {figures[f'{name}_high']:.3f})"
        texts.append(text)
    return f"{figures['count']} rows: {', '.join(texts)}"


def _repeats_of_the_reward(figures: Record) -> list[str]:
    """The rewards that only say again what another one says, as all do in a run with one source and no failures."""

    def is_equal(name: str, other: str) -> bool:
        return name in figures and other in figures and abs(figures[name] - figures[other]) < 1e-9

    sources = [name for name in figures if name.startswith("reward/") and name.count("/") == 1]
    repeats = []
    if is_equal("finished_reward", "reward"):
        repeats.append("finished_reward")
    if any(is_equal("task_reward", other) for other in ("reward", *sources)):
        repeats.append("task_reward")
    if len(sources) == 1 and is_equal(sources[0], "reward"):
        repeats += sources
    return repeats
