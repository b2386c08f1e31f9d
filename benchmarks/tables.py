"""Rewrite the tables and curves of `docs/results.md` from `benchmarks/results`.

    python benchmarks/tables.py

Between `<!-- scores: NAME ... -->` and `<!-- end -->` goes a table of the sweep files with those
names, and after `curves` a picture of them. A cell says so where some of its runs are missing.
`<!-- differences: NAME ...; dppo - ppo; ... -->` compares pairs of their agents, `minatar`
joins each agent's games in one figure, and `atari` puts IQN's scores beside those of `fqf`.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from record import CURVES, KEY, RESULTS, read_rows
from scipy import stats

from ogive.evaluation.estimates import Estimate
from ogive.experiments.reports.atari import get_baseline_scores
from ogive.experiments.reports.statistics import estimate_improvement, estimate_statistic, iqm
from ogive.experiments.sweeps.file import read_sweep
from ogive.experiments.sweeps.job import Job

DOCS = Path(__file__).parents[1] / "docs"
SWEEPS = Path(__file__).parent / "sweeps"
BLOCK = re.compile(r"(?s)<!-- (\w+): (.*?) -->.*?<!-- end -->")
PUBLISHED = {
    "ALE/Pong-v5": (-1.8, 14.8, 21.0),
    "ALE/Breakout-v5": (31.6, 110.7, 734.0),
    "ALE/Boxing-v5": (44.4, 78.6, 99.8),
    "ALE/Freeway-v5": (27.1, 30.8, 34.0),
    "ALE/Seaquest-v5": (1195.0, 2938.0, 30140.0),
    "ALE/Qbert-v5": (2444.0, 2630.0, 25750.0),
}
"""IQN at 1M steps with two encoders, and at 50M. The page credits their sources."""
MINATAR_DQN = {"Asterix": 17, "Breakout": 10, "Freeway": 50, "Seaquest": 20, "SpaceInvaders": 44}
"""MinAtar's own DQN after 5M steps, as read from the plots of Young and Tian (2019)."""

Grid = dict[str, dict[str, list[Job]]]
"""The runs that were asked for, by agent and then by environment."""


def grid_of(sweeps: str) -> Grid:
    grid: Grid = defaultdict(lambda: defaultdict(list))
    files = (read_sweep(SWEEPS / f"{name}.yaml") for name in sweeps.split())
    for job in (job for file in files for job in file.jobs):
        agent = job.algo if job.variant == "default" else f"{job.algo} {job.variant}"
        grid[agent][job.env].append(job)
    return grid


def recorded(jobs: list[Job], directory: Path = RESULTS) -> list[dict[str, str]]:
    rows = (row for path in directory.glob("*.csv") for row in read_rows(path))
    by_key = {tuple(row[name] for name in KEY): row for row in rows}
    keys = (tuple(str(getattr(job, name)) for name in KEY) for job in jobs)
    return [by_key[key] for key in keys if key in by_key]


def number(value: float) -> str:
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}").replace("-", "−")


def column(jobs: list[Job], name: str = "return") -> Float[np.ndarray, "runs"]:
    """A run without a periodic evaluation has its final score as its best."""
    return np.array([row[name] or row["return"] for row in recorded(jobs)], float)


def table(header: list[str], rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([head, "|---" * len(header) + "|", *body])


def half_width(runs: Float[np.ndarray, "runs"]) -> float:
    """Of the mean's 95% interval, by Student's t."""
    return stats.t.ppf(0.975, len(runs) - 1) * stats.sem(runs)


def with_interval(value: float, low: float, high: float) -> str:
    return f"{number(value)} ({number(low)} to {number(high)})"


def with_hundredths(value: Estimate) -> str:
    return f"{value:.2f} ({value.low:.2f} to {value.high:.2f})"


def task_name(env: str) -> str:
    """Without the module that registers it."""
    return env.rpartition(":")[2]


def score_row(agent: str, env: str, jobs: list[Job]) -> list[str]:
    finals = column(jobs)
    mean, seeds = number(finals.mean()), "; ".join(map(number, finals))
    if len(finals) > 2:
        half = half_width(finals)
        mean = with_interval(finals.mean(), finals.mean() - half, finals.mean() + half)
    if len(finals) < len(jobs):
        seeds += f" ({len(finals)} of {len(jobs)})"
    return [task_name(env), f"`{agent}`", mean, seeds, number(column(jobs, "best_return").mean())]


def scores(sweeps: str) -> str:
    grid = grid_of(sweeps)
    rows = [
        score_row(agent, env, tasks[env])
        for env in next(iter(grid.values()))
        for agent, tasks in grid.items()
        if recorded(tasks[env])
    ]
    return table(["Task", "Agent", "Mean (95% interval)", "Each seed", "Best evaluation"], rows)


def atari_row(env: str, jobs: list[Job]) -> list[str]:
    random, human = get_baseline_scores(env)
    final = column(jobs).mean()
    training = np.array([row["curve"].split()[-1] for row in recorded(jobs, CURVES)], float).mean()
    ours = [number(final), f"{(final - random) / (human - random):.0%}", number(training)]
    return [env, *ours, *map(number, PUBLISHED[env])]


def atari(sweeps: str) -> str:
    rows = [atari_row(env, jobs) for env, jobs in grid_of(sweeps)["fqf"].items() if recorded(jobs)]
    ours = ["Game", "`fqf`", "Human-normalised", "Training return"]
    return table([*ours, "IQN, Nature CNN", "IQN, Impala", "IQN, 50M steps"], rows)


def minatar(sweeps: str) -> str:
    rows = []
    for agent, tasks in grid_of(sweeps).items():
        games = [column(tasks[f"MinAtar/{game}-v1"]) / unit for game, unit in MINATAR_DQN.items()]
        rows.append([f"`{agent}`", with_hundredths(estimate_statistic(iqm, games))])
    return table(["Agent", "IQM (95% interval)"], rows)


def difference(ours: Float[np.ndarray, "n"], theirs: Float[np.ndarray, "m"]) -> str:
    """Of the means, with Welch's interval."""
    interval = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    return with_interval(ours.mean() - theirs.mean(), *interval)


def differences(sweeps: str, *pairs: str) -> str:
    grid, rows = grid_of(sweeps), []
    envs = list(next(iter(grid.values())))
    for agents in (pair.split(" - ") for pair in pairs):
        ours, theirs = ([column(grid[agent][env]) for env in envs] for agent in agents)
        chance = with_hundredths(estimate_improvement(ours, theirs))
        rows.append(["`{}` − `{}`".format(*agents), *map(difference, ours, theirs), chance])
    return table(["Difference", *map(task_name, envs), "Probability of improvement"], rows)


def curves(sweeps: str) -> str:
    grid, path = grid_of(sweeps), f"images/curves-{sweeps.split()[0]}.png"
    envs = [
        env
        for env in next(iter(grid.values()))
        if any(recorded(tasks[env], CURVES) for tasks in grid.values())
    ]
    figure = Figure((2.9 * max(len(envs), 3), 3), layout="constrained")
    lines: dict[str, Any] = {}
    for env, ax in zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True):
        for index, (agent, tasks) in enumerate(grid.items()):
            if rows := recorded(tasks[env], CURVES):
                seeds = np.array([row["curve"].split() for row in rows], float)
                steps = np.linspace(0, tasks[env][0].steps, seeds.shape[1] + 1)[1:]
                (lines[agent],) = ax.plot(steps, seeds.mean(axis=0), color=f"C{index}")
                ax.fill_between(steps, seeds.min(0), seeds.max(0), fc=f"C{index}", alpha=0.15)
        ax.set(title=env, xlabel="Steps", xlim=(0, None))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="Training return")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / path, dpi=80)
    return f"![Training return on {', '.join(envs)}]({path})"


def filled(block: re.Match[str]) -> str:
    kind, arguments = block[1], block[2]
    write = {each.__name__: each for each in (scores, differences, curves, atari, minatar)}[kind]
    return f"<!-- {kind}: {arguments} -->\n\n{write(*arguments.split('; '))}\n\n<!-- end -->"


if __name__ == "__main__":
    matplotlib.style.use("default")
    page = DOCS / "results.md"
    page.write_text(BLOCK.sub(filled, page.read_text("utf-8")), "utf-8")
