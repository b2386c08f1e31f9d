"""A learner's pure functions, compiled for the host driver."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ogive.algorithms.base import Learner, Update
from ogive.networks.compilation import jit
from ogive.networks.precision import use_matmul_precision

NONFINITE_WEIGHTS = "a weight"
"""A metric that is 0 if all updated arrays are finite, and NaN otherwise."""


class CompiledLearner:
    """Wraps the methods of `Learner`, each taking an integer seed instead of a PRNG key."""

    def __init__(self, learner: Learner, precision: str) -> None:
        def bind_method(method: Callable[..., Any], *, check_finite: bool) -> Callable[..., Any]:
            return partial(compile_with_seed(method, precision, check_finite), learner)

        self.learner, methods = learner, type(learner)
        self.prepare = bind_method(methods.prepare_samples, check_finite=False)
        self.update = bind_method(methods.update, check_finite=True)
        self.update_critic = bind_method(methods.update_critic, check_finite=True)
        self.update_policy = bind_method(methods.update_policy, check_finite=True)

    def update_concurrently(self, executor: Executor, *arguments: Any) -> Update:
        """Compute `update`, with the policy's on `executor`, for a learner without `prepare`.

        XLA would run the two in sequence, and small matrix products gain little from more cores.
        """
        pending = executor.submit(self.update_policy, *arguments)
        critic, (state, metrics) = self.update_critic(*arguments), pending.result()
        flag = {NONFINITE_WEIGHTS: critic.metrics[NONFINITE_WEIGHTS] + metrics[NONFINITE_WEIGHTS]}
        return Update(critic.apply_to(state), critic.errors, critic.metrics | metrics | flag)


@cache
def compile_with_seed(
    function: Callable[..., Any], precision: str, check_finite: bool = False
) -> Callable[..., Any]:
    """Compile `function`, whose last argument is a key, to take an integer seed there.

    With `check_finite`, the metrics that end its result gain `NONFINITE_WEIGHTS`.
    """

    def call_with_seed(*arguments: Any) -> Any:
        with use_matmul_precision(precision):
            result = function(*arguments[:-1], jax.random.key(arguments[-1]))
        if check_finite:
            result[-1][NONFINITE_WEIGHTS] = _flag_nonfinite(result[:-1])
        return result

    call_with_seed.__name__ = function.__name__  # for profiles
    return jit(call_with_seed)


def _flag_nonfinite(tree: Any) -> Float[Array, ""]:
    """Return 0 if every array in `tree` is finite, and NaN otherwise.

    Arrays of one shape are added before they are reduced, since each reduction is compiled alone.
    """
    zeros: dict[tuple[int, ...], Any] = defaultdict(float)
    for array in jax.tree.leaves(tree):
        zeros[array.shape] += 0.0 * array
    return jnp.concatenate([array.ravel() for array in zeros.values()]).sum()
