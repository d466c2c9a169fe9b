"""A baseline of all that some roots reach, the changes since, and putting those back."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from .._garbage import collection_postponed
from .built import Built
from .changes import Changes
from .differences import is_untouched
from .finding import find_changes
from .holders import Holder
from .restoration import Restoration, Terms
from .walk import Claims, Graph, Ignored, Node, new_objects


class Baseline:
    """How the code built its objects. It runs none of their code, and keeps them alive."""

    def __init__(self, roots: Mapping[str, Any] | None = None, claims: Claims | None = None) -> None:
        self.claims = claims or Claims()  # For the calls that are given none.
        self._graph = Graph()
        self._built = Built(self._graph)
        self.add(roots or {})

    @property
    def roots(self) -> Mapping[str, Any]:
        return self._graph.top.value

    @property
    def names(self) -> Collection[str]:
        return self._graph.by_name.keys()

    @property
    def nodes(self) -> Collection[Node]:
        return self._graph.nodes.values()

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self._built.device()

    def watch_modes(self) -> None:
        """From now on a whole model's `train()` and `eval()` are changes too."""
        self._built.watches_modes = True

    @collection_postponed()
    def add(self, roots: Mapping[str, Any], claims: Claims | None = None) -> list[Node]:
        """Take the baseline of more roots, and return their new objects. What is known already keeps its baseline."""
        claims = claims or self.claims
        self._built.follow_replaced_weights(claims)
        added = self._graph.add(roots, claims)
        self._built.remember([self._graph.top, *added], claims)
        return added

    def remove(self, names: Collection[str], keeping: Iterable[object] = ()) -> None:
        """Forget these roots, and what only they and none of `keeping` reach."""
        self._graph.remove(names, keeping)
        self._built.forget_removed()

    def knows(self, value: object) -> bool:
        return id(value) in self._graph.nodes

    def name_of(self, value: object, attribute: str = "") -> str | None:
        """Of an object or of its attribute. One that several hold has the name under which it was met first."""
        node = self._graph.nodes.get(id(value))
        return None if node is None else node.prefix + attribute if attribute else node.name

    def value_of(self, name: str) -> object:
        """The object that had this name, or None."""
        node = self._graph.find(name)
        return None if node is None else node.value

    @collection_postponed()
    def changes(
        self, roots: Mapping[str, Any] | None = None, ignore: Iterable[str] = (), claims: Claims | None = None
    ) -> Changes:
        """`roots` are the roots as they are now, if any has been rebound."""
        claims = claims or self.claims
        self._built.follow_replaced_weights(claims)
        return find_changes(self._graph, self._built, self.roots if roots is None else roots, claims, Ignored(ignore))

    @collection_postponed()
    def restore(
        self,
        changes: Changes,
        roots: Mapping[str, Any] | None = None,
        claims: Claims | None = None,
        terms: Terms | None = None,
    ) -> Restoration:
        """Write the slots, and return what `finish`es or `undo`es that. Raises `CorruptError` with nothing changed."""
        claims, roots = claims or self.claims, self.roots if roots is None else roots
        self._built.follow_replaced_weights(claims)
        return Restoration(self._graph, self._built, changes, roots, claims, terms or Terms())

    def settle(self, roots: Mapping[str, Any] | None = None, claims: Claims | None = None) -> None:
        """Take all that is new by now as made by the code, and so as there again at the next start."""
        held = self._held_since(claims or self.claims)
        self._built.settled = new_objects([*(roots or {}).values(), *held], self._graph)

    def settle_only(self, values: Iterable[object]) -> None:
        """Like `settle`, for what these values reach and nothing else."""
        self._built.settled = new_objects(values, self._graph)

    def _held_since(self, claims: Claims) -> Iterator[Any]:
        for node in self._graph.nodes.values():
            if isinstance(node.form, Holder) and node.slots is not None and not node.long:
                now = node.form.read(node.value)
                if not is_untouched(node, now) and not claims.is_closed(node.value):
                    hidden = claims.hidden(node.value)
                    yield from (item for key, item in now.fields.items() if key not in hidden)
                    yield from now.items[:_MOST_SETTLED]


_MOST_SETTLED = 1000  # Of one container's items. Beyond that they are data, which is never filled in place.
