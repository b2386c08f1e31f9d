"""Compares graphs with `predict`, on observations that export verification did not use."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export.helpers import (
    VECTOR,
    make_time_limited_env,
    make_untrained_agent,
    open_session,
    randomize_until_action_varies,
    randomize_weights,
)
from extras import require_extra
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from ogive.distributions.risk import _tabulate_cpw
from ogive.export.substitutes import interpolate_linear
from ogive.export.writing import write_onnx

onnx = require_extra("onnx", "onnx")

ROWS = 19
TORQUES = spaces.Box(np.array([[-2.0, 0], [5, -1]]), np.array([[2.0, 9], [6, 0]]), dtype=float)
FRAMES = spaces.Box(0, 255, (2, 36, 36), np.uint8)
GRID = spaces.Box(0, 255, (6, 6, 2), np.uint8)
NESTED = spaces.Dict(
    grid=spaces.Box(0, 1, (4, 4, 2), bool),
    rest=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
)


class Pooling(eqx.Module):
    convolution: eqx.nn.Conv2d

    def __call__(self, image):
        features = self.convolution(jnp.pad(image, ((0, 0), (1, 0), (0, 2))))
        return eqx.nn.MaxPool2d(3, 2, padding=1)(features)


def make_pooling_encoder(space, key):
    return Pooling(eqx.nn.Conv2d(2, 2, 2, key=key))


def sample_observations(agent, env):
    env = agent.wrap(env)
    steps = [env.reset(seed=1)[0], *(env.step(None)[0] for _ in range(ROWS - 1))]
    space = env.observation_space
    return concatenate(space, steps, create_empty_array(space, ROWS))


def assert_graph_matches(agent, file, observation, feed, mask=None, unit=1.0):
    onnx.checker.check_model(file, full_check=True)
    expected, _ = agent.predict(observation, deterministic=True, action_mask=mask)
    z = agent.return_distribution(observation, action_mask=mask)
    assert len(np.unique(expected, axis=0)) > 1, "a constant action would prove little"
    session = open_session(file)
    for rows in (slice(1), slice(None)):
        action, values, weights = session.run(None, {key: each[rows] for key, each in feed.items()})
        np.testing.assert_allclose(action, expected[rows], rtol=0, atol=1e-4, strict=True)
        np.testing.assert_allclose(values, z.values[rows], rtol=1e-5, atol=1e-4 * unit)
        np.testing.assert_allclose(weights, z.weights[rows], rtol=0, atol=1e-4)


POOLED = {"image_encoder": "pooled", "risk": "cpw:0.71"}
CASES = {
    "a box of actions": ("dppo", VECTOR, TORQUES, {"head": "fqf", "time_limit": "horizon"}),
    "several choices": ("ppo", VECTOR, spaces.MultiDiscrete([2, 5], start=[3, -1]), {}),
    "rainbow": ("rainbow", VECTOR, spaces.Discrete(4, start=-2), {"risk": "wang:-0.75"}),
    "frames": ("d4pg", FRAMES, spaces.Box(-90, 90, (2,), np.int16), {}),
    "a pooled grid, and a table of risk": ("c51", GRID, None, POOLED),
    "batch normalization": ("xqc", VECTOR, TORQUES, {"batch_norm": True, "hidden_sizes": (8, 8)}),
    "an encoder": ("iqn", spaces.Box(-1, 1, (2, 4, 4)), None, {"encoder": make_pooling_encoder}),
}


@pytest.mark.parametrize("case", CASES)
def test_graph_matches_agent_for_box_observation(case, tmp_path):
    algo, observations, actions, settings = CASES[case]
    agent = make_untrained_agent(
        algo, lambda: make_time_limited_env(observations, actions), **settings
    )
    center = 128 * (observations.dtype == np.uint8)
    observation = sample_observations(agent, make_time_limited_env(observations, actions))
    agent, file = (
        randomize_until_action_varies(agent, observation, center=center),
        tmp_path / "agent.onnx",
    )
    write_onnx(agent._state._saved, file)
    assert_graph_matches(agent, file, observation, {"observation": observation.astype(np.float32)})


MIXED_ACTIONS = spaces.Dict(
    amount=TORQUES, tools=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])
)


@pytest.mark.parametrize(
    ("algo", "actions", "names"),
    [
        ("dppo", MIXED_ACTIONS, ["action.amount", "action.tools.0", "action.tools.1"]),
        ("qrdqn", spaces.MultiDiscrete([2, 3], start=[0, 4]), ["action"]),
    ],
)
def test_graph_carries_recurrent_state_and_outputs_each_action_part(algo, actions, names, tmp_path):
    agent = randomize_weights(
        make_untrained_agent(
            algo, lambda: make_time_limited_env(VECTOR, actions), memory="gru", memory_size=4
        )
    )
    write_onnx(agent._state._saved, tmp_path / "agent.onnx")
    session, state = open_session(tmp_path / "agent.onnx"), None
    assert [each.name for each in session.get_outputs()] == [
        *names,
        "values",
        "weights",
        "next_state",
    ]
    graph_state = np.zeros((ROWS, session.get_inputs()[-1].shape[1]), np.float32)
    for observation in np.random.default_rng(0).standard_normal((4, ROWS, 3), np.float32):
        z = agent.return_distribution(observation, state=state)
        action, state = agent.predict(observation, state, deterministic=True)
        *parts, values, _, graph_state = session.run(
            None, {"observation": observation, "state": graph_state}
        )
        for actual, expected in zip(parts, jax.tree.leaves(action), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
        np.testing.assert_allclose(
            np.hstack([values, graph_state]), np.hstack([z.values, state]), atol=1e-4
        )


def test_graph_supports_masks_budgets_and_large_values(tmp_path):
    settings = {"risk": "cvar:0.3", "time_limit": "termination", "risk_scope": "episode"}
    agent = make_untrained_agent(
        "qrdqn", lambda: make_time_limited_env(masked=True), **settings
    ).learn(1)
    agent, file = randomize_weights(agent, center=1000, unit=1e5), tmp_path / "agent.onnx"
    (budget,) = agent._state.predictor.augmentations
    agent._state.predictor.augmentations = (
        budget.restore_state({"start": 5, "lowest": -10, "highest": 30}),
    )
    write_onnx(agent._state._saved, file)
    rng = np.random.default_rng(1)
    observation = rng.normal(1000, 1, (ROWS, 4)).astype(np.float32)
    mask = rng.permuted(np.tile([True, True, False, False], (ROWS, 1)), axis=1)
    feed = {"observation": observation, "action_mask": mask}
    assert_graph_matches(agent, file, observation, feed, mask, unit=1e4)

    metadata = json.loads(onnx.load(file).metadata_props[0].value)
    assert metadata["budget"] == {"start": 5, "low": -30, "high": 50}
    assert (metadata["gamma"], metadata["risk"]) == (agent.config.gamma, "cvar:0.3")


def test_each_observation_leaf_is_graph_input(tmp_path):
    actions = spaces.MultiBinary(3)
    settings = {"risk": "cvar:0.3", "time_limit": "termination", "head": "categorical"}
    agent = make_untrained_agent("dppo", lambda: make_time_limited_env(NESTED, actions), **settings)
    observation = sample_observations(agent, make_time_limited_env(NESTED, actions))
    write_onnx(
        randomize_until_action_varies(agent, observation)._state._saved, tmp_path / "agent.onnx"
    )
    inner = observation["observation"]
    feed = {
        "observation.budget": observation["budget"],
        "observation.observation.grid": inner["grid"].astype(np.float32),
        "observation.observation.rest.0": inner["rest"][0],
        "observation.observation.rest.1": inner["rest"][1].astype(np.float32),
    }
    assert_graph_matches(agent, tmp_path / "agent.onnx", observation, feed)


def test_interp_substitute_matches_numpy():
    xs, ys = (table.astype(np.float32) for table in _tabulate_cpw(0.71))
    x = np.concatenate([np.linspace(0, 1, 999)[:-1], xs[:-3000:91], [1e-9]], dtype=np.float32)
    np.testing.assert_allclose(
        jax.jit(interpolate_linear)(x, xs, ys), np.interp(x, xs, ys), atol=1e-6
    )
