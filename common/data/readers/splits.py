"""Tells a split by the name of a file, a folder or a sheet, and chooses the split that suits a role."""

import re
from pathlib import Path

from common.messages import Stop, require

SPLITS = {"train": ("train",), "any": ("train",), "eval": ("test", "validation", "valid", "val", "dev", "eval")}
"""The usual names of splits, by the role of the rows. "any" is for a tool that trains nothing."""

COMPRESSION = re.compile(r"\.(gz|xz|bz2|zstd?)$", re.IGNORECASE)
"""For file names only. `open_bytes` in common/files/text.py decompresses a file by its first bytes, and
`_read_errors` in readers/files.py lists the errors that decompressing can raise."""

_SHARD_WORDS = ("of", "part", "shard", "set", "v")  # as in test-00001-of-00004 or test_set_v2
_SPLIT_SUFFIX = "(?:_(?!part|shard)[a-z]+)*"  # more words of a split's name: the _sft of train_sft, but not _part


def is_held_out(split: str) -> bool:
    """Whether a split of this name is meant for evaluation."""
    words = set(re.findall("[a-z]+", split.lower()))
    return not words.isdisjoint(SPLITS["eval"]) and "train" not in split.lower()


def split_of(path: Path, wanted: str | None) -> str:
    """The split that a file is named for, or "". train-00001.json is in train, but train_sft.json is in train_sft.

    The file's name counts before those of its folders, and the `wanted` split before the usual ones.
    """
    for part in reversed(path.parts):
        if wanted and _find_word(wanted, part):
            return wanted
        for name in (*SPLITS["train"], *SPLITS["eval"]):
            if name != wanted and (found := _find_word(name, part, suffix=_SPLIT_SUFFIX)):
                return found[0]  # the whole match, with its suffix
    return ""


def splits_of_documents(paths: list[Path], wanted: str | None) -> list[str]:
    """As `split_of`, for each of a folder's documents. Their names are often titles, such as unit-tests.md.

    So a split's word counts only as a whole name, as in test/a.md or wiki.test.txt, or where it is all that tells two
    names apart, as in wiki_train.txt and wiki_test.txt.
    """
    splits_by_pattern: dict[str, set[str]] = {}  # such as wiki_*.txt
    for path in paths:
        for name in path.parts:
            if split := split_of(Path(name), wanted):
                splits_by_pattern.setdefault(name.lower().replace(split, "*"), set()).add(split)

    def split_named_by(name: str) -> str:
        split = split_of(Path(name), wanted)
        if split and (split in name.lower().split(".") or len(splits_by_pattern[name.lower().replace(split, "*")]) > 1):
            return split
        return ""

    return [next(filter(None, map(split_named_by, reversed(path.parts))), "") for path in paths]


def _find_word(word: str, text: str, suffix: str = "") -> re.Match[str] | None:
    """Find `word` in any case, followed by the pattern `suffix`, with no letter on either side."""
    return re.search(f"(?<![a-z]){re.escape(word.lower())}{suffix}(?![a-z])", text.lower())


def is_test_file(path: Path) -> bool:
    """Whether the name of the file, or of a folder, begins or ends with the name of an evaluation split.

    Numbers and `_SHARD_WORDS` are passed over, so test_set_v2.jsonl is a test file. unit_test_generation.jsonl is not.
    """
    stem = Path(COMPRESSION.sub("", path.name)).stem
    first_and_last_words = set()
    for name in (*path.parts[:-1], stem):
        words = [word for word in re.findall("[a-z]+", name.lower()) if word not in _SHARD_WORDS]
        if words:
            first_and_last_words |= {words[0], words[-1]}
    return is_held_out(split_of(path, None)) and not first_and_last_words.isdisjoint(SPLITS["eval"])


def choose_split(source: object, available: list[str], role: str, split: str | None) -> str:
    """The `split` that the user named, or else the available one that suits `role`. `source` is for messages."""
    preferred = (split,) if split else SPLITS[role]
    for name in preferred:
        if name in available:
            return name
    if not split:
        similar = [name for name in available if name.startswith(SPLITS[role])]  # such as train_sft
        if len(similar) == 1:
            return similar[0]
        if len(available) == 1 and role != "eval":
            require(
                role == "any" or not is_held_out(available[0]),
                f"{source} has only the split {available[0]!r}, which is meant for evaluation. To train on it all the "
                f"same, write {source}@{available[0]}.",
            )
            return available[0]
    raise Stop(
        f"{source} has no split {preferred[0]!r} (found: {', '.join(available)}). "
        f"Name one, as in {source}@{available[0]}."
    )
