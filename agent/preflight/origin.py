"""What a run can start from besides nothing: logged episodes, a teacher, and the weights of another run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium as gym

from steadydream import settings
from steadydream.config import Config
from steadydream.envs.factory import is_builtin_simulator
from steadydream.envs.sources import EnvSource
from steadydream.errors import UsageError
from steadydream.logs.datasets import open_dataset, recover_env, warn_of_other_kwargs
from steadydream.logs.episodes import Logs, read_episodes
from steadydream.preflight.plan import WEIGHT_SHAPES, Plan, plan_new, require_spaces
from steadydream.records import Origin
from steadydream.storage import checkpoint
from steadydream.transition.cores import core_name, is_same_core

INHERITED = (*WEIGHT_SHAPES, "pixels", "action_masks", "action_repeat")
UPDATES_PER_ROOT, LEAST_UPDATES, MOST_UPDATES = 15, 500, 20_000  # for the square root of the number of decisions


class Teacher(Protocol):
    def reset(self) -> object: ...

    def act(self, observation: Any) -> Any: ...


class Start(NamedTuple):
    """What a `Plan` does not hold, since the run does not store it as it is."""

    logs: Logs | None = None
    teacher: Teacher | None = None
    init: checkpoint.Checkpoint | None = None


@contextmanager
def plan_start(
    env: EnvSource | None,
    file_or_preset: str | Path | None,
    overrides: dict[str, Any],
    data: Any,
    teacher: Teacher | None,
    init: str | Path | None,
) -> Iterator[tuple[Plan, Start]]:
    """Like `plan_new`, with the presets for such starts."""
    chosen = (settings.read(file_or_preset) if file_or_preset else {}) | settings.flatten(overrides)
    saved, data = None if init is None else checkpoint.load(init), open_dataset(data)
    if data is not None and env is None and "env" not in chosen:
        env, with_env = recover_env(data)
        chosen = with_env | chosen
    if saved:
        chosen = _inherit(saved.config, chosen)
    kinds = {"init": saved, "teacher": teacher is not None, "logs": data is not None and teacher is None}
    is_careful = data is not None or teacher is not None
    defaults = settings.preset("careful") if is_careful else _ways_of_learning(saved.config) if saved else {}
    defaults |= {name: value for kind in kinds if kinds[kind] for name, value in settings.preset(kind).items()}
    with plan_new(env, None, chosen, defaults, saved.spaces if saved else None) as plan:
        config, logs = plan.config, None
        if saved:
            config = settings.change(config, {"action_masks": saved.config.action_masks})
            require_spaces(plan.copies.first.env, saved.spaces, f"{init} was trained on")
        if data is not None:
            logs = read_episodes(data, plan.spaces, config.action_repeat, config.action_masks is not False)
            warn_of_other_kwargs(data, config.env, config.env_kwargs)
        if not (config.steps or _may_evaluate(plan, chosen)):
            config = settings.change(config, {"eval.episodes": None})
        origin = Origin(math.ceil(len(logs.rows.first) / config.envs) if logs else 0, teacher is not None, bool(saved))
        plan = plan._replace(config=_fit_to_data(config, origin, logs, chosen), origin=origin)
        require_teacher(plan, teacher, 0)
        yield plan, Start(logs, teacher, saved)


def require_teacher(plan: Plan, teacher: Teacher | None, steps: int) -> None:
    """For a run that has made so many steps."""
    config = plan.config
    if teacher is None:
        if plan.origin.taught and steps < min(config.prefill, config.steps):
            raise UsageError(
                f"a teacher collects this run's first {config.prefill:,} steps. Pass it again, as teacher="
            )
    elif not plan.origin.taught:
        raise UsageError("this run began without a teacher. Train a new one with teacher= and init=")
    elif isinstance(teacher, type) or not all(callable(getattr(teacher, name, None)) for name in ("reset", "act")):
        raise UsageError(f"teacher must be an object with reset() and act(observation), not {teacher!r}")
    elif config.envs > 1 or config.env_processes:
        raise UsageError("a teacher controls one env in this process, so envs and env_processes cannot ask for more")
    elif not plan.origin.logged and config.prefill <= config.replay.length * config.action_repeat:
        raise UsageError(f"prefill is {config.prefill}, which leaves the teacher too few steps to learn from")


def _may_evaluate(plan: Plan, chosen: settings.Flat) -> bool:
    """Whether a run with steps=0 may send actions to its env: if the user asks for that, or it is only a simulator."""
    if "eval.episodes" in chosen or plan.config.eval_every:
        return True
    env_id = plan.config.eval.env
    is_builtin_id = env_id in gym.registry and str(gym.registry[env_id].entry_point).startswith("gymnasium.envs.")
    return is_builtin_simulator(plan.copies.first.env) and (env_id is None or is_builtin_id)


def _ways_of_learning(saved: Config) -> settings.Flat:
    """The critic's values are those of these settings."""
    flat = settings.flatten(saved.model_dump())
    return {name: flat[name] for name in flat if name.startswith(("horizon", "behavior.", "model.", "transition."))}


def _inherit(saved: Config, chosen: settings.Flat) -> settings.Flat:
    """The settings that the weights depend on."""
    flat = settings.flatten(saved.model_dump())
    inherited = {name: flat[name] for name in INHERITED}
    wanted = settings.change(saved, {name: chosen[name] for name in INHERITED if name in chosen})
    for name, (old, new) in settings.differences(saved, wanted).items():
        raise UsageError(f"{name} is {new!r}, but the weights of init need {old!r}")
    if not is_same_core(saved.core, name := core_name(chosen.get("core", saved.core))):
        raise UsageError(f"core is {name}, but the weights of init need {saved.core}")
    return inherited | {"core": saved.core} | chosen


def _fit_to_data(config: Config, origin: Origin, logs: Logs | None, chosen: settings.Flat) -> Config:
    changes: settings.Flat = {}
    rows = origin.logged * config.envs
    if logs:
        if origin.logged <= config.replay.length and not origin.taught:
            least = config.envs * (config.replay.length + 1)
            raise UsageError(f"the logs hold {len(logs.rows.first)} observations, and learning needs at least {least}")
        if "replay.capacity" not in chosen:
            changes["replay.capacity"] = config.replay.capacity + rows
        elif config.replay.capacity < rows:
            raise UsageError(f"replay.capacity is {config.replay.capacity:,}, but the logs need {rows:,}")
        if logs.has_masks and config.action_masks is None and not origin.inherited:
            changes["action_masks"] = True
    rows += origin.taught * config.prefill // config.action_repeat
    if rows and config.offline_updates is None:
        changes["offline_updates"] = min(MOST_UPDATES, max(LEAST_UPDATES, round(UPDATES_PER_ROOT * rows**0.5)))
    return settings.change(config, changes)
