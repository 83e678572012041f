"""Wrappers with running statistics are detected by their behavior."""

from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from helpers import quick_train
from toy_envs import Counter

import steadydream
from steadydream import UsageError
from steadydream.envs.factory import EnvFactory
from steadydream.envs.sources import identify
from steadydream.envs.stream import Stream

EXTERNAL_LOG = []


class Center(gym.ObservationWrapper):
    a = 0.0

    def observation(self, observation):
        self.a = self.a + 0.01 * (observation - self.a)
        return observation - self.a


class PeakReward(gym.Wrapper):
    """Begins to scale only after 10 steps."""

    def __init__(self, env):
        super().__init__(env)
        self.memory = {"values": deque(maxlen=1000)}

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.memory["values"].append(abs(reward))
        return observation, reward / max(self.memory["values"]) if len(self.memory["values"]) > 10 else reward, *rest


def center_in_closure(env):
    seen = []
    return wrappers.TransformObservation(env, lambda x: seen.append(x) or x - np.mean(seen, 0), env.observation_space)


class Noise(gym.ObservationWrapper):
    """The gain is random for each episode, and the noise grows by a schedule."""

    def __init__(self, env):
        super().__init__(env)
        self.generator, self.count, self.mean, self.std = np.random.default_rng(0), 0, 0.0, 0.1

    def reset(self, **options):
        self.gain = np.random.uniform(0.5, 1.5)
        return super().reset(**options)

    def observation(self, observation):
        self.count, self.std = self.count + 1, self.std + 1e-3
        return self.gain * observation + self.generator.normal(self.mean, self.std, 3)


class LowPass(gym.ObservationWrapper):
    def reset(self, **options):
        self.mean = 0.0
        return super().reset(**options)

    def observation(self, observation):
        self.mean = 0.99 * self.mean + 0.01 * observation
        return self.mean


class Monitor(gym.Wrapper):
    reward_mean = reward_var = count = 0

    def step(self, action):
        result = self.env.step(action)
        self.count, self.reward_mean = self.count + 1, 0.9 * self.reward_mean + 0.1 * result[1]
        EXTERNAL_LOG.append(action)
        return result


class HardwareBridge(gym.Wrapper):
    def step(self, action):
        EXTERNAL_LOG.append(float(action[0]))
        self.reading, *rest = self.env.step(action)
        return self.reading + 1, *rest


class PerEpisode(gym.Wrapper):
    """At each episode's end, it either clears its total, or subtracts it from later rewards."""

    def __init__(self, env, clears=False):
        super().__init__(gym.wrappers.TimeLimit(env, 3))
        self.clears, self.total, self.offset = clears, 0.0, 1.0

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.total += reward
        shaped = reward - (self.total if self.clears else self.offset)
        if terminated or truncated:
            self.offset, self.total = self.total, 0.0
        return observation, shaped, terminated, truncated, info


class FileMonitor(gym.RewardWrapper):
    total = 0.0

    def reward(self, reward):
        self.total += reward
        with open("monitor.csv", "a") as file:
            print(reward, file=file)
        return 0.1 * reward


def run_steps(wrapper, step_count=20):
    stream = Stream(EnvFactory(identify(wrapper(gym.make("Pendulum-v1")))))
    stream.restart(0)
    return [stream.advance(np.zeros(1)) for _ in range(1 + step_count)]


@pytest.mark.parametrize("wrapper", [Center, PeakReward, PerEpisode, center_in_closure, wrappers.NormalizeReward])
def test_state_from_earlier_episodes_is_refused(wrapper):
    with pytest.raises(UsageError, match="keeps running statistics"):
        run_steps(lambda env: wrappers.RecordEpisodeStatistics(wrapper(env)))


@pytest.mark.parametrize(
    "wrapper",
    [
        Noise,
        LowPass,
        lambda env: PerEpisode(env, clears=True),
        wrappers.TimeAwareObservation,
        lambda env: wrappers.FrameStackObservation(env, 4),
        lambda env: wrappers.DelayObservation(env, 2),
        lambda env: wrappers.MaxAndSkipObservation(env, 2),
    ],
)
def test_noise_schedules_and_state_within_an_episode_are_accepted(wrapper, capsys):
    assert len(run_steps(wrapper)) == 21
    assert not capsys.readouterr().err


def test_a_wrapper_that_writes_a_file_is_not_tested_and_the_run_says_so(capsys):
    run_steps(FileMonitor)
    assert len(Path("monitor.csv").read_text().splitlines()) == 20
    assert "FileMonitor cannot be tested" in capsys.readouterr().err


@pytest.mark.parametrize("wrapper", [Monitor, HardwareBridge])
def test_detection_has_no_external_effect(wrapper):
    EXTERNAL_LOG.clear()
    run_steps(wrapper)
    assert len(EXTERNAL_LOG) == 20


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_gymnasiums_normalizers_are_refused_before_any_step_unless_frozen(wrapper, tmp_path):
    env = wrapper(Counter())
    with pytest.raises(UsageError, match=f"{wrapper.__name__} keeps running statistics"):
        quick_train(env)
    assert (list(tmp_path.iterdir()), env.unwrapped.total) == ([], 0)
    env.update_running_mean = False
    assert quick_train(env).evaluation == steadydream.evaluate("run", env=env)


def test_a_refused_run_can_be_started_again_in_its_directory():
    with pytest.raises(UsageError, match="Center keeps running statistics"):
        quick_train(Center(gym.make("Pendulum-v1")))
    assert quick_train(Counter, steps=5).steps == 5
