import json
import math

import oracle
import pytest
import tiny
import torch
from cases import exhaustive
from launching import finish, launch, torchrun
from safetensors.torch import load_file
from transformers import AutoTokenizer

GRADIENTS = [("record_gradients",)]


def expected(options, rows):
    policy, ref = oracle.load(options["model"]), oracle.load(options.get("ref_model", options["model"]))
    return oracle.dpo(policy, ref, AutoTokenizer.from_pretrained(options["model"]), rows, **options), policy


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, dict(pack_tokens=16)),
        (1, dict(label_smoothing=0.2, sft_weight=0.3)),
        (1, dict(loss="ipo", average_logps=True, sft_weight=0.1, beta=0.5, pack_tokens=128)),
        (2, dict(loss="hinge", batch_size=5, pack_tokens=100)),
        (3, dict(batch_size=2)),
        (3, dict(batch_size=7, pack_tokens=64)),
        (2, dict(activation_checkpointing=True, optimizer_offload=True)),
        (2, dict(cpu_offload=True)),
    ],
)
def test_losses_and_gradients_match_the_oracle(flags, ranks, changes):
    options = flags("dpo.py", **changes)  # the model has tied embeddings and attention dropout
    result = launch("dpo.py", ranks=ranks, hooks=GRADIENTS, **options).succeeded()
    oracle.assert_matches(result, expected(options, flags.rows)[0])
    assert result.config["kernels"]["layout"] == "shared-prefix packs"


@pytest.mark.parametrize("switch", ["prefix", "packing", "head", "kernels"])
def test_no_speed_up_changes_the_objective(flags, switch):
    options = flags("dpo.py", max_steps=2)
    result = launch("dpo.py", hooks=GRADIENTS, env={"PLAINTUNE_DISABLE": switch}, **options).succeeded()
    oracle.assert_matches(result, expected(options, flags.rows)[0])
    key, value = {
        "prefix": ("layout", "packs"),
        "packing": ("layout", "per-sequence"),
        "head": ("head", "whole logits"),
        "kernels": ("fused", []),
    }[switch]
    assert result.config["kernels"][key] == value


def test_another_reference_model(flags, family):
    options = flags("dpo.py", ref_model=family("Mistral"))
    result = launch("dpo.py", hooks=GRADIENTS, **options).succeeded()
    oracle.assert_matches(result, expected(options, flags.rows)[0])


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_first_loss_is_ln_2_in_bf16_and_the_export_is_bf16(flags, ranks):
    result = launch("dpo.py", ranks=ranks, **flags("dpo.py", precision="bf16", pack_tokens=100)).succeeded()
    assert result.series("train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert "warning" not in result.output
    assert {t.dtype for t in load_file(result.dir / "model/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluation_scores_each_row_once(flags, tmp_path, llama, ranks):
    held_out = tiny.pairs(7, seed=1)
    options = flags(
        "dpo.py", eval_size=None, eval_data=tiny.write_rows(tmp_path / "eval.jsonl", held_out), eval_every=2
    )
    result = launch("dpo.py", ranks=ranks, **options).succeeded()
    assert [record["step"] for record in result.metrics if "eval/loss" in record] == [0, 2, 3]
    assert result.series("eval/count") == [7, 7, 7]
    assert result.series("eval/accuracy")[0] == 0.5  # all ties

    policy, ref, tokenizer = oracle.load(result.dir / "model"), oracle.load(llama), AutoTokenizer.from_pretrained(llama)
    sequences = [
        oracle.encode(tokenizer, row["prompt"], row[side]) for row in held_out for side in ("chosen", "rejected")
    ]
    rewards = torch.stack(
        [0.1 * (oracle.token_logps(policy, *ids) - oracle.token_logps(ref, *ids)).sum() for ids in sequences]
    )
    margins, last = (rewards[0::2] - rewards[1::2]).detach(), result.metrics[-1]
    assert last["eval/margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert last["eval/accuracy"] == pytest.approx((margins > 0).double().mean().item())
    assert last["eval/accuracy_low"] < last["eval/accuracy"] <= last["eval/accuracy_high"]


@pytest.mark.slow
def test_a_sweep_pays_for_the_reference_once_and_the_cache_changes_nothing(flags, tmp_path, family):
    def run(name, **changes):
        options = flags("dpo.py", run_dir=tmp_path / name, precision="bf16", max_steps=2, **changes)
        result = launch("dpo.py", hooks=[("count_calls", "common.model.reference:_write")], **options).succeeded()
        return result.output.count("[called"), result.series("train/loss")

    computed, cold = run("cold")
    assert computed == 2  # only the batches that the run uses
    assert run("warm") == (0, cold)
    assert run("beta", beta=0.3, lr=1e-4)[0] == 0
    assert run("packs", pack_tokens=64)[0] == 2
    assert run("weights", model=family("Llama", seed=1))[0] == 2


def test_the_run_directory_and_what_the_user_sees(flags, tmp_path):
    secret = "0123456789abcdef0123456789abcdef01234567"
    options = flags("dpo.py", eval_size=2, wandb_project="test", save_every=2, run_dir=None)
    result = launch(
        "dpo.py", "--average_logps=False", cwd=tmp_path, env={"WANDB_API_KEY": secret, "HF_TOKEN": secret}, **options
    )
    (result.dir,) = (tmp_path / "runs").iterdir()
    result.succeeded()
    visible = {path.name for path in result.dir.iterdir() if not path.name.startswith(".")}
    assert visible == {
        "config.json",
        "dpo.py",
        "chat_template.jinja",
        "data_report.json",
        "evaluation.json",
        "metrics.jsonl",
        "checkpoints",
        "model",
        "wandb",
    }
    assert (result.config["format"], result.config["batch_size"], result.config["average_logps"]) == (1, 4, False)
    report = json.loads((result.dir / "data_report.json").read_text())
    assert (report["train"]["rows"], report["train"]["kept"], report["eval"]["kept"]) == (9, 9, 2)
    assert result.series("train/samples") == [4, 8, 9]
    assert all(phrase in result.output for phrase in ("9 of 9 rows kept", ">>>", "cpu flash", "tokens/s", "3 steps"))
    (log,) = result.dir.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in log.read_bytes()
    assert not [path for path in result.dir.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.slow
@exhaustive
def test_two_nodes_of_two_ranks_match_the_oracle(flags):
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = flags("dpo.py", shard_size=2, batch_size=5, save_every=2)
    shared = "--nnodes=2", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"
    agents = [torchrun(*shared, f"--node_rank={node}", "dpo.py", **options) for node in (0, 1)]
    result, _ = [finish(agent, options["run_dir"]).succeeded() for agent in agents]
    (losses, gradients), policy = expected(options, flags.rows)
    assert result.series("train/loss") == pytest.approx(losses, rel=1e-4)
    norms = [torch.nn.utils.get_total_norm(list(step.values())).item() for step in gradients]
    assert result.series("train/grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(oracle.load(result.dir / "model").state_dict(), policy.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, rates):
    import dpo
    import grpo
    import reward

    for script in (dpo, reward, grpo):
        args = script.Args("model", lr=1.0, warmup_steps=2, lr_schedule=schedule)
        assert [script.learning_rate(step, 6, args) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)
