"""The actor's distribution and its two objectives."""

import pytest
import torch
from torch.distributions import Normal, TanhTransform

from steadydream.behavior.actor import Actor
from steadydream.behavior.objectives import ContinuousObjective, DiscreteObjective
from steadydream.config import BehaviorConfig, ModelConfig

ROW_COUNT = 500
FEATURES, WEIGHT = torch.zeros(ROW_COUNT, 1), torch.ones(ROW_COUNT)


def train_discrete_actor(advantage, legal=None, initial_logit=0.0):
    """Returns the probabilities of one choice of three values, with the critic's `advantage`."""
    actor, objective = Actor(1, 0, [3], ModelConfig(units=4)), DiscreteObjective(BehaviorConfig())
    bias, legal = actor.net.output.bias, None if legal is None else torch.tensor(legal).expand(ROW_COUNT, 3)
    bias.data[0] = initial_logit
    for _ in range(600):
        sample = actor(FEATURES, legal=legal, epsilon=0.1)
        loss, _ = objective(actor, sample, torch.tensor(advantage), WEIGHT)
        bias.data -= torch.autograd.grad(loss, bias)[0]
    return actor(FEATURES, legal=legal).outputs[0].softmax(-1)


def test_entropy_estimate_matches_torch():
    actor = Actor(4, 2, [3], ModelConfig())
    torch.nn.init.normal_(actor.net.output.weight, std=0.2)
    sample = actor(torch.randn(1, 4).expand(20_000, 4))
    mean, raw_std, _ = sample.outputs[0].split([2, 2, 3])
    log_prob = Normal(mean, 0.05 + 1.5 * raw_std.sigmoid()).log_prob(sample.unsquashed).sum(-1)
    slopes = TanhTransform().log_abs_det_jacobian(sample.unsquashed, sample.action[:, :2]).sum(-1)
    assert actor.estimate_entropy(sample).mean().item() == pytest.approx((slopes - log_prob).mean().item(), abs=0.03)


def test_epsilon_samples_only_legal_values_and_the_greedy_action_ignores_it():
    actor = Actor(1, 1, [3], ModelConfig(units=4))
    actor.net.output.bias.data[2] = 12
    sample = actor(torch.zeros(4_000, 1), legal=torch.tensor([True, True, False]).expand(4_000, 3), epsilon=0.3)
    assert sample.action[:, 1:].mean(0).tolist() == pytest.approx([8 / 9, 1 / 9, 0], abs=0.02)
    greedy = actor.make_greedy(sample)
    assert torch.equal(greedy[:, 0], sample.action[:, 0])
    assert greedy[:, 1].all()


@pytest.mark.parametrize(("target", "direction"), [(-2.0, -1), (2.0, 1), (None, 0)])
def test_entropy_bonus_moves_the_entropy_towards_its_target(target, direction):
    actor, objective = Actor(1, 1, [], ModelConfig()), ContinuousObjective(BehaviorConfig(target_entropy=target))
    first, second = (objective(actor, actor(FEATURES), WEIGHT, WEIGHT)[1]["behavior/entropy_bonus"] for _ in range(2))
    assert first.item() == pytest.approx(0.01)
    assert (second - first).sign() == direction


@pytest.mark.parametrize("scale", [1e-3, 1.0])
def test_a_discarded_value_recovers_and_the_entropy_reaches_its_target(scale):
    probabilities = train_discrete_actor([0.0, scale, -scale], initial_logit=20)
    assert probabilities.argmax() == 1
    assert torch.special.entr(probabilities).sum().item() == pytest.approx(0.4 * 1.0986, abs=0.03)


def test_an_illegal_value_gets_no_probability_and_does_not_count_in_the_target_entropy():
    probabilities = train_discrete_actor([0.0, 0.1, 1e9], legal=[True, True, False])
    assert (probabilities.argmax(), probabilities[2]) == (1, 0)
    assert torch.special.entr(probabilities).sum().item() == pytest.approx(0.4 * 0.693, abs=0.03)
