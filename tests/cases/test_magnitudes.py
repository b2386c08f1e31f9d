"""Learning is robust to the scale, offset and outliers of observations and rewards."""

import itertools

import gymnasium as gym
import jax
import numpy as np
import pytest
from export.helpers import open_session
from extras import require_extra
from gymnasium import spaces
from toy_tasks import make_small_agent

import ogive
from ogive.export.signature import Signature

STEPS = {"dppo": 3072, "qrdqn": 1280, "c51": 2048}
XS = np.concatenate([np.linspace(-1, -0.25, 8), np.linspace(0.25, 1, 8)])


class Sign(gym.Env):
    """Observes x in [-1, 1] and a constant. The reward is 1 if the action matches x's sign.

    `outlier(step)` may override the reading of x, or the reward, at a global step.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(
        self, counter, shift=0, scale=1, reward_shift=0, reward_scale=1, outlier=lambda _: {}
    ):
        self.counter, self.outlier = counter, outlier
        self.observe = lambda x: np.array([shift + scale * x, 1000])
        self.reward_for = lambda right: reward_shift + reward_scale * right

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.overrides = self.np_random.uniform(-1, 1), self.outlier(next(self.counter))
        self.observation = self.observe(self.x)
        self.observation[0] = self.overrides.get("reading", self.observation[0])
        return self.observation, {}

    def step(self, action):
        reward = self.overrides.get("reward", self.reward_for(action == (self.x > 0)))
        return self.observation, reward, True, False, {}


def train_agent(algo, **task):
    """Return a trained agent, and observations on both sides of 0."""
    counter = itertools.count()
    agent = make_small_agent(algo, lambda: Sign(counter, **task)).learn(STEPS[algo])
    return agent, np.array(list(map(Sign(counter, **task).observe, XS)))


def is_sign_learned(agent, observations):
    return (agent.predict(observations, deterministic=True)[0] == (XS > 0)).all()


@pytest.mark.parametrize(
    ("algo", "reading", "when"),
    [
        ("dppo", 1e6, lambda step: step == 1000),
        ("dppo", 1e300, lambda step: step == 0),
        ("dppo", -9999, lambda step: step % 3 == 0),
        ("qrdqn", float(np.finfo(np.float32).max), lambda step: step < 300 or step % 10 == 0),
    ],
)
def test_outlier_or_sentinel_observation_does_not_prevent_learning(algo, reading, when):
    assert is_sign_learned(
        *train_agent(algo, outlier=lambda step: {"reading": reading} if when(step) else {})
    )


def test_constant_feature_does_not_affect_actions():
    agent, observations = train_agent("dppo")
    changed = observations + np.array([0, 10])
    assert is_sign_learned(agent, changed)
    before, after = (agent.return_distribution(each).values for each in (observations, changed))
    np.testing.assert_array_equal(before, after)


def test_constant_discrete_feature_does_not_affect_network_inputs():
    def make_env():
        space = spaces.Tuple([Sign.observation_space, spaces.Discrete(3), spaces.MultiBinary(1)])
        sign = Sign(itertools.count())
        return gym.wrappers.TransformObservation(sign, lambda x: (x, 1, np.int8([0])), space)

    predictor = make_small_agent("dqn", make_env).learn(128)._state.predictor
    observations = [([0.5, 1000], 1, [0]), ([0.5, 1000], 2, [1]), ([0.7, 1000], 1, [0])]
    obs, _ = predictor.env_spec.observations.read_batch(observations)
    inputs = jax.jit(lambda inputs, obs: jax.vmap(inputs)(obs))(predictor.model.inputs, obs)
    original, new_categories, new_number = np.column_stack(list(inputs.values())).tolist()
    assert original == new_categories != new_number


def test_float32_feature_with_offset_is_exported_as_float32():
    def make_float32_env():
        sign = Sign(itertools.count(), shift=101_325, scale=3)
        return gym.wrappers.DtypeObservation(sign, np.float32)

    assert (
        Signature(make_small_agent("dppo", make_float32_env).learn(512)._state.predictor)
        .inputs[0]
        .dtype
        == "float32"
    )


def test_timestamp_keeps_precision_in_checkpoint_and_onnx(command):
    agent, observations = train_agent("dppo", shift=1.7e9, scale=30)
    agent.save("stamp.ogive")
    assert is_sign_learned(ogive.load("stamp.ogive"), observations)
    require_extra("onnx")
    assert "float64" in command("export stamp.ogive --onnx stamp.onnx")
    action, *_ = open_session("stamp.onnx").run(None, {"observation": observations})
    assert (action == (XS > 0)).all()


@pytest.mark.parametrize(("algo", "at"), [("dppo", 3), ("dppo", 700), ("qrdqn", 700), ("c51", 3)])
def test_single_outlier_reward_does_not_prevent_learning(algo, at):
    outlier = {"reading": 5, "reward": -1e6}
    agent, observations = train_agent(algo, outlier=lambda step: outlier if step == at else {})
    assert is_sign_learned(agent, observations)


@pytest.mark.parametrize(
    ("algo", "parameter", "power"),
    [
        ("dppo", "reward_shift", 9),
        ("qrdqn", "reward_shift", 9),
        ("c51", "reward_shift", 3),
        ("qrdqn", "shift", 9),
        ("c51", "scale", -6),
        ("qrdqn", "reward_scale", 9),
        ("dppo", "reward_scale", -6),
    ],
)
def test_learning_is_invariant_to_shift_and_scale(algo, parameter, power):
    agent, observations = train_agent(algo, **{parameter: 10.0**power})
    assert is_sign_learned(agent, observations)
    reward_for = Sign(None, **{parameter: 10.0**power}).reward_for
    error = agent.return_distribution(observations[[0, -1]]).mean() - reward_for(1)
    assert np.abs(error).max() < 0.25 * (reward_for(1) - reward_for(0))


def test_agent_with_shifted_rewards_resumes_after_loading(tmp_path):
    agent, observations = train_agent("qrdqn", reward_shift=1e9)
    agent.save(tmp_path / "shifted.ogive")
    loaded = ogive.load(
        tmp_path / "shifted.ogive", lambda: Sign(itertools.count(), reward_shift=1e9)
    )
    assert loaded.learn(256).return_distribution(observations[0]).mean() - 1e9 == pytest.approx(
        1, abs=0.25
    )


class Penalties(gym.Env):
    """Four actions: the one matching the cue has reward 1, and the last has reward -1000."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.integers(3)
        return self.cue, {}

    def step(self, action):
        reward = -1000.0 if action == 3 else float(action == self.cue)
        self.time, self.cue = self.time + 1, self.np_random.integers(3)
        return self.cue, reward, False, self.time == 200, {}


def test_exploration_penalties_do_not_affect_other_action_targets():
    agent = make_small_agent("qrdqn", Penalties).learn(5000)
    assert agent.predict([0, 1, 2], deterministic=True)[0].tolist() == [0, 1, 2]
