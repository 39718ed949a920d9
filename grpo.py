"""Group relative policy optimisation (arXiv:2402.03300) and its variants.

    loss = -mean over tokens of min(ratio * A, clip(ratio) * A) + kl_coef * KL(pi || ref)
    A = (reward - its group's mean) / its group's deviation

    torchrun --nproc_per_node 8 grpo.py --model Qwen/Qwen2.5-0.5B-Instruct --data openai/gsm8k --reward math

The defaults depart from the paper as DAPO does: a mean over the step's tokens, a wider upper clip, and no KL term.
On policy the loss stays near 0 while the model learns. Watch train/reward and train/flat_groups instead.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from common import distributed, memory, stats
from common.data import Chat, Group, Order, Rows, load_data, show_examples
from common.failure import first_error_ends_the_job
from common.flags import Free, check_ranges, parse
from common.hub import ModelSource
from common.messages import require
from common.model import Model, Pack, compute_dtype, load_weights, lora, self_check
from common.rollouts import Rewards, Sample, Sampler, Seed
from common.run import Run, Workload, guards

# Each loss's own clip range, (low, high), from its paper. CISPO's has no lower end.
CLIPS = {"dapo": (0.2, 0.28), "grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}
# While this holds, completions with no advantage are skipped (train/skipped) and a run of flat groups is stopped.
# Set it to False if you add a term that learns without one, such as an entropy bonus or distillation.
ONLY_ADVANTAGES_TEACH = True
TOKEN_METRICS = ("entropy", "kl", "clip_share", "sampler_gap", "ratio_masked")  # means over the trained tokens


@dataclass
class Args:
    model: str
    """A Hugging Face model: its name on the Hub, or a folder."""
    data: str = "openai/gsm8k"
    """Prompts: a file, a folder, a pattern, a Hub data set (NAME[:CONFIG][@SPLIT]), or `demo`."""
    run_dir: Free[str | None] = None
    """Where logs, checkpoints and the model go. The same command resumes there. Default: runs/, named by the flags."""

    # Rollouts
    reward: list[str] = field(default_factory=lambda: ["math"])
    """One or more of `math`, FILE.py:FUNCTION or MODULE:FUNCTION (as written for TRL), and model:NAME_OR_DIR."""
    reward_weights: list[float] = field(default_factory=list)
    """One weight for each --reward. Default: 1 each."""
    reward_timeout: Free[float] = 1800.0
    """Seconds that the reward functions have for one batch, before the run saves and stops. 0 is no limit."""
    group_size: int = 8
    """Completions sampled for each prompt."""
    max_new_tokens: int = 512
    """Tokens after which a completion is cut off."""
    temperature: float = 1.0
    """For sampling and for the log-probs alike."""
    refill_rounds: int = 0
    """Dynamic sampling: replace groups with equal rewards by new prompts, in up to this many more rounds."""
    eval_samples: int = 4
    """Completions for each evaluation prompt: the largest k in pass@k."""
    pass_reward: float = 1.0
    """The reward at which a completion counts as a pass."""

    # GRPO
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """docs/algorithms.md gives each formula. The whole of Dr. GRPO is dr_grpo with --advantage mean."""
    advantage: Literal["standardised", "mean", "leave_one_out"] = "standardised"
    """Subtract the group's mean and divide by its deviation; only subtract; or subtract the mean of the others."""
    clip_low: float | None = None
    """The ratio is clipped at 1 - this. Default: as in the loss's paper."""
    clip_high: float | None = None
    """The ratio is clipped at 1 + this. Default: as in the loss's paper."""
    updates_per_step: int = 1
    """Optimizer updates on each step's rollouts."""
    kl_coef: float = 0.0
    """Weight of the KL to the starting model. At 0, no reference is loaded."""
    mask_truncated: bool = False
    """Do not train on completions that were cut off."""
    importance_cap: float | None = None
    """Weight each token by trainer / sampler probability, up to this cap."""
    mask_ratio_below: float = 0.0
    """Do not train on a completion whose geometric mean of trainer / sampler probability is below this."""
    mask_ratio_above: float | None = None
    """Likewise, above this."""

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

    # Data
    eval_data: str | None = None
    """Rows to evaluate on, in any form that --data takes."""
    eval_size: int | None = None
    """Without --eval-data: rows to hold out, by prompt. 0 is none. Default: 5%, at most 512."""
    max_length: int | None = None
    """Longest prompt plus --max-new-tokens. Longer prompts are dropped and counted, never cut.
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
    """Tokens in one forward pass on one rank. Trades memory for speed. Default: 8192 on a GPU, 1280 on CPU."""
    sampler_tokens: Free[int | None] = None
    """Tokens in one rank's key-value cache. Default: the rank's rollouts, up to 15% of the device's memory."""
    activation_checkpointing: Free[bool] = False
    """Recompute each layer in the backward pass: far less memory for about a third more time."""
    cpu_offload: Free[bool] = False
    """Keep weights, gradients and the optimizer in host memory."""
    shard_size: Free[int | None] = None
    """Shard over this many ranks (one node's, say) and replicate across them. Default: shard over all."""

    # Logging and saving
    eval_every: Free[int] = 100
    """Steps between evaluations. Any evaluation rows are also scored before the first step and after the last."""
    save_every: Free[int] = 200
    """Steps between checkpoints. The last step gets one too. With 0, only a run that is stopped saves one."""
    keep_checkpoints: Free[int] = 2
    """How many of the newest checkpoints stay on disk."""
    wandb_project: Free[str | None] = None
    """Also log to this Weights & Biases project."""
    logged_groups: Free[int] = 1
    """Groups from each step that go into rollouts.jsonl."""
    max_stalled_steps: Free[int] = 50
    """Stop after this many steps in a row with only flat groups, or only cut-off completions. 0 never stops."""
    max_sampler_gap: Free[float] = 0.5
    """Stop if sampler and trainer log-probs differ by more than this, in nats a token. 0 never stops."""

    def __post_init__(self) -> None:
        check_ranges(
            vars(self),
            positive="batch_size max_length pack_tokens lora_alpha shard_size keep_checkpoints max_new_tokens "
            "temperature eval_samples updates_per_step importance_cap mask_ratio_above sampler_tokens",
            non_negative="epochs max_steps lr warmup_steps weight_decay max_grad_norm seed lora_rank eval_size "
            "eval_every save_every refill_rounds clip_low clip_high kl_coef mask_ratio_below logged_groups "
            "max_stalled_steps max_sampler_gap reward_timeout",
        )
        require(self.lora_rank or not self.lora_alpha, "--lora-alpha does nothing without --lora-rank. Set both.")
        require(self.group_size > 1, "--group-size must be 2 or more: advantages compare a prompt's completions.")
        require(
            self.mask_ratio_below < 1 < (self.mask_ratio_above or 2),
            "--mask-ratio-below must be under 1 and --mask-ratio-above over 1, or on-policy completions are masked.",
        )


# Shapes: P prompts, G completions of each, R completions in a pack, and L tokens in the longest of those.


class Rollout(NamedTuple):
    """One prompt with its completions."""

    row: int
    prompt: list[int]
    samples: list[Sample]
    rewards: Tensor  # (G,), NaN where no source applied
    by_source: Tensor  # (G, sources), unweighted


class Batch(NamedTuple):
    """The completions of a step that need a forward pass. Each tensor has one row for each of them."""

    groups: list[Group]
    rows: list[int]
    lengths: Tensor
    advantage: Tensor
    divisor: Tensor
    sampler_logp: Tensor  # padded to --max-new-tokens


def is_flat(rewards: Tensor) -> Tensor:
    """Whether a group's rewards, (..., G), are all equal. Comparing ends is exact, where a deviation is not."""
    return rewards.nan_to_num(nan=-math.inf).amax(-1) <= rewards.nan_to_num(nan=math.inf).amin(-1)


def group_advantages(rewards: Tensor, args: Args) -> Tensor:
    """(P, G) from (P, G). A completion without a reward gets 0 and stays out of its group's statistics."""
    count = rewards.isfinite().sum(-1, keepdim=True)
    advantage = rewards - rewards.nanmean(-1, keepdim=True)
    if args.advantage == "standardised":
        advantage = advantage / ((advantage.square().nansum(-1, keepdim=True) / (count - 1)).sqrt() + 1e-4)
    elif args.advantage == "leave_one_out":
        advantage = advantage * count / (count - 1)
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
    return -torch.min(ratio * advantage, clipped * advantage), clipped * advantage < ratio * advantage


def token_kl(token_logp: Tensor, ref_logp: Tensor) -> Tensor:
    """The k3 estimate of KL(pi || ref), (R, L) (arXiv:2402.03300, eq. 4)."""
    return torch.expm1(ref_logp - token_logp) - (ref_logp - token_logp)


def sampler_correction(old_logp: Tensor, sampler_logp: Tensor, lengths: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """For the rounding between sampler and trainer: a weight for each token, and whether to keep each sequence."""
    log_ratio = old_logp - sampler_logp
    weight = log_ratio.exp().clamp(max=args.importance_cap) if args.importance_cap else torch.ones_like(log_ratio)
    mean_ratio = (log_ratio.sum(-1, keepdim=True) / lengths).exp()
    return weight, (mean_ratio >= args.mask_ratio_below) & (mean_ratio <= (args.mask_ratio_above or math.inf))


def denominators(lengths: Tensor, counted: Tensor, args: Args) -> Tensor:
    """What divides each completion's summed loss, (P, G). Completions that `make_batch` leaves out still count."""
    if args.loss in ("grpo", "gspo"):
        return lengths * lengths.numel()
    if args.loss == "dr_grpo":  # arXiv:2503.20783
        return torch.full_like(lengths, lengths.numel() * args.max_new_tokens)
    return (lengths * counted).sum().expand_as(lengths)


def make_batch(rollouts: list[Rollout], rewards: Tensor, device: torch.device, args: Args) -> Batch:
    """Leaves out the completions that would add exactly nothing to the loss. `rewards` is (P, G)."""
    lengths = torch.tensor([[len(sample.tokens) for sample in rollout.samples] for rollout in rollouts])
    truncated = torch.tensor([[sample.stop == "length" for sample in rollout.samples] for rollout in rollouts])
    counted = ~(truncated & args.mask_truncated)  # in the mean over tokens
    advantages = group_advantages(rewards, args)
    trained = counted & (advantages != 0) if ONLY_ADVANTAGES_TEACH and not args.kl_coef else counted
    groups, rows, logps = [], [], []
    for rollout, is_trained in zip(rollouts, trained.tolist(), strict=True):
        samples = list(compress(rollout.samples, is_trained))
        groups.append(Group(rollout.prompt, [sample.tokens for sample in samples]))
        rows += [rollout.row] * len(samples)
        logps += [sample.logps + [0.0] * (args.max_new_tokens - len(sample.logps)) for sample in samples]
    tensors = lengths[trained], advantages[trained], denominators(lengths, counted, args)[trained], torch.tensor(logps)
    return Batch(groups, rows, *(tensor.to(device) for tensor in tensors))


def learning_rate(step: int, steps: int, args: Args) -> float:
    """The rate of `step`, counted from 1. Neither the first step nor the last is wasted on a rate of 0."""
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    done = (step - 1 - args.warmup_steps) / (steps - args.warmup_steps)
    return args.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.lr_schedule]


def workload(args: Args) -> Workload:
    """What a step holds, for `main` and for tools such as sweeps.fit."""
    frozen = [args.model] if args.kl_coef and not args.lora_rank else []  # with LoRA, the base is the reference
    return Workload(args.batch_size, 0, args.group_size, args.max_new_tokens, args.sampler_tokens, frozen, args.reward)


def build_optimizers(policy: Model, args: Args) -> list[Optimizer]:
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    return [torch.optim.AdamW(parameters, args.lr, (0.9, 0.999), 1e-8, args.weight_decay, fused=True)]


def update(optimizers: list[Optimizer], rate: float, args: Args) -> None:
    """Every parameter group follows the schedule, keeping the ratio to --lr that it was made with."""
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
        trainable=trainable,
    )


def shard(model: Model, args: Args) -> Model:
    """FSDP2: each block is gathered in the compute precision just while it runs. Gradients are summed in fp32."""
    mesh = distributed.device_mesh(args.shard_size)
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if args.cpu_offload else OffloadPolicy()
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=True)
    return model


def load(source: ModelSource, args: Args, trainable: bool = True) -> Model:
    model = shard(build(source, args, trainable), args)
    load_weights(model, args.seed, args.cpu_offload)
    self_check(model)
    return model


def main(args: Args) -> None:
    # Data, and every check that needs no weights.
    rank, world, device = distributed.start()
    source, work = ModelSource(args.model), workload(args)
    chat = Chat(source, args.chat_template, args.template_args)
    limit = source.max_length(args.max_length)
    data = load_data(
        chat, args.data, args.eval_data, args.eval_size, limit, args.columns, responses=0, reserve=work.new_tokens
    )
    if args.dry_run:
        return show_examples(chat, data.train, 3)
    order = Order(len(data.train), args.batch_size, args.seed, args.epochs, args.max_steps)
    rates = [learning_rate(step, order.steps, args) for step in range(1, order.steps + 1)]
    guards.check_schedule(rates, args.warmup_steps)
    fingerprints = {"model": source.fingerprint, "precision": str(compute_dtype(args.precision))}
    splits = [data.train, data.eval]
    scorer = Rewards(args.reward, args.reward_weights, chat, splits, order, ONLY_ADVANTAGES_TEACH, args.reward_timeout)
    run = Run(__file__, args, data, order.steps, fingerprints | scorer.fingerprints, scorer.files, work)
    if run.finished:
        return

    # Models. The sampler has its own whole copy.
    longest_prompt = int(max(split.lengths.max(initial=0) for split in splits))
    sampler = Sampler(
        build(source, args, trainable=False),
        chat.stop_ids,
        temperature=args.temperature,
        max_new_tokens=args.max_new_tokens,
        max_prompt_tokens=longest_prompt,
        prompts=math.ceil(args.batch_size / world),
        samples=args.group_size,
        cache_tokens=args.sampler_tokens,
    )
    policy = load(source, args)
    ref = load(source, args, trainable=False) if work.frozen else policy
    ref.use(policy.route)  # one numerical path, so that the KL starts at exactly 0
    scorer.load_models(policy.dtype, args.pack_tokens)
    sampler.refresh(policy)

    # Optimizer. Its state and the costliest pack meet now, so a run that survives this has the memory to finish.
    optimizers = build_optimizers(policy, args)
    longest = np.array([[longest_prompt] + [args.max_new_tokens] * args.group_size] * args.batch_size)
    costliest = policy.costliest_pack(longest, args.batch_size, split=True)
    flat = "train/flat_groups" if ONLY_ADVANTAGES_TEACH else None
    stalls = guards.StallWatch(args.max_stalled_steps, flat=flat, truncated="train/truncated", reward="train/reward")
    watch = guards.WeightWatch(policy, max(rates), grad_norm="train/grad_norm", lr="train/lr")
    with sampler.paused(policy):
        run.begin(policy, optimizers, costliest, [watch, stalls], sampler.describe())
    seconds: dict[str, float] = defaultdict(float)

    def roll_out(split: Rows, rows: list[int], count: int, step: int) -> list[Rollout]:
        """Sample and score `count` completions of each row. The ranks share the work, and all get the result."""
        began = time.perf_counter()
        prompts = [group.prompt for group in split.groups(rows)]
        seeds: list[list[Seed]] = [[(args.seed, step, row, sample) for sample in range(count)] for row in rows]
        samples = distributed.interleave(sampler.generate(prompts[rank::world], seeds[rank::world]))
        sampled = time.perf_counter()
        rewards, by_source = scorer.score(split, rows, [[sample.tokens for sample in group] for group in samples], step)
        seconds["generate"] += sampled - began
        seconds["score"] += time.perf_counter() - sampled
        return [Rollout(*fields) for fields in zip(rows, prompts, samples, rewards, by_source, strict=True)]

    def summarise(rollouts: list[Rollout], prefix: str) -> dict[str, float]:
        samples = [sample for rollout in rollouts for sample in rollout.samples]
        rewards = torch.stack([rollout.rewards for rollout in rollouts])
        by_source = torch.cat([rollout.by_source for rollout in rollouts]).nanmean(0).tolist()
        metrics = {
            "reward": rewards.nanmean().item(),
            **{f"reward/{name}": mean for name, mean in zip(scorer.names, by_source, strict=True)},
            **scorer.metrics,
            "unscored": rewards.isnan().double().mean().item(),
            "flat_groups": is_flat(rewards).double().mean().item(),
            "length": sum(len(sample.tokens) for sample in samples) / len(samples),
            "truncated": sum(sample.stop == "length" for sample in samples) / len(samples),
        }
        return {f"{prefix}/{name}": value for name, value in metrics.items() if not math.isnan(value)}

    @memory.phase("evaluation")
    def evaluate() -> dict[str, float]:
        # Step 0's seeds each time, so that two evaluations differ only by the model.
        rollouts = roll_out(data.eval, list(range(len(data.eval))), args.eval_samples, step=0)
        rewards = torch.stack([rollout.rewards for rollout in rollouts])
        by_prompt = rewards.nanmean(-1)
        metrics = summarise(rollouts, "eval") | stats.mean_with_interval("eval/reward", by_prompt[by_prompt.isfinite()])
        for k in sorted({args.eval_samples, *(2**power for power in range(args.eval_samples.bit_length()))}):
            metrics |= stats.proportion(f"eval/pass@{k}", stats.pass_at_k(rewards >= args.pass_reward, k))
        return metrics | {"eval/count": len(rollouts)}

    @torch.no_grad()
    def reference(pack: Pack) -> Tensor:
        with lora.adapters_off(ref):
            return ref(pack, args.temperature)

    def run_batch(batch: Batch, old_logps: dict[int, Tensor], ref_logps: dict[int, Tensor]) -> Tensor:
        """Forward and backward. Every rank gets, for each completion, its loss and its sum of each of TOKEN_METRICS.

        The first update fills the two dicts, by pack. The policy has not moved yet, so old log-probs cost no forward.
        """
        results = torch.zeros(len(batch.rows), 1 + len(TOKEN_METRICS), device=device)
        for index, pack in enumerate(policy.packs(batch.groups, split=True)):
            in_batch, lengths = pack.responses, pack.lengths[:, None]
            if args.kl_coef and index not in ref_logps:
                ref_logps[index] = reference(pack)
            token_logp, entropy = policy(pack, args.temperature, entropy=True)  # (R, L)
            old_logp = old_logps.setdefault(index, token_logp.detach())
            sampler_logp = batch.sampler_logp[in_batch, : old_logp.shape[1]]

            token_loss, clipped = policy_loss(token_logp, old_logp, batch.advantage[in_batch, None], lengths, args)
            weight, keep = sampler_correction(old_logp, sampler_logp, lengths, args)
            kl = token_kl(token_logp, ref_logps[index]) if args.kl_coef else torch.zeros_like(token_logp)
            token_loss = token_loss * weight * keep + args.kl_coef * kl
            loss = (token_loss * pack.mask).sum(-1) / batch.divisor[in_batch]  # (R,)
            (loss.sum() * world).backward()  # times world, because FSDP averages over ranks

            per_token = entropy, kl, clipped, (old_logp - sampler_logp).abs(), ~keep
            sums = [(value * pack.mask).sum(-1) for value in per_token]
            results[in_batch] = torch.column_stack([loss, *sums]).detach()
        return distributed.sum_over_ranks(results)

    # Training
    if run.evaluation_is_due(run.start_step, args.eval_every):
        run.log(run.start_step, evaluate())
    for step in run.steps():
        seconds.clear()
        drawn = roll_out(data.train, order.rows(step), args.group_size, step)
        wanted, metrics = len(drawn), summarise(drawn, "train")  # before a refill can flatter the reward
        spare = order.spare_rows(step, args.refill_rounds * wanted)
        while spare and sum(not is_flat(rollout.rewards) for rollout in drawn) < wanted:
            drawn += roll_out(data.train, spare[:wanted], args.group_size, step)
            spare = spare[wanted:]
        rollouts = sorted(drawn, key=lambda rollout: bool(is_flat(rollout.rewards)))[:wanted]
        rewards = torch.stack([rollout.rewards for rollout in rollouts])  # (P, G)
        metrics["train/flat_groups"] = is_flat(rewards).double().mean().item()  # after the refills, which aim at it
        metrics["train/prompts_drawn"] = len(drawn)

        began, batch = time.perf_counter(), make_batch(rollouts, rewards, device, args)
        old_logps: dict[int, Tensor] = {}
        ref_logps: dict[int, Tensor] = {}
        token_sums = torch.zeros(len(TOKEN_METRICS))
        with sampler.paused(policy):
            for number in range(args.updates_per_step):
                results = run_batch(batch, old_logps, ref_logps)
                grad_norm = get_total_norm([p.grad for p in policy.parameters() if p.grad is not None])
                guards.check_finite(step, policy, grad_norm.item(), results[:, 0], data.train, batch.rows)
                if args.max_grad_norm:
                    clip_grads_with_norm_(policy.parameters(), args.max_grad_norm, grad_norm)
                update(optimizers, rates[step - 1], args)
                token_sums += results[:, 1:].sum(0) / args.updates_per_step
                if number == 0:
                    metrics |= {"train/loss": results[:, 0].sum().item(), "train/grad_norm": grad_norm.item()}
        seconds["train"] = time.perf_counter() - began

        tokens = max(1, batch.lengths.sum().item())
        means = {name: total / tokens for name, total in zip(TOKEN_METRICS, token_sums.tolist(), strict=True)}
        if batch.rows:
            metrics |= {f"train/{name}": mean for name, mean in means.items() if name != "kl" or args.kl_coef}
        metrics["train/skipped"] = 1 - len(batch.rows) / rewards.numel()
        metrics |= {"train/lr": rates[step - 1], "train/samples": order.rows_seen(step) * args.group_size}
        metrics |= {f"perf/{name}_seconds": value for name, value in seconds.items()}
        metrics |= run.perf([Group(rollout.prompt, [sample.tokens for sample in rollout.samples]) for rollout in drawn])
        for rollout in rollouts[: args.logged_groups]:
            completions = [chat.decode(sample.tokens) for sample in rollout.samples]
            prompt, extras = data.train.prompt(rollout.row), scorer.extras[rollout.row]
            run.log_rollouts(step, prompt, completions, rollout.rewards.tolist(), extras)
        run.log(step, metrics)
        guards.check_sampler_gap(step, means["sampler_gap"], args.max_sampler_gap)
        if run.evaluation_is_due(step, args.eval_every):
            run.log(step, evaluate())
        if run.is_due(step, args.save_every):
            run.save(step)
    run.finish(chat)


if __name__ == "__main__":
    with first_error_ends_the_job():
        main(parse(Args, description=__doc__))
