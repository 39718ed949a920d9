"""The flags of the machinery in common/, in five sections that a script's `Args` inherits.

Each section is also the type of the `args` that its machinery takes. The names under TYPE_CHECKING are flags that the
machinery reads but each script declares, because a paper would report them. A section's docstring heads it in --help.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from common.flags import objects
from common.flags.annotations import Free, Sources
from common.flags.checks import check_ranges
from common.flags.inert import Inert
from common.messages import require


class Section:
    """A subclass that overrides one of these methods calls `super()`, so that every section of an `Args` has a turn."""

    def __post_init__(self) -> None:
        """Check the flags."""

    def inert_flags(self) -> Iterator[Inert]:
        """The flags that cannot affect this run. Any that is set is reported at the start."""
        yield from ()


@dataclass(kw_only=True)
class RunFlags(Section):
    """The run directory, evaluations, checkpoints and trackers (docs/runs.md)."""

    run_dir: Free[str | None] = None
    """Where logs, checkpoints and the model go. The same command resumes there. Default: runs/, named by the flags."""
    config: Free[str | None] = None
    """An earlier run's config.json, or a YAML file of flags. Flags on the command line win."""
    init_from: str | None = None
    """A checkpoint whose weights and optimizer state this run starts from. --model stays what it was."""
    on_edit: Free[Literal["stop", "resume", "restart"]] = "stop"
    """What to do if the code has changed since this run last started. `restart` sets the earlier run aside."""
    dry_run: Free[bool] = False
    """Print the data report and rendered examples, then exit without loading weights."""
    eval_only: bool = False
    """Evaluate, and train nothing."""
    eval_every: Free[int] = 100
    """Steps between evaluations. Any evaluation rows are also scored before the first step and after the last."""
    eval_from: Free[int] = 0
    """The step of the first evaluation."""
    stop_at: Free[str | None] = None
    """METRIC=VALUE, as in eval/accuracy=0.75 or eval/loss=1.2: finish at the first evaluation that reaches it."""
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

    if TYPE_CHECKING:
        model: str
        warmup_steps: int
        precision: Literal["auto", "bf16", "fp32"]  # of MemoryFlags

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(vars(self), positive="keep_checkpoints", non_negative="eval_every eval_from save_every")


@dataclass(kw_only=True)
class DataFlags(Section):
    """How rows are read, mixed, held out and rendered (docs/data.md)."""

    data_weights: list[float] = field(default_factory=list)
    """Each source's share of the rows. Default: by its size."""
    shuffle: bool = True
    """With --no-shuffle, every epoch takes the rows in the order of their files."""
    eval_data: Sources = field(default_factory=list)
    """Rows to evaluate on, in any form that --data takes. Several sources are logged together and apart."""
    eval_size: int | None = None
    """Without --eval-data: rows to hold out, by prompt. 0 is none. Default: 5%, at most 512."""
    max_length: int | None = None
    """Longest prompt plus response in tokens, with any --max-new-tokens or --teacher-context. Longer rows are dropped
    and counted, never cut, but plain text is split. Default: 4096, or more if that would drop over 1% of the data,
    within the model's context.
    """
    columns: list[str] = field(default_factory=list)
    """Your names for our columns, as in `--columns prompt=query`."""
    chat_template: str = "auto"
    """`auto` for the tokenizer's, `none` for raw text plus EOS, or a Jinja file."""
    template_args: str = "{}"
    """JSON for the chat template, as in '{"enable_thinking": false}'."""
    image_args: str = "{}"
    """JSON for the model's image processor, as in '{"max_pixels": 200704}' (docs/images.md)."""

    if TYPE_CHECKING:
        eval_only: bool  # of RunFlags

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data: Sources = objects.as_sources(self.data)
        self.eval_data = objects.as_sources(self.eval_data)
        if self.eval_only and self.eval_data:  # the evaluation rows stand in for --data, which is then not read
            self.data = self.eval_data
            self.data_weights = []
        check_ranges(vars(self), positive="max_length", non_negative="eval_size")


@dataclass(kw_only=True)
class MemoryFlags(Section):
    """Precision, packs, offloading and the layout over ranks (docs/memory.md)."""

    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """For compute and the export. Trained weights and the optimizer are always fp32."""
    pack_tokens: Free[int | None] = None
    """Tokens in one forward pass on one rank. Trades memory for speed. Default: by model, device and data."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(vars(self), positive="pack_tokens shard_size")


@dataclass(kw_only=True)
class EpisodeFlags(Section):
    """Episodes of several turns, and time limits for your code (docs/episodes.md)."""

    tools: list[str] = field(default_factory=list)
    """FILE.py:FUNCTION for each tool that the model may call, as written for TRL. They run with your rights."""
    environment: Sources = field(default_factory=list)
    """FILE.py:CLASS, as TRL's environment_factory, or with Gymnasium's reset and step.
    Or several, of which a row's `environment` column picks one. NAME=FILE.py:CLASS names it."""
    environment_args: str = "{}"
    """JSON for its constructor, as in '{"level": 2}'. With several, each may have its own under its name."""
    agent: str | None = None
    """FILE.py:FUNCTION, called with an OpenAI-style base_url, the prompt and the columns. It may return the reward."""
    max_turns: int | None = None
    """Calls of the model in one episode. Default: as many as its tokens allow."""
    response_template: str | None = None
    """A JSON file that says how to read the model's tool calls, if no known pattern does."""
    tool_timeout: Free[float] = 300.0
    """Seconds for one call of a tool or an environment, or between two replies to an agent. 0 is no limit."""
    reward_timeout: Free[float] = 1800.0
    """Seconds that a reward function has for one group, before the run saves and stops. 0 is no limit."""

    if TYPE_CHECKING:
        max_new_tokens: int
        reward: list[str]
        reward_weights: list[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reward = objects.as_rewards(self.reward)
        check_ranges(vars(self), positive="max_turns", non_negative="tool_timeout reward_timeout")

    def inert_flags(self) -> Iterator[Inert]:
        has_turns = self.tools or self.environment or self.agent
        if not has_turns:
            yield Inert("tool_timeout", needs="--tools, --environment or --agent")
        yield from super().inert_flags()


@dataclass(kw_only=True)
class SamplingFlags(Section):
    """Where and when episodes are sampled, and the guards that watch them (docs/sampling.md)."""

    sampler_tokens: Free[int | None] = None
    """Tokens in one rank's key-value cache. Default: what a step can need, within the memory that is free."""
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
    logged_groups: Free[int] = 1
    """Groups from each step and each evaluation that go into rollouts.jsonl."""
    max_stalled_steps: Free[int] = 50
    """Stop after this many steps in a row with only cut-off completions, or in GRPO with only flat groups or without
    rewards. 0 never stops."""
    max_sampler_gap: Free[float] = 0.5
    """Stop if sampler and trainer log-probs differ by more than this, in nats a token, and by as much again for
    each step of lag. 0 never stops."""

    if TYPE_CHECKING:
        model: str
        batch_size: int
        group_size: int
        max_new_tokens: int
        temperature: float
        seed: int
        lr: float
        lora_rank: int
        lora_experts: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(
            vars(self),
            positive="sampler_tokens engine_timeout",
            non_negative="max_staleness logged_groups max_stalled_steps max_sampler_gap",
        )
        is_by_folder = self.engine_sync == "folder"
        require(is_by_folder or not self.sends_adapters, "Adapters go by folder. Leave --engine-sync out.")

    @property
    def sends_adapters(self) -> bool:
        """Servers get merged weights if adapters are on experts, or on a quantised base, which no server has."""
        return bool(self.lora_rank) and not self.lora_experts and not getattr(self, "quantize", None)

    def inert_flags(self) -> Iterator[Inert]:
        if not self.max_staleness:
            yield Inert("inflight_updates", needs="--max-staleness")
        if self.engine:
            yield Inert("sampler_tokens", needs="the built-in sampler, without --engine")
        else:
            yield Inert("engine_sync engine_timeout", needs="--engine")
        yield from super().inert_flags()
