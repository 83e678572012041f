"""What a CUDA graph is to a GPU, for a CPU: the operations of one call, recorded once and then run again and again.

With small tensors, most of an eager call's time goes to Python, autograd, views and allocation. A tape has none of
them: it is a flat list of torch's operations, each bound to the memory that it reads and writes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from steadydream.kernels import bind
from steadydream.recording import Call, map_tensors, place, places, tensors

Homes = dict[int, UntypedStorage]  # for the memory at an address, that which stands in for it


class Tape:
    """Repeats the calls of a function that leaves its results in tensors that existed before, or in `results`."""

    @torch.inference_mode()
    def __init__(self, calls: list[Call], results: Any = ()) -> None:
        kept, written = places(results), places([call[1:] for call in calls if call.writes_in_place])
        calls = _needed(_varying(_without_repeats(calls, written | kept), written), kept)
        self._steps = [step for call in _share_memory(calls, kept) if (step := bind(*call))]

    @torch.inference_mode()
    def __call__(self) -> None:
        for step in self._steps:
            step()


def _without_repeats(calls: list[Call], fixed: set[int]) -> Iterator[Call]:
    """Whatever read a repeated call's result reads the first one's, unless either lies at a `fixed` address."""
    writes: Counter[int] = Counter()
    firsts: dict[tuple[Any, str], Call] = {}
    homes: Homes = {}

    def describe(x: Tensor) -> tuple[Any, ...]:
        return place(x), writes[place(x)], x.storage_offset(), x.shape, x.stride(), x.dtype

    for recorded in calls:
        call = _moved(recorded, homes)
        if call.writes_in_place:
            writes.update(places(call[1:]))
        elif not (call.has_effects or places(call.result) & fixed):
            first = firsts.setdefault((call.operation, repr(map_tensors(describe, call[1:3]))), call)
            if first is not call:
                pairs = zip(tensors(call.result), tensors(first.result), strict=True)
                homes |= {place(own): other.untyped_storage() for own, other in pairs if own.numel()}
                continue
        yield call


def _varying(calls: Iterable[Call], written: set[int]) -> list[Call]:
    """Without those whose results are constant, which stay as they were recorded."""
    constant: set[int] = set()
    varying = []
    for call in calls:
        made = places(call.result)
        if call.has_effects or made & written or not places(call[1:3]) <= constant:
            varying.append(call)
        else:
            constant |= made
    return varying


def _needed(calls: list[Call], kept: set[int]) -> list[Call]:
    """Without those that nothing reads."""
    read, needed = set(kept), []
    for call in reversed(calls):
        if call.has_effects or places(call.result) & read:
            needed.append(call)
            read |= places(call[1:3])
    return needed[::-1]


def _share_memory(calls: list[Call], kept: set[int]) -> Iterator[Call]:
    """The same calls, with each result in the memory of one that is no longer needed, as that is still in the cache."""
    used = [places(call[1:]) for call in calls]
    last_use = {address: index for index, addresses in enumerate(used) for address in addresses}
    homes: Homes = {}
    free: dict[int, list[UntypedStorage]] = defaultdict(list)
    for index, call in enumerate(calls):
        for storage in (each.untyped_storage() for each in tensors(call.result) if each.numel()):
            if not call.writes_in_place and storage.data_ptr() not in kept:
                spare = free[storage.nbytes()]
                homes[storage.data_ptr()] = spare.pop() if spare else storage
        yield _moved(call, homes)
        for address in used[index]:
            if last_use[address] == index and address in homes:
                free[homes[address].nbytes()].append(homes[address])


def _moved(call: Call, homes: Homes) -> Call:
    def move(x: Tensor) -> Tensor:
        home = homes.get(place(x))
        return x if home is None else x.new_empty(0).set_(home, x.storage_offset(), x.shape, x.stride())

    return Call(call.operation, *map_tensors(move, call[1:]))
