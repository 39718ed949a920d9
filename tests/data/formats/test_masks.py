"""What a row marks as not to be trained is not, and what may be such a mark stops the run."""

import json

import pytest
import tiny
from test_data import assistant, user
from test_sft import trained_text
from test_templates import chat_of

from common.data import load_data
from common.messages import Stop

OFF = [{name: value} for name in ("weight", "loss", "loss_mask", "step_loss_mask", "train") for value in (0, False)]
OFF += [{"trainable": "false"}, {"loss_scale": 0.0}, {"masked": True}, {"train_detail": [{"train": False}]}]
BAD_CALL = {"name": "lookup", "arguments": {"word": "WRONG"}}
RESULT, GOOD = {"role": "tool", "content": "unknown"}, assistant("RIGHT")


def places(mark):
    """Each way to mark a first answer, which holds WRONG."""
    yield [assistant("WRONG") | mark, user("again")]
    yield [assistant([{"type": "text", "text": "WRONG"} | mark]), user("again")]
    yield [assistant("") | {"tool_calls": [{"function": BAD_CALL}]} | mark, RESULT]
    yield [assistant("") | {"tool_calls": [{"function": BAD_CALL} | mark]}, RESULT]
    yield [assistant([{"type": "tool_use", "name": "lookup", "input": BAD_CALL["arguments"]} | mark]), RESULT]
    yield [{"from": "function_call", "value": json.dumps(BAD_CALL)} | mark, RESULT]
    yield [{"type": "function_call", **BAD_CALL} | mark, RESULT]
    yield [assistant("Let me see."), {"role": "tool_call", "content": json.dumps(BAD_CALL)} | mark, RESULT]
    yield [assistant(f"<tool_call>\n{json.dumps(BAD_CALL)}\n</tool_call>") | mark, RESULT]


@pytest.fixture
def read(tmp_path):
    chat = chat_of("qwen2_5")

    def load(rows, *columns, pairs=False):
        shape = dict(responses=2) if pairs else dict(responses=1, every_turn=True)
        load.data = load_data(chat, tiny.write_rows(tmp_path / "rows", rows), None, 0, 2000, list(columns), **shape)
        groups = load.data.train.groups(range(len(load.data.train)))
        load.seen = [chat.decode(group.prompt + group.responses[0]) for group in groups]
        return ["".join(trained_text(chat, group.responses[0])) for group in groups]

    return load


@pytest.mark.parametrize("mark", OFF, ids=str)
def test_a_known_mark_is_honoured_on_text_on_calls_and_in_pairs(read, mark):
    firsts = list(places(mark))
    assert read([{"messages": [user("q"), *first, GOOD]} for first in firsts]) == ["RIGHT<|im_end|>\n"] * len(firsts)
    assert all("WRONG" in text for text in read.seen)
    assert [n for note, n in read.data.report["train"]["notes"].items() if "marked" in note] == [len(firsts)]
    pairs = [{"prompt": "q", "chosen": [*first, GOOD], "rejected": "no"} for first in firsts[2:]]
    assert read(pairs, pairs=True) == ["RIGHT<|im_end|>\n"] * len(pairs)
    assert all("WRONG" in text for text in read.seen)


def test_a_response_that_is_all_masked_drops_its_pair(read):
    rows = [{"prompt": "q", "chosen": [GOOD | {"weight": weight}], "rejected": "no"} for weight in (0, 1)]
    assert len(read(rows, pairs=True)) == 1
    assert read.data.report["train"]["dropped"] == {"a response that is marked as not to be trained": 1}


def test_a_weight_that_cannot_be_honoured_stops_the_run(read):
    rows = [{"messages": [user("q"), GOOD | {"weight": 0.5}]}]
    with pytest.raises(Stop, match=r'line 1: a turn has "weight": 0.5.*ignore=weight'):
        read(rows)
    assert read(rows, "ignore=weight") == ["RIGHT<|im_end|>\n"]


@pytest.mark.parametrize(
    ("first", "second", "remedy"),
    [
        ({"use": False}, {"use": True}, "weight=use"),
        ({"use": 0}, {}, "weight=use"),
        ({"mask": True}, {}, "masked=mask"),
        ({"isMistake": 1}, {"isMistake": 0}, "masked=isMistake"),
        ({"good_turn": 0}, {"good_turn": 1}, "weight=good_turn"),
        ({"train_step": 0}, {"train_step": 1}, "weight=train_step"),
    ],
)
def test_an_unknown_field_that_may_be_a_mask_stops_the_run_until_it_is_explained(read, first, second, remedy):
    (name,) = first
    for turns in places(first):
        rows = [{"messages": [user("q"), *turns, GOOD | second]}]
        with pytest.raises(Stop, match=f'line 1: the field "{name}".*--columns {remedy}'):
            read(rows)
        assert read(rows, remedy) == ["RIGHT<|im_end|>\n"]
        assert "WRONG" in read(rows, f"ignore={name}")[0]


def test_a_mark_inside_a_turns_metadata_stops_the_run(read):
    rows = [{"messages": [user("q"), assistant("WRONG") | {"meta": {"train": False}}, user("r"), GOOD]}]
    with pytest.raises(Stop, match='the field "meta.train"'):
        read(rows)
    assert read(rows, "weight=meta.train") == ["RIGHT<|im_end|>\n"]


def test_a_reward_of_0_among_fractions_stops_the_run(read):
    with pytest.raises(Stop, match='line 2: the column "reward"'):
        read([{"prompt": "q", "completion": "a", "reward": reward} for reward in (0.5, 0.0, 1)])


def test_a_field_is_judged_over_the_whole_source(read):
    rows = [{"messages": [user(f"q{n}"), GOOD | {"ok": n != 700}]} for n in range(701)]
    with pytest.raises(Stop, match='the field "ok"'):
        read(rows)
    assert len(read([*rows, {"messages": [user("q"), GOOD | {"ok": 2}]}])) == 702


@pytest.mark.parametrize(
    "fields",
    [
        [{"timestamp": 1700000000}, {"timestamp": 1700000060}],
        [{"id": 0, "turn": 0, "num_calls": 1, "retry_count": 0}, {"id": 1, "turn": 1, "num_calls": 0}],
        [{"retries": 0, "attempt": 1, "latency_ms": 0}, {"retries": 1, "attempt": 0, "latency_ms": 1}],
        [{"reviewed": True}, {"reviewed": True}],
        [{"stars": 1}, {"stars": 4}],
    ],
)
def test_timestamps_counts_ids_and_constants_stop_nothing(read, fields):
    (text,) = read([{"messages": [user("q"), assistant("A") | fields[0], user("r"), assistant("B") | fields[1]]}])
    assert text == "A<|im_end|>\nB<|im_end|>\n"


@pytest.mark.parametrize(
    ("name", "bad", "good", "meaning"),
    [
        ("label", False, True, "weight"),
        ("kto_tag", "false", "true", "weight"),
        ("is_correct", 0, 1, "weight"),
        ("reward", -1.0, 1.0, "weight"),
        ("status", "failed", "success", "weight"),
        ("result", "fail", "pass", "weight"),
        ("judgement", "wrong", "right", "weight"),
        ("feedback", "thumbs_down", "thumbs_up", "weight"),
        ("rating", "down", "up", "weight"),
        ("is_safe", 0, 1, "weight"),
        ("has_error", True, False, "masked"),
        ("hallucinated", 1, 0, "masked"),
        ("is_bad", True, False, "masked"),
        ("meta.resolved", False, True, "weight"),
    ],
)
def test_a_column_that_labels_demonstrations_as_bad_stops_the_run(read, name, bad, good, meaning):
    top, _, inner = name.partition(".")
    rows = [
        {"prompt": "q", "completion": text, top: {inner: label} if inner else label}
        for text, label in (("RIGHT", good), ("WRONG", bad), ("RIGHT", good))
    ]
    for some, line in ((rows, 2), (rows[1:2], 1)):
        with pytest.raises(Stop, match=f'line {line}: the column "{name}" seems to label 1 .*{meaning}={name}'):
            read(some)
    assert read(rows, f"{meaning}={name}") == ["RIGHT<|im_end|>\n"] * 2
    assert read.data.report["train"]["dropped"] == {"labelled as not to be trained": 1}
    assert len(read(rows, f"ignore={name}")) == 3 and len(read(rows[::2])) == 2


def test_other_columns_stop_nothing(read):
    rows = [{"prompt": "q", "completion": "a", "label": n, "has_code": n > 0, "score_id": n % 2} for n in range(3)]
    assert len(read(rows)) == 3
    assert len(read([{"text": "the cat", "label": 0}])) == 1


def test_a_mask_beside_the_messages_stops_the_run(read):
    messages = [user("q"), assistant("WRONG"), user("r"), GOOD]
    with pytest.raises(Stop, match='the column "loss_mask" may say which turns'):
        read([{"messages": messages, "loss_mask": [0, 0, 0, 1]}])
    assert len(read([{"messages": messages, "loss_mask": [0, 1, 0, 1]}])) == 1
