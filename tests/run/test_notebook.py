"""Runs inside a process that must outlive them."""

import functools

import pytest
from launching import launch

from common.flags import objects
from common.messages import Stop

NOTEBOOK = """
import runpy, signal, sys
import datasets, pytest, tiny
import grpo
from common.flags import parse
from common.messages import Stop

sys.ps1 = ">>> "  # as IPython and Python's prompt set it
given, command = parse(grpo.Args), list(sys.argv)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits another

sys.argv = [*command, "--data", "mistyped.jsonl"]
with pytest.raises(Stop, match="mistyped.jsonl does not exist"):
    runpy.run_path("grpo.py", run_name="__main__")  # as %run does

problems = []

def low_ids(completion_ids, trainer_state):
    if problems and trainer_state.global_step == 2:
        return problems
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]

def train(run_dir):
    data = datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in tiny.pairs(11)])
    flags = {name: getattr(given, name) for name in ("batch_size", "max_steps", "group_size", "max_new_tokens", "lr")}
    grpo.main(grpo.Args(given.model, data=data, reward=low_ids, run_dir=run_dir, save_every=1, eval_size=0, **flags))

problems.append("not a reward")
with pytest.raises(Stop, match="returned 1 values") as kept_by_the_notebook:
    train(given.run_dir)
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
problems.clear()
train(given.run_dir)
train(given.run_dir + "-unbroken")
print("the kernel lives")
"""


@pytest.mark.slow
def test_an_error_raises_and_the_run_resumes_with_a_data_set_and_a_function(flags, tmp_path):
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    result = launch(tmp_path / "notebook.py", **flags("grpo.py")).succeeded()
    assert "resuming after step 2" in result.output and "the kernel lives" in result.output
    weights = [(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("run", "run-unbroken")]
    assert weights[0] == weights[1] and len(result.series("train/reward/low_ids")) == 3


def test_a_function_is_named_by_its_code_and_the_values_that_it_holds():
    def scaled(factor):
        return lambda completions: [factor * len(text) for text in completions]

    def offset(completions, by):
        return [by + len(text) for text in completions]

    functions = [scaled(1), scaled(2), functools.partial(offset, by=1), functools.partial(offset, by=2), offset]
    names = [objects.as_rewards(function)[0] for function in functions]
    assert len(set(names)) == 5 and objects.as_rewards(scaled(1)) == names[:1] and names[-1].endswith(":offset")
    cell = "def f(texts, *, by=BY):\n    return [SCALE * len(text) + by for text in texts]"
    edited = [{"SCALE": scale, "BY": by} for scale, by in ((1, 0), (2, 0), (1, 1))]
    for variables in edited:
        exec(cell, variables)
    assert len({objects.as_rewards(variables["f"])[0] for variables in edited}) == 3
    with pytest.raises(Stop, match="Pass one split"):
        objects.as_sources({"train": []})
