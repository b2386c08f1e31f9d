"""Tunes each problem's rule by the cross-entropy method, and scores policies on shared episodes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from problems import PROBLEMS, Problem, State

import ogive

RULES_FILE = Path(__file__).parents[1] / "results" / "operations" / "rules.json"
TUNING_SEED, TEST_SEED = 100, 0
TUNING_STEPS, TEST_STEPS = 60_000, 400_000
POPULATION, ELITE_COUNT = 48, 8


def sample_episodes(problem: Problem, steps: int, seed: int) -> np.ndarray:
    """Return the noise of episodes of `steps` in total, as [time, feature, episode]."""
    rng = np.random.default_rng(seed)
    return np.stack([problem.sample_noise(rng) for _ in range(steps // problem.horizon)], axis=-1)


def simulate_returns(
    problem: Problem, select_action: Callable[[State], Any], noise: np.ndarray
) -> np.ndarray:
    """Return each episode's return when `select_action` acts on the whole batch."""
    state, total = problem.get_initial_state(noise[0]), np.zeros(noise.shape[-1])
    for step_noise in noise:
        state = tuple(np.broadcast_to(feature, total.shape) for feature in state)
        state, reward = problem.transition(state, select_action(state), step_noise)
        total += reward
    return total


def compute_score(problem: Problem, returns: np.ndarray) -> float:
    """Return the problem's measure of `returns`: per step, unless its episodes terminate."""
    score = returns.mean() if problem.risk == "mean" else ogive.Distribution(returns).cvar(0.1)
    return float(score / (1 if problem.terminates else problem.horizon))


def tune_rule(problem: Problem) -> list[float]:
    """Return the parameters that score best on episodes that no test uses."""
    rng, mean = np.random.default_rng(TUNING_SEED), np.array(problem.initial_parameters, float)
    std = np.broadcast_to(problem.parameter_std, mean.shape)
    for iteration in range(8 + 2 * len(mean)):
        noise = sample_episodes(problem, TUNING_STEPS, TUNING_SEED + iteration)
        candidates = rng.normal(mean, std, (POPULATION, len(mean)))
        parameters = np.repeat(candidates, noise.shape[-1], axis=0).T
        returns = simulate_returns(
            problem,
            lambda state, parameters=parameters: problem.apply_rule(parameters, state),
            np.tile(noise, POPULATION),
        )
        scores = [compute_score(problem, row) for row in returns.reshape(POPULATION, -1)]
        elite = candidates[np.argsort(scores)[-ELITE_COUNT:]]
        mean, std = 0.3 * mean + 0.7 * elite.mean(axis=0), 0.7 * std + 0.3 * elite.std(axis=0)
    return mean.round(3).tolist()


@dataclass
class Rule:
    """A problem's rule as a user would pass it to Ogive: a function of one observation."""

    problem: Problem
    parameters: np.ndarray

    @staticmethod
    def load(name: str, *, is_poor: bool = False) -> "Rule":
        problem = PROBLEMS[name]()
        tuned = json.loads(RULES_FILE.read_text())[name]
        return Rule(problem, np.array(problem.poor_parameters if is_poor else tuned, float))

    def __call__(self, observation: np.ndarray) -> Any:
        space = self.problem.action_space
        action = np.array(self.problem.apply_rule(self.parameters, observation), space.dtype)
        return action[0] if isinstance(space, spaces.Discrete) else action

    def simulate_returns(self, noise: np.ndarray) -> np.ndarray:
        parameters = self.parameters[:, None]
        return simulate_returns(
            self.problem, lambda state: self.problem.apply_rule(parameters, state), noise
        )
