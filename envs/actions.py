"""The agent's flat actions as members of the env's own space."""

from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from steadydream.envs.arrays import can_reshape, is_within_space, to_array
from steadydream.envs.tree import SUPPORTED, Leaf, assemble, categories, label, one_hots, pick, require_structure, walk
from steadydream.errors import UsageError

LARGEST_BOUND = 1e30  # envs write "unbounded" as the largest float, too


class ActionCodec:
    """A flat action is `continuous` entries in [-1, 1], then a one-hot vector for each of `choices`."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space, self.continuous = space, 0
        self.choices: list[int] = []
        self.parts: list[tuple[Leaf, slice]] = []  # each leaf's stretch of the continuous entries or of the choices
        for path, leaf in walk(space):
            if not isinstance(leaf, Leaf):
                raise UsageError(f"{label('action', path)} has the space {leaf!r}, which is not supported. {SUPPORTED}")
            if isinstance(leaf, spaces.Box):
                if not leaf.is_bounded() or np.abs([leaf.low, leaf.high], dtype=float).max(initial=0) > LARGEST_BOUND:
                    raise UsageError(
                        f"{label('action', path)} has the unbounded space {leaf}. Give it a finite low and high."
                    )
                self.parts.append((leaf, slice(self.continuous, self.continuous + leaf.low.size)))
                self.continuous += leaf.low.size
            else:
                counts = (
                    [2] * spaces.flatdim(leaf) if isinstance(leaf, spaces.MultiBinary) else categories(leaf)[0].tolist()
                )
                self.parts.append((leaf, slice(len(self.choices), len(self.choices) + len(counts))))
                self.choices += counts
        self.size = self.continuous + sum(self.choices)
        self._edges = (self.continuous + np.cumsum([0, *self.choices])).tolist()
        if not self.size:
            raise UsageError(f"the action space {space} is empty")

    def encode(self, action: Any, name: str = "action", leading: tuple[int, ...] = (), clip: bool = True) -> np.ndarray:
        """A ValueError names a part that does not fit. Without `clip`, so does a value beyond the bounds of a Box."""
        if not clip:
            require_structure(action, self.space)
        flat = np.zeros((*leading, self.size), np.float32)
        for (path, _), (leaf, part) in zip(walk(self.space), self.parts, strict=True):
            try:
                value = to_array(pick(action, path)).astype(np.float64, copy=False)
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(f"{label(name, path)} is missing or is not an array of numbers") from error
            if not can_reshape(value.shape[len(leading) :], leaf.shape or ()):
                raise ValueError(f"{label(name, path)} has shape {value.shape}, which does not fit {leaf}")
            if np.isnan(value).any():
                raise ValueError(f"{label(name, path)} holds NaN or a masked value")
            if not (clip or is_within_space(value.reshape(-1, *(leaf.shape or ())), leaf, "action").all()):
                raise ValueError(f"{label(name, path)} is {value}, which is outside its space, {leaf}")
            value = value.reshape(*leading, -1)
            if isinstance(leaf, spaces.Box):
                low, high = leaf.low.ravel().astype(np.float64), leaf.high.ravel().astype(np.float64)
                flat[..., part] = 2 * (value.clip(low, high) - low) / np.where(high > low, high - low, 1) - 1
                continue
            picks = value - (0 if isinstance(leaf, spaces.MultiBinary) else categories(leaf)[1])
            counts = np.array(self.choices[part])
            if ((picks < 0) | (picks >= counts) | (picks != picks.round())).any():
                raise ValueError(f"{label(name, path)} is {value}, which does not fit {leaf}")
            flat[..., self._edges[part.start] : self._edges[part.stop]] = one_hots(picks, counts)
        return flat

    def decode(self, action: np.ndarray) -> Any:
        """It keeps any leading axes."""
        picks = np.empty((*action.shape[:-1], len(self.choices)), np.int64)
        for index, (start, end) in enumerate(pairwise(self._edges)):
            picks[..., index] = action[..., start:end].argmax(-1)
        return assemble(self.space, (self._decode_leaf(leaf, action, picks, part) for leaf, part in self.parts))

    @staticmethod
    def _decode_leaf(leaf: Leaf, action: np.ndarray, picks: np.ndarray, part: slice) -> Any:
        shape = (*action.shape[:-1], *(leaf.shape or ()))
        if isinstance(leaf, spaces.Box):
            share = (action[..., part].astype(np.float64).reshape(shape) + 1) / 2
            value = leaf.low * (1 - share) + leaf.high * share
            value = value if leaf.low.dtype.kind == "f" else value.round()
            return np.asarray(np.minimum(np.maximum(value, leaf.low), leaf.high), leaf.dtype)
        values = picks[..., part].reshape(shape) + (0 if isinstance(leaf, spaces.MultiBinary) else leaf.start)
        return int(values) if isinstance(leaf, spaces.Discrete) and not shape else values.astype(leaf.dtype)
