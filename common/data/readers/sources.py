"""Turns a --data value into files: a file, a folder, a pattern, `save_to_disk` output, a Hub data set, or `demo`."""

import glob
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from common import distributed
from common.data.readers.demo import write_demo, write_seeds
from common.data.readers.documents import has_document_extension
from common.data.readers.files import Row, is_workbook, read_rows
from common.data.readers.folders import check_files, folder_files, has_data_extension
from common.data.readers.splits import choose_split, is_test_file, split_of
from common.data.readers.tables import SheetChoice
from common.files import digest
from common.messages import Stop, require, say

# SOURCE@SPLIT[START:STOP], as in data@train[:5%]. The split and either bound may be empty.
_SLICED = re.compile(r"(?P<source>.*@[^@]*?)\[\s*(?P<start>-?\d{1,18}%?)?\s*:\s*(?P<stop>-?\d{1,18}%?)?\s*\]")
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?")  # OWNER/NAME or OWNER/NAME:CONFIG


class Source(NamedTuple):
    """The files that one value of --data stands for, and the part of them to read."""

    files: list[Path]
    bounds: tuple[str, str] = ("", "")  # of a slice, as they were typed: numbers of rows, or percentages
    test_files: tuple[int, ...] = ()  # the indices of the test files that a pattern matched beside the train split
    sheet: SheetChoice | None = None  # for any workbooks among the files
    hub_folder: Path | None = None  # as in `Row`

    def rows(self, known_columns: Collection[str], notes: Counter[str]) -> Iterator[Row]:
        # Counting the rows takes an extra pass, which only a negative bound or a percentage needs.
        row_count = sys.maxsize
        if any("-" in bound or "%" in bound for bound in self.bounds):
            row_count = sum(1 for _ in self._all_rows(known_columns, Counter()))
        start, stop = (_bound_in_rows(bound, row_count) for bound in self.bounds)
        start, stop, _ = slice(start, stop).indices(row_count)  # `islice` takes no negative bounds
        return itertools.islice(self._all_rows(known_columns, notes), start, stop)

    def _all_rows(self, known_columns: Collection[str], notes: Counter[str]) -> Iterator[Row]:
        for path in self.files:
            for row in read_rows(path, known_columns, notes, self.sheet):
                yield row._replace(hub_folder=self.hub_folder) if self.hub_folder else row


def _bound_in_rows(bound: str, row_count: int) -> int | None:
    if not bound:
        return None
    if bound.endswith("%"):
        return round(int(bound.removesuffix("%")) * row_count / 100)
    return int(bound)


def find_source(spec: str, role: str, responses: int) -> Source:
    """Find the files for one value of --data or --eval-data.

    `role` picks the split, unless `spec` ends in @SPLIT. It is "train", "eval", or "any" where nothing is trained.
    `responses` matters only to `demo`, which has prompts, demonstrations or pairs for 0, 1 or 2.
    """
    if (sliced := _SLICED.fullmatch(spec)) and not _exists(spec):
        source = find_source(sliced["source"].removesuffix("@"), role, responses)
        return source._replace(bounds=(sliced["start"] or "", sliced["stop"] or ""))
    workbook, _, sheet_name = spec.rpartition("@")
    if not _exists(spec) and is_workbook(Path(workbook).expanduser()):
        return Source([Path(workbook).expanduser()], sheet=SheetChoice(role, sheet_name))

    files = _files(spec, role, responses)
    sheet = SheetChoice(role) if any(map(is_workbook, files)) else None
    if role == "train" and _has_wildcards(spec) and not _exists(spec):
        return Source(files, test_files=_matched_test_files(spec, files), sheet=sheet)
    return Source(files, sheet=sheet, hub_folder=_hub_folder(spec))


def _hub_folder(spec: str) -> Path | None:
    """The data set's folder in the Hub's cache, or None if `spec` names local files."""
    name = spec.rsplit("@", 1)[0]
    hub_name = _HUB_NAME.fullmatch(name)
    if not hub_name or _exists(spec) or _exists(name):
        return None
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"datasets--{hub_name['name'].replace('/', '--')}")


def refuse_test_files(specs: list[str]) -> None:
    """Stop at a test file among training files, as when a shell has expanded a pattern that lacked quotes."""
    test_specs = []
    for spec in specs:
        path = Path(spec).expanduser()
        if path.is_file() and is_test_file(Path(path.name)):
            test_specs.append(spec)
    if 0 < len(test_specs) < len(specs):  # test files are mixed with other sources
        spec = test_specs[0]
        split = split_of(Path(Path(spec).name), None)
        raise Stop(
            f"{spec} is named as a test split, but is in --data. Move it to --eval-data, or put the pattern in "
            f"quotes, which leaves it out. To train on it all the same, write {spec}@{split}."
        )


def _exists(spec: str) -> bool:
    """Whether `spec` is a path as it stands, in which case no character in it has a special meaning."""
    return Path(spec).expanduser().exists()


def _has_wildcards(spec: str) -> bool:
    return any(character in spec for character in "*?[")


def _matched_test_files(pattern: str, files: list[Path]) -> tuple[int, ...]:
    """The indices of the test files among a pattern's matches. The folders that all matches share do not count."""
    paths = [path.absolute() for path in files]
    common_folder = os.path.commonpath([path.parent for path in paths])
    test_files = tuple(index for index, path in enumerate(paths) if is_test_file(path.relative_to(common_folder)))
    require(
        len(test_files) < len(files),
        f"{pattern} matches only files of a test split. To train on one all the same, pass it by its name.",
    )
    return test_files


def _files(spec: str, role: str, responses: int) -> list[Path]:
    if spec == "demo":
        return [write_demo(responses, "eval" if role == "eval" else "train")]
    if spec == "seeds" and not Path(spec).exists():
        return [write_seeds()]
    name, split = spec, None
    if not _exists(spec) and "@" in spec:
        name, split = spec.rsplit("@", 1)
        require(not split.endswith("]"), f"{spec}: write a slice as {name}@train[:1000], [10:20] or [:5%].")

    path = Path(name).expanduser()
    if path.is_file():
        require(
            split in (None, split_of(Path(path.name), None)),
            f"{name} is one file, so it has no split {split!r}. Leave out @{split}.",
        )
        return [path]
    if path.is_dir():
        return folder_files(path, role, split)
    require(not path.exists(), f"{name} is a pipe or a device, but data is read more than once. Save it to a file.")
    if _has_wildcards(spec):
        return _pattern_files(spec, role)
    hub_name = _HUB_NAME.fullmatch(name)
    if not hub_name or has_data_extension(name) or has_document_extension(path):
        raise Stop(f"{name} does not exist. Pass a file, a folder, `demo`, or a Hub data set as OWNER/NAME.")
    return _hub_files(hub_name["name"], hub_name["config"], role, split)


def _pattern_files(pattern: str, role: str) -> list[Path]:
    files = []
    for match in sorted(glob.glob(os.path.expanduser(pattern), recursive=True)):
        path = Path(match)
        files += folder_files(path, role, None) if path.is_dir() else [path]
    require(files, f"No file matches {pattern}. Check the pattern.")
    files = list(dict.fromkeys(files))  # ** can match both a folder and what is in it
    say(f"{pattern}: reading {len(files)} file(s) as {role} data ({', '.join(path.name for path in files[:5])})")
    check_files(files)
    return files


def _hub_files(name: str, config: str | None, role: str, split: str | None) -> list[Path]:
    """The files of a Hub data set, which one rank on each node downloads."""
    key = f"data {digest(name, config, role, split)}"
    filenames = distributed.once_on_each_node(key, lambda: _from_the_hub(name, config, role, split))
    return [Path(filename) for filename in filenames]


def _from_the_hub(name: str, config: str | None, role: str, split: str | None) -> list[str]:
    """Download a data set, and return the Arrow files of the chosen split in the cache of `datasets`."""
    import datasets

    try:
        try:
            splits = datasets.load_dataset(name, config, keep_in_memory=False)
        except ValueError as error:
            # With no default configuration, the error lists the configurations. If "main" is among them, it is used.
            if config or "main" not in str(error):
                raise
            splits = datasets.load_dataset(name, "main", keep_in_memory=False)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise Stop(
            f"{name} is not a path here, and it did not load as a Hub data set ({cause}). Check the name and the "
            f"network. Write {name}:CONFIG@SPLIT to choose a part; for a gated data set, run `hf auth login`."
        ) from None
    chosen = choose_split(f"{name}:{config}" if config else name, list(map(str, splits)), role, split)
    return [entry["filename"] for entry in splits[chosen].cache_files]
