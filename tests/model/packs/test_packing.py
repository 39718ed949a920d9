from itertools import pairwise

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.data import Response
from common.data.order import Order
from common.model.packs import made_up, packing, planning
from common.model.packs.packing import Group, Pack

CPU = torch.device("cpu")
ROWS = st.lists(st.tuples(*[st.integers(1, 60)] * 4), min_size=1, max_size=12)


def tokens(pieces, layout):
    return Pack(pieces, layout, CPU).tokens


@given(ROWS, st.integers(8, 400), st.integers(1, 4), st.sampled_from(["shared", "packed", "padded"]), st.booleans())
def test_a_plan_covers_every_response_once_within_the_budget(monkeypatch, rows, budget, world, layout, split):
    monkeypatch.setattr("common.distributed.world", lambda: world)
    groups = [
        Group([i] * prompt, [[3 * i + j] * n for j, n in enumerate(rest)]) for i, (prompt, *rest) in enumerate(rows)
    ]
    plan = planning.plan(groups, budget, layout, split)
    assert len(plan) % world == 0
    packs = [Pack(pieces, layout, CPU) for pieces in plan]
    assert sorted(torch.cat([pack.responses for pack in packs]).tolist()) == list(range(3 * len(rows)))
    for pieces, pack in zip(plan, packs, strict=True):
        assert pack.tokens <= budget or len(pieces) == 1
        assert split or all(len(piece.group.responses) == 3 for piece in pieces)
        assert torch.equal(pack.by_response(pack.targets), pack.responses[:, None] * pack.mask)
    rehearsed = tokens(made_up.costliest(np.array(rows), len(rows), budget, layout, split), layout)
    assert rehearsed >= max(pack.tokens for pack in packs)


def test_the_rehearsed_pack_counts_the_prompts_that_splitting_repeats():
    group = Group([0] * 1000, [[response] * 10 for response in range(3)])
    largest = max(tokens(pieces, "shared") for pieces in planning.plan([group], 8192, "shared", True, world=2))
    rehearsed = made_up.costliest(np.array([[1000, 10, 10, 10]]), 1, 8192, "shared", True, world=2)
    assert tokens(rehearsed, "shared") >= largest > 2000


def test_a_prompt_is_laid_out_once():
    pack = Pack([packing.Piece(Group([7, 8], [[1, 2], [3]]), 0, 0)], "shared", CPU)
    assert pack.input_ids.tolist() == [[7, 8, 1, 2, 3]] and pack.position_ids.tolist() == [[0, 1, 2, 3, 2]]
    assert (pack.predictors.tolist(), pack.last.tolist()) == ([1, 2, 1], [3, 4])


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 3))
def test_each_epoch_visits_each_row_once(rows, batch_size, seed):
    order = Order(rows, batch_size, seed, epochs=2)
    visited = [row for step in range(1, order.steps + 1) for row in order.rows(step)]
    assert sorted(visited[:rows]) == sorted(visited[rows:]) == list(range(rows))
    assert order.rows_seen(order.steps) == 2 * rows
    assert not set(order.spare_rows(1, 5)) & set(order.rows(1))


SEQUENCES = st.lists(
    st.lists(st.tuples(st.integers(1, 2), st.booleans()), min_size=1, max_size=6), min_size=1, max_size=5
)


@given(SEQUENCES, st.sampled_from(["shared", "packed"]))
def test_each_trained_token_is_predicted_from_exactly_its_own_past(sequences, layout):
    responses = [Response(*zip(*sequence, strict=True)) for sequence in sequences]
    pack = Pack([packing.Piece(group := Group([7, 8], responses), 0, 0)], layout, CPU)
    ids, pasts = pack.input_ids[0].tolist(), []
    keys = ids if pack.key_index is None else [ids[at] for at in pack.key_index]
    for queries, (start, end) in zip(pack.spans.cu_queries.diff(), pairwise(pack.spans.cu_keys), strict=True):
        pasts += [keys[start : end - back] for back in reversed(range(queries))]
    expected = [[7, 8, *ids[: at + 1]] for ids in responses for at in range(len(ids)) if ids.trained[at]]
    assert [[*pasts[at], token] for at, token in zip(pack.predictors, pack.targets.tolist(), strict=True)] == expected
    assert [len(past) - 1 for past in pasts] == pack.position_ids[0].tolist()
    assert [pasts[at] for at in pack.last] == [[7, 8, *ids] for ids in responses]
    assert pack.lengths.tolist() == [sum(ids.trained) for ids in responses]
    assert pack.tokens == made_up._tokens(group, layout)


def test_a_shared_history_is_laid_out_once():
    pack = Pack([packing.Piece(Group([7], [[1, 2, 3], [1, 2, 4, 5], [1, 2, 4, 5], [1, 6]]), 0, 0)], "shared", CPU)
    assert pack.input_ids.tolist() == [[7, 1, 2, 3, 4, 5, 6]]
