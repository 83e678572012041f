"""The fields of one logged episode, from any container: a mapping, a named tuple, a dataclass or another object."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from steadydream.envs.masks import get_mask
from steadydream.envs.tree import Path, pick, require_structure
from steadydream.errors import suggest

REQUIRED, OPTIONAL = ("observations", "actions", "rewards"), ("terminations", "truncations", "infos")
METADATA = ("id", "seed", "options")  # Minari's; they do not affect learning
SYNONYMS = {
    **dict.fromkeys(["done", "dones", "terminated", "terminal", "terminals", "is_terminal"], "terminations"),
    **dict.fromkeys(["timeout", "timeouts", "truncated"], "truncations"),
    **dict.fromkeys(["mask", "masks", "action_mask", "action_masks"], "infos['action_mask']"),
    **dict.fromkeys(["obs", "states", "next_obs", "next_observations"], "observations"),
}


def read_fields(episode: Any) -> dict[str, Any]:
    """A ValueError names a missing or an unknown field. An unknown one may hold terminations or masks."""
    if hasattr(episode, "keys"):
        fields = dict(episode)
    else:
        attributes = ((name, getattr(episode, name, None)) for name in dir(episode) if not name.startswith("_"))
        fields = {name: value for name, value in attributes if not callable(value) or name in (*OPTIONAL, *SYNONYMS)}
    for name in REQUIRED:
        if fields.get(name) is None:
            raise ValueError(
                f"it has no {name!r}, and needs {', '.join(REQUIRED)}. The data must be a list of episodes"
            )
    for name in fields:
        if name not in (*REQUIRED, *OPTIONAL, *METADATA):
            synonym = SYNONYMS.get(str(name).lower())
            advice = f" Did you mean {synonym}?" if synonym else suggest(str(name), REQUIRED + OPTIONAL)
            raise ValueError(
                f"{name!r} is not read.{advice} Pass a dict with only these fields: {', '.join(REQUIRED + OPTIONAL)}"
            )
    if isinstance(fields.get("infos"), Iterator):
        fields["infos"] = list(fields["infos"])
    if fields.get("terminations") is None and fields.get("infos") is not None:
        for name in _list_keys(fields["infos"]):
            if name == "terminations" or SYNONYMS.get(name) == "terminations":
                raise ValueError(f"infos[{name!r}] is not read. Pass those flags as terminations")
    return fields


def read_column(values: Any, space: spaces.Space[Any], path: Path, length: int) -> Any:
    """The `length` values of one leaf, from columns that are nested as `space` is, or from one member for each step."""
    if not path:
        return values
    is_nested = _is_nested(values, space, length)
    members = [values] if is_nested else list_rows(values)
    for member in members:
        require_structure(member, space)
    return pick(values, path) if is_nested else [pick(each, path) for each in members]


def read_masks(infos: Any, action_space: spaces.Space[Any], length: int) -> list[Any] | None:
    """One mask for each step, from a dict of columns or from one `info` dict for each step. None if there is none."""
    if infos is None:
        return None
    if _has_named_columns(infos):
        column = get_mask(dict(infos))
        return None if column is None else _split_steps(column, action_space, length)
    if not np.iterable(infos) or not all(isinstance(each, Mapping | None) for each in infos):
        raise ValueError("infos must be a dict of arrays, or a list with one dict for each observation")
    masks = [get_mask(each) for each in infos]
    return masks if any(each is not None for each in masks) else None


def _split_steps(column: Any, space: spaces.Space[Any], length: int) -> list[Any]:
    """A column of masks may be nested as for `space.sample`, with the steps as the first axis of each array."""
    if isinstance(column, Mapping):
        children = space.spaces if isinstance(space, spaces.Dict) else {}
        parts = {key: _split_steps(each, children.get(key, space), length) for key, each in column.items()}
        return [dict(zip(parts, row, strict=True)) for row in _zip_parts(list(parts.values()))]
    is_by_choice = isinstance(space, spaces.MultiDiscrete) and isinstance(column, tuple) and len(column) != length
    if is_by_choice or (_is_nested(column, space, length) and isinstance(column, tuple)):
        part_spaces = space.spaces if isinstance(space, spaces.Tuple) else [space] * len(column)
        return _zip_parts([_split_steps(*pair, length) for pair in zip(column, part_spaces, strict=False)])
    if column is not None and not np.iterable(column):
        raise ValueError("infos['action_mask'] must hold one mask for each observation")
    return [None] * length if column is None else list_rows(column)


def _zip_parts(parts: list[list[Any]]) -> list[tuple[Any, ...]]:
    if len(lengths := sorted({len(each) for each in parts})) > 1:
        raise ValueError(f"the parts of infos['action_mask'] have different lengths: {lengths}")
    return list(zip(*parts, strict=True))


def _is_nested(values: Any, space: spaces.Space[Any], length: int) -> bool:
    if isinstance(space, spaces.Dict):
        return _has_named_columns(values)
    if not (isinstance(values, tuple) and isinstance(space, spaces.Tuple) and len(values) == len(space)):
        return isinstance(values, Mapping)
    if len(values) == length and all(isinstance(each, tuple) for each in values):
        raise ValueError(f"a tuple of {length} tuples may hold steps or parts of {space}. Pass the steps as a list")
    return True


def _has_named_columns(values: Any) -> bool:
    """True for a mapping or a DataFrame. A Series has keys too, but holds one element for each step."""
    return hasattr(values, "keys") and getattr(values, "ndim", 2) > 1


def _list_keys(infos: Any) -> set[Any]:
    if _has_named_columns(infos):
        return set(infos.keys())
    return {key for each in (infos if np.iterable(infos) else ()) if isinstance(each, Mapping) for key in each}


def list_rows(values: Any) -> list[Any]:
    """Iterating over a DataFrame would give its column labels."""
    return list(values.to_numpy() if hasattr(values, "to_numpy") else values)
