"""Converts a dataset to trajectories in the agent's units."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from ogive.core.errors import OgiveError
from ogive.core.observations import MASK
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory
from ogive.datasets.conforming import conform_logs
from ogive.datasets.logs import Logs
from ogive.environments.augmentations import StateAugmentation, add_augmentation
from ogive.environments.masks import check_mask
from ogive.environments.options import ReturnOptions

CHUNK_COUNT = 200
"""Whole episodes are grouped into about this many trajectories."""


class Demonstrations:
    def __init__(
        self,
        logs: Logs,
        env_spec: EnvironmentSpec,
        options: ReturnOptions,
        augmentations: Sequence[StateAugmentation] = (),
        *,
        time_limit: str = "truncation",
    ) -> None:
        logs = conform_logs(logs, env_spec)
        self._logs = logs
        self._env_spec = env_spec
        self._options = options
        self._augmentations = augmentations
        self._is_bootstrapped = logs.truncated & (time_limit == "truncation")
        dataset_spec = replace(logs.env_spec, image_layout=env_spec.image_layout)
        try:
            replace(env_spec, augmentations=()).check_compatible(dataset_spec, what="dataset")
        except OgiveError as error:
            if time_limit != "horizon":
                raise
            raise OgiveError(f"{error} They include the time left, which `wrap` adds.") from None
        self.slots = logs.steps + logs.episodes

    def __iter__(self) -> Iterator[Trajectory]:
        """Yield single-environment trajectories. A step with no next observation is not valid."""
        logs, layout = self._logs, self._env_spec.actions
        actions = layout.from_env(logs.action)
        actions = actions if layout.discrete_actions else actions.clip(-1, 1)
        augmentations = {
            augmentation.name: self._compute_augmentation(augmentation)
            for augmentation in self._augmentations
        }
        chunk_starts = np.unique(
            logs.start_indices[logs.episode_indices[:: max(logs.steps // CHUNK_COUNT, 1)]]
        ).tolist()
        for rows in map(slice, chunk_starts, [*chunk_starts[1:], logs.steps]):
            obs, next_obs = logs.get_observation_pairs(rows)
            for name, values in augmentations.items():
                obs = add_augmentation(obs, name, values[0, rows])
                next_obs = add_augmentation(next_obs, name, values[1, rows])
            if MASK in obs:  # a demonstrated action is legal, whatever the mask says
                np.put_along_axis(obs[MASK], actions[rows][..., None], True, axis=-1)
                next_obs[MASK][:-1] |= obs[MASK][1:] & ~logs.is_last_step[rows][:-1].reshape(
                    -1, *[1] * (obs[MASK].ndim - 1)
                )
                check_mask(next_obs, self._env_spec, acting=np.zeros(len(next_obs[MASK]), bool))
            last = logs.is_last_step[rows]
            truncated = logs.is_last_step[rows] & self._is_bootstrapped[logs.episode_indices[rows]]
            yield Trajectory(
                obs={name: column[:, None] for name, column in obs.items()},
                action=actions[rows, None],
                rewards=self._options.clip_reward(logs.reward[rows, None, None]),
                next_obs={name: column[:, None] for name, column in next_obs.items()},
                terminated=(last & ~truncated)[:, None],
                first=logs.step_indices[rows, None] == 0,
                valid=~(truncated & ~logs.has_final[logs.episode_indices[rows]])[:, None],
            )

    def _compute_augmentation(
        self, augmentation: StateAugmentation
    ) -> Float[np.ndarray, "2 steps"]:
        rewards = np.split(self._logs.reward, self._logs.start_indices[1:])
        return unroll_augmentation(augmentation.adapt_to_episodes(rewards), rewards)


def unroll_augmentation(
    augmentations: Iterable[StateAugmentation], rewards: Sequence[Float[np.ndarray, "time"]]
) -> Float[np.ndarray, "2 steps"]:
    """Return the augmentation's value before and after each step, given `rewards` by episode."""
    episode_values = [
        np.array(
            list(
                itertools.accumulate(
                    episode_rewards, augmentation.compute_next_value, initial=augmentation.start
                )
            ),
            np.float32,
        )
        for augmentation, episode_rewards in zip(augmentations, rewards, strict=False)
    ]
    return np.hstack([(values[:-1], values[1:]) for values in episode_values])
