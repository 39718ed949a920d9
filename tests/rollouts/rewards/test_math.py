import asyncio
import signal
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.rollouts import loop
from common.rollouts.rewards import answers, math_pool
from common.rollouts.rewards.maths import MathReward


@pytest.fixture(scope="module")
def reward():
    def score(*given, **columns):
        return loop.run(maths(*given, **columns))

    score.pool = (maths := MathReward()).pool
    return score


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("First 3, then 4, so 18.", "Work: 9 * 2\n#### 18", 1),
        ("It is 18, not 19", "#### 18", 0),
        ("\\boxed{18} and then 20 more", 18, 1),
        ("The answer is $1,200. That took 3 steps.", "#### 1,200", 1),
        ("**Answer:** 12 + 30 = 42\nCheck: 7", "42", 1),
        ("#### Step 2\nWe get 5", "5", 1),
        ("<answer>\n-3\n</answer> in 2 steps", "-3", 1),
        ("It runs from 10-3", "-3", 0),
        ("A: 7.0", "007", 1),
        ("\\boxed{\\frac{1}{2}}", 0.5, 1),
        ("so 3/4", "0.75", 1),
        ("The answer is $2\\sqrt{2}$.", "\\sqrt{8}", 1),
        ("42 + 27", "69", 0),
        ("\\boxed{(3 + 4) \\times 5}", "35", 0),
        ("Answer: 100 - 1", "99", 0),
        ("The answer is 6*7.", "42", 0),
        ("\\boxed{-7/2}", "-3.5", 1),
        ("\\boxed{2^{10}}", "1024", 1),
        ("\\boxed{3 + 4}", "3+4", 1),
        ("\\boxed{(x+1)^2}", "x^2+2x+1", 1),
        ("\\boxed{x+2}", "x+1", 0),
        ("\\boxed{0.00001}", 1e-5, 1),
        ("\\boxed{0}", 0, 1),
        ("\\boxed{2}", "x^2 + 2xy + y^2", 0),
        ("\\boxed{(x+y)^2}", "x^2 + 2xy + y^2", 1),
        ("#### 1. Compute\nThe total is 12", "12", 1),
        ("**Final Answer:**\n\n1. Total is 42", "42", 1),
        ("To answer: first add 3 and 4. The result is 7", "7", 1),
        ("7", "She has 3 and gets 4, so she has 7.", 1),
        ("no idea", "3", 0),
        ("", "3", 0),
    ],
)
def test_answers(reward, completion, answer, expected):
    assert reward([completion], answer=[answer]) == [expected]


def test_solutions_messages_and_missing_gold(reward):
    completions = [[{"role": "assistant", "content": "4"}]] * 2
    assert reward(completions, answer=[None, None], solution=["In 2 steps, $\\boxed{4}$.", None]) == [1, None]


def test_hostile_expressions_cannot_hang_it(reward, monkeypatch):
    monkeypatch.setattr(math_pool, "TIMEOUT_SECONDS", 1)
    hostile = ["\\boxed{9^{9^{9^{9^9}}}}", "\\boxed{" * 50_000, "1," * 100_000, "answer: " * 50_000 + "$" * 9999]
    scores = reward(hostile, answer=["3"] * 4)
    assert set(scores) <= {0, None} and scores.count(None) == reward.pool.timeouts >= 1
    assert reward(["\\boxed{\\frac{6}{2}}"], answer=["3"]) == [1]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("<think>Maybe \\boxed{30}. Unless", "30", 0),
        ("<think>Maybe \\boxed{30}.</think> The answer is 4.", "30", 0),
        ("<think>Maybe \\boxed{4}.</think> The answer is 30.", "30", 1),
        ("Maybe 30.</think> I cannot say.", "30", 0),
        ("<|channel|>analysis<|message|>\\boxed{4}assistant<|channel|>final<|message|>30", "30", 1),
        ("[THINK]30", "30", 0),
        ("\\boxed{0.0000003}", "0.0000002", 0),
        ("\\boxed{\\frac{1}{3000000}}", "\\frac{1}{4000000}", 0),
        ("\\boxed{(0.0000003, 1)}", "(0.0000002, 1)", 0),
        ("\\boxed{0}", "10^{-20}\\pi", 0),
        ("\\boxed{0.333333}", "\\frac13", 1),
        ("\\boxed{0.33}", "\\frac13", 0),
        ("\\boxed{\\frac{11}{100}}", "1.1e-1", 1),
        ("0.3", 0.1 + 0.2, 1),
        ("So it is 6.02 × 10²³.", "6.02e23", 1),
        ("\\boxed{50\\%}", "0.5", 1),
        ("\\boxed{0.5\\%}", "50%", 0),
        ("The answer is 3 or 4.", "3", 0),
        ("The answer is 3 or 4.", "4", 0),
        ("\\boxed{4, 3}", "3 \\text{ or } 4", 1),
        ("\\boxed{4}", "x = 3 or x = 4", 0),
        ("\\boxed{18 apples}", "18 dollars", 1),
        ("\\boxed{5}", "5 \\text{ cm}", 1),
        ("\\boxed{\\text{Ingrid}}", "ingrid", 1),
        ("The answer is yes, because 7 is prime.", "\\text{Yes}", 1),
        ("Yes or no.", "yes", 0),
        ("\\boxed{on}", "no", 0),
        ("\\boxed{seat}", "east", 0),
        ("True", True, 1),
        *((f"{opening}Maybe \\boxed{{30}}", "30", 0) for opening in ("<thought>", "<Think>", "◁think▷")),
        *(
            (completion, gold, int(gold == right))
            for completion, right, wrong in [
                ("Final answer:\n\\[\n\\frac{1}{2}\n\\]", "0.5", "2"),
                ("So we get $\\frac{1}{2}$ as the result.", "0.5", "2"),
                ("The answer is 2\\sqrt{3} units.", "\\sqrt{12}", "2"),
                ("The answer is 5 million.", "5000000", "5"),
                ("The answer is 1 1/2 cups.", "1.5", "1"),
                ("So we get –5", "-5", "5"),
                ("The answer is 1.6e-19 J", "1.6 \\times 10^{-19}", "1.6"),
                ("Answer: 5 m/s", "5", "6 m/s"),
                ("The answer is €18.", "18", "1.8"),
                ("The answer is 30°.", "30", "3"),
                ("The correct option is B. I hope this helps.", "B", "I"),
                ("\\boxed{B}", "\\textbf{(B)}\\ 42", "\\textbf{(C)}\\ 42"),
                ("\\boxed{42}", "\\textbf{(B)}\\ 42", "\\textbf{(B)}\\ 41"),
                ("\\boxed{a \\cdot x}", "ax", "ex"),
                ("\\boxed{\\infty}", "infinity", "zero"),
                ("Answer: St. Louis", "St. Louis", "Louis"),
            ]
            for gold in (right, wrong)
        ),
        *((hedge, "12", 0) for hedge in ("The answer is not 12.", "The answer is 12 or maybe 13.")),
        ("Answer: Paris, London, Rome", "Paris", 0),
        ("Answer: B, C", "B", 0),
        ("\\boxed{yx}", "xy", 1),
        ("The answer is twelve.", "12", 1),
        ("**Answer: (C)** 42", "C", 1),
        ("\\boxed{\\textbf{(C)}}", "\\text{(C)}", 1),
        ("The answer is B.", "C", 0),
        ("The answer is (C) or (D).", "C", 0),
        ("A prime it is not.", "A", 0),
        ("\\boxed{\\frac{14}{3}}", {"style": "rule", "ground_truth": "\\frac{14}{3}"}, 1),
        ("\\boxed{3}", "{'ground_truth': '\\\\frac{14}{3}'}", 0),
        ("\\boxed{3k + 1}", ["$1+3k$"], 1),
        ("\\boxed{(3, \\pi/2)}", "\\left( 3, \\frac{\\pi}{2} \\right)", 1),
        ("\\boxed{2}", "\\left( 3, \\frac{\\pi}{2} \\right)", 0),
    ],
)
def test_reasoning_words_and_sizes(reward, completion, answer, expected):
    assert reward([completion], answer=[answer]) == [expected]


@pytest.mark.parametrize(
    "gold",
    [
        ["2", "3"],
        {"id": 2},
        "Tripling gives $3k$.\nStep 2 adds one.",
        *("2 thirds", "2 lakh", "N/A", "proof", "See the solution above", [2, 2]),
        *("Thus it is twice 2", "Thus it is not 2.", "(a) Answer: 3\n(b) Answer: 2"),
        "at least 2",
        "The area is $2\\pi$ for radius 2",
        "The answer is not 2",
        "\\boxed{1} or \\boxed{2}",
        "\\frac{1}{2",
    ],
)
def test_a_gold_is_never_guessed(reward, gold):
    assert reward(["\\boxed{2}"], answer=[gold]) == [None]


@pytest.mark.parametrize(
    ("gold", "other_spelling"),
    [
        ("75^\\circ", "75"),
        ("20,\\!160", "20160"),
        ("\\$41,\\!200", "41200"),
        (".4375", "\\frac{7}{16}"),
        ("\\frac 47", "4/7"),
        ("2,-5", "-5, 2"),
        ("4+7i", "7i + 4"),
        ("y = 3x + 1", "y=1+3x"),
        ("216 \\mbox{ inches}^2", "216"),
        ("12 \\frac{1}{2}", "12.5"),
        ("1 \\pm \\sqrt{7}", "1+\\sqrt7, 1-\\sqrt7"),
        ("(-\\infty, 1) \\cup (4, \\infty)", "(4,\\infty)\\cup(-\\infty,1)"),
        ("\\begin{pmatrix} 1/2 \\\\ -3 \\end{pmatrix}", "\\begin{pmatrix}0.5\\\\-3\\end{pmatrix}"),
        ("\\tan x", "\\tan(x)"),
        ("m - n", "-n+m"),
        ("\\text{odd}", "odd"),
    ],
)
def test_golds_as_competitions_write_them(reward, gold, other_spelling):
    completions = [f"So it is $\\boxed{{{text}}}$." for text in (gold, other_spelling, "1", "2")]
    assert reward(completions, reward_model=[{"ground_truth": gold}] * 4) == [1, 1, 0, 0]


def test_a_final_answer_goes_before_a_worked_solution(reward):
    columns = dict(solution=[["Tripling gives $3k$.\nStep 7 adds one."]] * 2, final_answer=[["$3k+1$"]] * 2)
    assert reward(["\\boxed{3k+1}", "\\boxed{7}"], **columns) == [1, 0]


def spellings(digits, power):
    value = Decimal(digits).scaleb(power)
    mantissa, exponent = f"{value:e}".split("e")
    top, bottom = value.as_integer_ratio()
    return [
        *(f"{value:f}", f"{value:,f}", f"{value:e}", f"{value:E}"),
        f"{mantissa} \\times 10^{{{int(exponent)}}}",
        *([f"{top}/{bottom}", f"\\frac{{{top}}}{{{bottom}}}"] if bottom > 1 else [f"{top}.0"]),
    ]


FRAMES = ["\\boxed{{{}}}", "#### {}", "The answer is ${}$. Done in 3 steps.", "<answer>{}</answer>", "Answer: {}", "{}"]


@settings(max_examples=150)
@given(st.integers(-999, 999).filter(bool), st.integers(-14, 14), st.sampled_from(FRAMES), st.randoms())
def test_a_right_answer_in_any_spelling_scores_1_and_a_near_miss_0(reward, digits, power, frame, generator):
    gold = generator.choice(spellings(digits, power))
    values = [(digits, power), (digits + 1, power), (-digits, power), (digits, power - 1)]
    completions = [f"<think>{gold}</think>" + frame.format(generator.choice(spellings(*value))) for value in values]
    assert reward(completions, answer=[gold] * 4) == [1, 0, 0, 0], completions


def test_the_child_outlives_a_signal_and_is_replaced_if_it_dies(reward):
    for number in (signal.SIGTERM, signal.SIGKILL):
        assert reward([f"\\boxed{{\\sqrt{{{number**2}}}}}"], answer=[str(number.value)]) == [1]
        before, timeouts = {child.process for child in reward.pool.children} - {None}, reward.pool.timeouts
        for process in before:
            process.send_signal(number)
        assert reward([f"\\boxed{{\\frac{{{number * 2}}}{{2}}}}"], answer=[str(number.value)]) == [1]
        after = {child.process for child in reward.pool.children} - {None}
        assert reward.pool.timeouts == timeouts and (after == before) == (number == signal.SIGTERM)


def test_formulas_are_checked_side_by_side_and_each_only_once(monkeypatch):
    asked, at_once = [], []

    async def ask(self, pair):
        asked.append(pair)
        await asyncio.sleep(0.01)
        at_once.append(len(asked) - len(at_once))
        return pair[1] == "x + 0"

    monkeypatch.setattr(math_pool.Child, "ask", ask)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4))
    maths, completions = MathReward(), [f"\\boxed{{x + {n % 6}}}" for n in range(12)]
    for _ in range(2):
        assert loop.run(maths(completions, answer=["$x + 0 y$"] * 12)) == [1, 0, 0, 0, 0, 0] * 2
    assert len(asked) == 6 and max(at_once) == 4


@pytest.mark.parametrize(
    "gold",
    [
        "3,75",
        "-0,125",
        "7,5 %",
        "9,99 €",
        "12.345,6",
        "1.000.000",
        "12 500",
        "1\u00a0234,5",
        "1'500",
        "2{,}5",
        "4,5 kg",
    ],
)
def test_a_number_in_another_locales_spelling_is_unreadable(gold):
    assert answers.read_gold(gold) is None and answers.read_gold(f"Add them.\n#### {gold}") is None


@pytest.mark.parametrize("gold", ["1,234", "1,234,567.5", "$12,000", "1,2,3", "(2,5)", "1 1/2", "1.234", "2, 5"])
def test_a_number_or_a_list_that_has_one_reading_is_read(gold):
    assert answers.read_gold(gold) == gold
