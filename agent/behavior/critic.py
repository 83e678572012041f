"""The action-value critic, for any mixture of continuous and discrete actions."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.config import Config, ModelConfig
from steadydream.envs.actions import ActionCodec
from steadydream.maths import quartiles, side_by_side
from steadydream.readouts import Relative

QUARTILES_TO_STD, QUARTILES_TO_RANGE = 0.74, 2.4  # for a normal distribution; the range is of its central 90%
LINEAR_STDS = 2.0  # the readout is about linear within this many standard deviations of the median return
MAX_ERROR = 30.0  # a larger relative error has the same gradient
MIN_STD = 0.3  # in typical rewards, since the quartiles of sparse returns coincide
MIN_RELATIVE_STD = 0.2  # of the median. With less, the outputs cannot follow a drift that is common to all returns.
STATISTICS_RATE = 0.05


class QNetworks(nn.Module):
    """Independent MLPs with LayerNorm and ReLU, evaluated with one batched product per layer.

    They share a linear projection of the first `memory_size` features, which makes their first layers small. It
    starts at zero, so values start as functions of the present state alone.
    """

    def __init__(self, feature_size: int, memory_size: int, action: ActionCodec, config: ModelConfig) -> None:
        super().__init__()
        self.projection = nn.Parameter(torch.zeros(min(memory_size, config.critic_memory), memory_size))
        input_size = len(self.projection) + feature_size - memory_size + action.continuous
        sizes = [input_size, *[config.units] * config.layers, 1 + sum(action.choices)]
        self.weights = nn.ParameterList(
            nn.init.normal_(torch.empty(config.critics, m, n)).div_(n**0.5) for n, m in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(config.critics, 1, size) for size in sizes[1:])
        nn.init.normal_(self.biases[0], std=input_size**-0.5)  # or LayerNorm would discard the input's magnitude
        nn.init.zeros_(self.weights[-1])
        self._feature_sizes, self._continuous = [memory_size, feature_size - memory_size], action.continuous

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[critics, ..., 1 + K]. The outputs do not depend on the discrete part of `action`."""
        memory, present = features.split(self._feature_sizes, -1)
        x = torch.cat([F.linear(memory, self.projection), present, action[..., : self._continuous]], -1)
        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        x = x.flatten(0, -2).expand(len(last_weight), -1, -1)
        for weight, bias in hidden:
            x = F.relu(F.layer_norm(torch.baddbmm(bias, x, weight.mT), bias.shape[-1:]))
        return (
            torch.baddbmm(last_bias, x, last_weight.mT)
            .to(last_bias.dtype)
            .view(len(x), *features.shape[:-1], last_bias.shape[-1])
        )


class Critic(nn.Module):
    """Q(features, action), by several networks and their target networks.

    The continuous action is an input. The outputs are a baseline, then an advantage for each value of each discrete
    choice; Q adds those of the chosen values (Wang et al., 2016). Returns are standardised by their running median
    and quartiles, and the last layer compensates for each change in those (PopArt: van Hasselt et al., 2016).
    """

    median: Tensor
    std: Tensor
    warmup_updates: Tensor  # still to be made before the actor trains. A migrated checkpoint has an untrained critic.

    def __init__(self, feature_size: int, memory_size: int, action: ActionCodec, config: Config) -> None:
        super().__init__()
        self.continuous, self.choices, self.pessimism = action.continuous, action.choices, config.behavior.pessimism
        self.online = QNetworks(feature_size, memory_size, action, config.model)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.readout = Relative(LINEAR_STDS, MAX_ERROR)
        self.register_buffer("median", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))
        self.register_buffer("warmup_updates", torch.tensor(0))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Q by the target networks. The gradient reaches the inputs and no weights."""
        return self.decode_value(self.target(features, action), action)

    def decode_value(self, outputs: Tensor, action: Tensor) -> Tensor:
        """Q, interpolated from the networks' mean to their minimum by `behavior.pessimism`."""
        selected = self._select(outputs, action)
        combined = torch.lerp(selected.mean(0), selected.min(0).values, self.pessimism)
        return torch.addcmul(self.median, self.readout.mean(combined), self.std)

    def compute_loss(self, features: Tensor, action: Tensor, returns: Tensor) -> Tensor:
        selected = self._select(self.online(features, action), action)
        return self.readout.loss(selected, (returns - self.median) / self.std).mean(0)

    def get_return_range(self) -> Tensor:
        """At least one typical reward, so that dividing by it does not amplify noise."""
        return (self.std * (QUARTILES_TO_RANGE / QUARTILES_TO_STD)).clamp_min(1)

    @torch.no_grad()
    def update_statistics(self, returns: Tensor, weights: Tensor) -> None:
        """Values within the linear range of the readout stay unchanged; the others shift slightly."""
        low, middle, high = quartiles(returns, weights)
        median = self.median.lerp(middle, STATISTICS_RATE)
        variance = (QUARTILES_TO_STD * (high - low)).square() + (MIN_RELATIVE_STD * middle).square() + MIN_STD**2
        std = self.std.square().lerp(variance, STATISTICS_RATE).sqrt()
        for networks in (self.online, self.target):
            networks.weights[-1].mul_(self.std / std)
            networks.biases[-1].mul_(self.std / std)[..., 0].add_((self.median - median) / std / LINEAR_STDS)
        self.median.copy_(median)
        self.std.copy_(std)

    def _select(self, outputs: Tensor, action: Tensor) -> Tensor:
        """[critics, ..., 1]: the baseline plus the centred advantage of each chosen value."""
        if not self.choices:
            return outputs
        one_hots = action[..., self.continuous :].split(self.choices, -1)
        centred = side_by_side([each - 1 / each.shape[-1] for each in one_hots])
        return (outputs * F.pad(centred, (1, 0), value=1.0)).sum(-1, keepdim=True)
