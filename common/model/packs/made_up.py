"""Made-up packs that need as much memory as any real pack can, for checking memory before a run starts."""

import math

import numpy as np

from common import distributed
from common.data.groups import Group, Response
from common.model.packs.packing import Layout, Piece
from common.model.packs.planning import KEYS_PER_TOKEN, sized_pieces


def costliest(
    lengths: np.ndarray, batch_size: int, budget: int, layout: Layout, split: bool = False, world: int | None = None
) -> list[Piece]:
    """A made-up pack that contains the largest row, and has as many tokens as any pack that `plan` can make.

    `lengths` is (rows, 1 + responses). Row i holds the lengths of a prompt and of its responses. A *row* in this
    module is such a row of the data, which makes one group. The arguments from `budget` on are as for `planning.plan`.
    """
    row_tokens = _tokens_by_row(lengths, layout)
    largest = _row_as_group(lengths[row_tokens.argmax()])
    # Splitting cannot shorten a sequence, so the largest piece may come from another row than the largest.
    with_longest_sequence = _row_as_group(lengths[(lengths[:, 0] + lengths[:, 1:].max(1)).argmax()])
    candidates = sized_pieces([largest, with_longest_sequence], budget if split else None, layout)
    _, largest_piece = max(candidates, key=lambda extent_and_piece: extent_and_piece[0].tokens(layout))
    largest_piece = Piece(largest_piece.group, 0, 0)

    world = world or distributed.world()
    if split and world > 1 and layout == "shared":
        # A group that is split between ranks repeats its prompt in every piece: at worst once for each response.
        row_tokens = _tokens_by_row(lengths, "packed")
    most_tokens = min(budget, _most_tokens_on_a_rank(row_tokens, batch_size, layout, world))
    free_tokens = most_tokens - _tokens(largest_piece.group, layout)
    pieces = [largest_piece]
    while free_tokens > 0:
        group, tokens = _group_to_fill(free_tokens, largest, layout, split)
        pieces.append(Piece(group, 0, 0))
        free_tokens -= tokens
    return pieces


def _tokens_by_row(lengths: np.ndarray, layout: Layout) -> np.ndarray:
    """The tokens that each row takes in a pack, (rows,), if its responses share only the prompt."""
    prompts, responses = lengths[:, 0], lengths[:, 1:]
    response_count = responses.shape[1]
    if layout == "shared":
        return prompts + responses.sum(1)
    if layout == "packed":
        return prompts * response_count + responses.sum(1)
    return (prompts + responses.max(1)) * response_count


def _most_tokens_on_a_rank(row_tokens: np.ndarray, batch_size: int, layout: Layout, world: int) -> int:
    """The most tokens that one rank can get of a batch: its share of the largest batch, and one more row.

    The bound holds because of how `planning.plan` balances packs.
    """
    largest_row_tokens = int(row_tokens.max())
    if layout == "padded":
        batch_tokens = largest_row_tokens * min(batch_size, len(row_tokens))
    else:
        batch_tokens = int(np.sort(row_tokens)[-batch_size:].sum())  # a batch of the largest rows
    return min(batch_tokens // world + largest_row_tokens, batch_tokens)


def _group_to_fill(free_tokens: int, largest: Group, layout: Layout, split: bool) -> tuple[Group, int]:
    """A copy of `largest` that is shrunk towards `free_tokens`, and the tokens that the copy adds to a pack."""
    if layout == "padded" and split:  # every sequence is padded to the longest, so add a single full one
        one_sequence = Group(largest.prompt, [max(largest.responses, key=len)])
        return one_sequence, _tokens(one_sequence, layout)

    largest_tokens = _tokens(largest, layout)
    scale = min(1.0, free_tokens / largest_tokens)

    def shrunk_length(ids: list[int]) -> int:
        return max(1, round(len(ids) * scale))

    shrunk = _group_of(shrunk_length(largest.prompt), [shrunk_length(ids) for ids in largest.responses])
    if layout == "padded":  # padding makes its sequences as long as the largest group's again
        return shrunk, largest_tokens
    return shrunk, _tokens(shrunk, layout)


def _row_as_group(lengths: np.ndarray) -> Group:
    prompt_length, *response_lengths = lengths.tolist()
    return _group_of(prompt_length, response_lengths)


def _group_of(prompt_length: int, response_lengths: list[int]) -> Group:
    """A group whose responses share nothing but the prompt, because each repeats a different id."""
    return Group([0] * prompt_length, [[index] * length for index, length in enumerate(response_lengths)])


def with_branches(pieces: list[Piece], count: int, budget: int) -> list[Piece]:
    """Turn each response of a made-up pack into a tree of up to `count` sequences.

    That adds few tokens, but makes attention gather as many keys as `plan` allows in a pack of `budget` tokens.
    """
    tokens = sum(_tokens(piece.group, "shared") for piece in pieces)
    most_keys = KEYS_PER_TOKEN * budget
    branch_count = min(count, math.ceil(most_keys / tokens))
    branched = []
    for piece in pieces:
        responses = [branch for ids in piece.group.responses for branch in _branches_of(ids, branch_count)]
        branched.append(Piece(Group(piece.group.prompt, responses), 0, 0))
    return branched


def _branches_of(ids: list[int], count: int) -> list[list[int]]:
    """`count` responses: `ids`, and variants of `ids` that differ in the last token and train only that one."""
    only_the_last = [False] * (len(ids) - 1) + [True]
    variants = [Response([*ids[:-1], ids[-1] + offset], only_the_last) for offset in range(1, count)]
    return [ids, *variants]


def _tokens(group: Group, layout: Layout) -> int:
    return sum(extent.tokens(layout) for extent, _ in sized_pieces([group], None, layout))
