"""Reward functions and reward models that were made for other tools."""

import json
import re
import signal
import sys
import textwrap
from types import SimpleNamespace

import oracle
import pytest
import tiny
import torch
import transformers
from launching import launch
from test_data import assistant, user
from test_resume import RUN, assert_same_run

from common.data import Chat, Order, load_data
from common.hub import ModelSource
from common.messages import Stop
from common.rollouts import Rewards, loop
from common.rollouts.rewards import functions
from common.rollouts.sampling.draws import Reply
from common.rollouts.trajectory import Trajectory

FUNCTIONS = "tests/reward_functions.py"
CHATS = [{"prompt": [user("the cat")], "solution": "3"}, {"prompt": [user("a dog")], "solution": "4"}]
STRINGS = [{"prompt": "the cat", "solution": "3"}]
TEXTS = ["sat on the mat", "ran", ""]


@pytest.fixture
def score(tmp_path, llama, monkeypatch):
    """score(specs, rows, texts) are the totals of each row with each text. `code` is written to mine.py."""
    monkeypatch.setattr(functions, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(specs, rows=CHATS, texts=("a",), code="", step=1, only=None, template="auto", timeout=60):
        (tmp_path / "mine.py").write_text(textwrap.dedent(code))
        source = ModelSource(llama)
        source.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
        chat = Chat(source, template)
        data = load_data(chat, tiny.write_rows(tmp_path / "rows.jsonl", rows), None, 0, 400, [], responses=0).train
        specs = [spec.replace("MINE", str(tmp_path / "mine.py")) for spec in specs.split()]
        args = SimpleNamespace(reward=specs, reward_weights=[], reward_timeout=timeout)
        run.rewards = rewards = Rewards(chat, None, [data], Order(len(rows), 1, 0, max_steps=8), args)
        run.rewards.load_models(torch.float32)
        ids = [source.tokenizer(text, add_special_tokens=False)["input_ids"] + [1] for text in texts]
        only = only or list(range(len(rows)))
        replies = [Reply(tokens, [], "end", 0) for tokens in ids]
        groups = [
            [Trajectory(data.prompt(row)).record_single_turn(chat, group.prompt, reply) for reply in replies]
            for row, group in zip(only, data.groups(only), strict=True)
        ]
        scoring = (rewards.score(data, row, group, step) for row, group in zip(only, groups, strict=True))
        rewards.add_model_scores(scored := loop.run(loop.together(scoring)), step)
        return [rewards.totals(group)[0].tolist() for group in scored]

    return run


@pytest.mark.parametrize(
    "columns",
    [
        {"reward_model": {"style": "rule", "ground_truth": "21"}, "extra_info": {"index": 0}},
        {"expected_answer": "21"},
        {"Ground_Truth": 21},
    ],
)
def test_math_finds_its_gold_with_no_flag(score, columns):
    assert score("math", [{"prompt": "a"} | columns], ["\\boxed{21}", "\\boxed{0}"]) == [[1, 0]]


def test_golds_that_cannot_be_read_are_counted_or_refused(score, capsys):
    rows = [*CHATS, {"prompt": "a", "solution": "Take 2 of them, then\nadd 3"}]
    assert str(score("math", rows, ["3"])) == "[[1.0], [0.0], [nan]]"
    assert re.search(r"cannot read 1 of 3 golds.*\n.*rows.jsonl line 3", capsys.readouterr().out)
    with pytest.raises(Stop, match="cannot read 1 of 1 golds"):
        score("math", rows[2:])


def test_math_knows_when_the_prompt_has_opened_the_reasoning(score, tmp_path):
    (tmp_path / "opens.jinja").write_text(tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    texts = ["maybe 3", "maybe 4</think>3"]
    assert score("math", STRINGS, texts, template=str(tmp_path / "opens.jinja")) == [[0, 1]]
    assert score("math", [{"prompt": [user("a"), assistant("<think>So")], "answer": 3}], texts) == [[0, 1]]
    assert score("math", [{"prompt": "Start with <think>", "answer": 3}], texts) == [[1, 1]]
    assert score("math", [{"prompt": [user("a"), assistant("\\boxed{")], "answer": 3}], ["3} in 2 steps"]) == [[1]]


def test_a_function_from_a_neighbour_sees_the_trainers_state_and_is_fingerprinted(score, tmp_path):
    (tmp_path / "next_door.py").write_text(
        "def f(completions, **k): return [k['trainer_state'].global_step + k['trainer_state'].epoch] * len(completions)"
    )
    (tmp_path / "late.py").touch()
    assert score("MINE:f", code="from next_door import f\ndef g():\n    import late", step=4) == [[3 + 1.5]] * 2
    assert [path.name for path in score.rewards.files] == ["mine.py", "next_door.py", "late.py"]


def test_a_function_in_a_package(score, tmp_path, monkeypatch):
    (tmp_path / "graders/deep").mkdir(parents=True)
    files = {"__init__": "", "deep/__init__": "", "scale": "N = 2"}
    files["deep/size"] = "from ..scale import N\ndef f(completions): return [N] * len(completions)"
    for name, text in files.items():
        (tmp_path / f"graders/{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    assert score("graders/deep/size.py:f graders.deep.size:f") == [[4]] * 2


def test_trls_own_functions(score):
    assert score("trl.rewards:think_format_reward", texts=["<think>a</think>b", "ab"]) == [[1, 0]] * 2
    assert score("trl.rewards:accuracy_reward", texts=["\\boxed{3}"]) == [[1], [0]]
    with pytest.raises(Stop, match="completions are strings here.*write each prompt as"):
        score("trl.rewards:accuracy_reward", STRINGS)


def test_a_function_that_takes_every_argument_for_a_column(score):
    assert score("MINE:f", code="def f(**given): return [len(row) for row in zip(*given.values())]") == [[4]] * 2


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("draw", ["random.random()", "numpy.random.rand()", "torch.rand(()).item()"])
def test_random_numbers_go_by_step_and_row(score, kind, draw):
    code = f"import random, numpy, torch\n{kind} f(completions): return [{draw} for _ in completions]"
    both = score("MINE:f", texts="ab", code=code)
    assert both == score("MINE:f", texts="ab", code=code, only=[0]) + score("MINE:f", texts="ab", code=code, only=[1])
    assert len({value for group in both + score("MINE:f", texts="ab", code=code, step=2) for value in group}) == 8


def test_async_functions_run_side_by_side(score):
    code = """
        import asyncio
        everyone = asyncio.Barrier(4)  # two functions, for each of two groups
        async def f(completions):
            await everyone.wait()
            return [len(completions)] * len(completions)
        g = lambda completions: f(completions)
    """
    assert score("MINE:f MINE:g", code=code, timeout=20) == [[2]] * 2


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_that_raises_is_tried_again(score, capsys, kind):
    code = f"errors = [0, 0]\n{kind} f(completions): return [1 / (errors.pop() if errors else 1)] * len(completions)"
    assert score("MINE:f", STRINGS, code=code) == [[1]] and capsys.readouterr().err.count("Trying again") == 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.exit()", "importing it raised SystemExit"),
        ("def f(completions): raise SystemExit", "raised SystemExit at mine.py line 1"),
        ("async def f(completions): raise SystemExit", "raised SystemExit at mine.py line 1"),
        ("import time\ndef f(completions): time.sleep(600)", "had not returned after 0.3 s"),
        ("import asyncio\nasync def f(completions): await asyncio.sleep(600)", "had not returned"),
        ("import re\ndef f(completions): re.match('(a+)+b', 'a' * 99)", "had not returned"),
    ],
)
def test_exits_and_hangs_are_errors(score, code, message):
    with pytest.raises(Stop, match=message):
        score("MINE:f", code=code, timeout=0.3 if "returned" in message else 60)


def test_a_blocking_function_may_use_an_alarm(score):
    code = """
        import signal, time
        def f(completions):
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                time.sleep(600)
            except ZeroDivisionError:
                return [7] * len(completions)
    """
    before = signal.getsignal(signal.SIGALRM)
    assert score("MINE:f", code=code) == [[7]] * 2
    signal.signal(signal.SIGALRM, before)


def test_an_async_function_that_blocks_the_loop_is_named(score, monkeypatch):
    monkeypatch.setattr(loop, "BLOCKED_AFTER", 0.1)
    with pytest.raises(Stop, match=r"blocks the event loop, at .*mine.py line 3"):
        score("MINE:f", STRINGS, code="import time\nasync def f(completions):\n    time.sleep(1.5)", timeout=0.2)


@pytest.mark.parametrize("kind", ["no template", "pad is EOS", "no pad", "encoder"])
def test_anothers_reward_model_scores_as_in_plain_transformers(score, llama, tmp_path, kind):
    model = oracle.load(llama, score=True, num_labels=1, pad_token_id=None if kind == "no pad" else 1)
    if kind == "encoder":
        config = transformers.BertConfig(**tiny.BASE, num_labels=1, initializer_range=0.5)
        model = transformers.BertForSequenceClassification(config).eval()
    tokenizer = tiny.tokenizer(tiny.TEMPLATE if "pad" in kind else None)
    model.save_pretrained(tmp_path / "theirs"), tokenizer.save_pretrained(tmp_path / "theirs")

    def plain(text):
        chat = tokenizer.chat_template and tokenizer.apply_chat_template([user("the cat"), assistant(text)])
        return model(torch.tensor([(chat or tokenizer("the cat" + text))["input_ids"]])).logits.item()

    assert score(f"model:{tmp_path}/theirs", STRINGS, TEXTS)[0] == pytest.approx(list(map(plain, TEXTS)), abs=1e-5)


@pytest.mark.slow
def test_a_noisy_reward_repeats_on_any_ranks_ends_its_children_and_logs(flags, tmp_path):
    options = flags("grpo.py", reward=[f"{FUNCTIONS}:noisy_with_a_child"], max_steps=2)
    one, two = (launch("grpo.py", ranks=n, **options | dict(run_dir=tmp_path / str(n))).succeeded() for n in (1, 2))
    assert_same_run(one, two, 1e-4)
    assert two.series("train/reward/noisy_with_a_child/completions") == [4, 4]
    for line in map(json.loads, (two.dir / "rollouts.jsonl").read_text().splitlines()):
        assert line["size"] == len(line["completion"])


@pytest.mark.slow
def test_a_run_saves_before_it_gives_up_on_a_reward_and_loses_nothing(flags, tmp_path):
    options = flags("grpo.py", reward=[f"{FUNCTIONS}:flaky"], **RUN | dict(max_steps=3, save_every=9))

    def run(what, rank, calls, **changes):
        env = dict(FLAKY=what, FLAKY_RANK=str(rank), FLAKY_CALLS=str(calls))
        return launch("grpo.py", ranks=2, env=env, hooks=[("no_pauses",)], **options | changes)

    # A call is for one group. Each rank has two in steps 1 and 2, and one in step 3.
    run("hang", 1, [4], reward_timeout=1).failed_with("Step 2: the reward", "after 1 s", "after step 1, which is saved")
    run("signal", 1, [3]).failed_with("Stopped by a signal", "after step 2, which is saved")
    run("raise", 0, [2, 3, 4]).failed_with("Evaluation: the reward", "ConnectionError", "after step 3, which is saved")
    once = run("raise", 1, [2], run_dir=tmp_path / "unbroken").succeeded()
    assert "Trying again" in once.output
    assert_same_run(run("", 0, []).succeeded(), once)


def test_flat_groups_are_no_training_though_the_weights_move(flags, family):
    options = flags(
        "grpo.py", reward=[f"{FUNCTIONS}:constant"], kl_coef=0.04, ref_model=family("Llama", hidden_size=48)
    )
    launch("grpo.py", **options).failed_with("in the whole run", "nothing was learnt")


def test_two_rewards_never_share_a_name(score):
    with pytest.raises(Stop, match="logged as f_1, f_2, f_1"):
        score("MINE:f MINE:f MINE:f_1", code="def f(**_): return [0]\ndef f_1(**_): return [1]")
