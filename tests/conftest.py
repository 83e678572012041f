import os
import shutil

import pytest
import torch
from hypothesis import settings

import steadydream

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)  # for `toy_envs:` in subprocesses


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A tiny CartPole run. Copy it before changing it."""
    return steadydream.train("CartPole-v1", config="debug", logdir=tmp_path_factory.mktemp("run"), progress=False)


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run.logdir, tmp_path / "copy")
