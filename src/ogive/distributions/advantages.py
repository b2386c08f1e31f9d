"""Distributional GAE, λ-returns and n-step returns, along one environment's rollout.

`discounts` is γ, or 0 at a termination. `continues` is whether the next row is in the same episode.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ogive.distributions.atoms import Atoms, Scalar
from ogive.distributions.scale import TINY, Moments

ERROR_FRACTION = 1 / 6
"""The critic's squared error is assumed to be this fraction of the variance of its means."""
MAX_EXPONENT = 8.0
"""The cap on k in λ^k. Some horizon must remain, for effects that the critic has not learned."""


def directional_metric(u: Atoms, v: Atoms) -> Float[Array, "..."]:
    """Return ∫ F_u⁻¹(q) - F_v⁻¹(q) dq (arXiv 2507.17530, L(x) = x): the difference of the means."""
    return u.mean() - v.mean()


def compute_dgae(
    rewards: Float[Array, "time"],
    discounts: Float[Array, "time"],
    continues: Bool[Array, "time"],
    returns: Atoms,
    next_returns: Atoms,
    gae_lambda: Scalar | Float[Array, "time"],
    utilities: Callable[[Atoms], Atoms] = lambda z: z,
) -> Float[Array, "time"]:
    """Return Σ_k (γλ)^k δ_{t+k}, where δ_t = d(u(r_t + γ G(s_{t+1})), u(G(s_t))).

    With the utility of each step's budget y, u_y(r + γG) is γ u_y′(G), plus the mean's term in r.
    """
    targets = jax.vmap(Atoms.apply_bellman_backup)(next_returns, rewards, discounts)
    deltas = directional_metric(utilities(targets), utilities(returns))

    def scan_step(next_advantage: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, decay = row
        advantage = delta + decay * next_advantage
        return advantage, advantage

    decays = jnp.where(continues, discounts * gae_lambda, 0)
    return jax.lax.scan(scan_step, jnp.zeros(()), (deltas, decays), reverse=True)[1]


def adapt_lambda(
    gae_lambda: Scalar,
    discounts: Float[Array, "steps"],
    next_returns: Atoms,
    valid: Float[Array, "steps"],
) -> Float[Array, "steps"]:
    """Return λ^k for each step of all environments, which shortens the horizon k-fold.

    Later δs correct the critic's error, but add the return variance of later steps. k is the ratio
    of that variance to the error's, if it exceeds 1.
    """
    discount = Moments.from_samples(discounts, valid).mean
    horizon_fraction = (1 - discount) / jnp.maximum(1 - discount * gae_lambda, TINY)
    return_variance = horizon_fraction * next_returns.variance()
    error_variance = (
        ERROR_FRACTION * Moments.from_samples(next_returns.mean(), valid * (discounts > 0)).variance
    )
    return gae_lambda ** jnp.where(
        return_variance > error_variance,
        jnp.minimum(return_variance / error_variance, MAX_EXPONENT),
        1,
    )


def compute_lambda_returns(
    rewards: Float[Array, "time"],
    discounts: Float[Array, "time"],
    continues: Bool[Array, "time"],
    next_samples: Float[Array, "time n"],
    mask: Float[Array, "time n"],
) -> Float[Array, "time n"]:
    """Return samples of the λ-return, at O(n) a step (Nam et al. 2021).

    In reverse order, each value weights the next step's target by `mask` and the critic's sample by
    1 - `mask`. A Bernoulli(λ) mask gives the distributional λ-return, and the constant λ gives
    TD(λ).
    """

    def scan_step(next_target: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, sample, weight = row
        target = reward + discount * (weight * next_target + (1 - weight) * sample)
        return target, target

    mask = jnp.where(continues[:, None], mask, 0)
    rows = (rewards, discounts, next_samples, mask)
    return jax.lax.scan(scan_step, next_samples[-1], rows, reverse=True)[1]


def compute_n_step_returns(
    rewards: Float[Array, "time"],
    discounts: Float[Array, "time"],
    continues: Bool[Array, "time"],
    next_returns: Atoms,
    n: int,
) -> Atoms:
    """Return up to `n` discounted rewards from each step, plus the bootstrap distribution."""
    apply_backup = jax.vmap(Atoms.apply_bellman_backup)

    def extend_targets(_: Array, targets: Atoms) -> Atoms:
        next_targets = jax.tree.map(
            lambda z, next_z: jnp.where(continues[:, None], jnp.roll(z, -1, axis=0), next_z),
            *(targets, next_returns),
        )
        return apply_backup(next_targets, rewards, discounts)

    one_step = apply_backup(next_returns, rewards, discounts)
    return jax.lax.fori_loop(1, min(n, len(rewards)), extend_targets, one_step)
