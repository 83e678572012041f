"""formats/N holds tiny runs as format N stored them. Never rewrite one: every later version must open it.

Those named trained-* have learned their task. The others have 2 to 25 updates.
"""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import quick_train, weights

import steadydream
from steadydream import settings
from steadydream.storage import checkpoint
from steadydream.training.schedule import replay_ratio

FORMATS = Path(__file__).parent / "formats"
RUNS = sorted(path.parent for path in FORMATS.glob("*/*/checkpoint.pt"))
each_run = pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")


def measure_behavior(run_directory):
    """The contents of expected.json. Surprise shows a change that a discrete action would hide."""
    policy, actions, surprises = steadydream.load(run_directory), [], []
    with gym.make(policy.config.env, disable_env_checker=True) as env:
        observation, _ = env.reset(seed=0)
        for _ in range(16):  # fills the history, which a linear plant requires
            actions.append(policy.act(observation))
            observation, *_ = env.step(actions[-1])
            surprises.append(policy.surprise)
    future = policy.imagine(actions[:10])
    vector, image = policy._agent.spaces.observation.encode(future.observations, (1, 10))
    return {
        "actions": np.ravel(actions[:8]).tolist(),
        "surprises": surprises[:8],
        "returns": steadydream.evaluate(run_directory).returns,
        "forecast_vectors": vector.ravel().tolist(),
        "forecast_row_brightness": image[0, -1].mean(-1).ravel().tolist(),
        "forecast_rewards": future.rewards[0].tolist(),
    }


def assert_as_stored(run_directory):
    actual = measure_behavior(run_directory)
    for name, expected in json.loads((run_directory / "expected.json").read_text()).items():
        tolerance = 0.5 if name == "forecast_row_brightness" else 1e-5  # pixels are rounded to bytes
        assert actual[name] == pytest.approx(expected, rel=1e-3, abs=tolerance), name


def test_every_format_has_a_stored_run():
    assert {int(path.parent.name) for path in RUNS} == set(range(2, checkpoint.FORMAT + 1))


@each_run
def test_a_stored_run_acts_as_it_did_also_when_saved_again(stored):
    run_directory = shutil.copytree(stored, Path("run"))
    assert_as_stored(run_directory)
    steadydream.resume(run_directory, progress=False)
    assert_as_stored(run_directory)
    if (format_version := int(stored.parent.name)) < checkpoint.FORMAT:
        original = run_directory / f"checkpoint.format{format_version}.pt"
        assert original.read_bytes() == (stored / "checkpoint.pt").read_bytes()


@each_run
def test_resuming_a_stored_run_updates_each_network(stored):
    before = checkpoint.load(stored)
    total_steps = before.steps + 100
    run = steadydream.resume(shutil.copytree(stored, Path("run")), steps=total_steps, progress=False)
    counters = before.training["counters"]
    due = sum(replay_ratio(before.config, step + 1) for step in range(before.steps, total_steps))
    assert run.updates - counters["updates"] == pytest.approx(due, abs=1)
    old, new = before.training["agent"], weights("run")
    for network in ("world.rssm.prior_net.", "world.reward_head.", "actor.net.", "critic.online."):
        biases = [name for name in old if name.startswith(network) and "bias" in name]  # these have no decay
        assert any(not torch.equal(old[name], new[name]) for name in biases), network
    if stored.name.startswith("trained-"):
        expected = json.loads((stored / "expected.json").read_text())["returns"]
        assert run.evaluation.mean_return >= np.mean(expected) - 0.25 * abs(np.mean(expected))


def test_runs_from_before_format_7_keep_their_weights_on_the_memory():
    decays = {checkpoint.load(path).config.behavior.memory_decay for path in RUNS if int(path.parent.name) < 7}
    assert decays == {0}


def test_an_earlier_run_on_images_keeps_its_latents_and_hands_them_on():
    stored = FORMATS / "2" / "images"
    heir = quick_train("stored_envs:Dot-v0", init=stored, model={"channels": 1})
    for config in (checkpoint.load(folder).config for folder in (stored, heir.logdir)):
        assert (config.model.keypoints, config.behavior.memory_decay) == (0, 0)


def test_a_stored_stability_study_reports_with_the_arms_that_it_has():
    study = steadydream.report(shutil.copytree(FORMATS / "2" / "stability", Path("study")))
    opening = {row["arm"]: row["open_fresh"] for row in study.rows if row["data"] == "plenty"}
    assert list(opening) == ["unconstrained", "contractive", "disagreement", "misfit", "shuffled", "excursion"]
    assert (opening["disagreement"], opening["misfit"]) == pytest.approx((0.05, 0.3), abs=0.01)


def test_a_run_of_format_2_ignores_masks_and_no_longer_copies_a_users_env():
    run_directory = shutil.copytree(FORMATS / "2" / "dict", Path("run"))
    steadydream.resume(run_directory, progress=False)
    config = checkpoint.load(run_directory).config
    assert (config.eval.envs, config.action_masks) == (None, False)
    assert (config.behavior.exploration, config.ramp_peak) == (0, 4 / config.steps_per_update)


def test_an_edit_to_an_earlier_config_file_applies_and_a_deleted_setting_is_refused():
    run_directory = shutil.copytree(FORMATS / "8" / "dict", Path("run"))
    path = run_directory / "config.yaml"
    stored = settings.read(path)
    path.write_text(settings.to_yaml(stored | {"behavior.curiosity": 7}))
    with pytest.raises(steadydream.UsageError, match=r"no setting behavior\.curiosity"):
        steadydream.resume(run_directory, progress=False)
    path.write_text(settings.to_yaml(stored | {"behavior.critic_lr": 0.5}))
    steadydream.resume(run_directory, progress=False)
    behavior = checkpoint.load(run_directory).config.behavior
    assert (behavior.critic_lr, behavior.lam) == (0.5, None)


def test_a_stored_policy_samples_with_its_softness():
    path = FORMATS / "9" / "trained-cartpole" / "checkpoint.pt"
    stored, name = checkpoint.read_tensors(path), "actor.net.output.weight"
    assert stored["config"]["behavior"]["softness"] == 3.3
    torch.testing.assert_close(checkpoint.load(path).policy[name], stored["policy"][name] / 3.3)


def test_a_stored_comparison_reports_and_is_not_mixed_with_new_runs():
    directory = shutil.copytree(FORMATS / "2" / "comparison", Path("study"))
    areas = [float(line.split(",")[4]) for line in (directory / "results.csv").read_text().splitlines()[1:]]
    comparison = steadydream.report(directory)
    assert [row["area_under_curve"] for row in comparison.rows] == areas
    assert 8 <= comparison.rows[1]["effective_horizon"] < 10
    with pytest.raises(steadydream.UsageError, match="earlier version's learner"):
        steadydream.compare("Pendulum-v1", horizons=[2, 10], seeds=1, logdir=directory, config="debug")
