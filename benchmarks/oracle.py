"""Checks that a change leaves training as it was, bit for bit.

    python benchmarks/oracle.py [REVISION] [--only NAME ...]

Short runs are trained twice, with this working tree and with a commit (the last, by default). Their
checkpoints must hold the same arrays, under any names, and their agents must act the same.
Each run's CPU seconds, compilation included, are printed. A commit's runs are kept in `.oracle`.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[1]
STEPS = 512

SMALL = {"hidden_sizes": (8, 8), "num_envs": 2, "num_quantiles": 8, "num_atoms": 11}
SMALL |= {"batch_size": 16, "num_cosines": 4}
REPLAY = {"buffer_size": 400, "learning_starts": 128}
EPISODE_RISK = {"risk": "cvar:0.25", "risk_scope": "episode"}
MEMORY = {"memory": "gru", "memory_size": 4, "sequence_length": 4}
RUNS = {
    "ppo-masks": ("ppo", "Taxi-v4", {"target_kl": 0.01}),
    "dtrpo": ("dtrpo", "Pendulum-v1", {"time_limit": "horizon"}),
    "da2c-implicit": ("da2c", "CartPole-v1", {"head": "implicit", "value_target": "one_step"}),
    "dppo-budget": ("dppo", "ogive/Battery-v0", EPISODE_RISK),
    "qrdqn-dual": ("qrdqn", "CartPole-v1", REPLAY | {"priority": "dual"}),
    "qrdqn-budget": ("qrdqn", "ogive/SlipperyCliff-v0", REPLAY | EPISODE_RISK),
    "fqf-masks": ("fqf", "Taxi-v4", REPLAY | {"max_grad_norm": 0.1}),
    "fqf-paper": ("fqf", "CartPole-v1", REPLAY | {"preset": "paper", "n_step": 2}),
    "iqn-risk": ("iqn", "CartPole-v1", REPLAY | {"risk": "wang:-0.75", "exploration": "parameter"}),
    "rainbow-image": ("rainbow", "MinAtar/Breakout-v1", REPLAY),
    "d4pg": ("d4pg", "Pendulum-v1", REPLAY | {"action_noise": "ornstein_uhlenbeck"}),
    "ddpg-noisy": ("ddpg", "Pendulum-v1", REPLAY | {"exploration": "noisy", "target_noise": 0.2}),
    "sac-paper": ("sac", "Pendulum-v1", REPLAY | {"preset": "paper", "actor_sizes": (8,)}),
    "tqc-budget": ("tqc", "Pendulum-v1", REPLAY | EPISODE_RISK),
    "xqc-dual": ("xqc", "Pendulum-v1", REPLAY | {"batch_norm": True, "priority": "dual"}),
    "dppo-memory": ("dppo", "CartPole-v1", MEMORY),
    "qrdqn-memory": ("qrdqn", "CartPole-v1", REPLAY | MEMORY),
    "sac-memory": ("sac", "Pendulum-v1", REPLAY | MEMORY),
    "dppo-overlap": ("dppo", "Pendulum-v1", {"overlap": True}),
    "dppo-jax": ("dppo", "ogive/LostSalesJax-v0", EPISODE_RISK),
    "d4pg-jax": ("d4pg", "ogive/GammaHedgeJax-v0", REPLAY),
    "dppo-forecast": ("dppo", "ogive/Bet-v0", {"forecast_share": 0.75}),
    "qrdqn-offline": ("qrdqn", "logs:CartPole-v1", {}),
    "d4pg-offline": ("d4pg", "logs:Pendulum-v1", {}),
}


def train(directory: Path, names: list[str]) -> None:
    """By the public names alone, so that any commit can run it."""
    import gymnasium as gym

    import ogive

    for name in names:
        (algo, source, settings), start_time = RUNS[name], time.process_time()
        if (env := source.removeprefix("logs:")) != source:
            (space := gym.make(env).action_space).seed(0)
            source = ogive.record(lambda _, space=space: space.sample(), env, 10)
        agent = ogive.Agent(algo, source, **SMALL | settings).learn(STEPS)
        (directory / f"{name}.seconds").write_text(f"{time.process_time() - start_time:.1f}")
        np.save(directory / name, ogive.evaluate(agent, env, 1, deterministic=False).returns)
        agent.save(directory / f"{name}.ogive")


def trained_by(source: Path, directory: Path, names: list[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, __file__, "--into", directory, "--only", *names]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, check=True)


def reference(revision: str, names: list[str]) -> Path:
    git = ["git", "-C", ROOT]
    commit = subprocess.check_output([*git, "rev-parse", revision], text=True).strip()
    directory = ROOT / ".oracle" / commit
    if missing := [name for name in names if not (directory / f"{name}.ogive").exists()]:
        directory.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output([*git, "archive", commit, "src"])
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        trained_by(directory / "src", directory, missing)
    return directory


def outcome(directory: Path, name: str) -> dict[str, bytes]:
    arrays = load_file(directory / f"{name}.ogive") | {
        "returns": np.load(directory / f"{name}.npy")
    }
    return {key: array.tobytes() for key, array in arrays.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="NAME")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.into:
        return train(given.into, given.only)
    before, now = reference(given.revision, given.only), ROOT / ".oracle" / "now"
    trained_by(ROOT / "src", now, given.only)
    changed = 0
    for name in given.only:
        old, new = outcome(before, name), outcome(now, name)
        common = set(old.values()) & set(new.values())
        differing = [key for side in (old, new) for key in side if side[key] not in common]
        changed += bool(differing)
        verdict = f"{len(differing)} differ, such as {differing[0]}" if differing else "the same"
        seconds = " s, now ".join((side / f"{name}.seconds").read_text() for side in (before, now))
        print(f"{name:<16}{len(new):>4} arrays: {verdict} ({seconds} s)")
    sys.exit(1 if changed else 0)


if __name__ == "__main__":
    main()
