"""Each benchmark's work, which is the same for Ogive's `paper` preset and for its peers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Peer:
    name: str
    algo: str
    settings: dict[str, Any]
    script: str = "run_sb3.py"
    warm_up: int = 0
    """In place of the benchmark's."""
    source: Path | None = None
    """Another checkout of Ogive, to run in place of the installed one."""
    python: str | None = None
    """Another environment's interpreter, such as one with another version of JAX."""
    beside: int = 0
    """Which of Ogive's runners its ratio is taken against."""


@dataclass(frozen=True)
class Benchmark:
    algo: str
    env: str
    warm_up: int
    """Steps up to the end of the first updates."""
    round: int
    """Steps that hold a whole number of everyone's collections and updates."""
    peers: list[Peer]
    changes: dict[str, Any] = field(default_factory=dict)
    """Ogive's settings where the preset's differ from the benchmark's."""
    default: dict[str, Any] | None = None
    """The settings of the `default` runner, where there is one."""
    predicts: bool = False


WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}
ROLLOUTS = WIDE | {"n_envs": 8, "n_steps": 256, "normalize": True}
PPO = ROLLOUTS | {"batch_size": 64, "n_epochs": 10}
RECURRENT_PPO = PPO | {
    "policy": "MlpLstmPolicy",
    "batch_size": 128,
    "policy_kwargs": {"net_arch": [64, 64], "lstm_hidden_size": 64},
}
TRPO = ROLLOUTS | {"batch_size": 128, "n_critic_updates": 10, "cg_max_steps": 10}
REPLAY = {"learning_starts": 256, "buffer_size": 100_000}
DDPG = WIDE | REPLAY | {"batch_size": 256, "train_freq": 1, "noise_std": 0.3}
# ε has finished falling, since a random action spares a peer its network.
GREEDY = REPLAY | {"train_freq": 4, "exploration_fraction": 1e-6, "exploration_final_eps": 0.01}
OUR_GREEDY = REPLAY | {"exploration_steps": 1}
SMALL_QRDQN = GREEDY | {
    "batch_size": 64,
    "policy_kwargs": {"net_arch": [256, 256], "n_quantiles": 64},
}

AS_SB3 = {"value_target": "lambda", "overlap": True}
"""One-step targets would cost a pass of the critic that the peers do not make."""
SOON = {"learning_starts": 256}
SOON_GREEDY = SOON | {"exploration_steps": 1}


def filled(steps: int) -> dict[str, Any]:
    """A prioritized replay that is full, and has only just begun to be learned from."""
    replay = {"buffer_size": steps, "learning_starts": steps - 256, "priority": "sampling"}
    return replay | {"preset": "default", "exploration_steps": 1}


def in_jit(algo: str, env: str) -> Benchmark:
    """Rejax's own sizes, but for 16 environments in DQN. It reads an image as a flat vector."""
    ours = {"hidden_sizes": [64, 64], "image_layout": "table", "normalize_observations": False}
    if algo == "ppo":
        ours |= {"num_envs": 64, "rollout_steps": 64, "n_epochs": 8, "overlap": True}
        theirs = {"agent_kwargs": {"activation": "tanh"}}
    else:
        ours |= OUR_GREEDY | {"num_envs": 16, "train_freq": 16, "round_steps": 512}
        ours |= {"batch_size": 256}
        theirs = {"agent_kwargs": {"activation": "relu"}, "num_envs": 16, "ddqn": False}
        theirs |= {"fill_buffer": 256, "buffer_size": 100_000, "target_update_freq": 10_000}
    peer = Peer(f"Rejax {algo.upper()}", algo.upper(), theirs, "run_rejax.py")
    return Benchmark(
        algo,
        f"gymnax/{env}",
        3 * 4096,
        4096,
        [peer],
        ours,
        default=SOON_GREEDY if algo == "dqn" else {},
    )


BENCHMARKS = {
    "dppo": Benchmark(
        *("dppo", "Hopper-v5", 2048, 2048),
        [Peer("SB3 PPO", "stable_baselines3.PPO", PPO), Peer("SBX PPO", "sbx.PPO", PPO)],
        {"batch_size": 64} | AS_SB3,
        default={},
    ),
    "dppo-memory": Benchmark(
        *("dppo", "CartPole-v1", 2048, 2048),
        [Peer("sb3-contrib RecurrentPPO", "sb3_contrib.RecurrentPPO", RECURRENT_PPO)],
        {"memory": "gru", "hidden_sizes": [64, 64], "batch_size": 128},
    ),
    "dtrpo": Benchmark(
        *("dtrpo", "Hopper-v5", 2048, 2048),
        [Peer("sb3-contrib TRPO", "sb3_contrib.TRPO", TRPO)],
        AS_SB3,
        default={},
    ),
    "ddpg": Benchmark(
        *("ddpg", "HalfCheetah-v5", 320, 64),
        [
            Peer("SB3 DDPG", "stable_baselines3.DDPG", DDPG),
            Peer("SBX DDPG", "sbx.DDPG", DDPG),
        ],
        *(REPLAY, SOON),
    ),
    "d4pg": Benchmark(
        *("d4pg", "HalfCheetah-v5", 320, 64),
        [Peer("Ogive `ddpg`", "ddpg", REPLAY | {"preset": "paper"}, "run_ogive.py")],
        *(REPLAY, SOON),
    ),
    "sac": Benchmark(
        *("sac", "HalfCheetah-v5", 320, 64),
        [Peer("SB3 SAC", "stable_baselines3.SAC", REPLAY), Peer("SBX SAC", "sbx.SAC", REPLAY)],
        *(REPLAY, SOON),
    ),
    "tqc": Benchmark(
        *("tqc", "HalfCheetah-v5", 320, 64),
        [Peer("sb3-contrib TQC", "sb3_contrib.TQC", REPLAY), Peer("SBX TQC", "sbx.TQC", REPLAY)],
        *(REPLAY | {"hidden_sizes": [256, 256], "num_critics": 2}, SOON),
    ),
    "ppo-jit": in_jit("ppo", "CartPole-v1"),
    "ppo-jit-breakout": in_jit("ppo", "Breakout-MinAtar"),
    "dqn-jit": in_jit("dqn", "CartPole-v1"),
    "dqn-jit-breakout": in_jit("dqn", "Breakout-MinAtar"),
    "qrdqn": Benchmark(
        *("qrdqn", "CartPole-v1", 384, 256),
        [Peer("sb3-contrib QR-DQN", "sb3_contrib.QRDQN", SMALL_QRDQN)],
        *(OUR_GREEDY | {"num_quantiles": 64, "batch_size": 64}, SOON_GREEDY),
    ),
    "qrdqn-pong": Benchmark(
        *("qrdqn", "ALE/Pong-v5", 384, 64),
        [Peer("sb3-contrib QR-DQN", "sb3_contrib.QRDQN", GREEDY | {"batch_size": 32})],
        *(OUR_GREEDY, SOON_GREEDY),
    ),
    "fqf-pong": Benchmark(
        *("fqf", "ALE/Pong-v5", 384, 64),
        [Peer("Tianshou FQF", "fqf", {"random_steps": 256}, "run_tianshou.py", warm_up=16)],
        *(OUR_GREEDY, SOON_GREEDY),
    ),
    "predict": Benchmark(
        *("ppo", "CartPole-v1", 1, 1000),
        [Peer("SB3 PPO", "stable_baselines3.PPO", {})],
        {"hidden_sizes": [64, 64]},
        predicts=True,
    ),
    "flat": Benchmark(
        *("qrdqn", "CartPole-v1", 20_000, 1024),
        [
            Peer(
                "Ten times the steps and replay",
                "qrdqn",
                filled(200_000),
                "run_ogive.py",
                200_000,
            )
        ],
        filled(20_000),
    ),
}
