"""One seed of the stability study with one amount of data: train all arms, then measure them."""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, field_validator
from scipy import stats
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from steadydream.files import write_text
from steadydream.studies.stability.arms import Arms, Model, Transitions
from steadydream.studies.stability.plants import PLANTS
from steadydream.transition.base import join
from steadydream.transition.certificate import lipschitz_ratios
from steadydream.transition.gated import GatedTransition

RESULT_NAME = "result.json"
TRAINING_ROLLOUTS, TEST_ROLLOUTS, HELD_OUT_SHARE, GAP_DEPTH = 100, 64, 0.2, 50
CONDITIONS = {"in-distribution": {}, "perturbed starts": {"widen": 2.0}, "shifted actions": {"shift": 0.5}}
FORMAT_1_ARMS = {"literal": "disagreement", "repaired": "misfit"}
UNCERTAINTY_BINS = np.logspace(-2, 3, 16)  # in thresholds


class Regime(NamedTuple):
    transitions: int  # for training; a fifth as many again are held out
    noise: float  # added to each observed state, in standard deviations


REGIMES = {"plenty": Regime(2_500, 0.0), "scarce": Regime(200, 0.05)}


class Rollouts(BaseModel):
    error: list[float]  # by depth: the mean distance from the truth, in standard deviations
    open: float  # the share of steps with alpha below 1


class Trial(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    rollouts: dict[str, dict[str, Rollouts]]  # by condition and arm
    open_held_out: dict[str, float]  # by arm, on fresh in-distribution transitions
    costs: dict[str, tuple[int, int]]
    gap: list[float]  # by depth: the most, relative to its start, between two nominal rollouts, in the metric
    lipschitz: float
    lipschitz_bound: float
    growth_fit: tuple[float, float]
    growth_bound: tuple[float, float]
    rank_correlation: float
    error_by_uncertainty: list[float]  # the disagreement arm's median one-step error by bin; NaN if near empty
    error_while_shut: float

    @field_validator("rollouts", "open_held_out", "costs")
    @classmethod
    def _upgrade(cls, by_name: dict[str, Any]) -> dict[str, Any]:
        """Format 1 had other names for the gates."""
        return {
            FORMAT_1_ARMS.get(name, name): cls._upgrade(value) if isinstance(value, dict) else value
            for name, value in by_name.items()
        }


def run_trial(system: str, regime: str, seed: int, updates: int, folder: Path) -> None:
    plant, rng = PLANTS[system], np.random.default_rng(seed)
    torch.manual_seed(seed)
    states, actions = plant.roll_out(rng, TRAINING_ROLLOUTS)
    mean, std = states.mean((0, 1)), states.std((0, 1))

    def scaled(states: np.ndarray, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        return torch.tensor((states - mean) / std).float(), torch.tensor(actions).float()

    tests = {name: scaled(*plant.roll_out(rng, TEST_ROLLOUTS, **change)) for name, change in CONDITIONS.items()}
    count, noise = REGIMES[regime]
    data = _transitions(*scaled(states, actions), noise)
    rollouts = join(data.state, data.action).unflatten(0, actions.shape[:2])
    data, arms = data.pick(torch.randperm(len(data.state))), Arms(len(mean))
    with closing(SummaryWriter(str(folder), purge_step=0)) as board:
        for update, losses in enumerate(arms.fit(data.pick(slice(count)), rollouts, updates)):
            for name, loss in losses.items() if update % 50 == 0 else ():
                board.add_scalar(f"loss/{name}", loss.item(), update)
    arms.calibrate(data.pick(slice(count, round(count * (1 + HELD_OUT_SHARE)))), rollouts)
    write_text(folder / RESULT_NAME, _measure(arms, tests, noise).model_dump_json())


def _transitions(states: Tensor, actions: Tensor, noise: float = 0.0) -> Transitions:
    states = states + noise * torch.randn_like(states)
    state, action, target = (each.flatten(0, 1) for each in (states[:-1], actions, states[1:]))
    return Transitions(state, action, target, place=torch.arange(len(state)))


@torch.no_grad()
def _measure(arms: Arms, tests: dict[str, tuple[Tensor, Tensor]], noise: float) -> Trial:
    models, core = arms.models(), arms.misfit
    fresh = _transitions(*tests["in-distribution"], noise)
    mixed = Transitions(*map(torch.cat, zip(*(_transitions(*each) for each in tests.values()), strict=True)))
    step = models["disagreement"](mixed.state, mixed.action)
    error, thresholds = (step.state - mixed.target).norm(dim=-1), step.uncertainty / arms.disagreement.gate.threshold
    bins = torch.bucketize(thresholds, torch.tensor(UNCERTAINTY_BINS).float()) - 1
    groups = [error[bins == index] for index in range(len(UNCERTAINTY_BINS) - 1)]
    opening = {name: _open(model(fresh.state, fresh.action).alpha) for name, model in models.items() if name != "agent"}
    h = arms.agent.filter(join(fresh.state, fresh.action).unflatten(0, (-1, TEST_ROLLOUTS)))
    opening["agent"] = _open(arms.agent(join(fresh.state, h), fresh.action).alpha)
    sample = mixed.pick(torch.randperm(len(error))[:2_000])
    return Trial(
        rollouts={
            condition: {name: _roll_out(model, *test) for name, model in models.items()}
            for condition, test in tests.items()
        },
        open_held_out=opening,
        costs=arms.costs(),
        lipschitz=float(lipschitz_ratios(core.nominal, sample.state, sample.action, core.metric(), 30).max()),
        lipschitz_bound=core.lipschitz_bound(),
        growth_fit=_fit_growth(core, fresh),
        growth_bound=core.growth_bound(),
        rank_correlation=float(stats.spearmanr(thresholds, error).statistic),
        error_by_uncertainty=[float(each.median()) if len(each) >= 20 else np.nan for each in groups],
        error_while_shut=float(error[thresholds <= 1].median()),
        gap=_nominal_gap(core.double(), *(each.double() for each in tests["in-distribution"])),  # last: it converts
    )


def _open(alpha: Tensor) -> float:
    return float((alpha < 1).float().mean())


def _roll_out(model: Model, states: Tensor, actions: Tensor) -> Rollouts:
    state, errors, alphas = states[0], [], []
    for action, truth in zip(actions, states[1:], strict=True):
        state, alpha, _ = model(state, action)
        errors.append(float((state[:, : truth.shape[-1]] - truth).norm(dim=-1).mean()))
        alphas.append(alpha)
    return Rollouts(error=errors, open=_open(torch.stack(alphas)))


def _length(x: Tensor, core: GatedTransition) -> Tensor:
    return ((x @ core.metric()) * x).sum(-1).sqrt()


def _nominal_gap(core: GatedTransition, states: Tensor, actions: Tensor) -> list[float]:
    pair, gaps = torch.stack([states[0], states[0] + 0.3 * torch.randn_like(states[0])]), []
    for action in actions[:GAP_DEPTH]:
        gaps.append(_length(pair[0] - pair[1], core))
        pair = core.nominal(pair, action)
    return (torch.stack(gaps) / gaps[0]).amax(1).tolist()


def _fit_growth(core: GatedTransition, data: Transitions) -> tuple[float, float]:
    """`(c0, c1)` of the excursion branch: the slope of its farthest reach, over shells far beyond the data."""
    radii = torch.linspace(0, 30, 16)[:, None] * _length(data.state, core).median()
    directions, action = torch.randn_like(data.state[:500]), data.action[:500].expand(len(radii), -1, -1)
    states = (radii / _length(directions, core)).unsqueeze(-1) * directions
    farthest = _length(core.excursion(states, action), core).amax(1)
    slope = float(np.polyfit(radii[:, 0], farthest, 1)[0])
    return float((farthest - slope * radii[:, 0]).max()), slope
