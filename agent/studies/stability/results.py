"""A stability study's record on disk, and its trials read back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from steadydream.errors import UsageError
from steadydream.files import read_record
from steadydream.studies.shared.statistics import Estimate, estimate
from steadydream.studies.stability.arms import ARMS
from steadydream.studies.stability.trial import REGIMES, RESULT_NAME, Trial

DESIGN_NAME = "stability.json"


class Design(BaseModel):
    format: int = 2
    system: str
    updates: int
    seeds: list[int]

    def cells(self) -> dict[tuple[str, int], str]:
        """The folder of each regime and seed."""
        return {(regime, seed): f"data={regime}_seed={seed}" for seed in self.seeds for regime in REGIMES}

    @classmethod
    def read(cls, folder: Path) -> "Design":
        return read_record(cls, folder / DESIGN_NAME)


@dataclass(frozen=True)
class Results:
    design: Design
    seeds: list[int]  # those whose trials have all finished
    trials: dict[str, list[Trial]]  # by regime, in the order of the seeds

    @classmethod
    def read(cls, folder: Path) -> "Results":
        design = Design.read(folder)
        found = {key: trial for key, name in design.cells().items() if (trial := read_trial(folder / name))}
        seeds = [seed for seed in design.seeds if all((regime, seed) in found for regime in REGIMES)]
        if not seeds:
            raise UsageError(f"no seed in {folder} has finished; the same `stability` command continues the study")
        return cls(design, seeds, {regime: [found[regime, seed] for seed in seeds] for regime in REGIMES})

    @property
    def arms(self) -> list[str]:
        """Those that every trial has. One of format 1 lacks the agent's."""
        trials = [trial for by_seed in self.trials.values() for trial in by_seed]
        return [arm for arm in ARMS if all(arm in trial.costs for trial in trials)]

    def gather(self, regime: str, measure: Callable[[Trial], Any]) -> np.ndarray:
        """Seeds lie along the first axis."""
        return np.array([measure(trial) for trial in self.trials[regime]])

    def curves(self, regime: str, condition: str, arm: str) -> np.ndarray:
        return self.gather(regime, lambda trial: trial.rollouts[condition][arm].error)

    def errors(self, regime: str, condition: str, arm: str) -> np.ndarray:
        """Each seed's open-loop error, averaged over depth."""
        return self.curves(regime, condition, arm).mean(1)

    def opening(self, regime: str, condition: str, arm: str) -> np.ndarray:
        return self.gather(regime, lambda trial: trial.rollouts[condition][arm].open)


def read_trial(folder: Path) -> Trial | None:
    """A damaged result counts as unfinished, and so is made again."""
    with suppress(UsageError):
        return read_record(Trial, folder / RESULT_NAME)
    return None


def geometric(values: np.ndarray) -> Estimate:
    """Errors differ between seeds by factors, so they are averaged as logarithms."""
    return Estimate(*map(np.exp, estimate(np.log(values))))
