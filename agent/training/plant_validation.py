"""Scoring the linear plant against the networks, on replay rows that neither was fitted to."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadydream.records import Batch
from steadydream.storage.replay import Replay, is_held_out
from steadydream.world.model import WorldModel

SEQUENCE_LENGTH = 12  # rows that are filtered, of which the last few are held out
STANDARD_ERRORS = 2  # above this, a mean difference in scores is significant
ERROR_TOLERANCE = 0.05  # relative. Neither model can predict a setpoint, yet their errors on it differ consistently.


class Scores(NamedTuple):
    """One-step prediction errors in the env's units. Lower is better."""

    squared_error: Tensor  # [T, B, V]
    negative_log_likelihood: Tensor  # [T, B, V], up to a constant
    reward_error: Tensor  # [T, B], absolute


def validate_plant(world: WorldModel, averaged: WorldModel, replay: Replay, start: int) -> tuple[Tensor, Tensor]:
    """Whether the plant's dynamics, and its reward, match the `averaged` networks on held-out rows from time `start`.

    Each entry that the action drives needs at least the same likelihood, which also tests the noise. No entry may have
    a significantly higher squared error. The likelihood of other entries, such as a setpoint, is not compared: it
    depends on whether a held-out row happens to contain a jump.
    """
    plant, continuous, disabled_plant = world.rssm.plant, world.rssm.stochastic.continuous, averaged.rssm.plant
    assert plant
    assert continuous
    assert disabled_plant
    disabled_plant.gives_dynamics.fill_(False)  # each use of the averaged model copies these flags again
    disabled_plant.gives_reward.fill_(False)
    batch = _read_held_out_sequences(replay, start)
    if not batch.weight.numel():
        return plant.gives_dynamics.new_zeros(()), plant.gives_reward.new_zeros(())
    rows, s = batch.rows.at(slice(1, None)), world.encode(world.encoder.scale(batch.rows))
    is_in_range = continuous.is_in_reach(s)
    valid = batch.held_out & ~rows.first & is_in_range[1:] & is_in_range[:-1]
    (linear, has_full_history), (network, _) = _compute_scores(world, batch), _compute_scores(averaged, batch)
    network = network._replace(squared_error=(1 + ERROR_TOLERANCE) * network.squared_error)
    squared, likelihood, reward = (first - second for first, second in zip(linear, network, strict=True))
    squared, likelihood = squared[valid & has_full_history], likelihood[valid & has_full_history]
    is_worse = _is_significant(squared) | (likelihood.sum(0) > 0) & plant.get_driven_entries()
    return ~is_worse.any() & (len(squared) > 0), reward[valid & ~rows.terminal].mean() <= 0


def _is_significant(differences: Tensor) -> Tensor:
    """Whether each column of paired `differences` [N, V] has a significantly positive mean."""
    mean = differences.mean(0)
    return mean * len(differences) > STANDARD_ERRORS * (differences - mean).norm(dim=0)


def _read_held_out_sequences(replay: Replay, start: int) -> Batch:
    """One sequence of each env for each run of held-out rows, ending with that run."""
    times, slots = torch.arange(start, replay.end, device=replay.states.device), replay.slots(start, replay.end)
    ends = (is_held_out(times) & ~is_held_out(times + 1) & (times >= start + SEQUENCE_LENGTH)).nonzero()[:, 0]
    indices = ends + torch.arange(-SEQUENCE_LENGTH, 1, device=ends.device)[:, None]
    slots = slots[indices].flatten(1)
    return replay.read_batch(times[indices].repeat_interleave(replay.envs, 1), slots, torch.ones_like(slots[0]))


def _compute_scores(world: WorldModel, batch: Batch) -> tuple[Scores, Tensor]:
    """Also returns where the history is full, [T, B]. Elsewhere the networks predict in any case."""
    rssm, rows, scale = world.rssm, batch.rows.at(slice(1, None)), world.encoder.standardizer.scale.double()
    assert rssm.stochastic.continuous
    observed = world.observe_from(batch.memory, batch.rows, world.encoder.scale(batch.rows))
    prior = rssm.prior_of(observed)[0]
    error, std = (prior.mean - observed.state.s) * scale, rssm.stochastic.continuous.compute_std(prior) * scale
    reward = world.outcome(observed.state.features(), rows.action)[0] * world.reward_scale.typical()
    scores = Scores(error.square(), 0.5 * (error / std).square() + std.log(), (reward - rows.reward).abs())
    return scores, rssm.history.is_full(observed.previous_history)
