"""Values from an env, a controller or a log as arrays, and the checks that they fit their space."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from steadydream.envs.tree import Leaf

FLOAT32_MAX = float(np.finfo(np.float32).max)
# How far a value may lie beyond the bounds of a Box, as a fraction of its range. Envs often exceed observation bounds.
BOUND_TOLERANCE = {"observation": 1.0, "action": 0.01}


def to_array(value: Any) -> np.ndarray:
    """Convert to float64, with NaN for masked elements. An unmasked uint8 array keeps its dtype."""
    if isinstance(value, list | tuple) and any(isinstance(each, list | tuple | np.ma.MaskedArray) for each in value):
        value = [to_array(each) for each in value]
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.asarray(np.ma.filled(value.astype(np.float64), np.nan))
    array = np.asarray(value)
    if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]):  # one array in each element
        return to_array(list(array))
    return array if array.dtype == np.uint8 else array.astype(np.float64, copy=False)


def can_reshape(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether a reshape keeps the meaning of each element: `shape` is flat, or differs only in axes of length 1."""
    axes, expected_axes = ([size for size in each if size != 1] for each in (shape, expected))
    return axes in (expected_axes, [math.prod(expected)])


def is_within_space(values: np.ndarray, leaf: Leaf, role: str) -> np.ndarray:
    """Test each element of `values`, [..., *leaf.shape]. `role` is a key of BOUND_TOLERANCE."""
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
        tolerance = BOUND_TOLERANCE[role] * (high - low) + 1e-6 * np.abs(low)
        return (values >= low - tolerance) & (values <= high + tolerance)
    if isinstance(leaf, spaces.MultiBinary):
        return np.asarray((values == 0) | (values == 1))
    count = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.asarray((values >= leaf.start) & (values < leaf.start + count) & (values % 1 == 0))
