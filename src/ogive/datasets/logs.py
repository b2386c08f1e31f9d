"""An in-memory dataset of episodes, with a row for each step."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped, UInt64

from ogive.core import notebook
from ogive.core.columns import flatten_to_columns
from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, Observations, align_keys, concatenate_batches
from ogive.core.spec import EnvironmentSpec
from ogive.datasets.hashing import hash_rows
from ogive.environments.matching import list_mask_columns

NEXT_PREFIX = "next_"
"""The prefix of the columns that hold a final observation."""
STEP_FIELDS = ("obs", "action", "reward", "action_probability", "source_rows")
EPISODE_FIELDS = ("lengths", "truncated", "finals", "missing_finals")
IN_MEMORY_PREFIX = "logs of"
"""The prefix of the name under which settings refer to an in-memory `Logs` object."""


class Episode(NamedTuple):
    """One episode, with one more observation than steps, and actions in its spec's units."""

    obs: Observations
    action: Shaped[np.ndarray, "time ..."]
    reward: Float[np.ndarray, "time"]
    truncated: bool


@dataclass(frozen=True, eq=False, repr=False)
class Logs:
    """An offline dataset of observations, actions and rewards, from `read_logs` or `record`."""

    env_spec: EnvironmentSpec
    obs: Observations
    action: Any
    """The actions, batched as a vector environment takes them."""
    reward: Float[np.ndarray, "steps"]
    lengths: Int[np.ndarray, "episodes"]
    """The number of steps in each episode."""
    truncated: Bool[np.ndarray, "episodes"]
    finals: Observations | None = None
    """Each episode's final observation, after its last step, if known."""
    action_probability: Float[np.ndarray, "steps"] | None = None
    """The behavior policy's probability (or density) of each logged action, if it was logged."""
    missing_finals: Bool[np.ndarray, "episodes"] | None = None
    """Where `finals` only repeats an episode's last observation. See `has_final`."""
    source_rows: Int[np.ndarray, "steps"] | None = None
    """Each step's row number in the table that it was read from, for error messages."""

    @staticmethod
    def from_episodes(env_spec: EnvironmentSpec, episodes: list[Episode]) -> "Logs":
        """Concatenate `episodes`, whose observations and actions are encoded as in `env_spec`."""
        observations, actions, rewards, truncated = zip(*episodes, strict=True)
        obs = concatenate_batches(
            [{name: column[:-1] for name, column in each.items()} for each in observations]
        )
        # As in a table, only a truncated episode keeps its final observation.
        ends = zip(observations, np.where(truncated, -1, -2), strict=True)
        finals = concatenate_batches(
            [{name: x[[end]] for name, x in each.items()} for each, end in ends]
        )
        action = env_spec.actions.to_env(concatenate_batches(actions))
        lengths = np.array(list(map(len, rewards)))
        env_spec = replace(env_spec, raw_actions=False).update_from_observations(obs)
        reward = concatenate_batches(rewards)
        finals = finals if any(truncated) else None
        return Logs(env_spec, obs, action, reward, lengths, np.array(truncated), finals)

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.lengths)

    @property
    def steps(self) -> int:
        """The total number of steps."""
        return len(self.reward)

    @property
    def returns(self) -> Float[np.ndarray, "episodes"]:
        """Each episode's undiscounted return."""
        return np.add.reduceat(self.reward, self.start_indices)

    @property
    def observation_space(self) -> spaces.Space:
        """The observation space, as given or as inferred from the columns."""
        return self.env_spec.observation_space

    @property
    def action_space(self) -> spaces.Space:
        """The action space, as given or as inferred from the columns."""
        return self.env_spec.action_space

    @cached_property
    def start_indices(self) -> Int[np.ndarray, "episodes"]:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def episode_indices(self) -> Int[np.ndarray, "steps"]:
        return np.repeat(np.arange(self.episodes), self.lengths)

    @cached_property
    def step_indices(self) -> Int[np.ndarray, "steps"]:
        return np.arange(self.steps) - self.start_indices[self.episode_indices]

    @cached_property
    def is_last_step(self) -> Bool[np.ndarray, "steps"]:
        return self.step_indices == self.lengths[self.episode_indices] - 1

    @cached_property
    def has_final(self) -> Bool[np.ndarray, "episodes"]:
        """Whether the episode was truncated, and `finals` holds the observation that followed."""
        is_missing = self.finals is None if self.missing_finals is None else self.missing_finals
        return self.truncated & np.logical_not(is_missing)

    @cached_property
    def name(self) -> str:
        """A name with a content hash, which identifies these logs in settings."""
        digest = hashlib.sha256()
        for array in (
            self.reward,
            self.lengths,
            self.truncated,
            *self.obs.values(),
            *(self.finals or {}).values(),
            self.env_spec.actions.from_env(self.action),
        ):
            digest.update(np.ascontiguousarray(array).data)
        return f"{IN_MEMORY_PREFIX} {self.episodes} episodes ({digest.hexdigest()[:8]})"

    @cached_property
    def episode_hashes(self) -> UInt64[np.ndarray, "episodes"]:
        """A hash of each episode's observations, actions and rewards. Equal episodes share one."""
        table = (
            self.get_observation_columns(self.obs)
            | self.get_action_columns()
            | {"reward": self.reward, "\0": self.step_indices}
        )
        return np.add.reduceat(hash_rows(table), self.start_indices)

    def select_episodes(self, indices: Any) -> "Logs":
        """Return some episodes, with the spaces and labels of these logs.

        Args:
            indices: Episode indices, which may repeat, or a slice, or a boolean mask.
        """
        try:
            episodes = np.arange(self.episodes)[indices].ravel()
        except IndexError as error:
            raise OgiveError(
                f"indices must select from {self.episodes} episodes: {error}."
            ) from None
        if not episodes.size:
            raise OgiveError("indices selects no episode.")
        lengths = self.lengths[episodes]
        offsets = self.start_indices[episodes] - (np.cumsum(lengths) - lengths)
        rows = np.arange(lengths.sum()) + np.repeat(offsets, lengths)

        def index_tree(tree: Any, index: Int[np.ndarray, "n"]) -> Any:
            if isinstance(tree, dict):
                return {key: index_tree(value, index) for key, value in tree.items()}
            if isinstance(tree, tuple):
                return tuple(index_tree(value, index) for value in tree)
            return None if tree is None else tree[index]

        per_step = index_tree({name: getattr(self, name) for name in STEP_FIELDS}, rows)
        per_episode = index_tree({name: getattr(self, name) for name in EPISODE_FIELDS}, episodes)
        return replace(self, **per_step, **per_episode)

    def split_episodes(self, fraction: float, *, seed: int = 0) -> tuple["Logs", "Logs"]:
        """Split whole episodes at random into training logs and test logs.

        Args:
            fraction: The fraction of the episodes in the training logs, between 0 and 1.
            seed: Seeds the split, which does not depend on the order of the episodes.
        """
        if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
            raise OgiveError(f"fraction must be between 0 and 1, such as 0.8, not {fraction!r}.")
        if self.episodes < 2:
            raise OgiveError("split_episodes needs at least 2 episodes, and these logs have 1.")
        count = np.clip(round(fraction * self.episodes), 1, self.episodes - 1)
        order = np.random.default_rng(seed).permutation(np.argsort(self.episode_hashes))
        train, test = (self.select_episodes(np.sort(part)) for part in np.split(order, [count]))
        return train, test

    def get_observation_pairs(self, rows: slice) -> tuple[Observations, Observations]:
        """Return the observations and next observations of `rows`. A missing final one repeats."""
        index, last = np.arange(*rows.indices(self.steps)), self.is_last_step[rows]
        current_obs, next_obs = (
            {name: column[i] for name, column in self.obs.items()} for i in (index, index + ~last)
        )
        if self.finals:
            finals = {
                name: column[self.episode_indices[rows][last]]
                for name, column in self.finals.items()
            }
            current_obs, next_obs, finals = align_keys(current_obs, next_obs, finals)
            for name, column in next_obs.items():
                column[last] = finals[name]
        return current_obs, next_obs

    def to_space_batch(self, obs: Observations, *, widen: bool = False) -> Any:
        """Return `obs` batched as a vector environment gives it, in float64 if `widen`."""
        leaves = {leaf.path: leaf for leaf in self.env_spec.observations.leaves}

        def build_batch(space: spaces.Space, path: tuple[Any, ...]) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build_batch(part, (*path, key)) for key, part in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(build_batch(part, (*path, i)) for i, part in enumerate(space))
            is_wide = widen and space.dtype == np.float32
            values = obs[leaves[path].name].astype(float if is_wide else space.dtype)
            residual = leaves[path].remainder_key
            return values + obs[residual] if residual in obs else values

        return build_batch(self.observation_space, ())

    def to_columns(self) -> dict[str, Shaped[np.ndarray, "steps"]]:
        """Return the steps by column. Final observations are masked except where `has_final`."""
        is_truncated = self.is_last_step & self.truncated[self.episode_indices]
        parts = [
            {"episode": self.episode_indices},
            self.get_observation_columns(self.obs),
            self.get_action_columns(),
        ]
        parts += [{"reward": self.reward, "truncated": is_truncated}, self._list_masks(self.obs)]
        if self.action_probability is not None:
            parts.append({"action_probability": self.action_probability})
        if self.finals and self.has_final.any():
            is_empty = ~(self.is_last_step & self.has_final[self.episode_indices])
            finals = self.get_observation_columns(self.finals) | self._list_masks(self.finals)
            for name, column in finals.items():
                masked = np.ma.array(column[self.episode_indices], mask=is_empty)
                parts.append({NEXT_PREFIX + name: masked})
        table = {name: column for part in parts for name, column in part.items()}
        if len(table) < sum(map(len, parts)):
            raise OgiveError("Rename the column that is called episode, reward or truncated.")
        return table

    def to_frame(self) -> Any:
        """Return a pandas frame with a row for each step, and the columns that `save` writes."""
        return notebook.make_data_frame(self.to_columns())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write or replace a file that `read_logs` reads back with the same spaces and labels.

        Args:
            path: A `.parquet` file, or a `.csv` file, whose schema goes in `<path>.schema.json`.
        """
        from ogive.datasets.saving import save_logs  # It imports Polars.

        save_logs(self, Path(path))

    def __repr__(self) -> str:
        sizes = f"episodes={self.episodes:,}, steps={self.steps:,}"
        return f"Logs({sizes}, mean return={self.returns.mean():.5g})"

    def get_action_columns(self) -> dict[str, Shaped[np.ndarray, "steps"]]:
        """Return the actions by column name, with labels in place of their codes."""
        codes = flatten_to_columns("action", self.action_space, self.action).values()
        return {
            x.name: x.decode_codes(y)
            for x, y in zip(self.env_spec.schema.action, codes, strict=True)
        }

    def get_observation_columns(self, obs: Observations) -> dict[str, Shaped[np.ndarray, "rows"]]:
        """Return the batch `obs` by column name, with labels in place of their codes."""
        schema, batch = self.env_spec.schema, self.to_space_batch(obs, widen=self.env_spec.precise)
        flattened = flatten_to_columns("observation", self.observation_space, batch)
        codes = dict(zip(schema.order, flattened.values(), strict=True))
        return {each.name: each.decode_codes(codes[i]) for i, each in enumerate(schema.observation)}

    def _list_masks(self, obs: Observations) -> dict[str, Bool[np.ndarray, "rows"]]:
        if not (MASK in obs and (discrete := self.env_spec.actions.discrete_actions)):
            return {}
        joined_mask = obs[MASK][:, discrete.valid_action_mask]
        return dict(zip(list_mask_columns(self.env_spec), joined_mask.T, strict=True))
