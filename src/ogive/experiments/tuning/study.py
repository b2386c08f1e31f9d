"""The results of a hyperparameter search."""

import math
import warnings
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from scipy.special import stdtrit

from ogive.core import notebook
from ogive.evaluation.estimates import Estimate
from ogive.experiments.tuning.search import Search

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Ogive study</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>body {{font: 15px system-ui; margin: 2em}} td, th {{padding: .2em .8em; text-align: left}}</style>
<h1>Ogive study</h1>{}
<h2>Each setting's trials</h2>{}
<h2>Every trial</h2>{}
</html>
"""  # noqa: E501


class Study:
    """The best settings of a hyperparameter search, and all of its trials.

    Attributes:
        best: Settings for `Agent`: the best trial's, merged with those passed to `tune`.
        score: The best trial's score by the agent's `risk`, with a 95% confidence interval. It
            comes from training runs and episodes that were not used for selection.
        default_score: The same score for the initial settings.
        trials: Each trial's number, state, last score and settings.
        importances: The hyperparameter importance of each setting. They sum to 1.
    """

    def __init__(self, search: Search, winner: int, fixed_settings: dict[str, Any]) -> None:
        trials, self._winner = search.get_trials("search"), winner
        self._defaults = {name: search.defaults[name] for name in search.space.plain}
        self._tuned = next(trial.settings for trial in trials if trial.number == winner)
        self.best: dict[str, Any] = fixed_settings | self._tuned
        self.score, self.default_score = (
            _estimate_mean(search.get_scores("report", n)) for n in (winner, 0)
        )
        self.trials: list[dict[str, Any]] = [
            {
                "number": trial.number,
                "state": trial.state,
                "score": trial.scores[-1] if trial.scores else None,
            }
            | self._defaults
            | trial.settings
            | {"seconds": trial.seconds, "error": trial.error}
            for trial in trials
        ]
        self.importances: dict[str, float] = {}
        # Optuna raises if there are too few trials.
        with suppress(ValueError, RuntimeError), warnings.catch_warnings(action="ignore"):
            anova, names = PedAnovaImportanceEvaluator(target_quantile=0.3), list(self._defaults)
            self.importances = get_param_importances(
                search.build_study(), evaluator=anova, params=names
            )

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each trial."""
        return notebook.make_data_frame(self.trials)

    def plot(self, setting: str = "number", ax: "Axes | None" = None) -> "Axes":
        """Plot each trial's last score against `setting` (default: trial number) on `ax`."""
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(figsize=(5, 3.3), layout="constrained")[1]
        scored = [trial for trial in self.trials if trial["score"] is not None]
        values = [trial[setting] for trial in scored]
        is_numeric = all(isinstance(value, int | float) for value in values)
        for state, marker in (("complete", "o"), ("pruned", "x")):
            matching = [trial for trial in scored if trial["state"] == state]
            x_values = [trial[setting] if is_numeric else str(trial[setting]) for trial in matching]
            ax.plot(x_values, [trial["score"] for trial in matching], marker, label=state)
        is_log_scale = is_numeric and 0 < 20 * min(values) <= max(values)
        ax.set(xlabel=setting, ylabel="Score", **{"xscale": "log"} if is_log_scale else {})
        ax.legend()
        return ax

    def page(self) -> str:
        """Return a self-contained HTML page of the study."""
        plots = (notebook.render_plot(partial(self.plot, name)) for name in self._defaults)
        rows = {trial["number"]: dict(list(trial.items())[1:]) for trial in self.trials}
        return TEMPLATE.format(
            self._repr_html_(), "".join(plots), notebook.render_table("Trial", rows)
        )

    def __repr__(self) -> str:
        lines = [f"  {name}: {notebook.format_cell(value)}" for name, value in self._tuned.items()]
        return "\n".join([self._format_summary(), *lines])

    def _repr_html_(self) -> str:
        rows = {
            name: {
                "Start": initial,
                "Winner": self._tuned.get(name, initial),
                "Importance": self.importances.get(name),
            }
            for name, initial in self._defaults.items()
        }
        curve = notebook.render_plot(lambda ax: self.plot(ax=ax))
        summary = notebook.render_paragraph(self._format_summary())
        return summary + notebook.render_table("Setting", rows) + curve

    def _format_summary(self) -> str:
        if not self._winner:
            return (
                f"None of {len(self.trials)} trials clearly beat the defaults, which score "
                f"{self.score!r} on fresh seeds."
            )
        return (
            f"Trial {self._winner} of {len(self.trials)} won. On fresh seeds it scores "
            f"{self.score!r}, and the defaults {self.default_score!r}."
        )


def _estimate_mean(scores: list[float]) -> Estimate:
    """Return the mean of the finite `scores`, with a Student's t confidence interval."""
    finite = np.array([score for score in scores if math.isfinite(score)])
    if len(finite) < 2:
        return Estimate(finite[0] if len(finite) else math.nan, -math.inf, math.inf)
    half_width = stdtrit(len(finite) - 1, 0.975) * finite.std(ddof=1) / len(finite) ** 0.5
    return Estimate(finite.mean(), finite.mean() - half_width, finite.mean() + half_width)
