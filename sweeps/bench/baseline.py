"""The peer that `sweeps.bench` times: TRL, or a plain padded transformers loop. It imports nothing of ours.

Usage: python baseline.py JOB.json. Writes the model and step_seconds.json into the job's "out" folder.
"""

import importlib
import json
import math
import runpy
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

Job = dict[str, Any]


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no side can skip one."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def chat_ids(tokenizer: Any, messages: list[Any], add_generation_prompt: bool = False) -> list[int]:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)["input_ids"]


def with_masks(tokenizer: Any, messages: list[Any]) -> dict[str, list[int]]:
    """A chat's ids, with a mask that trains every assistant turn. TRL finds those only where a template marks them."""
    ids = chat_ids(tokenizer, messages)
    spans = []
    for index, turn in enumerate(messages):
        if index > 0 and turn["role"] == "assistant":
            start = len(chat_ids(tokenizer, messages[:index], add_generation_prompt=True))
            end = len(chat_ids(tokenizer, messages[: index + 1]))
            spans.append(range(start, end))
    mask = [int(any(position in span for span in spans)) for position in range(len(ids))]
    return {"input_ids": ids, "assistant_masks": mask}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _step_samples(job: Job) -> int:
    return job["batch_size"] * (job["group_size"] if job["script"] == "grpo" else 1)


def _trl_settings(job: Job) -> dict[str, Any]:
    """The settings that the configs of all TRL's trainers share."""
    return {
        "output_dir": job["out"],
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": _step_samples(job) // job["micro_batch"],
        "gradient_checkpointing": job["checkpointing"],
        "max_steps": job["steps"],
        "learning_rate": job["lr"],
        "bf16": job["precision"] == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": torch.float32},  # master weights, as in our scripts
        "save_strategy": "no",
        "report_to": "none",
    }


def _inputs_with_images(job: Job, dataset: Any) -> dict[str, Any]:
    """TRL would train the vision tower too. It is frozen here, so that both sides do the same work."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32)
    model.base_model.requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    processor = transformers.AutoProcessor.from_pretrained(job["model"], **json.loads(job["image_args"]))
    return {"model": model, "processing_class": processor, "train_dataset": dataset}


def _inputs_for_lora(job: Job) -> dict[str, Any]:
    peft = importlib.import_module("peft")
    rank = job["lora_rank"]
    task = "SEQ_CLS" if job["script"] == "reward" else "CAUSAL_LM"
    inputs = {"peft_config": peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task)}
    if job["quantize"]:
        dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
        inputs["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    return inputs


def _trl_trainer(job: Job, rows: list[dict[str, Any]], callback: Any) -> Any:
    trl = importlib.import_module("trl")
    datasets = importlib.import_module("datasets")
    script = job["script"]
    settings = _trl_settings(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    if script == "sft":
        rows = [with_masks(tokenizer, row["messages"]) for row in rows[: _step_samples(job) * job["steps"]]]
    inputs = {
        "model": job["model"],
        "train_dataset": datasets.Dataset.from_list(rows),
        "callbacks": [callback],
        "processing_class": tokenizer,
    }
    if job["images"]:
        inputs |= _inputs_with_images(
            job, inputs["train_dataset"].cast_column("images", datasets.List(datasets.Image()))
        )
        del settings["model_init_kwargs"]
    if job["lora_rank"]:
        inputs |= _inputs_for_lora(job)
    if "tool" in job:
        file, _, name = job["tool"].rpartition(":")
        tokenizer.response_template = trl.chat_template_utils.qwen3_template
        inputs["tools"] = [runpy.run_path(file)[name]]
        settings["max_tool_calling_iterations"] = 2

    if script == "grpo":
        settings |= {"num_generations": job["group_size"], "max_completion_length": job["max_new_tokens"]}
        return trl.GRPOTrainer(args=trl.GRPOConfig(**settings), reward_funcs=varied, **inputs)
    if script == "distill":
        dtype = "bfloat16" if job["precision"] == "bf16" else "float32"  # like ours, a teacher needs no master weights
        settings |= {"max_completion_length": job["max_new_tokens"], "teacher_model_init_kwargs": {"dtype": dtype}}
        return trl.DistillationTrainer(args=trl.DistillationConfig(**settings), teacher_model=job["teacher"], **inputs)
    if script == "sft":  # packs are short, since attention without flash-attn is quadratic in a whole pack
        settings |= {"max_length": max(512, *(len(row["input_ids"]) for row in rows)), "max_steps": -1}
        trainer = trl.SFTTrainer(args=trl.SFTConfig(packing=True, num_train_epochs=1, **settings), **inputs)
        packs = len(trainer.train_dataset)
        trainer.args.gradient_accumulation_steps = math.ceil(packs / (job["micro_batch"] * job["steps"]))
        return trainer
    if script == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(max_length=job["max_length"], **settings), **inputs)
    return trl.RewardTrainer(args=trl.RewardConfig(max_length=job["max_length"], **settings), **inputs)


def with_trl(job: Job, rows: list[dict[str, Any]]) -> list[float]:
    """Train with TRL. Returns the time at the start and after each step."""
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(now())

        on_step_end = on_train_begin

    trainer = _trl_trainer(job, rows, Clock())
    trainer.train()
    trainer.save_model()
    return times


class Sequence(NamedTuple):
    first_trained: int  # the index of the first token that the loss covers
    ids: list[int]


class PlainLoop:
    """A padded training loop on transformers, as one would first write it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
        self.policy = self._load()
        self.ref = self._load().requires_grad_(False) if job["script"] == "dpo" else None
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.policy.config.pad_token_id = self.tokenizer.pad_token_id
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), job["lr"], weight_decay=0, fused=True)
        self.autocast = torch.autocast(self.device, torch.bfloat16, enabled=job["precision"] == "bf16")

    def step(self, batch: list[dict[str, Any]]) -> None:
        if self.job["script"] == "grpo":
            with self.autocast:
                sequences, advantages = self._roll_out(batch)
            self._backward_on_tokens(sequences, advantages)
        elif self.job["script"] == "sft":  # all tokens are trained, which costs a padded loop the same
            self._backward_on_tokens([Sequence(1, chat_ids(self.tokenizer, row["messages"])) for row in batch])
        else:
            self._backward_on_pairs(batch)
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _load(self) -> Any:
        name = self.job["model"]
        if self.job["script"] == "reward":
            classifier = transformers.AutoModelForSequenceClassification
            model = classifier.from_pretrained(name, dtype=torch.float32, num_labels=1)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.to(self.device).eval()

    def _pad(self, sequences: list[list[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        batch = self.tokenizer.pad({"input_ids": sequences}, padding_side=side, return_tensors="pt").to(self.device)
        return batch["input_ids"], batch["attention_mask"]

    def _seq_logp(self, model: Any, sequences: list[Sequence]) -> Tensor:
        """The summed log-prob of each sequence's trained tokens."""
        tokens, mask = self._pad([sequence.ids for sequence in sequences])
        logits = model(tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
        starts = torch.tensor([sequence.first_trained for sequence in sequences], device=self.device)
        trained = mask[:, 1:] * (torch.arange(1, tokens.shape[1], device=self.device) >= starts[:, None])
        token_loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return -(token_loss.view_as(trained) * trained).sum(1)

    def _roll_out(self, batch: list[dict[str, Any]]) -> tuple[list[Sequence], Tensor]:
        """Sample a group for each row. Returns the sequences and their advantages."""
        prompts = [
            chat_ids(self.tokenizer, row["prompt"], add_generation_prompt=True)
            for row in batch
            for _ in range(self.job["group_size"])
        ]
        tokens, mask = self._pad(prompts, "left")
        sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": self.job["max_new_tokens"]}
        padded = self.policy.generate(tokens, attention_mask=mask, **sampling)[:, tokens.shape[1] :].tolist()
        eos = self.tokenizer.eos_token_id
        completions = [ids[: ids.index(eos) + 1] if eos in ids else ids for ids in padded]
        rewards = torch.tensor(varied(completions), device=self.device).view(len(batch), -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        sequences = [Sequence(len(prompt), prompt + ids) for prompt, ids in zip(prompts, completions, strict=True)]
        return sequences, advantages.flatten()

    def _backward_on_tokens(self, sequences: list[Sequence], advantages: Tensor | None = None) -> None:
        """Accumulate the gradient of the mean token loss, weighted by any advantages."""
        size = self.job["micro_batch"]
        tokens = sum(len(sequence.ids) - sequence.first_trained for sequence in sequences)
        for start in range(0, len(sequences), size):
            weights = 1 if advantages is None else advantages[start : start + size]
            with self.autocast:
                loss = -(self._seq_logp(self.policy, sequences[start : start + size]) * weights).sum() / tokens
            loss.backward()

    def _backward_on_pairs(self, batch: list[dict[str, Any]]) -> None:
        """Accumulate the gradient of DPO's or the reward model's loss."""
        sequences = []
        for row in batch:
            for side in ("chosen", "rejected"):
                prompt = chat_ids(self.tokenizer, row["prompt"], add_generation_prompt=True)
                sequences.append(Sequence(len(prompt), chat_ids(self.tokenizer, row["prompt"] + row[side])))
        size = 2 * self.job["micro_batch"]
        for start in range(0, len(sequences), size):
            with self.autocast:
                scores = self._scores(sequences[start : start + size])
                loss = -F.logsigmoid(scores[0::2] - scores[1::2]).sum() / len(batch)
            loss.backward()

    def _scores(self, sequences: list[Sequence]) -> Tensor:
        if self.job["script"] == "dpo":
            return 0.1 * (self._seq_logp(self.policy, sequences) - self._seq_logp(self.ref, sequences))
        tokens, mask = self._pad([sequence.ids for sequence in sequences])
        return self.policy(tokens, attention_mask=mask, use_cache=False).logits[:, 0]


def with_plain_loop(job: Job, rows: list[dict[str, Any]]) -> list[float]:
    """Train with `PlainLoop`. Returns the time at the start and after each step."""
    loop = PlainLoop(job)
    size = job["batch_size"]
    times = [now()]
    for step in range(job["steps"]):
        loop.step(rows[step * size : (step + 1) * size])
        times.append(now())
    loop.policy.save_pretrained(job["out"])
    return times


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    train = with_trl if job["baseline"] == "trl" else with_plain_loop
    times = train(job, rows)
    result = {
        "step_seconds": [end - start for start, end in pairwise(times)],
        "cuda_peak_gib": torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None,
    }
    (Path(job["out"]) / "step_seconds.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
