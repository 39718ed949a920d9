"""Stand-ins for the device's kernels and for a teacher. They compute nothing, and allocate what the real ones do."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from common import records
from common.hub import ModelSource, is_checkpoint, run_of
from common.kernels import delta, flash
from common.model import Divergence, Model, Pack
from common.model.layers import head
from common.model.layers.divergence import Logits, divergences
from common.model.model import States


def with_device_kernels(model: Model, device: str) -> Model:
    """Give `model` a head and kernels that take the memory that they would take on `device`."""
    model.head = _TwoTileHead(model.head.scale, model.head.softcap, head.TILE_ELEMENTS[device])
    if device != "cuda":
        return model
    if model.dtype == torch.float32:
        model.attention_kernels = [flash.PLAIN]
        model.scan = delta.plain
    else:
        # torch's flash attention stands in for flash-attn too, which also serves softcaps and allocates the same.
        model.attention_kernels = [flash.TORCH_FLASH._replace(serves=lambda *_: True)]
        model.scan = _scan
    return model


class _TwoTileHead(head.Head):
    """A head that stops after two tiles of the vocabulary, which take as much memory as all of them."""

    def _tiles(self, *arguments: Any) -> Iterator[tuple[slice, Tensor]]:
        return islice(super()._tiles(*arguments), 2)


def _scan(*arguments: Any) -> Any:
    *tensors, _lengths = arguments
    return _Scan.apply(*tensors)


class _Scan(torch.autograd.Function):
    """Allocates about what flash-linear-attention does: each chunk's triangle, and temporarily each chunk's state."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Any:
        triangles = v.new_empty(*g.shape, delta.CHUNK)
        ctx.save_for_backward(q, k, v, g, beta, states, triangles)
        chunks = len(v) // delta.CHUNK + 1
        _temporaries = v.new_empty(chunks, *states.shape[1:]), torch.empty_like(k), torch.empty_like(v)
        return torch.empty_like(v), torch.empty_like(states)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        q, k, v, g, beta, states, _triangles = ctx.saved_tensors
        chunks = len(v) // delta.CHUNK + 1
        _temporaries = v.new_empty(2, chunks, *states.shape[1:]), v.new_empty(5, *v.shape)
        return tuple(torch.empty_like(tensor) for tensor in (q, k, v, g, beta, states))


def distillation_loss(student: Model, pack: Pack, teacher: ModelSource) -> Tensor:
    """The student's forward pass against a teacher of empty tensors.

    By then the teacher holds only its last hidden states, its head and its embeddings. Its activations are gone.
    """
    config = teacher.text_config
    matrices = 1 if getattr(teacher.config, "tie_word_embeddings", False) else 2
    hidden = torch.empty(len(pack.targets) + 1, config.hidden_size, dtype=student.dtype)
    weights = torch.empty(matrices * config.vocab_size, config.hidden_size, dtype=student.dtype)
    teacher_logits = Logits(hidden, weights[: config.vocab_size], None, student.head)
    kind = Divergence(1, 0, 1)
    ops: Any = SimpleNamespace(divergence=_divergence)

    def total_divergence(states: States) -> Tensor:
        aligned = teacher_logits._replace(hidden=hidden[: len(states.targets)])
        return divergences(states.logits, aligned, kind, 1.0, states.targets, states.targets.float(), ops)[0]

    return student(pack, custom_head=total_divergence)


def _divergence(logits: tuple[Tensor, Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    """Allocate what the kernel does: three values for each token, and the gradient of the student's logits."""
    student_logits = logits[0]
    gradient_dtype = arguments[-1]
    per_token = student_logits.new_empty(3, len(student_logits), dtype=torch.float32)
    return *per_token, torch.empty_like(student_logits, dtype=gradient_dtype)


def source_like(name: str, add_tokens: Sequence[str] = (), image_args: str = "{}") -> ModelSource:
    """A model shaped like `name`. For a checkpoint, that is its run's starting model, which needs no export."""
    if is_checkpoint(name) and Path(name).expanduser().is_dir():
        config = records.read_config(run_of(Path(name).expanduser()))
        return source_like(config["model"], [*config.get("add_tokens", ()), *add_tokens], image_args)
    return ModelSource(name, add_tokens, image_args)
