"""Adaptive regression splines (Friedman 1991), which add a term only if it is significant.

With successor points the fit is least-squares temporal difference learning, and terms are selected
by their correlation with the Bellman residual (Painter-Wakefield and Parr 2012).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

KNOT_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
MIN_T_STATISTIC = 4.0
MAX_DEGREE, TERMS_PER_ITERATION, SHORTLIST_SIZE = 3, 6, 32

Points = Float[np.ndarray, "rows columns"]


class Factor(NamedTuple):
    """A column, or its distance from `knot` if that is not None, minus `mean`."""

    column: int
    knot: float | None
    mean: float = 0.0

    def evaluate(self, points: Points) -> Float[np.ndarray, "rows"]:
        values = points[:, self.column]
        return (values if self.knot is None else np.abs(values - self.knot)) - self.mean


Term = tuple[Factor, ...]


class Successors(NamedTuple):
    points: Points
    discount: Float[np.ndarray, "rows"]


@dataclass(frozen=True)
class Spline:
    """A linear combination of products of factors."""

    terms: list[Term]
    coefficients: Float[np.ndarray, "terms"]
    importance: Float[np.ndarray, "columns"]
    """The standard deviation of the terms that read each column, relative to the largest."""
    residuals: Float[np.ndarray, "rows"]

    def predict(self, points: Points) -> Float[np.ndarray, "rows"]:
        """Equal points get exactly equal predictions, which a matrix product does not promise."""
        prediction = np.zeros(len(points))
        for term, coefficient in zip(self.terms, self.coefficients, strict=True):
            prediction += coefficient * math.prod(factor.evaluate(points) for factor in term)
        return prediction


def fit_spline(
    points: Points,
    target: Float[np.ndarray, "rows"],
    max_iterations: int,
    interacting_columns: range = range(0),
    successors: Successors | None = None,
) -> Spline:
    """Fit f(point) = target, or f(point) = target + discount · f(successor).

    Args:
        points: Standardized inputs.
        target: One value for each point.
        max_iterations: Each adds up to `TERMS_PER_ITERATION` terms.
        interacting_columns: Columns whose interactions are tried even if they have no main effect.
        successors: The next point of each transition, and its discount.
    """
    points, terms = np.asfortranarray(points), list[Term]([()])
    factors = _list_factors(points)
    basis = _evaluate_terms([(factor,) for factor in factors], points)
    seeds = [(x,) for x in factors if x.knot is None and x.column in interacting_columns]
    squared_basis = basis**2
    for iteration in range(max_iterations + 1):
        design = difference = _evaluate_terms(terms, points).astype(float)
        if successors:
            following = _evaluate_terms(terms, successors.points)
            difference = design - successors.discount[:, None] * following
        coefficients = np.linalg.lstsq(design.T @ difference, design.T @ target, rcond=1e-10)[0]
        residuals = target - difference @ coefficients
        if iteration == max_iterations or residuals.std() <= 1e-6 * np.abs(target).max():
            break
        scaled = (residuals / residuals.std()).astype(np.float32)
        parents = [term for term in dict.fromkeys(terms + seeds) if len(term) < MAX_DEGREE]
        weighted = _evaluate_terms(parents, points).T * scaled[None]
        scores = (weighted @ basis) ** 2 / (weighted**2 @ squared_basis + 1e-12)
        best = np.argsort(-scores, axis=None, kind="stable")[:SHORTLIST_SIZE]
        shortlist = [(*parents[x // len(factors)], factors[x % len(factors)]) for x in best]
        if not (selected := _select_columns(_evaluate_terms(shortlist, points), design, scaled)):
            break
        terms += [shortlist[index] for index in selected]
    importance = np.zeros(points.shape[1])
    for column in {factor.column for term in terms for factor in term}:
        reads = [any(factor.column == column for factor in term) for term in terms]
        importance[column] = (design @ (coefficients * reads)).std()
    return Spline(terms, coefficients, importance / (importance.max() or 1), residuals)


def _list_factors(points: Points) -> list[Factor]:
    factors = []
    for column, values in enumerate(points.T):
        knots = np.unique(np.quantile(values[:4096], KNOT_LEVELS, method="lower"))
        inner = knots[(values.min() < knots) & (knots < values.max())]
        factors += [Factor(column, knot) for knot in (None, *inner.tolist())]
    return [x._replace(mean=float(x.evaluate(points).mean())) for x in factors]


def _evaluate_terms(terms: list[Term], points: Points) -> Float[np.ndarray, "rows terms"]:
    values = np.ones((len(points), len(terms)), np.float32, order="F")
    for index, term in enumerate(terms):
        for factor in term:
            values[:, index] *= factor.evaluate(points)
    return values


def _select_columns(
    candidates: Float[np.ndarray, "rows candidates"],
    design: Float[np.ndarray, "rows terms"],
    residuals: Float[np.ndarray, "rows"],
) -> list[int]:
    """Forward selection, by a t statistic that is robust to heteroscedasticity and rare losses."""
    min_norms = 1e-6 * np.einsum("rc,rc->c", candidates, candidates) + 1e-12
    projection = np.linalg.lstsq(design.T @ design, design.T @ candidates, rcond=1e-10)[0]
    remainders = (candidates - design @ projection).astype(np.float32).T.copy()
    selected = list[int]()
    while len(selected) < TERMS_PER_ITERATION:
        squares, products = remainders**2, remainders @ residuals
        norms = squares.sum(axis=1)
        significant = products**2 > MIN_T_STATISTIC**2 * (squares @ residuals**2) + 1e-6
        gains = significant * (norms > min_norms) * products**2 / np.maximum(norms, min_norms)
        if not gains.any():
            break
        selected.append(best := int(gains.argmax()))
        direction = remainders[best] / np.sqrt(norms[best])
        residuals = residuals - direction * (direction @ residuals)
        remainders -= np.outer(remainders @ direction, direction)
    return selected
