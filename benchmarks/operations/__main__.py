"""Agents with default settings against an expert's tuned rule, on eight operations problems.

    python benchmarks/operations table
    python benchmarks/operations run --problems battery --variants dppo baseline --seeds 0 1 2
    python benchmarks/operations rules

`run` adds a row to `results/operations/scores.csv` as each run ends, and `table` prints them.
`rules` tunes the rules again, and computes the optima. Tune defaults on the first four problems,
with seeds from 100.
"""

import argparse
import itertools
import json
import time

import numpy as np
import polars as pl
from agents import VARIANTS, score_policy, train_policy
from optima import GRIDS, compute_battery_bound, simulate_optimum
from problems import PROBLEMS
from rules import RULES_FILE, TEST_SEED, TEST_STEPS, Rule, compute_score, sample_episodes, tune_rule

SCORES_FILE, OPTIMA_FILE = RULES_FILE.with_name("scores.csv"), RULES_FILE.with_name("optima.json")
KEY = ["problem", "variant", "seed"]


def compute_optima() -> dict[str, dict[str, float]]:
    """Return the scores of each problem's rule and, where known, of its optimum or a bound."""
    scores = {}
    for name, problem_class in PROBLEMS.items():
        problem = problem_class()
        noise = sample_episodes(problem, TEST_STEPS, TEST_SEED)
        returns = Rule.load(name).simulate_returns(noise)
        scores[name] = {"rule": compute_score(problem, returns)}
        if name in GRIDS:
            optimal_returns = simulate_optimum(problem, GRIDS[name], noise)
            scores[name]["optimum"] = compute_score(problem, optimal_returns)
        if name == "battery":  # the gap is paired, so a part of the episodes is enough
            bounds = [compute_battery_bound(noise[..., index]) for index in range(500)]
            scores[name]["bound"] = scores[name]["rule"] + np.mean(bounds - returns[:500])
    return scores


def run_variant(name: str, variant_name: str, seed: int) -> None:
    variant, start = VARIANTS[variant_name], time.monotonic()
    policy = train_policy(name, variant, seed)
    minutes = round((time.monotonic() - start) / 60, 1)
    score, rule_score = (float(f"{x:.6g}") for x in score_policy(name, variant, policy))
    row = dict(zip(KEY, (name, variant_name, seed), strict=True)) | {"steps": variant.steps}
    rows = pl.DataFrame([row | {"score": score, "rule_score": rule_score, "minutes": minutes}])
    print(rows.row(0), flush=True)
    rows = pl.concat([pl.read_csv(SCORES_FILE), rows]) if SCORES_FILE.exists() else rows
    rows.unique(KEY, keep="last").sort(KEY).write_csv(SCORES_FILE)


def print_table() -> None:
    """Print each run's gain over the rule on the same episodes, by seed, below 100."""
    optima, rows = json.loads(OPTIMA_FILE.read_text()), pl.read_csv(SCORES_FILE)
    rows = rows.filter(pl.col("seed") < 100)
    variants = [name for name in VARIANTS if name in rows["variant"]]

    def format_gain(score: float, rule_score: float) -> str:
        return f"{(score - rule_score) / abs(rule_score):+.1%}"

    print("| Problem | Rule | Optimum |", " | ".join(f"`{name}`" for name in variants), "|")
    print("|---" * (3 + len(variants)) + "|")
    for name, known in optima.items():
        best = known.get("optimum") or known.get("bound")
        cells = [name, f"{known['rule']:.5g}", format_gain(best, known["rule"]) if best else ""]
        cells[-1] = "at most " * ("bound" in known) + cells[-1]
        for variant in variants:
            runs = rows.filter(problem=name, variant=variant).select("score", "rule_score")
            cells.append(", ".join(itertools.starmap(format_gain, runs.rows())))
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["table", "run", "rules"])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["dppo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    if arguments.command == "rules":
        rules = {name: tune_rule(problem_class()) for name, problem_class in PROBLEMS.items()}
        RULES_FILE.write_text(json.dumps(rules) + "\n")
        OPTIMA_FILE.write_text(json.dumps(compute_optima(), indent=1) + "\n")
    if arguments.command == "run":
        for run in itertools.product(arguments.problems, arguments.variants, arguments.seeds):
            run_variant(*run)
    print_table()


if __name__ == "__main__":
    main()
