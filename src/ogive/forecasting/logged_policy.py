"""The states in some logs, and the actions that a policy would take in them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, iterate
from jaxtyping import Bool, Float, Int, Shaped
from scipy.special import bdtrc

from ogive.core.errors import OgiveError
from ogive.core.observations import MASK, BadValueError, Observations
from ogive.datasets.logs import Logs
from ogive.environments.augmentations import add_augmentation
from ogive.environments.global_rngs import use_seeded_globals
from ogive.evaluation.callable_policy import CallablePolicy
from ogive.evaluation.episodes import get_predictor

Actions = Shaped[np.ndarray, "states ..."]
AugmentationValues = Float[np.ndarray, "states augmentations"]

TIME_LIMIT_P_VALUE = 0.01


@dataclass(frozen=True)
class LoggedStates:
    """Every logged state in order, with the final state of each censored episode where known.

    An episode is censored if it was truncated before any time limit, so that its return goes on.
    """

    obs: Observations
    episode: Int[np.ndarray, "states"]
    time: Int[np.ndarray, "states"]
    row: Int[np.ndarray, "states"]
    """In the logs. A final state repeats the last row of its episode."""
    action: Actions
    """In an agent's units."""
    reward: Float[np.ndarray, "states"]
    is_final: Bool[np.ndarray, "states"]
    """No action was logged in such a state."""
    is_terminal: Bool[np.ndarray, "states"]
    """Whether the return ends with this state's transition."""
    lacks_successor: Bool[np.ndarray, "states"]
    """Whether the return goes on from a state that was not logged."""

    @staticmethod
    def from_logs(logs: Logs, gamma: float) -> "LoggedStates":
        at_limit = (logs.lengths == logs.lengths.max()) & has_time_limit(logs, gamma)
        censored = logs.is_last_step & (logs.truncated & ~at_limit)[logs.episode_indices]
        has_final = censored & logs.has_final[logs.episode_indices]
        row = np.repeat(np.arange(logs.steps), 1 + has_final)
        is_final = np.diff(row, prepend=-1) == 0
        obs, after = logs.get_observation_pairs(slice(None))
        obs = {name: column[row] for name, column in obs.items()}
        for name, column in obs.items():
            column[is_final] = after[name][has_final]
        return LoggedStates(
            obs,
            logs.episode_indices[row],
            logs.step_indices[row] + is_final,
            row,
            logs.env_spec.actions.from_env(logs.action)[row],
            logs.reward[row].astype(float),
            is_final,
            (logs.is_last_step & ~censored)[row],
            (censored & ~has_final)[row],
        )


def has_time_limit(logs: Logs, gamma: float) -> bool:
    """Return whether truncation at the greatest length is a time limit, rather than censoring.

    It is if significantly more episodes are truncated there than at the lengths just below, or if
    the undiscounted return would otherwise be infinite.
    """
    max_length = int(logs.lengths.max())
    counts = np.bincount(logs.lengths[logs.truncated], minlength=max_length + 1)
    if not counts[:-1].any() or (gamma == 1 and logs.truncated.all()):
        return True
    window = counts[-1 - max(max_length // 3, 1) :]
    return bool(bdtrc(counts[-1] - 1, window.sum(), 1 / len(window)) < TIME_LIMIT_P_VALUE)


class TargetPolicy:
    """The policy under evaluation. None stands for the logging policy.

    Attributes:
        augmentations: Those that an agent observes, such as its CVaR budget.
        augmentation_values: Their values in each state, after the logged rewards.
        actions: One draw of the policy's action in each state, given `augmentation_values`.
    """

    def __init__(
        self, policy: Any, logs: Logs, states: LoggedStates, deterministic: bool | None, seed: int
    ) -> None:
        self._logs, self._states, self._rng = logs, states, np.random.default_rng([seed, 3])
        self._predictor = predictor = get_predictor(policy)
        self.is_logging_policy = policy is None
        self.augmentations = predictor.augmentations if predictor else ()
        self.env_spec = replace(
            logs.env_spec, augmentations=tuple(x.name for x in self.augmentations)
        )
        if deterministic is None:
            deterministic = predictor.settings.eval_deterministic if predictor else True
        self._deterministic = deterministic
        is_external = policy is not None and not predictor
        self._external = CallablePolicy(policy, deterministic) if is_external else None
        if predictor and predictor.model.init_carry() is not None:
            raise OgiveError(
                "This agent has memory, and the logs do not hold the histories that it would make. "
                "Forecast it in a simulator."
            )
        if predictor:
            predictor.env_spec.check_compatible(logs.env_spec, what="dataset")
        self.augmentation_values = np.tile(
            [x.start for x in self.augmentations], (len(states.time), 1)
        )
        if self.augmentations:
            order = np.argsort(states.time, kind="stable")
            for at in np.split(order, np.cumsum(np.bincount(states.time))[:-1])[1:]:
                previous = self.augmentation_values[at - 1], states.reward[at - 1]
                self.augmentation_values[at] = self.advance_augmentations(*previous)
        self.actions = self.sample_actions()

    def sample_actions(self) -> Actions:
        """Return a new draw of `actions`."""
        if self._predictor:
            return self.select_actions(slice(None), self.augmentation_values)
        if not self._external:
            return self._states.action
        with use_seeded_globals((int(self._rng.integers(2**32)), 3)):
            return _apply_policy(self._external, self._logs, self._states)

    def select_actions(self, indices: Any, augmentation_values: AugmentationValues) -> Actions:
        """Return an agent's actions in the states at `indices`, given `augmentation_values`."""
        assert self._predictor
        obs = self.get_observations(indices, augmentation_values)
        return self._predictor.step(obs, None if self._deterministic else self._rng).action

    def get_observations(
        self, indices: Any, augmentation_values: AugmentationValues
    ) -> Observations:
        obs = {name: column[indices] for name, column in self._states.obs.items()}
        for augmentation, values in zip(self.augmentations, augmentation_values.T, strict=True):
            obs = add_augmentation(obs, augmentation.name, values)
        return obs

    def advance_augmentations(
        self, values: AugmentationValues, reward: Float[np.ndarray, "states"]
    ) -> AugmentationValues:
        pairs = zip(self.augmentations, values.T, strict=True)
        return np.column_stack(
            [augmentation.compute_next_value(column, reward) for augmentation, column in pairs]
        )


def _apply_policy(policy: CallablePolicy, logs: Logs, states: LoggedStates) -> Actions:
    """Call `policy` on each observation: in its space's form or, with text, by column name."""
    layout, columns = logs.env_spec.actions, logs.env_spec.columns
    inputs: Any = iterate(batch_space(logs.observation_space, 1), logs.to_space_batch(states.obs))
    if columns and columns.has_text:
        named = logs.get_observation_columns(states.obs)
        inputs = (dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True))

    def encode_action(action: Any) -> Shaped[np.ndarray, "..."]:
        return layout.from_env_single(columns.encode_actions(action) if columns else action)

    actions, encode_label = [], cache(encode_action)
    for row, observation in enumerate(inputs):
        mask = None
        if layout.discrete_actions and MASK in states.obs:
            mask = states.obs[MASK][row][layout.discrete_actions.valid_action_mask]
        action = policy(observation, 0, bool(states.time[row] == 0), mask)
        try:
            is_label = isinstance(action, int | np.integer | str)
            actions.append(encode_label(action) if is_label else encode_action(action))
        except BadValueError as error:
            raise OgiveError(
                f"The policy answered {action!r:.60}, which the logs do not cover: {error}."
            ) from None
    return np.array(actions)
