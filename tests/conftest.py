import functools
import itertools
import json
import os
import shlex
import sys
from pathlib import Path

import players
import pytest
import seeing
import tiny
import torch
import transformers
from collecting import ROWS, Episodes
from hypothesis import HealthCheck, settings

from common.data import Chat, load_data
from common.hub import ModelSource
from common.rollouts import trajectory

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


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    wrapper = [
        "bash",
        str(Path(__file__).with_name("compile_once.sh")),
        str(own if worker_id == "master" else own.parent),
    ]
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        if not torch.cuda.is_available():  # Triton would take $CC for one program
            os.environ[variable] = f"{shlex.join(wrapper)} {os.environ.get(variable, default)}"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINTUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name, **config changes) is the folder of a tiny model."""
    return functools.cache(lambda name, **changes: tiny.save_model(tmp_path_factory.mktemp("model"), name, **changes))


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """seer(name, **config changes) is the folder of a tiny vision-language model, with its processor."""
    return functools.cache(lambda name, **changes: seeing.save_model(tmp_path_factory.mktemp("seer"), name, **changes))


@pytest.fixture(scope="session")
def llama(family):
    return family("Llama")


@pytest.fixture
def flags(family, llama, tmp_path):
    """flags(script, **changes) are the flags of a short, healthy run. All scripts can read the same rows."""
    rows = [row | {"flat": index % 3 == 0, "number": index} for index, row in enumerate(tiny.pairs(11))]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)

    def make(script, **changes):
        shared = dict(model=llama, data=data, run_dir=tmp_path / "run", batch_size=4, max_steps=3, eval_size=0)
        shared |= dict(lr=1e-3, lr_schedule="constant", precision="fp32", save_every=0)
        if script == "sft.py":
            shared |= dict(columns=["response=chosen"] * ("data" not in changes))
        if script == "grpo.py":
            shared |= dict(reward=["tests/reward_functions.py:by_tokens"], group_size=4, max_new_tokens=12)
        if script == "distill.py" and changes.get("off_policy"):
            shared |= dict(columns=["response=chosen"] * ("data" not in changes))
        if script == "distill.py":
            shared |= dict(teacher=family("Qwen3", **tiny.TEACHER))
            shared |= {} if changes.get("off_policy") else dict(group_size=2, max_new_tokens=12)
        return {name: value for name, value in (shared | changes).items() if value is not None}

    make.rows = rows
    return make


@pytest.fixture
def load(llama, tmp_path):
    chat = Chat(ModelSource(llama))

    def read(source, name="data.jsonl", eval_data=None, **options):
        if not isinstance(source, Path):
            text = "".join(json.dumps(row) + "\n" for row in source) if isinstance(source, list) else source
            (source := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        defaults = dict(eval_size=0, max_length=400, columns=[], responses=2)
        return load_data(chat, str(source), eval_data, **defaults | options)

    read.chat = chat
    return read


@pytest.fixture(scope="session")
def model(family):
    """With a template that writes tool calls."""
    return family("Llama", template=players.TEMPLATE, max_position_embeddings=2600)


@pytest.fixture
def episodes(model, tmp_path, monkeypatch):
    """episodes(code, what the model says, rows, **flags) runs them without a model."""
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr(trajectory, "_warned", set())
    numbers = itertools.count()

    def make(code="", say=("a",), rows=ROWS, **flags):
        (folder := tmp_path / str(next(numbers))).mkdir()
        return Episodes(model, folder, code, say, rows, flags)

    return make
