"""Reconciling the walk with an object's own load code, which runs after the slots have been written."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from . import contents
from .built import Built
from .forms import CONTENTS, form_of, is_leaf, same_leaf
from .holders import Holder, Slots
from .walk import Graph, Node, without

_ABSENT = object()


class Written:
    """The slots of some nodes as a restoration has left them, without those that their owners store."""

    def __init__(self, graph: Graph, built: Built, hidden: Mapping[Node, Collection[Any]]) -> None:
        self._graph, self._built = graph, built
        self._slots = {node: without(_read(node), keys) for node, keys in hidden.items()}
        self._hidden = hidden

    def reconcile(self) -> None:
        """A slot that load code has reset to how it was built is written again. Any other write of that code stands.

        A number that it has written is no change of training's, and is not saved for as long as the slot keeps it.
        """
        for node, written in self._slots.items():
            assert node.slots is not None and isinstance(node.form, Holder)
            now, left = _read(node), self._built.left_by_load.setdefault(node, {})
            fields, items = dict(now.fields), now.items
            for key, value in without(now, self._hidden[node]).fields.items():
                before = written.fields.get(key, _ABSENT)
                if value is before or same_leaf(value, before):
                    continue
                if before is not _ABSENT and self._is_as_built(value, node.slots.fields.get(key)):
                    fields[key] = before
                elif is_leaf(value):
                    left[key] = value
            if written.items and not items and not node.slots.items:
                items = written.items
            if items is not now.items or any(value is not now.fields[key] for key, value in fields.items()):
                node.form.write(node.value, Slots(fields, items))

    def _is_as_built(self, value: Any, built: Any) -> bool:
        if value is built or same_leaf(value, built):
            return True
        if (node := self._graph.nodes.get(id(built))) is None or type(value) is not type(built):
            return False
        if (form := form_of(value)) in CONTENTS:
            return node.digest == contents.digest(value, form)
        was_empty = node.slots is not None and not node.slots.items and not node.long
        return was_empty and isinstance(value, (dict, list, set, deque)) and not value


def _read(node: Node) -> Slots:
    assert isinstance(node.form, Holder)
    return node.form.read(node.value)
