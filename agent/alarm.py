"""A control chart on the model's one-step errors: is the plant still the one that it was in healthy episodes?

One large error means little, since a new setpoint is one. A fault shows as errors that lean to one side, or are too
large, for many steps; or as a reading that stops moving. So each sign is bounded, and then averaged over time.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadydream.errors import UsageError
from steadydream.logs.episodes import Logs
from steadydream.world.model import WorldModel
from steadydream.world.rssm import Observed

MOST_ERROR, MOST_CHANGE = 4.0, 2.0  # in the model's standard deviations; in typical changes
RATES = (0.2, 0.05)  # of the moving averages, for sudden faults and for slight ones
LEAST_SPREAD = 0.03  # of an average, as a sign may never show in healthy episodes
MARGIN, LEAST_LIMIT = 2.0, 5.0  # in spreads: beyond an average's healthy extreme, and from its mean
LEAST_DECISIONS = 100
MAX_BATCH_ROWS = 32_768  # padding included, unless one episode is longer


class Chart(NamedTuple):
    usual: Tensor  # [signs], the healthy mean of each
    limits: Tensor  # [rates, signs], on how far their moving averages may depart from that

    def level(self, averages: Tensor) -> float:
        """Above 1, the alarm sounds."""
        return float((averages / self.limits).abs().max())


def signs(world: WorldModel, observed: Observed) -> Tensor:
    """[..., signs]. For each continuous entry: its error, the size of that, its part along the expected change,
    and whether the entry stood still.

    For the choices, and for learned latents: their surprise.
    """
    stochastic, prior = world.rssm.stochastic, world.rssm.prior_of(observed)
    found = [each.clamp_min(0).log1p().unsqueeze(-1) for each in stochastic.kls(observed.posterior, prior)]
    if continuous := stochastic.continuous:
        value = observed.posterior[..., : continuous.size]
        error = continuous.standard_error(value, prior[0]).clamp(-MOST_ERROR, MOST_ERROR)
        expected = ((prior[0].mean - prior[0].previous) / continuous.typical_change).clamp(-MOST_CHANGE, MOST_CHANGE)
        found[:1] = [error, error.abs(), error * expected, (value == prior[0].previous).float()]
    return torch.cat(found, -1)


def is_telling(world: WorldModel, observed: Observed) -> Tensor:
    """[...]. A linear plant takes over from the networks only once the episode has filled the history."""
    if not (plant := world.rssm.plant):
        return torch.ones_like(observed.alpha, dtype=torch.bool)
    return world.rssm.history.is_full(observed.previous_history) | ~plant.gives_dynamics


def fold_in(averages: Tensor, deviation: Tensor) -> Tensor:
    """Moving averages [..., rates, signs] after one more deviation [..., signs] from the usual."""
    return averages.lerp(deviation.unsqueeze(-2), deviation.new_tensor(RATES)[:, None])


@torch.inference_mode()
def calibrate(world: WorldModel, logs: Logs, device: torch.device) -> Chart:
    rows = logs.rows
    episodes = sorted(torch.arange(len(rows.first)).tensor_split(rows.first.nonzero()[1:, 0]), key=len)
    groups = []
    for group in _group_episodes(episodes, 0 if rows.image.numel() else MAX_BATCH_ROWS):
        row_indices = pad_sequence(group, padding_value=-1)
        batch = type(rows)(*(each.to(device) for each in rows.at(row_indices)))
        observed = world.observe(world.rssm.initial(row_indices.shape[1]), batch, sample=False)
        groups.append((signs(world, observed)[1:].cpu(), ((row_indices >= 0) & is_telling(world, observed).cpu())[1:]))
    if (decisions := sum(int(real.sum()) for _, real in groups)) < LEAST_DECISIONS:
        raise UsageError(
            f"the episodes hold {decisions} usable decisions, and an alarm needs at least {LEAST_DECISIONS}"
        )
    usual = torch.cat([found[real] for found, real in groups]).mean(0)
    sizes = [
        (_moving_averages((found - usual) * real[..., None]) * real[..., None, None]).abs() for found, real in groups
    ]
    spread = (sum(each.square().sum((0, 1)) for each in sizes) / torch.tensor(decisions)).sqrt().clamp_min(LEAST_SPREAD)
    extremes = torch.cat([each.amax(0) for each in sizes]).topk(min(2, len(episodes)), 0).values
    limits = (extremes + MARGIN * spread).maximum(LEAST_LIMIT * spread)
    # If a healthy episode would have passed the limits that the others set, the next one may pass these by as much.
    return Chart(usual, limits[0] * (extremes[0] / limits[-1]).max().clamp_min(1))


def _group_episodes(episodes: list[Tensor], max_rows: int) -> list[list[Tensor]]:
    """Split `episodes`, which are sorted by length, into groups of at most `max_rows` rows after padding."""
    groups: list[list[Tensor]] = []
    for episode in episodes:
        if not groups or (len(groups[-1]) + 1) * len(episode) > max_rows:
            groups.append([])
        groups[-1].append(episode)
    return groups


def _moving_averages(deviations: Tensor) -> Tensor:
    averages = [deviations.new_zeros(())]
    for deviation in deviations:
        averages.append(fold_in(averages[-1], deviation))
    return torch.stack(averages[1:])
