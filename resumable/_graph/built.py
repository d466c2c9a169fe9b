"""What a baseline remembers of how the code built its objects, beside their slots."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from .._format.tensors import is_sharded
from .._secrets import SHORTEST_SECRET
from . import contents
from .cached import cache_digest
from .differences import MODE, constants_of
from .forms import CACHE, CONTENTS, DATA_FRAME, ITERATOR, TENSOR, progress_of
from .holders import ModuleForm
from .walk import Claims, Graph, Node


class Built:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.watches_modes = False  # Whether a whole model's `train()` and `eval()` count as changes.
        self.shapes: dict[Node, tuple[int, ...] | None] = {}
        self.settled: dict[int, Any] = {}  # By id, the objects that the code has made since the baseline.
        self.texts: dict[int, tuple[Node, str]] = {}  # By id, the holder and the label of a string.
        self.left_by_load: dict[Node, dict[Any, Any]] = {}  # By key, what an owner's own load code has written.
        self._weights: dict[str, Node] = {}
        self._constants: dict[Node, dict[str, Any]] = {}

    def remember(self, nodes: Iterable[Node], claims: Claims) -> None:
        graph, weights = self._graph, set(map(id, claims.weights.values()))
        for node in nodes:
            value, form = node.value, node.form
            if form in CONTENTS:
                self.shapes[node] = contents.shape_of(value)
                if id(value) not in weights and not claims.is_closed(value):
                    node.digest = contents.digest(value, form)
            elif form is ITERATOR:
                node.digest = progress_of(value)
            elif form is CACHE:
                node.digest = cache_digest(node, graph)
            elif form is DATA_FRAME:
                node.digest = contents.digest(value, form)
            for label, _, item in graph.parts(node, node.slots) if node.slots is not None else ():
                if label is not None and _holds_long_text(item):
                    self.texts.setdefault(id(item), (node, label))
        for name, weight in claims.weights.items():
            if id(weight) in graph.nodes:
                self._weights.setdefault(name, graph.nodes[id(weight)])

    def forget_removed(self) -> None:
        kept = {self._graph.top, *self._graph.nodes.values()}
        self.shapes = {node: shape for node, shape in self.shapes.items() if node in kept}
        self.texts = {key: place for key, place in self.texts.items() if place[0] in kept}
        self._weights = {name: node for name, node in self._weights.items() if node in kept}
        self.left_by_load = {node: left for node, left in self.left_by_load.items() if node in kept}
        self._constants = {}

    def follow_replaced_weights(self, claims: Claims) -> None:
        """A weight goes by its name, so a tensor that has taken another's place is that weight from now on."""
        graph, replaced = self._graph, dict[int, tuple[Node, Tensor]]()
        for name, weight in claims.weights.items():
            if id(weight) not in graph.nodes and name in self._weights:
                replaced.setdefault(id(weight), (self._weights[name], weight))
        still_here = set(map(id, claims.weights.values())) if replaced else ()
        if successors := {node: weight for node, weight in replaced.values() if id(node.value) not in still_here}:
            graph.substitute(successors)

    def constants(self, node: Node) -> dict[str, Any]:
        if node not in self._constants:
            assert node.slots is not None
            self._constants[node] = constants_of(node, node.slots, node.slots.fields, with_items=True)
        return self._constants[node]

    def unwatched(self, node: Node, hidden: Collection[Any]) -> Collection[Any]:
        """The hidden slots, and a layer's mode where that is compared with its model's instead."""
        return {*hidden, MODE} if type(node.form) is ModuleForm and not self.watches_modes else hidden

    @staticmethod
    def shared_its_mode(layer: Node) -> bool:
        assert layer.slots is not None and layer.model is not None and layer.model.slots is not None
        return bool(layer.slots.fields.get(MODE) == layer.model.slots.fields.get(MODE))

    def device(self) -> torch.device:
        """Where the weights are."""
        tensors = (node.value for node in (*self._weights.values(), *self.shapes) if node.form is TENSOR)
        return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))

    def sharded_like(self, shape: tuple[int, ...] | None) -> Tensor | None:
        """A sharded tensor of this shape, or of any."""
        return next((n.value for n in self.shapes if is_sharded(n.value) and shape in (None, n.value.shape)), None)


def _holds_long_text(value: object) -> bool:
    if type(value) is tuple:
        return any(type(item) is not tuple and _holds_long_text(item) for item in value)
    return type(value) in (str, bytes) and len(value) >= SHORTEST_SECRET  # type: ignore[arg-type]
