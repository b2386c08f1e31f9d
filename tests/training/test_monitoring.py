"""Metrics from `info`, early stopping, trackers, and notebook display."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toy_tasks import InfoMetricsEnv, Sides, have_same_weights, make_small_agent, train_and_log

import ogive
from ogive.experiments.reports.logged_runs import read_run
from ogive.logging import trackers

INFO_METRICS = {"sold_sum": 15, "sold_mean": 3, "sold_last": 5}
INFO_METRICS |= {"late_sum": 7, "late_mean": 7, "late_last": 7}
KEYS = ["sold", "late"]


@pytest.mark.parametrize("kind", ["workers", *AutoresetMode])
def test_episode_info_metrics_are_logged_for_every_env_type(kind, skip_updates):
    def make_vector_env():
        return SyncVectorEnv([InfoMetricsEnv] * 16, autoreset_mode=kind)

    env = InfoMetricsEnv if kind == "workers" else make_vector_env
    with make_small_agent(
        "dppo", env, log_info=KEYS, env_workers=int(kind == "workers"), eval_interval=512
    ) as agent:
        row = train_and_log(agent, 1024)[-1]
    for section in ("rollout", "eval"):
        assert {name: row[f"{section}/info/{name}"] for name in INFO_METRICS} == INFO_METRICS
    assert 0.2 < row["rollout/success_rate"] < 1


def test_info_metrics_reach_evaluations_and_reports_and_survive_resume(command):
    agent = make_small_agent("dppo", InfoMetricsEnv, log_info=KEYS, out="run")
    agent.learn(512)  # stops in the middle of an episode
    assert (
        train_and_log(ogive.load("run", InfoMetricsEnv, out="run"), 512)[-1][
            "rollout/info/sold_sum"
        ]
        == 15
    )
    table = ogive.compare({"<agent>": agent, "rule": lambda _: 1}, InfoMetricsEnv, 20)
    assert table["rule"].info_means() == pytest.approx(INFO_METRICS | {"is_success": 1})
    assert "sold_sum" in str(table) and table.to_frame()["late_last"].tolist() == [7] * 40
    for displayed in (table, table["rule"], agent):
        assert "sold_sum</t" in displayed._repr_html_()
    assert "&lt;agent&gt;" in table._repr_html_() and "<agent>" not in table._repr_html_()
    assert "data:image/png" in ogive.Distribution([1, 2])._repr_html_()
    command("report run --out page.html")
    assert '<th class="n">sold_sum</th>' in Path("page.html").read_text()


def test_missing_or_nonnumeric_info_key_is_reported():
    with pytest.warns(UserWarning, match="log_info names 'sould', which"):
        make_small_agent("dppo", InfoMetricsEnv, log_info="sold,sould").learn(512)
    with pytest.warns(UserWarning, match="log_info names 'sould', which"):
        ogive.evaluate(lambda _: 1, InfoMetricsEnv, log_info=["sould"])
    with pytest.raises(ogive.OgiveError, match=r"info\['text'\] is 'open', not one number"):
        ogive.evaluate(lambda _: 1, InfoMetricsEnv, log_info=["text"])


@pytest.mark.parametrize("rule", [{"stop_score": 1}, {"stop_patience": 2}])
def test_early_stopped_run_fits_forecast_and_is_finished(rule, tmp_path, short_fits):
    forecast_fraction = 0.2 * ("stop_score" in rule)
    agent = make_small_agent(
        "dppo", forecast_share=forecast_fraction, eval_interval=1024, out=tmp_path, **rule
    ).learn(100_000)
    assert agent.steps < 8000 and ogive.evaluate(agent, Sides).mean() == 1
    assert agent.return_distribution([1, -1]).source == (
        "forecast" if forecast_fraction else "critic"
    )
    assert read_run(tmp_path).finished
    assert ogive.load(tmp_path, Sides, out=tmp_path).learn().steps == agent.steps


def test_early_stopping_requires_eval_env():
    with pytest.raises(ogive.OgiveError, match="periodic evaluation"):
        make_small_agent("dppo", Sides(), stop_score=1)


class FailingTracker(trackers.Tracker):
    def start(self, run):
        pass

    def log(self, step, metrics):
        raise ConnectionError("the server is down")

    finish = log


def test_tracker_failure_only_warns(monkeypatch, tmp_path):
    monkeypatch.setitem(trackers.TRACKERS, "mlflow", FailingTracker)
    monkeypatch.setitem(sys.modules, "mlflow", ModuleType("mlflow"))
    with pytest.warns(UserWarning, match="mlflow lacks some of this run: ConnectionError"):
        agent = make_small_agent("dppo", tracker="mlflow").learn(1024)
    assert have_same_weights(agent, make_small_agent("dppo").learn(1024))
    agent.save(tmp_path / "agent.ogive")
    assert ogive.load(tmp_path / "agent.ogive", Sides).config.tracker is None


@pytest.fixture
def train_and_resume(monkeypatch, tmp_path):
    """Return a function that trains and resumes a run, with its tracker in local mode."""
    local = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    local |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    local |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in local.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    def train(tracker):
        library = pytest.importorskip(tracker)
        make_small_agent("dppo", tracker=tracker, out="run", gamma=0.9).learn(512)
        ogive.load("run", Sides, out="run").learn(512)
        return library

    return train


@pytest.mark.slow
def test_mlflow_records_resumed_run_as_one(train_and_resume):
    client = train_and_resume("mlflow").MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("ogive").experiment_id])
    assert (run.data.params["gamma"], run.info.status) == ("0.9", "FINISHED")
    assert [
        each.step for each in client.get_metric_history(run.info.run_id, "eval/mean_reward")
    ] == [512, 1024]
    assert {"best.ogive", "progress.csv"} < {
        each.path for each in client.list_artifacts(run.info.run_id)
    }


def test_wandb_records_resumed_run_as_one_offline(train_and_resume):
    wandb = train_and_resume("wandb")
    wandb.teardown()
    directories = sorted(Path("wandb").glob("offline-run-*"))
    assert len({file.name for directory in directories for file in directory.glob("*.wandb")}) == 1
    (file,) = directories[-1].glob("*.wandb")
    assert b"eval/mean_reward" in file.read_bytes() and b"gamma" in file.read_bytes()
    assert (directories[-1] / "files/best.ogive").exists()
