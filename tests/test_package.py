import subprocess
import sys
import zipfile

import pytest
from launching import ROOT, words


@pytest.mark.slow
def test_the_wheel_nests_the_tree_trains_elsewhere_and_copies_itself(flags, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.partition("/")[0].partition("-")[0] for name in wheel.namelist()} == {"plaintune"}
        wheel.extractall(tmp_path / "site")

    def plaintune(*arguments):
        subprocess.run([sys.executable, "-m", "plaintune", *arguments], cwd=tmp_path / "site", check=True)

    plaintune("dpo", *words(flags("dpo.py", max_steps=1)))
    plaintune("copy", tmp_path / "copy")
    assert (tmp_path / "run/model/config.json").exists() and (tmp_path / "copy/sweeps/recipes/demo.yaml").exists()
    assert (tmp_path / "copy/examples/rewards/judge.py").exists() and (
        tmp_path / "copy/examples/forks/ppo.diff"
    ).exists()
    for path in ("run/dpo.py", "copy/sft.py", "copy/dpo.py", "copy/reward.py", "copy/grpo.py", "copy/distill.py"):
        assert (tmp_path / path).read_bytes() == (ROOT / path.partition("/")[2]).read_bytes()


@pytest.mark.slow
def test_the_scripts_import_no_heavy_library_until_they_need_it():
    check = "import sys, sft, dpo, reward, grpo; assert not {'datasets', 'wandb', 'peft', 'trl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
