import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, OneHotCategorical, kl_divergence

from steadydream.behavior.returns import Discount, compute_lambda_returns
from steadydream.maths import ClipRows, bounded, masked_percentile, quartiles, symexp, symlog
from steadydream.readouts import Relative, TwoHot
from steadydream.world.latents import Categorical, Gaussian
from steadydream.world.scaling import ImageStandardizer, RewardScale, Standardizer


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


@pytest.mark.parametrize(
    ("discount", "lam", "expected"),
    [
        ((0.5, 0.5, 0.5), 0.5, [6.375, 11.5, 18]),  # 3 + 15;  2 + (20 + 18) / 4;  1 + (10 + 11.5) / 4
        ((0.5, 0.5, 0.5), 0.0, [6, 12, 18]),
        ((0.5, 0.5, 0.5), 1.0, [6.5, 11, 18]),
        ((0.5, 0.0, 0.5), 0.5, [4, 2, 18]),  # nothing passes a terminal state
        ((0.5, 0.5, 0.5), column(1, 0, 1), [7, 12, 18]),  # a truncation bootstraps, and passes nothing else
    ],
)
def test_lambda_returns_match_worked_numbers(discount, lam, expected):
    returns = compute_lambda_returns(column(1, 2, 3), column(*discount), column(10, 20, 30), torch.as_tensor(lam))
    assert returns.flatten().tolist() == expected


def test_two_hot_matches_worked_numbers():
    two_hot = TwoHot(5, limit=2 * np.log(2))  # bins at -3, -1, 0, 1, 3
    expected = [[0, 0, 0, 0.75, 0.25], [0, 0.25, 0.75, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0]]
    weights = two_hot.encode(torch.tensor([1.5, -0.25, 0, 99, -99]))
    assert weights.numpy() == pytest.approx(np.array(expected), abs=1e-6)
    assert two_hot.loss(torch.zeros(5), torch.tensor(1.5)).item() == pytest.approx(np.log(5))


@given(st.floats(-2000, 2000), st.sampled_from([40, 41, 255]))
def test_two_hot_keeps_the_mean_and_starts_at_zero(value, bins):
    two_hot = TwoHot(bins)
    assert two_hot.mean(two_hot.encode(torch.tensor([value])).log()).item() == pytest.approx(value, rel=1e-4, abs=1e-5)
    assert two_hot.mean(torch.zeros(bins)) == 0


@given(st.floats(-1e30, 1e30))
def test_symexp_undoes_symlog(value):
    assert symexp(symlog(torch.tensor(value, dtype=torch.float64))).item() == pytest.approx(value)


@given(st.lists(st.tuples(st.integers(-99, 99), st.booleans()), min_size=1), st.sampled_from([25, 50, 75, 100]))
def test_masked_percentile_matches_numpy(pairs, percentile):
    values, mask = map(np.array, zip(*pairs, strict=True))
    expected = np.percentile(values[mask], percentile, method="inverted_cdf") if mask.any() else np.inf
    assert masked_percentile(torch.tensor(values).float(), torch.tensor(mask), percentile) == expected


def test_kl_divergences_match_torch():
    p, q = torch.randn(2, 7, 12)
    gaussian, categorical = Gaussian(6, 0.1), Categorical(3, 4)
    assert torch.allclose(
        gaussian.kl(p, q), kl_divergence(*(Normal(*gaussian._moments(each)) for each in (p, q))).sum(-1)
    )
    expected = kl_divergence(*(OneHotCategorical(categorical.mean(each).view(7, 4, 3).mT) for each in (p, q))).sum(-1)
    assert torch.allclose(categorical.kl(p, q), expected, atol=1e-6)


@pytest.mark.parametrize("latent", [Gaussian(2, 0.1), Categorical(1, 4)])
def test_samples_average_to_the_mean_and_carry_gradient(latent):
    raw = torch.randn(4, requires_grad=True)
    average = latent.sample(raw.expand(20_000, 4)).mean(0)
    assert torch.allclose(average, latent.mean(raw), atol=0.03)
    assert torch.autograd.grad(average[0], raw)[0][0] > 0


@given(st.sampled_from([1e-9, 1.0, 1e9]), st.integers(1, 7))
def test_standardizer_is_blind_to_units_and_spares_a_constant(unit, batch):
    torch.manual_seed(0)
    data = torch.stack([unit * (torch.randn(70) + 100), torch.full([70], 0.1)], -1)
    standardizer = Standardizer(2)
    for rows in data.split(batch):
        standardizer.update(rows)
    varying, constant = symexp(standardizer(data)).T
    assert (varying.mean().item(), varying.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-3)
    assert not constant.any()


@given(st.sampled_from([-9999.0, 3e38]), st.integers(0, 290), st.integers(1, 3))
def test_a_few_glitches_leave_the_standardizer_as_it_would_be_without_them(glitch, at, count):
    torch.manual_seed(0)
    data, standardizer = 0.1 * torch.randn(300, 2), Standardizer(2)
    clean = data.std(0)
    data[at : at + count, 0] = glitch
    for time in range(300):
        standardizer.update(data[time : time + 1])
        if time % 50 == 49:
            standardizer.refit(data[: time + 1])
    assert standardizer.scale.tolist() == pytest.approx(clean.tolist(), rel=0.05)
    assert standardizer(data).isfinite().all()


def test_values_far_from_the_first_ones_count_once_they_are_common_and_a_rare_flag_always_does():
    data, standardizer = torch.zeros(400, 2), Standardizer(2)
    data[:, 0], data[300, 1] = torch.randn(400) + 1000 * (torch.arange(400) >= 200), 1
    for end in (200, 400):
        standardizer.update(data[end - 200 : end])
        standardizer.refit(data[:end])
    assert standardizer.scale.tolist() == pytest.approx(data.std(0, correction=0).tolist(), rel=1e-3)


@given(st.sampled_from([1e-6, 1.01325, 101325.0, -3e12]), st.booleans())
def test_a_constant_that_moves_a_little_stays_small_in_any_units(value, rounds_unevenly):
    data, standardizer = torch.full((100, 1), value), Standardizer(1)
    if rounds_unevenly:
        data[::2] = data[::2].nextafter(torch.tensor(0.0))
    standardizer.update(data)
    assert standardizer(torch.tensor([value * 1.0001])).abs() < 2e-4


@given(st.sampled_from([-1e4, 1e30]), st.integers(1, 6))
def test_a_huge_reward_sets_the_scale_only_once_it_recurs_and_is_never_cut(huge, times):
    scale = RewardScale(power=2)
    for rewards in torch.tensor([huge] * times + [1.0] * 1000).split(7):
        scale.update(rewards, rewards == 0)
    one, scaled = scale(torch.tensor([1.0, huge])).tolist()
    assert scaled / one == pytest.approx(huge)
    if times < 4:
        assert (one, abs(scaled) > scale.limit()) == (pytest.approx(1, abs=0.02), True)
    else:
        assert (abs(scaled), abs(scaled) > scale.limit()) == (pytest.approx((1 + 1000 / times) ** 0.5, rel=1e-4), False)


def test_reward_scale_ignores_zeros():
    scale = RewardScale(power=2)
    assert scale(torch.tensor(2.0)) == 2
    scale.update(torch.tensor([0, 0, 1e6, 0, -1e6]), torch.zeros(5, dtype=torch.bool))
    assert scale(torch.tensor(2e6)) == 2


def test_recurring_disasters_leave_ordinary_rewards_their_size():
    scale, rewards = RewardScale(power=0.5), torch.tensor([-1e5] * 5 + [-4.0] * 995)
    scale.update(rewards, rewards < -100)
    assert scale.typical().item() == pytest.approx((0.005 * 1e5**0.5 + 0.995 * 2) ** 2)


@given(st.sampled_from([0.01, 0.3]), st.sampled_from([-1e4, -30.0, 0.5, 1e6]))
def test_a_relative_readout_is_best_at_the_true_mean_however_skewed(chance, rare):
    readout, values = Relative(1.0), torch.tensor([1.0, rare], dtype=torch.float64)
    chances = torch.tensor([1 - chance, chance], dtype=torch.float64)

    def slope(guess):
        output = guess.asinh().view(1).requires_grad_()
        return torch.autograd.grad(chances @ readout.loss(output.expand(2, 1), values), output)[0].item()

    mean = chances @ values
    assert slope(mean) == pytest.approx(0, abs=1e-9)
    assert slope(mean - 0.01 * mean.abs()) < 0 < slope(mean + 0.01 * mean.abs())


def test_a_bounded_value_keeps_its_gradient():
    x = torch.tensor([-5.0, 0.5, 5], requires_grad=True)
    result = bounded(x, torch.tensor([0.0, 1]))
    assert (result.tolist(), torch.autograd.grad(result.sum(), x)[0].tolist()) == ([0, 0.5, 1], [1, 1, 1])


def test_only_a_row_with_an_outsize_gradient_is_clipped_and_it_keeps_its_direction():
    x, gradient = (
        torch.zeros(200, 2, requires_grad=True),
        torch.tensor([[3e2, 4e2]] + [[0.6, 0.8]] * 99 + [[0, 0]] * 100),
    )
    (clipped,) = torch.autograd.grad(ClipRows.apply(x, 3), x, gradient)
    assert torch.equal(clipped[1:], gradient[1:])
    assert torch.allclose(clipped[0], 3 * (0.99 + 0.01 * 500**0.5) ** 2 * gradient[1])


@given(
    st.lists(st.tuples(st.integers(-50, 50), st.integers(0, 4)), min_size=1, max_size=30), st.sampled_from([0.25, 1])
)
def test_weighted_quartiles_are_those_of_repeated_entries(pairs, unit):
    values, counts = torch.tensor([*pairs, (0, 1)]).T
    repeated = values.repeat_interleave(counts).sort().values
    expected = [repeated[len(repeated) * quarter // 4] for quarter in (1, 2, 3)]
    assert quartiles(values.float(), unit * counts).tolist() == expected


@pytest.mark.parametrize(
    ("truncated_at", "declared", "expected"),
    [
        ([3], None, 0.997),
        ([3, 7, 4, 6], None, 0.997),  # out of bounds, here and there
        ([3, 20], 20, 0.95),
        ([3, 20, 20, 4, 20], None, 0.95),
        ([2, 2, 2], None, 0.8),
        ([2, 2, 2, 30], None, 0.997),
        ([1000], 1000, 0.997),
    ],
)
def test_discount_follows_a_time_limit_and_no_other_truncation_unless_it_is_set(truncated_at, declared, expected):
    free, fixed = Discount(None, 333), Discount(0.5, 333)
    for discount in (free, fixed):
        for length in truncated_at:
            for step in range(length + 1):
                discount.observe_episode(step, truncated=step == length, declared=step == declared)
    assert (free().item(), fixed().item()) == pytest.approx((expected, 0.5), abs=1e-5)


def test_images_lose_their_background_and_come_back():
    images = torch.full((4, 1, 2, 2), 200, dtype=torch.uint8)
    images[:2, 0, 0, 0] = 100
    standardizer = ImageStandardizer(1, 2, 2)
    standardizer.update(images)
    assert standardizer(images)[:, 0].flatten(1).tolist() == [[-2, 0, 0, 0]] * 2 + [[2, 0, 0, 0]] * 2
    assert torch.equal(standardizer.invert(standardizer(images)), images)


@given(
    st.lists(st.floats(-9, 9, width=32), min_size=1, max_size=30), st.floats(-99, 99, width=32), st.floats(0.5, 0.99)
)
def test_every_return_of_an_episode_lies_within_the_range_of_values(rewards, last, discount):
    scale, rewards = RewardScale(power=0.5), torch.tensor([*rewards, last]).round(decimals=2)
    scale.update(rewards, torch.arange(len(rewards)) == len(rewards) - 1)
    low, high = scale.compute_value_range(torch.tensor(discount)) * scale.typical()
    ones = torch.ones_like(rewards)
    returns = compute_lambda_returns(rewards, discount * ones, 0 * ones, ones)
    assert low - 1e-2 <= returns.min() <= returns.max() <= high + 1e-2


def test_a_prize_at_the_end_counts_once_in_the_range_of_values():
    scale = RewardScale(power=0.5)
    scale.update(torch.tensor([-1.0, -1, 100]), torch.tensor([False, False, True]))
    assert (scale.compute_value_range(torch.tensor(0.9)) * scale.typical()).tolist() == pytest.approx([-10, 100])
