"""Simulates a policy by stitching logged transitions together (Fonteneau et al. 2013).

A trajectory follows a logged episode for as long as the policy takes the logged action. Otherwise
it jumps to a matched transition, and its return is adjusted by the difference in fitted action
value (Abadie and Imbens 2011). The mean is then doubly robust: its bias is the product of the
errors of the matching and of the value function.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ogive.forecasting.logged_policy import LoggedStates, TargetPolicy
from ogive.forecasting.matching import Match, Matcher
from ogive.forecasting.partition import Indices

MIN_DISCOUNT = 1e-4
MAX_LENGTH_RATIO, MAX_EXTRA_STEPS = 20, 5000
"""Trajectories stop at this multiple of the longest logged episode, plus these steps."""


class Rollouts(NamedTuple):
    returns: Float[np.ndarray, "trajectories"]
    unadjusted_returns: Float[np.ndarray, "trajectories"]
    """Sums of logged rewards alone."""
    extrapolation: Float[np.ndarray, "trajectories"]
    """`Match.extrapolation`, discounted and summed over the steps, and limited to 1."""
    unmatched: Float[np.ndarray, "trajectories"]
    """The discount at the first step that had no similar transition at all, or 0."""
    unfinished: float
    """The discounted fraction of trajectories that were stopped before they ended."""
    coverage: float
    """The fraction of steps with no extrapolation."""
    visits: Int[np.ndarray, "states"]
    """How often each state's transition was used."""


class Stitcher:
    """Simulates trajectories of one policy from one dataset.

    Args:
        states: The logged states.
        policy: The policy to simulate.
        gamma: The discount.
        propensities: The logging policy's probability of each state's discrete action, if known.
        rng: Draws samples and trajectories.
    """

    def __init__(
        self,
        states: LoggedStates,
        policy: TargetPolicy,
        gamma: float,
        propensities: Float[np.ndarray, "states"] | None,
        rng: np.random.Generator,
    ) -> None:
        self._states, self._policy, self._gamma, self._rng = states, policy, gamma, rng
        self._matcher = Matcher(states, policy, gamma, rng)
        self._matches = self._matcher.find_matches(np.arange(len(states.time)), policy.actions)
        # A transition is followed once in place, and stands for this many with other actions.
        self._odds = np.ones(len(states.time)) if propensities is None else 1.001 / propensities - 1

    def roll_out(self, starts: Indices, episode_weights: Float[np.ndarray, "episodes"]) -> Rollouts:
        """Simulate a trajectory from each state in `starts`, with logged episodes so weighted."""
        states, policy, matcher = self._states, self._policy, self._matcher
        weights = episode_weights[states.episode]
        sample_transitions = matcher.partition.make_sampler(
            (weights * self._odds)[matcher.transitions], self._rng
        )
        if imputation := matcher.successor_partition:
            sample_successors = imputation.make_sampler(weights[matcher.continuing], self._rng)
        returns, unadjusted, extrapolation, unmatched = np.zeros((4, len(starts)))
        active = np.arange(len(starts))
        current = starts
        augmentation_values = policy.augmentation_values[starts]
        visits, unsupported_count, discount = np.zeros(len(states.time), int), 0, 1.0
        for _ in range(MAX_LENGTH_RATIO * states.time.max() + MAX_EXTRA_STEPS):
            if not len(active) or discount < MIN_DISCOUNT:
                break
            if policy.augmentations:
                match = matcher.find_matches(
                    current, policy.select_actions(current, augmentation_values)
                )
            else:
                match = Match(*(column[current] for column in self._matches))
            # With no transition to jump to, the logged action stands in for the policy's.
            can_jump = (matcher.partition.sizes[match.leaf] > 0) | states.is_final[current]
            jumps, rows = np.flatnonzero(~match.agrees & can_jump), current.copy()
            rows[jumps] = matcher.transitions[sample_transitions(match.leaf[jumps])]
            reward = states.reward[rows]
            adjusted = reward + ~match.agrees * (match.value - matcher.values[rows])
            returns[active] += discount * adjusted
            unadjusted[active] += discount * reward
            current, severity = rows + 1, match.extrapolation
            if imputation:
                lacking = np.flatnonzero(states.lacks_successor[rows])
                leaves = matcher.successor_leaves[rows[lacking]]
                current[lacking] = matcher.continuing[sample_successors(leaves)] + 1
                severity[lacking[imputation.sizes[leaves] == 0]] = 1
            outside = np.flatnonzero(severity)
            extrapolation[active[outside]] += discount * severity[outside]
            np.maximum.at(unmatched, active[severity >= 1], discount)
            unsupported_count += len(outside)
            np.add.at(visits, rows, 1)
            continues = ~states.is_terminal[rows]
            if policy.augmentations:
                advanced = policy.advance_augmentations(augmentation_values, adjusted)
                augmentation_values = advanced[continues]
            active, current = active[continues], current[continues]
            discount *= self._gamma
        unfinished = discount * len(active) / len(starts)
        coverage = float(1 - unsupported_count / visits.sum())
        return Rollouts(
            returns, unadjusted, extrapolation.clip(0, 1), unmatched, unfinished, coverage, visits
        )
