"""An agent's risk-return trade-off: the episode's return distribution for each initial budget."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ogive.config.risk import Risk
from ogive.distributions.distribution import Distribution
from ogive.distributions.risk import compute_budget_utility

SLICE_COUNT = 200
TIE_TOLERANCE = 0.06
"""Scores tie within this fraction of the distance from the median to the CVaR at 0.1."""


class Frontier(NamedTuple):
    budgets: Float[np.ndarray, "budgets"]
    """In ascending order."""
    returns: Float[np.ndarray, "budgets slices"]
    """Equally weighted."""

    @staticmethod
    def from_predictions(
        budgets: Float[np.ndarray, "budgets"], predicted: Iterable[Any]
    ) -> "Frontier":
        """Build from each budget's `predicted` values and weights at a batch of initial states."""
        rows, edges = [], np.linspace(0, 1, SLICE_COUNT + 1)
        for values, weights in predicted:
            z = Distribution(values.ravel(), weights.ravel())
            mass, sums = (np.append(0, x.cumsum()) for x in (z.weights, z.weights * z.values))
            rows.append(SLICE_COUNT * np.diff(np.interp(edges, mass, sums)))
        return Frontier(budgets, np.array(rows))

    def merge_with(self, other: "Frontier") -> "Frontier":
        budgets, returns = map(np.concatenate, zip(self, other, strict=True))
        order = np.argsort(budgets, kind="stable")
        return Frontier(budgets[order], returns[order])

    def select_best_index(self, risk: Risk) -> int:
        """Return the index of the budget that maximizes `risk`.

        The optimal budget for a CVaR is its own α quantile. The bound that is tight there is added
        to the measure, which penalizes a distant budget that scores well by chance. The quantile
        breaks ties, since it is estimated far more accurately than a tail.
        """
        z = Distribution(self.returns)
        score, tail_risk = z.risk(str(risk)), Risk("cvar", (1.0,)) if risk.is_mean else risk
        if not tail_risk.cvar_parameters:
            return int(score.argmax())
        gaps = self.returns - self.budgets[:, None]
        score += self.budgets + compute_budget_utility(tail_risk, gaps, (-gaps).clip(0)).mean(
            axis=1
        )
        best, (alpha, weight) = int(score.argmax()), tail_risk.cvar_parameters
        if alpha == 1 or weight == 0:
            return best
        is_tied = score >= score[best] - TIE_TOLERANCE * (z.quantile(0.5) - z.cvar(0.1))[best]
        return int(np.where(is_tied, np.abs(z.quantile(alpha) - self.budgets), np.inf).argmin())
