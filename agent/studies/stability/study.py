"""`stability`: from a plant's name to finished trials and their report."""

import os
import sys
from pathlib import Path

import joblib
import torch

from steadydream.errors import UsageError, suggest
from steadydream.files import claim, require_empty, shell, write_text
from steadydream.modes import default_modes, threads
from steadydream.progress import progress_bar
from steadydream.studies.shared.workers import prepare_worker
from steadydream.studies.stability.plants import PLANTS
from steadydream.studies.stability.report import Stability, report_stability
from steadydream.studies.stability.results import DESIGN_NAME, Design, read_trial
from steadydream.studies.stability.trial import run_trial

MOST_SEEDS = 1_000


def stability(
    system: str,
    *,
    seeds: int = 8,
    seed: int = 0,
    updates: int = 1_500,
    logdir: str | Path | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> Stability:
    """Test the gated transition's predictions on a small plant, with `seeds` seeds that count up from `seed`.

    The same call continues an unfinished study, and more `seeds` extend it.
    """
    if system not in PLANTS:
        raise UsageError(f"there is no system {system}; the systems are {', '.join(PLANTS)}.{suggest(system, PLANTS)}")
    limits = {"seeds": (seeds, 1, MOST_SEEDS), "seed": (seed, 0, 2**32), "updates": (updates, 1, 1_000_000)}
    for name, (value, least, most) in (limits | {"jobs": (1 if jobs is None else jobs, 1, 1_024)}).items():
        if not isinstance(value, int) or not least <= value <= most:
            raise UsageError(f"{name} is {value!r}, but it should be a whole number from {least} to {most:,}")
    design = Design(system=system, updates=updates, seeds=list(range(seed, seed + seeds)))
    folder = Path("runs", f"stability-{system}") if logdir is None else Path(logdir).expanduser()
    with claim(folder):
        _record(design, folder)
        pending = {key: name for key, name in design.cells().items() if not read_trial(folder / name)}
        if progress:
            print(
                f"Stability study on {system}. Watch with: {shell('tensorboard', '--logdir', folder)}", file=sys.stderr
            )
        calls = (joblib.delayed(_work)(system, *key, updates, folder.resolve() / name) for key, name in pending.items())
        count = min(jobs or joblib.cpu_count(), len(pending) or 1)
        workers = joblib.Parallel(
            count, return_as="generator_unordered", initializer=prepare_worker, initargs=(os.getpid(),)
        )
        for _ in progress_bar(progress, iterable=workers(calls), total=len(pending), unit="trial"):
            pass
        return report_stability(folder)


def _work(system: str, regime: str, seed: int, updates: int, folder: Path) -> None:
    with threads(1), default_modes(), torch.random.fork_rng(devices=[]):
        run_trial(system, regime, seed, updates, folder)


def _record(design: Design, folder: Path) -> None:
    if (folder / DESIGN_NAME).exists():
        old = Design.read(folder)
        if (old.system, old.updates) != (design.system, design.updates) or not set(old.seeds) <= set(design.seeds):
            raise UsageError(
                f"{folder} holds a study of {old.system} with {old.updates:,} updates and seeds "
                f"{old.seeds[0]} to {old.seeds[-1]}. Keep those, or choose another --logdir."
            )
    else:
        require_empty(folder, DESIGN_NAME, "stability study")
    write_text(folder / DESIGN_NAME, design.model_dump_json())
