"""Defers SIGINT, SIGTERM and SIGHUP until the agent's state is consistent."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
)
"""Sent on shutdown, and when a terminal or SSH session closes. Windows has only SIGTERM."""


class Interrupts:
    """Defers signals. A repeated signal is delivered at once, to interrupt a hung simulator."""

    def __init__(self) -> None:
        self._pending_signal: int | None = None
        self._is_deferring = True

    @contextmanager
    def defer_signals(self, *signums: int) -> Iterator[None]:
        """Defer `signums`. Does nothing outside the main thread, which alone gets signals."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        # An ignored signal, such as SIGHUP under `nohup`, stays ignored.
        previous_handlers = {
            signum: signal.signal(signum, self._handle_signal)
            for signum in signums
            if is_main_thread
            and (signum == signal.SIGINT or signal.getsignal(signum) != signal.SIG_IGN)
        }
        try:
            yield
        finally:
            for signum, handler in previous_handlers.items():
                signal.signal(signum, handler or signal.SIG_DFL)

    @contextmanager
    def allow_signals(self) -> Iterator[None]:
        """Deliver signals immediately during long read-only work, such as an evaluation."""
        self._is_deferring = False
        try:
            self.deliver_pending()
            yield
        finally:
            self._is_deferring = True

    def deliver_pending(self) -> None:
        signum, self._pending_signal = self._pending_signal, None
        if signum == signal.SIGINT:
            raise KeyboardInterrupt
        if signum is not None:
            raise SystemExit(128 + signum)

    def _handle_signal(self, signum: int, _: Any) -> None:
        if self._pending_signal is None:
            self._pending_signal, self._received_at = signum, time.monotonic()
        # Launchers often forward one signal twice in quick succession.
        # A closing terminal sends SIGHUP repeatedly, so that never counts as a repeat.
        is_repeated = time.monotonic() - self._received_at > 0.2 and signum not in STOP_SIGNALS[1:]
        if is_repeated or not self._is_deferring:
            self.deliver_pending()
