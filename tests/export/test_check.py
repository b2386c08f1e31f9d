"""Export verification accepts rounding errors, and rejects any larger difference."""

import numpy as np
import pytest
from export.helpers import VECTOR, make_time_limited_env, make_untrained_agent, randomize_weights
from extras import require_extra
from gymnasium import spaces

from ogive.core.observations import MASK
from ogive.export.probes import OUTLIER_COUNT, sample_probes
from ogive.export.signature import Signature

check = require_extra("onnx", "ogive.export.check")


def verify_perturbed(monkeypatch, agent, perturb=lambda *outputs: outputs):
    """Verify a fake graph whose outputs are the agent's, transformed by `perturb`."""
    predictor, signature = agent._state.predictor, Signature(agent._state.predictor)
    obs = sample_probes(predictor)
    observation, mask = signature.to_predict_observation(obs), obs.get(MASK)
    z = predictor.predict_distribution(observation, None, mask)
    expected = predictor.predict(observation, mask, None)[0], z.values, z.weights
    monkeypatch.setattr(check, "run_graph", lambda *_: {1: expected, 7: perturb(*expected)})
    check.verify_graph(b"", predictor, signature)


@pytest.fixture(scope="module")
def c51():
    return randomize_weights(make_untrained_agent("c51", make_time_limited_env))


@pytest.mark.parametrize(
    ("perturb", "message"),
    [
        (lambda a, v, w: ((a + 1) % 4, v, w), "actions in batches of 7"),
        (lambda a, v, w: (a + 4, v, w), "actions"),
        (lambda a, v, w: (a[:, None], v, w), "shapes"),
        (lambda a, v, w: (a, v + 2e-4, w), "values"),
        (lambda a, v, w: (a, v * np.nan, w), "values"),
        (lambda a, v, w: (a, v, w[:, ::-1]), "weights"),
    ],
)
def test_incorrect_output_fails_verification(monkeypatch, c51, perturb, message):
    with pytest.raises(check.MismatchError, match=message):
        verify_perturbed(monkeypatch, c51, perturb)


def test_tolerance_scales_with_return_magnitude(monkeypatch):
    agent = randomize_weights(make_untrained_agent("c51", make_time_limited_env), unit=1e6)
    verify_perturbed(monkeypatch, agent, lambda a, v, w: (a, v + 1, w))
    with pytest.raises(check.MismatchError, match="values"):
        verify_perturbed(monkeypatch, agent, lambda a, v, w: (a, v + 200, w))


def test_tie_accepts_any_unmasked_action(monkeypatch):
    agent = make_untrained_agent("dqn", lambda: make_time_limited_env(masked=True)).learn(1)
    mask = sample_probes(agent._state.predictor)[MASK]
    last_allowed = 3 - mask[:, ::-1].argmax(axis=-1)
    verify_perturbed(monkeypatch, agent, lambda a, v, w: (last_allowed, v, w))
    with pytest.raises(check.MismatchError, match="actions"):
        verify_perturbed(monkeypatch, agent, lambda a, v, w: (mask.argmin(axis=-1), v, w))


def test_continuous_action_must_be_within_tolerance(monkeypatch):
    agent = randomize_weights(
        make_untrained_agent("ppo", lambda: make_time_limited_env(VECTOR, spaces.Box(-2, 2, (1,))))
    )
    verify_perturbed(monkeypatch, agent, lambda a, v, w: (a + 5e-5, v, w))
    with pytest.raises(check.MismatchError, match="actions"):
        verify_perturbed(monkeypatch, agent, lambda a, v, w: (a + 1.5e-4, v, w))


def test_probes_follow_observation_statistics():
    samples = sample_probes(
        randomize_weights(
            make_untrained_agent("c51", make_time_limited_env), center=1000
        )._state.predictor
    )["observation"]
    inliers = samples[:-OUTLIER_COUNT]
    assert np.abs(inliers - 1000).max() < 10 < np.abs(samples - 1000).max()
    assert inliers.std(axis=0).min() > 0.5
