"""`compare`: from a question about settings to finished runs and their report."""

import json
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadydream import settings
from steadydream.config import Config
from steadydream.envs.fingerprint import fingerprint
from steadydream.envs.sources import EnvSource, Source, identify, layers, made_with
from steadydream.envs.spaces import Spaces
from steadydream.errors import RunError, UsageError
from steadydream.files import claim, shell
from steadydream.monitoring.logger import last_step
from steadydream.preflight import memory
from steadydream.preflight.plan import Plan, apply_defaults, plan_new, require_sound_core, require_work
from steadydream.progress import progress_bar
from steadydream.signals import StopRequest
from steadydream.studies.comparison import slurm as cluster
from steadydream.studies.comparison import suite
from steadydream.studies.comparison.design import MOST_RUNS, SHARED, Cell, Design, list_axes, make_design
from steadydream.studies.comparison.jobs import FAILURE_NAME, STOPPED, Job, mismatch
from steadydream.studies.comparison.local import LocalRunner, plan_workers
from steadydream.studies.comparison.report import Comparison, report_comparison, report_suite
from steadydream.studies.comparison.results import load_results
from steadydream.studies.shared import statistics
from steadydream.training.schedule import EVALUATION_COUNT, count_updates
from steadydream.transition.cores import CLASS_PREFIX, CORES, Core, CoreSource, core_name, find_core

DEFAULTS: settings.Flat = {"log.media": False}
ENV_SETTINGS = ("env_kwargs.", "wrappers", "pixels")  # these may change the spaces


class Study(NamedTuple):
    """The part of a comparison that is on one env."""

    source: Source
    design: Design
    arm_spaces: list[Spaces]
    may_copy: bool
    cores: dict[str, Core]  # by name

    def list_arms(self) -> list[tuple[Config, Spaces]]:
        return [(cell.config(), spaces) for cell, spaces in zip(self.design.cells(), self.arm_spaces, strict=False)]

    def job(self, cell: Cell, place: Path) -> Job:
        name = cell.settings["core"]
        core = self.cores[name] if name.startswith(CLASS_PREFIX) else name  # only a script's class must travel whole
        return Job(cell, place.resolve() / cell.name, self.source.portable(), core)


def compare(
    env: EnvSource | Sequence[EnvSource],
    *,
    horizons: Iterable[int] | None = None,
    cores: Iterable[CoreSource] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = 8,
    solved: float | None = None,
    logdir: str | Path | None = None,
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    config: str | Path | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Comparison:
    """Train every mix of horizons, cores, values in `vary` and seeds, on an env or a list of them, and report.

    A core is a name, or a subclass of `Transition`.
    The same call continues an unfinished study. `solved` is the return that counts as solving the task.
    `slurm` holds submitit's options, and may be empty. Other keywords are settings, as for `train`.
    A run that fails is listed in the result's `problems`.
    """
    if jobs is not None and jobs < 1:
        raise UsageError(f"jobs is {jobs}, but it should be at least 1")
    sources, axes = _identify(env), list_axes(horizons, cores, vary or {}, fixed=settings.flatten(overrides))
    several = len(sources) > 1
    studies = [_plan(source, config, overrides, axes, seeds, solved) for source in sources]
    designs = [study.design for study in studies]
    if (runs := len(designs) * len(designs[0].cells())) > MOST_RUNS:
        raise UsageError(f"{len(designs)} envs make {runs:,} runs; a comparison can have up to {MOST_RUNS:,}")
    default = suite.default_folder(designs) if several else designs[0].default_folder()
    folder = default if logdir is None else Path(logdir).expanduser()
    alone = jobs is None and slurm is None and not all(study.may_copy for study in studies)
    sizes = [arm for study in studies for arm in study.list_arms()]
    workers = plan_workers(sizes, 1 if alone else jobs) if slurm is None else []
    for study in studies:
        for each, spaces in study.list_arms():
            if slurm is not None:  # `plan_workers` has not refused impossible sizes
                memory.needs(each, spaces)
            require_sound_core(each, spaces, study.cores[each.core])
    executor = None if slurm is None else cluster.make_executor(folder, slurm)

    with claim(folder), StopRequest(STOPPED) as stop:
        all_jobs = _record(studies, folder)
        pending = [job for job in all_jobs if not job.finished()]
        if progress:
            print(_opening(designs, folder, len(pending), workers, alone), file=sys.stderr)
        runner = LocalRunner(pending, workers) if executor is None else cluster.SlurmRunner(pending, executor)
        with closing(runner):
            _watch(runner.active, all_jobs, stop.poll, progress)
        return report_suite(folder) if several else report_comparison(folder, load_results(folder))


def _identify(env: EnvSource | Sequence[EnvSource]) -> list[Source]:
    several = isinstance(env, list | tuple) and not isinstance(env, Source)
    sources = [identify(each) for each in (env if several else [env])]  # type: ignore[arg-type, union-attr]
    names = [source.name for source in sources]
    if not names:
        raise UsageError("name an env, as in `steadydream compare CartPole-v1 --horizons 3 15`")
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"the env {twice[0]} is given twice")
    if any(source.is_object for source in sources):
        raise UsageError("each run of a comparison makes its own env: pass a name or a function, not an env object")
    return sources


def _plan(
    source: Source,
    file_or_preset: str | Path | None,
    overrides: dict[str, Any],
    axes: dict[str, list[Any]],
    seeds: int,
    solved: float | None,
) -> Study:
    """A study's runs differ from a single run in three defaults: one thread, no media, regular evaluations."""
    # The env is tried before the study starts, so it needs a value for each of its arguments that varies.
    tried = {name: values[0] for name, values in axes.items() if name.startswith(ENV_SETTINGS)}
    chosen = (settings.read(file_or_preset) if file_or_preset else {}) | settings.flatten({"threads": 1} | overrides)
    with plan_new(source, None, chosen | tried, DEFAULTS) as plan:
        require_work(plan)
        config, env = plan.config, plan.copies.first.env
        config = settings.change(config, {"eval.every": config.eval.every or max(1, config.steps // EVALUATION_COUNT)})
        cores = {config.core: plan.core}
        if "core" in axes:
            cores = {core_name(each): find_core(each) for each in axes["core"]}
            axes = axes | {"core": list(map(core_name, axes["core"]))}
        if cores.keys() - CORES.keys() and (config.device == "cpu" or not torch.cuda.is_available()):
            config = settings.change(config, {"capture": False})  # ours alone would get a tape, and look faster
        design = make_design(config, axes, seeds, plan.copies.reward_threshold if solved is None else solved)
        design.code = fingerprint([env.unwrapped.spec, made_with(env), *map(type, layers(env))])
        design.core_code = {name: fingerprint(core) for name, core in cores.items() if name not in CORES}
        may_copy = plan.may_copy and "wrappers" not in axes
    arm_spaces = _apply_arm_defaults(design, source, chosen, plan, axes.keys())
    return Study(source, design, arm_spaces, may_copy, cores)


def _apply_arm_defaults(
    design: Design, source: Source, chosen: settings.Flat, first_plan: Plan, varied: Container[str]
) -> list[Spaces]:
    """Record in `design` the settings that `train` would give each arm. Returns the spaces of each arm."""
    plans: dict[str, Plan] = {}  # one for each variant of the env
    chosen, arm_spaces = chosen | {"env": source.name, "core": first_plan.config.core}, []
    for levels in design.arms():
        values = {name: value for name, value in design.values(levels).items() if name in varied}
        env_values = {name: value for name, value in values.items() if name.startswith(ENV_SETTINGS)}
        if (key := json.dumps(env_values)) not in plans:
            plans[key] = _plan_variant(source, chosen | env_values, first_plan) if plans else first_plan
        plan = plans[key]
        config = apply_defaults(chosen | {"action_masks": plan.config.action_masks} | values, plan.spaces, DEFAULTS)
        changes = {name: new for name, (_, new) in settings.differences(first_plan.config, config).items()}
        changes = {name: value for name, value in changes.items() if name not in values}
        if shared := [name for name in changes if name in SHARED]:
            raise UsageError(
                f"the default {shared[0]} differs between the arms, which must share it: set --{shared[0]}"
            )
        if changes:
            design.arm_settings[design.get_arm_key(levels)] = changes
        arm_spaces.append(plan.spaces)
    return arm_spaces


def _plan_variant(source: Source, chosen: settings.Flat, fallback: Plan) -> Plan:
    """An arm whose env cannot be made fails in its own runs, which the report names."""
    with suppress(UsageError, RunError), plan_new(source, None, chosen | {"core": fallback.core}, DEFAULTS) as plan:
        return plan
    return fallback


def _record(studies: list[Study], folder: Path) -> list[Job]:
    """Write the designs once all fit what is there, and return every job. Those that failed get another try."""
    envs = suite.Suite(envs=[study.source.name for study in studies])
    places = [folder / name for name in envs.subfolders()] if len(studies) > 1 else [folder]
    jobs = []
    for study, place in zip(studies, places, strict=True):
        study.design.check(place)
        jobs += [study.job(cell, place) for cell in study.design.cells()]
    for job in jobs:
        if reason := mismatch(job.cell, job.folder):
            raise UsageError(
                f"{job.folder} was made with other settings: {reason}. Move it away, or choose another --logdir."
            )
    if len(studies) > 1:
        envs.write(folder)
    for study, place in zip(studies, places, strict=True):
        study.design.write(place)
    for job in jobs:
        (job.folder / FAILURE_NAME).unlink(missing_ok=True)
    return sorted(jobs, key=lambda job: job.cell.seed)


def _opening(designs: list[Design], folder: Path, pending: int, workers: list[str], alone: bool) -> str:
    design = designs[0]
    seeds, comparisons = len(design.seeds), len(design.contrasts())
    total = seeds * len(design.arms()) * len(designs)
    shared = {
        name: values for name, values in design.axes.items() if all(each.axes[name] == values for each in designs)
    }
    axes = " x ".join(f"{name} {', '.join(map(str, values))}" for name, values in shared.items())
    steps = " or ".join(f"{count:,}" for count in sorted({each.base["steps"] for each in designs}))
    where = f"{len(workers)} at a time on {', '.join(sorted(set(workers)))}" if workers else "through submitit"
    lines = [
        f"Comparing on {', '.join(each.base['env'] for each in designs)}: {axes} x {seeds} seeds",
        f"  runs      {total:,} of {steps} steps, {pending:,} still to do, {where}",
        f"  watch     {shell('tensorboard', '--logdir', folder)}",
    ]
    if differing := sorted({name for each in designs for arm in each.arm_settings.values() for name in arm}):
        lines.append(f"  defaults  as in `train`, the arms also differ in {', '.join(differing)}; set any to fix it")
    if alone:
        lines.append("  note      if copies of your env cannot disturb each other, --jobs N runs several at a time")
    if (best := statistics.best_p_value(seeds, comparisons)) >= statistics.LEVEL:
        lines.append(
            f"  warning   too few seeds to show any difference: with {seeds}, the corrected p is at best {best:.2g}. "
            f"Use --seeds {statistics.seeds_needed(comparisons)} or more."
        )
    return "\n".join(lines)


def _watch(active: Callable[[], list[Job]], jobs: list[Job], poll: Callable[[], None], progress: bool) -> None:
    """The bar counts updates, which take most of the time and are not spread evenly over the steps."""

    def count_done(job: Job) -> int:
        config = configs[job.folder]
        return round(
            count_updates(config, config.steps if job.folder in ended else min(config.steps, last_step(job.folder)))
        )

    configs, ended = {job.folder: job.cell.config() for job in jobs}, {job.folder for job in jobs if job.finished()}
    done = {job.folder: count_done(job) for job in jobs}
    total = sum(round(count_updates(config, config.steps)) for config in configs.values())
    watched: list[Job] = []
    with progress_bar(
        progress, total=total, initial=sum(done.values()), unit="update", unit_scale=True, smoothing=0
    ) as bar:
        while True:
            poll()
            before, watched = watched, active()
            for job in before:
                if job.ended():
                    ended.add(job.folder)
                done[job.folder] = count_done(job)
            bar.set_postfix_str(f"{len(ended)}/{len(jobs)} runs", refresh=False)
            bar.update(sum(done.values()) - bar.n)
            if not watched:
                return poll()
