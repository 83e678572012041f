"""Times the update, acting and the start, each in a fresh process. Keep the machine quiet.

python scripts/benchmark.py                                    a robot's default shape and size1m, on one CPU core
python scripts/benchmark.py --shapes size12m --device cuda --compile never always --json
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from check_learning import COMMAND

import steadydream
from steadydream.monitoring.logger import last_step
from steadydream.preflight.acceleration import keep_freed_memory
from steadydream.preflight.plan import pick_device, plan_new
from steadydream.training import capture
from steadydream.training.collector import Collector
from steadydream.training.trainer import Trainer

WARM_UP = 5  # updates, which include compiling and capturing


class Noise(gym.Env[np.ndarray, np.ndarray]):
    """As many observations and actions as dmc:walker-walk, at no cost. It terminates, or a head would be skipped."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (24,)), gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 24), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.np_random.uniform(-1, 1, 24), self.np_random.random(), self.np_random.random() < 0.01, False, {}


def median_ms(work: Callable[[], Any], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 5:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return round(1e3 * statistics.median(times), 3)


def update(shape: str, settings: dict[str, Any], seconds: float) -> dict[str, Any]:
    """One whole update: sampling, every loss, the backward pass and the optimiser."""
    torch.set_num_threads(settings["threads"])
    capture.WARM_UP["cpu"] = 1
    with plan_new(Noise, None if shape == "default" else shape, settings) as plan, keep_freed_memory():
        trainer = Trainer(plan, Path(), pick_device(plan.config.device))
        collector = Collector(trainer.agent, trainer.replay, [plan.copies.first], time_limit=None)
        for _ in range(1_000):
            collector.collect()
        started = time.perf_counter()
        trainer.learner.update(WARM_UP)
        warm_up = time.perf_counter() - started
        ms = median_ms(lambda: trainer.learner.update(1), seconds)
    return {
        "shape": shape,
        **settings,
        "precision": "bfloat16" if trainer.learner.bfloat16 else "float32",
        "weights": sum(each.numel() for each in trainer.agent.parameters() if each.requires_grad),
        "gate_open": round(trainer.learner.take_metrics().get("gate/open_imagined", 0), 2),
        "warm_up_s": round(warm_up, 1),
        "update_ms": ms,
    }


def start_and_act(folder: Path, seconds: float) -> dict[str, Any]:
    """With default settings. The first record is logged at step 250, after 150 updates."""
    started = time.perf_counter()
    words = f"train Pendulum-v1 --steps 400 --device cpu --logdir {folder}".split()
    with subprocess.Popen([*COMMAND, *words], stderr=subprocess.DEVNULL) as process:
        while last_step(folder) < 250 and process.poll() is None:
            time.sleep(0.01)
        first = time.perf_counter() - started
    policy, observation = steadydream.load(folder), np.array([1, 0, 0.1], np.float32)
    return {"first_updates_s": round(first, 2), "act_ms": median_ms(lambda: policy.act(observation), seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["default", "size1m"], help="default, or presets")
    parser.add_argument("--cores", nargs="+", default=["gated", "gru"])
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--compile", nargs="+", default=["never"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3, help="least time for each measurement")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    options, rows = parser.parse_args(), []
    for shape, *values in itertools.product(options.shapes, options.cores, options.precision, options.compile):
        settings = dict(zip(("core", "precision", "compile"), values, strict=True))
        settings |= {"device": options.device, "threads": options.threads}
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            rows.append(pool.submit(update, shape, settings, options.seconds).result())
        print(*(f"{name}={value}" for name, value in rows[-1].items()), file=sys.stderr if options.json else sys.stdout)
    result: dict[str, Any] = {}
    if "default" in options.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            result = start_and_act(Path(scratch), options.seconds)
    if options.json:
        print(json.dumps({"torch": torch.__version__, "updates": rows, **result}))
    else:
        print(*(f"{name}={value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
