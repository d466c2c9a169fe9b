"""All that some roots reach, as digests by name that can be compared between two processes."""

from __future__ import annotations

import datetime
import enum
import gc
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from .._compat.sets import members_of
from .._format.tensors import is_sharded
from .._garbage import collection_postponed
from .._generators import get_spawning, get_state
from .._report import brief
from . import contents
from .cached import cache_digest
from .differences import is_number, order_of
from .forms import (
    ARRAY,
    CACHE,
    CONTENTS,
    DATA_FRAME,
    GENERATOR,
    ITERATOR,
    OBJECT_ARRAY,
    OPAQUE,
    TENSOR,
    is_leaf,
    progress_of,
)
from .holders import Form, MappingForm, SequenceForm
from .long import long_digest
from .walk import Claims, Graph, Ignored, Node

VAST_MAP = "a writable memory map that is too large to read at each save"


class Description(NamedTuple):
    """`text` is for people, and never shows a string. `value` is that of a number, a flag or a time."""

    digest: str
    text: str
    value: Any = None
    form: Form | None = None  # None for a leaf.
    cls: type = object
    is_whole: bool = False  # Whether it is of a data frame or a long container, which one digest stands for.
    order: str = ""  # Of a short list.

    @property
    def is_generator(self) -> bool:
        return self.form is GENERATOR

    @property
    def is_content(self) -> bool:
        """Whether it is of a tensor, an array or a generator."""
        return self.form in (TENSOR, ARRAY, GENERATOR)

    @property
    def is_array(self) -> bool:
        """Or a tensor, unless it is a single number."""
        return self.form in (TENSOR, ARRAY) and self.value is None

    @property
    def moves_unseen(self) -> bool:
        """As a Python generator does, whose place cannot be read."""
        return not self.digest and self.form in (ITERATOR, CACHE, ARRAY)

    @property
    def is_table(self) -> bool:
        return issubclass(self.cls, (dict, set, frozenset))

    @property
    def may_be_text(self) -> bool:
        return self.form is None and self.cls in (str, bytes, tuple)


@collection_postponed()
def describe(
    roots: Mapping[str, Any], ignore: Iterable[str] = (), claims: Claims | None = None, only: Ignored | None = None
) -> dict[str, Description]:
    """Of every leaf, content, container and opaque object. Each name is, or starts with, one that `reach` gives.

    `only` matches the names that are wanted, if not all are.
    """
    unwanted = Ignored(ignore)

    def ignored(name: str) -> bool:
        return unwanted(name) or (only is not None and not only(name))

    return _describe(Graph(), roots, claims or Claims(), ignored)


class Described:
    """One root's description. That it still holds is told far quicker than a new one is made."""

    def __init__(
        self, name: str, value: Any, claims: Claims, *, is_thorough: bool = True, ignored: Ignored | None = None
    ) -> None:
        """Without `is_thorough`, a table or a long container is unchanged while it holds the same values."""
        graph, self._value = Graph(), value
        self.found = _describe(graph, {name: value}, claims, ignored or (lambda name: False))
        nodes = [node for node in graph.nodes.values() if not claims.is_closed(node.value)]
        self.opened = {node.name: node.value for node in nodes}
        self._long = [(node.long, node.value) for node in nodes if node.long and is_thorough]
        self._whole = [node for node in nodes if node.form in (*CONTENTS, DATA_FRAME, ITERATOR, CACHE)]
        holders = [node.value for node in nodes if node.slots is not None and not (node.long and is_thorough)]
        self._holders = [*holders, *(_attributes_of(it) for it in holders if type(it).__dictoffset__)]
        self._arrays = [node.value for node in nodes if node.form is OBJECT_ARRAY]  # `gc` does not see into them.
        self._tables = [it for it in self._holders if is_thorough and issubclass(type(it), dict)]
        parts = self._parts()
        # The leaves are kept, so that no other takes the place of one in memory. A model that is let go of is not.
        self._places, self._leaves = list(map(id, parts)), [it for it in parts if not claims.is_closed(it)]

    def _parts(self) -> list[Any]:
        values = gc.get_referents(*self._holders)
        if self._tables or self._arrays:
            values += chain(*map(dict.keys, self._tables), *(array.flat for array in self._arrays))
        return values

    def is_of(self, value: object) -> bool:
        if value is not self._value or not self.opened:
            return value is self._value
        if list(map(id, self._parts())) != self._places:
            return False
        return not (self._long or self._whole) or self._has_same_contents()

    def _has_same_contents(self) -> bool:
        now = ((_of_node(node), self.found.get(node.name)) for node in self._whole)
        is_alike = all(new is None or old is None or new.digest == old.digest for new, old in now)
        return is_alike and all(long.is_like(it) for long, it in self._long)


def _attributes_of(value: object) -> Any:
    """The dict itself, which a class hides behind a proxy."""
    table = object.__getattribute__(value, "__dict__")
    return gc.get_referents(table)[0] if type(table) is MappingProxyType else table


def _describe(
    graph: Graph, roots: Mapping[str, Any], claims: Claims, ignored: Callable[[str], bool]
) -> dict[str, Description]:
    found = dict[str, Description]()
    for node in (graph.top, *graph.add(roots, claims)):
        is_left_out = node is graph.top or ignored(node.name) or claims.is_closed(node.value)
        if not is_left_out and (description := _of_node(node)) is not None:
            is_whole = node.long is not None or node.form is DATA_FRAME
            order = order_of(node, node.slots.items if node.slots else ())
            found[node.name] = description._replace(
                form=node.form, cls=type(node.value), is_whole=is_whole, order=order
            )
        for label, _, item in graph.parts(node, node.slots) if node.slots is not None else ():
            if label is not None and is_leaf(item) and not ignored(node.prefix + label):
                found[node.prefix + label] = _of_leaf(item)
    return found


def _of_leaf(value: Any) -> Description:
    digest = xxh3_64_hexdigest(repr(value).encode(errors="backslashreplace"))
    if is_number(value) or value is None or isinstance(value, datetime.datetime):
        return Description(digest, brief(value), value, cls=type(value))
    text = value.name if isinstance(value, enum.Enum) else f"a {type(value).__name__}"
    return Description(digest, text, cls=type(value))


def _of_node(node: Node) -> Description | None:
    value, form = node.value, node.form
    if form is GENERATOR and not (get_spawning(value) or {}).get("n_children_spawned", 1):
        # Until it spawns, its seed shows only in its position, which is all that most scripts restore.
        return Description(xxh3_64_hexdigest(repr(get_state(value)).encode()), form.description)
    if contents.is_a_vast_map(value):
        return Description("", VAST_MAP)
    if form is CACHE:
        return Description(cache_digest(node, Graph()), form.description)
    if form in CONTENTS:
        shape = contents.shape_of(value)
        text = form.description if shape is None else f"{form.description} of shape {list(shape)}"
        if shape == () and contents.is_storable(value, form) and not is_sharded(value):
            return Description(contents.digest(value, form), brief(value.item()), value.item())
        return Description(contents.digest(value, form), text)
    if form is DATA_FRAME:
        return Description(contents.digest(value, form), form.description)
    if form in OPAQUE:
        progress = progress_of(value) if form is ITERATOR else None
        return Description(progress or "", f"{form.description}, {progress}" if progress else form.description)
    if not isinstance(form, (MappingForm, SequenceForm)) or node.slots is None or node.name.endswith(">"):
        return None
    size = form.native.__len__(value)
    text = f"a {type(value).__name__} of {size:,} item{'s' * (size != 1)}"
    is_set = form.native in (set, frozenset)
    digest = node.long.digest if node.long else (is_set and long_digest(value)) or str(size)
    # Only numbers are sure to have one order in both processes.
    layout = members_of(value).layout if is_set and size and all(map(is_number, value)) else None
    return Description(digest + (xxh3_64_hexdigest(layout) if layout else ""), text)
