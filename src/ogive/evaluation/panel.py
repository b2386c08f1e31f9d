"""The charts beside a video's frames, with axis limits fixed over the whole episode."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ogive.distributions.distribution import Distribution

WIDTH, HEIGHT = 400, 400
BINS = 41
AXIS_LEVELS = np.array([0.005, 0.995])
"""The quantile levels that the axis spans at every step. Outer bins absorb the tails."""


class Panel:
    """Top: the current prediction. Bottom: its mean and 90% interval up to the current step."""

    def __init__(self, times: Sequence[int], predictions: Sequence[Distribution]) -> None:
        self._times, self._predictions = times, predictions
        ends = np.array([z.quantile(AXIS_LEVELS) for z in predictions])
        self._means = np.array([z.mean() for z in predictions])
        low, high = min(ends.min(), self._means.min()), max(ends.max(), self._means.max())
        margin = 0.04 * (high - low) or max(abs(high) / 10, 0.1)
        centers, width = np.linspace(low - margin, high + margin, BINS, retstep=True)
        edges = np.append(centers - width / 2, centers[-1] + width / 2)
        self._masses = np.array([bin_atoms(z, centers) for z in predictions])
        self._has_spread = len(predictions[0].values) > 1

        figure = Figure((WIDTH / 100, HEIGHT / 100), dpi=100)
        self._canvas = FigureCanvasAgg(figure)
        self._histogram = top = figure.add_axes((0.18, 0.52, 0.78, 0.33))
        bottom = figure.add_axes((0.18, 0.11, 0.78, 0.27))
        top.set(xlim=edges[[0, -1]], ylim=(0, 1.05 * self._masses.max()))
        top.set_xlabel("Predicted discounted return", size=9)
        top.set_ylabel("Probability", size=9)
        top.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        bottom.set(xlim=(0, max(times[-1], 1)), ylim=edges[[0, -1]])
        bottom.set_xlabel("Step", size=9)
        bottom.set_ylabel("Mean, 90% range" if self._has_spread else "Mean", size=9)
        top.xaxis.set_major_locator(MaxNLocator(5))
        bottom.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        for ax in (top, bottom):
            ax.tick_params(labelsize=8)
            ax.spines[["top", "right"]].set_visible(False)
        tails = np.array([z.quantile(np.array([0.05, 0.95])) for z in predictions])
        bottom.fill_between(times, tails[:, 0], tails[:, 1], color="C0", alpha=0.35, linewidth=0)
        bottom.plot(times, self._means, color="C1", linewidth=1.2)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(figure.bbox)

        # Only these are drawn again for each frame.
        self._bars = top.stairs(self._masses[0], edges, fill=True, color="C0")
        self._mean = top.axvline(0, color="C1", linewidth=1.5)
        cover = Rectangle((0, edges[0]), 2 * times[-1] + 1, np.ptp(edges), lw=0, fc="w")
        self._future = bottom.add_artist(cover)
        cover.set_clip_on(False)
        self._title = figure.text(0.18, 0.935, "", size=11)
        self._numbers = figure.text(0.18, 0.88, "", size=9, color="dimgrey")
        self._spines = [bottom.spines["left"], bottom.spines["bottom"]]

    def draw_frame(self, index: int, score: float) -> UInt8[np.ndarray, "height width 3"]:
        z, time, mean = self._predictions[index], self._times[index], self._means[index]
        self._bars.set_data(self._masses[index])
        self._mean.set_xdata([mean, mean])
        self._future.set(x=time)
        self._title.set_text(f"Step {time:,}    Score {score:.4g}")
        tails = f"    5% {z.quantile(0.05):.4g}    95% {z.quantile(0.95):.4g}"
        self._numbers.set_text(f"Mean {mean:.4g}{tails if self._has_spread else ''}")
        self._canvas.restore_region(self._background)
        animated = [self._bars, self._mean, self._future, self._title, self._numbers]
        for artist in animated + self._spines:
            self._histogram.draw_artist(artist)
        return np.array(self._canvas.buffer_rgba())[..., :3]


def bin_atoms(z: Distribution, centers: Float[np.ndarray, "bins"]) -> Float[np.ndarray, "bins"]:
    """Split each atom's mass between the two nearest bins, so that the bars move smoothly."""
    indices = np.interp(z.values, centers, np.arange(len(centers)))
    return z.weights @ np.maximum(1 - np.abs(indices[:, None] - np.arange(len(centers))), 0)
