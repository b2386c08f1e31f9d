"""The algorithm registry. Each entry is a learner, a head and a set of defaults."""

from typing import Literal, NamedTuple

from ogive.config.families import (
    ActorCriticSettings,
    PolicyGradientSettings,
    QLearningSettings,
    SoftActorCriticSettings,
)
from ogive.config.schema import HeadName, Settings
from ogive.core.errors import OgiveError, format_suggestion


class Family(NamedTuple):
    """The algorithms that share a learner."""

    name: str
    settings: type[Settings]
    actions: tuple[str, ...]
    compares_actions: bool = False
    """Whether a trained agent can select its actions by a different risk measure."""


POLICY_GRADIENT = Family(
    "policy-gradient", PolicyGradientSettings, ("discrete", "multi-discrete", "continuous", "mixed")
)
Q_LEARNING = Family(
    "q-learning", QLearningSettings, ("discrete", "multi-discrete"), compares_actions=True
)
ACTOR_CRITIC = Family("actor-critic", ActorCriticSettings, ("continuous",))
SOFT_ACTOR_CRITIC = Family("soft-actor-critic", SoftActorCriticSettings, ("continuous",))


class Algorithm(NamedTuple):
    family: Family
    head: HeadName
    summary: str
    policy_step: Literal["clipped", "trust-region", "single"] | None = None


ALGORITHMS = {
    "dppo": Algorithm(POLICY_GRADIENT, "quantile", "PPO with distributional GAE", "clipped"),
    "dtrpo": Algorithm(POLICY_GRADIENT, "quantile", "TRPO with distributional GAE", "trust-region"),
    "da2c": Algorithm(POLICY_GRADIENT, "quantile", "A2C with distributional GAE", "single"),
    "ppo": Algorithm(POLICY_GRADIENT, "scalar", "Proximal policy optimization", "clipped"),
    "trpo": Algorithm(POLICY_GRADIENT, "scalar", "Trust-region steps", "trust-region"),
    "a2c": Algorithm(POLICY_GRADIENT, "scalar", "Advantage actor-critic", "single"),
    "fqf": Algorithm(Q_LEARNING, "fqf", "Quantiles at learned fractions"),
    "iqn": Algorithm(Q_LEARNING, "implicit", "Quantiles at sampled levels"),
    "qrdqn": Algorithm(Q_LEARNING, "quantile", "Quantiles at fixed levels"),
    "c51": Algorithm(Q_LEARNING, "categorical", "Probabilities on a support"),
    "rainbow": Algorithm(Q_LEARNING, "categorical", "C51 with five improvements"),
    "dqn": Algorithm(Q_LEARNING, "scalar", "Deep Q-network"),
    "xqc": Algorithm(SOFT_ACTOR_CRITIC, "categorical", "SAC with normalized, categorical critics"),
    "tqc": Algorithm(SOFT_ACTOR_CRITIC, "quantile", "SAC with truncated quantile critics"),
    "sac": Algorithm(SOFT_ACTOR_CRITIC, "scalar", "Soft actor-critic"),
    "d4pg": Algorithm(ACTOR_CRITIC, "categorical", "Distributed distributional DDPG"),
    "ddpg": Algorithm(ACTOR_CRITIC, "scalar", "Deterministic policy gradient"),
}


def get_algorithm(name: str) -> Algorithm:
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise OgiveError(
            f"Unknown algorithm {name!r}.{format_suggestion(str(name), ALGORITHMS)} "
            f"The algorithms are {', '.join(ALGORITHMS)}."
        )
    return ALGORITHMS[name]


def check_actions(name: str, actions: str) -> None:
    """Raise `OgiveError` unless algorithm `name` supports `actions`, and list those that do."""
    if actions not in get_algorithm(name).family.actions:
        supporting = [
            other for other, entry in ALGORITHMS.items() if actions in entry.family.actions
        ]
        raise OgiveError(
            f"{name} cannot take this environment's {actions} actions. "
            f"These can: {', '.join(supporting)}."
        )
