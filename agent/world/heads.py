"""What the world model predicts besides observations."""

import torch
from torch import Tensor, nn

from steadydream.config import ModelConfig
from steadydream.layers import MLP, Dense
from steadydream.readouts import Relative, make_readout
from steadydream.records import Rows
from steadydream.world.history import History
from steadydream.world.scaling import RewardScale


class RewardHead(nn.Module):
    """The scaled reward for arriving in a state by an action: one if the episode goes on there, and one if it ends.

    Kept apart, a prize or a penalty at the end does not blur into the steps before it, and no dream is paid it twice.
    The action also multiplies the hidden layer. A reward such as "the action matches the cue" correlates with neither
    alone, so a plain network starts on a plateau.
    """

    def __init__(self, features: int, action_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.hidden, self.gain = Dense(features, config.units), nn.Linear(action_size, config.units)
        nn.init.normal_(self.gain.weight)
        self._kinds = 2 if config.readout == "relative" else 1  # or one output serves both
        self.output = MLP(config.units, config.units, 0, self._kinds * config.bins, scale=0.0)
        self.readout = make_readout(config, Relative(unit=1.0))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[..., 2]"""
        return self.readout.mean(self._outputs(features, action)).expand(*action.shape[:-1], 2)

    def loss(self, features: Tensor, rows: Rows, scale: RewardScale) -> Tensor:
        """[T, B]. A reward that has not recurred pulls with bounded force, for as long as it is not met."""
        both, reward, limit = self._outputs(features, rows.action), scale(rows.reward), scale.limit()
        outputs = torch.where(rows.terminal.unsqueeze(-1), both[..., -1, :], both[..., 0, :])
        guess = self.readout.mean(outputs.detach())
        reach = limit + guess.abs()
        target = torch.where(reward.abs() > limit, reward.clamp(guess - reach, guess + reach), reward)
        return self.readout.loss(outputs, target)

    def _outputs(self, features: Tensor, action: Tensor) -> Tensor:
        return self.output(self.hidden(features) * (1 + self.gain(action))).unflatten(-1, (self._kinds, -1))


class TraceHead(nn.Module):
    """Asks h for a fading sum of the episode's earlier observations.

    A contractive core forgets whatever no loss asks for, and a delayed reward alone asks too faintly.
    """

    def __init__(self, state: int, vector: int, history: History) -> None:
        super().__init__()
        self._decay, self._gain = history.decay, history.gain
        self.readout = MLP(state, state, 0, vector, scale=0.0)

    def loss(self, h: Tensor, vector: Tensor, first: Tensor) -> Tensor:
        """All are [T, B, ...]. What came before the sequence is taken from the head's own first guess."""
        guess = self.readout(h)
        traces = [guess[0].detach()]
        additions = self._gain * vector[:-1]
        for addition, goes_on in zip(additions, ~first[1:, :, None], strict=True):
            traces.append(addition.add(traces[-1], alpha=self._decay) * goes_on)
        return (guess - torch.stack(traces)).square().mean()
