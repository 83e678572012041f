"""The wrappers that settings name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym

from steadydream.envs.sources import Env
from steadydream.errors import UsageError, explain
from steadydream.imports import import_named

WrapperSpec = str | Mapping[str, Mapping[str, Any] | None]  # module:Name, alone or with its arguments


def load_wrapper(spec: WrapperSpec) -> Callable[[Env], Env]:
    [(name, kwargs)] = [(spec, None)] if isinstance(spec, str) else spec.items()
    return partial(_wrap, name, partial(import_named(name, "wrapper"), **kwargs or {}))


def _wrap(name: str, wrapper: Callable[[Env], Any], env: Env) -> Env:
    try:
        wrapped = wrapper(env)
    except Exception as error:  # the user's own wrapper may raise anything
        raise UsageError(f"could not apply the wrapper {name}: {explain(error)}") from error
    if not isinstance(wrapped, gym.Env):
        raise UsageError(f"the wrapper {name} returned {wrapped!r}, which is not a gymnasium.Env")
    return wrapped
