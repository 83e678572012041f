"""The errors that users see as one message, with no traceback."""

import difflib
import sys
import sysconfig
import traceback
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in a name, a setting or a file. The command exits with status 2."""


class RunError(RuntimeError):
    """A run that started and could not go on. The command exits with status 1."""


class DivergenceError(RunError):
    def __str__(self) -> str:
        return "training diverged to non-finite values. The last checkpoint is intact; resume with a lower model.lr."


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, after it was saved."""

    def __init__(self, signum: int, message: str) -> None:
        super().__init__(signum, message)
        self.signum, self.message = signum, message

    def __str__(self) -> str:
        return self.message


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C. It may land within an update, so the run is not saved."""


def warn(text: str) -> None:
    """For what the user must hear even with `progress=False`, though the work goes on."""
    print(f"steadydream: {text}", file=sys.stderr)


def is_library(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen"))


def explain(error: BaseException) -> str:
    """An error from the user's own code, with the innermost line of theirs that it passed through."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if not is_library(file) and not file.startswith("<") and not module.startswith("steadydream."):
            place = f" ({file}, line {line})"
    return f"{type(error).__name__}: {error}{place}"


def reason(error: Exception) -> str:
    """Our own errors are worded for users already."""
    return str(error) if isinstance(error, UsageError | RunError) else explain(error)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    spelling = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), spelling, n=1)
    return f" Did you mean {spelling[nearest[0]]}?" if nearest else ""
