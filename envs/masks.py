"""Action masks, as envs write them, to one flag for each entry of the discrete choices."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from steadydream.envs.actions import ActionCodec
from steadydream.envs.arrays import to_array
from steadydream.envs.tree import Path, pick, walk

MASK_NAME, MASKS_NAME = "action_mask", "action_masks"


class MaskReader:
    def __init__(
        self,
        observation_space: spaces.Space[Any],
        codec: ActionCodec,
        enabled: bool,
        action_space: spaces.Space[Any] | None = None,
    ) -> None:
        """`action_space` is the env's, which a flat mask follows, if its key order may differ from that of `codec`."""
        self._space, self.enabled = (
            codec.space if action_space is None else action_space,
            enabled and bool(codec.choices),
        )
        self.path = next(_mask_paths(observation_space), None)
        self._starts = np.cumsum([0, *codec.choices])[:-1]
        self.all_legal = np.ones(sum(codec.choices), bool)
        rank = {path: index for index, (path, _) in enumerate(walk(codec.space))}
        self._order: slice | np.ndarray = slice(None)
        if list(rank) != [path for path, _ in walk(self._space)]:
            ranks = [np.full(_count_values(leaf), rank[path]) for path, leaf in walk(self._space)]
            self._order = np.concatenate(ranks).argsort(kind="stable")

    def read(
        self, observation: Any, given: Any = None, ask: Callable[[], Any] | None = None, allow_empty: bool = False
    ) -> np.ndarray | None:
        """What both the observation's own mask and the `given` one allow. Without either, it may `ask`.

        A choice with no legal value takes its first, as in Gymnasium's `sample(mask)`. If no choice has one, that is
        a ValueError, unless `allow_empty` is true.
        """
        if not self.enabled:
            return None
        own = None if self.path is None else pick(observation, self.path)
        if ask and own is None and given is None:
            given = ask()
        masks = [self._flatten(each) for each in (own, given) if each is not None]
        if not masks:
            return None
        legal: np.ndarray = np.logical_and.reduce(masks)
        if not (allow_empty or legal.any()):
            raise ValueError(f"{MASK_NAME} allows no action, though the episode goes on")
        legal[self._starts] |= ~np.logical_or.reduceat(legal, self._starts)
        return legal

    def in_order(self, mask: Any) -> np.ndarray:
        """Its numbers in the order of the choices' entries, with 1 for each that it leaves out."""
        values = np.concatenate([np.empty(0), *_arrays(mask, self._space)])
        if len(values) != len(self.all_legal):
            raise ValueError(
                f"{MASK_NAME} has {len(values)} entries, but {self._space} needs {len(self.all_legal)}: one for "
                "each value of each choice. If it is no such mask, set action_masks to false"
            )
        return values[self._order]

    def _flatten(self, mask: Any) -> np.ndarray:
        values = self.in_order(mask)
        if not (values >= 0).all():
            raise ValueError(f"{MASK_NAME} holds {values.min()}, but it should hold 1 for legal and 0 for illegal")
        return values > 0


def get_mask(info: Any) -> Any:
    """The mask in an `info` dict, under either name, or None."""
    return info.get(MASK_NAME, info.get(MASKS_NAME)) if isinstance(info, Mapping) else None


def allows(legal: np.ndarray, action: np.ndarray) -> bool:
    """Whether the one-hot choices, which end an encoded action, are all legal."""
    return bool(legal[action[len(action) - len(legal) :] > 0.5].all())


def _mask_paths(space: spaces.Space[Any], path: Path = ()) -> Iterator[Path]:
    if isinstance(space, spaces.Dict):
        if MASK_NAME in space.spaces:
            yield *path, MASK_NAME
        for key, child in space.items():
            yield from _mask_paths(child, (*path, key))


def _arrays(mask: Any, space: spaces.Space[Any]) -> Iterator[np.ndarray]:
    """In the order of the action's leaves. A mask is flat, or nested as for Gymnasium's `space.sample`."""
    if isinstance(space, spaces.Box):
        return
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        for key, child in space.items():
            yield from _arrays(mask.get(key), child)
    elif isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        children = space.spaces if isinstance(space, spaces.Tuple) else [space] * len(mask)
        for part, child in zip(mask, children, strict=False):
            yield from _arrays(part, child)
    elif mask is None:
        yield np.ones(_count_values(space))
    else:
        values, shape = to_array(mask), space.shape or ()
        if values.ndim > 1 and values.shape[1:] == shape != values.shape[:-1] and min(values.shape) > 1:
            raise ValueError(f"{MASK_NAME} has shape {values.shape}, but {space} needs one row for each choice")
        yield values.ravel()


def _count_values(space: spaces.Space[Any]) -> int:
    return sum(ActionCodec(space).choices) if spaces.flatdim(space) else 0
