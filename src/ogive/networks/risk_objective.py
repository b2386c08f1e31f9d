"""The agent's objective: a scalar function of the return distribution at a state."""

import equinox as eqx
import jax
import jax.scipy.special
import numpy as np
from jaxtyping import Array, Float

from ogive.config.risk import Risk
from ogive.distributions.atoms import Atoms, compute_mass_below
from ogive.distributions.risk import (
    compute_budget_utility,
    compute_exponential_shortfall,
    compute_risk_value,
)
from ogive.networks.inputs import Obs

BUDGET = "budget"
TIE_BREAK = 1e-3
"""The weight of the mean, which breaks the tie between actions that are sure to meet the budget."""
SAMPLED_TIE_BREAK = 0.01
"""The same for a policy gradient, whose noise it must exceed. The shortfall's weight is 1."""


class RiskObjective(eqx.Module):
    risk: Risk = eqx.field(static=True)
    exponential_tail: bool = eqx.field(static=True, default=False)
    ordered: bool = eqx.field(static=True, default=False)
    """Whether the head's values are sorted, which avoids pairwise comparisons."""
    return_offset: float = eqx.field(static=True, default=0.0)
    """The offset subtracted from the critic's returns. 0 unless rewards have a large offset."""

    def __call__(self, z: Atoms, obs: Obs) -> Float[Array, ""]:
        """Return the risk measure of `z` or, if `obs` holds a budget, its expected utility."""
        if self.risk.is_mean:
            return z.mean()
        if BUDGET in obs:
            return self._compute_budget_utilities(z, obs, TIE_BREAK).mean()
        n = len(z.values)
        lower_cdf = (
            np.tri(n, k=-1, dtype=np.float32) @ z.weights if self.ordered else compute_mass_below(z)
        )
        return compute_risk_value(self.risk, z.values, z.weights, lower_cdf, jax.scipy.special)

    def compute_utilities(self, z: Atoms, obs: Obs) -> Atoms:
        """Return the distribution of the utility of `z`. Without a budget in `obs`, return `z`."""
        if BUDGET not in obs:
            return z
        assert self.risk.cvar_parameters
        alpha, weight = self.risk.cvar_parameters
        return self._compute_budget_utilities(z, obs, SAMPLED_TIE_BREAK * weight / alpha)

    def _compute_budget_utilities(self, z: Atoms, obs: Obs, tie_break: float) -> Atoms:
        budget = obs[BUDGET][0] - self.return_offset
        shortfalls = (budget - z.values).clip(0)
        if self.exponential_tail and len(z.values) > 1:
            lowest = compute_exponential_shortfall(z.values[0], z.values[1], budget)
            shortfalls = shortfalls.at[0].set(lowest)
        utility = compute_budget_utility(self.risk, z.values, shortfalls)
        return Atoms(utility + tie_break * z.values, z.weights)
