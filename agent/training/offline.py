"""Logged episodes become the start of the replay, as if the run had collected them."""

import torch

from steadydream.behavior.agent import Agent
from steadydream.logs.episodes import Logs
from steadydream.modes import default_modes
from steadydream.records import Rows
from steadydream.storage.replay import Replay
from steadydream.training.collector import refit_scales
from steadydream.training.learner import Learner
from steadydream.training.references import fit_controller, fit_plant, settle_units


def take_logs(agent: Agent, replay: Replay, logs: Logs, time_limit: int | None) -> None:
    for chunk in zip(*(column.split(replay.chunk) for column in logs.rows), strict=True):
        agent.world.update_scales(Rows(*(column.to(agent.device) for column in chunk)))
    replay.restore(_deal(logs.rows, replay.envs), 0)
    for length, truncated in zip(logs.lengths, logs.truncated, strict=True):
        if length == (time_limit or logs.time_limit):  # where else a log was cut says nothing of the task
            agent.discount.observe_episode(length / agent.config.action_repeat, truncated, declared=True)


def prepare_offline(learner: Learner, inherited: bool) -> None:
    """Settle the model's units, on which the cached states and the linear fits then rest."""
    agent, replay = learner.agent, learner.replay
    if not inherited:
        refit_scales(agent, replay)
        learner.prepare()
        agent.world.bound_entries()
        settle_units(agent, replay)
    with default_modes():
        replay.recompute_states(agent.world)
    if not inherited:
        fit_controller(agent, replay)
    fit_plant(learner)


def _deal(rows: Rows, streams: int) -> Rows:
    """[N] rows as [T, streams]. Each stream starts like an episode, and the last is filled up with the first rows."""
    if streams == 1:
        return rows.at((slice(None), None))
    count = len(rows.first)
    dealt = rows.at((torch.arange(count + -count % streams) % count).view(streams, -1).T)
    dealt.action[0], dealt.reward[0], dealt.first[0], dealt.terminal[0] = 0, 0, True, False
    return dealt
