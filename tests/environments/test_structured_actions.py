"""Dict and Tuple actions, and multi-discrete actions under Q-learning."""

import itertools

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from toy_tasks import ONLY_STATE, Bandit, have_same_weights, make_small_agent

import ogive
from ogive.core.structured_actions import make_action_layout
from ogive.networks.action_basis import ActionBasis
from ogive.networks.joint_actions import JointActions

NESTED = spaces.Dict(
    [
        ("tool", spaces.Tuple([spaces.Box(2, 6, (1, 2), np.float64), spaces.MultiBinary(2)])),
        ("machine", spaces.Discrete(3, start=1)),
        ("dials", spaces.MultiDiscrete([2, 4])),
        ("count", spaces.Box(0, 9, (), np.int64)),
    ]
)
WORKSHOP = spaces.Dict([("machine", spaces.Discrete(3)), ("amount", spaces.Box(0, 10, (3,)))])


def compute_reward(action, rng):
    """Return the reward, which is highest for machine 2 with amount 7."""
    machine = action["machine"]
    return [1, 2, 3][machine] - ((action["amount"][machine] - [2, 5, 7][machine]) / 5) ** 2


class Masked(Bandit):
    """Forbids machine 2, in the info or in the observation."""

    def __init__(self, mask, mask_space=None):
        super().__init__(compute_reward, WORKSHOP)
        self.answer = ONLY_STATE, {"action_mask": mask}
        if mask_space:
            self.observation_space = spaces.Dict(action_mask=mask_space)
            self.answer = {"action_mask": mask}, {}

    def reset(self, **_):
        return self.answer

    def step(self, action):
        assert action["machine"] != 2
        return self.answer[0], *super().step(action)[1:4], self.answer[1]


@pytest.mark.parametrize("raw", [False, True])
def test_action_round_trip_preserves_space_dtypes(raw):
    layout, _ = make_action_layout(NESTED, raw=raw), NESTED.seed(0)
    samples = [NESTED.sample() for _ in range(4)]
    encoded = np.array([layout.from_env_single(sample) for sample in samples])
    assert batch_space(NESTED, 4).contains(layout.to_env(encoded))
    np.testing.assert_allclose(layout.from_env(layout.to_env(encoded)), encoded, atol=1e-6)
    for sample, decoded in zip(samples, layout.to_env_sequence(encoded), strict=True):
        assert list(decoded) == list(NESTED) and isinstance(decoded["tool"], tuple)
        assert decoded["tool"][1].dtype == np.int8
        np.testing.assert_allclose(
            *(spaces.flatten(NESTED, x) for x in (sample, decoded)), 1e-6 * (not raw)
        )


def test_flat_and_nested_masks_are_equivalent():
    layout = make_action_layout(NESTED)
    joined = layout.read_mask([1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1], 1)
    nested = {"machine": [0, 1, 1], "tool": (None, ([1, 1], [1, 0])), "count": None}
    np.testing.assert_array_equal(layout.read_mask(nested, 1), joined)
    with pytest.raises(ogive.OgiveError, match="mask must be a dict with the keys"):
        layout.read_mask({"machines": [0, 1, 1]}, 1)


@pytest.mark.parametrize(
    ("algo", "steps"), [("dppo", 6144), pytest.param("dtrpo", 12_288, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_policy_gradient_learns_mixed_action(algo, steps, tmp_path):
    def make_env():
        return Bandit(compute_reward, WORKSHOP)

    agent = make_small_agent(algo, make_env, total_steps=steps).learn(steps - 512)
    agent.save(tmp_path / "agent.ogive")
    assert have_same_weights(agent.learn(), ogive.load(tmp_path / "agent.ogive", make_env).learn())
    action, _ = agent.predict(ONLY_STATE, deterministic=True)
    assert (action["machine"], action["amount"][2]) == (2, pytest.approx(7, abs=0.5))
    assert batch_space(WORKSHOP, 3).contains(agent.predict([ONLY_STATE] * 3)[0])


ALLOWED = np.int8([1, 1, 0])


@pytest.mark.parametrize(
    "env",
    [
        lambda: Masked(ALLOWED),
        lambda: Masked({"machine": ALLOWED}, spaces.Dict(machine=spaces.MultiBinary(3))),
        gym.vector.SyncVectorEnv([lambda: Masked({"machine": ALLOWED, "amount": None})] * 16),
    ],
)
@pytest.mark.slow
def test_masked_action_is_never_selected(env):
    agent = make_small_agent("dppo", env, **{} if callable(env) else {"num_envs": 16}).learn(4000)
    assert ogive.evaluate(agent, env, episodes=4).mean() > 1.9


def test_mixed_action_is_sampled_within_mask(skip_updates):
    agent = make_small_agent("dppo", lambda: Masked(ALLOWED)).learn(512)
    action, _ = agent.predict([ONLY_STATE] * 16, action_mask=ALLOWED)
    assert set(action["machine"]) == {0, 1}


def test_callable_policy_action_is_unscaled_and_validated():
    def make_env():
        return Bandit(lambda action, _: action["amount"][0], WORKSHOP)

    action = {"machine": 1, "amount": [0.1, 0, 0]}
    assert ogive.evaluate(lambda _: action, make_env, 1).mean() == float(np.float32(0.1))
    for invalid, message in [
        ({"machine": 1}, r"a dict with the keys \['machine', 'amount'\]"),
        (action | {"machine": 3}, r"in action\['machine'\], the action lies outside"),
    ]:
        with pytest.raises(ogive.OgiveError, match=message):
            ogive.evaluate(lambda _, invalid=invalid: invalid, make_env, 1)


def test_unsupported_action_spaces_are_rejected():
    for algo, space, message in [
        ("qrdqn", WORKSHOP, "mixed actions. These can: dppo"),
        ("qrdqn", spaces.MultiBinary(13), "past the limit of 4,096"),
        ("dppo", spaces.Tuple([spaces.Dict()]), "past the limit of 1 to"),
        ("dppo", spaces.Tuple([spaces.Text(3)]), "cannot act in a Text space"),
    ]:
        with pytest.raises(ogive.OgiveError, match=message):
            make_small_agent(algo, lambda space=space: Bandit(compute_reward, space))
    reordered = spaces.Dict(list(WORKSHOP.items())[::-1])
    with pytest.raises(ogive.OgiveError, match="action space is"):
        ogive.evaluate(
            make_small_agent("dppo", lambda: Bandit(compute_reward, WORKSHOP)),
            Bandit(compute_reward, reordered),
        )


def test_joint_action_indices_match_itertools_product():
    joint, combinations = (
        JointActions((2, 3, 2), (3,)),
        list(itertools.product(*map(range, (2, 3, 2)))),
    )
    assert joint.to_index(jnp.array(combinations)).tolist() == list(range(12))
    assert joint.from_index(jnp.int32(9)).tolist() == list(combinations[9])
    mask = jnp.array([[1, 1, 0], [0, 1, 1], [1, 0, 0]], bool)
    assert joint.compute_joint_mask(mask).tolist() == [b > 0 and c == 0 for _, b, c in combinations]
    assert joint.compute_max_marginals(jnp.arange(12.0))[1].tolist() == [7, 9, 11]


def test_action_basis_is_full_rank_when_small_and_additive_when_large():
    assert np.linalg.matrix_rank(ActionBasis((4, 4, 4, 4), smooth=False)()) == 256
    basis = np.asarray(ActionBasis((30, 30), smooth=False)())
    additive = np.add.outer(*np.random.default_rng(0).standard_normal((2, 30))).ravel()
    assert basis.shape == (900, 59 + 256)
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, additive)[0], additive, atol=1e-4)


@pytest.mark.slow
def test_q_learning_finds_non_additive_joint_optimum():
    table, space = np.array([[3, -6, -6], [-6, 1, 1]]), spaces.MultiDiscrete([2, 3])
    agent = make_small_agent(
        "qrdqn",
        lambda: Bandit(lambda action, _: table[tuple(action)], space),
        exploration_final_eps=0.5,
    )
    assert agent.learn(4000).predict(ONLY_STATE, deterministic=True)[0].tolist() == [0, 0]
    combinations = np.array(list(np.ndindex(2, 3)))
    means = agent.return_distribution([ONLY_STATE] * 6, combinations).mean()
    np.testing.assert_allclose(means, table.ravel(), atol=0.3)
    action, _ = agent.predict(ONLY_STATE, deterministic=True, action_mask=[1, 1, 0, 1, 0])
    assert action.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("algo", "part"), [("dqn", spaces.Discrete(2)), ("d4pg", spaces.Box(0, 1, ()))]
)
@pytest.mark.slow
def test_homogeneous_structured_space_has_kind_of_its_parts(algo, part):
    space = spaces.Tuple([part, spaces.Dict(less=part)])
    agent = make_small_agent(
        algo, lambda: Bandit(lambda action, _: action[0] - action[1]["less"], space)
    )
    action, _ = agent.learn(2000).predict(ONLY_STATE, deterministic=True)
    assert action[0] - action[1]["less"] > 0.9
    z = agent.return_distribution(ONLY_STATE, action)
    assert z.mean() == pytest.approx(1, abs=0.15)
