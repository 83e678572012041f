"""A progress bar for a screen, which is a line now and then in a log."""

import sys
from typing import Any

from tqdm import tqdm

LINE_SECONDS = 60


class Lines(tqdm):  # type: ignore[type-arg]
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        print(self, end="" if self.disable else "\n", file=sys.stderr, flush=True)  # `close` ends its own line

    def clear(self, nolock: bool = False) -> None:
        """A line that is written stays."""


def progress_bar(shown: bool, **options: Any) -> "tqdm[Any]":
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(disable=not shown, mininterval=0.5, miniters=0, **options)
    every: dict[str, Any] = {"mininterval": LINE_SECONDS, "maxinterval": LINE_SECONDS, "miniters": 0}
    if "bar_format" in options:
        every["bar_format"] = options.pop("bar_format").replace("|{bar}|", "")
    else:
        every["ncols"] = 0  # omits the meter, but also overrides bar_format
    return Lines(disable=not shown, file=sys.stderr, **every, **options)
