"""Recurrent memory: a GRU (Cho et al. 2014) over each observation and the previous action.

Each network has its own. A carry concatenates a flag that is 1 after an episode's first step, the
previous action, and each memory's state. So the initial carry is all zeros.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ogive.core.actions import ActionLayout
from ogive.networks.layers import Dense, HiddenLayer, Rng
from ogive.networks.modules import replace_fields
from ogive.networks.options import NetworkOptions

TIME_SCALES = (0.25, 100.0)
"""The range of the units' initial time constants, in steps (Tallec and Ollivier 2018)."""
MAX_TRACED_FEATURES, TRACE_DECAYS = 64, (0.0, 0.9, 0.98)
"""Small feature vectors also keep exponential traces with these decays. Traces are not learned, so
they retain a cue beyond the backpropagation window. The first trace is the last observation.
"""
DIFFERENCE_GAIN = 5.0
"""The gain on observation differences, such as velocities, which a GRU is slow to learn."""

State = Float[Array, "size"]


class Memory(eqx.Module):
    reader: HiddenLayer
    from_input: Dense
    from_state: Dense
    counts: tuple[int, ...] = eqx.field(static=True)
    """The action count of each discrete component. These precede any continuous components."""
    action_size: int = eqx.field(static=True)
    traced: int = eqx.field(static=True)
    """The number of features with traces: all of them, or 0."""
    slot: int = eqx.field(static=True)
    """The index of this memory's state in the carry."""
    sequence_length: int = eqx.field(static=True)

    def __init__(
        self, features: int, actions: ActionLayout, slot: int, options: NetworkOptions, rng: Rng
    ) -> None:
        size, self.sequence_length = options.memory_size, options.sequence_length
        self.counts = (
            tuple(actions.discrete_actions.counts.ravel().tolist())
            if actions.discrete_actions
            else ()
        )
        self.action_size, self.slot = math.prod(actions.shape), slot
        self.traced = features if features <= MAX_TRACED_FEATURES else 0
        context_size = (
            len(TRACE_DECAYS) * self.traced
            + 1
            + sum(self.counts)
            + self.action_size
            - len(self.counts)
        )
        self.reader = HiddenLayer(
            features + context_size, size, options.activation, rng, options.layer_norm
        )
        from_input, bias = Dense(size, 3 * size, rng), np.zeros(3 * size, np.float32)
        bias[:size] = np.log(np.geomspace(*TIME_SCALES, size))
        self.from_input = replace_fields(from_input, bias=jax.device_put(bias))
        self.from_state = Dense(size, 3 * size, rng)

    @property
    def unit_count(self) -> int:
        return self.from_state.weight.shape[1]

    @property
    def size(self) -> int:
        """The size of this memory's part of the carry, and of its output."""
        return self.unit_count + len(TRACE_DECAYS) * self.traced

    def __call__(
        self, encoded: Float[Array, "features"], carry: Float[Array, "carry"] | None
    ) -> Float[Array, "output"]:
        """Return the GRU's state after reading `encoded`, followed by the trace features."""
        previous, state, traces = self._unpack_carry(carry, ())
        inputs, history = self._compute_gate_inputs(encoded, traces, previous)
        return jnp.concatenate([self._update_state(state, inputs), history])

    def compute_next_state(
        self,
        encoded: Float[Array, "features"],
        output: Float[Array, "output"],
        carry: Float[Array, "carry"],
    ) -> Float[Array, "output"]:
        """Return this memory's part of the next carry."""
        traces = self._update_traces(self._unpack_carry(carry, ())[2], encoded)
        return jnp.concatenate([output[: self.unit_count], traces])

    def unroll_sequence(
        self,
        encoded: Float[Array, "time features"],
        previous: Float[Array, "time previous"],
        carries: Float[Array, "time carry"] | None,
    ) -> Float[Array, "time output"]:
        """Return the outputs along a sequence, recomputed with the current weights.

        A stored carry is used only at a step with no predecessor in the sequence. `previous` flags
        those steps, and holds the previous action.
        """
        stored_previous, states, traces = self._unpack_carry(carries, (len(encoded),))
        has_previous = previous[:, :1] > 0

        def scan_state(step: Any, stored: Array, inputs: Array) -> tuple[Array, Array]:
            """Return one part of the carry before and after each step."""

            def scan_step(current: Array, row: Any) -> tuple[Array, tuple[Array, Array]]:
                before = jnp.where(row[0], current, row[1])
                return (after := step(before, row[2])), (before, after)

            return jax.lax.scan(scan_step, stored[0], (has_previous, stored, inputs))[1]

        traces, _ = scan_state(self._update_traces, traces, encoded)
        previous = jnp.where(has_previous, previous, stored_previous)
        inputs, history = jax.vmap(self._compute_gate_inputs)(encoded, traces, previous)
        return jnp.hstack([scan_state(self._update_state, states, inputs)[1], history])

    def _unpack_carry(
        self, carry: Float[Array, "*time carry"] | None, time_shape: tuple[int, ...]
    ) -> tuple[Array, Array, Array]:
        """Return the flag with the previous action, the GRU's state, and the traces."""
        header_size = 1 + self.action_size
        start = header_size + self.slot * self.size
        carry = jnp.zeros((*time_shape, start + self.size)) if carry is None else carry
        part = carry[..., start : start + self.size]
        return carry[..., :header_size], part[..., : self.unit_count], part[..., self.unit_count :]

    def _update_traces(
        self, traces: Float[Array, "traces"], encoded: Float[Array, "features"]
    ) -> Float[Array, "traces"]:
        """Return the updated `traces`, scaled to preserve the variance of i.i.d. features."""
        decays = np.repeat(np.array(TRACE_DECAYS, np.float32), self.traced)
        return decays * traces + np.sqrt(1 - decays**2) * jnp.concatenate(
            [encoded[: self.traced]] * len(TRACE_DECAYS)
        )

    def _compute_gate_inputs(
        self,
        encoded: Float[Array, "features"],
        traces: Float[Array, "traces"],
        previous: Float[Array, "previous"],
    ) -> tuple[Float[Array, "gates"], Float[Array, "traces"]]:
        has_started, discrete, continuous = jnp.split(previous, [1, 1 + len(self.counts)])
        delta = DIFFERENCE_GAIN * has_started * (encoded[: self.traced] - traces[: self.traced])
        history = jnp.concatenate([delta, traces[self.traced :]])
        history *= (1 + history**2) ** -0.375
        one_hot = [
            has_started * jax.nn.one_hot(discrete[i].astype(int), n)
            for i, n in enumerate(self.counts)
        ]
        parts = [encoded, history, 1 - has_started, *one_hot, jnp.tanh(continuous)]
        return self.from_input(self.reader(jnp.concatenate([x for x in parts if x.size]))), history

    def _update_state(self, state: State, inputs: Float[Array, "gates"]) -> State:
        update, reset, new = jnp.split(inputs, 3)
        state_update, state_reset, state_new = jnp.split(self.from_state(state), 3)
        candidate = jnp.tanh(new + jax.nn.sigmoid(reset + state_reset) * state_new)
        return candidate + jax.nn.sigmoid(update + state_update) * (state - candidate)


def pack_carry(action: Shaped[Array, "..."], states: list[State]) -> Float[Array, "carry"]:
    """Return the carry that follows `action`, with each memory's part from `states`."""
    return jnp.concatenate([jnp.ones(1), action.ravel().astype(jnp.float32), *states])
