"""Episodes as Minari lays them out: T actions and rewards between T + 1 observations."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from steadydream.envs.arrays import FLOAT32_MAX, can_reshape, is_within_space, to_array
from steadydream.envs.masks import MASK_NAME, MaskReader, allows, get_mask
from steadydream.envs.spaces import Spaces
from steadydream.envs.tree import Leaf, Path, assemble, label, pick, walk
from steadydream.errors import UsageError
from steadydream.logs.fields import REQUIRED, list_rows, read_column, read_fields, read_masks
from steadydream.records import ROW_DTYPES, Rows


class Logs(NamedTuple):
    rows: Rows  # [N, ...], one episode after another
    lengths: list[int]  # of each episode, in env steps
    truncated: list[bool]
    has_masks: bool
    time_limit: int | None  # in env steps, if the dataset declares one


class Episode(NamedTuple):
    """Arrays, with the steps first. Observations and actions are nested as their spaces are."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    masks: list[Any] | None  # one for each observation


def read_episodes(data: Any, codecs: Spaces, action_repeat: int, masks: bool) -> Logs:
    """Each episode is a mapping, or an object with those attributes. A UsageError names what does not fit."""
    if isinstance(data, Mapping):
        data = [data]
    if (
        hasattr(data, "observation_space")
        and hasattr(data, "action_space")
        and (mismatch := codecs.find_mismatch(data))
    ):
        role, expected, actual = mismatch
        raise UsageError(
            f"the dataset's {role} space is {actual}, but the env's is {expected}. Use the env and wrappers that "
            "recorded it. If the values mean the same in both spaces, pass list(dataset) in Python."
        )
    if not isinstance(data, Iterable) or isinstance(data, str) or hasattr(data, "columns"):
        raise UsageError(f"episodes must be a list of dicts of {', '.join(REQUIRED)}, not a {type(data).__name__}")
    reader = MaskReader(codecs.observation.space, codecs.action, masks)
    parts, lengths, truncated, has_masks = [], [], [], False
    headings: dict[str, list[Any]] = {}
    for number, given in enumerate(data):
        try:
            fields = read_fields(given)
            episode = _gather(fields, codecs, reader.enabled)
            _require_same_columns(fields, headings)
            legal = _legal(episode, codecs, reader)
            parts.append(_rows(episode, codecs, legal, action_repeat))
        except ValueError as error:
            raise UsageError(f"episode {number}{'' if str(error).startswith(',') else ': '}{error}") from None
        lengths.append(len(episode.rewards))
        truncated.append(episode.truncated and not episode.terminated)
        has_masks |= legal is not None
    if not parts:
        raise UsageError("there are no episodes in the data")
    columns = zip(zip(*parts, strict=True), ROW_DTYPES, strict=True)
    rows = Rows(*(torch.from_numpy(np.concatenate(column, dtype=dtype)) for column, dtype in columns))
    time_limit = getattr(getattr(data, "env_spec", None), "max_episode_steps", None)
    return Logs(rows, lengths, truncated, has_masks, time_limit)


def _gather(fields: dict[str, Any], codecs: Spaces, use_masks: bool) -> Episode:
    rewards = _numbers(fields["rewards"], "rewards")
    steps = len(rewards)
    if not steps or rewards.size != steps:
        raise ValueError(
            f"rewards has shape {rewards.shape}, but it should hold one number for each of 1 or more steps"
        )
    _require(np.abs(rewards) <= FLOAT32_MAX, "the reward is NaN or infinite, or is masked")
    observations = _nest(fields["observations"], codecs.observation.space, "observation", steps + 1, steps)
    actions = _nest(fields["actions"], codecs.action.space, "action", steps, steps)
    masks = read_masks(fields.get("infos"), codecs.action.space, steps + 1) if use_masks else None
    if masks is not None:
        _require_length(masks, f"infos[{MASK_NAME!r}]", steps + 1, steps)
    terminated, truncated = (_ending(fields.get(name), name, steps) for name in ("terminations", "truncations"))
    return Episode(observations, actions, rewards.ravel(), terminated, truncated, masks)


def _require_same_columns(fields: dict[str, Any], headings: dict[str, list[Any]]) -> None:
    """A table is read by position, so its columns must be those of the first, which go into `headings`."""
    tables = {name: fields[name] for name in REQUIRED} | {MASK_NAME: get_mask(fields.get("infos"))}
    for name, table in tables.items():
        columns = list(getattr(table, "columns", []))
        if columns and columns != headings.setdefault(name, columns):
            raise ValueError(f"{name} has the columns {columns}, but an earlier episode has {headings[name]}")


def _nest(values: Any, space: spaces.Space[Any], role: str, length: int, steps: int) -> Any:
    """From arrays that are nested as the space is, or from a list with one member of the space for each step."""
    arrays: list[np.ndarray | None] = []
    for path, leaf in walk(space):
        if not isinstance(leaf, Leaf):
            arrays.append(None)
            continue
        name = label(f"{role}s", path)
        try:
            column = read_column(values, space, path, length)
        except (LookupError, TypeError):
            raise ValueError(f"{name} is missing") from None
        array = _numbers(column, name)
        _require_length(array, name, length, steps)
        arrays.append(_fit(array, leaf, role, path))
    return assemble(space, iter(arrays))


def _numbers(column: Any, name: str) -> np.ndarray:
    try:
        array = to_array(column)
    except (TypeError, ValueError, RuntimeError):  # torch raises the last for a tensor with a gradient
        raise ValueError(_first_odd_step(column, name)) from None
    if isinstance(column, list) and len({tuple(each.keys()) for each in column if hasattr(each, "keys")}) > 1:
        raise ValueError(f"the rows of {name} are read by position, but their labels differ")
    if not array.ndim:
        raise ValueError(f"{name} should hold one entry for each step")
    return array


def _first_odd_step(column: Any, name: str) -> str:
    shapes = []
    for step, each in enumerate(list_rows(column) if np.iterable(column) and not isinstance(column, Mapping) else []):
        try:
            shapes.append(np.asarray(each, np.float64).shape)
        except (TypeError, ValueError, RuntimeError):
            return f", step {step}: {name} holds {each!r:.80}, which NumPy cannot read as numbers"
        if shapes[-1] != shapes[0]:
            return f", step {step}: {name} has shape {shapes[-1]} here, and {shapes[0]} at step 0"
    return f"{name} is not an array of numbers"


def _require_length(column: Any, name: str, length: int, steps: int) -> None:
    if len(column) != length:
        note = " (the last is the one after the last action)" if length > steps else ""
        raise ValueError(
            f", step {min(len(column), length)}: {name} has {len(column):,} entries, "
            f"but {steps:,} rewards need {length:,}{note}"
        )


def _fit(array: np.ndarray, leaf: Leaf, role: str, path: Path) -> np.ndarray:
    name, shape = label(f"the {role}", path), leaf.shape or ()
    if not can_reshape(array.shape[1:], shape):
        raise ValueError(f", step 0: {name} has shape {array.shape[1:]}, but its space is {leaf}")
    values = array.reshape(len(array), *shape)
    if array.dtype != np.uint8:
        _require(np.abs(values) <= FLOAT32_MAX, f"{name} holds NaN, an infinite value or a masked value")
    _require(is_within_space(values, leaf, role), f"{name} is outside its space, {leaf}", values)
    return array


def _require(fine: np.ndarray, complaint: str, values: np.ndarray | None = None) -> None:
    if not fine.all():
        place = tuple(np.argwhere(~fine)[0])
        raise ValueError(f", step {place[0]}: {complaint}{'' if values is None else f': it holds {values[place]:g}'}")


def _ending(flags: Any, name: str, steps: int) -> bool:
    if flags is None:
        return False
    array = _numbers(flags, name)
    _require_length(array, name, steps, steps)
    _require((array == 0) | (array == 1), f"{name} is neither true nor false")
    _require(array[:-1] == 0, f"{name} is true before the last step. Split the episode there")
    return bool(array[-1].any())


def _legal(episode: Episode, codecs: Spaces, reader: MaskReader) -> np.ndarray | None:
    """[T + 1, K], if the episode has masks. No action follows the last observation, so its mask is not read."""
    if not reader.enabled or (reader.path is None and episode.masks is None):
        return None
    space, legal = codecs.observation.space, []
    columns = [pick(episode.observations, path) for path, _ in walk(space)]
    actions = codecs.action.encode(episode.actions, leading=(len(episode.rewards),))
    for step, action in enumerate(actions):
        observation = assemble(space, (None if each is None else each[step] for each in columns))
        try:
            mask = reader.read(observation, None if episode.masks is None else episode.masks[step])
        except ValueError as error:
            raise ValueError(f", step {step}: {error}") from None
        legal.append(reader.all_legal if mask is None else mask)
        if not allows(legal[-1], action):
            raise ValueError(
                f", step {step}: {MASK_NAME} forbids the logged action, {codecs.action.decode(action)}. Mask t must "
                "belong to observation t. If the controller ignored the masks, set action_masks to false"
            )
    return np.array([*legal, reader.all_legal])


def _rows(episode: Episode, codecs: Spaces, legal: np.ndarray | None, repeat: int) -> tuple[np.ndarray, ...]:
    """One for each decision, with the mean of its actions and the sum of its rewards."""
    steps = len(episode.rewards)
    vector, image = codecs.observation.encode(episode.observations, (steps + 1,))
    actions = codecs.action.encode(episode.actions, leading=(steps,))
    kept = np.append(np.arange(0, steps, repeat), steps)
    action, reward = np.zeros((len(kept), codecs.action.size), np.float32), np.zeros(len(kept))
    action[1:] = np.add.reduceat(actions, kept[:-1]) / np.diff(kept)[:, None]
    reward[1:] = np.add.reduceat(episode.rewards, kept[:-1], dtype=np.float64)
    legal = np.ones((len(kept), sum(codecs.action.choices)), bool) if legal is None else legal[kept]
    return vector[kept], image[kept], action, reward, kept == 0, (kept == steps) & episode.terminated, legal
