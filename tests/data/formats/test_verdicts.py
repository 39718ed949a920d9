"""Pairs as two responses and a verdict."""

import csv
import io
import json

import pytest
from test_data import assistant, user

from common.messages import Stop


def arena(text):
    return [user("the"), assistant(text)]


# name: (a row, given its first response, its second and its verdict; the verdicts for the first, the second and a tie)
SHAPES = {
    "HelpSteer3": (
        lambda a, b, v: dict(context=[user("the")], response1=a, response2=b, overall_preference=v),
        -2,
        3,
        0,
    ),
    "HelpSteer2": (lambda a, b, v: dict(prompt="the", response_1=a, response_2=b, preference_strength=v), -1, 1, 0),
    "Arena": (
        lambda a, b, v: dict(conversation_a=arena(a), conversation_b=arena(b), winner=v, model_a="x"),
        *("model_a", "model_b", "tie (bothbad)"),
    ),
    "Arena 55k": (
        lambda a, b, v: dict(
            prompt='["the"]',
            response_a=json.dumps([a]),
            response_b=json.dumps([b]),
            **{f"winner_{name}": int(name == v) for name in ("model_a", "model_b", "tie")},
        ),
        *("model_a", "model_b", "tie"),
    ),
    "plain": (lambda a, b, v: dict(prompt="the", response_a=a, response_b=b, winner=v), "A", "b", "Tie"),
    "SHP": (lambda a, b, v: dict(history="the", human_ref_A=a, human_ref_B=b, labels=v, score_A=1), 1, 0, None),
}


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows({name: json.dumps(v) if isinstance(v, list) else v for name, v in row.items()} for row in rows)
    return text.getvalue()


@pytest.mark.parametrize("name", SHAPES)
def test_the_winner_is_chosen_and_ties_are_counted(load, name):
    make, first, second, tie = SHAPES[name]
    ties = [make("cat", "dog", tie)] * 3 * (tie is not None)
    rows = [make("good", "cat", first), *ties, make("cat", "good", second)]
    plain = [dict(prompt="the", chosen="good", rejected="cat")] * 2
    for options in (dict(responses=2), dict(responses=1, every_turn=True)):
        expected = load(plain, **options).train.groups([0, 1])
        for data in (load(rows, **options), load(as_csv(rows), "data.csv", **options)):
            assert data.train.groups(range(len(data.train))) == expected
            assert data.report["train"]["dropped"] == ({"tied": 3} if ties else {})


def test_helpsteer2s_earlier_turns_and_invalid_pairs(load):
    make, prompt = SHAPES["HelpSteer2"][0], "a\n<extra_id_1>Assistant\ncat\n<extra_id_1>User\nthe"
    data = load([make("good", "bad", -1) | {"prompt": prompt}, make("good", "bad", -100)])
    assert data.train.prompt(0) == [user("a"), assistant("cat"), user("the")]
    assert data.report["train"]["dropped"] == {"neither response is valid": 1}


@pytest.mark.parametrize(("name", "verdict"), [("HelpSteer3", None), ("plain", "both"), ("SHP", 2), ("plain", 0)])
def test_a_verdict_that_cannot_be_read_stops_the_run(load, name, verdict):
    with pytest.raises(Stop, match=r'line 1: "\w+" (is|must be)'):
        load([SHAPES[name][0]("a", "the", verdict)])


@pytest.mark.parametrize("name", SHAPES)
def test_a_row_that_lacks_any_column_is_read_rightly_or_refused_by_its_line(load, name):
    make, first, _, _ = SHAPES[name]
    whole = make("cat", "good", first)
    expected = load([whole]).train.groups([0])
    for missing in whole:
        row = {column: value for column, value in whole.items() if column != missing}
        if missing in ("model_a", "winner_tie", "score_A"):
            assert load([row]).train.groups([0]) == expected
        else:
            with pytest.raises(Stop, match="line 1: "):
                load([row])


@pytest.mark.parametrize("verdict", ["better_response_id", "Preferred", "label", "humanChoice"])
@pytest.mark.parametrize("responses", [1, 2])
def test_no_mapping_is_suggested_while_a_verdict_is_unused(load, verdict, responses):
    rows = [{"prompt": "a", "response_0": "cat", "response_1": "dog", verdict: 1}]
    with pytest.raises(Stop, match=f'"{verdict}" seems to say which') as error:
        load(rows, responses=responses)
    assert "--columns" not in str(error.value)


def test_a_mapping_that_overrides_the_verdict_is_refused_unless_that_is_ignored(load):
    rows, mapping = [SHAPES["HelpSteer3"][0]("bad", "good", 3)], ["chosen=response1", "rejected=response2"]
    with pytest.raises(Stop, match='"overall_preference" seems to say which is. Leave that mapping out'):
        load(rows, columns=mapping)
    assert len(load(rows, columns=[*mapping, "ignore=overall_preference"]).train) == 1
    own = [dict(prompt="the", left="bad", right="good", outcome="b")]
    renamed = load(own, columns=["response_a=left", "response_b=right", "winner=outcome"])
    assert renamed.train.groups([0]) == load(rows).train.groups([0])
