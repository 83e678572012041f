"""Watching the operations of one call, to learn whether and how it can be replayed."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Call(NamedTuple):
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def writes_in_place(self) -> bool:
        return bool(self.operation._schema.is_mutable)

    @property
    def has_effects(self) -> bool:
        """Whether it writes in place, or moves the random generator."""
        return self.writes_in_place or torch.Tag.nondeterministic_seeded in self.operation.tags


class Recorder(TorchDispatchMode):
    """Notes the first `obstacle` to replaying what it sees. With `keep`, it keeps each operation that computes.

    The code may then also branch on `flags` that were set before. The calls hold while those stay as they were.
    """

    def __init__(self, device: torch.device, keep: bool) -> None:
        super().__init__()
        self.device, self.keep = device, keep
        self.calls: list[Call] = []
        self.flags: dict[Tensor, bool] = {}
        self.obstacle: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and func._can_decompose():  # autograd would have broken it up
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if func is aten._local_scalar_dense.default and self.keep and self._is_flag(args[0]):
            self.flags[args[0]] = result
            return result
        if not self.obstacle and _depends_on_values(func, args):
            self.obstacle = f"{func} reads a value on the host, or gives a shape that depends on values"
        if not self.obstacle and _crosses_devices(func, [args, result], self.device):
            self.obstacle = f"{func} has a tensor that is not on the {self.device.type}"
        if self.keep and torch.Tag.inplace_view not in func.tags:
            is_view = not func._schema.is_mutable and places(result) <= places(args)
            self.calls += [] if is_view else [Call(func, *map_tensors(Tensor.detach, (args, kwargs, result)))]
        return result

    def _is_flag(self, x: Tensor) -> bool:
        return x.dtype == torch.bool and (
            x in self.flags or place(x) not in places([each.result for each in self.calls])
        )


class HostReads(TorchFunctionMode):
    """Tells a recorder of the reads that, on a CPU, involve no operation."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__) and not self.recorder.obstacle:
            self.recorder.obstacle = f"{func.__name__}() reads a value on the host"
        return func(*args, **kwargs or {})


def tensors(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, list | tuple | dict):
        for each in nest.values() if isinstance(nest, dict) else nest:
            yield from tensors(each)
    elif isinstance(nest, Tensor):
        yield nest


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return [map_tensors(function, each) for each in nest]
    if isinstance(nest, dict):
        return {name: map_tensors(function, each) for name, each in nest.items()}
    return function(nest) if isinstance(nest, Tensor) else nest


def place(x: Tensor) -> int:
    """The address of its memory, which its views share."""
    return x.untyped_storage().data_ptr()


def places(nest: Any) -> set[int]:
    return set(map(place, tensors(nest)))


def _depends_on_values(operation: Any, args: Any) -> bool:
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(each.dtype == torch.bool for each in tensors(args[1]))
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags


def _crosses_devices(operation: Any, nest: Any, device: torch.device) -> bool:
    """A single number on the host is only a constant, unless it is copied."""
    copies = operation.overloadpacket in (aten._to_copy, aten.copy_)
    return any(each.device.type != device.type and (each.dim() or copies) for each in tensors(nest))
