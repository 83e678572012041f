"""The time and memory of each feature, on small and large inputs. Keep the machine quiet.

python scripts/check_scaling.py commands collection replay horizon report jobs length spaces policies
"""

import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch
from benchmark import median_ms
from check_learning import COMMAND, timed

import steadydream
from steadydream import settings
from steadydream.evaluation.episodes import play
from steadydream.monitoring.logger import last_step, read_metrics
from steadydream.monitoring.summary import Run
from steadydream.preflight.plan import plan_new
from steadydream.records import Rows, to_rows
from steadydream.studies.comparison.design import Design
from steadydream.training.trainer import Trainer


class Random(gym.Env[Any, Any]):
    """Spaces of any size, at no cost. Episodes last 100 steps."""

    def __init__(self, states: int = 0, frame: bool = False, actions: int = 4, masked: bool = False) -> None:
        boxes = gym.spaces.Box(0, 255, (210, 160, 3), np.uint8) if frame else gym.spaces.Box(-1, 1, (4,))
        self.observation_space = gym.spaces.Discrete(states) if states else boxes
        self.action_space = gym.spaces.Discrete(actions)
        self._observations = [self.observation_space.sample() for _ in range(100)]
        self._info = {"action_mask": np.arange(actions) % 2 == 0} if masked else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._observations[0], self._info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._time += 1
        return self._observations[self._time % 100], float(action % 3), False, self._time == 100, self._info


SPACES: dict[str, dict[str, Any]] = {
    "4 entries and 4 actions": {},
    "with a mask": {"masked": True},
    "500 states": {"states": 500},
    "1,000 actions": {"actions": 1_000},
    "1,000 masked actions": {"actions": 1_000, "masked": True},
    "Atari-sized frames": {"frame": True},
}


def spaces(folder: Path) -> None:
    """The costs of a short run. Its first updates are eager, and left out."""
    for name, arguments in SPACES.items():
        env, run = partial(Random, **arguments), folder / name
        quiet: dict[str, Any] = {"log.media": False, "log.every": 10, "eval.episodes": 0, "progress": False}
        steadydream.train(env, steps=340, prefill=300, ramp=0, steps_per_update=1, logdir=run, **quiet)
        records = [each for each in read_metrics(run) if "speed/steps_per_second" in each]
        collect = np.median([1e3 / each["speed/steps_per_second"] for each in records[:30]])
        policy, (observation, info) = steadydream.load(run), env().reset()
        act = median_ms(partial(policy.act, observation, info.get("action_mask")), 0.5)
        print(f"{name}: update {records[-1]['speed/ms_per_update']:.0f} ms, collect {collect:.2f}, act {act:.2f}")


def policies(folder: Path) -> None:
    """What users do with a trained run, from Python."""
    run = steadydream.train("Pendulum-v1", steps=110, logdir=folder / "run", progress=False).logdir
    policy, observation = steadydream.load(run), np.array([1, 0, 0.1], np.float32)
    for name, work in {
        "act": partial(policy.act, observation),
        "predict, 4 envs": partial(policy.predict, np.tile(observation, (4, 1))),
        "predict, 1,000 envs": partial(policy.predict, np.tile(observation, (1_000, 1))),
        "imagine 20 steps": partial(policy.imagine, steps=20),
        "imagine 200 steps, 1,000 samples": partial(policy.imagine, steps=200, samples=1_000),
        "evaluate 10 episodes": partial(steadydream.evaluate, run),
        "evaluate them on one env": partial(steadydream.evaluate, run, env=gym.make("Pendulum-v1")),
        "load": partial(steadydream.load, run),
    }.items():
        print(f"{name}: {median_ms(work, 0.5):.4g} ms")
    print("export: {:.1f} s, {:.0f} MB".format(*timed(["export", str(run), str(folder / "policy.onnx")])))


def commands(folder: Path) -> None:
    """A default run, what it spends beside training, and then each command that reads it."""
    run_folder = folder / "run"
    train, started = steadydream.train, time.perf_counter()
    run = train("Pendulum-v1", logdir=run_folder, progress=False)
    wall = time.perf_counter() - started
    print(f"a default run: {wall:.1f} s, {1 - run.seconds / wall:.1%} in set-up, logs, saves and evaluation")
    for words in (
        "--help",
        "train --help",
        f"evaluate {run_folder}",
        f"evaluate {run_folder} --episodes 200",
        f"resume {run_folder} --log.media false",
        f"inspect {run_folder}",
        f"stability duffing --seeds 1 --logdir {folder / 'stability'}",
    ):
        print("{}: {:.1f} s, {:.0f} MB".format(words.replace(f"{folder}/", ""), *timed(words.split())))
    for function in (steadydream.evaluate, steadydream.inspect):
        started = time.perf_counter()
        function(run_folder)
        print(f"{function.__name__} in Python: {time.perf_counter() - started:.1f} s")


def collection(folder: Path) -> None:
    """With no updates."""
    for name, steps, chosen in (
        ("1 env", 4_000, {}),
        ("16 envs", 32_000, {"envs": 16}),
        ("pixels", 500, {"pixels": True}),
    ):
        quiet: dict[str, Any] = {"prefill": steps, "log.media": False, "eval.episodes": 1, "progress": False}
        run = steadydream.train("Pendulum-v1", steps=steps, logdir=folder / name, **quiet | chosen)
        print(f"collection, {name}: {run.steps / run.seconds:,.0f} steps/s")


def replay(folder: Path) -> None:
    """One real stretch, repeated, stands in for a million steps."""
    with plan_new("Pendulum-v1", None, {"steps": 1_000_000, "log.media": False, "compile": "never"}) as plan:
        trainer = Trainer(plan, folder, torch.device("cpu"))
        rows = to_rows(list(islice(play(trainer.agent, plan.copies.first, True), 1_000)), trainer.agent.device)
    trainer.replay.restore(Rows(*(torch.cat(1_000 * [each[:, None]]) for each in rows)), 0)
    trainer.counters.steps = 1_000_000
    for name, work in (("100 updates", lambda: trainer.learner.update(100)), *2 * [("save", trainer.save)]):
        trainer.counters.steps += 1  # or there would be nothing to save
        started = time.perf_counter()
        work()
        print(f"a million steps, {name}: {time.perf_counter() - started:.2f} s")
    print("a million steps, resume: {:.1f} s, {:.0f} MB".format(*timed(["resume", str(folder)])))


def horizon(folder: Path) -> None:
    for each in (15, 150):
        _, megabytes = timed(f"train Pendulum-v1 --steps 350 --horizon {each} --logdir {folder / str(each)}".split())
        print(f"horizon {each}: {Run.read(folder / str(each)).ms_per_update:.1f} ms an update, {megabytes:.0f} MB")


def report(folder: Path) -> None:
    """One real run's logs stand in for every cell."""
    timed(f"compare Pendulum-v1 --horizons 3 --seeds 1 --steps 300 --logdir {folder / 'one'}".split())
    original = Design.read(folder / "one")
    for runs in (20, 200):
        axes = {"horizon": [3, 15], "core": ["gated", "gru"]}
        design, study = original.model_copy(update={"axes": axes, "seeds": list(range(runs // 4))}), folder / str(runs)
        study.mkdir()
        design.write(study)
        for cell in design.cells():
            shutil.copytree(
                folder / "one" / original.cells()[0].name, study / cell.name, ignore=shutil.ignore_patterns("*.pt")
            )
            (study / cell.name / "config.yaml").write_text(settings.to_yaml(cell.config().model_dump()))
        seconds, megabytes = timed(["report", str(study)])
        print(f"report of {runs} runs: {seconds:.1f} s, {megabytes:.0f} MB")


def jobs(folder: Path) -> None:
    words = "compare Pendulum-v1 --horizons 15 --seeds 4 --steps 800"
    one, two = (timed(f"{words} --jobs {count} --logdir {folder / str(count)}".split())[0] for count in (1, 2))
    print(f"4 runs: {one:.0f} s with one job, {two:.0f} s with two: {one / two:.2f} times the throughput")


def length(folder: Path) -> None:
    """Ten times the default length, with a replay that is full after an eighth of it."""
    words = f"train CartPole-v1 --steps 80000 --replay.capacity 10000 --logdir {folder}".split()
    process = psutil.Popen([*COMMAND, *words], stderr=subprocess.DEVNULL)
    megabytes: dict[int, float] = {}
    while process.poll() is None:
        megabytes[-(-last_step(folder) // 10_000)] = process.memory_info().rss / 1e6 or megabytes[max(megabytes)]
        time.sleep(1)
    seconds = {record["step"]: record.get("progress/seconds", 0) for record in read_metrics(folder)}
    for end in range(20_000, 80_001, 10_000):
        speed = 10_000 / (seconds[end] - seconds[end - 10_000])
        print(f"up to step {end:,}: {speed:.0f} steps/s, {megabytes[end // 10_000]:.0f} MB")
    print(Run.read(folder).evaluation)


if __name__ == "__main__":
    measures = {
        each.__name__: each for each in (commands, collection, replay, horizon, report, jobs, length, spaces, policies)
    }
    torch.set_num_threads(1)
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch))
