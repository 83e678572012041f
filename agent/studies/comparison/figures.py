"""A comparison's figures. The leading setting's values differ by colour; each mix of the others has a row or a line."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steadydream.monitoring.media import new_figure, png
from steadydream.studies.comparison.results import Arm, Results
from steadydream.studies.comparison.suite import Aggregate
from steadydream.studies.shared.pages import STYLE
from steadydream.studies.shared.statistics import Estimate

Groups = dict[str, list[Arm]]


def draw(results: Results) -> dict[str, bytes]:
    """PNGs by name."""
    groups: Groups = {}
    for arm in results.arms:
        others = [each for each in results.design.values(arm.levels).items() if each[0] != results.design.lead]
        groups.setdefault(", ".join(f"{name} {value}" for name, value in others), []).append(arm)
    with matplotlib.rc_context(STYLE):
        return {
            each.__name__: png(each(results, groups), dpi=120)
            for each in (learning_curves, by_setting, by_depth)
            if groups and (results.design.varied or each is not by_setting)
        }


def learning_curves(results: Results, groups: Groups) -> Figure:
    figure, rows = _grid(len(groups), sharex="col", sharey=True)
    for (by_steps, by_time), (label, arms) in zip(rows, groups.items(), strict=True):
        for arm in arms:
            seconds = np.mean([each.seconds for each in arm.outcomes], 0)
            for axes, x in ((by_steps, results.steps), (by_time, seconds)):
                _plot_arm(axes, results, arm, x, arm.curve.value, marker=".")
                color = f"C{_level(results, arm)}"
                axes.fill_between(x, arm.curve.low, arm.curve.high, color=color, alpha=0.18, linewidth=0)
        by_steps.set(title=f"{results.design.base['env']}, {label}", ylabel="Evaluation return")
        by_steps.legend()
    rows[-1, 0].set_xlabel("Environment steps")
    rows[-1, 1].set_xlabel("Seconds of training")
    return figure


def by_setting(results: Results, groups: Groups) -> Figure:
    measures: dict[str, Callable[[Arm], Estimate | float]] = {
        "Area under the curve": lambda arm: arm.area,
        "Final score (interquartile mean)": lambda arm: arm.final,
    }
    if (solved := results.design.solved) is None:
        measures["Final episode length"] = lambda arm: float(
            np.mean([each.run.evaluation.lengths for each in arm.outcomes if each.run.evaluation])
        )
    else:
        measures[f"Median steps to reach {solved:.4g} (no point: not reached)"] = lambda arm: float(
            np.median(arm.steps_to_solve)
        )
    measures["Milliseconds per update"] = lambda arm: arm.ms_per_update
    lead = results.design.lead
    values = [str(each) for each in results.design.axes[lead]]
    figure, rows = _grid(2, sharex=True)
    for axes, (title, measure) in zip(rows.flat, measures.items(), strict=True):
        for index, (label, arms) in enumerate(groups.items()):
            x = np.array([_level(results, arm) for arm in arms]) + 0.2 * (index + 0.5 - len(groups) / 2) / len(groups)
            points = np.array([np.broadcast_to(measure(arm), 3) for arm in arms])
            value, low, high = np.where(np.isfinite(points), points, np.nan).T
            color = matplotlib.colormaps["Dark2"](index % 8)
            axes.plot(x, value, "o-", color=color, label=label)
            axes.vlines(x, low, high, color=color)
        axes.set(title=title, xticks=range(len(values)), xticklabels=values)
    for axes in rows[-1]:
        axes.set(xlabel=lead, ylim=(0, 1.1 * max(axes.get_ylim()[1], 1)))
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def by_depth(results: Results, groups: Groups) -> Figure:
    figure, rows = _grid(len(groups), sharex=True, sharey="col")
    for (error, gate), (label, arms) in zip(rows, groups.items(), strict=True):
        for arm in arms:
            for axes, name in ((error, "open_loop_error"), (gate, "gate_open")):
                if curve := _mean_curve([getattr(each.run, name) for each in arm.outcomes]):
                    _plot_arm(axes, results, arm, range(1, len(curve) + 1), curve)
        error.set(title=label, ylabel="Open-loop error", yscale="log" if error.lines else "linear")
        gate.set(ylabel="Share with the gate open")
        if error.lines:
            error.yaxis.set_major_formatter("{x:g}")  # the usual labels are maths, which is switched off
            error.yaxis.set_minor_formatter("")
            error.legend()
        if not gate.lines:
            gate.text(0.5, 0.5, "No gate", transform=gate.transAxes, ha="center", color="grey")
    rows[0, 1].set_ylim(bottom=0)
    for axes in rows[-1]:
        axes.set_xlabel("Imagined steps")
    return figure


def draw_aggregate(aggregate: Aggregate) -> dict[str, bytes]:
    arms, rows = aggregate.design.arms(), aggregate.by_env | {"All envs": aggregate.overall}
    with matplotlib.rc_context(STYLE):
        figure = new_figure(10, 1.2 + len(rows) * (0.25 + 0.15 * len(arms)))
        axes = figure.subplots()
        for index, arm in enumerate(arms):
            value, low, high = np.array([each.get(arm, [np.nan] * 3) for each in rows.values()]).T
            y = np.arange(len(rows)) + 0.6 * (index + 0.5 - len(arms) / 2) / len(arms)
            axes.plot(value, y, "o", color=f"C{index}", label=aggregate.design.label(arm))
            axes.hlines(y, low, high, color=f"C{index}")
        axes.axhline(len(rows) - 1.5, color="grey", linewidth=0.8)
        axes.set(yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5), xlim=(-0.02, 1.02))
        axes.set_xlabel("Normalised area under the curve")
        figure.legend(loc="outside upper center", ncols=min(3, len(arms)))
        return {"by_env": png(figure, dpi=120)}


def _grid(rows: int, **sharing: Any) -> tuple[Figure, np.ndarray]:
    figure = new_figure(10, 0.5 + 2.9 * rows)
    return figure, figure.subplots(rows, 2, squeeze=False, **sharing)


def _plot_arm(axes: Axes, results: Results, arm: Arm, x: Any, y: Any, **style: Any) -> None:
    lead = results.design.lead
    axes.plot(
        x, y, color=f"C{_level(results, arm)}", label=f"{lead} {results.design.values(arm.levels)[lead]}", **style
    )


def _level(results: Results, arm: Arm) -> int:
    return arm.levels[list(results.design.axes).index(results.design.lead)]


def _mean_curve(curves: Sequence[list[float]]) -> list[float]:
    """Over the seeds whose curve reaches each depth."""
    return [float(np.nanmean(values)) for values in zip_longest(*curves, fillvalue=np.nan)]
