"""Rows and files as other tools write them."""

import bz2
import io
import json
import lzma
from pathlib import Path

import openpyxl
import pandas
import pytest
import pyzstd
import tiny
from test_data import JSONL, MULTI, ROWS, SINGLE, STRINGS, SYSTEM, TURNS, assistant, ids, table, user

from common.data.readers import json_rows, sources, values
from common.files.text import open_text
from common.flags import parse
from common.messages import Stop
from dpo import Args

FRAME = pandas.DataFrame(ROWS, index=[7, 3, 12])
ASKED = [user("q\n\nc"), assistant("yes")]
FILES = {
    "xz": lzma.compress(JSONL.encode()),
    "bz2": bz2.compress(table().encode()),
    "zstd": pyzstd.compress(JSONL[:70].encode()) + pyzstd.compress(JSONL[70:].encode()),
    **{orient: FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
    "indented": FRAME.to_json(indent=2),
    "old line endings": FRAME.to_json(indent=2).replace("\n", "\r"),
    "named rows": FRAME.set_axis(["c", "a", "b"]).to_json(),
    "lists": json.dumps(FRAME.to_dict("list")),
    "wrapped": json.dumps({"version": 2, "data": ROWS}),
    "wrapped by hand": '{"examples": [\n' + ",\n".join(JSONL.splitlines()) + "\n]}\n",
}
SHAPES = {
    "history": ({"instruction": "q", "input": "", "history": [["a", "b"]], **STRINGS}, MULTI),
    "history as text": ({"prompt": "q", "history": "[('a', 'b')]", **STRINGS}, MULTI),
    "history of messages": ({"prompt": "q", "history": TURNS[:2], **STRINGS}, MULTI),
    "history repeated": (MULTI | {"history": [["a", "b"]]}, MULTI),
    "history and system": (
        {"system": "be good", "prompt": "q", "history": [["a", "b"]], **STRINGS},
        SINGLE | {"prompt": [SYSTEM, *TURNS]},
    ),
    "system as messages": ({"system": [SYSTEM], "prompt": TURNS, **STRINGS}, SINGLE | {"prompt": [SYSTEM, *TURNS]}),
    "swift": ({"messages": ASKED, "rejected_response": "yet no"}, SINGLE),
    "swift's messages": ({"messages": ASKED, "rejected_messages": [ASKED[0], assistant("yet no")]}, SINGLE),
    "swift's query": ({"query": "q", "history": [["a", "b"]], "response": "yes", "rejected_response": "yet no"}, MULTI),
    "JSON text": ({name: json.dumps([{"id": 1} | turn for turn in turns]) for name, turns in MULTI.items()}, MULTI),
    "Python text": ({name: repr(turns) for name, turns in MULTI.items()}, MULTI),
    "one message as text": ({"prompt": json.dumps(ASKED[0]), **STRINGS}, SINGLE),
}


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def shown(load, data):
    return load.chat.decode(data.train.groups([0])[0].prompt, special=True)


@pytest.mark.parametrize("name", FILES)
def test_files_give_the_same_ids_as_the_clean_one(load, name):
    assert ids(load(FILES[name], "file")) == ids(load(JSONL))


def test_a_table_in_one_object_may_be_larger_than_a_row(load, monkeypatch):
    for module in (values, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 150)
    for name in ("columns", "indented", "wrapped"):
        assert ids(load(FILES[name], "file")) == ids(load(JSONL))


def test_a_spreadsheet(load):
    rows = [["Our pairs"], [], ["Prompt", "chosen", "rejected"], *(list(row.values()) for row in ROWS)]
    data = load(workbook([["notes"]], [*rows, ["a", 7, 0.5]]), "book.xlsx")
    assert ids(data) == ids(load([*ROWS, {"prompt": "a", "chosen": "7", "rejected": "0.5"}]))
    assert data.train.where(1).endswith("book.xlsx row 5")
    assert data.report["train"]["notes"] == {'the sheet "Sheet1", not read': 1, "lines above a header, skipped": 1}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_in_every_container(load, name):
    row, plain = SHAPES[name]
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    pandas.DataFrame([cells]).to_parquet(parquet := io.BytesIO())
    for content in ([row], table([cells], list(cells)), parquet.getvalue()):
        data = load(content, "file")
        assert ids(data) == ids(load([plain])) and not data.report["train"]["unused_columns"]


def test_json_that_is_no_conversation_stays_text(load):
    for text in ('[{"role": "admin", "content": "x"}]', '[{"role": "user", "content": "x"}] What is this?', "[1, 2]"):
        assert text in shown(load, load([{"prompt": text, **STRINGS}]))


def test_a_request_of_nemo_gym(load):
    call = {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "1"}
    request = {"instructions": "be good", "input": [user([{"type": "input_text", "text": "Box it. q"}])]}
    row = {"responses_create_params": request, "question": "q", "expected_answer": "5"}
    data = load([row], responses=0)
    assert data.train.prompt(0) == [SYSTEM, user("Box it. q")] and data.train.columns(0)["expected_answer"] == "5"
    assert load([row], responses=0, columns=["prompt=question"]).train.prompt(0) == "q"
    with pytest.raises(Stop, match="a tool call"):  # it is read, and this template cannot show it
        load([{"responses_create_params": {"input": [user("q"), call, user("more")]}}], responses=0)


def test_a_prefill_is_kept_and_a_reference_answer_is_not(load):
    assert shown(load, load([{"prompt": ASKED}], responses=0)).endswith("<|turn|>assistant\nyes")
    assert shown(load, load([{"messages": ASKED}], responses=0)).endswith("c</s><|turn|>assistant\n")
    assert "yes" not in shown(load, load([{"chat": ASKED}], responses=0, columns=["prompt=chat"]))


def test_what_stands_beside_the_text_inside_a_column_is_reported(load):
    row = {"d": {"q": [user("a") | {"refusal": "no"}], "sys": "be good"}, **STRINGS}
    report = load([row], columns=["prompt=d.q"]).report["train"]
    assert report["unused_columns"] == {"d.sys": 1} and 'field "refusal"' in str(report["notes"])
    parts = [{"type": "reasoning", "text": "why"}, {"type": "text", "text": "a"}]
    (group,) = ids(load([SINGLE | {"chosen": [assistant(parts)]}]))
    assert load.chat.decode(group.responses[0]) == "<think>\nwhy\n</think>\n\na"


def test_nested_paths(load):
    row = {"Task": {"text": "q\n\nc"}, "tries": json.dumps([{"text": "yet no"}, {"text": "yes"}])}
    paths = ["prompt=task.text", "chosen=tries[-1].text", "rejected=tries.0.text"]
    assert ids(load([row], columns=paths)) == ids(load([SINGLE]))
    with pytest.raises(Stop, match=r"line 1: --columns prompt=task.txt .*found: Task.text, tries"):
        load([row], columns=["prompt=task.txt"])


def test_the_report_names_every_unused_column(load, capsys):
    rows = [
        SINGLE | {"margin": 1, "output": "x", "Notes": note, "blank": None, "history": "long"} for note in ("a", "")
    ]
    assert load(rows, uses=[]).report["train"]["unused_columns"] == {"margin": 2, "output": 2, "Notes": 1, "history": 2}
    assert "unused columns: margin, output, Notes, history" in capsys.readouterr().out
    assert "margin" not in load(rows, uses=["margin"]).report["train"]["unused_columns"]


@pytest.mark.parametrize(
    "more",
    [
        {"images": ["cat.png"]},
        {"image_url": "https://example.org/1"},
        {"file": "a.png", "prompt": "<image> What is it?"},
        {"figure": {"bytes": None, "path": "1"}},
        {"image": "0001", "prompt": "<image> What is it?"},
        {"prompt": [user("a") | {"images": ["1"]}]},
    ],
)
def test_a_row_whose_image_would_go_unseen_is_refused(load, more):
    mere_text = {"images": [], "image": "python:3.11", "image_count": 2, "video_url": "https://example.org/1"}
    assert len(load([SINGLE | mere_text]).train) == 1
    with pytest.raises(Stop, match="line 2: .*image"):
        load([SINGLE, SINGLE | more])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "a Git LFS pointer.*git lfs pull"),
        *((FILES[name][:-9], "cut short") for name in ("xz", "bz2", "zstd")),
        (FILES["zstd"][:6] + bytes(range(90)), "damaged"),
        (json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
        (json.dumps({"data": [ROWS[0], 7]}), "row 2: a row must be a JSON object"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_files(load, content, message):
    with pytest.raises(Stop, match=message):
        load(content)


def test_patterns_and_links(load, tmp_path):
    for index, name in enumerate(("parts/a.jsonl", "elsewhere/b.jsonl", "parts/z/c.jsonl")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(tmp_path / name, [ROWS[index]])
    (tmp_path / "parts/m").symlink_to(tmp_path / "elsewhere")
    assert ids(load(tmp_path / "parts/**/*.jsonl")) == ids(load(JSONL))
    (tmp_path / "parts/z/loop").symlink_to(tmp_path / "parts")
    assert ids(load(tmp_path / "parts")) == ids(load(JSONL))
    (tmp_path / "parts/gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(Stop, match="gone.jsonl is a link that leads to no file"):
        load(tmp_path / "parts")
    with pytest.raises(Stop, match="No file matches"):
        load(tmp_path / "parts/*.csv")


def test_a_repeated_flag_is_never_dropped_in_silence(capsys):
    for words in (["--data", "a", "--data=b"], ["--data", "a", "b"], ["--eval_data=a", "--eval-data=b"]):
        args = parse(Args, ["--model=m", *words])
        assert ["a", "b"] in (args.data, args.eval_data)
    assert parse(Args, ["--model=m", "--lr=1", "--lr=2"]).lr == 2
    assert "--lr is given more than once" in capsys.readouterr().out


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_that_changes_while_it_is_read_poisons_nothing(load, tmp_path, monkeypatch, restored):
    def overwritten(path, *rest, read=sources.read_rows):
        tiny.write_rows(path, tiny.pairs(3))
        yield from read(path, *rest)
        if restored:
            path.write_text(JSONL)

    with monkeypatch.context() as patch, pytest.raises(Stop, match="changed while it was read"):
        patch.setattr(sources, "read_rows", overwritten)
        load(JSONL)
    assert ROWS[0]["prompt"] in shown(load, load(JSONL, "copy.jsonl"))


@pytest.mark.parametrize("name", ["tokens.bin", "records.bin", "extras.bin", "summary.json"])
def test_one_damaged_byte_of_the_cache_is_seen(load, tmp_path, capsys, name):
    expected = ids(load(JSONL))
    (path,) = tmp_path.glob(f"cache/data/*/{name}")
    content = bytearray(path.read_bytes())
    content[content.find(b'"fingerprint": "') + 17] ^= 1
    path.write_bytes(content)
    assert ids(load(JSONL)) == expected and "is damaged" in capsys.readouterr().out


def test_a_read_only_cache_serves_what_it_has_and_explains_the_rest(load, monkeypatch):
    def read_only(*_):
        raise OSError(30, "Read-only file system")

    expected = ids(load(JSONL))
    monkeypatch.setattr("common.data.cache.folder.FileLock", read_only)
    assert ids(load(Path(load(JSONL).report["train"]["source"]))) == expected
    with pytest.raises(Stop, match="Read-only file system. Point PLAINTUNE_CACHE"):
        load([SINGLE])


@pytest.mark.parametrize("start", ["```yaml\n", "##########\n", "|-|-|-|-|-|\n"])
def test_utf_8_that_opens_with_punctuation_is_not_taken_for_utf_16(tmp_path, start):
    for text in (f"{start}lr: 1", f"{start}lr: 10", f"{start}note: café", f"{start}note: cafés"):
        (tmp_path / "file").write_bytes(text.encode())
        with open_text(tmp_path / "file") as file:
            assert file.read() == text
