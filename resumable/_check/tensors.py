"""Tensors in plain attributes of layers. A save finds them, but `.to()` and DataParallel leave them behind."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch import Tensor, nn

from .._format.tree import leaves
from .._graph import Claims
from .._graph.contents import place_of
from .._graph.walk import Graph, Node
from .._kinds import Live
from .._kinds.base import from_torch, is_named
from .._kinds.module.entry import ModuleEntry
from .finding import Finding


def stray_tensors(live: Live) -> Iterator[Finding]:
    modules = {entry.name: entry.value for entry in live.of(ModuleEntry)}
    inside = {id(layer) for module in modules.values() for layer in module.modules()}
    known = {place_of(tensor) for module in modules.values() for tensor in (*module.parameters(), *module.buffers())}
    known.update(map(place_of, live.parameters.by_name.values()))
    known.update(place_of(leaf) for entry in live.of(ModuleEntry) for _, leaf in leaves(entry.weights()[0]))
    graph, strays = Graph(), list[str]()
    for node in graph.add(modules, Claims()):
        if isinstance(node.value, nn.Module) and node.model is not None and id(node.model.value) in inside:
            is_stray = id(node.value) not in inside and bool(node.value.state_dict())
        else:
            is_stray = _is_held_by_a_users_layer(node) and node.value.is_leaf and place_of(node.value) not in known
        if is_stray and not node.name.startswith(tuple(f"{name}." for name in strays)):
            strays.append(_attribute(node))
    detail = "is a plain attribute, which .to() and DataParallel miss; use register_buffer, a Parameter or a ModuleList"
    return (Finding("unregistered-tensor", name, detail) for name in sorted(set(strays)))


def _attribute(node: Node) -> str:
    """The name of the attribute that holds it, without its place in a list there."""
    return re.sub(r"(\.\d+)+$", "", node.name)


def _is_held_by_a_users_layer(node: Node) -> bool:
    """A metric moves its own state, and torch's layers know what they keep in private."""
    if not isinstance(node.value, Tensor) or node.layer is None or is_named(node.layer.value, "Metric"):
        return False
    return not (from_torch(type(node.layer.value)) and node.name.removeprefix(node.layer.prefix).startswith("_"))
