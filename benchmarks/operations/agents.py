"""The agents that are compared with each problem's rule, and their scores."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from problems import PROBLEMS, Problem, State
from rules import TEST_SEED, TEST_STEPS, Rule, compute_score, sample_episodes, simulate_returns

import ogive

TAIL_RISK, TAIL_STEPS = "cvar:0.1", 160_000


class Variant(NamedTuple):
    steps: int = 2_000_000
    algo: str | None = "dppo"
    """None for the off-policy agent that the manual recommends."""
    baseline: str | None = None
    risk: str | None = None
    """The measure that is maximized, if it is not the problem's own."""


VARIANTS = {
    "dppo": Variant(),
    "off-policy": Variant(300_000, None),
    "sb3-ppo": Variant(algo="sb3"),
    "baseline-100k": Variant(100_000, baseline="tuned"),
    "baseline": Variant(baseline="tuned"),
    "poor-baseline": Variant(baseline="poor"),
    "cvar": Variant(risk=TAIL_RISK),
    "neutral": Variant(risk="mean"),
}
"""The last two are scored by their CVaR."""


class Sb3Policy:
    """Stable-Baselines3's default PPO, with `VecNormalize`, on 8 environments."""

    def __init__(self, problem_class: type[Problem], steps: int, seed: int) -> None:
        from stable_baselines3 import PPO
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        self._env = VecNormalize(make_vec_env(problem_class, 8, seed))
        self._model = PPO("MlpPolicy", self._env, seed=seed).learn(steps)

    def predict(self, observation: np.ndarray, deterministic: bool = True) -> Any:
        return self._model.predict(self._env.normalize_obs(observation), deterministic=True)


def train_policy(name: str, variant: Variant, seed: int) -> Any:
    """Return the policy that `variant` learns on the problem `name`, with default settings."""
    problem_class = PROBLEMS[name]
    if variant.algo == "sb3":
        return Sb3Policy(problem_class, variant.steps, seed)
    algo = variant.algo or (
        "xqc" if isinstance(problem_class.action_space, spaces.Box) else "qrdqn"
    )
    baseline = variant.baseline and Rule.load(name, is_poor=variant.baseline == "poor")
    risk = variant.risk or problem_class.risk
    agent = ogive.Agent(algo, problem_class, baseline=baseline, risk=risk, seed=seed)
    return agent.learn(variant.steps)


def score_policy(name: str, variant: Variant, policy: Any) -> tuple[float, float]:
    """Return the scores of `policy` and of the rule, on the same test episodes."""
    problem, rule = PROBLEMS[name](), Rule.load(name)
    if variant.risk or problem.risk != "mean":  # `compare` tracks the agent's budget
        policies, episodes = {"policy": policy, "rule": rule}, TAIL_STEPS // problem.horizon
        results = ogive.compare(policies, type(problem), episodes, TEST_SEED)
        return float(results["policy"].risk(TAIL_RISK)), float(results["rule"].risk(TAIL_RISK))

    def select_actions(state: State) -> np.ndarray:
        actions, _ = policy.predict(np.stack(state, -1).astype(np.float32), deterministic=True)
        return actions.reshape(len(actions), -1).T

    noise = sample_episodes(problem, TEST_STEPS, TEST_SEED)
    returns = simulate_returns(problem, select_actions, noise), rule.simulate_returns(noise)
    return compute_score(problem, returns[0]), compute_score(problem, returns[1])
