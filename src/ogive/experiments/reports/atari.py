"""Random and human baseline scores on 57 Atari games, from DeepMind's dqn_zoo."""

import csv
import re
from functools import cache
from importlib.resources import files

_ENV_ID_PATTERN = re.compile(r"(?:ale_py:)?(?:ALE/(\w+)-v5|(\w+?)(?:NoFrameskip)?-v[04])")


def get_baseline_scores(env: str | None) -> tuple[float, float] | None:
    match = _ENV_ID_PATTERN.fullmatch(env or "")
    return _read_baseline_scores().get(match[1] or match[2]) if match else None


@cache
def _read_baseline_scores() -> dict[str, tuple[float, float]]:
    rows = csv.DictReader(
        (files("ogive.experiments.reports") / "atari.csv").read_text().splitlines()
    )
    return {
        row["game"].title().replace("_", ""): (float(row["random"]), float(row["human"]))
        for row in rows
    }
