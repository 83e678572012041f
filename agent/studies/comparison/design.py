"""Which runs a comparison consists of, and its record on disk."""

import hashlib
import itertools
import json
import math
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from steadydream import settings
from steadydream.config import Config
from steadydream.errors import UsageError, warn
from steadydream.files import read_record, require_empty, slug, write_text
from steadydream.storage import checkpoint
from steadydream.storage.migration import complete_settings, upgrade_settings

DESIGN_NAME = "study.json"
MOST_RUNS = 10_000
FORMAT = 3  # the runs of earlier formats were trained by another learner
# Arms must share these, or their scores and curves would not measure the same thing.
SHARED = (
    *("env", "env_kwargs", "steps", "device"),
    *(f"eval.{name}" for name in ("every", "episodes", "max_steps", "stop_at", "env", "env_kwargs")),
)
PLACEMENT = ("device", "threads", "env_processes", "capture", "log.save_seconds")  # where a run computes, not what


class Cell(NamedTuple):
    """One run. `levels` holds the index of its value on each axis."""

    levels: tuple[int, ...]
    seed: int
    name: str
    settings: settings.Flat

    def config(self) -> Config:
        return settings.build(complete_settings(self.settings))


class Design(BaseModel):
    format: int = FORMAT
    base: dict[str, Any]
    """Every setting that is the same in all runs."""
    axes: dict[str, list[Any]]
    """The settings that vary, horizon first and core second, with their values."""
    seeds: list[int]
    solved: float | None
    """The return that counts as solving the task, if one is known."""
    code: str | None = None
    """A fingerprint of the env as it was made: its registration, arguments and classes."""
    core_code: dict[str, str] = {}
    """A fingerprint of each core of the user's own, by its name."""
    arm_settings: dict[str, dict[str, Any]] = {}
    """Settings that differ from `base` through an arm's defaults, by the JSON text of its values."""

    @property
    def varied(self) -> list[str]:
        return [name for name, values in self.axes.items() if len(values) > 1]

    @property
    def lead(self) -> str:
        """The setting that figures are laid out by."""
        return self.varied[0] if self.varied else "horizon"

    def label(self, levels: tuple[int, ...]) -> str:
        return ", ".join(f"{name} {self.values(levels)[name]}" for name in self.varied) or "all runs"

    def arms(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*(range(len(values)) for values in self.axes.values())))

    def values(self, levels: tuple[int, ...]) -> dict[str, Any]:
        return {name: values[level] for (name, values), level in zip(self.axes.items(), levels, strict=True)}

    def get_arm_key(self, levels: tuple[int, ...]) -> str:
        return json.dumps(self.values(levels))

    def cells(self) -> list[Cell]:
        """Seed by seed, so that a study that is stopped early still has pairs."""
        return [self._cell(levels, seed) for seed in self.seeds for levels in self.arms()]

    def contrasts(self) -> list[tuple[int, int, int]]:
        """(axis, level, other level) for every two values of one setting."""
        sizes = [len(values) for values in self.axes.values()]
        return [(axis, *pair) for axis, size in enumerate(sizes) for pair in itertools.combinations(range(size), 2)]

    def default_folder(self) -> Path:
        """The same for the same command, so that running it again continues it."""
        fixed = {name: value for name, value in self.base.items() if name not in PLACEMENT}
        identity = [fixed, self.axes, self.seeds[0], self.code, *self.core_code.values(), *self.arm_settings.values()]
        return Path("runs", f"compare-{slug(self.base['env'])}-{digest(identity)}")

    def check(self, folder: Path) -> None:
        """It may add seeds or values to a design that is there, and change nothing else."""
        if not (folder / DESIGN_NAME).exists():
            return require_empty(folder, DESIGN_NAME, "comparison") if folder.exists() else None
        old = Design.read(folder)
        if old.format < FORMAT:
            raise UsageError(
                f"{folder} holds a comparison of an earlier version's learner, so new runs would not be comparable. "
                "`steadydream report` still opens it. Choose another --logdir."
            )
        if reason := self._conflict_with(old):
            raise UsageError(f"{folder} holds a comparison with other settings: {reason}. Choose another --logdir.")
        for cell in old.cells():
            core, place = cell.settings["core"], folder / cell.name
            if old.core_code.get(core) != self.core_code.get(core) and (place / checkpoint.NAME).exists():
                raise UsageError(
                    f"the core {core} has changed since {place} was trained. "
                    "Delete that core's runs there to train them again, or choose another --logdir."
                )
        if old.code and old.code != self.code:  # as when a fault that failed some runs has been mended
            warn(f"the code or arguments of {self.base['env']} have changed. Runs in {folder} were made with the old.")
        return None

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_text(folder / DESIGN_NAME, self.model_dump_json(indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Design":
        design = read_record(cls, folder / DESIGN_NAME)
        if design.format == 1:
            design.base = upgrade_settings(design.base) | {"wrappers": [], "eval.stop_at": None}
        design.base = {name: value for name, value in complete_settings(design.base).items() if name not in design.axes}
        return design

    def _cell(self, levels: tuple[int, ...], seed: int) -> Cell:
        values = self.values(levels) | {"seed": seed}
        text = "_".join(f"{name}={value}" for name, value in values.items())
        # Values that differ only in case or in punctuation must not share a folder.
        name = text if text == slug(text).lower()[:120] else f"{slug(text)[:120]}-{digest(text)}"
        return Cell(levels, seed, name, self.base | values | self.arm_settings.get(self.get_arm_key(levels), {}))

    def _conflict_with(self, old: "Design") -> str | None:
        if list(old.axes) != list(self.axes):
            return f"it varies {', '.join(old.axes)}"
        for name in old.base | self.base:
            if name not in PLACEMENT and old.base.get(name) != self.base.get(name):
                return f"{name} is {old.base.get(name)!r} there, not {self.base.get(name)!r}"
        wanted = self.axes | {"seed": self.seeds}
        for name, values in (old.axes | {"seed": old.seeds}).items():
            if missing := [value for value in values if value not in wanted[name]]:
                return f"it also has {name} {missing[0]}"
        return None


def list_axes(
    horizons: Iterable[int] | None,
    cores: Iterable[Any] | None,
    vary: Mapping[str, Iterable[Any]],
    fixed: Container[str],
) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    named = [(name, values) for name, values in (("horizon", horizons), ("core", cores)) if values is not None]
    for name, values in [*named, *vary.items()]:
        if name in axes or name in fixed:
            raise UsageError(f"{name} is given twice; either fix a setting or vary it, in one place")
        if name == "seed":
            raise UsageError("seed varies by itself: say how many with --seeds")
        if name in SHARED:
            advice = "name several envs in place of one" if name == "env" else "all runs of a comparison share it"
            raise UsageError(f"{name} cannot vary: {advice}")
        axes[name] = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        if not axes[name]:
            raise UsageError(f"{name} needs a list of one or more values")
    return axes


def make_design(config: Config, axes: dict[str, list[Any]], seeds: int, solved: float | None) -> Design:
    if not config.eval_episodes or config.eval.stop_at is not None:
        name = "eval.stop_at" if config.eval_episodes else "eval.episodes 0"
        raise UsageError(f"a comparison needs every run's whole learning curve, so it cannot have {name}")
    base, checked = settings.flatten(config.model_dump()), {}
    always: dict[str, list[Any]] = {"horizon": [config.horizon], "core": [config.core]}
    for name, given in (always | axes).items():
        checked[name] = values = [
            settings.flatten(settings.build(base | {name: each}).model_dump())[name] for each in given
        ]
        if repeated := [value for value in values if values.count(value) > 1]:
            raise UsageError(f"{name} has the value {repeated[0]} twice")
    checked["horizon"].sort()
    runs = seeds * math.prod(map(len, checked.values()))
    if not 1 <= runs <= MOST_RUNS:
        raise UsageError(f"seeds is {seeds}, which makes {runs:,} runs; a comparison can have 1 to {MOST_RUNS:,}")
    if solved is not None and not math.isfinite(solved):
        raise UsageError(f"solved is {solved}, but it should be a finite return")
    shared = {name: value for name, value in base.items() if name not in (*checked, "seed")}
    return Design(base=shared, axes=checked, seeds=list(range(config.seed, config.seed + seeds)), solved=solved)


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:8]
