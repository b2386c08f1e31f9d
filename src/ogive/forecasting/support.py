"""Out-of-distribution detection: the support is near observations that several episodes visited."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ogive.config.risk import MIN_TAIL_EPISODES
from ogive.evaluation.outcomes import Outcomes
from ogive.networks.compilation import jit
from ogive.networks.inference import call_in_padded_batches
from ogive.networks.inputs import Obs, ObservationNormalizer, Statistics
from ogive.networks.modules import replace_fields

RANGE_MARGIN = 0.25
"""How far a feature may lie outside its observed range, as a fraction of that range."""
MIN_RADIUS = 0.1
"""The minimum radius around an anchor, with each feature's range scaled to 1."""
MAX_ANCHORS, MAX_VALUES = 256, 2**23
STD_INFLATION = 1e6
"""Keeps features below the threshold at which normalized observations are clipped."""


class Support(eqx.Module):
    """Each feature's range, and anchors that cover the observations. Images are ignored."""

    low: Float[Array, "features"]
    high: Float[Array, "features"]
    anchors: Float[Array, "anchors features"]
    radius: Float[Array, ""]

    def contains_observation(self, inputs: ObservationNormalizer, obs: Obs) -> Bool[Array, ""]:
        x = compute_features(inputs, obs)
        width = jnp.where(self.high > self.low, self.high - self.low, 1)
        excess = jnp.max(jnp.maximum(self.low - x, x - self.high) / width)
        offsets = (self.anchors - x[None]) / width[None]
        return (excess <= RANGE_MARGIN) & (jnp.min(jnp.sum(offsets**2, axis=1)) <= self.radius**2)


def compute_min_visit_count(episode: Int[np.ndarray, "steps"]) -> int:
    """Return how many episodes must visit a state or a step for it to be in the support."""
    return min(MIN_TAIL_EPISODES, (int(episode.max()) + 1) // 10)


def compute_features(inputs: ObservationNormalizer, obs: Obs) -> Float[Array, "features"]:
    """Return `obs` normalized and log-compressed. Any change in a constant feature is large."""

    def inflate_std(stats: Statistics) -> Statistics:
        std = jnp.where(stats.deviation > 0, stats.deviation, 1e-8 * jnp.abs(stats.mean) + 1e-12)
        return stats._replace(deviation=jnp.minimum(std, 1e30) * STD_INFLATION)

    normalized = replace_fields(
        inputs, statistics={k: inflate_std(v) for k, v in inputs.statistics.items()}
    )(obs)
    parts = [
        normalized[leaf.name].ravel() * (STD_INFLATION if leaf.dtype in ("float32", "uint8") else 3)
        for leaf in inputs.leaves
        if leaf.kind != "image"
    ]
    scaled = jnp.concatenate([jnp.zeros(1), *parts]) / 3
    return jnp.sign(scaled) * jnp.log(1 + jnp.abs(scaled))


def estimate_support(
    inputs: ObservationNormalizer, data: Outcomes, rng: np.random.Generator
) -> Support:
    """Estimate the support of `data`, choosing anchors by farthest-point sampling."""
    size = 1 + sum(leaf.features for leaf in inputs.leaves if leaf.kind != "image")
    order, chunk_size = rng.permutation(len(data.time)), max(MAX_VALUES // size, 64)
    low, high = np.full(size, np.inf, np.float32), np.full(size, -np.inf, np.float32)
    for start in reversed(range(0, len(order), chunk_size)):  # ends on a full chunk, the sample
        sample = data.select_rows(order[start : start + chunk_size])
        points = np.asarray(
            call_in_padded_batches(partial(_map_features, inputs), sample.kept, None)
        )
        low, high = np.minimum(low, points.min(axis=0)), np.maximum(high, points.max(axis=0))
    scaled = points / np.where(high > low, high - low, 1)
    squared_norms = np.einsum("rf,rf->r", scaled, scaled)

    def compute_squared_distances(row: int) -> Float[np.ndarray, "rows"]:
        return np.abs(squared_norms - scaled @ (2 * scaled[row]) + squared_norms[row])

    # Most rows must not be anchors, to estimate a new observation's distance from one.
    anchor_rows, nearest = list[int](), np.full(len(points), np.inf, np.float32)
    while (
        len(anchor_rows) < min(MAX_ANCHORS, len(points) // 4) and nearest.max() > MIN_RADIUS**2 / 4
    ):
        anchor_rows.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, compute_squared_distances(anchor_rows[-1]))
    radius = np.float32(max(2 * nearest.max() ** 0.5, MIN_RADIUS))
    nearby = (sample.episode[compute_squared_distances(row) <= radius**2] for row in anchor_rows)
    visit_counts = np.array([np.count_nonzero(np.bincount(episodes)) for episodes in nearby])
    is_frequent = visit_counts >= min(compute_min_visit_count(data.episode), visit_counts.max())
    return Support(*jax.device_put([low, high, points[anchor_rows][is_frequent], radius]))


_map_features = jit(lambda inputs, obs, _: jax.vmap(compute_features, (None, 0))(inputs, obs))
