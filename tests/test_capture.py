"""Replaying the update from a recording: a tape on the CPU, and a CUDA graph on a GPU."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import VARIANTS, filled_replay, quick_train, record, weights

import steadydream
from steadydream import acting
from steadydream.preflight import acceleration
from steadydream.recording import Recorder
from steadydream.tape import Tape
from steadydream.training import capture
from steadydream.training.capture import Captured
from steadydream.training.learner import Learner
from steadydream.transition import base

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def _soon(monkeypatch):
    monkeypatch.setitem(capture.WARM_UP, "cpu", 1)


@pytest.mark.parametrize("env", ["stored_envs:Panel-v0", "Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tape_gives_the_eager_updates_while_the_replay_grows(env, variant, monkeypatch, capfd):
    assert_tape_is_eager(env, variant, monkeypatch, capfd)


def test_a_tape_gives_the_eager_updates_of_keypoints(monkeypatch, capfd):
    assert_tape_is_eager("stored_envs:Dot-v0", {}, monkeypatch, capfd)


def assert_tape_is_eager(env, variant, monkeypatch, capfd):
    monkeypatch.setattr(base, "SKIPPING_DEVICES", ())
    results = []
    for taped in (True, False):
        monkeypatch.setattr(acceleration, "use_capture", lambda *_, taped=taped: taped)
        torch.manual_seed(0)
        agent, replay = filled_replay(env, **variant | {"transition.percentile": 50, "behavior.exploration": 0})
        learner = Learner(agent, replay)
        for time in range(4):
            learner.update(1)
            replay.add(replay.read(replay.slots(time, time + 1)[0]), agent.world.rssm.initial(1).memory())
        results.append((learner.take_metrics(), agent.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_a_recording_runs_no_python_and_reads_its_inputs_anew(device):
    x, total, calls = torch.ones(3, device=device), torch.zeros(3, device=device), []

    def function():
        calls.append(None)
        scratch = torch.zeros(3, device=device)
        scratch[1:] += 2 * x[1:]
        total.add_(scratch + torch.arange(3, device=device))

    captured = Captured(function, torch.device(device))
    for value in range(10):
        x.fill_(value)
        captured()
    assert total.tolist() == [0, 100, 110]
    assert len(calls) < 6


def test_a_tape_is_made_anew_when_a_flag_changes(capsys):
    flag, total, calls = torch.tensor(False), torch.zeros(()), []
    captured = Captured(lambda: (calls.append(None), total.add_(100 if flag else 1)), torch.device("cpu"))
    for value in [False] * 4 + [True] * 4 + [False] * 2:
        flag.fill_(value)
        captured()
    assert (total.item(), len(calls), capsys.readouterr().err) == (406, 4, "")


def test_a_taped_update_takes_up_endings_and_a_linear_plant_when_they_come():
    results = []
    for taped in (True, False):
        torch.manual_seed(0)
        agent, replay = filled_replay("Pendulum-v1", capture=taped)
        learner, world = Learner(agent, replay), agent.world
        for flag in (world.has_ended, world.rssm.plant.gives_dynamics, world.rssm.plant.gives_reward):
            learner.update(3)
            flag.fill_(True)
        learner.update(3)
        results.append(learner.take_metrics())
    assert results[0] == pytest.approx(results[1], rel=1e-3, abs=1e-4)


def test_a_tape_does_repeated_work_once_unless_its_inputs_or_results_are_written():
    def function(x, out):
        first, second, changed = x.sin(), x.sin(), x.sin()
        changed.mul_(2)
        x.add_(1)
        out.copy_(torch.stack([first, second, changed, x.sin(), 1 - x, torch.rand(2) - torch.rand(2)]))

    x, out, expected = torch.ones(2), torch.zeros(6, 2), torch.zeros(6, 2)
    with Recorder(torch.device("cpu"), keep=True) as recorder:
        function(x, out)
    tape = Tape(recorder.calls)
    torch.manual_seed(1)
    function(x.clone(), expected)
    torch.manual_seed(1)
    tape()
    assert torch.equal(out, expected)
    assert len(tape._steps) == len(recorder.calls) - 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0] > 0) * x[0],
        lambda x: x[x > 0].sum(),
        lambda x: len(x.nonzero()) * x[0] / 3,
    ],
)
def test_what_cannot_be_captured_runs_as_it_is_and_says_so(device, read, capsys):
    x, total = torch.ones(3, device=device), torch.zeros((), device=device)
    captured = Captured(lambda: total.add_(read(x)), torch.device(device))
    for value in range(1, 9):
        x.fill_(value)
        captured()
    assert total.item() == pytest.approx(36 * float(read(torch.ones(3))))
    assert capsys.readouterr().err.count("cannot be captured") == 1


@needs_gpu
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist()[0],
        lambda x: x.cpu()[0],
        lambda x: x[0] * torch.ones(2).cuda()[0],
        lambda x: torch.cuda.synchronize() or x[0],
    ],
)
def test_a_gpu_goes_on_after_a_transfer_or_a_failed_capture(read, capsys):
    x, total = torch.ones(3, device="cuda"), torch.zeros((), device="cuda")
    captured = Captured(lambda: total.add_(read(x + 0 * torch.rand_like(x))), torch.device("cuda"))
    for value in range(1, 9):
        x.fill_(value)
        captured()
    assert total.item() == 36
    assert capsys.readouterr().err.count("cannot be captured") == 1


def test_a_cpu_records_only_small_updates_of_a_built_in_core():
    def records(env="Pendulum-v1", **settings):
        return acceleration.use_capture(filled_replay(env, 0, **settings)[0], compiled=False)

    assert records()
    assert not any([records(capture=False), records(core="own_cores:CuriousMinimal")])
    assert [records("stored_envs:Dot-v0", model={"keypoints": count}) for count in (2, 0)] == [True, False]
    assert not records(horizon=500, model={"units": 256})


@needs_gpu
def test_captured_updates_agree_with_eager_ones(capsys):
    settings = {"device": "cuda", "steps": 300, "model.optimizer": "adam"}
    runs = [quick_train("Pendulum-v1", f"run{each}", capture=each, **settings) for each in (True, False)]
    torch.testing.assert_close(*(weights(run.logdir) for run in runs), rtol=1e-2, atol=1e-3)
    assert "cannot be captured" not in capsys.readouterr().err


@needs_gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_captured_run_resumes_and_loads_on_the_cpu(variant, capsys):
    quick_train(device="cuda", steps=400, **variant)
    assert steadydream.resume("run", steps=600, device="cpu", progress=False).updates == 25
    assert steadydream.resume("run", steps=800, device="cuda", progress=False).updates == 35
    assert "cannot be captured" not in capsys.readouterr().err


@pytest.mark.parametrize("env", ["stored_envs:Panel-v0", "Pendulum-v1"])
def test_taped_acting_collects_and_acts_as_eager_acting_does(env, monkeypatch):
    monkeypatch.setattr(acting, "EAGER_CALLS", 2)
    results = []
    for taped in (True, False):
        torch.manual_seed(0)
        agent, replay = filled_replay(env, 45, capture=taped, **{"behavior.exploration": 0})
        policy, seen = steadydream.Policy(agent), []
        for step, observation in enumerate(record(gym.make(env, disable_env_checker=True), 1, 12)[0]["observations"]):
            policy = copy.deepcopy(policy) if step == 6 else policy
            seen += [*np.ravel(policy.act(observation)).tolist(), policy.surprise, policy.uncertainty]
            policy.predict(observation)
        results.append((list(replay.read(replay.slots(0, 45))), agent.state_dict(), seen))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("read", [lambda x: x.tolist()[0], lambda x: float(x.numpy()[0])])
def test_a_tape_notices_reads_that_are_no_operation(read, capsys):
    x, total = torch.ones(3), torch.zeros(())
    captured = Captured(lambda: total.add_(read(x)), torch.device("cpu"))
    for value in range(1, 5):
        x.fill_(value)
        captured()
    assert total.item() == 10
    assert "reads a value on the host" in capsys.readouterr().err
