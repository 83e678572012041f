"""Nested Gymnasium spaces: walking them, and writing them as plain data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

Path = tuple[str | int, ...]
Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
SUPPORTED = "Wrap the env so that it uses Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."


def walk(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    """Every part that is not a Dict or a Tuple."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from walk(child, (*path, key))
    else:
        yield path, space


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def require_structure(value: Any, space: spaces.Space[Any]) -> None:
    """Raise ValueError for parts that `pick` would drop: surplus elements of a Tuple, or an undeclared action mask."""
    if isinstance(space, spaces.Tuple) and len(value) != len(space):
        raise ValueError(f"{space} has {len(space)} parts, not {len(value)}. Pass parts as a tuple, steps as a list")
    if isinstance(space, spaces.Dict) and "action_mask" in value and "action_mask" not in space.spaces:
        raise ValueError("'action_mask' is not in the space. Pass it as infos['action_mask']")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            if isinstance(child, spaces.Dict | spaces.Tuple):
                require_structure(value[key], child)


def label(role: str, path: Path) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def assemble(space: spaces.Space[Any], values: Iterator[Any]) -> Any:
    """Nest values, given in the order of `walk`, as the space does."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, values) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values) for child in space.spaces)
    return next(values)


def unbatch(space: spaces.Space[Any], batch: Any) -> list[Any] | None:
    """The members of a batch that is nested as the space is. None if it has no batch axis."""
    parts = list(walk(space))
    path, leaf = next((path, leaf) for path, leaf in parts if isinstance(leaf, Leaf))
    shape = np.shape(pick(batch, path))
    if len(shape) <= len(leaf.shape or ()):
        return None
    columns = [pick(batch, path) if isinstance(part, Leaf) else [None] * shape[0] for path, part in parts]
    return [assemble(space, iter(values)) for values in zip(*columns, strict=True)]


def categories(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """For each variable, its number of values and its lowest value."""
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(counts).astype(np.int64), np.ravel(space.start).astype(np.int64)


def one_hots(picks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Values [..., variables], counted from 0, as one-hot vectors side by side."""
    return (picks.repeat(counts, -1) == np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)).astype(
        "f4"
    )


def describe(space: spaces.Space[Any]) -> dict[str, Any]:
    """The space as lists, numbers and strings, which a checkpoint can hold without pickled code."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "items": [[np.asarray(key).item(), describe(child)] for key, child in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "items": [describe(child) for child in space.spaces]}
    if isinstance(space, spaces.Box):
        low, high = (
            each.flat[0].item() if len(np.unique(each)) == 1 else each.tolist() for each in (space.low, space.high)
        )
        return {"kind": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        dtype = {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}  # an argument since Gymnasium 1.2.2
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "kind": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": str(space.dtype),
        }
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": [int(size) for size in space.shape]}
    return {"kind": "Unread"}


def rebuild(data: dict[str, Any]) -> spaces.Space[Any]:
    """The inverse of `describe`."""
    match data["kind"]:
        case "Dict":
            return spaces.Dict([(key, rebuild(child)) for key, child in data["items"]])
        case "Tuple":
            return spaces.Tuple(rebuild(child) for child in data["items"])
        case "Box":
            low, high = (np.full(data["shape"], data[bound], data["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(**{name: value for name, value in data.items() if name != "kind"})
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case _:
            return spaces.Space()


def is_equivalent(first: spaces.Space[Any], second: spaces.Space[Any]) -> bool:
    """Whether values mean the same in both spaces. Key order and the width of numeric dtypes may differ."""
    return _summarize_leaves(first) == _summarize_leaves(second)


def reorder_keys(space: spaces.Space[Any], template: spaces.Space[Any]) -> spaces.Space[Any]:
    """Return `space` with the key order of the equivalent `template`."""
    leaves = dict(walk(space))

    def build(node: spaces.Space[Any], path: Path) -> spaces.Space[Any]:
        if isinstance(node, spaces.Dict):
            return spaces.Dict([(key, build(child, (*path, key))) for key, child in node.items()])
        if isinstance(node, spaces.Tuple):
            return spaces.Tuple(build(child, (*path, index)) for index, child in enumerate(node.spaces))
        return leaves[path]

    return build(template, ())


def _summarize_leaves(space: spaces.Space[Any]) -> dict[Path, dict[str, Any]]:
    summaries = {}
    for path, leaf in walk(space):
        if isinstance(leaf, spaces.Box) and leaf.low.dtype.kind == "f":
            with np.errstate(over="ignore"):
                summaries[path] = describe(spaces.Box(leaf.low.astype(np.float32), leaf.high.astype(np.float32)))
        else:
            summaries[path] = describe(leaf) | ({} if isinstance(leaf, spaces.Box) else {"dtype": None})
    return summaries
