"""The default capacity of a run, as formulas of its spaces. No other default depends on them."""

import math

from steadydream import settings
from steadydream.envs.images import IMAGE_SIDE
from steadydream.envs.spaces import Spaces

IMAGE_DIMENSION = 24  # that of the default keypoints


def count_dimensions(spaces: Spaces) -> float:
    """Continuous elements of the observation and the action, plus the bits of their discrete variables."""
    observation, action = spaces
    continuous = observation.size - len(observation.discrete_entries) + action.continuous
    sizes = [*(max(2, len(each.entries)) for each in observation.choices), *action.choices]
    return continuous + sum(map(math.log2, sizes)) + IMAGE_DIMENSION * bool(observation.channels)


def compute_capacity(spaces: Spaces) -> settings.Flat:
    """`model.history` also follows from the spaces if it is unset, and `transition.units` from `model.units`."""
    dimensions, encoded_size = count_dimensions(spaces), spaces.observation.size + spaces.action.size
    row_bytes = 4 * encoded_size + spaces.observation.channels * IMAGE_SIDE**2
    return {
        "steps": min(max(4_000 * round(dimensions - 3), 8_000), 50_000),
        "model.units": min(max(32 * round(math.sqrt(dimensions)), 64), 128),
        "steps_per_update": round(6 * max(1.0, math.sqrt(encoded_size / 64)), 1),
        "replay.capacity": min(1_000_000, 1_250_000_000 // row_bytes),
    }
