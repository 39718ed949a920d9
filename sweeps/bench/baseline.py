"""The peer that `sweeps.bench` times: TRL, or a plain padded transformers loop. It imports nothing of ours.

Usage: python baseline.py JOB.json. Writes the model and step_seconds.json into the job's "out" folder.
"""

import importlib
import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

Job = dict[str, Any]


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no side can skip one."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def with_masks(tokenizer: Any, messages: list[Any]) -> dict[str, list[int]]:
    """Every assistant turn is trained. TRL finds those by itself only where the template marks them."""

    def ids(turns: list[Any], opening: bool = False) -> list[int]:
        return tokenizer.apply_chat_template(turns, add_generation_prompt=opening)["input_ids"]

    whole, answers = ids(messages), [at for at, turn in enumerate(messages) if at and turn["role"] == "assistant"]
    spans = [range(len(ids(messages[:at], opening=True)), len(ids(messages[: at + 1]))) for at in answers]
    return {"input_ids": whole, "assistant_masks": [int(any(at in span for span in spans)) for at in range(len(whole))]}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def with_trl(job: Job, rows: list[dict[str, Any]]) -> list[float]:
    trl, datasets = importlib.import_module("trl"), importlib.import_module("datasets")
    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now())

        on_step_end = on_train_begin

    per_step = job["batch_size"] * (job["group_size"] if job["script"] == "grpo" else 1)
    settings = {
        "output_dir": job["out"],
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": per_step // job["micro_batch"],
        "gradient_checkpointing": job["checkpointing"],
        "max_steps": job["steps"],
        "learning_rate": job["lr"],
        "bf16": job["precision"] == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": torch.float32},  # master weights, as ours
        "save_strategy": "no",
        "report_to": "none",
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    if job["script"] == "sft":
        rows = [with_masks(tokenizer, row["messages"]) for row in rows[: per_step * job["steps"]]]
    given = {"model": job["model"], "train_dataset": datasets.Dataset.from_list(rows), "callbacks": [Clock()]}
    given["processing_class"] = tokenizer
    if "tool" in job:
        file, _, name = job["tool"].rpartition(":")
        tokenizer.response_template = trl.chat_template_utils.qwen3_template
        given["tools"] = [runpy.run_path(file)[name]]
        settings["max_tool_calling_iterations"] = 2
    if job["script"] == "grpo":
        config = trl.GRPOConfig(
            num_generations=job["group_size"], max_completion_length=job["max_new_tokens"], **settings
        )
        trainer = trl.GRPOTrainer(args=config, reward_funcs=varied, **given)
    elif job["script"] == "distill":
        dtype = "bfloat16" if job["precision"] == "bf16" else "float32"  # as ours, it needs no master weights
        settings |= {"max_completion_length": job["max_new_tokens"], "teacher_model_init_kwargs": {"dtype": dtype}}
        trainer = trl.DistillationTrainer(
            args=trl.DistillationConfig(**settings), teacher_model=job["teacher"], **given
        )
    elif job["script"] == "sft":  # short packs, since attention without flash-attn is quadratic in a whole one
        settings |= {"max_length": max(512, *(len(row["input_ids"]) for row in rows)), "max_steps": -1}
        trainer = trl.SFTTrainer(args=trl.SFTConfig(packing=True, num_train_epochs=1, **settings), **given)
        trainer.args.gradient_accumulation_steps = -(-len(trainer.train_dataset) // (job["micro_batch"] * job["steps"]))
    elif job["script"] == "dpo":
        trainer = trl.DPOTrainer(args=trl.DPOConfig(max_length=job["max_length"], **settings), **given)
    else:
        trainer = trl.RewardTrainer(args=trl.RewardConfig(max_length=job["max_length"], **settings), **given)
    trainer.train()
    trainer.save_model()
    return marks


def with_plain_loop(job: Job, rows: list[dict[str, Any]]) -> list[float]:
    device, script = "cuda" if torch.cuda.is_available() else "cpu", job["script"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    kind = transformers.AutoModelForSequenceClassification if script == "reward" else transformers.AutoModelForCausalLM

    def load() -> Any:
        extra = {"num_labels": 1} if script == "reward" else {}
        return kind.from_pretrained(job["model"], dtype=torch.float32, **extra).to(device).eval()

    def ids(messages: list[Any], opening: bool = False) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=opening)["input_ids"]

    def padded(sequences: list[list[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        batch = tokenizer.pad({"input_ids": sequences}, padding_side=side, return_tensors="pt").to(device)
        return batch["input_ids"], batch["attention_mask"]

    def logps(model: Any, sequences: list[tuple[int, list[int]]]) -> Tensor:
        tokens, mask = padded([sequence for _, sequence in sequences])
        logits = model(tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
        starts = torch.tensor([start for start, _ in sequences], device=device)
        trained = mask[:, 1:] * (torch.arange(1, tokens.shape[1], device=device) >= starts[:, None])
        return -(
            F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none").view_as(trained) * trained
        ).sum(1)

    def roll_out(batch: list[dict[str, Any]]) -> tuple[list[tuple[int, list[int]]], Tensor]:
        prompts = [ids(row["prompt"], opening=True) for row in batch for _ in range(job["group_size"])]
        tokens, mask = padded(prompts, "left")
        sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": job["max_new_tokens"]}
        drawn = policy.generate(tokens, attention_mask=mask, **sampling)[:, tokens.shape[1] :].tolist()
        drawn = [
            new[: new.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in new else new for new in drawn
        ]
        rewards = torch.tensor(varied(drawn), device=device).view(len(batch), -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        return [(len(p), p + new) for p, new in zip(prompts, drawn, strict=True)], advantages.flatten()

    policy = load()
    ref = load().requires_grad_(False) if script == "dpo" else None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    policy.config.pad_token_id = tokenizer.pad_token_id
    optimizer = torch.optim.AdamW(policy.parameters(), job["lr"], weight_decay=0, fused=True)
    autocast = torch.autocast(device, torch.bfloat16, enabled=job["precision"] == "bf16")
    marks = [now()]
    for step in range(job["steps"]):
        batch = rows[step * job["batch_size"] :][: job["batch_size"]]
        if script == "grpo":
            with autocast:
                sequences, advantages = roll_out(batch)
        elif script == "sft":  # all tokens are trained, which costs a padded loop the same
            sequences = [(1, ids(row["messages"])) for row in batch]
        else:
            sides = [(row["prompt"], row[side]) for row in batch for side in ("chosen", "rejected")]
            sequences = [(len(ids(prompt, opening=True)), ids(prompt + response)) for prompt, response in sides]
        size = job["micro_batch"] * (1 if script in ("grpo", "sft") else 2)
        for start in range(0, len(sequences), size):
            part = sequences[start : start + size]
            with autocast:
                if script in ("grpo", "sft"):
                    tokens = sum(len(sequence) - first for first, sequence in sequences)
                    weights = advantages[start : start + size] if script == "grpo" else 1
                    loss = -(logps(policy, part) * weights).sum() / tokens
                else:
                    if script == "dpo":
                        score = 0.1 * (logps(policy, part) - logps(ref, part))
                    else:
                        input_ids, mask = padded([sequence for _, sequence in part])
                        score = policy(input_ids, attention_mask=mask, use_cache=False).logits[:, 0]
                    loss = -F.logsigmoid(score[0::2] - score[1::2]).sum() / len(batch)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        marks.append(now())
    policy.save_pretrained(job["out"])
    return marks


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    marks = (with_trl if job["baseline"] == "trl" else with_plain_loop)(job, rows)
    result = {
        "step_seconds": [end - start for start, end in zip(marks, marks[1:], strict=False)],
        "cuda_peak_gib": torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None,
    }
    (Path(job["out"]) / "step_seconds.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
