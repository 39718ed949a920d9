"""Direct preference optimisation (arXiv:2305.18290).

    loss = -log sigmoid(beta * (log pi(chosen) / ref(chosen) - log pi(rejected) / ref(rejected)))

    torchrun --nproc_per_node 8 dpo.py --model Qwen/Qwen2.5-0.5B-Instruct --data trl-lib/ultrafeedback_binarized

The reference's log-probs are computed once, before training, so only one model is ever in memory.
"""

import math
from collections.abc import Iterator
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
from common.flags import DataFlags, Inert, MemoryFlags, RunFlags, Sources, check_ranges, parse
from common.hub import ModelSource
from common.messages import require
from common.model import AdamW, HostAdamW, Model, compute_dtype, load_weights, parallel, reference_logps, self_check
from common.run import Run, Workload, costliest_pack, export_checkpoints, guards
from common.stats import Results


# The inherited flags are in common/flags/sections.py. One of the type `Free[...]` may change when a run resumes.
@dataclass
class Args(RunFlags, DataFlags, MemoryFlags):
    model: str
    """A Hugging Face model or adapter, on the Hub or in a folder. Or a run directory, or RUN/checkpoints/step-N."""
    data: Sources = field(default_factory=lambda: ["trl-lib/ultrafeedback_binarized"])
    """Preference pairs: a file, a folder, a pattern, a Hub data set (NAME[:CONFIG][@SPLIT]), or `demo`. Or several."""

    # DPO
    beta: float = 0.1
    """How strongly the policy is held to the reference."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """DPO's own loss, IPO (arXiv:2310.12036) or SLiC's hinge (arXiv:2305.10425)."""
    label_smoothing: float = 0.0
    """For the sigmoid loss: the chance that a label is wrong, below 0.5."""
    average_logps: bool = False
    """Divide each log-ratio by its response's length."""
    sft_weight: float = 0.0
    """Add this much of the chosen response's negative log-likelihood, per token if the log-ratios are."""
    ref_model: str | None = None
    """The reference. Default: --model as it was before training. With --eval-only, the one that it was trained with."""

    # Optimisation
    batch_size: int = 64
    """Pairs in one optimizer step, over all ranks."""
    epochs: float = 1.0
    """Passes over the data."""
    max_steps: int | None = None
    """Steps in the run. Wins over --epochs."""
    lr: float = 1e-6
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

    def inert_flags(self) -> Iterator[Inert]:
        """The flags that cannot affect this run. Any that is set is reported at the start."""
        if not self.shuffle and not self.lora_rank:
            yield Inert("seed", needs="--shuffle or --lora-rank")
        yield from super().inert_flags()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(
            vars(self),
            positive="batch_size lora_alpha beta",
            non_negative="epochs max_steps lr warmup_steps weight_decay max_grad_norm seed lora_rank label_smoothing "
            "sft_weight",
        )
        require(self.lora_rank or not self.lora_alpha, "--lora-alpha does nothing without --lora-rank. Set both.")
        require(self.lora_rank or not self.quantize, "--quantize holds only frozen weights. Add --lora-rank 16.")
        require(self.label_smoothing < 0.5, "--label-smoothing must be below 0.5, where the labels stop counting.")
        require(self.loss == "sigmoid" or not self.label_smoothing, "--label-smoothing needs --loss sigmoid.")


def dpo_loss(seq_logp: Tensor, ref_seq_logp: Tensor, lengths: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """One loss per pair, and the implicit rewards. All tensors are (P, 2) for P pairs: chosen, then rejected."""
    divisor = lengths if args.average_logps else 1
    reward = args.beta * (seq_logp - ref_seq_logp) / divisor
    margin = reward[:, 0] - reward[:, 1]  # (P,)
    if args.loss == "sigmoid":
        loss = -(1 - args.label_smoothing) * F.logsigmoid(margin) - args.label_smoothing * F.logsigmoid(-margin)
    elif args.loss == "ipo":
        loss = (margin / args.beta - 1 / (2 * args.beta)) ** 2
    else:
        loss = F.relu(1 - margin)
    return loss - args.sft_weight * (seq_logp / divisor)[:, 0], reward


def forward_backward(policy: Model, data: Rows, rows: list[int], ref_logps: Tensor, args: Args) -> Results:
    """One batch, with a backward pass unless gradients are off. Every rank gets the results of all its pairs.

    A pack is a micro-batch without padding: this rank's share of the pairs, up to --pack-tokens at a time.
    """
    ref_seq_logp = ref_logps[rows].to(distributed.device())
    results = Results(len(rows))
    for pack in policy.packs(data.groups(rows), accumulate=True):
        pairs = pack.groups  # their places in the batch
        seq_logp = policy(pack).sum(-1).view(-1, 2)
        loss, reward = dpo_loss(seq_logp, ref_seq_logp[pairs], pack.lengths.view(-1, 2), args)
        if torch.is_grad_enabled():  # the batch's mean, times the ranks, because FSDP averages over them
            (loss.sum() * distributed.world() / len(rows)).backward()
        chosen, rejected = reward.unbind(-1)
        results.add(pairs, loss=loss, accuracy=stats.wins(chosen, rejected), margin=chosen - rejected)
        results.add(pairs, chosen_reward=chosen, rejected_reward=rejected)
    return results.sum_over_ranks()


def summarise(results: Results, prefix: str) -> dict[str, float]:
    """The mean of every column, over the pairs."""
    return {f"{prefix}/{name}": values.mean().item() for name, values in results.items()}


@torch.no_grad()
@memory.phase("evaluation")
def evaluate(policy: Model, data: Rows, ref_logps: Tensor, run: Run, args: Args) -> dict[str, float]:
    batches = in_batches(len(data), args.batch_size)
    results = Results.joined([forward_backward(policy, data, rows, ref_logps, args) for rows in batches])

    def measure(rows: slice) -> dict[str, float]:  # of all rows, and again of each source's
        part = results.of_rows(rows)
        return summarise(part, "eval") | stats.proportion("eval/accuracy", part["accuracy"])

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
    export_checkpoints(args.model, args.ref_model)  # if any of those names one

    # Data, and every check that needs no weights
    source = ModelSource(args.model, image_args=args.image_args)
    chat = Chat(source, args.chat_template, args.template_args)
    # Each row has two responses. `uses` would name any other column that this script reads.
    data = load_data(
        chat, args.data, args.eval_data, args.eval_size, args.max_length, args.columns, responses=2, uses=[]
    )
    if args.dry_run:
        return show_examples(chat, data.train, count=3)
    order = order_of(
        data.train, args.data_weights, args.batch_size, args.seed, args.epochs, args.max_steps, args.shuffle
    )
    rates = [learning_rate(step, order.steps, args) for step in range(1, order.steps + 1)]
    # A model that this script exported has a note of its reference, which --eval-only then compares it with.
    trained_against = source.note.get("reference") if args.eval_only else None
    if trained_against and source.note.get("quantize"):
        require(args.ref_model, f"{args.model} had a quantised reference. Use its run's flags, with --init-from RUN.")
    ref_source = source.reference(args.ref_model or trained_against, data.max_length)  # by default, `source` itself
    # Claims the run directory. A run that is already there must have had the same flags, code and inputs.
    run = Run(__file__, args, data, order.steps, work=workload(args), rates=rates, reference=ref_source)
    if run.finished:
        return
    args.max_length = data.max_length  # whose default follows the data

    # Model
    policy = load(ref_source, args)  # first the reference, whose log-probs are cached on disk. Most often it stays
    to_come = [] if args.eval_only else order.first_batches(after=run.start_step)  # each row that is still needed, once
    train_ref = reference_logps(policy, data.train, to_come)  # (rows of the data, 2)
    eval_ref = reference_logps(policy, data.eval, in_batches(len(data.eval), args.batch_size))
    if ref_source is not source:
        del policy  # so that the two are never in memory together
        policy = load(source, args)

    # Optimizer. `begin` checks that the costliest pack fits in memory, and then resumes from any checkpoint.
    optimizers = build_optimizers(policy, args)
    run.begin(policy, optimizers, costliest_pack(policy, data, order, workload(args)))

    # Training
    if run.evaluation_is_due(run.start_step, args.eval_every):
        run.log(run.start_step, evaluate(policy, data.eval, eval_ref, run, args))
    for step in run.steps(prefetch=order):  # those that remain, which are none with --eval-only
        rows, rate = order.rows(step), rates[step - 1]
        results = forward_backward(policy, data.train, rows, train_ref, args)
        grad_norm = distributed.total_norm(parameter.grad for parameter in policy.sharded_parameters)
        guards.check_finite(step, policy, grad_norm.item(), results["loss"], data.train, rows)
        optimizer_step(policy, optimizers, grad_norm, rate, args)
        if ref_source is source and not args.init_from:  # at step 1, and only then, the guard needs rewards of 0
            guards.check_reference(step, torch.cat([results["chosen_reward"], results["rejected_reward"]]) / args.beta)

        metrics = summarise(results, "train") | run.perf(data.train.groups(rows))
        metrics |= {"train/grad_norm": grad_norm.item(), "train/lr": rate, "train/samples": order.rows_seen(step)}
        run.log(step, metrics)
        if run.evaluation_is_due(step, args.eval_every):
            run.log(step, evaluate(policy, data.eval, eval_ref, run, args))
        if run.is_due(step, args.save_every):
            run.save(step)
    run.finish(chat)  # exports the model, with its tokenizer and this chat template


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
