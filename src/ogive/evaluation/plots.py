"""Plots of returns: predicted against realized, and across policies."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ogive.config.risk import Risk
from ogive.distributions.distribution import Distribution
from ogive.evaluation.estimates import Estimate
from ogive.risk.frontier import Frontier

FRONTIER_MEASURES = ("cvar:0.05", "cvar:0.1", "cvar:0.3", "mean")
REFERENCE_STYLE: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}


def plot_calibration(
    predicted: Distribution,
    realized: Distribution,
    pit: Float[np.ndarray, "steps"],
    levels: Float[np.ndarray, "n"],
    coverages: Sequence[Estimate],
) -> Figure:
    figure, (start, ranks, cover) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    plot_initial_returns(predicted, realized, start)
    plot_pit(pit, ranks)
    plot_coverage(levels, coverages, cover)
    return figure


def plot_initial_returns(predicted: Distribution, realized: Distribution, ax: Axes) -> None:
    predicted.plot(ax, label="Predicted")
    realized.plot(ax, label="Realised")
    ax.set(title="From the start", xlabel="Discounted return")
    ax.legend()


def plot_pit(pit: Float[np.ndarray, "steps"], ax: Axes) -> None:
    ax.hist(pit, bins=20, range=(0, 1), density=True)
    ax.axhline(1, **REFERENCE_STYLE)
    ax.set(title="Where returns fell", xlabel="Level in the prediction (PIT)", ylabel="Density")


def plot_coverage(levels: Float[np.ndarray, "n"], coverages: Sequence[Estimate], ax: Axes) -> None:
    low, high = np.array([(each.low, each.high) for each in coverages]).T
    ax.fill_between(levels, low, high, alpha=0.3, linewidth=0)
    ax.plot(levels, coverages)
    ax.plot([0, 1], [0, 1], **REFERENCE_STYLE)
    ax.set(title="Coverage", xlabel="Central interval", ylabel="Share of returns inside")


def plot_policies(returns: dict[str, Distribution], risk: Risk, ax: Axes | None) -> Axes:
    ax = ax or plt.subplots(figsize=(7, 3.8), layout="constrained")[1]
    lines = []
    for z in returns.values():
        lines.append(z.plot(ax).lines[-1])
        for value, marker in ((z.risk(str(risk)), "v"), (z.mean(), "o")):
            ax.plot(value, z.cdf(value), marker, color=lines[-1].get_color())
    keys = [Line2D([], [], color="grey", marker=marker, linestyle="") for marker in "ov"]
    legend = ax.legend([*lines, *keys], [*returns, "mean", str(risk)], loc="upper left")
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name may hold dollar signs
    ax.set_xlabel("Total return of an episode")
    return ax


def plot_fan(
    time: Int[np.ndarray, "steps"],
    predicted: Distribution,
    realized: Float[np.ndarray, "steps"],
    ax: Axes | None,
) -> Axes:
    ax = ax or plt.subplots(figsize=(7, 3.3), layout="constrained")[1]
    for level, alpha in ((0.9, 0.2), (0.5, 0.35)):
        low, high = predicted.quantile([0.5 - level / 2, 0.5 + level / 2]).T
        label = f"{level:.0%} interval"
        ax.fill_between(time, low, high, color="C0", alpha=alpha, linewidth=0, label=label)
    marker = "o" if len(time) < 20 else ""
    ax.plot(time, predicted.quantile(0.5), color="C0", marker=marker, label="Predicted median")
    ax.plot(time, realized, color="C1", marker=marker, label="Realised")
    ax.set(xlabel="Step", ylabel="Discounted return from there")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.legend()
    return ax


def plot_fractions(
    values: Float[np.ndarray, "n"], widths: Float[np.ndarray, "n"], ax: Axes
) -> None:
    """Plot one prediction's quantile function, with a line at each fraction."""
    edges = np.cumsum(np.insert(widths, 0, 0))
    ax.vlines(edges, 0, 1, transform=ax.get_xaxis_transform(), color="C2", linewidth=0.6, alpha=0.6)
    ax.stairs(values, edges, baseline=None, linewidth=2)
    ax.set(title="Fractions at the start", xlabel="Level", ylabel="Discounted return", xlim=(0, 1))
    ax.grid(False)


def plot_fraction_history(
    time: Int[np.ndarray, "steps"], widths: Float[np.ndarray, "steps n"], ax: Axes
) -> None:
    ax.plot(time, np.cumsum(widths, axis=-1)[:, :-1], color="C2", linewidth=0.8)
    ax.set(title="Fractions along the episode", xlabel="Step", ylabel="Level", ylim=(0, 1))
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.grid(False)


def plot_frontier(budgets: Frontier, tail: Risk, ax: Axes | None = None) -> Axes:
    """Plot a point for every budget, and label the best one for each risk measure."""
    ax = ax or plt.subplots(figsize=(5, 3.6), layout="constrained")[1]
    z, labels = Distribution(budgets.returns), defaultdict(list)
    tails, means = z.risk(str(tail)), z.mean()
    for measure in dict.fromkeys([str(tail), *FRONTIER_MEASURES]):
        labels[budgets.select_best_index(Risk.parse(measure))].append(measure)
    ax.plot(tails, means, ".-", color="grey", alpha=0.4)
    for row, names in labels.items():
        ax.plot(tails[row], means[row], "o", label=f"Best for {', '.join(names)}")
    ax.legend()
    ax.set(title="Mean against tail, as the agent expects", xlabel=str(tail), ylabel="Mean")
    return ax
