"""`run.state`: a fork's own numbers, texts, lists and tensors, which each checkpoint holds as one file."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import distributed
from common.files import digest
from common.messages import Stop, require

FILE = "state.pt"


def fingerprint(value: Any, name: str = "run.state") -> str:
    """Of its content. It stops the run if a checkpoint could not give that back."""
    if type(value) in (Tensor, torch.nn.Parameter):
        content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return digest(str(value.dtype), list(value.shape), content)
    if type(value) is dict:
        return digest({fingerprint(key, name): fingerprint(item, f"{name}[{key!r}]") for key, item in value.items()})
    if type(value) in (list, tuple):
        return digest(
            [repr(item) if type(item) in (int, float) else fingerprint(item, f"{name}[...]") for item in value]
        )
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    raise Stop(
        f"{name} is a {type(value).__name__}, which a checkpoint does not hold. "
        "Use numbers, text, lists, dicts and tensors."
    )


def serialised(state: dict[str, Any]) -> bytes:
    """Empty if the state is. Every rank must call this."""
    require(
        len(set(distributed.gather(fingerprint(state)))) == 1,
        "run.state differs between the ranks, but a checkpoint holds it once. Build it from what all ranks share.",
    )
    if not state:
        return b""
    torch.save(state, content := io.BytesIO())
    return content.getvalue()


def load(checkpoint: Path | None) -> dict[str, Any]:
    if not (checkpoint and (checkpoint / FILE).is_file()):
        return {}
    on_this_rank = {f"cuda:{index}": str(distributed.device()) for index in range(64)}
    return torch.load(checkpoint / FILE, map_location=on_this_rank, weights_only=True)
