"""A comparison's runs, read from disk and summarised by arm and by contrast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadydream.monitoring.logger import read_metrics
from steadydream.monitoring.summary import SUMMARY_NAME, Run
from steadydream.studies.comparison.design import Cell, Design
from steadydream.studies.comparison.jobs import FAILURE_NAME, mismatch
from steadydream.studies.shared import statistics
from steadydream.studies.shared.statistics import Estimate, estimate

HORIZON_TAGS = ("behavior/effective_horizon", "gate/horizon")  # runs of formats 2 to 9 logged the second


class Outcome(NamedTuple):
    """A finished run, with its evaluations at the study's common steps."""

    cell: Cell
    run: Run
    returns: np.ndarray
    seconds: np.ndarray
    evaluations: int  # how many it made; it may have waited for episodes to end
    effective_horizon: float  # the expected number of imagined steps in a return, averaged over the updates
    untrained_until: int  # the last step that is known to precede the first update

    @property
    def area(self) -> float:
        """Area under the learning curve, divided by its length: the mean of the evaluations."""
        return float(self.returns.mean())


class Arm(NamedTuple):
    levels: tuple[int, ...]
    outcomes: list[Outcome]
    curve: Estimate
    area: Estimate
    final: Estimate
    steps_to_solve: list[float]  # by seed; infinite if never, or if no return counts as solved
    ms_per_update: float
    effective_horizon: float


class Contrast(NamedTuple):
    """The area with `second` minus that with `first`, seed by seed, averaged over the other axes."""

    setting: str
    first: object
    second: object
    seeds: int
    difference: Estimate | None
    p: float
    corrected_p: float

    @property
    def clear(self) -> bool:
        return self.corrected_p < statistics.LEVEL


@dataclass(frozen=True)
class Results:
    design: Design
    steps: np.ndarray
    outcomes: list[Outcome]
    problems: dict[str, str]  # why each other run has no outcome, by its name
    arms: list[Arm]  # those with at least one outcome
    contrasts: list[Contrast]


def load_results(folder: Path) -> Results:
    design = Design.read(folder)
    total, every = design.base["steps"], design.base["eval.every"]
    steps = np.append(np.arange(every, total, every), total)
    outcomes, problems = [], {}
    for cell in design.cells():
        try:
            outcomes.append(_load_outcome(cell, folder / cell.name, steps))
        except (OSError, ValueError, KeyError, TypeError) as error:
            problems[cell.name] = str(error)
    by_arm: dict[tuple[int, ...], list[Outcome]] = {levels: [] for levels in design.arms()}
    for outcome in outcomes:
        by_arm[outcome.cell.levels].append(outcome)
    groups = [group for group in by_arm.values() if group]
    areas = {(each.cell.levels, each.cell.seed): each.area for each in outcomes}
    return Results(
        design,
        steps,
        outcomes,
        problems,
        [_summarise(group, steps, design.solved) for group in groups],
        contrasts(design, areas),
    )


def contrasts(design: Design, areas: dict[tuple[tuple[int, ...], int], float]) -> list[Contrast]:
    """`areas` is by (levels, seed). A seed counts in a contrast only if all its runs on both sides finished."""
    shape = [len(values) for values in design.axes.values()]
    table = np.array(
        [[areas.get((levels, seed), np.nan) for seed in design.seeds] for levels in design.arms()]
    ).reshape(*shape, -1)
    found = []
    for axis, first, second in design.contrasts():
        gaps = (table.take(second, axis) - table.take(first, axis)).reshape(-1, len(design.seeds)).mean(0)
        gaps = gaps[~np.isnan(gaps)]
        setting, values = list(design.axes.items())[axis]
        difference = estimate(gaps) if len(gaps) else None
        found.append(
            Contrast(
                setting, values[first], values[second], len(gaps), difference, statistics.paired_p_value(gaps), 1.0
            )
        )
    corrected = statistics.holm([each.p for each in found])
    return [each._replace(corrected_p=p) for each, p in zip(found, corrected, strict=True)]


def _load_outcome(cell: Cell, folder: Path, steps: np.ndarray) -> Outcome:
    if not (folder / SUMMARY_NAME).exists():
        failure = folder / FAILURE_NAME
        raise ValueError(f"failed: {failure.read_text('utf-8')}" if failure.exists() else "not finished")
    if reason := mismatch(cell, folder):
        raise ValueError(f"made with other settings: {reason}")
    metrics = read_metrics(folder)
    records = [record for record in metrics if "eval/return" in record]
    if not records or records[-1]["step"] < steps[-1]:
        raise ValueError("its metrics.jsonl is missing or cut short")
    at = [record["step"] for record in records]  # several envs, repeated actions or a wait can overshoot a step
    returns, seconds = (
        np.interp(steps, at, [record[tag] for record in records]) for tag in ("eval/return", "progress/seconds")
    )
    untrained_until = max((each["step"] for each in metrics if each.get("progress/updates") == 0), default=0)
    effective_horizon = _average_effective_horizon(metrics)
    return Outcome(cell, Run.read(folder), returns, seconds, len(records), effective_horizon, untrained_until)


def _average_effective_horizon(metrics: list[dict[str, Any]]) -> float:
    """Each record holds a mean over the updates since the one before. A run with no update has imagined nothing."""
    records = [(each["progress/updates"], each[tag]) for each in metrics for tag in HORIZON_TAGS if tag in each]
    if not records:
        return 0.0
    updates, horizons = np.array(records).T
    return round(float(np.average(horizons, weights=np.diff(updates, prepend=0))), 3)


def _summarise(outcomes: list[Outcome], steps: np.ndarray, solved: float | None) -> Arm:
    returns = np.array([each.returns for each in outcomes])
    is_trained = steps > np.array([[each.untrained_until] for each in outcomes])
    is_solved = is_trained & (returns >= (np.inf if solved is None else solved))
    return Arm(
        levels=outcomes[0].cell.levels,
        outcomes=outcomes,
        curve=estimate(returns),
        area=estimate(returns.mean(1)),
        final=estimate(returns[:, -1], statistics.interquartile_mean),
        steps_to_solve=np.where(is_solved, steps, np.inf).min(1).tolist(),
        ms_per_update=float(np.median([each.run.ms_per_update or np.nan for each in outcomes])),
        effective_horizon=float(np.mean([each.effective_horizon for each in outcomes])),
    )
