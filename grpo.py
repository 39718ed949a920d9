"""Group relative policy optimisation (arXiv:2402.03300) and its variants.

    loss = -mean over tokens of min(ratio * A, clip(ratio) * A) + kl_coef * KL(pi || ref)
    A = (reward - its group's mean) / its group's deviation

    torchrun --nproc_per_node 8 grpo.py --model Qwen/Qwen2.5-0.5B-Instruct --data openai/gsm8k --reward math

An episode is one completion, or many turns with --tools, --environment or --agent. One advantage serves all of it, and
only the tokens that were sampled are trained.
The defaults depart from the paper as DAPO does: a mean over the update's tokens, a wider upper clip, and no KL term.
On policy the loss stays near 0 while the model learns. Watch train/reward and train/flat_groups instead.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import Optimizer

from common import distributed, memory
from common.data import Chat, Data, Group, Order, Rows, load_data, order_of, show_examples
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
from common.model import AdamW, HostAdamW, Model, compute_dtype, load_weights, lora, parallel, self_check
from common.rollouts import Collector, Engine, Rewards, Rollout, Sampler, Task, is_flat, rewards_of, summaries
from common.run import Run, Workload, costliest_pack, export_checkpoints, guards, sampler_prompt_tokens
from common.stats import Results

# Each loss's own clip range, (low, high), from its paper. CISPO's has no lower end.
CLIPS = {"dapo": (0.2, 0.28), "grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}


# The inherited flags are in common/flags/sections.py. One of the type `Free[...]` may change when a run resumes.
@dataclass
class Args(RunFlags, DataFlags, MemoryFlags, EpisodeFlags, SamplingFlags):
    model: str
    """A Hugging Face model or adapter, on the Hub or in a folder. Or a run directory, or RUN/checkpoints/step-N."""
    data: Sources = field(default_factory=list)
    """Prompts: a file, a folder, a pattern, a Hub data set (NAME[:CONFIG][@SPLIT]), or `demo`. Or several.
    Default: openai/gsm8k, or with an --environment `seeds`: blank rows, for which it makes its own tasks."""

    # Rollouts
    reward: list[str] = field(default_factory=list)
    """One or more of `math`, FILE.py:FUNCTION or MODULE:FUNCTION (as written for TRL), and model:NAME_OR_DIR.
    Default: math. An --environment or --agent may bring its own, and has no default."""
    reward_weights: list[float] = field(default_factory=list)
    """One weight for each --reward. Default: 1 each."""
    quantize_reward: Literal["nf4"] | None = None
    """Hold the linear weights of each model:NAME in 4 bits."""
    task_reward: str | None = None
    """The reward that says whether a task is solved, or `total`. pass@k and refills go by it.
    Default: the environment's or agent's own, else math, else the only function. Otherwise there is no pass@k."""
    failure_reward: float | None = None
    """What an episode scores that runs into a limit before its verdict. Default: 0. Where rewards are negative, it is
    last in its group, and an evaluation with failures has no mean reward."""
    group_size: int = 8
    """Episodes for each prompt."""
    max_new_tokens: int = Default(512)
    """Tokens after which an episode is cut off. The results of its tools count too."""
    temperature: float = 1.0
    """For sampling and for the log-probs alike."""
    refill_rounds: int = 0
    """Dynamic sampling: replace groups with equal task rewards by new prompts, in up to this many more rounds."""
    eval_samples: int = 4
    """Completions for each evaluation prompt: the largest k in pass@k."""
    eval_greedy: bool = False
    """Evaluate on one episode for each prompt, of the likeliest tokens."""
    eval_temperature: float = 1.0
    """An evaluation does not follow --temperature, so that runs which differ in that can be compared."""
    eval_top_p: float = 1.0
    """An evaluation draws from the likeliest tokens that make up this much probability. Training draws from all."""
    eval_max_new_tokens: int | None = None
    """An episode's tokens in an evaluation. Default: --max-new-tokens."""
    pass_reward: float = 1.0
    """The task reward at which a completion counts as a pass."""

    # GRPO
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """docs/algorithms.md gives each formula. The whole of Dr. GRPO is dr_grpo with --advantage mean."""
    advantage: Literal["standardised", "mean", "leave_one_out", "leave_one_out_standardised"] = "standardised"
    """Subtract the group's mean and divide by its deviation; only subtract; or go by the group's other episodes."""
    clip_low: float | None = None
    """The ratio is clipped at 1 - this. Default: as in the loss's paper."""
    clip_high: float | None = None
    """The ratio is clipped at 1 + this. Default: as in the loss's paper."""
    minibatches: int = 1
    """A step's groups are dealt, whole, into this many optimizer updates. In the first, the ratio is 1."""
    updates_per_step: int = 1
    """Passes over those mini-batches. A step makes up to --minibatches times this many updates."""
    kl_coef: float = 0.0
    """Weight of the KL to the starting model. At 0, no reference is loaded."""
    ref_model: str | None = None
    """The reference of that KL. Default: --model as it was before training."""
    mask_truncated: bool = False
    """Do not train on completions that were cut off."""
    importance_cap: float | None = None
    """Weight each token by trainer / sampler probability, up to this cap, or `inf`. Default: 2 with --max-staleness."""
    mask_ratio_below: float = 0.0
    """No policy loss for a completion whose geometric mean of trainer / sampler probability is below this."""
    mask_ratio_above: float | None = None
    """Likewise, above this."""
    drop_gap_above: float | None = None
    """Leave out an episode whose mean of exp(|trainer - sampler log-prob|) is above this. It costs a forward pass."""

    # Optimisation
    batch_size: int = 32
    """Prompts in one step, over all ranks."""
    epochs: float = 1.0
    """Passes over the data."""
    max_steps: int | None = None
    """Steps in the run. Wins over --epochs."""
    lr: float = 1e-6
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

    @property
    def only_advantages_teach(self) -> bool:
        """Return False if you add a term that learns without an advantage, such as an entropy bonus or distillation.

        While it is True, a reward is required, a run of flat groups is stopped, and episodes whose advantage is 0 are
        skipped (train/skipped), which also leaves them out of means such as train/entropy.
        """
        return True

    def inert_flags(self) -> Iterator[Inert]:
        """The flags that cannot affect this run. Any that is set is reported at the start."""
        if self.minibatches == self.updates_per_step == 1:  # the ratio is then always 1
            needs = "--minibatches or --updates-per-step above 1"
            yield Inert("clip_low clip_high", needs)
            yield Inert("loss", needs, acts_as={"cispo": "dapo", "gspo": "grpo"}.get(self.loss, self.loss))
        if not any(spec.startswith("model:") for spec in self.reward):
            yield Inert("quantize_reward", needs="--reward model:NAME")
        if self.eval_greedy:
            yield Inert("eval_samples eval_temperature eval_top_p", needs="an evaluation without --eval-greedy")
        yield from super().inert_flags()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data = self.data or ["seeds" if self.environment else "openai/gsm8k"]
        self.reward = self.reward or ([] if self.environment or self.agent else ["math"])
        if self.max_staleness and self.importance_cap is None:
            self.importance_cap = 2.0
        check_ranges(
            vars(self),
            positive="batch_size lora_alpha max_new_tokens temperature eval_samples updates_per_step mask_ratio_above "
            "eval_max_new_tokens eval_temperature eval_top_p minibatches",
            non_negative="epochs max_steps lr warmup_steps weight_decay max_grad_norm seed lora_rank refill_rounds "
            "clip_low clip_high kl_coef mask_ratio_below",
        )
        require(self.lora_rank or not self.lora_alpha, "--lora-alpha does nothing without --lora-rank. Set both.")
        require(self.lora_rank or not self.quantize, "--quantize holds only frozen weights. Add --lora-rank 16.")
        require(self.kl_coef or not self.ref_model, "--ref-model does nothing without --kl-coef. Set both.")
        require(self.importance_cap is None or self.importance_cap > 0, "--importance-cap must be above 0, or inf.")
        require(self.drop_gap_above is None or self.drop_gap_above > 1, "--drop-gap-above must be over 1: no gap is 1.")
        require(math.isfinite(self.failure_reward or 0), "--failure-reward must be a finite number.")
        require(self.eval_top_p <= 1, "--eval-top-p is a probability, so it must be 1 at most.")
        require(
            self.minibatches <= self.batch_size, "Groups are dealt whole, so --minibatches cannot pass --batch-size."
        )
        require(self.group_size > 1, "--group-size must be 2 or more: advantages compare a prompt's completions.")
        require(
            self.mask_ratio_below < 1 < (self.mask_ratio_above or 2),
            "--mask-ratio-below must be under 1 and --mask-ratio-above over 1, or on-policy completions are masked.",
        )


# Shapes: P prompts, G episodes of each, R responses in a pack, and L sampled tokens in the longest of those.
# A rollout is one prompt's group of episodes. A reward of NaN stands for an episode to which no reward applied.
# An episode is one response, unless its agent or template rewrote the history. Each rewrite then starts another.


class Batch(NamedTuple):
    """The responses of an update that need a forward pass. Each list and tensor has one entry for each of them."""

    groups: list[Group]  # the same responses as token ids, under their prompts
    rows: list[int]  # of the data
    advantage: Tensor
    divisor: Tensor  # of the response's summed loss
    episodes: int  # that it was made from
    skipped: int  # those that are left out
    dropped: int  # those of them that --drop-gap-above took


def group_advantages(rewards: Tensor, args: Args) -> Tensor:
    """(P, G) from (P, G). A completion without a reward gets 0 and stays out of its group's statistics."""
    count = rewards.isfinite().sum(-1, keepdim=True)
    advantage = rewards - rewards.nanmean(-1, keepdim=True)
    if args.advantage == "standardised":
        advantage = advantage / ((advantage.square().nansum(-1, keepdim=True) / (count - 1)).sqrt() + 1e-4)
    elif args.advantage != "mean":
        advantage = advantage * count / (count - 1)
    if args.advantage == "leave_one_out_standardised":  # as in NeMo-RL, nothing divides where the others are all equal
        others = rewards[:, None].masked_fill(torch.eye(rewards.shape[1], dtype=torch.bool), math.nan)  # (P, G, G)
        variance = (others - others.nanmean(-1, keepdim=True)).square().nansum(-1) / (count - 2)
        advantage = advantage / (variance.sqrt() + 1e-6).masked_fill(is_flat(others), 1)
    return advantage.nan_to_num(0).masked_fill(is_flat(rewards)[:, None], 0).float()


def policy_loss(
    token_logp: Tensor, old_logp: Tensor, advantage: Tensor, lengths: Tensor, args: Args
) -> tuple[Tensor, Tensor]:
    """One loss per token, and whether the clip held it back. Log-probs are (R, L); the rest are (R, 1)."""
    low = CLIPS[args.loss][0] if args.clip_low is None else args.clip_low
    high = CLIPS[args.loss][1] if args.clip_high is None else args.clip_high
    log_ratio = token_logp - old_logp
    if args.loss == "gspo":  # one ratio for the sequence: the geometric mean (arXiv:2507.18071)
        log_ratio = (log_ratio.sum(-1, keepdim=True) / lengths).expand_as(token_logp)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - low, 1 + high)
    if args.loss == "cispo":  # clips the weight, so every token keeps a gradient (arXiv:2506.13585)
        return -clipped.detach() * advantage * token_logp, clipped != ratio
    is_held = clipped * advantage < ratio * advantage
    return -torch.where(is_held, clipped, ratio) * advantage, is_held  # the minimum, with a whole gradient at a tie


def token_kl(token_logp: Tensor, ref_logp: Tensor) -> Tensor:
    """The k3 estimate of KL(pi || ref), (R, L) (arXiv:2402.03300, eq. 4)."""
    return torch.expm1(ref_logp - token_logp) - (ref_logp - token_logp)


def sampler_correction(old_logp: Tensor, sampler_logp: Tensor, lengths: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """For the gap between sampler and trainer: each token's importance weight, and whether to keep each response."""
    log_ratio = old_logp - sampler_logp
    weight = log_ratio.exp().clamp(max=args.importance_cap) if args.importance_cap else torch.ones_like(log_ratio)
    mean_ratio = (log_ratio.sum(-1, keepdim=True) / lengths).exp()
    return weight, (mean_ratio >= args.mask_ratio_below) & (mean_ratio <= (args.mask_ratio_above or math.inf))


def denominators(lengths: Tensor, counted: Tensor, args: Args) -> Tensor:
    """What divides each episode's summed loss, (P, G). Episodes that `make_batch` leaves out still count."""
    episodes = lengths.numel()
    if args.loss in ("grpo", "gspo"):  # the mean over episodes of each one's mean over tokens
        return lengths * episodes
    if args.loss == "dr_grpo":  # a constant (arXiv:2503.20783)
        return torch.full_like(lengths, episodes * args.max_new_tokens)
    return lengths[counted].sum().expand_as(lengths)  # the mean over the update's tokens


@torch.no_grad()
def episode_gaps(policy: Model, rollouts: list[Rollout], args: Args) -> Tensor:
    """Each episode's mean of exp(|trainer - sampler log-prob|), (P, G)."""
    episodes = [episode for rollout in rollouts for episode in rollout.episodes]
    owner = torch.tensor([at for at, episode in enumerate(episodes) for _ in episode.responses], dtype=torch.long)
    owner, results = owner.to(distributed.device()), Results(len(episodes))
    for pack in policy.packs([rollout.group() for rollout in rollouts], split=True, accumulate=True):
        gap = (policy(pack, args.temperature) - pack.sampler_logp).abs().exp()
        results.add(owner[pack.responses], gap=pack.sum(gap))
    lengths = torch.tensor([episode.length for episode in episodes])
    return (results.sum_over_ranks().get("gap", 0) / lengths).view(len(rollouts), -1)


def make_batch(policy: Model, rollouts: list[Rollout], advantages: Tensor, args: Args) -> Batch:
    """Leaves out the episodes that would add exactly nothing to the loss. `advantages` is (P, G)."""
    lengths = torch.tensor([[episode.length for episode in rollout.episodes] for rollout in rollouts])
    truncated = torch.tensor([[episode.truncated for episode in rollout.episodes] for rollout in rollouts])
    dropped = torch.zeros_like(truncated)
    if args.drop_gap_above:
        dropped = episode_gaps(policy, rollouts, args) > args.drop_gap_above
    counted = ~(dropped | truncated) if args.mask_truncated else ~dropped
    trained = counted & (advantages != 0) if args.only_advantages_teach and not args.kl_coef else counted

    kept = [list(compress(rollout.episodes, mask)) for rollout, mask in zip(rollouts, trained.tolist(), strict=True)]
    groups = [rollout.group(episodes) for rollout, episodes in zip(rollouts, kept, strict=True)]
    episodes = list(chain.from_iterable(kept))
    response_counts = torch.tensor([len(episode.responses) for episode in episodes], dtype=torch.long)
    device = distributed.device()
    return Batch(
        groups=groups,
        rows=[rollout.row for rollout, group in zip(rollouts, groups, strict=True) for _ in group.responses],
        advantage=advantages[trained].repeat_interleave(response_counts).to(device),
        divisor=denominators(lengths, counted, args)[trained].repeat_interleave(response_counts).to(device),
        episodes=trained.numel(),
        skipped=trained.numel() - len(episodes),
        dropped=int(dropped.sum()),
    )


def make_minibatches(policy: Model, rollouts: list[Rollout], order: Order, step: int, args: Args) -> list[Batch]:
    """One for each update of a pass. Which groups go together depends on the seed and the step, not on rewards."""
    by_row = sorted(rollouts, key=lambda rollout: rollout.row) if args.minibatches > 1 else rollouts
    parts = [[by_row[at] for at in places] for places in order.deal(step, len(by_row), args.minibatches)]
    return [make_batch(policy, part, group_advantages(rewards_of(part), args), args) for part in parts]


@torch.no_grad()
def policy_logps(policy: Model, batch: Batch, args: Args) -> list[Tensor]:
    """(R, L) for each of the batch's packs on this rank."""
    return [policy(pack, args.temperature) for pack in policy.packs(batch.groups, split=True, accumulate=True)]


@torch.no_grad()
def reference_logps(policy: Model, ref: Model, batch: Batch, args: Args) -> list[Tensor]:
    """(R, L) for each of the same packs, under the reference."""
    with lora.adapters_off(ref):
        return [ref(pack, args.temperature) for pack in policy.packs(batch.groups, split=True, accumulate=True)]


def forward_backward(
    policy: Model, batch: Batch, old_logps: list[Tensor], ref_logps: list[Tensor], args: Args
) -> tuple[Results, list[Tensor]]:
    """The gradient of one update. Every rank gets each response's results, and its own packs' old log-probs.

    Those are of the weights that the step began with. The step's first update still has these, and needs none given.

    A pack is a micro-batch without padding: this rank's share of the responses, up to --pack-tokens at a time.
    """
    results, used_old_logps = Results(len(batch.rows)), []
    for number, pack in enumerate(policy.packs(batch.groups, split=True, accumulate=True)):
        responses, lengths = pack.responses, pack.lengths[:, None]  # their places in the batch, and (R, 1)
        token_logp, entropy = policy(pack, args.temperature, entropy=True)  # (R, L) in nats, both with gradients
        old_logp = old_logps[number] if old_logps else token_logp.detach()
        used_old_logps.append(old_logp)

        token_loss, is_clipped = policy_loss(token_logp, old_logp, batch.advantage[responses, None], lengths, args)
        weight, is_kept = sampler_correction(old_logp, pack.sampler_logp, lengths, args)
        token_loss = token_loss * weight.where(is_kept, 0)
        if args.kl_coef:
            kl = token_kl(token_logp, ref_logps[number])
            token_loss = token_loss + args.kl_coef * kl
            results.add(responses, kl=pack.sum(kl))
        loss = pack.sum(token_loss) / batch.divisor[responses]  # (R,). `pack.sum` adds up each response's own tokens
        (loss.sum() * distributed.world()).backward()  # times the ranks, because FSDP averages over them

        results.add(responses, loss=loss, tokens=pack.lengths)
        results.add(responses, entropy=pack.sum(entropy), sampler_gap=pack.sum((old_logp - pack.sampler_logp).abs()))
        results.add(responses, clip_share=pack.sum(is_clipped), ratio_masked=pack.sum(~is_kept))
    return results.sum_over_ranks(), used_old_logps


def summarise_updates(batches: list[Batch], updates: list[Results], grad_norms: list[float]) -> dict[str, float]:
    """The loss and gradient norm are means over the first pass. Other columns' means are over all updates."""
    metrics = Results.joined([update for update in updates if update.count] or updates).means()
    first_pass = len(batches)
    episodes = sum(batch.episodes for batch in batches)
    metrics |= {
        "loss": fmean(update["loss"].sum().item() for update in updates[:first_pass]),
        "grad_norm": fmean(grad_norms[:first_pass]),
        "updates": sum(norm > 0 for norm in grad_norms),
        "skipped": sum(batch.skipped for batch in batches) / episodes,
        "dropped": sum(batch.dropped for batch in batches) / episodes,
    }
    return {f"train/{name}": value for name, value in metrics.items()}


def collect_groups(collector: Collector, data: Rows, order: Order, step: int, args: Args) -> list[Rollout]:
    """The step's own groups, and then any that dynamic sampling draws (arXiv:2503.14476).

    It goes on until as many have better and worse episodes by the task reward. A length penalty alone does not count.
    """
    drawn = collector.collect_step(step)
    wanted = len(drawn)
    spare_rows = order.spare_rows(step, args.refill_rounds * wanted)
    while spare_rows and sum(not is_flat(rollout.task_rewards) for rollout in drawn) < wanted:
        rows, spare_rows = spare_rows[:wanted], spare_rows[wanted:]
        drawn += collector.collect(collector.submit(data, rows, args.group_size, step))
    return drawn


def keep_groups(drawn: list[Rollout], count: int) -> list[Rollout]:
    """The groups to train on. Flat ones only fill the places that are left."""
    return sorted(drawn, key=lambda group: (bool(is_flat(group.task_rewards)), bool(is_flat(group.rewards))))[:count]


@memory.phase("evaluation")
def evaluate(collector: Collector, data: Rows, step: int, run: Run, args: Args) -> dict[str, float]:
    rows, samples = list(range(len(data))), 1 if args.eval_greedy else args.eval_samples
    pending = collector.submit(
        data,
        rows,
        samples,
        step=0,  # its seeds each time, so that two evaluations differ only by the model
        new_tokens=args.eval_max_new_tokens,
        greedy=args.eval_greedy,
        temperature=args.eval_temperature,
        top_p=args.eval_top_p,
    )
    rollouts = collector.collect(pending)
    run.log_episodes(step, collector.lines(rollouts[: args.logged_groups]), evaluation=True)
    summarise = partial(summaries.of_evaluation, pass_reward=args.pass_reward)
    by_prompt = summaries.by_prompt(rollouts, args.pass_reward)
    metrics = run.evaluation(lambda part: summarise(rollouts[part]), by_prompt)
    return metrics | summaries.for_each_part(rollouts, summarise)


def learning_rate(step: int, steps: int, args: Args) -> float:
    """The rate of `step`, counted from 1. Neither the first step nor the last is wasted on a rate of 0."""
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    done = (step - 1 - args.warmup_steps) / (steps - args.warmup_steps)
    return args.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.lr_schedule]


def workload(args: Args) -> Workload:
    """What a step holds, for `main` and for tools such as sweeps.fit."""
    has_own_reference = args.kl_coef and (args.ref_model or not args.lora_rank)  # with LoRA, the policy's base serves
    return Workload(
        rows=args.batch_size,
        responses=0,  # the data's rows hold only prompts
        samples=args.group_size,
        new_tokens=args.max_new_tokens,
        cache_tokens=args.sampler_tokens,
        frozen=[args.ref_model or args.model] if has_own_reference else [],
        rewards=args.reward,
        any_context=bool(args.environment or args.agent),  # those write their own prompts
        staleness=args.max_staleness,
        engine=bool(args.engine),
        eval_new_tokens=args.eval_max_new_tokens,
    )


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


def build_sampler(source: ModelSource, task: Task, data: Data, run: Run, args: Args) -> Sampler | Engine:
    """The vLLM servers, or else an unsharded copy of the model on each rank."""
    prompt_tokens = sampler_prompt_tokens(data, workload(args), data.max_length)
    if args.engine:
        return Engine(source, task.stop_ids, prompt_tokens, run.dir, args)
    return Sampler.for_training(build(source, args, trainable=False), task.stop_ids, prompt_tokens, args)


def main(args: Args) -> None:
    distributed.start()
    export_checkpoints(args.model, args.ref_model, *args.reward)  # if any of those names one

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
        responses=0,  # a row holds only a prompt
        reserve=args.max_new_tokens,
        tools=task.schemas,
        may_be_blank=bool(args.environment or args.agent),  # those can write their own prompts
    )
    if args.dry_run:
        return show_examples(chat, data.train, count=3)
    order = order_of(
        data.train, args.data_weights, args.batch_size, args.seed, args.epochs, args.max_steps, args.shuffle
    )
    rates = [learning_rate(step, order.steps, args) for step in range(1, order.steps + 1)]
    ref_source = source.reference(args.ref_model, data.max_length)  # checked to fit. Default: `source`
    # Reward functions are checked against the data now. `order` gives them TRL's `trainer_state`.
    scorer = Rewards(chat, task, [data.train, data.eval], order, args, args.only_advantages_teach, args.failure_reward)
    # Claims the run directory. A run that is already there must have had the same flags, code and inputs.
    run = Run(__file__, args, data, order.steps, work=work, rates=rates, reference=ref_source, rewards=scorer)
    if run.finished:
        return
    args.max_length = data.max_length  # whose default follows the data

    # Models
    sampler = build_sampler(source, task, data, run, args)
    collector = Collector(sampler, task, scorer, data.train, order, args)  # samples and scores groups of episodes
    policy = load(source, args)
    # `work.frozen` has a reference only with --kl-coef. Under LoRA, the policy with its adapters off can serve instead.
    ref = load(ref_source, args, trainable=False) if work.frozen else policy
    ref.match_kernels(policy)  # so that the KL starts at exactly 0
    scorer.load_models(policy.dtype, args.pack_tokens, args.quantize_reward)
    sampler.prepare(policy)  # it takes its memory now, so that the check below counts it

    # Optimizer. `begin` checks that the costliest pack fits in memory, resumes any checkpoint, and logs the kernels.
    optimizers = build_optimizers(policy, args)
    # The watches see what `run.log` gets, and may stop the run.
    watches = guards.for_rollouts(policy, args, stop_on_flat_groups=args.only_advantages_teach)
    run.begin(policy, optimizers, costliest_pack(policy, data, order, work), watches, kernels=sampler.describe())
    collector.publish(policy, run.start_step)  # the sampler gets the policy's weights

    # Training
    if run.evaluation_is_due(run.start_step, args.eval_every):
        run.log(run.start_step, evaluate(collector, data.eval, run.start_step, run, args))
    for step in run.steps():  # those that remain, which are none with --eval-only
        prompt_count, rate = len(order.rows(step)), rates[step - 1]
        drawn = collect_groups(collector, data.train, order, step, args)
        rollouts = keep_groups(drawn, prompt_count)  # each is one prompt's group of episodes

        sampler.release()  # it lends its memory to the updates, until `publish`
        began, updates, grad_norms = time.perf_counter(), [], []
        batches = make_minibatches(policy, rollouts, order, step, args)
        ref_logps = [reference_logps(policy, ref, batch, args) if args.kl_coef else [] for batch in batches]
        old_logps = [[], *(policy_logps(policy, batch, args) for batch in batches[1:])]  # the first update has its own
        for _ in range(args.updates_per_step):
            for at, batch in enumerate(batches):
                results, old_logps[at] = forward_backward(policy, batch, old_logps[at], ref_logps[at], args)
                grad_norm = distributed.total_norm(parameter.grad for parameter in policy.sharded_parameters)
                guards.check_finite(step, policy, grad_norm.item(), results["loss"], data.train, batch.rows)
                if grad_norm > 0:  # otherwise only momentum and decay would move the weights
                    optimizer_step(policy, optimizers, grad_norm, rate, args)
                updates.append(results)
                grad_norms.append(grad_norm.item())
        train_seconds = time.perf_counter() - began
        collector.publish(policy, step)

        # Without the refills, which would bias the reward.
        metrics = summaries.together_and_apart(drawn[:prompt_count], summaries.of_groups, "train")
        metrics |= summarise_updates(batches, updates, grad_norms) | collector.perf()
        metrics |= run.perf([rollout.group() for rollout in drawn])  # this step's speed, over all that was sampled
        metrics |= {
            "train/flat_groups": is_flat(rewards_of(rollouts)).double().mean().item(),  # now of the kept groups
            "train/prompts_drawn": len(drawn),
            "train/staleness": max(rollout.staleness(step) for rollout in rollouts),
            "train/lr": rate,
            "train/samples": order.rows_seen(step) * args.group_size,
            "perf/train_seconds": train_seconds,
        }
        run.log_episodes(step, collector.lines(rollouts[: args.logged_groups]))
        run.log(step, metrics)
        if run.evaluation_is_due(step, args.eval_every):
            run.log(step, evaluate(collector, data.eval, step, run, args))
        if run.is_due(step, args.save_every):
            run.save(step)
    collector.close()
    run.finish(chat)  # exports the model, with its tokenizer and this chat template


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
