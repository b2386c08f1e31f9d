"""The precision of matrix multiplication."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

MIN_BFLOAT16_WIDTH = 32
"""Narrower layers stay in float32: they are cheap, and often read observations or give returns."""

_BFLOAT16 = ContextVar("bfloat16", default=False)


@contextmanager
def use_matmul_precision(precision: str) -> Iterator[None]:
    """Set `precision` for code traced in this context. By default, a GPU rounds matmul inputs."""
    token = _BFLOAT16.set(precision == "bfloat16")
    try:
        with jax.default_matmul_precision("highest"):
            yield
    finally:
        _BFLOAT16.reset(token)


def apply_weight(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*batch outputs"]:
    """Return `x @ weight.T`. This layout of `weight` makes its gradient up to 3 times as fast."""
    if _BFLOAT16.get() and min(weight.shape) >= MIN_BFLOAT16_WIDTH:
        x, weight = x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)
    return jnp.inner(x, weight, preferred_element_type=jnp.float32)
