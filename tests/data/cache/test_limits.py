"""Past a stated limit the refusal is quick, and below it the work follows the job."""

import io
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
from test_data import assistant, user

from common.data import Order
from common.data.formats.columns import KNOWN_COLUMNS
from common.data.order import Weighted
from common.data.readers import json_rows, values
from common.flags import parse
from common.messages import Stop
from dpo import Args
from sweeps.run.spec import read_sweep

HUGE = "the cat " * 400_000


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HUGE, "chosen": "a", "rejected": "b"},
        {"prompt": "a", "chosen": "b", "rejected": [assistant("c") | {"reasoning_content": HUGE}]},
        {"prompt": [user("the cat " * 500), assistant("a")] * 800 + [user("b")], "chosen": "a", "rejected": "b"},
    ],
    ids=["prompt", "reasoning", "many turns"],
)
def test_a_huge_row_is_dropped_without_being_tokenised_whole(load, monkeypatch, row):
    ids, characters = load.chat.batch_ids, []
    monkeypatch.setattr(load.chat, "batch_ids", lambda texts: characters.extend(map(len, texts)) or ids(texts))
    assert load([row, *tiny.pairs(2)]).report["train"]["dropped"] == {"too long": 1}
    assert sum(characters) < len(HUGE) / 4 and max(characters) <= 2**16


@pytest.mark.parametrize(
    "first",
    [{"id": 1, "prompt": "a" * 9000}, {"notes": "a" * 9000}, {"messages": [user("a")] * 300}],
    ids=["text", "unknown", "messages"],
)
def test_a_first_row_past_the_limit_is_refused_at_the_limit(monkeypatch, first):
    for module, name, size in (
        (values, "MAX_ROW_CHARACTERS", 4000),
        (json_rows, "MAX_ROW_CHARACTERS", 4000),
        (json_rows, "_BLOCK", 100),
    ):
        monkeypatch.setattr(module, name, size)
    text = io.StringIO(content := json.dumps(first) + "\n" + '{"prompt": "a"}\n' * 10_000)
    with pytest.raises(Stop, match="line 1: the row is longer than"):
        list(json_rows.json_rows(Path("rows"), text, content[:100], KNOWN_COLUMNS, Counter()))
    assert text.tell() <= 4001


@pytest.mark.parametrize("length", [dict(max_steps=10**9), dict(epochs=1e308)])
def test_a_run_of_too_many_steps_is_refused(length):
    with pytest.raises(Stop, match="10,000,000 steps at most"):
        Order(100, 4, 0, **length)


def test_a_step_reads_only_its_own_rows_and_shuffles_nothing_again(load, monkeypatch):
    rows = load(tiny.pairs(5)).train
    assert rows.lengths is rows.lengths
    shuffles, generator = [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: shuffles.append(seed) or generator(seed))
    order = Weighted([1000] * 100, [1] * 100, 200, 0)
    for step in range(1, 20):
        assert len(order.rows(step)) == 200 and order.spare_rows(step, 0) == []
    assert len(shuffles) == 100


ALIASES = "seeds:\n - &a0 [1, 2]\n" + "".join(f" - &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "grid:\n" + "".join(f"  {name}: {list(range(1000))}\n" for name in ("lr", "beta", "seed")),
            "1,000,000,000 trials",
        ),
        ("random: {lr: {uniform: [0, 1]}}\ntrials: 1000000000", "1,000,000,000 trials"),
        ("flags: " + "[" * 5000 + "]" * 5000, "line 2: it is nested over 32 deep"),
        (ALIASES, "with its aliases written out"),
        ("seeds: &a [*a]", "with its aliases written out"),
        ("seeds: [[[1]]]", "nested"),
        ("# " + "a" * 1_000_000, "over 1,000,000 characters"),
    ],
    ids=["grid", "draws", "depth", "aliases", "cycle", "seeds", "size"],
)
def test_a_sweep_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "sweep.yaml").write_text(f"script: dpo.py\n{text}")
    with pytest.raises(Stop, match=message):
        read_sweep(tmp_path / "sweep.yaml", {})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("flags.yaml", "lr: 1\nlr: 2", "line 2: lr is given twice"),
        ("flags.json", '{"max-steps": 1,\n"max_steps": 2}', "line 2: max_steps is given twice"),
        ("flags.yaml", "lr: " + "[" * 5000, "nested over 32 deep"),
    ],
)
def test_a_file_of_flags_is_refused_as_a_sweep_file_is(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(Stop, match=message):
        parse(Args, ["--model=m", f"--config={tmp_path / name}"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_file_of_flags_is_read_as_a_sweep_file_is(tmp_path, encoding):
    (tmp_path / "flags.yaml").write_bytes("# café\nmodel: 'null'\nref_model: NULL\nlr: 1e-4\n".encode(encoding))
    args = parse(Args, [f"--config={tmp_path / 'flags.yaml'}"])
    assert (args.model, args.ref_model, args.lr) == ("null", None, 1e-4)


def test_a_flag_on_the_command_line_replaces_its_twin_in_a_file(tmp_path):
    (tmp_path / "flags.json").write_text(json.dumps({"model": "m", "max_steps": 5, "eval_size": 9}, indent="\t"))
    args = parse(Args, [f"--config={tmp_path / 'flags.json'}", "--epochs=3", "--eval-data=held"])
    assert (args.epochs, args.max_steps, args.eval_size) == (3, None, None)
    (tmp_path / "sweep.yaml").write_text("script: dpo.py\nflags: {max_steps: 5}")
    assert read_sweep(tmp_path / "sweep.yaml", {"epochs": "3"}).trials[0].flags == {"epochs": "3"}
