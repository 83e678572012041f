"""Running a user's code on synthetic data, without letting it write files or reach other processes."""

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any

BLOCKED_EVENTS = ("socket.", "subprocess.", "sqlite3.", "shutil.", "os.system", "os.remove", "os.rename", "os.mkdir")
_blocked_threads: set[int] = set()


@contextmanager
def block_io() -> Iterator[None]:
    """While entered, such calls raise PermissionError in this thread. A file that is already open is not covered."""
    _install_audit_hook()
    _blocked_threads.add(threading.get_ident())
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        _blocked_threads.remove(threading.get_ident())


@cache  # an audit hook cannot be removed
def _install_audit_hook() -> None:
    def check_event(event: str, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() in _blocked_threads:
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_write or event.startswith(BLOCKED_EVENTS):
                raise PermissionError(f"{event} is blocked while a wrapper is tested")

    sys.addaudithook(check_event)
