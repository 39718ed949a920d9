import csv
import functools
import gzip
import io
import json
import tracemalloc
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from launching import launch

from common.data import Group
from common.data.cache import tokenised
from common.data.formats.columns import KNOWN_COLUMNS
from common.data.readers import files
from common.messages import Stop

ROWS = [
    {"prompt": "café – “naïve”, isn't it?", "chosen": "007", "rejected": "7.0"},
    {"prompt": 'two\nlines; a "quote"\n\nand a gap', "chosen": "NA", "rejected": "trailing  "},
    {"prompt": "=1+1", "chosen": "null", "rejected": "a\tb"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=("prompt", "chosen", "rejected"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def ids(data):
    return [Group(group.prompt, group.responses) for group in data.train.groups(range(len(data.train)))]


SAVED = {
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf-and-blank.jsonl": "\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "bom.json": "\ufeff" + json.dumps(ROWS),
    "last-comma.json": json.dumps(ROWS, indent=1)[:-2] + ",\n]",
    "windows.jsonl": JSONL.encode("cp1252"),
    "numbers.jsonl": JSONL.replace('"7.0"', "7.0"),
    "keys.jsonl": JSONL.replace('"prompt"', '" Prompt"'),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "one-line.json": json.dumps(ROWS),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json.gz": gzip.compress(JSONL.encode()),
    "plain.csv": table(),
    "bom.csv": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "crlf.csv": table().replace("\n", "\r\n"),
    "windows.csv": table(delimiter=";").encode("cp1252"),
    "utf16.txt": table(delimiter="\t").encode("utf-16"),
    "tabs.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "blank-rows.csv": table().replace("7.0\n", "7.0\n\n,,\n") + ",,\n",
    "title.csv": "[Draft] Preferences, March,,\n\n" + table(),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "headers.csv": table(header=(" Prompt", "CHOSEN ", "Rejected")),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_variants_give_the_same_ids_as_the_clean_file(load, name):
    clean = load(JSONL)
    assert ids(variant := load(SAVED[name], name)) == ids(clean)
    assert variant.train.fingerprint == clean.train.fingerprint
    texts = [[load.chat.decode(response) for response in group.responses] for group in ids(clean)]
    assert texts == [[row["chosen"], row["rejected"]] for row in ROWS]


def test_containers(load, tmp_path, monkeypatch):
    import datasets

    clean, rows = ids(load(JSONL)), datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(test=rows.select([0]), train=rows)
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.save_to_disk(tmp_path / "saved", num_shards=2)
    splits.save_to_disk(tmp_path / "splits")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train-0.csv").write_text(table(ROWS[:2]))
    tiny.write_rows(tmp_path / "folder/train-1.jsonl", ROWS[2:])
    tiny.write_rows(tmp_path / "folder/test.jsonl", ROWS[:1])
    for name in ("rows.parquet", "saved", "splits", "folder"):
        assert ids(load(tmp_path / name)) == clean
    for name in ("splits", "folder"):
        assert ids(load(tmp_path / f"{name}@test")) == clean[:1]
        assert len(load(tmp_path / name, eval_data=str(tmp_path / name)).eval) == 1

    # The Hub is replaced by a local repository, which `datasets` loads in the same way.
    (tmp_path / "repo/main").mkdir(parents=True)
    for split, part in splits.items():
        part.to_parquet(tmp_path / f"repo/main/{split}.parquet")
    files = [{"split": split, "path": f"main/{split}.parquet"} for split in splits]
    configs = [
        {"config_name": "other", "data_files": "main/test.parquet"},
        {"config_name": "main", "data_files": files},
    ]
    (tmp_path / "repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    real = functools.partial(datasets.load_dataset, str(tmp_path / "repo"), cache_dir=str(tmp_path / "hub"))
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *rest, **named: real(*rest, **named))
    assert ids(load(Path("owner/name@train[1:3]"))) == clean[1:3]
    assert ids(load(Path("owner/name"))) == clean
    assert ids(load(Path("owner/name:main@test"))) == ids(load(Path("owner/name:other"))) == clean[:1]
    with pytest.raises(Stop, match="no split 'dev'"):
        load(Path("owner/name@dev"))


SYSTEM = {"role": "system", "content": "be good"}
SINGLE = {"prompt": [user("q\n\nc")], "chosen": [assistant("yes")], "rejected": [assistant("yet no")]}
TURNS = [user("a"), assistant("b"), user("q")]
MULTI = SINGLE | {"prompt": TURNS}
WITH_SYSTEM = SINGLE | {"prompt": [SYSTEM, user("q")]}
STRINGS = {"chosen": "yes", "rejected": "yet no"}
HISTORY = "\n\nHuman: a\n\nAssistant: b\n\nHuman: q\n\nAssistant:"
SHAPES = {
    "strings": ({"prompt": "q\n\nc", **STRINGS}, SINGLE),
    "implicit": ({side: TURNS + SINGLE[side] for side in STRINGS}, MULTI),
    "repeated string": ({"prompt": "a", **{side: TURNS + SINGLE[side] for side in STRINGS}}, MULTI),
    "repeated messages": ({"prompt": TURNS, **{side: TURNS + SINGLE[side] for side in STRINGS}}, MULTI),
    "hh": ({side: f"{HISTORY} {text}" for side, text in STRINGS.items()}, MULTI),
    "orca": ({"system": "be good", "question": "q", **STRINGS}, WITH_SYSTEM),
    "alpaca": ({"instruction": "q", "input": "c", "output": "unused", **STRINGS}, SINGLE),
    "prompt and passage": ({"prompt": "q", "context": "c", **STRINGS}, SINGLE),
    "shared system turn": ({"prompt": "q", **{side: [SYSTEM, *SINGLE[side]] for side in STRINGS}}, WITH_SYSTEM),
    "repeated last turn": (WITH_SYSTEM | {side: [user("q"), *SINGLE[side]] for side in STRINGS}, WITH_SYSTEM),
    "dolly": ({"instruction": "q", "context": "c", **STRINGS}, SINGLE),
    "sharegpt": (
        {
            "conversations": [{"from": "system", "value": "be good"}, {"from": "human", "value": "q"}],
            **{side: {"from": "gpt", "value": text} for side, text in STRINGS.items()},
        },
        WITH_SYSTEM,
    ),
    "openai": (
        {
            "input": {"messages": TURNS},
            "preferred_output": SINGLE["chosen"],
            "non_preferred_output": SINGLE["rejected"],
        },
        MULTI,
    ),
    "nemo": (
        {
            "context": TURNS,
            "completions": [{"rank": 1, "completion": SINGLE["rejected"]}, {"rank": 0, "completion": SINGLE["chosen"]}],
        },
        MULTI,
    ),
    "content parts": ({"prompt": [user([{"type": "text", "text": "q\n\nc"}])], **STRINGS}, SINGLE),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(load, name):
    row, plain = SHAPES[name]
    (group,) = ids(load([row]))
    tokenizer = load.chat.tokenizer
    assert group.prompt == tokenizer.apply_chat_template(plain["prompt"], add_generation_prompt=True)["input_ids"]
    for response, side in zip(group.responses, STRINGS, strict=True):
        assert group.prompt + response == tokenizer.apply_chat_template(plain["prompt"] + plain[side])["input_ids"]


def test_columns_rename_and_swap_and_cells_may_hold_messages(load):
    expected = ids(load([SINGLE]))
    row = {"Query": "q\n\nc", "rejected": "yes", "chosen": "yet no"}
    assert ids(load([row], columns=["prompt=query", "chosen=rejected,rejected=chosen"])) == expected
    for write in (json.dumps, repr):
        assert ids(load(table([{name: write(value) for name, value in SINGLE.items()}]), "cells.csv")) == expected


GOOD = json.dumps(ROWS[0]) + "\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            GOOD + '{"prompt": "a", "chosen": "b", "reject": "c"}',
            r'line 2: "rejected" is missing \(found: prompt, chosen, reject\).*--columns rejected=reject',
        ),
        ('{"a": 1, "b": 2}', r"line 1: .*\(found: a, b\).*--columns"),
        ("a,b,c\n1,2,3\n", r"line 2: .*\(found: a, b, c\).*--columns"),
        ('{"chosen": "one two", "rejected": "one three"}', '"prompt" is missing'),
        (GOOD + "\n" + GOOD[:30], "line 3: not valid JSON"),
        (GOOD + "[1]", "line 2: a row must be a JSON object"),
        (GOOD + GOOD.replace('"007"', "null"), 'line 2: "chosen" is null'),
        (GOOD.replace('"007"', "true"), "must be text or messages"),
        (GOOD.replace('"007"', '[{"role": "assistant"}]'), 'needs "role" and "content"'),
        (GOOD.replace('"007"', '[{"role": "narrator", "content": "a"}]'), "role 'narrator'"),
        (GOOD.replace("007", "\\ud83d"), "surrogate"),
        (GOOD.replace("{", '{"chosen": "x", '), 'the key "chosen" occurs twice'),
        (GOOD.replace("{", '{"margin": "1.5.0", '), '"margin" must be a finite number'),
        (json.dumps(ROWS, indent=1)[:-2], "before the array's closing bracket"),
        (json.dumps(ROWS, indent=1).replace('"NA"', "NA"), "line 9: not valid JSON"),
        (GOOD.replace('"007"', "[" * 100 + "]" * 100), "nested more than 64"),
        (GOOD.replace('"007"', "[" * 100_000), "nested more than 64"),
        (GOOD + GOOD.replace("007", "x" * 16_000_000), "line 2: the row is longer than"),
        ("prompt,chosen,rejected\na,b,c\na, b,c,d\n", "line 3: the row has 4 cells"),
        ('prompt,chosen,rejected\na,b,c\n"a,b,c\na,b,c\n', "line 3: the quotes do not add up"),
        ("prompt,chosen,Chosen\n", 'two columns are named "chosen"'),
        (JSONL.encode() + JSONL.encode("cp1252"), "mixes"),
        (
            (JSONL + " " * 20_000 + "\n").encode() * 90 + JSONL.encode("cp1252"),
            r"after line 35\d: the file mixes encodings",
        ),
        (json.dumps(ROWS)[:-30], "line 1: not valid JSON"),
        ("[\n" + GOOD + ",\n7]", "line 4: a row must be a JSON object"),
        ("[\n" + GOOD + ",\n[" + GOOD + "]]", "line 4: a row must be a JSON object"),
        ("[\n" + GOOD + GOOD + "]", "line 3: not valid JSON"),
        ("[" + GOOD + "] and more", "not valid JSON"),
        ("[" + GOOD.replace("{", '{"chosen": "x", ') + "]", 'the key "chosen" occurs twice'),
        ("[" + GOOD.replace("007", "\\ud83d") + "]", "surrogate"),
        ("[" + GOOD.replace('"007"', "[" * 100_000) + "]", "nested more than 64"),
        ("[" + GOOD + "," + GOOD.replace("007", "x" * 18_000_000) + "]", "line 2: the row is longer than"),
        (gzip.compress(JSONL.encode(), mtime=0)[:-20], "cut short"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04", "spreadsheet"),
        ("# exported today\n" + GOOD, "line 1: JSON cannot have a comment"),
        ("", "holds no rows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_the_file_the_line_and_the_cause(load, text, message):
    with pytest.raises(Stop, match=f"data.jsonl.*{message}"):
        load(text)


def test_every_row_is_accounted_for(load, tmp_path):
    unusable = [
        {"prompt": "a", "chosen": "same", "rejected": "same"},
        {"prompt": "a", "chosen": " ", "rejected": "b"},
        {"prompt": "a", "chosen": "the " * 500, "rejected": "b"},
        {"context": TURNS, "completions": [{"rank": 0, "completion": text} for text in "ab"]},
        {"chosen": [user("a"), assistant("x")], "rejected": [user("b"), assistant("x")]},
    ]
    rows = [*unusable, {"prompt": "a </s>", **STRINGS}, *tiny.pairs(6)]
    other = rows[-2] | STRINGS  # other responses to a prompt that is trained
    report = load(rows, eval_data=tiny.write_rows(tmp_path / "eval.jsonl", [rows[-1], other, *ROWS])).report
    assert (report["train"]["rows"], report["train"]["kept"]) == (12, 5)
    once = dict.fromkeys(("identical", "empty", "too long", "tied", "different prompts"), 1)
    assert report["train"]["dropped"] == once | {"also in the evaluation data": 2}
    assert report["train"]["examples"]["too long"] == [f"{tmp_path}/data.jsonl line 3"]
    assert report["train"]["notes"] == {"text holds the model's control tokens": 1}
    with pytest.raises(Stop, match="Most rows are unusable"):
        load(unusable + ROWS)


def test_rows_are_held_out_by_prompt(load):
    data = load([row | {"chosen": side} for row in tiny.pairs(20) for side in "ab"], eval_size=6)
    train, held_out = (
        {tuple(group.prompt) for group in rows.groups(range(len(rows)))} for rows in (data.train, data.eval)
    )
    assert (len(data.train), len(data.eval)) == (34, 6) and not train & held_out


def test_workers_keep_the_order_and_the_cache_follows_content(load, tmp_path, monkeypatch):
    rows = tiny.pairs(50)
    monkeypatch.setattr(tokenised, "_CHUNK_ROWS", 4)
    parallel = ids(load(rows))
    assert parallel == [ids(load([row]))[0] for row in rows]
    with pytest.raises(Stop, match="line 51"):
        load([*rows, {}])
    with monkeypatch.context() as patch:
        patch.setattr(tokenised, "_write", None)
        assert ids(load(rows, "moved.jsonl", max_length=300)) == parallel
    for path in (tmp_path / "cache/data").glob("*/tokens.bin"):
        path.write_bytes(b"")
    assert ids(load(rows)) == parallel


TEXT = st.text(
    st.sampled_from('ab ,;\t"\n\\é€{[0') | st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=12
)


@given(
    st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=4),
    st.sampled_from(",;\tjJ"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_any_text_survives_reading_and_tokenising(load, tmp_path, cells, form, encoding, crlf):
    rows = [{"prompt": f"p{a}", "chosen": f"{b}c", "rejected": f"{c}r"} for a, b, c in cells]
    writers = {
        "j": lambda: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        "J": lambda: json.dumps(rows, indent=1),
    }
    text = writers.get(form, lambda: table(rows, delimiter=form))()
    (path := tmp_path / "any").write_bytes((text.replace("\n", "\r\n") if crlf else text).encode(encoding))
    assert [row.values for row in files.read_rows(path, KNOWN_COLUMNS, Counter())] == rows
    for row, group in zip(rows, ids(load(path)), strict=True):
        for side, response in zip(STRINGS, group.responses, strict=True):
            expected = f"<s><|turn|>user\n{row['prompt']}</s><|turn|>assistant\n{row[side]}</s>"
            assert load.chat.decode(group.prompt + response, special=True) == expected


def test_a_json_array_larger_than_the_read_buffer_keeps_its_line_numbers(tmp_path):
    rows = [{"prompt": "é" * (index % 900), "n": index + 0.5} for index in range(3000)]
    (path := tmp_path / "large.json").write_text(json.dumps(rows, indent=1))
    found = list(files.read_rows(path, (), Counter()))
    assert [row.values for row in found] == rows and found[-1].number == 2 + 4 * 2999


@pytest.mark.parametrize("script", ["dpo.py", "reward.py", "grpo.py"])
def test_a_dry_run_of_the_demo_needs_no_weights(tmp_path, script):
    folder = tiny.save_model(tmp_path / "model", max_position_embeddings=1024)
    Path(folder, "model.safetensors").unlink()
    result = launch(script, "--dry-run", model=folder, data="demo", run_dir=tmp_path / "run").succeeded()
    assert "1,330 of 1,330 rows kept" in result.output and "<|turn|>assistant" in result.output
    assert not result.dir.exists()


def read(path):
    return [row.values for row in files.read_rows(path, KNOWN_COLUMNS, Counter())]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt\tchosen\n"Hi" he said\t"b"\n', [{"prompt": '"Hi" he said', "chosen": '"b"'}]),
        ('prompt\n"a, input, output"\nb\n', [{"prompt": "a, input, output"}, {"prompt": "b"}]),
        ("query,good\nq,a\nq,answer\n", [{"query": "q", "good": "a"}, {"query": "q", "good": "answer"}]),
        ("Notes, prompt\nprompt,chosen\na,b\n", [{"prompt": "a", "chosen": "b"}]),
        (table([{"prompt": f"[{user('a')}\n {assistant('b')}]"}], ["prompt"]), [{"prompt": TURNS[:2]}]),
    ],
)
def test_tables_that_are_easy_to_misread(tmp_path, text, expected):
    (tmp_path / "table").write_text(text)
    assert read(tmp_path / "table") == expected


def test_parquet_gives_back_what_was_written(load, tmp_path):
    import pyarrow.parquet

    when = datetime(2024, 1, 5, tzinfo=UTC)
    rows = [
        {"prompt": [user("a") | {"weight": 1.5}], "tools": [{key: 1}], "meta": {"a": None}, "when": when}
        for key in "xy"
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == rows
    columns = load(tmp_path / "rows.parquet", responses=0, columns=["ignore=tools"]).train.columns(1)
    assert columns == {"tools": [{"y": 1}], "meta": {"a": None}, "when": when}
    assert load([{"prompt": rows[0]["prompt"]}], responses=0).train.prompt(0) == rows[0]["prompt"]


def test_a_folder_never_mixes_splits_or_repeats_rows(load, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    tiny.write_rows(folder / "train_prefs-0.jsonl", ROWS)
    tiny.write_rows(folder / "train_sft-0.jsonl", ROWS[:1])
    with pytest.raises(Stop, match="found: train_prefs, train_sft"):
        load(folder)
    assert len(load(tmp_path / "folder@train_prefs").train) == 3
    (folder / "train_prefs-0.csv").write_text(table())
    with pytest.raises(Stop, match="in 2 formats"):
        load(tmp_path / "folder@train_prefs")


def test_a_second_prompt_column_is_reported(load):
    notes = load([{"prompt": "a", "messages": TURNS, **STRINGS}]).report["train"]["notes"]
    assert list(notes) == ['"messages" left out, because "prompt" is the prompt (see --columns)']


@pytest.mark.parametrize("responses", [0, 1, 2])
def test_every_rows_columns_are_there_as_written(load, responses):
    extras = [{"Label": label, "meta": {"a": ["007", None]}} for label in (True, "False", " TRUE", 0, "2.5")]
    rows = [row | extra for row, extra in zip(tiny.pairs(5), extras, strict=True)]
    train = load(rows, responses=responses).train
    assert [{"prompt": train.prompt(index)} | train.columns(index) for index in range(5)] == rows
    assert train.numbers("label", range(5)) == [1, 0, 1, 0, 2.5] and train.margins([0, 1]) == [0, 0]
    for name, message in (("meta", "must be a finite number"), ("other", "is missing")):
        with pytest.raises(Stop, match=f'line 2: "{name}" {message}'):
            train.numbers(name, [1])
    assert load(rows[3:], responses=responses, columns=["margin=label"]).train.margins([0, 1]) == [0, 2.5]


def test_a_json_array_gives_what_its_rows_give_as_lines(load):
    row = (
        '{"prompt": "a } \\" {NaN", "chosen": 1e5, "rejected": 0.00000010, "x": [NaN, -Infinity, {}], "y": 1'
        + "0" * 30
        + "}"
    )
    array, lines = load(f"[{row},\n{row}]", "a.json").train, load(f"{row}\n{row}").train
    assert array.fingerprint == lines.fingerprint and repr(array.columns(1)) == repr(lines.columns(1))
    assert [load.chat.decode(ids) for ids in array.groups([1])[0].responses] == ["1e5", "0.00000010"]


@pytest.mark.parametrize(
    ("encoding", "filler", "is_array"),
    [("utf-8", "a", True), ("utf-8", "€", False), ("cp1252", "é", False), ("utf-16", "😀", True)],
)
def test_large_files_stream_whatever_comes_late_in_them(tmp_path, encoding, filler, is_array):
    rows = [{"prompt": filler * 2001}] * 12_000 + [{"prompt": "café"}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    (path := tmp_path / "large").write_bytes(
        (f"[{','.join(lines)}]" if is_array else "\n".join(lines)).encode(encoding)
    )
    tracemalloc.start()
    assert all(row.values == same for row, same in zip(files.read_rows(path, (), Counter()), rows, strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2


@given(st.lists(st.text(st.sampled_from("{}[]();*&#\\^_|~ax é≤×Ã©"), max_size=300), min_size=1, max_size=9))
def test_utf8_that_looks_like_noise_is_still_utf8(tmp_path, texts):
    (tmp_path / "rows").write_text("".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in texts))
    assert read(tmp_path / "rows") == [{"prompt": text} for text in texts]
