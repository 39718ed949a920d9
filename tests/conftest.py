import functools
import os

import pytest
import tiny
import torch
import transformers
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINTUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name, **config changes) is the folder of a tiny model."""
    return functools.cache(lambda name, **changes: tiny.save_model(tmp_path_factory.mktemp("model"), name, **changes))


@pytest.fixture(scope="session")
def llama(family):
    return family("Llama")


@pytest.fixture
def flags(llama, tmp_path):
    """flags(script, **changes) are the flags of a short, healthy run. All scripts can read the same rows."""
    rows = [row | {"flat": index % 3 == 0, "number": index} for index, row in enumerate(tiny.pairs(11))]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)

    def make(script, **changes):
        shared = dict(model=llama, data=data, run_dir=tmp_path / "run", batch_size=4, max_steps=3, eval_size=0)
        shared |= dict(lr=1e-3, lr_schedule="constant", precision="fp32")
        if script == "grpo.py":
            shared |= dict(reward=["tests/reward_functions.py:by_tokens"], group_size=4, max_new_tokens=12)
        return {name: value for name, value in (shared | changes).items() if value is not None}

    make.rows = rows
    return make
