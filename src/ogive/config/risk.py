"""Parsing of risk measure specifications, such as `cvar:0.1`."""

import math
from dataclasses import dataclass

from ogive.config.values import MAX_EPISODES
from ogive.core.errors import OgiveError, format_suggestion

MIN_TAIL_EPISODES = 10

RISK_FORMATS = {
    "mean": "mean",
    "cvar": "cvar:α, with 0 < α ≤ 1",
    "wang": "wang:η",
    "cpw": "cpw:η, with 0.28 ≤ η ≤ 100",
    "pow": "pow:η",
    "mean-cvar": "mean-cvar:α:w, with 0 < α ≤ 1 and 0 ≤ w ≤ 1",
    "mean-std": "mean-std:c",
}


@dataclass(frozen=True)
class Risk:
    """A parsed risk measure, such as `cvar:0.1`."""

    name: str = "mean"
    parameters: tuple[float, ...] = ()

    @staticmethod
    def parse(spec: str) -> "Risk":
        name, *arguments = (word.strip() for word in str(spec).lower().split(":"))
        if name not in RISK_FORMATS:
            raise OgiveError(
                f"Unknown risk measure {spec!r:.80}.{format_suggestion(name, RISK_FORMATS)} "
                f"The measures are {'; '.join(RISK_FORMATS.values())}."
            )
        format_error = OgiveError(
            f"The risk measure {spec!r:.80} should be written {RISK_FORMATS[name]}."
        )
        try:
            risk = Risk(name, tuple(map(float, arguments)))
        except ValueError:
            raise format_error from None
        if len(arguments) != RISK_FORMATS[name].count(":") or not risk._has_valid_parameters():
            raise format_error
        return risk

    @property
    def is_mean(self) -> bool:
        return self.name == "mean"

    @property
    def cvar_parameters(self) -> tuple[float, float] | None:
        """The level α and the weight w of a measure that is (1 - w) · mean + w · CVaR(α)."""
        if self.name not in ("cvar", "mean-cvar"):
            return None
        alpha, weight, *_ = *self.parameters, 1.0
        return alpha, weight

    @property
    def tail_fraction(self) -> float:
        """The fraction of outcomes that determine the measure, or 0.1 if it has no level α."""
        return 1.0 if self.is_mean else self.cvar_parameters[0] if self.cvar_parameters else 0.1

    @property
    def min_episode_count(self) -> int:
        """The episode count that puts `MIN_TAIL_EPISODES` episodes in the measure's tail."""
        return min(math.ceil(MIN_TAIL_EPISODES / self.tail_fraction - 1e-9), MAX_EPISODES)

    def __str__(self) -> str:
        return ":".join([self.name, *(repr(each).removesuffix(".0") for each in self.parameters)])

    def _has_valid_parameters(self) -> bool:
        if self.cvar_parameters:
            return 0 < self.cvar_parameters[0] <= 1 and 0 <= self.cvar_parameters[1] <= 1
        if self.name == "cpw":
            return 0.28 <= self.parameters[0] <= 100
        return all(map(math.isfinite, self.parameters))
