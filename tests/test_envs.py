import os
import subprocess
from ctypes.util import find_library
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
from helpers import COMMAND, quick_train
from toy_envs import Counter

import steadydream
from steadydream import RunError, UsageError
from steadydream.envs.dmc import ControlSuiteEnv
from steadydream.envs.factory import EnvFactory
from steadydream.envs.sources import identify
from steadydream.storage import checkpoint

needs_dmc = pytest.mark.skipif(not find_spec("dm_control"), reason="needs dm_control")
needs_osmesa = pytest.mark.skipif(not find_library("OSMesa") and "CI" not in os.environ, reason="needs libosmesa6")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("nan", "observation holds NaN"),
        ("reward", "the reward is inf"),
        ("raise", r"sensor is unplugged \(.*toy_envs.py, line"),
        ("shape", "has shape"),
    ],
)
def test_a_faulty_step_is_named_and_the_run_so_far_is_kept(fault, named):
    with pytest.raises(RunError, match=named):
        quick_train(lambda: Counter(fault=fault))
    assert checkpoint.load("run").steps == 149
    assert steadydream.resume("run", env=Counter, progress=False).steps == 200


@pytest.mark.parametrize(("fault", "named"), [("raise", "sensor is unplugged"), ("crash", "process died")])
def test_a_fault_in_an_envs_own_process_is_named(fault, named):
    with pytest.raises(RunError, match=named):
        quick_train("toy_envs:Counter-v0", env_kwargs={"fault": fault}, env_processes=True)


def test_an_env_that_fails_at_once_leaves_the_folder_free_for_another_try():
    with pytest.raises(RunError):
        quick_train(lambda: Counter(fault="raise", fault_at=1))
    assert quick_train(Counter).steps == 200


def test_evaluation_of_an_endless_env_stops_and_says_so():
    evaluation = quick_train(lambda: Counter(length=-1)).evaluation
    assert (evaluation.lengths, evaluation.cut_off) == ([100, 100], 2)
    assert "2 cut off after 100 steps" in str(evaluation)


def test_a_run_made_from_a_function_asks_for_it_again():
    quick_train(Counter)
    with pytest.raises(UsageError, match="env="):
        steadydream.evaluate("run")
    with pytest.raises(UsageError, match="observation space is now"):
        steadydream.evaluate("run", env=lambda: gym.make("CartPole-v1"))
    assert steadydream.evaluate("run", env=Counter).lengths == [3, 3]


def test_gymnasium_frames_can_replace_the_state():
    quick_train("Pendulum-v1", pixels=True, steps=130, eval={"max_steps": 5})
    saved = checkpoint.load("run")
    assert (saved.spaces.observation.size, saved.spaces.observation.channels) == (0, 3)
    assert saved.config.replay.capacity == pytest.approx(100_000, rel=0.02)


@needs_dmc
def test_dm_control_is_seeded_and_its_time_limit_is_a_truncation():
    env = EnvFactory(identify("dmc:ball_in_cup-catch"), {"time_limit": 0.1})()
    first, other, again = (env.reset(seed=seed)[0]["position"] for seed in (1, 2, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    assert [env.step(np.zeros(2))[2:4] for _ in range(5)] == [(False, False)] * 4 + [(False, True)]


@needs_dmc
def test_dm_control_trains_without_opengl_and_pixels_say_what_to_install():
    def train(*flags):
        words = [*COMMAND, "train", "dmc:walker-walk", "--config", "debug", *flags]
        return subprocess.run(words, env=os.environ | {"MUJOCO_GL": "disable"}, capture_output=True, text=True)

    state, pixels = train(), train("--pixels")
    assert state.returncode == 0, state.stderr
    assert "action_repeat=2" in state.stderr
    assert pixels.returncode == 2
    assert "libosmesa6" in pixels.stderr


@needs_dmc
@needs_osmesa
def test_dm_control_renders_pixels_and_a_new_process_can_too():
    with EnvFactory(identify("dmc:cartpole-balance"), pixels=True)() as env:
        frame, _ = env.reset(seed=0)
    assert frame.shape == (64, 64, 3)
    assert frame.std() > 10
    quick = {"steps": 40, "prefill": 0, "eval": {"max_steps": 4, "episodes": 1}}
    assert quick_train("dmc:cartpole-balance", pixels=True, env_processes=True, **quick).updates > 0


@needs_dmc
def test_a_dm_control_task_with_unbounded_actions_is_refused():
    with pytest.raises(UsageError, match="unbounded"):
        quick_train("dmc:lqr-lqr_2_1")


@pytest.mark.parametrize("as_function", [False, True])
def test_a_vector_env_is_refused_with_the_setting_that_replaces_it(as_function):
    env = gym.make_vec("CartPole-v1", 3)
    with pytest.raises(UsageError, match="envs=3"):
        quick_train((lambda: env) if as_function else env)


def test_a_namespace_is_registered_through_its_entry_point(tmp_path, monkeypatch):
    (metadata := tmp_path / "arcade-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: arcade")
    (metadata / "entry_points.txt").write_text("[gymnasium.envs]\nArcade = arcade:register_envs")
    source = "import gymnasium\ndef register_envs(): gymnasium.register('Arcade/Count-v0', 'toy_envs:Counter')"
    (tmp_path / "arcade.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert quick_train("Arcade/Count-v0", steps=3).evaluation.lengths == [3, 3]


@needs_dmc
def test_a_reset_creates_no_rendering_context():
    env = ControlSuiteEnv("dmc:quadruped-escape")
    env.reset(seed=0)
    assert env._env.physics._contexts is None
