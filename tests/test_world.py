"""The world model's parts, and its bound."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import filled_replay
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Bernoulli, Categorical
from toy_envs import Sampler

from steadydream.behavior.losses import compute_losses
from steadydream.records import HISTORY_WEIGHT
from steadydream.training.learner import Learner
from steadydream.training.optimizer import FlatAdam
from steadydream.training.soap import FlatSoap
from steadydream.world.entries import Choices, Continuous

MIXED = spaces.Dict(
    a=spaces.Discrete(3), b=spaces.Box(-5, 900, (2,)), c=spaces.MultiBinary(2), d=spaces.Box(0, 1, (1,))
)
WITH_IMAGE = spaces.Dict(MIXED.spaces | {"e": spaces.Box(0, 255, (16, 16), np.uint8)})
KINDS = [
    (MIXED, {}),
    (MIXED, {"transition.form": "spectral", "transition.metric": "learned"}),
    (MIXED, {"core": "contractive", "model.latent": "gaussian"}),
    (MIXED, {"model.latent": "categorical"}),
    (WITH_IMAGE, {}),
]


def on_space(space, **overrides):
    return filled_replay(lambda: Sampler(space, spaces.Box(-1, 1, (2,))), 40, **overrides)


@pytest.mark.parametrize(("space", "overrides"), KINDS)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([0.3, 3.0, 100.0]), sample=st.booleans())
def test_a_thousand_imagined_steps_stay_within_the_stated_bounds_for_any_weights(space, overrides, seed, scale, sample):
    torch.manual_seed(seed)
    agent, replay = on_space(space, **overrides)
    Learner(agent, replay).update(2)
    world, core = agent.world, agent.core
    with torch.no_grad():
        for weight in world.parameters():
            weight.normal_(std=scale)
        start = world.rssm.initial(4)
        features = world.rssm.predict(start, torch.randn(1_000, 4, 2).sign(), sample)
        h, history, s = features.split([part.shape[-1] for part in start], -1)
        bounds, certificate = world.rssm.bounds(), core.certificate(h[0], torch.zeros(4, core.input_size))
        assert (((h @ core.metric()) * h).sum(-1).sqrt() <= certificate["h_bound"]).all()
        assert (history.abs() / HISTORY_WEIGHT <= bounds["history"] * 1.0001).all()
        assert s.abs().max() <= bounds["s"] < 20
        readings = world.encoder.standardizer.invert(world.decode(features[::10])["vector"])[..., [3, 4, 7]]
    real = replay.read(replay.slots(0, 40)).vector[:, 0, [3, 4, 7]]
    least, most = real.amin(0), real.amax(0)
    assert ((readings - (least + most) / 2).abs() <= 2.501 * (most - least)).all()


@pytest.mark.parametrize(("limits", "reach"), [((-9, 9), (-2, 3)), ((0, 1.5), (0, 1.5)), ((0.5, 1), (-2, 1))])
def test_imagination_has_room_beyond_the_data_as_far_as_true_limits_allow_and_a_glitch_adds_none(limits, reach):
    agent, replay = on_space(spaces.Box(0, 1, (1,)))
    agent.world.encoder.limits[:] = torch.tensor(limits)[:, None]
    standardizer, history = agent.world.encoder.standardizer, torch.rand(300, 1)
    history[100] = 1e9
    standardizer.update(history)
    standardizer.refit(history)
    Learner(agent, replay).update(1)
    for push, expected in zip((-1e3, 1e3), reach, strict=True):
        agent.world.rssm.prior_net.output.bias.data[0] = push
        features = agent.world.rssm.predict(agent.world.rssm.initial(1), torch.zeros(3, 1, 2))
        assert standardizer.invert(agent.world.decode(features)["vector"])[-1].item() == pytest.approx(
            expected, abs=0.1
        )


def test_a_typed_state_is_the_observation_and_a_reset_is_no_change():
    agent, replay = on_space(MIXED)
    rows, world = replay.read(replay.slots(0, 40)), agent.world
    rows.first[20] = True
    Learner(agent, replay).update(1)
    state = world.observe(world.rssm.initial(1), rows).state
    decoded = world.encoder.standardizer.invert(world.decode(state.features())["vector"])
    assert torch.allclose(decoded, rows.vector, atol=1e-3)
    assert not state.history[[0, 20]].any()
    records = state.history[25, 0, :-8].view(-1, 10)  # 3 changes, 5 entries of choices, and 2 of the action
    changes = (state.s[21:26] - state.s[20:25])[:, 0, :3] / world.rssm.stochastic.continuous.typical_change
    assert torch.allclose(records[:5], torch.cat([changes, state.s[20:25, 0, 3:], rows.action[21:26, 0]], -1).flip(0))
    assert not records[5:].any()


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.integers(0, 2**31))
def test_choices_of_any_sizes_are_drawn_and_scored_as_torchs_distributions(sizes, seed):
    torch.manual_seed(seed)
    bits, sizes = [size == 0 for size in sizes], [max(1, size) for size in sizes]
    choices = Choices(sizes, bits)
    logits, totals = choices.prior(None, torch.randn(choices.size).expand(4_000, -1))
    draws, log_prob = choices.imagine((logits, totals), sample=True), 0
    for own, drawn, is_bit in zip(logits.split(sizes, -1), draws.split(sizes, -1), bits, strict=True):
        law = Bernoulli(logits=own) if is_bit else Categorical(logits=own)
        assert is_bit or (drawn.sum(-1) == 1).all()
        assert torch.allclose(drawn.mean(0), law.probs[0], atol=0.04)
        log_prob += law.log_prob(drawn)[:, 0] if is_bit else law.log_prob(drawn.argmax(-1))
    assert torch.allclose(choices.kl(draws, (logits, totals)), -log_prob, atol=1e-4)


def test_the_likeliest_of_equal_choices_is_one_of_them():
    choices = Choices([3, 2], [False, False])
    assert choices.imagine(choices.prior(None, torch.zeros(1, 5)), sample=False).tolist() == [[0, 0, 1, 0, 1]]


def test_the_loss_on_continuous_entries_is_least_at_their_true_mean_and_spread():
    part, values = Continuous(2), torch.tensor([1.0, -2.0]) + torch.tensor([0.02, 0.7]) * torch.randn(5_000, 2)
    output = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.Adam([output], 0.1, betas=(0.8, 0.9))
    for update in range(400):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.985**update
        optimizer.zero_grad()
        part.loss(values, part.prior(torch.zeros(5_000, 2), output.expand(5_000, 4))).mean().backward()
        optimizer.step()
    draws = part.imagine(part.prior(torch.zeros(20_000, 2), output.detach().expand(20_000, 4)), sample=True)
    assert draws.mean(0).tolist() == pytest.approx([1, -2], abs=0.04)
    assert draws.std(0).tolist() == pytest.approx([0.02, 0.7], rel=0.06)


def test_soap_solves_a_badly_conditioned_regression_that_adam_is_slow_on():
    truth = torch.tensor([[1.0, -1, 0, 0, 1, -1], [0, 1, -1, 1, -1, 0]])
    gaps = []
    for make in (lambda net: FlatAdam(net, 0.01), lambda net: FlatSoap(net, 0.01, net.parameters())):
        net = torch.nn.Linear(6, 2, bias=False)
        optimizer = make(net)
        for update in range(400):
            inputs = torch.randn(32, 1) + 0.02 * torch.randn(32, 6)
            (net(inputs) - inputs @ truth.T).square().mean().backward()
            optimizer.step()
            if update % 16 == 0:
                optimizer.refresh()
        gaps.append((net.weight - truth).norm().item())
    assert gaps[1] < 0.1 < 1 < gaps[0]


def test_an_entry_of_whole_numbers_stays_whole_in_imagination():
    observation = spaces.Tuple([spaces.Box(0, 5, (1,), np.int64), spaces.Box(0, 5, (1,))])
    agent, replay = filled_replay(lambda: Sampler(observation, spaces.Discrete(2)))
    world = agent.world
    world.bound_entries()
    start = world.observe(world.rssm.initial(1), replay.read(replay.slots(0, 80))).state.at((slice(None), 0))
    values = world.encoder.standardizer.invert(world.decode(agent.imagine(start, 5).features)["vector"])
    misses = (values - values.round()).abs().flatten(0, 1).amax(0)
    assert misses[0] < 1e-3 < 0.3 < misses[1]
    assert values[1:, :, 0].ne(values[:-1, :, 0]).any()


def test_constant_entries_do_not_drown_the_others():
    part, output = Continuous(2), torch.tensor([[1e-3, 1, -20, 0]], requires_grad=True)
    (gradient,) = torch.autograd.grad(part.loss(torch.zeros(1, 2), part.prior(torch.zeros(1, 2), output)).sum(), output)
    assert 0 < gradient[0, 0] < 0.2 * gradient[0, 1]


def test_dreams_pay_no_more_than_the_rewards_seen_whatever_the_heads_say():
    agent, replay = filled_replay("CartPole-v1")
    agent.world.reward_head.output.output.bias.data.fill_(9)
    assert compute_losses(agent, replay.sample(4, 8)).metrics["behavior/imagined_reward"].item() == pytest.approx(1)
