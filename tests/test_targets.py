"""The critic's targets on imagined and replayed transitions, and the weight of imagination."""

import pytest
import torch
from helpers import filled_replay
from hypothesis import given
from hypothesis import strategies as st

from steadydream.behavior.critic import LINEAR_STDS
from steadydream.behavior.losses import compute_losses
from steadydream.behavior.targets import compute_imagined_targets, compute_replayed_targets, measure_target_errors
from steadydream.training.learner import Learner


def make_constant_critic(agent, value, advantages=()):
    """The outputs are small, so that the readout is linear."""
    agent.world.reward_scale.ranges.copy_(torch.tensor([[-99.0], [99.0]]))
    agent.critic.median.fill_(value)
    agent.critic.std.fill_(1e3)
    agent.critic.target.biases[-1].detach()[..., 1:] = torch.tensor(advantages) / (LINEAR_STDS * 1e3)


def compute_targets(agent, alphas, reward=1.0, continues=1.0):
    rollout = agent.imagine(agent.world.rssm.initial(50), len(alphas))
    agent.world.outcome = lambda *_: (torch.full_like(rollout.alpha, reward), torch.full_like(rollout.alpha, continues))
    rollout = rollout._replace(alpha=torch.tensor(alphas)[:, None].expand_as(rollout.alpha))
    return compute_imagined_targets(agent, rollout, torch.zeros(50, dtype=torch.bool), None)


@pytest.mark.parametrize(
    ("alphas", "imagination", "values", "weights", "effective_horizon"),
    [
        ([1.0, 1.0], 1, [7.5, 8], [1, 0.5], 1.5),  # 10 + (6 - 10) / 2 = 8, and 10 + (1 + 8 / 2 - 10) / 2 = 7.5
        ([1.0, 0.0], 1, [8, 10], [1, 0], 1),
        ([1.0, 1.0], 0.5, [8.875, 9], [0.5, 0.125], 0.625),
        ([1.0, 1.0], 0, [10, 10], [0, 0], 0),
    ],
)
def test_imagined_targets_match_worked_numbers(alphas, imagination, values, weights, effective_horizon):
    agent, _ = filled_replay("Pendulum-v1", 0, behavior={"discount": 0.5, "lam": 0.5, "imagination": imagination})
    make_constant_critic(agent, 10)
    targets = compute_targets(agent, alphas)
    assert targets.value[:, 0].tolist() == pytest.approx(values)
    assert targets.transitions.weight[:, 0].tolist() == pytest.approx(weights)
    assert targets.metrics["behavior/effective_horizon"].item() == pytest.approx(effective_horizon)


@given(st.integers(1, 12))
def test_effective_horizon_grows_with_the_horizon(horizon):
    agent, _ = filled_replay("Pendulum-v1", 0, horizon=horizon)
    effective_horizon = compute_targets(agent, [1.0] * horizon).metrics["behavior/effective_horizon"]
    assert 0.63 * horizon < effective_horizon <= 0.64 * horizon + 0.4


def test_discrete_targets_use_the_greedy_action_whichever_was_sampled():
    agent, _ = filled_replay("CartPole-v1", 0, behavior={"discount": 0.5, "epsilon": 1})
    agent.actor.net.output.bias.detach()[1] = 5
    make_constant_critic(agent, 0, advantages=[-2.0, 2.0])
    transitions = compute_targets(agent, [1.0]).transitions
    assert transitions.action[0].any(0).all()
    assert transitions.returns[0].tolist() == pytest.approx([1 + 0.5 * 2] * 50, abs=1e-3)


def test_replayed_targets_bootstrap_except_at_terminations_and_skip_resets_and_replace_outliers():
    agent, replay = filled_replay("CartPole-v1", behavior={"discount": 0.5})
    make_constant_critic(agent, 10, advantages=[0.0, 0.0])
    batch = replay.sample(1, 5)._replace(weight=torch.tensor([3.0]))
    batch.rows.reward[1:, 0] = torch.tensor([1, 2, 0, 1e9, 1])
    batch.rows.terminal[1:, 0] = torch.tensor([False, True, False, False, False])
    batch.rows.first[1:, 0] = torch.tensor([False, False, True, False, False])
    observed = agent.world.losses(batch)[0]
    replayed = compute_replayed_targets(agent, observed, batch, start_value=torch.tensor([30.0]))
    assert replayed.weight.flatten().tolist() == [3, 3, 0, 3, 3]
    assert replayed.returns[replayed.weight > 0].tolist() == pytest.approx([6, 2, 5, 16])
    assert torch.equal(replayed.features[1], observed.state.features()[0])
    assert torch.equal(replayed.action, batch.rows.action[1:])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("imagination", [0, 1])
def test_the_reward_head_affects_the_actor_and_the_critic_only_with_imagination(env, imagination):
    def compute_gradients(reward_bias):
        torch.manual_seed(0)
        agent, replay = filled_replay(env, behavior={"imagination": imagination})
        torch.nn.init.normal_(agent.critic.target.weights[-1], std=0.1)
        agent.world.reward_head.output.output.bias.detach().fill_(reward_bias)
        torch.nn.init.normal_(agent.world.reward_head.output.output.weight, std=abs(reward_bias))
        torch.manual_seed(0)
        losses = compute_losses(agent, replay.sample(4, 8)).losses
        weights = [agent.actor.net.output.weight, agent.critic.online.weights[-1]]
        return torch.autograd.grad(losses["actor"] + losses["critic"], weights)

    first, second = compute_gradients(0.5), compute_gradients(-0.1)
    assert all(gradient.any() for gradient in first)
    actor_differs, critic_differs = (not torch.equal(*pair) for pair in zip(first, second, strict=True))
    assert critic_differs == bool(imagination)
    assert actor_differs == (bool(imagination) and env == "Pendulum-v1")  # a discrete choice follows only the critic


def test_a_corrupted_model_loses_its_weight():
    agent, replay = filled_replay("Pendulum-v1", 190, model={"units": 32}, transition={"units": 32})
    Learner(agent, replay).update(80)

    def measure_weight():
        agent.target_errors.copy_(measure_target_errors(agent, replay.sample(64, 4)))
        return agent.compute_imagination_weight()

    accurate_weight = measure_weight()
    agent.world.reward_head.output.output.bias.detach().add_(2)
    agent.world.rssm.prior_net.output.bias.detach()[:3].add_(10)
    assert accurate_weight > 0.6
    assert measure_weight() < 0.1


@pytest.mark.parametrize(("value", "expected"), [(1e3, 2), (-1e3, 0)])
def test_bootstrapped_values_stay_within_what_the_observed_rewards_can_sum_to(value, expected):
    agent, _ = filled_replay("MountainCar-v0", 0, behavior={"discount": 0.5})
    make_constant_critic(agent, value, advantages=[0.0, 0.0, 0.0])
    agent.world.reward_scale.ranges.copy_(torch.tensor([[0.0, 0.0], [1.0, 0.0]]))
    assert compute_targets(agent, [1.0], reward=0.0).transitions.returns.unique().item() == 0.5 * expected
    assert agent.estimate_value(agent.world.rssm.initial(1).features()).item() == expected


def test_an_unlikely_discrete_choice_cuts_the_trace():
    agent, _ = filled_replay("CartPole-v1", 0, behavior={"discount": 0.5, "lam": 1, "epsilon": 1})
    agent.actor.net.output.bias.detach()[1] = 20
    make_constant_critic(agent, 0, advantages=[0.0, 0.0])
    transitions = compute_targets(agent, [1.0, 1.0]).transitions
    torch.testing.assert_close(transitions.returns[0], 1 + 0.5 * transitions.action[1, :, 1])
