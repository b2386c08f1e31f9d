"""Updates until a table of values converges on Blind Cliffwalk (Schaul et al. 2016), by mode.

Of n states, each has one action that goes on and one that ends the episode, and only the last step
pays. Replay holds the episodes of all 2^n action sequences. Ogive's own replay trains the
table, without importance weights, until its mean squared error is under 1e-3 or 30,000 updates
are spent.
"""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from ogive.config.families import QLearningSettings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import ACTOR_ERROR, Batch, Trajectory
from ogive.replay.buffer import Replay
from ogive.replay.table import ReplayOptions

MODES = ("uniform", "sampling")
LENGTHS, SEEDS, BATCH = (4, 6, 8, 10), range(10), 16
MAX_UPDATES = 30_000


def errors(table: jax.Array, batch: Batch) -> jax.Array:
    after = jax.lax.stop_gradient(table[batch.next_obs["observation"]].max(axis=-1))
    return batch.reward + batch.discount * after - table[batch.obs["observation"], batch.action]


@jax.jit
def update(table: jax.Array, batch: Batch) -> tuple[jax.Array, ...]:
    def loss(table: jax.Array) -> tuple[jax.Array, jax.Array]:
        error = jnp.abs(errors(table, batch))[0]
        return jnp.mean(error**2 / 2), error

    gradient, error = jax.grad(loss, has_aux=True)(table)
    return table - gradient, error[None]


def every_episode(length: int, rng: np.random.Generator) -> Trajectory:
    """Action 1 goes on. A sequence's bits are its actions."""
    rows = []
    for sequence in rng.permutation(2**length):
        for state in range(length):
            rows.append((state, sequence >> state & 1))
            if not rows[-1][1]:
                break
    state, action = np.array(rows).T[..., None]
    won = (state == length - 1) & (action == 1)
    obs, next_obs = {"observation": state}, {"observation": (state + 1) % length}
    return Trajectory(
        obs, action, 1.0 * won[..., None], next_obs, won | (action == 0), state == 0, state >= 0
    )


def updates_needed(mode: str, length: int) -> list[int]:
    gamma = 1 - 1 / length
    settings = QLearningSettings(
        **{"algo": "dqn", "head": "scalar", "gamma": gamma, "batch_size": BATCH},
        **{"buffer_size": 2 ** (length + 2), "priority": mode, "priority_alpha": 1},
        priority_epsilon=1e-3,
    )
    env_spec, counts = EnvironmentSpec(spaces.Discrete(length), spaces.Discrete(2)), []
    exact = np.stack([np.zeros(length), gamma ** np.arange(length)[::-1]], axis=1)
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        table = jnp.asarray(rng.normal(0, 0.1, exact.shape), jnp.float32)
        steps = every_episode(length, rng)
        whole = Batch(*steps[:3], gamma * ~steps.terminated, steps.next_obs, None, {})
        replay = Replay(env_spec, settings.build_options(ReplayOptions), 1)
        replay.add(steps._replace(extras={ACTOR_ERROR: np.abs(errors(table, whole))}))
        counts.append(0)
        while np.mean((np.asarray(table) - exact) ** 2) >= 1e-3 and counts[-1] < MAX_UPDATES:
            batch, slots = replay.sample_batches(1, 0, rng)
            table, error = update(table, batch)
            replay.update_priorities(slots, np.asarray(error), 1)
            counts[-1] += 1
    return counts


if __name__ == "__main__":
    print("| States | Transitions |", " | ".join(f"`{mode}`" for mode in MODES), "|")
    for length in LENGTHS:
        runs = [updates_needed(mode, length) for mode in MODES]
        cells = [f"{statistics.median(n):,.0f} ({min(n):,} to {max(n):,})" for n in runs]
        print(f"| {length} | {2 ** (length + 1) - 2:,} |", " | ".join(cells), "|", flush=True)
