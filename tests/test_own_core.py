import json
import shutil
import sys
from pathlib import Path

import numpy as np
import own_cores
import pytest
import torch
from helpers import filled_replay, planned, quick_train
from own_cores import CuriousMinimal, Minimal, Reservoir
from torch import nn

import steadydream
from steadydream import GatedTransition, Step, Transition, UsageError, WithEnsemble
from steadydream.cli import main
from steadydream.monitoring.logger import read_metrics
from steadydream.preflight.plan import require_sound_core
from steadydream.training.learner import Learner
from steadydream.transition.cores import CORES


def variant(base=Minimal, setup=lambda self: None, **methods):
    def init(self, *sizes, **options):
        base.__init__(self, *sizes, **options)
        setup(self)

    return type("Mine", (base,), {"__init__": init} | methods)


def test_a_named_core_works_in_every_command(capsys):
    assert main(["train", "Pendulum-v1", "--core", "own_cores:Minimal", "--config", "debug", "--logdir", "run"]) == 0
    assert main(["resume", "run", "--steps", "300"]) == main(["evaluate", "run"]) == 0
    capsys.readouterr()
    assert main(["inspect", "run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["core"], found["certificate"], found["gate_open"]) == ("own_cores:Minimal", None, [])
    assert (
        main(
            [
                "compare",
                "Pendulum-v1",
                "--cores",
                "gru",
                "own_cores:Minimal",
                "--config",
                "debug",
                "--seeds",
                "1",
                "--jobs",
                "1",
            ]
        )
        == 0
    )
    assert "between core gru and own_cores:Minimal" in capsys.readouterr().out


def test_a_scripts_core_is_passed_again_and_no_other_takes_its_place(capsys):
    mine = variant()
    run = steadydream.train("Pendulum-v1", core=mine, config="debug", logdir="run", log={"media": False})
    assert "steadydream.resume('run', core=Mine, steps=400)" in capsys.readouterr().err
    assert steadydream.evaluate("run", core=mine).returns == run.evaluation.returns
    for function in (steadydream.load, steadydream.evaluate, steadydream.inspect, steadydream.resume):
        with pytest.raises(UsageError, match="core=Mine"):
            function("run")
        for other in (Minimal, "gru"):
            with pytest.raises(UsageError, match="core cannot change"):
                function("run", core=other)
        with pytest.raises(UsageError, match=r"do not fit the core.*extra"):
            function("run", core=variant(setup=lambda self: self.register_buffer("extra", torch.ones(1))))
    assert steadydream.resume("run", core=mine, steps=300, progress=False).updates == 10


def test_load_imports_nothing_and_a_core_may_move(monkeypatch):
    monkeypatch.syspath_prepend(".")
    shutil.copy(own_cores.__file__, "first_home.py")
    quick_train("Pendulum-v1", core="first_home:Minimal")
    del sys.modules["first_home"]
    with pytest.raises(UsageError, match=r"load\(path, core=Minimal\)"):
        steadydream.load("run")
    policy = steadydream.load("run", core=Minimal)
    assert "first_home" not in sys.modules
    assert (type(policy.transition), policy.uncertainty) == (Minimal, None)
    Path("first_home.py").unlink()
    assert main(["resume", "run", "--core", "own_cores:Minimal", "--steps", "250"]) == main(["evaluate", "run"]) == 0


def test_a_core_brings_its_losses_figures_and_certificate_and_acts_without_dropout():
    run = quick_train("Pendulum-v1", core=Reservoir)
    record = [each for each in read_metrics(run.logdir) if "core/size" in each][-1]
    assert record["loss/size"] == pytest.approx(0.25 * record["core/size"])
    assert "radius 0.9" in str(steadydream.inspect("run"))
    assert steadydream.evaluate("run").returns == run.evaluation.returns
    policies = [steadydream.load("run", core=Reservoir) for _ in range(2)]
    assert len({float([each.act(np.ones(3)) for _ in range(3)][-1][0]) for each in policies}) == 1


def test_a_frozen_weight_stays_and_the_others_train():
    agent, replay = filled_replay(core=Reservoir)
    before = {name: each.clone() for name, each in agent.core.named_parameters()}
    learner = Learner(agent, replay)
    learner.update(3)
    for core in (agent.core, learner.averaged().core):
        assert [name for name, each in core.named_parameters() if torch.equal(each, before[name])] == ["fixed"]


def test_any_core_can_have_the_ensemble():
    quick_train("Pendulum-v1", core=CuriousMinimal, steps=400)
    policy = steadydream.load("run", core=CuriousMinimal)
    levels = []
    for observation in ([-1, 0, 0], [-1, 0, 0], [90, 90, 90], [90, 90, 90]):
        policy.act(np.array(observation))
        levels.append(policy.uncertainty)
    assert 0 < levels[1] < levels[3]


def test_the_ensemble_also_watches_a_cores_own_scan():
    fast = variant(scan=lambda self, *given: Step.ungated(Transition.scan(self, *given).state))
    run = quick_train("Pendulum-v1", core=type("Curious", (WithEnsemble, fast), {}))
    assert read_metrics(run.logdir)[-1]["gate/zeta"] > 0


def test_a_core_that_fails_in_bfloat16_is_refused_only_if_the_run_uses_it():
    mine = variant(Reservoir, step=lambda self, state, inputs: torch.lerp(self.gate(inputs), state, 0.5))
    with pytest.raises(UsageError, match="--precision float32"):
        quick_train(core=mine, precision="bfloat16")
    assert quick_train(core=mine).updates


def test_a_changed_core_does_not_get_the_old_ones_results():
    def compare(leak, **options):
        mine = variant(step=lambda self, state, inputs: leak * self.cell(inputs, state))
        options |= {"config": "debug", "seeds": 1, "jobs": 1, "progress": False}
        return steadydream.compare("Pendulum-v1", cores=[mine], **options)

    first = compare(1.0)
    assert compare(1.0).rows == first.rows
    with pytest.raises(UsageError, match="class:Mine has changed"):
        compare(0.1, logdir=first.logdir)
    second = compare(0.1)
    assert second.logdir != first.logdir
    assert second.rows[0]["area_under_curve"] != first.rows[0]["area_under_curve"]


@pytest.mark.parametrize("name", CORES)
def test_our_cores_keep_the_contract_and_go_by_their_names(name):
    assert planned("Pendulum-v1", core=CORES[name]).config.core == name
    plan = planned("Pendulum-v1", core=type("Mine", (CORES[name],), {}))
    require_sound_core(plan.config, plan.spaces, plan.core)


def remembering(self, state, inputs):
    self.calls = getattr(self, "calls", 0) + 1
    return self.cell(inputs, state) / self.calls


def having(**attributes):
    return lambda self: [setattr(self, name, make(self)) for name, make in attributes.items()]


def losses(**values):
    return variant(own_losses=lambda self, batch: {name: make(batch) for name, make in values.items()})


BROKEN = {
    "subclass of steadydream.Transition": nn.GRUCell,
    "pass the class, Minimal": Minimal(4, 4),
    "must define step": variant(Transition),
    "failed in the constructor: TypeError.*width": variant(__init__=lambda self, state, inputs, width: None),
    r"call super\(\).__init__": variant(__init__=lambda self, *sizes: Transition.__init__(self, 3, 3)),
    "does not call its forward": variant(forward=lambda self, state, inputs: state),
    "Define own_losses": variant(losses=lambda self: {}),
    "self.scan is hidden": variant(setup=having(scan=lambda self: nn.Linear(1, 1))),
    "is lazy": variant(setup=having(late=lambda self: nn.LazyLinear(1))),
    "complex64": variant(setup=having(pole=lambda self: nn.Parameter(torch.ones(1, dtype=torch.cfloat)))),
    "one tensor, not a tuple": variant(step=lambda self, state, inputs: (state, state)),
    r"shape, \[5, 8\], not \[5, 1\]": variant(step=lambda self, state, inputs: state[:, :1]),
    r"not \[8\]": variant(step=lambda self, state, inputs: self.cell(inputs, state).squeeze()),
    r"failed in step: RuntimeError.*test_own_core.py, line": variant(step=lambda self, *x: self.cell(*x)),
    "NaN": variant(step=lambda self, state, inputs: self.cell(inputs, state).log()),
    "finite at zero": variant(step=lambda self, state, inputs: self.cell(inputs, state / state.norm(dim=1)[:, None])),
    "in place": variant(step=lambda self, state, inputs: state.add_(inputs[:, :1])),
    "no gradient": variant(step=lambda self, state, inputs: self.cell(inputs.detach(), state)),
    "remembers earlier calls": variant(step=remembering),
    "mixes the rows": variant(step=lambda self, state, inputs: self.cell(inputs, state).softmax(0)),
    "a checkpoint would lose": variant(
        setup=having(layers=lambda self: [nn.Linear(8, 8)]),
        step=lambda self, state, inputs: self.layers[0](self.cell(inputs, state)),
    ),
    "does not call the nominal": variant(GatedTransition, nominal=lambda self, state, inputs: state),
    "no loss trains gate.ensemble": variant(CuriousMinimal, own_losses=lambda self, batch: {}),
    "size has no gradient": losses(size=lambda batch: batch.state.mean()),
    "Python floats": variant(certificate=lambda self, state, inputs: {"most": state.max()}),
    "scan does not agree": variant(scan=lambda self, state, inputs, reset: Minimal.scan(self, state, inputs)),
    "must return a steadydream.Step": variant(scan=lambda self, *given: Step(*Minimal.scan(self, *given)).state),
    "one number": losses(size=lambda batch: batch.result.state),
    "a loss named reward already": losses(reward=lambda batch: batch.result.state.mean()),
    "loss_scales has 'sise'": variant(setup=lambda self: self.loss_scales.update(sise=2)),
    "other names": type("Mine", (WithEnsemble, Reservoir), {}),
}


@pytest.mark.parametrize(("message", "core"), BROKEN.items(), ids=list(BROKEN))
def test_a_broken_core_is_refused_with_its_fault_before_anything_is_written(message, core, tmp_path):
    with pytest.raises(UsageError, match=message):
        quick_train(core=core)
    with pytest.raises(UsageError, match=message):
        steadydream.compare("CartPole-v1", cores=["gru", core], config="debug")
    assert not list(tmp_path.iterdir())
