"""A stream in a process of its own."""

import dataclasses
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from steadydream.envs.factory import EnvFactory
from steadydream.envs.stream import Stream, TimeStep
from steadydream.errors import RunError, UsageError


class RemoteStream:
    """The process ends when this one closes the pipe or dies."""

    def __init__(self, factory: EnvFactory, index: int, action_repeat: int) -> None:
        # loky starts a clean interpreter (forking after a render hangs) and needs no `__main__` guard.
        from joblib import wrap_non_picklable_objects
        from joblib.externals.loky.backend import get_context

        context = get_context("loky")
        portable = dataclasses.replace(factory, source=factory.source.portable())
        make = wrap_non_picklable_objects(portable, keep_wrapper=False)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, index, action_repeat), daemon=True)
        self._process.start()
        theirs.close()
        self._restart: list[int] = []
        self.ended = True
        self.masks_observed: bool | None = None

    def restart(self, seed: int) -> None:
        self._restart, self.ended = [seed], True

    def advance(self, action: np.ndarray) -> TimeStep:
        return self.begin(action)()

    def begin(self, action: np.ndarray) -> Callable[[], TimeStep]:
        self._send("advance", action)
        return self._finish

    def require_frames(self) -> None:
        self._send("require_frames")
        self._receive()

    def frame(self) -> np.ndarray:
        self._send("frame")
        return np.asarray(self._receive())

    def close(self) -> None:
        self._pipe.close()
        self._process.join(5)
        if self._process.is_alive():  # stuck in the env's own code
            psutil.Process(self._process.pid).kill()

    def _finish(self) -> TimeStep:
        time_step: TimeStep = self._receive()
        self.ended = time_step.last
        return time_step

    def _send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # a dead process is reported by `_receive`
            self._pipe.send((self._restart, method, arguments))
        self._restart = []

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            self._process.join(5)
            raise RunError(f"an env's process died, with exit code {self._process.exitcode}") from error
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve(pipe: Connection, factory: EnvFactory, index: int, action_repeat: int) -> None:
    for signum in (signal.SIGINT, signal.SIGTERM):  # the trainer saves first, then closes the pipe
        signal.signal(signum, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        try:
            stream = Stream(factory, index, action_repeat)
        except UsageError as error:
            return pipe.send(error)
        with closing(stream):
            while True:
                restart, method, arguments = pipe.recv()
                if restart:
                    stream.restart(*restart)
                try:
                    pipe.send(getattr(stream, method)(*arguments))
                except (RunError, UsageError) as error:
                    pipe.send(error)
