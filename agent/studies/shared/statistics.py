"""Summaries and tests over seeds. All are deterministic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.05
RESAMPLES = 2_000
SIGN_FLIPS = 2**14  # the test is exact up to 14 seeds, and samples this many flips beyond


class Estimate(NamedTuple):
    """A statistic with its 95% bootstrap interval, which is NaN for a single seed."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return np.asarray(stats.trim_mean(values, 0.25, axis=axis))


def estimate(values: np.ndarray, statistic: Callable[..., np.ndarray] = np.mean) -> Estimate:
    """Seeds lie along the first axis."""
    value = np.asarray(statistic(values, axis=0))
    if len(values) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    rng = np.random.default_rng(0)
    result = stats.bootstrap((values,), statistic, axis=0, n_resamples=RESAMPLES, method="percentile", rng=rng)
    return Estimate(value, *result.confidence_interval)


def paired_p_value(differences: np.ndarray) -> float:
    """Two-sided, by flipping the signs of the seeds' differences."""
    if len(differences) < 2:
        return 1.0
    rng = np.random.default_rng(0)
    return float(
        stats.permutation_test(
            (differences,), np.mean, permutation_type="samples", n_resamples=SIGN_FLIPS, rng=rng
        ).pvalue
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: calling those below a level different makes any false call at most that likely."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return list(corrected[np.argsort(order)].tolist())


def best_p_value(seeds: int, comparisons: int) -> float:
    """The least corrected p-value that any data could give: every seed agrees."""
    return min(1.0, comparisons * 2 * 0.5**seeds)


def seeds_needed(comparisons: int) -> int:
    seeds = 1
    while best_p_value(seeds, comparisons) >= LEVEL:
        seeds += 1
    return seeds
