"""Everything that can be checked before a run writes anything: settings, env, device and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from steadydream import settings
from steadydream.behavior.losses import get_loss_scales
from steadydream.config import Config
from steadydream.envs.copies import AnyStream, Copies
from steadydream.envs.factory import EnvFactory
from steadydream.envs.generators import TRAINING_SEEDS, derive_seed
from steadydream.envs.sources import Env, EnvSource, Source, identify, needs_python
from steadydream.envs.spaces import Spaces
from steadydream.errors import UsageError
from steadydream.preflight.acceleration import use_bfloat16
from steadydream.preflight.capacity import compute_capacity
from steadydream.records import Origin
from steadydream.transition.contract import check_contract
from steadydream.transition.cores import CORES, Core, CoreSource, core_name, find_core, is_same_core
from steadydream.world.stochastic import Stochastic

# These and the core fix the shapes of the weights.
WEIGHT_SHAPES = (
    *(f"model.{name}" for name in ("state", "latent", "latents", "classes", "units", "layers", "prior_layers")),
    *(f"model.{name}" for name in ("encoder_layers", "decoder_layers", "blocks", "channels", "bins")),
    *(f"model.{name}" for name in ("history", "linear_plant", "layer_norm", "readout", "critics", "keypoints")),
    *("model.critic_memory", "model.history_decay"),
    *(f"transition.{name}" for name in ("form", "metric", "units", "heads")),
    "behavior.reference",
)
# With those that fix the meaning of the replay or of the optimiser's state. Others may change on resuming.
FIXED = (
    *WEIGHT_SHAPES,
    *("env", "env_kwargs", "wrappers", "pixels", "action_masks", "seed", "envs", "action_repeat", "model.optimizer"),
)
STOCK_EVALUATION_ENVS, MOST_ACTIONS = 10, 10_000


class Plan(NamedTuple):
    """`config.env` names the env that `copies` makes, and `config.core` names `core`."""

    config: Config
    core: Core
    copies: Copies
    origin: Origin = Origin()

    @property
    def spaces(self) -> Spaces:
        return self.copies.first.spaces

    @property
    def has_env(self) -> bool:
        """One that can be stepped."""
        env = self.copies.first.env
        return "step" in vars(env) or type(env).step is not gym.Env.step

    @property
    def may_copy(self) -> bool:
        """Whether copies beyond `envs` are known not to disturb each other."""
        return self.copies.first.is_stock or (self.config.eval.envs or 0) > 1

    @property
    def has_evaluation_copies(self) -> bool:
        """If not, evaluation uses the training copies between their episodes."""
        return self.may_copy or self.config.eval.env is not None

    @property
    def evaluation_envs(self) -> int:
        config = self.config
        most = config.eval.envs or (STOCK_EVALUATION_ENVS if self.copies.first.is_stock else config.envs)
        return min(most, config.eval_episodes)

    def open_evaluation_streams(self) -> list[AnyStream]:
        """Further copies of the env, or of `eval.env`. They are closed with `copies`."""
        config, copies = self.config, self.copies
        if config.eval.env is not None:
            source = identify(config.eval.env)
            copies = copies.add_pool(replace(copies.factory, source=source, kwargs=config.eval.env_kwargs))
            require_spaces(copies.first.env, self.spaces, "the training env has")
        count = self._replace(copies=copies).evaluation_envs
        return copies.open(count, config.action_repeat, config.env_processes)


def make_factory(
    config: Config, env: EnvSource | None = None, render: bool = False, stored_spaces: Spaces | None = None
) -> EnvFactory:
    source, masks = identify(config.env if env is None else env), config.action_masks is not False
    return EnvFactory(
        source, config.env_kwargs, config.wrappers, config.pixels, render, masks, config.seed, stored_spaces
    )


def apply_defaults(chosen: settings.Flat, spaces: Spaces, defaults: settings.Flat) -> Config:
    """Merge the capacity for `spaces`, the action repeat of dm_control, `defaults` and `chosen`, in that order."""
    suite = settings.preset("dmc") if chosen["env"].startswith("dmc:") else {}
    merged = compute_capacity(spaces) | suite | defaults | chosen
    return settings.build({"transition.units": merged["model.units"]} | merged)


@contextmanager
def plan_new(
    env: EnvSource | None,
    file_or_preset: str | Path | None,
    overrides: dict[str, Any],
    defaults: settings.Flat | None = None,
    stored_spaces: Spaces | None = None,
) -> Iterator[Plan]:
    """The capacity for the env's spaces, `defaults`, the user's file, then the user's overrides."""
    chosen = (settings.read(file_or_preset) if file_or_preset else {}) | settings.flatten(overrides)
    source = None if env is None else identify(env)
    if source:
        chosen["env"] = source.name
    given_core = chosen.get("core", Config.model_fields["core"].default)
    core, chosen["core"] = find_core(given_core), core_name(given_core)
    first_guess = settings.build(chosen)
    if source and source.is_object:
        require_one_copy(first_guess)
        if first_guess.env_kwargs:
            raise UsageError("env_kwargs cannot reach an env object, which is already made")
    with Copies(make_factory(first_guess, source, stored_spaces=stored_spaces)) as copies:
        spaces = copies.first.spaces
        if spaces.action.size > MOST_ACTIONS:
            raise UsageError(
                f"the action space has {spaces.action.size:,} values or entries, and the limit is {MOST_ACTIONS:,}. "
                "If each value combines several choices, make it a MultiDiscrete."
            )
        config = apply_defaults(chosen, spaces, defaults or {})
        may_reset = config.steps and Plan(config, core, copies).has_env
        first_seed = derive_seed(config.seed, TRAINING_SEEDS, 0, 0)
        if spaces.action.choices and config.action_masks is None and may_reset and copies.first.offers_mask(first_seed):
            config = settings.change(config, {"action_masks": True})
        yield Plan(config, core, copies)


@contextmanager
def plan_again(
    saved: Config, saved_spaces: Spaces, env: EnvSource | None, changes: settings.Flat, render: bool = False
) -> Iterator[Plan]:
    """`changes` may hold the run's core as a class, or by another name."""
    given_core = changes.get("core", saved.core)
    core = same_core(saved, given_core)
    config = settings.change(saved, changes | {"core": core_name(given_core)})
    for name, (old, new) in settings.differences(saved, config).items():
        if name in FIXED or name.partition(".")[0] in FIXED:
            raise cannot_change(name, old, new)
    source = identify(config.env if env is None else env)
    with Copies(make_factory(config, source, render, saved_spaces)) as copies:
        require_spaces(copies.first.env, saved_spaces, "this run was trained on")
        yield Plan(settings.change(config, {"env": source.name}), core, copies)


@contextmanager
def plan_playing(
    saved: Config,
    saved_spaces: Spaces,
    env: EnvSource | None,
    core: CoreSource | None,
    changes: settings.Flat,
    render: bool = False,
) -> Iterator[Plan]:
    """For playing a stored policy, which one env object can do, however many copies trained it."""
    source = None if env is None else identify(env)
    changes = changes | {"core": core or saved.core}
    if source:  # it replaces eval.env too
        changes |= {"eval.env": None, "eval.env_kwargs": {}}
    alone = {"eval.envs": 1, "env_processes": False} if source and source.is_object else {}
    with plan_again(saved, saved_spaces, source, changes | alone, render) as plan:
        yield plan


def require_spaces(env: Env, saved: Spaces, whose: str) -> None:
    if mismatch := saved.find_mismatch(env):
        role, old, new = mismatch
        raise UsageError(f"the env's {role} space is now {new}, but {whose} {old}")


def require_work(plan: Plan) -> None:
    """That the run has something to learn from, and an env if it needs one."""
    config, origin = plan.config, plan.origin
    if not config.steps and not origin.logged:
        raise UsageError("steps is 0, but it should be at least 1 unless there is logged data to learn from")
    if config.offline_updates and not (origin.logged or origin.taught):
        raise UsageError("offline_updates needs logged data or a teacher")
    if not plan.has_env and (config.steps or config.eval_episodes):
        raise UsageError(
            "this run has only the spaces of an env, so steps and eval.episodes must be 0. Or name an env, "
            "as ENV, --env or `env=`."
        )


def require_one_copy(config: Config) -> None:
    asking = {"envs": config.envs > 1, "eval.envs": (config.eval.envs or 0) > 1, "env_processes": config.env_processes}
    if names := [name for name in asking if asking[name]]:
        raise UsageError(
            f"an env object is the only copy, so {names[0]} cannot ask for more. Pass a function that makes new ones."
        )


def require_same_id(saved: Config, source: Source) -> None:
    """Two ids are two envs. What a function or an object stands for, only the user knows."""
    old, new = (name if name.startswith("dmc:") else name.rpartition(":")[2] for name in (saved.env, source.name))
    if old != new and not needs_python(saved.env) and not needs_python(source.name):
        raise cannot_change("env", saved.env, source.name)


def same_core(saved: Config, given: CoreSource) -> Core:
    if not is_same_core(saved.core, core_name(given)):
        raise UsageError(
            f"core cannot change within a run: this one was trained with {saved.core}, not {core_name(given)}"
        )
    return find_core(given)


def require_sound_core(config: Config, spaces: Spaces, core: Core) -> None:
    """Ours are checked by the tests."""
    if core not in CORES.values():
        latent = Stochastic(config.model, spaces.observation)
        bfloat16 = use_bfloat16(config, torch.device("cpu"))
        check_contract(core, config, latent.size, spaces.action.size, get_loss_scales(config, spaces), bfloat16)


def cannot_change(name: str, old: object, new: object) -> UsageError:
    return UsageError(f"{name} cannot change within a run (it was {old!r}, not {new!r}); train a new run for that")


def pick_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if count else "cpu")
    if name != "cuda" and not (name.startswith("cuda:") and name[5:].isdigit()):
        raise UsageError(f"device is {name!r}, but it should be auto, cpu, cuda or cuda:N")
    if int(name[5:] or 0) >= count:
        raise UsageError(f"device is {name}, but torch finds {count} GPUs. Use --device cpu, or a CUDA build of torch.")
    return torch.device(name)
