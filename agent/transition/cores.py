"""The table of cores, and the names that a run records for a user's own."""

import re

from steadydream.errors import UsageError, suggest
from steadydream.imports import import_named, importable_name
from steadydream.transition.base import Transition
from steadydream.transition.contractive import ContractiveTransition
from steadydream.transition.controls import GRUWithEnsemble, ShuffledTransition
from steadydream.transition.gated import GatedTransition
from steadydream.transition.gru import GRUTransition

Core = type[Transition]
CoreSource = str | Core

CORES: dict[str, Core] = {
    "gated": GatedTransition,
    "contractive": ContractiveTransition,
    "gru": GRUTransition,
    "gru-ensemble": GRUWithEnsemble,
    "gated-shuffled": ShuffledTransition,
}
CLASS_PREFIX = "class:"  # of one that no other process can import, as it is defined in a script or a function


def core_name(source: CoreSource) -> str:
    if isinstance(source, str):
        return source
    _require_subclass(source, "core")
    for name, core in CORES.items():
        if source is core:
            return name
    importable = importable_name(source)
    if importable and not importable.startswith(("__main__:", "__mp_main__:")):
        return importable
    return CLASS_PREFIX + source.__name__


def find_core(source: CoreSource) -> Core:
    """It imports the module of a `module:Name`."""
    if not isinstance(source, str):
        return _require_subclass(source, "core")
    if source in CORES:
        return CORES[source]
    if source.startswith(CLASS_PREFIX):
        name = class_name(source)
        raise UsageError(
            f"the core {name} was defined in a script. Pass it again: core={name} in Python, or --core MODULE:{name}"
        )
    if ":" not in source:
        raise UsageError(
            f"core is {source!r}, but it should be {', '.join(map(repr, CORES))}, or module:Name for your own."
            + suggest(source, CORES)
        )
    return _require_subclass(import_named(source, "core"), f"the core {source}")


def class_name(name: str) -> str:
    return re.split("[:.]", name)[-1]


def is_same_core(name: str, other: str) -> bool:
    """A user's class may have moved to another module."""
    return name == other or (":" in name and ":" in other and class_name(name) == class_name(other))


def _require_subclass(found: object, label: str) -> Core:
    if isinstance(found, type) and issubclass(found, Transition):
        return found
    if isinstance(found, Transition):
        raise UsageError(f"{label} is an instance, but each run makes its own: pass the class, {type(found).__name__}")
    raise UsageError(f"{label} is {found!r}, but it should be a subclass of steadydream.Transition")
