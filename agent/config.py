"""Every setting: its type, default, meaning and limits."""

import re
from contextlib import suppress
from types import UnionType
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationInfo, field_validator, model_validator

from steadydream.imports import importable_name

MOST_LAYERS = 100
EVALUATION_EPISODES = 10


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown names."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        kind, *others = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
        if others and isinstance(value, str) and value.lower() in ("none", "null", "unset"):
            return None
        if kind in (int, float) and isinstance(value, bool):
            raise ValueError("it should be a number")
        if kind is int and isinstance(value, str) and "e" in value.lower():  # steps: 1e6
            with suppress(ValueError):
                return float(value)
        return value


class TransitionConfig(Settings):
    """The gated contractive core."""

    rho: float = Field(default=0.98, ge=0, lt=1)
    """Most that one nominal step can scale the gap between two states."""
    form: Literal["diagonal", "spectral"] = "diagonal"
    """The nominal branch: a leak steered by the inputs, or a network with bounded spectral norms."""
    metric: Literal["identity", "learned"] = "identity"
    """The metric P in which the nominal branch contracts."""
    units: int = Field(default=64, ge=1)
    """Width of the nominal branch or the GRU; in a run, model.units by default. The excursion is twice as wide."""
    heads: int = Field(default=4, ge=2)
    """Number of heads whose disagreement is the uncertainty."""
    percentile: float = Field(default=95, gt=0, le=100)
    """Percentile of held-out uncertainty at which the gate starts to open."""
    beta: float = Field(default=1.0, gt=0)
    """How fast the gate opens, per threshold's worth of extra uncertainty."""
    reach: float = Field(default=1.0, gt=0)
    """Most that the excursion branch can add to an entry of the nominal branch's result."""
    penalty: float = Field(default=1.0, ge=0)
    """Weight of the spectral penalty."""


class ModelConfig(Settings):
    """The world model."""

    state: int = Field(default=64, ge=1)
    """Size of the recurrent state h."""
    latent: Literal["typed", "gaussian", "categorical"] = "typed"
    """The state s: the vector's own entries and the keypoints of images; or learned latents for all."""
    history: int | None = Field(default=None, ge=0, le=1_000)
    """Decisions of a typed vector and its actions that are kept as they were. If unset, 0 to 12, by their size."""
    history_decay: float = Field(default=0.98, gt=0, lt=1)
    """Per-step decay of the history's exponential sum of all earlier observations."""
    ridge: float = Field(default=1.0, ge=0)
    """Weight of the penalty on the prior's linear weights on past changes, which amplify a dream's errors."""
    linear_plant: bool = True
    """Whether a linear plant with a quadratic reward replaces the networks, while it matches them on held-out data."""
    keypoints: int = Field(default=12, ge=0, le=1_000)
    """Learned features whose places in an image join a typed vector. With 0, an image gets Gaussian latents."""
    latents: int = Field(default=16, ge=1)
    """Number of learned latents. A vector that is encoded in Gaussian ones has at least one an entry, up to 128."""
    classes: int = Field(default=4, ge=2)
    """Classes of each categorical latent."""
    min_std: float = Field(default=0.03, gt=0)
    """Least standard deviation of each Gaussian latent."""
    units: int = Field(default=64, ge=1)
    """Width of every network outside the core. The default follows from the spaces."""
    layers: int = Field(default=2, ge=1, le=MOST_LAYERS)
    """Hidden layers of the actor and of the critic."""
    critics: int = Field(default=2, ge=1, le=100)
    """Action-value networks. `behavior.pessimism` combines their values."""
    critic_memory: int = Field(default=24, ge=1)
    """Size of the linear projection through which the critics read h and the history."""
    encoder_layers: int = Field(default=1, ge=1, le=MOST_LAYERS)
    """Hidden layers of the vector's encoder, if it is not typed."""
    decoder_layers: int = Field(default=0, ge=0, le=MOST_LAYERS)
    """Hidden layers of the vector's decoder, if it is not typed."""
    prior_layers: int = Field(default=1, ge=1, le=MOST_LAYERS)
    """Hidden layers of the prior."""
    layer_norm: bool = True
    """Whether the prior and the nominal branch use LayerNorm."""
    blocks: int = Field(default=1, ge=1)
    """Diagonal blocks in the GRU core's matrices."""
    channels: int = Field(default=16, ge=1)
    """Channels of the first convolution, for images. The networks that train keypoints are 8 times as wide."""
    bins: int = Field(default=1, ge=1)
    """Bins of the reward head: 1 for plain regression, more for two-hot targets."""
    readout: Literal["relative", "linear"] = "relative"
    """Whether errors in rewards count relative to their size, with an episode's last reward kept apart."""
    reconstruction: float = Field(default=100.0, gt=0)
    """Weight of the loss on decoded observations."""
    reward: float = Field(default=10.0, gt=0)
    """Weight of the loss on rewards."""
    memory: float = Field(default=3.0, ge=0)
    """Weight of the loss that makes h keep a trace of earlier vectors, if they are not typed."""
    free_nats: float = Field(default=1.0, ge=0)
    """KL divergence of the learned latents that costs nothing."""
    representation: float = Field(default=0.1, ge=0)
    """Weight of the KL term that moves the posterior; the prior's has weight 1."""
    lr: float = Field(default=3e-3, gt=0)
    """Learning rate of the world model."""
    optimizer: Literal["soap", "adam"] = "soap"
    """For the matrices of the core, the prior and a relative reward head. soap is Adam with a preconditioner."""


class BehaviorConfig(Settings):
    """The actor and the critic."""

    discount: float | None = Field(default=None, gt=0, lt=1)
    """Discount per decision. If unset it is 1 - 1/view, or 1 - 1/T once episodes time out after T < view."""
    view: int = Field(default=100, ge=5)
    """The discount horizon in decisions, unless the discount is set."""
    imagination: float = Field(default=1.0, ge=0, le=1)
    """Multiplies the weight of each imagined step. With 0, the actor and the critic learn from the replay alone."""
    model_error_tolerance: float = Field(default=1.5, gt=0)
    """Ratio of the model's squared error to the critic's at which an imagined step has half its weight."""
    lam: float | None = Field(default=None, ge=0, le=1)
    """Lambda of the imagined returns. If unset, it is horizon / (horizon + 1)."""
    starts: int = Field(default=1, ge=1)
    """Imagination starts from this many of the last states of each replayed sequence."""
    replay_value: float = Field(default=1.0, ge=0)
    """Weight of the critic's loss on replayed transitions. That on imagined ones has a weight of at most 1."""
    pessimism: float = Field(default=0.0, ge=0, le=1)
    """A value is interpolated by this fraction from the mean of the critics to their minimum."""
    entropy: float = Field(default=1e-2, ge=0)
    """Initial weight of the entropy bonus of continuous actions, against returns in units of their range."""
    target_entropy: float | None = -0.5
    """Target for the entropy of each continuous action element, in nats. If unset, the bonus has a fixed weight."""
    discrete_entropy: float = Field(default=0.4, ge=0, le=1)
    """Target for the entropy of the critic's softmax over discrete choices, as a fraction of its maximum."""
    entropy_rate: float = Field(default=0.02, ge=0, le=1)
    """Rate at which the entropy bonus and the softmax temperature adapt to their targets."""
    epsilon: float = Field(default=0.1, ge=0, le=1)
    """Probability of a uniformly random discrete choice in an imagined step."""
    clip: float | None = Field(default=None, gt=0)
    """Maximum norm of the gradient of one imagined action, in typical norms. If unset, there is no limit."""
    exploration: float = Field(default=0.5, ge=0, le=1)
    """Fraction of the collected steps that seek unfamiliar states, in place of following the policy."""
    exploration_steps: int = Field(default=300, ge=1)
    """Decisions after which that fraction starts to fall, if the env has given rewards."""
    caution: float = Field(default=0.0, ge=0)
    """Uncertainty penalty at the gate's threshold, in typical rewards, if the replayed actions are predictable."""
    reference: bool = False
    """Whether the actor only corrects a linear copy of the logged or teaching controller, if there is a good one."""
    imitation: float = Field(default=0.0, ge=0)
    """Weight of the behaviour cloning loss, which applies as far as the replayed actions are predictable."""
    memory_decay: float = Field(default=0.4, ge=0, le=1)
    """Initial decay per update of the critic's weights on h and the history. The actor's is a thirtieth of it."""
    slow_rate: float = Field(default=0.3, gt=0, le=1)
    """Initial fraction by which the target critic moves towards the critic in one update."""
    actor_lr: float = Field(default=3e-3, gt=0)
    """Initial learning rate of the actor."""
    critic_lr: float = Field(default=6e-3, gt=0)
    """Initial learning rate of the critic."""
    rate_decay_updates: int = Field(default=300, ge=1)
    """slow_rate and actor_lr are multiplied by (1 + updates / this) ** -0.35, and critic_lr by its square."""
    min_rate_factor: float = Field(default=0.25, gt=0, le=1)
    """Lower limit of that factor. With 1, the rates are constant."""


class ReplayConfig(Settings):
    """The replay and its batches."""

    capacity: int = Field(default=1_000_000, ge=1)
    """Most decisions kept; the oldest are dropped. The default is lower if they would exceed 1.25 GB."""
    batch: int = Field(default=64, ge=1)
    """Sequences in a batch."""
    length: int = Field(default=4, ge=2)
    """Decisions in a sequence."""
    focus: float = Field(default=0.25, ge=0, lt=1)
    """Share of each batch that is drawn around unusual rewards and endings."""
    recency: float = Field(default=1.0, ge=0)
    """Sequences are sampled in proportion to their index in the replay, oldest first, to this power; 0 is uniform."""


class EvalConfig(Settings):
    """Evaluation on fresh episodes, with the most likely action."""

    episodes: int | None = Field(default=EVALUATION_EPISODES, ge=0, le=1_000_000)
    """Episodes in each evaluation; 0 turns evaluation and the video off. Unset means 0 if steps is 0, and else 10."""
    every: int | None = Field(default=None, ge=0)
    """Steps between evaluations, or 0 for the end only. If unset, up to ten evaluations where the env can be copied."""
    env: str | None = None
    """Another env to evaluate on, with the same spaces and wrappers. A Minari dataset may declare one."""
    env_kwargs: dict[str, JsonValue] = {}
    """Keyword arguments for eval.env."""
    stop_at: float | None = None
    """Finish at the first evaluation whose mean return is this high."""
    envs: int | None = Field(default=None, ge=1, le=1024)
    """Copies that evaluate. If unset or 1, an env of your own evaluates on its training copies, between episodes."""
    max_steps: int = Field(default=10_000, ge=1)
    """An evaluation episode is cut off after this many steps."""


class LogConfig(Settings):
    """Logging and saving."""

    every: int = Field(default=250, ge=1)
    """Steps between records of losses and speeds."""
    diagnose_every: int = Field(default=2_000, ge=1)
    """Steps between measurements of open-loop error and Lipschitz ratios."""
    media: bool = True
    """Whether figures and GIFs go to TensorBoard."""
    save_seconds: float = Field(default=60, gt=0)
    """Seconds between checkpoints."""


class Config(Settings):
    """The run."""

    env: str
    """A Gymnasium id, module:Id, or dmc:DOMAIN-TASK."""
    env_kwargs: dict[str, JsonValue] = {}
    """Keyword arguments for the env, as in --env_kwargs '{g: 9.81}' or --env_kwargs.g 9.81."""
    wrappers: list[str | dict[str, dict[str, JsonValue] | None]] = []
    """Applied in order to every copy of the env. Each is module:Name, or 'module:Name: {argument: value}'."""
    action_masks: bool | None = None
    """Whether to obey an action_mask in the observation or in info. If unset, one is obeyed wherever it appears."""
    pixels: bool = False
    """Observe 64x64 rendered frames in place of the state."""
    steps: int = Field(default=8_000, ge=0)
    """Env steps to train for, repeated actions included. The default follows from the spaces; with logs, 0."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seed of the weights, the envs and all sampling."""
    horizon: int = Field(default=8, ge=1)
    """Decisions imagined from each start."""
    core: str = "gated"
    """The recurrent core: gated, contractive, gru, gru-ensemble, gated-shuffled, or module:Name for your own."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    threads: int = Field(default=1, ge=0, le=1024)
    """CPU threads for torch; 0 leaves torch's own choice."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the products in an update. auto takes bfloat16 for wide networks, if the processor has it."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Whether to use torch.compile. auto does if there is a compiler and the run is long enough to repay it."""
    capture: bool = True
    """Whether to replay work from a recording: on a GPU the update, and on a CPU acting and small updates."""
    envs: int = Field(default=1, ge=1, le=1024)
    """Copies of the env that collect side by side."""
    env_processes: bool = False
    """Step each copy in its own process, which pays for slow envs."""
    action_repeat: int = Field(default=1, ge=1)
    """Steps for which each decision's action is held."""
    prefill: int = Field(default=100, ge=0)
    """Steps collected before the first update."""
    offline_updates: int | None = Field(default=None, ge=0)
    """Updates on logged data or a teacher's steps before the agent acts. If unset, it follows from their number."""
    steps_per_update: float = Field(default=6, gt=0)
    """Steps collected for each update. Lower needs less data and more time. The default follows from the spaces."""
    ramp: int = Field(default=4_500, ge=0)
    """Updates are more frequent while data is scarce, and slow to steps_per_update by this step."""
    ramp_peak: float = Field(default=1.0, gt=0)
    """Most updates a step that the ramp asks for."""
    average_rate: float = Field(default=0.01, gt=0, le=1)
    """The evaluated and saved policy is a moving average of the weights, which moves this far in each update."""
    model: ModelConfig = ModelConfig()
    transition: TransitionConfig = TransitionConfig()
    behavior: BehaviorConfig = BehaviorConfig()
    replay: ReplayConfig = ReplayConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @property
    def return_lambda(self) -> float:
        return self.horizon / (self.horizon + 1) if self.behavior.lam is None else self.behavior.lam

    @property
    def eval_episodes(self) -> int:
        if self.eval.episodes is None:
            return EVALUATION_EPISODES if self.steps else 0
        return self.eval.episodes

    @property
    def eval_every(self) -> int:
        """Steps between the evaluations that the settings ask for, or 0 if they ask for none before the end."""
        if not self.eval_episodes:
            return 0
        if self.eval.stop_at is None or self.eval.every:
            return self.eval.every or 0
        return max(1, min(self.steps // 10, 2 * self.log.every))

    @field_validator("wrappers", mode="before")
    @classmethod
    def _name_wrappers(cls, value: Any) -> list[Any]:
        named: list[Any] = []
        for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
            if isinstance(each, dict) and len(each) == 1:
                named.append({_wrapper_name(wrapper): kwargs for wrapper, kwargs in each.items()})
            else:
                named.append(_wrapper_name(each))
        return named

    @model_validator(mode="after")
    def _check_together(self) -> "Config":
        if self.eval.stop_at is not None and not self.eval_episodes:
            raise ValueError("eval.stop_at needs evaluations, and eval.episodes is 0")
        if self.eval.env_kwargs and not self.eval.env:
            raise ValueError("eval.env_kwargs needs eval.env")
        if self.replay.capacity < (least := self.envs * (self.replay.length + 1)):
            raise ValueError(f"replay.capacity must be at least {least}, to hold one sequence of each env")
        return self


def _wrapper_name(wrapper: Any) -> str:
    """A run stores its wrappers by name."""
    if name := importable_name(wrapper):
        return name
    if not isinstance(wrapper, str) or not re.fullmatch(r"[^:\s]+:[\w.]+", wrapper):
        raise ValueError("each should be module:Name, or `module:Name: {argument: value}`")
    return wrapper
