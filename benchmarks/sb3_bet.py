"""sb3-contrib's QR-DQN on the bet of 1 (90%) or -2, against a sure 0.5. Prints as `risk.py bet`.

It has its own defaults, and so κ = 1, with a rate, a target period and 32 quantiles that suit
so short a run.
"""

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import QRDQN

STEPS, SEEDS, QUANTILES = 10_000, range(5), 32


class Bet(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple:
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> tuple:
        paid = (-2 if self.np_random.random() < 0.1 else 1) if action else 0.5
        return np.ones(1, np.float32), self.scale * paid, True, False, {}


def outcome(scale: float, seed: int) -> tuple[float, float, bool]:
    settings = {"learning_rate": 1e-3, "target_update_interval": 256}
    networks = {"n_quantiles": QUANTILES}
    model = QRDQN("MlpPolicy", Bet(scale), policy_kwargs=networks, seed=seed, **settings)
    quantiles = model.learn(STEPS).quantile_net(torch.ones(1, 1)).detach().numpy()[0] / scale
    sure, bet = np.sort(quantiles, axis=0).T
    tail = np.clip(0.1 * QUANTILES - np.arange(QUANTILES), 0, 1)
    return bet.mean() - 0.7, np.average(bet, weights=tail) + 2, bet.mean() > sure.mean()


torch.set_num_threads(1)
for scale in (0.01, 1, 1000):
    *errors, bets = np.array([outcome(scale, seed) for seed in SEEDS]).T
    cells = ["; ".join(f"{error / 0.03:+.1f}" for error in each) for each in errors]
    print(f"| sb3-contrib | {scale} |", " | ".join(cells), f"| {bets.sum():.0f} |", flush=True)
