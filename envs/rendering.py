"""Getting frames from an env, and saying what to do if it has no OpenGL."""

import os
import re
import sys
import warnings

import numpy as np

from steadydream.envs.images import planes
from steadydream.envs.sources import Env
from steadydream.errors import UsageError, explain

NO_OPENGL = (
    "MuJoCo has no OpenGL here. Install a software renderer (on Debian or Ubuntu, `apt-get install libosmesa6`) "
    "and set MUJOCO_GL=osmesa; with a GPU, set MUJOCO_GL=egl."
)


def quiet_pygame() -> None:
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or pygame swallows SIGTERM once it has drawn a frame
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or it prints errors while it looks for a screen
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


def explain_failure(error: Exception) -> str:
    """An env's error, with the remedy if it is one of the many in which MuJoCo's OpenGL backends fail."""
    text = explain(error)
    no_opengl = re.search(r"OpenGL|MUJOCO_GL|gladLoadGL|glGetError|eglQuery|EGLError|OSMesa|GLFW", text)
    return f"{text}. {NO_OPENGL}" if no_opengl and NO_OPENGL not in text else text


def require_frames(env: Env) -> None:
    offered = env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ())
    if env.render_mode != "rgb_array" and not offered:
        raise UsageError("the env does not render frames: 'rgb_array' is not its render_mode, nor in its render_modes")


def render(env: Env) -> np.ndarray:
    """An RGB frame [height, width, 3]. The mode is switched on for this call, as a copy for filming is not safe."""
    inner, unset = env.unwrapped, env.render_mode is None
    try:
        if unset:
            inner.render_mode = "rgb_array"
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="glfw")
                return _as_rgb(np.asarray(env.render()))
        finally:
            if unset:
                inner.render_mode = None
    except Exception as error:  # the user's own env may raise anything
        advice = ". If it must be made to render, set --env_kwargs.render_mode rgb_array." if unset else ""
        raise UsageError(f"the env could not render: {explain_failure(error).rstrip('.')}{advice}") from error


def _as_rgb(frame: np.ndarray) -> np.ndarray:
    if frame.ndim < 2 or not frame.size:
        raise ValueError(f"render() returned the shape {frame.shape}, which is not a picture")
    if frame.dtype != np.uint8:
        frame = (frame * (255.0 if frame.max() <= 1 else 1.0)).clip(0, 255).astype(np.uint8)
    channels = planes(frame)
    return np.moveaxis(channels[:3] if len(channels) >= 3 else channels[[0, 0, 0]], 0, -1).copy()
