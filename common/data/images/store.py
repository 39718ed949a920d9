"""Finds an image's bytes by their digest, in memory or in the token cache.

A digest means the same bytes to every model and every chat, so there is one store for the whole process. It keeps
nothing alive: an image is found for as long as a row, an episode or a group holds it, or its token cache is open.
"""

import base64
import re
import threading
import weakref
from functools import cached_property
from typing import Any, Protocol

import PIL.Image

from common.files import digest, images
from common.files.images import DIGEST_DIGITS
from common.messages import Stop

MARKER = re.compile(rf"<image:([0-9a-f]{{{DIGEST_DIGITS}}})>")


class Image:
    """The content of an image file. `Image.of` gives one object for equal contents."""

    def __init__(self, content: bytes, digest: str) -> None:
        self.content = content
        self.digest = digest

    @staticmethod
    def of(content: bytes) -> "Image":
        image = Image(content, digest(content)[:DIGEST_DIGITS])
        with _lock:
            return _in_memory.setdefault(image.digest, image)

    def __reduce__(self) -> tuple[Any, ...]:
        """An image that is sent to another rank enters that rank's store."""
        return Image.of, (self.content,)

    @property
    def marker(self) -> str:
        return f"<image:{self.digest}>"

    def pixels(self) -> PIL.Image.Image:
        return images.decode(self.content)

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and the height, upright. Finding them decodes the whole image, and so shows any damage."""
        return self.pixels().size

    def data_url(self) -> str:
        kind = str(images.open_header(self.content).format).lower()
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"


class Index(Protocol):
    def find(self, digest: str) -> Image | None: ...


_lock = threading.Lock()
_in_memory: weakref.WeakValueDictionary[str, Image] = weakref.WeakValueDictionary()
_indexes: weakref.WeakSet[Index] = weakref.WeakSet()


def add_index(index: Index) -> None:
    with _lock:
        _indexes.add(index)


def find_if_known(digest: str) -> Image | None:
    with _lock:
        image = _in_memory.get(digest)
        indexes = list(_indexes)
    changed_file = None
    for index in indexes:
        try:
            image = image or index.find(digest)
        except Stop as problem:  # another source may still have the image
            changed_file = problem
    if changed_file and not image:
        raise changed_file
    return image


def find(digest: str) -> Image:
    image = find_if_known(digest)
    if image is None:
        raise Stop(f"A text has <image:{digest}>, as a run's logs do, but not the image itself. Give it as an image.")
    return image
