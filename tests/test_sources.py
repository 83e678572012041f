import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import quick_train
from toy_envs import Counter

import steadydream
from steadydream import UsageError
from steadydream.cli import main
from steadydream.envs.rendering import explain_failure
from steadydream.envs.sources import identify
from steadydream.storage import checkpoint


def subclass(value):
    class Mine(Counter):
        size = value

    return Mine


class Maker:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def make(self):
        return Counter(self.value)


def in_main(value):
    return eval("lambda: [LENGTH for _ in 'a']", {"__name__": "__main__", "LENGTH": [value]})


@pytest.mark.parametrize(
    "form",
    [
        lambda value: lambda: Counter(value),
        lambda value: lambda length=value: Counter(length),
        lambda value: partial(Counter, length=value),
        lambda value: partial(gym.make, "Pendulum-v1", g=value),
        lambda value: partial(Counter, label=np.full(5000, value)),
        lambda value: partial(Counter, label=torch.nn.ParameterList([torch.full([3], 1.0 * value)])),
        lambda value: eval(f"lambda: Counter({value})"),
        lambda value: Maker(value).make,
        subclass,
        in_main,
        lambda value: Counter(value),
        lambda value: gym.make("Pendulum-v1", g=value),
        lambda value: gym.make("Pendulum-v1", max_episode_steps=value),
    ],
)
def test_envs_that_differ_in_a_value_have_different_names_and_equal_ones_the_same(form):
    first, again, other = (identify(form(value)).name for value in (3, 3, 4))
    assert first == again != other


def test_a_global_that_only_shares_its_name_with_an_attribute_does_not_count():
    first, second = (eval("lambda: env.i", {"__name__": "__main__", "i": value}) for value in (0, 1))
    assert identify(first).name == identify(second).name


def test_a_scripts_function_has_the_same_name_in_every_process_and_on_any_line():
    script = (
        "import gymnasium as gym\nfrom steadydream.envs.sources import identify\n"
        "class Mine(gym.Env):\n    action_space, tags = gym.spaces.Box(0, 1), {'a', 'b', 'c'}\n"
        "    def close(self): return super().close() in {'x', 'y'}\n"
        "print(identify(lambda: Mine()).name)"
    )
    names = {
        subprocess.check_output([sys.executable, "-c", "\n" * n + script], env=os.environ | {"PYTHONHASHSEED": str(n)})
        for n in (1, 2)
    }
    assert len(names) == 1


def test_wrappers_apply_in_order_to_every_copy_and_stay_with_the_run():
    Path("mine.py").write_text(
        "import gymnasium as gym\n"
        "def pays(env, times=1, plus=1): return gym.wrappers.TransformReward(env, lambda r: times * r + plus)"
    )
    Path("mine.yaml").write_text(
        "steps: 30\nwrappers:\n  - mine:pays\n  - mine:pays: {times: 10, plus: 0}\n"
        "  - gymnasium.wrappers:TimeLimit:\n      max_episode_steps: 4\n"
    )
    flags = ["mine:pays", "mine:pays: {times: 10, plus: 0}", "gymnasium.wrappers:TimeLimit: {max_episode_steps: 4}"]
    assert main(["train", "CartPole-v1", "--config", "mine.yaml", "--logdir", "file", "--envs", "2"]) == 0
    assert main(["train", "CartPole-v1", "--wrappers", *flags, "--steps", "30", "--logdir", "flags"]) == 0
    for folder in ("file", "flags"):
        assert steadydream.evaluate(folder, episodes=3).returns == [4 * 20] * 3
    assert steadydream.resume("file", steps=40, progress=False).evaluation.mean_return == 4 * 20
    with pytest.raises(UsageError, match="wrappers cannot change"):
        steadydream.resume("file", wrappers=[])


def test_a_wrapper_class_is_stored_by_name_and_a_lambda_cannot_be():
    quick_train(wrappers=[{gym.wrappers.FrameStackObservation: {"stack_size": 2}}, gym.wrappers.FlattenObservation])
    assert checkpoint.load("run").spaces.observation.space.shape == (8,)
    with pytest.raises(UsageError, match="module:Name"):
        quick_train(wrappers=[lambda env: env])


@pytest.mark.parametrize(("name", "module"), [("ZED/Pong-v5", "zed_py"), ("MazeKit-Door-5x5-v0", "mazekit")])
def test_an_id_whose_package_is_not_imported_gets_its_name(name, module):
    Path(f"{module}.py").write_text("raise SystemExit('a hint must not import it')")
    with pytest.raises(UsageError, match=f"write {module}:{name}"):
        quick_train(name)


def test_mujocos_own_complaint_about_opengl_gets_the_remedy():
    assert "libosmesa6" in explain_failure(RuntimeError("an OpenGL platform library has not been loaded"))
    assert "libosmesa6" not in explain_failure(RuntimeError("the sensor is unplugged"))
