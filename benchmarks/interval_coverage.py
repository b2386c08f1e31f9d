"""How often the 95% confidence intervals hold the true value, by simulation.

python benchmarks/interval_coverage.py [TRIALS] [SEED]
"""

import sys

import numpy as np
from scipy import stats

from ogive.distributions.distribution import Distribution
from ogive.evaluation.estimates import estimate_with_interval

QUANTILE_FUNCTIONS = {
    "normal": stats.norm.ppf,
    "exponential loss": lambda level: np.log(level),
    "lognormal loss": lambda level: -stats.lognorm.isf(level, 1),
    "5% chance of -20": lambda level: np.where(
        level < 0.05, stats.norm.ppf(level / 0.05) - 20, stats.norm.ppf((level - 0.05) / 0.95)
    ),
}
CASES = [("mean", 3), ("mean", 10), ("mean", 87), ("cvar:0.1", 17), ("cvar:0.1", 87)]


def print_coverage(trial_count: int = 1000, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    print(f"{'':18}", *(f"{f'{measure}, n={count}':>22}" for measure, count in CASES))
    for name, quantile in QUANTILE_FUNCTIONS.items():
        population = Distribution(quantile((np.arange(10**6) + 0.5) / 10**6))
        cells = []
        for measure, count in CASES:
            samples = rng.choice(population.values, (trial_count, count))
            results = [
                estimate_with_interval(lambda z, spec=measure: z.risk(spec), row) for row in samples
            ]
            low, high = np.array([(each.low, each.high) for each in results]).T
            expected = population.risk(measure)
            coverage = np.mean((low <= expected) & (expected <= high))
            cells.append(f"{coverage:.1%} (width {np.median(high - low):.3g})".rjust(22))
        print(f"{name:18}", *cells, flush=True)


if __name__ == "__main__":
    print_coverage(*map(int, sys.argv[1:]))
