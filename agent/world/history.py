"""The latest vector observations and actions, kept as they were.

Dead time and sensor noise call for a linear filter over the recent past. A learned state finds one only roughly.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from steadydream.world.stochastic import Stochastic

LONGEST, MOST_ENTRIES = 12, 96  # by default: decisions, as far as they fit in so many entries
MOST_CHANGE = 8.0  # typical changes


class History:
    """A record of each of the last `length` transitions, newest first; then a fading sum of all earlier observations.

    A record holds the changes of the continuous entries, the choices that were left, and the action.
    It is all zero at the start of an episode. It is empty if `length` is 0, or s has no entry of the observation.
    """

    def __init__(self, stochastic: Stochastic, action_size: int, length: int | None, decay: float) -> None:
        self.decay, self.gain = decay, (1 - decay**2) ** 0.5  # the sum of white noise then has its variance
        self._continuous, self._vector = stochastic.continuous, stochastic.direct
        self.width = self._vector + action_size
        fitting = MOST_ENTRIES // self.width  # records, of which the fading sum counts as one
        self.length = min(LONGEST, fitting - (fitting > 1)) if length is None else length
        self.size = self.length * self.width + self._vector if self._vector and self.length else 0

    def push(self, history: Tensor, previous_s: Tensor, action: Tensor, s: Tensor) -> Tensor:
        """After `action` has led from `previous_s` to `s`."""
        if not self.size:
            return history
        record, left = self._additions(previous_s, action, s)
        kept, _, fading = history.split([(self.length - 1) * self.width, self.width, self._vector], -1)
        return torch.cat([record, kept, torch.add(self.decay * fading, left, alpha=self.gain)], -1)

    @torch.no_grad()
    def scan(self, history: Tensor, previous_s: Tensor, action: Tensor, s: Tensor, carried: Tensor) -> Tensor:
        """The same along [T, B] time steps. It is cleared where `carried`, [T, B, 1], is 0."""
        if not self.size:
            return history.expand(len(s), -1, -1)
        records, left = self._additions(previous_s, action, s)
        earlier, fading = history.split([self.length * self.width, self._vector], -1)
        earlier = earlier.unflatten(-1, (self.length, self.width)).movedim(-2, 0).flip(0)
        records = torch.cat([earlier, records * carried])  # [length + T, B, width], oldest first
        episode = F.pad(1 - carried, (0, 0, 0, 0, self.length, 0)).cumsum(0)
        lags = torch.arange(self.length, device=s.device)
        places = self.length + torch.arange(len(s), device=s.device)[:, None] - lags  # [T, length]
        windows = records[places] * (episode[places] == episode[self.length :, None])
        sums = []
        for addition, decay in zip(self.gain * left * carried, self.decay * carried, strict=True):
            fading = torch.addcmul(addition, decay, fading)
            sums.append(fading)
        return torch.cat([windows.movedim(1, -2).flatten(-2), torch.stack(sums)], -1)

    def changes(self, history: Tensor) -> Tensor:
        """A view [..., length, entries] of those of the continuous entries."""
        records = history[..., : self.length * self.width].unflatten(-1, (self.length, self.width))
        return records[..., : self._continuous.size if self._continuous else 0]

    def is_full(self, history: Tensor) -> Tensor:
        """Whether the episode has lasted long enough to fill it."""
        return history[..., (self.length - 1) * self.width : self.length * self.width].any(-1)

    def bound(self, s_bound: float) -> float:
        """On each entry, if those of s have that bound."""
        return max(MOST_CHANGE, s_bound * self.gain / (1 - self.decay)) if self.size else 0.0

    def _additions(self, previous_s: Tensor, action: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        left = _first(previous_s, self._vector)
        if not self._continuous:
            return torch.cat([left, action], -1), left
        count = self._continuous.size
        change = _first(s - previous_s, count) / self._continuous.typical_change
        choices = [left[..., count:]] if count < self._vector else []
        return torch.cat([change.clamp(-MOST_CHANGE, MOST_CHANGE), *choices, action], -1), left


def _first(x: Tensor, count: int) -> Tensor:
    """Even a slice that takes everything would cost a copy in the backward pass."""
    return x if x.shape[-1] == count else x[..., :count]
