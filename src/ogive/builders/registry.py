"""Maps each algorithm to its builder."""

from typing import Any

from ogive.builders.actor_critic import ActorCriticBuilder
from ogive.builders.base import Builder
from ogive.builders.policy_gradient import PolicyGradientBuilder
from ogive.builders.q_learning import QLearningBuilder
from ogive.builders.soft_actor_critic import SoftActorCriticBuilder
from ogive.config.algorithms import ALGORITHMS
from ogive.core.spec import EnvironmentSpec

_BUILDERS_BY_FAMILY: dict[str, type[Builder]] = {
    "policy-gradient": PolicyGradientBuilder,
    "q-learning": QLearningBuilder,
    "actor-critic": ActorCriticBuilder,
    "soft-actor-critic": SoftActorCriticBuilder,
}
BUILDERS = {name: _BUILDERS_BY_FAMILY[entry.family.name] for name, entry in ALGORITHMS.items()}


def add_algorithm(name: str, builder: type[Builder], *, like: str, summary: str) -> None:
    """Register the algorithm `name`, with the settings, head and family defaults of `like`."""
    ALGORITHMS[name], BUILDERS[name] = ALGORITHMS[like]._replace(summary=summary), builder


def make_builder(settings: Any, env_spec: EnvironmentSpec) -> Builder:
    return BUILDERS[settings.algo](settings, env_spec)
