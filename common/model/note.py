"""An export's own file, plaintune.json: how its inputs were rendered, and what its other files must hold."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from common.data.chat import Chat
from common.files import file_digest, read_json, write_json
from common.hub import ADAPTER_CONFIG, EXPORT_NOTE, LOCAL, PLACES, places_file, weight_paths
from common.messages import Stop

FORMAT = 1

Digests = dict[str, tuple[int, str]]
"""Each file's size and hash, by its name."""


def digests_of(paths: Iterable[Path]) -> Digests:
    return {path.name: (path.stat().st_size, file_digest(path)) for path in paths}


def write_note(partial: Path, folder: Path, chat: Chat, more: dict[str, Any], known: Digests) -> None:
    """Into `partial`, which will be `folder`, after all its other files, of which some are `known` already.

    Local paths go into a file beside it.
    """
    places = {name: more[name] for name in PLACES if Path(more.get(name, "")).is_absolute()}
    if places:
        write_json(places_file(folder), places)
    others = (path for path in partial.iterdir() if path.name not in (*known, "README.md"))  # people edit that one
    digests = dict(sorted((known | digests_of(others)).items()))
    note: dict[str, Any] = {"format": FORMAT, "raw_text": chat.template is None}
    note |= {"template_args": chat.arguments_in_use} | more | dict.fromkeys(places, LOCAL)
    note |= {"files": list(digests), "digests": digests}
    write_json(partial / EXPORT_NOTE, note)


def is_whole(folder: Path) -> bool:
    """Whether every file of an export is as it was written. Weights are hashed only if they were touched since.

    The notes of 0.1.0 have no digests, so the files of its exports are parsed.
    """
    try:
        is_adapter = folder.name.endswith("adapter")
        note = read_json(folder / EXPORT_NOTE) if (folder / EXPORT_NOTE).is_file() or not is_adapter else {}
        for name, (size, content) in note.get("digests", {}).items():
            found = (folder / name).stat()
            is_untouched = (
                name.endswith(".safetensors") and found.st_mtime_ns <= (folder / EXPORT_NOTE).stat().st_mtime_ns
            )
            if found.st_size != size or not (is_untouched or file_digest(folder / name) == content):
                return False
        if "digests" in note:
            return True
        for path in weight_paths(folder, "adapter_model.safetensors" if is_adapter else "model.safetensors"):
            with safe_open(path, "numpy"):  # it checks the length
                pass
        for path in folder.glob("*.json"):
            json.loads(path.read_bytes())
        needed = [ADAPTER_CONFIG] if is_adapter else ["config.json", "tokenizer_config.json"]
        return all((folder / name).stat().st_size for name in (*needed, *note.get("files", ())))
    except (OSError, ValueError, SafetensorError, Stop):
        return False
