"""dm_control suite tasks as Gymnasium envs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from steadydream.envs.rendering import NO_OPENGL
from steadydream.errors import UsageError, suggest

NO_LIMIT = 1e10  # how MuJoCo writes an unbounded action


@contextmanager
def chosen_renderer() -> Iterator[None]:
    """MuJoCo reads MUJOCO_GL once, at import, and fails there if that backend is missing.

    The choice does not stay in the environment: a Slurm job would inherit it, on a node with other libraries.
    """
    before = {name: os.environ.get(name) for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}  # the import sets the second
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "osmesa" if find_library("OSMesa") else "disable")
    try:
        yield
    finally:
        for name in (name for name, value in before.items() if value is None):
            os.environ.pop(name, None)


def load_suite() -> Any:
    try:
        with chosen_renderer():
            from dm_control import suite
    except ModuleNotFoundError as error:
        raise UsageError(f"dmc: tasks need dm_control, which installs on Python 3.11 and 3.12 ({error})") from error
    except Exception as error:  # each OpenGL backend fails in its own way
        raise UsageError(
            f"MUJOCO_GL={os.environ.get('MUJOCO_GL', 'osmesa')} does not work ({error}). {NO_OPENGL}"
        ) from error
    return suite


@contextmanager
def _without_new_contexts(physics: Any) -> Iterator[None]:
    """A task that tests `physics.contexts` in its reset would create an OpenGL context, which only rendering needs."""
    physics_class: type = type(physics)
    physics.__class__ = _subclass_without_new_contexts(physics_class)
    try:
        yield
    finally:
        physics.__class__ = physics_class


@cache
def _subclass_without_new_contexts(physics_class: type) -> type:
    return type(physics_class.__name__, (physics_class,), {"contexts": property(lambda self: self._contexts)})


class ControlSuiteEnv(gym.Env[Any, np.ndarray]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, name: str, render_mode: str | None = None, render_size: int = 240, **task_kwargs: Any) -> None:
        suite = load_suite()
        tasks = {f"dmc:{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}
        if name not in tasks:
            raise UsageError(f"{name} is not a dm_control task of the form dmc:DOMAIN-TASK.{suggest(name, tasks)}")
        self._env = suite.load(*tasks[name], task_kwargs=task_kwargs)
        self._camera = 2 if tasks[name][0] == "quadruped" else 0  # the views that published pixel results use
        self.render_mode, self._render_size = render_mode, render_size
        self.observation_space = spaces.Dict(
            {
                key: spaces.Box(-np.inf, np.inf, spec.shape, np.float64)
                for key, spec in self._env.observation_spec().items()
            }
        )
        spec = self._env.action_spec()
        low, high = (np.full(spec.shape, each) for each in (spec.minimum, spec.maximum))
        low, high = np.where(low > -NO_LIMIT, low, -np.inf), np.where(high < NO_LIMIT, high, np.inf)
        self.action_space = spaces.Box(low, high, dtype=np.float64)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.task.random.seed(seed % 2**32)
        with _without_new_contexts(self._env.physics):
            return dict(self._env.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._env.step(action)
        terminated = bool(step.last() and step.discount == 0)  # the time limit ends an episode with discount 1
        return dict(step.observation), float(step.reward), terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        try:
            frame = self._env.physics.render(self._render_size, self._render_size, camera_id=self._camera)
        except Exception as error:  # each OpenGL backend fails in its own way
            raise UsageError(f"{NO_OPENGL} ({error})") from error
        return np.ascontiguousarray(frame)

    def close(self) -> None:
        self._env.physics.free()
