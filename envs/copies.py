"""Every copy of an env that a call opens. None is closed before the end, as that may disconnect the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from steadydream.envs.factory import EnvFactory
from steadydream.envs.remote import RemoteStream
from steadydream.envs.sources import layers
from steadydream.envs.stream import Stream, TimeStep
from steadydream.errors import UsageError

AnyStream = Stream | RemoteStream


class Copies:
    """The first copy is made at once, to show its spaces. It is also the first that `open` hands out."""

    def __init__(self, factory: EnvFactory) -> None:
        self.factory, self.first = factory, Stream(factory)
        # The wrappers' own `spec` would deep-copy the env's arguments, which may be a live connection.
        limits = [each._max_episode_steps for each in layers(self.first.env) if isinstance(each, TimeLimit)]
        self.time_limit: int | None = min(limits, default=None)
        self.reward_threshold: float | None = getattr(self.first.env.unwrapped.spec, "reward_threshold", None)
        self._open: list[AnyStream] = [self.first]
        self._handed_out = 0
        self._pools: list[Copies] = []
        self.stored_masks_observed: bool | None = None  # from before a resume

    @property
    def masks_observed(self) -> bool | None:
        """Whether any copy has given an action mask. None if none has been stepped."""
        flags = [self.stored_masks_observed, *(each.masks_observed for each in self._open)]
        flags += [pool.masks_observed for pool in self._pools]
        return max((flag for flag in flags if flag is not None), default=None)

    @property
    def evaluation_time_limit(self) -> int | None:
        return (self._pools[-1] if self._pools else self).time_limit

    def add_pool(self, factory: EnvFactory) -> "Copies":
        """Copies of a separate evaluation env, which are closed with these."""
        self._pools.append(Copies(replace(factory, stored_spaces=self.first.spaces)))
        return self._pools[-1]

    def open(self, count: int, action_repeat: int, processes: bool) -> list[AnyStream]:
        """So many further copies, in this process or in one process each."""
        self.first.action_repeat = action_repeat
        if processes and not self._handed_out:
            self.close()
        start, self._handed_out = self._handed_out, self._handed_out + count
        for index in range(len(self._open), self._handed_out):
            stream = (RemoteStream if processes else Stream)(self.factory, index, action_repeat)
            if isinstance(stream, Stream) and stream.env.unwrapped is self.first.env.unwrapped:
                raise UsageError("the env function returned the same env twice; it must make a new one on each call")
            self._open.append(stream)
        return self._open[start:]

    def close(self) -> None:
        while self._pools:
            self._pools.pop().close()
        while self._open:
            self._open.pop().close()

    def __enter__(self) -> "Copies":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def advance(streams: Sequence[AnyStream], actions: Mapping[int, np.ndarray]) -> list[TimeStep]:
    """Advance the streams whose indices are given, all at once if they have processes."""
    pending = [streams[index].begin(action) for index, action in actions.items()]
    time_steps = [finish() for finish in pending]
    for index, time_step in zip(actions, time_steps, strict=True):
        streams[index].masks_observed = streams[index].masks_observed or time_step.has_mask
    return time_steps
