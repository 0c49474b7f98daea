"""Lets work reach a point where it can be saved before SIGINT, SIGTERM or SIGUSR1 ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """Raised once the work is saved. As with Ctrl-C, `except Exception` does not swallow it."""

    def __init__(self, number: int, saved: str) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {saved} Run the same command to go on.")
        self.signal, self.exit_status = number, 128 + number


class Interrupts:
    signal = 0  # the number of the signal that came, if one did


@contextlib.contextmanager
def deferred_signals() -> Iterator[Interrupts]:
    """Notes the signals instead of acting on them. A second Ctrl-C is not deferred."""
    interrupts = Interrupts()

    def note(number: int, _: Any) -> None:
        if number == interrupts.signal == signal.SIGINT:
            raise KeyboardInterrupt
        interrupts.signal = number

    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield interrupts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if interrupts.signal:  # it came too late to be seen, but whatever would follow must not start
        raise Stopped(interrupts.signal, "All is saved.")
