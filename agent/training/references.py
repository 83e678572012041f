"""When the linear copies of the controller and of the plant are fitted, and to what."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadydream.behavior.agent import Agent
from steadydream.modes import default_modes
from steadydream.records import Rows, State
from steadydream.storage.replay import Replay, is_held_out
from steadydream.training.learner import Learner
from steadydream.training.plant_validation import validate_plant
from steadydream.world.history import MOST_CHANGE

FITTED_ROWS = 20_000  # the latest
ROOM = 1.2  # for changes beyond the largest seen


class Transitions(NamedTuple):
    """[N, ...], with no reset and no glitch among them."""

    before: State
    after: State
    rows: Rows  # of the arrival


@default_modes()
@torch.no_grad()
def settle_units(agent: Agent, replay: Replay) -> None:
    """Linear laws need units that stay, and a history that clips no change, not even a setpoint's jump."""
    if agent.actor.reference and (continuous := agent.world.rssm.stochastic.continuous):
        agent.world.encoder.standardizer.settle(True)
        before, after, _ = _transitions(agent, replay)
        if len(before.s):
            largest = (after.s - before.s)[:, : continuous.size].abs().amax(0)
            continuous.typical_change.clamp_(min=ROOM * largest / MOST_CHANGE)


@default_modes()
@torch.no_grad()
def fit_controller(agent: Agent, replay: Replay) -> None:
    if reference := agent.actor.reference:
        before, _, rows = _transitions(agent, replay)
        reference.fit(before.features(), rows.action[:, : agent.actor.continuous])


@default_modes()
@torch.no_grad()
def fit_plant(learner: Learner) -> None:
    """Fit the linear plant, and enable the laws that predict held-out rows at least as well as the networks.

    Under a reference controller, each law is enabled separately. Otherwise both must qualify, with no termination seen.
    """
    agent, replay = learner.agent, learner.replay
    world, reference = agent.world, agent.actor.reference
    plant, continuous = world.rssm.plant, world.rssm.stochastic.continuous
    if not (plant and continuous):
        return
    before, after, rows = _transitions(agent, replay, include_held_out=False)
    changes = (after.s - before.s) / continuous.typical_change
    plant.fit_dynamics(before.history, torch.cat([before.s, rows.action], -1), changes)
    plant.fit_reward(after.features()[~rows.terminal], rows.reward[~rows.terminal])
    has_reference = bool(reference and reference.weight.any())

    def require_both_laws() -> None:
        if not has_reference:
            plant.gives_dynamics.logical_and_(plant.gives_reward & ~world.has_ended)
            plant.gives_reward.copy_(plant.gives_dynamics)

    require_both_laws()
    if plant.is_candidate.copy_(plant.gives_dynamics | plant.gives_reward):
        start = _get_first_fitted_time(replay)
        dynamics_qualify, reward_qualifies = validate_plant(world, learner.averaged().world, replay, start)
        plant.gives_dynamics.logical_and_(dynamics_qualify)
        plant.gives_reward.logical_and_(reward_qualifies)
        require_both_laws()
    if not has_reference:
        world.encoder.standardizer.settle(bool(plant.gives_dynamics))
    if plant.gives_dynamics | plant.gives_reward:
        learner.synchronize_units()


def _get_first_fitted_time(replay: Replay) -> int:
    return max(replay.start, replay.end - min(FITTED_ROWS // replay.envs, replay.chunk))


def _transitions(agent: Agent, replay: Replay, include_held_out: bool = True) -> Transitions:
    world, continuous = agent.world, agent.world.rssm.stochastic.continuous
    start = _get_first_fitted_time(replay)
    slots = replay.slots(start, replay.end)
    rows = replay.read(slots)
    s = world.rssm.stochastic.mean(world.encode(world.encoder.scale(rows)))
    h, history = replay.states[slots].float().tensor_split([agent.core.state_size], -1)
    states = State(h, history, s)
    real: Tensor = ~rows.first[1:]
    if not include_held_out:
        real &= ~is_held_out(torch.arange(start + 1, replay.end, device=real.device))[:, None]
    if continuous:
        real &= continuous.is_in_reach(s[1:]) & continuous.is_in_reach(s[:-1])
    before, after = (State(*(part[times][real] for part in states)) for times in (slice(-1), slice(1, None)))
    return Transitions(before, after, rows.at(slice(1, None)).at(real))
