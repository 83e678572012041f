"""When collecting stops sampling the policy: to probe for states that the replay lacks."""

import math

import numpy as np
import torch

from steadydream.behavior.agent import Agent
from steadydream.behavior.exploration import CANDIDATES, choose_probe, held_actions, with_slips
from steadydream.envs.masks import allows
from steadydream.envs.stream import TimeStep
from steadydream.modes import default_modes
from steadydream.records import State
from steadydream.storage.replay import Replay

PHASE, LONGEST_PROBE = 200, 25  # decisions
SEEN_ROWS = 512
# Past `behavior.exploration_steps` and this many non-zero rewards, the share of probing falls with this power.
ENOUGH_REWARDS, DECAY = 20, 0.8


class Explorer:
    """Each env collects in phases, which also end with an episode. In some phases, one probe follows another.

    Where a probe soon ends the episode, probing thus takes few of the steps.
    """

    def __init__(self, agent: Agent, replay: Replay) -> None:
        self.agent, self.replay = agent, replay
        self._left = [0] * replay.envs  # of each env's phase
        self._probes: dict[int, list[np.ndarray]] = {}  # the actions to come, for each env that probes
        self._owed = 0.0  # phases of probing. Drawn at random, a short run might get none, or nothing else.
        self._decisions = self._episodes = 0

    def steer(self, actions: np.ndarray, state: State, time_steps: list[TimeStep]) -> None:
        """Replace the policy's `actions`, [envs, A], where an env probes and its mask allows."""
        for index, time_step in enumerate(time_steps):
            self._decisions += 1
            self._episodes += time_step.first
            self._left[index] -= 1
            if time_step.first or self._left[index] <= 0:
                self._begin_phase(index)
            if index in self._probes and not time_step.last:
                self._probes[index] = self._probes[index] or self._plan(state.at(slice(index, index + 1)))
                if allows(time_step.legal, action := self._probes[index].pop(0)):
                    actions[index] = action

    def _begin_phase(self, index: int) -> None:
        self._left[index] = PHASE
        self._probes.pop(index, None)
        world = self.agent.world
        enough = self.agent.config.behavior.exploration_steps
        plenty = min(self.replay.end * self.replay.envs / enough, float(world.reward_scale.count) / ENOUGH_REWARDS)
        self._owed += self.agent.config.behavior.exploration / max(1, plenty) ** DECAY
        if self._owed >= 1:
            self._owed -= 1
            self._probes[index] = []

    @default_modes()
    @torch.inference_mode()
    def _plan(self, state: State) -> list[np.ndarray]:
        agent = self.agent
        length = min(LONGEST_PROBE, math.ceil(2 * self._decisions / self._episodes))
        candidates = held_actions(agent.actor, length, CANDIDATES, agent.device)
        seen = self.replay.sample(SEEN_ROWS, 0).rows
        probe = choose_probe(agent, state, candidates, seen)
        if agent.actor.choices and not agent.world.has_ended:
            probe = with_slips(agent.actor, probe)
        return list(probe.cpu().numpy())
