"""From what the user named to a Gymnasium env."""

import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from steadydream.envs.dmc import ControlSuiteEnv
from steadydream.envs.generators import MAKING_SEEDS, GlobalGenerators, derive_seed
from steadydream.envs.images import IMAGE_SIDE
from steadydream.envs.rendering import explain_failure, quiet_pygame
from steadydream.envs.sources import LOGS_PREFIX, Env, Source, layers, needs_python, refuse_vector_env
from steadydream.envs.spaces import Spaces
from steadydream.envs.wrappers import WrapperSpec, load_wrapper
from steadydream.errors import UsageError, explain, suggest, warn
from steadydream.imports import import_users_module

ADDED_BY_MAKE = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing)


@dataclass(frozen=True)
class EnvFactory:
    source: Source
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperSpec] = ()
    pixels: bool = False
    render: bool = False
    """Ask for RGB frames. A function's env comes as the function makes it."""
    masks: bool = True
    seed: int = 0
    """For modules and constructors that draw from the global generators."""
    stored_spaces: Spaces | None = None
    """Those of the weights that will be loaded, whose key order the codecs must follow."""

    def __call__(self, index: int = 0) -> Env:
        """The copy of this number, with its wrappers."""
        quiet_pygame()
        try:
            with GlobalGenerators(derive_seed(self.seed, MAKING_SEEDS)):
                make, wrappers = self._load(), [load_wrapper(each) for each in self.wrappers]
            with GlobalGenerators(derive_seed(self.seed, MAKING_SEEDS, index)), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*render_mode")  # an env that cannot render is named below
                warnings.filterwarnings("ignore", module="glfw")
                return self._wrap(make(), wrappers)
        except UsageError:
            raise
        except gym.error.UnregisteredEnv as error:
            raise UsageError(_unregistered(self.source.name)) from error
        except Exception as error:  # the user's own constructor may raise anything
            name = self.source.name
            if isinstance(error, TypeError) and "unexpected keyword argument 'render_mode'" in str(error):
                raise UsageError(f"{name} cannot render: it needs a render_mode argument, and a render()") from error
            raise UsageError(f"could not make {name}: {explain_failure(error)}") from error

    def is_stock(self, env: Env) -> bool:
        """Whether `env` is Gymnasium's or dm_control's own, whose copies are known not to disturb each other."""
        if not isinstance(self.source.maker, str | EnvSpec) or self.wrappers:
            return False
        *wrappers, inner = layers(without_pixels(env) if self.pixels else env)
        entry_point = getattr(inner.spec, "entry_point", None)
        own = isinstance(inner, ControlSuiteEnv) or str(entry_point).startswith("gymnasium.envs.")
        return own and all(type(each) in ADDED_BY_MAKE for each in wrappers)

    def close(self, env: Env) -> None:
        """An object is the user's to close. A failure here comes after the work, and must not hide its result."""
        try:
            if not self.source.is_object:
                env.close()
        except Exception as error:  # the user's own env may raise anything
            warn(f"the env failed in close: {explain(error)}")

    def _load(self) -> Callable[[], Any]:
        maker = self.source.maker
        if isinstance(maker, gym.Env):
            return lambda: maker
        if callable(maker):
            return partial(maker, **self.kwargs)
        kwargs: dict[str, Any] = self.kwargs | ({"render_mode": "rgb_array"} if self.render or self.pixels else {})
        if isinstance(maker, str):
            if maker.startswith(LOGS_PREFIX):
                raise UsageError("this run learned from logs, with no env. Name one, with --env or `env=`.")
            if needs_python(maker):
                kind = maker.partition(":")[0]
                raise UsageError(f"this run's env came from a Python {kind}. Pass it again, as `env=`, in Python.")
            if maker.startswith("dmc:"):
                if self.pixels:
                    kwargs.setdefault("render_size", IMAGE_SIDE)
                return partial(ControlSuiteEnv, maker, **kwargs)
            module, _, maker = maker.rpartition(":")
            if module:
                import_users_module(module, maker)
            register_namespace(maker)
        return partial(gym.make, maker, disable_env_checker=True, **kwargs)

    def _wrap(self, env: Any, wrappers: list[Callable[[Env], Env]]) -> Env:
        name = self.source.name
        if not isinstance(env, gym.Env):
            refuse_vector_env(env)
            raise UsageError(f"{name} returned {env!r}, which is not a gymnasium.Env")
        try:
            for wrap in wrappers:
                env = wrap(env)
            if self.pixels and env.render_mode != "rgb_array":
                raise UsageError(f"pixels need an env with render_mode='rgb_array', and {name} has {env.render_mode!r}")
            return gym.wrappers.AddRenderObservation(env, render_only=True) if self.pixels else env
        except Exception:
            self.close(env)
            raise


def is_builtin_simulator(env: Env) -> bool:
    """Whether `env` and all its wrappers are Gymnasium's or dm_control's own, so that it drives no real system."""
    *wrappers, inner = layers(env)
    is_builtin = isinstance(inner, ControlSuiteEnv) or type(inner).__module__.startswith("gymnasium.envs.")
    return is_builtin and all(type(each).__module__.startswith("gymnasium.") for each in wrappers)


def register_namespace(env_id: str) -> None:
    """Call the `gymnasium.envs` entry point of the id's namespace, as MinAtar requires. Gymnasium 1.0 dropped that."""
    namespace = env_id.rpartition("/")[0]
    if namespace and not any(spec.namespace == namespace for spec in gym.registry.values()):
        for entry_point in entry_points(group="gymnasium.envs", name=namespace):
            entry_point.load()()


def without_pixels(env: Env) -> Env:
    return env.env if isinstance(env, gym.wrappers.AddRenderObservation) else env


def _unregistered(given: str) -> str:
    """Packages register their ids on import, and are mostly named as those ids begin."""
    module, _, name = given.rpartition(":")
    stem = re.split("[/_-]", name)[0].lower()
    pattern = re.compile(f"(gym(nasium)?_)?{re.escape(stem)}(_(py|envs?|gym(nasium)?))?")
    installed = {each.name for each in pkgutil.iter_modules([os.getcwd(), *sys.path])} - sys.stdlib_module_names
    owners = sorted(each for each in installed - sys.modules.keys() if pattern.fullmatch(each.lower()))
    if owners and not module:
        return f"no env is registered as {name}. {owners[0]} is installed but not imported: write {owners[0]}:{name}"
    return f"no env is registered as {name}.{suggest(name, gym.registry) or ' For your own env, write module:Id.'}"
