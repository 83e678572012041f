"""The ways to say which env to use, and the name that a run records for each."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from steadydream.envs.fingerprint import fingerprint
from steadydream.errors import UsageError

Env = gym.Env[Any, Any]
Maker = str | EnvSpec | Callable[..., Env] | Env
FUNCTION_PREFIX, OBJECT_PREFIX, LOGS_PREFIX = "function:", "object:", "logs:"


class Source(NamedTuple):
    """The name of a function or an object ends in a fingerprint, so that two lambdas have two names."""

    name: str
    maker: Maker

    @property
    def is_object(self) -> bool:
        return isinstance(self.maker, gym.Env)

    def portable(self) -> "Source":
        """In a form that another process can use, though it has not run this one's `gym.register` calls."""
        return self._replace(maker=gym.registry.get(self.maker, self.maker)) if isinstance(self.maker, str) else self


EnvSource = Maker | Source


def identify(env: EnvSource) -> Source:
    if isinstance(env, Source):
        return env
    if isinstance(env, str | EnvSpec):
        return Source(env if isinstance(env, str) else env.id, env)
    if isinstance(env, gym.Env):
        return Source(f"{OBJECT_PREFIX}{type(env.unwrapped).__name__}-{fingerprint(made_with(env))}", env)
    refuse_vector_env(env)
    if not callable(env):
        raise UsageError(f"env must be a name, a gymnasium.Env or a function that returns one, not {env!r}")
    name = getattr(env, "__name__", type(env).__name__).strip("<>")
    return Source(f"{FUNCTION_PREFIX}{name}-{fingerprint(env)}", env)


def refuse_vector_env(env: object) -> None:
    """Gymnasium's and Stable-Baselines3's vector envs both have `num_envs`."""
    if isinstance(count := getattr(env, "num_envs", None), int):
        raise UsageError(
            f"{type(env).__name__} is a vector env, and steadydream makes its own copies. Pass the id of one env, or a "
            f"function that returns one, with envs={count} (--envs {count})."
        )


def stand_in(name: str, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> Source:
    """For a run on logs alone: an env that has their spaces, and cannot be stepped."""
    env: Env = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    return Source(LOGS_PREFIX + name.removeprefix(LOGS_PREFIX), env)


def needs_python(name: str) -> bool:
    """Whether no env can be made from this name alone."""
    return name.startswith((FUNCTION_PREFIX, OBJECT_PREFIX, LOGS_PREFIX))


def layers(env: Env) -> Iterator[Env]:
    """The wrappers from the outside in, then the env itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def made_with(env: Env) -> list[Any]:
    """What each layer was made with, as far as it shows. Its other attributes change as it runs."""
    return [_arguments(layer) for layer in layers(env)]


def _arguments(layer: Env) -> tuple[str, dict[str, Any]]:
    kept = {name: vars(layer).get(name) for name in inspect.signature(type(layer).__init__).parameters if name != "env"}
    spec = None if isinstance(layer, gym.Wrapper) else layer.spec
    return type(layer).__qualname__, kept | vars(layer).get("_saved_kwargs", {}) | getattr(spec, "kwargs", {})
