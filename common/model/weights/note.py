"""An export's note, plaintune.json: how the model's inputs were rendered, and what the other files must hold."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from common.data.chat.chat import Chat
from common.files import file_digest, read_json, write_json
from common.hub import ADAPTER_CONFIG, EXPORT_NOTE, LOCAL, PLACES, places_file, weight_paths
from common.messages import Stop

FORMAT = 1

Digests = dict[str, tuple[int, str]]
"""Each file's size and hash, by its name."""


def digests_of(paths: Iterable[Path]) -> Digests:
    return {path.name: (path.stat().st_size, file_digest(path)) for path in paths}


def write_note(partial: Path, folder: Path, chat: Chat, fields: dict[str, Any], known_digests: Digests) -> None:
    """Writes the note into `partial`, which will be renamed to `folder`. All other files must be there already.

    Local paths among the `fields` go into a file beside `folder`, and the note has a placeholder for each.
    `known_digests` has the files that are hashed already. The others are hashed here.
    """
    local_paths = {name: fields[name] for name in PLACES if Path(fields.get(name, "")).is_absolute()}
    if local_paths:
        write_json(places_file(folder), local_paths)
    skipped = (*known_digests, "README.md")  # the README gets no digest, since people edit it
    new_digests = digests_of(path for path in partial.iterdir() if path.name not in skipped)
    digests = dict(sorted((known_digests | new_digests).items()))
    note = {
        "format": FORMAT,
        "raw_text": chat.template is None,
        "template_args": chat.arguments_in_use,
        **fields,
        **dict.fromkeys(local_paths, LOCAL),
        "files": list(digests),
        "digests": digests,
    }
    write_json(partial / EXPORT_NOTE, note)


def is_whole(folder: Path) -> bool:
    """Whether every file of an export is as it was written."""
    is_adapter = folder.name.endswith("adapter")
    try:
        # An adapter may lack a note. For a model, a missing note raises an error, and so counts as damage.
        is_adapter_without_note = is_adapter and not (folder / EXPORT_NOTE).is_file()
        note = {} if is_adapter_without_note else read_json(folder / EXPORT_NOTE)
        if "digests" in note:
            return all(_is_unchanged(folder, name, size, digest) for name, (size, digest) in note["digests"].items())
        return _files_parse(folder, note.get("files", ()), is_adapter)
    except (OSError, ValueError, SafetensorError, Stop):
        return False


def _is_unchanged(folder: Path, name: str, size: int, digest: str) -> bool:
    """Whether a file has this size and hash. Weights are hashed only if they were modified after the note."""
    stat = (folder / name).stat()
    if stat.st_size != size:
        return False
    if name.endswith(".safetensors") and stat.st_mtime_ns <= (folder / EXPORT_NOTE).stat().st_mtime_ns:
        return True
    return file_digest(folder / name) == digest


def _files_parse(folder: Path, listed: Iterable[str], is_adapter: bool) -> bool:
    """Checks an export of version 0.1.0, whose note has no digests. A missing or damaged file raises an error."""
    for path in weight_paths(folder, "adapter_model.safetensors" if is_adapter else "model.safetensors"):
        with safe_open(path, "numpy"):  # opening checks the file's length
            pass
    for path in folder.glob("*.json"):
        json.loads(path.read_bytes())
    required = [ADAPTER_CONFIG] if is_adapter else ["config.json", "tokenizer_config.json"]
    return all((folder / name).stat().st_size > 0 for name in (*required, *listed))
