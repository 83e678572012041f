"""The policy network, for any mixture of continuous and discrete actions."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.behavior.reference import Reference
from steadydream.config import ModelConfig
from steadydream.layers import MLP
from steadydream.maths import UNIFORM_MIX, gumbel_like, mixed_softmax, one_hot_argmax, side_by_side

MIN_STD, MAX_STD = 0.05, 1.55
MASKED_LOGIT = -1e4  # finite, since a predicted mask may exclude every value of a choice
NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class ActionSample(NamedTuple):
    action: Tensor  # [..., A]
    unsquashed: Tensor  # [..., continuous], before tanh
    outputs: Tensor  # means, raw standard deviations, then the masked logits of each choice


class Actor(nn.Module):
    """An action is `continuous` Gaussian elements squashed by tanh, then a one-hot vector for each of `choices`."""

    def __init__(
        self,
        feature_size: int,
        continuous: int,
        choices: list[int],
        config: ModelConfig,
        reference: Reference | None = None,
    ) -> None:
        super().__init__()
        self.reference, self.continuous, self.choices = reference, continuous, choices
        self._output_sizes = [self.continuous, self.continuous, *self.choices]
        self.net = MLP(feature_size, config.units, config.layers, sum(self._output_sizes), scale=0.01)

    def forward(
        self, features: Tensor, sample: bool = True, legal: Tensor | None = None, epsilon: float = UNIFORM_MIX
    ) -> ActionSample:
        """A reparameterised sample, or the mode. Each sampled choice is uniform with probability `epsilon`."""
        outputs, masks = self.net(features), None
        if legal is not None:
            mask = (~legal).to(outputs.dtype) * MASKED_LOGIT
            outputs, masks = outputs + F.pad(mask, (2 * self.continuous, 0)), mask.split(self.choices, -1)
        unsquashed, raw_std, *logits = outputs.split(self._output_sizes, -1)
        parts = []
        if self.continuous:
            if sample:
                unsquashed = torch.addcmul(unsquashed, _compute_std(raw_std), torch.randn_like(unsquashed))
            parts.append(self.reference(features, unsquashed.tanh()) if self.reference else unsquashed.tanh())
        for index, scores in enumerate(each.detach() for each in logits):
            if sample:
                scores = mixed_softmax(scores, share=epsilon).log() + gumbel_like(scores)
            parts.append(one_hot_argmax(scores + masks[index] if masks else scores))
        return ActionSample(side_by_side(parts), unsquashed, outputs)

    def get_logits(self, sample: ActionSample) -> tuple[Tensor, ...]:
        return sample.outputs.split(self._output_sizes, -1)[2:]

    def make_greedy(self, sample: ActionSample) -> Tensor:
        """The sampled action, with each discrete choice replaced by its mode."""
        modes = [one_hot_argmax(logits.detach()) for logits in self.get_logits(sample)]
        return torch.cat([sample.action[..., : self.continuous], *modes], -1)

    def compute_mode_ratio(self, sample: ActionSample) -> Tensor:
        """The probability of the sampled discrete choices, divided by that of their modes."""
        one_hots = sample.action[..., self.continuous :].split(self.choices, -1)
        pairs = zip(self.get_logits(sample), one_hots, strict=True)
        return torch.stack([(logits * one_hot).sum(-1) - logits.amax(-1) for logits, one_hot in pairs]).sum(0).exp()

    def estimate_entropy(self, sample: ActionSample) -> Tensor:
        """A one-sample estimate for the continuous part of the action, after tanh."""
        raw_std = sample.outputs[..., self.continuous : 2 * self.continuous]
        log_slope = 2 * (math.log(2) - sample.unsquashed - F.softplus(-2 * sample.unsquashed))
        return (_compute_std(raw_std).log() + log_slope + NORMAL_ENTROPY).sum(-1)

    def compute_cloning_error(self, features: Tensor, action: Tensor) -> Tensor:
        """The mean of the mode's squared error in each continuous element, and of each choice's cross-entropy."""
        mode = self(features, sample=False)
        continuous, *one_hots = action.split([self.continuous, *self.choices], -1)
        pairs = zip(self.get_logits(mode), one_hots, strict=True)
        errors = [-(logits.log_softmax(-1) * one_hot).sum(-1, keepdim=True) for logits, one_hot in pairs]
        return torch.cat([(mode.action[..., : self.continuous] - continuous).square(), *errors], -1).mean(-1)


def _compute_std(raw_std: Tensor) -> Tensor:
    return raw_std.sigmoid() * (MAX_STD - MIN_STD) + MIN_STD
