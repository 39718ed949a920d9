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
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.utils import clip_grads_with_norm_
from torch.optim import Optimizer

from common import distributed, memory
from common.data import Chat, Data, Group, Rows, in_batches, load_data, order_of, show_examples
from common.failure import first_error_ends_the_job
from common.flags import Free, Inert, Sources, check_ranges, parse
from common.hub import ModelSource
from common.messages import require
from common.model import Divergence, HostAdamW, Model, Teacher, compute_dtype, load_weights, parallel, self_check
from common.rollouts import Collector, Engine, Rewards, Rollout, Sampler, Task, for_each_part, mean_metrics
from common.run import Run, Workload, costliest_pack, guards, sampler_prompt_tokens
from common.stats import Results


# A flag whose type is Free[...] may change when a run resumes.
@dataclass
class Args:
    model: str
    """The student, a Hugging Face model: its name on the Hub, or a folder."""
    data: Sources = field(default_factory=list)
    """Prompts: a file, a folder, a pattern, a Hub data set (NAME[:CONFIG][@SPLIT]), or `demo`. Or several.
    With --off-policy: chats, or prompts with responses, as for sft.py.
    Default: openai/gsm8k, or with an --environment `seeds`: blank rows, for which it makes its own tasks."""
    run_dir: Free[str | None] = None
    """Where logs, checkpoints and the model go. The same command resumes there. Default: runs/, named by the flags."""
    config: Free[str | None] = None
    """An earlier run's config.json, or a YAML file of flags. Flags on the command line win."""
    init_from: str | None = None
    """A checkpoint whose weights and optimizer state this run starts from. --model stays what it was."""
    on_edit: Free[Literal["stop", "resume", "restart"]] = "stop"
    """What to do if the code has changed since this run last started. `restart` sets the earlier run aside."""
    eval_only: bool = False
    """Evaluate, and train nothing."""

    # Rollouts
    reward: list[str] = field(default_factory=list)
    """Only logged: `math`, FILE.py:FUNCTION or MODULE:FUNCTION (as written for TRL), and model:NAME_OR_DIR."""
    reward_weights: list[float] = field(default_factory=list)
    """One weight for each --reward. Default: 1 each."""
    reward_timeout: Free[float] = 1800.0
    """Seconds that a reward function has for one group, before the run saves and stops. 0 is no limit."""
    group_size: int = 1
    """Episodes for each prompt."""
    max_new_tokens: int = 512
    """Tokens after which an episode is cut off. The results of its tools count too."""
    temperature: float = 1.0
    """For sampling and for both models' distributions alike."""
    eval_samples: int = 1
    """Episodes for each evaluation prompt."""

    # Several turns (docs/episodes.md)
    tools: list[str] = field(default_factory=list)
    """FILE.py:FUNCTION for each tool that the model may call, as written for TRL. They run with your rights."""
    environment: Sources = field(default_factory=list)
    """FILE.py:CLASS, as TRL's environment_factory, or with Gymnasium's reset and step.
    Or several, of which a row's `environment` column picks one. NAME=FILE.py:CLASS names it."""
    environment_args: str = "{}"
    """JSON for its constructor, as in '{"level": 2}'. With several, each may have its own under its name."""
    agent: str | None = None
    """FILE.py:FUNCTION, called with an OpenAI-style base_url, the prompt and the columns. It may return a reward."""
    max_turns: int | None = None
    """Calls of the model in one episode. Default: as many as its tokens allow."""
    tool_timeout: Free[float] = 300.0
    """Seconds for one call of a tool or an environment, or between two replies to an agent. 0 is no limit."""
    response_template: str | None = None
    """A JSON file that says how to read the model's tool calls, if no known pattern does."""

    # Where and when rollouts are sampled (docs/sampling.md)
    engine: Free[list[str]] = field(default_factory=list)
    """URLs of vLLM servers to sample from, in place of the built-in sampler."""
    engine_sync: Free[Literal["folder", "nccl"]] = "folder"
    """How weights reach them: through the run directory, or by a broadcast."""
    engine_timeout: Free[float] = 600.0
    """Seconds that a server has to start, come back, take the weights or finish a completion,
    before the run saves and stops."""
    max_staleness: int = 0
    """Steps by which a rollout's weights may lag. Above 0, later steps are sampled while this one trains."""
    inflight_updates: bool = True
    """With --no-inflight-updates, new weights wait for the running episodes, so that each is by one version."""

    # Distillation
    teacher: str | None = None
    """A model with the same tokenizer. Default: --model as it was before training, which needs a --teacher-context."""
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

    # Data
    data_weights: list[float] = field(default_factory=list)
    """Each source's share of the rows. Default: by its size."""
    shuffle: bool = True
    """With --no-shuffle, every epoch takes the rows in the order of their files."""
    eval_data: Sources = field(default_factory=list)
    """Rows to evaluate on, in any form that --data takes. Several sources are logged together and apart."""
    eval_size: int | None = None
    """Without --eval-data: rows to hold out, by prompt. 0 is none. Default: 5%, at most 512."""
    max_length: int | None = None
    """Longest prompt plus response, with any --teacher-context. Rows that are too long without it are dropped.
    Default: 4096, or the model's context if that is shorter."""
    columns: list[str] = field(default_factory=list)
    """Your names for our columns, as in `--columns prompt=query`."""
    chat_template: str = "auto"
    """`auto` for the tokenizer's, `none` for raw text plus EOS, or a Jinja file."""
    template_args: str = "{}"
    """JSON for the chat template, as in '{"enable_thinking": false}'."""
    dry_run: Free[bool] = False
    """Print the data report and rendered examples, then exit without loading weights."""

    # Speed and memory
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """For compute and the export. Trained weights and the optimizer are always fp32."""
    pack_tokens: Free[int | None] = None
    """Tokens in one forward pass on one rank. Trades memory for speed. Default: by the model and the device."""
    sampler_tokens: Free[int | None] = None
    """Tokens in one rank's key-value cache. Default: what a step can need, within the memory that is free."""
    activation_checkpointing: Free[bool] = False
    """Recompute each layer in the backward pass: far less memory for about a third more time."""
    optimizer_offload: Free[bool] = False
    """Keep the optimizer's state in host memory, and update there. Weights and gradients stay on the device."""
    cpu_offload: Free[bool] = False
    """Keep weights, gradients and the optimizer in host memory."""
    shard_size: Free[int | None] = None
    """Shard over this many ranks (one node's, say) and replicate across them. Default: shard over all."""
    expert_parallel: Free[int] = 1
    """Ranks that split the experts. Tokens then travel to their experts, which are never gathered all at once."""
    context_parallel: Free[int] = 1
    """Ranks that split each pack, for long rows or for more ranks than a batch has rows."""

    # Logging and saving
    eval_every: Free[int] = 100
    """Steps between evaluations. Any evaluation rows are also scored before the first step and after the last."""
    eval_from: Free[int] = 0
    """The step of the first evaluation."""
    stop_at: Free[str | None] = None
    """METRIC=VALUE, as in eval/loss=0.2: finish at the first evaluation that reaches it."""
    save_every: Free[int] = 200
    """Steps between checkpoints. The last step gets one too. With 0, only a run that is stopped saves one."""
    keep_checkpoints: Free[int] = 2
    """How many of the newest checkpoints stay on disk."""
    keep_best: Free[str | None] = None
    """Also keep, as best/, the model of the evaluation with the best value of this metric."""
    profile: Free[bool] = False
    """Write a torch profile of one step."""
    log_to: Free[list[Literal["tensorboard", "mlflow"]]] = field(default_factory=list)
    """Also log to these."""
    wandb_project: Free[str | None] = None
    """Also log to this Weights & Biases project."""
    logged_groups: Free[int] = 1
    """Groups from each step and each evaluation that go into rollouts.jsonl."""
    max_stalled_steps: Free[int] = 50
    """Stop after this many steps in a row with only cut-off completions. 0 never stops."""
    max_sampler_gap: Free[float] = 0.5
    """Stop if sampler and trainer log-probs differ by more than this, in nats a token, and by as much again for
    each step of lag. 0 never stops."""

    def inert_flags(self) -> Iterator[Inert]:
        """Those that cannot affect this run. Any that is set is reported at the start."""
        if self.divergence != "jsd":
            yield Inert("jsd_beta", needs="--divergence jsd")
        if self.off_policy:
            of_sampling = "group_size max_new_tokens eval_samples sampler_tokens max_staleness logged_groups"
            yield Inert(f"{of_sampling} max_stalled_steps max_sampler_gap", needs="a run without --off-policy")
        if not self.reward:
            yield Inert("reward_timeout", needs="--reward")
        if not self.max_staleness:
            yield Inert("inflight_updates", needs="--max-staleness")
        if not (self.tools or self.environment or self.agent):
            yield Inert("tool_timeout", needs="--tools, --environment or --agent")
        if self.engine:
            yield Inert("sampler_tokens", needs="the built-in sampler, without --engine")
        else:
            yield Inert("engine_sync engine_timeout", needs="--engine")

    def __post_init__(self) -> None:
        if self.eval_only and self.eval_data:  # nothing else need be read
            self.data, self.data_weights = self.eval_data, []
        self.data = self.data or ["seeds" if self.environment else "openai/gsm8k"]
        check_ranges(
            vars(self),
            positive="batch_size max_length pack_tokens lora_alpha shard_size keep_checkpoints max_new_tokens "
            "temperature eval_samples group_size sampler_tokens max_turns engine_timeout",
            non_negative="epochs max_steps lr warmup_steps weight_decay max_grad_norm seed lora_rank eval_size "
            "eval_every eval_from save_every logged_groups max_stalled_steps max_sampler_gap reward_timeout "
            "tool_timeout max_staleness",
        )
        require(self.lora_rank or not self.lora_alpha, "--lora-alpha does nothing without --lora-rank. Set both.")
        require(self.engine_sync == "folder" or not self.lora_rank, "Adapters go by folder. Leave --engine-sync out.")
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


def divergence_of(args: Args) -> Divergence:
    """of_student * KL(student || m) + of_teacher * KL(teacher || m), m = (1 - share) * student + share * teacher."""
    if args.divergence == "reverse":  # m is the teacher
        return Divergence(of_student=1, of_teacher=0, teacher_share=1)
    if args.divergence == "forward":  # m is the student
        return Divergence(of_student=0, of_teacher=1, teacher_share=0)
    beta = args.jsd_beta  # the generalised Jensen-Shannon divergence (arXiv:2306.13649, eq. 1)
    return Divergence(of_student=1 - beta, of_teacher=beta, teacher_share=beta)


def sampled_batch(rollouts: list[Rollout]) -> Batch:
    """A rollout is one prompt's group of episodes. Only the tokens that the student sampled are trained."""
    tokens = sum(episode.length for rollout in rollouts for episode in rollout.episodes)
    return Batch([rollout.group() for rollout in rollouts], [rollout.row for rollout in rollouts], tokens)


def stored_batch(data: Rows, rows: list[int]) -> Batch:
    """For --off-policy."""
    return Batch(data.groups(rows), rows, tokens=int(data.lengths[rows, 1].sum()))


def forward_backward(student: Model, teacher: Teacher, data: Rows, batch: Batch, args: Args) -> Results:
    """One batch, with a backward pass unless gradients are off. Every rank gets each row's sums over its tokens.

    A pack is a micro-batch without padding: this rank's share of the responses, up to --pack-tokens at a time.
    """
    group_of_response = [number for number, group in enumerate(batch.groups) for _ in group.sizes]
    owner, results = torch.tensor(group_of_response, device=distributed.device()), Results(len(batch.rows))
    room = teacher.context_lengths(data, batch.rows)  # by which the teacher's prompts are longer
    for pack in student.packs(batch.groups, split=True, accumulate=True, room=room):
        # Both models run. Only the total, which is the sum of the divergences, has a gradient. The rest are (R, L).
        total, divergence, entropy, token_logp = teacher.compare(
            pack, divergence_of(args), args.temperature, data, batch.rows
        )
        if torch.is_grad_enabled():  # the mean over tokens, times the ranks, because FSDP averages over them
            (total * distributed.world() / batch.tokens).backward()
        groups = owner[pack.responses]
        results.add(groups, tokens=pack.lengths, loss=pack.sum(divergence), entropy=pack.sum(entropy))
        if not args.off_policy:
            results.add(groups, sampler_gap=pack.sum((token_logp - pack.sampler_logp).abs()))
    return results.sum_over_ranks()


def summarise(results: Results, prefix: str) -> dict[str, float]:
    """The mean of every column over the trained tokens."""
    sums = {name: values.double().sum().item() for name, values in results.items()}
    tokens = sums.pop("tokens")
    return {f"{prefix}/{name}": total / tokens for name, total in sums.items() if tokens}


def summarise_rollouts(rollouts: list[Rollout], prefix: str) -> dict[str, float]:
    """Means over the episodes: of any reward and each of its sources, and of lengths, turns and tool calls."""
    metrics = mean_metrics(rollouts) | {"reward": torch.cat([each.rewards for each in rollouts]).nanmean().item()}
    return {f"{prefix}/{name}": value for name, value in metrics.items() if not math.isnan(value)}


def summarise_episodes(rollouts: list[Rollout], prefix: str) -> dict[str, float]:
    """Of all of them, and with several data sources or environments, of each one's too."""
    return summarise_rollouts(rollouts, prefix) | for_each_part(rollouts, partial(summarise_rollouts, prefix=prefix))


@torch.no_grad()
@memory.phase("evaluation")
def evaluate(
    student: Model, teacher: Teacher, collector: Collector | None, data: Rows, step: int, run: Run, args: Args
) -> dict[str, float]:
    """The divergence on the student's episodes of the held-out prompts, or with --off-policy on their responses."""
    metrics = {}
    if collector:  # with the seeds of step 0 each time, so that two evaluations differ only by the model
        rollouts = collector.collect(collector.submit(data, list(range(len(data))), args.eval_samples, step=0))
        run.log_episodes(step, collector.lines(rollouts[: args.logged_groups]), evaluation=True)
        batches, metrics = [sampled_batch(rollouts)], summarise_episodes(rollouts, "eval")
    else:
        batches = [stored_batch(data, rows) for rows in in_batches(len(data), args.batch_size)]
    results = Results.joined([forward_backward(student, teacher, data, batch, args) for batch in batches])
    by_row = {"eval/loss": results["loss"] / results["tokens"].mean()}
    return metrics | run.evaluation(lambda rows: summarise(results.of_rows(rows), "eval"), by_row)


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
    adamw = HostAdamW if args.optimizer_offload else torch.optim.AdamW
    return [adamw(parameters, args.lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=args.weight_decay, fused=True)]


def optimizer_step(student: Model, optimizers: list[Optimizer], grad_norm: Tensor, rate: float, args: Args) -> None:
    """Clip, step, and clear the gradients. A parameter group keeps the ratio to --lr that it was made with."""
    if 0 < args.max_grad_norm < grad_norm:
        clip_grads_with_norm_(student.parameters(), args.max_grad_norm, grad_norm, foreach=False)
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
        trainable=trainable,
    )


def shard(model: Model, args: Args) -> Model:
    """FSDP2: each block is gathered in the compute precision when it runs. Gradients are summed in fp32."""
    mesh = distributed.device_mesh(args.shard_size)
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if args.cpu_offload else OffloadPolicy()
    options: dict[str, Any] = {"mp_policy": precision, "offload_policy": offload, "reshard_after_forward": True}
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
    prompt_tokens = sampler_prompt_tokens(data, workload(args), source.max_length(args.max_length))
    if args.engine:
        return Engine(source, task.stop_ids, prompt_tokens, run.dir, args)
    return Sampler.for_training(build(source, args, trainable=False), task.stop_ids, prompt_tokens, args)


def main(args: Args) -> None:
    distributed.start()

    # Data, and every check that needs no weights
    source, work = ModelSource(args.model), workload(args)
    chat = Chat(source, args.chat_template, args.template_args)
    max_length = source.max_length(args.max_length)
    task = Task(chat, args)  # how an episode runs: one turn, or with the tools, environment or agent
    data = load_data(
        chat,
        args.data,
        args.eval_data,
        args.eval_size,
        max_length,
        args.columns,
        responses=work.responses,  # on policy, a row holds only a prompt
        every_turn=work.every_turn,
        reserve=work.new_tokens,
        uses=[args.teacher_context] if args.teacher_context else [],
        tools=task.schemas,
        may_be_blank=bool(args.environment or args.agent),  # those can write their own prompts
    )
    if args.dry_run:
        return show_examples(chat, data.train, count=3)
    order = order_of(
        data.train, args.data_weights, args.batch_size, args.seed, args.epochs, args.max_steps, args.shuffle
    )
    rates = [learning_rate(step, order.steps, args) for step in range(1, order.steps + 1)]
    teacher = Teacher(chat, data, work, args)  # without weights yet. It checks tokenizer, template and contexts
    task.leave_room(teacher.longest_context)  # episodes end early enough that its context fits too
    # Rewards are only logged.
    scorer = None if args.off_policy else Rewards(chat, task, [data.train, data.eval], order, args, required=False)
    # Claims the run directory. A run that is already there must have had the same flags, code and inputs.
    inputs = {"teacher": teacher.source.fingerprint}
    run = Run(__file__, args, data, order.steps, inputs, work=work, rates=rates, rewards=scorer)
    if run.finished:
        return

    # Models
    sampler = None if args.off_policy else build_sampler(source, task, data, run, args)
    student = load(source, args)
    teacher_model = student if student_can_teach(args) else load(teacher.source, args, trainable=False)
    teacher.prepare(teacher_model, student)
    collector, watches = None, None  # off policy, `run.begin` only watches that the weights move
    if sampler and scorer:  # on policy, as wherever there is a collector below
        collector = Collector(sampler, task, scorer, data.train, order, args)  # samples and scores groups of episodes
        watches = guards.for_distillation(student, args)  # they see what `run.log` gets, and may stop the run
        scorer.load_models(student.dtype, args.pack_tokens)
        sampler.prepare(student)  # it takes its memory now, so that the check below counts it

    # Optimizer. `begin` checks that the costliest pack fits in memory, resumes any checkpoint, and logs the kernels.
    optimizers, kernels = build_optimizers(student, args), sampler.describe() if sampler else {}
    run.begin(student, optimizers, costliest_pack(student, data, order, work), watches, kernels, teacher)
    if collector:
        collector.publish(student, run.start_step)  # the sampler gets the student's weights

    # Training
    if run.evaluation_is_due(run.start_step, args.eval_every):
        run.log(run.start_step, evaluate(student, teacher, collector, data.eval, run.start_step, run, args))
    for step in run.steps(prefetch=order if args.off_policy else None):  # those that remain
        if collector and sampler:
            rollouts = collector.collect_step(step)
            batch = sampled_batch(rollouts)
            sampler.release()  # it lends its memory to the update, until `publish`
        else:
            batch = stored_batch(data.train, order.rows(step))

        results, rate = forward_backward(student, teacher, data.train, batch, args), rates[step - 1]
        grad_norm = distributed.total_norm(parameter.grad for parameter in student.parameters())
        guards.check_finite(step, student, grad_norm.item(), results["loss"], data.train, batch.rows)
        optimizer_step(student, optimizers, grad_norm, rate, args)

        metrics = summarise(results, "train") | {"train/grad_norm": grad_norm.item(), "train/lr": rate}
        metrics["train/samples"] = order.rows_seen(step) * (1 if args.off_policy else args.group_size)
        if collector:
            collector.publish(student, step)
            metrics |= summarise_episodes(rollouts, "train") | collector.perf()
            metrics["train/staleness"] = max(rollout.staleness(step) for rollout in rollouts)
            run.log_episodes(step, collector.lines(rollouts[: args.logged_groups]))
        run.log(step, metrics | run.perf(batch.groups))
        if run.evaluation_is_due(step, args.eval_every):
            run.log(step, evaluate(student, teacher, collector, data.eval, step, run, args))
        if run.is_due(step, args.save_every):
            run.save(step)
    if collector:
        collector.close()
    run.finish(chat)  # exports the student, with its tokenizer and this chat template


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
