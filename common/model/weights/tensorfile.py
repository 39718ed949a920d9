"""Reads and writes safetensors files a few rows at a time, so that no rank's memory grows with the model.

The safetensors library does the reading. A file is reopened for each slice, because pages of a file that stays mapped
count against the rank. The writing is done here, since the library would need all of a file's tensors at once.
torch's .bin files are read too, if they hold only weights.
"""

import functools
import json
import math
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.messages import Stop, first_line

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # a file starts with the length of its header
_ALIGNMENT = 8  # of the first tensor, in bytes

Shapes = dict[str, tuple[torch.dtype, tuple[int, ...]]]
"""Each tensor's type and shape, by its key in the files."""


class Stored(NamedTuple):
    """One tensor in a file."""

    path: Path
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0  # in bytes, and known only in a file that we write

    def read(self, *box: range) -> Tensor:
        """Reads the whole tensor, or these ranges of its first dimensions."""
        index = as_slices(*box) if box and self.shape else ...  # `...` takes everything, and works for a scalar too
        if self.path.suffix == ".bin":
            return unpickled(self.path)[self.key][index]
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.key)[index]

    def write(self, tensor: Tensor, first_row: int = 0) -> None:
        """Writes some whole rows, from `first_row` on."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self.path.open("r+b") as file:
            file.seek(self.offset + first_row * row_bytes)
            file.write(tensor.to("cpu", self.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)


def as_slices(*box: range) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


@functools.lru_cache(maxsize=1)
def unpickled(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of one of torch's .bin files."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: value for key, value in content.items() if isinstance(value, Tensor)}
    except Exception as error:
        is_unsafe = "eights only" in str(error)  # torch writes both "Weights only" and "weights only"
        cause = "it holds more than weights, and might run code" if is_unsafe else first_line(error)
        raise Stop(f"{path} was not loaded ({cause}). Download it again, or use a release in safetensors.") from None


def read_header(path: Path) -> dict[str, Stored]:
    """Returns the tensors that a file holds, by key, without reading their values."""
    if path.suffix == ".bin":
        return {key: Stored(path, key, value.dtype, tuple(value.shape)) for key, value in unpickled(path).items()}
    try:
        with safe_open(path, "pt") as file:
            entries: dict[str, Any] = {key: file.get_slice(key) for key in file.offset_keys()}
            return {
                key: Stored(path, key, _DTYPES[entry.get_dtype()], tuple(entry.get_shape()))
                for key, entry in entries.items()
            }
    except KeyError as error:
        raise Stop(f"{path} holds tensors of type {error}, which cannot be trained. Use a bf16 release.") from None
    except SafetensorError as error:
        raise Stop(f"{path} is not a whole safetensors file ({error}). Download or copy it again.") from None


def write_header(path: Path, shapes: Shapes) -> dict[str, Stored]:
    """Starts a file with the header for tensors of these `shapes`. `Stored.write` then fills in each tensor."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for key in sorted(shapes, key=lambda key: -shapes[key][0].itemsize):  # the widest type first keeps all aligned
        dtype, shape = shapes[key]
        starts[key] = end
        end += math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [starts[key], end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % _ALIGNMENT)  # pads up to a multiple of the alignment
    path.write_bytes(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
    data_start = _LENGTH_BYTES + len(encoded)
    return {key: Stored(path, key, dtype, shape, data_start + starts[key]) for key, (dtype, shape) in shapes.items()}
