"""What each part of the update is for, against worked numbers."""

from types import SimpleNamespace

import pytest
import torch
from helpers import filled_replay, planned, quick_train
from hypothesis import given
from hypothesis import strategies as st

from steadydream.behavior.losses import compute_losses
from steadydream.monitoring.logger import read_metrics
from steadydream.training.learner import Learner
from steadydream.training.schedule import replay_ratio
from steadydream.world.heads import TraceHead


def trained(updates=3, env="Pendulum-v1", **settings):
    torch.manual_seed(0)
    agent, replay = filled_replay(env, **settings)
    learner = Learner(agent, replay)
    learner.update(updates)
    return agent, replay, learner


def test_the_memory_loss_asks_for_a_fading_sum_of_earlier_observations_of_the_episode():
    head, share = TraceHead(1, 1, SimpleNamespace(decay=0.93, gain=(1 - 0.93**2) ** 0.5)), (1 - 0.93**2) ** 0.5
    torch.nn.init.ones_(head.readout.output.weight)
    vector, first = torch.tensor([1.0, 2, 4, 8, 16]).view(5, 1, 1), torch.tensor([0, 0, 0, 1, 0]).bool().view(5, 1)
    trace = torch.tensor([5, 0.93 * 5 + share, 0.93 * (0.93 * 5 + share) + 2 * share, 0, 8 * share]).view(5, 1, 1)
    assert head.loss(trace, vector, first).item() == pytest.approx(0, abs=1e-9)
    wrong = trace + torch.tensor([0, 0, 0, 0, 3]).view(5, 1, 1)
    assert head.loss(wrong, vector, first).item() == pytest.approx(9 / 5)


def test_losses_come_back_unweighted_and_are_logged_with_their_weights():
    weights = {"vector": 7, "reward": 5, "memory": 0.5, "representation": 3, "penalty": 11}
    agent, replay = filled_replay(
        model={"latent": "gaussian", "reconstruction": 7, "reward": 5, "memory": 0.5, "representation": 3},
        transition={"form": "spectral", "penalty": 11},
    )
    agent.core.branch.skip.data *= 3
    torch.manual_seed(1)
    raw = compute_losses(agent, replay.sample(4, 8, agent.config.replay.focus, agent.config.replay.recency)).losses
    agent.discrete_objective.temperature.fill_(0.01)
    learner = Learner(agent, replay)
    torch.manual_seed(1)
    learner.update(1)
    logged = learner.take_metrics()
    assert all(raw[name] > 0 for name in weights)
    for name, loss in raw.items():
        assert logged[f"loss/{name}"] == pytest.approx(weights.get(name, 1) * loss.item()), name


def test_a_module_with_no_optimiser_is_refused():
    agent, replay = filled_replay()
    agent.planner = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match=r"planner\.weight belongs to no optimiser"):
        Learner(agent, replay)


@given(st.integers(1, 10**6))
def test_the_replay_ratio_falls_from_its_peak(steps):
    config = planned("Pendulum-v1", prefill=100, ramp=8_000, ramp_peak=0.4, steps_per_update=10).config
    assert [replay_ratio(config, each) for each in (100, 101, 2_000, 4_000, 8_000)] == [0, 0.4, 0.4, 0.2, 0.1]
    assert 0.1 <= replay_ratio(config, 101 + steps) <= replay_ratio(config, 100 + steps)


@pytest.mark.parametrize("options", [{}, {"envs": 2}, {"action_repeat": 2}])
def test_a_run_makes_the_updates_of_its_schedule(options):
    run = quick_train("Pendulum-v1", steps=600, prefill=100, ramp=800, ramp_peak=0.1, steps_per_update=40, **options)
    made = {each["step"]: each["progress/updates"] for each in read_metrics(run.logdir) if "progress/updates" in each}
    assert [made[step] for step in (100, 200, 400, 600)] == pytest.approx([0, 10, 23.9, 32], abs=1)


@pytest.mark.parametrize("rate", [0.01, 0.8])
def test_the_evaluated_weights_are_a_moving_average_that_starts_fast(rate):
    agent, _, learner = trained(0, average_rate=rate)
    expected = {name: each.clone() for name, each in agent.state_dict().items()}
    averaged = {name for name, _ in agent.named_parameters() if not name.startswith("critic.")}
    for update in range(1, 7):
        learner.update(1)
        for name, latest in agent.state_dict().items():
            expected[name] = expected[name].lerp(latest, max(rate, 10 / (10 + update))) if name in averaged else latest
    found = learner.averaged().state_dict()
    del expected["world.rssm.core.gate.threshold"], found["world.rssm.core.gate.threshold"]  # it follows the weights
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found["actor.net.output.weight"], agent.actor.net.output.weight)
