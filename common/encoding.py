"""Opens a data file as text, whatever compressed or encoded it."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, cast

from common.messages import Stop

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"(\xb5/\xfd": "zstd",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")
# Bytes that Windows-1252 leaves undefined, or more accented letters in a row than its languages have.
_NOT_WESTERN = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udcc0-\udcff]{4}|[\udca1-\udcff]{6}")
_BLOCK = 1 << 20


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    """Line endings are left as they are in the file."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors=errors, newline="")


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    if head[:4] in _NOT_TEXT:
        raise Stop(f"{path} is {_NOT_TEXT[head[:4]]}, not text. Unpack it, or save it as CSV, JSONL or Parquet.")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:  # UTF-16 without a mark: ASCII letters leave every second byte zero
        return "utf-16-be" if even > odd else "utf-16-le"

    first_bad, line, is_utf8, is_western = 0, 1, False, True
    with open_text(path, "utf-8", errors="surrogateescape") as text:
        while block := text.read(_BLOCK):
            if not block.isascii():
                is_utf8 = is_utf8 or bool(_DECODED.search(block))
                if bad := _UNDECODED.search(block):
                    first_bad = first_bad or line + block.count("\n", 0, bad.start())
                    is_western = is_western and not _NOT_WESTERN.search(block)
            line += block.count("\n")
    if not first_bad:
        return "utf-8"
    if is_western and not is_utf8:
        return "cp1252"
    cause = "other lines are, so the file mixes encodings" if is_utf8 else "it does not look like Windows-1252 either"
    raise Stop(f"{path} line {first_bad}: the text is not UTF-8, and {cause}. Save the whole file as UTF-8.")
