import numpy as np
import pytest

from steadydream.studies.comparison.design import Design
from steadydream.studies.comparison.results import contrasts
from steadydream.studies.shared import statistics


def test_interquartile_mean_drops_a_quarter_at_each_end():
    assert statistics.interquartile_mean(np.array([100, 1, 2, 3, 4, 5, 6, -50])) == 3.5


@pytest.mark.parametrize(
    ("differences", "expected"),
    [([1, 2, 3, 4, 5, 6], 2 / 64), ([-1, 2, 3, 4], 4 / 16), ([-3, -1, -2], 2 / 8), ([0, 0, 0], 1), ([5], 1)],
)
def test_paired_p_counts_the_sign_flips_at_least_as_extreme(differences, expected):
    assert statistics.paired_p_value(np.array(differences, float)) == pytest.approx(expected)


def test_holm_matches_worked_numbers():
    assert statistics.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert statistics.holm([0.6, 0.9]) == [1, 1]
    assert statistics.holm([]) == []


def test_seeds_needed_grow_with_the_comparisons():
    assert [statistics.seeds_needed(count) for count in (1, 3, 4, 7)] == [6, 7, 8, 9]


def test_bootstrap_interval_of_a_mean_is_about_two_standard_errors():
    values = np.random.default_rng(0).normal(size=400)
    value, low, high = statistics.estimate(values)
    assert (value - low, high - value) == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.08)


def simulate(rng, effect=0.0):
    design = Design(base={}, axes={"horizon": [3, 15, 50], "core": ["gated", "gru"]}, seeds=list(range(8)), solved=None)
    luck = 10 * rng.normal(size=8)  # shared by all arms of a seed
    areas = {
        (arm, seed): luck[seed] + rng.exponential() + effect * (arm[0] == 2)
        for arm in design.arms()
        for seed in range(8)
    }
    return design, areas


def test_identical_arms_are_called_different_at_no_more_than_the_stated_rate():
    rng = np.random.default_rng(0)
    studies = [contrasts(*simulate(rng)) for _ in range(300)]
    assert np.mean([any(each.clear for each in study) for study in studies]) <= 0.05
    assert np.mean([any(each.p < 0.05 for each in study) for study in studies]) > 0.1  # as it would be uncorrected


def test_a_real_difference_is_found_under_the_seeds_noise_and_only_there():
    found = contrasts(*simulate(np.random.default_rng(0), effect=4))
    assert [(each.first, each.second) for each in found if each.clear] == [(3, 50), (15, 50)]
    assert found[1].difference.value == pytest.approx(4, abs=1)


def test_a_missing_run_costs_its_seed_only_in_the_contrasts_that_need_it():
    design, areas = simulate(np.random.default_rng(0))
    del areas[(0, 1), 5]
    assert [each.seeds for each in contrasts(design, areas)] == [7, 7, 8, 7]
