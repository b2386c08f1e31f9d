"""Converts a model to an ONNX graph with jax2onnx."""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax.extend.core import jaxpr_as_fun
from jax2onnx import to_onnx
from jaxtyping import Array, Int, Shaped
from onnx_ir.passes import Sequential, common

from ogive.core.actions import ActionLayout, ActionPart
from ogive.core.columns import list_ranges
from ogive.core.observations import CARRY
from ogive.core.spec import EnvironmentSpec
from ogive.export.signature import Signature
from ogive.export.substitutes import evaluate_with_substitutes
from ogive.networks.inputs import Obs
from ogive.networks.models import Model

OPSET = 21
PLUGINS = "jax2onnx.plugins.jax"


def convert_agent(
    signature: Signature,
    env_spec: EnvironmentSpec,
    outputs: dict[str, Any],
    metadata: dict[str, str],
) -> bytes:
    """Convert the computation that `predict` runs to a serialized ONNX model."""

    def predict_row(*arrays: Array) -> Any:
        return _compute_outputs(
            signature.model, env_spec.actions, signature.to_model_inputs(arrays)
        )

    return convert_function(predict_row, signature, outputs, metadata, env_spec)


def convert_function(
    predict_row: Callable[..., Any],
    signature: Signature,
    outputs: dict[str, Any],
    metadata: dict[str, str],
    agent: EnvironmentSpec | None = None,
) -> bytes:
    """Trace `predict_row` on one row of the inputs, and convert it for any batch size.

    If `agent` is given, the first output is its action.
    """

    def build_specs(*batch: Any) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((*batch, *each.shape), jax.dtypes.canonicalize_dtype(each.dtype))
            for each in signature.inputs
        ]

    def evaluate_substituted(*arrays: Array) -> Any:
        traced = jax.make_jaxpr(predict_row)(*build_specs())
        # The substitutes must add no nested calls. Constants are folded now, because jax2onnx can
        # mistake the first axis of a computed constant for the batch axis.
        with jax.disable_jit(), jax.ensure_compile_time_eval():
            return evaluate_with_substitutes(traced, {}, *arrays)

    row_function = jaxpr_as_fun(jax.make_jaxpr(evaluate_substituted)(*build_specs()))
    model = _to_onnx(jax.vmap(row_function), build_specs(*jax.export.symbolic_shape("batch")))
    _set_inputs_and_outputs(model.graph, signature, outputs)
    if agent and any(column.labels and not column.is_text for column in agent.schema.action):
        _decode_action(model.graph, agent)
    model.metadata_props.update(metadata)
    return ir.to_proto(_simplify_model(model)).SerializeToString()


def _compute_outputs(model: Model, actions: ActionLayout, obs: Obs) -> list[Shaped[Array, "..."]]:
    """Return the action, the sorted return atoms, their weights and any carry for one `obs`."""
    action, carry, _ = model.step(obs.get(CARRY), obs, jnp.zeros(actions.output_shape))
    if model.forecast:
        values = model.forecast(model, obs).values
        weights = 0 * values + 1
    else:
        values, weights = jax.lax.sort(tuple(model.predict_returns(obs, None)), num_keys=1)
    outputs = [_to_env(part, action) for part in actions.parts]
    outputs += [values + model.objective.return_offset, weights / weights.sum()]
    return outputs if carry is None else [*outputs, carry]


def _to_env(part: ActionPart, full_action: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Apply the layout's `to_env` without its final cast, since JAX has no 64-bit types."""
    action, actions = part.slice_actions(full_action[None])[0], part.layout.continuous_actions
    if not actions:
        first = part.layout.to_env(np.zeros(action.shape, int))
        return action.astype(jnp.int32) + first.astype(np.int32)
    space = actions.space
    scaled = (actions.center + actions.half_width * action).reshape(space.shape)
    if not np.issubdtype(space.dtype, np.floating):
        scaled = jnp.round(scaled)
    with np.errstate(over="ignore"):
        return jnp.clip(scaled, space.low.astype(np.float32), space.high.astype(np.float32))


def _to_onnx(function: Any, inputs: Sequence[jax.ShapeDtypeStruct]) -> ir.Model:
    """Convert `function` with only the plugins for JAX primitives, which suffice for a trace.

    By default, jax2onnx loads all its plugins and patches JAX, Equinox and Flax. That replaces
    `jnp.cumsum` permanently, and fails wherever Flax does not import, as on JAX 0.12. It has no
    public option, so one private function is patched for the call, and its version is capped.
    """
    names = ["numpy.stack", "numpy.tile", "numpy.unstack"]
    for package in ("core", "lax"):
        package_path = import_module(f"{PLUGINS}.{package}").__path__
        names += [f"{package}.{module.name}" for module in pkgutil.iter_modules(package_path)]
    for name in names:
        import_module(f"{PLUGINS}.{name}")
    with mock.patch("jax2onnx.converter.conversion_api._activate_plugin_worlds", nullcontext):
        model = to_onnx(function, inputs, model_name="ogive", opset=OPSET, return_mode="ir")
    assert isinstance(model, ir.Model)
    return model


def _set_inputs_and_outputs(graph: ir.Graph, signature: Signature, outputs: dict[str, Any]) -> None:
    """Name the graph's inputs and outputs, and cast them to the NumPy dtypes that JAX lacks."""
    for index, each in enumerate(signature.inputs):
        inner = graph.inputs[index]
        outer = ir.val(each.name, ir.DataType.from_numpy(np.dtype(each.dtype)), inner.shape)
        graph.inputs[index] = outer
        nodes = []
        if each.offset is not None:
            nodes.append(ir.node("Constant", [], {"value": ir.tensor(each.offset)}))
            nodes.append(ir.node("Sub", [outer, nodes[0].outputs[0]]))
        if each.labels is not None:
            nodes += _find_codes(outer, each.labels)
        nodes.append(
            ir.node("Cast", [nodes[-1].outputs[0] if nodes else outer], {"to": inner.dtype})
        )
        inner.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
        graph.insert_before(graph[0], nodes)
    for index, (name, dtype) in enumerate(outputs.items()):
        inner, onnx_dtype = graph.outputs[index], ir.DataType.from_numpy(np.dtype(dtype))
        outer = ir.val(name, onnx_dtype, inner.shape)
        graph.append(ir.node("Cast", [inner], {"to": onnx_dtype}, outputs=[outer]))
        graph.outputs[index] = outer


def _find_codes(numbers: ir.Value, labels: Int[np.ndarray, "columns codes"]) -> list[ir.Node]:
    """Return the nodes that give each number's first index in its column's `labels`."""
    table, axis = (
        ir.node("Constant", [], {"value": ir.tensor(x)}) for x in (labels, np.int64([2]))
    )
    expanded = ir.node("Unsqueeze", [numbers, *axis.outputs])
    equal = ir.node("Equal", [*expanded.outputs, *table.outputs])
    matches = ir.node("Cast", equal.outputs, {"to": ir.DataType.INT32})
    first = ir.node("ArgMax", matches.outputs, {"axis": 2, "keepdims": 0})
    return [table, axis, expanded, equal, matches, first]


def _decode_action(graph: ir.Graph, env_spec: EnvironmentSpec) -> None:
    """Look up each action column's logged number, in int64. Text stays a code."""
    table, offsets = list[int](), []
    ranges = list_ranges(env_spec.action_space)
    for column, bounds in zip(env_spec.schema.action, ranges, strict=True):
        offsets.append(len(table) - bounds.low)
        table += column.labels if column.labels and not column.is_text else bounds.list_values()
    codes, shape = graph.outputs[0], env_spec.action_space.shape or ()
    numbers, codes.name = ir.val(codes.name, ir.DataType.INT64, codes.shape), "action_code"

    def add_node(operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        graph.append(node := ir.node(operator, inputs, attributes))
        return node.outputs[0]

    starts = add_node("Constant", value=ir.tensor(np.array(offsets, np.int64).reshape(shape)))
    indices = add_node("Add", add_node("Cast", codes, to=ir.DataType.INT64), starts)
    lookup = add_node("Constant", value=ir.tensor(np.array(table, np.int64)))
    graph.append(ir.node("Gather", [lookup, indices], outputs=[numbers]))
    graph.outputs[0] = numbers


def _simplify_model(model: ir.Model) -> ir.Model:
    """Remove duplicate and unused nodes, and any stack traces that jax2onnx recorded."""
    passes = Sequential(
        common.ClearMetadataAndDocStringPass(),
        common.DeduplicateHashedInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.NameFixPass(),
    )
    return passes(model).model
