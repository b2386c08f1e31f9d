import gymnasium as gym
import pytest
from extras import require_extra
from reports.helpers import build_report_from, has_note, write_fake_run, write_fake_runs

from ogive.experiments.reports import statistics
from ogive.experiments.reports.atari import get_baseline_scores


def test_scores_are_normalized_and_differing_settings_noted(tmp_path):
    write_fake_runs(tmp_path / "a", [400, 400])
    write_fake_runs(tmp_path / "b", [200, 200], "fqf")
    write_fake_runs(tmp_path / "c", [4, 4], env="Acrobot-v1", gamma=0.9)
    write_fake_runs(tmp_path / "d", [4, 4], "fqf", env="Acrobot-v1")
    report = build_report_from(tmp_path)
    (comparison,) = report.comparisons
    means = {row.agent: row.figures["Mean"] for row in comparison.rows}
    assert means == pytest.approx({"dqn": 1, "fqf": (1 + (200 - 50) / (400 - 50)) / 2})
    assert comparison.improvements == {("dqn", "fqf"): 0.75}
    assert has_note(report, "own settings differ: dqn in gamma.")


def test_agents_are_compared_only_on_shared_tasks(tmp_path):
    for algo, envs in {"dppo": "ABC", "dqn": "AB", "d4pg": "C", "fqf": "A"}.items():
        for env in envs:
            write_fake_run(tmp_path / algo / env, 1, algo, env=env)
    report = build_report_from(tmp_path)
    compared = [(each.title, sorted(each.agents)) for each in report.comparisons]
    assert compared == [
        ("A, B", ["dppo", "dqn"]),
        ("A", ["dppo", "dqn", "fqf"]),
        ("C", ["d4pg", "dppo"]),
    ]
    assert has_note(report, "Not finished on all of A, B", "fqf")


def test_variant_equal_to_default_on_one_env_is_still_compared(tmp_path):
    write_fake_run(tmp_path / "a", 1, env="A", variant="default", gamma=0.9)
    write_fake_run(tmp_path / "b", 1, env="A", variant="short", gamma=0.9)
    write_fake_run(tmp_path / "c", 1, env="B", variant="default")
    write_fake_run(tmp_path / "d", 2, env="B", variant="short", gamma=0.9)
    (comparison,) = build_report_from(tmp_path).comparisons
    assert list(comparison.scores) == ["dqn short", "dqn"]
    assert statistics.compute_improvement(*comparison.scores.values()) == 0.75
    assert comparison.improvements == {}  # one seed each


def test_atari_is_human_normalized_and_compared_separately(tmp_path):
    write_fake_run(tmp_path / "a", 14.6, env="ALE/Pong-v5")
    write_fake_run(tmp_path / "b", 59.3, env="BreakoutNoFrameskip-v4")
    write_fake_run(tmp_path / "c", 500)
    report = build_report_from(tmp_path)
    (atari,) = report.comparisons
    assert atari.scale == "human-normalised"
    assert atari.rows[0].figures["IQM"] == pytest.approx(1.5)
    normalized = [task.rows[0].figures.get("Human-normalised IQM") for task in report.tasks]
    assert normalized == [pytest.approx(1), pytest.approx(2), None]


def test_all_57_games_have_baseline_scores():
    gym.register_envs(require_extra("atari", "ale_py"))
    assert sum(bool(get_baseline_scores(id)) for id in gym.registry if id.startswith("ALE/")) == 57
    assert get_baseline_scores("UpNDownNoFrameskip-v4") == (533.4, 11693.2)
    assert not any(map(get_baseline_scores, ["MinAtar/Breakout-v0", "mine:Pong-v0", None]))
