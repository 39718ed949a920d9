"""Sampling from servers, and beside training.

Tests that take `server` are the contract. They run against a stand-in, and also against real vLLM where
$PLAINTUNE_VLLM names its folder.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
import urllib.error
import urllib.request
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import oracle
import players
import pytest
import seeing
import tiny
import torch
from cases import EVERYTHING, exhaustive
from launching import ROOT, Job, launch, wait_until
from standin import Standin
from test_episodes import HERE, LOADS, RANDOM
from test_grpo import lines
from test_resume import STEP

from common.data import Order
from common.messages import Stop
from common.rollouts.sampling.vllm.servers import GUARD, Server, ServerSettings
from sweeps.guard import RequireKey
from sweeps.run.spec import read_sweep

WIDE = dict(hidden_size=128, template=players.TEMPLATE, max_position_embeddings=1024)  # vLLM needs heads of 32
SERVE = os.environ.get("PLAINTUNE_VLLM_SERVE", ROOT.parent / "shared/vllm/serve")
GLOO = ["--worker-extension-cls", "gloo_transport.Extension", "--weight-transfer-config", '{"backend": "gloo"}']
BY_GLOO = ("broadcast_by_gloo",)
THINKING = "{{ '<think>' if enable_thinking else '' }}" + players.TEMPLATE
GAP = "train/sampler_gap"
KEY = "a-key-for-these-tests"
needs_vllm = pytest.mark.skipif(not os.environ.get("PLAINTUNE_VLLM"), reason="needs $PLAINTUNE_VLLM")


@contextlib.contextmanager
def real_vllm(folder, log, *more):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    command = [SERVE, os.environ["PLAINTUNE_VLLM"], folder, str(port), *GUARD, *more]
    for packages in Path(command[1]).glob("venv/lib/*/site-packages"):  # $SERVE sets a PYTHONPATH of its own
        (packages / "plaintune.pth").write_text(str(ROOT))
    with log.open("w") as output:
        options = dict(env=os.environ | {"VLLM_API_KEY": KEY}, start_new_session=True)
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        url = f"http://127.0.0.1:{port}"
        health = urllib.request.Request(f"{url}/health", headers={"Authorization": f"Bearer {KEY}"})
        wait_until(lambda: process.poll() is not None or urllib.request.urlopen(health), 600)
        assert process.poll() is None, log.read_text()
        yield SimpleNamespace(url=url, folder=folder)
    finally:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture(scope="module")
def dense(family):
    return family("Llama", **WIDE)


@pytest.fixture(scope="module")
def vllm(dense, tmp_path_factory):
    with real_vllm(dense, tmp_path_factory.mktemp("vllm") / "log", "-tp", "2", "--enable-lora", *GLOO) as running:
        yield running


@pytest.fixture
def standin(dense):
    made = []
    yield lambda folder=dense, **options: made.append(Standin(folder, **options)) or made[-1]
    for each in made:
        each.stop()


@pytest.fixture(params=["standin", pytest.param("vllm", marks=needs_vllm)])
def server(request):
    found = request.getfixturevalue(request.param)
    return found() if callable(found) else found


@pytest.fixture
def options(flags, dense, tmp_path):
    """Prompts of over 32 tokens, so that a prefix cache has a part."""
    rows = [row | {"prompt": f"{row['prompt']} {'the cat ' * 18}", "flat": False} for row in flags.rows]
    data = tiny.write_rows(tmp_path / "long.jsonl", rows)
    usual = dict(model=dense, data=data, temperature=0.7, batch_size=2, group_size=3, max_new_tokens=6, max_length=200)
    return lambda *servers, **changes: flags("grpo.py", **usual | {"engine": [each.url for each in servers]} | changes)


@pytest.mark.slow
def test_servers_get_a_quantised_policy_as_whole_weights(standin, options):
    kept_up(launch("grpo.py", **options(standin(), lora_rank=2, quantize="nf4")), 3)


def kept_up(result, steps):
    gaps = result.succeeded().series("train/sampler_gap")
    assert len(gaps) == steps and max(gaps) < 1e-4 and not (result.dir / "engine").exists()
    return result


@pytest.mark.slow
def test_only_an_adapter_travels(server, options):
    """It is first, because the others change the server's own weights."""
    result = kept_up(launch("grpo.py", ranks=2, **options(server, lora_rank=8, lr=1e-2, max_steps=5)), 5)
    assert "adapters by folder" in result.output and not getattr(server, "adapters", None)


def test_no_route_answers_without_the_key(server, options):
    for route in ("/health", "/server_info", "/pause", "/collective_rpc", "/v1/load_lora_adapter", "/metrics"):
        for body, headers in ((None, {}), (b"{}", {}), (b"{}", {"Authorization": "Bearer another"})):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                urllib.request.urlopen(urllib.request.Request(server.url + route, body, headers))
    result = launch("grpo.py", env={"VLLM_API_KEY": "the-wrong-key"}, **options(server))
    assert "the-wrong-key" not in result.failed_with("refused our key", "Set VLLM_API_KEY").output


def test_the_middleware_lets_only_the_key_through(monkeypatch):
    def outcome(kind, *headers):
        sent = []

        async def note(*message):
            sent.append(message[0])

        asyncio.run(RequireKey(note)({"type": kind, "headers": headers}, None, note))
        return sent[0].get("status", sent[0]["type"])

    assert [outcome("http", (b"authorization", f"Bearer {KEY}".encode())), outcome("lifespan")] == ["http", "lifespan"]
    assert [outcome("http"), outcome("http", (b"authorization", b"Bearer "))] == [401, 401]
    assert outcome("websocket") == "websocket.close"
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(RuntimeError, match="VLLM_API_KEY is not set"):
        RequireKey(None)


@pytest.mark.parametrize("sync", ["folder", "nccl"])
@pytest.mark.slow
def test_the_servers_keep_up_over_five_updates(server, options, sync):
    built = ("count_calls", "common.rollouts.sampling.builtin.sampler:Sampler.__init__")
    given = options(server, engine_sync=sync, max_steps=5)
    result = kept_up(launch("grpo.py", ranks=2, hooks=[built, BY_GLOO], **given), 5)
    assert "[called" not in result.output and "warning" not in result.output
    assert result.series("train/staleness") == [0] * 5 and min(result.series("perf/sync_seconds")) > 0
    assert getattr(server, "versions_on_disk", 2) == 2


def mlperf_in_miniature(model, data, folder, **more):
    """Sizes change, and the rate with the limits on drift. Two seeds make a reference, and the third is checked."""
    other_tasks = [row | {"prompt": f"the {row['prompt']}"} for row in lines(Path(data))]
    held = tiny.write_rows(folder / "held.jsonl", other_tasks)
    small = dict(
        model=model, data=data, eval_data=held, agent=f"{HERE}:repair", batch_size=4, max_steps=30, eval_from=6
    )
    small |= dict(max_length=200, max_new_tokens=8, expert_parallel=1, context_parallel=1, precision="fp32", lr=6e-3)
    small |= dict(mask_ratio_below=0.5, mask_ratio_above=2, save_every=0, max_sampler_gap=4, eval_every=2) | more
    for trial in read_sweep(ROOT / "sweeps/recipes/grpo-mlperf.yaml", small).trials[:3]:
        place = folder / ("after" if trial.flags["seed"] == "2" else "before") / trial.name
        result = launch("grpo.py", *trial.arguments(place), hooks=[BY_GLOO]).succeeded()
        result.dir, passes = place, "eval/pass@4"
        assert set(result.series("train/turns")) == {2} and max(result.series("train/staleness")) == 1
        assert max(result.series(passes)[:-1], default=0) < 0.69 <= result.series(passes)[-1]
    launch(
        "sweeps.converge", "record", folder / "before", metric=passes, target=0.69, out=folder / "ref.json"
    ).succeeded()
    verdict = launch("sweeps.converge", "check", folder / "after", reference=folder / "ref.json")
    assert verdict.codes == [3] and "CANNOT TELL" in verdict.output, verdict.output  # so few runs cannot


@pytest.mark.slow
@exhaustive
def test_the_mlperf_recipe_from_agent_to_verdict(family, options, tmp_path):
    model = family("Qwen3.5-MoE", template=THINKING)
    mlperf_in_miniature(model, options()["data"], tmp_path)


@needs_vllm
@exhaustive
def test_vllm_is_as_close_with_images_as_without(seer, flags, tmp_path):
    model = seer("SmolVLM", hidden_size=128, head_dim=32, max_position_embeddings=1024)
    data, rows = seeing.write_rows(tmp_path)
    text = tiny.write_rows(tmp_path / "text.jsonl", [row | dict(prompt=row["chosen"], images=[]) for row in rows])
    with real_vllm(model, tmp_path / "log", "--limit-mm-per-prompt", '{"image": 2}') as running:
        options = flags("grpo.py", model=model, engine=[running.url], batch_size=5, max_steps=2)
        gaps = [
            launch("grpo.py", **options | dict(data=path, run_dir=tmp_path / Path(path).stem)).succeeded().series(GAP)
            for path in (data, text)
        ]
        assert max(gaps[0]) < 1e-5 and max(gaps[0]) < 3 * max(gaps[1])
        options |= dict(data=data, image_args='{"do_normalize": false}')
        launch("grpo.py", **options).failed_with("not what --image-args says", "--mm-processor-kwargs")


@needs_vllm
@exhaustive
def test_a_mixture_of_experts_keeps_up_in_vllm_until_that_is_killed(family, options, tmp_path):
    model = family("Qwen3-MoE", head_dim=32, moe_intermediate_size=64, **WIDE | dict(template=THINKING))
    with real_vllm(model, tmp_path / "log", "-tp", "2", *GLOO) as running:
        for sync in ("folder", "nccl"):
            given = options(running, model=model, engine_sync=sync, max_steps=5, run_dir=tmp_path / sync)
            kept_up(launch("grpo.py", ranks=2, hooks=[BY_GLOO], **given), 5)
        if EVERYTHING:
            mlperf_in_miniature(model, options(running)["data"], tmp_path, engine=running.url, lr=2e-3)
        job = Job("grpo.py", ranks=2, **options(running, model=model, max_steps=1000, engine_timeout=10))
        wait_until(lambda: (job.dir / "metrics.jsonl").read_text().count("\n") > 1)
    job.wait().failed_with("does not answer", "after 10 s", "which is saved")


@needs_vllm
@exhaustive
def test_raw_log_probs_from_vllm(dense, options, tmp_path):
    with real_vllm(dense, tmp_path / "log", "--logprobs-mode", "raw_logprobs") as running:
        launch("grpo.py", **options(running)).failed_with("gives raw_logprobs", "--logprobs-mode processed_logprobs")


@pytest.mark.slow
def test_an_agent_with_stop_strings(server, options):
    given = options(server, agent=f"{HERE}:stopper", reward=None, max_new_tokens=60, max_steps=2)
    result = kept_up(launch("grpo.py", **given), 2)
    assert result.series("train/turns") == [3, 3] and result.series("train/tool_errors") == [0, 0]
    assert max(result.series("train/length")) < 50


def test_a_server_without_room_for_the_adapter_is_refused(server, options):
    result = launch("grpo.py", hooks=[LOADS], **options(server, lora_rank=32))
    result.failed_with("takes no adapters of rank 32", "VLLM_SERVER_DEV_MODE=1", "--enable-lora --max-lora-rank 32")
    assert "[called" not in result.output


def test_another_model_on_the_port(server, options, llama):
    result = launch("grpo.py", hooks=[LOADS], **options(server, model=llama))
    assert (
        "[called" not in result.failed_with("serves another model", "hidden_size is 128", f"vllm serve {llama}").output
    )


def test_an_update_that_was_cut_short_does_not_block_the_next(server, options, tmp_path):
    cut = ("signal_at", "common.rollouts.sampling.vllm.broadcast:Broadcast._send_batch", 2)
    given = options(server, engine_sync="nccl", max_steps=2)
    assert all(launch("grpo.py", hooks=[BY_GLOO, cut], **given).codes)
    assert "warning" not in kept_up(launch("grpo.py", hooks=[BY_GLOO], **given), 2).output


def test_a_server_needs_room_for_every_adapter_that_stale_episodes_use(standin, options):
    result = launch("grpo.py", hooks=[LOADS], **options(standin(), lora_rank=4, max_staleness=3))
    assert "[called" not in result.failed_with("fewer than 5 adapters", "--max-loras 5").output


@pytest.mark.parametrize(
    ("packages", "library", "is_refused"),
    [
        ("nvidia-nccl-cu12==2.27.5", None, False),
        ("nvidia-nccl-cu13==2.28.9", None, True),
        ("nvidia-nccl-cu13==2.28.9", "/a.so", False),
    ],
)
def test_a_server_with_another_nccl_is_refused(monkeypatch, packages, library, is_refused):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.nccl.version", lambda: (2, 27, 5))
    info = {"system_env": {"pip_packages": f"numpy==2.2.6\n{packages}\n"}, "vllm_env": {"VLLM_NCCL_SO_PATH": library}}
    with (
        pytest.raises(Stop, match=r"NCCL 2\.28\.9 and the trainer 2\.27\.5") if is_refused else contextlib.nullcontext()
    ):
        Server("127.0.0.1:1", ServerSettings("a", 1, 0, "nccl"))._check_nccl(info)


def test_a_stale_prefix_cache(server, options):
    result = launch("grpo.py", ranks=2, hooks=[("keep_the_prefix_cache",)], **options(server))
    result.failed_with("a stale prefix cache", "resumes after step 1, which is saved")


def test_a_tensor_that_never_arrives_is_caught_before_step_1(server, options):
    result = launch("grpo.py", hooks=[("leave_out", "1.mlp.up_proj")], **options(server, lr=1e-6))
    result.failed_with("With the weights of step 0", "did not load every tensor")


@pytest.mark.parametrize(
    ("wrong", "phrase"),
    [
        (dict(logprobs_mode="raw_logprobs"), "gives raw_logprobs"),
        (dict(generation_config="auto"), "checkpoint's sampling settings"),
        (dict(quantization="mxfp4"), "is quantised (mxfp4)"),
        (dict(max_model_len=40), "stops at 40 tokens"),
        (dict(faults=["/server_info"]), "does not show its settings"),
        (dict(faults=["/inference/v1/generate"]), "no route that takes token ids"),
    ],
)
def test_wrong_settings_are_refused_with_the_command_before_weights_load(standin, options, wrong, phrase):
    result = launch("grpo.py", hooks=[LOADS], **options(standin(), standin(**wrong)))
    assert "[called" not in result.failed_with(phrase, "--enable-scale-out --logprobs-mode processed_logprobs").output


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("raw", "It gives raw log-probs"),
        ("shortens", "ended a completion after 1 of 6 tokens"),
        ("/collective_rpc", "answered /collective_rpc with 404"),
    ],
)
@pytest.mark.slow
def test_a_200_is_not_trusted(standin, options, fault, phrase):
    launch("grpo.py", ranks=2, **options(standin(faults=[fault]))).failed_with(phrase)


def test_another_model_of_the_same_shape_under_an_adapter(standin, options, family):
    launch("grpo.py", **options(standin(family("Llama", seed=1, **WIDE)), lora_rank=4)).failed_with("another model")


@pytest.mark.parametrize("how", [{}, dict(engine_sync="nccl"), dict(lora_rank=4)], ids=["folder", "nccl", "lora"])
@pytest.mark.slow
def test_a_restart_or_an_abort_changes_no_result(standin, options, tmp_path, how):
    calm = launch("grpo.py", hooks=[BY_GLOO], **options(standin(), run_dir=tmp_path / "calm", **how)).succeeded()
    restarting, aborting = standin(), standin(faults=["aborts"])
    restarting.before["/inference/v1/generate", 16] = restarting.restart
    result = kept_up(launch("grpo.py", ranks=2, hooks=[BY_GLOO], **options(restarting, aborting, **how)), 3)
    assert "broke a completion off (abort)" in result.output and restarting.counts["/inference/v1/generate"] > 16
    assert lines(result.dir / "rollouts.jsonl") == lines(calm.dir / "rollouts.jsonl")


@pytest.mark.parametrize("when", [pytest.param("/inference/v1/generate", marks=exhaustive), "/pause", "hangs"])
@pytest.mark.slow
def test_a_server_that_stays_dead_ends_the_run_saved(standin, options, when):
    server, never = standin(), threading.Event()

    def die():
        server.stop()
        never.wait(30 * (when == "hangs"))
        raise ConnectionError

    server.before[("/pause", 2) if when == "/pause" else ("/inference/v1/generate", 16)] = die
    result = launch("grpo.py", ranks=2, **options(server, engine_timeout=2))
    result.failed_with("does not answer", "after 2 s", "resumes after step 1, which is saved")
    never.set()
    assert "resuming after step 1" in kept_up(launch("grpo.py", **options(standin())), 3).output


@pytest.mark.slow
@exhaustive
def test_a_completion_that_a_healthy_server_never_finishes_ends_the_run_saved(standin, options):
    server, released = standin(), threading.Event()
    for call in range(16, 60):
        server.before["/inference/v1/generate", call] = lambda: released.wait(60)
    result = launch("grpo.py", ranks=2, **options(server, engine_timeout=3))
    released.set()
    result.failed_with("--engine-timeout", "resumes after step 1, which is saved")


@pytest.mark.slow
def test_an_episode_stays_on_one_server(standin, options):
    servers = standin(), standin()
    kept_up(
        launch("grpo.py", **options(*servers, agent=f"{HERE}:game", reward=None, max_new_tokens=30, max_steps=1)), 1
    )
    assert [len(each.seen) for each in servers] in ([10, 20], [15, 15], [20, 10])
    for each in servers:
        assert all(
            any(ids[: len(other)] == other != ids for other in each.seen) for ids in each.seen if ids.count(1) > 1
        )


@pytest.mark.parametrize("kind", ["built-in", "standin", "lora", pytest.param("vllm", marks=needs_vllm)])
@pytest.mark.slow
def test_stale_rollouts_lag_no_more_than_allowed_and_evaluation_not_at_all(request, standin, options, kind):
    servers = [] if kind == "built-in" else [request.getfixturevalue("vllm") if kind == "vllm" else standin()]
    given = options(
        *servers, max_staleness=2, max_steps=6, eval_size=2, eval_every=2, lora_rank=4 * (kind == "lora"), lr=1e-4
    )
    result = launch("grpo.py", ranks=2, hooks=[("record_rollouts",), ("slow_updates",)], **given).succeeded()
    batches = lines(result.dir.with_name("run-rollouts.jsonl"))
    assert [batch["versions"] for batch in batches if not batch["step"]] == [[0], [2], [4], [6]]
    lags = [batch["step"] - 1 - min(batch["versions"]) for batch in batches if batch["step"]]
    assert lags == result.series("train/staleness") and lags[0] == 0 and max(lags) == 2
    assert result.config["importance_cap"] == 2 and result.series("train/sampler_gap")[-1] > 1e-4


@pytest.mark.parametrize(
    ("kind", "in_flight"),
    [("built-in", True), ("built-in", False), ("standin", False), pytest.param("vllm", False, marks=needs_vllm)],
)
@pytest.mark.slow
def test_without_inflight_updates_no_episode_has_two_versions(request, standin, options, kind, in_flight):
    servers = [] if kind == "built-in" else [request.getfixturevalue("vllm") if kind == "vllm" else standin()]
    given = options(*servers, agent=f"{HERE}:leisurely", reward=None, max_new_tokens=9, max_staleness=1, max_steps=4)
    given |= dict(lr=1e-5)
    if kind == "standin":  # also while the trainer waits for the episodes to end
        servers[0].before["/inference/v1/generate", 66] = servers[0].restart
    ranks = 1 if servers or in_flight else 2
    result = launch(
        "grpo.py", ranks=ranks, hooks=[("record_versions",)], inflight_updates=in_flight, **given
    ).succeeded()
    versions = defaultdict(set)
    for line in lines(result.dir.with_name("run-versions.jsonl")):
        versions[tuple(line["episode"])].update(line["versions"])
    if kind == "standin":  # what the restart mixed was sampled again
        assert "sampled again" in result.output and result.series("train/turns") == [4] * 4
    else:
        assert len(versions) == 24 and max(map(len, versions.values())) == 1 + in_flight
    assert max(result.series("train/staleness")) == 1


@pytest.mark.parametrize("kind", ["built-in", "standin", pytest.param("vllm", marks=needs_vllm)])
def test_an_evaluation_has_its_own_temperature_and_top_p(request, standin, options, tmp_path, kind):
    """Either, at its extreme, leaves only the likeliest token."""
    servers = [] if kind == "built-in" else [request.getfixturevalue("vllm") if kind == "vllm" else standin()]
    texts = []
    for number, way in enumerate([dict(eval_temperature=0.01), dict(eval_top_p=1e-6), {}]):
        given = options(*servers, eval_size=1, eval_only=True, run_dir=tmp_path / str(number), max_new_tokens=3, **way)
        texts.append(
            {line["completion"] for line in lines(launch("grpo.py", **given).succeeded().dir / "rollouts.jsonl")}
        )
    assert texts[0] == texts[1] and list(map(len, texts)) == [1, 1, 4]


def test_the_loss_weights_stale_tokens_by_the_weights_that_sampled_them(options, dense):
    hooks = [("record_rollouts",), ("record_gradients",), ("slow_updates",)]
    result = launch("grpo.py", hooks=hooks, **(given := options(max_staleness=1, max_steps=2, lr=5e-4))).succeeded()
    batches, policy, start = lines(result.dir.with_name("run-rollouts.jsonl")), oracle.load(dense), oracle.load(dense)
    assert [batch["versions"] for batch in batches] == [[0], [0]]

    def batch_loss(_, step, __):
        terms = []
        for group, rewards in zip(batches[step - 1]["groups"], torch.tensor(batches[step - 1]["rewards"]), strict=True):
            for ((ids, trained),), advantage in zip(
                group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
            ):
                logp, sampled = (
                    oracle.token_logps(m, ids[: trained.index(1)], ids[trained.index(1) :], 0.7)
                    for m in (policy, start)
                )
                terms.append(-advantage * (logp - sampled).detach().exp().clamp(max=2) * (logp - logp.detach()).exp())
        return torch.cat(terms).mean()

    losses, _ = oracle.train(policy, range(11), batch_loss, **given)
    assert result.series("train/loss") == pytest.approx(losses, abs=1e-4)


def test_after_a_kill_every_prompt_of_a_stale_run_is_trained_once(options):
    given = options(max_staleness=2, max_steps=6, save_every=2, logged_groups=2, reward=RANDOM)
    assert all(Job("grpo.py", hooks=[("signal_at", STEP, 4)], **given).wait().codes)
    result = launch("grpo.py", **given).succeeded()
    rows, order = lines(Path(given["data"])), Order(11, 2, 0)
    trained = [(line["step"], line["prompt"]) for line in lines(result.dir / "rollouts.jsonl")[::3]]
    assert "resuming after step 2" in result.output and len(trained) == 11
    assert sorted(trained) == sorted((step, rows[row]["prompt"]) for step in range(1, 7) for row in order.rows(step))


@pytest.mark.slow
def test_a_rank_that_is_done_takes_groups_from_a_slow_one(flags, tmp_path):
    small = flags("grpo.py", batch_size=11, group_size=2, sampler_tokens=50, max_steps=2)
    started = ("count_calls", "common.rollouts.tasks.task:Task.run")
    hooks = [started, ("count_calls", "common.distributed:count"), ("slow_rank", 1, 0.05)]
    result = launch("grpo.py", ranks=2, hooks=hooks, **small).succeeded()
    assert 0 < result.output.count("distributed:count]") <= 2 * (11 + 2)  # in each step: one a group, and one a rank
    assert result.output.count("Task.run]") == 44 and result.output.count("[slow start]") < 20
    alone = launch("grpo.py", **small | dict(run_dir=tmp_path / "alone")).succeeded()
    assert result.series("train/reward") == alone.series("train/reward")
