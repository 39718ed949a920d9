"""For the tools that write rows: each image is named by a path that holds from the folder of the file they write."""

import itertools
import os
from pathlib import Path
from typing import Any

from common import distributed
from common.data.formats.columns import Columns
from common.data.formats.images import PLACEHOLDER, fill_slots, is_path, read_image, unwrapped
from common.data.formats.parts import IMAGE_SLOT, is_image_part
from common.data.formats.shapes import Example
from common.data.formats.turns import Malformed, all_turns
from common.data.readers.files import Row
from common.data.readers.values import is_message, structure
from common.files.images import UnreadableImage, open_header
from common.messages import Stop


class ImagePaths:
    """An image that was inside the data gets a file, in a folder beside `out` whose name ends in .images."""

    def __init__(self, out: Path, columns: dict[str, str]) -> None:
        self._folder = out.absolute().parent
        self._image_folder = self._folder / f"{out.stem}.images"
        self._columns = columns
        self._writes = distributed.rank() == 0

    def row(self, row: Row) -> dict[str, Any]:
        """The row's values, with new paths in its column of images and in the image parts of its messages."""
        values = {name: self._in_messages(value, row) for name, value in row.values.items()}
        try:
            columns = Columns(row.values, self._columns)
            name = columns.image_column(str(values.get("prompt", "")))
        except Malformed:  # the row was dropped before that showed
            return values
        if name and columns.written(name) in values and name not in columns.nested:
            listed = structure(columns.get(name))
            paths = (
                [self._path(image, row) for image in listed] if isinstance(listed, list) else self._path(listed, row)
            )
            values[columns.written(name)] = paths
        return values

    def prompt(self, example: Example, row: Row) -> dict[str, Any]:
        """The columns "prompt" and "images" for an example whose images have not been read."""
        count = sum(turn["content"].count(IMAGE_SLOT) for turn in all_turns([example.prompt]))
        if not count:
            return {"prompt": example.prompt}
        images = [self._path(image, row) for image in example.written_images[:count]]
        return {"prompt": fill_slots(example.prompt, itertools.repeat(PLACEHOLDER)), "images": images}

    def _in_messages(self, value: Any, row: Row) -> Any:
        if isinstance(value, list):
            return [self._in_messages(item, row) for item in value]
        if is_message(value) and isinstance(value.get("content"), list):
            return value | {"content": [self._in_part(part, row) for part in value["content"]]}
        return value

    def _in_part(self, part: Any, row: Row) -> Any:
        if not is_image_part(part) or isinstance(unwrapped(part), dict):  # the image is then in the row's column
            return part
        path = self._path(part, row)
        return {"type": "image", "image": path} if isinstance(path, str) else part

    def _path(self, written: Any, row: Row) -> Any:
        """What is no image stays as it was written."""
        source = unwrapped(written)
        try:
            path = row.locate(source) if is_path(source) else self._save(written, row)
        except UnreadableImage as problem:  # in a file of ours, a Hub data set's path would be trusted
            raise Stop(f"{row.where}: the image {source!r} {problem}") from None
        except Malformed:
            return written
        return os.path.relpath(path.parent.resolve() / path.name, self._folder.resolve())

    def _save(self, written: Any, row: Row) -> Path:
        image = read_image(written, row.locate).image
        path = self._image_folder / f"{image.digest}.{str(open_header(image.content).format).lower()}"
        if self._writes and not (path.is_file() and path.stat().st_size == len(image.content)):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(image.content)
        return path
