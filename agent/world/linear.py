"""A linear plant with a quadratic reward, fitted by least squares. Under noise it is far more exact than the networks.

It also copes with logs. A controller's action is a function of the observations, so a network is free to credit a new
setpoint with what the action did. This fit credits the actions and an entry's own past first.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.maths import least_squares
from steadydream.records import HISTORY_WEIGHT
from steadydream.world.history import MOST_CHANGE, History

MOST_ENTRIES = 12  # the products of more are too many to fit
ROWS_PER_WEIGHT = 3
LEAST_GAIN, LEAST_MISS = 0.1, 1e-3  # another entry counts as a cause if it lowers the miss by this share
MOST_CURVED = 0.2  # typical changes, by which products may lower the miss
MOST_REWARD_MISS, REWARD_RIDGE = 0.25, 1e-6  # the miss is in standard deviations of the rewards


class LinearPlant(nn.Module):
    """Each of its two laws stands in for a network's, while it predicts as well. The networks keep training."""

    weight: Tensor  # like the prior's output, from the history, s and the action
    bias: Tensor
    quadratic: Tensor  # of s, the latest record and 1; in the env's units
    gives_dynamics: Tensor
    gives_reward: Tensor
    is_candidate: Tensor  # while it is, the networks do not train on the held-out rows, on which both are scored

    def __init__(self, history: History, size: int) -> None:
        """For a vector of `size` continuous entries."""
        super().__init__()
        self._history, self._size = history, size
        index = torch.arange(history.size + history.width + 1, device="cpu")  # of the regressors, the last being 1
        self._in_record = torch.where(index < history.length * history.width, index % history.width, -1)
        self._in_present = index - history.size
        self._actions = (self._in_record >= size) | (self._in_present >= size) & (index < index[-1])
        self.register_buffer("weight", torch.zeros(2 * size, history.size + history.width))
        self.register_buffer("bias", torch.zeros(2 * size))
        self.register_buffer("quadratic", torch.zeros([size + history.width + 1] * 2))
        self.register_buffer("gives_dynamics", torch.tensor(False))
        self.register_buffer("gives_reward", torch.tensor(False))
        self.register_buffer("is_candidate", torch.tensor(True), persistent=False)

    def prior_output(self, history: Tensor, inputs: Tensor, otherwise: Tensor) -> Tensor:
        own = F.linear(torch.cat([history, inputs], -1), self.weight, self.bias)
        return torch.where((self.gives_dynamics & self._history.is_full(history)).unsqueeze(-1), own, otherwise)

    def reward(self, features: Tensor, unit: Tensor, otherwise: Tensor) -> Tensor:
        """For going on, in this unit."""
        inputs = self._reward_inputs(features)
        return torch.where(self.gives_reward, ((inputs @ self.quadratic) * inputs).sum(-1) / unit, otherwise)

    def get_driven_entries(self) -> Tensor:
        """Whether the law of each entry has a weight on an action."""
        return (self.weight[: self._size, self._actions[:-1].to(self.weight.device)] != 0).any(-1)

    def fit_dynamics(self, history: Tensor, inputs: Tensor, changes: Tensor) -> None:
        """To transitions [N, ...], with their changes in typical ones. With too few, it stays as it is."""
        full = self._history.is_full(history)
        x = F.pad(torch.cat([history, inputs], -1), (0, 1), value=1.0)[full].double().cpu()
        if len(x) < ROWS_PER_WEIGHT * x.shape[1]:
            return
        targets = changes[full].double().cpu().T
        if not self.gives_dynamics.fill_(not any(self._is_curved(x, y) for y in targets)):
            return
        for entry, y in enumerate(targets):
            law, miss = least_squares(x, y, self._causes(entry, x, y))
            self.weight[entry], self.bias[entry] = law[:-1], law[-1]
            self.bias[self._size + entry] = miss.clamp_min(LEAST_MISS).log()

    def fit_reward(self, features: Tensor, rewards: Tensor) -> None:
        """To arrivals [N, ...], but for those whose change the history has clipped."""
        inputs = self._reward_inputs(features)
        exact = (inputs[:, self._size : 2 * self._size].abs() < 0.999 * HISTORY_WEIGHT * MOST_CHANGE).all(-1)
        products, y = _products(inputs[exact].double().cpu()), rewards[exact].double().cpu()
        if len(y) < ROWS_PER_WEIGHT * products.shape[1]:
            return
        gap = y.max() - y
        trust = (gap + gap.median() + 1e-30).rsqrt()  # noise in a reading counts for more far from the optimum
        trust = trust / trust.mean()
        law = least_squares(products * trust[:, None], y * trust, ridge=REWARD_RIDGE)[0]
        self.quadratic[*torch.triu_indices(*self.quadratic.shape)] = law.to(self.quadratic)
        self.gives_reward.fill_(bool((products @ law - y).std() < MOST_REWARD_MISS * y.std()))

    def _causes(self, entry: int, x: Tensor, y: Tensor) -> Tensor:
        """A mask of columns. It starts with the actions and the entry's own past, then takes up and drops groups."""
        actions, constant = self._actions, self._in_present == self._history.width
        groups = [(self._in_present == each, self._in_record == each) for each in range(self._size)]
        columns = constant | actions | groups[entry][0] | groups[entry][1]
        miss = least_squares(x, y, columns)[1]
        for group in (group for pair in groups for group in pair):
            if (fuller := least_squares(x, y, columns | group)[1]) < (1 - LEAST_GAIN) * miss - LEAST_MISS:
                columns, miss = columns | group, fuller
        for group in (*groups[entry], actions):
            chance = len(y) ** (int(group.sum()) / len(y) / 2)  # by the Bayesian information criterion
            if (sparser := least_squares(x, y, columns & ~group)[1]) < chance * miss:
                columns, miss = columns & ~group, sparser
        return columns

    def _is_curved(self, x: Tensor, y: Tensor) -> bool:
        """Judged without the earlier changes, from which any smooth motion can be continued for a step."""
        plain = x[:, self._actions | (self._in_present >= 0)]
        curved = torch.cat([plain, _products(x[:, self._in_present >= 0])], -1)
        return bool(least_squares(plain, y)[1] - least_squares(curved, y)[1] > MOST_CURVED)

    def _reward_inputs(self, features: Tensor) -> Tensor:
        start = features.shape[-1] - self._size - self._history.size
        latest = features[..., start : start + self._history.width]
        return F.pad(torch.cat([features[..., -self._size :], latest], -1), (0, 1), value=1.0)


def _products(x: Tensor) -> Tensor:
    """Of each pair of its columns."""
    left, right = torch.triu_indices(x.shape[1], x.shape[1])
    return x[:, left] * x[:, right]
