"""A run never goes on from the weights of other code, unless it is told to."""

import json
import shutil
from pathlib import Path

import pytest
from cases import exhaustive
from launching import ROOT, launch
from test_resume import STEP, assert_same_run, snapshot

from common.files import read_json
from common.run import edits

STOPPED = [("signal_at", STEP, 2, "SIGTERM")]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_list_of_our_scripts_is_current():
    assert read_json(edits.STOCK)["current"] == edits.current_stock(), "Run `make stock`."


def test_only_code_counts(tmp_path):
    def digest_of(text):
        (tmp_path / "a.py").write_bytes(text.encode())
        return edits.logic_digest(tmp_path / "a.py")

    plain = digest_of("def f(a):\n    return a + 1\n")
    assert digest_of('"""Doc."""\r\n# why\r\ndef f(a):\r\n  """More."""\r\n  return (a +\r\n 1)  # so\r\n') == plain
    others = ["def f(a):\n    return a - 1\n", "def f(a):\n    return a + 1.0\n", "def f(a=None):\n    return a + 1\n"]
    assert len({plain, *map(digest_of, others)}) == 4


@pytest.mark.slow
def test_an_edited_fork_stops_and_then_restarts_or_resumes(flags, tmp_path):
    script, options = Path(shutil.copy(ROOT / "reward.py", tmp_path / "mine.py")), flags("reward.py", save_every=1)
    edit(script, "return -F.logsigmoid(", "return F.logsigmoid(")
    folder = launch(script, hooks=STOPPED, **options).dir
    edit(script, "return F.logsigmoid(", "return -F.logsigmoid(")
    before, copy = snapshot(folder), shutil.copytree(folder, tmp_path / "copy")
    launch(script, **options).failed_with("The code of mine.py has changed", "--on-edit resume", "--on-edit restart")
    assert snapshot(folder) == before

    restarted = launch(script, ranks=2, on_edit="restart", **options).succeeded()
    assert_same_run(restarted, launch("reward.py", ranks=2, **options | dict(run_dir=tmp_path / "fresh")).succeeded())
    assert list(snapshot(tmp_path / "run.before-edit").values()) == list(before.values())
    assert "already finished" in launch(script, on_edit="restart", **options).succeeded().output

    edit(script, "# Training", "# The loop")
    assert "already finished" in launch(script, **options).succeeded().output
    resumed = launch(script, on_edit="resume", **options | dict(run_dir=copy)).succeeded()
    assert "resuming after step 2" in resumed.output and resumed.config["earlier-code"]


def test_a_module_that_a_fork_imports_counts(flags, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/loss.py").write_text("from .scale import SCALE")
    (tmp_path / "mine/scale.py").write_text("SCALE = 1")
    script, options = Path(shutil.copy(ROOT / "sft.py", tmp_path / "fork.py")), flags("sft.py", save_every=1)
    edit(script, "def workload(", "def unused():\n    from mine import loss\n\n\ndef workload(")
    launch(script, hooks=STOPPED, **options)
    (tmp_path / "mine/scale.py").write_text("SCALE = 2")
    launch(script, **options).failed_with("The code of scale.py has changed")
    before = snapshot(options["run_dir"])
    own = options["run_dir"] / "checkpoints/step-2"
    launch(script, on_edit="restart", init_from=own, **options).failed_with("Pass another --run-dir")
    assert snapshot(options["run_dir"]) == before


@pytest.mark.parametrize("where", ["rewards.py", "helper.py"])
@pytest.mark.slow
def test_a_rewards_code_counts_and_its_comments_do_not(flags, tmp_path, where):
    (tmp_path / "helper.py").write_text("def measure(ids):\n    return 1 * sum(ids)  # plain\n")
    code = "from helper import measure\ndef mine(completion_ids):\n    return [1 * measure(i) for i in completion_ids]"
    (tmp_path / "rewards.py").write_text(code + "  # plain\n")
    options = flags("grpo.py", reward=[f"{tmp_path}/rewards.py:mine"])
    launch("grpo.py", hooks=STOPPED, **options)
    edit(tmp_path / where, "1 *", "-1 *")
    launch("grpo.py", **options).failed_with(f"The code of {where} has changed")
    edit(tmp_path / where, "-1 *", "1 *")
    edit(tmp_path / where, "# plain", "# simple")
    assert "resuming after step 2" in launch("grpo.py", **options).succeeded().output


@pytest.mark.slow
@exhaustive
def test_a_sweep_does_not_take_the_old_codes_trial_for_finished(flags, tmp_path):
    script = Path(shutil.copy(ROOT / "reward.py", tmp_path / "mine.py"))
    sweep = dict(script=str(script), flags=flags("reward.py", run_dir=None, max_steps=1))
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    command = "sweeps.run", tmp_path / "sweep.yaml", f"--out={tmp_path / 'out'}"
    launch(*command).succeeded()
    edit(script, "(0.9, 0.999)", "(0.9, 0.95)")
    refused = launch(*command)
    assert refused.codes == [2] and "--set on_edit=restart" in refused.output
    assert "0 already finished" in launch(*command, "--set=on_edit=restart").succeeded().output
    assert len(list(tmp_path.glob("out/trial*/model"))) == 2
