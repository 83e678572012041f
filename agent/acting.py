"""Acting step after step. On a CPU, a small agent's step is replayed from a tape."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from steadydream.behavior.agent import Agent
from steadydream.fusion import fixed_shapes
from steadydream.modes import default_modes
from steadydream.recording import Recorder
from steadydream.records import Rows, State
from steadydream.tape import Tape
from steadydream.transition.cores import CORES

R = TypeVar("R")
EAGER_CALLS = 50  # a recording costs about as much as these


class Repeated(Generic[R]):
    """A function of a state and rows that keep their shapes. Its result holds only until the next call."""

    def __init__(self, function: Callable[[State, Rows], R], agent: Agent) -> None:
        self._function, self._calls = function, 0
        config = agent.config
        self._is_suited = config.capture and agent.device.type == "cpu" and config.core in CORES
        self._recording: tuple[list[tuple[int, Tensor]], Tape, R] | None = None

    def __call__(self, state: State, rows: Rows) -> R:
        self._calls += 1
        if not self._is_suited or self._calls <= EAGER_CALLS or rows.image.numel():
            return self._function(state, rows)
        if not self._recording:
            self._recording = self._record(state, rows)
            return self._recording[2]
        (inputs, tape, result), given = self._recording, (*state, *rows)
        with torch.inference_mode():
            for index, target in inputs:
                target.copy_(given[index])
        tape()
        return result

    def __getstate__(self) -> dict[str, Any]:
        """A tape is bound to this agent's memory, so a copy makes its own."""
        return vars(self) | {"_recording": None}

    @default_modes()
    def _record(self, state: State, rows: Rows) -> tuple[list[tuple[int, Tensor]], Tape, R]:
        inputs = [each.clone() for each in (*state, *rows)]
        with fixed_shapes(), Recorder(torch.device("cpu"), keep=True) as recorder:
            result = self._function(State(*inputs[: len(state)]), Rows(*inputs[len(state) :]))
        assert not recorder.obstacle, recorder.obstacle
        assert not recorder.flags
        return [pair for pair in enumerate(inputs) if pair[1].numel()], Tape(recorder.calls, result), result
