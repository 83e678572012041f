"""Trains through the real command, with default settings apart from the steps, and holds scores against targets.

python scripts/check_learning.py                      the ordinary envs: about three hours on one core
python scripts/check_learning.py examples lunar       any groups or checks
python scripts/check_learning.py lunar --logdir runs/ablation --flags "--behavior.imagination 0"

Finished runs in --logdir are kept, and stopped ones continue. Some envs need
`pip install "gymnasium[box2d,mujoco]" minigrid popgym`.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import plants

import steadydream
from steadydream.studies.shared.pages import align

COMMAND = [sys.executable, "-m", "steadydream"]
FIRST_SEED = 200  # the defaults were tuned on seeds below this
SCORES_NAME = "scores.json"


class Check(NamedTuple):
    env: str
    stages: tuple[int, ...]  # the run is scored at each of these steps, and resumed in between
    target: float | None  # for the median of the seeds. None is the score of the plant's PID controller.
    episodes: int = 100
    flags: tuple[str, ...] = ()
    scored_on: str | None = None  # another env. A fresh copy of one with a glitch would have it again, in the score.


GROUPS = {
    "ordinary": {
        "cartpole": Check("CartPole-v1", (600, 30_000), 475),
        "pendulum": Check("Pendulum-v1", (600,), -200),
        "blackjack": Check("Blackjack-v1", (8_000,), -0.07, 20_000),
        "cliff": Check("CliffWalking-v1", (4_000,), -17),
        "lake": Check("FrozenLake-v1", (20_000,), 0.6, 1_000),
        "taxi": Check("Taxi-v4", (40_000,), 0),
        "car-continuous": Check("MountainCarContinuous-v0", (5_000,), 90),
        "lunar": Check("LunarLander-v3", (30_000, 60_000), 200),
        "door-key": Check("minigrid:MiniGrid-DoorKey-5x5-v0", (30_000,), 0.9),
        "repeat-previous": Check("popgym:popgym-RepeatPreviousEasy-v0", (30_000,), 0.9),
        "zone": Check("plants:Zone-v0", (8_000,), None),
        "reactor": Check("plants:Reactor-v0", (8_000,), None),
        "rig": Check("plants:Rig-v0", (8_000,), None),
        "car": Check("MountainCar-v0", (12_000,), -110),
        "acrobot": Check("Acrobot-v1", (8_000,), -100),
        "double-pendulum": Check("InvertedDoublePendulum-v5", (4_000,), 9_100),
    },
    "examples": {
        "boiler": Check("example_envs:Boiler-v0", (4_000,), -5e6),
        "courier": Check("example_envs:Courier-v0", (4_000,), 0.95e-3),
        "gearbox": Check("example_envs:Gearbox-v0", (4_000,), 27),
        "recall": Check("example_envs:Recall-v0", (4_000,), 0.9),
        "long-recall": Check("example_envs:LongRecall-v0", (20_000,), 0.9),
        "blind-cartpole": Check("example_envs:BlindCartPole-v0", (4_000,), 200),
        "overspeed": Check("example_envs:Overspeed-v0", (8_000,), -200),
    },
    "glitches": {
        "reward-glitch": Check("example_envs:RewardGlitch-v0", (1_200,), -200, scored_on="Pendulum-v1"),
        "sensor-glitch": Check("example_envs:SensorGlitch-v0", (1_200,), -200, scored_on="Pendulum-v1"),
    },
    "mujoco": {
        "half-cheetah": Check("HalfCheetah-v5", (50_000,), 8_000, 10),
        "hopper": Check("Hopper-v5", (30_000,), 3_000, 10),
        "ant": Check("Ant-v5", (50_000,), 1_500, 10),  # doing nothing scores 994
    },
    "pixels": {
        "pixel-pendulum": Check("Pendulum-v1", (10_000,), -600, 20, ("--pixels",)),
        "pixel-swingup": Check("dmc:cartpole-swingup", (50_000,), 329, 10, ("--pixels",)),
        "pixel-walker": Check("dmc:walker-walk", (50_000,), 418, 10, ("--pixels",)),
    },
}
CHECKS = {name: check for group in GROUPS.values() for name, check in group.items()}


def timed(words: list[str]) -> tuple[float, float]:
    """Runs a command beside the example envs. Returns its wall seconds and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen([*COMMAND, *words], stdout=errors, stderr=errors, cwd=Path(__file__).parent)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read()[-2_000:])
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def train_to(steps: int, folder: Path, start: list[str]) -> tuple[float, float]:
    """`start` holds the env and flags of a new run."""
    words = ["resume"] if (folder / "checkpoint.pt").exists() else ["train", *start, "--logdir"]
    return timed([*words, str(folder), "--steps", str(steps)])


def score(check: Check, folder: Path) -> float:
    if check.target is None:
        return plants.score(check.env, steadydream.load(folder))
    words = [*COMMAND, "evaluate", str(folder), "--episodes", str(check.episodes), "--json"]
    if check.scored_on:
        words += ["--env", check.scored_on]
    return float(json.loads(subprocess.check_output(words, cwd=Path(__file__).parent))["mean_return"])


def run_seed(name: str, seed: int, logdir: Path, resumes: bool, flags: list[str]) -> dict[int, dict[str, float]]:
    """By the steps of each stage."""
    check, folder = CHECKS[name], logdir / f"{name}-{seed}"
    path = folder / SCORES_NAME
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    for steps in check.stages if resumes else check.stages[:1]:
        if str(steps) not in results:
            seconds, megabytes = train_to(steps, folder, [check.env, "--seed", str(seed), *check.flags, *flags])
            results[str(steps)] = {"score": score(check, folder), "seconds": seconds, "megabytes": megabytes}
            path.write_text(json.dumps(results))
            print(f"{name}, seed {seed}, {steps:,} steps: {results[str(steps)]['score']:.4g}", file=sys.stderr)
    return {int(steps): result for steps, result in results.items()}


def table_row(check: Check, steps: int, results: list[dict[str, float]]) -> list[str]:
    target = plants.score(check.env, plants.CONTROLLERS[check.env]) if check.target is None else check.target
    score, seconds, megabytes = (statistics.median(each[key] for each in results) for key in results[0])
    seeds = ", ".join(f"{each['score']:.4g}" for each in results)
    figures = [f"{steps:,}", f"{target:.4g}", f"{score:.4g}", seeds, f"{seconds:.0f}", f"{megabytes:.0f}"]
    return [" ".join([check.env, *check.flags]), *figures, "" if score >= target else "missed"]


def catalogue() -> str:
    rows = [
        [group, name, check.env, " and ".join(f"{steps:,}" for steps in check.stages)]
        for group, checks in GROUPS.items()
        for name, check in checks.items()
    ]
    return "\n".join(align([["group", "check", "env", "steps"], *rows]))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=catalogue(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a group or a check, as listed below")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time [%(default)s]")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs of each check [%(default)s]")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED, help="the others count up [%(default)s]")
    parser.add_argument("--no-resume", action="store_true", help="stop each run after its first stage")
    parser.add_argument("--logdir", type=Path, default=Path("runs", "checks"), help="for the runs [%(default)s]")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for train, in an ablation with its own --logdir")
    options = parser.parse_args()
    names = [name for given in options.names or ["ordinary"] for name in GROUPS.get(given, [given])]
    if unknown := set(names) - set(CHECKS):
        parser.error(f"unknown check: {', '.join(unknown)}")
    seeds, logdir = range(options.first_seed, options.first_seed + options.seeds), options.logdir.resolve()
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            name: [pool.submit(run_seed, name, seed, logdir, not options.no_resume, options.flags) for seed in seeds]
            for name in names
        }
    rows = [
        table_row(CHECKS[name], steps, results)
        for name, futures in runs.items()
        for steps in CHECKS[name].stages
        if (results := [each.result()[steps] for each in futures if steps in each.result()])
    ]
    print(*align([["env", "steps", "target", "median", "by seed", "seconds", "MB", ""], *rows]), sep="\n")
    return int(any(row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
