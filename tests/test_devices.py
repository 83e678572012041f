"""What can be learned about the GPU path without a GPU.

The meta device stands in for one, as a CPU build of torch cannot even index a fake CUDA tensor.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from helpers import VARIANTS, filled_replay, planned, quick_train
from torch.utils._python_dispatch import TorchDispatchMode

from steadydream.evaluation import diagnostics
from steadydream.monitoring.media import diagnosis_images
from steadydream.preflight import memory
from steadydream.preflight.plan import plan_new
from steadydream.recording import HostReads, Recorder
from steadydream.storage import checkpoint
from steadydream.storage.replay import Replay
from steadydream.studies.comparison import local
from steadydream.training import explorer
from steadydream.training.collector import Collector
from steadydream.training.learner import Learner
from steadydream.training.optimizer import FlatAdam
from steadydream.training.trainer import Trainer
from steadydream.world.model import WorldModel

META = torch.device("meta")
FAULTS = {
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "boolean index": lambda x: x[x > 0],
    "CPU tensor": lambda x: x + torch.ones(x.shape).to(x.device),
}


class MadeUpValues(TorchDispatchMode):
    """Answers each proper transfer from the meta device with ones. Mixing devices, or `.numpy()`, still fails."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        if func is aten.copy_.default and args[1].is_meta and args[0].is_cpu:
            return args[0].fill_(1)
        if func is aten.to.dtype_layout and kwargs.get("device") == torch.device("cpu") and args[0].is_meta:
            func = aten._to_copy.default
        if torch.is_inference_mode_enabled() and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        return func(*args, **kwargs)


def allow_meta(monkeypatch):
    monkeypatch.setattr(FlatAdam, "_adam", lambda *_: None)  # torch's fused kernel refuses this device
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # and so does autocast
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)


def obstacle_off_the_host(monkeypatch, env="stored_envs:Panel-v0", **settings):
    """Like a GPU under capture, the meta device has no values for the host to read."""
    allow_meta(monkeypatch)
    agent = filled_replay(env, 0, capture=False, precision="float32", **settings)[0].to(META)
    learner, recorder = Learner(agent, Replay.for_agent(agent)), Recorder(META, keep=False)
    try:
        with recorder, HostReads(recorder):
            learner._update()
    except NotImplementedError as error:
        return recorder.obstacle or str(error)
    return recorder.obstacle


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("stored_envs:Panel-v0", {}),
        ("stored_envs:Dot-v0", {"behavior.caution": 1, "behavior.imitation": 1}),
        ("Pendulum-v1", VARIANTS[1]),
        ("Pendulum-v1", VARIANTS[3]),
    ],
)
def test_an_update_needs_nothing_from_the_host(env, settings, monkeypatch):
    assert obstacle_off_the_host(monkeypatch, env, **settings) is None


@pytest.mark.parametrize("fault", FAULTS)
def test_that_check_notices(fault, monkeypatch):
    losses = WorldModel.losses
    monkeypatch.setattr(WorldModel, "losses", lambda self, batch: (FAULTS[fault](batch.weight), losses(self, batch))[1])
    assert re.search("on the host|nonzero|not on the meta", obstacle_off_the_host(monkeypatch))


def test_acting_and_forecasting_need_nothing_from_the_host(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    agent = filled_replay("stored_envs:Panel-v0", 0)[0].to(META)
    rows, world = Replay.for_agent(agent).sample(4, 4).rows, agent.world
    with Recorder(META, keep=False) as recorder:
        world.update_scales(rows.at(0))
        state, *_ = agent.act(world.rssm.initial(4), rows.at(0), sample=True)
        with torch.no_grad():
            assert world.decode(world.rssm.predict(state, rows.action))["vector"].is_meta
            agent.core.recalibrate()
    assert recorder.obstacle is None


@pytest.mark.parametrize("env", ["Pendulum-v1", "stored_envs:Dot-v0"])
def test_collecting_diagnosing_drawing_and_saving_keep_their_devices_apart(env, monkeypatch, tmp_path):
    allow_meta(monkeypatch)
    monkeypatch.setattr(diagnostics, "DEPTH", 2)
    monkeypatch.setattr(explorer, "LONGEST_PROBE", 4)
    settings = {"capture": False, "precision": "float32", "replay.length": 2, "behavior.exploration": 1}
    with plan_new(env, "debug", settings) as plan, MadeUpValues():
        trainer = Trainer(plan, tmp_path, META)
        collector = Collector(trainer.agent, trainer.replay, [plan.copies.first], time_limit=None)
        trainer.counters.steps = sum(collector.collect()[0] for _ in range(7))
        trainer.learner.update(1)
        assert trainer.learner.take_metrics()
        assert list(diagnosis_images(trainer.agent, diagnostics.diagnose(trainer.agent, trainer.replay)))
        trainer.save()
    assert checkpoint.load(tmp_path).steps == trainer.counters.steps > 0


@pytest.mark.parametrize("fault", [lambda x: x.numpy(), lambda x: x + torch.ones(2)])
def test_made_up_values_hide_no_mistake(fault):
    x = torch.ones(2, device=META)
    with MadeUpValues(), pytest.raises((TypeError, RuntimeError), match="meta"):
        fault(x)


def test_a_large_card_gets_no_more_workers_than_the_host_can_hold(monkeypatch):
    plan = planned("CartPole-v1", "debug")
    monkeypatch.setattr(local, "pick_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(local.joblib, "cpu_count", lambda: 64)
    monkeypatch.setattr(memory, "available", lambda device: {"cuda": 80 * 10**9, "cpu": 23 * 10**9}[device.type])
    assert local.plan_workers([(plan.config, plan.spaces)], None) == ["cuda:0"] * 9


def test_a_chosen_renderer_does_not_reach_other_processes():
    code = "import os, steadydream.envs.dmc as dmc; dmc.load_suite(); print(*os.environ)"
    environment = {name: value for name, value in os.environ.items() if "GL" not in name}
    names = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert "PATH" in names
    assert not {"MUJOCO_GL", "PYOPENGL_PLATFORM"} & set(names)


def test_a_time_limit_waits_for_the_update_to_end(monkeypatch):
    step = FlatAdam.step
    monkeypatch.setattr(FlatAdam, "step", lambda self: (signal.raise_signal(signal.SIGUSR2), step(self))[1])
    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(1))  # as submitit's does
    try:
        with pytest.raises(SystemExit):
            quick_train()
    finally:
        signal.signal(signal.SIGUSR2, before)
    training = checkpoint.load("run").training
    assert {int(moments[2]) for moments in training["moments"].values()} == {training["counters"]["updates"]} == {1}
