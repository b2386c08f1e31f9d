"""Trains several seeds in one program, `jax.vmap` over `jax.lax.scan`, on gymnax's CartPole.

python benchmarks/vectorized_seeds.py [dppo qrdqn] [--seeds 4] [--steps 100000]

The learner's `init` and `update` are those that `Agent.learn` calls from its host loop. Only the
rollout and the buffers are written here, without observation normalization or priorities.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray

from ogive.algorithms.base import Schedule
from ogive.builders.registry import make_builder
from ogive.config.resolve import resolve_settings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Batch, Minibatches, Trajectory

ENV_COUNT, ROLLOUT_LENGTH, BATCH_SIZE, UPDATE_COUNT = 16, 32, 128, 32
ITERATION_STEPS = ENV_COUNT * ROLLOUT_LENGTH


def collect_rollout(
    env: Any, model: Any, carry: Any, sample_noise: Callable[..., Array], key: PRNGKeyArray
) -> tuple[Any, Trajectory]:
    """Step each environment `ROLLOUT_LENGTH` times from `carry`: observation, state and first."""

    def step_env(carry: Any, key: PRNGKeyArray) -> tuple[Any, Trajectory]:
        (observation, state, first), (noise_key, step_key) = carry, jax.random.split(key)
        obs = {"observation": observation}
        action = model.step(None, obs, sample_noise(noise_key)).action
        observation, state, reward, terminated, truncated, info = env.step(
            step_key, state, action, env.default_params
        )
        next_obs = {"observation": info["final_observation"]}
        step = Trajectory(
            obs, action, reward[..., None], next_obs, terminated, first, jnp.bool(True)
        )
        return (observation, state, terminated | truncated), step

    keys = jax.random.split(key, (ROLLOUT_LENGTH, ENV_COUNT))
    return jax.lax.scan(jax.vmap(step_env), carry, keys)


def sample_minibatches(rollout: Trajectory, key: PRNGKeyArray) -> Minibatches:
    """Return shuffled epochs over the latest `rollout`."""
    epoch_count = UPDATE_COUNT * BATCH_SIZE // ITERATION_STEPS
    rows = jnp.tile(jnp.arange(ITERATION_STEPS), (epoch_count, 1))
    rows = jax.random.permutation(key, rows, axis=1, independent=True)
    return Minibatches(rollout, rows.reshape(UPDATE_COUNT, BATCH_SIZE))


def sample_transitions(buffer: Trajectory, size: Array, gamma: float, key: PRNGKeyArray) -> Batch:
    """Return uniform one-step samples from the first `size` rollouts in `buffer`."""
    rows = jax.random.randint(key, (UPDATE_COUNT, BATCH_SIZE), 0, size * ITERATION_STEPS)
    steps = jax.tree.map(lambda column: column.reshape(-1, *column.shape[3:])[rows], buffer)
    discount, weight = jnp.where(steps.terminated, 0.0, gamma), jnp.ones(rows.shape)
    return Batch(steps.obs, steps.action, steps.rewards, discount, steps.next_obs, weight, {})


def train_seeds(algo: str, env: Any, seed_count: int, steps: int) -> Float[Array, "seeds 2"]:
    """Return each seed's mean return in every environment's first and last complete episode."""
    is_on_policy, iteration_count = algo == "dppo", steps // ITERATION_STEPS
    settings = resolve_settings(algo, {} if is_on_policy else {"n_step": 1}, {"discrete"})
    action_count = env.action_space(env.default_params).n
    box = spaces.Box(-np.inf, np.inf, env.observation_space(env.default_params).shape)
    builder = make_builder(settings, EnvironmentSpec(box, spaces.Discrete(action_count)))
    learner = builder.build_learner()

    def sample_noise(progress: Array, key: PRNGKeyArray) -> Array:
        """Return Gumbel noise: added to logits, or with probability ε instead of action values."""
        epsilon = 1.0 if is_on_policy else jnp.maximum(1 - 5 * progress, 0.01)
        explores = jax.random.bernoulli(jax.random.fold_in(key, 1), epsilon)
        return explores * jax.random.gumbel(key, (action_count,))

    def run_iteration(carry: Any, row: tuple[Array, PRNGKeyArray]) -> tuple[Any, Any]:
        (state, envs, buffer), (index, key) = carry, row
        rollout_key, batch_key, update_key = jax.random.split(key, 3)
        progress = index / iteration_count
        noise = partial(sample_noise, progress)
        envs, rollout = collect_rollout(env, state.model, envs, noise, rollout_key)
        if is_on_policy:
            batch = sample_minibatches(rollout, batch_key)
        else:
            buffer = jax.tree.map(lambda old, new: old.at[index].set(new), buffer, rollout)
            batch = sample_transitions(buffer, index + 1, settings.gamma, batch_key)
        schedule = Schedule(1 - progress, jnp.float32([0, 1]), polyak=1.0, progress=progress)
        state = learner.update(state, batch, schedule, update_key).state
        return (state, envs, buffer), (rollout.reward, rollout.first)

    def train_seed(model: Any, key: PRNGKeyArray) -> Array:
        reset_keys, keys = jax.random.split(key, (2, max(ENV_COUNT, iteration_count)))
        observation, state = jax.vmap(env.reset, (0, None))(
            reset_keys[:ENV_COUNT], env.default_params
        )
        envs, buffer = (observation, state, jnp.ones(ENV_COUNT, bool)), None
        if not is_on_policy:
            _, rollout = collect_rollout(env, model, envs, partial(sample_noise, 0.0), key)
            buffer = jax.tree.map(
                lambda column: jnp.zeros((iteration_count, *column.shape), column.dtype), rollout
            )
        rows = jnp.arange(iteration_count), keys[:iteration_count]
        _, history = jax.lax.scan(run_iteration, (learner.init(model), envs, buffer), rows)
        reward, first = (column.reshape(-1, ENV_COUNT) for column in history)
        episode = first.cumsum(axis=0)
        totals = [jnp.sum(reward * (episode == index)) for index in (1, episode[-1] - 1)]
        return jnp.stack(totals) / ENV_COUNT

    models = [builder.build_model(seed=seed) for seed in range(seed_count)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    return jax.jit(jax.vmap(train_seed))(stacked, jax.vmap(jax.random.key)(jnp.arange(seed_count)))


def main() -> None:
    import gymnax

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algos", nargs="*", choices=["dppo", "qrdqn"])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    for algo in arguments.algos or ["dppo", "qrdqn"]:
        env, start_time = gymnax.make("CartPole-v1")[0], time.perf_counter()
        first, last = np.asarray(train_seeds(algo, env, arguments.seeds, arguments.steps)).T
        seconds = time.perf_counter() - start_time
        print(f"{algo}: from {first.round()} to {last.round()} in {seconds:.0f} s")


if __name__ == "__main__":
    main()
