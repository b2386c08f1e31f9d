"""Substitutes for operations that jax2onnx rejects, or converts incorrectly under batching."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array, Float

BITCAST = "bitcast_convert_type"
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def evaluate_with_substitutes(traced: Any, cache: dict[Any, Any], *arguments: Any) -> list[Any]:
    """Evaluate a jaxpr with its calls inlined and unsupported operations substituted.

    The action and the return share networks. `cache` memoizes results, so those run only once.
    """
    jaxpr = traced.jaxpr
    bindings = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True)
    )
    for equation, split_operand in _list_equations(jaxpr):
        name, params = equation.primitive.name, equation.params
        if "accuracy" in params:  # ONNX has no such attribute, and the graph is verified anyway
            params = params | {"accuracy": None}
        variables = equation.invars if split_operand is None else [split_operand]
        operands = _read_variables(bindings, variables)
        key = name, *map(_get_cache_key, operands), *params.items()
        if key in cache:
            results = cache[key]
        elif params.get("name") == "_interp" and len(operands) == 3:
            results = interpolate_linear(*operands)
        elif split_operand is not None:
            results = _round_to_high_bits(*operands)
        elif name in CALLS:
            results = evaluate_with_substitutes(params[CALLS[name]], cache, *operands)
        else:
            results = SUBSTITUTES.get(name, equation.primitive.bind)(*operands, **params)
        cache[key] = results
        bindings.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))
    return _read_variables(bindings, jaxpr.outvars)


def _list_equations(jaxpr: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each equation, and the float whose low 12 bits it clears, or None.

    JAX 0.12's `ndtr` and `ndtri` clear them by a bitcast, a mask and a bitcast. The opset has no
    bitcast, so the first two equations are omitted and the third is substituted.
    """
    index = 0
    while index < len(jaxpr.eqns):
        group = jaxpr.eqns[index : index + 3]
        names = [equation.primitive.name for equation in group]
        if names == [BITCAST, "and", BITCAST] and getattr(group[1].invars[1], "val", 0) == -4096:
            yield group[2], group[0].invars[0]
            index += 3
        else:
            yield group[0], None
            index += 1


def _get_cache_key(operand: Any) -> Any:
    if isinstance(operand, jax.Array) or np.size(operand) > 1:
        return id(operand)
    return jax.typeof(operand), repr(np.asarray(operand).tolist())


def _read_variables(bindings: dict[Any, Any], variables: Sequence[Any]) -> list[Any]:
    return [each.val if isinstance(each, Literal) else bindings[each] for each in variables]


def interpolate_linear(
    x: Float[Array, "*shape"], xs: Float[Array, "n"], ys: Float[Array, "n"]
) -> Float[Array, "*shape"]:
    """Compute `jnp.interp` without a loop, by a row then a column search in a square of `xs`."""
    side = math.isqrt(len(xs)) + 1
    square = jnp.pad(xs, (0, side**2 - len(xs)), constant_values=np.inf).reshape(side, side)

    def interpolate_scalar(x: Float[Array, ""]) -> Float[Array, ""]:
        row = jnp.sum(square[1:, 0] <= x)
        index = side * row + jnp.sum(jnp.take(square, row, 0, mode="clip")[1:] <= x)
        segments = jnp.stack([xs[:-1], jnp.diff(xs), ys[:-1], jnp.diff(ys)], axis=1)
        start, gap, height, rise = jnp.take(segments, index, 0, mode="clip")
        is_wide = gap > np.spacing(np.finfo(np.float32).eps)
        fraction = jnp.where(is_wide, (x - start) / jnp.where(is_wide, gap, 1), 0)
        return height + rise * fraction.clip(0, 1)

    return jnp.vectorize(interpolate_scalar)(x)


def _round_to_high_bits(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Round `x` to 12 bits by Veltkamp's split, since the opset has no bitcast."""
    scaled = 4097 * x
    return scaled - (scaled - x)


def _select_n(which: Array, *cases: Array) -> Array:
    """Apply `select_n`, with booleans cast to int32, which onnxruntime requires."""
    if not jnp.issubdtype(jnp.result_type(*cases), jnp.bool):
        return jax.lax.select_n(which, *cases)
    return jax.lax.select_n(which, *(jnp.asarray(case, jnp.int32) for case in cases)) > 0


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size < x.shape[axis]:
            index = jnp.clip(start, 0, x.shape[axis] - size) + np.arange(size)
            x = jnp.take(x, index, axis, mode="clip")
    return x


def _pad(x: Array, value: Any, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    if any(min(low, high) < 0 or between for low, high, between in padding_config):
        return jax.lax.pad(x, value, padding_config)
    for axis, (low, high, _) in enumerate(padding_config):
        before, after = (
            jnp.full((*x.shape[:axis], width, *x.shape[axis + 1 :]), value, x.dtype)
            for width in (low, high)
        )
        x = jnp.concatenate([part for part in (before, x, after) if part.size], axis)
    return x


def _max_pool(
    x: Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array:
    config = [(*ends, spacing - 1) for ends, spacing in zip(padding, base_dilation, strict=True)]
    x = _pad(x, -np.inf, padding_config=config)
    axes = zip(window_dimensions, window_strides, window_dilation, itertools.count())
    for window, stride, spacing, axis in axes:
        extent = x.shape[axis] - (window - 1) * spacing
        starts = range(0, window * spacing, spacing)
        x = reduce(
            jnp.maximum, (jax.lax.slice_in_dim(x, s, s + extent, stride, axis) for s in starts)
        )
    return x


def _evaluate_polynomial(x: Array, *coefficients: Array, **_: Any) -> Array:
    return reduce(lambda higher, coefficient: higher * x + coefficient, reversed(coefficients))


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: jnp.clip(x, low, high),
    "dynamic_slice": _dynamic_slice,
    "fmuladd": lambda x, y, z: x * y + z,
    "pad": _pad,
    "polynomial": _evaluate_polynomial,
    "reduce_window_max": _max_pool,
    "select_n": _select_n,
}
