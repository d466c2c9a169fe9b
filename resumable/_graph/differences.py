"""How the slots of one object differ from its baseline, and which of them are constants of the code."""

from __future__ import annotations

import datetime
import marshal
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from .._compat.sets import layout_of
from .._secrets import has_credential_form
from .classes import is_users
from .forms import (
    CLASS,
    FIXED,
    FUNCTION,
    HANDLE,
    METHOD,
    TENSOR,
    code_name,
    form_of,
    is_address,
    is_handle,
    is_leaf,
    same_leaf,
)
from .holders import Holder, MappingForm, ModuleForm, Slots
from .walk import Graph, Node, without
from .wrappers import unwrapped

_CORPUS = 1 << 16  # From this length on, a text is compared.
MODE = "training"
_YEAR = 365 * 24 * 3600
_STARTED = time.monotonic()
_CLOCK_WORDS = re.compile(r"time|clock|start|begin|tic|\bt\d?\b|last|since|now", re.IGNORECASE)
_OPENING_WORDS = re.compile(r"open|init|set_?up|ready|connect|start|load|creat|clos|attach|running", re.IGNORECASE)


@dataclass
class Difference:
    """Of one node. `now` are its slots at present, without the hidden ones."""

    now: Slots
    changed: list[Any] = field(default_factory=list)  # Keys that are new, or have another value.
    removed: list[Any] = field(default_factory=list)
    unchanged: list[Any] = field(default_factory=list)
    unclear: list[Any] = field(default_factory=list)  # Flags that may note the opening of a handle, or be state.
    is_reordered: bool = False  # By more than the changed and removed keys explain.
    has_other_items: bool = False

    def __bool__(self) -> bool:
        return bool(self.changed or self.removed or self.is_reordered or self.has_other_items)


def is_untouched(node: Node, now: Slots) -> bool:
    """The quick test: each slot holds the very object that it held."""
    old = node.slots
    return (
        old is not None
        and node.children is not None
        and len(now.fields) == len(old.fields)
        and len(now.items) == len(old.items)
        and all(map(is_, now.fields.values(), old.fields.values()))
        and all(map(is_, now.fields, old.fields))
        and all(map(is_, now.items, old.items))
        and layout_of(now.items) == layout_of(old.items)
    )


def difference(
    graph: Graph, node: Node, now: Slots, hidden: Collection[Any], left: Callable[[str], bool]
) -> Difference:
    """`left` says by name which slots are left alone. So are handles, and what notes that one has been opened."""
    assert node.slots is not None
    now, old = without(now, hidden), without(node.slots, hidden)
    found, opened = Difference(now), []

    def is_same(value: Any, before: Any) -> bool:
        if value is before:
            is_code = form_of(value) in (FIXED, FUNCTION, CLASS, METHOD)  # As a set's member it has no node.
            return id(value) in graph.nodes or is_leaf(value) or form_of(value) is HANDLE or is_code
        if type(form_of(value)) is ModuleForm and type(form_of(before)) is ModuleForm:
            return unwrapped(value) is unwrapped(before)
        return same_leaf(value, before)

    for position, (key, value) in enumerate(now.fields.items()):
        before = old.fields.get(key)
        if key in old.fields and is_same(value, before):
            found.unchanged.append(key)
        elif (is_handle(value) or (value is None and is_handle(before))) and not is_other_code(value, before):
            opened.append(key)
        elif not left(node.prefix + graph.label(key, position)):
            found.changed.append(key)
    for position, (key, before) in enumerate(old.fields.items()):
        if key not in now.fields and not is_handle(before) and not left(node.prefix + graph.label(key, position)):
            found.removed.append(key)
    if node is graph.top:
        return found
    _leave_notes_of_opening(found, old, opened)
    if isinstance(node.form, MappingForm):
        kept_order = [
            *(key for key in old.fields if key in now.fields),
            *(k for k in now.fields if k not in old.fields),
        ]
        found.is_reordered = not all(a is b or same_leaf(a, b) for a, b in zip(kept_order, now.fields, strict=True))
    same_items = len(now.items) == len(old.items) and all(map(is_same, now.items, old.items))
    same_items = same_items and layout_of(now.items) == layout_of(old.items)
    only_handles = is_handle(list(now.items or old.items))
    found.has_other_items = not same_items and not only_handles
    return found


def is_other_code(value: object, before: object) -> bool:
    """As after `backend = torch`. A module is a handle only where it is imported late, into an empty slot."""
    return issubclass(type(value), ModuleType) and code_name(before) not in (None, code_name(value))


def _leave_notes_of_opening(found: Difference, old: Slots, opened: list[Any]) -> None:
    """Brought back without its handle, such a flag or process id would keep the owner from opening that again."""
    values = found.now.fields
    if any(map(is_handle, values.values())):
        found.changed = [key for key in found.changed if not is_process_id(values[key])]
    flags = [key for key in found.changed if type(values[key]) is bool and key != MODE] if opened else []
    handles = [str(key).strip("_") for key in opened]
    notes = [key for key in flags if _OPENING_WORDS.search(str(key)) or any(name in str(key) for name in handles)]
    if not notes and len(flags) == 1 and old.fields.keys().isdisjoint(opened):
        notes = flags
    found.unclear = [] if notes else flags
    found.changed = [key for key in found.changed if key not in (notes or flags)] if flags else found.changed


def is_process_id(value: object) -> bool:
    return type(value) is int and value == os.getpid()


def is_clock(name: str, value: object) -> bool:
    """Whether this is a reading of the time. A monotonic clock's is like any number, so its name must say so."""
    if isinstance(value, datetime.datetime):
        return True
    if type(value) not in (int, float) or not isinstance(value, (int, float)):
        return False
    if any(abs(value - time.time() * scale) < _YEAR * scale / 12 for scale in (1, 1e3, 1e9)):
        return type(value) is float or _CLOCK_WORDS.search(name) is not None
    is_recent = type(value) is float and _STARTED - 600 <= value <= time.monotonic() and not is_typed(value)
    return is_recent and _CLOCK_WORDS.search(name.rpartition("/")[2].rpartition(".")[2]) is not None


def is_typed(value: object) -> bool:
    """Whether a person could have written it. A measured or drawn number has all its digits."""
    return not isinstance(value, (float, np.floating)) or float(f"{value:.6g}") == value


def is_number(value: object) -> bool:
    """A number, a flag, or a short tuple of those."""
    if type(value) is tuple:
        return 0 < len(value) <= 16 and all(type(item) is not tuple and is_number(item) for item in value)
    return type(value) in (bool, int, float) or issubclass(type(value), (np.number, np.bool_))


def is_setting(node: Node, key: Any, value: object) -> bool:
    """Whether another value in the next process would mean that the code has changed."""
    label = str(key) if is_leaf(key) and not is_address(key) else "_"
    if node.form is TENSOR or not (is_number(value) or value is None) or has_credential_form(label):
        return False
    if label == MODE and type(node.form) is ModuleForm:
        return False
    if label.startswith("_") and (value is None or not is_users(type(node.value))):
        return False
    return not is_process_id(value) and not is_address(value) and not is_clock(label, value)


def _is_corpus(value: object) -> bool:
    return type(value) in (str, bytes) and len(value) >= _CORPUS  # type: ignore[arg-type]


def stand_in(value: Any) -> Any:
    """What a checkpoint has of a constant. No secret can be guessed from the digest of a text as long as a corpus."""
    if not _is_corpus(value):
        return value
    return f"<a text of length {len(value):,}, {xxh3_64_hexdigest(marshal.dumps(value, 2))}>"


def order_of(node: Node, items: Sequence[Any]) -> str:
    """Of a short list of the user's: how its items sort, and nothing of what they are. Empty for anything else.

    It gives away a shuffle without a seed, and the order of a set. A command line is left out.
    """
    if not (node.is_users_data and type(node.value) is list and len(items) > 2 and all(map(is_leaf, items))):
        return ""
    texts = [repr(item) for item in items]
    if any(text.startswith("'-") for text in texts):
        return ""
    ranks = sorted(range(len(texts)), key=texts.__getitem__)
    return f"<{len(texts)} items in order {xxh3_64_hexdigest(marshal.dumps(ranks, 2))}>"


def constants_of(node: Node, slots: Slots, keys: Collection[Any], *, with_items: bool) -> dict[str, Any]:
    """By label, the settings among these unchanged slots. A short list of numbers is one, under the empty label."""
    constants = {str(key): slots.fields[key] for key in keys if is_setting(node, key, slots.fields[key])}
    constants |= {
        str(key): stand_in(slots.fields[key]) for key in keys if _is_corpus(slots.fields[key]) and is_leaf(key)
    }
    is_sequence = isinstance(node.form, Holder) and isinstance(node.value, (list, tuple))
    if (
        with_items
        and is_sequence
        and slots.items
        and all(map(is_number, slots.items))
        and not is_address(slots.items[0])
    ):
        constants[""] = tuple(slots.items)
    elif with_items and (order := order_of(node, slots.items)):
        constants[""] = order
    return constants
