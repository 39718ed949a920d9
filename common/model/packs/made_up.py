"""A made-up pack that needs as much memory as any real pack can, for checking memory before a run starts.

`lengths` is (rows, 1 + responses) here: for each row of the data, the tokens of its prompt and of each response.
"""

import numpy as np

from common.data.groups import Group, Response
from common.model.packs.packing import Layout, Piece
from common.model.packs.paths import KEYS_PER_TOKEN
from common.model.packs.planning import most_tokens_on_a_rank


def costliest(
    lengths: np.ndarray, batch_size: int, budget: int, layout: Layout, split: bool, world: int, overflow: int
) -> list[Piece]:
    """Sequences as long as the data's longest, with as many tokens in all as `planning.plan` can put into a pack.

    The arguments from `budget` on are as for that function. The pieces are for a pack that `is_made_up`.
    """
    row_tokens = _tokens_by_row(lengths, layout)
    if layout == "padded":
        largest_batch = [int(row_tokens.max())] * min(batch_size, len(row_tokens))
    else:
        largest_batch = np.sort(row_tokens)[-batch_size:].tolist()
    tokens = max(budget, largest_leaf(lengths, layout, split) + overflow)
    tokens = min(tokens, most_tokens_on_a_rank(largest_batch, world))

    longest = longest_sequence(lengths)
    sequence_lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)]
    return [Piece(_group_of(length, layout), 0, 0) for length in sequence_lengths]


def longest_sequence(lengths: np.ndarray) -> int:
    return int((lengths[:, 0] + lengths[:, 1:].max(1)).max())


def largest_leaf(lengths: np.ndarray, layout: Layout, split: bool) -> int:
    """The most tokens that must go into one pack: those of a sequence, or without `split` those of a row."""
    return longest_sequence(lengths) if split else int(_tokens_by_row(lengths, layout).max())


def _tokens_by_row(lengths: np.ndarray, layout: Layout) -> np.ndarray:
    """The tokens that each row takes in a pack, (rows,), if its responses share only the prompt."""
    prompts, responses = lengths[:, 0], lengths[:, 1:]
    response_count = responses.shape[1]
    if layout == "shared":
        return prompts + responses.sum(1)
    if layout == "packed":
        return prompts * response_count + responses.sum(1)
    return (prompts + responses.max(1)) * response_count


def _group_of(length: int, layout: Layout) -> Group:
    """A sequence that trains all tokens but its first. In a tree it also branches, so that attention gathers keys."""
    response = [0] * max(1, length - 1)
    if layout != "shared":
        return Group([0], [response])
    only_the_last = [False] * (len(response) - 1) + [True]
    branches = [Response([*response[:-1], last_id], only_the_last) for last_id in range(1, KEYS_PER_TOKEN)]
    return Group([0], [response, *branches])
