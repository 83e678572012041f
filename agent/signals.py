"""Turning Ctrl-C and SIGTERM into a stop at a point where the run can be saved."""

import signal
import sys
import threading
from types import FrameType
from typing import Any

from steadydream.errors import Aborted, Interrupted


class StopRequest:
    """While entered, the first signal is only noted, for `poll` to raise. A second Ctrl-C stops at once.

    A handler that someone else has set for SIGUSR2 waits for `poll` too: submitit's exits, near a job's time limit.
    """

    def __init__(self, message: str) -> None:
        self._message, self._signum = message, 0
        self._previous: dict[int, Any] = {}
        self._deferred: list[int] = []

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {signum: signal.signal(signum, self._note) for signum in (signal.SIGINT, signal.SIGTERM)}
            if sys.platform != "win32" and callable(signal.getsignal(signal.SIGUSR2)):
                self._previous[signal.SIGUSR2] = signal.signal(signal.SIGUSR2, lambda n, _: self._deferred.append(n))
        return self

    def __exit__(self, *_: Any) -> None:
        for signum, handler in self._previous.items():
            signal.signal(signum, handler or signal.SIG_DFL)
        self._pass_on()

    def poll(self) -> None:
        self._pass_on()
        if self._signum:
            raise Interrupted(self._signum, self._message)

    def _pass_on(self) -> None:
        while self._deferred:
            signum = self._deferred.pop()
            self._previous[signum](signum, None)

    def _note(self, signum: int, frame: FrameType | None) -> None:
        if self._signum == signum == signal.SIGINT:
            raise Aborted
        self._signum = signum
