"""The cost of a prioritized sample and its update, at 1M entries against 100k.

Run `python benchmarks/replay.py`. The shapes are HalfCheetah's, and the ratio should be under 2.
"""

import statistics
import time

import numpy as np
from gymnasium import spaces

from ogive.config.families import OffPolicySettings
from ogive.core.spec import EnvironmentSpec
from ogive.core.trajectory import Trajectory
from ogive.replay.buffer import Replay
from ogive.replay.table import ReplayOptions

SIZES = (100_000, 1_000_000)
FEATURES, ACTIONS, EPISODE, ENVS = 17, 6, 1000, 4
UPDATES, BATCH = 16, 256
RUNS, CALLS = 15, 10


def full_replay(size: int, rng: np.random.Generator) -> Replay:
    env_spec = EnvironmentSpec(
        spaces.Box(-np.inf, np.inf, (FEATURES,)), spaces.Box(-1, 1, (ACTIONS,))
    )
    settings = OffPolicySettings(
        algo="d4pg",
        head="categorical",
        buffer_size=size,
        batch_size=BATCH,
        n_step=5,
        priority="sampling",
    )
    obs = rng.standard_normal((EPISODE + 1, ENVS, FEATURES), np.float32)
    never = np.zeros((EPISODE, ENVS), bool)
    episodes = Trajectory(
        obs={"observation": obs[:-1]},
        action=rng.uniform(-1, 1, (EPISODE, ENVS, ACTIONS)),
        rewards=rng.standard_normal((EPISODE, ENVS, 1)),
        next_obs={"observation": obs[1:]},
        terminated=never,
        first=never | (np.arange(EPISODE) == 0)[:, None],
        valid=~never,
    )
    replay = Replay(env_spec, settings.build_options(ReplayOptions), ENVS)
    for _ in range(size // (EPISODE * ENVS)):
        replay.add(episodes)
    return replay


def seconds_per_call(replay: Replay, rng: np.random.Generator) -> float:
    errors = rng.exponential(size=(CALLS, UPDATES, BATCH)).astype(np.float32)
    start = time.process_time()
    for each in errors:
        _, slots = replay.sample_batches(UPDATES, 0.5, rng)
        replay.update_priorities(slots, each, 1.0)
    return (time.process_time() - start) / CALLS


def main() -> None:
    rng = np.random.default_rng(0)
    replays = [full_replay(size, rng) for size in SIZES]
    runs = [[seconds_per_call(replay, rng) for replay in replays] for _ in range(RUNS)]
    small, large = medians = [statistics.median(times) for times in zip(*runs, strict=True)]
    for size, seconds in zip(SIZES, medians, strict=True):
        print(f"{size:>9,} entries: {seconds * 1e3:.2f} ms for {UPDATES} batches of {BATCH}")
    print(f"ratio: {large / small:.2f}")


if __name__ == "__main__":
    main()
