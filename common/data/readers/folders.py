"""Finds the data files of one split in a folder."""

from collections import Counter
from pathlib import Path

from common.data.readers.documents import has_document_extension
from common.data.readers.splits import COMPRESSION, SPLITS, choose_split, is_held_out, split_of, splits_of_documents
from common.files import read_json
from common.messages import require, say

_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".xls", ".ods")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def has_data_extension(name: str) -> bool:
    return COMPRESSION.sub("", name).lower().endswith(_EXTENSIONS)


def folder_files(folder: Path, role: str, split: str | None) -> list[Path]:
    """The files of `split`, or else of the split that suits `role`. The folder may come from `save_to_disk`."""
    if (folder / "dataset_dict.json").is_file():
        chosen = choose_split(folder, read_json(folder / "dataset_dict.json")["splits"], role, split)
        return folder_files(folder / chosen, "any", None)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _saved_dataset_files(folder, role, split)

    all_files = sorted(_walk(folder, set()))
    data_files = [path for path in all_files if has_data_extension(path.name)]
    documents = [path for path in all_files if has_document_extension(path)]
    require(
        data_files or documents,
        f"{folder} holds no data files ({', '.join(_EXTENSIONS)}), and no .txt or .md files. Pass a file by its name.",
    )
    files = _files_of_split(folder, data_files or documents, role, split)  # a README beside data files is no data
    if others := [path.name for path in sorted(set(all_files) - set(files))]:
        say(f"{folder}: reading {len(files)} file(s) as {role} data, leaving {len(others)} ({', '.join(others[:5])})")
    check_files(files)
    return files


def _saved_dataset_files(folder: Path, role: str, split: str | None) -> list[Path]:
    """The files of a single split that `save_to_disk` wrote."""
    state = read_json(folder / "state.json")
    saved_split = state.get("_split") or ""
    require(split in (None, saved_split), f"{folder} holds one split only. Leave out @{split}.")
    if role == "train" and is_held_out(saved_split):
        choose_split(folder, [saved_split], role, split)  # stops the run, unless the user named this split
    return [folder / entry["filename"] for entry in state["_data_files"]]


def _files_of_split(folder: Path, files: list[Path], role: str, split: str | None) -> list[Path]:
    """The files that are named for the chosen split, or all files if no split is asked for and none is named."""
    names = [path.relative_to(folder) for path in files]
    are_documents = has_document_extension(files[0])
    splits = splits_of_documents(names, split) if are_documents else [split_of(name, split) for name in names]
    by_split: dict[str, list[Path]] = {}
    for path, file_split in zip(files, splits, strict=True):
        by_split.setdefault(file_split, []).append(path)
    named_splits = sorted(by_split.keys() - {""})  # "" has the files that are named for no split
    if not split and not named_splits:
        return files
    require(named_splits, f"No file in {folder} has {split!r} in its name. Leave out @{split}.")
    all_files_are_named = "" not in by_split
    # Among documents, train.md may be just one page of many, so the user must name the split.
    can_choose = not are_documents and any(name in SPLITS[role] for name in named_splits)
    require(
        all_files_are_named or split or can_choose,
        f"{folder} mixes files named for a split ({', '.join(named_splits)}) with others. Pass the one file to use, "
        f"a pattern in quotes such as '{folder}/**/*{files[0].suffix}', or {folder}@{named_splits[0]}.",
    )
    return by_split[choose_split(folder, named_splits, role, split)]


def _walk(folder: Path, seen: set[Path]) -> list[Path]:
    """All files but hidden ones and metadata, through links too. A folder that several paths lead to is read once."""
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    # Excel keeps a lock file named ~$NAME beside a workbook that is open.
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$"))]
    files = [path for path in entries if not path.is_dir() and path.name not in _METADATA]
    for path in entries:
        if path.is_dir():
            files += _walk(path, seen)
    return files


def check_files(files: list[Path]) -> None:
    """Stop at a broken link, or at a file that is there in several formats, as a.jsonl and a.parquet are."""
    for path in files:
        require(path.is_file(), f"{path} is a link that leads to no file. Restore what it names, or remove it.")
    for stem, count in Counter(map(_without_extensions, files)).items():
        require(
            count == 1, f"{stem} is there in {count} formats, which would repeat its rows. Pass the one file to use."
        )


def _without_extensions(path: Path) -> Path:
    uncompressed = path.with_name(COMPRESSION.sub("", path.name))
    return uncompressed.with_suffix("") if has_data_extension(uncompressed.name) else uncompressed
