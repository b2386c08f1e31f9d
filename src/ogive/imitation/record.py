"""What a checkpoint stores of a run with a baseline. It holds no code, only the clone's weights."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ogive.config.risk import Risk
from ogive.evaluation.comparison import Comparison
from ogive.evaluation.evaluate import Evaluation

CLONE, MIDDLE, PREVIOUS, LATEST = "clone", "middle", "previous", "latest"
"""The snapshots that may be deployed. `PREVIOUS` ended an earlier `learn` call."""


@dataclass
class BaselineRecord:
    """Contains only plain values and arrays, so that a checkpoint stores them as they are."""

    cloned_at: int | None = None
    """The step count at which cloning ended. None until then."""
    warm_until: int = 0
    anchored_until: int = 0
    """The step counts until which only the critic learns, and until which the clone attracts."""
    snapshots: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The arrays of the candidates for deployment, by name."""
    deployed: str | None = None
    """The snapshot that the agent acts by. None while it learns."""
    test_seed: int = 0
    is_paired: bool = True
    evaluations: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of the `baseline`'s and the `agent`'s `Evaluation`, on the test episodes."""

    def set_evaluation(self, name: str, evaluation: Evaluation) -> None:
        self.evaluations = self.evaluations | {name: asdict(evaluation)}

    def make_comparison(self, measure: Risk) -> Comparison | None:
        """Return the comparison by `measure`, or None unless both policies were evaluated."""
        if self.evaluations.keys() != {"baseline", "agent"}:
            return None
        results = {name: Evaluation(**self.evaluations[name]) for name in ("baseline", "agent")}
        return Comparison(
            results, Risk.parse("cvar:0.1") if measure.is_mean else measure, self.is_paired
        )

    def describe(self, measure: Risk) -> str:
        """Return how the agent compares with the baseline by `measure`, or "" if unknown."""
        if (comparison := self.make_comparison(measure)) is None:
            return ""
        gain = comparison.difference("agent", "baseline", str(measure))
        agent, baseline = (comparison[name].risk(str(measure)) for name in ("agent", "baseline"))
        verdict = "does not clearly differ from"
        # A deterministic simulator has one distinct episode, and so no interval.
        if gain.low > 0 or gain.high < 0 or (gain != 0 and not gain.has_interval):
            verdict = "is better than" if gain > 0 else "is WORSE than"
        note = " No snapshot beat its clone of the baseline, so it acts as that clone."
        return (
            f"The agent {verdict} the baseline: its {measure} is {float(agent):.5g} against "
            f"{float(baseline):.5g}, a difference of {gain!r} on {comparison.distinct_episodes:,} "
            f"distinct held-out episodes.{note * (self.deployed == CLONE)}"
        )
