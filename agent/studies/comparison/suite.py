"""The same comparison on several envs, each in a folder of its own, and their aggregate."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from steadydream.errors import UsageError
from steadydream.files import read_record, require_empty, slug, write_text
from steadydream.studies.comparison.design import Design, digest
from steadydream.studies.comparison.results import Contrast, Results, contrasts
from steadydream.studies.shared.statistics import Estimate, estimate

SUITE_NAME = "studies.json"
Levels = tuple[int, ...]


class Suite(BaseModel):
    format: int = 1
    envs: list[str]

    def subfolders(self) -> list[str]:
        return [name if name == slug(name) else f"{slug(name)}-{digest(name)}" for name in self.envs]

    def write(self, folder: Path) -> None:
        """It may add envs to a suite that is there."""
        if not (folder / SUITE_NAME).exists():
            require_empty(folder, SUITE_NAME, "comparison on several envs")
        elif missing := [name for name in Suite.read(folder).envs if name not in self.envs]:
            raise UsageError(f"{folder} holds a comparison that also has {missing[0]}. Choose another --logdir.")
        write_text(folder / SUITE_NAME, self.model_dump_json(indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Suite":
        return read_record(cls, folder / SUITE_NAME)


def default_folder(designs: list[Design]) -> Path:
    names = sorted(design.default_folder().name for design in designs)
    return Path("runs", f"compare-{len(designs)}-envs-{digest(names)}")


@dataclass(frozen=True)
class Aggregate:
    """Areas on a scale from the lowest (0) to the highest (1) evaluation of any run on the env."""

    design: Design  # any of them, for the arms and the seeds
    by_env: dict[str, dict[Levels, Estimate]]
    overall: dict[Levels, Estimate]  # of each seed's mean over the envs, if it has them all
    contrasts: list[Contrast]


def aggregate(studies: list[Results]) -> Aggregate:
    design = studies[0].design
    if any((each.design.arms(), each.design.seeds) != (design.arms(), design.seeds) for each in studies):
        raise UsageError("the envs' comparisons differ in their seeds or values; run `compare` on all of them again")
    areas = {each.design.base["env"]: _normalised_areas(each) for each in studies}
    complete = [run for run in next(iter(areas.values())) if all(run in each for each in areas.values())]
    means = {run: float(np.mean([each[run] for each in areas.values()])) for run in complete}
    by_env = {name: _by_arm(design, each) for name, each in areas.items()}
    return Aggregate(design, by_env, _by_arm(design, means), contrasts(design, means))


def _normalised_areas(results: Results) -> dict[tuple[Levels, int], float]:
    """The scale does not know which arm is which, so the paired test stays valid."""
    if not results.outcomes:
        return {}
    returns = np.array([each.returns for each in results.outcomes])
    areas = (returns.mean(1) - returns.min()) / (np.ptp(returns) or 1)
    return {(each.cell.levels, each.cell.seed): area for each, area in zip(results.outcomes, areas, strict=True)}


def _by_arm(design: Design, areas: dict[tuple[Levels, int], float]) -> dict[Levels, Estimate]:
    found = {arm: [areas[arm, seed] for seed in design.seeds if (arm, seed) in areas] for arm in design.arms()}
    return {arm: estimate(np.array(values)) for arm, values in found.items() if values}
