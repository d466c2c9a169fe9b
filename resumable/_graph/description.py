"""All that some roots reach, as digests by name that can be compared between two processes."""

from __future__ import annotations

import datetime
import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from .._compat.sets import members_of
from .._format.tensors import is_sharded
from .._garbage import collection_postponed
from .._generators import get_spawning, get_state
from .._report import brief
from . import contents
from .differences import is_number
from .forms import CONTENTS, GENERATOR, ITERATOR, OPAQUE, is_leaf, progress_of
from .holders import MappingForm, SequenceForm
from .long import long_digest
from .walk import Claims, Graph, Ignored, Node


class Description(NamedTuple):
    """`text` is for people, and never shows a string. `value` is that of a number, a flag or a time."""

    digest: str
    text: str
    value: Any = None


@collection_postponed()
def describe(
    roots: Mapping[str, Any], ignore: Iterable[str] = (), claims: Claims | None = None, only: Ignored | None = None
) -> dict[str, Description]:
    """Of every leaf, content, container and opaque object. Each name is, or starts with, one that `reach` gives.

    `only` matches the names that are wanted, if not all are.
    """
    graph, unwanted, found, claims = Graph(), Ignored(ignore), dict[str, Description](), claims or Claims()

    def ignored(name: str) -> bool:
        return unwanted(name) or (only is not None and not only(name))

    for node in (graph.top, *graph.add(roots, claims)):
        is_left_out = node is graph.top or ignored(node.name) or claims.is_closed(node.value)
        if not is_left_out and (description := _of_node(node)) is not None:
            found[node.name] = description
        for label, _, item in graph.parts(node, node.slots) if node.slots is not None else ():
            if label is not None and is_leaf(item) and not ignored(node.prefix + label):
                found[node.prefix + label] = _of_leaf(item)
    return found


def _of_leaf(value: Any) -> Description:
    digest = xxh3_64_hexdigest(repr(value).encode(errors="backslashreplace"))
    if is_number(value) or value is None or isinstance(value, datetime.datetime):
        return Description(digest, brief(value), value)
    return Description(digest, value.name if isinstance(value, enum.Enum) else f"a {type(value).__name__}")


def _of_node(node: Node) -> Description | None:
    value, form = node.value, node.form
    if form is GENERATOR and not (get_spawning(value) or {}).get("n_children_spawned", 1):
        # Until it spawns, its seed shows only in its position, which is all that most scripts restore.
        return Description(xxh3_64_hexdigest(repr(get_state(value)).encode()), form.description)
    if form in CONTENTS:
        shape = contents.shape_of(value)
        text = form.description if shape is None else f"{form.description} of shape {list(shape)}"
        if shape == () and contents.is_storable(value, form) and not is_sharded(value):
            return Description(contents.digest(value, form), brief(value.item()), value.item())
        return Description(contents.digest(value, form), text)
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
