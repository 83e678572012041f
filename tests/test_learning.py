import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Aim, Bandit

import steadydream

SMALL = {"model": {"state": 32, "units": 32}, "transition": {"units": 32}, "log": {"media": False}, "progress": False}
BANDIT = SMALL | {
    "steps": 450,
    "steps_per_update": 1,
    "ramp": 0,
    "horizon": 2,
    "replay": {"length": 4},
    "eval": {"episodes": 60},
}


@pytest.mark.parametrize(
    ("pay", "unit", "settings"),
    [
        (1e6, 1e-6, {}),
        (1e-3, 1e6, {"core": "contractive"}),
        (1, 1, {"core": "gru", "model.latent": "categorical", "steps": 800}),
    ],
)
def test_a_bandit_is_solved_in_any_units(pay, unit, settings):
    run = steadydream.train(lambda: Bandit(pay, unit), **BANDIT | settings)
    assert run.evaluation.mean_return > 0.95 * pay


def test_a_continuous_bandit_is_solved():
    assert steadydream.train(Aim, **BANDIT).evaluation.mean_return > 0.75  # the best constant action earns 0.33


def test_cartpole_is_learned():
    run = steadydream.train("CartPole-v1", steps=600, progress=False, log={"media": False})
    assert run.evaluation.mean_return > 100  # a random policy scores 22
    assert run.open_loop_error[4] < 0.1


class Glitch(gym.Wrapper):
    """Once, the reward or the cue is `value`."""

    def __init__(self, env, part, value, at):
        super().__init__(env)
        self.part, self.value, self.left = part, value, at

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.left -= 1
        return (np.array([self.value, 7]) if self.part == "cue" and not self.left else observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, self.value if self.part == "reward" and not self.left else reward, *rest


@pytest.mark.parametrize(("part", "value", "at"), [("reward", -1e5, 250), ("reward", 1e30, 1), ("cue", -9999, 20)])
def test_one_outlier_does_not_stop_learning(part, value, at):
    assert steadydream.train(Glitch(Aim(), part, value, at), **BANDIT).evaluation.mean_return > 0.75


@pytest.mark.parametrize(("chance", "penalty", "best"), [(0.05, 100, 0), (0.05, 1e5, 0), (0.05, 2, 1)])
def test_a_rare_penalty_counts_at_its_real_size(chance, penalty, best):
    class Gamble(Bandit):
        action_space = gym.spaces.Discrete(2)

        def step(self, action):
            gain = -penalty if self.np_random.random() < chance else 1.0
            return np.zeros(2), gain if action else 0.2, True, False, {"gambled": action}

    assert steadydream.train(Gamble, **BANDIT).evaluation.info["gambled"] == best
