"""EnvPool's environments, as a vector environment."""

import pytest
from extras import require_extra
from toy_tasks import make_small_agent, train_and_log

import ogive

envpool = require_extra("envpool", "envpool")


@pytest.mark.filterwarnings("error:EnvPool seeds")
def test_pool_trains_without_counting_reset_steps(skip_updates):
    def make_pool():
        return envpool.make_gymnasium("CartPole-v1", num_envs=16, max_episode_steps=5)

    last_row = train_and_log(agent := make_small_agent("dppo", make_pool()), 1)[-1]
    assert last_row["rollout/ep_rew_mean"] == last_row["rollout/ep_len_mean"] == 5
    assert agent.steps == 16 * (32 - 32 // 6)
    for env in (make_pool, "CartPole-v1"):
        assert ogive.evaluate(agent, env, 20).lengths.min() >= 5


def test_mujoco_pool_uses_mujoco_presets():
    pool, single, other = (
        make_small_agent("dppo", env).config.gamma
        for env in (envpool.make_gymnasium("Hopper-v5"), "Hopper-v5", "Pendulum-v1")
    )
    assert pool == single != other


@pytest.mark.parametrize(
    ("name", "option"), [("CartPole-v1", "batch_size"), ("Pong-v5", "reward_clip")]
)
def test_unsupported_pool_option_is_rejected(name, option):
    with pytest.raises(ogive.OgiveError, match=option):
        ogive.Agent("dppo", envpool.make_gymnasium(name, num_envs=2, **{option: 1}))
