"""Plain text: files as documents, and long documents in pieces."""

import gzip
import json
import random
from functools import partial

import oracle
import pytest
import tiny
import torch
from launching import launch

from common.data import Chat, load_data
from common.data.readers import documents
from common.hub import ModelSource
from common.messages import Stop

TEXT = "# The cat\n\nThe cat sat, and then ran.\nA café is very good.\n"


def texts(count, low=2, high=120):
    generator = random.Random(0)
    return [f"{number} {tiny.sentence(generator, low, high)}" for number in range(count)]


@pytest.fixture
def read(load):
    return partial(load, responses=1, every_turn=True)


def whole_ids(data):
    return [group.prompt + group.responses[0] for group in data.train.groups(range(len(data.train)))]


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("max_length", [3, 4, 17, 64])
def test_pieces_train_every_token_once_and_only_the_last_has_the_eos(llama, tmp_path, adds_bos, max_length):
    source = tiny.source_of(tiny.tokenizer(adds_bos=adds_bos), ModelSource(llama).config, tmp_path / "model")
    chat = Chat(source)
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts(12)])
    rows = load_data(chat, path, None, 0, max_length, [], responses=1, every_turn=True).train
    for number, text in enumerate(texts(12), 1):
        first, (rest,), _ = chat.encode_text(text)
        own_rows = [row for row in range(len(rows)) if rows.where(row).endswith(f"line {number}")]
        trained = []
        for row, group in zip(own_rows, rows.groups(own_rows), strict=True):
            planned = [group.prompt_length, group.part(0, 1).sizes[0].length]
            assert group.part(0, 1).prompt == (chat.bos_ids + trained[-1:] if trained else first)
            assert planned == [len(group.prompt), len(group.responses[0])] == rows.lengths[row].tolist()
            assert group.opening_hashes == rows.groups([row])[0].opening_hashes  # so reading changes no plan
            assert sum(planned) == rows.longest[row] <= max_length
            trained += group.responses[0]
        assert trained == rest and trained.count(chat.tokenizer.eos_token_id) == 1


def test_a_documents_pieces_stay_on_one_side_and_are_counted(read, tmp_path):
    rows = [{"text": text} for text in texts(20, low=60)]
    data = read(rows, max_length=32, eval_size=4)
    trained, held = ({side.where(row) for row in range(len(side))} for side in (data.train, data.eval))
    assert (len(trained), len(held)) == (16, 4) and not trained & held
    assert data.report["train"]["notes"] == {f"documents over --max-length, split into {len(data.train)} rows": 16}
    given = read(rows, max_length=32, eval_data=tiny.write_rows(tmp_path / "held.jsonl", rows[:2]))
    assert not any(given.train.where(row).endswith((" 1", " 2")) for row in range(len(given.train)))
    assert read(rows, max_length=33).train.fingerprint != read(rows, max_length=32).train.fingerprint


def test_a_document_of_any_length_is_kept_and_a_long_chat_is_still_dropped(read):
    long = "the cat sat " * 50_000
    data = read([{"text": long}, {"text": "a dog"}, {"prompt": "a", "completion": long}], max_length=None)
    assert data.report["train"]["dropped"] == {"too long": 1}
    assert data.train.lengths[:-1, 1].sum() == len(read.func.chat.encode_text(long).responses[0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", TEXT.encode()),
        ("a.TXT", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", TEXT.encode("utf-16")),
        ("a.txt", TEXT.encode("cp1252")),
        ("a.md.gz", gzip.compress(TEXT.encode(), mtime=0)),
    ],
)
def test_a_text_file_is_one_document_however_it_was_saved(read, name, content):
    assert whole_ids(read(content, name)) == whole_ids(read([{"text": TEXT}]))


@pytest.mark.parametrize("text", ["[1] A note\n", "Input\n\nthe cat\n", "Give a prompt, response, tools, and so, on\n"])
def test_prose_that_starts_a_little_like_rows_is_a_document(read, text):
    assert whole_ids(read(text, "a.txt")) == whole_ids(read([{"text": text}]))


@pytest.mark.parametrize("content", ["My rows\nprompt\tresponse\na\tb\n", json.dumps({"prompt": "a", "response": "b"})])
def test_rows_that_were_saved_as_txt_stay_rows(read, content):
    assert whole_ids(read(content, "a.txt")) == whole_ids(read([{"prompt": "a", "response": "b"}]))


def test_a_folder_of_text_is_a_data_set_and_a_readme_beside_data_is_not(read, tmp_path):
    folder = tmp_path / "docs"
    (folder / "more").mkdir(parents=True)
    for name in ("train-your-cat.md", "unit-test.txt", "more/dev-notes.md"):
        (folder / name).write_text(name)
    assert len(read(folder).train) == 3
    (folder / "test.txt").write_text("held")
    with pytest.raises(Stop, match="mixes files named for a split"):
        read(folder)
    tiny.write_rows(folder / "rows.jsonl", [{"text": TEXT}])
    assert whole_ids(read(folder)) == whole_ids(read([{"text": TEXT}]))


@pytest.mark.parametrize("pattern", ["wiki_{}.txt", "{}_data/a.md", "wiki.{}.txt", "{}/a.md"])
def test_documents_that_are_named_for_splits_stay_apart(read, tmp_path, pattern):
    for split in ("train", "test"):
        path = tmp_path / "docs" / pattern.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"the {split} text")
    data = read(tmp_path / "docs", eval_data=str(tmp_path / "docs"))
    assert whole_ids(data) == whole_ids(read([{"text": "the train text"}])) and len(data.eval) == 1
    (tmp_path / "docs/other.md").write_text(TEXT)
    with pytest.raises(Stop, match="mixes files named for a split"):
        read(tmp_path / "docs")


def test_a_document_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(documents, "MAX_ROW_CHARACTERS", 20)
    with pytest.raises(Stop, match="a.md line 1: a document may have 20 characters"):
        read(TEXT, "a.md")


def test_sft_trains_the_pieces_as_the_oracle_does(flags, llama, load, tmp_path):
    (tmp_path / "book.txt").write_text(text := texts(1, 100)[0])
    options = flags("sft.py", data=tmp_path / "book.txt", max_length=24, batch_size=64, max_steps=2)
    result = launch("sft.py", ranks=2, hooks=[("record_gradients",)], **options).succeeded()
    bos, (rest,), _ = load.chat.encode_text(text)
    pieces = [(bos + rest[:start][-1:], rest[start : start + 22]) for start in range(0, len(rest), 22)]
    model = oracle.load(llama)

    def batch_loss(*_):
        return -torch.cat([oracle.token_logps(model, *piece) for piece in pieces]).mean()

    oracle.assert_matches(result, oracle.train(model, pieces, batch_loss, **options))
