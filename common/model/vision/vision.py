"""Turns the stand-ins of a forward pass into what transformers' model takes: placeholders, features and positions."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import distributed
from common.data.images import store
from common.data.images.stand_ins import STAND_IN, images_in
from common.hub import ModelSource
from common.messages import require
from common.model.packs.packing import Span
from common.model.vision.tower import Tower, tower_modules
from common.model.vision.two_way import TwoWay

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # by which transformers' own masks find the images


class Vision:
    """The image side of a multimodal model `hf`. Making it takes the tower, which has no weights yet, out of `hf`."""

    def __init__(self, source: ModelSource, hf: Any, dtype: torch.dtype, head: str) -> None:
        self._source = source
        self._base_model = hf.base_model
        self.tower = Tower.shared(source, dtype, head)
        self.meta_modules = tower_modules(hf)
        for name in self.meta_modules:
            setattr(self._base_model, name, None)
        self.is_checked = False
        """Whether the self-check has compared a forward pass with an image to transformers' own."""

        parameters = inspect.signature(self._base_model.forward).parameters
        self.takes_features = "mm_encoder_outputs" in parameters
        self._token_type_names = [name for name in _TOKEN_TYPES if name in parameters]
        self.has_three_axes = hasattr(self._base_model, "get_rope_index")
        self._is_two_way_in_windows = getattr(source.text_config, "use_bidirectional_attention", None) == "vision"
        is_two_way_in_all_layers = "token_type_ids" in parameters  # Gemma 3 builds its masks from these
        self._is_two_way = self._is_two_way_in_windows or is_two_way_in_all_layers

    @contextmanager
    def attached(self, modules: dict[str, nn.Module]) -> Iterator[None]:
        """Inside, the model is whole again, with these modules as its tower."""
        for name, module in modules.items():
            setattr(self._base_model, name, module)
        try:
            yield
        finally:
            for name in modules:
                setattr(self._base_model, name, None)

    def input_ids(self, ids: Tensor) -> Tensor:
        """Stand-ins become the image token. Where the policy or a text wrote that token, it is read as padding."""
        image_token_id = self._source.image_token_id
        if image_token_id is None:
            return ids
        ids = ids.masked_fill(ids == image_token_id, self._source.pad_id)
        return ids.masked_fill(ids >= STAND_IN, image_token_id)

    def token_types(self, ids: Tensor) -> dict[str, Tensor]:
        """The inputs that a forward pass needs if it uses transformers' attention, and not ours."""
        return dict.fromkeys(self._token_type_names, (ids >= STAND_IN).long())

    def inputs(self, ids: Tensor, positions: Tensor, spans: list[Span], first_place: int = 0) -> dict[str, Any]:
        """The model's inputs for `ids` and their `positions`, both (rows, tokens).

        `spans` are those whose sequences have images. If `ids` is only a slice of a pack, it starts at `first_place`.
        """
        inputs: dict[str, Any] = {"input_ids": self.input_ids(ids), "position_ids": positions}
        places = range(first_place, first_place + ids.numel())
        if features := self._features(spans, places):
            on_device = torch.cat(features, 1).to(ids.device, non_blocking=True)
            inputs["mm_encoder_outputs"] = {"image": self.tower.as_output(on_device)}
        if spans and self.has_three_axes:
            inputs["position_ids"] = self._with_three_axes(positions, spans, places)
        return inputs

    def _features(self, spans: list[Span], places: range) -> list[Tensor]:
        """The features of the image tokens at `places`, in their order, as pieces of (levels, tokens, hidden)."""
        features_of = functools.cache(self.tower.features)  # a pack may have more images than the tower keeps
        pieces = []
        for span in spans:
            wanted = span.indices_at(places)
            for digest, indices in images_in(span.ids):
                start, stop = indices.searchsorted([wanted.start, wanted.stop]).tolist()
                if start < stop:
                    features = features_of(digest)
                    require(
                        features.shape[1] == len(indices),
                        f"The tower of {self._source.name} gives an image {features.shape[1]} tokens, where the text "
                        f"has room for {len(indices)}. Check that --image-args suit one another and every model.",
                    )
                    pieces.append(features[:, start:stop])
        return pieces

    def _with_three_axes(self, positions: Tensor, spans: list[Span], places: range) -> Tensor:
        """(3, rows, tokens). In Qwen, an image's tokens have a row and a column, and text goes on from the highest."""
        three_axes = positions.flatten().repeat(3, 1)
        for span in spans:
            if wanted := span.indices_at(places):
                start = span.place_of(wanted.start) - places.start
                values = self._rope_positions(span.ids)[:, wanted.start : wanted.stop]
                three_axes[:, start : start + len(wanted)] = distributed.put(values.copy(), positions.device)
        return three_axes.view(3, *positions.shape)

    def _rope_positions(self, ids: np.ndarray) -> np.ndarray:
        """(3, tokens), for a sequence that has images. transformers is asked only up to the last, as it is slow."""
        images = images_in(ids)
        end = int(images[-1].indices[-1]) + 1
        opening = torch.tensor(ids[None, :end], dtype=torch.long)
        grids = self.tower.grids([image.digest for image in images])
        token_types = (opening >= STAND_IN).int()
        positions, offset = self._base_model.get_rope_index(
            self.input_ids(opening), mm_token_type_ids=token_types, image_grid_thw=grids
        )
        after = np.arange(end, len(ids)) + int(offset)
        return np.concatenate([positions[:, 0].numpy(), np.tile(after, (3, 1))], 1)

    def rope_offset(self, ids: np.ndarray) -> int:
        """What to add to the index of a token after `ids`, to get its rotary position."""
        if not self.has_three_axes or not images_in(ids):
            return 0
        return int(self._rope_positions(ids).max()) + 1 - len(ids)

    @functools.cached_property
    def working_bytes(self) -> int:
        """The memory in which the tower encodes the data's largest image, or 0 if the data has none."""
        digest = self._source.largest_image
        return self.tower.working_bytes(store.find(digest).size) if digest else 0

    def two_way(self, spans: list[Span], paths: list[np.ndarray]) -> TwoWay | None:
        """None unless the pass has images whose tokens see one another both ways."""
        return TwoWay(spans, paths, self._is_two_way_in_windows) if spans and self._is_two_way else None
