"""The moving average of the weights that is evaluated and saved. It is steadier than the latest ones."""

import copy

from torch import Tensor

from steadydream.behavior.agent import Agent
from steadydream.layers import trainable
from steadydream.training.optimizer import flatten

YOUNG_UPDATES = 10  # after n updates the rate is at least this / (this + n), so that a young run forgets faster
MOST_LAG = 0.2  # of the averaged units behind the latest, in the latest scale. After a jump, the old ones mean nothing.


class AveragedAgent:
    """The world model and the actor are averaged. The critic is not, as its scale moves.

    The units of a typed vector are averaged too: they drift, and averaged weights fit those of their own time.
    """

    def __init__(self, latest: Agent) -> None:
        self._latest, self.agent = latest, copy.deepcopy(latest).eval()
        world, actor = trainable(self.agent.world), trainable(self.agent.actor)
        self.agent.requires_grad_(False)
        self._world, self._actor = flatten(world), flatten(actor)
        self._units = []
        if latest.world.rssm.stochastic.continuous:
            self._units = ["world.encoder.standardizer.shift", "world.encoder.standardizer.scale"]

    def update(self, world: Tensor, actor: Tensor, updates: Tensor) -> None:
        """Take in the latest weights, as `flatten` lays them out."""
        rate = (YOUNG_UPDATES / (YOUNG_UPDATES + updates)).clamp_min(self.agent.config.average_rate)
        self._world.lerp_(world, rate)
        self._actor.lerp_(actor, rate)
        for name in self._units:
            self._catch_up(name).lerp_(self._latest.get_buffer(name), rate)

    def complete(self) -> Agent:
        """The agent, with the latest of all that has no average, and its core calibrated for these weights."""
        self.agent.critic.load_state_dict(self._latest.critic.state_dict())
        for name, buffer in self._latest.named_buffers():
            if name in self._units:
                self._catch_up(name)
            else:
                self.agent.get_buffer(name).copy_(buffer)
        self.agent.world.bound_entries()
        self.agent.core.recalibrate()
        return self.agent

    def copy_latest_units(self) -> None:
        for name in self._units:
            self.agent.get_buffer(name).copy_(self._latest.get_buffer(name))

    def _catch_up(self, name: str) -> Tensor:
        latest, lag = self._latest.get_buffer(name), MOST_LAG * self._latest.world.encoder.standardizer.scale
        return self.agent.get_buffer(name).clamp_(latest - lag, latest + lag)
