"""Options for constructing environments and for computing returns."""

from dataclasses import dataclass, field
from typing import Any

from ogive.config.values import NOT_A_SETTING


@dataclass(frozen=True)
class EnvOptions:
    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    env_workers: int = 0
    seed: int = 0
    time_limit: str = "truncation"
    image_layout: str = "auto"
    sticky_actions: float | None = None
    life_loss_ends_return: bool = False
    num_actors: int = 0
    log_info: tuple[str, ...] = ()
    as_given: bool = field(default=False, metadata=NOT_A_SETTING)
    """Whether the policy is external, so that its actions are neither scaled nor clipped."""
    copies_differ: bool = field(default=False, metadata=NOT_A_SETTING)
    """Whether the user has requested parallel copies of their simulator."""
    episode_risk: bool = False
    logged: Any = field(default=None, metadata=NOT_A_SETTING)
    """The agent's `EnvironmentSpec`, if its spaces may have been inferred from a table."""

    @property
    def truncation_terminates(self) -> bool:
        """Whether truncation ends the return, as it does before the horizon with `episode_risk`."""
        return self.time_limit in ("termination", "horizon" if self.episode_risk else None)


@dataclass(frozen=True)
class ReturnOptions:
    gamma: float
    clip_rewards: bool

    def clip_reward(self, reward: Any) -> Any:
        """Return `reward`, clipped to [-1, 1] if `clip_rewards` is set."""
        return reward.clip(-1, 1) if self.clip_rewards else reward
