"""Fit d3rlpy's FQE to `logs.npz`, and print its mean initial value and its CPU seconds.

Batches are drawn by index, which is many times faster than through d3rlpy's replay buffer. As
there, the last step of an episode that timed out is no transition.
"""

import json
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

UPDATES, BATCH_SIZE = 2000, 256

d3rlpy.seed(0)
torch.set_num_threads(1)
began, rng, logs = time.process_time(), np.random.default_rng(0), dict(np.load("logs.npz"))
is_discrete = logs["actions"].ndim == 1
is_first, usable = (
    np.roll(logs["terminals"] | logs["timeouts"], 1),
    np.flatnonzero(~logs["timeouts"]),
)
observations, actions, target_actions, rewards, terminals = (
    logs[name].astype(np.float32).reshape(len(is_first), -1)
    for name in ("observations", "actions", "target_actions", "rewards", "terminals")
)
# Discrete FQE has a Huber loss, which is biased unless errors stay below 1.
scale = 4 * np.add.reduceat(logs["rewards"], np.flatnonzero(is_first)).std()
config = d3rlpy.ope.FQEConfig(
    learning_rate=1e-3,
    optim_factory=d3rlpy.optimizers.AdamFactory(
        lr_scheduler_factory=d3rlpy.optimizers.CosineAnnealingLRFactory(UPDATES)
    ),
    encoder_factory=d3rlpy.models.VectorEncoderFactory([64, 64]),
    gamma=1.0,
    target_update_interval=20,
)
policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=None))
fqe = (d3rlpy.ope.DiscreteFQE if is_discrete else d3rlpy.ope.FQE)(policy, config)
fqe.create_impl(observations.shape[1:], int(actions.max()) + 1 if is_discrete else actions.shape[1])
for _ in range(UPDATES):
    rows = rng.choice(usable, BATCH_SIZE)
    next_rows = (rows + 1) % len(is_first)
    next_actions = torch.as_tensor(logs["target_actions"][next_rows]).float()
    policy.impl.predict_best_action = lambda _, next_actions=next_actions: next_actions
    batch = d3rlpy.dataset.TransitionMiniBatch(
        observations=observations[rows],
        actions=actions[rows],
        rewards=rewards[rows] / np.float32(scale),
        next_observations=observations[next_rows],
        next_actions=actions[next_rows],
        terminals=terminals[rows],
        intervals=np.ones((BATCH_SIZE, 1), np.float32),
        transitions=[],
    )
    fqe.update(batch)
value = scale * fqe.predict_value(observations[is_first], logs["target_actions"][is_first]).mean()
print(json.dumps({"mean": float(value), "cpu_seconds": round(time.process_time() - began, 1)}))
