import csv
import dataclasses
import html
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import steadydream
from steadydream.cli import main
from steadydream.studies.stability import predictions
from steadydream.studies.stability.plants import PLANTS
from steadydream.studies.stability.results import Results


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return steadydream.stability("duffing-double-well", seeds=1, updates=1_000, logdir=folder, jobs=1, progress=False)


@pytest.mark.parametrize(
    ("system", "pull"),
    [("duffing", lambda x, v: -v - x - 0.3 * x**3), ("duffing-double-well", lambda x, v: -0.3 * v + x - x**3)],
)
def test_duffing_follows_its_equation(system, pull):
    exact = solve_ivp(lambda _, z: [z[1], 0.4 + pull(*z)], (0, 0.1), [1.2, -0.7], rtol=1e-10, atol=1e-12).y[:, -1]
    assert PLANTS[system].step(np.array([[1.2, -0.7]]), np.array([0.4]))[0] == pytest.approx(exact, abs=1e-5)


@pytest.mark.parametrize(
    ("system", "env", "action"), [("pendulum", "Pendulum-v1", [2.0]), ("cartpole", "CartPole-v1", 1)]
)
def test_the_other_plants_are_gymnasiums(system, env, action):
    made = gym.make(env).unwrapped
    made.reset(seed=0)
    start = np.array(made.state)
    made.step(action)
    assert PLANTS[system].step(start[None], np.ones(1))[0] == pytest.approx(made.state)


def test_the_one_well_plant_contracts_where_its_data_lies():
    plant, root = PLANTS["duffing"], np.linalg.cholesky([[1.7, 0.5], [0.5, 1.0]])
    states, actions = plant.roll_out(np.random.default_rng(0), 50)
    states, actions = states[:-1].reshape(-1, 2), actions.ravel()
    columns = [(plant.step(states + 1e-6 * each, actions) - plant.step(states, actions)) / 1e-6 for each in np.eye(2)]
    assert np.linalg.norm(root.T @ np.stack(columns, -1) @ np.linalg.inv(root.T), 2, axis=(1, 2)).max() < 0.99


def test_contraction_fails_on_two_wells_and_the_misfit_gate_helps(study):
    error = {row["arm"]: row["error_in_distribution"] for row in study.rows if row["data"] == "plenty"}
    opening = {row["arm"]: row["open_fresh"] for row in study.rows if row["data"] == "plenty"}
    assert error["misfit"] < 0.7 * min(error["contractive"], error["disagreement"])
    assert opening["disagreement"] < 0.15
    assert error["agent"] < 0.7 * error["contractive"]
    assert 0.01 < opening["agent"] < 0.15
    assert opening["shuffled"] == opening["misfit"] > 0.7


def test_the_folder_holds_a_report_that_can_be_rebuilt(study, capsys):
    folder = shutil.copytree(study.logdir, Path("copy"))
    (folder / "report.html").unlink()
    assert main(["report", "copy"]) == 0
    page, printed = (folder / "report.html").read_text("utf-8"), capsys.readouterr().out
    assert all(each.claim in html.unescape(page) and each.claim in printed for each in study.predictions["plenty"])
    assert page.count("data:image/png") == len(list(folder.glob("*.png"))) == 2
    assert len(list(csv.DictReader((folder / "results.csv").read_text().splitlines()))) == 14
    assert len(list(folder.glob("*/events.out.*"))) == 2


@pytest.mark.parametrize(
    ("rule", "spoiled"),
    [
        (predictions.gap_shrinks, {"gap": [1, 0.995, 0.9]}),
        (predictions.ratios_stay_below_rho, {"lipschitz": 0.995}),
        (predictions.growth_is_affine, {"growth_fit": (1, 1.01)}),
        (predictions.gate_opens_at_its_rate, {"open_held_out": {"disagreement": 0.2}}),
    ],
)
def test_a_prediction_that_holds_would_fail_on_other_figures(study, rule, spoiled):
    results = Results.read(study.logdir)
    other = dataclasses.replace(results, trials={"plenty": [results.trials["plenty"][0].model_copy(update=spoiled)]})
    assert rule(results, "plenty").held
    assert not rule(other, "plenty").held


def test_a_finished_study_is_not_run_again_nor_mixed_with_another(study, capsys):
    folder = shutil.copytree(study.logdir, Path("copy"))
    words = ["--seeds", "1", "--updates", "1000", "--logdir", "copy"]
    before = sorted(folder.glob("*/*"))
    assert main(["stability", "duffing-double-well", *words]) == 0
    assert sorted(folder.glob("*/*")) == before
    assert main(["stability", "duffing", *words]) == 2
    assert "holds a study of duffing-double-well" in capsys.readouterr().err


def test_a_damaged_trial_is_made_again_with_the_same_result():
    first = steadydream.stability("duffing", seeds=1, updates=3, logdir="study", jobs=2, progress=False)
    next(Path("study").glob("*/result.json")).write_text("{")
    again = steadydream.stability("duffing", seeds=1, updates=3, logdir="study", jobs=1, progress=False)
    assert again.rows == first.rows


@pytest.mark.parametrize(
    ("words", "message"), [(["dufing"], "Did you mean duffing?"), (["duffing", "--seeds", "0"], "seeds is 0")]
)
def test_mistakes_are_named(words, message, capsys):
    assert main(["stability", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
