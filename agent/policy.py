"""A trained agent, for use in the user's own loop."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from steadydream.acting import Repeated
from steadydream.alarm import Chart, calibrate, fold_in, is_telling, signs
from steadydream.behavior.agent import Agent
from steadydream.envs.masks import MaskReader, allows
from steadydream.envs.stream import TimeStep
from steadydream.envs.tree import unbatch
from steadydream.errors import UsageError, warn
from steadydream.forecast import Future, forecast
from steadydream.logs.datasets import open_dataset
from steadydream.logs.episodes import read_episodes
from steadydream.modes import default_modes
from steadydream.records import Rows, State, to_rows
from steadydream.transition.base import Transition
from steadydream.world.rssm import Observed

Act = Callable[[State, Rows], tuple[State, torch.Tensor, Observed]]


class PolicyState(NamedTuple):
    """What a policy carries from step to step, for each of B envs. All zeros start an episode."""

    h: np.ndarray
    history: np.ndarray
    s: np.ndarray
    action: np.ndarray  # the last one, encoded
    held: np.ndarray  # for how many steps it has been sent


class Policy:
    """Call `reset` at the start of each episode, and `act` at every step of the env."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self.config, self._device = agent, agent.config, agent.device
        self.observation_space, self.action_space = agent.spaces.observation.space, agent.spaces.action.space
        self._masks = MaskReader(self.observation_space, agent.spaces.action, self.config.action_masks is not False)
        self._expects_masks = agent.world.mask_head is not None
        self._act = {
            guess: Repeated(partial(agent.act, sample=False, guess_mask=guess), agent) for guess in (False, True)
        }
        self._chart: Chart | None = None
        self.reset()

    @property
    def transition(self) -> Transition:
        """The recurrent core: a `GatedTransition` under default settings."""
        return self._agent.core

    @property
    def uncertainty(self) -> float | None:
        """How unfamiliar the last step was, in thresholds: above 1 the gate opens. None without an ensemble."""
        if not self.transition.has_ensemble:
            return None
        return float(self.transition.in_thresholds(self._step.uncertainty)) if self._step else 0.0

    @property
    @torch.inference_mode()
    def surprise(self) -> float:
        """How far the last observation was from the model's prediction, in nats."""
        return float(self._agent.world.rssm.surprise(self._step)) if self._step else 0.0

    @property
    def alarm(self) -> bool:
        """Whether the plant has lately behaved unlike in the episodes of `calibrate_alarm`."""
        if not self._chart:
            raise UsageError("the alarm is not calibrated: give calibrate_alarm some healthy episodes first")
        return self._chart.level(self._averages) > 1

    def calibrate_alarm(self, episodes: Any) -> None:
        """From healthy episodes that training never saw, laid out as for `train(data=...)`."""
        config = self.config
        logs = read_episodes(open_dataset(episodes), self._agent.spaces, config.action_repeat, masks=False)
        with default_modes():
            self._chart = calibrate(self._agent.world, logs, self._device)
        self._averages = torch.zeros(())

    def reset(self) -> None:
        self._averages = torch.zeros(())  # of the alarm's signs
        self._memory = self._blank(1)
        self._step: Observed | None = None  # an episode's first observation follows no step
        self._applied: list[np.ndarray] = []  # the encoded actions since the last decision

    def act(self, observation: Any, mask: Any = None, *, applied: Any = None) -> Any:
        """The likeliest action, in the env's own space. It is held for `action_repeat` calls, as in training.

        `mask` is the env's `info["action_mask"]`. A policy that trained with masks guesses one that is not given.
        `applied` is the action that really led to this observation, if it was not the policy's own.
        """
        memory, codec, since = self._memory, self._agent.spaces.action, self._applied
        if mask is not None and not codec.choices:
            raise ValueError("a mask needs discrete actions. To pass the last action, write applied=")
        if started := memory.held[0] > 0:
            since = [*since, memory.action[0].copy() if applied is None else codec.encode(applied, "applied")]
        led = np.mean(since, 0) if len(since) > 1 else since[0] if since else memory.action[0]
        observed = self._advance(memory, [observation], [led], [mask], self._act.__getitem__)
        self._applied = [] if observed else since
        if observed and started:
            self._step = observed
            if self._chart and is_telling(self._agent.world, observed):
                with default_modes(), torch.inference_mode():
                    deviation = signs(self._agent.world, observed)[0].cpu() - self._chart.usual
                    self._averages = fold_in(self._averages, deviation)
        return codec.decode(memory.action[0])

    def imagine(
        self, actions: Any = None, *, steps: int | None = None, samples: int | None = None, seed: int | None = None
    ) -> Future:
        """What follows the latest observation under these actions, one a step, or under its own for so many `steps`.

        It is the likeliest future, or so many random `samples`, which a `seed` repeats. The policy's state stays.
        """
        if (actions is None) == (steps is None):
            raise ValueError("give either actions, or steps for the policy's own actions")
        if not self._memory.held[0]:
            raise ValueError("imagine starts from the latest observation, so call act first")
        encoded = None if actions is None else self._encode(actions)
        steps = steps if encoded is None else len(encoded)
        for name, value, least in (("steps", steps, 1), ("samples", samples, 1), ("seed", seed, 0)):
            if value is not None and not (isinstance(value, int | np.integer) and least <= value < 2**63):
                raise ValueError(f"{name} is {value!r}, but it should be a whole number from {least} to 2**63")
        state = State(*(torch.from_numpy(part).to(self._device) for part in self._memory[:3]))
        if encoded is None:  # its own first action is the one that `act` returned, for the rest of that decision
            encoded = self._to_tensor([self._memory.action[0]] * (self.config.action_repeat - len(self._applied)))
        seed, applied = secrets.randbits(63) if seed is None else seed, self._to_tensor(self._applied)
        with default_modes():
            return forecast(self._agent, state, applied, encoded, int(steps or 0), samples, seed)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """Actions for a batch of observations, or for one, and the state to pass next, as in Stable-Baselines3.

        It leaves the state of `act` alone.
        """
        batch = unbatch(self.observation_space, observation)
        observations, masks = ([observation], [action_masks]) if batch is None else (batch, action_masks)
        count = len(observations)
        memory = self._blank(count) if state is None else PolicyState(*map(np.array, state))
        for name, given in (("state", memory.held), ("episode_start", episode_start), ("action_masks", masks)):
            if given is not None and (size := len(given) if isinstance(given, Sized) else 1) != count:
                raise ValueError(f"there are {count} observations, but {name} is for {size}")
        if episode_start is not None:
            for part in memory:
                part[np.ravel(episode_start).astype(bool)] = 0
        masks, act = [None] * count if masks is None else masks, partial(self._agent.act, sample=not deterministic)
        self._advance(
            memory, observations, memory.action, masks, lambda guess: partial(act, guess_mask=guess), allow_empty=True
        )
        actions = [self._agent.spaces.action.decode(each) for each in memory.action]
        if batch is None:
            return actions[0], memory
        empty: Any = create_empty_array(self.action_space, count)
        return concatenate(self.action_space, actions, empty), memory

    def _encode(self, actions: Any) -> torch.Tensor:
        """A list of actions, or arrays that are nested as the space is, with the steps first."""
        if isinstance(actions, Mapping) or (isinstance(actions, tuple) and isinstance(self.action_space, Tuple)):
            actions = unbatch(self.action_space, actions)
        if not isinstance(actions, Iterable) or isinstance(actions, str):
            raise ValueError("actions must hold one action for each step: put a single one in a list")
        encoded = [self._agent.spaces.action.encode(each, f"actions[{index}]") for index, each in enumerate(actions)]
        if not encoded:
            raise ValueError("actions is empty")
        return self._to_tensor(encoded)

    def _to_tensor(self, actions: list[np.ndarray]) -> torch.Tensor:
        stacked = np.array(actions, np.float32).reshape(len(actions), self._agent.spaces.action.size)
        return torch.from_numpy(stacked).to(self._device)

    def _blank(self, count: int) -> PolicyState:
        state, action_size = self._agent.world.rssm.initial(count), self._agent.spaces.action.size
        return PolicyState(
            h=state.h.cpu().numpy(),
            history=state.history.cpu().numpy(),
            s=state.s.cpu().numpy(),
            action=np.zeros((count, action_size), np.float32),
            held=np.zeros(count, np.int64),
        )

    def _advance(
        self,
        memory: PolicyState,
        observations: Sequence[Any],
        led: Any,
        masks: Sequence[Any],
        actor: Callable[[bool], Act],
        allow_empty: bool = False,
    ) -> Observed | None:
        """Changes `memory` in place. `led` holds the action that led to each observation.
        `actor` gives the function that acts, for whether it is to guess the mask. `allow_empty` accepts an all-zero
        mask, which a vector env gives with a terminal observation.

        Returns the step of the envs that decide anew, if any do.
        """
        agent, deciding, time_steps, unmasked = self._agent, [], [], True
        for index, (observation, mask) in enumerate(zip(observations, masks, strict=True)):
            legal = self._masks.read(observation, mask, allow_empty=allow_empty)
            action, held = memory.action[index], memory.held[index]
            if held % self.config.action_repeat == 0 or not (legal is None or allows(legal, action)):
                unmasked &= legal is None
                legal = self._masks.all_legal if legal is None else legal
                deciding.append(index)
                vector, image = agent.spaces.observation.encode(observation)
                time_steps.append(TimeStep(vector, image, led[index], 0.0, first=not held, terminal=False, legal=legal))
        np.add(memory.held, 1, out=memory.held)
        if not deciding:
            return None
        if unmasked and self._expects_masks:
            self._expects_masks = False
            warn("this policy trained with action masks and got none. It guesses them, so an action may be illegal.")
        chosen = slice(None) if len(deciding) == len(observations) else deciding
        state = State(*(torch.from_numpy(part[chosen].copy()).to(self._device) for part in memory[:3]))
        state, actions, observed = actor(unmasked)(state, to_rows(time_steps, self._device))
        for own, new in zip(memory[:3], state, strict=True):
            own[chosen] = new.cpu().numpy()
        memory.action[chosen] = actions.cpu().numpy()
        memory.held[chosen] = 1
        return observed
