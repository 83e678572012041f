"""Cores for experiments that ask which part of the gated core earns a result."""

import torch
from torch import Tensor

from steadydream.transition.gated import GatedTransition
from steadydream.transition.gru import GRUTransition
from steadydream.transition.with_ensemble import WithEnsemble


class ShuffledTransition(GatedTransition):
    """The gate opens as often and as far, but each row of a batch gets the alpha of a random row."""

    def alpha(self, uncertainty: Tensor) -> Tensor:
        alpha = super().alpha(uncertainty)
        return alpha[_shuffled(len(alpha), alpha.device)]

    def distrust(self, uncertainty: Tensor) -> Tensor:
        """Detached, or the gradient would find its way back to the row that was uncertain."""
        return super().distrust(uncertainty.detach())[:, _shuffled(uncertainty.shape[1], uncertainty.device)]


def _shuffled(count: int, device: torch.device) -> Tensor:
    return torch.rand(count, device=device).argsort()


class GRUWithEnsemble(WithEnsemble, GRUTransition):
    """A GRU with the gated core's ensemble, and so with its exploration bonus."""
