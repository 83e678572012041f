"""The action-value critic, against worked numbers and known functions."""

import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from steadydream import settings
from steadydream.behavior.critic import LINEAR_STDS, Critic
from steadydream.envs.actions import ActionCodec

MIXED_ACTION = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3), spaces.Discrete(2)])


def make_critic(weight_std=0.0, **overrides):
    config = settings.build({"env": "unused", "model.units": 32} | overrides)
    critic = Critic(4, 2, ActionCodec(MIXED_ACTION), config)
    torch.nn.init.normal_(critic.target.weights[-1], std=weight_std)
    return critic


def sample_inputs(count):
    choices = [torch.eye(size)[torch.randint(size, (count,))] for size in (3, 2)]
    return torch.randn(count, 4), torch.cat([2 * torch.rand(count, 1) - 1, *choices], -1)


def test_critic_fits_the_value_of_a_mixed_action_and_of_the_memory():
    def compute_value(features, action):
        throttle, gear, brake = action[:, 0], action[:, 1:4] @ torch.tensor([-1.0, 0, 1]), action[:, 5]
        return throttle * gear - brake * features[:, 3].sign() + 0.5 * features[:, 0]

    critic = make_critic()
    optimizer = torch.optim.Adam(critic.online.parameters(), 1e-2)
    for _ in range(400):
        inputs = sample_inputs(128)
        optimizer.zero_grad()
        critic.compute_loss(*inputs, compute_value(*inputs)).mean().backward()
        optimizer.step()
    critic.target.load_state_dict(critic.online.state_dict())
    inputs = sample_inputs(500)
    assert (critic(*inputs) - compute_value(*inputs)).square().mean() < 0.06 * compute_value(*inputs).var()


@given(st.floats(0, 1))
def test_pessimism_interpolates_from_the_mean_to_the_minimum(pessimism):
    critic, action = make_critic(**{"behavior.pessimism": pessimism}), sample_inputs(1)[1]
    outputs = torch.zeros(3, 1, 6)
    outputs[:, 0, 0] = torch.tensor([0.01, -0.01, 0.03])
    expected = LINEAR_STDS * (0.01 - 0.02 * pessimism)
    assert critic.decode_value(outputs, action).item() == pytest.approx(expected, abs=1e-5)


def test_statistics_follow_the_weighted_quartiles_and_ignore_a_rare_disaster():
    critic, returns = make_critic(), torch.arange(200.0).index_fill(0, torch.arange(20), -1e5)
    for _ in range(300):
        critic.update_statistics(returns, torch.arange(200) <= 100)
    assert critic.median.item() == pytest.approx(50)
    assert critic.std.item() == pytest.approx(((0.74 * 50) ** 2 + (0.2 * 50) ** 2 + 0.3**2) ** 0.5, rel=1e-3)


@given(st.floats(-1, 1), st.floats(0, 1))
def test_updating_the_statistics_preserves_values_near_the_median(median, spread):
    critic, inputs = make_critic(weight_std=0.01), sample_inputs(20)
    before = critic(*inputs)
    critic.update_statistics(median + spread * torch.linspace(-3, 3, 9), torch.ones(9))
    assert critic(*inputs).tolist() == pytest.approx(before.tolist(), abs=2e-3)
