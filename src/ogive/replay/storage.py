"""A ring buffer of slots for each environment, which stores every observation once.

A slot holds an observation and the step taken from it. The ring's next slot holds what that step
led to, so an episode's final observation, and each ring's newest, has a slot with no step.
Row r of stream s is slot r · streams + s, which keeps the rows in use a prefix of every array.
"""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from ogive.core.errors import OgiveError
from ogive.core.observations import Observations, is_optional
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Flags, Trajectory
from ogive.processes.memory import check_buffer_memory
from ogive.replay.columns import ABSENT, get_column_dtypes
from ogive.replay.placement import Move, plan_moves


class Storage:
    def __init__(self, env_spec: EnvironmentSpec, buffer_size: int, streams: int) -> None:
        self.streams, self.rows = streams, buffer_size // streams
        self.size = self.rows * streams
        self._frames = env_spec.stacked_frames
        min_rows = max(self._frames, 1) + 1
        if self.rows < min_rows:
            raise OgiveError(
                f"buffer_size ({buffer_size:,}) is too small: each of {streams:,} environments "
                f"needs {min_rows} slots for one transition. Raise it well above "
                f"{min_rows * streams:,}, or lower num_envs."
            )
        self._written = np.zeros(streams, np.int64)
        self._tables = {
            # One slot past the rings stays zero, and pads the frames before an episode.
            table: {name: np.zeros(self.size + 1, dtype) for name, dtype in dtypes.items()}
            for table, dtypes in get_column_dtypes(env_spec).items()
        }
        self._obs, self.steps, self.extras = self._tables.values()
        self._stacked = {leaf.name for leaf in env_spec.observations.leaves if self._frames}
        self.is_sampleable = self.steps["drawable"]
        self.count = 0
        self._ended = np.ones(streams, bool)

    @property
    def extent(self) -> int:
        """The index after the last slot that can be in use."""
        return min(int(self._written.max()), self.rows) * self.streams

    def add(self, trajectory: Trajectory, first_stream: int) -> Int[np.ndarray, "changed"]:
        """Store `trajectory`, and return the slots that gained or lost a transition."""
        time, envs = trajectory.valid.shape
        self._allocate_columns(trajectory.obs, trajectory.extras)
        streams = np.arange(first_stream, first_stream + envs)
        span = self.rows // 2  # A step takes up to two slots, and one write must not wrap twice.
        spans = [slice(start, start + span) for start in range(0, time, span)]
        return np.concatenate([self._write_steps(trajectory, part, streams) for part in spans])

    def get_observations(self, slots: Int[np.ndarray, "..."]) -> Observations:
        """Return the observations in `slots` with their frame stacks rebuilt, copied once."""
        frames = self._get_frame_slots(slots) if self._frames else slots
        return {
            name: array.take(frames if name in self._stacked else slots, axis=0)
            for name, array in self._obs.items()
        }

    def view_rows(self, array: Shaped[np.ndarray, "slots ..."]) -> Shaped[np.ndarray, "rows n ..."]:
        """Return a view of the rows in use, with an axis for the streams."""
        rows = self.extent // self.streams
        return array[: self.extent].reshape(rows, self.streams, *array.shape[1:])

    def get_state(self) -> dict[str, Any]:
        return {"rows": self.rows, "written": self._written, "ended": self._ended} | {
            table: {name: self.view_rows(array) for name, array in arrays.items()}
            for table, arrays in self._tables.items()
        }

    def restore_state(self, state: dict[str, Any]) -> list[Move]:
        """Restore saved rings from `state`, and return where their slots moved."""
        self._allocate_columns(state["obs"], state["signals"])
        for table, arrays in self._tables.items():
            expected = (name for name in arrays if name in state[table] or not is_optional(name))
            shapes = {name: arrays[name].shape[1:] for name in expected}
            if shapes != {name: array.shape[2:] for name, array in state[table].items()}:
                raise OgiveError(
                    "The saved replay has other observations or actions than this environment. "
                    "Give the agent an environment like the one that it was trained on."
                )
        moves, written = plan_moves(state["written"], state["rows"], self.rows, self.streams)
        self.is_sampleable[: self.extent] = False
        self._written = written
        self._ended[:] = state["ended"] if len(state["ended"]) == self.streams else True
        for table, arrays in self._tables.items():
            for name in arrays.keys() - state[table].keys():
                arrays[name][: self.extent] = ABSENT.get((table, name), 0)
            for move, (name, saved) in itertools.product(moves, state[table].items()):
                move.copy_slots(saved, self.view_rows(arrays[name]))
        self.count = int(np.count_nonzero(self.is_sampleable[: self.extent]))
        return moves

    def _allocate_columns(self, obs: dict[str, Any], extras: dict[str, Any]) -> None:
        """Allocate a column for each extra or optional entry that has none yet."""
        optional = {name: array for name, array in obs.items() if is_optional(name)}
        for table, arrays in (("obs", optional), ("signals", extras)):
            for name in sorted(arrays.keys() - self._tables[table].keys()):
                dtype = np.dtype((arrays[name].dtype, arrays[name].shape[2:]))
                check_buffer_memory(self.size, dtype.itemsize)
                column = self._tables[table][name] = np.zeros(self.size + 1, dtype)
                column[: self.extent] = ABSENT.get((table, name), 0)

    def _write_steps(
        self, trajectory: Trajectory, part: slice, streams: Int[np.ndarray, "envs"]
    ) -> Int[np.ndarray, "changed"]:
        valid = trajectory.valid[part]
        begins = self._find_episode_starts(trajectory.first[part], valid, streams)
        written = self._written[streams] + valid.cumsum(axis=0) + begins.cumsum(axis=0)
        current = self._get_slots(written - 2, streams)
        following = self._get_slots(written - 1, streams)
        step_slots, start_slots, next_slots = current[valid], current[begins], following[valid]

        if self._frames:
            history, newest = self.steps["history"], self._written[streams] - 1
            carried = newest - history[self._get_slots(newest, streams)]
            start = np.maximum.accumulate(np.where(begins, written - 2, carried))
            history[start_slots] = 0
            history[next_slots] = np.minimum(written - 1 - start, self._frames - 1)[valid]
        for name, array in self._obs.items():
            kept = (part, slice(None), -1) if name in self._stacked else part
            absent, given = ABSENT.get(("obs", name), 0), name in trajectory.obs
            array[start_slots] = trajectory.obs[name][kept][begins] if given else absent
            array[next_slots] = trajectory.next_obs[name][kept][valid] if given else absent
        for name in ("action", "rewards", "terminated"):
            self.steps[name][step_slots] = getattr(trajectory, name)[part][valid]
        for name, array in self.extras.items():
            extra, absent = trajectory.extras.get(name), ABSENT.get(("signals", name), 0)
            array[step_slots] = absent if extra is None else extra[part][valid]
        self._written[streams] = written[-1]

        invalidated = self._invalidate_slots(np.concatenate([start_slots, next_slots]))
        self.is_sampleable[step_slots] = True
        self.count += len(step_slots)
        if self._frames:
            return np.concatenate(
                [
                    invalidated,
                    step_slots,
                    self._invalidate_slots(self._find_incomplete_stacks(streams)),
                ]
            )
        return np.concatenate([invalidated, step_slots])

    def _find_episode_starts(
        self, first: Flags, valid: Flags, streams: Int[np.ndarray, "envs"]
    ) -> Flags:
        """Return the episode starts. An invalid row passes its `first` to the next step."""
        breaks = first.cumsum(axis=0) + self._ended[streams]
        settled = np.zeros((len(first) + 1, len(streams)), np.int64)
        np.maximum.accumulate(breaks * valid, out=settled[1:])
        self._ended[streams] = breaks[-1] > settled[-1]
        return settled[1:] > settled[:-1]

    def _invalidate_slots(self, slots: Int[np.ndarray, "n"]) -> Int[np.ndarray, "invalidated"]:
        invalidated = slots[self.is_sampleable[slots]]
        self.is_sampleable[invalidated] = False
        self.count -= len(invalidated)
        return invalidated

    def _find_incomplete_stacks(self, streams: Int[np.ndarray, "envs"]) -> Int[np.ndarray, "cut"]:
        """Return the oldest slots whose frame stacks include overwritten frames."""
        older = np.arange(self._frames - 1)[:, None]
        oldest = self._get_slots(self._written[streams] + older, streams)
        return oldest[self.steps["history"][oldest] > older]

    def _get_frame_slots(self, slots: Int[np.ndarray, "..."]) -> Int[np.ndarray, "... frames"]:
        back = np.arange(self._frames)[::-1]
        in_episode = back <= self.steps["history"][slots][..., None]
        return np.where(in_episode, (slots[..., None] - back * self.streams) % self.size, self.size)

    def _get_slots(
        self, positions: Int[np.ndarray, "... envs"], streams: Int[np.ndarray, "envs"]
    ) -> Int[np.ndarray, "... envs"]:
        return positions % self.rows * self.streams + streams
