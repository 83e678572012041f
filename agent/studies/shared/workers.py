"""How a study's worker processes start and end."""

import os
import signal
import threading
from contextlib import suppress

import psutil


def prepare_worker(parent: int) -> None:
    """The worker leaves Ctrl-C to its parent, and ends with it."""

    def exit_with_parent() -> None:
        with suppress(psutil.Error):
            while psutil.Process(parent).status() != psutil.STATUS_ZOMBIE:
                threading.Event().wait(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # between jobs there is nothing to save
    threading.Thread(target=exit_with_parent, daemon=True).start()
