"""Acting in the real envs, and feeding the replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from torch import Tensor

from steadydream.acting import Repeated
from steadydream.behavior.agent import Agent
from steadydream.envs.copies import AnyStream, advance
from steadydream.envs.generators import TRAINING_SEEDS, derive_seed
from steadydream.envs.info import InfoMeans
from steadydream.envs.masks import allows
from steadydream.envs.stream import Stream, TimeStep
from steadydream.errors import DivergenceError, RunError, explain
from steadydream.preflight.origin import Teacher
from steadydream.records import Rows, State, to_rows
from steadydream.storage.replay import Replay
from steadydream.training.explorer import Explorer

FIRST_REFIT, REFIT_GROWTH, REFIT_ENTRIES = 50, 1.1, 2**20  # of the standardiser: rows, their growth, and its budget


class Collector:
    """Starts a new episode in each env, also on resuming, so that the seam in the replay is an ordinary reset."""

    def __init__(self, agent: Agent, replay: Replay, streams: list[AnyStream], time_limit: int | None) -> None:
        self.agent, self.replay, self.streams = agent, replay, streams
        self.time_limit = time_limit  # in steps, if the env declares one
        self.teacher: Teacher | None = None  # it controls the only env, for as long as it is set
        self.info = InfoMeans()
        for stream in streams:
            self._reseed(stream)
        self._state = agent.world.rssm.initial(len(streams))
        self._actions = np.zeros((len(streams), agent.spaces.action.size), np.float32)
        self._episodes = np.zeros((len(streams), 2))
        self._latest: list[TimeStep] = []
        self._refit_at = 0.0
        self._explorer = Explorer(agent, replay)
        self._take_in = Repeated(partial(_take_in, agent), agent)

    def collect(self) -> tuple[int, list[tuple[float, float]]]:
        """One time step of each env. Returns the steps taken, and the return and length of each episode that ended."""
        if len(self.replay) >= FIRST_REFIT and self.replay.end >= self._refit_at:
            self._refit_at = REFIT_GROWTH * self.replay.end
            refit_scales(self.agent, self.replay)
        if self.teacher is not None and not self.streams[0].ended:
            self._actions[0] = self._ask(self.teacher)
        time_steps = advance(self.streams, dict(enumerate(self._actions)))
        rows = to_rows(time_steps, self.agent.device)
        self._state, actions = self._take_in(self._state, rows)
        self._actions = actions.cpu().numpy().copy()
        if not np.isfinite(self._actions).all():
            raise DivergenceError
        self.replay.add(rows, self._state.memory())
        self._latest = time_steps
        self._explorer.steer(self._actions, self._state, time_steps)
        ended = []
        for index, (episode, time_step) in enumerate(zip(self._episodes, time_steps, strict=True)):
            episode += time_step.reward, time_step.steps
            self.info.add(index, time_step.info, time_step.last)
            decisions = float(episode[1]) / self.agent.config.action_repeat
            truncated = time_step.last and not time_step.terminal
            self.agent.discount.observe_episode(decisions, truncated, declared=episode[1] == self.time_limit)
            if time_step.last:
                ended.append((float(episode[0]), float(episode[1])))
                episode.fill(0)
        return sum(time_step.steps for time_step in time_steps), ended

    def position(self, stream: AnyStream) -> tuple[State, np.ndarray]:
        """The agent's state in that stream's episode, and its next action."""
        index = self.streams.index(stream)
        return self._state.at(slice(index, index + 1)), self._actions[index]

    @contextmanager
    def lend(self, streams: list[AnyStream]) -> Iterator[None]:
        """Streams that are between episodes. They get new seeds afterwards, or training would repeat itself."""
        yield
        for stream in streams:
            self._reseed(stream)

    def _reseed(self, stream: AnyStream) -> None:
        stream.restart(derive_seed(self.agent.config.seed, TRAINING_SEEDS, self.streams.index(stream), self.replay.end))

    def _ask(self, teacher: Teacher) -> np.ndarray:
        """Only now, when its action is due, so that a failure loses no step."""
        (stream,), (latest,) = self.streams, self._latest
        assert isinstance(stream, Stream)
        try:
            if latest.first:
                teacher.reset()
            action = self.agent.spaces.action.encode(teacher.act(stream.observation), "its action", clip=False)
        except Exception as error:  # the user's own controller may raise anything
            raise RunError(f"the teacher failed: {explain(error)}") from error
        if not allows(latest.legal, action):
            raise RunError("the teacher chose an action that the env's mask forbids")
        return action


def _take_in(agent: Agent, state: State, rows: Rows) -> tuple[State, Tensor]:
    agent.world.update_scales(rows)
    return agent.act(state, rows, sample=True)[:2]


def refit_scales(agent: Agent, replay: Replay) -> None:
    """From the replay, unless the scales rest on far more data, as those from another run do."""
    standardizer, size = agent.world.encoder.standardizer, agent.spaces.observation.size
    if size and 2 * replay.end * replay.envs >= standardizer.count:
        slots, most = replay.slots(replay.start, replay.end).flatten(), max(FIRST_REFIT, REFIT_ENTRIES // size)
        if len(slots) > most:
            slots = slots[np.random.default_rng(replay.end).choice(len(slots), most, replace=False)]
        standardizer.refit(replay.rows.vector[slots])
