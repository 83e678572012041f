import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import COMMAND, same, weights
from PIL import Image

from steadydream import settings
from steadydream.cli import main


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("trian", "Did you mean train?"),
        ("train", "name an env"),
        ("train Cartpol-v1", "Did you mean CartPole-v1?"),
        ("train nowhere:My-v0", "No module named 'nowhere'"),
        ("train CartPole-v1 --horizn 3", "Did you mean --horizon?"),
        ("train CartPole-v1 --rho 0.5", "Did you mean --transition.rho?"),
        ("train CartPole-v1 --transition.rho 1", "transition.rho is '1', but it should be less than 1"),
        ("train CartPole-v1 --core lstm", "'gated', 'contractive', 'gru'"),
        ("train CartPole-v1 --core gru --model.blocks 7", "multiple of model.blocks"),
        ("train CartPole-v1 --core nowhere:Mine", "could not import the core nowhere:Mine"),
        ("train CartPole-v1 --core own_cores:Minimul", "Did you mean Minimal?"),
        ("train CartPole-v1 --core os:getcwd", "subclass of steadydream.Transition"),
        ("compare CartPole-v1 --cores gru lstm", "core is 'lstm'"),
        ("compare CartPole-v1 --cores gru --seeds -1", "seeds is -1"),
        ("train CartPole-v1 --steps", "expected one argument"),
        ("train CartPole-v1 --steps -5", "steps is '-5'"),
        ("train CartPole-v1 --config debgu", "Did you mean debug?"),
        ("train CartPole-v1 --device cuda:99", "GPUs"),
        ("train CartPole-v1 --env_kwargs.colour red", "colour"),
        ("train CartPole-v1 --steps 1e12 --replay.capacity 1e12", "Lower replay.capacity"),
        ("train CartPole-v1 --model.units 1e6", "model.units"),
        ("train CartPole-v1 --model.units 1e12", "model.units"),
        ("train CartPole-v1 --horizon 1e9", "Lower horizon"),
        ("train toy_envs:Counter-v0 --pixels", "cannot render"),
        ("train envs/mine.py:My-v0", "envs.mine:My-v0"),
        ("evaluate nowhere", "nowhere does not exist"),
        ("resume .", "no checkpoint.pt"),
        ("report .", "no readable study.json"),
        ("train CartPole-v1 --learning-rate 1e-3", "--model.lr for the world model, --behavior.actor_lr"),
        ("train CartPole-v1 --gamma 0.9", "is --behavior.discount"),
        ("train CartPole-v1 --batch_size 9", "is --replay.batch"),
        ("train CartPole-v1 --replay.buffer_size 9", "is --replay.capacity"),
        ("train CartPole-v1 --learning_starts 9", "is --prefill"),
        ("train CartPole-v1 --train_ratio 9", "is --steps_per_update"),
        ("compare CartPole-v1 --vary total_timesteps 5 6", "is steps."),
        ("compare CartPole-v1 CartPole-v1 --cores gru", "given twice"),
        ("compare CartPole-v1 --cores gru --eval.stop_at -1e3", "cannot have eval.stop_at"),
        ("compare CartPole-v1 --cores gru --eval.episodes 0", "cannot have eval.episodes 0"),
        ("train CartPole-v1 --eval.episodes 0 --eval.stop_at 9", "needs evaluations"),
        ("train CartPole-v1 --wrappers TimeLimit", "module:Name"),
        ("train CartPole-v1 --wrappers nowhere:Mine", "No module named 'nowhere'"),
        ("train CartPole-v1 --wrappers gymnasium.wrappers:TimeLimt", "Did you mean TimeLimit?"),
        ("train CartPole-v1 --wrappers gymnasium.wrappers:TimeLimit", "max_episode_steps"),
        ("train CartPole-v1 --wrappers gymnasium.wrappers:NormalizeObservation", "NormalizeObservation keeps"),
        ("train CartPole-v1 --wrappers gymnasium.wrappers:NormalizeReward", "NormalizeReward keeps"),
        ("compare CartPole-v1 --horizons 3 3", "value 3 twice"),
        ("compare CartPole-v1 --horizons 3 x", "horizon is 'x'"),
        ("compare CartPole-v1 --horizons 3 --seeds 0", "seeds is 0"),
        ("compare CartPole-v1 --horizons 3 --vary steps 5 6", "steps cannot vary"),
        ("compare CartPole-v1 --horizons 3 --vary model.lr", "one or more values"),
        ("compare CartPole-v1 --horizons 3 --vary model.lr 1 2 --model.lr 3", "given twice"),
        *[
            pytest.param(
                f"train dmc:{typo}",
                "Did you mean dmc:walker-walk?",
                marks=pytest.mark.skipif(sys.version_info >= (3, 13), reason="needs dm_control"),
            )
            for typo in ("wlker-walk", "walker-wlak", "walker_walk")
        ],
    ],
)
def test_a_mistake_gets_one_message_and_status_2_and_writes_nothing(words, named, capsys, tmp_path):
    assert main(words.split()) == 2
    output = capsys.readouterr()
    assert named in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert not list(tmp_path.iterdir())


def test_help_lists_every_setting_without_loading_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "train", "--help"], capture_output=True, text=True
    )
    assert [name for name, _ in settings.declared() if f"--{name} " not in result.stdout] == ["env"]
    assert "torch" not in result.stderr


def test_a_run_says_what_it_does_and_its_config_repeats_it(capsys):
    flags = "--config debug --log.media false --action-repeat 2 --env_kwargs.g 1e0 --steps 3e2"
    assert main(["train", "Pendulum-v1", "--logdir", "my run", *flags.split()]) == 0
    output = capsys.readouterr()
    assert output.out == ""
    for text in (
        "tensorboard --logdir 'my run'",
        "env_kwargs.g=1.0",
        "300/300",
        "mean return",
        "steadydream resume 'my run'",
    ):
        assert text in output.err
    assert main(["train", "--config", "my run/config.yaml", "--logdir", "again"]) == 0
    assert same(weights("my run"), weights("again"))


def test_evaluate_prints_only_json_and_films(finished_run, capsys):
    assert main(["evaluate", str(finished_run.logdir), "--episodes", "13", "--json", "--video", "a.gif"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["mean_return"] == pytest.approx(sum(result["returns"]) / 13)
    assert result["returns"][:2] == finished_run.evaluation.returns
    assert Image.open("a.gif").n_frames > 3


def test_the_installed_command_trains_beside_the_users_own_envs_and_agent():
    for folder in ("envs", "configs"):
        Path(folder).mkdir()
        Path(folder, "__init__.py").touch()
    Path("agent.py").write_text("LENGTH = 7")
    Path("envs/mine.py").write_text(
        "import agent, gymnasium, toy_envs\ngymnasium.register('Mine-v0', lambda: toy_envs.Counter(agent.LENGTH))"
    )
    command = Path(sysconfig.get_path("scripts"), "steadydream")
    result = subprocess.run(
        [command, "train", "envs.mine:Mine-v0", "--config", "debug"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    [summary] = Path("runs").glob("*/summary.json")
    assert json.loads(summary.read_text())["evaluation"]["lengths"] == [7, 7]


def test_a_short_run_never_imports_the_compiler():
    """That import alone takes a second."""
    code = "import sys, steadydream; steadydream.train('Pendulum-v1', config='debug'); print(*sys.modules)"
    assert "torch._dynamo" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_a_run_shows_the_settings_that_its_spaces_or_flags_changed(capsys):
    assert main(["train", "Taxi-v4", "--steps", "5", "--eval.episodes", "0", "--behavior.lam", "0.95"]) == 0
    printed = "".join(capsys.readouterr())
    assert "model.units=96" in printed
    assert "behavior.lam=0.95" in printed
    assert "behavior.critic_lr" not in printed
