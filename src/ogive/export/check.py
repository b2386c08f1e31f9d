"""Verifies an exported graph against its agent, by running it in onnxruntime."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import onnxruntime
from jaxtyping import Bool, Float, Int, Shaped

from ogive.core.actions import ActionLayout, ActionPart
from ogive.core.errors import OgiveError
from ogive.core.observations import CARRY, MASK, Observations
from ogive.distributions.distribution import Distribution
from ogive.evaluation.predictor import Predictor
from ogive.export.probes import PROBE_COUNT, sample_probes
from ogive.export.signature import Signature

TOLERANCE = 1e-4
BATCH_SIZES = (1, 2, 7, PROBE_COUNT)


class MismatchError(OgiveError):
    """The graph's outputs differ from the agent's. The caller adds a hint to the message."""


def verify_graph(graph: bytes, predictor: Predictor, signature: Signature) -> None:
    columns = predictor.env_spec.schema.action
    # The graph takes observations and masks as codes, as the space defines them.
    env_spec = replace(predictor.env_spec, columns=None)
    predictor = Predictor(predictor.model, env_spec, predictor.settings, predictor.augmentations)
    obs, layout = sample_probes(predictor), predictor.env_spec.actions
    observation, mask, state = signature.to_predict_observation(obs), obs.get(MASK), obs.get(CARRY)
    feed = signature.to_graph_inputs(obs)
    obs, _ = predictor.read_observation(observation, mask, selects_action=True)
    obs = predictor.inference.attach_carry(obs, state)
    policy_step = predictor.step(obs, None)
    reference = Distribution(*predictor.predict_returns(obs))
    predicted = list(layout.split_by_path(policy_step.action).values())
    expected: list[Any] = [*predicted, reference.values, reference.weights]
    expected += [] if state is None else [policy_step.carry]
    # Rounding may move one row across the boundary of a forecast's support or an exact outcome.
    max_mismatches = int(predictor.model.forecast is not None)
    for size, outputs in run_graph(graph, feed).items():
        context = f"in batches of {size}"
        if [each.shape for each in outputs] != [each.shape for each in expected]:
            raise MismatchError(f"its outputs have the wrong shapes {context}")
        parts, (values, weights, *carry) = outputs[: len(predicted)], outputs[len(predicted) :]
        if any(column.labels for column in columns):
            pairs = zip(columns, parts[0].reshape(PROBE_COUNT, -1).T, strict=True)
            codes = [x if column.is_text else column.encode_values(x) for column, x in pairs]
            parts = [np.stack(codes, axis=-1).reshape(parts[0].shape)]
        is_tied, z = np.zeros(PROBE_COUNT, bool), reference
        for part, actual, expected_part in zip(layout.parts, parts, predicted, strict=True):
            if part.layout.continuous_actions:
                matches = _compare_continuous(
                    part.layout, part.slice_actions(policy_step.action), actual, expected_part
                )
            elif not (matches := actual == expected_part).all():
                is_tied |= ~matches.reshape(PROBE_COUNT, -1).all(axis=1)
                matches = _is_greedy_action(predictor, obs, part, actual)
            _check_matches(f"actions {context}", matches)
        if predictor.model.compares_actions and not max_mismatches and is_tied.any():
            action = np.hstack(
                [_to_indices(*each) for each in zip(layout.parts, parts, strict=True)]
            )
            action = action.reshape(policy_step.action.shape)
            z = Distribution(*predictor.predict_returns(obs, action))
        tolerance = TOLERANCE * np.maximum(_get_scales(z.values), 1)
        _check_matches(
            f"return values {context}", np.abs(values - z.values) <= tolerance, max_mismatches
        )
        _check_matches(f"return weights {context}", _compare_weights(weights, z, tolerance))
        for actual in carry:
            is_close = np.abs(actual - policy_step.carry) <= TOLERANCE * _get_scales(actual)
            _check_matches(f"states {context}", is_close | is_tied[:, None])


def run_graph(graph: bytes, feed: dict[str, Any]) -> dict[int, list[Any]]:
    """Run `graph` on all rows of `feed`, and return the outputs for each batch size."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # more would only spin between these small batches
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

        def run_batches(size: int) -> list[Any]:
            batches = [
                session.run(None, {name: rows[start : start + size] for name, rows in feed.items()})
                for start in range(0, PROBE_COUNT, size)
            ]
            return [np.concatenate(output) for output in zip(*batches, strict=True)]

        return {size: run_batches(size) for size in BATCH_SIZES}
    except Exception as error:  # onnxruntime's have no narrower base
        raise MismatchError(f"onnxruntime cannot run it ({str(error).strip():.300})") from error


def _check_matches(
    output_name: str, matches: Bool[np.ndarray, "rows ..."], max_mismatches: int = 0
) -> None:
    if (count := np.count_nonzero(~matches.reshape(PROBE_COUNT, -1).all(axis=-1))) > max_mismatches:
        raise MismatchError(
            f"its {output_name} differ from the agent's for {count} of {PROBE_COUNT} observations"
        )


def _get_scales(numbers: Float[np.ndarray, "rows ... n"]) -> Float[np.ndarray, "rows ... 1"]:
    """Return each row's error scale: at least the median, since a small row may be cancellation."""
    largest = np.abs(numbers).max(axis=-1, keepdims=True)
    return np.maximum(largest, np.median(largest))


def _compare_continuous(
    layout: ActionLayout,
    raw: Float[np.ndarray, "rows n"],
    action: Shaped[np.ndarray, "rows ..."],
    predicted: Shaped[np.ndarray, "rows ..."],
) -> Bool[np.ndarray, "rows ..."]:
    """Compare continuous actions, allowing for float32 precision and integer rounding."""
    rounding = TOLERANCE / 10 * np.maximum(np.abs(raw.astype(float)), 1)
    low, high = (layout.to_env(raw + sign * rounding).astype(float) for sign in (-1, 1))
    last_digit = 2 * np.spacing(np.abs(predicted).astype(np.float32))
    is_close = np.abs(action.astype(float) - predicted) <= np.maximum(TOLERANCE, last_digit)
    return is_close | ((low <= action) & (action <= high))


def _is_greedy_action(
    predictor: Predictor,
    obs: Observations,
    part: ActionPart,
    action: Shaped[np.ndarray, "rows ..."],
) -> Bool[np.ndarray, "rows choices"]:
    """Return whether `action` scores as high as the best. Rounding may break a tie either way."""
    all_scores = jax.jit(jax.vmap(lambda row: predictor.model.compute_action_scores(row)))(obs)
    scores = np.asarray(all_scores, float).reshape(PROBE_COUNT, -1, all_scores.shape[-1])
    scores = scores[:, part.columns]
    one_hot = _to_indices(part, action)[..., None] == np.arange(scores.shape[-1])
    tolerance = TOLERANCE / 10 * _get_scales(np.where(np.isfinite(scores), scores, 0))
    return (one_hot & (scores >= scores.max(axis=-1, keepdims=True) - tolerance)).any(axis=-1)


def _to_indices(
    part: ActionPart, action: Shaped[np.ndarray, "rows ..."]
) -> Int[np.ndarray, "rows choices"]:
    first = part.layout.to_env(np.zeros(action.shape, int))
    return (action.astype(np.int32) - first.astype(np.int32)).reshape(PROBE_COUNT, -1)


def _compare_weights(
    weights: Float[np.ndarray, "rows n"], z: Distribution, tolerance: Float[np.ndarray, "rows 1"]
) -> Bool[np.ndarray, "rows n"]:
    """Compare atom weights, allowing nearly equal values to swap order with their weights."""
    is_equal = np.abs(np.sort(weights) - np.sort(z.weights)) <= TOLERANCE
    is_near_tie = np.diff(z.values, append=np.inf) <= 2 * tolerance
    return is_equal & (is_near_tie | (np.abs(np.cumsum(weights - z.weights, axis=-1)) <= TOLERANCE))
