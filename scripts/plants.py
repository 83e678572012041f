"""Three process-control plants with dead time, an unmeasured load, and noise; and a tuned PID controller for each.

An observation is [measurement, setpoint, last command, extras...]. The setpoint steps every 50 samples. The reward is
-(true error² + move_weight · (change of command)²), in engineering units.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EPISODE, HOLD = 200, 50  # samples: an episode, and one setpoint


class Loop(gym.Env[np.ndarray, np.ndarray]):
    """One control loop. Subclasses give `start` and `advance`, and keep the true output in `y`."""

    y: float
    limits: tuple[float, float]
    setpoints: tuple[float, float]
    noise: float
    move_weight: float
    delay: int
    extra_count = 0

    def __init__(self, gain: float = 1.0, delay: int | None = None, stuck_from: int = EPISODE) -> None:
        """Faults: a weaker actuator, another dead time, and a sensor that repeats its reading from that sample on."""
        self.gain, self.delay, self.stuck_from = gain, self.delay if delay is None else delay, stuck_from
        self.action_space = spaces.Box(*self.limits, (1,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3 + self.extra_count,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.setpoint, self.command = 0, self.np_random.uniform(*self.setpoints), self.start()
        self.pipe = deque([self.command] * self.delay)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        command = float(np.clip(action[0], *self.limits))
        move, self.command = command - self.command, command
        self.pipe.append(command)
        self.advance(self.pipe.popleft())
        error = self.y - self.setpoint
        self.time += 1
        if self.time % HOLD == 0:
            self.setpoint = self.np_random.uniform(*self.setpoints)
        return self._observe(), -(error**2 + self.move_weight * move**2), False, False, {}

    def start(self) -> float:
        """Returns the command that has been in force."""
        raise NotImplementedError

    def advance(self, command: float) -> None:
        raise NotImplementedError

    def extras(self) -> list[float]:
        return []

    def _observe(self) -> np.ndarray:
        noise = self.np_random.normal(0, self.noise)
        if self.time <= self.stuck_from:
            self.measured = self.y + noise
        return np.array([self.measured, self.setpoint, self.command, *self.extras()], np.float32)


class Zone(Loop):
    """A room (air and wall) with a 0-6 kW heater. 5 min samples; °C. Extra: the outside temperature."""

    limits, setpoints, noise, move_weight, delay, extra_count = (0.0, 6.0), (19.0, 23.0), 0.05, 0.05, 4, 1

    def start(self) -> float:
        rng = self.np_random
        self.y, self.outside, self.load = rng.uniform(19, 23), rng.uniform(0, 10), rng.uniform(0, 0.8)
        self.wall = (0.5 * self.y + 0.1 * self.outside) / 0.6
        return 2.5

    def advance(self, command: float) -> None:
        rng, hours = self.np_random, 1 / 12
        heat, to_wall = self.gain * command + self.load, 0.5 * (self.y - self.wall)
        self.y += hours / 0.6 * (heat - to_wall - 0.1 * (self.y - self.outside)) + rng.normal(0, 0.01)
        self.wall += hours / 5 * (to_wall - 0.1 * (self.wall - self.outside))
        self.outside += rng.normal(0, 0.05)
        self.load = float(np.clip(self.load + rng.normal(0, 0.02), 0, 1))

    def extras(self) -> list[float]:
        return [self.outside + self.np_random.normal(0, 0.1)]


class Reactor(Loop):
    """Seborg's exothermic stirred tank on its cool branch; above about 303 K of coolant it ignites. 6 s samples; K."""

    limits, setpoints, noise, move_weight, delay = (280.0, 305.0), (312.0, 324.0), 0.1, 0.05, 3

    def start(self) -> float:
        self.y, self.concentration, self.load = self.np_random.uniform(314, 322), 0.92, self.np_random.uniform(-2, 2)
        return 295.0

    def advance(self, command: float) -> None:
        minutes = 0.01
        for _ in range(10):
            rate = 7.2e10 * np.exp(-8750 / self.y)
            self.concentration = (self.concentration + minutes) / (
                1 + minutes * (1 + rate)
            )  # implicit, so it stays finite
            heating = 209.2 * rate * self.concentration + 2.092 * self.gain * (command - self.y)
            self.y += minutes * (350 + self.load - self.y + heating)
        self.y += self.np_random.normal(0, 0.03)
        self.load += self.np_random.normal(0, 0.05)


class Rig(Loop):
    """A pumped tank on a bench; pump in %, level in cm."""

    limits, setpoints, noise, move_weight, delay = (0.0, 100.0), (12.0, 28.0), 0.15, 0.005, 8

    def start(self) -> float:
        self.y, self.load = self.np_random.uniform(12, 28), self.np_random.uniform(0.9, 1.1)
        return 50.0

    def advance(self, command: float) -> None:
        flow = 0.02 * self.gain * command - 0.22 * self.load * np.sqrt(self.y) + self.np_random.normal(0, 0.02)
        self.y = float(np.clip(self.y + flow, 0, 50))


class PID:
    """Velocity form, so it cannot wind up. The derivative acts on the filtered measurement. Gains are per sample."""

    def __init__(self, limits: tuple[float, float], kp: float, ki: float, kd: float) -> None:
        self.limits, self.kp, self.ki, self.kd = limits, kp, ki, kd
        self.reset()

    def reset(self) -> None:
        self.measured: float | None = None
        self.error = self.slope = 0.0

    def act(self, observation: np.ndarray) -> np.ndarray:
        measured, setpoint, command = map(float, observation[:3])
        error = setpoint - measured
        slope = 0.0 if self.measured is None else 0.6 * self.slope + 0.4 * (measured - self.measured)
        command += self.kp * (error - self.error) + self.ki * error - self.kd * (slope - self.slope)
        self.measured, self.error, self.slope = measured, error, slope
        return np.array([np.clip(command, *self.limits)], np.float32)


CONTROLLERS = {
    "plants:Zone-v0": PID(Zone.limits, 1.38, 0.2, 2.29),
    "plants:Reactor-v0": PID(Reactor.limits, 1.06, 0.18, 1.59),
    "plants:Rig-v0": PID(Rig.limits, 4.0, 0.08, 8.0),
}


def record(name: str, policy: Any, seeds: Iterable[int], **faults: Any) -> list[dict[str, Any]]:
    """Episodes of anything with `reset` and `act`, as `steadydream.train` takes them."""
    episodes = []
    with gym.make(name, **faults) as env:
        for seed in seeds:
            observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
            policy.reset()
            for _ in range(EPISODE):
                actions.append(policy.act(observations[-1]))
                observation, reward, *_ = env.step(actions[-1])
                observations.append(observation)
                rewards.append(reward)
            episode = {"observations": observations, "actions": actions, "rewards": rewards}
            episodes.append({key: np.array(values) for key, values in episode.items()})
    return episodes


def score(name: str, policy: Any, episodes: int = 20, **faults: Any) -> float:
    """The mean return on fixed episodes."""
    return float(
        np.mean([each["rewards"].sum() for each in record(name, policy, range(1000, 1000 + episodes), **faults)])
    )


gym.register("Zone-v0", "plants:Zone", max_episode_steps=EPISODE)
gym.register("Reactor-v0", "plants:Reactor", max_episode_steps=EPISODE)
gym.register("Rig-v0", "plants:Rig", max_episode_steps=EPISODE)
