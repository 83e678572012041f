"""The model as users reach it."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import filled_replay, quick_train
from toy_envs import Aim, Sampler

import steadydream
from steadydream.cli import main


class Pipe(gym.Env):
    """A tank in large units behind a dead time of 3, with a noisy gauge, and a lamp that is on 30% of the time."""

    observation_space = spaces.Dict(
        lamp=spaces.Discrete(2, start=5), level=spaces.Box(-np.inf, np.inf, (1,)), noise=spaces.Box(-9, 9, (1,))
    )
    action_space = spaces.Box(0, 10, (1,))
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.pipe = self.np_random.uniform(300, 700), [5.0] * 3
        return self.show(), {}

    def step(self, action):
        Pipe.steps += 1
        self.pipe.append(float(action[0]))
        self.level = 0.8 * self.level + 20 * self.pipe.pop(0)
        return self.show(), self.level / 10, False, False, {}

    def show(self):
        lamp, noise = 5 + int(self.np_random.random() < 0.3), self.np_random.normal(0, 0.5, 1)
        return {"lamp": lamp, "level": np.float32([self.level]), "noise": np.float32(noise)}


def pipe():
    return gym.wrappers.TimeLimit(Pipe(), 80)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    small = {"model": {"state": 16, "units": 32}, "transition": {"units": 32}, "log": {"media": False}, "horizon": 1}
    small |= {"steps": 2_100, "prefill": 2_000, "steps_per_update": 0.2, "ramp": 0, "eval": {"episodes": 0}}
    return steadydream.train(pipe, logdir=tmp_path_factory.mktemp("pipe"), progress=False, **small).logdir


def under_way(path, tell=True):
    """The policy has watched 15 steps of another controller."""
    policy, env, rng = steadydream.load(path), pipe(), np.random.default_rng(0)
    policy.act(env.reset(seed=1)[0])
    for action in rng.uniform(0, 10, (15, 1)):
        policy.act(env.step(action)[0], applied=action if tell else None)
    return policy, env


def test_a_forecast_follows_the_plant_in_its_units_if_it_is_told_what_was_applied(trained):
    (policy, env), (untold, _) = under_way(trained), under_way(trained, tell=False)
    actions = np.random.default_rng(1).uniform(2, 8, (10, 1))
    future = policy.imagine(actions)
    observations, rewards, *_ = zip(*map(env.step, actions), strict=True)
    levels = np.array([each["level"] for each in observations])
    assert future.observations["level"][0] == pytest.approx(levels, abs=8)
    assert np.abs(untold.imagine(actions).observations["level"][0] - levels).max() > 25
    assert future.rewards[0] == pytest.approx(rewards, abs=3)
    assert future.actions[0] == pytest.approx(actions, abs=1e-5)
    assert future.continues.min() > 0.95
    assert future.uncertainty.shape == (1, 10)
    assert policy.surprise < untold.surprise


def test_each_entry_is_drawn_in_its_own_kind_with_its_own_spread(trained):
    drawn = under_way(trained)[0].imagine([[5.0]] * 20, samples=300, seed=0).observations
    assert set(np.unique(drawn["lamp"])) == {5, 6}
    assert (drawn["lamp"] == 6).mean() == pytest.approx(0.3, abs=0.07)
    assert drawn["noise"].std() == pytest.approx(0.5, rel=0.15)
    assert drawn["level"][:, 0].std() < 8  # its changes are about 50


def test_imagining_changes_nothing_and_a_seed_repeats_it(trained):
    (policy, env), (twin, _) = under_way(trained), under_way(trained)
    before = torch.get_rng_state()
    first, again, other = (policy.imagine(steps=5, samples=3, seed=seed).rewards for seed in (7, 7, None))
    assert (first == again).all()
    assert (first != other).any()
    assert torch.equal(torch.get_rng_state(), before)
    observation = env.step([1.0])[0]
    assert policy.act(observation) == twin.act(observation)


def test_a_forecast_from_beyond_the_bounds_starts_there_and_goes_no_further():
    policy = steadydream.load(quick_train(Aim).logdir)
    policy.act(np.array([5.0, 9.0]))  # the second entry has always been 7
    levels = policy.imagine(steps=3, samples=50, seed=0).observations[..., 1]
    assert 7 - 1e-5 <= levels.min() <= levels.max() <= 9 + 1e-5
    assert policy.imagine(steps=1).observations[0, 0, 1] > 8.5
    with pytest.raises(ValueError, match="applied="):
        policy.act(np.array([5.0, 9.0]), [1.0])


def test_its_own_actions_are_those_that_it_would_take(trained):
    policy, _ = under_way(trained)
    future = policy.imagine(steps=4)
    assert policy.imagine(future.actions[0]).rewards == pytest.approx(future.rewards, rel=1e-4)
    for time in range(3):
        action = policy.act({name: values[0, time] for name, values in future.observations.items()})
        assert action == pytest.approx(future.actions[0, time + 1], abs=1e-3)


def test_inspect_follows_a_push_through_a_dead_time_within_its_budget(trained):
    before = Pipe.steps
    result = steadydream.inspect(trained, env=pipe, steps=400)
    assert 300 < result.steps == Pipe.steps - before <= 400
    push = result.sensitivity
    assert (push.dead_time, push.real_gap[:3]) == (3, [0, 0, 0])
    assert push.real_rate == pytest.approx(0.8, abs=1e-2)
    assert push.dreamt_gap[3] == pytest.approx(push.real_gap[3], rel=0.5)
    low, high = result.bounds["observation"]["level[0]"]
    assert -2_000 <= low < 0 < 1_000 < high <= 3_000
    assert result.certificate["s_bound"] == result.bounds["s"]
    assert "dead time of 3" in str(result)
    assert "only 200 fresh decisions" in str(result)


def test_a_budget_that_is_too_small_is_refused(finished_run, capsys):
    assert main(["inspect", str(finished_run.logdir), "--steps", "10"]) == 2
    assert "50 or more" in capsys.readouterr().err


NESTED = spaces.Dict(
    cells=spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]),
    pair=spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Box(0, 9, (), np.int32), spaces.Text(3)]),
    picture=spaces.Box(0, 1, (16, 24, 3)),
    switch=spaces.Box(0, 1, (2,), np.bool_),
)
LEVERS = spaces.Dict(gear=spaces.Discrete(3, start=-1), push=spaces.Box(2, 4, (2, 1)), keys=spaces.MultiBinary(2))


@pytest.mark.parametrize("latent", ["typed", "gaussian"])
def test_nested_spaces_come_back_as_their_members(latent):
    policy = steadydream.load(quick_train(lambda: Sampler(NESTED, LEVERS), **{"model.latent": latent}).logdir)
    policy.act(NESTED.sample())
    own = policy.imagine(steps=3, samples=2)
    assert LEVERS.contains({name: values[1, 2] for name, values in own.actions.items()})
    for actions in ([LEVERS.sample() for _ in range(3)], {name: values[0] for name, values in own.actions.items()}):
        found = policy.imagine(actions, samples=2).observations
        assert all(NESTED[name].contains(found[name][1, 2]) for name in ("cells", "picture", "switch"))
        assert all(NESTED["pair"][index].contains(found["pair"][index][1, 2, ...]) for index in (0, 1))
        assert found["pair"][2] is None


def test_with_repeated_actions_it_counts_steps_also_in_the_middle_of_a_decision():
    policy = steadydream.load(quick_train("Pendulum-v1", action_repeat=2, core="gru").logdir)
    policy.act(np.ones(3))
    actions = np.array([[1.0], [1.0], [-1.0], [-1.0], [0.5]])
    whole = policy.imagine(actions)
    assert (whole.rewards.shape, whole.uncertainty) == ((1, 5), None)
    policy.act(np.ones(3), applied=actions[0])
    assert policy.imagine(actions[1:]).observations == pytest.approx(whole.observations[:, 1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either actions, or steps"),
        ({"actions": [0], "steps": 1}, "either actions, or steps"),
        ({"actions": []}, "actions is empty"),
        ({"actions": 1}, "put a single one in a list"),
        ({"actions": [2]}, r"does not fit Discrete\(2\)"),
        ({"actions": [0.5]}, "does not fit"),
        ({"actions": [np.nan]}, "NaN"),
        ({"actions": [[0, 1]]}, "does not fit"),
        ({"steps": 2, "samples": 0}, "samples is 0"),
        ({"steps": 1, "seed": 1.5}, "seed is 1.5"),
        ({"steps": 10**9}, "too many"),
        ({"steps": 1, "samples": 10**9}, "too many"),
    ],
)
def test_mistakes_are_named(finished_run, options, message):
    policy = steadydream.load(finished_run.logdir)
    with pytest.raises(ValueError, match="call act first"):
        policy.imagine(steps=1)
    policy.act(np.zeros(4))
    with pytest.raises(ValueError, match=message):
        policy.imagine(**options)


def test_a_seed_gives_the_same_samples_in_every_thread_and_spares_the_global_generator():
    def sample_observations(_):
        return policy.imagine(steps=20, samples=4, seed=1).observations

    policy = steadydream.Policy(filled_replay("Pendulum-v1", 20, core="gated-shuffled")[0].eval())
    policy.act([1.0, 0.0, 0.0])
    expected, global_state = sample_observations(0), torch.get_rng_state()
    with ThreadPoolExecutor(3) as executor:
        assert all(np.array_equal(each, expected) for each in executor.map(sample_observations, range(9)))
    assert torch.equal(torch.get_rng_state(), global_state)
