import json
import math

import gymnasium as gym
import numpy as np
import pytest
from helpers import quick_train
from toy_envs import Bandit

import steadydream
from steadydream.cli import main


class Leak(gym.Env):
    """A gap shrinks by exactly 0.8 a step."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(-1, 1, 1), 0
        return self.level, {}

    def step(self, action):
        self.level, self.time = 0.8 * self.level + 0.3 * action, self.time + 1
        return self.level, -float(self.level[0] ** 2), False, self.time == 60, {}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    small = {"model": {"state": 16, "units": 32}, "transition": {"units": 32}, "log": {"media": False}, "horizon": 3}
    return steadydream.train(Leak, steps=1_200, logdir=tmp_path_factory.mktemp("leak"), progress=False, **small).logdir


def test_a_trained_model_is_trusted_and_an_untrained_one_is_not(trained):
    good, bad = (steadydream.inspect(each, env=Leak) for each in (trained, quick_train(Leak).logdir))
    assert good.trusted_horizon >= 15 > 3 >= bad.trusted_horizon
    assert good.sensitivity.real_rate == pytest.approx(0.8, abs=1e-3)
    assert good.sensitivity.dreamt_gap[:3] == pytest.approx(good.sensitivity.real_gap[:3], rel=0.5)
    assert good.sensitivity.dreamt_rate < 1
    assert good.certificate["lipschitz_measured"] <= good.certificate["lipschitz_bound"]
    assert good.page.read_text("utf-8").count("data:image/png") == 3


def test_the_policy_raises_an_alarm_on_a_changed_plant(trained):
    def alarms(gain):
        policy, level, seen = steadydream.load(trained), np.array([0.5]), []
        assert policy.uncertainty == policy.surprise == 0
        for _ in range(20):
            level = np.clip(0.8 * level + gain * policy.act(level), -9, 9)
            seen.append((policy.uncertainty, policy.surprise))
        return np.median(seen, 0)

    usual, changed = alarms(0.3), alarms(-0.9)
    assert usual[0] < 1 < changed[0]
    assert changed[1] > 3 * usual[1]


def test_short_episodes_give_the_same_rate_and_the_page_names_the_env_that_was_given():
    def brief():
        return gym.wrappers.TimeLimit(Leak(), 5)

    result = steadydream.inspect(quick_train(Leak).logdir, env=brief)
    assert result.sensitivity.real_rate == pytest.approx(0.8, abs=1e-3)
    assert "function:brief" in result.page.read_text("utf-8")


def test_the_findings_survive_a_page_that_cannot_be_written():
    folder = quick_train(Leak).logdir
    (folder / "inspect.html").mkdir()
    inspection = steadydream.inspect(folder, env=Leak)
    assert inspection.as_dict()["page"] is None
    assert "Trusted horizon" in str(inspection)
    assert "could not be written" in str(inspection)


def test_json_is_all_that_is_printed_and_a_checkpoint_is_enough(run_copy, capsys):
    alone = (run_copy / "checkpoint.pt").rename("alone.pt")
    assert main(["inspect", str(alone), "--json"]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert result["page"] == "inspect.html"
    assert all(map(math.isfinite, result["open_loop_error"] + result["gate_open"]))


def test_a_gru_on_one_step_episodes_says_what_it_cannot_measure():
    folder = quick_train(Bandit, core="gru").logdir
    result = steadydream.inspect(folder, env=Bandit)
    assert (result.certificate, result.sensitivity, result.gate_open_real) == (None, None, None)
    assert "promises nothing" in str(result)
    assert steadydream.load(folder).uncertainty is None
