"""The numbers in an env's `info`, and their means."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

MOST_NAMES, MOST_DEPTH = 100, 3  # an env may put ever new keys, or a whole simulator, in `info`


class Info(NamedTuple):
    """A flag, such as success, is about a whole episode: its last value counts. A number is about one step."""

    numbers: dict[str, list[float]]  # one value for each step of a repeated action that has the name
    flags: dict[str, float]

    def read(self, info: Mapping[Any, Any], prefix: str = "", depth: int = 1) -> None:
        for key, value in info.items():
            name = f"{prefix}{key}"
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if isinstance(value, int | float):
                if abs(value) < 1e300 and math.isfinite(value):
                    if isinstance(value, bool) or "success" in name.lower():
                        self.flags[name] = float(value)
                    else:
                        self.numbers.setdefault(name, []).append(float(value))
            elif isinstance(value, Mapping) and depth < MOST_DEPTH:
                self.read(value, f"{name}/", depth + 1)


class InfoMeans:
    """Numbers are averaged over the steps that have them, and flags over episodes: one without the flag counts as 0."""

    def __init__(self) -> None:
        self._numbers: dict[str, float] = {}
        self._flags: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._latest: defaultdict[int, dict[str, float]] = defaultdict(dict)
        self._episodes = 0

    def add(self, stream: int, info: Info, last: bool) -> None:
        for name, values in info.numbers.items():
            if _accumulate(self._numbers, name, sum(values)):
                self._counts[name] += len(values)
        self._latest[stream] |= info.flags
        if last:
            self._episodes += 1
            for name, value in self._latest.pop(stream).items():
                _accumulate(self._flags, name, value)

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        means = {name: total / self._counts[name] for name, total in self._numbers.items() if self._counts[name]}
        if self._episodes:
            means |= {name: total / self._episodes for name, total in self._flags.items()}
        self._numbers, self._flags = dict.fromkeys(self._numbers, 0.0), dict.fromkeys(self._flags, 0.0)
        self._counts, self._episodes = Counter(), 0
        return means


def _accumulate(totals: dict[str, float], name: str, value: float) -> bool:
    if kept := name in totals or len(totals) < MOST_NAMES:
        totals[name] = totals.get(name, 0.0) + value
    return kept
