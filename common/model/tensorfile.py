"""Reads and writes safetensors files a few rows at a time, so that no rank's memory grows with the model.

The library reads, reopened for each slice, because pages of a file that stays mapped count against the rank. Writing
is ours: the library would need all of a file's tensors at once. torch's .bin files are read too, weights only.
"""

import functools
import json
import math
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.messages import Stop, first_line

_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_NAMES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


class Stored(NamedTuple):
    """One tensor in a file."""

    path: Path
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0  # known only in a file that we write

    def read(self, *box: range) -> Tensor:
        """All of it, or these ranges of its first dimensions."""
        part = tuple(slice(each.start, each.stop) for each in box) if box and self.shape else ...
        if self.path.suffix == ".bin":
            return unpickled(self.path)[self.key][part]
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.key)[part]

    def write(self, tensor: Tensor, first_row: int = 0) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + first_row * math.prod(self.shape[1:]) * self.dtype.itemsize)
            file.write(tensor.to("cpu", self.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)


@functools.lru_cache(maxsize=1)
def unpickled(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: value for key, value in content.items() if isinstance(value, Tensor)}
    except Exception as error:
        cause = "it holds more than weights, and might run code" if "eights only" in str(error) else first_line(error)
        raise Stop(f"{path} was not loaded ({cause}). Download it again, or use a release in safetensors.") from None


def read_header(path: Path) -> dict[str, Stored]:
    if path.suffix == ".bin":
        return {key: Stored(path, key, value.dtype, tuple(value.shape)) for key, value in unpickled(path).items()}
    try:
        with safe_open(path, "pt") as file:
            parts = {key: file.get_slice(key) for key in file.offset_keys()}
            return {key: Stored(path, key, _DTYPES[p.get_dtype()], tuple(p.get_shape())) for key, p in parts.items()}
    except KeyError as error:
        raise Stop(f"{path} holds tensors of type {error}, which cannot be trained. Use a bf16 release.") from None
    except SafetensorError as error:
        raise Stop(f"{path} is not a whole safetensors file ({error}). Download or copy it again.") from None


def lay_out(path: Path, tensors: dict[str, tuple[torch.dtype, tuple[int, ...]]]) -> dict[str, Stored]:
    """Start a file with the header for `tensors`. Each is then filled in with `Stored.write`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for key, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):  # keeps all aligned
        starts[key], end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [starts[key], end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded)
    return {key: Stored(path, key, *tensors[key], 8 + len(encoded) + starts[key]) for key in tensors}
