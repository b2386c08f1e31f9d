"""How closely FQF's fractions follow a log-normal's quantile function, and how an agent
spends them on a bell-shaped return.

    python benchmarks/fqf_fractions.py
"""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from scipy import optimize, special

import ogive
from ogive.distributions import fractions

Widths = Float[np.ndarray, "n"]


def quantile(levels: Float[Array, "n"]) -> Float[Array, "n"]:
    return jnp.exp(jax.scipy.special.ndtri(levels))


def error(widths: Widths) -> float:
    """The exact 1-Wasserstein error of a staircase that takes each step's middle quantile."""

    def integral(levels: np.ndarray) -> np.ndarray:
        return np.exp(0.5) * special.ndtr(special.ndtri(levels) - 1)

    edges = np.concatenate([[0], np.cumsum(widths, dtype=float)[:-1], [1]])
    low, high = edges[:-1], edges[1:]
    return float(np.sum(integral(low) + integral(high) - 2 * integral((low + high) / 2)))


def learned(n: int, steps: int = 3000) -> Widths:
    """Widths trained from even ones by the fraction gradient alone."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    def surrogate(logits: Float[Array, "n"]) -> Float[Array, ""]:
        widths = fractions.compute_widths(logits)
        inner = fractions.compute_inner_fractions(widths)
        gradient = fractions.compute_fraction_gradient(
            midpoint_values=quantile(fractions.compute_midpoints(widths)),
            fraction_values=quantile(inner),
        )
        return jax.lax.stop_gradient(gradient) @ inner

    def step(_: Array, state: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        logits, moments = state
        updates, moments = optimizer.update(jax.grad(surrogate)(logits), moments)
        return logits + updates, moments

    @jax.jit
    def train(logits: Float[Array, "n"]) -> Float[Array, "n"]:
        logits, _ = jax.lax.fori_loop(0, steps, step, (logits, optimizer.init(logits)))
        return fractions.compute_widths(logits)

    return np.asarray(train(np.zeros(n)))


def best(n: int) -> Widths:
    """The widths of least error, found without Ogive's gradient or its floor on a width."""
    # Without bounds the search collapses a few widths, and stalls there.
    found = optimize.minimize(
        lambda logits: error(special.softmax(logits)), np.zeros(n), bounds=[(-4, 4)] * n, tol=1e-10
    )
    return special.softmax(found.x)


def errors(n: int) -> dict[str, float]:
    widths = {"even": np.full(n, 1 / n), "learned": learned(n), "best": best(n)}
    return {name: error(each) for name, each in widths.items()}


class Bell(gym.Env):
    """One step, which pays a standard normal."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, self.np_random.normal(), True, False, {}


if __name__ == "__main__":
    print("1-Wasserstein error of 32 fractions on a standard log-normal")
    for name, value in errors(32).items():
        print(f"{name:>8}  {value:.5f}")
    print("Widths of a default fqf agent on a standard normal, after 15,000 steps")
    for seed in range(3):
        widths = ogive.Agent("fqf", Bell, seed=seed).learn(15_000).return_distribution(0).weights
        low, high = widths.min(), widths.max()
        print(f"  seed {seed}  {low:.4f} to {high:.4f}, a ratio of {high / low:.2f}")
