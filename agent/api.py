"""The functions that users call, from Python or through the command."""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from steadydream import settings
from steadydream.config import EVALUATION_EPISODES
from steadydream.envs.sources import LOGS_PREFIX, EnvSource, identify, needs_python, stand_in
from steadydream.errors import UsageError
from steadydream.evaluation.episodes import Evaluation, film, first_episode, run_episodes
from steadydream.exporting.graph import to_onnx
from steadydream.files import atomic, claim, fresh_folder, shell, write_text
from steadydream.modes import default_modes, forked_random, threads
from steadydream.monitoring import console, media
from steadydream.monitoring.logger import METRICS_NAME
from steadydream.monitoring.summary import SUMMARY_NAME, Run
from steadydream.policy import Policy
from steadydream.preflight import acceleration, memory
from steadydream.preflight.origin import Start, Teacher, plan_start, require_teacher
from steadydream.preflight.plan import (
    Plan,
    pick_device,
    plan_again,
    plan_playing,
    require_one_copy,
    require_same_id,
    require_sound_core,
    require_work,
    same_core,
)
from steadydream.records import Origin
from steadydream.signals import StopRequest
from steadydream.storage import checkpoint
from steadydream.storage.checkpoint import Checkpoint
from steadydream.training.evaluator import keep_closing_policy
from steadydream.training.reporter import Callback
from steadydream.training.trainer import Trainer
from steadydream.transition.cores import CORES, CoreSource, class_name

MOST_VIDEO_FRAMES = 1_000


def train(
    env: EnvSource | None = None,
    *,
    core: CoreSource | None = None,
    logdir: str | Path | None = None,
    config: str | Path | None = None,
    data: Any = None,
    teacher: Teacher | None = None,
    init: str | Path | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Run:
    """Train a new agent on `env`: a name, a function that returns a new Gymnasium env, or an env, which stays open.

    `core` is a name, or a subclass of `Transition`.
    `config` is a settings file or a preset. Any setting can be a keyword: `steps=3_000, model={"units": 128}`.
    `logdir` defaults to a new folder under runs/. `callback(step, scalars)` gets each logged record, and ends the run
    by returning True.

    It can start from `data`, which is a list of episodes or a Minari data set, its id or its folder; from a `teacher`,
    whose `reset` and `act` collect the prefill; and from the weights of the run `init`.
    """
    _require_callable(callback)
    if core is not None:
        overrides["core"] = core
    with plan_start(env, config, overrides, data, teacher, init) as (plan, start):
        device = pick_device(plan.config.device)
        _require_ready(plan, device)
        folder = fresh_folder(plan.config.env) if logdir is None else Path(logdir).expanduser()
        with claim(folder):
            _refuse_to_overwrite(folder)
            return _run(plan, folder, device, start, None, callback, progress)


def resume(
    logdir: str | Path,
    *,
    env: EnvSource | None = None,
    core: CoreSource | None = None,
    teacher: Teacher | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Run:
    """Continue a run, up to a new total of `steps` if given.

    `env` is needed only if it was a function or an object, `core` if it cannot be imported, and `teacher` if
    the prefill is not complete.
    Settings come from the checkpoint, then from the folder's config.yaml, then from the keywords.
    """
    _require_callable(callback)
    if name := next((each for each in ("data", "init") if each in overrides), None):
        raise UsageError(f"{name} is for a new run. To add logs to this one's weights, use train(init=..., data=...)")
    folder = Path(logdir).expanduser()
    folder = folder.parent if folder.name == checkpoint.NAME else folder
    if folder.name == checkpoint.BEST_NAME:
        raise UsageError(f"{folder} holds only a policy. To train on, resume its folder, {folder.parent}")
    if not (folder / checkpoint.NAME).is_file():
        raise UsageError(f"{folder} is not a run's folder: it has no {checkpoint.NAME}")
    with claim(folder):
        saved = checkpoint.load(folder)
        if env is None and saved.config.env.startswith(LOGS_PREFIX):
            env = stand_in(saved.config.env, saved.spaces.observation.space, saved.spaces.action.space)
        source = identify(saved.config.env if env is None else env)
        require_same_id(saved.config, source)
        changes = _edited_settings(folder, saved) | settings.flatten(overrides)
        if core is not None:
            changes["core"] = core
        with plan_again(saved.config, saved.spaces, source, changes) as planned:
            plan = planned._replace(origin=Origin(**saved.training["origin"]))
            require_teacher(plan, teacher, saved.steps)
            if source.is_object:
                require_one_copy(plan.config)
            if plan.config.steps < min(saved.steps, saved.config.steps):
                raise UsageError(
                    f"steps is the new total, and this run has already made {saved.steps:,}, "
                    f"more than {plan.config.steps:,}"
                )
            device = pick_device(plan.config.device)
            _require_ready(plan, device)
            return _run(plan, folder, device, Start(teacher=teacher), saved, callback, progress)


@default_modes()
def load(path: str | Path, device: str = "cpu", *, core: CoreSource | None = None) -> Policy:
    """The policy of a run's folder or of a checkpoint file. It imports nothing that the file names."""
    saved = checkpoint.load(path)
    if core is None and saved.config.core not in CORES:
        raise UsageError(
            f"this run has a core of your own, {saved.config.core}, and load imports nothing that a file names. "
            f"Pass it: load(path, core={class_name(saved.config.core)})"
        )
    agent = saved.make_agent(same_core(saved.config, core or saved.config.core))
    return Policy(agent.to(pick_device(device)))


def evaluate(
    path: str | Path,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    video: str | Path | None = None,
    env: EnvSource | None = None,
    core: CoreSource | None = None,
) -> Evaluation:
    """Score a run on episodes that training never saw. `episodes` and `seed` default to the run's own."""
    saved = checkpoint.load(path)
    if episodes is None:
        episodes = saved.config.eval.episodes or EVALUATION_EPISODES
    seed = saved.config.seed if seed is None else settings.change(saved.config, {"seed": seed}).seed
    if video is not None:
        video = Path(video).expanduser()
        if video.suffix.lower() != ".gif" or not video.parent.is_dir() or video.is_dir():
            raise UsageError(f"video must be a .gif file in a folder that exists, not {video}")
    with plan_playing(
        saved.config, saved.spaces, env, core, {"eval.episodes": episodes}, render=video is not None
    ) as plan:
        config, agent = plan.config, saved.make_agent(plan.core, plan.config)
        if not config.eval_episodes:
            raise UsageError("episodes is 0, but an evaluation needs at least 1")
        streams = plan.open_evaluation_streams()
        with threads(config.threads):
            if video is not None:
                time_steps = first_episode(agent, streams[0], seed)
                encoded = media.gif(film(streams[0], time_steps, MOST_VIDEO_FRAMES))
                with atomic(video) as file:
                    file.write(encoded)
            return run_episodes(agent, streams, seed, time_limit=plan.copies.evaluation_time_limit)


@default_modes()
def export(path: str | Path, file: str | Path, *, core: CoreSource | None = None) -> Path:
    """Write the policy of a run's folder or of a checkpoint file as an ONNX model."""
    file = Path(file).expanduser()
    if file.suffix.lower() != ".onnx" or not file.parent.is_dir() or file.is_dir():
        raise UsageError(f"the model must go to an .onnx file in a folder that exists, not {file}")
    saved = checkpoint.load(path)
    model = to_onnx(saved.make_agent(same_core(saved.config, core or saved.config.core)), saved.masks_observed)
    with atomic(file) as output:
        output.write(model)
    return file


def _require_ready(plan: Plan, device: torch.device) -> None:
    require_work(plan)
    memory.require(plan.config, plan.spaces, device, plan.origin.logged)
    require_sound_core(plan.config, plan.spaces, plan.core)


def _require_callable(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of (step, scalars), not {callback!r}")


def _edited_settings(folder: Path, saved: Checkpoint) -> settings.Flat:
    """Those of config.yaml that differ from the checkpoint's, except an env that the run has moved from or to."""
    if not (folder / settings.FILE_NAME).exists():
        return {}
    edited = settings.read(folder / settings.FILE_NAME)
    if edited.get("env") in saved.training["envs"].values() or needs_python(str(edited.get("env"))):
        del edited["env"]
    stored = saved.stored_settings or {}
    return {name: value for name, value in edited.items() if name not in stored or stored[name] != value}


def _refuse_to_overwrite(folder: Path) -> None:
    if (folder / checkpoint.NAME).exists():
        with suppress(UsageError):
            saved = checkpoint.load(folder)
            if not (saved.steps or saved.training["origin"].get("logged")):  # it failed at once, so nothing is lost
                return
        again = shell("steadydream", "resume", folder)
        raise UsageError(f"{folder} already holds a run. Continue it with `{again}`, or choose another --logdir.")
    for name in (settings.FILE_NAME, METRICS_NAME, SUMMARY_NAME, checkpoint.PREVIOUS_NAME, checkpoint.BEST_NAME):
        if (folder / name).exists():
            raise UsageError(f"training would overwrite {folder / name}; choose another --logdir")


def _run(
    plan: Plan,
    folder: Path,
    device: torch.device,
    start: Start,
    saved: Checkpoint | None,
    callback: Callback | None,
    progress: bool,
) -> Run:
    with ExitStack() as stack:
        message = f"stopped and saved. Continue with: {console.call(plan, 'resume', folder)}"
        stop = stack.enter_context(StopRequest(message))
        stack.enter_context(threads(plan.config.threads))
        stack.enter_context(forked_random(device))
        trainer = Trainer(plan, folder, device, start)
        stack.enter_context(acceleration.keep_freed_memory())
        if saved:
            trainer.restore(saved)
            checkpoint.keep_original(folder, saved)
            if plan.config.steps > saved.steps and plan.config.eval_episodes:
                keep_closing_policy(folder, saved)
        if not saved or saved.config.env != plan.config.env:
            trainer.save()
        (folder / SUMMARY_NAME).unlink(missing_ok=True)
        write_text(folder / settings.FILE_NAME, settings.to_yaml(plan.config.model_dump()))
        if progress:
            opening = console.opening(plan, trainer.agent, folder, trainer.counters.steps, trainer.replay.nbytes)
            print(opening, file=sys.stderr)
        run = trainer.run(stop.poll, callback, progress)
    if progress:
        print(console.closing(plan, run), file=sys.stderr)
    return run
