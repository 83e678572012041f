"""Running statistics that make the units of observations and rewards irrelevant, and that a glitch cannot wreck."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from steadydream.maths import symexp, symlog

FLOAT32_NOISE = 2e-7  # relative; an entry that varies less is a constant with rounding errors
FARTHEST = 1e6  # standard deviations; a sensor's error code may be the largest float
RARE_SHARE, FENCE_WIDTHS = 0.01, 10  # an outlier is so many times the range of the rest beyond all but the rarest
SETTLED_WEIGHT = 2.0**40
RANGES_BEYOND = 2  # imagination may go so many times the range of the data beyond either end of it
RECURRENCES, MOST_EXCESS = 4, 3  # a reward has not recurred if it is over 3 times the fourth largest


class Moments(nn.Module):
    """The mean and the spread of each entry, over all the values seen so far."""

    count: Tensor
    mean: Tensor
    squares: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("squares", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def update(self, x: Tensor) -> None:
        """Take in rows [B, ...], by Welford's method."""
        gap = x - self.mean
        self.mean.add_(gap.sum(0) / self.count.add_(len(x)))
        self.squares.add_((gap * (x - self.mean)).sum(0))
        self._publish()

    def settle(self, on: bool) -> None:
        """While it is on, the values from before outweigh all that follow."""
        if on != bool(self.count >= SETTLED_WEIGHT):
            for total in (self.count, self.squares):
                total.mul_(SETTLED_WEIGHT if on else 1 / SETTLED_WEIGHT)

    def _publish(self) -> None:
        self.shift.copy_(self.mean)
        self.scale.copy_(self._spread())

    def _spread(self) -> Tensor:
        raise NotImplementedError


class Standardizer(Moments):
    """Standardises each entry of a vector, and squashes what lies over `knee` standard deviations out with symlog.

    Outliers do not count in the statistics. The entries in `as_given` are not standardised.
    """

    low: Tensor  # the fences
    high: Tensor
    least: Tensor  # of the values that counted
    most: Tensor
    is_whole: Tensor  # whether all its values were whole numbers
    as_given: Tensor

    def __init__(self, size: int, knee: float = 0.0, as_given: Collection[int] = ()) -> None:
        super().__init__(size)
        self.knee, self._standardises_all = knee, not as_given
        self.register_buffer("low", torch.full([size], -torch.inf), persistent=False)
        self.register_buffer("high", torch.full([size], torch.inf), persistent=False)
        self.register_buffer("least", torch.full([size], torch.inf))
        self.register_buffer("most", torch.full([size], -torch.inf))
        self.register_buffer("is_whole", torch.ones(size, dtype=torch.bool))
        self.register_buffer(
            "as_given", torch.tensor([each in as_given for each in range(size)], dtype=torch.bool), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        standard = ((x - self.shift) / self.scale).clamp(-FARTHEST, FARTHEST)
        near = standard.clamp(-self.knee, self.knee)
        return near + symlog(standard - near)

    def unsquash(self, y: Tensor) -> Tensor:
        near = y.clamp(-self.knee, self.knee)
        return near + symexp(y - near)

    def invert(self, y: Tensor) -> Tensor:
        return self.unsquash(y) * self.scale + self.shift

    def standardise_rest(self, y: Tensor) -> Tensor:
        """A result with the entries in `as_given` divided by their spread too, so that all weigh alike in an error."""
        return torch.where(self.as_given, y / self._spread().to(y.dtype), y)

    def reach(self, limits: Tensor) -> Tensor:
        """[2, V]: the least and the most that imagination may make of each entry, in the env's units.

        It keeps within the space's `limits`, [2, V], except where the data has not.
        """
        margin = RANGES_BEYOND * (self.most - self.least)
        low, high = self.least - margin, self.most + margin
        low = torch.where(self.least >= limits[0], low.maximum(limits[0]), low)
        high = torch.where(self.most <= limits[1], high.minimum(limits[1]), high)
        return torch.where(self.as_given, limits, torch.stack([low, high]).nan_to_num())

    def units(self) -> Tensor:
        """What 1 comes to, on average over its range, for each entry of whole numbers; 0 for the others."""
        return torch.where(
            self.is_whole, (self(self.most) - self(self.least)) / (self.most - self.least).clamp_min(1), 0
        )

    def update(self, x: Tensor) -> None:
        usual = torch.where(self._outside(x), self.mean, x)
        super().update(usual)
        self.least.clamp_(max=usual.amin(0).float())
        self.most.clamp_(min=usual.amax(0).float())
        self.is_whole &= ~x.frac().any(0)

    def refit(self, history: Tensor) -> None:
        """Place each entry's fences far outside all but the rarest of its values [N, V] so far.

        An entry with values beyond the old or the new fences gets its statistics anew. So a glitch that came before any
        fence is taken out, and values that have become common are let in.
        """
        rare = max(2, int(RARE_SHARE * len(history)))
        low, high = (history.topk(rare + 1, 0, largest).values[-1] for largest in (False, True))
        margin = torch.where(high > low, FENCE_WIDTHS * (high - low), torch.inf)
        stale = self._outside(history).any(0)
        self.low.copy_(low - margin)
        self.high.copy_(high + margin)
        outside = self._outside(history)
        stale |= outside.any(0)
        usual = history.double().masked_fill(outside, torch.nan)
        mean = usual.nanmean(0)
        self.mean.copy_(torch.where(stale, mean, self.mean))
        self.squares.copy_(torch.where(stale, self.count * (usual - mean).square().nanmean(0), self.squares))
        self.least.copy_(torch.where(stale, history.masked_fill(outside, torch.inf).amin(0), self.least))
        self.most.copy_(torch.where(stale, history.masked_fill(outside, -torch.inf).amax(0), self.most))
        self._publish()

    def _publish(self) -> None:
        super()._publish()
        if not self._standardises_all:
            self.shift.masked_fill_(self.as_given, 0)
            self.scale.masked_fill_(self.as_given, 1)

    def _outside(self, x: Tensor) -> Tensor:
        return (x < self.low) | (x > self.high)

    def _spread(self) -> Tensor:
        """Nothing can have been learned about a constant, so a small change in it must stay small, in any units."""
        std, size = (self.squares / self.count).sqrt(), self.mean.abs()
        return torch.where(std > FLOAT32_NOISE * size + 1e-30, std, size.clamp_min(1))


class ImageStandardizer(Moments):
    """Removes the average image, so that a small moving object is not lost in the background. One scale serves all."""

    def forward(self, image: Tensor) -> Tensor:
        return (image - self.shift).div_(self.scale)

    def invert(self, y: Tensor) -> Tensor:
        return (y * self.scale + self.shift).clamp(0, 255).byte()

    def _spread(self) -> Tensor:
        std = (self.squares.mean() / self.count).sqrt()
        return torch.where(std > 0, std, 1.0)


class RewardScale(nn.Module):
    """Divides by a mean of the sizes of the non-zero rewards so far, so that sparse rewards are not inflated.

    It is the mean of that `power`: at a half, rare large rewards leave the ordinary ones their size.
    A reward far larger than all others may be a glitch. It sets the scale only once its like has recurred.
    """

    count: Tensor
    powers: Tensor
    largest: Tensor
    ranges: Tensor

    def __init__(self, power: float) -> None:
        super().__init__()
        self.power = power
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("powers", torch.zeros((), dtype=torch.float64))  # summed over all but the largest
        self.register_buffer("largest", torch.zeros(RECURRENCES, dtype=torch.float64))
        self.register_buffer("ranges", torch.zeros(2, 2))  # the least, then the most: going on, and at an end

    def update(self, reward: Tensor, terminal: Tensor) -> None:
        self.count.add_((reward != 0).sum())
        sizes = torch.cat([self.largest, reward.abs()]).sort(descending=True).values
        self.largest.copy_(sizes[:RECURRENCES])
        self.powers.add_(sizes[RECURRENCES:].pow(self.power).sum())
        by_kind = torch.stack([reward * ~terminal, reward * terminal], -1)
        self.ranges.copy_(torch.stack(torch.cat([self.ranges, by_kind]).aminmax(dim=0)))

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.typical()

    def typical(self) -> Tensor:
        powers = self.powers + self.largest.clamp_max(self._limit()).pow(self.power).sum()
        return torch.where(self.count > 0, powers / self.count, 1.0).pow(1 / self.power).float()

    def limit(self) -> Tensor:
        """The size, after scaling, beyond which a reward has not yet recurred."""
        return self(self._limit().float())

    def compute_value_range(self, discount: Tensor) -> Tensor:
        """[2]: the minimum and the maximum discounted sum of rewards in the observed range, after scaling."""
        nonterminal, terminal = self(self.ranges).unbind(-1)
        return nonterminal / (1 - discount) + terminal

    def _limit(self) -> Tensor:
        return MOST_EXCESS * self.largest.masked_fill(self.largest == 0, torch.inf).min()
