"""A stochastic policy applied to a batch of steps."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Shaped

from ogive.core.observations import MASK, PREVIOUS
from ogive.networks.actors import StochasticPolicy
from ogive.networks.inputs import Obs, ObservationNormalizer


class PolicyBatch(NamedTuple):
    """Actions that were taken, with their normalized advantages and importance weights."""

    obs: Obs
    action: Shaped[Array, "n ..."]
    advantage: Float[Array, "n"]
    weight: Float[Array, "n"]
    anchor: Any = None
    """The action distributions of the learner's anchor, if it has one."""


def compute_log_probs(
    policy: StochasticPolicy,
    inputs: ObservationNormalizer,
    obs: Obs,
    action: Shaped[Array, "n ..."],
) -> Float[Array, "n"]:
    """Return the log-probability of each `action` at its `obs`, which `inputs` normalizes."""
    return map_method(compute_distributions(policy, inputs, obs), "log_prob", action)


def compute_distributions(policy: StochasticPolicy, inputs: ObservationNormalizer, obs: Obs) -> Any:
    """Return the action distributions. Outside sequences, steps use their stored carries."""
    obs = policy.network.torso.unroll_recurrent_state(inputs, obs) if PREVIOUS in obs else obs
    return jax.vmap(lambda row: policy(inputs(row), row.get(MASK)))(obs)


def map_method(distributions: Any, method: str, *batches: Any) -> Any:
    """Call `method` of each of a batch of `distributions`, with its row of each of `batches`."""
    return jax.vmap(getattr(type(distributions), method))(distributions, *batches)
