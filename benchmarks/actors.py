"""How actors scale on a simulator that makes them wait, and what a transition costs the learner.

python benchmarks/actors.py scaling [--algo dppo] [--ray HOST:PORT] [--actors 1 8]
python benchmarks/actors.py score
python benchmarks/actors.py cost
"""

import argparse
import math
import statistics
import time
from typing import Any

import gymnasium as gym

import ogive

WAIT_SECONDS = 0.02


class Waiting(gym.Wrapper):
    """Waits at each step, as the client of an outside simulator does."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        time.sleep(WAIT_SECONDS)
        return super().step(action)


def steady_speed(agent: ogive.Agent, seconds: float = 8) -> float:
    """Steps per second, once every actor has started and the learner has compiled."""
    marks: list[tuple[float, int]] = []

    def note(agent: ogive.Agent, metrics: dict[str, float]) -> bool:
        # A policy gradient has compiled all that it needs by its third round.
        updates = metrics.get("train/n_updates", math.inf if agent.steps >= 768 else 0)
        if updates >= 100 * max(agent.config.num_actors, 3):
            marks.append((time.perf_counter(), agent.steps))
        return not marks or marks[-1][0] - marks[0][0] < seconds

    agent.learn(10**9, note)
    (began, before), (ended, after) = marks[0], marks[-1]
    return (after - before) / (ended - began)


def scaling(algo: str, counts: list[int], address: str | None, repeats: int) -> None:
    settings = {"ray_address": address, "log_interval": 1}
    settings |= {"learning_starts": 0} if algo == "d4pg" else {"rollout_steps": 16}
    repeats = [
        [steady_speed(ogive.Agent(algo, Waiting, num_actors=n, **settings)) for n in counts]
        for _ in range(repeats)
    ]
    for column, count in enumerate(counts):
        speed = statistics.median(lap[column] for lap in repeats)
        ratio = statistics.median(lap[column] / lap[0] for lap in repeats)
        print(f"{count:>3} actors {speed:7.1f} steps/s {ratio:5.2f}x")


def score(counts: list[int], repeats: int) -> None:
    """`dppo`'s training return on CartPole, while it is still rising."""
    for count in counts:
        agents = (
            ogive.Agent("dppo", "CartPole-v1", num_actors=count, seed=seed, total_steps=10**5)
            for seed in range(repeats)
        )
        print(count, "actors:", *(f"{_training_return(agent, 30_000):.0f}" for agent in agents))


def _training_return(agent: ogive.Agent, steps: int) -> float:
    rows = []
    agent.learn(steps, lambda _, metrics: rows.append(metrics))
    return rows[-1]["rollout/ep_rew_mean"]


def cost() -> None:
    """CPU time of the learner's process for each step that its actors send."""
    for algo, env in (("d4pg", "Pendulum-v1"), ("qrdqn", "CartPole-v1")):
        for label, start in (("receive and store", 10**9), ("and learn", 0)):
            marks = []
            agent = ogive.Agent(algo, env, num_actors=1, learning_starts=start, log_interval=500)
            agent.learn(
                10_000,
                lambda agent, _, marks=marks: marks.append(
                    (time.process_time(), time.perf_counter(), agent.steps)
                ),
            )
            cpu, seconds, steps = (b - a for a, b in zip(marks[4], marks[-1], strict=True))
            print(f"{algo:<6}{label:<19}{1e6 * cpu / steps:6.0f} µs {steps / seconds:7.0f} steps/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scaling", "score", "cost"])
    parser.add_argument("--algo", choices=["d4pg", "dppo"], default="d4pg")
    parser.add_argument("--actors", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--ray", metavar="HOST:PORT")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if given.what == "scaling":
        scaling(given.algo, given.actors, given.ray, given.repeats)
    else:
        cost() if given.what == "cost" else score(given.actors, given.repeats)
