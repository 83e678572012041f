"""The ways in which a network's outputs stand for one scalar: a reward or a value."""

import math

import torch
from torch import Tensor, nn

from steadydream.config import ModelConfig
from steadydream.maths import symexp

MOST_OUTPUT = 20.0


class TwoHot(nn.Module):
    """A scalar as a distribution over bins that are evenly spaced in symlog space."""

    bins: Tensor

    def __init__(self, count: int, limit: float = 8.0) -> None:
        super().__init__()
        grid = torch.linspace(-limit, limit, count)
        self.register_buffer("bins", symexp((grid - grid.flip(0)) / 2), persistent=False)

    def encode(self, value: Tensor) -> Tensor:
        """Weights [..., bins] on the two bins around each value, with that value as their mean."""
        above = torch.bucketize(value.contiguous(), self.bins).clamp(1, len(self.bins) - 1).unsqueeze(-1)
        low, high = self.bins[above - 1], self.bins[above]
        share = ((value.unsqueeze(-1) - low) / (high - low)).clamp(0, 1)
        weights = value.new_zeros(*value.shape, len(self.bins))
        return weights.scatter_(-1, above - 1, 1 - share).scatter_(-1, above, share)

    def mean(self, logits: Tensor) -> Tensor:
        # The bins sum to zero, so the shift changes nothing but the rounding: equal logits give exactly 0.
        probs = logits.softmax(-1)
        with torch.autocast(logits.device.type, enabled=False):
            return (probs - probs[..., :1]) @ self.bins

    def loss(self, logits: Tensor, value: Tensor) -> Tensor:
        return -(self.encode(value) * logits.log_softmax(-1)).sum(-1)


class Regression(nn.Module):
    """A scalar as itself. Its gradient is smoother than a two-hot mean's, which the actor depends on."""

    def mean(self, output: Tensor) -> Tensor:
        return output.squeeze(-1)

    def loss(self, output: Tensor, value: Tensor) -> Tensor:
        return (output.squeeze(-1) - value).square()


class Relative(nn.Module):
    """A scalar as `unit * sinh(output)`: linear within a unit of zero, and exponential beyond.

    An error counts relative to the size of the guess, so tiny costs are learned as well as huge ones. That weight does
    not depend on the target, so the best guess is the true mean, which a regression on symlog would miss.
    """

    def __init__(self, unit: float, most_error: float = math.inf) -> None:
        super().__init__()
        self.unit, self.most_error = unit, most_error

    def mean(self, output: Tensor) -> Tensor:
        return self.unit * output.squeeze(-1).clamp(-MOST_OUTPUT, MOST_OUTPUT).sinh()

    def loss(self, output: Tensor, value: Tensor) -> Tensor:
        """The squared relative error. Beyond `most_error` it pulls no harder."""
        fixed = output.detach()
        slope = self.unit * fixed.squeeze(-1).clamp(-MOST_OUTPUT, MOST_OUTPUT).cosh()
        error = ((self.mean(fixed) - value) / slope).clamp(-self.most_error, self.most_error)
        return ((output - fixed).squeeze(-1) + error).square()


def make_readout(config: ModelConfig, relative: Relative) -> TwoHot | Regression | Relative:
    if config.bins > 1:
        return TwoHot(config.bins)
    return relative if config.readout == "relative" else Regression()
