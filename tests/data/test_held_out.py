"""No held-out token is trained."""

import json

import datasets
import pytest
import tiny
from launching import launch
from test_data import assistant, user

from common.data import load_data
from common.data.groups import trained_flags
from common.messages import Stop

SFT = dict(responses=1, every_turn=True)
GREETING = [user("hello"), assistant("hello to you")]


def chat(number, turns=4):
    return [say(f"{say.__name__} {number} {turn}") for turn in range(turns) for say in (user, assistant)]


def trained(rows):
    """Each trained token, with all that leads to it."""
    return {
        tuple(group.prompt + ids[: at + 1])
        for group in rows.groups(range(len(rows)))
        for ids in group.responses
        for at, flag in enumerate(trained_flags(ids))
        if flag
    }


def chats_in(rows):
    return {turn["content"].split()[1] for row in range(len(rows)) for turn in rows.prompt(row)[-1:]}


@pytest.mark.parametrize(
    ("as_row", "shape"),
    [
        (lambda turns: {"messages": turns}, SFT),
        (lambda turns: {"messages": turns[-4:]}, SFT),
        (lambda turns: {"messages": [{"role": "system", "content": f"time {len(turns)}"}, *turns]}, SFT),
        (lambda turns: {"prompt": turns[:-1], "completion": turns[-1:]}, SFT),
        (lambda turns: {"prompt": turns[:-1], "chosen": turns[-1:], "rejected": "no"}, dict(responses=2)),
    ],
    ids=["growing", "sliding", "timestamped", "completions", "pairs"],
)
def test_a_chats_rows_stay_on_one_side(load, as_row, shape):
    data = load([as_row(chat(number)[:end]) for number in range(30) for end in (2, 4, 6, 8)], eval_size=20, **shape)
    assert len(data.eval) == 20 and len(chats_in(data.eval)) == 5 and not chats_in(data.eval) & chats_in(data.train)
    assert not trained(data.eval) & trained(data.train)


@pytest.mark.parametrize("given", [False, True])
def test_a_greeting_that_all_chats_share_is_trained_and_not_scored(load, tmp_path, given):
    rows = [{"messages": GREETING + chat(number, 1)} for number in range(30)]
    options = dict(eval_data=tiny.write_rows(tmp_path / "eval", rows[25:])) if given else dict(eval_size=5)
    data = load(rows, **options, **SFT)
    assert (len(data.train), len(data.eval)) == (25, 5) and not trained(data.eval) & trained(data.train)
    assert data.eval.lengths[:, 1].sum() == sum(sum(trained_flags(g.responses[0])) for g in data.eval.groups(range(5)))
    assert data.report["eval"]["notes"] == {"opening turns that are trained too, and so are not scored": 5}


def test_the_other_rows_of_an_evaluated_chat_leave_training(load, tmp_path):
    rows = [{"messages": chat(number)[:end]} for number in range(3) for end in (2, 4, 6)]
    data = load(rows, eval_data=tiny.write_rows(tmp_path / "eval", rows[1:2]), **SFT)
    assert data.report["train"]["dropped"] == {"also in the evaluation data": 3} and chats_in(data.train) == {"1", "2"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    for name, rows in (("train", tiny.pairs(10)), ("test", tiny.pairs(4, seed=1))):
        tiny.write_rows(tmp_path / f"set/{name}.jsonl", rows)
    return tmp_path / "set"


@pytest.mark.parametrize("responses", [0, 1, 2])
def test_a_pattern_that_takes_in_the_test_file_trains_none_of_it(load, folder, responses):
    options = dict(responses=responses, columns=["response=chosen"] * (responses == 1))
    for eval_data, reason in ((str(folder / "test.jsonl"), "also in the evaluation data"), (None, "in a file of the")):
        data = load(folder / "*.jsonl", eval_data=eval_data, **options)
        ((label, count),) = data.report["train"]["dropped"].items()
        assert label.startswith(reason) and count == 4 and len(data.train) == data.report["train"]["kept"] == 10
    with pytest.raises(Stop, match="rows of --data ask a question that --eval-data asks too"):
        load(folder / "test.jsonl", eval_data=str(folder / "test.jsonl"), **options)


def test_a_test_file_is_trained_only_on_request(load, folder):
    def trained_rows(*specs):
        return len(load_data(load.chat, [f"{folder}/{spec}" for spec in specs], None, 0, 400, [], responses=2).train)

    for specs, remedy in ((["test.jsonl", "train.jsonl"], "test.jsonl@test"), (["te*"], "pass it by its name")):
        with pytest.raises(Stop, match=remedy):
            trained_rows(*specs)
    assert (trained_rows("test.jsonl@test", "train.jsonl"), trained_rows("test.jsonl")) == (14, 4)
    (folder / "train.jsonl").rename(folder / "unit_test_generation.jsonl")
    assert trained_rows("*.jsonl") == 10


def test_a_column_that_names_a_test_split_stops_the_run(load):
    rows = [row | {"split": split} for row, split in zip(tiny.pairs(3), ("train", "test", "train"), strict=True)]
    with pytest.raises(Stop, match='line 2: the column "split" puts 1 row'):
        load(rows)
    assert len(load(rows, columns=["ignore=split"]).train) == 3


def test_rows_that_differ_only_in_their_system_turn_and_have_a_label_stay_apart(load):
    rows = [[{"role": "system", "content": f"review {n}"}, user("good?"), assistant("yes")] for n in range(40)]
    assert len(load([{"messages": turns} for turns in rows], eval_size=5, **SFT).eval) == 5


def test_tasks_that_differ_only_in_their_columns_are_different_tasks(load, tmp_path):
    rows = [{"prompt": "Play.", "board": number} for number in range(5)]
    data = load(rows, eval_data=tiny.write_rows(tmp_path / "eval", rows[:1]), responses=0, may_be_blank=True)
    assert [data.train.columns(row)["board"] for row in range(len(data.train))] == [1, 2, 3, 4]


@pytest.mark.parametrize("split", ["test", "validation"])
def test_a_source_with_only_a_test_split_is_trained_only_by_name(load, tmp_path, split):
    (tmp_path / "files").mkdir()
    tiny.write_rows(tmp_path / f"files/{split}.jsonl", tiny.pairs(3))
    datasets.DatasetDict({split: datasets.Dataset.from_list(tiny.pairs(3))}).save_to_disk(tmp_path / "saved")
    for name in ("files", "saved"):
        with pytest.raises(Stop, match=f"write .*{name}@{split}"):
            load(tmp_path / name)
        assert len(load(tmp_path / f"{name}@{split}").train) == len(load(tmp_path / name, trains=False).train) == 3


def test_eval_only_reads_the_test_split(flags, folder):
    options = flags("reward.py", eval_only=True, eval_data=folder, eval_size=None)
    assert launch("reward.py", **options).succeeded().series("eval/count") == [4]


@pytest.mark.parametrize(
    ("typed", "part"),
    [
        ("[:3]", slice(3)),
        ("[2:5]", slice(2, 5)),
        ("[-2:]", slice(8, None)),
        ("[:50%]", slice(5)),
        ("[7:99]", slice(7, 99)),
    ],
)
def test_a_slice_is_those_rows(load, folder, typed, part):
    for spec in (f"{folder}@train{typed}", f"{folder}/train.jsonl@{typed}"):
        rows = load_data(load.chat, spec, None, 0, 400, [], responses=2).train
        assert list(map(rows.prompt, range(len(rows)))) == [row["prompt"] for row in tiny.pairs(10)[part]]


def test_rows_past_a_slice_are_not_read(load, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(tiny.pairs(1)[0]) + "\n" + json.dumps(tiny.pairs(2)[1]) + "\n{\n")
    assert len(load(tmp_path / "rows.jsonl@[:2]").train) == 2
    with pytest.raises(Stop, match="write a slice as"):
        load(tmp_path / "rows.jsonl@[1]")
