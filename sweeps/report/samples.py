"""The report's texts: rollouts, the same prompts before and after, and the pairs that a model gets wrong."""

import base64
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from common import records
from common.files import file_digest, images
from common.messages import Stop
from sweeps.lib.results import Result
from sweeps.report.scored import SampleFile

_SHOWN_ROLLOUTS = 4
_SHOWN_PROMPTS = 20
_SHOWN_PAIRS = 10

Line = dict[str, Any]


class Table(NamedTuple):
    """A table of the page. Each cell is a list of texts, such as turns."""

    kind: str  # its CSS class
    title: str
    header: list[str]
    rows: list[list[list[str]]]
    thumbnails: dict[str, str] = {}  # each a JPEG in base64, by the name that texts mention it by

    def pieces(self, text: str) -> list[tuple[str, str]]:
        """A cell's text as pairs of plain text and the thumbnail that follows it, if any."""
        pieces = []
        start = 0
        for mention in images.MENTION.finditer(text):
            if mention[1] in self.thumbnails:
                pieces.append((text[start : mention.start()], self.thumbnails[mention[1]]))
                start = mention.end()
        return [*pieces, (text[start:], "")]


def of_run(result: Result) -> Iterator[Table]:
    """The tables of one run. The page leaves out any that has no rows."""
    yield _with_thumbnails(_last_rollouts(result), result.path)
    if result.evaluations:
        yield _with_thumbnails(_first_and_last_evaluation(result), result.path)
    yield _with_thumbnails(_worst_pairs(result), result.path)


def _with_thumbnails(table: Table, run_dir: Path) -> Table:
    paths = [run_dir / images.THUMBNAILS / f"{digest}.jpg" for digest in images.MENTION.findall(str(table.rows))]
    return table._replace(thumbnails={path.stem: _base64(path.read_bytes()) for path in paths if path.is_file()})


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _rollouts_backwards(result: Result) -> Iterator[Line]:
    return (line for line, *_ in records.read_backwards(result.path / "rollouts.jsonl"))


def _last_rollouts(result: Result) -> Table:
    trained = (line for line in _rollouts_backwards(result) if not line.get("eval"))
    rows = [
        [[str(line["step"])], _rewards(line), _turns(line.get("prompt")), _reply(line)]
        for line in islice(trained, _SHOWN_ROLLOUTS)
    ]
    rows.reverse()
    return Table("rollouts", f"Last rollouts of {result.path.name}", ["step", "reward", "prompt", "completion"], rows)


def _first_and_last_evaluation(result: Result) -> Table:
    """The two evaluations side by side. Only the two ends of rollouts.jsonl are read."""
    first_step, last_step = result.evaluations[0]["step"], result.evaluations[-1]["step"]
    head = takewhile(lambda line: line["step"] <= first_step, records.read_forwards(result.path / "rollouts.jsonl"))
    tail = list(takewhile(lambda line: line["step"] >= last_step, _rollouts_backwards(result)))
    tail.reverse()
    sides = {
        f"step {first_step}": [line for line in head if line.get("eval") and line["step"] == first_step],
        f"step {last_step}": [line for line in tail if line.get("eval") and line["step"] == last_step],
    }
    return _side_by_side(f"The first and the last evaluation of {result.path.name}", sides)


def _worst_pairs(result: Result) -> Table:
    rows = [
        [[f"{pair['margin']:.3g}", pair["where"]], [pair["prompt"]], [pair["chosen"]], [pair["rejected"]]]
        for pair in result.by_row.get("worst", [])[:_SHOWN_PAIRS]
    ]
    title = f"Held-out pairs that {result.path.name} gets most wrong. Check their labels"
    return Table("pairs", title, ["margin", "prompt", "labelled better", "labelled worse"], rows)


def of_files(files: list[SampleFile]) -> Table:
    """The samples in files that sweeps.generate wrote, side by side, with any scores."""
    paths: dict[str, Path] = {}  # of the images, by digest
    sides = {str(file.path): [_with_markers(line, file.path, paths) for line in file.first_lines] for file in files}
    table = _side_by_side("Samples", sides)
    if not table.rows:
        raise Stop(f"No prompt has a completion in all of {', '.join(sides)}. Generate them from the same data.")
    thumbnails = {}
    for digest in set(images.MENTION.findall(str(table.rows))) & paths.keys():
        with suppress(OSError, images.UnreadableImage):
            thumbnails[digest] = _base64(images.thumbnail(paths[digest].read_bytes()))
    return table._replace(thumbnails=thumbnails)


def _with_markers(line: Line, file: Path, paths: dict[str, Path]) -> Line:
    """A sample whose prompt names its images as a run's logs do. Their files are added to `paths`."""
    written = line.get("images")
    prompt = json.dumps(line.get("prompt"))
    for name in written if isinstance(written, list) else ():
        path = file.parent / str(name)
        marker = "<image: no file>"
        if os.path.isfile(path):
            digest = file_digest(path)[: images.DIGEST_DIGITS]
            paths[digest] = path
            marker = f"<image:{digest}>"
        prompt = prompt.replace("<image>", marker, 1)
    return line | {"prompt": json.loads(prompt)}


def _side_by_side(title: str, sides: dict[str, list[Line]]) -> Table:
    """A table with each side's first completion of the prompts that all sides have."""
    columns = [_first_line_by_prompt(lines) for lines in sides.values()]
    shared = [prompt for prompt in reversed(columns[0]) if all(prompt in column for column in columns)]
    rows = []
    for prompt in shared[:_SHOWN_PROMPTS]:
        replies = [_reply(column[prompt]) + _rewards(column[prompt], is_labelled=True) for column in columns]
        rows.append([_turns(json.loads(prompt)), *replies])
    return Table("before-after", title, ["prompt", *sides], rows)


def _first_line_by_prompt(lines: list[Line]) -> dict[str, Line]:
    """Each prompt, as JSON, with its first line. The prompts are in reverse order."""
    return {json.dumps(line.get("prompt")): line for line in reversed(lines)}


def _rewards(line: Line, is_labelled: bool = False) -> list[str]:
    """A text for the line's total, and one for each named reward. A run logs rewards, and sweeps.score scores."""
    total = "reward" if "step" in line and "reward" in line else "score"
    texts = []
    for name, value in line.items():
        shown = f"{value:.4g}" if isinstance(value, float) else value
        if name == total:
            texts.append(f"{total} {shown}" if is_labelled else str(shown))
        elif name.startswith(f"{total}/"):
            texts.append(f"{name.removeprefix(f'{total}/')}: {shown}")
    return texts


def _reply(line: Line) -> list[str]:
    """The turns that the model produced. In a line of sweeps.generate, `messages` is the row's column and no reply."""
    is_episode = "step" in line and "messages" in line
    return _turns(line["messages"] if is_episode else line.get("completion"))


def _turns(text: Any) -> list[str]:
    is_chat = isinstance(text, list) and all(isinstance(turn, dict) and "role" in turn for turn in text)
    return [_turn_text(turn) for turn in text] if is_chat else [str(text)]


def _turn_text(turn: dict[str, Any]) -> str:
    parts = []
    if "reasoning_content" in turn:
        parts.append(f"[reasoning] {turn['reasoning_content']}")
    if turn.get("content"):
        parts.append(str(turn["content"]))
    for call in turn.get("tool_calls") or ():
        function = call["function"]
        parts.append(f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})")
    return f"{turn['role']}: " + "\n".join(parts)
