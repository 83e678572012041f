import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import quick_train
from hypothesis import given
from hypothesis import strategies as st
from test_learning import BANDIT
from toy_envs import Sampler, Shop

import steadydream
from steadydream import RunError
from steadydream.envs.actions import ActionCodec
from steadydream.envs.masks import MaskReader


@pytest.mark.parametrize("where", ["observation", "info", "step"])
@pytest.mark.parametrize("settings", [{}, {"action_repeat": 3, "envs": 2}])
def test_only_legal_actions_are_sent_and_a_loaded_policy_sends_the_same(where, settings):
    run = quick_train(lambda: Shop(where), **settings)
    policy, env = steadydream.load("run"), Shop(where)
    assert policy.config.action_masks is (None if where == "step" else True)
    for episode, expected in enumerate(run.evaluation.returns):
        seed = np.random.SeedSequence(0, spawn_key=(1, episode)).generate_state(1)[0]
        (observation, info), total = env.reset(seed=int(seed)), 0
        policy.reset()
        for _ in range(5):
            observation, reward, _, _, info = env.step(policy.act(observation, mask=info.get("action_mask")))
            total += reward
        assert total == expected


def test_inspection_sends_only_legal_actions():
    assert steadydream.inspect(quick_train(Shop).logdir, env=lambda: Shop(length=9)).open_loop_error


@pytest.mark.parametrize("where", ["observation", "info"])
def test_the_best_of_the_legal_actions_is_learned(where):
    run = steadydream.train(lambda: Shop(where, length=1), **BANDIT | {"steps": 500})
    assert run.evaluation.info["best"] > 0.95


def test_a_mask_from_a_method_is_obeyed_and_a_policy_that_gets_none_says_so_once(capsys):
    env = Shop("nowhere")
    env.action_masks = lambda: env.mask
    policy = steadydream.load(quick_train(gym.Wrapper(env)).logdir)
    for _ in range(2):
        policy.act(env.reset()[0])
    assert capsys.readouterr().err.count("trained with action masks and got none") == 1


def test_masks_can_be_ignored():
    with pytest.raises(RunError, match="illegal move"):
        quick_train(Shop, action_masks=False)


@given(st.lists(st.booleans(), min_size=3, max_size=3), st.sampled_from([bool, np.int8, np.float32]))
def test_a_mask_reads_the_same_flat_or_nested(flags, dtype):
    space = spaces.Dict(gear=spaces.MultiDiscrete([2, 3]), push=spaces.Box(0, 1), tool=spaces.Discrete(2))
    reader = MaskReader(spaces.Discrete(2), ActionCodec(space), enabled=True)
    first, second, tool = (np.array(each, dtype) for each in ([1, flags[0]], [flags[1], 0, 1], [flags[2], 1]))
    expected = [True, flags[0], flags[1], False, True, flags[2], True]
    for mask in (
        {"tool": tool, "gear": (first, second), "push": None},
        np.concatenate([first, second, tool]),
        expected,
    ):
        assert reader.read(0, mask).tolist() == expected


@pytest.mark.parametrize(
    ("mask", "named"),
    [([0, 0, 0], "allows no action"), ([0, -np.inf, 0], "holds -inf"), ([1, 1], "has 2 entries.*needs 3")],
)
def test_a_mask_that_cannot_be_obeyed_is_named(mask, named):
    with pytest.raises(ValueError, match=named):
        MaskReader(spaces.Discrete(2), ActionCodec(spaces.Discrete(3)), enabled=True).read(0, mask)


def test_a_choice_with_no_legal_value_takes_its_first():
    env = Sampler(spaces.Discrete(2), spaces.MultiDiscrete([2, 3], start=[0, 4]))
    env.action_masks = lambda: (np.ones(2, np.int8), np.zeros(3, np.int8))
    policy = steadydream.load(quick_train(env, steps=5, eval={"episodes": 0}).logdir)
    assert policy.act(0, mask=env.action_masks())[1] == 4
    actions, _ = policy.predict(np.zeros(2, int), action_masks=np.zeros((2, 5)))  # terminal observations
    assert actions.tolist() == [[0, 4]] * 2


def test_a_transposed_mask_is_refused():
    reader = MaskReader(spaces.Discrete(2), ActionCodec(spaces.MultiBinary(3)), enabled=True)
    assert reader.read(0, np.tile([0, 1], (3, 1))).tolist() == [False, True] * 3
    with pytest.raises(ValueError, match="one row for each choice"):
        reader.read(0, np.tile([0, 1], (3, 1)).T)


def test_a_stored_run_acts_the_same_on_an_env_with_another_key_order():
    class Ordered(gym.Env):
        """Its flat mask follows its own key order, and allows only a=1 and b=0."""

        def __init__(self, keys):
            self.observation_space = spaces.Dict([(key, spaces.Box(-9, 9, (1,))) for key in keys])
            sizes = {"a": spaces.Discrete(2), "b": spaces.Discrete(3), "c": spaces.Box(-1, 1, (1,))}
            self.action_space = spaces.Dict([(key, sizes[key]) for key in keys])
            self.info = {"action_mask": np.concatenate([{"a": [0, 1], "b": [1, 0, 0], "c": []}[key] for key in keys])}

        def reset(self, *, seed=None, options=None):
            return dict(zip("abc", np.random.normal([[0], [3], [-3]]), strict=True)), self.info

        def step(self, action):
            assert (action["a"], action["b"]) == (1, 0)
            return self.reset()[0], float(action["c"][0]), True, False, self.info

    run = quick_train(Ordered("abc"), steps=20)
    assert steadydream.evaluate("run", env=Ordered("cba")).returns == run.evaluation.returns
