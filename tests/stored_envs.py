"""The envs of the runs in formats/. Those runs must keep acting the same, so never change what these do."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Panel(gym.Env):
    """Nested spaces, a constant entry, and a mask that the env does not enforce."""

    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(3),
        sensors=spaces.Dict(level=spaces.Box(-np.inf, np.inf, (2,)), pressure=spaces.Box(0, np.inf, (), np.float64)),
        mode=spaces.Discrete(3, start=1),
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.normal(size=2)
        return self.observe(), {}

    def step(self, action):
        self.level = 0.9 * self.level + action - 1
        return self.observe(), -abs(self.level[0]), False, False, {}

    def observe(self):
        mask = self.np_random.permutation(np.int8([1, 0, 0]))
        sensors = {"level": self.level, "pressure": 1e5}
        return {"action_mask": mask, "sensors": sensors, "mode": int(self.np_random.integers(1, 4))}


class Dot(gym.Env):
    """A bright row of pixels to steer."""

    observation_space, action_space = spaces.Box(0, 1, (16, 24, 1)), spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.np_random.uniform(0, 15)
        return self.observe(), {}

    def step(self, action):
        self.row = np.clip(self.row + action[0] + self.np_random.normal(), 0, 15)
        return self.observe(), -abs(self.row - 8), False, False, {}

    def observe(self):
        picture = np.zeros((16, 24, 1), np.float32)
        picture[int(self.row)] = 0.8
        return picture


class Level(gym.Env):
    """A linear loop with noise and a quadratic cost."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.normal()
        return np.float32([self.level]), {}

    def step(self, action):
        self.level = 0.9 * self.level + 0.3 * action[0] + self.np_random.normal(0, 0.1)
        return np.float32([self.level]), -(self.level**2), False, False, {}


gym.register("Level-v0", Level, max_episode_steps=200)
gym.register("Panel-v0", Panel, max_episode_steps=20)
gym.register("Dot-v0", Dot, max_episode_steps=20)
