"""The same batch through TRL's trainers, where the definitions agree. docs/from-trl.md names where they do not."""

import oracle
import players
import pytest
import reward_functions
import tiny
import torch
import transformers
from launching import launch
from test_sft import chats

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.slow  # the quick tests compare with plain oracles

RUN = dict(batch_size=11, max_steps=2)
GRADIENTS = ("record_gradients",)


def train(trainer, config, options, rows, tmp_path, settings, **given):
    gradients = []

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    shared = dict(
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        max_grad_norm=0,
    )
    shared |= dict(disable_dropout=True) if hasattr(config, "disable_dropout") else {}
    shared |= dict(max_steps=2, per_device_train_batch_size=11, learning_rate=1e-3, lr_scheduler_type="constant")
    arguments = config(tmp_path / "trl", **shared | settings)
    trainer = trainer(
        str(options["model"]),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[Record()],
        **given,
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], gradients


def as_chat(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in rows]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dict(loss="sigmoid"), "sigmoid"),
        (dict(loss="hinge"), "hinge"),
        (dict(loss="ipo", average_logps=True), "ipo"),
        (dict(loss="sigmoid", average_logps=True), "sigmoid_norm"),
    ],
)
def test_dpo(flags, family, tmp_path, ours, theirs):
    options = flags("dpo.py", model=family("Qwen3"), max_grad_norm=0, **RUN, **ours)
    result = launch("dpo.py", hooks=[GRADIENTS], **options).succeeded()
    oracle.assert_matches(
        result, train(trl.DPOTrainer, trl.DPOConfig, options, as_chat(flags.rows), tmp_path, dict(loss_type=[theirs]))
    )


def test_reward(flags, family, tmp_path):
    start = launch("reward.py", **flags("reward.py", model=family("Qwen3"), run_dir=tmp_path / "start")).succeeded()
    margins = [{"margin": index / 8} for index in range(11)]
    data = tiny.write_rows(
        tmp_path / "margins.jsonl", [row | margin for row, margin in zip(flags.rows, margins, strict=True)]
    )
    options = flags("reward.py", model=start.dir / "model", data=data, center_weight=0.1, max_grad_norm=0, **RUN)
    result = launch("reward.py", hooks=[GRADIENTS], **options).succeeded()
    rows = [row | margin for row, margin in zip(as_chat(flags.rows), margins, strict=True)]
    oracle.assert_matches(
        result,
        train(trl.RewardTrainer, trl.RewardConfig, options, rows, tmp_path, dict(center_rewards_coefficient=0.1)),
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dict(loss="dapo", mask_truncated=True), dict(loss_type="dapo", mask_truncated_completions=True)),
        (dict(loss="grpo", kl_coef=0.2), dict(loss_type="grpo", beta=0.2, use_bias_correction_kl=False)),
        (dict(loss="dr_grpo", advantage="mean"), dict(loss_type="dr_grpo", scale_rewards="none")),
        (dict(loss="gspo"), dict(loss_type="grpo", importance_sampling_level="sequence")),
        (dict(loss="cispo", clip_low=1), dict(loss_type="cispo", epsilon_high=1.03)),
    ],
    ids=lambda flags: flags.get("loss", ""),
)
def test_grpo(flags, family, tmp_path, ours, theirs):
    shared = dict(batch_size=11, max_steps=1, updates_per_step=2, clip_low=0.02, clip_high=0.03, max_grad_norm=0)
    options = flags("grpo.py", model=family("Qwen3"), **shared | ours)
    result = launch("grpo.py", hooks=[GRADIENTS, ("fixed_completions",)], **options).succeeded()
    tokenizer, prompts = (
        transformers.AutoTokenizer.from_pretrained(options["model"]),
        [row["prompt"] for row in flags.rows],
    )

    def rollout(batch, trainer):
        ids = [oracle.fixed_completion((0, 1, prompts.index(prompt), i % 4), 12) for i, prompt in enumerate(batch)]
        return {"prompt_ids": [oracle.prompt_ids(tokenizer, p) for p in batch], "completion_ids": ids, "logprobs": None}

    settings = dict(
        per_device_train_batch_size=44,
        num_generations=4,
        max_completion_length=12,
        num_iterations=2,
        epsilon=0.02,
        epsilon_high=0.03,
    )
    rows = [{"prompt": row["prompt"], "flat": row["flat"]} for row in flags.rows]
    given = dict(reward_funcs=reward_functions.by_tokens, rollout_func=rollout)
    losses, gradients = train(trl.GRPOTrainer, trl.GRPOConfig, options, rows, tmp_path, settings | theirs, **given)
    torch.testing.assert_close(result.series("train/loss")[0], losses[0], rtol=1e-4, atol=1e-4)
    for actual, expected in zip(result.gradients, gradients, strict=True):
        oracle.assert_same_gradients(actual, expected, 1e-3)  # TRL's flat groups keep rounding noise as advantages


@pytest.mark.parametrize("kind", ["tools", "environment"])
def test_grpo_over_several_turns(flags, family, tmp_path, monkeypatch, kind):
    """TRL runs its own tool loop, on a model that follows the same script."""
    model, rows = family("Qwen3", template=players.TEMPLATE, max_position_embeddings=1024), as_chat(flags.rows[:3])
    rows = [{"prompt": row["prompt"], "flat": False} for row in rows]
    ours = dict(tools=["tests/players.py:add"]) if kind == "tools" else dict(environment="tests/players.py:Tally")
    ours |= dict(data=tiny.write_rows(tmp_path / "chats.jsonl", rows), max_new_tokens=600, max_steps=1, max_grad_norm=0)
    options = flags("grpo.py", model=model, **ours)
    result = launch("grpo.py", hooks=[GRADIENTS, ("scripted_turns", model, None)], **options).succeeded()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.response_template = trl.chat_template_utils.qwen3_template | {"start_anchor": "<|turn|>assistant\n"}

    def generate(self, contexts, *_, **__):
        return [players.scripted(tokenizer, list(ids), i % 4) for i, ids in enumerate(contexts)], None, None

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", generate)
    settings = dict(per_device_train_batch_size=12, num_generations=4, max_completion_length=600, max_steps=1)
    given = dict(tools=[players.add]) if kind == "tools" else dict(environment_factory=players.Tally)
    given |= dict(reward_funcs=reward_functions.by_tokens, processing_class=tokenizer)
    oracle.assert_matches(result, train(trl.GRPOTrainer, trl.GRPOConfig, options, rows, tmp_path, settings, **given))
    assert result.series("train/tool_calls")[0] > 0


@pytest.mark.parametrize("shape", ["messages", "text"])
def test_sft(flags, family, tmp_path, shape):
    marked = "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
    either = f"{{% if m.role == 'assistant' %}}{marked}{{% else %}}{{{{ m.content }}}}{{{{ eos_token }}}}{{% endif %}}"
    (path := tmp_path / "marked.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}{{ eos_token }}", either))
    rows = [{shape: turns if shape == "messages" else turns[-1]["content"]} for turns in chats(11)]
    options = flags(
        "sft.py", model=family("Qwen3"), data=tiny.write_rows(tmp_path / "sft", rows), max_grad_norm=0, **RUN
    )
    result = launch("sft.py", hooks=[GRADIENTS], **options).succeeded()
    theirs = dict(assistant_only_loss=shape == "messages")  # which needs a template with marks
    given = dict(processing_class=tiny.tokenizer(path.read_text()))
    oracle.assert_matches(result, train(trl.SFTTrainer, trl.SFTConfig, options, rows, tmp_path, theirs, **given))


@pytest.mark.parametrize(("ours", "beta"), [("reverse", 1.0), ("forward", 0.0), ("jsd", 0.5)])
def test_distillation(flags, family, tmp_path, monkeypatch, ours, beta):
    """TRL needs vocabularies of one size."""
    teacher = family("Qwen3", **tiny.TEACHER | dict(vocab_size=tiny.VOCAB))
    options = flags(
        "distill.py", teacher=teacher, divergence=ours, temperature=0.8, group_size=1, max_grad_norm=0, **RUN
    )
    options["model"] = family("Qwen3")
    result = launch("distill.py", hooks=[GRADIENTS, ("fixed_completions",)], **options).succeeded()
    tokenizer = transformers.AutoTokenizer.from_pretrained(teacher)
    prompts = [oracle.prompt_ids(tokenizer, row["prompt"]) for row in flags.rows]

    def generate(self, contexts, *_, **__):
        return [oracle.fixed_completion((0, self.state.global_step + 1, prompts.index(ids), 0), 12) for ids in contexts]

    monkeypatch.setattr(trl.DistillationTrainer, "_generate_single_turn", generate)
    rows, settings = [{"prompt": row["prompt"]} for row in as_chat(flags.rows)], dict(beta=beta, temperature=0.8)
    theirs = train(
        trl.DistillationTrainer, trl.DistillationConfig, options, rows, tmp_path, settings, teacher_model=str(teacher)
    )
    oracle.assert_matches(result, theirs)
