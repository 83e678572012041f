"""A linear copy of the controller behind the logs, which the actor only corrects (Silver et al., 2018).

A network that imitates a PID loop well still drifts once it is in the loop, to where it knows nothing. A linear law
holds there too, and takes the actor's errors for disturbances.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.maths import least_squares
from steadydream.world.history import History

MOST_MISS = 0.25  # of the actions' spread. A worse fit is not used.
LEAST_AUTHORITY, MISSES_IN_REACH = 0.15, 3
GOOD_ENOUGH, LEAST_MISS = 1.1, 1e-3
ROWS_PER_WEIGHT = 4


class Reference(nn.Module):
    """Until it is fitted, it leaves the whole action to the actor."""

    weight: Tensor  # [2 * continuous actions, F]: within an episode, then at its first step
    bias: Tensor
    authority: Tensor  # the most that the actor can add to each entry

    def __init__(self, features: int, state: int, history: History, continuous: int) -> None:
        super().__init__()
        self._state, self._history = state, history
        self.register_buffer("weight", torch.zeros(2 * continuous, features))
        self.register_buffer("bias", torch.zeros(2 * continuous))
        self.register_buffer("authority", torch.ones(continuous))

    def forward(self, features: Tensor, correction: Tensor) -> Tensor:
        within, at_first = F.linear(features, self.weight, self.bias).chunk(2, -1)
        own = torch.where(self._is_first(features).unsqueeze(-1), at_first, within)
        return torch.addcmul(own.to(correction.dtype), correction, self.authority).clamp(-1, 1)

    @torch.no_grad()
    def fit(self, features: Tensor, actions: Tensor) -> None:
        """To actions [N, continuous] in states [N, F], with as little of the history as will do."""
        inputs, first = F.pad(features, (0, 1), value=1.0).double().cpu(), self._is_first(features).cpu()
        index, width = torch.arange(inputs.shape[1]) - self._state, self._history.width
        present = index >= self._history.size
        columns = [present | (index >= 0) & (index < lags * width) for lags in range(self._history.length + 1)]
        for entry, action in enumerate(actions.double().cpu().T):
            free = action.abs() < 1  # at a limit, the controller may have wanted any more
            x, y = inputs[free & ~first], action[free & ~first]
            fits = [least_squares(x, y, each) for each in columns if len(y) > ROWS_PER_WEIGHT * each.sum()]
            if not fits:
                continue
            best = min(miss for _, miss in fits)
            law = next(law for law, miss in fits if miss <= GOOD_ENOUGH * best + LEAST_MISS)
            miss = ((inputs @ law).clamp(-1, 1) - action)[~first].square().mean().sqrt()
            if not miss < MOST_MISS * action.std():
                continue
            x, y = inputs[free & first], action[free & first]
            kick = least_squares(x, y - x @ law, present)[0] if len(y) > present.sum() else 0
            for row, weights in ((entry, law), (len(self.authority) + entry, law + kick)):
                self.weight[row], self.bias[row] = weights[:-1], weights[-1]
            self.authority[entry] = max(LEAST_AUTHORITY, MISSES_IN_REACH * float(miss))

    def widen(self, factor: float) -> None:
        self.authority.mul_(factor).clamp_(max=1)

    def _is_first(self, features: Tensor) -> Tensor:
        return (features[..., self._state : self._state + self._history.size] == 0).all(-1)
