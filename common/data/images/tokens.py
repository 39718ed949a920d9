"""How many tokens a model gives an image and what text frames them, and so the ids of a text that has markers."""

import functools
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from common.data.formats.turns import Malformed
from common.data.images import store
from common.data.images.stand_ins import SPELLING_IDS, STAND_IN, images_in, runs_in, stand_ins, with_placeholders
from common.hub import ModelSource
from common.messages import first_line

_REMEMBERED_EXPANSIONS = 4096
_PLACE = "\ue000"  # holds an image's place in a text, where a placeholder could be taken for part of an expansion


class Expansion(NamedTuple):
    """What the processor writes in place of one image's placeholder."""

    text: str
    tokens: int  # that the vision tower fills in


class ImageTokens:
    """The processor is loaded when the first image needs it. For a model of text, that raises a `Stop`."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self.expansion = functools.lru_cache(_REMEMBERED_EXPANSIONS)(self._expansion)
        self._expansion_of_size = functools.lru_cache(_REMEMBERED_EXPANSIONS)(self._ask_the_processor)

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return self._source.processor.image_token

    @property
    def image_token_id(self) -> Any:
        return self._source.image_token_id

    @functools.cached_property
    def _image_token(self) -> str:
        """What an expansion has for each token that the tower fills in. In Gemma 3, this is not the placeholder."""
        return self._source.tokenizer.convert_ids_to_tokens(self._source.image_token_id)

    def _expansion(self, digest: str) -> Expansion:
        return self._expansion_of_size(store.find(digest).size)

    def _ask_the_processor(self, size: tuple[int, int]) -> Expansion:
        """An expansion depends only on the image's size, so a blank image serves. The tower checks each real one."""
        name = self._source.name
        placeholder = self.placeholder
        what = f"an image of {size[0]:,} x {size[1]:,} pixels"
        try:
            inputs = self.processed(PIL.Image.new("RGB", size), placeholder, return_text_replacement_offsets=True)
            text = inputs["text_replacement_offsets"][0][0]["replacement"]
        except Exception as error:
            raise Malformed(
                f"the processor of {name} cannot take {what} ({first_line(error)}). Check it, and any --image-args."
            ) from None
        tokens = text.count(self._image_token)
        if tokens < SPELLING_IDS:
            raise Malformed(f"{name} gives {what} fewer than {SPELLING_IDS} tokens. Allow more with --image-args.")
        return Expansion(text, tokens)

    def processed(self, pixels: PIL.Image.Image, text: str, **options: Any) -> Any:
        """The processor's result for one image, in a text that has one placeholder."""
        return self._source.processor(images=[[pixels]], text=[text], add_special_tokens=False, **options)

    def ids(self, text: str) -> list[int]:
        """The ids of a text with markers. They are expanded first, as an expansion's ends may merge with the text."""
        image_ids: list[int] = []  # one for each image token in the expanded text

        def expand(found: re.Match[str]) -> str:
            digest = found[1]
            if not digest:  # the text itself has the image token, which stays what it is
                image_ids.append(self._source.image_token_id)
                return found[0]
            expansion = self.expansion(digest)
            image_ids.extend(stand_ins(digest, expansion.tokens))
            return expansion.text

        self._source.require_images()
        expanded = re.sub(f"{store.MARKER.pattern}|{re.escape(self._image_token)}", expand, text)
        ids = np.array(self._source.tokenize(expanded))
        ids[ids == self._source.image_token_id] = image_ids
        return ids.tolist()

    def with_written_image_tokens_as_padding(self, ids: list[int]) -> list[int]:
        """The ids as the trainer reads them, if the policy or a text wrote the token of an image."""
        if self.image_token_id is None:
            return ids
        return [self._source.pad_id if token == self.image_token_id else token for token in ids]

    def unexpanded(self, ids: list[int]) -> list[int]:
        """The ids with one placeholder for each image, for a server that expands placeholders itself.

        Only the tokens of expansions are decoded and tokenised again, so that all other ids stay exactly as they are.
        """
        plain_ids = with_placeholders(ids, self.image_token_id)
        stretches: list[tuple[range, list[str]]] = []  # each with the expansions that it holds
        for digest, indices in images_in(ids):
            expansion = self.expansion(digest).text
            stretch = self._tokens_of(expansion, plain_ids, range(indices[0], indices[-1] + 1))
            expansions = [expansion]
            if stretches and stretch.start < stretches[-1][0].stop:  # one token ends an expansion and begins the next
                earlier, earlier_expansions = stretches.pop()
                stretch = range(earlier.start, stretch.stop)
                expansions = [*earlier_expansions, expansion]
            stretches.append((stretch, expansions))

        result: list[int] = []
        done = 0
        for stretch, expansions in stretches:
            text = self._decode(plain_ids[stretch.start : stretch.stop])
            for expansion in expansions:
                text = text.replace(expansion, _PLACE, 1)
            result += plain_ids[done : stretch.start] + self._source.tokenize(text.replace(_PLACE, self.placeholder))
            done = stretch.stop
        return result + plain_ids[done:]

    def _tokens_of(self, expansion: str, ids: list[int], image: range) -> range:
        """The indices of the tokens that hold any of an expansion. `image` spans those that the tower fills in."""
        text_before = expansion.partition(self._image_token)[0]
        text_after = expansion.rpartition(self._image_token)[2]
        start, stop = image.start, image.stop
        while start > 0 and len(self._decode(ids[start : image.start])) < len(text_before):
            start -= 1
        while stop < len(ids) and len(self._decode(ids[image.stop : stop])) < len(text_after):
            stop += 1
        return range(start, stop)

    def _decode(self, ids: list[int]) -> str:
        return self._source.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def text_with_images(ids: np.ndarray, decode: Callable[[np.ndarray], str]) -> str:
    """Decode ids for people to read. Each stretch of an image's tokens is shown by its digest and its length."""
    digest_by_start = {int(indices[0]): digest for digest, indices in images_in(ids)}
    run_edges = [edge for run in runs_in(ids) for edge in (run.start, run.stop)]
    pieces = []
    for start, stop in pairwise(sorted({0, len(ids), *run_edges, *digest_by_start})):
        if ids[start] < STAND_IN:
            pieces.append(decode(ids[start:stop]))
        elif start in digest_by_start:
            pieces.append(f"<image:{digest_by_start[start]}, {stop - start} tokens>")
        else:
            pieces.append(f"<{stop - start} more tokens of it>")
    return "".join(pieces)
