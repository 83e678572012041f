"""Heads that guess at a transition. How far their guesses spread measures how unfamiliar it is."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Ensemble(nn.Module):
    """K independent two-layer networks, evaluated together in one product a layer."""

    def __init__(self, inputs: int, units: int, outputs: int, heads: int) -> None:
        super().__init__()

        def uniform(fan_in: int, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-1, 1).div_(fan_in**0.5))

        self.inner, self.inner_bias = uniform(inputs, heads * units, inputs), uniform(inputs, heads * units)
        self.outer, self.outer_bias = uniform(units, heads, units, outputs), uniform(units, heads, 1, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """[N, inputs] to [K, N, outputs]."""
        outer = self.outer
        hidden = F.silu(F.linear(x, self.inner, self.inner_bias)).view(x.shape[0], *outer.shape[:2])
        return torch.baddbmm(self.outer_bias, hidden.transpose(0, 1), outer).to(outer.dtype)

    def spread(self, x: Tensor, centre: Tensor | None = None) -> Tensor:
        """The heads' mean squared distance from `centre`, or else from their own mean: [..., inputs] to [...]."""
        guesses = self.forward(x.reshape(-1, x.shape[-1]))
        gaps = guesses - (guesses.mean(0) if centre is None else centre.reshape(-1, centre.shape[-1]))
        return ((gaps * gaps).sum((0, 2)) / len(guesses)).view(x.shape[:-1])
