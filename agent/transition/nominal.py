"""The two forms of the nominal branch. Each contracts at rate rho in the Euclidean norm, whatever its weights.

LayerNorm and SiLU appear on the input path alone: on the state they would break the bound.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.layers import MLP, Dense
from steadydream.transition.base import Terms
from steadydream.transition.certificate import spectral_bound

Map = Callable[[Tensor, Terms], Tensor]  # of the state and its inputs' terms


class DiagonalBranch(nn.Module):
    """`decay * state + (1 - decay) * goal`, where the inputs set `0 <= decay <= rho` and `-1 <= goal <= 1`."""

    def __init__(self, state_size: int, input_size: int, units: int, rho: float, layer_norm: bool) -> None:
        super().__init__()
        self.state_size, self.rho = state_size, rho
        self.net = MLP(input_size, units, 2, 2 * state_size, norm=layer_norm)
        weight, bias = self.net.output.weight.detach(), self.net.output.bias.detach()
        if not bias.is_meta:  # where weights are only counted, linspace would import half of the compiler
            bias[:state_size] = torch.linspace(-4, 4, state_size)  # memories from one step to as long as rho allows
            weight[state_size:] *= 2

    def precompute(self, inputs: Tensor) -> Terms:
        decay, goal = self.net(inputs).sigmoid().chunk(2, -1)  # on a CPU, tanh takes nine times as long as sigmoid
        return self.rho * decay, 2 * goal - 1

    def bind(self) -> Map:
        def step(state: Tensor, terms: Terms) -> Tensor:
            decay, goal = terms
            return torch.lerp(goal, state, decay)

        return step

    def raw_bound(self) -> Tensor:
        """The Lipschitz bound before any rescaling. This form has no matrix on the state, so it needs none."""
        return self.net.output.bias.new_full((), self.rho)

    def offset(self) -> float:
        """A bound on the length of the result at state 0, for any inputs."""
        return math.sqrt(self.state_size)


class SpectralBranch(nn.Module):
    """`skip @ state + outer @ sin(inner @ state + shift) + push`, where the inputs alone set `shift` and `push`.

    The sine has slopes in [-1, 1], so `|skip| + |outer| |inner|` bounds the Lipschitz constant. Both terms are rescaled
    to bring that down to rho. Without the skip, a slowly decaying plant would use up the whole allowance.
    """

    def __init__(self, state_size: int, input_size: int, units: int, rho: float) -> None:
        super().__init__()
        self.rho, self.sizes = rho, [units, state_size]
        self.net = MLP(input_size, units, 1, units + state_size, scale=0.1)
        self.skip = nn.Parameter(0.9 * rho * torch.eye(state_size))
        self.inner = nn.Parameter(nn.init.orthogonal_(torch.empty(units, state_size)))
        self.outer = nn.Parameter(nn.init.orthogonal_(torch.empty(state_size, units), 0.01))

    def precompute(self, inputs: Tensor) -> Terms:
        return self.net(inputs).split(self.sizes, -1)

    def bind(self) -> Map:
        skip, outer = self._bounded()

        def step(state: Tensor, terms: Terms) -> Tensor:
            shift, push = terms
            return F.linear(state, skip) + F.linear((F.linear(state, self.inner) + shift).sin(), outer) + push

        return step

    def raw_bound(self) -> Tensor:
        """The Lipschitz bound before any rescaling."""
        return spectral_bound(self.skip) + spectral_bound(self.inner) * spectral_bound(self.outer)

    def offset(self) -> float:
        """A bound on the length of the result at state 0, for any inputs."""
        units, layer, output = self.sizes[0], self.net.hidden[0], self.net.output
        assert isinstance(layer, Dense)
        hidden = layer.gain.abs().max() * math.sqrt(units) + layer.shift.norm()  # SiLU never lengthens a vector
        push = spectral_bound(output.weight[units:]) * hidden + output.bias[units:].norm()
        return float(spectral_bound(self._bounded()[1]) * math.sqrt(units) + push)

    def _bounded(self) -> tuple[Tensor, Tensor]:
        shrink = (self.rho / self.raw_bound()).clamp_max(1)
        return shrink * self.skip, shrink * self.outer
