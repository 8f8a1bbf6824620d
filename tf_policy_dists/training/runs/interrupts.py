"""Turns the signals that would end the process into a request to stop, so that the run can save."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

# A closed terminal, Ctrl-\, Windows' Ctrl-Break, and the warnings of job schedulers and timers.
_OTHER_FATAL_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


class StopRequest:
    """While entered, the first signal only sets `is_made`. Later ones raise `KeyboardInterrupt`.

    Any signal but Ctrl-C asks the whole program to end, so leaving the block then raises
    `SystemExit` with the shell's status for that signal.
    """

    def __init__(self) -> None:
        self.is_made = self._is_saving = False
        self._exit_status: int | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            others = [getattr(signal, name, None) for name in _OTHER_FATAL_SIGNALS]
            # One that is handled or ignored already, as under nohup, wouldn't end the process.
            fatal = [x for x in others if x and signal.getsignal(x) is signal.SIG_DFL]
            for number in (signal.SIGINT, signal.SIGTERM, *fatal):
                self._previous[number] = signal.signal(number, self._on_signal) or signal.SIG_DFL
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
        if self._exit_status and error_type in (None, KeyboardInterrupt):
            raise SystemExit(self._exit_status)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """No signal interrupts this block."""
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def _on_signal(self, number: int, _: object) -> None:
        was_made, self.is_made = self.is_made, True
        if number != signal.SIGINT:
            self._exit_status = 128 + number
        if was_made and not self._is_saving:
            raise KeyboardInterrupt
