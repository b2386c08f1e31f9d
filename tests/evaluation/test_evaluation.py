import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from odd_envs import Counter
from toy_tasks import have_same_weights, make_small_agent, train_and_log

import ogive


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_are_split_evenly_across_envs(mode):
    envs = SyncVectorEnv([lambda: Counter(1), lambda: Counter(100)], autoreset_mode=mode)
    result = ogive.evaluate(make_small_agent("ppo", Counter), envs, episodes=10)
    assert sorted(result.lengths) == [1] * 5 + [100] * 5
    assert sorted(result.returns) == [1] * 5 + [5050] * 5


def test_scores_are_raw_and_use_the_agents_env_kwargs():
    agent = make_small_agent("ppo", Counter, env_kwargs={"length": 4}, clip_rewards=True, gamma=0.1)
    assert ogive.evaluate(agent, Counter, episodes=13).returns.tolist() == [10] * 13
    assert ogive.evaluate(agent, Counter, env_kwargs={"length": 3}).mean() == 6
    assert ogive.evaluate(agent, lambda: Counter(1)).mean() == 1


def test_evaluation_is_seeded_and_does_not_modify_agent():
    agent, twin = (make_small_agent("dppo", "CartPole-v1").learn(512) for _ in range(2))
    first, again, other = (
        ogive.evaluate(agent, "CartPole-v1", seed=seed, deterministic=False).returns.tolist()
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert have_same_weights(agent.learn(512), twin.learn(512))


def test_endless_episode_is_reported_without_stopping_training():
    agent = make_small_agent("ppo", lambda: Counter(10**9), eval_interval=500, eval_max_steps=50)
    with pytest.raises(ogive.OgiveError, match="At step 50 of an evaluation episode"):
        ogive.evaluate(agent, Counter(10**9))
    with pytest.warns(UserWarning, match="continues without this evaluation"):
        assert agent.learn(1024).steps == 1024


def test_periodic_evaluation_requires_separate_instance():
    env = Counter()
    with pytest.raises(ogive.OgiveError, match="needs eval_env"):
        make_small_agent("ppo", env, eval_interval=100)
    with pytest.raises(ogive.OgiveError, match="Give a second one"):
        make_small_agent("ppo", env, eval_env=env)
    rows = train_and_log(
        make_small_agent("ppo", env, eval_env=Counter(3), eval_interval=1024), 2048
    )
    scores = {row["time/total_timesteps"]: row.get("eval/mean_reward") for row in rows}
    assert scores == {512: None, 1024: 6, 1536: None, 2048: 6}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Acrobot-v1",), "observation space"),
        (("CartPole-v1", 0), "episodes must be a whole number"),
        (("CartPole-v1", 1e12), "past the limit"),
        (("CartPole-v1", 1, -1), "seed must be"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ogive.OgiveError, match=message):
        ogive.evaluate(make_small_agent("ppo", "CartPole-v1"), *arguments)
