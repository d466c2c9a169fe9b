"""What to say of a value that training had left alone, if the code here has made another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._plan.options import Prefer
from .._report import Kind, brief
from . import contents
from .differences import is_clock, is_number, order_of, stand_in
from .forms import is_handle, is_leaf, same_leaf
from .holders import Form, Slots
from .walk import Node

OR_IGNORE = "leave it out with ignore= if the run does not depend on it"


class Note(NamedTuple):
    """One thing to tell the user. `exact`: it loses nothing. `warn`: they did not ask for it."""

    kind: Kind
    name: str
    detail: str
    exact: bool = False
    warn: bool = True


def note_on_content(node: Node, kept: Any, prefer: Prefer) -> Note:
    """Of one that differs. `kept` is the saved content if that is small, and a note of `restored` calls for it."""
    differs = "differs from when it was saved, though training does not change it"
    if kept is None:
        detail = f"{differs}, and is too large to be stored; make it as before, with a seed, or {OR_IGNORE}"
        return Note("unsaved", node.name, detail)
    if not _is_replaceable(node, node.form, kept):
        return Note("code", node.name, "has another shape or dtype than when it was saved", warn=False)
    if prefer == "code":
        return Note("code", node.name, f"{differs}; the one here is used", warn=False)
    detail = f'{differs}; the saved one is used, and prefer="code" takes the other'
    return Note("restored", node.name, detail, exact=True, warn=False)


def notes_on_constants(
    node: Node, slots: Slots, saved: Mapping[str, Any], is_left: Callable[[str], bool]
) -> Iterator[Note]:
    live = {str(key): value for key, value in slots.fields.items() if is_leaf(key)}
    if "" in saved and "" not in live:
        live[""] = order_of(node, slots.items) if type(saved[""]) is str else tuple(slots.items)
    for label, was in saved.items():
        now, name = stand_in(live.get(label, was)), (node.prefix + label) if label else node.name
        if is_same_number(was, now) or is_left(name) or is_clock(label, now) or is_handle(now):
            continue
        if was is None and not is_number(now):
            continue
        detail = f"{brief(was)} saved, {brief(now) if is_number(now) or now is None else 'something else'} here"
        if not label and type(was) is str:
            detail = "has other items, or another order; sort what comes from a set, and seed a shuffle"
        is_on_a_layer = node.layer is not None
        yield Note("code", name, detail, exact=not is_on_a_layer, warn=is_on_a_layer)


def is_same_number(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(is_same_number, a, b))
    return a is b or same_leaf(a, b) or (is_number(a) and is_number(b) and type(a) is not tuple and bool(a == b))


def _is_replaceable(node: Node, form: Form, kept: Any) -> bool:
    """Whether the saved content is one that the code here could have made too."""
    value = node.value
    if node.long:
        return type(kept) is list and type(value) is list and len(kept) == len(value)
    if isinstance(value, Tensor) and value.is_meta:
        return False
    same_layout = contents.shape_of(kept) == contents.shape_of(value)
    return contents.fits(value, form, kept) and same_layout and getattr(kept, "dtype", 0) == getattr(value, "dtype", 0)
