"""`ogive.record`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from ogive.core.observations import CARRY, Observations, concatenate_batches
from ogive.datasets.logs import Episode, Logs
from ogive.environments.source import EnvLike
from ogive.evaluation.episodes import (
    get_predictor,
    resolve_env_options,
    validate_rollout_args,
    with_workers,
)
from ogive.evaluation.evaluate import make_runner
from ogive.logging.progress import show_progress


def record(
    policy: Any,
    env: EnvLike,
    episodes: int = 500,
    seed: int = 0,
    *,
    deterministic: bool | None = None,
    env_kwargs: dict[str, Any] | None = None,
    env_workers: int = 0,
) -> Logs:
    """Run `policy`, and record its observations, actions and rewards.

    Args:
        policy: An `ogive.Agent`, an object with Stable-Baselines3's `predict`, or a function from
            one observation to an action.
        env: An id, a function that makes an environment, an instance or a vector environment.
        episodes: The number of episodes.
        seed: Seeds the episodes, and the policy's noise.
        deterministic: As in `evaluate`. To learn from an agent's logs, give False, so that they
            show what other actions would do.
        env_kwargs: Unset, an agent's own, if `env` is what it was trained on.
        env_workers: The number of processes that step copies of a slow simulator in parallel.
    """
    source, episodes, seed = validate_rollout_args(env, episodes, seed)
    saved = predictor.env_options if (predictor := get_predictor(policy)) else None
    options = with_workers(resolve_env_options(saved, source, env_kwargs), env_workers)
    runner = make_runner(policy, source, episodes, seed, deterministic, options)
    running: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
    finished: dict[int, Episode] = {}

    def copy_row(obs: Observations, row: int) -> Observations:
        names = (name for name in obs if name not in (CARRY, *runner.env_spec.augmentations))
        return {name: obs[name][row : row + 1].copy() for name in names}

    with show_progress("Episodes", 0, episodes, plain=False) as display:
        for obs, action, step, rows, indices in runner:
            for row, index in zip(rows.tolist(), indices.tolist(), strict=True):
                running[index].append((copy_row(obs, row), action[row], step.reward[row]))
                if step.ended[row]:
                    before, actions, rewards = zip(*running.pop(index), strict=True)
                    observations = concatenate_batches([*before, copy_row(step.next_obs, row)])
                    finished[index] = Episode(
                        observations, np.array(actions), np.array(rewards), not step.terminated[row]
                    )
                    display.advance(1)
    env_spec = replace(runner.env_spec, augmentations=())
    return Logs.from_episodes(env_spec, [finished[index] for index in sorted(finished)])
