"""Policy gradient algorithms that collect a rollout while they update on the previous one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_tasks import (
    ONLY_STATE,
    Bandit,
    Sides,
    assert_solves_sides,
    have_same_weights,
    make_small_agent,
)

import ogive
from ogive.algorithms.base import Schedule
from ogive.core.trajectory import LOG_PROB, Minibatches, Trajectory


def test_overlap_learns_and_resumes_exactly_with_pending_rollout(tmp_path):
    agent = make_small_agent("dppo", overlap=True, total_steps=8192).learn(2048)
    agent.save(tmp_path / "early.ogive")
    assert agent._state.trainer.state.carry["rollout"]
    assert have_same_weights(ogive.load(tmp_path / "early.ogive", Sides).learn(), agent.learn())
    assert not agent._state.trainer.state.carry["rollout"]
    assert_solves_sides(agent)


def test_stale_rollout_is_importance_weighted_to_current_policy():
    """The second of two steps has its action as the reward. π is uniform, and μ(1) = 0.8."""
    trainer = make_small_agent("ppo", lambda: Bandit(None), gamma=1, gae_lambda=0.4)._state.trainer
    action = np.int32([[1] * 5, [1, 1, 1, 1, 0]])
    obs, second = {"observation": np.tile(ONLY_STATE, (2, 5, 1))}, np.arange(10).reshape(2, 5) > 4
    log_probs = {LOG_PROB: np.log(np.where(action, 0.8, 0.2))}
    rollout = Trajectory(
        obs,
        action,
        1.0 * (action * second)[..., None],
        obs,
        second,
        ~second,
        second | True,
        log_probs,
    )
    schedule = Schedule(jnp.float32(1), jnp.float32([0, 1]))
    arguments = trainer.state.learner, Minibatches(rollout, np.arange(10)[None]), schedule, 0
    samples = jax.device_get(trainer._learner.prepare(*arguments)[1])
    weights, targets = samples.steps.weight.reshape(2, 5), samples.targets.values.reshape(2, 5)
    assert np.average(targets[1], weights=weights[1]) == pytest.approx(0.5, abs=0.01)
    assert targets[0].mean() == pytest.approx(0.4 * 0.5, abs=0.01)
