"""Images, read as the places of learned features."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import filled_replay, quick_train

import steadydream
from steadydream.behavior.losses import compute_losses
from steadydream.config import ModelConfig
from steadydream.training.learner import Learner
from steadydream.world.keypoints import Keypoints

DOT = "stored_envs:Dot-v0"


class Cockpit(gym.Env):
    """A camera that shows a lamp of some brightness, between a switch and a gauge."""

    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Box(5, 9)])
    action_space = spaces.Discrete(2)

    def __init__(self, brightest=255):
        self.brightest = brightest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        lamp = np.full((16, 16, 3), self.np_random.integers(self.brightest + 1), np.uint8)
        observation = int(self.np_random.integers(3)), lamp, np.float32([self.np_random.uniform(5, 9)])
        return observation, float(action), False, self.np_random.random() < 0.1, {}


def trained(env, updates, **settings):
    torch.manual_seed(0)
    agent, replay = filled_replay(env, 200, **settings)
    learner = Learner(agent, replay)
    learner.update(updates)
    rows = replay.read(replay.slots(0, 200)[:, 0])
    return learner, rows, agent.world.encode(agent.world.encoder.scale(rows))


@pytest.mark.parametrize("seed", range(3))
def test_a_place_moves_as_far_as_what_it_follows(seed):
    torch.manual_seed(seed)
    keypoints, image = Keypoints(1, 1, ModelConfig(keypoints=3)), torch.zeros(1, 1, 64, 64)
    image[..., 20:26, 20:30] = 1e3 * torch.randn(6, 10)  # so bright that the background draws no attention
    moved = keypoints(image.roll((8, 20), (-2, -1))) - keypoints(image)
    patches = moved.view(3, 2) * 15 / 2
    torch.testing.assert_close(patches, torch.tensor([2.0, 5.0]).expand(3, 2), atol=1e-3, rtol=0)


def test_places_learn_to_show_the_image_and_keep_their_units():
    learner, rows, s = trained(DOT, 200, model={"channels": 4}, replay={"batch": 16, "length": 2})
    world = learner.agent.world
    with torch.no_grad():
        error = world.keypoints.decode(s) - world.encoder.scale(rows).image
    assert error.square().mean() < 0.7  # the average image scores 1
    assert 0.5 < s.square().mean() < 2


def test_only_their_own_losses_train_the_places():
    agent, replay = filled_replay(DOT)
    losses, weight = compute_losses(agent, replay.sample(4, 8)).losses, agent.world.keypoints.heat[0].weight
    losses = {name: loss for name, loss in losses.items() if loss.requires_grad}
    gradient = partial(torch.autograd.grad, inputs=weight, retain_graph=True, materialize_grads=True)
    assert {name for name, loss in losses.items() if gradient(loss)[0].any()} == {"sketch", "motion"}


def test_a_camera_that_shows_nothing_stays_quiet():
    learner, _, s = trained(lambda: Cockpit(brightest=0), 30)
    assert np.isfinite(list(learner.take_metrics().values())).all()
    assert s[:, learner.agent.world.rssm.stochastic.places].std(0).max() < 1e-3


def test_a_forecast_tells_places_from_the_entries_beside_them():
    policy, env = steadydream.load(quick_train(Cockpit).logdir), Cockpit()
    policy.act(env.reset(seed=0)[0])
    switch, camera, gauge = policy.imagine(steps=3, samples=20).observations
    assert set(switch.ravel()) == {0, 1, 2}
    assert camera.shape == (20, 3, 16, 16, 3)
    assert 5 <= gauge.min() < gauge.max() <= 9


@pytest.mark.parametrize("history", [0, 2])
def test_what_shows_motion_neither_decays_nor_is_penalised(history):
    agent, _ = filled_replay(Cockpit, 0, model={"history": history})
    rssm, state = agent.world.rssm, agent.config.model.state
    h, rest = agent.weight_decay_mask.tensor_split([state])
    assert h.all() == bool(history)
    assert (rest == 0).sum() == history * rssm.stochastic.located + rssm.stochastic.size
    if history:
        rssm.autoregression.detach().fill_(1)
        assert rssm.ridge(torch.tensor(1e6))["ridge"] == history * rssm.stochastic.direct  # for the gauge alone
