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
from common.data import demo
from common.data.readers import Row, read_rows
from common.files import cache_dir, digest, read_json, writing
from common.messages import Stop, require, say

_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".xls", ".ods")
_COMPRESSION = re.compile(r"\.(gz|xz|bz2|zstd?)$", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLITS = {"train": ("train",), "any": ("train",), "eval": ("test", "validation", "valid", "val", "dev", "eval")}
_SLICED = re.compile(r"(?P<source>.*@[^@]*?)\[\s*(?P<start>-?\d{1,18}%?)?\s*:\s*(?P<stop>-?\d{1,18}%?)?\s*\]")
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?")


class Source(NamedTuple):
    files: list[Path]
    bounds: tuple[str, str] = ("", "")  # of a slice, as they were typed: numbers of rows, or percentages
    test_files: tuple[int, ...] = ()  # the indices of those that a pattern took in beside the train split

    def rows(self, known_columns: Collection[str], notes: Counter[str]) -> Iterator[Row]:
        def every_row(notes: Counter[str]) -> Iterator[Row]:
            return (row for path in self.files for row in read_rows(path, known_columns, notes))

        count = sum(1 for _ in every_row(Counter())) if re.search("[-%]", "".join(self.bounds)) else sys.maxsize
        start, stop = (
            round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound) if bound else None
            for bound in self.bounds
        )
        return itertools.islice(every_row(notes), *slice(start, stop).indices(count))


def find_source(spec: str, role: str, responses: int) -> Source:
    """`role` picks the split unless `spec` ends in @SPLIT. It is "train", "eval", or "any" where nothing is trained."""
    if (sliced := _SLICED.fullmatch(spec)) and not Path(spec).expanduser().exists():
        source = find_source(sliced["source"].removesuffix("@"), role, responses)
        return source._replace(bounds=(sliced["start"] or "", sliced["stop"] or ""))
    files = _files(spec, role, responses)
    if role != "train" or not set("*?[") & set(spec) or Path(spec).expanduser().exists():
        return Source(files)
    paths = [path.absolute() for path in files]
    top = os.path.commonpath([path.parent for path in paths])
    test_files = tuple(at for at, path in enumerate(paths) if _is_test_file(path.relative_to(top)))
    require(
        len(test_files) < len(files),
        f"{spec} matches only files of a test split. To train on one all the same, pass it by its name.",
    )
    return Source(files, test_files=test_files)


def refuse_test_files(specs: list[str]) -> None:
    """A shell turns a pattern without quotes into names, among which a test file would be trained."""
    tests = [spec for spec in specs if (path := Path(spec).expanduser()).is_file() and _is_test_file(Path(path.name))]
    if 0 < len(tests) < len(specs):
        split = _split_of(Path(Path(tests[0]).name), None)
        raise Stop(
            f"{tests[0]} is named as a test split, but is in --data. Move it to --eval-data, or put the pattern in "
            f"quotes, which leaves it out. To train on it all the same, write {tests[0]}@{split}."
        )


def _is_test_file(path: Path) -> bool:
    """Its name, or a folder's, begins or ends with the split's. unit_test_generation.jsonl is none."""
    names = [*path.parts[:-1], Path(_COMPRESSION.sub("", path.name)).stem]
    words = [
        [w for w in re.findall("[a-z]+", name.lower()) if w not in ("of", "part", "shard", "set", "v")]
        for name in names
    ]
    ends = {word for own in words for word in own[:1] + own[-1:]}
    return _is_held_out(_split_of(path, None)) and not ends.isdisjoint(_SPLITS["eval"])


def _is_held_out(split: str) -> bool:
    return bool(set(re.findall("[a-z]+", split.lower())) & set(_SPLITS["eval"])) and "train" not in split.lower()


def _files(spec: str, role: str, responses: int) -> list[Path]:
    if spec == "demo":
        return [demo.write(responses, "eval" if role == "eval" else "train")]
    if spec == "seeds" and not Path(spec).exists():
        return [demo.write_seeds()]
    name, split = spec, None
    if not Path(spec).expanduser().exists() and "@" in spec:
        name, split = spec.rsplit("@", 1)
    path = Path(name).expanduser()
    require(not (split or "").endswith("]"), f"{spec}: write a slice as {name}@train[:1000], [10:20] or [:5%].")
    if path.is_file():
        require(
            split in (None, _split_of(Path(path.name), None)),
            f"{name} is one file, so it has no split {split!r}. Leave out @{split}.",
        )
        return [path]
    if path.is_dir():
        return _folder_files(path, role, split)
    require(not path.exists(), f"{name} is a pipe or a device, but data is read more than once. Save it to a file.")
    if set("*?[") & set(spec):
        found = map(Path, sorted(glob.glob(os.path.expanduser(spec), recursive=True)))
        files = [file for path in found for file in (_folder_files(path, role, None) if path.is_dir() else [path])]
        require(files, f"No file matches {spec}. Check the pattern.")
        say(f"{spec}: reading {len(files)} file(s) as {role} data ({', '.join(path.name for path in files[:5])})")
        return _once_each(list(dict.fromkeys(files)))
    match = _HUB_NAME.fullmatch(name)
    if not match or _is_data(name):
        raise Stop(f"{name} does not exist. Pass a file, a folder, `demo`, or a Hub data set as OWNER/NAME.")
    return _hub_files(match["name"], match["config"], role, split)


def _choose_split(source: object, available: list[str], role: str, split: str | None) -> str:
    for wanted in [split] if split else _SPLITS[role]:
        if wanted in available:
            return wanted
    similar = [name for name in available if name.startswith(_SPLITS[role])]
    if not split and len(similar) == 1:
        return similar[0]
    if not split and len(available) == 1 and role != "eval":
        require(
            role == "any" or not _is_held_out(available[0]),
            f"{source} has only the split {available[0]!r}, which is meant for evaluation. To train on it all the "
            f"same, write {source}@{available[0]}.",
        )
        return available[0]
    raise Stop(
        f"{source} has no split {split or _SPLITS[role][0]!r} (found: {', '.join(available)}). "
        f"Name one, as in {source}@{available[0]}."
    )


def _folder_files(folder: Path, role: str, split: str | None) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        chosen = _choose_split(folder, read_json(folder / "dataset_dict.json")["splits"], role, split)
        return _folder_files(folder / chosen, "any", None)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        own = read_json(folder / "state.json").get("_split") or ""
        require(split in (None, own), f"{folder} holds one split only. Leave out @{split}.")
        if role == "train" and _is_held_out(own):
            _choose_split(folder, [own], role, split)
        return [folder / entry["filename"] for entry in read_json(folder / "state.json")["_data_files"]]

    found = sorted(_walk(folder, set()))
    files = [path for path in found if _is_data(path.name)]
    require(files, f"{folder} holds no data files ({', '.join(_EXTENSIONS)}). Pass a file by its name.")
    by_split: dict[str, list[Path]] = {}
    for path in files:
        by_split.setdefault(_split_of(path.relative_to(folder), split), []).append(path)
    if split or by_split.keys() != {""}:
        named = sorted(by_split.keys() - {""})
        require(named, f"No file in {folder} has {split!r} in its name. Leave out @{split}.")
        require(
            "" not in by_split or split or set(named) & set(_SPLITS[role]),
            f"{folder} mixes files named for a split ({', '.join(named)}) with others. Pass the one file to use.",
        )
        files = by_split[_choose_split(folder, named, role, split)]
    if others := [path.name for path in found if path not in files]:
        say(f"{folder}: reading {len(files)} file(s) as {role} data, leaving {len(others)} ({', '.join(others[:5])})")
    return _once_each(files)


def _is_data(name: str) -> bool:
    return _COMPRESSION.sub("", name).lower().endswith(_EXTENSIONS)


def _walk(folder: Path, seen: set[Path]) -> list[Path]:
    """All but hidden files, through links too. A folder that several paths lead to is read once."""
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$"))]
    files = [path for path in entries if not path.is_dir() and path.name not in _METADATA]
    return files + [file for path in entries if path.is_dir() for file in _walk(path, seen)]


def _once_each(files: list[Path]) -> list[Path]:
    for path in files:
        require(path.is_file(), f"{path} is a link that leads to no file. Restore what it names, or remove it.")
    stems = (path.with_name(_COMPRESSION.sub("", path.name)) for path in files)
    for stem, count in Counter(path.with_suffix("") if _is_data(path.name) else path for path in stems).items():
        require(
            count == 1, f"{stem} is there in {count} formats, which would repeat its rows. Pass the one file to use."
        )
    return files


def _split_of(path: Path, wanted: str | None) -> str:
    """The split that a file is named for, or "". train-00001.json is train, but train_sft.json is its own."""
    for part in reversed(path.parts):
        for name in filter(None, (wanted, *_SPLITS["train"], *_SPLITS["eval"])):
            suffix = "" if name == wanted else "(?:_(?!part|shard)[a-z]+)*"
            if found := re.search(f"(?<![a-z]){re.escape(name.lower())}{suffix}(?![a-z])", part.lower()):
                return name if name == wanted else found[0]
    return ""


def _hub_files(name: str, config: str | None, role: str, split: str | None) -> list[Path]:
    what = f"data {digest(name, config, role, split)}"
    return list(map(Path, distributed.once_on_each_node(what, lambda: _from_the_hub(name, config, role, split))))


def _from_the_hub(name: str, config: str | None, role: str, split: str | None) -> list[str]:
    import datasets

    try:
        if config is None and len(configs := datasets.get_dataset_config_names(name)) > 1 and "main" in configs:
            config = "main"
        files = datasets.load_dataset_builder(name, config).config.data_files
        chosen = _choose_split(f"{name}:{config}" if config else name, list(map(str, files)), role, split)
        only = {"data_files": {chosen: files[chosen]}, "verification_mode": "no_checks"}  # or every split is downloaded
        rows = datasets.load_dataset(name, config, split=chosen, **only)
    except Stop:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise Stop(
            f"{name} is not a path here, and it did not load as a Hub data set ({cause}). Check the name and the "
            f"network. Write {name}:CONFIG@SPLIT to choose a part; for a gated data set, run `hf auth login`."
        ) from None
    if rows.cache_files:
        return [entry["filename"] for entry in rows.cache_files]
    path = cache_dir("hub") / f"{digest(name, config, role, split)}.parquet"  # `datasets` kept it in memory
    with writing(path) as partial:
        rows.to_parquet(partial)
    return [str(path)]
