"""What the method predicts, each with the rule that decides whether it held."""

import math
from typing import NamedTuple

import numpy as np

from steadydream.studies.shared.pages import interval, number
from steadydream.studies.shared.statistics import estimate
from steadydream.studies.stability.arms import RHO
from steadydream.studies.stability.plants import PLANTS
from steadydream.studies.stability.results import Results, geometric
from steadydream.studies.stability.trial import UNCERTAINTY_BINS

USUAL = "in-distribution"
BIN_CENTRES = np.sqrt(UNCERTAINTY_BINS[:-1] * UNCERTAINTY_BINS[1:])


class Prediction(NamedTuple):
    claim: str
    held: bool
    figure: str


def judge(results: Results, regime: str) -> list[Prediction]:
    rules = [gap_shrinks, error_levels_off, growth_starts_at_threshold, ratios_stay_below_rho, growth_is_affine]
    rules += [gate_opens_at_its_rate, uncertainty_ranks_error, misfit_gate_does_no_harm]
    rules += [misfit_gate_stays_shut] if PLANTS[results.design.system].contracts else []
    return [rule(results, regime) for rule in rules]


def gap_shrinks(results: Results, regime: str) -> Prediction:
    gaps = results.gather(regime, lambda trial: trial.gap)[:, 1:]
    slope = (np.log(gaps.clip(min=1e-300)) / np.arange(1, gaps.shape[1] + 1)).max()
    return Prediction(
        "The gap between two nominal rollouts has log-slope at most log ρ",
        bool(slope <= math.log(RHO)),
        f"at most {number(slope, 3)}; log ρ is {math.log(RHO):.3g}",
    )


def error_levels_off(results: Results, regime: str) -> Prediction:
    curves = results.curves(regime, USUAL, "contractive")
    *_, third, last = (quarter.mean(1) for quarter in np.array_split(curves, 4, axis=1))
    ratio = geometric(last / third)
    return Prediction(
        "Nominal error against the truth decays or saturates (last quarter at most 1.1 times the third)",
        bool(ratio.value <= 1.1),
        f"{interval(ratio, 3)} times, at an error of {number(float(geometric(last).value), 2)}",
    )


def error_by_uncertainty(results: Results, regime: str) -> np.ndarray:
    """The median over seeds, relative to the error while the gate is shut. NaN where most seeds have no steps."""
    ratios = results.gather(regime, lambda trial: np.divide(trial.error_by_uncertainty, trial.error_while_shut))
    return np.array([np.nanmedian(each) if np.isfinite(each).mean() > 0.5 else np.nan for each in ratios.T])


def growth_starts_at_threshold(results: Results, regime: str) -> Prediction:
    doubled = BIN_CENTRES[error_by_uncertainty(results, regime) >= 2]
    return Prediction(
        "Error growth sets in near ζ* (one-step error first doubles between ζ*/3 and 3 ζ*)",
        bool(len(doubled) and 1 / 3 <= doubled[0] <= 3),
        f"at {doubled[0]:.2g} ζ*" if len(doubled) else "it never doubles",
    )


def ratios_stay_below_rho(results: Results, regime: str) -> Prediction:
    most = results.gather(regime, lambda trial: trial.lipschitz).max()
    claim = "Measured nominal Lipschitz ratios stay below ρ"
    return Prediction(claim, bool(most <= RHO), f"at most {most:.4f}; ρ is {RHO}")


def growth_is_affine(results: Results, regime: str) -> Prediction:
    c0, c1 = results.gather(regime, lambda trial: trial.growth_fit).max(0)
    return Prediction(
        "The excursion branch's fitted c1 is at most 1", bool(c1 <= 1), f"c0 {c0:.3g}, c1 {c1:.4f} at most"
    )


def gate_opens_at_its_rate(results: Results, regime: str) -> Prediction:
    rate = estimate(100 * results.gather(regime, lambda trial: trial.open_held_out["disagreement"]))
    claim = "The disagreement gate opens on 5% of fresh transitions (2.5% to 7.5%)"
    return Prediction(claim, bool(2.5 <= rate.value <= 7.5), f"{interval(rate, 2)} %")


def uncertainty_ranks_error(results: Results, regime: str) -> Prediction:
    correlation = estimate(results.gather(regime, lambda trial: trial.rank_correlation))
    claim = "ζ ranks the real one-step error (Spearman at least 0.3)"
    return Prediction(claim, bool(correlation.value >= 0.3), interval(correlation, 2))


def misfit_gate_does_no_harm(results: Results, regime: str) -> Prediction:
    errors = {arm: results.errors(regime, USUAL, arm) for arm in ("contractive", "excursion")}
    better = min(errors, key=lambda arm: np.log(errors[arm]).mean())
    ratio = geometric(results.errors(regime, USUAL, "misfit") / errors[better])
    return Prediction(
        "The misfit gate's error is within 1.5 times its better branch's",
        bool(ratio.value <= 1.5),
        f"{interval(ratio, 3)} times {better}",
    )


def misfit_gate_stays_shut(results: Results, regime: str) -> Prediction:
    shut = estimate(100 - 100 * results.opening(regime, USUAL, "misfit"))
    claim = "The misfit gate uses the nominal branch alone on 80% of steps"
    return Prediction(claim, bool(shut.value >= 80), f"{interval(shut, 3)} %")
