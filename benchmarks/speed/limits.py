"""The most steps per second that a benchmark's arithmetic and simulator allow on this machine."""

import math
import time
from importlib import import_module
from itertools import pairwise

import gymnasium as gym
import numpy as np

CORES = 2
NATURE = [20 * 20 * 32 * 256, 9 * 9 * 64 * 512, 7 * 7 * 64 * 576]
"""Multiplications in each convolution: positions, times channels, times the kernel's inputs."""


def dense(*widths: int) -> list[int]:
    return [inputs * outputs for inputs, outputs in pairwise(widths)]


def read(layers: list[int]) -> int:
    return 2 * sum(layers)


def trained(layers: list[int]) -> int:
    """Forwards, then each layer's gradient in its weights and, but for the first, its inputs."""
    return 3 * read(layers) - read(layers[:1])


def operations(benchmark: str) -> float:
    """Floating-point operations in matrix products, for each step of the environment."""
    if benchmark in ("dppo", "dtrpo"):
        policy, critic = dense(11, 256, 256, 3), dense(11, 256, 256, 64)
        shared = 2 * read(policy) + 2 * read(critic) + 10 * trained(critic)
        if benchmark == "dppo":
            return shared + 10 * trained(policy)
        # The gradient, ten Fisher products that go forwards and back, and one trial step.
        return shared + 21 * (trained(policy) - read(policy)) + read(policy)
    if "-jit" in benchmark:
        inputs, actions = (400, 3) if benchmark.endswith("breakout") else (4, 2)
        policy, critic = dense(inputs, 64, 64, actions), dense(inputs, 64, 64, 1)
        if benchmark.startswith("ppo"):
            return read(policy) + read(critic) + 8 * (trained(policy) + trained(critic))
        return 256 / 16 * (read(policy) + trained(policy)) + read(policy)
    if benchmark in ("sac", "tqc"):
        actor, critic = (
            dense(17, 256, 256, 12),
            dense(23, 256, 256, 25 if benchmark == "tqc" else 1),
        )
        targets, ascent = read(actor) + 2 * read(critic), trained(actor) + 4 * read(critic)
        return 256 * (targets + 2 * trained(critic) + ascent) + read(actor)
    if benchmark in ("ddpg", "d4pg"):
        actor, critic = (
            dense(17, 256, 256, 6),
            dense(23, 256, 256, 51 if benchmark == "d4pg" else 1),
        )
        targets, ascent = read(actor) + read(critic), trained(actor) + 2 * read(critic)
        return 256 * (targets + trained(critic) + ascent) + read(actor)
    batch, extra = 32, 0
    if benchmark == "qrdqn":
        network, batch = dense(4, 256, 256, 2 * 64), 64
    elif benchmark == "qrdqn-pong":
        network = NATURE + dense(3136, 512, 6 * 200)
    else:
        level = sum(dense(64, 3136, 512, 6))
        network, extra = [*NATURE, 3136 * 32, 32 * level], read([31 * level])
    return batch / 4 * (read(network) + trained(network) + extra) + read(network)


def matrix_rate() -> float:
    """Operations per second in large float32 products, on every core."""
    square, began = np.ones((1024, 1024), np.float32), time.perf_counter()
    for _ in range(16):
        square @ square
    return 16 * 2 * 1024**3 / (time.perf_counter() - began)


def simulator_rate(name: str) -> float:
    """Steps per second of the bare environment, on one core. One inside `jit` counts as free."""
    if name.startswith("gymnax/"):
        return math.inf
    if name.startswith("ALE/"):
        import_module("ale_py")
    with gym.make(name) as env:
        env.reset(seed=0)
        actions = [env.action_space.sample() for _ in range(500)]
        began = time.perf_counter()
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        return len(actions) / (time.perf_counter() - began)


def limit(benchmark: str, matrix: float, simulator: float) -> float:
    """With every core always busy, and the simulator on one at a time."""
    return min(simulator, 1 / (operations(benchmark) / matrix + 1 / (CORES * simulator)))
