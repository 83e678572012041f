"""The global generators of NumPy, Python and torch, kept apart for each copy of an env."""

import random
import sys
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

TRAINING_SEEDS, EVALUATION_SEEDS, MAKING_SEEDS = 0, 1, 2  # keys that keep these uses of a run's seed apart


def derive_seed(*keys: int) -> int:
    """An independent seed for each tuple of keys. With seed + index, neighbouring runs would share episodes."""
    return int(np.random.SeedSequence(keys[0], spawn_key=keys[1:]).generate_state(1)[0])


class GlobalGenerators:
    """While entered, global draws come from this object, and seeding them touches no one else."""

    def __init__(self, seed: int) -> None:
        self._states: list[Any] = [np.random.MT19937(seed), random.Random(seed).getstate()]
        self._access: list[tuple[Any, Any]] = [
            (get_bit_generator, set_bit_generator),
            (random.getstate, random.setstate),
        ]
        if torch := sys.modules.get("torch"):  # an env's own process has it only if the env uses it
            self._states.append(torch.Generator().manual_seed(seed).get_state())
            self._access.append((torch.default_generator.get_state, torch.default_generator.set_state))

    def __enter__(self) -> None:
        self._numpy_state = np.random.get_state(legacy=False)
        self._swap()

    def __exit__(self, *_: Any) -> None:
        self._swap()
        if self._numpy_state["has_gauss"]:  # set_bit_generator clears the cached Gaussian. set_state is slow.
            np.random.set_state(self._numpy_state)

    def _swap(self) -> None:
        for index, (get_state, set_state) in enumerate(self._access):
            outside = get_state()
            set_state(self._states[index])
            self._states[index] = outside
