"""The settings that each algorithm family adds to the common `Settings`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ogive.config.schema import Settings
from ogive.config.values import (
    MAX_BATCH,
    Dataset,
    LayerSizes,
    Names,
    NonNegative,
    NonNegativeInt,
    Number,
    Positive,
    PositiveInt,
    UnitInterval,
)

MAX_UPDATES_PER_CALL = 32


class PolicyGradientSettings(Settings):
    """PPO, TRPO and A2C, on any head."""

    risk_scope: Literal["step", "episode"] = "episode"
    """Scope of the risk measure. Policy gradients support only `episode`."""
    rollout_steps: Annotated[PositiveInt, Field(le=MAX_BATCH)] | None = 256
    """Rollout length per environment. If unset, 5 / (1 - λ), clipped to between 128 and 1,024."""
    n_epochs: Annotated[PositiveInt, Field(le=1000)] = 10
    """Training epochs per rollout, for the critic and for PPO's policy."""
    overlap: bool = False
    """Collect the next rollout during the update, and correct for one iteration of policy lag."""
    grow_rollouts: bool = False
    """Use longer rollouts, larger batches and fewer epochs in runs of 0.8M steps or more."""
    gae_lambda: UnitInterval | None = 0.95
    """λ of GAE and of the `lambda` value target. If unset, 1 - √(2 / horizon)."""
    min_gae_lambda: UnitInterval | None = None
    """Advantages move from `gae_lambda` towards this λ, as far as their gradient stays unbiased."""
    adaptive_lambda: bool = False
    """Lower GAE's λ where the return variance is high. This can miss delayed effects."""
    value_target: Literal["lambda", "one_step"] = "lambda"
    """The value function's target: the distributional λ-return, or the TD target r + γ G(s′)."""
    critic_learning_rate: Positive | None = None
    """The critic's learning rate. If unset, `learning_rate`."""
    ent_coef: NonNegative = 0.0
    """Coefficient of the entropy bonus (entropy regularization)."""
    ent_decay: bool = False
    """Decay the entropy bonus with the squared learning rate. Setting `ent_coef` disables this."""
    initial_std: Annotated[Positive, Field(lt=2)] | None = 1.0
    """Initial Gaussian policy std, in half-widths of the action bounds. If unset, 1 / √actions."""
    clip_range: Positive = 0.2
    """PPO: the clipping range ε of the probability ratio around 1."""
    target_kl: Positive | None = None
    """TRPO and A2C: KL divergence limit per step. PPO: stop an update early at 1.5 times this."""
    cg_iterations: Annotated[PositiveInt, Field(le=1000)] = 10
    """TRPO: conjugate-gradient iterations."""
    cg_damping: NonNegative = 0.1
    """TRPO: damping added to the diagonal of the Fisher matrix."""

    @property
    def trace_decay(self) -> float | None:
        """GAE's λ. By default its horizon grows as the square root of the return's, 1 / (1 - γ).

        At γ = 1 the default is None: the horizon is the episode length, which training measures.
        """
        if self.gae_lambda is None and self.gamma < 1:
            return max(1 - math.sqrt(2 * (1 - self.gamma)), 0.0)
        return self.gae_lambda

    @property
    def rollout_length(self) -> int:
        """`rollout_steps`, or a length at which the rollout's end truncates few advantages."""
        decay = 1 if self.trace_decay is None else self.trace_decay
        return self.rollout_steps or min(max(round(5 / (1 - decay + 1e-9)), 128), 1024)

    def get_env_count_overrides(self, count: int) -> dict[str, Any]:
        """Lengthen the rollout, so that `count` environments collect the same number of steps."""
        if count >= self.num_envs:
            return {}
        rollout_steps = self.rollout_length * self.num_envs // count
        return {"rollout_steps": rollout_steps, "grow_rollouts": self.grow_rollouts}

    def _check_measure(self) -> None:
        if not (self.episode_risk and self.measure.cvar_parameters):
            raise ValueError(
                "a policy gradient averages sampled returns, so a distortion or a rule for each "
                "step would leave it risk-neutral; use cvar or mean-cvar with risk_scope='episode'"
            )

    @model_validator(mode="after")
    def _check_rollout_size(self) -> Self:
        if self.rollout_length * self.streams > MAX_BATCH:
            raise ValueError(f"rollout_steps times num_envs is past the limit of {MAX_BATCH:,}")
        return self


class OffPolicySettings(Settings):
    """Off-policy settings, shared by Q-learning and the actor-critics."""

    buffer_size: PositiveInt = 1_000_000
    """Replay buffer capacity. Each step takes a slot, as does each episode's final observation."""
    learning_starts: NonNegativeInt = 1000
    """Warm-up steps of exploration before the first gradient update."""
    train_freq: Annotated[PositiveInt, Field(le=MAX_BATCH)] = 4
    """Environment steps, summed over all environments, per `gradient_steps` updates."""
    gradient_steps: Annotated[PositiveInt, Field(le=MAX_BATCH)] = 1
    """Gradient updates per `train_freq` steps. Their quotient is the replay (UTD) ratio."""
    round_steps: Annotated[PositiveInt, Field(le=MAX_BATCH)] = 64
    """Steps per iteration: what an actor collects, over its environments, between weight syncs."""
    n_step: Annotated[PositiveInt, Field(le=1000)] = 1
    """Length of n-step returns."""
    cut_traces: bool = True
    """End an n-step return before an exploratory action, as Watkins's Q(λ) does."""
    target_update_interval: PositiveInt = 1000
    """Steps between target network updates. If set without `polyak`, each is a hard update."""
    polyak: Annotated[UnitInterval, Field(gt=0)] = 1.0
    """Target network soft update rate τ; 1 copies. If set without an interval, every update."""
    optimizer: Literal["adam", "soap"] = "adam"
    """The optimizer. `soap` is Adam in each layer's input eigenbasis: fewer, costlier steps."""
    weight_norm: bool = False
    """Weight normalization: rescale each hidden unit's incoming weights to norm 1 every step."""

    priority: Literal["uniform", "sampling", "learning", "dual"] = "uniform"
    """Prioritized replay: oversample large errors, upweight small expected errors, or both."""
    priority_alpha: NonNegative = 0.6
    """Exponent α of the learner's error in the sampling priority p."""
    priority_beta: UnitInterval = 1.0
    """Initial exponent β of the importance sampling weights. It reaches 1 by the forecast phase."""
    priority_epsilon: Positive = 0.01
    """Constant added to each error in a priority, in standard deviations of the return."""
    priority_eta: NonNegative | None = None
    """Exponent by which expected error lowers learning priority q. If unset, `priority_alpha`."""
    priority_cap: Annotated[Number, Field(ge=1)] = 5.0
    """Maximum weight of a learning priority, relative to a batch mean of 1."""

    exploration: Literal["action", "noisy", "parameter"] = "action"
    """Exploration: ε-greedy or action noise, noisy networks, or adaptive parameter noise."""
    noisy_std: Positive = 0.5
    """Initial noise scale of noisy layers, which is divided by √fan-in."""
    weight_noise_steps: PositiveInt = 100
    """`noisy` and `parameter`: maximum steps of an episode before the noise is resampled."""

    demonstrations: Dataset | None = None
    """Demonstrations for imitation learning: logs, a table file, or a Minari directory or id."""
    pretrain_updates: NonNegativeInt = 2000
    """Pretraining updates on the demonstrations, before the first environment step."""
    demo_coef: NonNegative = 1.0
    """Weight of the imitation loss: Q-learning's `demo_loss`, or the actor's behavior cloning."""
    demo_priority_bonus: NonNegative = 1.0
    """Added to a demonstration's error in its sampling priority, in return standard deviations."""
    holdout_fraction: Annotated[UnitInterval, Field(lt=1)] = 0.0
    """Offline RL: the fraction of logged episodes held out of training, for `ogive.forecast`."""

    observation: Names | None = None
    """Offline RL from a dataset file: the observation columns, as in `read_logs`."""
    action: Names | None = None
    """Dataset file: the action columns."""
    reward: str | None = None
    """Dataset file: the reward column."""
    episode: str | None = None
    """Dataset file: the episode id column."""
    time: str | None = None
    """Dataset file: the timestamp column, which sorts the steps of each episode."""
    truncated: str | None = None
    """Dataset file: the column that flags a truncated episode."""
    terminated: str | None = None
    """Dataset file: the column that flags a terminal step."""
    action_probability: str | None = None
    """Dataset file: the column of the behavior policy's action probabilities (propensities)."""
    time_format: str | None = None
    """The strptime format of `time`, or `number`, where its values are ambiguous."""
    one_step_episodes: bool | None = None
    """Dataset file: whether each row is a whole episode, as in a contextual bandit."""
    window_length: PositiveInt | None = None
    """Dataset file: split a time series into truncated episodes of this many rows."""
    labels: dict[str, tuple[str | int, ...]] | None = None
    """Each categorical column's labels, in the simulator's order: `{order: [buy, sell]}`."""
    observation_space: str | None = None
    """Dataset file: the observation space, such as `Discrete(16)`."""
    action_space: str | None = None
    """Dataset file: the action space, such as `Box(0, 1000)`."""

    @property
    def updates_per_call(self) -> int:
        """The updates per iteration, capped because their targets are computed together."""
        steps = math.ceil(self.round_steps / self.num_envs) * self.num_envs
        update_count = steps * self.gradient_steps // self.train_freq
        delay = getattr(self, "policy_delay", 1)
        return delay * max(min(update_count, MAX_UPDATES_PER_CALL) // delay, 1)

    @property
    def samples_by_priority(self) -> bool:
        return self.priority in ("sampling", "dual")


class QLearningSettings(OffPolicySettings):
    """DQN, C51, Rainbow, QR-DQN, IQN and FQF."""

    double_q: bool = False
    """Double Q-learning: select the bootstrap action with the online network."""
    dueling: bool = False
    """Dueling network: predict the state value and each action's advantage separately."""
    exploration_steps: PositiveInt | None = None
    """Steps over which ε decays from 1. If unset, `exploration_fraction` of `total_steps`."""
    exploration_fraction: Annotated[UnitInterval, Field(gt=0)] = 0.1
    """Fraction of `total_steps` over which ε decays, unless `exploration_steps` is set."""
    exploration_final_eps: UnitInterval = 0.01
    """Final ε of ε-greedy exploration."""
    exploration_rank_power: Annotated[NonNegative, Field(le=4)] = 0.0
    """Exploration picks the k-th best action with probability proportional to 1 / k^power."""
    ez_greedy: bool = True
    """εz-greedy exploration: repeat each choice for a random time, until two rewards differ."""
    eval_epsilon: UnitInterval = 0.001
    """ε of ε-greedy in `predict` and evaluation, when they are not deterministic."""
    demo_loss: Literal["margin", "conservative"] = "margin"
    """The imitation loss: the large-margin loss (DQfD), or conservative Q-learning (CQL)."""
    min_visits: NonNegativeInt = 0
    """For a single categorical observation: minimum visits of an action before it is selectable."""
    demo_margin: NonNegative = 0.05
    """Margin of a demonstrated action over the others, in standard deviations of the return."""


class ContinuousControlSettings(OffPolicySettings):
    """Settings shared by the deterministic and the soft actor-critics."""

    critic_learning_rate: Positive | None = None
    """The critic's learning rate. If unset, `learning_rate`."""
    action_noise: Literal["gaussian", "ornstein_uhlenbeck"] = "gaussian"
    """Exploration noise: independent Gaussian, or temporally correlated Ornstein-Uhlenbeck."""
    policy_delay: Annotated[PositiveInt, Field(le=64)] = 1
    """Delayed policy updates: critic updates per actor update."""


class ActorCriticSettings(ContinuousControlSettings):
    """DDPG and D4PG."""

    noise_std: NonNegative = 0.2
    """Standard deviation of the exploration noise, in half-widths of the action bounds."""
    target_noise: NonNegative = 0.0
    """Target policy smoothing: standard deviation of the noise on the bootstrap action."""


class SoftActorCriticSettings(ContinuousControlSettings):
    """SAC, TQC and XQC."""

    num_critics: Annotated[PositiveInt, Field(le=32)] = 2
    """Size of the soft critic ensemble. `return_distribution` uses one additional critic."""
    truncated_share: Annotated[UnitInterval, Field(lt=1)] | None = None
    """Fraction of the critics' pooled atoms dropped from the top. If unset, use the min critic."""
    initial_horizon_share: Annotated[UnitInterval, Field(gt=0)] = 1.0
    """Initial fraction of the soft critics' horizon, 1 / (1 - γ), which is annealed up to 1."""
    n_step_share: UnitInterval = 0.5
    """Fraction of training with n-step returns. Later, their older actions bias a good policy."""
    scale_sparse_observations: bool = True
    """Normalize each observed feature by its magnitude when nonzero, instead of by its std."""
    actor_sizes: LayerSizes | None = None
    """Widths of the actor's hidden layers. If unset, `hidden_sizes`."""
    batch_norm: bool = False
    """Batch normalization of the input and each hidden layer but the last. Replaces LayerNorm."""
    initial_temperature: Positive = 0.01
    """Initial entropy temperature α, in return standard deviations if `scale_returns` is on."""
    target_entropy: Number = -0.5
    """Target entropy per action dimension, for automatic tuning of the temperature α."""
    backup_entropy: bool = True
    """Include entropy in the soft critics' Bellman backup. If off, only the actor's loss has it."""
