"""Each guard is tripped by a real cause, through the command line. Healthy runs trip none."""

import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from launching import finish, launch, torchrun
from safetensors.torch import load_file, save_file

SCRIPTS = ["dpo.py", "reward.py", "grpo.py"]
FUNCTIONS = "tests/reward_functions.py"
LOADS = [("count_calls", "common.model.weights.load:load_weights")]


def edited(folder, tmp_path, edit):
    path = Path(shutil.copytree(folder, tmp_path / "edited")) / "model.safetensors"
    tensors = load_file(path)
    edit(tensors)
    save_file(tensors, path)
    return path.parent


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_nan_weight(flags, llama, tmp_path, script):
    model = edited(
        llama, tmp_path, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][-1, 3].fill_(torch.nan)
    )
    launch(script, ranks=2, **flags(script, model=model)).failed_with("non-finite weights", "layers.1.mlp.up_proj")


@pytest.mark.parametrize("script", [*SCRIPTS, "sft.py"])
def test_a_diverging_run_stops_before_the_update_and_keeps_its_checkpoint(flags, script):
    options = flags(script, lr=1e30, save_every=1, **(dict(max_sampler_gap=0) if script == "grpo.py" else {}))
    result = launch(script, ranks=2, **options).failed_with(
        "Step 2", "non-finite", "rows.jsonl line", "gradient: model."
    )
    assert [path.name for path in (result.dir / "checkpoints").iterdir()] == ["step-1"]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(("steps", "stops_at"), [(30, "Step 10"), (3, "Step 3")])
def test_weights_that_do_not_move(flags, script, steps, stops_at):
    options = flags(script, lr=1e-30, max_steps=steps, batch_size=11, lora_rank=2 * (steps == 3))  # LoRA starts at 0
    launch(script, **options).failed_with(stops_at, "have not changed", "--lr")


@pytest.mark.parametrize("script", SCRIPTS[:2])
def test_identical_pairs(flags, tmp_path, script):
    data = tiny.write_rows(tmp_path / "same.jsonl", [row | {"rejected": row["chosen"]} for row in flags.rows])
    launch(script, **flags(script, data=data)).failed_with("No usable rows", "dropped 11: identical")


@pytest.mark.parametrize(
    ("script", "changes", "phrase"),
    [
        *((script, dict(max_length=8), "Raise --max-length") for script in SCRIPTS),
        *((script, dict(lr=0), "learning rate would be 0") for script in SCRIPTS),
        ("sft.py", dict(max_length=8), "Raise --max-length"),
        ("dpo.py", dict(max_steps=0), "zero steps"),
        ("dpo.py", dict(batch_size=0), "--batch-size is 0"),
        ("dpo.py", dict(beta="nan"), "--beta is nan"),
        ("dpo.py", dict(loss="ipo", label_smoothing=0.1), "needs --loss sigmoid"),
        ("dpo.py", dict(average_logps="maybe"), "is on or off"),
        ("dpo.py", dict(shard_size=3), "does not divide"),
        ("dpo.py", dict(template_args="{"), "not a JSON object"),
        ("reward.py", dict(max_length=513), "past the context"),
        ("reward.py", dict(model="no/such/folder"), "is not a folder here"),
        ("reward.py", dict(data="missing.jsonl"), "does not exist"),
        ("reward.py", dict(eval_size=11), "leaves none"),
        ("reward.py", dict(eval_size=2, eval_data="demo"), "cannot go with"),
        ("reward.py", dict(run_dir="/dev/null/run"), "Cannot write"),
        ("grpo.py", dict(group_size=1), "2 or more"),
        ("grpo.py", dict(reward_weights=[1, 2]), "one finite number for each"),
        ("grpo.py", dict(sampler_tokens=5), "cannot hold one sequence"),
    ],
)
def test_bad_flags_stop_before_weights_load(flags, script, changes, phrase):
    assert "[called" not in launch(script, hooks=LOADS, **flags(script, **changes)).failed_with(phrase).output


@pytest.mark.slow
def test_a_gated_model(flags):
    import http.server
    import threading

    class Gated(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.MonkeyPatch.context() as patch:  # a new interpreter, because the Hub client reads this on import
            patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
            result = finish(
                torchrun("--standalone", "--nproc_per_node=2", "dpo.py", **flags("dpo.py", model="owner/gated"))
            )
        server.shutdown()
    assert result.codes == [1] and result.output.count("is gated. Accept its terms") == 1


def test_a_reference_that_is_not_the_policy(flags, tmp_path):
    script = Path("dpo.py").read_text().replace("ref_logps[rows]", "(ref_logps[rows] + torch.tensor([0.5, 0]))")
    (tmp_path / "shifted.py").write_text(script)
    launch(tmp_path / "shifted.py", **flags("dpo.py")).failed_with("Step 1", "ln 2")


def test_only_flat_groups_warn_and_then_stop(flags):
    options = flags("grpo.py", reward=[f"{FUNCTIONS}:constant"], max_stalled_steps=5, max_steps=9)
    launch("grpo.py", **options).failed_with("warning: Step 1", "error: Step 5: for 5 steps, every group")


def test_only_cut_off_completions_warn_and_then_stop(flags):
    options = flags("grpo.py", max_new_tokens=1, max_stalled_steps=5, max_steps=9, batch_size=2)
    launch("grpo.py", **options).failed_with("warning: Step 1", "every completion has been cut off")


def test_a_run_that_trained_no_token_writes_no_model(flags):
    launch("grpo.py", **flags("grpo.py", reward=[f"{FUNCTIONS}:constant"], weight_decay=0.1)).failed_with(
        "no token was trained"
    )


@pytest.mark.parametrize(
    ("calls", "phrase"),
    [("publish|release", "sampler's and the trainer's log-probs differ"), ("publish", "The sampler has no weights")],
)
def test_a_fork_that_forgets_to_refresh_the_sampler(flags, tmp_path, calls, phrase):
    (tmp_path / "stale.py").write_text(re.sub(rf" {{8}}\w+\.({calls})\(.*\n", "", Path("grpo.py").read_text()))
    launch(tmp_path / "stale.py", **flags("grpo.py", lr=0.2)).failed_with(phrase)


@pytest.mark.parametrize(
    ("script", "target", "number", "phrases"),
    [
        (
            "dpo.py",
            "common.model.layers.head:Head.logprobs",
            3,
            ["during the reference pass, on a pack of", "1. --pack-tokens"],
        ),
        (
            "dpo.py",
            "common.model.layers.head:Head.logprobs",
            8,
            ["during step 2, on a pack of", "2. --activation-checkpointing"],
        ),
        ("grpo.py", "common.rollouts.sampling.builtin.forward:draw", 9, ["during sampling", "1. --sampler-tokens"]),
    ],
)
def test_out_of_memory(flags, script, target, number, phrases):
    launch(script, hooks=[("exhaust_memory_at", target, number)], **flags(script)).failed_with(
        "Out of memory", *phrases
    )


def test_out_of_memory_with_gathered_weights_names_their_switch_first(flags):
    hooks = [("exhaust_memory_at", "torch.nn.functional:logsigmoid", 1)]
    launch("dpo.py", hooks=hooks, **flags("dpo.py", precision="bf16")).failed_with("1. PLAINTUNE_DISABLE=gathered")


def test_weights_stay_gathered_only_where_there_is_room(flags, tmp_path):
    options = flags("reward.py", precision="bf16", pack_tokens=40)
    roomy = launch("reward.py", **options).succeeded()
    tight = launch("reward.py", hooks=[("device_memory", 2**27)], **options | dict(run_dir=tmp_path / "tight"))
    assert roomy.config["kernels"]["weights"] and not tight.succeeded().config["kernels"]["weights"]
    assert roomy.series("train/grad_norm") == tight.series("train/grad_norm")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_tiny_rate_under_a_long_warm_up_is_healthy(flags, script):
    result = launch(script, **flags(script, lr=1e-7, warmup_steps=1000, max_steps=12)).succeeded()
    assert "warm-up (1000 steps) is longer than the run" in result.output


def test_a_loss_that_truly_reaches_zero_is_healthy(flags):
    result = launch("dpo.py", **flags("dpo.py", loss="hinge", beta=1, lr=1e-3, max_steps=24, batch_size=11)).succeeded()
    assert result.series("train/loss")[-12:] == result.series("train/grad_norm")[-12:] == [0] * 12


def test_sparse_rewards_are_healthy(flags):
    options = flags("grpo.py", reward=[f"{FUNCTIONS}:sparse"], batch_size=1, max_steps=30, max_new_tokens=3)
    flat = launch("grpo.py", **options).succeeded().series("train/flat_groups")
    assert 20 < sum(flat) < 30


def test_a_solved_task_is_healthy():
    from common.run.watches import StallWatch

    watch = StallWatch(10, flat="flat", truncated="cut", reward="reward")
    for step in range(99):
        watch.see({"reward": min(1, step / 5), "flat": int(step >= 5)})
        watch.judge(step)
    assert watch.state["streaks"]["flat"] == 94


@pytest.mark.parametrize("eval_size", [0, 2])
def test_a_run_that_diverges_in_its_last_update(flags, eval_size):
    launch("dpo.py", **flags("dpo.py", lr=1e30, max_steps=1, eval_size=eval_size)).failed_with("Step 1", "diverged")
