import io
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import plants
import pytest
from helpers import COMMAND, planned, quick_train
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Counter, Shop

import steadydream
from steadydream import settings
from steadydream.monitoring.logger import read_metrics

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_own_environment_example_runs_and_learns():
    module, use = blocks("own-env.md", "python")
    Path("tank.py").write_text(module)
    subprocess.run([*COMMAND, *shlex.split(blocks("own-env.md", "sh")[0])[1:]], check=True)
    subprocess.run([sys.executable, "-c", use], check=True)


def test_the_page_on_logs_runs(monkeypatch, capsys):
    train = steadydream.train
    brief = {"offline_updates": 1, "steps_per_update": 1e3, "ramp": 0, "log.media": False, "eval": {"episodes": 0}}
    online = {"steps": 100, "prefill": 100}

    def train_briefly(env, **given):
        chosen = given | brief | (online if "steps" in given else {})
        return train(env, **chosen | ({"offline_updates": None} if "init" in given else {}))

    monkeypatch.setattr(steadydream, "train", train_briefly)
    monkeypatch.setattr("plants.score", partial(plants.score, episodes=1))
    namespace = {}
    exec("\n".join(blocks("logs.md", "python")), namespace)
    assert re.search(r"alarm at sample 6\d", capsys.readouterr().out)
    assert 0 <= namespace["action"].item() <= 6


def test_the_cores_example_runs():
    namespace = {}
    exec(blocks("core.md", "python")[0], namespace)
    assert namespace["step"].state.shape == (600, 4)


def test_the_page_on_extending_compares_a_new_core_from_one_file():
    script, *additions = blocks("extending.md", "python")
    Path("mgu.py").write_text(script.replace("steps=1_500", 'config="debug", seeds=1'))
    printed = subprocess.check_output([sys.executable, "mgu.py"], text=True)
    assert "no clear difference between core gated and class:MGU" in printed
    namespace = {"__name__": "mgu"}
    exec("\n".join([script, *additions]), namespace)
    run = quick_train(core=namespace["CuriousMGU"])
    assert {"loss/activity", "core/saturated", "gate/zeta"} <= set().union(*read_metrics(run.logdir))
    assert quick_train(logdir="fast", core=namespace["Leak"]).updates


def test_the_forecasting_example_runs():
    quick_train("Pendulum-v1", logdir="runs/p")
    namespace = {}
    exec(blocks("model.md", "python")[0], namespace)
    assert (namespace["low"] < namespace["high"]).all()
    assert namespace["own"].actions.shape == (1, 50, 1)


def test_the_settings_example_reads():
    Path("example.yaml").write_text(blocks("runs.md", "yaml")[0])
    assert settings.build(settings.read("example.yaml")).transition.rho == 0.9


def test_the_wrappers_example_applies():
    Path("example.yaml").write_text(blocks("own-env.md", "yaml")[0])
    assert planned("Pendulum-v1", "example.yaml").copies.time_limit == 50


def test_the_page_on_tensorboard_lists_exactly_the_tags_that_are_logged():
    logged = set()
    kinds = [
        ("Pendulum-v1", {"behavior.imitation": 1}),
        ("CartPole-v1", {"pixels": True}),
        ("stored_envs:Dot-v0", {"model.keypoints": 0}),
        (Counter, {"model.latent": "gaussian"}),
        (Shop, {}),
    ]
    for env, chosen in kinds:
        run = quick_train(env, logdir=None, log={"media": True}, **chosen)
        board = EventAccumulator(str(run.logdir)).Reload()
        tags = board.Tags()
        assert set(tags["scalars"]) == set().union(*read_metrics(run.logdir)) - {"step"}
        assert "_hparams_/session_start_info" in board.summary_metadata
        logged |= {
            *tags["scalars"],
            *tags["images"],
            *(tag.removesuffix("/text_summary") for tag in tags["tensors"] if "text" in tag),
        }
        for tag in {"policy/episode", "dream/image"} & set(tags["images"]):
            assert Image.open(io.BytesIO(board.Images(tag)[-1].encoded_image_string)).n_frames > 1
    assert {re.sub("info/.*", "info/NAME", tag) for tag in logged} == set(
        re.findall(r"`(\w+/[\w/]+)`", (DOCS / "tensorboard.md").read_text("utf-8"))
    )


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
