"""Resident memory: `long` over ten times the usual run, and `save` of a 1M Atari replay."""

import resource
import sys
import tempfile
from pathlib import Path

import psutil

import ogive
from ogive.agent_state import AgentState


def long(scratch: Path) -> None:
    """Replay is full after 200k steps."""
    agent = ogive.Agent("dqn", "CartPole-v1", out=scratch, total_steps=10**6, eval_episodes=2)
    for _ in range(10):
        agent.learn(100_000)
        print(f"{agent.steps:>9,} steps {psutil.Process().memory_info().rss / 1e6:6.1f} MB")


def save(scratch: Path) -> None:
    """Replay is filled with one rollout, over and over. Linux counts the peak in KiB."""
    agent = AgentState.create_new("fqf", "ALE/Pong-v5", {"buffer_size": 10**6})
    agent.learn(64, plain=False)
    trainer = agent.trainer
    progress = trainer._training_progress
    rollout = trainer.collector.collect_rollout(agent.predictor.model, 64, progress).trajectory
    for _ in range(1000):
        trainer._data.add(rollout)
    before = psutil.Process().memory_info().rss
    agent.save(scratch / "pong.ogive", policy_only=False)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    size = (scratch / "pong.ogive").stat().st_size
    print(f"{before / 1e9:.2f} GB before, {peak / 1e9:.2f} GB at most, file {size / 1e9:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        {"long": long, "save": save}[sys.argv[1]](Path(directory))
