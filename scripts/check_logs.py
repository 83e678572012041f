"""Holds learning from logs, a teacher, `init`, the alarm and the export against their targets, with default settings.

python scripts/check_logs.py                   everything
python scripts/check_logs.py zone alarm        some checks

Finished runs in --logdir are kept. The claim of `caution`, named before it ran: on a PID loop's logs, with
networks alone, the gate's caution gives a better return than none, and than that of a shuffled gate, on every seed.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime
import plants
import torch

import steadydream
from steadydream.monitoring.logger import read_metrics
from steadydream.monitoring.summary import SUMMARY_NAME
from steadydream.storage.checkpoint import read_tensors

FIRST_SEED = 200  # the defaults were tuned on seeds below this
ZONE, REACTOR, RIG = plants.CONTROLLERS
FAULTS: dict[str, dict[str, Any]] = {
    "healthy": {},
    "less gain": {"gain": 0.7},
    "dead time": {"delay": 8},
    "stuck": {"stuck_from": 100},
}
Figures = dict[str, float]


class Random:
    def __init__(self, name: str, seed: int) -> None:
        self.space = gym.make(name).action_space
        self.space.seed(seed)

    def reset(self) -> None:
        pass

    def act(self, observation: Any) -> Any:
        return self.space.sample()


def logs(name: str, seed: int, batch: int = 0, **faults: Any) -> list[dict[str, Any]]:
    """2,000 steps of the plant's PID controller, or else of random actions."""
    first = 10_000 + 100 * seed + 10 * batch
    return plants.record(name, plants.CONTROLLERS.get(name) or Random(name, seed), range(first, first + 10), **faults)


def trained(folder: Path, env: Any, **arguments: Any) -> Path:
    if not (folder / SUMMARY_NAME).exists():
        steadydream.train(env, logdir=folder, progress=False, eval={"episodes": 0}, **arguments)
    return folder


def from_logs(name: str, seed: int, logdir: Path) -> Path:
    return trained(logdir / f"{name.split(':')[-1]}-{seed}", name, data=logs(name, seed), seed=seed)


def offline(name: str, seed: int, logdir: Path) -> Figures:
    folder = from_logs(name, seed, logdir)
    if name not in plants.CONTROLLERS:
        return {"return": steadydream.evaluate(folder, episodes=100).mean_return}
    return {"return": plants.score(name, steadydream.load(folder)), "PID": plants.score(name, plants.CONTROLLERS[name])}


def caution(seed: int, logdir: Path) -> Figures:
    bare = {"behavior.reference": False, "model.linear_plant": False, "data": logs(ZONE, seed), "seed": seed}
    arms: dict[str, dict[str, Any]] = {
        "gate": {},
        "none": {"behavior.caution": 0},
        "shuffled": {"core": "gated-shuffled"},
    }
    folders = {arm: trained(logdir / f"caution-{arm}-{seed}", ZONE, **bare | own) for arm, own in arms.items()}
    return {arm: plants.score(ZONE, steadydream.load(folder)) for arm, folder in folders.items()}


def teacher(seed: int, logdir: Path) -> Figures:
    pid = plants.CONTROLLERS[REACTOR]
    folder = trained(logdir / f"teacher-{seed}", REACTOR, teacher=pid, steps=5_000, seed=seed)
    readings = torch.cat([read_tensors(path)["vector"] for path in folder.glob("replay/rows-*.pt")])
    return {
        "hottest reading": float(readings[..., 0].max()),
        "worst episode": min(each["episode/return"] for each in read_metrics(folder) if "episode/return" in each),
        "return": plants.score(REACTOR, steadydream.load(folder)),
    }


def init(seed: int, logdir: Path) -> Figures:
    source, weak = from_logs(ZONE, seed, logdir), FAULTS["less gain"]
    folder = trained(logdir / f"init-{seed}", ZONE, env_kwargs=weak, init=source, steps=1_000, seed=seed)
    policies = {"return": steadydream.load(folder), "before": steadydream.load(source), "PID": plants.CONTROLLERS[ZONE]}
    return {name: plants.score(ZONE, policy, **weak) for name, policy in policies.items()}


def alarm(seed: int, logdir: Path) -> Figures:
    """Of 10 episodes under the policy's own control, how many are flagged."""
    policy = steadydream.load(from_logs(ZONE, seed, logdir))
    first = 50_000 + 100 * seed
    policy.calibrate_alarm(plants.record(ZONE, policy, range(first, first + 10)))

    def is_flagged(episode_seed: int, faults: dict[str, Any]) -> bool:
        env = gym.make(ZONE, **faults)
        observation, _ = env.reset(seed=episode_seed)
        policy.reset()
        for _ in range(plants.EPISODE):
            observation, *_ = env.step(policy.act(observation))
            if policy.alarm:
                return True
        return False

    return {name: sum(is_flagged(first + 10 + each, faults) for each in range(10)) for name, faults in FAULTS.items()}


def export(seed: int, logdir: Path) -> Figures:
    folder = from_logs(ZONE, seed, logdir)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(steadydream.export(folder, folder / "policy.onnx"), options)
    (episode,) = plants.record(ZONE, steadydream.load(folder), [seed])
    state, gaps, seconds = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32), [], []
    for observation, expected in zip(episode["observations"][:-1, None], episode["actions"], strict=True):
        started = time.perf_counter()
        action, state = session.run(None, {"observation": observation, "state": state})
        seconds.append(time.perf_counter() - started)
        gaps.append(float(np.abs(action[0] - expected).max()))
    return {"largest gap": max(gaps), "microseconds": 1e6 * statistics.median(seconds)}


CHECKS: dict[str, Callable[[int, Path], Figures]] = {
    "zone": partial(offline, ZONE),
    "reactor": partial(offline, REACTOR),
    "rig": partial(offline, RIG),
    "pendulum": partial(offline, "Pendulum-v1"),
    **{check.__name__: check for check in (caution, teacher, init, alarm, export)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CHECKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--logdir", type=Path, default=Path("runs", "checks"))
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"unknown check: {', '.join(unknown)}")
    for name in options.names or CHECKS:
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            figures = CHECKS[name](seed, options.logdir)
            print(
                f"{name}, seed {seed}:", ", ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True
            )


if __name__ == "__main__":
    main()
