import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steadydream import GatedTransition, settings
from steadydream.config import TransitionConfig
from steadydream.transition import nominal
from steadydream.transition.calibration import HeldOutPool
from steadydream.transition.certificate import lipschitz_ratios, spectral_bound
from steadydream.transition.controls import GRUWithEnsemble, ShuffledTransition
from steadydream.transition.gate import Gate
from steadydream.transition.gru import GRUTransition

forms, metrics = st.sampled_from(["diagonal", "spectral"]), st.sampled_from(["identity", "learned"])
scales = st.sampled_from([0.0, 0.05, 0.3, 0.5, 2.0, 100.0])  # huge weights alone saturate tanh and hide a violation
seeds = st.integers(0, 2**31)


def hostile(seed, scale, kind=GatedTransition, **settings):
    torch.manual_seed(seed)
    core = kind(6, 3, units=12, **{"opens_on": "disagreement"} | settings).double()
    for weight in core.parameters():
        torch.nn.init.normal_(weight, std=scale)
    return core


def points(count=64, scale=1.0):
    return (scale * torch.randn(count, 9, dtype=torch.float64)).split([6, 3], -1)


def metric_norm(x, metric):
    return ((x @ metric) * x).sum(-1).sqrt()


def exact_ratios(core, state, inputs):
    """The largest singular value of each Jacobian, in the core's metric."""
    root = torch.linalg.cholesky(core.metric()).T
    jacobians = torch.vmap(torch.func.jacrev(core.nominal))(state, inputs)
    return torch.linalg.matrix_norm(root @ jacobians @ root.inverse(), ord=2)


@given(seeds, scales, forms, metrics, st.floats(0, 0.999))
def test_nominal_branch_contracts_for_any_weights(seed, scale, form, metric, rho):
    core = hostile(seed, scale, form=form, metric=metric, rho=rho)
    assert exact_ratios(core, *points()).max() <= min(rho, core.lipschitz_bound()) + 1e-9


@given(seeds, scales, st.floats(0.1, 0.999))
def test_the_stated_bound_is_that_of_the_matrices_in_use(seed, scale, rho):
    core = hostile(seed, scale / 5, form="spectral", rho=rho)
    skip, outer = core.branch._bounded()
    norms = [torch.linalg.matrix_norm(each, ord=2).item() for each in (skip, core.branch.inner, outer)]
    exact = norms[0] + norms[1] * norms[2]
    assert exact - 1e-9 <= core.lipschitz_bound() <= 1.02 * exact + 1e-9


@pytest.mark.parametrize("metric", ["identity", "learned"])
def test_the_same_check_fails_without_the_rescaling(metric, monkeypatch):
    monkeypatch.setattr(nominal.SpectralBranch, "_bounded", lambda self: (self.skip, self.outer))
    assert exact_ratios(hostile(0, 0.5, form="spectral", metric=metric, rho=0.9), *points()).max() > 0.9


def test_the_same_check_fails_without_the_cap_on_the_leak():
    core = hostile(0, 2.0, rho=0.9)
    core.branch.rho = 1.0
    assert exact_ratios(core, *points()).max() > 0.9


@given(seeds, st.integers(1, 40), st.integers(1, 40), st.sampled_from([1e-3, 1.0, 1e4]), st.booleans())
def test_spectral_bound_is_above_the_norm_and_close(seed, rows, columns, scale, flat_spectrum):
    torch.manual_seed(seed)
    matrix = scale * (
        torch.nn.init.orthogonal_(torch.empty(rows, columns)) if flat_spectrum else torch.randn(rows, columns)
    )
    exact = torch.linalg.matrix_norm(matrix.double(), ord=2)
    assert exact <= spectral_bound(matrix) <= 1.005 * exact


@pytest.mark.parametrize("rho", [0.5, 0.9])
def test_gap_of_a_linear_branch_has_log_slope_log_rho(rho):
    core = GatedTransition(6, 3, rho=rho).double()
    with torch.no_grad():
        core.branch.net.output.bias[:6] = 50  # the leak is at its cap, whatever the inputs
    (first, inputs), (second, _) = points(1), points(1)
    gaps = []
    for _ in range(15):
        first, second = core.nominal(first, inputs), core.nominal(second, inputs)
        gaps.append((first - second).norm().log().item())
    assert torch.tensor(gaps).diff().tolist() == pytest.approx([math.log(rho)] * 14, abs=1e-5)


@given(st.floats(1e-6, 1e3), st.floats(0.1, 5))
def test_alpha_is_one_up_to_the_threshold_then_has_log_slope_minus_beta(threshold, beta):
    gate = Gate(1, 1, TransitionConfig(beta=beta)).double()
    gate.threshold.fill_(threshold)
    assert (gate.alpha(threshold * torch.tensor([0, 0.5, 1.0], dtype=torch.float64)) == 1).all()
    above = gate.alpha(threshold * torch.tensor([1.0, 2, 3, 4], dtype=torch.float64))
    assert above.log().diff().tolist() == pytest.approx([-beta] * 3)


@given(seeds, forms, metrics)
def test_step_blends_the_two_branches(seed, form, metric):
    core, (state, inputs) = hostile(seed, 0.5, form=form, metric=metric, percentile=50), points()
    core.calibrate(state, inputs, state)
    step = core(state, inputs)
    alpha, shut = step.alpha[:, None], step.alpha == 1
    assert shut.sum() == 32
    assert torch.equal(step.state[shut], core.nominal(state, inputs)[shut])
    assert torch.allclose(step.state, alpha * core.nominal(state, inputs) + (1 - alpha) * core.excursion(state, inputs))
    skipping = core.bind(skip_rows=True)(state, inputs, core.precompute(inputs)).state
    assert torch.allclose(skipping, step.state)
    weights = [*core.branch.parameters(), *core.residual.parameters()]
    gradients = (torch.autograd.grad(each.square().sum(), weights) for each in (skipping, step.state))
    assert all(map(torch.allclose, *gradients))


def test_the_shuffled_gate_opens_as_often_but_elsewhere():
    true, shuffled = (hostile(0, 0.5, kind, percentile=50) for kind in (GatedTransition, ShuffledTransition))
    (state, inputs), alphas = points(), []
    for core in (true, shuffled):
        core.calibrate(state, inputs, state)
        alphas.append(core(state, inputs).alpha)
    assert torch.equal(*(each.sort().values for each in alphas))
    assert not torch.equal(*alphas)


def test_a_gru_with_an_ensemble_reports_uncertainty_and_steps_as_a_gru():
    config = settings.build({"env": "any", "model.state": 6})
    watched, plain = (each.from_config(config, 2, 1) for each in (GRUWithEnsemble, GRUTransition))
    plain.load_state_dict(watched.state_dict(), strict=False)
    state, inputs = torch.randn(50, 6), torch.randn(50, 3)
    watched.gate.calibrate(torch.cat([state, inputs], -1))
    assert (watched(state, inputs).alpha < 1).sum() == 2
    assert torch.equal(watched(state, inputs).state, plain(state, inputs).state)


@pytest.mark.parametrize("batch", [(), (4,), (4, 3)])
@pytest.mark.parametrize("make", [lambda: hostile(0, 0.5).float(), lambda: GRUTransition(6, [2, 1], 8, 2)])
def test_a_scan_equals_its_steps(make, batch):
    core, state, inputs = make(), torch.randn(*batch, 6), torch.randn(5, *batch, 3)
    reset = torch.rand(5, *batch) < 0.3
    if core.has_ensemble:
        core.gate.threshold.copy_(core(state, inputs[0]).uncertainty.detach().mean() / 2)
    with pytest.raises(ValueError, match="time first"):
        core.scan(state, inputs[:0])
    for scanned, each, cleared in zip(core.scan(state, inputs, reset).state, inputs, reset, strict=True):
        state = core(state * ~cleared[..., None], each).state
        assert torch.allclose(scanned, state, atol=1e-5)


@given(seeds)
def test_spectral_bound_has_the_gradient_of_the_norm(seed):
    torch.manual_seed(seed)
    matrix = (torch.randn(5, 3) + 2).double().requires_grad_()  # the offset sets the top singular value apart
    own, exact = (torch.autograd.grad(each, matrix)[0] for each in (spectral_bound(matrix), matrix.svd().S[0]))
    assert torch.allclose(own, exact, atol=1e-4)


def test_uncertainty_is_the_heads_mean_squared_distance_from_their_mean():
    core, (state, inputs) = hostile(0, 0.5), points()
    heads, joined = core.gate.ensemble, torch.cat([state, inputs], -1)
    layers = zip(heads.inner.chunk(4), heads.inner_bias.chunk(4), heads.outer, heads.outer_bias, strict=True)
    guesses = torch.stack([torch.nn.functional.silu(joined @ a.T + b) @ c + d for a, b, c, d in layers])
    assert torch.allclose(core(state, inputs).uncertainty, guesses.var(0, correction=0).sum(-1))
    core.gate.misfit = True
    expected = guesses.var(0, correction=0).sum(-1) + guesses.mean(0).square().sum(-1)
    assert torch.allclose(core(state, inputs).uncertainty, expected)


@given(seeds, scales, forms, metrics, st.sampled_from([0.0, 1.0, 1e4]))
def test_growth_is_at_most_affine(seed, scale, form, metric, distance):
    core, (state, inputs) = hostile(seed, scale, form=form, metric=metric), points(scale=distance)
    core.calibrate(*points(), state)
    (c0, c1), matrix = core.growth_bound(), core.metric()
    assert c1 < 1
    for result in (core.excursion(state, inputs), core(state, inputs).state):
        assert (metric_norm(result, matrix) <= c0 + c1 * metric_norm(state, matrix) + 1e-6).all()


@pytest.mark.parametrize("percentile", [90, 95])
def test_trained_gate_opens_at_the_chosen_rate_on_new_data_and_more_far_from_it(percentile):
    def system(count, scale=1.0):
        state, inputs = scale * (2 * torch.rand(2, count, 2) - 1)
        return state, inputs, 0.7 * state + 0.2 * (2 * inputs).sin()

    core, data = GatedTransition(2, 2, opens_on="disagreement", percentile=percentile), system(256)
    optimizer = torch.optim.Adam(core.parameters(), 1e-2)
    for _ in range(150):
        losses = core.losses(*data)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    core.calibrate(*system(4000))

    def opening_rate(scale):
        return (core(*system(4000, scale)[:2]).alpha < 1).float().mean().item()

    assert max(losses["nominal"], losses["excursion"], losses["ensemble"]) < 0.01
    assert opening_rate(1) == pytest.approx(1 - percentile / 100, abs=0.02)
    assert opening_rate(5) > 0.8


@pytest.mark.parametrize(("opens_on", "least", "most"), [("misfit", 0.9, 1), ("disagreement", 0.02, 0.08)])
def test_only_the_misfit_gate_opens_on_a_familiar_plant_that_expands(opens_on, least, most):
    state, inputs = 2 * torch.rand(2, 3000, 2) - 1
    core = GatedTransition(2, 2, opens_on=opens_on, rho=0.5)
    optimizer = torch.optim.Adam(core.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        sum(core.losses(state[:256], inputs[:256], 1.2 * state[:256]).values()).backward()
        optimizer.step()
    core.calibrate(state[256:1500], inputs[256:1500], 1.2 * state[256:1500])
    assert least <= (core(state[1500:], inputs[1500:]).alpha < 1).float().mean() <= most


def test_held_out_rows_do_not_train_the_heads_and_alpha_carries_no_gradient():
    core, (state, inputs) = hostile(0, 0.5), points()
    held_out, target = torch.arange(64) < 20, torch.randn_like(state)
    spoiled = target + 100 * held_out[:, None]
    assert (
        core.losses(state, inputs, target, held_out)["ensemble"]
        == core.losses(state, inputs, spoiled, held_out)["ensemble"]
    )
    core.calibrate(state, inputs, state)
    core(state, inputs).state.sum().backward()
    assert all(weight.grad is None for weight in core.gate.parameters())


@pytest.mark.parametrize("opens_on", ["misfit", "disagreement"])
def test_the_losses_are_each_branchs_error_by_the_callers_measure(opens_on):
    core, (state, inputs) = hostile(0, 0.5, opens_on=opens_on), points()
    target, branches = torch.randn_like(state), {"nominal": core.nominal, "excursion": core.excursion}
    squared = core.losses(state, inputs, target)
    absolute = core.losses(state, inputs, target, error=lambda guess, truth: (guess - truth).abs().sum(-1))
    for name, branch in branches.items():
        miss = (branch(state, inputs) - target).detach()
        assert squared[name].item() == pytest.approx(miss.square().sum(-1).mean().item())
        assert absolute[name].item() == pytest.approx(miss.abs().sum(-1).mean().item())
    squared["excursion"].backward()
    assert {name.split(".")[0] for name, each in core.named_parameters() if each.grad is not None} == {"residual"}
    with pytest.raises(ValueError, match="one loss for each row"):
        core.losses(state, inputs, target, error=torch.nn.functional.l1_loss)


def test_pool_calibrates_on_the_latest_held_out_rows_only():
    core, pool = hostile(0, 0.5), HeldOutPool(9, size=40).double()
    pool.calibrate(core.gate)
    assert core.gate.threshold == torch.inf
    (state, inputs), held_out = points(200), torch.arange(200) % 2 == 0
    for rows in torch.arange(200).chunk(10):
        pool.add(torch.cat([state, inputs], -1)[rows], held_out[rows])
    pool.calibrate(core.gate)
    assert core.gate.threshold == pytest.approx(
        core(state, inputs).uncertainty[held_out][-40:].sort().values[37].item()
    )


def test_penalty_is_the_squared_excess_of_the_norm_bound():
    core = hostile(0, 0.5, form="spectral", rho=0.9, penalty=2.0)
    state, inputs = points()
    skip, inner, outer = (each.svd().S[0].item() for each in (core.branch.skip, core.branch.inner, core.branch.outer))
    assert core.losses(state, inputs, state)["penalty"].item() == pytest.approx(
        2 * (skip + inner * outer - 0.9) ** 2, rel=1e-3
    )
    assert GatedTransition(6, 3, form="spectral").double().losses(state, inputs, state)["penalty"] == 0


@pytest.mark.parametrize("form", ["diagonal", "spectral"])
def test_measured_ratios_match_the_exact_ones(form):
    core, (state, inputs) = hostile(0, 0.3, form=form, metric="learned"), points()
    measured = lipschitz_ratios(core.nominal, state, inputs, core.metric().detach(), iterations=300)
    assert torch.allclose(measured, exact_ratios(core, state, inputs), rtol=0.02)


@pytest.mark.parametrize("make", [lambda: GatedTransition(6, 3), lambda: GRUTransition(6, [2, 1], 8, 2)])
def test_cores_take_any_leading_axes_and_name_a_wrong_size(make):
    core, state, inputs = make(), torch.randn(2, 5, 6), torch.randn(2, 5, 3)
    assert torch.allclose(core(state, inputs).state[1, 3], core(state[1, 3], inputs[1, 3]).state, atol=1e-6)
    with pytest.raises(ValueError, match=r"inputs \[..., 3\]"):
        core(state, state)


def test_a_rate_that_does_not_contract_is_refused():
    with pytest.raises(ValueError, match="rho"):
        GatedTransition(6, 3, rho=1.0)


def test_bad_data_does_not_pass_silently_or_spoil_the_gate():
    core, (state, inputs) = hostile(0, 0.5), points()
    with pytest.raises(ValueError, match=r"expected target \[64, 6\]"):
        core.losses(state, inputs, state[:, :1])
    for mask in (torch.ones(64, dtype=torch.long), torch.ones(64, 1, dtype=torch.bool)):
        with pytest.raises(ValueError, match="held_out as booleans"):
            core.losses(state, inputs, state, mask)
    core.calibrate(state[20:], inputs[20:], state[20:])
    clean = core.gate.threshold.item()
    core.calibrate(state.index_fill(0, torch.arange(20), torch.nan), inputs, state)
    assert core.gate.threshold.item() == pytest.approx(clean)


def test_the_state_stays_float32_under_autocast():
    core, state, inputs = GatedTransition(6, 3), torch.randn(5, 6), torch.randn(5, 3)
    with torch.autocast("cpu"):
        mixed = core(state, inputs).state
    assert mixed.dtype == torch.float32
    assert torch.allclose(mixed, core(state, inputs).state, atol=0.05)
