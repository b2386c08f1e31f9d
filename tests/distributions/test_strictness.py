"""The runtime checks that `conftest.py` enables are active."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from ogive.distributions.fractions import compute_fraction_gradient


def test_named_axes_are_checked_under_jit_and_vmap():
    batched = jax.jit(jax.vmap(compute_fraction_gradient))
    assert batched(midpoint_values=np.ones((5, 3)), fraction_values=np.ones((5, 2))).shape == (5, 2)
    with pytest.raises(TypeCheckError, match="fraction_values"):
        batched(midpoint_values=np.ones((5, 3)), fraction_values=np.ones((5, 1)))


def test_rank_promotion_raises_error():
    with pytest.raises(ValueError, match="rank_promotion"):
        jnp.add(np.ones((2, 3)), np.ones(3))
