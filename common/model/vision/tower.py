"""The vision tower with its projector. It is frozen, so it lives outside the sharded model, whole on each rank.

A rank loads it from the model's files when its first image comes, without any collective. So a rank that has no image
holds nobody up, and a run that has none never pays for it.
"""

import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn

from common import distributed
from common.data.images import store
from common.data.images.tokens import ImageTokens
from common.hub import ModelSource
from common.messages import require
from common.model.building import build_on_meta, find_blocks
from common.model.lora.lora import Rounding
from common.model.weights.keymap import KeyMap, module_tensors
from common.model.weights.read import fill_shard
from common.private import of_transformers

KEPT_FEATURE_BYTES = 2**29  # on the host, of the images that were used last
_KEPT_GRIDS = 2**16
_DECODING_THREADS = 4


def _takes_token_ids(module: nn.Module) -> bool:
    """Gemma 3n's projectors embed special tokens, and so run on any text. A tower's embeddings are of positions."""
    return not find_blocks(module) and any(isinstance(part, nn.Embedding) for part in module.modules())


def tower_modules(hf: Any) -> dict[str, nn.Module]:
    """The children of a multimodal model's base that text never passes through, by name."""
    needed = {hf.get_decoder(), hf.get_input_embeddings(), hf.get_output_embeddings(), getattr(hf, "score", None)}
    if hf.base_model in needed:
        return {}
    children = hf.base_model.named_children()
    return {
        name: child for name, child in children if needed.isdisjoint(child.modules()) and not _takes_token_ids(child)
    }


class Tower:
    """Encodes each image by itself, so that its features do not depend on any other. Any thread may call it."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, head: str) -> None:
        self._source = source
        self._dtype = dtype
        self._head = head
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, Tensor] = OrderedDict()  # by digest, least recently used first
        self._kept_bytes = 0
        self._grids: OrderedDict[str, Tensor | None] = OrderedDict()  # by digest, oldest first
        self._decoding: dict[str, Future[Any]] = {}  # by digest
        # The form in which transformers' model gives features, and so expects them.
        self._output_class: Any = None
        self._gives_one_tensor = False

    @staticmethod
    def shared(source: ModelSource, dtype: torch.dtype, head: str) -> "Tower":
        """The one tower of a policy, its reference and its sampler, which therefore encode an image only once."""
        return _towers.setdefault((id(source), dtype), Tower(source, dtype, head))

    @cached_property
    def tokens(self) -> ImageTokens:
        return ImageTokens(self._source)

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_DECODING_THREADS)

    def prefetch(self, digests: Iterable[str]) -> None:
        """Begin to decode and resize these images, on other threads, in place of any that were begun earlier."""
        new = [digest for digest in dict.fromkeys(digests) if digest not in self._kept]
        if new:
            self._source.require_images()
            self._decoding = {digest: self._pool.submit(self._processed, digest) for digest in new}

    def features(self, digest: str) -> Tensor:
        """(levels, tokens, hidden), on the host. Level 0 replaces embeddings, and Qwen3-VL adds the rest to layers."""
        with self._lock:
            if digest not in self._kept:
                self._keep(digest, self.encode(digest))
            self._kept.move_to_end(digest)
            return self._kept[digest]

    def _keep(self, digest: str, features: Tensor) -> None:
        while self._kept and self._kept_bytes + features.nbytes > KEPT_FEATURE_BYTES:
            _, oldest = self._kept.popitem(last=False)
            self._kept_bytes -= oldest.nbytes
        self._kept[digest] = features
        self._kept_bytes += features.nbytes

    def grids(self, digests: list[str]) -> Tensor:
        """(images, 3): Qwen's frames, rows and columns of patches. They are kept far longer than the features."""
        grids: list[Any] = []
        with self._lock:
            for digest in digests:
                if digest not in self._grids:
                    self._note_grid(digest, self._processed(digest))
                grids.append(self._grids[digest])
        return torch.cat(grids)

    def _note_grid(self, digest: str, inputs: Any) -> None:
        self._grids[digest] = inputs.get("image_grid_thw")
        if len(self._grids) > _KEPT_GRIDS:
            self._grids.popitem(last=False)

    @torch.inference_mode(False)  # which the sampler is in, and whose tensors training could not use
    @torch.no_grad()
    def encode(self, digest: str) -> Tensor:
        """Run the tower, whether or not the image's features are kept."""
        decoding = self._decoding.pop(digest, None)
        inputs = decoding.result() if decoding else self._processed(digest)
        self._note_grid(digest, inputs)
        get_features = self.base_model.get_image_features
        names = inputs.keys() & inspect.signature(get_features).parameters.keys()
        on_device = inputs.to(device=distributed.device(), dtype=self._dtype)  # which casts only floats
        output = get_features(**{name: on_device[name] for name in names}, return_dict=True)

        # Each level is a list of (tokens, hidden), or else one tensor of (images, tokens, hidden).
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat(list(level)) for level in levels])
        self._output_class = type(output)
        self._gives_one_tensor = isinstance(output.pooler_output, Tensor)
        return features.cpu()

    def _processed(self, digest: str) -> Any:
        return self.tokens.processed(store.find(digest).pixels(), self.tokens.placeholder, return_tensors="pt")

    def working_bytes(self, size: tuple[int, int]) -> int:
        """About how much memory it takes to encode an image of this width and height, beside the weights."""
        blank = PIL.Image.new("RGB", size)
        values = self.tokens.processed(blank, self.tokens.placeholder, return_tensors="pt")["pixel_values"].numel()
        config = self._source.config.vision_config
        patches = values // (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
        # Without gradients, one layer's values are alive at a time: about 8 of its width, and 3 of its MLP's.
        mlp_width = getattr(config, "intermediate_size", 4 * config.hidden_size)
        return self._dtype.itemsize * (values + patches * (8 * config.hidden_size + 3 * mlp_width))

    def as_output(self, features: Tensor) -> Any:
        """(levels, tokens, hidden) features of any images, in the form that `get_image_features` gave them."""
        embeddings, *deepstack = features
        output = self._output_class(pooler_output=embeddings[None] if self._gives_one_tensor else [embeddings])
        output.deepstack_features = [[level] for level in deepstack]
        return output

    @cached_property
    def base_model(self) -> Any:
        """transformers' base model with weights in its tower, and without its decoder."""
        self._source.require_images()
        hf = build_on_meta(self._source, self._head)
        keymap = KeyMap(self._source, hf)
        modules = tower_modules(hf)
        for name, _ in list(hf.base_model.named_children()):
            if name not in modules:
                setattr(hf.base_model, name, None)
        self._fill(hf, keymap)
        if of_transformers.supports_sdpa(hf) and hasattr(hf.config, "vision_config"):
            of_transformers.set_attention(hf, hf.config.vision_config, "sdpa")
        return hf.base_model.requires_grad_(False).eval()

    def _fill(self, hf: Any, keymap: KeyMap) -> None:
        device = distributed.device()
        for module in hf.base_model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(
                    module, name, nn.Parameter(torch.empty_like(parameter, dtype=self._dtype, device=device), False)
                )
        hf.base_model.to(device)  # which moves the buffers
        for name, tensor in module_tensors(hf).items():
            if not tensor.is_meta:  # as the head still is
                is_finite = fill_shard(keymap, name, tensor, 0, Rounding(self._dtype))
                require(
                    is_finite or not isinstance(tensor, nn.Parameter),
                    f"{self._source.name} has non-finite weights in {name}. Fetch it again.",
                )


_towers: weakref.WeakValueDictionary[tuple[int, torch.dtype], Tower] = weakref.WeakValueDictionary()
