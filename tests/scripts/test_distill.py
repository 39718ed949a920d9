"""distill.py against plain transformers with whole logits."""

import csv
import json
import re
import shutil

import oracle
import players
import pytest
import tiny
import torch
from cases import each_once, exhaustive
from launching import launch
from safetensors.torch import load_file, save_file
from standin import Standin
from test_episodes import HERE, LOADS
from test_grpo import lines
from test_resume import RUN, STEP, assert_same_run
from test_sft import chats
from transformers import AutoTokenizer

from common.kernels import reference
from common.model.layers import divergence
from common.model.layers.divergence import Logits, divergences
from common.model.layers.head import Head

GRADIENTS, FIXED = ("record_gradients",), ("fixed_completions",)


def plain_divergence(student, teacher, /, divergence="reverse", temperature=1.0, jsd_beta=0.5, **_):
    size = min(student.shape[-1], teacher.shape[-1])
    p, q = ((logits[..., :size].double() / temperature).softmax(-1) for logits in (student, teacher))

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    mixture = (1 - jsd_beta) * p + jsd_beta * q
    jsd = jsd_beta * kl(q, mixture) + (1 - jsd_beta) * kl(p, mixture)
    return {"reverse": kl(p, q), "forward": kl(q, p), "jsd": jsd}[divergence]


def expected(options, rows, student=None, teacher=None, tokenizer=None):
    """`rows` have a hint, if the teacher is to see one."""
    student = student or oracle.load(options["model"])
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(options["model"])
    teacher = teacher or oracle.load(options.get("teacher", options["model"]))

    def sequences(row, step):
        if "messages" in rows[row]:
            turns = rows[row]["messages"]
            ends = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
            openings = [
                tokenizer.apply_chat_template(turns[:at], add_generation_prompt=True)["input_ids"] for at in ends
            ]
            wholes = [tokenizer.apply_chat_template(turns[: at + 1])["input_ids"] for at in ends]
            return [(opening, whole[len(opening) :]) for opening, whole in zip(openings, wholes, strict=True)]
        if options.get("off_policy"):
            return [oracle.encode(tokenizer, rows[row]["prompt"], rows[row]["chosen"])]
        prompt = oracle.prompt_ids(tokenizer, rows[row]["prompt"])
        return [(prompt, oracle.fixed_completion((0, step, row, n), 12)) for n in range(options["group_size"])]

    def logits(model, prompt, response):
        ids = torch.tensor([prompt + response]).clamp(max=model.config.get_text_config().vocab_size - 1)
        return model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]

    def batch_loss(batch, step, _):
        terms = []
        for row in batch:
            for prompt, response in sequences(row, step):
                shown = prompt
                if hint := rows[row].get("hint"):
                    at = len(tokenizer("<s><|turn|>user\n", add_special_tokens=False)["input_ids"])
                    shown = prompt[:at] + tokenizer(f"{hint}\n\n", add_special_tokens=False)["input_ids"] + prompt[at:]
                theirs = logits(teacher, shown, response).detach()
                terms.append(plain_divergence(logits(student, prompt, response), theirs, **options))
        return torch.cat(terms).mean()

    return oracle.train(student, rows, batch_loss, **options)


def hinted(flags, tmp_path):
    rows = [
        row | {"hint": "" if n == 4 else f"The answer is {row['chosen']}".strip()} for n, row in enumerate(flags.rows)
    ]
    return rows, dict(data=tiny.write_rows(tmp_path / "hinted.jsonl", rows), teacher_context="hint")


@pytest.mark.parametrize(("kind", "ranks"), each_once(["reverse", "forward", "jsd"], [1, 3]))
def test_each_divergence_from_a_wider_teacher_with_a_padded_vocabulary(flags, kind, ranks):
    options = flags("distill.py", divergence=kind, temperature=0.8, pack_tokens=60, max_steps=2)
    options |= dict(jsd_beta=0.3) if kind == "jsd" else {}
    result = launch("distill.py", ranks=ranks, hooks=[GRADIENTS, FIXED], **options).succeeded()
    oracle.assert_matches(result, wanted := expected(options, flags.rows))
    norms = [torch.nn.utils.get_total_norm(list(each.values())).item() for each in wanted[1]]
    assert result.series("train/grad_norm") == pytest.approx(norms, rel=1e-4)
    assert result.series("train/loss") == pytest.approx(wanted[0], rel=1e-4) and "warning" not in result.output
    assert max(result.series("train/sampler_gap")) < 1e-5


@pytest.mark.parametrize(
    ("student", "teacher", "ranks", "changes"),
    [
        ("Gemma 2", "Cohere", 1, {}),  # a softcap, and a logit scale
        ("Granite", "Gemma 2", 2, dict(context_parallel=2, activation_checkpointing=True)),
        ("Llama", "BLOOM", 2, dict(shard_size=1)),  # which cannot be packed
        ("GPT-2", "Qwen3-MoE", 2, dict(expert_parallel=2, cpu_offload=True)),
    ],
)
@pytest.mark.slow
def test_other_families_and_layouts_off_policy_with_a_context(
    flags, family, tmp_path, student, teacher, ranks, changes
):
    rows, shown = hinted(flags, tmp_path)
    models = dict(model=family(student, vocab_size=tiny.VOCAB + 6), teacher=family(teacher, seed=1))
    options = flags("distill.py", off_policy=True, columns=["response=chosen"], divergence="jsd", max_steps=2)
    options |= models | shown | changes
    result = launch("distill.py", ranks=ranks, hooks=[GRADIENTS], **options).succeeded()
    oracle.assert_matches(result, expected(options, rows))
    assert '1 of 11 training rows have no "hint"' in result.output


@pytest.mark.parametrize("disable", ["", "head"])
def test_off_policy_trains_every_assistant_turn(flags, tmp_path, disable):
    rows = [{"messages": turns} for turns in chats(11)]
    options = flags("distill.py", off_policy=True, data=tiny.write_rows(tmp_path / "chats.jsonl", rows), max_steps=2)
    result = launch("distill.py", ranks=2, hooks=[GRADIENTS], env={"PLAINTUNE_DISABLE": disable}, **options).succeeded()
    oracle.assert_matches(result, expected(options, rows))


@pytest.mark.slow
def test_the_starting_model_teaches_with_a_context_and_under_lora_is_loaded_once(flags, tmp_path):
    rows, shown = hinted(flags, tmp_path)
    options = flags("distill.py", teacher=None, max_steps=2, lr=1e-2, **shown)
    whole = launch("distill.py", ranks=2, hooks=[GRADIENTS, FIXED], **options).succeeded()
    oracle.assert_matches(whole, wanted := expected(options, rows))
    assert "The answer is" not in (whole.dir / "rollouts.jsonl").read_text()

    loads = ("count_calls", "common.model.selfcheck:self_check")
    options |= dict(lora_rank=4, eval_size=2, batch_size=9, shard_size=1, pack_tokens=80)
    adapted = launch(
        "distill.py", ranks=2, hooks=[FIXED, loads], **options | dict(run_dir=tmp_path / "lora")
    ).succeeded()
    copied = options | dict(run_dir=tmp_path / "copy", teacher=shutil.copytree(options["model"], tmp_path / "teacher"))
    assert adapted.output.count("self_check]") == 2 and wanted[0][0] > 0
    assert_same_run(adapted, launch("distill.py", ranks=2, hooks=[FIXED], **copied).succeeded(), 1e-5)


def test_the_teachers_packs_keep_to_the_budget_and_the_memory_check_has_the_largest(flags, tmp_path):
    data = tiny.write_rows(tmp_path / "long.jsonl", [row | {"hint": "the cat " * 40} for row in flags.rows])
    show = ("plant", "common.model.teacher:Teacher._predict", "print(f'[{given[1].tokens} tokens]', flush=True)")
    options = flags("distill.py", data=data, teacher_context="hint", pack_tokens=400, batch_size=8, max_steps=1)
    output = launch("distill.py", hooks=[show], **options).succeeded().output
    checked, *real = map(int, re.findall(r"\[(\d+) tokens\]", output))
    assert len(real) > 2 and max(real) <= 400 <= checked


@pytest.mark.parametrize("teacher", ["none", "a copy"])
def test_a_model_that_teaches_itself_has_a_loss_of_0_and_is_refused(flags, llama, tmp_path, teacher):
    same = None if teacher == "none" else shutil.copytree(llama, tmp_path / "copy")
    result = launch("distill.py", hooks=[LOADS], **flags("distill.py", teacher=same))
    assert "[called" not in result.failed_with("nothing to learn", "--teacher-context").output
    result = launch("distill.py", **flags("distill.py", teacher=same, eval_only=True, eval_size=3)).succeeded()
    assert result.series("eval/loss") == [0]


def with_changed(folder, copy, name, change):
    path = shutil.copytree(folder, copy) / name
    path.write_text(change(path.read_text()))
    return copy


def test_a_teacher_with_other_ids_is_refused_with_the_first_token_that_differs(flags, tmp_path):
    def swap(text):
        content = json.loads(text)
        vocabulary = content["model"]["vocab"]
        vocabulary["a"], vocabulary["z"] = vocabulary["z"], vocabulary["a"]
        return json.dumps(content)

    def without_merges(text):
        return json.dumps((content := json.loads(text)) | {"model": content["model"] | {"merges": []}})

    usual = flags("distill.py")["teacher"]
    for change, phrase in (
        (swap, "is 'a' to the student, and 'z' to the teacher"),
        (without_merges, "the student reads"),
    ):
        teacher = with_changed(usual, tmp_path / change.__name__, "tokenizer.json", change)
        result = launch("distill.py", hooks=[LOADS], **flags("distill.py", teacher=teacher))
        assert "[called" not in result.failed_with("another tokenizer", phrase).output


def test_another_template_is_reported_and_another_end_of_turn_is_refused(flags, tmp_path):
    teacher = with_changed(
        flags("distill.py")["teacher"], tmp_path / "other", "chat_template.jinja", lambda text: f"Today: {text}"
    )
    options = flags("distill.py", teacher=teacher, dry_run=True)
    assert "another chat template: it expects 'Today: " in launch("distill.py", **options).succeeded().output
    (template := teacher / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ eos_token }}", "<|turn|>"))
    launch("distill.py", **options).failed_with("ends a turn with '<|turn|>'", f"--chat-template {template}")
    launch("distill.py", chat_template=template, **options).succeeded()


def test_a_teacher_may_have_further_tokens_which_it_does_not_teach(flags, tmp_path):
    teacher = shutil.copytree(flags("distill.py")["teacher"], tmp_path / "more")
    tiny.tokenizer(special=["<think>", "</think>"]).save_pretrained(teacher)
    options, losses = flags("distill.py", teacher=teacher, off_policy=True, eval_only=True, eval_size=3), []
    for factor in (1, 50):
        weights = load_file(teacher / "model.safetensors")
        weights["lm_head.weight"][len(tiny.tokenizer()) :] *= factor
        save_file(weights, teacher / "model.safetensors")
        losses += launch("distill.py", **options | dict(run_dir=tmp_path / str(factor))).succeeded().series("eval/loss")
    assert losses[0] == losses[1] > 0


def test_a_dry_run_shows_both_prompts_and_only_the_teachers_has_its_column(flags, tmp_path):
    data = tiny.write_rows(tmp_path / "hints", [{"instruction": "the cat", "input": "PRIVATE"}])
    output = (
        launch("distill.py", **flags("distill.py", data=data, teacher_context="input", dry_run=True)).succeeded().output
    )
    students, _, teachers = output.partition("the teacher's prompt")
    assert "PRIVATE" not in students and r"user\nPRIVATE\n\nthe cat</s>" in teachers


def test_an_evaluation_has_the_memory_that_the_sampler_lends(flags):
    hooks = [
        ("count_calls", f"common.{name}")
        for name in ("rollouts:Sampler.release", "rollouts:Sampler.refresh", "model:Teacher.compare")
    ]
    output = launch("distill.py", hooks=hooks, **flags("distill.py", eval_only=True, eval_size=3)).succeeded().output
    assert re.findall(r"\[called .*\.(\w+)]", output)[-3:] == ["release", "compare", "refresh"]


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        (dict(teacher_context="clue"), ['hinted.jsonl line 1: --teacher-context needs text in "clue"', "hint"]),
        (dict(max_length=25), ["No usable rows", "too long", "Raise --max-length"]),
        (dict(off_policy=True, reward=["math"]), ["--off-policy samples nothing"]),
        (dict(divergence="jsd", jsd_beta=1), ["--jsd-beta must be between"]),
    ],
)
def test_bad_input_is_refused_before_weights_load(flags, tmp_path, changes, phrases):
    result = launch("distill.py", hooks=[LOADS], **flags("distill.py", **hinted(flags, tmp_path)[1] | changes))
    assert "[called" not in result.failed_with(*phrases).output


@pytest.mark.slow
def test_it_learns_and_resumes_bit_identically_and_a_reward_changes_nothing(flags, tmp_path):
    options = flags("distill.py", **RUN | dict(eval_size=3, eval_every=3, lr=1e-2))
    assert all(launch("distill.py", ranks=2, hooks=[("signal_at", STEP, 4)], **options).codes)
    resumed = launch("distill.py", ranks=2, **options).succeeded()
    assert "resuming" in resumed.output and resumed.series("eval/loss")[-1] < 0.8 * resumed.series("eval/loss")[0]
    assert_same_run(resumed, launch("distill.py", ranks=2, **options | dict(run_dir=tmp_path / "unbroken")).succeeded())
    scored = options | dict(run_dir=tmp_path / "scored", reward=["tests/reward_functions.py:by_tokens"])
    scored = launch("distill.py", ranks=2, **scored).succeeded()
    assert scored.series("train/loss") == resumed.series("train/loss") and not resumed.series("eval/reward")
    assert all(0 < reward < 1 for reward in scored.series("eval/reward")) and scored.series("eval/reward/by_tokens")


EPISODES = [
    dict(tools=["tests/players.py:add"]),
    dict(environment="tests/players.py:Tally"),
    dict(agent=f"{HERE}:game"),
]


@pytest.mark.parametrize("kind", EPISODES, ids=lambda kind: next(iter(kind)))
@pytest.mark.slow
def test_episodes_of_several_turns_train_the_sampled_tokens_in_their_own_contexts(flags, family, tmp_path, kind):
    sizes = dict(template=players.TEMPLATE, max_position_embeddings=2600)
    models = dict(model=family("Llama", **sizes), teacher=family("Qwen3", **sizes | tiny.TEACHER))
    script = [] if "agent" in kind else [("scripted_turns", models["model"], None)]
    options = flags(
        "distill.py", max_new_tokens=30 if "agent" in kind else 600, max_steps=1, batch_size=2, **models, **kind
    )
    result = launch("distill.py", ranks=2, hooks=[("record_rollouts",), *script], **options).succeeded()
    (batch,), loaded, terms = (
        lines(result.dir.with_name("run-rollouts.jsonl")),
        list(map(oracle.load, models.values())),
        [],
    )
    for ids, trained in (response for group in batch["groups"] for episode in group for response in episode):
        logits = (model(torch.tensor([ids])).logits[0, :-1] for model in loaded)
        terms.append(plain_divergence(*logits)[torch.tensor(trained[1:]).bool()])
    assert result.series("train/loss") == [pytest.approx(torch.cat(terms).mean().item(), rel=1e-4)]
    assert result.series("train/turns")[0] > 1


@pytest.mark.slow
def test_stale_episodes_from_a_server(flags, llama, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key")
    server = Standin(llama)
    options = flags("distill.py", engine=[server.url], max_staleness=1, lora_rank=4, max_length=200, eval_size=2)
    result = launch("distill.py", ranks=2, hooks=[("slow_updates",)], **options)
    server.stop()
    assert max(result.succeeded().series("train/staleness")) == 1 and "adapters by folder" in result.output


@pytest.mark.slow
def test_fit_counts_the_teacher_but_no_second_copy_under_lora(flags, family):
    def estimate(**changes):
        options = dict(model=family("Llama", hidden_size=512), devices=2, max_length=256, max_new_tokens=64) | changes
        output = launch("sweeps.fit", "distill.py", **options).succeeded().output
        return {name: float(size) for name, size in re.findall(r"(\w+) +([\d.]+) GiB", output)}

    assert estimate(teacher=family("Qwen3", hidden_size=4096))["reference"] > 0
    assert estimate(teacher_context="hint", lora_rank=4, off_policy=True)["reference"] == 0


@pytest.mark.parametrize(("kind", "dtype"), each_once(["reverse", "forward", "jsd"], [torch.float32, torch.bfloat16]))
def test_the_head_makes_each_tile_of_logits_once_and_none_whole(monkeypatch, kind, dtype):
    torch.manual_seed(0)
    made, project = [], divergence.project
    monkeypatch.setattr(
        divergence, "project", lambda a, b, *rest: made.append((len(a), len(b))) or project(a, b, *rest)
    )
    shapes = (600, 16), (200, 16), (200,), (600, 24), (190, 24), (190,)
    tensors = [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]
    student, teacher = Logits(*tensors[:3], Head(0.5, tile_elements=0)), Logits(*tensors[3:], Head(softcap=2.0))
    mixture = reference.Divergence(*{"reverse": (1, 0, 1), "forward": (0, 1, 0), "jsd": (0.5, 0.5, 0.5)}[kind])
    tokens, weights = torch.randint(200, (600,)), torch.rand(600)
    total, by_token = divergences(student, teacher, mixture, 0.7, tokens, weights, reference)
    found = torch.autograd.grad(3 * total, tensors[:3])
    assert [size for size in made if size[1] > 24] == [(rows, size) for rows in (256, 256, 88) for size in (200, 190)]

    own, other = (torch.nn.functional.linear(*(x.float() for x in each[:3])) for each in (student, teacher))
    plain = plain_divergence(0.5 * own, 2 * torch.tanh(other / 2), kind, 0.7)
    logp = (0.5 * own / 0.7).log_softmax(-1)[range(600), tokens]
    wanted = [plain, logp, *torch.autograd.grad(3 * (plain * weights).sum(), tensors[:3])]
    for ours, theirs in zip([by_token[:, 0], by_token[:, 2], *found], wanted, strict=True):
        assert (ours - theirs).norm() <= (1e-5 if dtype == torch.float32 else 0.02) * theirs.norm()


@pytest.mark.slow
@exhaustive
def test_a_sweep_of_it_is_run_ranked_and_exported(flags, tmp_path):
    given = {name: str(value) for name, value in flags("distill.py", eval_size=2, save_every=3, run_dir=None).items()}
    sweep = {"script": "distill.py", "flags": given, "grid": {"lr": [1e-5, 1e-2]}}
    del given["lr"]
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    launch("sweeps.run", tmp_path / "sweep.yaml", out=tmp_path / "out").succeeded()
    launch("sweeps.report", tmp_path / "out").succeeded()
    header, best, _ = csv.reader((tmp_path / "out/report.csv").read_text().splitlines())
    assert header[1:3] == ["lr", "eval/loss"] and float(best[1]) == 1e-2
    launch("sweeps.export", next((tmp_path / "out").glob("*/checkpoints/step-3")), tmp_path / "exported").succeeded()
    assert oracle.load(tmp_path / "exported").config.hidden_size == 32
