"""Time Tianshou's FQF on Pong, with the paper's network and batches."""

import ale_py
import gymnasium as gym
from tianshou.algorithm.modelfree.fqf import FQF, FQFPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, RMSpropOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.env.atari.atari_network import DQNet
from tianshou.env.atari.atari_wrapper import wrap_deepmind
from tianshou.utils.net.discrete import FractionProposalNetwork, FullQuantileFunction
from tianshou.utils.torch_utils import policy_within_training_step
from timing import serve, specification

ENVS = 4

gym.register_envs(ale_py)
envs = DummyVectorEnv([lambda: wrap_deepmind(gym.make("ALE/Pong-v5", frameskip=1))] * ENVS)
encoder = DQNet(4, 84, 84, 6, features_only=True)
model = FullQuantileFunction(preprocess_net=encoder, action_shape=6, hidden_sizes=[512])
policy = FQFPolicy(
    model=model,
    fraction_model=FractionProposalNetwork(32, model.input_dim),
    action_space=envs.action_space[0],
    eps_training=0.1,
)
algorithm = FQF(
    policy=policy,
    optim=AdamOptimizerFactory(lr=5e-5),
    fraction_optim=RMSpropOptimizerFactory(lr=2.5e-9),
    num_fractions=32,
    target_update_freq=2500,
)
replay = VectorReplayBuffer(
    10_000, ENVS, ignore_obs_next=True, save_only_last_obs=True, stack_num=4
)
collector = Collector(algorithm, envs, replay, exploration_noise=True)
collector.reset()


def train(steps: int) -> int:
    for _ in range(steps // ENVS):
        collector.collect(n_step=ENVS)
        algorithm.update(replay, sample_size=32)
    return collector.collect_step


with policy_within_training_step(policy):
    collector.collect(n_step=specification()["settings"]["random_steps"], random=True)
    serve(train)
