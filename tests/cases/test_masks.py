"""Action masks apply in training, `predict` and ONNX, and are never silently ignored."""

import gymnasium as gym
import numpy as np
import pytest
from export.helpers import open_session
from extras import require_extra
from gymnasium import spaces
from toy_tasks import make_small_agent

import ogive


class InfoMaskEnv(gym.Env):
    """Reward rises with the action. After the first step, each dimension's highest is invalid."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)
    mask = np.int8([1, 1, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(None)

    def step(self, action):
        assert self.time == 0 or np.all(action < np.asarray(self.counts) - 1), "an illegal action"
        self.time += 1
        observation, info = self.observe(self.mask)
        return observation, float(np.sum(action)), self.time == 4, False, info

    counts = 3

    def observe(self, mask):
        return np.float32([0]), {} if mask is None else {"action_mask": mask}


class ObservationMaskEnv(InfoMaskEnv):
    observation_space = spaces.Dict(
        {"action_mask": spaces.Box(0, 1, (3,), np.int8), "observation": spaces.Box(0, 1, (1,))}
    )

    def observe(self, mask):
        allowed = np.int8([1, 1, 1]) if mask is None else mask
        return {"action_mask": allowed, "observation": np.float32([0])}, {}


class MultiDiscreteMaskEnv(InfoMaskEnv):
    action_space, counts, mask = spaces.MultiDiscrete([3, 2]), (3, 2), np.int8([1, 1, 0, 1, 0])


def export_session(agent, command):
    agent.save("agent.ogive")
    require_extra("onnx")
    command("export agent.ogive --onnx agent.onnx")
    return open_session("agent.onnx")


def test_observation_mask_applies_in_predict_and_onnx(command, skip_updates):
    agent = make_small_agent("dqn", ObservationMaskEnv).learn(320)
    masks = np.int8([[0, 0, 1], [0, 1, 0], [1, 0, 0]])
    batch = {"action_mask": masks, "observation": np.zeros((3, 1))}
    assert agent.predict(batch, deterministic=True)[0].tolist() == [2, 1, 0]
    feed = {f"observation.{key}": np.float32(part) for key, part in batch.items()}
    assert export_session(agent, command).run(None, feed)[0].tolist() == [2, 1, 0]


def test_concatenated_multidiscrete_mask_applies_in_predict_and_onnx(command):
    agent = make_small_agent("ppo", MultiDiscreteMaskEnv).learn(2048)
    masks, observations = (
        np.array([MultiDiscreteMaskEnv.mask > 0, [True] * 5]),
        np.zeros((2, 1), np.float32),
    )
    expected = [[1, 0], [2, 1]]
    assert (
        agent.predict(observations, deterministic=True, action_mask=masks)[0].tolist() == expected
    )
    feed = {"observation": observations, "action_mask": masks}
    assert export_session(agent, command).run(None, feed)[0].tolist() == expected


def test_mask_absent_at_reset_is_read_and_then_required(tmp_path):
    make_small_agent("dqn", InfoMaskEnv).learn(1024).save(tmp_path / "agent.ogive")
    agent = ogive.load(tmp_path / "agent.ogive", InfoMaskEnv).learn(64)
    assert agent.predict([0], deterministic=True, action_mask=[1, 1, 0])[0] == 1
    for method in (agent.predict, agent.return_distribution):
        with pytest.raises(ogive.OgiveError, match="Give action_mask="):
            method([0])
    assert agent.return_distribution([0], 1).mean() > agent.return_distribution([0], 0).mean()


@pytest.mark.parametrize("method", ["predict", "return_distribution"])
def test_sb3_contrib_argument_name_gets_suggestion(method):
    with pytest.raises(ogive.OgiveError, match=r"'action_masks'\. Did you mean 'action_mask'"):
        getattr(make_small_agent("dqn", InfoMaskEnv), method)([0], action_masks=[1, 1, 0])
