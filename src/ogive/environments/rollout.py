"""The host loop in which a policy acts, for training, evaluation and forecasts."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from ogive.core.errors import OgiveError
from ogive.core.observations import Observations
from ogive.environments.base import Envs, Step

Indices = Int[np.ndarray, "batch"]


class TimeStep(NamedTuple):
    """A batch of transitions: one from each environment, or consecutive ones from one episode."""

    obs: Observations
    action: Shaped[np.ndarray, "batch ..."]
    step: Step
    rows: Int[np.ndarray, "counted"]
    """The transitions that belong to a requested episode."""
    episodes: Int[np.ndarray, "counted"]
    """The episode index of each of those."""


class EndlessEpisodeError(OgiveError):
    pass


def check_length(length: int, max_length: float) -> None:
    """Raise `EndlessEpisodeError` if an episode's `length` exceeds `max_length`."""
    if length > max_length:
        raise EndlessEpisodeError(
            f"At step {max_length:,} of an evaluation episode, neither terminated nor truncated "
            "had been true. Give the environment a time limit, such as "
            "env_kwargs={'max_episode_steps': 1000}, or raise an agent's eval_max_steps."
        )


def rollout(
    envs: Envs,
    obs: Observations,
    select_action: Callable[[Observations, Indices, Indices], tuple[Any, ...]],
    augment: Callable[[Observations, Any, Step], Step] = lambda obs, output, step: step,
    *,
    lengths: Indices | None = None,
    episode_count: int | None = None,
    max_length: float = math.inf,
) -> Iterator[TimeStep]:
    """Step `envs` from the observations `obs`, and yield each batch of transitions.

    Args:
        envs: The environments, already reset.
        obs: Their current observations.
        select_action: Maps the observations, each row's episode index and its step index in that
            episode to a tuple whose first item is the actions.
        augment: Adds the policy's state to a step, given the observations and that tuple.
        lengths: The steps already taken in each row's episode. Unset, 0.
        episode_count: Stop after so many episodes, of which each row runs a fixed subset, so that
            short episodes are not overrepresented. Unset, never stop.
        max_length: The limit on the steps of an episode.
    """
    limit = episode_count or np.iinfo(int).max // 2
    episodes = np.arange(envs.num_envs)
    episodes[envs.distinct_rows :] = limit
    lengths = np.zeros_like(episodes) if lengths is None else lengths
    is_active = episodes < limit
    while True:
        output = select_action(obs, episodes, lengths)
        step = augment(obs, output, envs.step(output[0]))
        rows = (step.valid & is_active).nonzero()[0]
        lengths = lengths + step.valid
        if max_length < math.inf:
            check_length(lengths[rows].max(initial=0), max_length)
        yield TimeStep(obs, output[0], step, rows, episodes[rows])
        obs = step.obs
        if np.count_nonzero(step.ended):
            episodes, lengths = episodes + envs.distinct_rows * step.ended, lengths * ~step.ended
            if not (is_active := episodes < limit).any():
                return
