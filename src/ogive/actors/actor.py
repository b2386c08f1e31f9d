"""An actor, which collects rollouts from its environments with a given model."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ogive.actors.exploration import Deployment, Exploration, NoExploration, TrainingProgress
from ogive.core.observations import REMAINDER, Observations, align_keys
from ogive.core.trajectory import ACTOR_ERROR, Episode, Flags, Trajectory
from ogive.environments.augmentations import AugmentationTracker
from ogive.environments.base import Envs
from ogive.environments.info import InfoAccumulator, InfoValues
from ogive.environments.options import ReturnOptions
from ogive.environments.rollout import Indices, rollout
from ogive.networks.inference import Inference
from ogive.networks.models import Model
from ogive.networks.policy import PolicyStep
from ogive.normalization.rewards import apply_return_offset


class RolloutResult(NamedTuple):
    trajectory: Trajectory
    ended: Flags
    episodes: list[Episode]
    actor: int
    asked_at: int
    """The run's step count when the actor received its weights."""
    seconds: float
    metrics: dict[str, float]


@dataclass
class Actor:
    _index: int
    _envs: Envs
    _exploration: Exploration
    _returns: ReturnOptions
    _trackers: list[AugmentationTracker]
    _errors: Callable[..., Any] | None
    """Takes a model, a trajectory and a seed, and gives each transition's error."""

    def __post_init__(self) -> None:
        self._obs: Observations | None = None
        self._has_started = self._deployed = False
        self._episodes, self._info = _zero_totals(self._envs.num_envs), InfoAccumulator()

    def collect_rollout(
        self, model: Model, length: int, progress: TrainingProgress
    ) -> RolloutResult:
        """Collect `length` steps from every environment."""
        start, policy = time.perf_counter(), Inference(model)
        exploration, trackers = self._select_mode(progress.deployment)
        with self._envs.use_env_rngs():
            obs = self._take_observations(policy, trackers)
            self._envs.steps = progress.steps
            result = self._run_rollout(policy, obs, exploration, trackers, length, progress)
        trajectory, ends, infos, self._obs = result
        episodes = self._finish_episodes(trajectory, ends, infos)
        trajectory = trajectory.replace_reward(self._returns.clip_reward(trajectory.reward))
        for tracker in trackers:
            tracker.observe_rollout(trajectory, ends, policy.predict_returns)
        metrics = exploration.finish_rollout(policy, trajectory, progress)
        if self._errors and not self._deployed:
            seed = np.int32(exploration.rng.integers(2**31))
            return_offset, gamma = model.objective.return_offset, self._returns.gamma
            reward = apply_return_offset(
                trajectory.reward, trajectory.terminated, return_offset, gamma
            )
            errors = self._errors(model, trajectory.replace_reward(reward), seed)
            trajectory.extras[ACTOR_ERROR] = np.asarray(errors)
        seconds = time.perf_counter() - start
        return RolloutResult(
            trajectory, ends, episodes, self._index, progress.steps, seconds, metrics
        )

    def get_state(self) -> dict[str, Any]:
        return self._exploration.get_state() | {
            "signals": {
                tracker.augmentation.name: tracker.get_state() for tracker in self._trackers
            },
            "envs": None if self._obs is None else self._envs.get_state(),
            "obs": self._obs,
            "has_played": self._has_started,
            "deployed": self._deployed,
            "episodes": self._episodes,
            "info": self._info.get_state(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore the episodes in progress, by replaying their seeds and actions."""
        self._exploration.restore_state(state)
        for tracker in self._trackers:
            tracker.restore_state(state["signals"][tracker.augmentation.name])
        self._has_started, self._deployed = state["has_played"], state["deployed"]
        if state["obs"] is None:
            return
        obs = None
        # Where the seed does not fix an episode, the old actions may be illegal in the new one.
        with suppress(Exception):
            obs = state["envs"] and self._envs.restore_state(state["envs"])
        saved = state["obs"]
        compared = [name for name in obs or () if name in saved and not name.endswith(REMAINDER)]
        if obs and all(np.array_equal(saved[name], obs[name]) for name in compared):
            self._obs, self._episodes = saved, state["episodes"]
            self._info = InfoAccumulator(state.get("info"))

    def close(self) -> None:
        self._envs.close()

    def _run_rollout(
        self,
        policy: Inference,
        obs: Observations,
        exploration: Exploration,
        trackers: list[AugmentationTracker],
        length: int,
        progress: TrainingProgress,
    ) -> tuple[Trajectory, Flags, list[InfoValues], Observations]:
        """Return the transitions, episode ends, ended episodes' infos and next observations."""
        explore, outputs = exploration.wrap_policy(policy, length, progress), []

        def select_action(obs: Observations, _: Indices, times: Indices) -> PolicyStep:
            output = explore(obs, first := times == 0)
            outputs.append((first, output.extras or {}))
            return output

        augment = partial(policy.augment_step, trackers=trackers)
        steps = rollout(self._envs, obs, select_action, augment, lengths=self._episodes["length"])
        rows, ended, infos = [], [], list[InfoValues]()
        for before, action, step, *_ in islice(steps, length):
            first, extras = outputs.pop()
            exploration.observe_step(step)
            outcome = step.reward[:, None], step.next_obs, step.terminated, first, step.valid
            rows.append(Trajectory(before, action, *outcome, extras))
            ended.append(step.ended)
            infos += self._info.step(step.info, step.valid, step.ended)
        return _stack_steps(rows), np.array(ended), infos, step.obs

    def _select_mode(
        self, deployment: Deployment | None
    ) -> tuple[Exploration, list[AugmentationTracker]]:
        """Return the exploration and trackers. A change of mode discards the current episodes."""
        if self._deployed != bool(deployment):
            self._deployed, self._obs, self._has_started = bool(deployment), None, False
        if not deployment:
            return self._exploration, self._trackers
        current = self._exploration
        kind = NoExploration if deployment.deterministic else Exploration
        trackers = [each.make_forecast_tracker(current.rng) for each in deployment.augmentations]
        return kind(current.rng, current.shape), trackers

    def _take_observations(
        self, policy: Inference, trackers: list[AugmentationTracker]
    ) -> Observations:
        """Pop the observations, so that the environments are reset after a failed rollout."""
        obs, self._obs = self._obs, None
        if obs is not None:
            return obs
        if self._has_started:
            warnings.warn(
                "The episodes in progress cannot be replayed exactly, so fresh ones begin.",
                stacklevel=2,
            )
        self._episodes, self._has_started = _zero_totals(self._envs.num_envs), True
        self._info = InfoAccumulator()
        obs = self._envs.reset(int(self._exploration.rng.integers(2**32)))
        return policy.augment_initial_obs(obs, trackers)

    def _finish_episodes(
        self, trajectory: Trajectory, ended: Flags, infos: list[InfoValues]
    ) -> list[Episode]:
        """Return the episodes that ended, in order, and update the others' running totals."""
        reward, valid = trajectory.reward * trajectory.valid, trajectory.valid.copy()
        score, length = self._episodes["score"].copy(), self._episodes["length"].copy()
        finished = []
        for (last, row), info in zip(np.argwhere(ended).tolist(), infos, strict=True):
            current = slice(last + 1), row
            totals = (
                float(score[row] + reward[current].sum()),
                int(length[row] + valid[current].sum()),
            )
            finished.append(Episode(*totals, bool(trajectory.terminated[last, row]), info))
            score[row] = length[row] = reward[current] = valid[current] = 0
        self._episodes = {"score": score + reward.sum(0), "length": length + valid.sum(0)}
        return finished


def _zero_totals(count: int) -> dict[str, np.ndarray]:
    return {"score": np.zeros(count), "length": np.zeros(count, int)}


def _stack_steps(rows: list[Trajectory]) -> Trajectory:
    """Stack single-step `rows` along a new time axis."""

    def stack(column: Any) -> Any:
        if isinstance(column[0], dict):
            return {name: np.array([row[name] for row in column]) for name in column[0]}
        return np.array(column)

    obs, action, rewards, next_obs, *others = zip(*rows, strict=True)
    both = align_keys(*obs, *next_obs)
    return Trajectory(*map(stack, (both[: len(rows)], action, rewards, both[len(rows) :], *others)))
