"""The actor's losses, with the entropy coefficients that they adapt."""

import torch
from torch import Tensor, nn

from steadydream.behavior.actor import MASKED_LOGIT, ActionSample, Actor
from steadydream.config import BehaviorConfig
from steadydream.maths import masked_mean
from steadydream.records import Scalars

MIN_COEFFICIENT, MAX_COEFFICIENT = 1e-4, 10.0


class ContinuousObjective(nn.Module):
    """Maximises the value and an entropy bonus, whose weight adapts to a target (Haarnoja et al., 2018)."""

    bonus_fraction: Tensor  # of `behavior.entropy`

    def __init__(self, config: BehaviorConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("bonus_fraction", torch.ones(()))

    def forward(self, actor: Actor, actions: ActionSample, value: Tensor, weight: Tensor) -> tuple[Tensor, Scalars]:
        """`value` is in units of the range of returns, with its gradient to the actions. Also returns metrics."""
        config, entropy = self.config, actor.estimate_entropy(actions)
        bonus, mean_entropy = config.entropy * self.bonus_fraction, masked_mean(entropy.detach(), weight)
        if config.target_entropy is not None:
            _adapt(self.bonus_fraction, config.target_entropy - mean_entropy / actor.continuous, config.entropy_rate)
        loss = -masked_mean(value + bonus * entropy, weight)
        return loss, {"behavior/entropy": mean_entropy, "behavior/entropy_bonus": bonus}


class DiscreteObjective(nn.Module):
    """The cross-entropy from softmax(advantage / temperature), whose entropy the temperature holds at a target.

    Unlike the policy gradient, its gradient does not vanish for a value that the actor no longer takes.
    """

    temperature: Tensor

    def __init__(self, config: BehaviorConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("temperature", torch.tensor(0.01))

    def forward(self, actor: Actor, actions: ActionSample, advantage: Tensor, weight: Tensor) -> tuple[Tensor, Scalars]:
        """`advantage` is [..., K]. Also returns metrics."""
        config, scores = self.config, (advantage.detach() / self.temperature).split(actor.choices, -1)
        loss = entropy = max_entropy = torch.zeros_like(weight)
        for logits, score in zip(actor.get_logits(actions), scores, strict=True):
            legal, log_probs = logits > logits.amax(-1, keepdim=True) + MASKED_LOGIT / 2, logits.log_softmax(-1)
            target = score.masked_fill(~legal, torch.finfo(score.dtype).min).softmax(-1)
            regret = ((target - log_probs.detach().exp()) * score).sum(-1).clamp_min(0)
            priority = (1 + regret).sqrt()  # most states have no clear best value, and their targets are noise
            loss = loss - (target * log_probs).sum(-1) * priority / masked_mean(priority, weight).clamp_min(1)
            entropy = entropy + torch.special.entr(target).sum(-1)
            max_entropy = max_entropy + legal.sum(-1).log()
        fraction = masked_mean(entropy, weight) / masked_mean(max_entropy, weight).clamp_min(1e-6)
        _adapt(self.temperature, config.discrete_entropy - fraction, 2 * config.entropy_rate)
        return masked_mean(loss, weight), {"behavior/discrete_entropy": fraction}


def _adapt(coefficient: Tensor, entropy_deficit: Tensor, rate: float) -> None:
    coefficient.mul_((rate * entropy_deficit).exp()).clamp_(MIN_COEFFICIENT, MAX_COEFFICIENT)
