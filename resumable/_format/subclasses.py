"""Tensors that have a class or attributes of their own, as records of plain tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat.modules import USE_MARK, is_compiler_mark
from .tensors import is_sharded
from .tree import Record, type_name


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its values are not in its own memory, as with torchao's low-bit tensors."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_own_class(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor or isinstance(tensor, nn.Parameter) or is_lazy(tensor)
    return not ordinary and not is_sharded(tensor) and not tensor.is_nested


def plain_tensor(value: Any) -> Any:
    """The same memory without its class. Anything but a tensor that has memory of its own is returned as it is."""
    if isinstance(value, Tensor) and has_own_class(value) and not is_wrapper(value):
        return value.as_subclass(Tensor)
    return value


def inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    """Those that a wrapper is made of. Empty if it does not say."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ()
    return {name: getattr(wrapper, name) for name in names}


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name != USE_MARK and not is_compiler_mark(name)}


def as_tensor_record(tensor: Any) -> Record | None:
    """None for a wrapper that cannot be taken apart."""
    if not is_wrapper(tensor):
        fields = {"values": tensor.as_subclass(Tensor), "attributes": attributes_of(tensor)}
    elif inner := inner_tensors(tensor):
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        fields = {"inner": inner, "context": tensor.__tensor_flatten__()[1], **layout}
    else:
        return None
    return Record(type_name(type(tensor)), fields, inert=False)


def make_tensor(cls: Any, fields: Mapping[str, Any]) -> Tensor:
    """The result shares the memory of the tensors in `fields`, which may be filled later."""
    if "inner" in fields:
        return cls.__tensor_unflatten__(fields["inner"], fields["context"], fields["shape"], fields["stride"])
    tensor = fields["values"] if type(fields["values"]) is cls else fields["values"].as_subclass(cls)
    vars(tensor).update(fields["attributes"])
    return tensor
