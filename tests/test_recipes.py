"""Other people's packages, as the docs use them. None is a dependency, so each test skips without its own."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import COMMAND
from test_docs import blocks

AT_DEBUG_SIZE = """
import steadydream
train = steadydream.train
steadydream.train = lambda env, **given: train(env, **given | dict(config="debug", steps=200, eval={"every": 50}))
"""


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")


def run_recipe(module, then):
    [code] = [block for block in blocks("steering.md", "python") if module in block]
    result = subprocess.run([sys.executable, "-c", AT_DEBUG_SIZE + code + then], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@needs("wandb")
def test_weights_and_biases_gets_the_records_offline(monkeypatch, tmp_path):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_recipe("wandb", "")
    [log] = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"eval/return" in log.read_bytes()


@needs("optuna")
def test_optuna_gets_each_evaluation_and_prunes():
    then = (
        "assert all(each.intermediate_values for each in study.trials) and study.best_value < 0\n"
        "strict = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=0))\n"
        "strict.optimize(objective, n_trials=1)\n"
        "print(strict.trials[0].state.name, *strict.trials[0].intermediate_values)"
    )
    assert run_recipe("optuna", then).stdout.split()[-2:] == ["PRUNED", "50"]


@needs("stable_baselines3")
def test_stable_baselines3_evaluates_a_policy():
    assert 8 <= float(run_recipe("stable_baselines3", "print(mean)").stdout.split()[-1]) <= 500


@needs("minigrid")
def test_minigrid_trains_as_it_comes():
    bare, named = (
        subprocess.run([*COMMAND, "train", name, "--config", "debug"], capture_output=True, text=True)
        for name in ("MiniGrid-Empty-5x5-v0", "minigrid:MiniGrid-Empty-5x5-v0")
    )
    assert "write minigrid:MiniGrid-Empty-5x5-v0" in bare.stderr
    assert named.returncode == 0
    assert "left out  observation['mission']" in named.stderr
