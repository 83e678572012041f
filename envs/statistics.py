"""Detecting wrappers whose output depends on the data of earlier episodes, as under running normalization.

That state lives in one copy of the env and is not saved, so any other copy would give the policy different inputs.
"""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from types import CellType, FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

from steadydream.envs.factory import ADDED_BY_MAKE
from steadydream.envs.fingerprint import fingerprint
from steadydream.envs.generators import GlobalGenerators
from steadydream.envs.sandbox import block_io
from steadydream.envs.sources import Env, layers
from steadydream.envs.tree import Leaf, pick, walk
from steadydream.errors import UsageError, warn

Wrapper = gym.Wrapper[Any, Any, Any, Any]
Sample = tuple[Any, float]  # an observation and a reward
FIRST_EPISODE_STEPS, SECOND_EPISODE_STEPS = 256, 16
TRIAL_COUNT = 32  # a random wrapper passes for a stateful one with probability 2**-31 for each output element
RELATIVE_TOLERANCE = 1e-4


class StatefulWrapperError(UsageError):
    @classmethod
    def for_wrapper(cls, wrapper: Wrapper) -> "StatefulWrapperError":
        return cls(
            f"{type(wrapper).__name__} keeps running statistics: its output depends on the data of earlier episodes. "
            "A run cannot save that state, so its scores would be wrong. Remove the wrapper, as steadydream scales "
            "observations and rewards itself. To accept it anyway, set its update_running_mean to False."
        )


class StatisticsGuard:
    """Raises StatefulWrapperError for such a wrapper, without any extra call to the env.

    A wrapper is tested only once it has changed both its own state and an observation or a reward. So a plain monitor
    never sees the test's synthetic episodes.
    """

    def __init__(self, env: Env) -> None:
        wrappers = [each for each in layers(env) if isinstance(each, gym.Wrapper) and type(each) not in ADDED_BY_MAKE]
        self._untested = [
            (each, _fingerprint_state(each)) for each in wrappers if getattr(each, "update_running_mean", True)
        ]
        self._step_count = 0
        for wrapper, _ in self._untested:
            if isinstance(wrapper, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
                raise StatefulWrapperError.for_wrapper(wrapper)

    def step(self, env: Env, action: Any) -> Any:
        """Call `env.step`. Steps 1, 2, 4, 8 and so on are inspected, so the cost does not grow with the run."""
        self._step_count += 1
        if not self._untested or self._step_count.bit_count() > 1:
            return env.step(action)
        outputs: dict[int, bytes] = {}
        with ExitStack() as stack:
            for layer in {id(each): each for wrapper, _ in self._untested for each in (wrapper, wrapper.env)}.values():
                stack.enter_context(_record_output(layer, outputs))
            result = env.step(action)
        for wrapper, initial_state in list(self._untested):
            transforms = outputs.get(id(wrapper)) != outputs.get(id(wrapper.env), outputs.get(id(wrapper)))
            if transforms and _fingerprint_state(wrapper) != initial_state:
                self._untested = [each for each in self._untested if each[0] is not wrapper]
                _refuse_if_stateful(wrapper)
        return result


def _refuse_if_stateful(wrapper: Wrapper) -> None:
    try:
        with block_io(), GlobalGenerators(0), np.errstate(all="ignore"):
            is_stateful = depends_on_earlier_episodes(wrapper)
    except Exception:  # it cannot be copied, does I/O, or needs the real env or a real action
        warn(
            f"{type(wrapper).__name__} cannot be tested for running statistics. If its output depends on earlier "
            "episodes, a later evaluation will be wrong. To skip this test, set its update_running_mean to False."
        )
    else:
        if is_stateful:
            raise StatefulWrapperError.for_wrapper(wrapper)


class PlaybackEnv(gym.Env[Any, Any]):
    """Has the spaces of `env`, and cycles through `samples`, whatever the action, until `steps_left` is 0."""

    samples: Iterator[Sample]
    steps_left: int

    def __init__(self, env: Env) -> None:
        self.observation_space, self.action_space = copy.deepcopy((env.observation_space, env.action_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return copy.deepcopy(next(self.samples)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps_left -= 1
        return *copy.deepcopy(next(self.samples)), self.steps_left <= 0, self.steps_left <= 0, {}


def depends_on_earlier_episodes(wrapper: Wrapper) -> bool:
    """Whether copies of `wrapper` that had different first episodes differ at the end of the same second episode.

    Noise and schedules do not count: the difference must have the same sign in every trial, in either order.
    """
    space, rewards = copy.deepcopy(wrapper.env.observation_space), np.random.default_rng(0).normal(0, 1_000, 16)
    space.seed(0)
    samples = [(space.sample(), float(reward)) for reward in rewards]
    first_episodes, sign_total = {"constant": [(samples[0][0], 1.0)], "varying": samples[1:]}, np.zeros(1)
    for trial in range(1, TRIAL_COUNT + 1):
        names = sorted(first_episodes, reverse=trial % 2 == 0)
        outputs = {name: _play_copy(wrapper, first_episodes[name], samples[1:4]) for name in names}
        constant, varying = outputs["constant"], outputs["varying"]
        differs = ~np.isclose(constant, varying, rtol=RELATIVE_TOLERANCE, atol=0)
        sign_total = sign_total + np.sign(varying - constant) * differs
        if not (np.abs(sign_total) == trial).any():
            return False
    return True


def _play_copy(wrapper: Wrapper, first_episode: list[Sample], second_episode: list[Sample]) -> np.ndarray:
    """The observations and rewards of the last steps, flattened. The action is opaque, so it cannot be sent."""
    playback, action = PlaybackEnv(wrapper.env), object()
    clone, results = _copy_wrapper(wrapper, playback), deque[Any](maxlen=len(second_episode))
    for samples, playback.steps_left in ((first_episode, FIRST_EPISODE_STEPS), (second_episode, SECOND_EPISODE_STEPS)):
        playback.samples = cycle(samples)
        clone.reset(seed=0)
        for _ in range(playback.steps_left):
            results.append(_flatten_output(clone, clone.step(action)))
            if playback.steps_left <= 0:  # a wrapper may take several inner steps
                break
    return np.nan_to_num(np.concatenate(results))


def _copy_wrapper(wrapper: Wrapper, playback: PlaybackEnv) -> Wrapper:
    """A deep copy around `playback`. It includes the closures of functions among the wrapper's attributes."""
    memo: dict[int, Any] = {id(layer): playback for layer in layers(wrapper.env)}
    for value in vars(wrapper).values():
        if isinstance(value, FunctionType) and value.__closure__:
            cells = tuple(CellType(copy.deepcopy(cell.cell_contents, memo)) for cell in value.__closure__)
            memo[id(value)] = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
            memo[id(value)].__kwdefaults__ = value.__kwdefaults__
    return copy.deepcopy(wrapper, memo)


@contextmanager
def _record_output(layer: Env, outputs: dict[int, bytes]) -> Iterator[None]:
    """While entered, `layer.step` stores its observation and reward in `outputs`, under the id of `layer`."""
    attributes, step = vars(layer), layer.step
    shadowed = {name: attributes[name] for name in ["step"] if name in attributes}

    def record_step(*arguments: Any, **keywords: Any) -> Any:
        result = step(*arguments, **keywords)
        with suppress(LookupError, TypeError, ValueError):  # the stream names a malformed result
            outputs[id(layer)] = _flatten_output(layer, result).tobytes()
        return result

    attributes["step"] = record_step
    try:
        yield
    finally:
        del attributes["step"]
        attributes.update(shadowed)


def _flatten_output(layer: Env, result: Any) -> np.ndarray:
    leaves = [pick(result[0], path) for path, leaf in walk(layer.observation_space) if isinstance(leaf, Leaf)]
    return np.concatenate([np.ravel(each) for each in (*leaves, result[1])], dtype=np.float64)


def _fingerprint_state(wrapper: Wrapper) -> str:
    state = {name: value for name, value in vars(wrapper).items() if not isinstance(value, gym.Env | gym.Space)}
    return fingerprint(state)
