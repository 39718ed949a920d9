import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.data import Response
from common.data.order import Order
from common.model.packs import made_up, planning, sizing
from common.model.packs.packing import Group, Pack, Piece
from common.model.packs.paths import KEYS_PER_TOKEN
from common.records import Workload
from sweeps.bench.host import sharing

CPU = torch.device("cpu")
LAYOUTS = st.sampled_from(["shared", "packed", "padded"])


def forest(seed, responses=3):
    """Groups that continue a random part of an earlier sequence, in prompts and responses alike."""
    generator, sequences, groups = random.Random(seed), [[]], []

    def continuing(ids):
        return ids[: generator.randint(0, len(ids))] + generator.choices(range(3, 6), k=generator.randint(1, 40))

    for _ in range(generator.randint(1, 12)):
        prompt, answers = continuing(generator.choice(sequences)), [[]]
        for _ in range(responses):
            answers.append(continuing(generator.choice(answers)))
        sequences += [prompt + answer for answer in answers]
        flagged = [Response(ids, [generator.random() < 0.7 for _ in ids[1:]] + [True]) for ids in answers[1:]]
        groups.append(Group(prompt, flagged))
    return groups


def whole(groups):
    return [Piece(group, index, 3 * index) for index, group in enumerate(groups)]


def sequences_of(pieces):
    return [(piece.group.prompt, response) for piece in pieces for response in piece.group.responses]


def distinct_prefixes(pieces):
    sequences = [prompt + response for prompt, response in sequences_of(pieces)]
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})


def pasts_of(pack):
    """For each token, the ids that it attends to."""
    ids, pasts = pack.input_ids[0].tolist(), []
    for call in pack.paths.calls:
        keys = ids if call.key_index is None else [ids[at] for at in call.key_index]
        for queries, (start, end) in zip(call.spans.cu_queries.diff(), pairwise(call.spans.cu_keys), strict=True):
            pasts += [keys[start : end - back] for back in reversed(range(queries))]
    return pasts


@given(st.integers(), st.integers(8, 600), st.integers(1, 4), LAYOUTS, st.booleans(), st.integers(0, 200))
def test_a_plan_covers_every_response_once_within_the_memory_check(seed, budget, world, layout, split, overflow):
    groups = forest(seed)
    plan = planning.plan(groups, budget, layout, split, world, overflow=overflow)
    assert len(plan) % world == 0
    packs = [Pack(pieces, layout, CPU) for pieces in plan]
    assert sorted(torch.cat([pack.responses for pack in packs]).tolist()) == list(range(3 * len(groups)))
    everything = sequences_of(whole(groups))
    for pieces, pack in zip(plan, packs, strict=True):
        assert sequences_of(pieces) == [everything[index] for index in pack.responses]
        assert split or all(len(piece.group.responses) == 3 for piece in pieces)

    lengths = np.array([[len(group.prompt), *map(len, group.responses)] for group in groups])
    most_tokens = max(pack.tokens for pack in packs)
    assert most_tokens <= max(budget, made_up.largest_leaf(lengths, layout, split) + overflow * (layout == "shared"))
    rehearsed = made_up.costliest(lengths, len(groups), budget, layout, split, world, overflow)
    assert Pack(rehearsed, layout, CPU, is_made_up=True).tokens >= most_tokens


@given(st.integers(), st.sampled_from(["shared", "packed"]))
def test_each_trained_token_is_predicted_from_exactly_its_own_past(seed, layout):
    pieces = whole(forest(seed))
    pack = Pack(pieces, layout, CPU)
    pasts = pasts_of(pack)
    predicted = [[*pasts[at], token] for at, token in zip(pack.predictors, pack.targets.tolist(), strict=True)]
    targets_by_response = pack.by_response(torch.arange(len(predicted)))
    for (prompt, ids), targets, length in zip(sequences_of(pieces), targets_by_response, pack.lengths, strict=True):
        expected = [[*prompt, *ids[: at + 1]] for at in range(len(ids)) if ids.trained[at]]
        assert [predicted[target] for target in targets[:length]] == expected
    assert [len(past) - 1 for past in pasts] == pack.position_ids[0].tolist()
    assert [pasts[at] for at in pack.last] == [prompt + ids for prompt, ids in sequences_of(pieces)]
    assert pack.target_uses.sum() == pack.lengths.sum()
    if layout == "shared":
        assert pack.tokens == distinct_prefixes(pieces)
        assert len(predicted) == len(set(map(tuple, predicted)))


@given(st.integers(), st.integers(8, 600), st.integers(1, 4), LAYOUTS)
def test_a_shared_token_is_useful_once_however_often_it_is_computed(seed, budget, world, layout):
    generator = random.Random(seed)
    system, documents = [1] * 32, [[2] * 48, [3] * 16]
    groups = [Group(system + generator.choice(documents) + [4 + row], [[5] * 9, [6] * 7]) for row in range(9)]
    packs = [Pack(pieces, layout, CPU) for pieces in planning.plan(groups, budget, layout, True, world) if pieces]
    assert sum(pack.useful_work.tokens for pack in packs) == distinct_prefixes(whole(groups))


def test_keys_are_gathered_a_few_branches_at_a_time():
    pack = Pack(whole([Group([0] * 3000 + [row], [[1] * 4]) for row in range(1, 200)]), "shared", CPU)
    keys = [len(call.key_index) for call in pack.paths.calls]
    assert pack.tokens == 3000 + 199 * 5 and sum(keys) == 199 * 3005
    assert max(keys) <= KEYS_PER_TOKEN * pack.tokens


@pytest.mark.parametrize(
    ("batch_of", "size"),
    [(sharing.long_prompts, 7700), (sharing.rewritten_histories, 9000)] + [(sharing.one_system_prompt, 3500)],
)
def test_long_openings_are_not_repeated(batch_of, size):
    assert sharing.tokens_over_least(batch_of(size)) <= 1.15


def test_rows_about_one_document_go_to_one_rank_and_all_ranks_get_as_much():
    groups = [Group([1] * 64 + [2 + row % 8] * 800 + [20 + row] * 10, [[3] * 40]) for row in range(64)]
    plan = planning.plan(groups, 8192, "shared", world=4)
    assert [Pack(pieces, "shared", CPU).tokens for pieces in plan] == [64 + 2 * (800 + 8 * 50)] * 4


def test_a_group_is_not_cut_for_ranks_that_would_mostly_repeat_its_prompt():
    def tokens(prompt, response):
        plan = planning.plan([Group([0] * prompt, [[n] * response for n in range(4)])], 8192, "shared", True, world=2)
        return [Pack(pieces, "shared", CPU).tokens for pieces in plan if pieces]

    assert tokens(1000, 10) == [1040] and tokens(10, 1000) == [2010, 2010]


def test_a_pack_passes_its_budget_only_to_save_a_long_opening():
    def most_tokens(prompt, response):
        plan = planning.plan([Group([0] * prompt, [[n] * response for n in range(8)])], 1000, "shared", True, world=1)
        return max(Pack(pieces, "shared", CPU).tokens for pieces in plan)

    assert most_tokens(900, 50) == 1300 and most_tokens(20, 160) == 980


def test_the_default_pack_grows_with_the_opening_as_far_as_memory_allows():
    def size(opening, may_grow=True, tokens_that_fit=50_000):
        groups = [Group([0] * opening + [row], [[1] * 99]) for row in range(1, 200)]
        demand = sizing.Demand(np.array([[opening + 1, 99]]), False, groups)
        return sizing.choose(demand, "shared", 1280, may_grow, tokens_that_fit, ranks_per_pack=1)

    assert size(32).tokens == size(512, may_grow=False).tokens == 1280
    assert 4000 < size(512).tokens < 7000 and 2400 <= size(512, tokens_that_fit=3000).tokens <= 3000
    agents = sizing.Demand.of_sampled(None, 7000, Workload(8, 0, samples=4, new_tokens=1000, any_context=True))
    assert sizing.choose(agents, "shared", 8000, True, 50_000, 1) == (8000, 8000)
    assert sizing.choose(agents, "shared", 8000, True, 0, 1) == (8000, 2000)


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 3))
def test_each_epoch_visits_each_row_once(rows, batch_size, seed):
    order = Order(rows, batch_size, seed, epochs=2)
    visited = [row for step in range(1, order.steps + 1) for row in order.rows(step)]
    assert sorted(visited[:rows]) == sorted(visited[rows:]) == list(range(rows))
    assert order.rows_seen(order.steps) == 2 * rows
    assert not set(order.spare_rows(1, 5)) & set(order.rows(1))


def test_the_cost_of_branches_limits_a_pack_but_cuts_no_small_batch():
    def pack_count(groups, split):
        return len(planning.plan(groups, 8192, "shared", split, world=1, overflow=0, branch_tokens=64))

    assert pack_count([Group([5] * 2000, [[number] * 8 for number in range(8)])], split=True) == 1
    pairs = [Group([5] * 2000 + [number] * 30, [[1] * 20, [2] * 20]) for number in range(64)]
    assert pack_count(pairs, split=False) == 2  # 6,480 tokens, but in 192 branches


def test_a_packs_kernel_calls_share_one_mask():
    pack = Pack([Piece(Group([5] * 200, [[number] for number in range(40)]), 0, 0)], "shared", CPU)
    assert len(pack.paths.calls) > 1 and len({id(call.spans.masks) for call in pack.paths.calls}) == 1
