"""`run.state`: a script's own numbers, texts, lists and tensors, which each checkpoint holds as one file."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import distributed
from common.files import digest
from common.messages import Stop, require

FILE = "state.pt"
_MAX_GPUS_IN_A_NODE = 64


def fingerprint(value: Any, name: str = "run.state") -> str:
    """A hash of a value's content. Stops at a type that checkpoints cannot hold, and calls the value `name`."""
    if type(value) in (Tensor, torch.nn.Parameter):
        # Viewed as bytes, because NumPy has no bfloat16.
        content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return digest(str(value.dtype), list(value.shape), content)
    if type(value) is dict:
        return digest({fingerprint(key, name): fingerprint(item, f"{name}[{key!r}]") for key, item in value.items()})
    if type(value) in (list, tuple):
        item_name = f"{name}[...]"
        # Numbers skip the recursive call, which keeps long lists fast.
        return digest([repr(item) if type(item) in (int, float) else fingerprint(item, item_name) for item in value])
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    raise Stop(
        f"{name} is a {type(value).__name__}, which a checkpoint does not hold. "
        "Use numbers, text, lists, dicts and tensors."
    )


def serialised(state: dict[str, Any]) -> bytes:
    """The content of the state's file, or no bytes for an empty state. Every rank must call this."""
    require(
        len(set(distributed.gather(fingerprint(state)))) == 1,
        "run.state differs between the ranks, but a checkpoint holds it once. Build it from what all ranks share.",
    )
    if not state:
        return b""
    content = io.BytesIO()
    torch.save(state, content)
    return content.getvalue()


def load(checkpoint: Path | None) -> dict[str, Any]:
    """The state that a checkpoint holds. Tensors that were on any GPU go to this rank's device."""
    if checkpoint is None or not (checkpoint / FILE).is_file():
        return {}
    on_this_rank = {f"cuda:{index}": str(distributed.device()) for index in range(_MAX_GPUS_IN_A_NODE)}
    return torch.load(checkpoint / FILE, map_location=on_this_rank, weights_only=True)
