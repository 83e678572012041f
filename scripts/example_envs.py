"""Envs for the learning checks: awkward spaces, raw units, tasks that need memory, glitches and a huge penalty."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Boiler(gym.Env[Any, Any]):
    """Hold a pressure at a random set point. Pascals and watts, a lopsided action, costs near a million."""

    observation_space = spaces.Dict(
        sensors=spaces.Dict(pressure=spaces.Box(0, np.inf, (), np.float64), drift=spaces.Box(-1, 1, (1,), np.float64)),
        set_point=spaces.Box(2e5, 4e5, (1,)),
        firmware=spaces.Box(7, 7, (1,), np.int32),
    )
    action_space = spaces.Box(500, 9000, (1, 1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.pressure, self.goal = self.np_random.uniform(2e5, 4e5, 2)
        self.drift = self.np_random.uniform(-1e-6, 1e-6)
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self.pressure += 8 * float(action[0, 0]) - 0.12 * self.pressure + 5e9 * self.drift
        return self._observe(), -20 * abs(self.pressure - self.goal), False, False, {}

    def _observe(self) -> Any:
        sensors = {"pressure": np.array(self.pressure), "drift": np.array([self.drift])}
        return {"sensors": sensors, "set_point": np.array([self.goal], np.float32), "firmware": np.array([7], np.int32)}


class Courier(gym.Env[Any, Any]):
    """Walk a 5x5 grid to an address and ring its bell there. All discrete, with offsets; it pays a thousandth."""

    observation_space = spaces.Tuple([spaces.MultiDiscrete([5, 5], start=[-2, -2]), spaces.Discrete(4, start=10)])
    action_space = spaces.Tuple([spaces.MultiDiscrete([3, 3], start=[-1, -1]), spaces.MultiBinary(1)])
    ADDRESSES = ((-2, -2), (-2, 2), (2, -2), (1, 1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.place, self.address = self.np_random.integers(-2, 3, 2), int(self.np_random.integers(4))
        return (self.place, self.address + 10), {}

    def step(self, action: Any) -> Step:
        self.place = np.clip(self.place + action[0], -2, 2)
        delivered = bool(action[1][0]) and tuple(self.place) == self.ADDRESSES[self.address]
        return (self.place, self.address + 10), 1e-3 * delivered, delivered, False, {}


class Gearbox(gym.Env[Any, Any]):
    """Match a speed with a throttle and a gear, while a lamp shows whether to brake. It pays up to 1 a step."""

    observation_space = spaces.Dict(rpm=spaces.Box(-np.inf, np.inf, (2,)), lamp=spaces.Box(0, 1, (1,), np.bool_))
    action_space = spaces.Dict(
        throttle=spaces.Box(0, 100, ()), gear=spaces.Discrete(3, start=-1), brake=spaces.MultiBinary(1)
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.rpm = np.array([0, self.np_random.uniform(-3000, 3000)], np.float32)  # actual and wanted; reused
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self.rpm[0] += 0.5 * (40 * action["gear"] * float(action["throttle"]) - self.rpm[0])
        reward = 1 - abs(float(self.rpm[0] - self.rpm[1])) / 3000 - 0.5 * (action["brake"][0] != self.lamp[0])
        return self._observe(), reward, False, False, {}

    def _observe(self) -> Any:
        self.lamp = self.np_random.random(1) < 0.3
        return {"rpm": self.rpm, "lamp": self.lamp}


class Recall(gym.Env[Any, Any]):
    """A cue shows once. When asked, `min_delay` to `max_delay` steps later, name it: 1 if right, and -1 if wrong."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)
    BLANK, QUESTION = 2, 3

    def __init__(self, min_delay: int = 5, max_delay: int = 20) -> None:
        self.delays = min_delay, max_delay + 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.cue, self.wait = int(self.np_random.integers(2)), int(self.np_random.integers(*self.delays))
        return self.cue, {}

    def step(self, action: Any) -> Step:
        self.wait -= 1
        if self.wait < 0:
            return self.BLANK, 1.0 if action == self.cue else -1.0, True, False, {}
        return self.BLANK if self.wait else self.QUESTION, 0.0, False, False, {}


def blind_cartpole(render_mode: str | None = None) -> gym.Env[Any, Any]:
    """CartPole-v1 with its positions, and without its velocities."""
    env = gym.make("CartPole-v1", render_mode=render_mode)
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], spaces.Box(-np.inf, np.inf, (2,)))


class Glitch(gym.Wrapper[Any, Any, Any, Any]):
    """Pendulum-v1. At its 150th step, and never again, the `reward` is -10,000 or the third `sensor` reads -9999."""

    def __init__(self, glitch: str) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.glitch, self.steps = glitch, 0

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        glitch = self.glitch if self.steps == 150 else None
        if glitch == "sensor":
            observation[2] = -9999
        return observation, -1e4 if glitch == "reward" else float(reward), terminated, truncated, info


class Overspeed(gym.Wrapper[Any, Any, Any, Any]):
    """Pendulum-v1 that breaks at its speed limit, which ends the episode and costs 100,000."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action: Any) -> Step:
        observation, reward, _, truncated, info = self.env.step(action)
        broken = bool(abs(observation[2]) >= 8)
        return observation, -1e5 if broken else float(reward), broken, truncated, info


gym.register("Overspeed-v0", "example_envs:Overspeed")
gym.register("Boiler-v0", "example_envs:Boiler", max_episode_steps=50)
gym.register("Courier-v0", "example_envs:Courier", max_episode_steps=8)
gym.register("Gearbox-v0", "example_envs:Gearbox", max_episode_steps=30)
gym.register("Recall-v0", "example_envs:Recall")
gym.register("LongRecall-v0", "example_envs:Recall", kwargs={"min_delay": 50, "max_delay": 50})
gym.register("BlindCartPole-v0", "example_envs:blind_cartpole")
gym.register("RewardGlitch-v0", "example_envs:Glitch", kwargs={"glitch": "reward"})
gym.register("SensorGlitch-v0", "example_envs:Glitch", kwargs={"glitch": "sensor"})
