"""SVG charts. They contain no user text: the HTML page renders and escapes the legends."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, MaxNLocator

from ogive.distributions.distribution import Distribution
from ogive.evaluation import plots
from ogive.experiments.reports import statistics
from ogive.experiments.reports.baselines import BaselineComparison
from ogive.experiments.reports.calibration import CalibratedRun
from ogive.experiments.reports.comparisons import GroupComparison
from ogive.experiments.reports.groups import Group, TaskResults
from ogive.experiments.reports.log import Curve

MAX_LINES = 10
MAX_POINTS = 100
MAX_FAN_POINTS = 250
CI_LEVELS = np.linspace(0, 1, 11)
COLORS = (
    *("#3b7dd8", "#e8862d", "#2fa36b", "#d6504f", "#9568cf"),
    *("#1fa6b8", "#d765a8", "#a6832e", "#7d8896", "#8fae2a"),
)
DASHES = ((), (4, 1.5), (6, 1.5, 1.5, 1.5), (9, 2))
DOTTED = (1, 1.6)
FOREGROUND_COLOR = "#768090"
"""Legible on both light and dark backgrounds."""

_STYLE: dict[str, Any] = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.formatter.useoffset": False,
    "font.size": 9.5,
    "grid.alpha": 0.15,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.hashsalt": "ogive",
    **dict.fromkeys(("text.color", "xtick.color", "ytick.color", "grid.color"), FOREGROUND_COLOR),
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor"), FOREGROUND_COLOR),
}

XAxis = Literal["steps", "seconds"]


class Chart(NamedTuple):
    title: str
    uri: str


class LineStyle(NamedTuple):
    color: str
    dashes: tuple[float, ...]


def assign_line_styles(groups: Sequence[Group], rules: Sequence[str] = ()) -> dict[str, LineStyle]:
    """Map names and labels to line styles. Unfinished runs get their agent's color, dotted."""
    names = [*sorted({g.names[0] for g in groups}), *(name for g in groups for name in g.names)]
    styles = (LineStyle(color, dashes) for dashes in cycle(DASHES) for color in COLORS)
    lines = dict(zip(dict.fromkeys([*names, *rules]), styles, strict=False))
    unfinished = (group for group in groups if not group.finished)
    return lines | {g.label: lines[g.names[0]]._replace(dashes=DOTTED) for g in unfinished}


def render_chart(draw: Callable[..., object], *data: Any, wide: bool = False) -> Chart:
    """Render `draw(*data, ax)` reproducibly, without pyplot or the user's matplotlibrc."""
    with matplotlib.style.context(["default", _STYLE]):
        figure, svg = Figure((4.8, 3.1) if wide else (3.8, 2.8), layout="constrained"), io.BytesIO()
        draw(*data, ax := figure.subplots())
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return Chart(ax.get_title("left"), uri)


def plot_learning_curves(
    task: TaskResults, x_axis: XAxis, lines: Mapping[str, LineStyle], ax: Axes
) -> None:
    """Plot the learning curves of `task`. Each unfinished run has its own line."""
    groups, unit, unit_size = task.groups[:MAX_LINES], "Steps", 1
    if x_axis == "seconds":
        max_seconds = max(curve.seconds[-1] for group in groups for curve in group.curves)
        units = (item for item in (("Hours", 3600), ("Minutes", 60)) if max_seconds > 3 * item[1])
        unit, unit_size = next(units, ("Seconds", 1))
    else:
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    for group in reversed(groups):
        for curves in [group.curves] if group.finished else [[item] for item in group.curves]:
            grid, band = aggregate_curves(curves, x_axis)
            _plot_band(ax, grid / unit_size, band, lines[group.label])
    # Clip the y-axis: a confidence band of two seeds can be far taller than their curves.
    values = np.concatenate([curve.values for group in groups for curve in group.curves])
    if margin := 0.15 * np.ptp(values):
        ax.set_ylim(np.clip(ax.get_ylim(), values.min() - margin, values.max() + margin))
    ax.set(title="By steps" if x_axis == "steps" else "By time", xlabel=unit)
    ax.set(ylabel=f"{task.source.capitalize()} return", xlim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))


def aggregate_curves(
    curves: Sequence[Curve], x_axis: XAxis
) -> tuple[Float[np.ndarray, "points"], Float[np.ndarray, "3 points"]]:
    """Return a grid and IQM band, from when every run has a score. Ended runs keep their last."""
    times = [getattr(curve, x_axis) for curve in curves]
    grid = np.unique(np.concatenate(times))
    grid = grid[grid >= max(x[0] for x in times)]
    if len(grid) > MAX_POINTS:
        grid = np.linspace(grid[0], grid[-1], MAX_POINTS)
    scores = [np.interp(grid, x, curve.values) for x, curve in zip(times, curves, strict=True)]
    return grid, statistics.bootstrap_interval(statistics.iqm, [np.stack(scores, axis=-1)])


def plot_profiles(comparison: GroupComparison, lines: Mapping[str, LineStyle], ax: Axes) -> None:
    top_scores = list(comparison.scores.items())[:MAX_LINES]
    levels = np.unique(np.concatenate([array for _, scores in top_scores for array in scores]))
    margin = 0.04 * (np.ptp(levels) or abs(levels[0]) or 1)
    if len(levels) > MAX_POINTS:
        levels = np.quantile(levels, np.linspace(0, 1, MAX_POINTS))
    levels = np.array([levels[0] - margin, *levels, levels[-1] + margin])
    for name, scores in reversed(top_scores):
        band = statistics.bootstrap_interval(
            lambda resampled: statistics.compute_profile(resampled, levels), scores
        )
        _plot_band(ax, levels, band.clip(0, 1), lines[name], stepped=True)
    label = "Return" if comparison.scale == "raw" else f"{comparison.scale.capitalize()} score"
    ax.set(title="Performance profile", xlabel=label, ylabel="Share of runs above it")
    if comparison.scale == "human-normalised" and levels[-1] > 10:
        # A few games reach hundreds of times the human score.
        ax.set_xscale("symlog", linthresh=1)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set_xlim(min(levels[1], 0), levels[-1])


def plot_baselines(
    comparison: BaselineComparison, lines: Mapping[str, LineStyle], ax: Axes
) -> None:
    for name, result in reversed(list(comparison.table.items())):
        color, dashes = lines[name]
        ax.ecdf(result.returns, color=color, ls=(0, dashes) if dashes else "-", lw=1.8)
    ax.set(title="Returns", xlabel="Return", ylabel="Share of episodes at or below it")


def render_calibration(run: CalibratedRun) -> Iterator[Chart]:
    result, predictions = run.check, run.predictions
    starts = predictions.select_rows(predictions.time == 0)
    pooled = Distribution(starts.values.ravel(), starts.weights.ravel())
    predicted = Distribution(pooled.quantile((np.arange(MAX_FAN_POINTS) + 0.5) / MAX_FAN_POINTS))
    yield render_chart(plots.plot_initial_returns, predicted, Distribution(starts.realised))
    yield render_chart(
        plots.plot_coverage, CI_LEVELS, [result.coverage(level) for level in CI_LEVELS]
    )
    yield render_chart(plots.plot_pit, result.pit)

    median = np.argsort(starts.realised, kind="stable")[result.episodes // 2]
    steps = np.flatnonzero(predictions.episode == median)
    episode = predictions.select_rows(steps[:: math.ceil(len(steps) / MAX_FAN_POINTS)])

    def plot_fan(ax: Axes) -> None:
        z = Distribution(episode.values, episode.weights)
        plots.plot_fan(episode.time, z, episode.realised, ax).set(title="Along the median episode")

    if len(steps) > 1:
        yield render_chart(plot_fan)
    if run.fractions:
        fqf = run.fractions.select_rows(
            slice(0, None, math.ceil(len(run.fractions.time) / MAX_FAN_POINTS))
        )
        yield render_chart(plots.plot_fractions, fqf.values[0], fqf.weights[0])
        if len(fqf.time) > 1:
            yield render_chart(plots.plot_fraction_history, fqf.time, fqf.weights)


def _plot_band(
    ax: Axes,
    x: Float[np.ndarray, "points"],
    band: Float[np.ndarray, "3 points"],
    line: LineStyle,
    *,
    stepped: bool = False,
) -> None:
    value, low, high = band
    if len(x) == 1:
        ax.vlines(x, low, high, color=line.color, alpha=0.3, linewidth=5)
    step, drawstyle = ("post", "steps-post") if stepped else (None, "default")
    ax.fill_between(x, low, high, color=line.color, alpha=0.16, linewidth=0, step=step)  # type: ignore[arg-type]
    dashes, marker = (0, line.dashes) if line.dashes else "-", "o" * (len(x) == 1)
    ax.plot(x, value, color=line.color, ls=dashes, lw=1.8, drawstyle=drawstyle, marker=marker)
