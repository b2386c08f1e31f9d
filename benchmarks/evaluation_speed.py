"""The CPU time of `evaluate`, as a multiple of a plain loop's, on a cheap Python simulator.

    python benchmarks/evaluation_speed.py [--episodes 300 10] [--repeats 5]

The two alternate, after one call that compiles. The median ratio and its range are printed.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import ogive


class Battery(gym.Env):
    """Buys, holds or sells one unit at a noisy price, for 100 to 200 steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time, self.charge, self.price = 0, 0.5, 1.0
        self.length = int(self.np_random.integers(100, 201))
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        charge = min(max(self.charge + 0.1 * (int(action) - 1), 0.0), 1.0)
        reward, self.charge = (self.charge - charge) * self.price, charge
        self.price += 0.1 * (1 - self.price) + self.np_random.normal(0, 0.1)
        self.time += 1
        return self.observe(), reward, False, self.time == self.length, {}

    def observe(self) -> np.ndarray:
        phase = self.time / 4
        return np.array([self.charge, self.price, math.sin(phase), math.cos(phase)], np.float32)


def select_action(observation: np.ndarray) -> int:
    return 2 if observation[1] < 1 else 0


def run_plain_loop(policy: Callable, episodes: int) -> int:
    env, step_count = Battery(), 0
    for seed in range(episodes):
        (observation, _), is_done = env.reset(seed=seed), False
        while not is_done:
            observation, _, terminated, truncated, _ = env.step(policy(observation))
            is_done, step_count = terminated or truncated, step_count + 1
    return step_count


def run_evaluation(policy: Any, episodes: int) -> int:
    return ogive.evaluate(policy, Battery, episodes).lengths.sum()


def measure_step_seconds(run: Callable[[], int]) -> float:
    start, step_count = time.process_time(), run()
    return (time.process_time() - start) / step_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=[300, 10])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    cases = {
        "agent": (ogive.Agent("dppo", Battery), lambda _: 1),
        "function": (select_action, select_action),
    }
    for episodes in options.episodes:
        for name, (policy, baseline) in cases.items():
            runs = (
                partial(run_evaluation, policy, episodes),
                partial(run_plain_loop, baseline, episodes),
            )
            runs[0]()
            pairs = [[*map(measure_step_seconds, runs)] for _ in range(options.repeats)]
            ratios = [ours / plain for ours, plain in pairs]
            ours, plain = np.median(pairs, axis=0) * 1e6
            print(
                f"{name:<9}{episodes:>4} episodes: {ours:6.1f} µs a step against {plain:.1f}, "
                f"{statistics.median(ratios):.1f} times ({min(ratios):.1f} to {max(ratios):.1f})"
            )


if __name__ == "__main__":
    main()
