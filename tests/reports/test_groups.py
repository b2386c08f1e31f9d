"""Grouping of runs, and the notes about it."""

import csv
import shutil

import numpy as np
import pytest
from reports.helpers import build_report_from, get_scores, has_note, write_fake_run, write_fake_runs

from ogive.core.errors import OgiveError
from ogive.experiments.reports.charts import aggregate_curves
from ogive.experiments.reports.log import Curve
from ogive.experiments.reports.output import render_csv


def test_groups_depend_on_settings_not_variant_names(tmp_path):
    write_fake_run(tmp_path / "a", 1, seed=0, variant="same")
    write_fake_run(tmp_path / "b", 2, seed=1, variant="same", gamma=0.9)
    write_fake_run(tmp_path / "c", 3, seed=2, variant="x", n_step=7)
    write_fake_run(tmp_path / "d", 4, seed=3, variant="y", n_step=7, log_interval=5)
    report = build_report_from(tmp_path)
    expected = {"dqn x": [3, 4], "dqn same gamma=0.9": [2], "dqn same gamma=0.99": [1]}
    assert get_scores(report.tasks[0]) == expected
    assert has_note(report, "dqn x", "also stands for dqn y") and has_note(report, "log_interval")
    rows = csv.DictReader(render_csv(report).splitlines())
    assert {row["measure"] for row in rows if row["table"] == "settings"} == {"gamma", "n_step"}


def test_group_names_are_short_and_unique(tmp_path):
    write_fake_run(tmp_path / "a", 3)
    write_fake_run(tmp_path / "b", 2, preset="paper")
    write_fake_run(tmp_path / "c", 1, variant="preset=paper …", gamma=0.5)
    names = ["dqn preset=default …", "dqn preset=paper …", "dqn preset=paper …′"]
    assert list(get_scores(build_report_from(tmp_path).tasks[0])) == names


def test_runs_of_different_length_are_not_pooled(tmp_path):
    write_fake_runs(tmp_path / "usual", [1, 2])
    write_fake_run(tmp_path / "longer", 3, seed=2, total_steps=800)
    write_fake_run(tmp_path / "learned twice", 4, seed=3, logs=6)
    report = build_report_from(tmp_path)
    expected = {"dqn": [1, 2], "dqn (800 steps)": [3], "dqn (600 steps)": [6]}
    assert get_scores(report.tasks[0]) == expected
    assert has_note(report, "differ in length", "400 and 600 and 800")


def test_different_problems_are_separate_tasks(tmp_path):
    write_fake_run(tmp_path / "a", 1)
    write_fake_run(tmp_path / "b", 1, env_kwargs={"text": "x" * 99 + "1"})
    write_fake_run(tmp_path / "c", 1, env_kwargs={"text": "x" * 99 + "2"})
    write_fake_run(tmp_path / "d", 1, saved={"history": {"had_eval_env": True}})
    write_fake_run(tmp_path / "e", 1, env=None, saved={"interface": {"action_space": 2}})
    write_fake_run(tmp_path / "f", 1, env=None, saved={"interface": {"action_space": 3}})
    report = build_report_from(tmp_path)
    assert len({task.name for task in report.tasks}) == 6 and has_note(report, "had no id")


def test_custom_encoder_forms_separate_group(tmp_path):
    write_fake_run(tmp_path / "a", 1)
    write_fake_run(
        tmp_path / "b", 2, seed=1, saved={"encoder_seed": 0, "model": {"w": np.zeros(7)}}
    )
    expected = {"dqn encoder=own (7 weights in all)": [2], "dqn encoder=null": [1]}
    assert get_scores(build_report_from(tmp_path).tasks[0]) == expected


def test_run_resumed_with_other_settings_forms_separate_group(tmp_path):
    def make_history(**old_settings):
        return {"history": {"earlier_settings": [[200, old_settings]]}}

    write_fake_run(tmp_path / "a", 1)
    write_fake_run(tmp_path / "b", 2, seed=1, saved=make_history(log_interval=5, total_steps=200))
    write_fake_run(tmp_path / "c", 3, seed=2, saved=make_history(gamma=0.5, log_interval=5))
    expected = {"dqn earlier=gamma=0.5 until step 200": [3], "dqn earlier=null": [1, 2]}
    assert get_scores(build_report_from(tmp_path).tasks[0]) == expected


def test_duplicate_paths_and_seeds_count_once(tmp_path):
    write_fake_runs(tmp_path / "runs", [1, 2])
    (tmp_path / "link").symlink_to(tmp_path / "runs")
    (tmp_path / "runs/loop").symlink_to(tmp_path)
    report = build_report_from(tmp_path / "runs/seed-1", tmp_path, tmp_path / "link")
    assert (
        len(report.runs) == 2
        and not has_note(report, "no run")
        and not has_note(report, "Left out")
    )
    shutil.copytree(tmp_path / "runs/seed-0", tmp_path / "z copy")
    write_fake_run(tmp_path / "a stopped try", 9, seed=1, logs=2)
    report = build_report_from(tmp_path)
    assert get_scores(report.tasks[0]) == {"dqn": [1, 2]}
    assert has_note(report, "repeated seed", "z copy", "a stopped try")


def test_unfinished_runs_are_scored_separately_at_common_step(tmp_path):
    write_fake_runs(tmp_path / "done", [1, 2])
    (write_fake_run(tmp_path / "half", 40, seed=2, logs=2) / "sweep.json").write_text(
        '{"error": "Diverged."}'
    )
    write_fake_run(tmp_path / "most", 80, seed=3, logs=3)
    write_fake_run(tmp_path / "new", 1, seed=4, logs=0)
    write_fake_run(tmp_path / "rival", 99, "fqf", logs=3)
    report = build_report_from(tmp_path)
    expected = {"dqn": [1, 2], "dqn (unfinished)": [20, 40], "fqf (unfinished)": [74.25]}
    assert get_scores(report.tasks[0]) == expected and report.tasks[0].groups[-1].steps == 200
    assert not report.comparisons and has_note(report, "half", "Diverged.")
    assert has_note(report, "3 unfinished runs") and has_note(report, "no score yet", "new")


def test_evaluation_and_training_returns_are_not_mixed(tmp_path):
    write_fake_run(tmp_path / "evaluated", 10)
    write_fake_run(tmp_path / "young", 8, "fqf", evaluated=False, logs=1)
    assert get_scores(build_report_from(tmp_path).tasks[0]) == {"dqn": [10]}
    write_fake_run(tmp_path / "bare", 20, seed=1, evaluated=False, eval_interval=0)
    report = build_report_from(tmp_path)
    assert get_scores(report.tasks[0]) == {"dqn": [9, 19], "fqf (unfinished)": [1]}
    assert has_note(report, "training returns", "bare")


def test_corrupt_files_affect_only_their_run(tmp_path):
    write_fake_runs(tmp_path, [1, 2, 3, 4, 5, 6], variant="v")
    log = tmp_path / "seed-0/progress.csv"
    log.write_bytes(log.read_bytes() + b"\xff\0junk\n500,5,nan,nan\n600,6,9,9")
    (tmp_path / "seed-1/checkpoint.ogive").write_bytes(b"")
    (tmp_path / "seed-2/sweep.json").write_text("[")
    (tmp_path / "seed-3/config.yaml").write_text("algo: [")
    (tmp_path / "seed-4/config.yaml").write_text("")
    (tmp_path / "seed-5/progress.csv").unlink()
    (tmp_path / "seed-6").mkdir()
    (tmp_path / "seed-6/sweep.json").write_text('{"variant": "v", "error": "No licence."}')
    (tmp_path / "config.yaml").write_text("of: another tool")
    report = build_report_from(tmp_path)
    assert list(get_scores(report.tasks[0]).values()) == [[1, 2, 3]]
    assert has_note(report, "seed-0", "Damaged rows") and has_note(report, "seed-1", "is damaged")
    assert all(has_note(report, "Left out", f"seed-{seed}") for seed in (3, 4, 5))
    assert has_note(report, "seed-6", "No licence.")
    with pytest.raises(OgiveError, match=r"No run could be read.*config\.yaml"):
        build_report_from(tmp_path / "seed-3")


def test_too_few_seeds_is_noted(tmp_path):
    write_fake_runs(tmp_path / "enough", range(5))
    assert not has_note(build_report_from(tmp_path), "Too few seeds")
    write_fake_runs(tmp_path / "few", range(4), "fqf")
    assert has_note(build_report_from(tmp_path), "Too few seeds (4) for fqf on CartPole-v1.")


def test_time_curve_starts_when_all_runs_score_and_holds_final_values():
    fast = Curve(*np.array([[10, 20], [1, 3], [0, 4.0]]))
    slow = Curve(*np.array([[10, 20], [2, 6], [0, 8.0]]))
    seconds, band = aggregate_curves([fast, slow], "seconds")
    assert seconds.tolist() == [2, 3, 6]
    assert band[0].tolist() == [1, 3, 6]
    assert band[2] - band[0] == pytest.approx(12.71 * np.array([1, 1, 2]), rel=0.05)  # Student's t
