"""The quickest way to repeat one of torch's operations on the same memory."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
LAYOUT_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format"}  # an output tensor settles these
# For the commonest operations, torch's own functions cost half as much to call as the general route.
ARITHMETIC = {"add", "sub", "mul", "div", "eq", "ne", "gt", "ge", "lt", "le"}  # these take a tensor for a number
DIRECT = ARITHMETIC | {"mm", "addmm", "bmm", "baddbmm", "cat", "stack", "addcmul", "lerp", "where", "sigmoid", "exp"}
DIRECT |= {"clamp", "clamp_min", "clamp_max", "minimum", "maximum", "pow", "neg", "abs", "log", "sqrt", "tanh", "round"}
DIRECT |= {"index_select", "index_add", "nan_to_num", "bitwise_not", "logical_and", "sign", "log1p"}
Step = Callable[[], Any]


def bind(operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Step | None:
    """A function that puts the result in the same place again. None if there is nothing to do."""
    name = operation.overloadpacket.__name__
    if "empty" in name:
        return None
    if name.rstrip("_") in ARITHMETIC:  # torch would make a tensor of a number, and convert that, in every call
        args = tuple(_like(args[0], each) for each in args)
        if name.endswith("_"):
            return partial(getattr(Tensor, name), *args, **kwargs)
    if operation is aten.rsub.Scalar and len(args) == 2 and not kwargs:
        return partial(torch.sub, _like(*args), args[0], out=result)
    if operation in (aten.sum.dim_IntList, aten.mean.dim):
        return partial(getattr(torch, name), *args, **kwargs, out=result)
    if operation is aten.sum.default:
        return partial(torch.sum, args[0], (), **kwargs, out=result)
    if operation is aten.relu.default:  # its variant with an output allocates and copies
        return partial(torch.clamp_min, args[0], 0, out=result)
    if operation is aten.randn_like.default:
        return partial(result.normal_)
    if operation is aten.native_layer_norm.default:  # its variant with outputs also copies, and slowly
        return _copying(torch.native_layer_norm, args, kwargs, result)
    if operation is aten.mse_loss.default:  # its variant with an output resizes that, with a warning each time
        return _copying(operation.op, args, kwargs, result)
    if name in DIRECT:
        return partial(getattr(torch, name), *args, **kwargs | {"out": result})
    if operation._schema.is_mutable:
        return partial(operation.op, *args, **kwargs)
    if operation in (aten._to_copy.default, aten.clone.default):
        return partial(result.copy_, args[0])
    return _general(operation, args, kwargs, result)


def _general(operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Step:
    outputs = [result] if isinstance(result, Tensor) else result
    variant, names = _out_variant(operation)
    if variant and len(names) == len(outputs) and all(each is not None for each in outputs):
        own = {each.name for each in variant._schema.arguments}
        kwargs = {name: value for name, value in kwargs.items() if name in own}
        return partial(variant.op, *args, **kwargs, **dict(zip(names, outputs, strict=True)))
    return _copying(operation.op, args, kwargs, result)


def _copying(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> Step:
    is_single = isinstance(result, Tensor)
    copies = [(index, each.copy_) for index, each in enumerate([result] if is_single else result) if each is not None]

    def compute_and_copy() -> None:
        values = function(*args, **kwargs)
        for index, copy in copies:
            copy(values if is_single else values[index])

    return compute_and_copy


def _like(x: Tensor, value: Any) -> Any:
    """A number as a tensor, if it would be used in that precision."""
    is_plain = isinstance(value, int | float) and isinstance(x, Tensor) and x.dtype == torch.float32
    return x.new_tensor(value) if is_plain else value


@cache
def _out_variant(operation: Any) -> tuple[Any, list[str]]:
    """The overload that writes into given tensors, if there is one, and the names of those."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        declared = overload._schema.arguments
        return [(each.name, str(each.type)) for each in declared if not (each.is_out or each.name in LAYOUT_ARGUMENTS)]

    for variant in (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads()):
        names = [each.name for each in variant._schema.arguments if each.is_out]
        if names and inputs(variant) == inputs(operation):
            return variant, names
    return None, []
