import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium import spaces

from ogive.config.resolve import resolve_settings
from ogive.core.observations import ObservationLayout
from ogive.core.spec import EnvironmentSpec
from ogive.networks.encoders import ImageEncoder
from ogive.networks.inputs import OBSERVATION_CLIP, ObservationNormalizer
from ogive.networks.layers import Convolution
from ogive.networks.options import NetworkOptions
from ogive.networks.torso import Torso
from ogive.normalization.observations import Normalizer

call_module = jax.jit(lambda module, x: module(x))


@pytest.mark.parametrize(("block", "window"), [(4, 2), (3, 1), (1, 3)])
def test_convolution_matches_xla(block, window):
    rng, side = np.random.default_rng(0), block * window
    layer, image = Convolution(2, 5, block, window, rng), rng.normal(size=(17, 22, 2))
    kernel = np.asarray(layer.dense.weight).T.reshape(window, window, block, block, 2, 5)
    kernel = kernel.transpose(5, 4, 0, 2, 1, 3).reshape(5, 2, side, side)
    expected = jax.lax.conv(
        np.float32(image).transpose(2, 0, 1)[None], kernel, [block] * 2, "VALID"
    )
    expected = np.maximum(np.asarray(expected)[0].transpose(1, 2, 0), 0)
    assert layer.get_output_shape(image.shape) == expected.shape
    np.testing.assert_allclose(call_module(layer, image), expected, atol=1e-5)


def encode_image(image, kind):
    leaves = ObservationLayout(spaces.Box(0, 255, image.shape, np.uint8)).leaves
    modules = (
        ObservationNormalizer(leaves, False),
        ImageEncoder(leaves[0], kind, np.random.default_rng(0)),
    )
    encode = jax.jit(lambda inputs, encoder, obs: encoder(inputs(obs)["observation"]))
    features = np.asarray(encode(*modules, {"observation": image}))
    assert features.shape == (modules[1].features,)
    return features


@pytest.mark.parametrize(
    ("kind", "side", "size"),
    [("nature", 84, 3136), ("patches", 84, 1568), ("strips", 84, 1208), ("strips", 10, 1024)],
)
def test_image_features_are_independent_of_axis_layout(kind, side, size):
    image = np.random.default_rng(0).integers(256, size=(4, side, side), dtype=np.uint8)
    features = encode_image(image, kind)
    assert features.size == size
    assert features.std() > 0.05
    for transposed in (image.transpose(1, 2, 0), image[..., None]):
        np.testing.assert_allclose(encode_image(transposed, kind), features, atol=1e-5)


@pytest.mark.parametrize(("side", "stride", "position_count"), [(10, 1, 8 * 8), (84, 12, 5 * 5)])
def test_pooled_features_are_translation_invariant_and_spatial_features_are_not(
    side, stride, position_count
):
    image = np.zeros((side, side, 3), np.uint8)
    image[3 * stride, 3 * stride] = 255
    original, shifted = (
        encode_image(np.roll(image, cells * stride, 1), "pooled") for cells in (0, 1)
    )
    assert original.size == 8 * position_count + 40
    assert original[-40:].max() > 0
    np.testing.assert_allclose(original[-40:], shifted[-40:], atol=1e-6)
    assert np.abs(original[:-40] - shifted[:-40]).max() > 1e-4


def test_strip_pooling_encodes_column_independently_of_row():
    image = np.zeros((4, 84, 84), np.uint8)
    image[-1, 41, 22] = 255
    original, shifted = (
        encode_image(np.roll(image, shift, 1), "strips")[:672] for shift in (0, 12)
    )
    actual = [
        np.flatnonzero(features.reshape(42, 16).any(axis=1)).tolist()
        for features in (original, shifted)
    ]
    assert actual == [[5, 21 + 10], [5, 21 + 13]]
    np.testing.assert_allclose(original[:336], shifted[:336])


def test_strip_pooling_weights_moving_objects_above_static_ones():
    static, moving = np.zeros((2, 4, 84, 84), np.uint8)
    static[:, 41, 20] = moving[range(4), 41, range(20, 24)] = 255
    assert encode_image(moving, "strips").sum() > 4 * encode_image(static, "strips").sum() > 0


def test_folding_channel_map_into_weights_matches_mapping_image():
    rng = np.random.default_rng(0)
    layer, mixture = Convolution(3, 5, 2, 2, rng), rng.normal(size=(3, 3))
    image = rng.normal(size=(6, 8, 3))
    expected = call_module(layer, image @ mixture.T)
    np.testing.assert_allclose(
        call_module(layer.fold_channel_map(mixture), image), expected, atol=1e-5
    )


def test_leaves_of_all_types_are_concatenated_in_fixed_order():
    parts = {
        "cell": spaces.Discrete(19, start=2),
        "grid": spaces.Box(0, 1, (3, 3, 2), bool),
        "pair": spaces.MultiDiscrete([2, 3], start=[0, -1]),
        "table": spaces.Box(-9, 9, (2, 2)),
    }
    layout = ObservationLayout(spaces.Dict(parts))
    raw_obs = {"table": [[1, 2], [3, 4]], "pair": [1, -1], "grid": np.zeros((3, 3, 2)), "cell": 20}
    obs = {name: batch[0] for name, batch in layout.read_batch(raw_obs)[0].items()}
    torso = Torso(
        EnvironmentSpec(layout.space, spaces.Discrete(2)),
        resolve_settings("ppo", {"hidden_sizes": [8]}).build_options(NetworkOptions),
        np.random.default_rng(0),
    )
    features = call_module(torso, call_module(ObservationNormalizer(layout.leaves, True), obs))
    assert features.shape == (torso.features,)
    np.testing.assert_array_equal(features, [*np.eye(19)[18], *[0] * 16, 0, 1, 1, 0, 0, 1, 2, 3, 4])


def update_statistics(inputs, obs, weights):
    batch = {name: np.array(column)[None] for name, column in obs.items()}
    _, statistics = Normalizer().update_statistics(inputs, batch, weights[None] > 0)
    return eqx.tree_at(lambda inputs: inputs.statistics, inputs, jax.device_put(statistics))


def test_vectors_are_normalized_and_clipped():
    inputs = ObservationNormalizer(ObservationLayout(spaces.Box(-1e4, 1e4, (3,))).leaves, True)
    batch = np.float32([[998, 0, 7], [1002, 2, 7], [0, 0, 0]])
    inputs = update_statistics(inputs, {"observation": batch}, np.float32([1, 1, 0]))
    actual = call_module(inputs, {"observation": np.float32([1001, -99, 7])})["observation"]
    np.testing.assert_allclose(actual, [0.5, -OBSERVATION_CLIP, 0])


def test_image_normalization_removes_background():
    inputs = ObservationNormalizer(
        ObservationLayout(spaces.Box(0, 255, (4, 4, 1), np.uint8)).leaves, True
    )
    frames = np.full((2, 4, 4, 1), 51, np.uint8)
    np.testing.assert_allclose(
        call_module(inputs, {"observation": frames[0]})["observation"], 0.2, 1e-6
    )
    inputs = update_statistics(inputs, {"observation": frames.copy()}, np.ones(2))
    frames[0, 0, 0] = 255
    actual = call_module(inputs, {"observation": frames[0]})["observation"]
    # The floor of the standard deviation is 0.05 × 2 × the largest observed pixel.
    np.testing.assert_allclose(np.ravel(actual), 204 / 5.1 * np.eye(16)[0], rtol=1e-6)
