"""Network hyperparameters. Each field is the setting of the same name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ogive.config.risk import Risk
from ogive.config.values import NOT_A_SETTING


@dataclass(frozen=True)
class NetworkOptions:
    normalize_observations: bool
    image_encoder: str
    hidden_sizes: tuple[int, ...]
    activation: str
    layer_norm: bool
    head_norm: bool
    smooth_actions: bool
    memory: str | None
    memory_size: int
    sequence_length: int
    measure: Risk
    exponential_tail: bool

    head: str
    scale_returns: bool
    num_quantiles: int
    num_acting_quantiles: int | None
    num_cosines: int
    kappa: float
    sum_quantiles: bool
    tail_means: bool
    num_atoms: int
    v_min: float | None
    v_max: float | None
    fraction_ent_coef: float
    weight_targets: bool

    encoder: Callable[..., Any] | None = field(default=None, metadata=NOT_A_SETTING)
    action_counts: tuple[int, ...] = field(default=(), metadata=NOT_A_SETTING)
    """The action count of each discrete component, if the head's outputs are joint actions."""
    dueling: bool = False
    batch_norm: bool = False
    num_critics: int = 1
    actor_sizes: tuple[int, ...] | None = None
    initial_temperature: float = 1.0
    exploration_rank_power: float = 0.0
    min_visits: int = 0
    eval_epsilon: float = 0.0
    noise_std: float = 0.0
    initial_std: float | None = None
    weight_noise: float | None = field(default=None, metadata=NOT_A_SETTING)
    """The `noise` argument of `Dense`, for the last two layers of the acting network."""
