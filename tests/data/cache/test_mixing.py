"""Several sources of data, and flags from a file."""

import json
from pathlib import Path

import pytest
import tiny
from cases import exhaustive
from hypothesis import given
from hypothesis import strategies as st
from launching import launch
from test_resume import STEP, assert_same_run

from common.data.order import Weighted
from common.data.rows import _source_names
from common.flags import as_config, parse
from common.messages import Stop
from dpo import Args


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 5)), min_size=1, max_size=4), st.integers(1, 9))
def test_each_source_gives_its_share_and_goes_round_evenly(sources, batch):
    sizes, weights = map(list, zip(*sources, (7, 1), strict=True))
    order = Weighted(sizes, weights, batch, 0, 1, 30)
    rows = [row for step in range(1, 31) for row in order.rows(step)]
    assert len(rows) == 30 * batch and set(rows) == set(order.used_rows())
    for at, weight in enumerate(weights):
        counts = [rows.count(sum(sizes[:at]) + row) for row in range(sizes[at])]
        assert abs(sum(counts) - len(rows) * weight / sum(weights)) < 2 and max(counts) - min(counts) <= 1


def test_weights_of_1_and_3_over_a_thousand_steps():
    order = Weighted([900, 50], [1, 3], 7, 0, 1, 1000)
    assert sum(row < 900 for step in range(1, 1001) for row in order.rows(step)) == 7000 / 4


@pytest.mark.parametrize("script", ["dpo.py", pytest.param("sft.py", marks=exhaustive)])
@pytest.mark.slow
def test_a_mixture_is_the_same_on_any_ranks_and_across_a_resume(flags, tmp_path, script):
    def turns(row, side):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]

    plain = [
        row if script == "dpo.py" else {"prompt": row["prompt"], "completion": row["chosen"]} for row in flags.rows
    ]
    names = {"chosen": "chosen", "rejected": "rejected"} if script == "dpo.py" else {"messages": "chosen"}
    chats = [{name: turns(row, side) for name, side in names.items()} for row in tiny.pairs(5, seed=1)]
    data = [tiny.write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in (("plain", plain), ("chats", chats))]
    (tmp_path / "held").mkdir()
    held = [str(tmp_path / "held" / Path(path).name) for path in data]
    for path, copy in zip(data, held, strict=True):
        Path(copy).write_text(Path(path).read_text().replace('t": "', 't": "a '))
    options = flags(script, data=data, data_weights=[1, 3], eval_data=held, eval_size=None, max_steps=5, save_every=2)
    whole = launch(script, **options | {"run_dir": tmp_path / "whole"}).succeeded()
    assert "plain gives 5 rows" in whole.output and "chats gives 15 rows" in whole.output
    assert launch(script, hooks=[("signal_at", STEP, 4)], **options).codes == [-9]
    assert_same_run(launch(script, ranks=3, **options).succeeded(), whole, 1e-4)

    last, report = whole.metrics[-1], json.loads((whole.dir / "data_report.json").read_text())
    assert [last[f"eval/{name}count"] for name in ("", "plain/", "chats/")] == [16, 11, 5]
    assert [source["kept"] for source in report["train"]["sources"]] == [11, 5]
    alone = flags(script, model=whole.dir / "model", data=data[0], eval_data=held[1], eval_size=None, eval_only=True)
    alone = launch(script, **alone | {"run_dir": tmp_path / "alone"}).succeeded()
    assert alone.series("eval/loss") == pytest.approx([last["eval/chats/loss"]], abs=1e-5)
    assert "also occurs" not in alone.output


@pytest.mark.parametrize("weights", [[1, 2], [0], ["nan"]])
def test_wrong_weights_are_refused(flags, weights):
    launch("dpo.py", **flags("dpo.py", data_weights=weights)).failed_with("--data-weights needs a number")


def test_every_source_has_a_name_of_its_own():
    assert _source_names(["a/train.jsonl", "b/train.csv", "test.jsonl"]) == ["train_1", "train_2", "test"]
    assert _source_names(["a/train.jsonl", "b/train.csv", "train_1.jsonl"]) == ["train_2", "train_3", "train_1"]


def test_one_source_is_stored_as_a_string():
    config = as_config(parse(Args, ["--model=m", "--data=a"]))
    assert (config["data"], config["eval_data"]) == ("a", None)


def test_a_run_starts_from_an_earlier_config(flags, tmp_path):
    first = launch("grpo.py", **flags("grpo.py", max_steps=2, seed=3)).succeeded()
    again = launch("grpo.py", config=first.dir / "config.json", run_dir=tmp_path / "again", profile=True)
    assert_same_run(again.succeeded(), first)
    assert any(
        "aten::" in event["name"] for event in json.loads((again.dir / "profile.json").read_text())["traceEvents"]
    )


def test_flags_go_on_top_of_a_yaml_file(tmp_path):
    (path := tmp_path / "flags.yaml").write_text("model: m\nlr: 1e-5\ndata: [a, b]\naverage-logps: yes\nbeta: 3\n")
    args = parse(Args, ["--beta", "2", "--config", str(path)])
    assert (args.lr, args.data, args.average_logps, args.beta) == (1e-5, ["a", "b"], True, 2)
    assert parse(Args, [f"--config={path}", "--data=c"]).data == ["c"]
    for text, cause in (
        ("rate: 1", "no flag --rate"),
        ("lr: [", "line 1"),
        ("- lr", "must map"),
        ("lr: {a: 1}", "nested"),
    ):
        path.write_text(text)
        with pytest.raises(Stop, match=cause):
            parse(Args, ["--model=m", f"--config={path}"])
