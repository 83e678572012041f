"""A user's own code, by its name: `module:Name`."""

import importlib
import os
import sys
from functools import reduce
from types import ModuleType
from typing import Any

from steadydream.errors import UsageError, explain, suggest


def importable_name(value: object) -> str | None:
    """None unless the name leads back to this very class or function."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    found = getattr(sys.modules.get(module), name, None)
    return f"{module}:{name}" if found is value and value is not None else None


def import_users_module(module: str, name: str) -> ModuleType:
    """The module of `module:name`, which may be in the working directory."""
    if module.endswith(".py") or "/" in module:
        raise UsageError(f"name the module as in an import: {module.removesuffix('.py').replace('/', '.')}:{name}")
    if os.getcwd() not in sys.path:  # a console script does not have it
        sys.path.insert(0, os.getcwd())
    return importlib.import_module(module)


def import_named(name: str, kind: str) -> Any:
    """`kind` says what it is to be, for the messages."""
    module_name, _, attribute = name.partition(":")
    try:
        module = import_users_module(module_name, attribute)
    except UsageError:
        raise
    except Exception as error:  # the user's own module may raise anything
        raise UsageError(f"could not import the {kind} {name}: {explain(error)}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UsageError(f"{module_name} has no {kind} {attribute}.{suggest(attribute, dir(module))}") from None
