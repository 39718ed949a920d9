"""Recognises a column that holds an image, a video or a sound."""

import re
from typing import Any

_MEDIA_NAME = re.compile(r"(?<![a-z])(image|img|picture|photo|video|audio|pixel_value)s?(?![a-z])")
# A media file's extension, a data URL, or the start of base64 text.
_MEDIA_TEXT = re.compile(
    r"\.(jpe?g|jfif|png|gif|webp|bmp|tiff?|avif?|heic|mp[34]|wav|flac|mov)$|^data:|^[\w+/\n]{200}", re.I
)
_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)\w*[|:]?>")


def holds_media(name: str, value: Any, text: str) -> bool:
    """Judges by the column's name and value, and by whether the row's `text` has a placeholder such as <image>."""
    item = value[0] if isinstance(value, list) and value else value
    if not item or not isinstance(item, str | bytes | dict | list):
        return False
    if isinstance(item, dict) and item.keys() == {"bytes", "path"}:  # as Hugging Face's datasets store a file
        return any(item.values())
    has_media_name = bool(_MEDIA_NAME.search(name.lower()))
    if not isinstance(item, str):
        return has_media_name
    is_file = bool(_MEDIA_TEXT.search(item.strip()[:300]))
    # A link counts as media, except in a video column, where it is usually just the source of a transcript.
    is_link = item.startswith("http") and "video" not in name.lower()
    if has_media_name and (is_file or is_link):
        return True
    return (has_media_name or is_file) and bool(_PLACEHOLDER.search(text))
