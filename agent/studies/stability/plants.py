"""The plants of the stability study. Each steps [N, ...] states by actions [N] that are meant for [-1, 1]."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv

DUFFING_STEP = 0.1
PERSISTENCE = 0.8  # of the actions, from one step to the next


class Plant(NamedTuple):
    description: str
    step: Callable[[np.ndarray, np.ndarray], np.ndarray]
    start: tuple[float, ...]  # starts are uniform within plus or minus this
    depth: int
    angle: int | None = None  # a model sees this entry of the state as its cosine and sine
    contracts: bool = False

    def roll_out(
        self, rng: np.random.Generator, count: int, widen: float = 1.0, shift: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Observed states [depth + 1, count, ...] and actions [depth, count, 1]. The actions wander around `shift`."""
        states = [widen * np.array(self.start) * rng.uniform(-1, 1, (count, len(self.start)))]
        wander, actions = rng.normal(size=count), []
        for _ in range(self.depth):
            wander = PERSISTENCE * wander + (1 - PERSISTENCE**2) ** 0.5 * rng.normal(size=count)
            actions.append(0.5 * np.tanh(wander) + shift)
            states.append(self.step(states[-1], actions[-1]))
        seen = np.stack(states)
        if self.angle is not None:
            angle = seen[..., [self.angle]]
            seen = np.concatenate([np.delete(seen, self.angle, -1), np.cos(angle), np.sin(angle)], -1)
        return seen, np.stack(actions)[..., None]


def duffing(state: np.ndarray, force: np.ndarray, damping: float, linear: float, cubic: float) -> np.ndarray:
    """One Runge-Kutta step of `x'' + damping x' + linear x + cubic x^3 = force`."""

    def slope(at: np.ndarray) -> np.ndarray:
        x, speed = at.T
        return DUFFING_STEP * np.stack([speed, force - damping * speed - linear * x - cubic * x**3], -1)

    first = slope(state)
    second = slope(state + first / 2)
    third = slope(state + second / 2)
    return state + (first + 2 * second + 2 * third + slope(state + third)) / 6


def pendulum(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    env, results = PendulumEnv(), []
    for state, action in zip(states, actions, strict=True):
        env.state = state
        env.step(np.array([env.max_torque * action]))
        results.append(env.state)
    return np.array(results)


def cartpole(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    env, results = CartPoleEnv(), []
    most = env.force_mag
    for state, action in zip(states, actions, strict=True):
        env.state, env.force_mag, env.steps_beyond_terminated = state, most * abs(action), None
        env.step(np.int64(action > 0))
        results.append(env.state)
    return np.array(results)


PLANTS = {
    "duffing": Plant(
        "x'' + x' + x + 0.3 x³ = u, in steps of 0.1: one well, which contracts where the data lies",
        partial(duffing, damping=1.0, linear=1.0, cubic=0.3),
        start=(1.0, 1.0),
        depth=200,
        contracts=True,
    ),
    "duffing-double-well": Plant(
        "x'' + 0.3 x' - x + x³ = u, in steps of 0.1: two wells, with an unstable point between them",
        partial(duffing, damping=0.3, linear=-1.0, cubic=1.0),
        start=(1.5, 1.0),
        depth=200,
    ),
    "pendulum": Plant("Gymnasium's Pendulum, which has no friction", pendulum, (np.pi, 1.0), depth=100, angle=0),
    "cartpole": Plant(
        "Gymnasium's CartPole with a graded force, left to fall past its limits",
        cartpole,
        start=(0.5, 0.5, 0.2, 0.5),
        depth=50,
        angle=2,
    ),
}
