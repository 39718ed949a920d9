"""Distillation over the whole vocabulary: on-policy (arXiv:2306.13649), or on the data's own responses.

    loss = mean over tokens of D(student(. | all before the token), teacher(. | the same))

    torchrun --nproc_per_node 8 distill.py --model Qwen/Qwen2.5-0.5B-Instruct --teacher Qwen/Qwen2.5-7B-Instruct

The student samples episodes as in grpo.py, and learns the teacher's whole distribution at each token that it sampled.
As in the paper, no gradient goes through the sampling. So there is no advantage, ratio or clip, and a reward is only a
metric. With --teacher-context the teacher is shown more than the student, and may then be the starting model itself.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import Optimizer

from common import distributed, memory
from common.data import Chat, Data, Group, Order, Rows, in_batches, load_data, order_of, show_examples
from common.failure import first_error_ends_the_job
from common.flags import (
    DataFlags,
    Default,
    EpisodeFlags,
    Inert,
    MemoryFlags,
    RunFlags,
    SamplingFlags,
    Sources,
    check_ranges,
    parse,
)
from common.hub import ModelSource
from common.messages import require
from common.model import AdamW, Divergence, HostAdamW, Model, Teacher, compute_dtype, load_weights, parallel, self_check
from common.rollouts import Collector, Engine, Rewards, Rollout, Sampler, Task, summaries
from common.run import Run, Workload, costliest_pack, export_checkpoints, guards, sampler_prompt_tokens
from common.stats import Results

REVERSE_KL = Divergence(of_student=1, of_teacher=0, teacher_share=1)


# The inherited flags are in common/flags/sections.py. One of the type `Free[...]` may change when a run resumes.
@dataclass
class Args(RunFlags, DataFlags, MemoryFlags, EpisodeFlags, SamplingFlags):
    model: str
    """The student: a model or adapter, on the Hub or in a folder. Or a run directory, or RUN/checkpoints/step-N."""
    data: Sources = field(default_factory=list)
    """Prompts: a file, a folder, a pattern, a Hub data set (NAME[:CONFIG][@SPLIT]), or `demo`. Or several.
    With --off-policy: chats, or prompts with responses, as for sft.py.
    Default: openai/gsm8k, or with an --environment `seeds`: blank rows, for which it makes its own tasks."""

    # Rollouts
    reward: list[str] = field(default_factory=list)
    """Only logged: `math`, FILE.py:FUNCTION or MODULE:FUNCTION (as written for TRL), and model:NAME_OR_DIR."""
    reward_weights: list[float] = field(default_factory=list)
    """One weight for each --reward. Default: 1 each."""
    group_size: int = 1
    """Episodes for each prompt."""
    max_new_tokens: int = Default(512)
    """Tokens after which an episode is cut off. The results of its tools count too."""
    temperature: float = 1.0
    """For sampling and for both models' distributions alike. An evaluation is at 1."""
    eval_samples: int = 1
    """Episodes for each evaluation prompt."""

    # Distillation
    teacher: str | None = None
    """A model with the same tokenizer. Default: --model as it was before training, which needs a --teacher-context."""
    quantize_teacher: Literal["nf4"] | None = None
    """Hold the linear weights of --teacher in 4 bits."""
    teacher_context: str | None = None
    """A column that only the teacher sees, such as a hint, a document or a solution. It opens the first user turn."""
    divergence: Literal["reverse", "forward", "jsd"] = "reverse"
    """KL(student || teacher) seeks the teacher's modes, KL(teacher || student) covers them, and jsd lies between."""
    jsd_beta: float = 0.5
    """For jsd: the teacher's share of the mixture. Towards 0 it acts like forward, and towards 1 like reverse."""
    off_policy: bool = False
    """Sample nothing, and train on every assistant turn of the data."""

    # Optimisation
    batch_size: int = 64
    """Rows in one step, over all ranks."""
    epochs: float = 1.0
    """Passes over the data."""
    max_steps: int | None = None
    """Steps in the run. Wins over --epochs."""
    lr: float = 1e-5
    """Peak learning rate of AdamW."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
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
        if self.divergence != "jsd":
            yield Inert("jsd_beta", needs="--divergence jsd")
        if self.off_policy:
            of_sampling = "group_size max_new_tokens eval_samples sampler_tokens max_staleness logged_groups"
            yield Inert(f"{of_sampling} max_stalled_steps max_sampler_gap", needs="a run without --off-policy")
        if not self.reward:
            yield Inert("reward_timeout", needs="--reward")
        yield from super().inert_flags()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data = self.data or ["seeds" if self.environment else "openai/gsm8k"]
        check_ranges(
            vars(self),
            positive="batch_size lora_alpha max_new_tokens temperature eval_samples group_size",
            non_negative="epochs max_steps lr warmup_steps weight_decay max_grad_norm seed lora_rank",
        )
        require(self.lora_rank or not self.lora_alpha, "--lora-alpha does nothing without --lora-rank. Set both.")
        require(self.lora_rank or not self.quantize, "--quantize holds only frozen weights. Add --lora-rank 16.")
        has_own_teacher = self.teacher not in (None, self.model)
        require(has_own_teacher or not self.quantize_teacher, "--quantize-teacher needs another model as --teacher.")
        require(0 < self.jsd_beta < 1, "--jsd-beta must be between 0 and 1, at which the loss would vanish.")
        require(
            not (self.off_policy and (self.reward or self.tools or self.environment or self.agent or self.engine)),
            "--off-policy samples nothing. Leave out --reward, --tools, --environment, --agent and --engine.",
        )


# Shapes: R responses in a pack, and L trained tokens in the longest of those.


class Batch(NamedTuple):
    groups: list[Group]  # a prompt and its responses, as token ids
    rows: list[int]  # of the data, one for each group
    tokens: int  # that are trained, over all ranks
    is_sampled: bool


def divergence_of(args: Args) -> Divergence:
    """of_student * KL(student || m) + of_teacher * KL(teacher || m), m = (1 - share) * student + share * teacher."""
    if args.divergence == "reverse":  # m is the teacher
        return REVERSE_KL
    if args.divergence == "forward":  # m is the student
        return Divergence(of_student=0, of_teacher=1, teacher_share=0)
    beta = args.jsd_beta  # the generalised Jensen-Shannon divergence (arXiv:2306.13649, eq. 1)
    return Divergence(of_student=1 - beta, of_teacher=beta, teacher_share=beta)


def sampled_batch(rollouts: list[Rollout]) -> Batch:
    """A rollout is one prompt's group of episodes. Only the tokens that the student sampled are trained."""
    tokens = sum(episode.length for rollout in rollouts for episode in rollout.episodes)
    groups = [rollout.group() for rollout in rollouts]
    return Batch(groups, [rollout.row for rollout in rollouts], tokens, is_sampled=True)


def stored_batch(data: Rows, rows: list[int]) -> Batch:
    """For --off-policy."""
    return Batch(data.groups(rows), rows, tokens=int(data.lengths[rows, 1].sum()), is_sampled=False)


def forward_backward(
    student: Model, teacher: Teacher, data: Rows, batch: Batch, kind: Divergence, temperature: float
) -> Results:
    """One batch, with a backward pass unless gradients are off. Every rank gets each row's sums over its tokens.

    A pack is a micro-batch without padding: this rank's share of the responses, up to --pack-tokens at a time.
    """
    group_of_response = [number for number, group in enumerate(batch.groups) for _ in group.sizes]
    owner, results = torch.tensor(group_of_response, device=distributed.device()), Results(len(batch.rows))
    room = teacher.context_lengths(data, batch.rows)  # by which the teacher's prompts are longer
    for pack in student.packs(batch.groups, split=True, accumulate=True, room=room):
        # Both models run. Only the total, which is the sum of the divergences, has a gradient. The rest are (R, L).
        total, divergence, entropy, token_logp = teacher.compare(pack, kind, temperature, data, batch.rows)
        if torch.is_grad_enabled():  # the mean over tokens, times the ranks, because FSDP averages over them
            (total * distributed.world() / batch.tokens).backward()
        groups = owner[pack.responses]
        results.add(groups, tokens=pack.lengths, loss=pack.sum(divergence), entropy=pack.sum(entropy))
        if batch.is_sampled:
            results.add(groups, sampler_gap=pack.sum((token_logp - pack.sampler_logp).abs()))
    return results.sum_over_ranks()


def summarise(results: Results, prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": mean for name, mean in results.means().items()}


def update(
    student: Model,
    teacher: Teacher,
    optimizers: list[Optimizer],
    data: Rows,
    batch: Batch,
    step: int,
    rate: float,
    args: Args,
) -> dict[str, float]:
    """One optimizer step. Returns its metrics."""
    results = forward_backward(student, teacher, data, batch, divergence_of(args), args.temperature)
    grad_norm = distributed.total_norm(parameter.grad for parameter in student.sharded_parameters)
    guards.check_finite(step, student, grad_norm.item(), results["loss"], data, batch.rows)
    optimizer_step(student, optimizers, grad_norm, rate, args)
    return summarise(results, "train") | {"train/grad_norm": grad_norm.item(), "train/lr": rate}


@torch.no_grad()
def evaluate(student: Model, teacher: Teacher, data: Rows, batches: list[Batch], run: Run) -> dict[str, float]:
    """The reverse KL at temperature 1, whatever trains, so that runs can be compared."""
    results = Results.joined([forward_backward(student, teacher, data, batch, REVERSE_KL, 1.0) for batch in batches])
    by_row = {"eval/loss": results["loss"] / results["tokens"].mean()}
    return run.evaluation(lambda rows: summarise(results.of_rows(rows), "eval"), by_row)


@memory.phase("evaluation")
def evaluate_on_policy(
    student: Model, teacher: Teacher, collector: Collector, data: Rows, step: int, run: Run, args: Args
) -> dict[str, float]:
    """On the student's episodes. Their seeds are step 0's each time, so that evaluations differ only by the model."""
    rows = list(range(len(data)))
    rollouts = collector.collect(collector.submit(data, rows, args.eval_samples, step=0, temperature=1.0))
    run.log_episodes(step, collector.lines(rollouts[: args.logged_groups]), evaluation=True)
    with collector.lending_memory(student):  # as a training step has it
        metrics = evaluate(student, teacher, data, [sampled_batch(rollouts)], run)
    return summaries.together_and_apart(rollouts, summaries.of_episodes, "eval") | metrics


@memory.phase("evaluation")
def evaluate_off_policy(student: Model, teacher: Teacher, data: Rows, run: Run, args: Args) -> dict[str, float]:
    batches = [stored_batch(data, rows) for rows in in_batches(len(data), args.batch_size)]
    return evaluate(student, teacher, data, batches, run)


def learning_rate(step: int, steps: int, args: Args) -> float:
    """The rate of `step`, counted from 1. Neither the first step nor the last is wasted on a rate of 0."""
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    done = (step - 1 - args.warmup_steps) / (steps - args.warmup_steps)
    return args.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.lr_schedule]


def student_can_teach(args: Args) -> bool:
    """Under LoRA, the student with its adapters off is the starting model."""
    return args.lora_rank > 0 and args.teacher in (None, args.model)


def workload(args: Args) -> Workload:
    """What a step holds, for `main` and for tools such as sweeps.fit."""
    teacher = args.teacher or args.model
    frozen = [] if student_can_teach(args) else [teacher]
    if args.off_policy:
        return Workload(args.batch_size, responses=1, every_turn=True, frozen=frozen, teacher=teacher)
    return Workload(
        rows=args.batch_size,
        responses=0,  # the data's rows hold only prompts
        samples=args.group_size,
        new_tokens=args.max_new_tokens,
        cache_tokens=args.sampler_tokens,
        frozen=frozen,
        teacher=teacher,
        rewards=args.reward,
        any_context=bool(args.environment or args.agent),  # those write their own prompts
        staleness=args.max_staleness,
        engine=bool(args.engine),
    )


def build_optimizers(student: Model, args: Args) -> list[Optimizer]:
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    adamw = HostAdamW if args.optimizer_offload else AdamW  # torch's, but called on each rank's shards
    return [adamw(parameters, args.lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=args.weight_decay, fused=True)]


def optimizer_step(student: Model, optimizers: list[Optimizer], grad_norm: Tensor, rate: float, args: Args) -> None:
    """Clip, step, and clear the gradients. A parameter group keeps the ratio to --lr that it was made with."""
    if 0 < args.max_grad_norm < grad_norm:
        distributed.clip_gradients(student.sharded_parameters, args.max_grad_norm, grad_norm)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * (group.setdefault("peak_lr", group["lr"]) / args.lr)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def build(source: ModelSource, args: Args, trainable: bool = True) -> Model:
    """A model without weights yet. Only the student gets adapters."""
    is_student = source.name == args.model
    return Model(
        source,
        compute_dtype(args.precision),
        max_length=source.max_length(args.max_length),
        pack_tokens=args.pack_tokens,
        activation_checkpointing=args.activation_checkpointing,
        lora_rank=args.lora_rank if is_student else 0,
        lora_alpha=args.lora_alpha,
        lora_experts=args.lora_experts and is_student,
        freeze_router=args.freeze_router and is_student,
        quantize=args.quantize if is_student else args.quantize_teacher,
        trainable=trainable,
    )


def shard(model: Model, args: Args) -> Model:
    """FSDP2: each block is gathered in the compute precision when it runs. Gradients are summed in fp32."""
    mesh = distributed.device_mesh(args.shard_size)
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if args.cpu_offload else OffloadPolicy()
    options: dict[str, Any] = {"mp_policy": precision, "offload_policy": offload, "reshard_after_forward": True}
    options["ignored_params"] = parallel.left_whole(model, args.cpu_offload)  # on one rank, the frozen weights
    expert_parallel = args.expert_parallel if model.experts else 1  # one of the two models may be dense
    if expert_mesh := parallel.split(model, args.shard_size, expert_parallel, args.context_parallel):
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


def build_sampler(source: ModelSource, task: Task, data: Data, run: Run, args: Args) -> Sampler | Engine:
    """The vLLM servers, or else an unsharded copy of the model on each rank."""
    prompt_tokens = sampler_prompt_tokens(data, workload(args), data.max_length)
    if args.engine:
        return Engine(source, task.stop_ids, prompt_tokens, run.dir, args)
    return Sampler.for_training(build(source, args, trainable=False), task.stop_ids, prompt_tokens, args)


def load_student_and_teacher(source: ModelSource, teacher: Teacher, args: Args) -> Model:
    """Returns the student, and gives `teacher` its weights."""
    student = load(source, args)
    teacher.prepare(student if student_can_teach(args) else load(teacher.source, args, trainable=False), student)
    return student


def claim_run(data: Data, teacher: Teacher, rates: list[float], args: Args, scorer: Rewards | None = None) -> Run:
    """A run that is already in the run directory must have had the same flags, code and inputs."""
    inputs = {"teacher": teacher.source.fingerprint}
    run = Run(__file__, args, data, len(rates), inputs, work=workload(args), rates=rates, rewards=scorer)
    args.max_length = data.max_length  # whose default follows the data
    return run


def train_on_policy(task: Task, data: Data, teacher: Teacher, order: Order, rates: list[float], args: Args) -> None:
    task.leave_room(teacher.longest_context)  # episodes end early enough that the teacher's context fits too
    scorer = Rewards(data.chat, task, [data.train, data.eval], order, args, required=False)  # they are only logged
    run = claim_run(data, teacher, rates, args, scorer)
    if run.finished:
        return

    # Models
    sampler = build_sampler(data.chat.source, task, data, run, args)
    student = load_student_and_teacher(data.chat.source, teacher, args)
    collector = Collector(sampler, task, scorer, data.train, order, args)  # samples and scores groups of episodes
    scorer.load_models(student.dtype, args.pack_tokens)
    sampler.prepare(student)  # it takes its memory now, so that the check below counts it

    # Optimizer. `begin` checks that the costliest pack fits in memory, resumes any checkpoint, and logs the kernels.
    optimizers = build_optimizers(student, args)
    watches = guards.for_distillation(student, args)  # they see what `run.log` gets, and may stop the run
    costliest = costliest_pack(student, data, order, workload(args))
    run.begin(student, optimizers, costliest, watches, sampler.describe(), teacher)
    collector.publish(student, run.start_step)  # the sampler gets the student's weights

    # Training
    if run.evaluation_is_due(run.start_step, args.eval_every):
        run.log(run.start_step, evaluate_on_policy(student, teacher, collector, data.eval, run.start_step, run, args))
    for step in run.steps():  # those that remain, which are none with --eval-only
        rollouts = collector.collect_step(step)
        batch = sampled_batch(rollouts)
        sampler.release()  # it lends its memory to the update, until `publish`
        metrics = update(student, teacher, optimizers, data.train, batch, step, rates[step - 1], args)
        collector.publish(student, step)

        metrics |= summaries.together_and_apart(rollouts, summaries.of_episodes, "train") | collector.perf()
        metrics["train/samples"] = order.rows_seen(step) * args.group_size
        metrics["train/staleness"] = max(rollout.staleness(step) for rollout in rollouts)
        run.log_episodes(step, collector.lines(rollouts[: args.logged_groups]))
        run.log(step, metrics | run.perf(batch.groups))
        if run.evaluation_is_due(step, args.eval_every):
            run.log(step, evaluate_on_policy(student, teacher, collector, data.eval, step, run, args))
        if run.is_due(step, args.save_every):
            run.save(step)
    collector.close()
    run.finish(data.chat)  # exports the student, with its tokenizer and this chat template


def train_off_policy(data: Data, teacher: Teacher, order: Order, rates: list[float], args: Args) -> None:
    run = claim_run(data, teacher, rates, args)
    if run.finished:
        return
    student = load_student_and_teacher(data.chat.source, teacher, args)
    optimizers = build_optimizers(student, args)
    run.begin(student, optimizers, costliest_pack(student, data, order, workload(args)), teacher=teacher)

    if run.evaluation_is_due(run.start_step, args.eval_every):
        run.log(run.start_step, evaluate_off_policy(student, teacher, data.eval, run, args))
    for step in run.steps(prefetch=order):
        batch = stored_batch(data.train, order.rows(step))
        metrics = update(student, teacher, optimizers, data.train, batch, step, rates[step - 1], args)
        run.log(step, metrics | {"train/samples": order.rows_seen(step)} | run.perf(batch.groups))
        if run.evaluation_is_due(step, args.eval_every):
            run.log(step, evaluate_off_policy(student, teacher, data.eval, run, args))
        if run.is_due(step, args.save_every):
            run.save(step)
    run.finish(data.chat)


def main(args: Args) -> None:
    distributed.start()
    export_checkpoints(args.model, args.teacher, *args.reward)  # if any of those names one

    # Data, and every check that needs no weights
    source, work = ModelSource(args.model, image_args=args.image_args), workload(args)
    chat = Chat(source, args.chat_template, args.template_args)
    task = Task(chat, args)  # how an episode runs: one turn, or with the tools, environment or agent
    data = load_data(
        chat,
        args.data,
        args.eval_data,
        args.eval_size,
        args.max_length,
        args.columns,
        responses=work.responses,  # on policy, a row holds only a prompt
        every_turn=work.every_turn,
        reserve=work.new_tokens,
        uses=[],
        context=args.teacher_context,  # which is kept out of the student's prompt
        tools=task.schemas,
        may_be_blank=bool(args.environment or args.agent),  # those can write their own prompts
    )
    teacher = Teacher(chat, data, work, args)  # without weights yet. It checks tokenizer, template and contexts
    if args.dry_run:
        show_examples(chat, data.train, count=3)
        return teacher.show_examples(data.train, count=3)
    order = order_of(
        data.train, args.data_weights, args.batch_size, args.seed, args.epochs, args.max_steps, args.shuffle
    )
    rates = [learning_rate(step, order.steps, args) for step in range(1, order.steps + 1)]
    if args.off_policy:
        train_off_policy(data, teacher, order, rates, args)
    else:
        train_on_policy(task, data, teacher, order, rates, args)


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
