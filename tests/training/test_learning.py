"""End-to-end tests that agents learn toy tasks."""

import itertools

import numpy as np
import pytest
from extras import mark_slow
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from odd_envs import Counter, InfoMask, MethodMask
from toy_tasks import (
    ONLY_STATE,
    STARTS,
    Bandit,
    Sides,
    assert_solves_sides,
    make_small_agent,
    train_and_log,
)

import ogive
from ogive.networks.heads import HEADS

STEPS = {"dppo": 4096, "dqn": 1280, "ddpg": 1536}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("algo", ["dqn", *mark_slow("dppo", "ddpg")])
def test_every_learner_learns_with_every_head(algo, head):
    agent = make_small_agent(algo, head=head).learn(STEPS[algo])
    assert_solves_sides(agent, lambda: Sides(continuous=algo == "ddpg"))


@pytest.mark.parametrize(("algo", "steps"), [("dppo", 4096), ("d4pg", 1536), ("sac", 3000)])
def test_every_family_with_an_actor_learns(algo, steps):
    agent = make_small_agent(algo).learn(steps)
    assert_solves_sides(agent, lambda: Sides(continuous=algo != "dppo"))


@pytest.mark.parametrize(
    ("algo", "continuous", "steps", "settings"),
    [
        pytest.param("dtrpo", True, 10_000, {}, marks=pytest.mark.slow),
        ("dtrpo", False, 4096, {}),
        pytest.param("trpo", False, 5000, {}, marks=pytest.mark.slow),
        pytest.param("da2c", False, 8000, {"learning_rate": 1e-2}, marks=pytest.mark.slow),
        pytest.param("a2c", True, 10_000, {}, marks=pytest.mark.slow),
        pytest.param("dppo", True, 8000, {"value_target": "one_step"}, marks=pytest.mark.slow),
        pytest.param(
            "c51",
            False,
            2000,
            {"double_q": True, "priority": "sampling", "polyak": 0.05},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "d4pg",
            True,
            2000,
            {"action_noise": "ornstein_uhlenbeck", "target_update_interval": 100},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_other_algorithms_and_settings_learn(algo, continuous, steps, settings):
    agent = make_small_agent(algo, lambda: Sides(continuous), **settings).learn(steps)
    assert ogive.evaluate(agent, lambda: Sides(continuous), episodes=20).mean() > 0.9
    # A Gaussian policy's critic values its noisy actions.
    assert agent.return_distribution(STARTS).mean() == pytest.approx([0.9] * 2, abs=0.2)


@pytest.mark.parametrize(
    ("algo", "head", "scale"), [("dppo", "quantile", 1000), ("dqn", "categorical", 0.01)]
)
def test_learning_is_invariant_to_reward_scale(algo, head, scale):
    def make_env():
        return Sides(scale=scale)

    assert_solves_sides(
        make_small_agent(algo, make_env, head=head).learn(STEPS[algo]), make_env, scale
    )


def test_learned_tail_is_not_shrunk():
    def sample_reward(action, rng):
        return 1 if rng.random() < 0.9 else -2

    z = (
        make_small_agent("dppo", lambda: Bandit(sample_reward))
        .learn(6000)
        .return_distribution(ONLY_STATE)
    )
    assert z.mean() == pytest.approx(0.7, abs=0.1)
    assert z.cvar(0.1) == pytest.approx(-2, abs=0.3)


@pytest.mark.parametrize("head", ["quantile", *mark_slow("fqf")])
def test_loss_rarer_than_one_quantile_affects_policy(head):
    step_counter = itertools.count(1)

    def sample_reward(action, rng):
        return 0.5 if action == 0 else -300 if next(step_counter) % 200 == 0 else 1

    agent = make_small_agent("dqn", lambda: Bandit(sample_reward), head=head).learn(3000)
    z = agent.return_distribution(ONLY_STATE, 1)
    assert agent.predict(ONLY_STATE, deterministic=True)[0] == 0
    assert z.quantile(0.5) == pytest.approx(1, abs=0.1)
    assert z.cvar(0.1) < -5


@pytest.mark.parametrize(
    ("algo", "head"),
    [("dppo", "quantile"), pytest.param("dqn", "categorical", marks=pytest.mark.slow)],
)
def test_critic_tracks_rewards_that_grow_from_zero(algo, head):
    size = [0.0]
    small_buffer = {"buffer_size": 1000} if algo == "dqn" else {}
    agent = make_small_agent(
        algo,
        lambda: Bandit(lambda action, _: size[0] * action),
        head=head,
        total_steps=8000,
        **small_buffer,
    )
    for size[0], steps in ((0.0, 512), (1.0, 2048), (100.0, 5440)):
        agent.learn(steps)
        predicted = agent.return_distribution(ONLY_STATE).mean()
        assert predicted == pytest.approx(size[0], rel=0.15, abs=1e-6)


@pytest.mark.slow
def test_gaussian_policy_std_is_capped_and_logged():
    actions = spaces.Box(-np.inf, np.inf, (1,))
    agent = make_small_agent(
        "dppo", lambda: Bandit(lambda *_: 1, actions), ent_coef=100, learning_rate=0.1
    )
    assert 1.9 < train_and_log(agent, 2048)[-1]["train/std"] <= 2


@pytest.mark.slow
def test_rollout_size_need_not_be_multiple_of_batch_size():
    agent = make_small_agent("ppo", num_envs=1, rollout_steps=65, batch_size=64).learn(1950)
    assert agent.steps == 1950
    assert_solves_sides(agent)


@pytest.mark.slow
def test_action_scaling_is_consistent_from_warmup_to_learned_policy():
    box, taken = spaces.Box(np.float32([0, -1]), np.float32([5, 3])), []

    def compute_reward(action, _):
        taken.append(action)
        return -np.abs(action - [4, 0]).sum()

    agent = make_small_agent("d4pg", lambda: Bandit(compute_reward, box))
    assert agent.predict(ONLY_STATE, deterministic=True)[0] == pytest.approx([2.5, 1], abs=0.05)
    agent.learn(2500)
    warm_up = np.array(taken[:256])
    np.testing.assert_allclose([warm_up.min(0), warm_up.max(0)], [box.low, box.high], atol=0.2)
    assert agent.predict(ONLY_STATE, deterministic=True)[0] == pytest.approx([4, 0], abs=0.25)
    assert agent.return_distribution(ONLY_STATE, [3, 1]).mean() == pytest.approx(-2, abs=0.4)


@pytest.mark.parametrize(
    ("algo", "kind"), [("dqn", InfoMask), pytest.param("ppo", MethodMask, marks=pytest.mark.slow)]
)
def test_masked_actions_are_never_taken(algo, kind):
    class MaskCheckingEnv(kind):
        def step(self, action):
            assert self.masks[self.count][action]
            observation, _, *rest = super().step(action)
            return observation, float(action), *rest

    masks = [[True, True, False], [False, True, True], [False] * 3]
    agent = make_small_agent(algo, lambda: MaskCheckingEnv(masks)).learn(
        3072 if algo == "ppo" else 1536
    )
    assert ogive.evaluate(agent, lambda: MaskCheckingEnv(masks), deterministic=False).mean() > 2.8
    assert agent.return_distribution([0.0], action_mask=masks[0]).mean() > 2.7
    for allowed in np.eye(3, dtype=bool):
        assert agent.predict([1.0], action_mask=allowed)[0] == allowed.argmax()
    with pytest.raises(ogive.OgiveError, match="allows no action"):
        agent.predict([1.0], action_mask=[0, 0, 0])


@pytest.mark.parametrize(
    ("algo", "mode"),
    [
        ("ppo", AutoresetMode.NEXT_STEP),
        ("dqn", AutoresetMode.NEXT_STEP),
        ("ppo", AutoresetMode.SAME_STEP),
        ("dqn", AutoresetMode.DISABLED),
    ],
)
def test_autoreset_steps_are_not_trained_on_or_counted(algo, mode):
    stepped = []

    class StepCountingEnv(Counter):
        def step(self, action):
            stepped.append(action)
            return super().step(action)

    vector = SyncVectorEnv([StepCountingEnv] * (16 if algo == "ppo" else 8), autoreset_mode=mode)
    agent = make_small_agent(algo, vector, gamma=0.5)
    last = train_and_log(agent, 2048)[-1]
    assert agent.steps == len(stepped)
    assert (last["rollout/ep_rew_mean"], last["rollout/ep_len_mean"]) == (3, 2)
    assert agent.return_distribution([[0.0], [1.0]]).mean() == pytest.approx([2, 2], abs=0.1)


@pytest.mark.slow
def test_dict_observation_with_image_and_float64_vector_is_learned():
    class ImageSides(Sides):
        observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (6, 6, 1), np.uint8), rest=spaces.Box(-1, 1, (1,), np.float64)
        )

        def reset(self, **kwargs):
            return self.encode_observation(super().reset(**kwargs)[0]), {}

        def step(self, action):
            observation, *rest = super().step(action)
            return self.encode_observation(observation), *rest

        def encode_observation(self, observation):
            image = np.zeros((6, 6, 1), np.uint8)
            image[2, 2 + int(observation[0])] = 255
            return {"rest": observation[1:].astype(np.float64), "image": image}

    assert_solves_sides(make_small_agent("dqn", ImageSides).learn(1536), ImageSides)
