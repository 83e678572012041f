"""One copy of an env as an endless stream of checked, encoded time steps."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import AddRenderObservation

from steadydream.envs import rendering
from steadydream.envs.arrays import FLOAT32_MAX
from steadydream.envs.factory import EnvFactory, without_pixels
from steadydream.envs.generators import GlobalGenerators
from steadydream.envs.info import Info
from steadydream.envs.masks import MASKS_NAME, MaskReader, allows, get_mask
from steadydream.envs.sources import Env, layers
from steadydream.envs.spaces import Spaces
from steadydream.envs.statistics import StatefulWrapperError, StatisticsGuard
from steadydream.errors import RunError


class TimeStep(NamedTuple):
    """An observation, with the action and reward that led to it. The first seven fields are a replay row."""

    vector: np.ndarray
    image: np.ndarray
    action: np.ndarray
    reward: float
    first: bool
    terminal: bool
    legal: np.ndarray
    last: bool = False
    steps: int = 0
    info: Info = Info({}, {})
    has_mask: bool = False


class Stream:
    """A reset is a time step of its own, so an episode's last observation is kept."""

    def __init__(self, factory: EnvFactory, index: int = 0, action_repeat: int = 1) -> None:
        self.factory, self.action_repeat = factory, action_repeat
        self.env = factory(index)
        self._inner = without_pixels(self.env)  # only the last frame of a repeat is drawn
        try:
            self.spaces, self._statistics = Spaces.of(self.env, factory.stored_spaces), StatisticsGuard(self._inner)
        except Exception:
            self.close()
            raise
        self.is_stock = factory.is_stock(self.env)
        self._masks = MaskReader(
            self._inner.observation_space, self.spaces.action, factory.masks, self.env.action_space
        )
        self._ask_for_mask = _mask_method(self._inner)
        self._generators: AbstractContextManager[None] = nullcontext()
        self._peeked: dict[int | None, TimeStep] = {}
        self.observation: Any = None  # the latest, as the env gave it
        self.masks_observed: bool | None = None  # None until `copies.advance` has taken a time step
        self.restart(None)

    def restart(self, seed: int | None) -> None:
        """Make the next time step a reset."""
        self._seed, self.ended = seed, True

    def offers_mask(self, seed: int) -> bool:
        """Whether an episode starts with a mask. The reset is kept for one with that seed, as it may be costly."""
        self.restart(seed)
        self._peeked = {seed: self.advance(np.zeros(0))}
        return self._peeked[seed].has_mask

    def advance(self, action: np.ndarray) -> TimeStep:
        """Take the encoded action, or ignore it and reset if the episode is over."""
        try:
            time_step = self._reset() if self.ended else self._step(action)
        except StatefulWrapperError:
            raise
        except Exception as error:  # the user's own env may raise anything
            reason = rendering.explain_failure(error)
            raise RunError(f"the env failed in {'reset' if self.ended else 'step'}: {reason}") from error
        self._seed, self.ended = None, time_step.last
        return time_step

    def begin(self, action: np.ndarray) -> Callable[[], TimeStep]:
        """`advance` in two halves, as for a stream in another process."""
        return partial(self.advance, action)

    def require_frames(self) -> None:
        rendering.require_frames(self.env)

    def frame(self) -> np.ndarray:
        with self._generators:
            return rendering.render(self.env)

    def close(self) -> None:
        self.factory.close(self.env)

    def _reset(self) -> TimeStep:
        peeked, self._peeked = self._peeked, {}
        if self._seed in peeked:
            return peeked[self._seed]
        if self._seed is not None and not self.is_stock:
            self._generators = GlobalGenerators(self._seed)
        with self._generators:
            result = self._inner.reset(seed=self._seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError("reset must return (observation, info)")
        no_action = np.zeros(self.spaces.action.size, np.float32)
        encoded, legal = self._encode(result[0]), self._legal(*result)
        return TimeStep(*encoded, no_action, 0.0, True, False, legal, has_mask=legal is not self._masks.all_legal)

    def _step(self, action: np.ndarray) -> TimeStep:
        """The action is repeated while the episode goes on and the action stays legal."""
        total, numbers = 0.0, Info({}, {})
        for steps in range(1, self.action_repeat + 1):  # noqa: B007
            with self._generators:
                result = self._statistics.step(self._inner, self.spaces.action.decode(action))
            if not (isinstance(result, tuple) and len(result) == 5):
                raise ValueError("step must return (observation, reward, terminated, truncated, info)")
            observation, reward, terminated, truncated, info = result
            if reward is None or np.size(reward) != 1 or np.ma.is_masked(reward):
                raise ValueError(f"the reward is {reward}, not one number")
            total, last = total + float(np.asarray(reward).item()), bool(terminated or truncated)
            if isinstance(info, Mapping):
                numbers.read(info)
            legal = self._masks.all_legal if last else self._legal(observation, info)
            has_mask = legal is not self._masks.all_legal
            if last or (has_mask and not allows(legal, action)):
                break
        if not abs(total) <= FLOAT32_MAX:
            raise ValueError(f"the reward is {total}")
        encoded = self._encode(observation)
        return TimeStep(*encoded, action, total, False, bool(terminated), legal, last, steps, numbers, has_mask)

    def _encode(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        self.observation = observation
        if isinstance(self.env, AddRenderObservation):
            with self._generators:
                observation = self.env.observation(observation)
        return self.spaces.observation.encode(observation)

    def _legal(self, observation: Any, info: Any) -> np.ndarray:
        legal = self._masks.read(observation, get_mask(info), self._ask_for_mask)
        return self._masks.all_legal if legal is None else legal


def _mask_method(env: Env) -> Callable[[], Any] | None:
    """`action_masks()`, as envs for sb3-contrib have it."""
    methods = (getattr(layer, MASKS_NAME, None) for layer in layers(env))
    return next(filter(callable, methods), None)
