import json

import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from odd_envs import ConstantObservationEnv, open_envs, step_with_zero_actions
from parts import make_model

from ogive.config.resolve import resolve_settings
from ogive.core.errors import OgiveError
from ogive.core.observations import ObservationLayout
from ogive.core.spec import EnvironmentSpec
from ogive.core.structured_actions import make_action_layout

shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)


@st.composite
def boxes(draw):
    shape = draw(shapes)
    dtype = draw(st.sampled_from([np.float32, np.float64, np.int64, np.uint8, np.bool_]))
    if dtype is np.bool_:
        return spaces.Box(0, 1, shape, dtype)
    low = np.arange(np.prod(shape, dtype=int)) * draw(st.sampled_from([0, 1]))
    high = low + 7
    if np.issubdtype(dtype, np.floating):
        low = low - draw(st.sampled_from([0.1, np.inf]))
        high = high + draw(st.sampled_from([1 / 3, np.inf]))
    return spaces.Box(*(bound.astype(dtype).reshape(shape) for bound in (low, high)), dtype=dtype)


@st.composite
def multi_discretes(draw):
    pairs = draw(st.lists(st.tuples(st.integers(1, 5), st.integers(-3, 3)), min_size=1, max_size=3))
    counts, starts = zip(*pairs, strict=True)
    return spaces.MultiDiscrete(counts, start=starts)


leaf_spaces = st.one_of(
    boxes(),
    multi_discretes(),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-5, 5)),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | shapes.filter(len)),
)
keys = st.sampled_from(["a", "b", "mask", "é", "a']['b"])
nested_spaces = st.recursive(
    leaf_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(keys, parts, min_size=1, max_size=3).map(
            lambda d: spaces.Dict([*d.items()])
        )
    ),
    max_leaves=6,
)


def reverse_keys(value):
    if isinstance(value, dict):
        return {key: reverse_keys(value[key]) for key in reversed(value)}
    return tuple(map(reverse_keys, value)) if isinstance(value, tuple) else value


@given(nested_spaces)
def test_serial_and_vector_envs_give_same_observations(space):
    space.seed(0)
    sample = space.sample()
    obs, is_single = ObservationLayout(space).read_batch(sample)
    assert is_single
    env = ConstantObservationEnv(space, observation=reverse_keys(sample))
    for envs in (open_envs(env), open_envs(SyncVectorEnv([lambda: env]))):
        np.testing.assert_equal(envs.reset(0), obs)
        np.testing.assert_equal(step_with_zero_actions(envs).next_obs, obs)


@given(nested_spaces)
def test_leaves_contain_every_observation_value(space):
    space.seed(0)
    sample, layout, values = space.sample(), ObservationLayout(space), []
    obs, _ = layout.read_batch(sample)
    for leaf in layout.leaves:
        array = obs[leaf.name].ravel()
        if leaf.kind == "categories":
            for value, start, size in zip(array, leaf.starts, leaf.sizes, strict=True):
                values.extend(np.eye(size)[value - start])
        else:
            values.extend(array)
    np.testing.assert_allclose(np.sort(values), np.sort(spaces.flatten(space, sample)), rtol=1e-6)


@given(nested_spaces, leaf_spaces, st.booleans())
def test_env_spec_json_round_trip(observation_space, action_space, masked):
    env_spec = EnvironmentSpec(observation_space, action_space, "channels_last", masked, 4)
    loaded = EnvironmentSpec.from_json(json.loads(json.dumps(env_spec.to_json(), allow_nan=False)))
    assert loaded == env_spec
    assert loaded.observations.leaves == env_spec.observations.leaves
    loaded.check_compatible(env_spec)


def test_empty_leaf_json_round_trip():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 9, (0,), np.uint8)])
    env_spec = EnvironmentSpec(space, spaces.Discrete(2))
    assert EnvironmentSpec.from_json(env_spec.to_json()).observations.leaves[1].shape == (0,)


@given(leaf_spaces)
def test_action_encoding_round_trip(space):
    space.seed(0)
    layout, sample = make_action_layout(space), space.sample()
    (decoded,) = layout.to_env(layout.from_env(sample))
    np.testing.assert_allclose(decoded.astype(float), np.asarray(sample, float), atol=1e-4)
    assert decoded.dtype == space.dtype


@given(boxes(), st.floats(-100, 100, width=32))
def test_decoded_action_is_in_space(space, value):
    layout = make_action_layout(space)
    assert np.asarray(layout.to_env(np.full((1, *layout.shape), value, np.float32))[0]) in space


def test_action_bounds_scale_to_unit_range():
    layout = make_action_layout(spaces.Box(np.float32([0, -1]), np.float32([5, 3])))
    assert layout.bounded
    assert layout.to_env(np.array([[0, 0], [-1, 1]])).tolist() == [[2.5, 1], [0, 3]]
    assert layout.from_env([5, 0]).tolist() == [[1, -0.5]]


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
def test_unbounded_actions_are_not_scaled(bound):
    layout = make_action_layout(spaces.Box(-bound, bound, (1,)))
    assert not layout.bounded
    assert layout.to_env(np.array([[7.0]])).tolist() == [[7]]


@pytest.mark.parametrize(
    ("action", "message"), [(2, "outside"), (0.5, "outside"), (np.nan, "finite"), ([[0]], "shape")]
)
def test_invalid_action_is_rejected(action, message):
    with pytest.raises(OgiveError, match=message):
        make_action_layout(spaces.Discrete(3, start=-1)).from_env(action)


def test_leaves_are_independent_of_key_order():
    parts = [("b", spaces.Discrete(2)), ("a", spaces.Box(0, 1, (2,)))]
    one, other = (ObservationLayout(spaces.Dict(order)) for order in (parts, parts[::-1]))
    assert one.leaves == other.leaves


def test_images_stay_uint8_and_vectors_become_float32():
    image, vector = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(0, 1, (2,), np.float64)
    obs = open_envs(ConstantObservationEnv(spaces.Dict(image=image, vector=vector))).reset(0)
    dtypes = [obs[f"observation[{key!r}]"].dtype for key in ("image", "vector")]
    assert dtypes == [np.uint8, np.float32]


@pytest.mark.parametrize("value", [0.5, np.nan, 256, -1])
def test_value_outside_uint8_is_rejected(value):
    env = ConstantObservationEnv(spaces.Box(0, 255, (1,), np.uint8), observation=[value])
    with pytest.raises(OgiveError, match="whole numbers within its space"):
        open_envs(env).reset(0)


def test_missing_key_error_names_key():
    env = ConstantObservationEnv(spaces.Dict(a=spaces.Discrete(2)), observation={"b": 0})
    with pytest.raises(OgiveError, match=r"observation\['a'\] is missing"):
        open_envs(env).reset(0)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "axes"),
    [
        ((4, 84, 84), np.uint8, "auto", (1, 2)),
        ((84, 84, 4), np.uint8, "auto", (0, 1)),
        ((84, 84), np.uint8, "auto", (0, 1)),
        ((210, 160, 3), np.uint8, "auto", (0, 1)),
        ((3, 210, 160), np.float32, "auto", (1, 2)),
        ((4, 84, 84, 3), np.uint8, "auto", (1, 2)),
        ((4, 3, 84, 84), np.uint8, "auto", (2, 3)),
        ((10, 10, 4), np.bool_, "auto", (0, 1)),
        ((5, 5), np.float32, "auto", ()),
        ((5, 5), np.float32, "channels_last", (0, 1)),
        ((8, 8, 8), np.uint8, "channels_first", (1, 2)),
        ((84, 84, 4), np.uint8, "table", ()),
    ],
)
def test_image_detection_finds_spatial_axes(shape, dtype, layout, axes):
    envs = open_envs(ConstantObservationEnv(spaces.Box(0, 1, shape, dtype)), image_layout=layout)
    (leaf,) = envs.env_spec.observations.leaves
    assert (leaf.kind, leaf.spatial_axes) == ("image" if axes else "vector", axes)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (ConstantObservationEnv(spaces.Dict(a=spaces.Text(4))), "cannot observe a Text space"),
        (ConstantObservationEnv(action_space=spaces.Text(4)), "cannot act in a Text space"),
        (ConstantObservationEnv(spaces.Dict(a=spaces.Dict({}))), "has 0 values"),
        (ConstantObservationEnv(spaces.Discrete(10**9)), "has 1,000,000,000 values"),
        (
            ConstantObservationEnv(action_space=spaces.Discrete(10**9)),
            "limit of 1 to 65,536 actions",
        ),
    ],
)
def test_unsupported_space_is_rejected_on_open(env, message):
    with pytest.raises(OgiveError, match=message):
        open_envs(env)


def test_space_mismatch_error_names_both_spaces():
    def make_spec(shape=(3, 84, 84), dtype=np.uint8, actions=2):
        return EnvironmentSpec(spaces.Box(0, 255, shape, dtype), spaces.Discrete(actions))

    with pytest.raises(OgiveError, match=r"observation space .*\(3, 84, 84\).*\(4, 84, 84\)"):
        make_spec().check_compatible(make_spec(shape=(4, 84, 84)))
    with pytest.raises(OgiveError, match=r"observation space .*uint8.*float32"):
        make_spec().check_compatible(make_spec(dtype=np.float32))
    with pytest.raises(OgiveError, match=r"action space is Discrete\(2\).*Discrete\(3\)"):
        make_spec().check_compatible(make_spec(actions=3))


@given(nested_spaces, leaf_spaces)
@settings(max_examples=10)
def test_policy_supports_all_observation_and_action_spaces(observation_space, action_space):
    env_spec = EnvironmentSpec(observation_space, action_space)
    model = make_model(env_spec, resolve_settings("ppo", {"hidden_sizes": (2, 2)}))
    obs, _ = env_spec.observations.read_batch(observation_space.sample())
    noise = np.zeros((1, *env_spec.actions.output_shape), np.float32)
    action = jax.eval_shape(jax.vmap(model.step), None, obs, noise).action
    assert action_space.contains(
        env_spec.actions.to_env(np.zeros(action.shape, action.dtype))[0, ...]
    )
