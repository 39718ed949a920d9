"""A credential reaches no file, tracker or message, and an export holds none of the user's paths or text."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import tiny
from launching import ROOT, launch
from test_resume import STEP

from common.messages.credentials import HIDDEN, hide, is_stored_form, without_credentials

SECRET = "hunter2-s3cret"


def files_with(text, folder):
    return [
        path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes() + bytes(path)
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "{}") for name in ("judge_api_key", "hf_token", "password", "clientSecret", "auth", "judge_key")),
        ("engine", "http://me:{}@127.0.0.1:8000"),
        ("engine", "me:{}@127.0.0.1:8000"),
        ("judge", "https://{}@127.0.0.1/v1"),
        ("judge", "http://me:a@b/{}@127.0.0.1:1/v1"),
        ("judge", "https://127.0.0.1/v1?a=1&api_key={}&b=2"),
        ("judge_args", '{{"model": "m", "api_key": "{}"}}'),
        ("header", "Authorization: Bearer {}"),
        ("judge", "sk-abcdefgh{}"),
        *((name, "{}") for name in ("api_key_judge", "judge_pass", "judge_creds", "apitoken", "password_for_db")),
        *(("header", f"{start}{{}}") for start in ("X-API-Key:", "Authorization:Bearer ", "authorization: token ")),
        ("grader", "grade --quickly --api-key {} --now"),
        ("judge", "http://me:1234/{}@127.0.0.1:8000"),
        ("environment_args", '{{"api_keys": ["one", "{}"]}}'),
        ("environment_args", '{{"server": {{"auth": ["me", "{}"]}}}}'),
        ("environment_args", '{{"credentials": {{"{}": {{"role": "judge"}}}}}}'),
        ("environment_args", '{{"password": "a b&c;\\"{}"}}'),
        ("environment_args", '{{"command": ["grade", "--api-key", "{}", "--now"]}}'),
        ("environment_args", '{{"headers": [["X-Api-Key", "{}"]]}}'),
        ("environment_args", '{{"env": [{{"name": "DB_PASSWORD", "value": "{}"}}]}}'),
        ("environment_args", '{{"inner": "{{\\"tls\\": {{\\"passphrase\\": \\"x {}\\"}}}}"}}'),
        ("environment_args", "{{'password': 'not JSON {}'}}"),
        ("header", "Authorization: Custom id=3, sign={}"),
        ("grader", "curl -H 'Authorization: ApiKey {}' --password 'a {}'"),
        ("identity", "-----BEGIN EC PRIVATE KEY-----\nMHcCAQEE\n{}\n-----END EC PRIVATE KEY-----\n"),
    ],
)
def test_a_credential_is_hidden(name, value):
    shown = without_credentials(name, value.format(SECRET, SECRET))
    assert SECRET not in shown and HIDDEN in shown and without_credentials(name, shown) == shown


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pad_token", "<pad>"),
        ("answer_key", "gold"),
        ("add_tokens", ["<a>"]),
        ("max_new_tokens", 5),
        ("video_token", "<|video|>"),
        ("data", "/data/token=v2/train.jsonl"),
        ("note", "the secret of a good password is length"),
        ("data", "owner/name:main@test"),
        ("reward", "model:folder@v2"),
        ("reward", "graders/auth.py:token"),
        ("engine", "http://127.0.0.1:8000/a@b"),
        ("template_args", '{"enable_thinking": false, "end_token": "x"}'),
    ],
)
def test_other_flags_are_as_they_were(name, value):
    assert without_credentials(name, value) == value


@pytest.mark.parametrize("name", ["secret_words", "password", "secret", "door_key", "cookies"])
@pytest.mark.parametrize("values", [("easy.txt", "hard.txt"), (1234, 1235), (7, 8), (["a", "b"], ["a", "c"])])
def test_hiding_a_value_never_makes_two_runs_one(name, values):
    first, second = (without_credentials("environment_args", json.dumps({name: value})) for value in values)
    assert not is_stored_form(first, second) and is_stored_form(first, first)


@pytest.mark.parametrize(
    ("stored", "given", "is_same"),
    [
        ('{"password":"<hidden>&b"}', '{"password":"a&b"}', True),
        ('{"api_keys": ["left-1234"]}', '{"api_keys": ["left-1234"]}', True),
        ('{"door_key": "<hidden>b1f5"}', '{"door_key": "red"}', True),
        ('{"door_key": "<hidden>b1f5"}', '{"door_key": "blue"}', False),
        ('{"password": "<hidden>", "level": 1}', '{"password": "a", "level": 2}', False),
    ],
)
def test_flags_that_an_earlier_release_hid_are_recognised(stored, given, is_same):
    assert is_stored_form(without_credentials("", stored), without_credentials("", given)) == is_same


def test_only_an_api_key_may_change_within_a_run():
    assert without_credentials("rubric_key", "short_rubric") != without_credentials("rubric_key", "long_rubric")
    assert without_credentials("judge_api_key", "one-1234") == without_credentials("judge_api_key", "two-1234")


@pytest.mark.parametrize("placeholder", ["token", "EMPTY", "short_rubric", "1234"])
def test_a_placeholder_garbles_no_other_text(placeholder):
    assert without_credentials("judge_api_key", placeholder) == HIDDEN
    assert hide(f"perf/{placeholder}s") == f"perf/{placeholder}s"


def test_template_arguments_are_rendered_as_they_were_trained(flags, tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ persona_key }}" + tiny.TEMPLATE)
    given = dict(chat_template=tmp_path / "mine.jinja", template_args='{"persona_key": "pirate"}', max_steps=1)
    run = launch("sft.py", **flags("sft.py", **given)).succeeded().dir
    assert "pirate" in launch("sft.py", **flags("sft.py", model=run / "model", dry_run=True)).succeeded().output


@pytest.fixture
def fork(tmp_path):
    flags = '    judge_api_key: str = ""\n    note: str = ""\n    seed: int'
    (tmp_path / "mine.py").write_text((ROOT / "grpo.py").read_text().replace("    seed: int", flags))
    return tmp_path / "mine.py"


@pytest.mark.slow
def test_a_forks_key_is_stored_nowhere_and_may_change(flags, fork, tmp_path):
    options = flags("grpo.py", wandb_project="p", log_to=["mlflow"], max_steps=2)
    stopped = launch(fork, judge_api_key=SECRET, hooks=[("signal_at", STEP, 1, "SIGTERM")], **options)
    config = stopped.config
    assert config["judge_api_key"] == HIDDEN and not files_with(SECRET, stopped.dir)
    (stopped.dir / "config.json").write_text(json.dumps(config | {"judge_api_key": SECRET}))  # as 0.1.0 stored it
    resumed = launch(fork, judge_api_key=SECRET + "2", **options).succeeded()
    assert "resuming" in resumed.output and not files_with(SECRET, resumed.dir)
    copied, mistyped = launch(fork, config=resumed.dir), launch(fork, model="m", judge_apikey=SECRET)
    assert "does not hold the credential in --judge-api-key" in copied.output
    assert all(SECRET not in result.output for result in (stopped, resumed, mistyped)) and mistyped.codes == [2]


def test_a_password_in_an_engines_url_is_in_no_message(flags):
    with socket.socket() as ours:  # which never listens
        ours.bind(("127.0.0.1", 0))
        url = f"http://me:{SECRET}@127.0.0.1:{ours.getsockname()[1]}"
        result = launch("grpo.py", **flags("grpo.py", engine=[url], engine_timeout=0.5)).failed_with("does not answer")
    assert SECRET not in result.output and not files_with(SECRET, result.dir)


def test_a_sweep_keeps_its_credentials_in_its_own_file(flags, fork, tmp_path):
    sweep = dict(script=str(fork), flags=flags("grpo.py", run_dir=None, judge_api_key=SECRET))
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    command = "sweeps.run", tmp_path / "sweep.yaml", f"--out={tmp_path / 'out'}"
    listed, written = launch(*command, "--dry-run").succeeded(), launch(*command, "--slurm", "--no-check").succeeded()
    assert SECRET not in listed.output + written.output and not files_with(SECRET, tmp_path / "out")
    node = dict(SLURM_JOB_NUM_NODES="1", SLURM_NODEID="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    task = launch(*command, "--trial=0", env=node, hooks=[("show_exec",)]).succeeded()
    assert f"--judge-api-key={SECRET}" in task.output
    assert "under `flags`" in launch(*command, "--slurm", "--no-check", f"--set=judge_api_key={SECRET}2").output


@pytest.mark.slow
def test_an_export_holds_no_path_and_no_free_text(flags, fork, llama, tmp_path):
    base, judge = shutil.copytree(llama, tmp_path / "PRIVATE-base"), tmp_path / "PRIVATE-judge"
    data = [shutil.copy(flags("grpo.py")["data"], tmp_path / f"PRIVATE-{name}.jsonl") for name in "ab"]
    launch("reward.py", **flags("reward.py", model=base, run_dir=judge, max_steps=1)).succeeded()
    options = flags("grpo.py", model=base, data=data, reward=[f"model:{judge}/model"], note="PRIVATE plan", lora_rank=2)
    run = (
        launch(fork, **options | dict(eval_size=4, max_steps=1, save_every=1, keep_best="eval/reward")).succeeded().dir
    )
    launch("sweeps.export", run / "checkpoints/step-1", tmp_path / "out").succeeded()
    exports = [judge / "model", *(run / name for name in ("model", "adapter", "best", "best-adapter"))]
    for export in (*exports, tmp_path / "out", tmp_path / "out-adapter"):
        for path in export.iterdir():
            assert not any(text in path.read_bytes() for text in (b"PRIVATE", bytes(tmp_path), b"mine.py")), path
    assert 'loss: "dapo"' in (card := (run / "model/README.md").read_text()) and "lr: 0.001" in card


def test_an_export_that_has_moved_asks_for_its_local_reference(flags, tmp_path):
    run = launch("dpo.py", **flags("dpo.py", eval_size=3, max_steps=1)).succeeded().dir
    options = flags("dpo.py", model=shutil.copytree(run / "model", tmp_path / "moved"), run_dir=tmp_path / "again")
    launch("dpo.py", **options | dict(eval_only=True, eval_size=3)).failed_with("Pass it as --ref-model")
