"""Marks the functions that torch.compile may fuse. The same source runs eagerly unless `fusing` is on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
_FUSING = ContextVar("fusing", default=False)
_RECORDING = ContextVar("recording", default=False)


@contextmanager
def _setting(variable: ContextVar[bool], on: bool) -> Iterator[None]:
    token = variable.set(on)
    try:
        yield
    finally:
        variable.reset(token)


def fusing(on: bool) -> AbstractContextManager[None]:
    return _setting(_FUSING, on)


def fixed_shapes() -> AbstractContextManager[None]:
    """For a recording, which needs them just as the compiler does."""
    return _setting(_RECORDING, True)


def is_fusing() -> bool:
    return _FUSING.get()


def needs_fixed_shapes() -> bool:
    return _FUSING.get() or _RECORDING.get()


def fusable(function: Callable[P, R]) -> Callable[P, R]:
    """For a single step or a batch of heads. A whole loop over time would take minutes to compile."""

    @cache
    def compiled() -> Callable[P, R]:
        # With fallback_random, a seed gives the same draws as in eager mode.
        return torch.compile(function, dynamic=False, options={"fallback_random": True})

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (compiled() if _FUSING.get() else function)(*args, **kwargs)

    return call
