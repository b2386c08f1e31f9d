"""Hyperparameter search. Only learning rates vary, so that all trials share one compilation."""

import json
from pathlib import Path

import numpy as np
import pytest
from toy_tasks import Bandit, Sides, make_small_settings

import ogive
from ogive.experiments.tuning import search, trials

SMALL = make_small_settings("dppo")
RATES = {"learning_rate": (1e-7, 3e-2)}


@pytest.fixture(autouse=True)
def reduce_search_size(monkeypatch):
    monkeypatch.setattr(search, "FINALISTS", 2)
    monkeypatch.setattr(search, "REPEATS", 2)
    monkeypatch.setattr(trials, "EPISODES", 10)


def make_env():
    return Sides(True)


def run_study(env=make_env, **overrides):
    return ogive.tune(
        "dppo", env, **{"steps": 2048, "trials": 3, "space": RATES} | SMALL | overrides
    )


@pytest.mark.slow
def test_search_improves_poor_defaults_prunes_and_writes_config(command):
    study = run_study(trials=9, learning_rate=1e-7, out="study")
    assert study.score > 0.8 > 0.7 > study.default_score
    assert study.trials[0]["learning_rate"] == 1e-7 and study.best["learning_rate"] > 1e-4
    assert {"complete", "pruned"} == set(study.to_frame()["state"])
    assert study.importances == {"learning_rate": 1}
    assert f"learning_rate: {study.best['learning_rate']}" in command(
        "config dppo --config study/best.yaml"
    )
    assert "data:image/png" in Path("study/study.html").read_text()


def test_score_has_no_selection_bias_on_pure_noise():
    study = run_study(lambda: Bandit(lambda _, rng: rng.standard_normal()), trials=3, steps=512)
    assert study.score.low < 0 < study.score.high
    assert study.score not in [trial["score"] for trial in study.trials]


def test_stages_share_no_seed():
    stages = [trials.Trial(stage="search", number=number, settings={}) for number in (0, 1)]
    stages += [
        trials.Trial(stage=x, number=1, repeat=n, settings={})
        for x in ("choose", "report")
        for n in (0, 1)
    ]
    training, episodes = np.transpose([trial.derive_seeds(0) for trial in stages])
    assert (len(set(training)), len(set(episodes))) == (6, 5)


def test_interrupted_study_resumes_to_same_result_without_repeats(tmp_path, monkeypatch):
    uninterrupted, started, train = run_study(steps=512), [], trials.TrialRunner._train

    def train_or_interrupt(self, job, trial, out):
        started.append(trial.name)
        if len(started) in (3, 6):
            raise KeyboardInterrupt
        return train(self, job, trial, out)

    monkeypatch.setattr(trials.TrialRunner, "_train", train_or_interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run_study(steps=512, out=tmp_path)
    study = run_study(steps=512, out=tmp_path)
    assert (study.best, study.score) == (uninterrupted.best, uninterrupted.score)
    assert len(started) == len(set(started)) + 2
    with pytest.raises(ogive.OgiveError, match="another study: gamma was None"):
        run_study(steps=512, out=tmp_path, gamma=0.5)


def test_diverged_trial_is_recorded_and_study_continues():
    study = run_study(space={"learning_rate": [1e38]}, trials=2, steps=1024)
    assert [trial["state"] for trial in study.trials] == ["complete", "failed"]
    assert "finite" in study.trials[1]["error"] and study.best == SMALL


@pytest.mark.slow
def test_command_runs_jobs_in_workers(command, monkeypatch):
    monkeypatch.setattr(search, "REPEATS", 1)
    monkeypatch.setattr(search.Search, "_beats_defaults", lambda *_: False)
    Path("small.yaml").write_text(json.dumps(SMALL))
    Path("space.yaml").write_text("learning_rate: {low: 1e-4, high: 1e-2}")
    output = command(
        "tune dppo ogive/Chain-v0 --steps 512 --trials 1 -j 2 "
        "--config small.yaml --space space.yaml"
    )
    assert "--config tuning/best.yaml" in output
    assert [trial.state for trial in trials.read_trials(Path("tuning")).values()] == [
        "complete"
    ] * 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"space": {"learning_rat": [1]}}, "Did you mean 'learning_rate'"),
        ({"space": {"gamma": (0.5, 2)}}, "gamma cannot be 2"),
        ({"space": {"gamma": (0.9, 0.5)}}, "range of gamma"),
        ({"space": {"gamma": 0.9}}, "Give a list of choices"),
        ({"space": {"seed": [1, 2]}}, "cannot be tuned"),
        ({"env": Sides()}, "Give an id or a function"),
        ({"trials": 10**6}, "limits"),
    ],
)
def test_invalid_arguments_raise_before_any_write(given, message, tmp_path):
    with pytest.raises(ogive.OgiveError, match=message):
        run_study(out=tmp_path / "study", **given)
    assert not (tmp_path / "study").exists()
