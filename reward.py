"""A Bradley-Terry reward model (arXiv:2009.01325, section 3.4).

    loss = -log sigmoid(score(chosen) - score(rejected) - margin)

    torchrun --nproc_per_node 8 reward.py --model Qwen/Qwen2.5-0.5B-Instruct --data trl-lib/ultrafeedback_binarized

A score is read at its response's last token, found by length, so it does not matter whether pad equals EOS.
`margin` is an optional column of the data. --model may be a language model, or a reward model to continue from.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import Optimizer

from common import distributed, memory, stats
from common.data import Chat, Rows, in_batches, load_data, order_of, show_examples
from common.failure import first_error_ends_the_job
from common.flags import DataFlags, MemoryFlags, RunFlags, Sources, check_ranges, parse
from common.hub import ModelSource
from common.messages import require
from common.model import AdamW, HostAdamW, Model, compute_dtype, load_weights, parallel, self_check
from common.run import Run, Workload, costliest_pack, export_checkpoints, guards
from common.stats import Results


# The inherited flags are in common/flags/sections.py. One of the type `Free[...]` may change when a run resumes.
@dataclass
class Args(RunFlags, DataFlags, MemoryFlags):
    model: str
    """A Hugging Face model or adapter, on the Hub or in a folder. Or a run directory, or RUN/checkpoints/step-N."""
    data: Sources = field(default_factory=lambda: ["trl-lib/ultrafeedback_binarized"])
    """Preference pairs: a file, a folder, a pattern, a Hub data set (NAME[:CONFIG][@SPLIT]), or `demo`. Or several."""

    # Reward modelling
    center_weight: float = 0.0
    """Add this much of (chosen score + rejected score)^2, which keeps scores around 0 (arXiv:2312.09244)."""

    # Optimisation
    batch_size: int = 64
    """Pairs in one optimizer step, over all ranks."""
    epochs: float = 1.0
    """Passes over the data."""
    max_steps: int | None = None
    """Steps in the run. Wins over --epochs."""
    lr: float = 1e-5
    """Peak learning rate of AdamW."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How the rate falls after the warm-up."""
    warmup_steps: int = 0
    """Steps over which the rate rises to its peak."""
    weight_decay: float = 0.0
    """AdamW's decay, on every trained parameter."""
    max_grad_norm: float = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    seed: int = 0
    """Decides everything random but the held-out rows, which stay the same across seeds."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank. 0 trains all weights."""
    lora_alpha: float | None = None
    """Adapters are scaled by alpha / rank. Default: twice the rank."""
    lora_experts: bool = False
    """Adapt the fused experts of a mixture of experts too."""
    freeze_router: bool = False
    """Do not train the routers of a mixture of experts."""
    quantize: Literal["nf4"] | None = None
    """With LoRA: hold the frozen linear weights in 4 bits, as QLoRA does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(
            vars(self),
            positive="batch_size lora_alpha",
            non_negative="epochs max_steps lr warmup_steps weight_decay max_grad_norm seed lora_rank center_weight",
        )
        require(self.lora_rank or not self.lora_alpha, "--lora-alpha does nothing without --lora-rank. Set both.")
        require(self.lora_rank or not self.quantize, "--quantize holds only frozen weights. Add --lora-rank 16.")


def reward_loss(score: Tensor, margin: Tensor, args: Args) -> Tensor:
    """One loss per pair. `score` is (P, 2) for P pairs: chosen, then rejected. `margin` is the data's, or 0."""
    return -F.logsigmoid(score[:, 0] - score[:, 1] - margin) + args.center_weight * score.sum(-1) ** 2  # (P,)


def forward_backward(policy: Model, data: Rows, rows: list[int], args: Args) -> Results:
    """One batch, with a backward pass unless gradients are off. Every rank gets the results of all its pairs.

    A pack is a micro-batch without padding: this rank's share of the pairs, up to --pack-tokens at a time.
    """
    margin = torch.tensor(data.margins(rows), device=distributed.device())
    results = Results(len(rows))
    for pack in policy.packs(data.groups(rows), accumulate=True):
        pairs = pack.groups  # their places in the batch
        score = policy(pack).view(-1, 2)
        loss = reward_loss(score, margin[pairs], args)
        if torch.is_grad_enabled():  # the batch's mean, times the ranks, because FSDP averages over them
            (loss.sum() * distributed.world() / len(rows)).backward()
        chosen, rejected = score.unbind(-1)
        results.add(pairs, loss=loss, accuracy=stats.wins(chosen, rejected), margin=chosen - rejected)
        results.add(pairs, chosen_score=chosen, rejected_score=rejected)
    return results.sum_over_ranks()


def both_scores(results: Results) -> Tensor:
    return torch.column_stack([results["chosen_score"], results["rejected_score"]])  # (P, 2)


def summarise(results: Results, prefix: str) -> dict[str, float]:
    """The mean of every column over the pairs, and the mean and spread of all scores."""
    metrics = {name: values.mean() for name, values in results.items()}
    metrics |= {"score_mean": both_scores(results).mean(), "score_std": both_scores(results).std()}
    return {f"{prefix}/{name}": value.item() for name, value in metrics.items()}


@torch.no_grad()
@memory.phase("evaluation")
def evaluate(policy: Model, data: Rows, run: Run, args: Args) -> dict[str, float]:
    batches = in_batches(len(data), args.batch_size)
    results = Results.joined([forward_backward(policy, data, rows, args) for rows in batches])

    def measure(rows: slice) -> dict[str, float]:  # of all rows, and again of each source's
        part, lengths = results.of_rows(rows), torch.tensor(data.lengths[rows, 1:])
        by_length = {  # a model that is no better than these has only learnt length
            "eval/length_correlation": stats.correlation(both_scores(part), lengths),
            "eval/longer_wins_accuracy": stats.wins(lengths[:, 0], lengths[:, 1]).mean().item(),
        }
        return summarise(part, "eval") | stats.proportion("eval/accuracy", part["accuracy"]) | by_length

    return run.evaluation(measure, by_row={f"eval/{name}": values for name, values in results.items()})


def learning_rate(step: int, steps: int, args: Args) -> float:
    """The rate of `step`, counted from 1. Neither the first step nor the last is wasted on a rate of 0."""
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    done = (step - 1 - args.warmup_steps) / (steps - args.warmup_steps)
    return args.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.lr_schedule]


def workload(args: Args) -> Workload:
    """What a step holds, for `main` and for tools such as sweeps.fit."""
    return Workload(args.batch_size, responses=2)


def build_optimizers(policy: Model, args: Args) -> list[Optimizer]:
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    adamw = HostAdamW if args.optimizer_offload else AdamW  # torch's, but called on each rank's shards
    return [adamw(parameters, args.lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=args.weight_decay, fused=True)]


def optimizer_step(policy: Model, optimizers: list[Optimizer], grad_norm: Tensor, rate: float, args: Args) -> None:
    """Clip, step, and clear the gradients. A parameter group keeps the ratio to --lr that it was made with."""
    if 0 < args.max_grad_norm < grad_norm:
        distributed.clip_gradients(policy.sharded_parameters, args.max_grad_norm, grad_norm)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * (group.setdefault("peak_lr", group["lr"]) / args.lr)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def build(source: ModelSource, args: Args, trainable: bool = True) -> Model:
    """A model without weights yet."""
    return Model(
        source,
        compute_dtype(args.precision),
        head="score",
        max_length=source.max_length(args.max_length),
        pack_tokens=args.pack_tokens,
        activation_checkpointing=args.activation_checkpointing,
        lora_rank=args.lora_rank,
        lora_alpha=args.lora_alpha,
        lora_experts=args.lora_experts,
        freeze_router=args.freeze_router,
        quantize=args.quantize,
        trainable=trainable,
    )


def shard(model: Model, args: Args) -> Model:
    """FSDP2: each block is gathered in the compute precision when it runs. Gradients are summed in fp32."""
    mesh = distributed.device_mesh(args.shard_size)
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if args.cpu_offload else OffloadPolicy()
    options: dict[str, Any] = {"mp_policy": precision, "offload_policy": offload, "reshard_after_forward": True}
    options["ignored_params"] = parallel.left_whole(model, args.cpu_offload)  # on one rank, the frozen weights
    if expert_mesh := parallel.split(model, args.shard_size, args.expert_parallel, args.context_parallel):
        placement = parallel.even_cut(model, expert_mesh)
        for experts in model.experts:  # among the ranks that hold the same ones
            fully_shard(experts.module, mesh=expert_mesh, shard_placement_fn=placement, **options)
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, shard_placement_fn=parallel.even_cut(model, mesh), **options)
    return model


def load(source: ModelSource, args: Args, trainable: bool = True) -> Model:
    """Sharded, filled with its weights, and checked against transformers' own forward and backward pass."""
    model = shard(build(source, args, trainable), args)
    load_weights(model, args.seed, args.cpu_offload)
    self_check(model)
    return model


def main(args: Args) -> None:
    distributed.start()
    export_checkpoints(args.model)  # if that names one

    # Data, and every check that needs no weights
    source = ModelSource(args.model, image_args=args.image_args)
    chat = Chat(source, args.chat_template, args.template_args, scoring=True)
    data = load_data(
        chat, args.data, args.eval_data, args.eval_size, args.max_length, args.columns, responses=2, uses=["margin"]
    )
    if args.dry_run:
        return show_examples(chat, data.train, count=3)
    order = order_of(
        data.train, args.data_weights, args.batch_size, args.seed, args.epochs, args.max_steps, args.shuffle
    )
    rates = [learning_rate(step, order.steps, args) for step in range(1, order.steps + 1)]
    # Claims the run directory. A run that is already there must have had the same flags, code and inputs.
    run = Run(__file__, args, data, order.steps, work=workload(args), rates=rates)
    if run.finished:
        return
    args.max_length = data.max_length  # whose default follows the data

    # Model
    policy = load(source, args)

    # Optimizer. `begin` checks that the costliest pack fits in memory, and then resumes from any checkpoint.
    optimizers = build_optimizers(policy, args)
    run.begin(policy, optimizers, costliest_pack(policy, data, order, workload(args)))

    # Training
    if run.evaluation_is_due(run.start_step, args.eval_every):
        run.log(run.start_step, evaluate(policy, data.eval, run, args))
    for step in run.steps(prefetch=order):  # those that remain, which are none with --eval-only
        rows, rate = order.rows(step), rates[step - 1]
        results = forward_backward(policy, data.train, rows, args)
        grad_norm = distributed.total_norm(parameter.grad for parameter in policy.sharded_parameters)
        guards.check_finite(step, policy, grad_norm.item(), results["loss"], data.train, rows)
        optimizer_step(policy, optimizers, grad_norm, rate, args)

        metrics = summarise(results, "train") | run.perf(data.train.groups(rows))
        metrics |= {"train/grad_norm": grad_norm.item(), "train/lr": rate, "train/samples": order.rows_seen(step)}
        run.log(step, metrics)
        if run.evaluation_is_due(step, args.eval_every):
            run.log(step, evaluate(policy, data.eval, run, args))
        if run.is_due(step, args.save_every):
            run.save(step)
    run.finish(chat)  # exports the model, with its tokenizer and this chat template


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
