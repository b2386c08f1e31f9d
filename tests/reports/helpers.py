"""Run directories with given scores, written by the real logger without any training."""

import csv
import json
from pathlib import Path

from ogive.checkpoints.file import write_checkpoint
from ogive.config.files import format_settings_yaml
from ogive.config.resolve import resolve_settings
from ogive.experiments.reports.agent_selection import RolloutOptions
from ogive.experiments.reports.logged_runs import find_runs
from ogive.experiments.reports.report import build_report
from ogive.logging.csv_logs import EVALUATION_COLUMNS, CsvLog
from ogive.logging.run_directory import CHECKPOINT, CONFIG, EVALUATIONS

MARKUP = '<img src=x onerror="document.title=1">[red]$\\x$:smile:{{7*7}}'


def write_fake_run(
    directory, score, algo="dqn", *, logs=4, evaluated=True, variant=None, saved=None, **overrides
):
    """Write a run whose score rises linearly to `score` in 4 rows. Training return is 1 lower."""
    settings = resolve_settings(algo, {"env": "CartPole-v1", "total_steps": 400} | overrides)
    directory.mkdir(parents=True)
    (directory / CONFIG).write_text(format_settings_yaml(settings))
    table = CsvLog(directory / "progress.csv", ["time/total_timesteps"])
    evaluations = CsvLog(directory / EVALUATIONS, EVALUATION_COLUMNS)
    for index in range(1, logs + 1):
        row = {
            "time/total_timesteps": index * settings.total_steps // 4,
            "time/time_elapsed": index,
        }
        row["rollout/ep_rew_mean"] = score * index / 4 - 1
        if evaluated:
            row["eval/mean_reward"] = score * index / 4
            returns = [row["eval/mean_reward"] + noise for noise in (-1, 1) * 10]
            evaluations.append_rows(
                [{"steps": row["time/total_timesteps"], "r": r, "l": 1} for r in returns]
            )
        table.append_rows([row])
    write_checkpoint(
        directory / CHECKPOINT, {"encoder_seed": None, "interface": {}} | (saved or {})
    )
    if variant:
        (directory / "sweep.json").write_text(json.dumps({"variant": variant}))
    return directory


def write_fake_runs(directory, scores, algo="dqn", **overrides):
    for seed, score in enumerate(scores):
        write_fake_run(directory / f"seed-{seed}", score, algo, seed=seed, **overrides)


def build_report_from(*roots, episodes=0, **overrides):
    directories, notes = find_runs(roots)
    return build_report(directories, RolloutOptions(episodes=episodes, **overrides), notes)


def get_scores(task):
    return {group.label: group.scores.tolist() for group in task.groups}


def has_note(report, *substrings):
    return any(all(substring in note for substring in substrings) for note in report.notes)


def read_table_rows(file, table):
    with Path(file).open(encoding="utf-8", newline="") as lines:
        return [row for row in csv.DictReader(lines) if row["table"] == table]
