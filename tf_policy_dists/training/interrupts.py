"""Turns Ctrl-C into a request to stop, so that it never lands in the middle of an update."""

from __future__ import annotations

import signal
import threading
from typing import Any, Self


class StopRequest:
    """While entered, the first SIGINT or SIGTERM only sets `is_made`. A second acts as usual."""

    def __init__(self) -> None:
        self.is_made = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._make) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _make(self, *_: object) -> None:
        self.is_made = True
        self.__exit__()
