"""A user's env gets its true score, however its copies would disturb each other, and no work is lost to it."""

import io
import json
import random
import subprocess
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import COMMAND, quick_train, same, weights
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Counter

import steadydream
from steadydream import RunError, UsageError
from steadydream.envs.sources import identify
from steadydream.monitoring.logger import read_metrics
from steadydream.storage import checkpoint
from steadydream.training import reporter


class Rig(gym.Env):
    """All copies drive one backend, which any of them disconnects. Every episode pays exactly 30."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)
    backend: ClassVar = {}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.backend["opened"] += 1
        self.backend["connected"] = True

    def reset(self, *, seed=None, options=None):
        self.backend["episodes"].append(0)
        return np.zeros(1), {}

    def step(self, action):
        assert self.backend["connected"]
        self.backend["episodes"][-1] += 1
        clock = self.backend["episodes"][-1]
        return np.full(1, clock), 1.0, False, clock >= 30, {}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((8, 8, 3), self.backend["episodes"][-1], np.uint8)

    def close(self):
        self.backend["connected"] = False


class Dice(Counter):
    """Draws from every global generator: as it is made, and at each step."""

    def __init__(self, seeds_itself=False):
        super().__init__(length=1)
        self.seeds_itself, self.offset, self.draws = seeds_itself, np.random.random() + random.random(), []

    def reset(self, *, seed=None, options=None):
        if self.seeds_itself and seed is not None:
            np.random.seed(seed)
            random.seed(seed)
            torch.manual_seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        draws = np.random.normal(), random.random(), self.np_random.random(), torch.rand((), dtype=torch.float64).item()
        self.draws.append(draws)
        return self.array, self.offset + sum(draws), True, False, {}


gym.register("OneRig-v0", Rig)


@pytest.fixture
def backend():
    Rig.backend.update(opened=0, episodes=[])
    return Rig.backend


def evaluated_at(folder="run"):
    return [record["step"] for record in read_metrics(Path(folder)) if "eval/return" in record]


def films(folder="run"):
    board = EventAccumulator(folder, size_guidance={"images": 0}).Reload()
    found = board.Images("policy/episode") if "policy/episode" in board.Tags()["images"] else []
    return [Image.open(io.BytesIO(each.encoded_image_string)) for each in found]


@pytest.mark.parametrize("form", ["id", "function", "object"])
@pytest.mark.parametrize("copies", [None, 1])
def test_one_copy_trains_evaluates_between_its_episodes_and_is_filmed(form, copies, backend, monkeypatch):
    monkeypatch.setattr(reporter, "MEDIA_SECONDS", 0)
    env = Rig() if form == "object" else {"id": "OneRig-v0", "function": Rig}[form]
    monkeypatch.setattr(reporter, "FILMED_DECISIONS", 20)
    run = quick_train(env, steps=140, eval={"every": 50, "envs": copies}, log={"media": True})
    assert run.evaluation.returns == [30, 30]
    assert (backend["opened"], set(backend["episodes"][:-1]), backend["connected"]) == (1, {30}, form == "object")
    assert evaluated_at() == [60, 120, 140]
    assert [each.n_frames for each in films()] == [10] * 3
    assert steadydream.evaluate("run", env=env, episodes=5).returns == [30] * 5
    assert steadydream.resume("run", env=env, steps=180, progress=False).evaluation.returns == [30, 30]
    assert backend["opened"] == (1 if form == "object" else 3)


def test_with_no_evaluation_the_env_makes_its_steps_and_no_more(backend, capsys):
    env = Rig()
    run = steadydream.train(env, config="debug", steps=100, logdir="run", eval={"episodes": 0, "every": 10})
    assert (run.evaluation, backend["episodes"], env.render_mode) == (None, [30, 30, 30, 10], None)
    assert "score" not in capsys.readouterr().err
    assert len(steadydream.evaluate("run", env=env).returns) == 10
    assert steadydream.inspect("run", env=env).env.startswith("object:Rig")
    assert backend["connected"]
    with pytest.raises(UsageError, match="Python object"):
        steadydream.evaluate("run")


@pytest.mark.parametrize(("settings", "made"), [({"envs": 3}, 3), ({"eval.envs": 2}, 3), ({"eval.envs": 9}, 3)])
def test_more_copies_are_made_only_when_asked_for(settings, made):
    copies = []
    quick_train(lambda: copies.append(Counter(length=7)) or copies[-1], **{"eval.every": 30} | settings)
    assert len(copies) == made


@pytest.mark.parametrize(("wrappers", "steps"), [([], [50, 100, 150, 200]), (["gymnasium:Wrapper"], [200])])
def test_only_gymnasiums_own_env_with_no_wrapper_is_copied_for_evaluation(wrappers, steps):
    quick_train("Pendulum-v1", wrappers=wrappers, eval={"every": 50})
    assert evaluated_at() == steps


def test_copies_in_processes_evaluate_between_their_episodes():
    run = quick_train("toy_envs:Counter-v0", env_kwargs={"length": 7}, envs=2, env_processes=True, eval={"every": 90})
    assert (evaluated_at(), run.evaluation.lengths) == ([98, 182, 200], [7, 7])


@pytest.mark.parametrize("asking", [{"envs": 2}, {"eval.envs": 2}, {"env_processes": True}, {"env_kwargs.length": 2}])
def test_one_env_object_cannot_stand_in_for_several(asking):
    env = Counter()
    with pytest.raises(UsageError, match=next(iter(asking)).partition(".")[0]):
        quick_train(env, **asking)
    with pytest.raises(UsageError, match="same env twice"):
        quick_train(lambda: env, envs=2)


def test_an_env_that_seeds_torch_does_not_fix_the_agents_draws():
    class Seeding(Counter):
        def reset(self, **options):
            torch.manual_seed(0)
            return super().reset(**options)

    assert same(weights(quick_train(Seeding, "a").logdir), weights(quick_train(Counter, "b").logdir))


def test_copies_for_evaluation_that_cannot_be_made_stop_the_run_at_its_start():
    only = [Counter()]
    with pytest.raises(UsageError, match=r"for eval\.envs"):
        quick_train(lambda: only.pop(), eval={"envs": 2})
    assert checkpoint.load("run").steps == 0


def test_the_callers_cached_gaussian_survives():
    np.random.seed(0)
    first = np.random.normal()
    quick_train(Dice, steps=3)
    assert [first, np.random.normal()] == np.random.RandomState(0).normal(size=2).tolist()


def test_global_generators_repeat_from_the_seed_and_the_callers_are_left_alone():
    np.random.seed(1)
    random.seed(1)
    first, again, other = (quick_train(Dice, name, seed=seed) for name, seed in (("a", 0), ("b", 0), ("c", 1)))
    assert first.evaluation == again.evaluation == steadydream.evaluate("a", env=Dice) != other.evaluation
    assert same(weights("a"), weights("b"))
    assert (np.random.random(), random.random()) == (np.random.RandomState(1).random(), random.Random(1).random())


@pytest.mark.parametrize("copies", [None, 2])
def test_evaluation_does_not_make_training_repeat_its_draws(copies):
    made = []
    quick_train(lambda: made.append(Dice(seeds_itself=True)) or made[-1], eval={"every": 20, "envs": copies})
    evaluated = 0 if copies else 2
    assert [len(set(column)) for column in zip(*made[0].draws, strict=True)] == [200 + evaluated] * 4


def test_a_failure_in_close_loses_nothing_and_is_reported(capsys):
    class Stubborn(Counter):
        def close(self):
            raise OSError("the simulator has already gone")

    assert quick_train(Stubborn).evaluation.lengths == [3, 3]
    assert checkpoint.load("run").steps == 200
    assert "failed in close: OSError: the simulator has already gone" in capsys.readouterr().err


@pytest.mark.parametrize(("every", "fault_at", "saved"), [(150, 152, 150), (0, 202, 200)])
def test_the_run_is_saved_before_an_evaluation_that_kills_the_process(every, fault_at, saved):
    words = f"train toy_envs:Counter-v0 --config debug --logdir run --eval.every {every} --env_kwargs.fault crash"
    result = subprocess.run([*COMMAND, *words.split(), "--env_kwargs.fault_at", str(fault_at)], capture_output=True)
    assert result.returncode == -9
    assert checkpoint.load("run").steps == saved


def test_a_failed_evaluation_is_made_by_resuming():
    with pytest.raises(RunError, match=r"in an evaluation.*unplugged.*saved"):
        quick_train(lambda: Counter(fault="raise", fault_at=202))
    assert steadydream.resume("run", env=Counter, progress=False).evaluation.lengths == [3, 3]


@pytest.mark.parametrize(
    ("frame", "shown"),
    [
        (np.full((40, 30, 1), 200, np.uint8), 200),
        (np.full((3, 40, 30), 200, np.uint8), 200),
        (np.full((40, 30, 4), 200, np.int64), 200),
        (np.full((40, 30), 0.8), 204),
        ([], None),
        (None, None),
        ("text", None),
    ],
)
def test_a_frame_of_any_shape_leaves_a_finished_run(frame, shown):
    env = Counter()
    env.render_mode, env.render = "rgb_array", lambda: frame
    quick_train(env, steps=20, log={"media": True})
    assert Path("run/summary.json").exists()
    pictures = [(each.size, each.convert("RGB").getpixel((0, 0))) for each in films()]
    assert pictures == ([((30, 40), (shown,) * 3)] if shown else [])


def test_resuming_on_another_env_is_refused_or_recorded(capsys):
    def lasting(length):
        return lambda: Counter(length)

    quick_train(lasting(3), eval={"every": 100})
    assert list(steadydream.resume("run", env=lasting(3), steps=220, progress=False).envs) == [0]
    assert not capsys.readouterr().err
    run = steadydream.resume("run", env=lasting(5), steps=240, progress=False)
    assert run.envs == {0: identify(lasting(3)).name, 220: identify(lasting(5)).name}
    assert f"from step 220, it is recorded as {run.envs[220]}" in capsys.readouterr().err
    assert json.loads(Path("run/summary.json").read_text())["envs"]["220"] in Path("run/config.yaml").read_text()
    assert checkpoint.load("run/best.pt").config.env == run.envs[220]
    quick_train("CartPole-v1", "named")
    with pytest.raises(UsageError, match="env cannot change"):
        steadydream.resume("named", env="CartPole-v0")
