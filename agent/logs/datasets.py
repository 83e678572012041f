"""Minari data sets on this machine, and the env that one stands for."""

import json
from pathlib import Path
from typing import Any, TypeGuard

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from steadydream.envs.sources import EnvSource, stand_in
from steadydream.errors import UsageError, reason, warn
from steadydream.settings import Flat


def open_dataset(data: Any) -> Any:
    """The data set of an id or a folder. Anything else is episodes already."""
    if not isinstance(data, str | Path):
        return data
    path = Path(data).expanduser()
    if path.is_file():
        raise UsageError(f"{path} is a file, but data is a Minari id or folder. Make episodes of a table in Python")
    try:
        import minari
    except ModuleNotFoundError as error:
        raise UsageError("Minari data sets need the minari extra: pip install 'steadydream[minari]'") from error
    try:
        if path.is_dir():
            return minari.MinariDataset(path / "data" if (path / "data").is_dir() else path)
        return minari.load_dataset(str(data))
    except FileNotFoundError as error:
        raise UsageError(f"{data} is neither a Minari data set's folder nor an id in `minari list local`") from error
    except Exception as error:  # damage can surface as almost any error
        raise UsageError(f"{data} cannot be read as a Minari data set: {reason(error)}") from error


def recover_env(dataset: Any) -> tuple[EnvSource, Flat]:
    """The dataset's env and its settings, if it is registered and unwrapped. Otherwise an env with only the spaces."""
    if not hasattr(dataset, "observation_space"):
        raise UsageError("episodes do not say what their spaces are, so name an env too")
    spec = dataset.env_spec
    if not _is_recoverable(spec):
        return stand_in(dataset.id, dataset.observation_space, dataset.action_space), {}
    recovered: Flat = {f"env_kwargs.{name}": value for name, value in _get_kwargs(spec).items()}
    evaluation_spec = getattr(dataset, "_eval_env_spec", None)  # Minari has no public accessor
    if evaluation_spec and not _is_recoverable(evaluation_spec):
        warn(
            f"the dataset's evaluation env, {evaluation_spec.id}, is unregistered or has wrappers, so the run is not "
            "evaluated by default. Pass dataset.recover_environment(eval_env=True) to steadydream.evaluate, as env=."
        )
        recovered["eval.episodes"] = 0
    elif evaluation_spec and (evaluation_spec.id, _get_kwargs(evaluation_spec)) != (spec.id, _get_kwargs(spec)):
        recovered |= {"eval.env": evaluation_spec.id, "eval.env_kwargs": _get_kwargs(evaluation_spec)}
    return spec.id, recovered


def warn_of_other_kwargs(dataset: Any, env_id: str, env_kwargs: dict[str, Any]) -> None:
    """For a dataset that was recorded on the named env, but with other arguments."""
    spec = getattr(dataset, "env_spec", None)
    if not _is_recoverable(spec) or spec.id != env_id.rpartition(":")[2]:
        return
    if differing := {name: value for name, value in _get_kwargs(spec).items() if env_kwargs.get(name, ...) != value}:
        warn(f"the dataset was recorded with env_kwargs {differing}, which this run's {env_id} does not have")


def _is_recoverable(spec: EnvSpec | None) -> TypeGuard[EnvSpec]:
    return spec is not None and spec.id in gym.registry and not spec.additional_wrappers


def _get_kwargs(spec: EnvSpec) -> dict[str, Any]:
    """The arguments of `gym.make` in which `spec` differs from the registered env."""
    registered = gym.spec(spec.id)
    defaults = json.loads(json.dumps(registered.kwargs, default=repr))  # as the dataset's are stored
    kwargs = {name: value for name, value in spec.kwargs.items() if defaults.get(name, ...) != value}
    kwargs.pop("render_mode", None)
    if spec.max_episode_steps != registered.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1  # None would select the registered limit
    return kwargs
