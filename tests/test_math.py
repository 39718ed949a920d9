import pytest

from common.rollouts import math_reward
from common.rollouts.math_reward import MathReward


@pytest.fixture(scope="module")
def reward():
    return MathReward()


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
    monkeypatch.setattr(math_reward, "TIMEOUT_SECONDS", 1)
    hostile = ["\\boxed{9^{9^{9^{9^9}}}}", "\\boxed{" * 50_000, "1," * 100_000, "answer: " * 50_000 + "$" * 9999]
    assert reward(hostile, answer=["3"] * 4) == [0] * 4 and reward.timeouts >= 1
    assert reward(["\\boxed{\\frac{6}{2}}"], answer=["3"]) == [1]
