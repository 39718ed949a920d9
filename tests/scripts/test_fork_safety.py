"""Small edits to a script, as a researcher would make them. Each works, or stops the run and says why."""

import csv
import json
import re

import oracle
import pytest
import tiny
import torch
from launching import ROOT, launch
from test_fit import WIDE
from test_resume import RUN, STEP, assert_same_run, weights

SCRIPTS = ["sft.py", "dpo.py", "reward.py", "grpo.py"]
IMPORT_FREE = "from common.flags import ", "from common.flags import Free, "
CONSTANT = ["tests/reward_functions.py:constant"]
ADAM = "adamw(parameters, args.lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=args.weight_decay, fused=True)"
BEGIN = "    run.begin(policy, optimizers, costliest_pack(policy, data, order, workload(args)))\n"


@pytest.fixture
def edit(tmp_path):
    def write(script, *replacements):
        text = (ROOT / script).read_text()
        for old, new in zip(replacements[::2], replacements[1::2], strict=True):
            assert old in text, old
            text = text.replace(old, new)
        (tmp_path / "mine.py").write_text(text)
        return tmp_path / "mine.py"

    return write


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_parameter_group_follows_the_schedule(flags, edit, script):
    groups = '[{"params": parameters[:3]}, {"params": parameters[3:], "lr": 10 * args.lr}]'
    show = "print('rates', [group['lr'] for group in optimizer.param_groups], flush=True); optimizer.step()"
    mine = edit(script, "adamw(parameters", f"adamw({groups}", "optimizer.step()", show)
    result = launch(mine, **flags(script, lr_schedule="linear", warmup_steps=2, max_steps=4)).succeeded()
    rates = [json.loads(found) for found in re.findall(r"rates (\[.*\])", result.output)]
    assert rates == [pytest.approx([rate, 10 * rate]) for rate in (5e-4, 1e-3, 1e-3, 5e-4)]
    assert result.series("train/lr") == [first for first, _ in rates]


def test_an_optimizer_of_tensors_outside_the_model_is_saved_with_them(flags, edit, tmp_path):
    mine = edit(
        "reward.py",
        BEGIN,
        f"    optimizers += [torch.optim.Adam([scale], 0.1)]\n{BEGIN}",
        "def reward_loss(",
        "scale = torch.ones(1, requires_grad=True)\n\n\ndef reward_loss(",
        "reward_loss(score, margin[",
        "reward_loss(scale * score, margin[",
    )
    options = flags("reward.py", **RUN)
    launch(mine, hooks=[("signal_at", STEP, 4)], **options)
    unbroken = launch(mine, **options | dict(run_dir=tmp_path / "unbroken")).succeeded()
    assert_same_run(launch(mine, **options).succeeded(), unbroken)


@pytest.mark.parametrize(
    ("script", "replacements", "phrase"),
    [
        ("reward.py", (ADAM, ADAM.replace("parameters", "parameters[1:]")), "embed_tokens.weight is in none"),
        ("reward.py", (BEGIN, f"{BEGIN}    optimizers = [torch.optim.SGD(policy.parameters())]\n"), "SGD takes steps"),
        ("reward.py", (BEGIN, ""), "Call `run.begin` before"),
        ("reward.py", ("    self_check(model)\n", ""), "then self_check"),
        ("reward.py", ("    load_weights(model, args.seed, args.cpu_offload)\n", ""), "Call load_weights"),
        ("reward.py", ("        run.log(step, metrics)", "        run.save(step)"), "before it is logged"),
        ("dpo.py", (BEGIN, f"{BEGIN}    reference_logps(policy, data.eval, [])\n"), "before `run.begin`"),
        ("dpo.py", ('{"train/grad_norm":', '{"train/norm":'), "logs no train/grad_norm"),
        ("grpo.py", ('summaries.of_groups, "train")', 'summaries.of_groups, "mine")'), "logs no train/truncated"),
        ("sft.py", (BEGIN, f"{BEGIN}    run.state['seen'] = set()\n"), "run.state['seen'] is a set"),
    ],
)
def test_a_slip_stops_the_run(flags, edit, script, replacements, phrase):
    launch(edit(script, *replacements), **flags(script)).failed_with(phrase)


def test_a_renamed_metric_is_missed_by_its_guard(flags, edit):
    options = flags("grpo.py", reward=CONSTANT, max_stalled_steps=2)
    renamed = "run.log(step, {name.replace('flat_groups', 'ties'): value for name, value in metrics.items()})"
    launch(edit("grpo.py", "run.log(step, metrics)", renamed), **options).failed_with("flat_groups")


def test_one_more_logged_value_is_one_line(flags, edit):
    line = "        results.add(responses, loss=loss, tokens=pack.lengths)\n"
    more = "two=pack.sum(torch.full_like(entropy, 2)), three=torch.full_like(loss, 3), "
    more += "ones=pack.sum(entropy > 0) / pack.lengths"
    mine = edit("grpo.py", line, f"{line}        results.add(responses, {more})\n")
    result = launch(mine, ranks=2, **flags("grpo.py")).succeeded()
    assert [result.series(f"train/{name}") for name in ("two", "three", "ones")] == [[2] * 3, [3] * 3, [1] * 3]


@pytest.mark.parametrize("script", ["dpo.py", "grpo.py"])
@pytest.mark.slow
def test_a_forks_choice_not_to_reshard_stays(flags, edit, tmp_path, script):
    """Between a forward and its backward pass, a block that does not reshard still has its whole weights."""
    show = "print('held as', type(next(policy.blocks[0].parameters())).__name__, flush=True); (loss.sum() *"
    for reshards, kind in (("False", "Parameter"), ("True", "DTensor")):
        mine = edit(script, "(loss.sum() *", show, 'forward": True', f'forward": {reshards}')
        options = flags(script, run_dir=tmp_path / reshards, eval_size=2, eval_every=1)
        result = launch(mine, ranks=2, env={"PLAINTUNE_DISABLE": "gathered"}, **options).succeeded()
        assert set(re.findall(r"held as (Parameter|DTensor)", result.output)) == {kind}


def test_an_entropy_bonus_reaches_flat_groups_once_the_script_says_so(flags, edit):
    mine = edit(
        "grpo.py",
        "pack.sum(token_loss)",
        "pack.sum(token_loss - 0.1 * entropy)",
        "        return True\n",
        "        return False\n",
    )
    result = launch(
        mine, hooks=[("fixed_completions",)], **flags("grpo.py", reward=CONSTANT, max_stalled_steps=2)
    ).succeeded()
    assert result.series("train/skipped") == [0] * 3 and min(result.series("train/grad_norm")) > 0


def test_a_free_flag_may_change_on_resume_and_names_no_directory(flags, edit, tmp_path):
    mine = edit("reward.py", "    # Optimisation\n", "    note: Free[str] = ''\n", *IMPORT_FREE)
    options = flags("reward.py", run_dir=None, save_every=1)
    launch(mine, cwd=tmp_path, hooks=[("signal_at", STEP, 2)], note="a", **options)
    assert "resuming after step 1" in launch(mine, cwd=tmp_path, note="b", **options).succeeded().output


def test_a_change_in_another_column_is_refused_on_resume(flags):
    options = flags("reward.py", save_every=1)
    launch("reward.py", hooks=[("signal_at", STEP, 2)], **options)
    tiny.write_rows(options["run_dir"].with_name("rows.jsonl"), [row | {"flat": True} for row in flags.rows])
    launch("reward.py", **options).failed_with("other columns: the content has changed")


@pytest.mark.slow
def test_the_report_gives_a_run_from_before_a_flag_its_default(flags, edit, tmp_path):
    launch(edit("reward.py"), **flags("reward.py", run_dir=tmp_path / "runs/old")).succeeded()
    mine = edit("reward.py", "    # Optimisation\n", "    novel: float = 0.5\n    note: Free[str] = ''\n", *IMPORT_FREE)
    launch(mine, **flags("reward.py", run_dir=tmp_path / "runs/new", seed=1, note="a")).succeeded()
    launch("sweeps.report", tmp_path / "runs").succeeded()
    header, *rows = csv.reader((tmp_path / "runs/report.csv").read_text().splitlines())
    assert header[:3] == ["rank", "code version", "train/loss"] and len(rows) == 2  # parted by their code alone


@pytest.mark.slow
def test_fit_goes_by_the_workload_and_the_optimizers_not_by_flag_names(flags, edit, family):
    def estimate(script, **changes):
        options = dict(model=family("Llama", **WIDE), devices=1, max_length=256, pack_tokens=512) | changes
        output = launch("sweeps.fit", script, **options).succeeded().output
        return {name: float(size) for name, size in re.findall(r"(\w+) +([\d.]+) GiB", output) if name != "memory"}

    renamed = edit("grpo.py", "group_size", "fanout", "kl_coef", "leash")
    usual = estimate("grpo.py", max_new_tokens=64, kl_coef=0.1)
    assert estimate(renamed, max_new_tokens=64, leash=0.1) == usual and usual["reference"] and usual["sampler"]
    mine = edit("dpo.py", "    # Optimisation\n", "    group_size: int = 4\n", ADAM, "torch.optim.SGD(parameters)")
    assert estimate(mine)["sampler"] == estimate(mine)["optimizer"] == 0 < usual["optimizer"]


@pytest.mark.parametrize(("script", "decay"), [("dpo.py", None), *((script, 0.5) for script in SCRIPTS)])
def test_weight_decay(flags, llama, script, decay):
    """One step of AdamW moves a weight by its decay, and by the rate against its gradient's sign."""
    options = flags(script, weight_decay=decay, max_steps=1, max_grad_norm=0, lr=1e-2)
    result = launch(script, hooks=[("record_gradients",)], **options).succeeded()
    trained, start = weights(result), oracle.load(llama).state_dict()
    for name, gradient in result.gradients[0].items():
        if name != "score.weight":
            expected = start[name] * (1 - 1e-2 * (decay or 0)) - 1e-2 * gradient / (gradient.abs() + 1e-8)
            torch.testing.assert_close(trained[name], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("keep", "kept"), [(None, [3, 4]), (1, [4]), (3, [2, 3, 4])])
def test_keep_checkpoints(flags, keep, kept):
    result = launch("dpo.py", **flags("dpo.py", save_every=1, max_steps=4, keep_checkpoints=keep)).succeeded()
    assert sorted(path.name for path in (result.dir / "checkpoints").iterdir()) == [f"step-{step}" for step in kept]


LAST_IN_THE_LOOP = "results.add(pairs, chosen_reward=chosen, rejected_reward=rejected)"


@pytest.mark.parametrize(
    ("new", "phrase"),
    [
        (f"{LAST_IN_THE_LOOP}; policy.optimizers[0].step()", "took a step inside a loop"),
        (f"{LAST_IN_THE_LOOP}; break", "without the backward pass of the last pack"),
    ],
)
def test_a_loop_that_does_not_accumulate_must_not_say_so(flags, edit, new, phrase):
    options = flags("dpo.py", shard_size=1, pack_tokens=8)
    mine = edit("dpo.py", LAST_IN_THE_LOOP, new, "    optimizers = build", "    policy.optimizers = optimizers = build")
    launch(mine, ranks=2, **options).failed_with(phrase, "Leave `accumulate` out")


@pytest.mark.parametrize("changes", [dict(shard_size=1), dict(cpu_offload=True)], ids=str)
@pytest.mark.slow
def test_two_loops_add_up_in_one_update(flags, edit, tmp_path, changes):
    once = "        results = forward_backward(policy, data.train, rows, train_ref, args)\n"
    options = flags("dpo.py", pack_tokens=8, max_steps=1, **changes)
    (single,) = launch("dpo.py", **options | dict(shard_size=None)).succeeded().series("train/grad_norm")
    twice = launch(edit("dpo.py", once, 2 * once), ranks=2, **options | dict(run_dir=tmp_path / "twice")).succeeded()
    assert twice.series("train/grad_norm") == [pytest.approx(2 * single, rel=1e-4)]
