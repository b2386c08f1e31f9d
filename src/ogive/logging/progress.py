"""Progress display: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from time import monotonic
from typing import TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

SECONDS_BETWEEN_FRAMES = 0.25
SECONDS_BETWEEN_LINES = 5.0

Draw = Callable[[list[RenderableType]], None]


class ProgressDisplay:
    """Draws a bar with `draw`. If that is None, prints lines if `plain`, and otherwise nothing."""

    def __init__(self, label: str, start: int, stop: int, draw: Draw | None, plain: bool) -> None:
        self._label = "".join(char if char.isprintable() else " " for char in label)
        self._steps, self._stop, self._draw, self._plain = start, stop, draw, plain
        self._metrics: dict[str, float] = {}
        self._displayed_at, self._pending_line = -math.inf, ""

    def advance(self, steps: int) -> None:
        self._steps += steps
        if self._draw and monotonic() - self._displayed_at >= SECONDS_BETWEEN_FRAMES:
            self.render()

    def set_stop_step(self, stop: int) -> None:
        self._stop = stop

    def update_metrics(self, metrics: dict[str, float]) -> None:
        """Update the displayed `metrics`. A metric that is absent keeps its last value."""
        self._metrics |= metrics
        self._steps = int(metrics["time/total_timesteps"])
        self._pending_line = f"{self._label}  {self._format_status()}"
        interval = SECONDS_BETWEEN_FRAMES if self._draw else SECONDS_BETWEEN_LINES
        if monotonic() - self._displayed_at >= interval or "eval/mean_reward" in metrics:
            self.render()

    def render(self) -> None:
        if self._draw:
            bar = Table.grid(padding=(0, 1))
            bar.add_row(Text(self._label), ProgressBar(self._stop, self._steps, width=40))
            self._draw([bar, Text(self._format_status())])  # two rows, to fit in 80 columns
        elif self._plain and self._pending_line:
            print_line(self._pending_line)
        self._displayed_at, self._pending_line = monotonic(), ""

    def _format_status(self) -> str:
        parts = [f"{self._steps:,}/{self._stop:,}"]
        for name, key in (("return", "rollout/ep_rew_mean"), ("eval", "eval/mean_reward")):
            if key in self._metrics:
                parts.append(f"{name} {self._metrics[key]:.5g}")
        if (speed := self._metrics.get("time/fps", 0)) > 0:
            parts.append(f"{speed:,.0f} steps/s" if speed >= 10 else f"{speed:.2g} steps/s")
            if self._steps < self._stop:
                remaining_time = timedelta(seconds=math.ceil((self._stop - self._steps) / speed))
                parts.append(f"{remaining_time} left")
        return "  ".join(parts)


@contextmanager
def show_progress(label: str, start: int, stop: int, *, plain: bool) -> Iterator[ProgressDisplay]:
    """Display the progress of a run from step `start` to `stop`."""
    with open_live_display() as draw:
        display = ProgressDisplay(label, start, stop, draw, plain)
        display.advance(0)
        try:
            yield display
        finally:
            display.render()


def print_line(line: str, file: TextIO | None = None) -> None:
    """Print `line`, ignoring errors from a disconnected terminal or a closed pipe."""
    with suppress(OSError):
        print(line, file=file, flush=True)


@contextmanager
def open_live_display() -> Iterator[Draw | None]:
    """Yield a function that redraws rows in place, or None without a terminal or a notebook."""
    console = Console(stderr=True, markup=False)
    if console.is_jupyter:
        # Rich's own live display needs ipywidgets there.
        output = import_module("IPython.display").display(Text(), display_id=True)
        yield lambda rows: output.update(_stack_rows(rows))
    elif console.file.isatty() and console.is_interactive:
        # Printed output goes above the bar, unless stdout is redirected to a file or a pipe.
        live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())

        def draw(rows: list[RenderableType]) -> None:
            with suppress(OSError):
                live.update(_stack_rows(rows), refresh=True)

        live.start()
        try:
            yield draw
        finally:
            with suppress(OSError):
                live.stop()
    else:
        yield None


def _stack_rows(rows: list[RenderableType]) -> Table:
    """Stack `rows` in a table, which a notebook can display, unlike Rich's `Group`."""
    frame = Table.grid()
    for row in rows:
        frame.add_row(row)
    return frame
