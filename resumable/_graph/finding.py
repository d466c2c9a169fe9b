"""Finding what has changed: one pass over the objects of a baseline that the roots still reach."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .._compat.sets import Members, is_unused
from .._format.tensors import is_sharded
from .._format.tree import type_name
from . import contents
from .built import Built
from .cached import cache_digest
from .changes import Changes, Edit
from .columns import packed
from .differences import MODE, Difference, constants_of, difference, is_number, is_other_code, is_setting, is_untouched
from .forms import CACHE, CONTENTS, DATA_FRAME, FIXED, ITERATOR, OPAQUE, QUEUE, TENSOR, is_leaf, progress_of
from .holders import Holder, ModuleForm, Slots
from .long import LongBaseline
from .table import Table
from .walk import Claims, Graph, Ignored, Node, form_at, is_transparent, without

SMALL = 256 << 10  # An unchanged content of up to this many bytes is stored, in case the next start makes another.
ALL_SMALL = 4 << 20  # So many bytes of those are, the smallest first.
_TABLES = (dict, OrderedDict)
_LEAST_SIZE = 1 << 10  # What one costs, however small.


def find_changes(graph: Graph, built: Built, roots: Mapping[str, Any], claims: Claims, ignored: Ignored) -> Changes:
    return _Pass(graph, built, claims, ignored).run(roots)


def _is_blank(value: Any) -> bool:
    return is_unused(value) if type(value) is set else type(value) in _TABLES and not value


def _was_empty(node: Node) -> bool:
    return node.slots is not None and not node.slots.fields and not node.slots.items and not node.long


def _layout_edit(items: list[Any]) -> Edit:
    return {"layout": items.layout} if type(items) is Members else {}


def _may_have_changed_unseen(node: Node, graph: Graph) -> bool:
    if node.form is DATA_FRAME:
        return node.digest != contents.digest(node.value, node.form)
    if node.form is CACHE:
        return not node.digest or node.digest != cache_digest(node, graph)
    if node.form is QUEUE:
        return not node.value.empty()
    has_stood_still = node.form is ITERATOR and node.digest is not None and node.digest == progress_of(node.value)
    return node.form in OPAQUE and not has_stood_still


class _Pass:
    def __init__(self, graph: Graph, built: Built, claims: Claims, ignored: Ignored) -> None:
        self.graph, self.built, self.claims, self.ignored = graph, built, claims, ignored
        self.weights = set(map(id, claims.weights.values()))
        self.changes = Changes(ignore=list(ignored.globs), device=built.device().type)
        self.table = Table(graph, built, claims, ignored)
        self._queue: list[Node] = []
        self._reached: set[Node] = set()
        self._unchanged: list[tuple[int, Node]] = []  # Contents and long containers, each with its size.

    def run(self, roots: Mapping[str, Any]) -> Changes:
        changes, top = self.changes, self.graph.top
        changes.roots = list(roots)
        found = difference(self.graph, top, Slots(dict(roots), []), (), self.ignored)
        found.removed = []  # A variable that the program no longer reads.
        self._record(top, found)
        self._reach(self.table.work())
        while self._queue:
            queue, self._queue = self._queue, []
            for node in queue:
                self._visit(node)
            self._reach(self.table.work())
        self._keep_small()
        changes.values = self.table.finish(node for _, node in self._unchanged if node.long)
        changes.opaque |= self.table.opaque
        changes.unstored |= self.table.unstored
        changes.lost = changes.opaque | self.table.unsettled
        return changes

    def _reach(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._reached:
                self._reached.add(node)
                self._queue.append(node)

    def _visit(self, node: Node) -> None:
        value, form, old = node.value, node.form, node.slots
        if _is_blank(value) and _was_empty(node) and not self.claims.hidden(value):
            return  # Most nodes of a model are its layers' empty tables.
        if (self.ignored and self.ignored(node.name)) or self.claims.is_closed(value):
            return
        if form in CONTENTS:
            self._visit_content(node)
        if not isinstance(form, Holder) or old is None:
            self._reach(node.children or ())
            if _may_have_changed_unseen(node, self.graph):
                self.changes.opaque[node.name], self.changes.unstored[node.name] = form.description, value
            elif form is DATA_FRAME:
                self._unchanged.append((SMALL + 1, node))
            return
        if node.long:
            self._visit_long(node, form, node.long)
            return
        if form.has_other_class(value):
            self.changes.classes[node.name] = type_name(type(value))
        hidden = ("grad",) if id(value) in self.weights else self.claims.hidden(value)
        now = form.read(value)
        if left := self.built.left_by_load.get(node):
            hidden = {*hidden, *(key for key, item in left.items() if now.fields.get(key, left) is item)}
        if hidden and form is not TENSOR:
            self.changes.claimed[node.name] = sorted(key for key in hidden if type(key) is str)
        if type(form) is ModuleForm and not self.built.watches_modes:
            self._visit_mode(node)
        now = without(now, hidden)
        if is_untouched(node, now) and not self.ignored:
            self._reach(node.children or ())
            if constants := self.built.constants(node):
                self.changes.constants[node.name] = constants
        else:
            self._record(node, difference(self.graph, node, now, self.built.unwatched(node, hidden), self.ignored))

    def _visit_mode(self, node: Node) -> None:
        assert node.model is not None
        mode, models = vars(node.value).get(MODE), vars(node.model.value).get(MODE)
        if (mode == models) != self.built.shared_its_mode(node) and not self.ignored(node.prefix + MODE):
            self.changes.modes[node.name] = [mode, models]
            self.changes.names.append(node.prefix + MODE)

    def _visit_content(self, node: Node) -> None:
        value, form, changes = node.value, node.form, self.changes
        built, now = self.built.shapes.get(node), contents.shape_of(value)
        if built is not None and now is not None and built != now:
            changes.shapes[node.name] = [built, now]
        if id(value) in self.weights or self.claims.is_covered(value):
            return
        # The ranks must agree on whether a sharded tensor is stored, and each sees only its own part.
        if not is_sharded(value) and node.digest == contents.digest(value, form):
            if contents.is_storable(value, form):
                self._unchanged.append((contents.size_of(value, form), node))
        elif contents.is_storable(value, form):
            changes.contents[node.name] = contents.content(value, form)
            changes.names.append(node.name)
        else:
            changes.opaque[node.name] = "a special tensor or array"

    def _visit_long(self, node: Node, form: Holder, long: LongBaseline) -> None:
        if long.is_like(node.value):
            is_small = isinstance(node.value, list) and len(node.value) * 8 <= SMALL and all(map(is_number, node.value))
            self._unchanged.append((len(node.value) * 8 if is_small else SMALL + 1, node))
            return
        now = form.read(node.value)
        self.changes.edits[node.name] = {
            "keys": packed(self.table.add_keys(now.fields, node.prefix)),
            "values": packed(self.table.add_all(now.fields.values(), node.prefix)),
            "items": packed(self.table.add_all(now.items, node.prefix)),
            "is_whole": True,
        }
        self.changes.edits[node.name] |= _layout_edit(now.items)
        self.changes.names.append(node.name)

    def _record(self, node: Node, found: Difference) -> None:
        assert node.slots is not None
        graph, (fields, items) = self.graph, found.now
        found.changed = [k for k in found.changed if id(fields[k]) in graph.nodes or not self.claims.is_left(fields[k])]
        unchanged = Slots({key: fields[key] for key in found.unchanged}, [] if found.has_other_items else items)
        parts = graph.parts(node, unchanged)
        self._reach(graph.nodes[id(item)] for _, _, item in parts if id(item) in graph.nodes)
        constants = constants_of(node, unchanged, unchanged.fields, with_items=True)
        if constants := {label: v for label, v in constants.items() if not self.ignored(node.prefix + label)}:
            self.changes.constants[node.name] = constants
        for key in found.unclear:
            self.changes.opaque[f"{node.prefix}{key}"] = "a flag that may note the opening of a file or logger"
        if found:
            self.changes.edits[node.name] = self._edit(node, found)

    def _edit(self, node: Node, found: Difference) -> Edit:
        assert node.slots is not None
        table, old, (fields, items), edit = self.table, node.slots, found.now, Edit()
        if found.changed:
            labels = self._labels(fields, found.changed)
            edit |= {"labels": labels, "keys": table.add_keys(found.changed, node.prefix), "values": [], "was": {}}
            for key, label in zip(found.changed, labels, strict=True):
                value, before = fields[key], old.fields.get(key)
                form = FIXED if is_other_code(value, before) else form_at(node.form, key, value)
                prefix = node.prefix if is_transparent(node.form, key, form) else None
                edit["values"].append(table.add(value, node.prefix + label, form, prefix))
                if before is None and not is_leaf(value):
                    edit["was"][label] = None
                elif before is not None and is_setting(node, key, before):
                    edit["was"][label] = before
            self.changes.names += (node.prefix + label for label in labels)
        if found.removed:
            labels = self._labels(old.fields, found.removed)
            edit["removed"] = dict(zip(labels, table.add_keys(found.removed, node.prefix), strict=True))
            self.changes.names += (node.prefix + label for label in labels)
        if found.is_reordered:
            edit["order"] = packed(table.add_keys(fields, node.prefix))
        if found.has_other_items:
            edit["items"] = packed(table.add_items_of(node, items))
            edit |= _layout_edit(items)
        if found.is_reordered or found.has_other_items:
            self.changes.names.append(node.name)
        return edit

    def _labels(self, fields: Mapping[Any, Any], keys: Collection[Any]) -> list[str]:
        positions = {key: at for at, key in enumerate(fields)}
        return [self.graph.label(key, positions[key]) for key in keys]

    def _keep_small(self) -> None:
        room = ALL_SMALL
        for size, node in sorted(self._unchanged, key=lambda pair: pair[0]):
            digest = node.long.digest if node.long else node.digest
            assert digest is not None
            self.changes.digests[node.name] = digest
            room -= max(size, _LEAST_SIZE)
            if size <= SMALL and room >= 0:
                self.changes.kept[node.name] = node.value if node.long else contents.content(node.value, node.form)
