"""Fingerprints of how sequences open, by which a rank finds what rows share without reading their tokens."""

from collections.abc import Sequence

import numpy as np

BLOCK_TOKENS = 16
HASH_BYTES = 4
_MULTIPLIERS = np.random.RandomState(0).randint(2**64, size=BLOCK_TOKENS, dtype=np.uint64)


def block_hashes(*parts: Sequence[int]) -> bytes:
    """A hash of each whole block of the tokens in `parts`, which are joined.

    Two sequences share a block of tokens for each leading hash that they share. Only the plan of a step relies on
    that. A pack compares the tokens themselves, so a collision cannot change a result.
    """
    ids = np.concatenate([np.asarray(part, np.uint64) for part in parts])
    blocks = ids[: len(ids) - len(ids) % BLOCK_TOKENS].reshape(-1, BLOCK_TOKENS)
    return (blocks @ _MULTIPLIERS >> 32).astype(np.uint32).tobytes()  # the upper half of a sum is the better mixed
