import copy
import os

import pytest
import torch
from gymnasium.spaces import Box
from helpers import VARIANTS, filled_replay, planned
from toy_envs import Sampler

import steadydream
from steadydream.behavior.agent import Agent
from steadydream.behavior.losses import compute_losses
from steadydream.preflight import acceleration
from steadydream.records import State
from steadydream.training.learner import Learner
from steadydream.training.optimizer import FlatAdam
from steadydream.transition import base


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_weight_is_trained(variant):
    agent, replay = filled_replay(**variant, **{"model.free_nats": 0})
    before = {name: each.clone() for name, each in agent.named_parameters()}
    Learner(agent, replay).update(4)
    assert [name for name, each in agent.named_parameters() if torch.equal(each, before[name])] == []


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_actors_loss_moves_only_the_actor(env):
    agent, replay = filled_replay(env)
    compute_losses(agent, replay.sample(4, 8)).losses["actor"].backward()
    assert {name.split(".")[0] for name, each in agent.named_parameters() if each.grad is not None} == {"actor"}


def updated(env="Pendulum-v1", **settings):
    """The figures of a few updates from one seed, and the weights after them. The gate opens on many steps.

    With Adam: the first eigenvectors of SOAP rest on so few gradients that rounding decides them.
    """
    torch.manual_seed(0)
    agent, replay = filled_replay(
        env, **{"transition.percentile": 50, "replay.batch": 32, "model.optimizer": "adam"} | settings
    )
    learner = Learner(agent, replay)
    learner.update(3)
    return learner.take_metrics(), agent.state_dict()


def assert_agree(first, second):
    assert first[0]["gate/open_imagined"] > 0.1
    assert first[0] == pytest.approx(second[0], rel=1e-3, abs=1e-4)
    torch.testing.assert_close(first[1], second[1], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_skipping_rows_agrees_with_the_fixed_shapes_that_a_graph_needs(env, monkeypatch):
    skipping = updated(env)
    monkeypatch.setattr(base, "SKIPPING_DEVICES", ())
    assert_agree(skipping, updated(env))


@pytest.mark.skipif(not acceleration.can_compile(torch.device("cpu")), reason="needs a C++ compiler")
def test_traced_updates_agree_with_eager_ones(monkeypatch):
    """The compiler's front end meets all of our code. Its back end takes minutes: set COMPILE_FULLY for it."""
    if "COMPILE_FULLY" not in os.environ:
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, dynamic=False, backend="eager"))
    compiled = updated(compile="always")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 4
    assert_agree(compiled, updated(compile="never"))


def test_bfloat16_stays_near_float32():
    low, high = (updated(precision=each)[0] for each in ("bfloat16", "float32"))
    assert low != high
    assert low["loss/dynamics"] == pytest.approx(high["loss/dynamics"], rel=0.02)


def test_compilation_is_for_long_runs_with_a_compiler(monkeypatch):
    def compiles(preset, steps, **settings):
        config = planned("Pendulum-v1", preset, steps=steps, **settings).config
        return acceleration.use_compiler(config, torch.device("cpu"))

    monkeypatch.setattr(acceleration, "can_compile", lambda device: True)
    assert [compiles(None, 8_000), compiles(None, 1_000_000)] == [False, True]
    monkeypatch.setattr(acceleration, "can_compile", lambda device: False)
    assert not compiles(None, 1_000_000)
    with pytest.raises(steadydream.UsageError, match="no compiler"):
        compiles(None, 8_000, compile="always")


def test_flat_adam_steps_as_torchs_adam():
    own = torch.nn.Linear(3, 5)
    reference = copy.deepcopy(own)
    optimizers = FlatAdam(own, 0.1), torch.optim.Adam(reference.parameters(), 0.1, betas=(0.9, 0.99))
    for inputs in torch.randn(4, 6, 3):
        reference.zero_grad()
        for module, optimizer in zip((own, reference), optimizers, strict=True):
            module(inputs).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(own.state_dict(), reference.state_dict())


@pytest.mark.parametrize(("rows", "share"), [(500, 0), (2_100, 0.5), (50_000, 1)])
def test_once_data_is_plenty_weights_on_past_changes_are_penalised_and_those_on_past_actions_are_not(rows, share):
    agent, replay = filled_replay("Pendulum-v1")
    weights = agent.world.rssm.autoregression
    weights.data.fill_(0.5)
    agent.world.encoder.standardizer.count.fill_(rows)
    (gradient,) = torch.autograd.grad(compute_losses(agent, replay.sample(4, 8)).losses["ridge"], weights)
    assert gradient.tolist() == [([share] * 3 + [0]) * 12 + [0] * 7] * 3  # then the fading sum, s and the action


def test_with_the_gate_shut_the_filter_forgets_a_glitch_at_rate_rho():
    agent, replay = filled_replay("Pendulum-v1", core="contractive", **{"transition.rho": 0.8})
    clean = replay.read(replay.slots(0, 40))
    glitched = clean._replace(vector=clean.vector.index_fill(0, torch.tensor(5), 50.0))
    first, second = (agent.world.observe(agent.world.rssm.initial(1), each, False).state for each in (clean, glitched))
    assert torch.equal(first.history[19:, :, :-3], second.history[19:, :, :-3])
    gaps = (first.h - second.h).norm(dim=-1)[6:, 0]
    assert gaps[0] > 0.01
    assert (gaps <= gaps[0] * 0.8 ** torch.arange(len(gaps)) + 1e-6).all()


def test_acting_filters_as_training_does():
    agent, replay = filled_replay(envs=2)
    Learner(agent, replay).update(3)
    rows, state = replay.read(replay.slots(0, 60)), agent.world.rssm.initial(2)
    agent.core.gate.threshold.copy_(agent.world.observe(state, rows).uncertainty.detach().median())
    whole = agent.world.observe(state, rows, sample=False)
    assert rows.first[1:].any()
    assert (whole.alpha < 1).any()
    for time in range(60):
        state, _, observed = agent.act(state, rows.at(time), sample=False)
        assert torch.allclose(state.features(), whole.state.features()[time], atol=1e-5)
        assert torch.allclose(observed.previous_h, whole.previous_h[time], atol=1e-5)


def test_a_reset_clears_the_state():
    agent, replay = filled_replay()
    rows = replay.sample(4, 8).rows
    rows.first.fill_(False)[3] = True
    blank = agent.world.rssm.initial(4)
    first, second = (
        agent.world.observe(start, rows, sample=False).state.memory()
        for start in (blank, State(blank.h + 1, blank.history + 1, blank.s - 1))
    )
    assert not torch.allclose(first[2], second[2])
    assert torch.equal(first[3:], second[3:])


@pytest.mark.parametrize(("preset", "published"), [("size1m", 640_867), ("size12m", 9_738_019)])
def test_gru_presets_have_about_as_many_weights_as_dreamerv3(preset, published):
    plan = planned(lambda: Sampler(Box(-1, 1, (24,)), Box(-1, 1, (6,))), preset, core="gru")
    with torch.device("meta"):
        count = sum(each.numel() for each in Agent(plan.config, plan.spaces).parameters() if each.requires_grad)
    assert count == pytest.approx(published, rel=0.05)


def test_weights_on_the_memory_decay_and_those_on_the_present_do_not():
    agent, _ = filled_replay(time_steps=0, behavior={"memory_decay": 0.6})
    size, actor_weight = agent.world.rssm.memory_size, agent.actor.net.hidden[0].weight.detach().fill_(1)
    projection = agent.critic.online.projection.detach().fill_(1)
    agent.decay_memory_weights(rate_factor=torch.tensor(0.5))
    assert projection.unique().item() == pytest.approx(0.85)
    assert actor_weight[:, :size].unique().item() == pytest.approx(0.99)
    assert (actor_weight[:, size:] == 1).all()


@pytest.mark.parametrize(("updates", "factor"), [(0, 1), (2_700, 10**-0.35), (10**6, 0.25)])
def test_learning_rates_follow_the_update_count_after_a_restore(updates, factor):
    agent, replay = filled_replay(behavior={"actor_lr": 0.01, "critic_lr": 0.1})
    learner = Learner(agent, replay)
    learner.restore({}, agent.state_dict(), updates)
    learner.update(1)
    rates = [learner.optimizers[name].lr.item() for name in ("actor", "critic")]
    assert rates == pytest.approx([0.01 * factor, 0.1 * factor**2])


def test_a_warmup_update_changes_only_the_critic():
    agent, replay = filled_replay("Pendulum-v1")
    learner, before = Learner(agent, replay), copy.deepcopy(agent.state_dict())
    agent.critic.warmup_updates.fill_(5)
    learner.warm_up_critic()
    changed = {name for name, value in agent.state_dict().items() if not torch.equal(value, before[name])}
    assert {name.partition(".")[0] for name in changed} == {"critic"}
    assert "critic.online.weights.1" in changed
    assert agent.critic.warmup_updates == 4
