import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import quick_train, same, start, wait_until, weights
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from toy_envs import Bandit, Counter

import steadydream
from steadydream import RunError, UsageError
from steadydream.envs.generators import derive_seed
from steadydream.files import claim
from steadydream.monitoring.logger import last_step, read_metrics
from steadydream.preflight.plan import plan_again
from steadydream.storage import checkpoint
from steadydream.training.trainer import Trainer

LONG_RUN = ["train", "CartPole-v1", "--config", "debug", "--steps", "1e6", "--logdir", "run", "--log.media", "false"]


def resume(folder="run", **overrides):
    return steadydream.resume(folder, progress=False, **{"log.media": False} | overrides)


def restored(folder, env=None, **changes):
    saved = checkpoint.load(folder)
    with plan_again(saved.config, saved.spaces, env, changes) as plan:
        trainer = Trainer(plan, Path(folder), torch.device("cpu"))
    trainer.restore(saved)
    return trainer


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def steps_done(folder="run"):
    return checkpoint.load(folder).steps


def test_the_seed_alone_decides_training_however_often_it_is_evaluated():
    before = torch.get_rng_state()
    quick_train(logdir="a", device="cpu")
    quick_train(logdir="b", device="cpu", eval={"every": 30}, log={"diagnose_every": 40, "save_seconds": 0.01})
    quick_train(logdir="c", device="cpu", seed=1)
    assert same(weights("a"), weights("b"))
    assert not same(weights("a"), weights("c"))
    assert torch.equal(before, torch.get_rng_state())


def test_resuming_with_no_new_steps_changes_nothing(run_copy):
    before, rows, metrics = checkpoint.load(run_copy), contents(run_copy / "replay"), read_metrics(run_copy)
    for _ in range(3):
        resume(run_copy)
    after = checkpoint.load(run_copy)
    assert same(after.training, before.training)
    assert same(after.policy, before.policy)
    assert (contents(run_copy / "replay"), read_metrics(run_copy)) == (rows, metrics)


def test_a_resumed_run_owes_no_updates_marks_the_seam_and_writes_only_new_rows():
    quick_train(lambda: Counter(length=-1), steps=210)
    old = {path: path.stat().st_mtime_ns for path in Path("run/replay").iterdir()}
    run = resume(steps=400, env=lambda: Counter(length=-1))
    assert run.updates == quick_train(Counter, "unbroken", steps=400).updates == 15
    assert old == {path: path.stat().st_mtime_ns for path in old}
    replay = restored("run", Counter).replay
    rows = replay.read(replay.slots(replay.start, replay.end)[:, 0])
    assert rows.vector.flatten().tolist() == [*range(211), *range(191)]
    assert rows.first.nonzero().flatten().tolist() == [0, 211]


def test_a_wrapped_replay_returns_whole_with_its_states_and_old_files_go(monkeypatch):
    monkeypatch.setattr("steadydream.storage.replay.CHUNK_BYTES", 2_000)
    monkeypatch.setattr("steadydream.storage.replay.REFRESH_LENGTH", 128)  # two overlapping windows
    quick_train(
        lambda: Counter(length=-1),
        model={"history_decay": 0.9},
        steps=1000,
        envs=2,
        replay={"capacity": 300},
        steps_per_update=200,
        log={"save_seconds": 0.01},
    )
    resume(env=Counter)
    trainer = restored("run", Counter)
    replay, world = trainer.replay, trainer.agent.world
    slots = replay.slots(replay.start, replay.end)
    assert replay.read(slots).vector[..., 0].T.tolist() == [list(range(351, 501))] * 2
    assert len(list(Path("run/replay").iterdir())) == len(trainer.replay_files.spans)
    filtered = world.observe(world.rssm.initial(2), replay.read(slots), sample=False).state.memory()
    assert torch.allclose(replay.states[slots].float(), filtered, atol=0.02)


def test_changed_settings_take_effect_from_flags_or_the_folders_file(run_copy):
    config = run_copy / "config.yaml"
    config.write_text(config.read_text().replace("steps_per_update: 20.0", "steps_per_update: 10"))
    before = weights(run_copy)
    assert resume(run_copy, steps=300, **{"model.lr": 1e-30}).updates == 15
    after = weights(run_copy)
    assert torch.equal(before["world.reward_head.hidden.weight"], after["world.reward_head.hidden.weight"])
    assert not torch.equal(before["actor.net.hidden.0.weight"], after["actor.net.hidden.0.weight"])


@pytest.mark.parametrize(
    "change", [{"model.units": 9}, {"core": "gru"}, {"seed": 4}, {"env_kwargs.a": 1}, {"steps": 100}]
)
def test_settings_that_cannot_change_are_refused_by_name(change, run_copy):
    before = contents(run_copy)
    with pytest.raises(UsageError, match=next(iter(change))):
        resume(run_copy, **change)
    assert contents(run_copy) == before


def test_training_overwrites_neither_a_run_nor_the_users_settings(run_copy):
    before = contents(run_copy)
    with pytest.raises(UsageError, match="steadydream resume"):
        quick_train(logdir=run_copy)
    assert contents(run_copy) == before
    Path("config.yaml").write_text("# mine")
    with pytest.raises(UsageError, match="would overwrite"):
        quick_train(logdir=".")


def test_two_writers_cannot_share_a_run(run_copy):
    with claim(run_copy), pytest.raises(UsageError, match="another process"):
        resume(run_copy)


@pytest.mark.parametrize("damage", ["truncate", "flip", "empty"])
def test_damage_is_named_and_the_save_before_it_resumes(damage, run_copy):
    resume(run_copy, steps=300)
    path = run_copy / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[data.index(weights(run_copy)["actor.net.hidden.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes({"truncate": path.read_bytes()[:-99], "flip": data, "empty": b""}[damage])
    with pytest.raises(UsageError, match=r"damaged.*checkpoint\.previous\.pt"):
        steadydream.load(run_copy)
    (run_copy / "checkpoint.previous.pt").replace(path)
    assert steps_done(run_copy) == 200
    assert resume(run_copy).steps == 300


@pytest.mark.parametrize("lost", [[0], [1], [2], [0, 1, 2]])
@pytest.mark.parametrize("fate", ["damaged", "missing"])
def test_a_run_goes_on_without_a_replay_file_and_states_the_loss(lost, fate, capsys):
    env = Counter(length=-1)
    quick_train(env, steps=100, eval={"episodes": 0})
    for steps in (200, 300):
        resume(steps=steps, env=env)
    files = sorted(Path("run/replay").iterdir())
    for path in (files[index] for index in lost):
        path.write_bytes(path.read_bytes()[:500]) if fate == "damaged" else path.unlink()
    assert resume(steps=400, env=env).steps == 400
    said = capsys.readouterr().err
    assert f"{files[lost[0]]} is {fate}" in said
    assert said.count("without those 101 of its 303") == len(lost)
    assert len(list(Path("run/replay").glob("damaged-*"))) == (len(lost) if fate == "damaged" else 0)
    replay = restored("run", env).replay
    assert replay.read(replay.slots(replay.start, replay.end)).vector.flatten().tolist() == [*range(101)] * (
        4 - len(lost)
    )
    assert not capsys.readouterr().err


def test_rows_after_a_lost_file_do_not_continue_those_before_it(monkeypatch):
    monkeypatch.setattr("steadydream.storage.replay.CHUNK_BYTES", 2_000)
    quick_train(lambda: Counter(length=-1))
    sorted(Path("run/replay").iterdir())[1].unlink()
    replay = restored("run", Counter).replay
    rows = replay.read(replay.slots(replay.start, replay.end)[:, 0])
    assert rows.first.sum() == 2
    assert torch.equal(rows.vector[:, 0].diff() != 1, rows.first[1:])


def test_a_run_copied_without_its_replay_is_refused(run_copy):
    shutil.rmtree(run_copy / "replay")
    with pytest.raises(UsageError, match="whole folder"):
        resume(run_copy)


def test_a_full_disk_leaves_the_last_checkpoint(run_copy, monkeypatch):
    def save(data, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save)
        with pytest.raises(RunError, match="No space left"):
            resume(run_copy, steps=300)
    assert not list(run_copy.rglob("*.partial"))
    assert steps_done(run_copy) == 200
    assert resume(run_copy, steps=300).steps == 300


def test_divergence_does_not_replace_a_sound_checkpoint(run_copy):
    with pytest.raises(RunError, match="diverged"):
        resume(run_copy, steps=400, **{"model.lr": 1e30})
    assert steps_done(run_copy) == 200


def test_loading_runs_no_code_and_names_a_newer_format(run_copy):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"format": Payload()}, "code.pt")
    with pytest.raises(UsageError, match="not from steadydream"):
        steadydream.load("code.pt")
    assert not Path("ran").exists()
    torch.save(torch.load(run_copy / "checkpoint.pt") | {"format": 99}, "new.pt")
    with pytest.raises(UsageError, match="format 99"):
        steadydream.load("new.pt")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_everything(signum):
    process = start(*LONG_RUN)
    wait_until(lambda: last_step(Path("run")) > 200, process)
    process.send_signal(signum)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + signum
    assert errors.endswith("steadydream resume run\n")
    assert steps_done() >= last_step(Path("run"))


def test_after_a_kill_the_logs_continue_without_doubled_steps():
    process = start(*LONG_RUN, "--log.save_seconds", "2")
    wait_until(
        lambda: Path("run/checkpoint.previous.pt").exists() and last_step(Path("run")) > steps_done() + 100, process
    )
    process.kill()
    process.communicate()
    time.sleep(1)  # TensorBoard orders event files by the second in their names
    total = steps_done() + 500
    resume(steps=total)
    records = read_metrics(Path("run"))
    steps = [record["step"] for record in records]
    assert steps == sorted(set(steps))
    assert steps[-1] == total
    board = EventAccumulator("run", size_guidance={"tensors": 0}, tensor_size_guidance={"scalars": 0}).Reload()
    shown = [event.step for event in board.Tensors("episode/return")]
    assert shown == [record["step"] for record in records if "episode/return" in record]


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_a_memory_cap_is_noticed_at_once():
    script = (
        "import psutil, resource, sys, steadydream.api, steadydream.cli\n"
        "cap = psutil.Process().memory_info().vms + 10**9\n"
        "resource.setrlimit(resource.RLIMIT_AS, (cap, cap))\n"
        "sys.exit(steadydream.cli.main('train CartPole-v1 --device cpu --steps 1e7 --replay.capacity 1e7'.split()))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 2
    assert "GB for the replay" in result.stderr


def test_a_loaded_policy_acts_as_evaluation_does():
    run = quick_train("Pendulum-v1", action_repeat=2)
    policy, env = steadydream.load("run"), gym.make("Pendulum-v1")
    for episode, expected in enumerate(run.evaluation.returns):
        policy.reset()
        observation, total = env.reset(seed=derive_seed(0, 1, episode))[0], 0
        for _ in range(100):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward
        assert total == pytest.approx(expected, rel=1e-4)
    assert isinstance(policy.transition, steadydream.GatedTransition)
    assert (policy.transition.state_size, policy.transition.input_size) == (8, 4)


def test_a_run_on_a_function_closes_with_a_call_that_continues_it(capsys):
    steps = steadydream.train(Bandit, config="debug", steps=100, logdir="it's mine").steps
    call = capsys.readouterr().err.split("continue  ")[1].splitlines()[0]
    assert eval(call.replace("...", "Bandit")).steps == 2 * steps
