"""Lambda-returns and their discount."""

import torch
from torch import Tensor, nn

SHORTEST_VIEW = 5
TRUNCATIONS_AT_A_LIMIT = 3


def compute_lambda_returns(reward: Tensor, discount: Tensor, next_value: Tensor, next_lambda: Tensor) -> Tensor:
    """Return TD(lambda) targets [H, N]. Row t of each input describes the transition from state t to t + 1.

    Where `next_lambda` is 0, the target bootstraps from `next_value` alone. Its last row has no effect.
    """
    carry = discount * next_lambda
    base = reward + (discount - carry) * next_value
    target, targets = next_value[-1], []
    for base_row, carry_row in zip(base.unbind()[::-1], carry.unbind()[::-1], strict=True):
        target = torch.addcmul(base_row, carry_row, target)
        targets.append(target)
    return torch.stack(targets[::-1])


class Discount(nn.Module):
    """Looks about as far ahead as an episode may last. With a longer view, nothing would seem urgent."""

    time_limit: Tensor

    def __init__(self, fixed: float | None, longest: int) -> None:
        super().__init__()
        self.fixed, self.longest = fixed, longest
        self.register_buffer("time_limit", torch.zeros(()))  # in decisions; 0 while none is known
        self._record: float | None = None  # the longest episode so far
        self._truncations = 0  # at that length

    def observe_episode(self, decisions: float, truncated: bool, declared: bool) -> None:
        """Take in how long an episode has lasted so far, and whether that is the limit that the env `declared`.

        A truncation may also mean "out of bounds". At a time limit, episodes stop again and again, and none goes on.
        """
        if self._record is None:
            self._record = float(self.time_limit)
        if decisions > self._record + 1e-3:  # the stored limit is rounded
            self._record, self._truncations = decisions, 0
            self.time_limit.zero_()
        if truncated and decisions > self._record - 1e-3:
            self._truncations += 1
            if declared or self._truncations >= TRUNCATIONS_AT_A_LIMIT:
                self.time_limit.fill_(decisions)

    def forward(self) -> Tensor:
        if self.fixed is not None:
            return torch.full_like(self.time_limit, self.fixed)
        view = torch.where(self.time_limit > 0, self.time_limit, torch.inf)
        return 1 - 1 / view.clamp_max(self.longest).clamp_min(SHORTEST_VIEW)
