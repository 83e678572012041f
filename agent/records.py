"""Records passed between the parts, and the legend of shapes.

T  time along a replayed sequence     B  sequences, or envs
H  imagination horizon                N  imagined rollouts
V  entries of the vector observation  C  image channels (V or C may be 0)
A  entries of an encoded action       D, S  sizes of the recurrent and the stochastic state
K  entries of its one-hot choices

F  features: the whole state

Time comes first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadydream.envs.stream import TimeStep

HISTORY_WEIGHT = 0.2  # among the features. At full size, its many entries would drown the present ones.
ROW_DTYPES = (np.float32, np.uint8, np.float32, np.float32, np.bool_, np.bool_, np.bool_)


class Rows(NamedTuple):
    """Time steps as tensors. Each holds an observation, with the action and reward that led to it."""

    vector: Tensor  # [..., V]
    image: Tensor  # [..., C, 64, 64], uint8
    action: Tensor  # [..., A], zero where first
    reward: Tensor  # [...], zero where first
    first: Tensor  # [...], the observation came from a reset
    terminal: Tensor  # [...], the episode terminated here; a truncation does not count
    legal: Tensor  # [..., K], which values of the discrete choices may be taken next

    def at(self, index: Any) -> "Rows":
        """Indexed along the leading axes."""
        return Rows(*(each[index] for each in self))


def to_rows(time_steps: Sequence[TimeStep], device: torch.device) -> Rows:
    columns = zip(zip(*time_steps, strict=True), ROW_DTYPES, strict=False)  # a time step has further fields
    return Rows(*(torch.from_numpy(np.array(column, dtype)).to(device) for column, dtype in columns))


class State(NamedTuple):
    """What the world model knows at one time step."""

    h: Tensor  # [..., D]
    history: Tensor  # [..., any size], the latest observations and actions
    s: Tensor  # [..., S]

    def features(self) -> Tensor:
        return torch.cat([self.h, HISTORY_WEIGHT * self.history, self.s], -1)

    def memory(self) -> Tensor:
        """All that it holds of earlier time steps."""
        return torch.cat([self.h, self.history], -1)

    def at(self, index: int | slice) -> "State":
        return State(self.h[index], self.history[index], self.s[index])


class Batch(NamedTuple):
    """Replayed sequences."""

    rows: Rows  # [T + 1, B, ...]; the first row only starts the filter
    memory: Tensor  # [B, any size], the state's, cached at that first row
    held_out: Tensor  # [T, B], reserved for calibrating the gate and for scoring the linear plant
    slots: Tensor  # [T, B], where the rows lie in the replay
    weight: Tensor  # [B], each sequence's chance in a uniform draw, over its chance in this one


class Origin(NamedTuple):
    """What a run started from."""

    logged: int = 0  # rows at the start of each env's stream in the replay
    taught: bool = False  # a teacher collects the prefill
    inherited: bool = False  # the weights are those of another run


Scalars = dict[str, Tensor]
