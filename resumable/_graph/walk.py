"""The walk: every object that some roots reach, once, under the shortest name that leads to it."""

from __future__ import annotations

import fnmatch
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from queue import LifoQueue, PriorityQueue, Queue
from threading import Thread
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from .._compat.bookkeeping import HOOK_TABLES, MODULE_TABLES
from .._secrets import has_credential_form
from .classes import users_classes
from .contents import place_of
from .forms import CELL, FIXED, HOOKS, PLAIN_DICT, QUEUE, TENSOR, form_of, is_address, is_leaf
from .holders import Attribute, Form, Holder, ModuleForm, OptimizerForm, SequenceForm, Slots
from .long import LONG, LongBaseline, is_long
from .wrappers import unwrapped

# What lies beyond these limits is not watched, and so is stored whole at every save.
_CONTAINERS = (dict, list, tuple)
MAX_DEPTH = 200
MAX_OBJECTS = 2_000_000
NO_SLOTS = Slots({}, [])


class Claims:
    """What the owners of objects store and restore themselves, and the walk therefore leaves to them."""

    def __init__(self, closed: Iterable[object] = (), closed_classes: Collection[type] = ()) -> None:
        self._closed = {id(value): value for value in closed if not is_leaf(value)}
        self._closed_classes = tuple(closed_classes)
        self._hidden: dict[int, tuple[object, set[Any]]] = {}
        self._covered: list[object] = []
        self._covered_places: set[object] | None = None
        self.weights: dict[str, Tensor] = {}  # By full name. Their owner fills them, and restores their gradients.

    def copy(self, closed_classes: Collection[type] = ()) -> Claims:
        claims = Claims(self._closed.values(), (*self._closed_classes, *closed_classes))
        for value, keys in self._hidden.values():
            claims.hide(value, *keys)
        return claims

    def close(self, value: object) -> None:
        """Do not look into this object."""
        if not is_leaf(value):  # An entry that holds None or 0 shares that object with every other slot that does.
            self._closed[id(value)] = value

    def hide(self, value: object, *keys: Any) -> None:
        """Pass over these attributes of an object, or keys of a dict."""
        self._hidden.setdefault(id(value), (value, set()))[1].update(keys)

    def cover(self, values: Iterable[object]) -> None:
        """The owner restores the contents of these tensors and arrays, and so of any with the same memory."""
        self._covered += values
        self._covered_places = None

    def is_closed(self, value: object) -> bool:
        return id(value) in self._closed or issubclass(type(value), self._closed_classes)

    def is_left(self, value: object) -> bool:
        """Whether even a slot that has come to hold this object is left alone, as one that holds a handle is."""
        return id(value) in self._closed and not isinstance(value, (dict, list, tuple, set, deque, Tensor, np.ndarray))

    def hidden(self, value: object) -> Collection[Any]:
        return self._hidden[id(value)][1] if id(value) in self._hidden else ()

    def is_covered(self, value: object) -> bool:
        if self._covered_places is None:
            self._covered_places = set(map(place_of, self._covered))
        return bool(self._covered) and place_of(value) in self._covered_places


class Ignored:
    """The globs of `ignore`. One that names an object also leaves out all that is named after it."""

    def __init__(self, globs: Iterable[str] = ()) -> None:
        self.globs = tuple(dict.fromkeys(globs))
        # A dot may be typed for the slash that follows an entry's name, and a name may hold brackets of its own.
        spellings = [text.replace("/", ".") for glob in self.globs for text in (glob, glob.replace("[", "[[]"))]
        patterns = (fnmatch.translate(text + end) for text in spellings for end in ("", ".*"))
        self._match = re.compile("|".join(patterns)).match

    def __bool__(self) -> bool:
        return bool(self.globs)

    def __call__(self, name: str) -> bool:
        return bool(self.globs) and self._match(name.replace("/", ".")) is not None


class Node:
    """One object as the walk met it."""

    __slots__ = (
        *("children", "depth", "digest", "form", "is_users_data", "layer", "long", "model", "name", "prefix", "slots"),
        "value",
    )

    def __init__(self, value: Any, form: Form, name: str, prefix: str, depth: int) -> None:
        self.value, self.form, self.name, self.depth = value, form, name, depth
        self.prefix = prefix  # What the names of its slots start with.
        self.slots: Slots | None = None  # None if it is not looked into.
        self.children: list[Node] | None = None  # None unless each of its slots holds a leaf or a node.
        self.digest: str | None = None  # Of its content.
        self.long: LongBaseline | None = None  # For a container that is compared and stored whole.
        self.layer: Node | None = None  # The module that holds it, through containers alone.
        self.is_users_data = False  # Of a container in a variable, a dataset or an object of the user's.
        self.model: Node | None = None  # For a module, the outermost one that it is part of.


def form_at(holder: Form, key: Any, value: Any) -> Form:
    """The form of what a holder has under this key."""
    has_hooks = type(holder) in (ModuleForm, OptimizerForm) or holder is TENSOR
    return HOOKS if has_hooks and key in HOOK_TABLES and isinstance(value, dict) else form_of(value)


def is_transparent(holder: Form, key: Any, form: Form) -> bool:
    """Whether what this child holds is named as if its holder held it, as a module's parameters are."""
    return form is CELL or (type(holder) is ModuleForm and key in MODULE_TABLES)


class Graph:
    def __init__(self, *, looks_into_long: bool = False) -> None:
        """With `looks_into_long`, a long container's slots are kept, though not what they hold."""
        self._looks_into_long = looks_into_long
        self.top = Node({}, PLAIN_DICT, "", "", 0)  # Its fields are the roots.
        self.top.slots = Slots(self.top.value, [])
        self.nodes: dict[int, Node] = {}  # By the id of the object.
        self.by_name: dict[str, Node] = {"": self.top}
        self._other_names: dict[str, Node] = {}

    def __del__(self) -> None:
        """Nodes refer to each other, and would keep a model's memory until the next garbage collection."""
        for node in self.nodes.values():
            node.children = node.layer = node.model = None

    def add(self, roots: Mapping[str, Any], claims: Claims) -> list[Node]:
        """Walk from more roots, and return the nodes that are new. Modules go first, since they name their weights."""
        self.top.value.update(roots)
        ordered = sorted(roots.items(), key=lambda root: not issubclass(type(root[1]), nn.Module))
        starts = [self._meet(value, form_of(value), self.top, name) for name, value in ordered if not is_leaf(value)]
        added: list[Node] = []
        weights = set(map(id, claims.weights.values()))
        for queue in starts:
            for node in queue:
                if isinstance(node.form, Holder) and node.slots is None and not claims.is_closed(node.value):
                    queue += self._look_into(node, claims, weights)
            added += queue
        return added

    def _meet(self, value: Any, form: Form, holder: Node, label: str, *, transparent: bool = False) -> list[Node]:
        """The nodes that this slot adds: none if its value is known or lies beyond the limits."""
        name = holder.prefix + (f"<{label}>" if transparent else label)
        if (known := self.nodes.get(id(value))) is not None:
            self._other_names.setdefault(name, known)
            return []
        if holder.depth >= MAX_DEPTH or len(self.nodes) >= MAX_OBJECTS:
            return []
        if type(form) is ModuleForm and (inner := unwrapped(value)) is not value:
            added = self._meet(inner, form_of(inner), holder, label)
            wrapper = self._register(Node(value, FIXED, f"{name}<wrapper>", "", holder.depth + 1))
            wrapper.children = [self.nodes[id(inner)]]
            return added
        if type(value) in (Queue, LifoQueue, PriorityQueue) and not _holds_a_thread(holder):
            form = QUEUE
        node = self._register(Node(value, form, name, "", holder.depth + 1))
        if transparent:
            node.prefix = holder.prefix + label * (form is CELL)
        else:
            node.prefix = node.name + ("/" if holder is self.top else ".")
        if type(value) in _CONTAINERS and not label.startswith("_"):
            is_of_the_data = issubclass(type(holder.value), (Dataset, Sampler)) or bool(users_classes(holder.value))
            node.is_users_data = holder is self.top or holder.is_users_data or is_of_the_data
        if type(form) is ModuleForm:
            node.layer, node.model = node, holder.layer.model if holder.layer else node
        elif type(value) in _CONTAINERS or form is TENSOR or transparent:
            node.layer = None if holder.form is TENSOR else holder.layer
        return [node]

    def _register(self, node: Node) -> Node:
        name, count = node.name, 1
        while node.name in self.by_name:
            count += 1
            node.name = f"{name}~{count}"
        self.nodes[id(node.value)] = self.by_name[node.name] = node
        return node

    def _look_into(self, node: Node, claims: Claims, weights: Collection[int]) -> list[Node]:
        value, form = node.value, node.form
        assert isinstance(form, Holder)
        if self._looks_into_long and is_long(value, form) and len(value) >= LONG:
            node.slots, node.children = form.read(value), []
            return []
        may_be_taken_whole = not self._looks_into_long and is_long(value, form) and not claims.hidden(value)
        if may_be_taken_whole and (long := LongBaseline.of(value)):
            node.long, node.slots = long, NO_SLOTS
            return []
        hidden = ("grad",) if form is TENSOR and id(value) in weights else claims.hidden(value)
        node.slots = slots = without(form.read(value), hidden)
        added, held = [], []
        for label, key, item in self.parts(node, slots):
            if is_leaf(item):
                continue
            held.append(item)
            if label is None:
                continue
            child_form = form_at(form, key, item)
            transparent = is_transparent(form, key, child_form)
            met = self._meet(item, child_form, node, label, transparent=transparent)
            added += met
            if transparent and met:  # At once, so that a weight's own name comes before any other for it.
                added += self._look_into(met[0], claims, weights)
        if all(id(item) in self.nodes for item in held):
            node.children = [self.nodes[id(item)] for item in held]
        return added

    def parts(self, node: Node, slots: Slots) -> Iterator[tuple[str | None, Any, Any]]:
        """Each label, key and value. A set's members have no label, as their order may differ in another process."""
        for position, (key, item) in enumerate(slots.fields.items()):
            label = self.label(key, position)
            if label is not key and (type(key) is str or not is_leaf(key)):
                yield f"<key {position}>", None, key
            yield label, key, item
        is_set = isinstance(node.form, SequenceForm) and node.form.is_set
        for position, item in enumerate(slots.items):
            yield None if is_set else str(position), position, item
        for cls in users_classes(node.value):
            yield f"<class {cls.__name__}>", None, cls

    def label(self, key: Any, position: int) -> str:
        if type(key) is str:
            return str(position) if has_credential_form(key) else key
        if not is_address(key) and (type(key) is Attribute or is_leaf(key)):
            return str(key)
        known = self.nodes.get(key if is_address(key) else id(key))  # As where a table goes by parameter.
        return known.name.rpartition("/")[2] if known is not None and known.layer is not None else str(position)

    def held(self, node: Node, hidden: Collection[Any] = ()) -> list[Node]:
        """The nodes in a node's slots, as they were when it was met."""
        if node.slots is None or (node.children is not None and not hidden):
            return node.children or []
        values = (item for _, _, item in self.parts(node, without(node.slots, hidden)))
        return [self.nodes[id(item)] for item in values if id(item) in self.nodes]

    def find(self, name: str) -> Node | None:
        """The node of this name, also if the way there leads through another name for one of its holders."""
        for _ in range(MAX_DEPTH):
            if (node := self.by_name.get(name) or self._other_names.get(name)) is not None:
                return node
            ends = (separator.start() for separator in reversed(list(re.finditer("[./]", name))))
            end = next((end for end in ends if name[:end] in self._other_names), None)
            if end is None or self._other_names[name[:end]].prefix + name[end + 1 :] == name:
                break
            name = self._other_names[name[:end]].prefix + name[end + 1 :]
        return self.by_name.get(name.removesuffix("<wrapper>"))

    def remove(self, roots: Collection[str], keeping: Iterable[object]) -> None:
        """Forget these roots, and all that only they and none of `keeping` reach."""
        for name in roots:
            self.top.value.pop(name, None)
        queue = [self.top, *(self.nodes[id(value)] for value in keeping if id(value) in self.nodes)]
        reached = set(map(id, queue))
        for node in queue:
            new = {id(child): child for child in self.held(node) if id(child) not in reached}
            reached.update(new)
            queue += new.values()
        self.nodes = {key: node for key, node in self.nodes.items() if id(node) in reached}
        self.by_name = {name: node for name, node in self.by_name.items() if id(node) in reached}
        self._other_names = {name: node for name, node in self._other_names.items() if id(node) in reached}

    def substitute(self, replacements: Mapping[Node, Any]) -> None:
        """Let other objects stand where these nodes' objects stood, as if the code had built them there."""
        new = {id(node.value): value for node, value in replacements.items()}
        for node in (self.top, *self.nodes.values()):
            if node.slots is not None and (node.children is None or not replacements.keys().isdisjoint(node.children)):
                fields = {new.get(id(k), k): new.get(id(item), item) for k, item in node.slots.fields.items()}
                node.slots.items[:] = [new.get(id(item), item) for item in node.slots.items]
                node.slots = Slots(fields, node.slots.items)
        assert self.top.slots is not None
        self.top.value = self.top.slots.fields
        for node, value in replacements.items():
            del self.nodes[id(node.value)]
            node.value, self.nodes[id(value)] = value, node


def _holds_a_thread(node: Node) -> bool:
    values = [*node.slots.fields.values(), *node.slots.items] if node.slots is not None else []
    values += (item for value in values[:] if type(value) in (list, tuple) for item in value[:1])
    return any(issubclass(type(value), (Thread, Executor)) for value in values)


def without(slots: Slots, hidden: Collection[Any]) -> Slots:
    if not hidden:
        return slots
    fields = slots.fields.items()
    return Slots({k: v for k, v in fields if (k.name if type(k) is Attribute else k) not in hidden}, slots.items)


def reach(
    roots: Mapping[str, Any],
    closed: Iterable[object] = (),
    closed_classes: Collection[type] = (),
    claims: Claims | None = None,
) -> Iterator[tuple[str, Any]]:
    """The name and the object of all that the roots reach, but for leaves and the items of long plain containers."""
    graph = Graph()
    graph.add(roots, claims or Claims(closed, closed_classes))
    return ((name, node.value) for name, node in graph.by_name.items() if node is not graph.top)


def new_objects(values: Iterable[Any], graph: Graph) -> dict[int, Any]:
    """By id, what these values reach that is no node of the graph. Long containers are not looked into."""
    found: dict[int, Any] = {}
    queue = list(values)
    for value in queue:
        if type(value) in (int, float) or id(value) in graph.nodes or id(value) in found:
            continue
        found[id(value)], form = value, form_of(value)
        if isinstance(form, Holder) and not (is_long(value, form) and len(value) >= LONG):
            fields, items = form.read(value)
            queue += (*fields.values(), *items)
    return found
