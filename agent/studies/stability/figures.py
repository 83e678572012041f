"""A stability study's figures."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from steadydream.monitoring.media import new_figure, png
from steadydream.studies.shared.pages import STYLE
from steadydream.studies.stability.arms import RHO
from steadydream.studies.stability.predictions import BIN_CENTRES, error_by_uncertainty
from steadydream.studies.stability.results import Results, geometric
from steadydream.studies.stability.trial import CONDITIONS, REGIMES

LINES = {"disagreement": "--", "shuffled": ":", "excursion": "-."}  # arms often coincide


def draw(results: Results) -> dict[str, bytes]:
    with matplotlib.rc_context(STYLE | {"text.parse_math": True}):
        return {each.__name__: png(each(results), dpi=120) for each in (open_loop_error, signature)}


def open_loop_error(results: Results) -> Figure:
    figure = new_figure(10, 6.2)
    grid = figure.subplots(len(REGIMES), len(CONDITIONS), sharex=True, sharey="row")
    for row, regime in zip(grid, REGIMES, strict=True):
        for axes, condition in zip(row, CONDITIONS, strict=True):
            for index, arm in enumerate(results.arms):
                value, low, high = geometric(results.curves(regime, condition, arm))
                depths = range(1, len(value) + 1)
                axes.plot(depths, value, LINES.get(arm, "-"), color=f"C{index}", label=arm)
                axes.fill_between(depths, low, high, color=f"C{index}", alpha=0.15, linewidth=0)
            axes.set(title=f"{regime}, {condition}", yscale="log")
        row[0].set_ylabel("Distance from the truth")
    figure.supxlabel("Open-loop steps", fontsize=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(results.arms))
    return figure


def signature(results: Results) -> Figure:
    figure = new_figure(10, 3.4)
    gap, growth = figure.subplots(1, 2)
    for regime in REGIMES:
        worst = results.gather(regime, lambda trial: trial.gap).max(0)
        gap.semilogy(worst, label=regime)
        growth.loglog(BIN_CENTRES, error_by_uncertainty(results, regime), "o-", label=regime)
    gap.semilogy(RHO ** np.arange(len(worst)), "k--", label="certified")
    gap.set(title="Largest gap between two nominal rollouts", xlabel="Steps", ylabel="Gap / first gap")
    growth.axvline(1, color="black", linestyle="--")
    growth.set(title="One-step error of the disagreement arm", xlabel="ζ / ζ*", ylabel="Error / error while shut")
    gap.legend()
    return figure
