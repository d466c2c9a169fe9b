"""Putting saved changes back, in two steps: slots first, which can be undone, and contents last."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from .._compat.modules import is_parametrized_class, match_class_to_parametrizations
from .._compat.sets import with_layout
from .._format.damage import parsing
from .._format.tree import type_name
from .._plan.options import Prefer
from .._plan.problems import describe_shapes
from .._report import brief
from . import contents
from .built import Built
from .changes import Changes, Edit
from .classes import is_users
from .columns import unpacked
from .differences import MODE, difference, is_number, is_setting, is_typed, is_untouched
from .forms import CONTENTS, DATA_FRAME, TENSOR
from .holders import Holder, ModuleForm, Slots
from .long import LONG, LongBaseline
from .making import Failure, Maker
from .owners import Written
from .unchanged import OR_IGNORE, Note, is_same_number, note_on_content, notes_on_constants
from .undo import Undo
from .walk import Claims, Graph, Ignored, Node, without


@dataclass(frozen=True)
class Terms:
    """How a restoration goes."""

    prefer: Prefer = "auto"
    rewinds: bool = True  # Whether what has changed here, and had not in the saved run, is taken back.
    keeps_new: bool = False  # Whether that spares the slots that were absent or None, and have been filled here.
    compares: bool = True  # Whether what had not changed is compared with what is here.
    skips: Callable[[str], bool] = lambda name: False  # By live name.
    resizes: Callable[[str], bool] = lambda name: False
    translate: Callable[[str], str] = str  # From a saved name to the live one.
    source: str = "the checkpoint"  # For messages.
    preloaded: Collection[str] = ()  # The names whose baseline is from another load, and so is nothing to go back to.


@dataclass
class _Write:
    node: Node
    fields: dict[Any, Any] = field(default_factory=dict)
    removed: list[Any] = field(default_factory=list)
    order: list[Any] | None = None
    items: list[Any] | None = None

    def onto(self, slots: Slots) -> Slots:
        fields = slots.fields | self.fields
        for key in self.removed:
            fields.pop(key, None)
        if self.order is not None:
            fields = {key: fields[key] for key in (*self.order, *fields) if key in fields}
        return Slots(fields, slots.items if self.items is None else self.items)


class Restoration:
    """Making it writes the slots. Then either `undo` or `finish`.

    Attributes:
        roots: What each root is now to be.
        notes: What differs.
        misfits: By name, the saved contents that cannot be put back. Whoever does not refuse them leaves them out.
    """

    def __init__(
        self, graph: Graph, built: Built, changes: Changes, roots: Mapping[str, Any], claims: Claims, terms: Terms
    ) -> None:
        self._graph, self._built, self._changes, self._claims, self._terms = graph, built, changes, claims, terms
        self._weights = set(map(id, claims.weights.values()))
        self._ignored = Ignored(changes.ignore)
        self._blocked: list[str] = []  # The prefixes of objects that are of another class.
        self._last: list[Callable[[], object]] = []
        self.roots, self.notes, self.misfits = dict(roots), list[Note](), dict[str, str]()
        self.undo = Undo()
        try:
            with parsing(terms.source):
                self._restore()
        except BaseException:
            self.undo()
            raise

    def finish(self) -> None:
        """Call it after the owners' own load code. It fills the contents."""
        self._written.reconcile()
        for step in self._last:
            step()

    def _restore(self) -> None:
        changes, terms = self._changes, self._terms
        self._block_other_classes()
        maker = Maker(changes.values, self._graph, self._built, self._find, changes.device)
        edits = [(node, changes.edits[name]) for name, node in self._found(changes.edits) if self._holds_slots(node)]
        for node, edit in edits:
            self._pair(maker, node, edit)
        maker.make()
        for name, node in self._found(changes.shapes):
            self._resize(node, *map(tuple, changes.shapes[name]))
        claimed = {node: changes.claimed[name] for name, node in self._found(changes.claimed, noting=False)}
        if terms.rewinds:
            self._rewind(claimed)
        for form, value, slots in maker.refills:
            self.undo.write(form, value, slots)
        for write in [self._planned(maker, node, edit) for node, edit in edits]:
            self._write(write.node, write.onto(self._read(write.node)))
        self._follow_parametrizations()
        self._last += (partial(contents.overwrite, *overwrite) for overwrite in maker.overwrites)
        for name, node in self._found(changes.contents):
            self._plan_content(node, changes.contents[name])
        for name, node in self._found(changes.modes):
            self._set_mode(node, *changes.modes[name])
        for failure in maker.gaps:
            self._note_failure("", failure)
        for name, what in changes.opaque.items():
            self._note_failure(terms.translate(name), Failure(f"{what} cannot be stored"))
        if terms.compares:
            self._compare()
        owners = (node for node in self._graph.nodes.values() if _has_load_code(node))
        watched = (node for node in (*owners, *(node for node, _ in edits)) if node is not self._graph.top)
        hidden = {node: self._hidden(node, claimed) for node in watched if not self._claims.is_closed(node.value)}
        self._written = Written(self._graph, self._built, hidden)
        self.notes = list(dict.fromkeys(self.notes))

    def _find(self, name: str) -> Node | None:
        return self._graph.find(self._terms.translate(name))

    def _is_left(self, name: str) -> bool:
        return bool(name) and (self._ignored(name) or self._terms.skips(name) or name.startswith(tuple(self._blocked)))

    def _found(self, names: Collection[str], *, noting: bool = True) -> Iterator[tuple[str, Node]]:
        """Each saved name with its node, unless that is left alone."""
        for name in names:
            node, live_name = self._find(name), self._terms.translate(name)
            if node is None and noting and not self._is_left(live_name):
                self.notes.append(Note("unexpected", live_name, "was changed by training, and is not here; dropped"))
            elif node is not None and not self._is_left(node.name) and not self._claims.is_closed(node.value):
                yield name, node

    def _holds_slots(self, node: Node) -> bool:
        if node.slots is None:
            self.notes.append(Note("unexpected", node.name, "was changed by training, and is something else here"))
        return node.slots is not None

    @staticmethod
    def _form(node: Node) -> Holder:
        assert isinstance(node.form, Holder)
        return node.form

    def _read(self, node: Node) -> Slots:
        return self._form(node).read(self.roots if node is self._graph.top else node.value)

    def _write(self, node: Node, slots: Slots) -> None:
        self.undo.write(self._form(node), self.roots if node is self._graph.top else node.value, slots)

    def _block_other_classes(self) -> None:
        for name, node in self._found(self._changes.classes):
            saved, now = self._changes.classes[name], type_name(type(node.value))
            if saved != now and not any(map(is_parametrized_class, (saved, now))):
                detail = f"had been made a {saved.rpartition('.')[2]}; do that before the load"
                self.notes.append(Note("unsaved", node.name, detail))
                self._blocked += node.name + "/", node.name + "."

    def _follow_parametrizations(self) -> None:
        for node in self._graph.nodes.values():
            if type(node.form) is ModuleForm and not self._claims.is_closed(node.value):
                self.undo.add(partial(object.__setattr__, node.value, "__class__", type(node.value)))
                match_class_to_parametrizations(node.value)

    def _slot_name(self, node: Node, label: str) -> str:
        return self._terms.translate(label) if node is self._graph.top else node.prefix + label

    def _key(self, node: Node, saved: Any) -> Any:
        """The key of a root is its name, which may have changed."""
        return self._terms.translate(saved) if node is self._graph.top and type(saved) is str else saved

    def _pair(self, maker: Maker, node: Node, edit: Edit) -> None:
        live = self._read(node)
        if "labels" in edit:
            for label, key, value in zip(edit["labels"], unpacked(edit["keys"]), unpacked(edit["values"]), strict=True):
                if not self._is_left(self._slot_name(node, label)):
                    was_empty = edit["was"].get(label, "set") is None
                    maker.pair(value, live.fields.get(self._key(node, maker.values[key])), is_codes=was_empty)
        if "items" in edit and not node.long and len(items := unpacked(edit["items"])) < LONG:
            for index, item in zip(items, live.items, strict=False):
                maker.pair(index, item)

    def _planned(self, maker: Maker, node: Node, edit: Edit) -> _Write:
        write, failures = _Write(node), maker.failures
        keys, values, items = (unpacked(edit.get(part, [])) for part in ("keys", "values", "items"))
        if edit.get("is_whole"):
            if failure := next((failures[part] for part in (*keys, *values, *items) if part in failures), None):
                self._note_failure(node.name, failure)
                return write
            write.fields = {maker[key]: maker[value] for key, value in zip(keys, values, strict=True)}
            write.removed = [key for key in self._read(node).fields if key not in write.fields]
            write.order = list(write.fields)
            write.items = with_layout([maker[item] for item in items], edit.get("layout"))
            return write
        live, lacks_a_part = self._read(node).fields, False
        for label, key, value in zip(edit.get("labels", ()), keys, values, strict=True):
            if self._is_left(name := self._slot_name(node, label)):
                continue
            if failure := failures.get(key) or failures.get(value):
                self._note_failure(name, failure)
                lacks_a_part |= node is not self._graph.top and not failure.is_handle and live.get(label) is None
            elif self._saved_wins(node, name, key := self._key(node, maker[key]), edit["was"].get(label), maker[value]):
                write.fields[key] = maker[value]
        if lacks_a_part:  # A flag may say that it has been made, and would keep the owner from making it again.
            write.fields = {key: value for key, value in write.fields.items() if type(value) is not bool or key == MODE}
        removed = (key for label, key in edit.get("removed", {}).items() if not self._is_left(node.prefix + label))
        write.removed = [maker[key] for key in unpacked(list(removed)) if key not in failures]
        if "order" in edit:
            write.order = [maker[key] for key in unpacked(edit["order"]) if key not in failures]
        if failure := next((failures[item] for item in items if item in failures), None):
            self._note_failure(node.name, failure._replace(is_handle=False))
        elif "items" in edit:
            write.items = with_layout([maker[item] for item in items], edit.get("layout"))
            maxlen = getattr(node.value, "maxlen", None) if self._form(node).native.__name__ == "deque" else None
            if maxlen is not None and len(items) > maxlen:
                self.notes.append(Note("truncated", node.name, f"{len(items)} items saved, room for {maxlen} here"))
        return write

    def _saved_wins(self, node: Node, name: str, key: Any, was: Any, saved: Any) -> bool:
        """Of a value that training has changed. The code may have changed it too."""
        assert node.slots is not None
        built, prefer = node.slots.fields.get(key), self._terms.prefer
        if was is None or not self._terms.compares or not is_number(built) or is_same_number(was, built):
            return True
        if not is_setting(node, key, built) or is_same_number(saved, built):
            return True
        outcome = "the one here is used" if prefer == "code" else 'the saved one is used; prefer="code" takes the other'
        detail = f"began as {brief(was)} when saved, and begins as {brief(built)} here; {outcome}"
        is_edited = is_typed(was) and is_typed(built)  # Rather than drawn or measured anew at each start.
        self.notes.append(Note("setting", name, detail, exact=prefer != "code", warn=prefer == "auto" and is_edited))
        return prefer != "code"

    def _note_failure(self, name: str, failure: Failure) -> None:
        part = self._terms.translate(failure.name) if failure.name else name
        if not failure.is_handle and not self._is_left(part):
            loss = f", so {name} is not restored" if name and name != part else ""
            self.notes.append(Note("unsaved", part, f"{failure.why}{loss}; {failure.cure}, or {OR_IGNORE}"))

    def _resize(self, node: Node, built: tuple[int, ...], saved: tuple[int, ...]) -> None:
        is_ordinary = node.form is TENSOR and contents.has_memory(node.value) and node.value.is_leaf
        if is_ordinary and self._built.shapes.get(node) in (built, saved) and node.value.shape != saved:
            self.undo.resize(node.value, saved)

    def _hidden(self, node: Node, claimed: Mapping[Node, Collection[str]]) -> Collection[Any]:
        """What its owner stores, here or in the saved run."""
        gradient = ["grad"] if id(node.value) in self._weights else []
        return {*claimed.get(node, ()), *self._claims.hidden(node.value), *gradient}

    def _rewind(self, claimed: Mapping[Node, Collection[str]]) -> None:
        graph, changes = self._graph, self._changes
        resized = {node for _, node in self._found(changes.shapes, noting=False)}
        unknown = graph.top.value.keys() - set(map(self._terms.translate, changes.roots))  # To the saved run.
        queue, reached = [graph.top], {graph.top, *filter(None, map(graph.by_name.get, unknown))}
        for node in queue:
            if self._stays(node.name) or self._claims.is_closed(node.value):
                continue
            hidden = self._hidden(node, claimed)
            if (built := self._built.shapes.get(node)) is not None and node not in resized:
                self._resize(node, built, built)
            if node.slots is not None and not node.long:
                self._rewind_slots(node, self._built.unwatched(node, hidden))
            if type(node.form) is ModuleForm and node.model is not None and not self._built.watches_modes:
                models = vars(node.model.value).get(MODE)
                self._set_mode(node, models if self._built.shared_its_mode(node) else node.slots.fields[MODE], models)  # type: ignore[union-attr]
            new = [child for child in dict.fromkeys(graph.held(node, hidden)) if child not in reached]
            reached.update(new)
            queue += new

    def _stays(self, name: str) -> bool:
        return self._is_left(name) or name in self._terms.preloaded

    def _rewind_slots(self, node: Node, hidden: Collection[Any]) -> None:
        now, old = self._read(node), node.slots
        assert old is not None
        if is_untouched(node, now) or not (found := difference(self._graph, node, now, hidden, self._stays)):
            return
        is_left, known = self._claims.is_left, self._graph.nodes
        found.changed = [key for key in found.changed if id(now.fields[key]) in known or not is_left(now.fields[key])]
        write = _Write(node, {key: old.fields[key] for key in (*found.changed, *found.removed) if key in old.fields})
        write.removed = [key for key in found.changed if key not in old.fields]
        if self._terms.keeps_new:
            write.fields, write.removed = {key: it for key, it in write.fields.items() if it is not None}, []
        write.order, write.items = list(old.fields), old.items if found.has_other_items else None
        self._write(node, write.onto(now))

    def _set_mode(self, layer: Node, mode: object, models: object) -> None:
        """A layer that was in its model's mode is left alone if the model is in another one here."""
        if layer.model is not None and (mode != models or models == vars(layer.model.value).get(MODE)):
            self.undo.add(partial(vars(layer.value).__setitem__, MODE, vars(layer.value).get(MODE)))
            vars(layer.value)[MODE] = bool(mode)

    def _plan_content(self, node: Node, saved: Any) -> None:
        value, form = node.value, node.form
        if form not in CONTENTS or not contents.fits(value, form, saved):
            self.misfits[node.name] = "was changed by training, and is of another kind here"
        elif (before := contents.shape_of(saved)) == (now := contents.shape_of(value)):
            if before is not None and saved.dtype != value.dtype:
                self.notes.append(Note("cast", node.name, f"{saved.dtype} saved, {value.dtype} here"))
            self._last.append(partial(contents.overwrite, value, form, saved))
        elif before is not None and now is not None and len(before) == len(now) and self._terms.resizes(node.name):
            detail = f"{describe_shapes(before, now)}; the overlap is kept"
            self.notes.append(Note("resized", node.name, detail, warn=False))
            self._last.append(partial(contents.overwrite_overlap, value, saved))
        else:
            self.misfits[node.name] = describe_shapes(before or (), now or ())

    def _compare(self) -> None:
        changes = self._changes
        for name, node in self._found(changes.digests, noting=False):
            if id(node.value) not in self._weights and (node.long or node.form in (*CONTENTS, DATA_FRAME)):
                self._compare_content(node, changes.digests[name], changes.kept.get(name))
        for name, node in self._found(changes.constants, noting=False):
            if node.slots is not None and not node.long:
                live = without(self._read(node), self._claims.hidden(node.value))
                self.notes += notes_on_constants(node, live, changes.constants[name], self._is_left)

    def _compare_content(self, node: Node, digest: str, kept: Any) -> None:
        value, form = node.value, node.form
        is_same = digest == (node.long.digest_of(value) if node.long else contents.digest(value, form))
        if is_same or (form in CONTENTS and self._claims.is_covered(value)):
            return
        self.notes.append(note := note_on_content(node, kept, self._terms.prefer))
        if note.kind == "restored" and node.long:
            self._write(node, Slots({}, list(kept)))
            self._last.append(partial(setattr, node, "long", LongBaseline(digest)))
        elif note.kind == "restored":
            self._last += partial(contents.overwrite, value, form, kept), partial(setattr, node, "digest", digest)


def _has_load_code(node: Node) -> bool:
    """Torch's own code for a module writes only to its weights."""
    method = getattr(type(node.value), "load_state_dict", None)
    is_plain_module = method is nn.Module.load_state_dict and not is_users(type(node.value))
    return method is not None and not is_plain_module and node.slots is not None
