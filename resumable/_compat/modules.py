"""The insides of `nn.Module`, of its state dict, and of tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import Private

# Unlike the public iterators, these tables keep Nones and repeats.
children_of = Private("torch", "_modules")
parameters_of = Private("torch", "_parameters")
buffers_of = Private("torch", "_buffers")
non_persistent_names = Private("torch", "_non_persistent_buffers_set")
load_method = Private("torch", "_load_from_state_dict")
load_pre_hooks = Private("torch", "_load_state_dict_pre_hooks")
load_post_hooks = Private("torch", "_load_state_dict_post_hooks")
forward_pre_hooks = Private("torch", "_forward_pre_hooks")
pruned_name = Private("torch", "_tensor_name")
has_rebuilt_buckets = Private("torch", "_has_rebuilt_buckets")
_MADE_BY_INIT = vars(nn.Module()).keys() & {"_modules"}  # A copy gets the tables of hooks without it.


def is_module(value: object) -> TypeGuard[nn.Module]:
    """A subclass that skips the `__init__` of `nn.Module`, as some transforms and losses do, is an ordinary class."""
    return issubclass(type(value), nn.Module) and vars(value).keys() >= _MADE_BY_INIT


def has_freed_its_tensors(node: object) -> bool:
    """Whether a backward pass has gone through this node of a graph."""
    names = [name for name in dir(node) if name.startswith("_raw_saved_")]
    try:
        saved = [getattr(node, name) for name in names]
        tensors = [part for some in saved for part in (some if isinstance(some, tuple) else [some])]
        if all(hasattr(tensor, "data") for tensor in tensors):
            return bool(tensors) and all(tensor.data is None for tensor in tensors)
        for name in names:  # An older torch shows a tensor only by unpacking it, which raises once it is freed.
            getattr(node, name.removeprefix("_raw"), None)
    except RuntimeError as error:
        return "modified by an inplace operation" not in str(error)
    return False


# It grows with each in-place operation, except through `.data` and some fused kernels.
write_count = Private("torch", "_version")
storage_id = Private("torch", "_cdata")
raw_indices = Private("torch", "_indices")
raw_values = Private("torch", "_values")
make_per_tensor_quantized = Private("torch", "_make_per_tensor_quantized_tensor")
make_per_channel_quantized = Private("torch", "_make_per_channel_quantized_tensor")
view_base = Private("torch", "_base")

EXTRA_STATE = "_extra_state"  # The last segment of the key for what `get_extra_state` gives.
FABRIC_WRAPPER = "_FabricModule"
FABRIC_ORIGINAL = "_original_module"  # Fabric keeps the module there, and again beside it in its DDP.

USE_MARK = "_resumable_use"  # Our own attribute on a gradient.


def is_compiler_mark(attribute: str) -> bool:
    """`torch.compile` leaves notes on the tensors that it has seen."""
    return attribute.startswith(("_dynamo", "_has_dynamo", "_inductor"))


VERSIONS = "_metadata"  # The attribute of a state dict that holds each submodule's version.


def versions_of(state_dict: object) -> Any:
    """None for a dict that has no versions, as most that people make."""
    return getattr(state_dict, VERSIONS, None)


def with_versions(weights: Mapping[Any, Any], versions: Any) -> OrderedDict[Any, Any]:
    """A new state dict, whose versions `load_state_dict` passes on to the load hooks."""
    state_dict = OrderedDict(weights)
    if versions is not None:
        setattr(state_dict, VERSIONS, versions)
    return state_dict


_lazy_clone = Private("torch", "_lazy_clone")


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A clone that shares memory until either is written by any route, or None if torch does not own that memory.

    The one that is written first moves to new memory. Asking for a `data_ptr()` counts as a write.
    """
    if not tensor.untyped_storage().resizable() or tensor.is_pinned():  # NumPy or a device knows its address.
        return None
    clone = _lazy_clone(tensor)
    try:
        return clone()
    except RuntimeError:  # As for shared memory.
        return None


# `torch.utils.swap_tensors` drops gradient hooks, and refuses a tensor with a weak reference, such as an LSTM's.
_swap = Private("torch", "_swap_tensor_impl")
_core = Private("torch", "_C")
_use_count = Private("torch", "_use_count")
# A tensor's tables of gradient hooks. Each is None until it is needed, and assigning one attaches it.
GRADIENT_HOOKS = (Private("torch", "_backward_hooks"), Private("torch", "_post_accumulate_grad_hooks"))


def is_swappable(tensor: Tensor) -> bool:
    """Whether no view and no autograd graph refers to it."""
    return bool(_use_count(tensor)() == 1)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Each keeps its class and attributes, and `tensor` its gradient hooks. Both must be swappable."""
    _swap(_core(torch))(tensor, other)
    for hooks in GRADIENT_HOOKS:
        if hooks(tensor) is not None:
            hooks.set(tensor, hooks(tensor))  # This attaches them to the new contents.


_give_own_class = Private("torch", "_inject_new_class")
_give_property = Private("torch", "_inject_property")


def is_parametrized_class(name: str) -> bool:
    """By its dotted name. A parametrized layer has a class of its own, with a property for each such weight."""
    return name.startswith(f"{parametrize.__name__}.Parametrized")


def match_class_to_parametrizations(module: nn.Module) -> None:
    """Give a layer the class that its child `parametrizations` calls for."""
    holder = vars(module).get(children_of.name, {}).get("parametrizations")
    lists = children_of(holder).items() if isinstance(holder, nn.ModuleDict) else ()
    wanted = {name for name, some in lists if isinstance(some, parametrize.ParametrizationList)}
    own = [cls for cls in type(module).__mro__ if cls.__module__ == parametrize.__name__]
    if wanted == {name for cls in own for name, item in vars(cls).items() if isinstance(item, property)}:
        return
    if own:
        object.__setattr__(module, "__class__", own[-1].__bases__[0])
    if wanted:
        _give_own_class(parametrize)(module)
        for name in wanted:
            _give_property(parametrize)(module, name)
