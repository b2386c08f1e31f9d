"""Agents and forecasts from logs alone."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from export.helpers import open_session
from extras import mark_slow, require_extra
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from toy_tasks import (
    STARTS,
    Bandit,
    Doors,
    Sides,
    have_same_weights,
    make_small_agent,
    make_small_settings,
)

import ogive
from ogive.algorithms.critic import CriticBatch
from ogive.core.trajectory import DEMONSTRATED
from ogive.datasets.conforming import conform_logs
from ogive.distributions.atoms import Atoms
from ogive.distributions.losses import compute_cql_loss
from ogive.export.writing import write_onnx
from ogive.forecasting.off_policy import OffPolicyEvaluation
from ogive.saved_agent import load_policy

pytestmark = pytest.mark.usefixtures("short_fits")


def select_random_action(_):
    return np.random.randint(2)


def make_shop_frame():
    """Umbrellas pay in the rain, and ices in the sun. The shopkeeper chose at random."""
    rng = np.random.default_rng(0)
    rain, umbrellas = rng.random((2, 400)) < 0.5
    columns = {"day": np.arange(400), "cash": rng.random(400), "profit": 1.0 * (rain == umbrellas)}
    text = {"sky": np.where(rain, "Rain", "Sun"), "sell": np.where(umbrellas, "umbrellas", "ices")}
    return pl.DataFrame(columns | text)


SHOP = {"observation": ["cash", "sky"], "action": "sell", "reward": "profit", "episode": "day"}


def test_cql_loss():
    assert compute_cql_loss(jnp.log(jnp.float32([1, 3, 4])), jnp.int32(1)) == pytest.approx(
        np.log(8 / 3)
    )


@pytest.mark.parametrize("algo", ["qrdqn", "d4pg", *mark_slow("xqc")])
def test_offline_agent_beats_behavior_policy_resumes_and_fine_tunes(algo, tmp_path):
    def make_env():
        return Sides(algo != "qrdqn")

    logs = ogive.record(
        select_random_action if algo == "qrdqn" else lambda _: np.random.uniform(-1, 1),
        make_env,
        400,
    )
    agent = make_small_agent(algo, logs, total_steps=1600).learn(1200)
    agent.save(file := tmp_path / "agent.ogive")
    assert have_same_weights(agent.learn(), ogive.load(file, logs).learn())
    min_return = (
        0.9 if algo == "qrdqn" else 0.85
    )  # cloning draws an actor towards the random actions
    assert ogive.evaluate(agent, make_env, 20).mean() > max(min_return, logs.returns.mean() + 0.3)
    assert agent.return_distribution(STARTS).mean() == pytest.approx([0.95] * 2, abs=0.15)
    assert ogive.evaluate(ogive.load(file, make_env).learn(), make_env, 20).mean() > 0.9


def test_unlogged_action_is_not_selected():
    logs = ogive.record(lambda _: 1, lambda: Bandit(lambda _, rng: rng.random() - 5), 100)
    assert (
        make_small_agent("qrdqn", logs).learn(600).predict(np.ones(2), deterministic=True)[0] == 1
    )


@pytest.mark.slow
def test_tabular_agent_ignores_overestimated_rare_action_and_keeps_true_return(tmp_path):
    """Each week has five days. On each, `good` pays 1, and `rare` paid 3 on its three tries."""
    rng = np.random.default_rng(0)
    action = np.where(rng.random(3000) < 0.05, "good", "usual")
    action[:15] = "rare"
    table = {"episode": np.arange(3000) // 5, "observation": np.tile(list("MTWRF"), 600)}
    reward = 1.0 * (action == "good") + 3 * (action == "rare")
    logs = ogive.read_logs(pl.DataFrame(table | {"action": action, "reward": reward}))
    make_small_agent("qrdqn", logs, gamma=1.0, target_update_interval=64).learn(3000).save(
        tmp_path / "agent.ogive"
    )
    agent = ogive.load(tmp_path / "agent.ogive")
    assert {agent.predict([day], deterministic=True)[0] for day in "MTWRF"} == {"good"}
    assert agent.return_distribution(["M"]).mean() == pytest.approx(5, abs=0.3)
    with pytest.raises(ogive.OgiveError, match="must be one category"):
        make_small_agent("qrdqn", min_visits=5)
    require_extra("onnx")
    write_onnx(load_policy(tmp_path / "agent.ogive"), tmp_path / "agent.onnx")


@pytest.mark.slow
def test_unlogged_action_is_selected_after_min_visits_online(tmp_path):
    def make_env():
        paid = Bandit(lambda action, _: action)
        return TransformObservation(paid, lambda _: 7, spaces.Discrete(2, start=6))

    make_small_agent("qrdqn", ogive.record(lambda _: 0, make_env, 50)).learn(32).save(
        tmp_path / "agent.ogive"
    )
    agent = ogive.load(tmp_path / "agent.ogive", make_env, exploration_final_eps=0.3)
    assert agent.predict(7, deterministic=True)[0] == 0
    assert agent.learn(2000).predict(7, deterministic=True)[0] == 1


@pytest.mark.slow
def test_episode_scope_selects_safe_action():
    def make_env():
        return Bandit(lambda action, rng: rng.choice([-3, 7]) if action else rng.random())

    logs = ogive.record(select_random_action, make_env, 600)
    agent = make_small_agent("qrdqn", logs, risk="cvar:0.25", risk_scope="episode").learn(2000)
    assert ogive.evaluate(agent, make_env, 50).returns.min() >= 0
    assert ogive.forecast(agent, logs).start.mean() == pytest.approx(0.5, abs=0.15)


def test_predict_takes_rows_and_returns_labels(tmp_path):
    make_small_agent("qrdqn", ogive.read_logs(make_shop_frame(), **SHOP)).learn(600).save(
        tmp_path / "agent.ogive"
    )
    agent = ogive.load(tmp_path / "agent.ogive")
    for row in ({"Sky": "rain", "cash": 0.5, "other": None}, [0.5, "Rain"]):
        assert agent.predict(row, deterministic=True)[0] == "umbrellas"
    assert agent.return_distribution([0.5, "Rain"], "ices").mean() == pytest.approx(0, abs=0.15)
    rows = make_shop_frame()[:16]
    for given in (rows, rows.to_dicts(), rows.select("cash", "sky").rows()):
        expected = np.where(rows["sky"] == "Rain", "umbrellas", "ices").tolist()
        assert agent.predict(given, deterministic=True)[0].tolist() == expected
    for row, message in [({"cash": 1}, "no column 'sky'"), ([1, "Snow"], "never held 'Snow'")]:
        with pytest.raises(ogive.OgiveError, match=message):
            agent.predict(row)


def test_commands_train_resume_forecast_and_export_from_file(command):
    make_shop_frame().write_csv("shop.csv")
    Path("small.yaml").write_text(
        json.dumps(make_small_settings("qrdqn") | SHOP | {"observation": None})
    )
    train = "train qrdqn shop.csv --steps 400 --out run --config small.yaml"
    assert "forecast run" in command(f"{train} --set observation=cash,sky")
    command("resume run --steps 600")
    assert float(command("forecast run").split("mean=")[1].split()[0]) == pytest.approx(1, abs=0.1)
    assert "needs a simulator" in command("train dppo shop.csv", 2)
    require_extra("onnx")
    assert "observation.categories, int64" in command("export run --onnx shop.onnx")


@pytest.mark.slow
def test_logs_serve_as_demonstrations(tmp_path):
    logs = ogive.record(lambda observation: int(observation[0] > 0), Sides, 50)
    logs.save(tmp_path / "expert.csv")
    for given in (logs, tmp_path / "expert.csv"):
        agent = make_small_agent("qrdqn", demonstrations=given, pretrain_updates=400).learn(1)
        assert agent.predict(STARTS, deterministic=True)[0].tolist() == [0, 1]


def test_forecast_describes_target_policy(tmp_path):
    """Door 1 pays 0 or 2 at each of five steps, so its total is twice a binomial."""
    logs = ogive.record(select_random_action, Doors, 600)
    ogive.forecast(lambda _: 1, logs).save(tmp_path / "forecast.ogive")
    forecast = ogive.load(tmp_path / "forecast.ogive")
    mean, cvar = forecast.start.mean(), forecast.start.cvar(6 / 32)
    assert mean.low < 5 < mean.high and mean == pytest.approx(5, abs=0.4)
    assert cvar.low < 10 / 6 < cvar.high and cvar == pytest.approx(10 / 6, abs=0.6)
    assert forecast.return_distribution(np.ones(2), step=3).mean() == pytest.approx(2, abs=0.4)
    own = OffPolicyEvaluation(None, logs).start.mean()
    assert own == pytest.approx(logs.returns.mean()) and own.low < 2.5 < own.high


def test_censored_episodes_do_not_bias_forecast():
    frame = ogive.record(lambda _: 1, Doors, 400).to_frame()
    time, early = frame.groupby("episode").cumcount(), frame["episode"] % 2 == 0
    frame = frame.assign(truncated=early & (time == 1))[~early | (time < 2)]
    logs = ogive.read_logs(frame[[name for name in frame if not name.startswith("next_")]])
    assert logs.returns.mean() < 4
    assert OffPolicyEvaluation(None, logs).start.mean() == pytest.approx(5, abs=0.4)


def test_unsupported_policy_raises():
    def select_order(observation):
        return (
            np.random.randint(16)
            if np.random.random() < 0.2
            else int(np.clip(12 - observation[0], 0, 15))
        )

    for logs, policy in [
        (ogive.record(select_order, "ogive/LostSales-v0", 300), lambda _: 15),
        (ogive.record(lambda _: 0, Doors, 20), lambda _: 1),
        (ogive.record(lambda _: np.random.uniform(-1, 0), lambda: Sides(True), 200), lambda _: 0.9),
    ]:
        with pytest.raises(ogive.OgiveError, match="do not cover"):
            ogive.forecast(policy, logs)


def test_one_unsupported_action_per_episode_raises():
    day = np.arange(500) % 10
    table = {"episode": np.arange(500) // 10, "observation": np.where(day, "later", "first")}
    logs = ogive.read_logs(pl.DataFrame(table | {"action": np.sign(day), "reward": day}))
    with pytest.raises(ogive.OgiveError, match="100% of its episodes would take an action"):
        ogive.forecast(lambda _: 1, logs)


@pytest.mark.slow
def test_table_agent_runs_in_simulator_with_more_actions_and_exports(
    tmp_path,
):
    def make_env():
        return Bandit(lambda action, _: action, spaces.Discrete(200))

    ogive.record(lambda _: 50 * np.random.randint(3), make_env, 200).save(
        file := tmp_path / "logs.csv"
    )
    agent = make_small_agent("qrdqn", file).learn(600)
    assert ogive.evaluate(agent, make_env).mean() == 100
    agent.save(tmp_path / "agent.ogive")
    assert (
        ogive.evaluate(ogive.load(tmp_path / "agent.ogive", make_env).learn(64), make_env).mean()
        == 100
    )
    require_extra("onnx")
    write_onnx(load_policy(tmp_path / "agent.ogive"), tmp_path / "a.onnx")
    assert open_session(tmp_path / "a.onnx").run(None, {"observation": np.ones((1, 2), "f4")})[
        0
    ] == [100]


def test_table_is_read_with_agent_schema():
    agent = make_small_agent("qrdqn", ogive.read_logs(make_shop_frame(), **SHOP))
    later = (
        make_shop_frame()
        .filter(sky="Sun")
        .with_columns(pl.col("sky").str.to_uppercase())
        .rename({"cash": "Cash"})
    )
    seen = conform_logs(ogive.read_logs(later, **SHOP), agent._state.predictor.env_spec)
    assert set(seen.obs["observation['categories']"].ravel()) == {1}


@pytest.mark.slow
def test_continuous_logs_serve_as_demonstrations(tmp_path):
    ogive.record(lambda seen: seen[:1] / 2, lambda: Sides(True), 50).save(tmp_path / "expert.csv")
    agent = make_small_agent(
        "d4pg", demonstrations=tmp_path / "expert.csv", pretrain_updates=600
    ).learn(1)
    assert agent.predict(STARTS, deterministic=True)[0].ravel() == pytest.approx(
        [-0.5, 0.5], abs=0.2
    )


def test_column_is_not_mistaken_for_budget():
    logs = ogive.read_logs(
        make_shop_frame().rename({"cash": "Budget"}), **SHOP | {"observation": "budget"}
    )
    with pytest.raises(ogive.OgiveError, match="Rename the column"):
        make_small_agent("qrdqn", logs, risk="cvar:0.2", risk_scope="episode")


def test_cql_penalty_uses_means_under_any_risk():
    """Two actions with one mean tie, though the second has the worse tail."""
    logs = ogive.record(lambda _: 0, Sides, 4)
    trainer = make_small_agent("qrdqn", logs, risk="cvar:0.5", risk_scope="step")._state.trainer
    z = Atoms.from_samples(jnp.array([[[0.0, 0.0], [-1.0, 1.0]]]))
    ones, shown = jnp.ones(1), {DEMONSTRATED: jnp.array([True])}
    batch = CriticBatch(
        {}, Atoms.from_samples(jnp.zeros((1, 2))), ones, jnp.array([0]), extras=shown
    )
    _, metrics = trainer._learner.learner.compute_imitation_loss(
        trainer.state.learner.policy, batch, z, 1.0
    )
    assert metrics["demo_loss"] == pytest.approx(np.log(2))
