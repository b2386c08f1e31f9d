"""Risk measures: scalar functions of a distribution that weight its tails.

Each accepts NumPy arrays, for the public API, or JAX arrays, for the agent's objective.
"""

from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

from ogive.config.risk import Risk


def compute_risk_value(
    risk: Risk,
    values: Float[Any, "*batch n"],
    weights: Float[Any, "*batch n"],
    mass_below: Float[Any, "*batch n"],
    special: Any = special,
) -> Any:
    """Return `risk` of atoms in any order, each of which begins at the CDF level `mass_below`."""
    xp = values.__array_namespace__()
    if risk.name == "mean-std":
        mean = xp.sum(values * weights, axis=-1)
        deviations = values - mean[..., None]
        variance = xp.sum(weights * deviations**2, axis=-1)
        # The square root has an infinite gradient at 0.
        std = xp.sqrt(xp.where(variance > 0, variance, 1)) * (variance > 0)
        return mean - risk.parameters[0] * std
    low, high = (_distort_cdf(risk, cdf, special) for cdf in (mass_below, mass_below + weights))
    return xp.sum(values * (high - low), axis=-1) / xp.sum(high - low, axis=-1)


def compute_budget_utility(
    risk: Risk, returns: Float[Any, "*shape"], shortfalls: Float[Any, "*shape"]
) -> Float[Any, "*shape"]:
    """Return (1 - w) · x - w · (y - x)₊ / α. At the best budget y, w · y plus its mean is `risk`.

    This is Rockafellar and Uryasev's form of CVaR, which Bäuerle and Ott (2011) extend to MDPs.
    """
    assert risk.cvar_parameters
    alpha, weight = risk.cvar_parameters
    return (1 - weight) * returns - weight / alpha * shortfalls


def compute_exponential_shortfall(
    mean: Float[Any, ""], top: Float[Any, ""], budget: Float[Any, ""]
) -> Float[Any, ""]:
    """Return E[(budget - X)₊], where X has mean `mean` and `top` - X is exponential.

    As a single atom, a tail would give zero probability of a shortfall for any budget below it.
    """
    xp = mean.__array_namespace__()
    depth = top - mean
    inside = (depth > 0) & (budget - top > -60 * depth) & (budget < top)
    safe_depth = xp.where(inside, depth, 1)
    decayed = safe_depth * xp.exp(xp.where(inside, budget - top, 0) / safe_depth)
    return xp.where(inside, decayed, (budget - mean).clip(0))


def _distort_cdf(risk: Risk, cdf: Float[Any, "*levels"], special: Any) -> Float[Any, "*levels"]:
    """Return g⁻¹(cdf), which is the CDF of the quantile at g(τ) for uniform τ."""
    xp = cdf.__array_namespace__()
    if risk.cvar_parameters:
        alpha, weight = risk.cvar_parameters
        return (1 - weight) * cdf + weight * xp.minimum(cdf / alpha, 1)
    if risk.is_mean:
        return cdf
    # The curves are steep at both ends, so a rounded sum of weights must still count as 1.
    (eta,), tolerance = risk.parameters, 8 * xp.finfo(cdf.dtype).eps
    inside = (cdf > 1e-30) & (cdf < 1 - tolerance)
    level = xp.where(inside, cdf, 0.5)
    if risk.name == "wang":
        distorted = special.ndtr(special.ndtri(level) - eta)
    elif risk.name == "pow":
        distorted = level ** (1 + eta) if eta >= 0 else 1 - (1 - level) ** (1 - eta)
    else:
        distorted = xp.interp(level, *_tabulate_cpw(eta))
    return xp.where(inside, distorted, xp.round(cdf))


def _tabulate_cpw(eta: float) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n"]]:
    """Tabulate g(τ) and τ, since g has no closed-form inverse. The grid is dense at both ends."""
    tau = np.concatenate([[0], special.ndtr(np.linspace(-8, 8, 8193)), [1]])
    return tau**eta / (tau**eta + (1 - tau) ** eta) ** (1 / eta), tau
