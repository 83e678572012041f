"""Small envs, each made to expose one kind of mistake."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bandit(gym.Env):
    """One step, which pays when the action equals the cue. Any off-by-one makes it unlearnable."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, pay=1.0, unit=1.0):
        self.pay, self.unit = pay, unit
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(-1, 2))
        return np.array([(self.cue + 5) * self.unit, 7.0]), {}

    def step(self, action):
        return np.array([5 * self.unit, 7.0]), self.pay * (action == self.cue), True, False, {}


class Aim(Bandit):
    """The continuous bandit: pays less the further the action is from the cue."""

    action_space = spaces.Box(-2, 4, (1,))

    def step(self, action):
        return np.array([5.0, 7.0]), 1 - abs(float(action[0]) - self.cue), True, False, {}


class Counter(gym.Env):
    """Shows the step number, in one array that it reuses. Ends, or goes wrong, as told."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=3, terminated=True, truncated=False, fault=None, fault_at=150, label=""):
        self.length, self.ending, self.fault, self.fault_at = length, (terminated, truncated), fault, fault_at
        self.array, self.total = np.zeros(1, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.array[:] = 0
        return self.array, {}

    def step(self, action):
        self.array += 1
        self.total += 1
        fault = self.fault if self.total == self.fault_at else None
        if fault == "raise":
            raise OSError("the sensor is unplugged")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        observation = {"nan": self.array * np.nan, "shape": np.zeros(2)}.get(fault, self.array)
        ending = self.ending if self.array[0] == self.length else (False, False)
        return observation, np.inf if fault == "reward" else float(action), *ending, {}


class Sampler(gym.Env):
    """Shows samples of any space, and insists on valid actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 0.0, False, False, {}


class Shop(gym.Env):
    """Two of four goods are in stock, and a higher number pays more. Asking for another is an error."""

    action_space = spaces.Discrete(4, start=1)

    def __init__(self, where="info", length=5):
        self.where, self.length = where, length
        shown = {"action_mask": spaces.MultiBinary(4)} if where == "observation" else {}
        self.observation_space = spaces.Dict(time=spaces.Box(0, 9, (1,)), **shown)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.mask[action - 1], "illegal move"
        self.time += 1
        best = action - 1 == self.mask.nonzero()[0].max()
        observation, info = self.show()
        return observation, float(action), self.time == self.length, False, info | {"best": float(best)}

    def show(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0])) * (self.time < self.length)
        observation, offered = {"time": np.float32([self.time])}, {"action_mask": self.mask}
        if self.where == "nowhere":
            return observation, {}
        if self.where == "step" and not self.time:
            self.mask = np.ones(4, np.int8)
            return observation, {}
        return (observation | offered, {}) if self.where == "observation" else (observation, offered)


gym.register("Counter-v0", Counter)
