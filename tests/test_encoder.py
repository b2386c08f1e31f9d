"""Custom encoders and nested observation spaces, under all three learners."""

import pickle

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from toy_tasks import Sides, assert_solves_sides, get_weights, have_same_weights, make_small_agent

import ogive


class NestedSides(gym.ObservationWrapper):
    """`Sides` with the side encoded only in an image and a category, in a nested space."""

    def __init__(self, continuous):
        super().__init__(Sides(continuous))
        rest = [spaces.Box(-1, 1, (), np.float64), spaces.MultiBinary(2)]
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (1, 3, 3), np.uint8),
            side=spaces.Discrete(3, start=-1),
            rest=spaces.Tuple([*rest, spaces.MultiDiscrete([2, 3])]),
        )

    def observation(self, observation):
        side, image = int(observation[0]), np.zeros((1, 3, 3), np.uint8)
        image[0, 1, 1 + side] = 2
        return {"side": side, "rest": (observation[1], [0, 1], [1, 2]), "image": image}


class NestedEncoder(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, observation):
        assert observation["side"].shape == (3,) and observation["rest"][2].shape == (5,)
        return self.network(jnp.append(observation["image"], observation["rest"][0]))


def make_encoder(space, key, width=16):
    size = space["image"].low.size + 1
    return NestedEncoder(eqx.nn.MLP(size, width, width, 1, lambda x: jnp.tanh(x), key=key))


@pytest.mark.parametrize(
    ("algo", "encoder"),
    [
        pytest.param("ppo", None, marks=pytest.mark.slow),
        ("dqn", make_encoder),
        pytest.param("ddpg", make_encoder, marks=pytest.mark.slow),
    ],
)
def test_nested_spaces_train_and_resume_with_or_without_encoder(algo, encoder, tmp_path):
    def make_env():
        return NestedSides(continuous=algo == "ddpg")

    steps = 3072 if algo == "ppo" else 1536
    agent = make_small_agent(algo, make_env, encoder=encoder, total_steps=steps)
    before = get_weights(agent)
    agent.learn(steps - (512 if algo == "ppo" else 128)).save(tmp_path / "agent.ogive")
    resumed = ogive.load(tmp_path / "agent.ogive", make_env, encoder=encoder).learn()
    assert have_same_weights(agent.learn(), resumed)
    assert_solves_sides(resumed, make_env)
    encoder_names = [name for name in before if "user_encoder" in name]
    assert len(encoder_names) == {"ppo": 0, "dqn": 4, "ddpg": 8}[algo]
    assert not any(np.array_equal(before[name], get_weights(agent)[name]) for name in encoder_names)


def test_pickled_model_with_encoder_keeps_tree_structure():
    model = make_small_agent(
        "dqn", lambda: NestedSides(False), encoder=make_encoder
    )._state.predictor.model
    first, second = (pickle.loads(pickle.dumps(model)) for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_missing_mismatched_and_invalid_encoders_are_rejected(tmp_path):
    custom, plain = tmp_path / "own.ogive", tmp_path / "plain.ogive"
    make_small_agent("dqn", lambda: NestedSides(False), encoder=make_encoder).save(custom)
    make_small_agent("dqn").save(plain)
    with pytest.raises(ogive.OgiveError, match="Give it again"):
        ogive.load(custom)
    with pytest.raises(ogive.OgiveError, match="weights differ"):
        ogive.load(custom, encoder=lambda *args: make_encoder(*args, width=4))
    with pytest.raises(ogive.OgiveError, match="Leave encoder out"):
        ogive.load(plain, encoder=make_encoder)
    for invalid in (lambda: None, make_encoder, lambda _, key: eqx.nn.Linear(9, 4, key=key)):
        with pytest.raises(ogive.OgiveError, match="encoder must be a function"):
            make_small_agent("dqn", encoder=invalid)


def test_untrained_random_encoder_constants_survive_seed_change(tmp_path):
    def make_random_projection(space, key):
        projection = np.asarray(jax.random.normal(key, (2, 8)))
        return eqx.nn.Lambda(lambda observation: observation @ projection)

    agent, path = (
        make_small_agent("dqn", encoder=make_random_projection, seed=1).learn(320),
        tmp_path / "agent.ogive",
    )
    agent.save(path)
    ogive.load(path, encoder=make_random_projection, seed=2).save(path)
    loaded = ogive.load(path, encoder=make_random_projection)
    assert loaded.return_distribution([1, 1]).mean() == agent.return_distribution([1, 1]).mean()


def test_encoder_class_not_importable_by_actors_is_rejected():
    class Local(eqx.Module):
        def __call__(self, observation):
            return observation

    with pytest.raises(ogive.OgiveError, match="must import the encoder's class Local"):
        make_small_agent("dqn", encoder=lambda *_: Local(), num_actors=1)
