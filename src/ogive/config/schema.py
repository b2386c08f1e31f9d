"""The settings common to all agents, with their types, ranges and descriptions."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ogive.config.env_kwargs import deserialize_kwargs
from ogive.config.risk import Risk
from ogive.config.values import (
    MAX_ATOMS,
    MAX_BATCH,
    MAX_ENVS,
    MAX_EPISODES,
    MAX_WORKERS,
    NOT_A_SETTING,
    Address,
    AtomCount,
    LayerSizes,
    Names,
    NonNegative,
    NonNegativeInt,
    Number,
    Positive,
    PositiveInt,
    UnitInterval,
)
from ogive.core.errors import OgiveError

RUNTIME_SETTINGS = (
    *("checkpoint_seconds", "log_interval", "eval_max_steps", "env_workers"),
    *("log_info", "tracker"),
    *("device", "compilation_cache", "ray_address", "actor_timeout", "max_actor_restarts"),
)
"""Settings that affect neither training results nor evaluation scores."""


HeadName = Literal["scalar", "categorical", "quantile", "implicit", "fqf"]


class Settings(BaseModel):
    """Settings common to all agents. A field's default applies unless a preset overrides it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    algo: str
    """The algorithm's name."""
    env: str | None = None
    """The environment id, if the environment was created from one."""
    env_kwargs: Annotated[
        dict[str, Any], BeforeValidator(lambda kw: deserialize_kwargs(kw or {}))
    ] = {}
    """Keyword arguments for `gymnasium.make`, or for the environment factory."""
    preset: Literal["default", "paper"] = "default"
    """The hyperparameter preset that supplies every setting that is not given."""
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    """Random seed for weight initialization, the environments and all other sampling."""
    total_steps: PositiveInt | None = None
    """Total timesteps that schedules span. If unset, a `learn` call that exceeds it extends it."""

    num_envs: Annotated[PositiveInt, Field(le=MAX_ENVS)] = 8
    """Number of parallel (vectorized) environments per actor."""
    env_workers: Annotated[NonNegativeInt, Field(le=MAX_WORKERS)] = 0
    """Worker processes that step the environments, for a slow simulator. Results do not change."""
    time_limit: Literal["truncation", "termination", "horizon"] = "truncation"
    """At a time limit: bootstrap; terminate, as at γ = 1; or terminate and observe time left."""
    normalize_observations: bool = True
    """Observation normalization by a running mean and std, which are saved with the agent."""
    normalization_window: Annotated[UnitInterval, Field(gt=0)] = 1.0
    """Fraction of the steps so far, and at least 10,000, that observation statistics cover."""
    image_layout: Literal["auto", "channels_first", "channels_last", "table"] = "auto"
    """Axis layout of a Box observation with two or three axes. `table` flattens it."""
    clip_rewards: bool = False
    """Reward clipping to ±1 in training, and so in the learned distribution. Scores stay raw."""
    limit_reward_outlier: bool = True
    """Clip a single outlier reward over 100 times all others, with a warning, until it recurs."""
    sticky_actions: UnitInterval | None = None
    """Atari and MinAtar: probability of repeating the last action. If unset, the id decides."""
    life_loss_ends_return: bool = False
    """Atari: treat life loss as terminal for bootstrapping. Scores are still per whole game."""

    gamma: UnitInterval = 0.99
    """The discount factor γ."""
    learning_rate: Positive = 3e-4
    """The optimizer's initial learning rate."""
    final_rate_share: Annotated[UnitInterval, Field(gt=0)] = 1.0
    """Linear learning rate decay: the fraction of each rate left from the forecast phase on."""
    adam_epsilon: Positive = 1e-8
    """Adam's ε."""
    weight_decay: Positive | None = None
    """Decoupled weight decay, as in AdamW: scaled by the learning rate. Biases are excluded."""
    max_grad_norm: Positive | None = None
    """Gradient clipping: each network's maximum gradient norm. A low one hides rare losses."""
    batch_size: Annotated[PositiveInt, Field(le=MAX_BATCH)] = 256
    """Minibatch size: samples per gradient step."""

    hidden_sizes: LayerSizes = (256, 256)
    """Widths of each network's hidden layers."""
    activation: Literal["relu", "tanh"] = "relu"
    """Activation function of the hidden layers."""
    layer_norm: bool = False
    """Layer normalization in each hidden layer but the last."""
    head_norm: bool = False
    """Layer normalization in the critic's last hidden layer, which prevents dead units."""
    image_encoder: Literal["patches", "strips", "nature", "pooled"] = "patches"
    """The CNN for images. Small images get one 3×3 convolution, which `pooled` max-pools."""
    smooth_actions: bool = False
    """Generalize between adjacent discrete actions, as far as the data support it."""
    memory: Literal["gru"] | None = None
    """Recurrent network over the episode so far, for partial observability (POMDPs)."""
    memory_size: Annotated[PositiveInt, Field(le=4096)] = 64
    """Size of each network's recurrent hidden state."""
    sequence_length: Annotated[PositiveInt, Field(le=4096)] = 16
    """With `memory`: steps per training sequence (truncated BPTT), and replay's burn-in length."""

    head: HeadName
    """The representation of the return distribution. `scalar` is a plain value function."""
    num_quantiles: AtomCount = 32
    """Number of quantiles (`quantile` head), sampled levels (`implicit`) or fractions (`fqf`)."""
    num_acting_quantiles: AtomCount | None = None
    """`implicit`: size of the fixed quantile grid for acting. If unset, `num_quantiles`."""
    num_cosines: AtomCount = 64
    """`implicit` and `fqf`: size of the cosine embedding of a quantile level."""
    kappa: NonNegative = 0.0
    """Quantile Huber loss threshold κ, in return standard deviations. Above 0, tails shrink."""
    sum_quantiles: bool = False
    """Sum the loss over predicted quantiles, as the papers do, instead of averaging it."""
    tail_means: bool = True
    """Fit each outermost quantile to the mean of its tail, so that rare outcomes count."""
    scale_returns: bool = True
    """Normalize returns by their running standard deviation. If off, κ is in reward units."""
    num_atoms: Annotated[AtomCount, Field(ge=2)] = 51
    """`categorical`: number of atoms in the support."""
    v_min: Number | None = None
    """`categorical`: lower bound of the support. If unset, it tracks the observed returns."""
    v_max: Number | None = None
    """`categorical`: upper bound of the support. If unset, it tracks the observed returns."""
    fraction_learning_rate: Positive = 1e-4
    """`fqf`: learning rate of the fraction proposal network."""
    fraction_optimizer: Literal["adam", "rmsprop"] = "adam"
    """`fqf`: optimizer of the fraction proposal network."""
    fraction_ent_coef: NonNegative = 1e-3
    """`fqf`: coefficient of the entropy bonus on the fraction widths."""
    weight_targets: bool = True
    """`fqf`: weight target atoms by their widths. If off, uniformly, as in the paper."""

    risk: Annotated[str, AfterValidator(lambda spec: str(Risk.parse(spec)))] = "mean"
    """Risk measure to maximize: mean, cvar:α, wang:η, cpw:η, pow:η, mean-cvar:α:w, mean-std:c."""
    risk_scope: Literal["step", "episode"] = "step"
    """Apply `risk` to the return from each step, or to the episode return (CVaR's default)."""
    exponential_tail: bool = False
    """Episode scope: model the lowest atom as an exponential tail, instead of a point mass."""

    cloning_steps: PositiveInt = 40_000
    """With `baseline=`: the steps in which it is cloned, and at most 40% of the run."""
    forecast_share: Annotated[UnitInterval, Field(le=0.9)] = 0.1
    """Final fraction of the steps, in which the policy is frozen and its forecast is fitted."""

    num_actors: Annotated[NonNegativeInt, Field(le=MAX_ENVS)] = 0
    """Actor processes for distributed training. With 0, acting and learning alternate."""
    ray_address: Address | None = None
    """The actors' Ray cluster, as `host:port`. If unset, they run on this machine."""
    actor_timeout: Annotated[Positive, Field(le=1e6)] = 60
    """Timeout in seconds for an actor's iteration, after which the actor counts as hung."""
    max_actor_restarts: NonNegativeInt = 3
    """Maximum restarts of any one actor before training stops."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    """The learner's device; `auto` uses a GPU if JAX finds one. Acting is on the CPU."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Mixed precision: the matmul dtype of large layers. Weights and sums stay float32."""
    compilation_cache: bool = True
    """Cache JIT-compiled code in the user's cache directory, so that later runs start sooner."""

    eval_interval: NonNegativeInt | None = None
    """Steps between evaluations; 0 for none. If unset, a tenth of the run when `out` is given."""
    eval_episodes: Annotated[PositiveInt, Field(le=MAX_EPISODES)] = 10
    """Episodes per evaluation (10 in `risk`'s tail). Close comparisons add more, unless lowered."""
    eval_max_steps: PositiveInt = 100_000
    """Step limit of an evaluation episode. A longer one is non-terminating, and an error."""
    eval_deterministic: bool = True
    """Whether periodic evaluation, `evaluate` and `ogive eval` use the deterministic policy."""
    log_interval: PositiveInt = 2000
    """Steps between log rows. Short runs log more often."""
    log_info: Annotated[Names, BeforeValidator(lambda names: names or ())] = ()
    """Keys of the environment's `info` to log, as each episode's sum, mean and last value."""
    tracker: Literal["mlflow", "wandb"] | None = None
    """The experiment tracker that also receives the settings, metrics and final files."""
    checkpoint_seconds: Positive = 600
    """Seconds between checkpoints in the run directory."""
    stop_score: Number | None = None
    """Early stopping: stop once an evaluation score, measured by `risk`, reaches this threshold."""
    stop_patience: PositiveInt | None = None
    """Early stopping: stop after this many consecutive evaluations without a new best score."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise OgiveError(
            f"An agent's settings are fixed. To change one, save it and use ogive.load(path, env, "
            f"{name}=...)."
        )

    def build_options[Part](self, kind: type[Part], **given: Any) -> Part:
        """Return the dataclass `kind`, with each field from `given` or the setting of its name.

        A field keeps its default only if it is a setting of another family, or is marked
        `NOT_A_SETTING`. So a renamed setting raises `TypeError`, instead of being ignored.
        """
        for field in dataclasses.fields(kind):  # type: ignore[arg-type]
            if field.name in given or NOT_A_SETTING.items() <= field.metadata.items():
                continue
            if _has_setting(type(self), field.name):
                given[field.name] = getattr(self, field.name)
            elif not any(_has_setting(family, field.name) for family in _list_families(Settings)):
                raise TypeError(f"{kind.__name__}.{field.name} is not the name of a setting.")
        return kind(**given)

    def get_env_count_overrides(self, count: int) -> dict[str, Any]:
        """Return overrides that compensate for an environment that fixes `num_envs` at `count`."""
        return {}

    @property
    def streams(self) -> int:
        """The total number of environments over all actors."""
        return self.num_envs * max(self.num_actors, 1)

    @property
    def measure(self) -> Risk:
        return Risk.parse(self.risk)

    @property
    def episode_risk(self) -> bool:
        """Whether `risk` applies to the episode return, which adds a budget to the observation."""
        return self.risk_scope == "episode" and not self.measure.is_mean

    @model_validator(mode="after")
    def _check_risk(self) -> Self:
        if self.measure.is_mean:
            return self
        if self.head == "scalar":
            raise ValueError(
                f"risk {self.risk} needs a distribution, and the scalar head learns a mean alone; "
                "choose another head"
            )
        self._check_measure()
        if self.episode_risk and not self.measure.cvar_parameters:
            raise ValueError(
                "risk_scope='episode' needs cvar or mean-cvar, which a budget can carry from step "
                f"to step; for {self.risk}, use risk_scope='step'"
            )
        if self.episode_risk and (self.gamma == 0 or self.life_loss_ends_return):
            raise ValueError(
                "risk_scope='episode' needs a return that spans the episode: gamma above 0, and "
                "life_loss_ends_return off; otherwise set risk_scope='step'"
            )
        return self

    def _check_measure(self) -> None:
        """Raise `ValueError` if this family cannot optimize the risk measure."""

    @model_validator(mode="after")
    def _check_ray_address(self) -> Self:
        if self.ray_address is not None and self.num_actors == 0:
            raise ValueError("ray_address places actors, so it needs num_actors of 1 or more")
        return self

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise ValueError(f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g})")
        min_count = min(self.num_quantiles, self.num_acting_quantiles or MAX_ATOMS)
        if self.head not in ("scalar", "categorical") and self.tail_means and min_count < 4:
            raise ValueError("tail_means needs num_quantiles of 4 or more; raise it or turn it off")
        return self


def _has_setting(schema: type[Settings], name: str) -> bool:
    return name in schema.model_fields or isinstance(getattr(schema, name, None), property)


def _list_families(schema: type[Settings]) -> list[type[Settings]]:
    return [schema, *(leaf for child in schema.__subclasses__() for leaf in _list_families(child))]
