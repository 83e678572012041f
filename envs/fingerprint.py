"""Telling env functions apart by what they would do, the same in every process."""

import ast
import dis
import hashlib
import inspect
import pickle
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from steadydream.errors import is_library

PLAIN = (type(None), bool, int, float, complex, str, bytes)


def fingerprint(value: Any) -> str:
    """Covers the user's code and the values that it refers to, but not comments, line numbers or libraries' code."""
    digest, waiting = hashlib.sha256(), [value]
    seen: dict[int, Any] = {}  # holds each object, so that its id is not used again
    while waiting:
        each = waiting.pop()
        if type(each) in PLAIN:
            digest.update(each if isinstance(each, bytes) else ascii(each).encode() + b",")
        elif id(each) not in seen or isinstance(each, tuple):  # whether equal tuples are shared is an accident
            seen[id(each)] = each
            waiting += _parts(each)
    return digest.hexdigest()[:8]


def _parts(value: Any) -> Iterator[Any]:
    yield type(value).__qualname__
    if isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, FunctionType | type):
        yield value.__qualname__
        yield from _function_parts(value) if isinstance(value, FunctionType) else _class_parts(value)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest())
    elif type(value) in (list, tuple, dict):
        yield from value.items() if isinstance(value, dict) else value
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, value))
    else:
        yield from _pickled_parts(value)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    if not is_library(function.__code__.co_filename):
        yield function.__code__
        yield from _stable(
            {name: function.__globals__.get(name) for name in _global_names(function.__code__)}, function
        )


def _class_parts(kind: type) -> Iterator[Any]:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if kind.__module__ == "__main__" or (file and not is_library(file)):
        yield kind.__bases__
        if _is_imported(kind):
            with suppress(OSError, TypeError, SyntaxError):  # it has no source
                yield ast.dump(ast.parse(textwrap.dedent(inspect.getsource(kind))))  # its attributes as they were typed
        yield from _stable({name: each for name, each in vars(kind).items() if not name.startswith("_abc")}, kind)


def _stable(values: Mapping[str, Any], owner: FunctionType | type) -> Iterator[Any]:
    """Of what a module defines, only code counts: a worker imports it afresh, and its data may be state."""
    for name, value in values.items():
        is_code = isinstance(value, FunctionType | type)
        is_constant = isinstance(owner, FunctionType) and type(value) in PLAIN
        if is_code or is_constant or not (_is_imported(owner) or name.startswith("__")):
            yield name, value


def _is_imported(owner: FunctionType | type) -> bool:
    return owner.__module__ != "__main__" and "<" not in owner.__qualname__


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _global_names(each)


def _pickled_parts(value: Any) -> Iterator[Any]:
    try:
        is_tensor = hasattr(type(value), "__torch_function__")  # its pickle would hold its address
        reduced = [value.numpy(force=True)] if is_tensor else value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:  # a lock, a socket or a device says nothing but its type
        return
    for part in [reduced] if isinstance(reduced, str) else reduced:
        yield list(part) if isinstance(part, Iterator) else part
