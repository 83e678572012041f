"""Continual calibration of the gate."""

import torch
from torch import Tensor, nn

from steadydream.transition.gate import Gate


class HeldOutPool(nn.Module):
    """The latest held-out transitions. One batch has too few of them for a high percentile."""

    rows: Tensor
    seen: Tensor

    def __init__(self, width: int, size: int = 512) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("rows", torch.zeros(size + 1, width))  # the last row takes what is not kept
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def add(self, joined: Tensor, held_out: Tensor) -> None:
        rank = held_out.flatten().cumsum(0)
        taken = held_out.flatten() & (rank <= self.size)
        slots = torch.where(taken, (self.seen + rank - 1) % self.size, self.size)
        self.rows.index_copy_(0, slots, joined.flatten(0, -2) * taken.unsqueeze(-1))
        self.seen += taken.sum()

    def calibrate(self, gate: Gate) -> None:
        """Set the gate's threshold from the pool, judged by its current heads."""
        gate.calibrate(self.rows[:-1], mask=torch.arange(self.size, device=self.rows.device) < self.seen)
