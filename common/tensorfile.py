"""Reads and writes safetensors files a few rows at a time.

The safetensors library maps a file whole to read it and holds it whole to write it. Both count against a rank's memory.
"""

import json
import math
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from common.messages import Stop

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Stored(NamedTuple):
    """Where one tensor lies."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: range | None = None) -> Tensor:
        tensor = torch.empty(self.shape if rows is None else (len(rows), *self.shape[1:]), dtype=self.dtype)
        with self.path.open("rb") as file:
            self._seek(file, rows.start if rows else 0)
            file.readinto(_raw(tensor))
        return tensor

    def write(self, tensor: Tensor, first_row: int = 0) -> None:
        with self.path.open("r+b") as file:
            self._seek(file, first_row)
            file.write(_raw(tensor.to("cpu", self.dtype).contiguous()))

    def _seek(self, file: IO[bytes], row: int) -> None:
        file.seek(self.offset + row * math.prod(self.shape[1:]) * self.dtype.itemsize)


def _raw(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def read_header(path: Path) -> dict[str, Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, size, 100_000_000)))
        header.pop("__metadata__", None)
        tensors = {
            key: Stored(path, 8 + length + entry["data_offsets"][0], _DTYPES[entry["dtype"]], tuple(entry["shape"]))
            for key, entry in header.items()
        }
        if any(tensor.offset + tensor.nbytes > size for tensor in tensors.values()):
            raise ValueError("it is cut short")
    except KeyError as error:
        raise Stop(f"{path} holds tensors of type {error}, which cannot be trained. Use a bf16 release.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise Stop(f"{path} is not a whole safetensors file ({error}). Download or copy it again.") from None
    return tensors


def lay_out(path: Path, tensors: dict[str, tuple[torch.dtype, tuple[int, ...]]]) -> dict[str, Stored]:
    """Start a file with the header for `tensors`. Each is then filled in with `Stored.write`."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for key, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):  # keeps all aligned
        starts[key], end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": names[dtype], "shape": shape, "data_offsets": [starts[key], end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded)
    return {key: Stored(path, 8 + len(encoded) + starts[key], *tensors[key]) for key in tensors}
