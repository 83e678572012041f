"""The parts of the stochastic state that are the observation's own entries. Their posterior is what was observed."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.maths import fast_tanh, straight_through

LEAST_STD, MOST_STD = 1e-3, 1e3  # in typical changes
LEAST_CHANGE, USUAL_SHARE = 0.02, 0.98
SPREAD_WEIGHT = 0.1  # of the loss that trains the spread, against that of the mean
ROW_FLOOR, ENTRY_FLOOR = 0.003, 0.3  # of the mean variance of all entries
MOST_LOGIT = 15.0


class Normal(NamedTuple):
    mean: Tensor
    spread: Tensor  # raw
    previous: Tensor


class Observable(nn.Module):
    size: int

    @property
    def posterior_size(self) -> int:
        return self.size

    def mean(self, posterior: Tensor) -> Tensor:
        return posterior

    def observe(self, posterior: Tensor, sample: bool) -> Tensor:
        return posterior


class Continuous(Observable):
    """Standardised entries. The prior gives the change of each, and its spread, in units of its typical change."""

    typical_change: Tensor
    low: Tensor  # an imagined entry stays between these
    high: Tensor
    unit: Tensor  # of an entry that holds whole numbers, and so changes by them; 0 for the others

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.prior_size = size, 2 * size
        self.register_buffer("typical_change", torch.ones(size))
        self.register_buffer("low", torch.full([size], -10.0))
        self.register_buffer("high", torch.full([size], 10.0))
        self.register_buffer("unit", torch.zeros(size))

    def fit_changes(self, changes: Tensor) -> None:
        """From examples [N, size], of which the largest may be glitches.

        An entry that rarely changes is judged on all its changes, and one that never did may yet change by anything.
        """
        sizes = changes.abs()
        usual = sizes.minimum(sizes.quantile(USUAL_SHARE, 0, interpolation="lower"))
        usual = torch.where(usual.any(0), usual, sizes)
        self.typical_change.copy_(torch.where(usual.any(0), usual.square().mean(0).sqrt().clamp_min(LEAST_CHANGE), 1))

    def follow_changes(self, entries: slice, changes: Tensor, rate: float) -> None:
        """Move the typical change of some entries towards that of examples [T, B, entries]."""
        self.typical_change[entries].lerp_(changes.square().mean((0, 1)).sqrt().clamp_min(LEAST_CHANGE), rate)

    def prior(self, previous: Tensor, output: Tensor) -> Normal:
        change, spread = output.chunk(2, -1)
        return Normal(torch.addcmul(previous, change, self.typical_change), spread, previous.detach())

    def imagine(self, prior: Normal, sample: bool) -> Tensor:
        """An entry that started out of bounds goes no further out, but is not pulled in."""
        value, spread, previous = prior
        if sample:
            value = torch.addcmul(value, _std(spread), torch.randn_like(value) * self.typical_change)
        change = value.detach() - previous
        rounding = (change / self.unit).round() * self.unit - change  # or a flag would drift from off to on
        value = value + rounding.nan_to_num(0, 0, 0)
        return value.clamp(self.low.minimum(previous), self.high.maximum(previous))

    def kl(self, posterior: Tensor, prior: Normal) -> Tensor:
        """The information in an observation that is read to a resolution of `LEAST_STD`."""
        return (0.5 * self.standard_error(posterior, prior).square() + (_std(prior.spread) / LEAST_STD).log()).sum(-1)

    def compute_std(self, prior: Normal) -> Tensor:
        return _std(prior.spread) * self.typical_change

    def standard_error(self, posterior: Tensor, prior: Normal) -> Tensor:
        """Each entry's miss, in the prior's standard deviations."""
        return (posterior - prior.mean) / self.typical_change / _std(prior.spread)

    def loss(self, posterior: Tensor, prior: Normal) -> Tensor:
        """A Gaussian likelihood, but the mean's error is divided by less than the variance (Seitzer et al., 2022).

        With the whole variance, the model would give up on what is hard, such as a contact, and call it noise.
        With no floor under it, constant entries would weigh so much that the rest were never learned.
        """
        squared = ((posterior - prior.mean) / self.typical_change).square()
        variance = _std(prior.spread).square()
        fixed = variance.detach()
        by_entry = fixed.flatten(0, -2).mean(0)
        overall = by_entry.mean()
        divisor = ((fixed + ROW_FLOOR * overall) * (by_entry + ENTRY_FLOOR * overall)).sqrt()
        likelihood = squared.detach() / variance + (variance / LEAST_STD**2).log()
        return 0.5 * torch.add(squared / divisor, likelihood, alpha=SPREAD_WEIGHT).sum(-1)

    def bound(self) -> Tensor:
        return torch.maximum(self.low.abs(), self.high.abs()).max()

    def is_in_reach(self, s: Tensor) -> Tensor:
        values = s[..., : self.size]
        return (values == values.clamp(self.low, self.high)).all(-1)


def _std(spread: Tensor) -> Tensor:
    return spread.clamp_max(math.log(MOST_STD)).exp() + LEAST_STD


class Choices(Observable):
    """One-hot variables of any sizes, side by side. A bit has one entry, and its other value has the logit 0."""

    variable: Tensor  # [size], to which each entry belongs
    is_bit: Tensor  # [variables]
    last: Tensor  # [variables], the last entry of each

    def __init__(self, sizes: list[int], bits: list[bool]) -> None:
        super().__init__()
        self.size = self.prior_size = sum(sizes)
        variable = [index for index, size in enumerate(sizes) for _ in range(size)]
        self.register_buffer("variable", torch.tensor(variable), persistent=False)
        self.register_buffer("last", torch.tensor([end - 1 for end in accumulate(sizes)]), persistent=False)
        self.register_buffer("is_bit", torch.tensor(bits, dtype=torch.float32), persistent=False)

    def prior(self, previous: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each variable's sum of their exponentials."""
        logits = MOST_LOGIT * fast_tanh(output / MOST_LOGIT)
        return logits, self.is_bit.expand(*logits.shape[:-1], -1).index_add(-1, self.variable, logits.exp())

    def imagine(self, prior: tuple[Tensor, Tensor], sample: bool) -> Tensor:
        """One-hot, with the gradient of the probabilities."""
        logits, totals = prior
        probs = logits.exp() / totals.index_select(-1, self.variable)
        entry, is_on = self._draw(probs.detach()) if sample else self._likeliest(logits.detach())
        picks = torch.zeros_like(probs).scatter_(-1, entry, (is_on | (self.is_bit == 0)).to(probs.dtype))
        return straight_through(picks, probs)

    def kl(self, posterior: Tensor, prior: tuple[Tensor, Tensor]) -> Tensor:
        """The cross-entropy."""
        logits, totals = prior
        return totals.log().sum(-1) - (posterior * logits).sum(-1)

    loss = kl

    def bound(self) -> Tensor:
        return self.is_bit.new_ones(())

    def _draw(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Each variable's entry, and whether a bit is on. By the inverse CDF, which needs one random number each."""
        sums = probs.cumsum(-1)
        before = F.pad(sums.index_select(-1, self.last[:-1]), (1, 0))
        entry = torch.searchsorted(sums, before + torch.rand_like(before), right=True)
        return entry.minimum(self.last), entry <= self.last

    def _likeliest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The same for the mode. Of equal entries it takes the last."""
        variable, shape = self.variable.expand_as(logits), (*logits.shape[:-1], len(self.last))
        best = logits.new_full(shape, -torch.inf).scatter_reduce(-1, variable, logits, "amax")
        places = torch.arange(self.size, device=logits.device) * (logits == best.gather(-1, variable))
        return variable.new_zeros(shape).scatter_reduce(-1, variable, places, "amax"), best >= 0
