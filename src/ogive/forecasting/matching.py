"""Matches a state and a policy's action with similar logged transitions, and measures support.

Similarity is learned. A column counts if it predicts the value, the reward, termination, the
spread of outcomes or either policy's action, and counts less if it merely persists between steps.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ogive.core.errors import OgiveError
from ogive.core.trajectory import compute_returns_to_go
from ogive.forecasting.logged_policy import Actions, LoggedStates, TargetPolicy
from ogive.forecasting.partition import Indices, Partition
from ogive.forecasting.splines import MIN_T_STATISTIC, Points, Spline, Successors, fit_spline

MAX_COLUMNS = 256
MAX_FIT_ROWS, MAX_POLICY_FIT_ROWS, VALUE_ITERATIONS, AUXILIARY_ITERATIONS = 60_000, 15_000, 10, 3
MAX_INDICATORS, MIN_CATEGORY_SIZE = 16, 10
SAME_ACTION_TOLERANCE = 1e-4
ACTION_BIN_WIDTH = 0.5
"""In standard deviations. Matching continuous actions more finely would waste most transitions."""
POLICY_WEIGHT, CONTROLLED_WEIGHT, PERSISTENT_WEIGHT, ACTION_WEIGHT = 0.5, 0.3, 0.1, 0.7
"""The scales of coordinates, where the most important column of an outcome has 1."""
HORIZON_WEIGHT, MIN_EPISODES_AT_HORIZON = 3.0, 3
"""Loose matches on the step number would make trajectories overrun a fixed horizon."""
DISTANCE_TOLERANCE, RELIABLE_LEAF_SIZE = 0.1, 6


class Match(NamedTuple):
    """How the logs answer a policy's action in some states."""

    agrees: Bool[np.ndarray, "states"]
    """Whether it is the action that was logged in that very state."""
    leaf: Int[np.ndarray, "states"]
    value: Float[np.ndarray, "states"]
    """The fitted action value."""
    extrapolation: Float[np.ndarray, "states"]
    """From 0, inside a leaf of enough transitions, to 1, with no similar transition at all."""


class Matcher:
    """Fits the action value function, and partitions the logged transitions.

    Attributes:
        transitions: The states in which an action was logged, which `partition` holds.
        values: The fitted value of each state's logged action.
        continuing: The states whose successor was logged, which `successor_partition` holds.
        successor_leaves: For each state that lacks a successor, its leaf in that partition.
    """

    def __init__(
        self, states: LoggedStates, policy: TargetPolicy, gamma: float, rng: np.random.Generator
    ) -> None:
        self._states, self._policy = states, policy
        self.transitions = np.flatnonzero(~states.is_final)
        self.continuing = np.flatnonzero(
            ~(states.is_final | states.is_terminal | states.lacks_successor)
        )
        self._features, support_scales = _encode_states(states, policy, gamma)
        self._actions = actions = _ActionEncoder(states, policy)
        all_rows = np.arange(len(states.time))
        logged, selected = (self._encode(all_rows, x) for x in (states.action, policy.actions))
        groups, width = actions.find_groups(states.action), self._features.shape[1]
        sample = rng.permutation(self.transitions)[:MAX_FIT_ROWS]
        interacting = range(width - 1, logged.shape[1])

        def fit(target: Float[np.ndarray, "rows"], rows: Indices = sample) -> Spline:
            return fit_spline(logged[rows], target, AUXILIARY_ITERATIONS, interacting)

        outcome_models = [fit(states.reward[sample]), fit(1.0 * states.is_terminal[sample])]
        policy_sample = sample[:MAX_POLICY_FIT_ROWS]
        summaries = actions.summarize(
            logged[policy_sample, width:], selected[policy_sample, width:]
        )
        policy_models = [
            fit_spline(self._features[policy_sample], target, AUXILIARY_ITERATIONS)
            for target in summaries
        ]
        dynamics_weights = self._weigh_dynamics(sample, logged[:, width:])
        self._set_coordinates(outcome_models, policy_models, dynamics_weights, selected)

        # Dropping the transitions that lack a successor would overstate the rate of termination.
        successor, self.successor_leaves = np.minimum(all_rows + 1, all_rows[-1]), 0 * all_rows
        self.successor_partition = None
        if len(lacking := np.flatnonzero(states.lacks_successor)):
            if not len(self.continuing):
                raise OgiveError(
                    "Episodes in these logs are truncated, and none shows a second state, so the "
                    "rest of their returns is unknown. Log next observations, or longer episodes."
                )
            points = np.column_stack([self._locate(all_rows, logged), _standardize(states.reward)])
            partition = Partition(points[self.continuing], groups[self.continuing], actions.count)
            self.successor_partition = partition
            leaves = self.successor_leaves[lacking] = partition.find_leaves(
                points[lacking], groups[lacking]
            )
            sample_members = partition.make_sampler(np.ones(len(self.continuing)), rng)
            successor[lacking] = self.continuing[sample_members(leaves)] + 1

        following = Successors(
            np.asfortranarray(selected[successor[sample]]), gamma * ~states.is_terminal[sample]
        )
        self._value_model = fit_spline(
            logged[sample], states.reward[sample], VALUE_ITERATIONS, interacting, following
        )
        self.values = self._value_model.predict(logged)
        outcome_models += [self._value_model, fit(np.abs(self._value_model.residuals))]
        weights = self._set_coordinates(outcome_models, policy_models, dynamics_weights, selected)
        coordinates = self._locate(all_rows, logged)[self.transitions]
        self.partition = Partition(coordinates, groups[self.transitions], actions.count)
        # Support is judged on the columns that some model selected, and on continuous actions.
        scales = np.where(weights > dynamics_weights, weights * support_scales, np.inf)[weights > 0]
        self._support_scales = np.concatenate(
            [
                scales,
                np.full(self._coordinates.shape[1] + 1 - len(scales), np.inf),
                np.full(actions.continuous_width, ACTION_WEIGHT),
            ]
        ).astype(np.float32)

    def find_matches(self, indices: Indices, actions: Actions) -> Match:
        """Match `actions`, taken in the states at `indices`."""
        points = self._encode(indices, actions)
        coordinates = self._locate(indices, points)
        leaves = self.partition.find_leaves(coordinates, self._actions.find_groups(actions))
        distances = self.partition.measure_distances(coordinates, leaves) / self._support_scales
        sizes = self.partition.sizes[leaves]
        extrapolation = np.maximum(
            distances.max(axis=1) - DISTANCE_TOLERANCE,
            np.where(sizes, 1 / np.maximum(sizes, 1) - 1 / RELIABLE_LEAF_SIZE, 1),
        )
        agrees = check_agreement(self._states, indices, actions)
        value = self._value_model.predict(points)
        return Match(agrees, leaves, value, extrapolation.clip(0, 1) * ~agrees)

    def _encode(self, indices: Indices, actions: Actions) -> Points:
        parts = self._features[indices], self._actions.encode(indices, actions)
        return np.asfortranarray(np.hstack(parts))

    def _locate(self, indices: Indices, points: Points) -> Points:
        is_reference, continuous = np.hsplit(points[:, -1 - self._actions.continuous_width :], [1])
        binned = np.round(continuous / ACTION_BIN_WIDTH) * (ACTION_BIN_WIDTH * ACTION_WEIGHT)
        return np.hstack(
            [self._coordinates[indices], np.float32(POLICY_WEIGHT) * (is_reference > 0), binned]
        )

    def _set_coordinates(
        self,
        outcome_models: list[Spline],
        policy_models: list[Spline],
        dynamics_weights: Float[np.ndarray, "columns"],
        selected: Points,
    ) -> Float[np.ndarray, "columns"]:
        """Give each state its weighted columns and the models' predictions. Return the weights."""
        weights, predictions = dynamics_weights, []
        for scale, models in ((1.0, outcome_models), (POLICY_WEIGHT, policy_models)):
            for model in models:
                importance = model.importance[: len(weights)]
                weights = np.maximum(weights, scale * (importance > 0) * (0.35 + 0.65 * importance))
                if np.count_nonzero(importance) > 1:
                    predictions.append(scale * _standardize(model.predict(selected)))
        columns = self._features[:, weights > 0] * weights[weights > 0].astype(np.float32)
        self._coordinates = np.column_stack([columns, *predictions])
        return weights

    def _weigh_dynamics(self, sample: Indices, actions: Points) -> Float[np.ndarray, "columns"]:
        """Weigh columns that persist or respond to actions: their effect may be too rare to fit.

        The step number always persists, and counts here only if episodes end at a fixed horizon.
        """
        if len(rows := np.intersect1d(sample, self.continuing)) < 2:
            return np.zeros(self._features.shape[1])
        before, after = (_standardize(self._features[x]) for x in (rows, rows + 1))
        persistence = np.mean(before * after, axis=0)
        innovations = _standardize(after - persistence * before)
        responses = np.abs(_standardize(actions[rows]).T @ innovations) / len(rows)
        threshold = MIN_T_STATISTIC / len(rows) ** 0.5
        weights = np.maximum(
            PERSISTENT_WEIGHT * (np.abs(persistence) > threshold),
            CONTROLLED_WEIGHT * (responses > threshold).any(axis=0),
        )
        time = self._states.time[self.transitions]
        ends = self._states.is_terminal[self.transitions[time == time.max()]]
        has_horizon = ends.all() and len(ends) >= MIN_EPISODES_AT_HORIZON
        return np.append(weights[:-1], HORIZON_WEIGHT * has_horizon)


def check_agreement(
    states: LoggedStates, indices: Indices, actions: Actions
) -> Bool[np.ndarray, "rows"]:
    """Return whether each action is the one that was logged in the state at its index."""
    gaps = np.abs(actions - states.action[indices]).reshape(len(indices), -1)
    return (gaps.max(axis=1) <= SAME_ACTION_TOLERANCE) & ~states.is_final[indices]


class _ActionEncoder:
    """Discrete actions form groups, which are matched exactly. The logging policy has no actions.

    An action is also compared with an independent draw of the policy's, the reference. That keeps
    matches on one side of a decision boundary, however complex. The encoding ends with whether the
    discrete part is the reference's, the continuous part, and its offset from the reference's.
    """

    def __init__(self, states: LoggedStates, policy: TargetPolicy) -> None:
        layout, self._is_ignored = policy.env_spec.actions, policy.is_logging_policy
        counts = (
            layout.discrete_actions.counts.ravel() if layout.discrete_actions else np.zeros(0, int)
        )
        self._counts = counts[:0] if self._is_ignored else counts
        self._multipliers = np.random.default_rng(0).integers(2**62, size=len(self._counts))
        self._keys = np.unique(self._split(states.action)[0] @ self._multipliers)
        self.count = len(self._keys) + 1
        self._reference = self._split(policy.sample_actions())
        self.continuous_width = 2 * self._reference[1].shape[1]
        raw = self._expand(np.arange(len(states.time)), states.action)
        self._mean, self._std = raw.mean(axis=0), np.maximum(raw.std(axis=0), 1e-3)

    def find_groups(self, actions: Actions) -> Indices:
        """The last group holds every combination of discrete actions that was never logged."""
        keys = self._split(actions)[0] @ self._multipliers
        groups = self._keys.searchsorted(keys)
        return np.where(self._keys.take(groups, mode="clip") == keys, groups, len(self._keys))

    def encode(self, indices: Indices, actions: Actions) -> Points:
        """The offsets stay centered on 0, so that a bin is centered on the policy's action."""
        mean = self._mean.copy()
        mean[len(mean) - self.continuous_width // 2 :] = 0
        return ((self._expand(indices, actions) - mean) / self._std).astype(np.float32)

    def summarize(self, logged: Points, selected: Points) -> list[Float[np.ndarray, "rows"]]:
        """Return a projection of each policy's encoded actions, and the distance between them."""
        if self._is_ignored:
            return []
        direction = np.random.default_rng(0).uniform(0.5, 1.5, logged.shape[1])
        direction[len(direction) - self.continuous_width // 2 :] = 0
        return [logged @ direction, selected @ direction, np.abs(logged - selected).sum(axis=1)]

    def _split(self, actions: Actions) -> tuple[Int[np.ndarray, "rows n"], Points]:
        flat = actions.reshape(len(actions), -1)[:, : 0 if self._is_ignored else None]
        return flat[:, : len(self._counts)].astype(np.int64), flat[:, len(self._counts) :]

    def _expand(self, indices: Indices, actions: Actions) -> Points:
        discrete, continuous = self._split(actions)
        indicators = [
            column[:, None] == np.arange(count)[None]
            for column, count in zip(discrete.T, self._counts, strict=True)
            if 2 < count <= MAX_INDICATORS
        ]
        is_reference = np.all(discrete == self._reference[0][indices], axis=1, keepdims=True)
        offsets = continuous - self._reference[1][indices]
        return np.hstack([discrete, *indicators, is_reference, continuous, offsets], dtype=float)


def _encode_states(
    states: LoggedStates, policy: TargetPolicy, gamma: float
) -> tuple[Points, Float[np.ndarray, "columns"]]:
    """Return standardized columns, the step number last, and each one's scale of extrapolation.

    A category becomes its rank by mean logged return, so that similar categories are neighbours.
    """
    leaves, count = policy.env_spec.observations.leaves, len(states.time)
    if (width := sum(states.obs[leaf.name][0].size for leaf in leaves)) > MAX_COLUMNS:
        raise OgiveError(
            f"Off-policy evaluation takes observations of up to {MAX_COLUMNS} values, and these "
            f"have {width:,}. Log fewer features, or forecast in a simulator."
        )
    columns = []
    for leaf in leaves:
        values = states.obs[leaf.name].reshape(count, -1)
        remainders = states.obs.get(leaf.remainder_key, np.zeros(1)).reshape(-1, 1)
        if leaf.kind != "categories":
            if leaf.remainder_key in states.obs:
                values = values.astype(float) + remainders.reshape(values.shape)
            columns += [(_standardize(column), 1.0) for column in values.T]
            continue
        returns = compute_returns_to_go(
            states.reward, gamma, np.diff(states.episode, append=-1) != 0
        )
        for column in values.T:
            _, codes, sizes = np.unique(column, return_inverse=True, return_counts=True)
            means = np.bincount(codes, returns) / sizes + 1e-9 * np.arange(len(sizes))
            pooled = np.where(sizes < MIN_CATEGORY_SIZE, returns.mean(), means)
            ranks = np.unique(pooled, return_inverse=True)[1][codes]
            columns.append((_standardize(ranks), 1 / max(ranks.std(), 1)))
    # Columns are ordered by their contents, so that a table's column order changes no result.
    probe = np.random.default_rng(0).random(count)
    columns.sort(key=lambda column: column[0] @ probe)
    features, scales = zip(*columns, (_standardize(states.time), 1.0), strict=True)
    return np.column_stack(features), np.array(scales)


def _standardize(values: Float[np.ndarray, "rows ..."] | Indices) -> Float[np.ndarray, "rows ..."]:
    """Along the first axis. Variation at the level of rounding errors stays near 0."""
    centered = values - values.mean(axis=0, dtype=float, keepdims=True)
    std = centered.std(axis=0, keepdims=True)
    min_std = 1e-12 * float(np.abs(values).max(initial=0)) + 1e-300
    return (centered / np.maximum(std, min_std)).astype("f4")
