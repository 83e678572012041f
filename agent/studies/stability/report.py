"""A stability study in words, tables and files."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from steadydream.studies.shared import statistics
from steadydream.studies.shared.pages import REPORT_NAME, Table, align, interval, number, paragraphs, write_report
from steadydream.studies.stability import figures
from steadydream.studies.stability.arms import RHO
from steadydream.studies.stability.plants import PLANTS
from steadydream.studies.stability.predictions import USUAL, Prediction, judge
from steadydream.studies.stability.results import Results, geometric
from steadydream.studies.stability.trial import CONDITIONS, REGIMES

RIVALS = ("unconstrained", "contractive", "disagreement", "shuffled")


@dataclass(frozen=True)
class Stability:
    logdir: Path
    predictions: dict[str, list[Prediction]]
    """By amount of data: plenty and scarce."""
    tables: dict[str, dict[str, Table]]
    rows: list[dict[str, Any]]
    """One for each arm of each trial, as in results.csv."""
    unfinished: list[int]
    """The seeds that are left out."""

    def __str__(self) -> str:
        blocks = []
        for regime, tables in self.tables.items():
            verdicts = [f"{result:6}  {claim}: {figure}" for claim, result, figure in tables["predictions"][1:]]
            blocks += [[f"Data: {regime}"], align(tables["arms"]), verdicts]
        missing = [f"{len(self.unfinished)} seeds have not finished, and are left out."] if self.unfinished else []
        return paragraphs(*blocks, missing, [f"Report: {self.logdir / REPORT_NAME}"])


def report_stability(folder: Path) -> Stability:
    results = Results.read(folder)
    predictions = {regime: judge(results, regime) for regime in REGIMES}
    tables = {
        regime: {
            "predictions": [["prediction", "result", "figure"]]
            + [[claim, "held" if held else "FAILED", figure] for claim, held, figure in predictions[regime]],
            "arms": _arm_table(results, regime),
            "contrasts": _contrast_table(results, regime),
        }
        for regime in REGIMES
    }
    unfinished = [seed for seed in results.design.seeds if seed not in results.seeds]
    study = Stability(folder, predictions, tables, _rows(results), unfinished)
    costs = [[arm, *(f"{each:,}" for each in results.trials["plenty"][0].costs[arm])] for arm in results.arms]
    context = {"study": study, "results": results, "plant": PLANTS[results.design.system], "regimes": REGIMES}
    context |= {"costs": [["arm", "weights", "FLOPs a step"], *costs], "rho": RHO}
    context["seeds_needed"] = statistics.seeds_needed(len(RIVALS))
    write_report(folder, "stability.html", figures.draw(results), study.rows, context)
    return study


def _arm_table(results: Results, regime: str) -> Table:
    table = [["arm", *(f"error, {each}" for each in CONDITIONS), "% open: real steps / those rollouts"]]
    for arm in results.arms:
        errors = [interval(geometric(results.errors(regime, each, arm)), 2) for each in CONDITIONS]
        fresh = np.mean([trial.open_held_out[arm] for trial in results.trials[regime]])
        rollouts = ", ".join(f"{100 * results.opening(regime, each, arm).mean():.0f}" for each in CONDITIONS)
        table.append([arm, *errors, f"{100 * fresh:.0f} / {rollouts}"])
    return table


def _contrast_table(results: Results, regime: str) -> Table:
    ratios = [results.errors(regime, USUAL, "misfit") / results.errors(regime, USUAL, arm) for arm in RIVALS]
    corrected = statistics.holm([statistics.paired_p_value(np.log(each)) for each in ratios])
    return [["misfit against", "ratio of errors", "corrected p", "clear?"]] + [
        [arm, interval(geometric(ratio), 3), number(p, 2), "yes" if p < statistics.LEVEL else "no"]
        for arm, ratio, p in zip(RIVALS, ratios, corrected, strict=True)
    ]


def _rows(results: Results) -> list[dict[str, Any]]:
    rows = []
    for regime, arm in product(REGIMES, results.arms):
        for seed, trial in zip(results.seeds, results.trials[regime], strict=True):
            row = {"system": results.design.system, "data": regime, "arm": arm, "seed": seed}
            row |= dict(zip(("weights", "flops"), trial.costs[arm], strict=True))
            for condition, by_arm in trial.rollouts.items():
                name = condition.replace(" ", "_").replace("-", "_")
                row |= {f"error_{name}": float(np.mean(by_arm[arm].error)), f"open_{name}": by_arm[arm].open}
            rows.append(row | {"open_fresh": trial.open_held_out[arm], "folder": results.design.cells()[regime, seed]})
    return rows
