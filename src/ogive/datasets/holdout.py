"""Episodes that are held out of offline training, so that off-policy evaluation is unbiased."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, UInt64

from ogive.core.errors import OgiveError
from ogive.datasets.hashing import count_occurrences
from ogive.datasets.logs import Logs

MIN_EVALUATION_EPISODES = 10
OUTLIER_QUANTILE = 0.02

EpisodeMask = Bool[np.ndarray, "episodes"]
Hashes = UInt64[np.ndarray, "episodes"]
Datasets = Mapping[str, Mapping[str, np.ndarray]]
"""For each dataset that an agent was trained on, its episodes' `hashes` and `is_held_out`."""


def split_holdout(logs: Logs, fraction: float) -> tuple[EpisodeMask, EpisodeMask]:
    """Return which episodes are for training, and which are held out for evaluation.

    Outlying returns are split as their own strata, so that both sets have their share of rare
    losses. Where a stratum does not divide evenly, its odd episode is always trained on, and is
    also evaluated with the probability that keeps evaluation unbiased. If `fraction` is fewer than
    `MIN_EVALUATION_EPISODES` episodes, none is held out.
    """
    is_trained, is_held_out = np.ones(logs.episodes, bool), np.zeros(logs.episodes, bool)
    if fraction * logs.episodes < MIN_EVALUATION_EPISODES:
        return is_trained, is_held_out
    returns = logs.returns
    low, high = np.quantile(returns, [OUTLIER_QUANTILE, 1 - OUTLIER_QUANTILE])
    strata = 1 + (returns > 2 * high - low).astype(int) - (returns < 2 * low - high)
    rng = np.random.default_rng(logs.episode_hashes.sum())
    order = rng.permutation(np.argsort(logs.episode_hashes))
    for stratum in (0, 2):
        members = order[strata[order] == stratum]
        is_trained[members[: int(fraction * len(members))]] = False
        is_held_out[members[: int(fraction * len(members) + rng.random())]] = True
    count = round(fraction * logs.episodes) - is_held_out.sum()
    ordinary = order[strata[order] == 1][:count]
    is_trained[ordinary], is_held_out[ordinary] = False, True
    return is_trained, is_held_out


def record_split(logs: Logs, fraction: float) -> dict[str, dict[str, np.ndarray]]:
    """Return the entry of `Datasets` for an agent that is trained on `logs`."""
    record = {"hashes": logs.episode_hashes, "is_held_out": split_holdout(logs, fraction)[1]}
    return {f"{logs.episode_hashes.sum():x} {fraction:g}": record}


def select_unseen_episodes(logs: Logs, datasets: Datasets) -> Logs:
    """Return `logs` without the episodes that an agent with these `datasets` was fitted to."""
    hashes, is_unseen = logs.episode_hashes, np.ones(logs.episodes, bool)
    occurrence = count_occurrences(hashes)
    for dataset in datasets.values():
        fitted = np.sort(dataset["hashes"][~dataset["is_held_out"]])
        held_out = np.sort(dataset["hashes"][dataset["is_held_out"]])
        is_holdout = np.array_equal(np.sort(hashes), held_out)
        if _has_overlap(hashes, dataset["hashes"]) and not is_holdout:
            fitted_counts = fitted.searchsorted(hashes, "right") - fitted.searchsorted(hashes)
            is_unseen &= occurrence >= fitted_counts
    if is_unseen.sum() < MIN_EVALUATION_EPISODES:
        raise OgiveError(
            f"This agent was trained on {np.sum(~is_unseen):,} of these {logs.episodes:,} "
            f"episodes, which would bias its forecast upwards, and {MIN_EVALUATION_EPISODES} "
            "others are needed. Give new episodes, or train with a larger holdout_fraction."
        )
    return logs if is_unseen.all() else logs.select_episodes(is_unseen)


def _has_overlap(hashes: Hashes, known: Hashes) -> bool:
    """Return whether two datasets share episodes, beyond those that are equal by chance.

    They do if one is the other, or begins or ends with it. Otherwise the episodes that occur once
    in `known` must recur more often than the Good-Turing estimate for independent data.
    """
    size = min(len(hashes), len(known))
    for part in (slice(size), slice(-size, None)):
        same_order = np.array_equal(hashes[part], known[part])
        if same_order or np.array_equal(np.sort(hashes), np.sort(known)):
            return True
    values, counts = np.unique(known, return_counts=True)
    expected = 2 * np.sum(counts == 2) * len(hashes) / len(known)
    return np.isin(hashes, values[counts == 1]).sum() > 2 * expected + 4 * (expected + 1) ** 0.5
