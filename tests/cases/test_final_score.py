"""The best agent and the final score of a run do not rest on the noise of a few episodes."""

import re
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from toy_tasks import Bandit, make_small_agent, train_and_log

from ogive.evaluation.evaluate import Evaluation
from ogive.training.periodic_evaluation import PeriodicEvaluator


class Noisy(Bandit):
    """Pays a mean of 1410 whatever the action, and records the seed of each episode."""

    def __init__(self):
        super().__init__(lambda action, rng: rng.normal(1410, 505))
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)


def test_train_prints_narrow_interval_of_mean(command, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Noisy-v0", Noisy)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    output = command(
        "train qrdqn Noisy-v0 --steps 500 --set learning_starts=1e6 --set forecast_share=0"
    )
    line = re.search(
        r"Score: (\S+) \(95% interval of the mean: (\S+) to (\S+)\) over (\d+)", output
    )
    _, low, high, episode_count = map(float, line.groups())
    assert low < 1410 < high < low + 120
    assert episode_count >= 500


def test_candidates_share_episodes_and_final_score_has_its_own():
    env, seeds = Noisy(), []
    agent = make_small_agent(
        "qrdqn", Noisy, eval_env=env, eval_interval=64, learning_starts=10**6, eval_episodes=5
    )
    agent.learn(128, lambda _, metrics: seeds.extend(env.seeds) or env.seeds.clear())
    first, second, final = np.reshape(seeds, (3, 5)).tolist()
    assert first == second
    assert not set(first) & set(final)


def test_final_score_counts_repeated_episodes():
    constant = Bandit(lambda action, rng: 1.0)
    agent = make_small_agent(
        "qrdqn", Noisy, eval_env=constant, learning_starts=10**6, eval_interval=128
    )
    metrics = train_and_log(agent, 128)[-1]
    assert (metrics["eval/episodes"], metrics["eval/distinct_episodes"]) == (100, 1)
    assert "eval/mean_reward_low" not in metrics


@pytest.mark.parametrize(("gap", "expected_count"), [(0.5, 160), (20, 10)])
def test_close_comparison_plays_more_episodes(gap, expected_count, monkeypatch):
    """With 10 episodes, a gap of 0.5 is ranked wrongly in 13% of the trials."""

    def run_episodes(self, agent, settings, stream, episodes):
        shared_noise = np.random.default_rng([agent.trial]).normal(0, 5, episodes)
        noise = np.random.default_rng([agent.trial, agent.index]).normal(size=episodes)
        return Evaluation(agent.mean + shared_noise + noise, np.ones(episodes, int))

    monkeypatch.setattr(PeriodicEvaluator, "_run_episodes", run_episodes)
    settings = make_small_agent("qrdqn").config
    results = []
    for trial in range(20):
        evaluator = PeriodicEvaluator(None, None)
        for index, mean in enumerate((gap, 0), 1):
            agent = SimpleNamespace(settings=settings, trial=trial, index=index, mean=mean)
            validation = evaluator.validate_candidate(agent, None, 10_000, 1000)
        results.append(validation)
    assert all(each.gain < 0 for each in results)
    assert np.median([len(each.result.returns) for each in results]) == expected_count
