"""Deferring a signal until the work so far is safe."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class DeferredSignals:
    """A context that defers the signals `numbers` until `deliver`. A repeated one acts at once.

    Attributes:
        pending: The number of the deferred signal, or 0.
    """

    def __init__(self, *numbers: signal.Signals):
        # Python lets only the main thread handle signals.
        self._numbers = numbers if threading.current_thread() is threading.main_thread() else ()

    def __enter__(self) -> Self:
        self.pending = 0
        # An ignored signal stays ignored, and a handler in C could not be restored.
        numbers = [n for n in self._numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]
        self._handlers = {n: signal.signal(n, self._defer_signal) for n in numbers}
        return self

    def __exit__(self, *error: Any) -> None:
        self._restore_handlers()
        if self.pending:
            signal.raise_signal(self.pending)

    def deliver(self, number: int) -> None:
        """Run the original handler of signal `number`. If it returns, defer signals again."""
        self._restore_handlers()
        self.pending = 0
        signal.raise_signal(number)
        self.__enter__()

    def _defer_signal(self, number: int, frame: FrameType | None) -> None:
        self.pending = number
        signal.signal(number, self._handlers[signal.Signals(number)])

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
