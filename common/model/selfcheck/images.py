"""Compares a forward pass that has an image with transformers' own forward on `pixel_values`.

The last layer's states are compared at every token, the image's too, where a wrong position or mask shows most.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn

from common import distributed
from common.data.formats.turns import Malformed
from common.data.groups import Group
from common.data.images.stand_ins import with_placeholders
from common.data.images.store import Image
from common.files.images import as_png
from common.messages import Stop, require
from common.model.model import Model, Route
from common.model.packs.packing import Pack, Piece
from common.model.parallel.accumulation import reshard
from common.model.selfcheck.probe import PROBE_TEXT, probe_ids

_ALWAYS_ALLOWED = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # a token's relative error, on average
_TOO_NOISY = 0.25
_NOISE_FACTOR = 4  # a route may differ by this many times the noise that one bit of jitter causes


@torch.no_grad()
def check_images(model: Model) -> None:
    """Stop unless the model reads an image as transformers does. If it is sharded, every rank must call this."""
    source = model.source
    source.require_images()
    assert model.vision
    require(
        model.vision.takes_features,
        f"In this version of transformers, {source.name} cannot be given encoded images. Upgrade to 5.27 or later, "
        "and choose a family that docs/images.md lists.",
    )
    tokens = model.vision.tower.tokens
    image = _probe_image()
    before, after = PROBE_TEXT[:36], PROBE_TEXT[36:110]
    try:
        ids = tokens.ids(before + image.marker + after)
    except Malformed as problem:
        raise Stop(f"In the self-check, {problem}") from None
    inputs = tokens.processed(image.pixels(), before + tokens.placeholder + after, return_tensors="pt")
    require(
        inputs["input_ids"][0].tolist() == with_placeholders(ids, source.image_token_id),
        f"The processor of {source.name} does more to a text than expand its images, so images cannot be trained with "
        "it here. Choose a family that docs/images.md lists.",
    )

    route = model.route
    ours = _states(model, ids)
    plain_route = Route(chunked_head=route.chunked_head, eager=True)
    with _on_pixel_values(model, plain_route, inputs):
        plain = _states(model, ids)
        error = _mean_error(model, ours, plain)
        limit = _ALWAYS_ALLOWED[model.dtype]
        if not error <= limit:
            with model.blocks[0].register_forward_hook(_jitter):
                limit = min(_TOO_NOISY, _NOISE_FACTOR * _mean_error(model, _states(model, ids), plain))
    reshard(model)
    require(
        error <= limit,
        f"The self-check found that with an image, the states of {source.name} are {error:.1%} off those of its plain "
        "forward. Try PLAINTUNE_DISABLE=packing or --precision fp32, or choose a family that docs/images.md lists.",
    )
    model.vision.is_checked = True


def _probe_image() -> Image:
    """Blocks of random colours. It is wider than high, so that rows cannot pass for columns."""
    blocks = np.random.default_rng(0).integers(256, size=(6, 12, 3), dtype=np.uint8)
    return Image.of(as_png(PIL.Image.fromarray(blocks).resize((256, 128), PIL.Image.Resampling.NEAREST)))


def _states(model: Model, ids: list[int]) -> Tensor:
    """The last layer's state at each token but the last. In a pack, another sequence lies before this one."""
    groups = [Group(ids[:1], [ids[1:]])]
    if model.route.layout != "padded":
        decoy = probe_ids(model, 8)
        groups.insert(0, Group(decoy[:4], [decoy[4:]]))
    pieces = [Piece(group, index, index) for index, group in enumerate(groups)]
    pack = Pack(pieces, model.route.layout, distributed.device(), as_given=True)
    states = model(pack, per_token=True, custom_head=lambda states: states.joined(states.logits.hidden).clone())
    return states[1 - len(ids) :].float()


@contextmanager
def _on_pixel_values(model: Model, route: Route, inputs: Any) -> Iterator[None]:
    """Inside, transformers' model has its tower, and gets the processor's `inputs` in place of a pack's."""
    assert model.vision
    vision = model.vision
    on_device = dict(inputs.to(device=distributed.device(), dtype=model.dtype), use_cache=False)
    modules = {name: getattr(vision.tower.base_model, name) for name in vision.meta_modules}
    earlier_route = model.route
    model.use(route)
    replace_inputs = model.hf.base_model.register_forward_pre_hook(lambda *_: ((), dict(on_device)), with_kwargs=True)
    with replace_inputs, vision.attached(modules):
        yield
    model.use(earlier_route)


def _jitter(block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    signs = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).sign().to(output)
    return output * (1 + torch.finfo(output.dtype).eps * signs)


def _mean_error(model: Model, found: Tensor, expected: Tensor) -> float:
    """A NaN counts as infinite. Ranks that share a model take their largest error, so that all decide alike."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    error = errors.mean().nan_to_num(nan=torch.inf).item()
    return max(distributed.gather(error)) if model.sharded_modules else error
