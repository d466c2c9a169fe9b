"""Seeing through DataParallel, DDP, Fabric, torch.compile and activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import nn

from .._compat.modules import FABRIC_ORIGINAL, FABRIC_WRAPPER, children_of, parameters_of
from .._plan.names import WRAPPER_SEGMENTS, dotted

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def wrapped_attribute(module: nn.Module) -> str | None:
    """The child that a wrapper wraps; None for an ordinary module."""
    if isinstance(module, _PARALLEL):
        return "module"
    if type(module).__name__ == FABRIC_WRAPPER:
        return FABRIC_ORIGINAL
    children = children_of(module)
    return next((name for name in WRAPPER_SEGMENTS if name in children), None) if children else None


def submodules(module: nn.Module, name: str = "", path: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Every submodule, parents first, with its name without wrappers' segments and its real path."""
    stack = [(name, path, module)]
    while stack:
        name, path, module = found = stack.pop()
        yield found
        if children := children_of(module):
            wrapped, names, paths = wrapped_attribute(module), name and f"{name}.", path and f"{path}."
            stack += [
                (name if wrapped else names + key, paths + key, child)
                for key, child in reversed(list(children.items()))
                if child is not None and wrapped in (None, key)
            ]


def clean_parameters(root: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Every parameter under each of its names, without wrappers' segments."""
    for name, _, module in submodules(root):
        for key, tensor in parameters_of(module).items():
            if tensor is not None:
                yield f"{name}.{key}" if name else key, tensor


def key_cleaner(root: nn.Module) -> Callable[[str], str]:
    """A function that takes wrappers' segments out of a key of `root.state_dict()`."""
    known: dict[str, tuple[str, nn.Module | None]] = {"": ("", root)}

    def clean(key: str) -> str:
        path, _, leaf = key.rpartition(".")
        return dotted(_resolve(path, known)[0], leaf)

    return clean


def _resolve(path: str, known: dict[str, tuple[str, nn.Module | None]]) -> tuple[str, nn.Module | None]:
    if path not in known:
        parent, _, key = path.rpartition(".")
        known[path] = _child(*_resolve(parent, known), key)
    return known[path]


def _child(name: str, module: nn.Module | None, key: str) -> tuple[str, nn.Module | None]:
    while module is not None:
        wrapped = wrapped_attribute(module)
        if key in children_of(module):
            return name if key == wrapped else dotted(name, key), children_of(module)[key]
        # Some wrappers have taken their segment out already.
        module = children_of(module)[wrapped] if wrapped else None
    return dotted(name, key), None


def unwrapped(module: nn.Module) -> nn.Module:
    wrapped = wrapped_attribute(module)
    return unwrapped(getattr(module, wrapped)) if wrapped else module
