"""Any observation as one vector and one stack of images."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from steadydream.envs.arrays import FLOAT32_MAX, can_reshape, to_array
from steadydream.envs.images import IMAGE_SIDE, ImageCodec, is_image
from steadydream.envs.tree import SUPPORTED, Leaf, Path, assemble, categories, label, one_hots, pick, walk
from steadydream.errors import UsageError


class Choice(NamedTuple):
    """A discrete variable within the vector."""

    entries: range  # one-hot
    is_bit: bool  # then it has one entry, which may also be 0


class ObservationCodec:
    """Images are resized and stacked by channel. Other numbers are flattened, with discrete values one-hot."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self.left_out = [label("observation", path) for path, part in walk(space) if not isinstance(part, Leaf)]
        parts = [(path, part) for path, part in walk(space) if isinstance(part, Leaf)]
        self.images = [
            (path, leaf, ImageCodec(leaf, label("observation", path)))
            for path, leaf in parts
            if isinstance(leaf, spaces.Box) and is_image(leaf)
        ]
        self.vectors = [(path, leaf) for path, leaf in parts if not is_image(leaf)]
        self.size = sum(spaces.flatdim(leaf) for _, leaf in self.vectors)
        self.channels = sum(codec.channels for *_, codec in self.images)
        self.pixels = sum(max(leaf.low.size, codec.channels * IMAGE_SIDE**2) for _, leaf, codec in self.images)
        self.choices = self._find_choices()
        self.discrete_entries = {entry for choice in self.choices for entry in choice.entries}
        if not self.size and not self.channels:
            raise UsageError(f"the observation space {space} has nothing that can be read. {SUPPORTED}")

    def names(self) -> list[str]:
        """A name for each entry of the vector."""
        return [
            f"{'.'.join(map(str, path)) or 'observation'}[{index}]"
            for path, leaf in self.vectors
            for index in range(spaces.flatdim(leaf))
        ]

    def limits(self) -> np.ndarray:
        """[2, size]: the least and the most that the space declares for each entry of the vector."""
        boxes = [spaces.flatten_space(leaf) for _, leaf in self.vectors]
        pairs = [np.stack([box.low, box.high]).astype(np.float64) for box in boxes if isinstance(box, spaces.Box)]
        return np.concatenate([np.empty((2, 0)), *pairs], 1).clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)

    def encode(self, observation: Any, leading: tuple[int, ...] = ()) -> tuple[np.ndarray, np.ndarray]:
        """New arrays: float32 [*leading, size] and uint8 [*leading, channels, 64, 64].

        A ValueError names a part that does not fit.
        """
        vectors = [
            self._flatten(self._pick(observation, path, leaf, leading), path, leaf, leading)
            for path, leaf in self.vectors
        ]
        vector = np.concatenate([np.empty((*leading, 0)), *vectors], -1, dtype=np.float32)
        image, start = np.empty((*leading, self.channels, IMAGE_SIDE, IMAGE_SIDE), np.uint8), 0
        for path, leaf, codec in self.images:
            frames = self._pick(observation, path, leaf, leading)
            for index in np.ndindex(leading):
                image[index][start : start + codec.channels] = codec.encode(frames[index])
            start += codec.channels
        return vector, image

    def decode(self, vector: np.ndarray, image: np.ndarray) -> Any:
        """The inverse of `encode`, for any leading axes. A part that is left out is None."""
        found, start = {}, 0
        for path, leaf in self.vectors:
            end = start + spaces.flatdim(leaf)
            found[path], start = self._unflatten(vector[..., start:end], leaf), end
        start = 0
        for path, _, codec in self.images:
            found[path], start = codec.decode(image[..., start : start + codec.channels, :, :]), start + codec.channels
        return assemble(self.space, (found.get(path) for path, _ in walk(self.space)))

    def _find_choices(self) -> list[Choice]:
        choices, start = [], 0
        for _, leaf in self.vectors:
            size = spaces.flatdim(leaf)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                edges = (start + np.cumsum([0, *categories(leaf)[0]])).tolist()
                choices += [Choice(range(*pair), is_bit=False) for pair in pairwise(edges)]
            elif isinstance(leaf, spaces.MultiBinary) or leaf.dtype == bool:
                choices += [Choice(range(entry, entry + 1), is_bit=True) for entry in range(start, start + size)]
            start += size
        return choices

    @staticmethod
    def _unflatten(flat: np.ndarray, leaf: Leaf) -> np.ndarray:
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            counts, lowest = categories(leaf)
            flat = np.stack([each.argmax(-1) for each in np.split(flat, counts.cumsum()[:-1], -1)], -1) + lowest
        value = flat.reshape(*flat.shape[:-1], *(leaf.shape or ()))
        if isinstance(leaf, spaces.MultiBinary):
            value = value > 0.5
        elif isinstance(leaf, spaces.Box) and leaf.low.dtype.kind != "f":
            value = value.round().clip(leaf.low, leaf.high)
        return value.astype(leaf.dtype)

    @staticmethod
    def _pick(observation: Any, path: Path, leaf: Leaf, leading: tuple[int, ...]) -> np.ndarray:
        try:
            value = to_array(pick(observation, path))
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{label('observation', path)} is missing or is not an array of numbers") from error
        shape = (*leading, *(leaf.shape or ()))
        if value.shape != shape and not can_reshape(value.shape[len(leading) :], leaf.shape or ()):
            raise ValueError(f"{label('observation', path)} has shape {value.shape}, but its space has {shape}")
        if value.dtype != np.uint8 and not (np.abs(value) <= FLOAT32_MAX).all():
            raise ValueError(f"{label('observation', path)} holds NaN, an infinite value or a masked value")
        return value.reshape(shape)

    @staticmethod
    def _flatten(value: np.ndarray, path: Path, leaf: Leaf, leading: tuple[int, ...]) -> np.ndarray:
        flat = value.reshape(*leading, -1)
        if isinstance(leaf, spaces.Box | spaces.MultiBinary):
            return flat
        counts, lowest = categories(leaf)
        picks = flat.astype(np.int64) - lowest
        if ((picks < 0) | (picks >= counts)).any():
            raise ValueError(f"{label('observation', path)} is {value}, which is outside {leaf}")
        return one_hots(picks, counts)
