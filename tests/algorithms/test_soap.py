"""SOAP, against plain Adam in an eigenbasis computed with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ogive.algorithms.soap import FIRST_ROTATION, MAX_ROTATED_INPUTS, scale_by_soap


def compute_updates(transformation, gradients):
    def scan_step(state, gradient):
        return transformation.update(gradient, state)[::-1]

    return jax.lax.scan(scan_step, transformation.init(jnp.asarray(gradients[0])), gradients)[1]


def test_soap_equals_adam_in_eigenbasis_of_past_gradients():
    rng = np.random.default_rng(0)
    gradients = np.float32(rng.standard_normal((40, 2, 3)) @ rng.standard_normal((3, 3)))
    weighted = gradients[3:FIRST_ROTATION:4] * np.sqrt(0.98 ** np.arange(4)[::-1, None, None])
    axes = np.linalg.svd(weighted.reshape(-1, 3))[2].T
    early, late = gradients[: FIRST_ROTATION - 1], gradients[FIRST_ROTATION - 1 :]
    squares = np.concatenate([early**2 @ axes**2, (late @ axes) ** 2])
    first = np.average(gradients @ axes, 0, 0.9 ** np.arange(40)[::-1])
    second = np.average(squares, 0, 0.99 ** np.arange(40)[::-1])
    actual = compute_updates(scale_by_soap(0.9, 1e-8), gradients)[-1]
    np.testing.assert_allclose(actual, first / np.sqrt(second) @ axes.T, atol=1e-4)


@pytest.mark.parametrize("shape", [(3,), (2, MAX_ROTATED_INPUTS + 1)])
def test_bias_and_wide_layer_use_plain_adam(shape):
    gradients = np.random.default_rng(0).standard_normal((20, *shape), np.float32)
    actual = compute_updates(scale_by_soap(0.9, 1e-8), gradients)
    np.testing.assert_allclose(
        actual, compute_updates(optax.scale_by_adam(b2=0.99), gradients), 1e-5
    )


def test_zero_gradients_give_zero_updates():
    assert not compute_updates(scale_by_soap(0.9, 1e-8), np.zeros((20, 2, 3), np.float32)).any()


def test_soap_converges_faster_than_adam_on_correlated_inputs():
    rng = np.random.default_rng(0)
    inputs = np.float32(rng.standard_normal((64, 1)) + 0.1 * rng.standard_normal((64, 8)))
    true_weight = rng.uniform(-1, 1, (8, 8)).astype(np.float32)

    def compute_final_error(transformation):
        optimizer = optax.chain(transformation, optax.scale(-0.01))

        def scan_step(carry, _):
            gradient = jax.grad(lambda weight: jnp.mean((inputs @ (weight - true_weight).T) ** 2))
            update, state = optimizer.update(gradient(carry[0]), carry[1])
            return (carry[0] + update, state), None

        start = jnp.zeros((8, 8))
        (weight, _), _ = jax.lax.scan(scan_step, (start, optimizer.init(start)), length=600)
        return np.abs(weight - true_weight).mean()

    assert (
        compute_final_error(scale_by_soap(0.9, 1e-8))
        < compute_final_error(optax.scale_by_adam()) / 2
    )
