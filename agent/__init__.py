"""A Dreamer-style agent with a gated contractive core. See `train`, `load`, `GatedTransition` and `Transition`."""

import importlib
from typing import TYPE_CHECKING, Any

from steadydream.errors import RunError, UsageError

if TYPE_CHECKING:
    from steadydream.api import evaluate, export, load, resume, train
    from steadydream.policy import Policy
    from steadydream.studies.comparison.study import compare
    from steadydream.studies.inspection.study import inspect
    from steadydream.studies.report import report
    from steadydream.studies.stability.study import stability
    from steadydream.transition.base import Step, Transition
    from steadydream.transition.gated import GatedTransition
    from steadydream.transition.with_ensemble import WithEnsemble

__all__ = [
    "GatedTransition",
    "Policy",
    "RunError",
    "Step",
    "Transition",
    "UsageError",
    "WithEnsemble",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "load",
    "report",
    "resume",
    "stability",
    "train",
]

# Imported on first use, so that `--help` and the envs' own processes do not wait for torch.
_HOMES = {
    **dict.fromkeys(["evaluate", "export", "load", "resume", "train"], "api"),
    "compare": "studies.comparison.study",
    "report": "studies.report",
    "inspect": "studies.inspection.study",
    "stability": "studies.stability.study",
    "Policy": "policy",
    "GatedTransition": "transition.gated",
    "Step": "transition.base",
    "Transition": "transition.base",
    "WithEnsemble": "transition.with_ensemble",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steadydream' has no attribute {name!r}")
    return getattr(importlib.import_module(f"steadydream.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
