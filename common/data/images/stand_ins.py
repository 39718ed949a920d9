"""The ids that stand for an image's tokens in a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.files.images import DIGEST_DIGITS

STAND_IN = 2**30
"""The id of each token of an image, but for the first few. Those have higher ids, which spell its digest."""
SPELLING_IDS = 4
_DIGITS_PER_ID = DIGEST_DIGITS // SPELLING_IDS  # in hexadecimal, and few enough that every id fits in int32


class Placed(NamedTuple):
    """An image in a sequence."""

    digest: str
    indices: np.ndarray  # of its tokens. Text may lie between them, as where a model numbers the tiles of an image


def stand_ins(digest: str, tokens: int) -> list[int]:
    pieces = [digest[start : start + _DIGITS_PER_ID] for start in range(0, DIGEST_DIGITS, _DIGITS_PER_ID)]
    return [STAND_IN + 1 + int(piece, 16) for piece in pieces] + [STAND_IN] * (tokens - SPELLING_IDS)


def images_in(sequence: Sequence[int] | np.ndarray) -> list[Placed]:
    ids = np.asarray(sequence)
    indices = np.flatnonzero(ids >= STAND_IN)
    if not len(indices):
        return []
    spelling = np.flatnonzero(ids[indices] > STAND_IN)  # as places in `indices`
    later_image_starts = spelling[SPELLING_IDS::SPELLING_IDS]
    by_image = np.split(indices, later_image_starts)
    return [Placed(_digest(ids[tokens[:SPELLING_IDS]]), tokens) for tokens in by_image]


def _digest(spelling: np.ndarray) -> str:
    return "".join(f"{token - STAND_IN - 1:0{_DIGITS_PER_ID}x}" for token in spelling.tolist())


def runs_in(ids: np.ndarray) -> list[range]:
    """The indices of each unbroken stretch of stand-ins."""
    edges = np.flatnonzero(np.diff(ids >= STAND_IN, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


def image_around(ids: np.ndarray, cut: int) -> range | None:
    """From the first token to the last of the image that a cut before index `cut` would divide, if there is one."""
    for _, indices in images_in(ids):
        if indices[0] < cut <= indices[-1]:
            return range(int(indices[0]), int(indices[-1]) + 1)
    return None


def with_placeholders(ids: Sequence[int], placeholder_id: int) -> list[int]:
    """The ids as transformers has them, with one id for all tokens of all images."""
    return [placeholder_id if token >= STAND_IN else token for token in ids]
