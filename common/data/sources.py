"""Turns a --data value into files: a file, a folder, a pattern, `save_to_disk` output, a Hub data set, or `demo`."""

import glob
import os
import re
from collections import Counter
from pathlib import Path

from common import distributed
from common.data import demo
from common.files import cache_dir, digest, read_json, writing
from common.messages import Stop, require, say

_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".xls", ".ods")
_COMPRESSION = re.compile(r"\.(gz|xz|bz2|zstd?)$", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLITS = {"train": ("train",), "eval": ("test", "validation", "valid", "val", "dev", "eval")}
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?")


def data_files(spec: str, role: str, responses: int) -> list[Path]:
    """The files behind `spec`. `role` ("train" or "eval") picks the split unless `spec` ends in @SPLIT."""
    if spec == "demo":
        return [demo.write(responses, role)]
    name, split = spec, None
    if not Path(spec).expanduser().exists() and "@" in spec:
        name, split = spec.rsplit("@", 1)
    path = Path(name).expanduser()
    if path.is_file():
        require(split is None, f"{name} is one file, so it has no split {split!r}. Leave out @{split}.")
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
    if not split and (len(similar) == 1 or (len(available) == 1 and role == "train")):
        return (similar or available)[0]
    raise Stop(
        f"{source} has no split {split or _SPLITS[role][0]!r} (found: {', '.join(available)}). "
        f"Name one, as in {source}@{available[0]}."
    )


def _folder_files(folder: Path, role: str, split: str | None) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        chosen = _choose_split(folder, read_json(folder / "dataset_dict.json")["splits"], role, split)
        return _folder_files(folder / chosen, role, None)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        require(split is None, f"{folder} holds one split only. Leave out @{split}.")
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
        splits = datasets.load_dataset(name, config)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise Stop(
            f"{name} is not a path here, and it did not load as a Hub data set ({cause}). Check the name and the "
            f"network. Write {name}:CONFIG@SPLIT to choose a part; for a gated data set, run `hf auth login`."
        ) from None
    rows = splits[_choose_split(f"{name}:{config}" if config else name, list(splits), role, split)]
    if rows.cache_files:
        return [entry["filename"] for entry in rows.cache_files]
    path = cache_dir("hub") / f"{digest(name, config, role, split)}.parquet"  # `datasets` kept it in memory
    with writing(path) as partial:
        rows.to_parquet(partial)
    return [str(path)]
