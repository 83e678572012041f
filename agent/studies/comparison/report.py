"""A comparison in words, tables and files."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steadydream.studies.comparison import figures
from steadydream.studies.comparison.design import Design
from steadydream.studies.comparison.results import Contrast, Results, load_results
from steadydream.studies.comparison.suite import Aggregate, Suite, aggregate
from steadydream.studies.shared import statistics
from steadydream.studies.shared.pages import REPORT_NAME, Table, align, interval, number, paragraphs, write_report


@dataclass(frozen=True)
class Comparison:
    logdir: Path
    verdict: list[str]
    rows: list[dict[str, Any]]
    """One for each run, as in results.csv."""
    problems: dict[str, str]
    """The runs that failed or did not finish, with the reason."""
    tables: list[Table]

    def __str__(self) -> str:
        problems = [f"{name}: {reason}" for name, reason in self.problems.items()]
        return paragraphs(*map(align, self.tables), self.verdict, problems, [f"Report: {self.logdir / REPORT_NAME}"])


def report_comparison(folder: Path, results: Results) -> Comparison:
    sentences = verdict(results.design, results.contrasts, "its return over training") + _caveats(results)
    tables = [_arm_table(results), _contrast_table(results.contrasts)]
    comparison = Comparison(folder, sentences, _rows(results), results.problems, tables)
    context = {"comparison": comparison, "results": results, "design": results.design}
    write_report(folder, "comparison.html", figures.draw(results), comparison.rows, context)
    return comparison


def report_suite(folder: Path) -> Comparison:
    suite = Suite.read(folder)
    pages = dict(zip(suite.envs, suite.subfolders(), strict=True))
    studies = [load_results(folder / each) for each in pages.values()]
    total = aggregate(studies)
    sentences = [f"All envs: {each}" for each in verdict(total.design, total.contrasts, "its normalised area")]
    rows: list[dict[str, Any]] = []
    problems: dict[str, str] = {}
    for (name, place), results in zip(pages.items(), studies, strict=True):
        own = report_comparison(folder / place, results)
        sentences += [f"{name}: {each}" for each in own.verdict if f"All envs: {each}" not in sentences]
        rows += [row | {"folder": f"{place}/{row['folder']}"} for row in own.rows]
        problems |= {f"{place}/{run}": reason for run, reason in own.problems.items()}
    tables = [_aggregate_table(total), _contrast_table(total.contrasts)]
    comparison = Comparison(folder, sentences, rows, problems, tables)
    context = {"comparison": comparison, "aggregate": total, "pages": pages}
    write_report(folder, "suite.html", figures.draw_aggregate(total), rows, context)
    return comparison


def verdict(design: Design, contrasts: list[Contrast], measure: str) -> list[str]:
    if not design.varied:
        return ["There is one configuration, so nothing is compared."]
    sentences = []
    for name in design.varied:
        own = [each for each in contrasts if each.setting == name]
        others = " and ".join(other for other in design.varied if other != name)
        scope = f" (averaged over {others})" if others else ""
        sentences += [_finding(each, scope, measure) for each in own if each.clear]
        unclear = [each for each in own if each.seeds and not each.clear]
        if len(unclear) == len(own):
            sentences.append(f"There is no clear difference between {name} {_listing(design.axes[name])}{scope}.")
        elif unclear:
            sentences.append(f"There is no clear difference between {name} {_pairs(unclear)}.")
        if untested := [each for each in own if not each.seeds]:
            sentences.append(f"No seed has all its runs for a comparison between {name} {_pairs(untested)}.")
    seeds, needed = max(each.seeds for each in contrasts), statistics.seeds_needed(len(contrasts))
    if seeds < needed:
        sentences.append(
            f"No difference could have shown: that takes {needed} paired seeds, and this study has {seeds}."
        )
    return sentences


def _caveats(results: Results) -> list[str]:
    design, sentences = results.design, []
    for arm in results.arms:
        subject = f"With {design.label(arm.levels)}" if design.varied else "In this configuration"
        if changes := design.arm_settings.get(design.get_arm_key(arm.levels)):
            listing = ", ".join(f"{name}={value}" for name, value in changes.items())
            sentences.append(f"{subject}, the defaults also change to {listing}, as in `train`.")
        evaluations = [each.run.evaluation for each in arm.outcomes if each.run.evaluation]
        if count := sum(each.full_length_return is not None for each in evaluations):
            mean_length = np.mean([np.mean(each.lengths) for each in evaluations])
            sentences.append(
                f"{subject}, terminating early raised the final return of {count} of {len(evaluations)} runs (mean "
                f"length {mean_length:,.0f}). That is expected only if termination is the goal."
            )
    if count := sum(not each.run.updates for each in results.outcomes):
        sentences.append(f"Runs with no update: {count}. They learned nothing, as updates start after `prefill` steps.")
    if (fewest := min((each.evaluations for each in results.outcomes), default=math.inf)) < len(results.steps):
        sentences.append(
            f"Evaluations waited for training episodes to end, and some runs made only {fewest} of "
            f"{len(results.steps)}, so their curves are interpolated. If copies of the env are safe, set eval.envs."
        )
    if results.problems:
        sentences.append(
            f"{len(results.problems)} of {len(design.cells())} runs failed or did not finish. "
            "Leaving them out may bias the result."
        )
    return sentences


def _pairs(contrasts: list[Contrast]) -> str:
    return ", or between ".join(f"{each.first} and {each.second}" for each in contrasts)


def _finding(contrast: Contrast, scope: str, measure: str) -> str:
    assert contrast.difference
    gap = float(contrast.difference.value)
    better, worse = (contrast.second, contrast.first) if gap > 0 else (contrast.first, contrast.second)
    return (
        f"With {contrast.setting} {better} the agent learns better than with {worse}{scope}: "
        f"{measure} is {number(abs(gap))} higher (corrected p = {contrast.corrected_p:.2g})."
    )


def _arm_table(results: Results) -> Table:
    solving_header = [] if results.design.solved is None else ["steps to solve"]
    score_header = ["area under curve", "final score", *solving_header]
    table = [[*results.design.axes, "effective horizon", "runs", *score_header, "ms/update"]]
    for arm in results.arms:
        median, count = np.median(arm.steps_to_solve), len(arm.outcomes)
        solving = f"{median:,.0f}" if np.isfinite(median) else "not reached"
        solving += f" ({np.isfinite(arm.steps_to_solve).sum()} of {count})"
        labels = [str(arm.outcomes[0].cell.settings[name]) for name in results.design.axes]
        scores = [interval(arm.area), interval(arm.final), *([solving] if solving_header else [])]
        table.append([*labels, number(arm.effective_horizon, 3), str(count), *scores, number(arm.ms_per_update, 3)])
    return table


def _aggregate_table(total: Aggregate) -> Table:
    arms, rows = total.design.arms(), total.by_env | {"All envs": total.overall}
    header = ["normalised area", *map(total.design.label, arms)]
    return [header] + [[name, *(interval(by_arm.get(arm), 2) for arm in arms)] for name, by_arm in rows.items()]


def _contrast_table(contrasts: list[Contrast]) -> Table:
    header = ["setting", "change", "seeds", "change in area", "p", "corrected p", "clear?"]
    return [header] + [
        [
            each.setting,
            f"{each.first} to {each.second}",
            str(each.seeds),
            interval(each.difference),
            f"{each.p:.2g}",
            f"{each.corrected_p:.2g}",
            "yes" if each.clear else "no",
        ]
        for each in contrasts
    ]


def _rows(results: Results) -> list[dict[str, Any]]:
    design = results.design
    measured = {
        outcome.cell.name: {
            "area_under_curve": outcome.area,
            "final_return": outcome.run.evaluation and outcome.run.evaluation.mean_return,
            "steps_to_solve": int(steps) if math.isfinite(steps) else None,
            "ms_per_update": outcome.run.ms_per_update,
            "seconds": outcome.run.seconds,
            "effective_horizon": outcome.effective_horizon,
            "final_length": outcome.run.evaluation and float(np.mean(outcome.run.evaluation.lengths)),
        }
        for arm in results.arms
        for outcome, steps in zip(arm.outcomes, arm.steps_to_solve, strict=True)
    }
    blank = dict.fromkeys(
        [
            "area_under_curve",
            "final_return",
            "steps_to_solve",
            "ms_per_update",
            "seconds",
            "effective_horizon",
            "final_length",
        ]
    )
    return [
        {"env": design.base["env"]}
        | {name: "null" if cell.settings[name] is None else cell.settings[name] for name in design.axes}
        | {"seed": cell.seed}
        | measured.get(cell.name, blank)
        | {"status": results.problems.get(cell.name, "finished"), "folder": cell.name}
        for cell in design.cells()
    ]


def _listing(values: list[Any]) -> str:
    return f"{', '.join(map(str, values[:-1]))} and {values[-1]}"
