"""Deferring SIGINT and SIGTERM around code that must not be interrupted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class DeferredSignals:
    """The state of a `defer_signals` block.

    Attributes:
        received: Whether SIGINT or SIGTERM has arrived since the block was entered.
    """

    def __init__(self) -> None:
        self.received = False
        self._is_interruptible = False

    @contextmanager
    def allow_interrupts(self) -> Iterator[None]:
        """Makes the first SIGINT or SIGTERM raise `KeyboardInterrupt` in the block, even if it arrived earlier."""
        self._is_interruptible = True
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_interruptible = False

    def _record_signal(self) -> None:
        self.received = True
        if self._is_interruptible:
            self._is_interruptible = False  # A second signal must not interrupt the cleanup after the first.
            raise KeyboardInterrupt


@contextmanager
def defer_signals(*, first_only: bool = False) -> Iterator[DeferredSignals]:
    """Records SIGINT and SIGTERM in a flag instead of handling them, and restores the previous handlers on exit.

    A recorded signal is not raised again on exit. The caller either polls `received`, or runs its interruptible work
    under `allow_interrupts()` and its cleanup after that. A signal that the process ignores stays ignored, as SIGINT is
    in a background job. Outside the main thread, where Python cannot install handlers, nothing is deferred.

    Args:
        first_only: Whether to restore the previous handlers at the first signal, so that a second Ctrl-C aborts.

    >>> with defer_signals() as signals:
    ...     signal.raise_signal(signal.SIGTERM)
    >>> signals.received
    True
    """
    signals = DeferredSignals()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(signal_number)
            if handler not in (signal.SIG_IGN, None):  # None: not installed from Python, so it cannot be restored.
                previous_handlers[signal_number] = handler

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(_signal_number: int, _frame: FrameType | None) -> None:
        if first_only:
            restore_handlers()
        signals._record_signal()

    try:
        for signal_number in previous_handlers:
            signal.signal(signal_number, handle_signal)
        yield signals
    finally:
        restore_handlers()
