"""Swaps the global RNGs of `numpy.random` and `random` for simulators, and restores them."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.random import get_bit_generator, set_bit_generator

PROBE_STEPS = 100
"""Rows share `random` if this many steps do not use it, since swapping its state is slow."""

_lock = threading.Lock()
_saved_states: list[tuple[Any, Any, Any]] = []
"""The saved RNG states. One stack for all threads, so the last to exit restores the user's."""


@contextmanager
def _swap_globals(bits: np.random.BitGenerator) -> Iterator[None]:
    with _lock:
        numpy_state = np.random.get_state(legacy=False)
        _saved_states.append((get_bit_generator(), numpy_state, random.getstate()))
        set_bit_generator(bits)
    try:
        yield
    finally:
        with _lock:
            bits, state, python_state = _saved_states.pop()
            set_bit_generator(bits)
            if state["has_gauss"]:  # the second of a pair of normal draws, which a swap drops
                np.random.set_state(state)
            random.setstate(python_state)


def seed_globals(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def use_seeded_globals(entropy: tuple[int, ...] | None) -> Iterator[None]:
    with _swap_globals(np.random.MT19937(0)):
        seed_globals(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        yield


class GlobalRngs:
    """Global generators for a batch. With `rows`, each row has its own, so its seed fixes it."""

    def __init__(self, rows: int = 0, uses_random: bool | None = None) -> None:
        """`uses_random` says whether the rows draw from `random`. If None, it is detected."""
        # The usual kind, so that a simulator that calls `np.random.seed` gets its usual numbers.
        self._numpy = [np.random.MT19937(0) for _ in range(max(rows, 1))]
        self._shared = random.Random(0).getstate()
        self._python = [self._shared] * rows
        self._is_active, self._probes_left = False, PROBE_STEPS * rows * (uses_random is None)
        self.swaps_python = rows > 0 and uses_random is not False

    def swap_globals(self) -> AbstractContextManager[None]:
        """Swap in these RNGs. Saving the user's is slow, so enter once around many steps."""
        return nullcontext() if self._is_active else self._activate()

    @contextmanager
    def _activate(self) -> Iterator[None]:
        with _swap_globals(self._numpy[0]):
            random.setstate(self._shared)
            self._is_active = True
            try:
                yield
            finally:
                self._shared, self._is_active = random.getstate(), False

    def enter_row(self, row: int) -> None:
        set_bit_generator(self._numpy[row])
        if self.swaps_python:
            random.setstate(self._python[row])

    def exit_row(self, row: int, *, stepped: bool) -> None:
        if self.swaps_python:
            before, self._python[row] = self._python[row], random.getstate()
            if stepped and self._probes_left:
                used = before != self._python[row]
                self._probes_left = 0 if used else self._probes_left - 1
                self.swaps_python = used or self._probes_left > 0


class PolicyRngs:
    """Keeps the present global generators for a policy that runs while a simulator holds its own.

    Swapping the state of `random` is slow, so it stops for as long as neither draws from it.
    """

    def __init__(self) -> None:
        self._numpy, self._python = get_bit_generator(), random.getstate()
        self._swaps_python, self._is_python_used = True, False

    def wrap_policy(self, policy: Callable[[Any, bool], Any]) -> Callable[[Any, bool], Any]:
        """Return `policy` with these generators. The simulator restores its own NumPy one."""

        def call(observation: Any, is_first: bool) -> Any:
            set_bit_generator(self._numpy)
            if not self._swaps_python:
                return policy(observation, is_first)
            simulator_state = random.getstate()
            random.setstate(self._python)
            result, self._python = policy(observation, is_first), random.getstate()
            random.setstate(simulator_state)
            return result

        return call

    @contextmanager
    def detect_draws(self) -> Iterator[None]:
        """Detect any use of `random` during consecutive steps of one episode."""
        before = self._python, random.getstate()
        yield
        self._is_python_used |= before != (self._python, random.getstate())
        self._swaps_python = self._is_python_used
