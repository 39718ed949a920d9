"""Sample, score, select, train and compare."""

import csv
import json
import random
import re
from pathlib import Path

import pytest
import tiny
from launching import launch
from scipy import stats

from common.messages import Stop
from sweeps import select
from sweeps.report import __main__ as report
from sweeps.score.summary import Summary


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sample(prompt, completion, score, truncated=False, **columns):
    return {"prompt": prompt, "completion": completion, "truncated": truncated, "score": score, **columns}


SAMPLES = [
    sample("a", "long", 9, truncated=True),
    sample("tie", "x", 1),
    sample("a", "good", 1, margin=5),
    sample("a", "fine", 1.0),
    sample("a", "bad", 0),
    sample("a", "unknown", None),
    sample("a", " ", 7),
    sample("tie", "y", 1),
    sample("cut", "x", 1, truncated=True),
    sample("cut", "y", 0, truncated=True),
    sample("same", "x", 0.5),
    sample("same", "x", 0.2),
    sample("low", "x", 0.5),
    sample("low", "y", 0.1, truncated=True),
    {"prompt": "b", "dropped": "too long"},
    {"prompt": "b", "completion": "x", "truncated": False, "dropped": "too long"},
]


@pytest.fixture
def selected(tmp_path, capsys):
    def run(rows, keep, pass_reward=None):
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        data = [tiny.write_rows(tmp_path / "scored.jsonl", rows)] if isinstance(rows, list) else [str(rows)]
        select.main(select.Args(data, out, keep, pass_reward))
        return lines(out), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("keep", "pass_reward", "expected"),
    [
        ("best", None, ["a good", "tie x", "same x", "low x"]),
        ("best", 1, ["a good", "tie x"]),
        ("passing", None, ["a good", "a fine", "tie x", "tie y"]),
        ("passing", 0.5, ["a good", "a fine", "tie x", "tie y", "same x", "low x"]),
        ("pairs", None, ["a good bad", "low x y"]),
        ("pairs", 1, ["a good bad"]),
    ],
)
def test_what_is_kept_and_that_every_other_row_is_counted(selected, keep, pass_reward, expected):
    kept, output = selected(SAMPLES, keep, pass_reward)
    names = ("prompt", "chosen", "rejected") if keep == "pairs" else ("prompt", "completion")
    assert [" ".join(line[name] for name in names) for line in kept] == expected
    left_out = sum(map(int, re.findall(r"left out (\d+)", output)))
    assert left_out + len(kept) * (len(names) - 1) == len(SAMPLES)
    assert keep != "pairs" or not any("margin" in line for line in kept)


def test_the_order_of_the_lines_and_the_files_format_do_not_matter(selected, tmp_path):
    generator = random.Random(0)
    rows = [sample(f"p{n % 7}", f"c{n}", generator.random(), row_hash=f"h{n % 14}") for n in range(70)]
    expected, _ = selected(rows, "pairs")
    assert len(expected) == 14  # rows that differ stay apart, also under one prompt
    generator.shuffle(rows)
    with (tmp_path / "scored.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([map(str.upper, rows[0]), *(row.values() for row in rows)])
    assert sorted(selected(tmp_path / "scored.csv", "pairs")[0], key=str) == sorted(expected, key=str)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "completion": "b", "truncated": False}], "line 1: .*sweeps.score"),
        ([sample("a", "b", 1), {"prompt": "a", "chosen": "b", "rejected": "c"}], "line 2: this is no sample"),
        ([sample("a", "b", "high")], 'line 1: "score" must be a finite number'),
        ([sample("a", "b", 1), sample("a", "c", 1)], "left out 2 rows: .*\nNothing was written"),
        ([sample("a", "b", 1) | {"truncated": True}], "left out 1 rows: .*more --max-new-tokens"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(selected, tmp_path, rows, message):
    with pytest.raises(Stop, match=message):
        selected(rows, "pairs")
    assert [path.name for path in tmp_path.iterdir()] == ["scored.jsonl"]


def test_trainers_name_select_and_read_what_it_writes(selected, load):
    rows = [sample("the cat", word, score, system="be good") for word, score in (("good", 2), ("a", 1), ("bad", 0))]
    for responses in (1, 2):
        with pytest.raises(Stop, match="sweeps.select"):
            load(rows, responses=responses)
    assert len(load(rows, responses=1, columns=["ignore=score"]).train) == 3
    assert len(load(selected(rows, "passing")[0], responses=1, every_turn=True).train) == 2
    by_hand = [{"system": "be good", "prompt": "the cat", "chosen": "good", "rejected": "bad"}]
    assert load(selected(rows, "pairs")[0]).train.groups([0]) == load(by_hand).train.groups([0])


def test_a_bonus_passes_no_wrong_answer_and_no_score_is_taken_for_a_mask(selected, load):
    rows = [sample("a", "wrong", 1, task_score=0), sample("a", "right", 0.9, task_score=1), sample("b", "wrong", 0)]
    assert [line["completion"] for line in selected(rows, "passing")[0]] == ["right"]
    assert len(load(selected(rows, "best")[0], responses=1, every_turn=True).train) == 2
    far_apart = [sample(f"p{number % 600}", "a", number // 600) for number in range(601)]
    with pytest.raises(Stop, match="line 601: .*sweeps.select"):
        load(far_apart, responses=1, every_turn=True)


def test_the_summary_has_intervals_over_prompts_and_pass_at_k_only_where_it_has_a_meaning():
    def summed_up(groups, pass_reward=None, is_task=True):
        summary = Summary(pass_reward)
        for key, scores in enumerate(groups):
            for score in scores:
                summary.add(key, [score], [score] if is_task else None)
        return "\n".join(summary.lines())

    groups = [[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, float("nan")], [1, 1, 0, 0]]
    low, high = stats.ttest_1samp([0.5, 0, 2, 1], 0).confidence_interval()
    doubled = summed_up([[2 * score for score in scores] for scores in groups])
    assert f"15 scores of 4 prompts: mean score 0.8750 (95%: {low:.3f} to {high:.3f})" in doubled
    text = summed_up(groups)
    assert f"pass@2 {(1 / 2 + 0 + 1 + 5 / 6) / 4:.4f}" in text and re.search("pass@4 0.6667 .* on 3 prompts", text)
    assert "1 rows got no score" in text
    assert "pass@" not in summed_up(groups, is_task=False) + summed_up([[3, 0], [1, 0]])
    assert "pass@1 0.2500" in summed_up([[3, 0], [1, 0]], pass_reward=2, is_task=False)


@pytest.mark.parametrize(
    ("gain", "words"), [(1, "scores higher than"), (-1, "scores lower than"), (0, "cannot be told")]
)
def test_the_report_pairs_scored_samples_by_prompt(tmp_path, capsys, gain, words):
    generator = random.Random(0)
    before = [10 * number + generator.random() for number in range(30)]  # only pairing can see a gain of 1 in these
    after = [10 * number + generator.random() + gain for number in range(30)]
    paths = [tmp_path / "before.jsonl", tmp_path / "after.jsonl"]
    tiny.write_rows(paths[0], [sample(f"p{n}", "x", score) for n, score in enumerate(before)])
    tiny.write_rows(paths[1], [sample(f"p{n}", "y", score) for n, score in enumerate([*after, 1e6])][::-1])
    report.main(report.Args(samples=paths, out=tmp_path))
    low, high = stats.ttest_rel(after, before).confidence_interval()
    output, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert words in output and "same 30 prompts" in output and f"95%: {low:.3g} to {high:.3g}" in output
    assert page.count('class="verdict"') == 1 and f"score {before[0]:.4g}" in page and f"score {after[0]:.4g}" in page


def test_equal_scores_are_a_tie_and_get_no_interval(tmp_path, capsys):
    rows = [sample(f"p{number}", "x", number) for number in range(5)]
    paths = [Path(tiny.write_rows(tmp_path / f"{name}.jsonl", rows)) for name in "ab"]
    report.main(report.Args(samples=paths, out=tmp_path))
    output = capsys.readouterr().out
    assert "on each of the 5 prompts" in output and "0 to 0" not in output


def test_a_pass_rate_has_one_interval_wherever_it_is_shown(tmp_path, capsys):
    scores, summary = [1] * 7 + [0] * 13, Summary(None)
    for key, score in enumerate(scores):
        summary.add(key, [score], [score])
    path = tiny.write_rows(tmp_path / "scored.jsonl", [sample(f"p{n}", "x", score) for n, score in enumerate(scores)])
    report.main(report.Args(samples=[Path(path)], out=tmp_path))
    low, high = stats.binomtest(7, 20).proportion_ci(method="wilson")
    assert all(f"(95%: {low:.3f} to {high:.3f})" in text for text in [*summary.lines(), capsys.readouterr().out])


@pytest.mark.slow
def test_the_report_charts_every_metric_and_shows_the_start_the_length_and_the_time(flags, tmp_path):
    run = launch("grpo.py", **flags("grpo.py", eval_size=3, kl_coef=0.1, max_steps=2)).succeeded()
    report.main(report.Args([run.dir]))
    logged = {name for record in run.metrics for name in record if not name.endswith(("_low", "_high"))}
    charted = re.findall('<img alt="(.*?)"', (run.dir / "report.html").read_text())
    assert sorted(charted) == sorted(logged - {"step", "train/samples"}) and "train/kl" in charted
    (row,) = csv.DictReader((run.dir / "report.csv").read_text().splitlines())
    expected = [run.series("eval/reward")[0], run.series("eval/length")[-1], 2, sum(run.series("perf/step_seconds"))]
    assert [float(row[name]) for name in ("at step 0", "length", "steps", "seconds")] == pytest.approx(expected)

    # Its output is a log file.
    assert re.findall(r"^step (\d) of 2: loss .* tokens/s$", run.output, re.MULTILINE) == ["1", "2"]
    assert "%|" not in run.output
    (line,) = re.findall("^step 2: eval on 3 rows: .*", run.output, re.MULTILINE)
    assert line.count("reward") == 1 and "tool" not in line and "turns" not in line and "pass@1" in line


def test_a_round_of_the_loop_needs_no_glue(flags, llama, tmp_path):
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"question": row["prompt"]} for row in flags.rows[:4]])
    samples, scored, pairs = (tmp_path / f"{name}.jsonl" for name in ("samples", "scored", "pairs"))
    launch("sweeps.generate", model=llama, data=prompts, samples=4, max_new_tokens=6, out=samples).succeeded()
    written = lines(samples)
    assert [[line["row_hash"] for line in written].count(line["row_hash"]) for line in written] == [4] * 16
    tiny.write_rows(samples, [line | {"truncated": False} for line in written])  # a random model seldom stops
    reward = "tests/reward_functions.py:low_ids"
    output = launch("sweeps.score", reward=reward, data=samples, out=scored).succeeded().output
    assert f"16 scores of 4 prompts: mean score {sum(line['score'] for line in lines(scored)) / 16:.4f}" in output
    launch("sweeps.select", data=scored, keep="pairs", out=pairs).succeeded()
    launch("dpo.py", **flags("dpo.py", data=pairs, max_steps=1)).succeeded()
