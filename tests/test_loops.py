"""Logs of a control loop: the linear copies of its controller and its plant, caution, and the alarm."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import plants
import pytest
import torch
from helpers import filled_replay, quick_train, record
from hypothesis import given
from hypothesis import strategies as st
from stored_envs import Level

import steadydream
from steadydream import UsageError, alarm
from steadydream.behavior.losses import compute_losses
from steadydream.records import State
from steadydream.training import trainer
from steadydream.training.learner import Learner
from steadydream.training.references import fit_plant

ZONE = "plants:Zone-v0"
PID = plants.CONTROLLERS[ZONE]
ONLY_FITS = {"offline_updates": 1, "eval.episodes": 0, "log.media": False, "progress": False}


@pytest.fixture(scope="module")
def zone_run(tmp_path_factory):
    data = plants.record(ZONE, PID, range(10))
    return steadydream.train(ZONE, data=data, logdir=tmp_path_factory.mktemp("zone"), **ONLY_FITS).logdir


def replayed(policy, episode):
    policy.reset()
    for step, observation in enumerate(episode["observations"][:-1]):
        yield policy.act(observation, applied=episode["actions"][step - 1] if step else None)


def test_the_policy_starts_as_the_logged_controller(zone_run):
    (episode,) = plants.record(ZONE, PID, [50])
    actions = np.array(list(replayed(steadydream.load(zone_run), episode)))
    assert np.abs(actions - episode["actions"]).mean() < 0.03
    assert episode["actions"].std() > 0.5


def test_the_model_knows_what_an_action_does_that_the_controller_never_took(zone_run):
    policy, (episode,) = steadydream.load(zone_run), plants.record(ZONE, PID, [50])
    *_, action = replayed(policy, episode)
    warm, cool = (policy.imagine([action + change] * 12).observations[0, -1] for change in (0.5, -0.5))
    true_rise = sum(1 / 7.2 * (1 - 0.6 / 7.2) ** age for age in range(12 - plants.Zone.delay))
    assert warm[0] - cool[0] == pytest.approx(true_rise, rel=0.2)
    assert warm[1] == pytest.approx(cool[1])  # the setpoint


class Damper:
    def reset(self):
        pass

    def act(self, observation):
        return np.clip(0.2 * observation[2:] - 0.3 * observation[1:2], -2, 2)


def test_only_what_is_linear_is_copied():
    def copied(name, data):
        steadydream.train("Pendulum-v1", data=data, logdir=name, **ONLY_FITS)
        agent = steadydream.load(name)._agent
        return bool(agent.actor.reference.authority < 1), bool(agent.world.rssm.plant.gives_dynamics)

    assert copied("random", record(gym.make("Pendulum-v1"), 4)) == (False, False)
    assert copied("linear", plants.record("Pendulum-v1", Damper(), range(4))) == (True, False)


def test_the_alarm_sounds_for_faults_and_not_for_setpoints(zone_run):
    policy = steadydream.load(zone_run)
    with pytest.raises(UsageError, match="not calibrated"):
        _ = policy.alarm
    with pytest.raises(ValueError, match="at least 100"):
        policy.calibrate_alarm(record(gym.make(ZONE), 1, 50))
    policy.calibrate_alarm(plants.record(ZONE, PID, range(20, 30)))

    def alarms(**faults):
        return [policy.alarm for _ in replayed(policy, *plants.record(ZONE, PID, [50], **faults))]

    stuck = alarms(stuck_from=100)
    assert 100 < stuck.index(True) < 110
    assert any(alarms(delay=8))
    assert any(alarms(gain=0.5))
    assert not any(alarms())


@pytest.mark.parametrize(("core", "steers"), [("gated", True), ("gated-shuffled", False), ("gru", False)])
def test_caution_steers_the_actor_only_through_a_true_gate(core, steers):
    gradients = []
    for caution in (1, 10_000):
        torch.manual_seed(0)
        agent, replay = filled_replay("Pendulum-v1", core=core, behavior={"caution": caution, "entropy": 0})
        if agent.core.has_ensemble:
            agent.core.gate.threshold.fill_(0.1)
        compute_losses(agent, replay.sample(4, 4)).losses["actor"].backward()
        gradients.append(agent.actor.net.output.weight.grad.norm())
    assert bool(gradients[1] > 2 * gradients[0]) == steers


def test_imitation_teaches_a_discrete_teachers_choices():
    class Leaning(Damper):
        def act(self, observation):
            return int(observation[2] + 0.3 * observation[3] > 0)

    sizes = {"model.units": 32, "horizon": 1, "behavior.actor_lr": 1e-2, "replay.batch": 16}
    quick_train(teacher=Leaning(), prefill=200, steps=200, offline_updates=60, **sizes, eval={"episodes": 0})
    assert steadydream.evaluate("run", episodes=3).lengths == [100] * 3  # where they are cut off


@pytest.mark.parametrize(("env", "is_loop"), [("stored_envs:Level-v0", True), ("Pendulum-v1", False)])
def test_an_ordinary_run_takes_the_linear_plant_only_on_a_linear_loop(env, is_loop, monkeypatch):
    monkeypatch.setattr(trainer, "FIRST_FIT", 250)
    quick_train(env, steps=300, behavior={"exploration": 0}, eval={"episodes": 0})
    policy = steadydream.load("run")
    assert bool(policy._agent.world.rssm.plant.gives_dynamics) == is_loop
    if is_loop:
        for _ in range(13):
            policy.act([1.0], applied=[1 / 3])
        future = policy.imagine([[-1.0]])
        assert future.observations.item() == pytest.approx(0.6, abs=0.1)
        assert future.rewards.item() == pytest.approx(-(future.observations.item() ** 2), abs=0.02)


def make_pointed_cost():
    return gym.wrappers.TransformReward(gym.make("stored_envs:Level-v0"), lambda reward: -(abs(reward) ** 0.65))


class DeadBand(Level):
    def step(self, action):
        self.level = (
            0.8 * self.level + np.sign(action[0]) * max(abs(action[0]) - 0.6, 0) + self.np_random.normal(0, 0.01)
        )
        return np.float32([self.level]), -(self.level**2), False, False, {}


@pytest.mark.parametrize("make_env", [make_pointed_cost, DeadBand])
def test_a_linear_plant_that_roughly_fits_gives_way_to_better_networks(make_env):
    sizes = {"model": {"units": 32, "state": 16, "lr": 1e-2}, "horizon": 1, "replay.batch": 16}
    agent, replay = filled_replay(make_env, 500, steps=500, **sizes)
    learner, plant = Learner(agent, replay), agent.world.rssm.plant
    learner.update(1)
    replay.recompute_states(agent.world)
    fit_plant(learner)
    assert plant.gives_reward & plant.gives_dynamics
    learner.update(300)
    fit_plant(learner)
    assert not plant.gives_reward | plant.gives_dynamics


def test_the_networks_do_not_train_on_the_rows_that_score_a_candidate_plant():
    def get_model_losses(batch):
        torch.manual_seed(0)
        losses = agent.world.losses(batch)[1]
        return [losses["dynamics"].item(), losses["reward"].item()]

    agent, replay = filled_replay("stored_envs:Level-v0")
    Learner(agent, replay).update(1)
    batch = replay.sample(4, 4)
    batch.held_out[-1] = True
    changed = batch._replace(rows=type(batch.rows)(*(each.clone() for each in batch.rows)))
    changed.rows.vector[-1] *= 0.5
    changed.rows.reward[-1] *= 0.5
    assert get_model_losses(changed) == get_model_losses(batch)
    agent.world.rssm.plant.is_candidate.fill_(False)
    assert np.not_equal(get_model_losses(changed), get_model_losses(batch)).all()


def test_the_actors_rollouts_carry_the_envs_noise():
    policy = steadydream.load(Path(__file__).parent / "formats" / "9" / "trained-logs")
    agent = policy._agent
    for _ in range(13):
        policy.act([0.15], applied=[0.05])
    state = State(*(torch.from_numpy(part).expand(2_000, -1) for part in policy._memory[:3]))
    rollout = agent.imagine(state, 1)
    levels = agent.world.encoder.standardizer.invert(rollout.features[1, :, -1:])
    assert (levels - 0.3 * 2 * rollout.actions.action[0]).std().item() == pytest.approx(0.1, rel=0.15)


def test_the_saved_policy_has_the_units_that_its_plant_was_fitted_in():
    agent, replay = filled_replay("stored_envs:Level-v0", 400, steps=400, behavior={"exploration": 0})
    learner = Learner(agent, replay)
    learner.update(1)
    learner.averaged().world.encoder.standardizer.scale.mul_(0.85)  # as after a run of unusually large observations
    replay.recompute_states(agent.world)
    fit_plant(learner)
    policy = steadydream.Policy(learner.averaged())
    for _ in range(13):
        policy.act([0.3], applied=[0.1])
    levels = policy.imagine([[2.0]], samples=2_000, seed=0).observations
    assert (levels.mean(), levels.std()) == pytest.approx((0.87, 0.1), rel=0.1)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30))
def test_alarm_batches_hold_each_episode_once_within_the_row_limit(lengths):
    groups = alarm._group_episodes([torch.zeros(each) for each in sorted(lengths)], max_rows=40)
    assert [len(episode) for group in groups for episode in group] == sorted(lengths)
    assert all(len(group) == 1 or len(group) * len(group[-1]) <= 40 for group in groups)
