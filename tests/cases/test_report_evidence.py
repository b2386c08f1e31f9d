"""A report and a calibration show no figure that their evidence cannot carry."""

import numpy as np
import pytest
from reports.helpers import build_report_from, has_note, write_fake_run, write_fake_runs
from scipy import stats

from ogive.evaluation.calibration import Calibration
from ogive.evaluation.outcomes import Predictions
from ogive.experiments.reports import statistics
from ogive.experiments.reports.output import render_csv, render_html
from ogive.logging.csv_logs import EVALUATION_COLUMNS, CsvLog
from ogive.logging.run_directory import EVALUATIONS


def test_single_seeds_get_no_tail_and_no_probability_of_improvement(tmp_path):
    write_fake_run(tmp_path / "neutral", 17, "qrdqn")
    write_fake_run(tmp_path / "averse", 14, "qrdqn", risk="cvar:0.1")
    report = build_report_from(tmp_path)
    assert [list(row.figures) for row in report.tasks[0].rows] == [["IQM", "Mean"]] * 2
    assert has_note(report, "cvar:0.1", "left out", "100 distinct evaluation episodes")
    assert has_note(report, "95% interval", "risk=mean, 16.5", " to 17.4", "over 20 episodes")
    page = render_html(report)
    assert "Probability of improvement" not in page and "Performance profile" not in page
    assert '"improvement"' not in render_csv(report)


@pytest.mark.parametrize(("distinct_count", "expected"), [(100, [4.5]), (17, [])])
def test_tail_is_shown_from_enough_distinct_episodes(distinct_count, expected, tmp_path):
    directory = write_fake_run(tmp_path / "averse", 49.5, "qrdqn", risk="cvar:0.1")
    (directory / EVALUATIONS).unlink()
    episodes = [{"steps": 400, "r": value, "l": 1} for value in range(100)]
    CsvLog(directory / EVALUATIONS, EVALUATION_COLUMNS).append_rows(episodes)
    header, *rows = (directory / "progress.csv").read_text().splitlines()
    lines = [f"{header},eval/distinct_episodes", *(f"{row},{distinct_count}" for row in rows)]
    (directory / "progress.csv").write_text("\n".join([*lines, ""]))
    report = build_report_from(tmp_path)
    assert list(report.tasks[0].rows[0].figures.values())[2:] == pytest.approx(expected)
    assert has_note(report, "17 of the 100 episodes") == (distinct_count == 17)


def test_two_seeds_each_cannot_prove_improvement(tmp_path):
    write_fake_runs(tmp_path / "a", [3, 4], "qrdqn")
    write_fake_runs(tmp_path / "b", [1, 2], "dqn")
    (probability,) = build_report_from(tmp_path).comparisons[0].improvements.values()
    assert probability.low < 0.5 and probability == probability.high == 1


def test_few_seeds_get_students_interval():
    scores = np.array([1.0, 2.0, 6.0])
    result = statistics.estimate_statistic(statistics.mean, [scores])
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert (result.low, result.high) == pytest.approx(expected, abs=0.15)


def build_calibration(start_values, rng, episode_count=100):
    """Episodes have 10 steps with returns of N(1017, 215). Only the start may be mispredicted."""
    episode, time = np.divmod(np.arange(10 * episode_count), 10)
    values = np.where(time[:, None] == 0, start_values, TRUE_QUANTILES)
    realised = rng.normal(1017, 215, len(time))
    weights = np.full(values.shape, 1 / len(TRUE_QUANTILES))
    return Calibration(Predictions(episode, time, values, weights, realised, 0 * realised))


TRUE_QUANTILES = stats.norm.ppf((np.arange(32) + 0.5) / 32, 1017, 215)


@pytest.mark.parametrize(("shift", "fault"), [(113, "too high"), (-113, "too low")])
def test_calibration_reports_bias_of_start_mean(shift, fault):
    check = build_calibration(TRUE_QUANTILES + shift, np.random.default_rng(0))
    assert check.faults == (fault,)
    assert check.biases["mean"] == pytest.approx(1017 + shift - check.mean().realised)
    assert f"the predicted mean from the start is {fault}" in repr(check)


def test_calibration_reports_bias_of_start_tail():
    check = build_calibration(TRUE_QUANTILES.clip(900, 1134), np.random.default_rng(0))
    assert (list(check.biases), check.faults) == (["cvar:0.1"], ("too high",))


def test_true_predictions_rarely_get_bias():
    rng = np.random.default_rng(0)
    assert sum(bool(build_calibration(TRUE_QUANTILES, rng).biases) for _ in range(40)) <= 2
