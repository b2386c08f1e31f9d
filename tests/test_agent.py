"""The public API."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from extras import skip_without
from gymnasium import spaces
from odd_envs import ConstantObservationEnv
from toy_tasks import STARTS, Sides, have_same_weights, make_small_agent

import ogive
from ogive.config.algorithms import ALGORITHMS


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_predictions_match_environment_shapes(algo, preset):
    env = Sides(continuous="continuous" in ALGORITHMS[algo].family.actions)
    agent = make_small_agent(algo, env, preset=preset)
    observation, _ = env.reset(seed=0)
    action, state = agent.predict(observation, "kept")
    assert env.action_space.contains(action)
    assert state == "kept"


def test_new_process_imports_lazily_and_loads_identical_agents(tmp_path):
    starts, agents = STARTS + 1000, {}
    for algo, steps in (("dppo", 2048), ("qrdqn", 768), ("d4pg", 768)):
        task = partial(Sides, continuous=algo != "qrdqn", offset=1000.0)
        agents[algo] = make_small_agent(algo, task).learn(steps)
        agents[algo].save(tmp_path / algo, policy_only=True)
    code = f"""if True:
        import json, sys, ogive
        assert "jax" not in sys.modules
        [getattr(ogive, name) for name in ogive.__all__]
        assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
        for path in {[str(tmp_path / algo) for algo in agents]}:
            agent, starts = ogive.load(path), {starts.tolist()}
            actions, _ = agent.predict(starts, deterministic=True)
            values = agent.return_distribution(starts).values
            print(json.dumps([actions.tolist(), values.tolist()]))"""
    for agent, line in zip(agents.values(), run_python(code).splitlines(), strict=True):
        actions, values = json.loads(line)
        assert actions == agent.predict(starts, deterministic=True)[0].tolist()
        assert np.ravel(actions)[0] < np.ravel(actions)[1]
        single = [agent.predict(start, deterministic=True)[0] for start in starts]
        np.testing.assert_allclose(single, actions, atol=1e-5)
        assert values == agent.return_distribution(starts).values.tolist()


def test_predict_does_not_affect_training():
    def predict(agent, _):
        agent.predict(STARTS)

    assert have_same_weights(
        make_small_agent("dppo").learn(1024, predict), make_small_agent("dppo").learn(1024)
    )


def test_only_stochastic_predictions_vary():
    agent, batch = make_small_agent("dppo", lambda: Sides(True)), np.zeros((2000, 2))
    assert np.ptp(agent.predict(batch, deterministic=True)[0]) < 1e-6
    assert agent.predict(batch)[0].std() > 0.3


def test_settings_survive_five_saves(tmp_path):
    agent = make_small_agent(
        "dqn", "CartPole-v1", num_envs=4, env_kwargs={"max_episode_steps": 9}
    ).learn(64)
    config = agent.config
    for _ in range(5):
        agent.save(tmp_path / "agent.ogive")
        agent = ogive.load(tmp_path / "agent.ogive", env="CartPole-v1")
    assert agent.config == config


def test_policy_only_file_is_smaller_and_trainable(tmp_path):
    agent, full, policy = (
        make_small_agent("dqn").learn(512),
        tmp_path / "whole",
        tmp_path / "policy",
    )
    agent.save(full)
    agent.save(policy, policy_only=True)
    assert policy.stat().st_size < full.stat().st_size / 2
    loaded = ogive.load(policy, env=Sides)
    assert have_same_weights(loaded, agent)
    assert not have_same_weights(loaded.learn(512), agent)
    assert loaded.steps == 2 * agent.steps


def test_load_overrides_settings_but_not_architecture(tmp_path):
    path = tmp_path / "agent.ogive"
    make_small_agent("dqn", "CartPole-v1").save(path)
    config = ogive.load(path, gamma=0.5, polyak=0.1).config
    assert (config.gamma, config.polyak, config.target_update_interval) == (0.5, 0.1, 1)
    with pytest.raises(ogive.OgiveError, match="activation cannot change"):
        ogive.load(path, activation="tanh")
    with pytest.raises(ogive.OgiveError, match="observation space"):
        ogive.load(path, env="Acrobot-v1")
    with pytest.raises(ogive.OgiveError, match="load it with env="):
        ogive.load(path).learn(1)


def test_nothing_is_written_or_printed_by_default(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_small_agent("dppo").learn(500)
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr() == ("", "")


def make_box_env_factory(high):
    return lambda: ConstantObservationEnv(action_space=spaces.Box(-high, high, (1,)))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ogive.Agent("dpo", "CartPole-v1"), "Did you mean 'dppo'"),
        (lambda: ogive.Agent("fqf", "Pendulum-v1"), "continuous actions. These can: dppo.*d4pg"),
        (lambda: ogive.Agent("d4pg", "CartPole-v1"), "discrete actions. These can: dppo.*fqf"),
        (lambda: ogive.Agent("d4pg", make_box_env_factory(np.inf)), r"finite action bounds.*inf"),
        (
            lambda: ogive.Agent("d4pg", make_box_env_factory(np.finfo("f").max)),
            "finite action bounds",
        ),
        pytest.param(
            lambda: ogive.Agent("dqn", "ALE/Pong-v5", buffer_size=1e10),
            "buffer_size",
            marks=skip_without("atari"),
        ),
        (lambda: ogive.Agent("dqn", Sides(), num_actors=2), "cannot be cloned"),
        (lambda: ogive.Agent("dqn", Sides, num_actors=1, ray_address="auto"), "host:port"),
        (lambda: ogive.Agent("ppo", Sides(), num_envs=4), "num_envs is 4"),
        (lambda: make_small_agent("ppo").learn(), "needs steps, or the total_steps setting"),
        (lambda: make_small_agent("ppo").learn(0.5), "whole number"),
        (lambda: make_small_agent("ppo").predict([1, 2, 3]), r"shape \(3,\)"),
        (lambda: make_small_agent("ppo").predict([1, np.nan]), "not finite"),
        (lambda: make_small_agent("ppo").return_distribution(STARTS, [0, 1]), "knows states only"),
        (lambda: make_small_agent("dqn").return_distribution(STARTS, [0, 2]), "outside Discrete"),
        (lambda: make_small_agent("dqn").return_distribution(STARTS, [0, 1, 1]), "3 actions for 2"),
        (
            lambda: make_small_agent("ddpg").predict(STARTS, action_mask=[1]),
            "needs discrete actions",
        ),
    ],
)
def test_invalid_calls_raise_descriptive_errors(invalid_call, message):
    with pytest.raises(ogive.OgiveError, match=message):
        invalid_call()
