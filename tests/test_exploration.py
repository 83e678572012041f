"""Probes while collecting."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import filled_replay
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Sampler, Shop

import steadydream
from steadydream.behavior.actor import Actor
from steadydream.behavior.exploration import choose_probe, held_actions, with_slips
from steadydream.config import ModelConfig
from steadydream.training import explorer


class Corridor(gym.Env):
    """Moving costs a little, and the far end pays. A draught blows back whatever does not keep pushing."""

    observation_space, action_space = spaces.Box(0, 20, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = np.clip(self.place + 2 * action - 1, 0, 20)
        arrived = bool(self.place[0] == 20)
        return self.place, 10.0 if arrived else -0.01 * float(action[0]) ** 2, arrived, False, {}


@pytest.mark.parametrize(("exploration", "arrives"), [(0.5, True), (0, False)])
def test_a_far_reward_behind_a_cost_is_found_and_then_sought(exploration, arrives):
    small = {"model": {"state": 16, "units": 32}, "transition": {"units": 16}, "log": {"media": False}, "horizon": 6}
    run = steadydream.train(
        lambda: gym.wrappers.TimeLimit(Corridor(), 60),
        steps=400,
        behavior={"exploration": exploration},
        progress=False,
        **small,
    )
    assert (run.evaluation.mean_return > 9) == arrives


@given(st.integers(0, 2), st.lists(st.integers(1, 4), min_size=1, max_size=2))
def test_held_actions_are_valid_and_held_for_short_and_long_times(continuous, choices):
    actor = Actor(1, continuous, [5, *choices], ModelConfig(units=1))
    actions = held_actions(actor, 25, 200, torch.device("cpu"))
    assert actions.abs().max() <= 1
    assert all((part.sum(-1) == 1).all() for part in actions.split([continuous, *actor.choices], -1)[1:])
    switches = actions.diff(dim=0).any(-1).sum(0)
    assert switches.min() == 0
    assert switches.max() > 12


@pytest.mark.parametrize(("penalty", "farthest"), [(0, 9), (1e3, 8)])
def test_a_probe_goes_farthest_from_the_data_but_not_into_a_disaster(penalty, farthest, monkeypatch):
    agent, replay = filled_replay(Corridor, **{"behavior.exploration": 0})
    world, candidates = agent.world, torch.arange(10.0).view(1, 10, 1)
    monkeypatch.setattr(
        world.rssm, "predict", lambda state, actions: (100 * actions).expand(-1, -1, world.feature_size)
    )
    monkeypatch.setattr(
        world, "outcome", lambda _, actions: (-(actions + penalty * (actions > 8))[..., 0], torch.ones(1, 10))
    )
    assert choose_probe(agent, world.rssm.initial(1), candidates, replay.sample(20, 0).rows).item() == farthest


def test_slips_try_every_discrete_choice_and_keep_the_continuous_part():
    probe = torch.tensor([0.3, 1, 0, 0]).expand(3_000, -1)
    slipped = with_slips(Actor(1, 1, [3], ModelConfig(units=1)), probe)
    assert torch.equal(slipped[:, 0], probe[:, 0])
    assert (slipped[:, 1:].sum(-1) == 1).all()
    assert slipped[:, 2:].mean(0).tolist() == pytest.approx([0.2 / 3] * 2, abs=0.02)


@pytest.mark.parametrize(("env", "slips"), [("MountainCar-v0", True), ("CartPole-v1", False)])
def test_probes_slip_until_an_episode_has_terminated(env, slips, monkeypatch):
    def first_choice(agent, state, candidates, seen):
        return torch.eye(candidates.shape[-1])[[0] * len(candidates)]

    monkeypatch.setattr(explorer, "choose_probe", first_choice)
    monkeypatch.setattr(explorer, "PHASE", 10)
    _, replay = filled_replay(env, 200, **{"behavior.exploration": 1, "behavior.exploration_steps": 1_000})
    rows = replay.read(replay.slots(130, 200))
    assert rows.action[~rows.first][:, 1:].any() == slips


def test_probing_becomes_rare_as_rewards_come_and_stays_common_without(monkeypatch):
    def probes(env):
        planned = []
        monkeypatch.setattr(explorer.Explorer, "_plan", lambda *_: planned.append(None) or [np.zeros(1)] * 10)
        filled_replay(env, 600, steps=600, behavior={"exploration_steps": 20})
        return len(planned)

    monkeypatch.setattr(explorer, "PHASE", 10)
    assert probes(lambda: Sampler(Corridor.observation_space, Corridor.action_space)) == 30
    assert 3 < probes("Pendulum-v1") < 9


@pytest.mark.parametrize("exploration", [0, 1])
def test_collected_actions_obey_masks(exploration, monkeypatch):
    monkeypatch.setattr(explorer, "PHASE", 2)
    _, replay = filled_replay(Shop, 60, **{"behavior.exploration": exploration})
    rows = replay.read(replay.slots(0, 60))
    assert (rows.action[1:] <= rows.legal[:-1]).all()
