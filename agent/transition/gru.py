"""DreamerV3's block-diagonal GRU (Hafner et al., 2025), the baseline core."""

from typing import Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from steadydream.config import Config
from steadydream.errors import UsageError
from steadydream.layers import Dense
from steadydream.maths import fast_tanh
from steadydream.transition.base import Terms, Transition


class BlockLinear(nn.Module):
    """A separate linear map for each block: [blocks, N, inputs] to [blocks, N, outputs]."""

    def __init__(self, blocks: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, inputs, outputs).uniform_(-1, 1).div_(inputs**0.5))
        self.bias = nn.Parameter(torch.zeros(blocks, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class GRUTransition(Transition):
    """The state and each part of the inputs are embedded apart; every block sees them all, and its own state."""

    def __init__(self, state_size: int, input_parts: list[int], units: int, blocks: int) -> None:
        super().__init__(state_size, sum(input_parts))
        self.input_parts, self.blocks = input_parts, blocks
        width = state_size // blocks
        inner = max(width, units // blocks)  # as wide as the gated core's branches, where those are wider than h
        self.embed_state = Dense(state_size, units)
        self.embed_inputs = nn.ModuleList(Dense(size, units) for size in input_parts)
        self.mix = BlockLinear(blocks, width + (1 + len(input_parts)) * units, inner)
        self.norm = nn.LayerNorm(blocks * inner, eps=1e-3)
        self.gates = BlockLinear(blocks, inner, 3 * width)
        # The prior needs the latest step from h. Starting at DreamerV3's slower rate doubles the open-loop error.
        self.gates.bias.detach()[..., 2 * width :] = 2

    @classmethod
    def from_config(cls, config: Config, latent_size: int, action_size: int) -> Self:
        size, blocks = config.model.state, config.model.blocks
        if size % blocks:
            raise UsageError(f"model.state ({size}) must be a multiple of model.blocks ({blocks})")
        return cls(size, [latent_size, action_size], config.transition.units, blocks)

    def precompute(self, inputs: Tensor) -> Terms:
        parts = inputs.split(self.input_parts, -1)
        return tuple(embed(part).to(inputs.dtype) for embed, part in zip(self.embed_inputs, parts, strict=True))

    def step(self, state: Tensor, *terms: Tensor) -> Tensor:
        shared = torch.cat([self.embed_state(state), *terms], -1)
        own = self._split(state)
        shared = shared.view(-1, shared.shape[-1]).expand(self.blocks, -1, -1)
        mixed = self._join(self.mix(torch.cat([own, shared], -1)))
        gates = self.gates(self._split(F.silu(self.norm(mixed))))
        reset, candidate, update = gates.to(state.dtype).chunk(3, -1)
        result = torch.lerp(own, fast_tanh(reset.sigmoid() * candidate), (update - 1).sigmoid())
        return self._join(result).view(state.shape)

    def _split(self, x: Tensor) -> Tensor:
        return rearrange(x, "... (block width) -> block (...) width", block=self.blocks)

    def _join(self, x: Tensor) -> Tensor:
        return rearrange(x, "block n width -> n (block width)")
