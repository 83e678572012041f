"""Trains on dm_control tasks with default settings, then writes docs/dmc.csv and docs/dmc.png.

python scripts/dmc_results.py --jobs 2      finished runs in --logdir are kept, and stopped ones continue
python scripts/dmc_results.py --held-out    also the eleven tasks that the defaults must not be tuned on
python scripts/dmc_results.py --suite       only checks that every task of the suite starts and makes updates
"""

import argparse
import csv
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from check_learning import FIRST_SEED, train_to

import steadydream
from steadydream.envs.dmc import load_suite
from steadydream.monitoring.logger import read_metrics
from steadydream.monitoring.media import new_figure, png
from steadydream.monitoring.summary import SUMMARY_NAME
from steadydream.studies.shared.pages import STYLE, align

DOCS = Path(__file__).parent.parent / "docs"
TUNING = (
    *("cartpole-swingup", "cartpole-swingup_sparse", "pendulum-swingup", "walker-walk", "cheetah-run"),
    *("finger-spin", "hopper-stand"),
)
HELD_OUT = (
    *("acrobot-swingup", "ball_in_cup-catch", "cartpole-balance", "cartpole-balance_sparse", "finger-turn_easy"),
    *("finger-turn_hard", "hopper-hop", "reacher-easy", "reacher-hard", "walker-run", "walker-stand"),
)
COLUMNS = 4  # of the figure
STEPS, EVERY = 50_000, 10_000


def train(task: str, seed: int, logdir: Path) -> list[dict[str, Any]]:
    """One row for each evaluation, with the mean of the training episodes since the one before."""
    folder = logdir / f"{task}-{seed}"
    if not (folder / SUMMARY_NAME).exists():
        train_to(STEPS, folder, [f"dmc:{task}", "--seed", str(seed), "--eval.every", str(EVERY)])
    rows, returns = [], []
    for record in read_metrics(folder):
        returns += [record["episode/return"]] if "episode/return" in record else []
        if "eval/return" in record:
            scores = {"evaluation": record["eval/return"], "training": np.mean(returns)}
            scores |= {"seconds": record["progress/seconds"]}
            rows.append({"task": task, "seed": seed, "step": record["step"]} | {k: round(v) for k, v in scores.items()})
            returns = []
    return rows


def curves(rows: list[dict[str, Any]], task: str, column: str) -> np.ndarray:
    return np.array([row[column] for row in rows if row["task"] == task]).reshape(-1, STEPS // EVERY)


def draw(rows: list[dict[str, Any]], tasks: tuple[str, ...]) -> bytes:
    published = list(csv.DictReader((DOCS / "dmc-published.csv").read_text("utf-8").splitlines()))
    lines = math.ceil(len(tasks) / COLUMNS)
    figure, steps = new_figure(10, 0.8 + 2.2 * lines), np.arange(EVERY, STEPS + 1, EVERY) / 1_000
    for place, task in enumerate(tasks, 1):
        axes, scores = figure.add_subplot(lines, COLUMNS, place), curves(rows, task, "evaluation")
        axes.plot(steps, scores.mean(0), "o-", color="C0", label="steadydream, evaluation")
        axes.fill_between(steps, scores.min(0), scores.max(0), color="C0", alpha=0.18, linewidth=0)
        axes.plot(steps, curves(rows, task, "training").mean(0), ":", color="C0", label="steadydream, training")
        for index, row in enumerate(row for row in published if row["task"] == task):
            point = int(row["env_steps"]) / 1_000, float(row["mean"])
            axes.plot(*point, "s^"[index], color=f"C{index + 1}", fillstyle="none", label=row["method"])
        axes.set_title(task + " (held out)" * (task in HELD_OUT), fontsize=9)
        axes.set(xlim=(0, 55), ylim=(-30, 1_030))
    figure.supxlabel("Thousands of environment steps", fontsize=10)
    figure.supylabel("Return", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, fontsize=9)
    return png(figure, dpi=120)


def try_suite() -> None:
    for domain, task in load_suite().ALL_TASKS:
        quick: dict[str, Any] = {"steps": 60, "prefill": 20, "eval": {"episodes": 1, "max_steps": 10}}
        with tempfile.TemporaryDirectory() as folder:
            try:
                run = steadydream.train(
                    f"dmc:{domain}-{task}", logdir=folder, progress=False, log={"media": False}, **quick
                )
                print(f"{domain}-{task}: {run.updates} updates")
            except (steadydream.UsageError, steadydream.RunError) as error:
                print(f"{domain}-{task}: {type(error).__name__}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logdir", type=Path, default=Path("runs", "dmc"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--suite", action="store_true")
    options = parser.parse_args()
    if options.suite:
        try_suite()
        return
    tasks = TUNING + HELD_OUT * options.held_out
    with ThreadPoolExecutor(options.jobs) as pool:
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        runs = [pool.submit(train, task, seed, options.logdir.resolve()) for task in tasks for seed in seeds]
    rows = [row for run in runs for row in run.result()]
    with (DOCS / "dmc.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    with matplotlib.rc_context(STYLE):
        (DOCS / "dmc.png").write_bytes(draw(rows, tasks))
    columns = ("evaluation", "training", "seconds")
    last = np.array([[curves(rows, task, column)[:, -1] for column in columns] for task in tasks])
    table = [["task", *columns]]
    table += [[task, *(f"{each.mean():.0f} {each}" for each in own)] for task, own in zip(tasks, last, strict=True)]
    print(*align([*table, ["mean", *(f"{each:.0f}" for each in last.mean((0, 2)))]]), sep="\n")


if __name__ == "__main__":
    main()
