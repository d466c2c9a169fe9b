"""Parameters and helper objects inside an optimizer's state, as inert data and back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from ..._errors import UnsupportedError
from ..._format.codec import MAX_DEPTH, Encoder, as_record
from ..._format.lazy import LazyTensor, fill, realize
from ..._format.subclasses import as_tensor_record, attributes_of, has_own_class
from ..._format.tree import ParameterName, Record, as_builtin, children, is_flat, map_children, type_name
from ..._generators import get_whole_state, is_generator_class, set_whole_state
from ..._graph.classes import accessors_of, defined_class, holds_data, instantiate, loaded_class
from ..._graph.contents import generator_detail, new_generator
from ..._graph.forms import form_for_class
from ..._graph.holders import Holder
from ..parameters import Parameters
from .parts import Part

Leaf = Callable[[Any, Any], Any]  # From a key and a saved value to the live value.

# Fields that a helper's record may have beside its attributes.
_SHARED = "__shared__"  # A number that all records of one object have.
_OWNER = "__optimizer_attribute__"  # The optimizer has the object under this name too, and the walk restores it there.
_REGISTERED = "__registered__"  # What the class's `get_state` gave.
_GENERATOR = "__generator__"
_PICKLED = {"args", "state", "items", "omitted"}  # In another tool's file, these mean that attributes are not all.


class References:
    """Some optimizers keep helpers in their state: preconditioners, projectors or generators, from any package.

    With `refuses`, a value that cannot be stored is an error here, where the cure is known.
    """

    def __init__(self, outer: Part, parameters: Parameters, *, refuses: bool = False) -> None:
        self._names = {id(p): slots[0].name for p in outer.parameters() if (slots := parameters.slots(p))}
        self._parameters = {self._names[id(p)]: p for p in outer.parameters() if id(p) in self._names}
        self._attributes, self._refuses = getattr(outer.optimizer, "__dict__", {}), refuses
        self._records: dict[int, Record] = {}  # By the helper's id.
        self._enclosing: list[Any] = []  # The helpers whose records are being made, outermost first.
        self._shared_count = 0
        self._made: dict[int, Any] = {}  # By the number of a shared helper.

    def to_saved(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._names:
                return ParameterName(self._names[id(value)])
            decorated = (vars(value) and attributes_of(value)) if type(value) is Tensor else has_own_class(value)
            if not decorated:
                return value
            value = _tensor_record(value)
        if value is None or type(value) in (int, float, bool, str) or depth > MAX_DEPTH:
            return value
        if type(value) is dict and is_flat(value):  # Plain keys, as nearly every parameter's state has.
            return {key: self.to_saved(item, depth + 1) for key, item in value.items()}
        record = as_record(value)
        value = as_builtin(value) if record is None else record
        if children(value) is not None:
            return _map_with_keys(value, lambda _, item: self.to_saved(item, depth + 1))
        if _is_storable(value):
            return value
        if _is_helper(type(value)):
            return self._helper_to_saved(value, depth)
        if self._refuses:
            raise _refusal(value, self._enclosing)
        return value

    def _helper_to_saved(self, helper: Any, depth: int) -> Record:
        name = type_name(type(helper))
        if owner := next((key for key, item in self._attributes.items() if item is helper), None):
            return Record(name, {_OWNER: owner}, inert=False)
        if (record := self._records.get(id(helper))) is not None:
            if _SHARED not in record:
                record[_SHARED] = self._shared_count = self._shared_count + 1
            is_cycle = any(helper is other for other in self._enclosing)
            return Record(name, {_SHARED: record[_SHARED]}, inert=False) if is_cycle else record
        record = self._records[id(helper)] = Record(name, inert=False)
        self._enclosing.append(helper)
        try:
            record.update(self._fields(helper, depth + 1))
        finally:
            self._enclosing.pop()
        return record

    def _fields(self, helper: Any, depth: int) -> dict[str, Any]:
        if is_generator_class(type(helper)):
            return {_GENERATOR: [get_whole_state(helper), generator_detail(helper)]}
        form, accessors = form_for_class(type(helper)), accessors_of(type(helper))
        attributes = form.attributes(helper) if isinstance(form, Holder) else {}
        if accessors is None:
            return {key: self.to_saved(item, depth) for key, item in attributes.items()}
        fields = {_REGISTERED: self.to_saved(accessors.get_state(helper), depth)}
        for key, item in attributes.items():
            with suppress(UnsupportedError):  # Then it is for `set_state` to make.
                fields[key] = self.to_saved(item, depth)
        return fields

    def to_live(self, value: Any, rename: Callable[[str], str], leaf: Leaf, key: Any = None) -> Any:
        """`rename` gives a saved parameter's live name. `leaf(key, value)` makes what is neither container nor name."""
        if isinstance(value, ParameterName):
            return self._parameters[rename(value.name)]
        if children(value) is None:
            return leaf(key, value)
        cls = self.class_of(value) if isinstance(value, Record) else None
        if cls is not None and not holds_data(cls):
            return self._helper_to_live(cls, value, rename, leaf)
        made = _map_with_keys(value, lambda key, item: self.to_live(item, rename, leaf, key))
        return made if cls is None else instantiate(cls, made)

    def _helper_to_live(self, cls: type, record: Record, rename: Callable[[str], str], leaf: Leaf) -> Any:
        if _OWNER in record:
            return self._attributes[record[_OWNER]]
        accessors = accessors_of(cls) if _REGISTERED in record else None
        blank = (
            new_generator(cls, record[_GENERATOR][1]) if _GENERATOR in record else _blank(cls, accessors is not None)
        )
        helper = self._made.setdefault(record[_SHARED], blank) if _SHARED in record else blank
        if _GENERATOR in record:
            set_whole_state(helper, realize(record[_GENERATOR][0]))
            return helper
        make = leaf if accessors is None else partial(_read_at_once, leaf)
        fields = {key: self.to_live(item, rename, make, key) for key, item in record.items() if key != _SHARED}
        state = fields.pop(_REGISTERED, None)
        for name, item in fields.items():
            object.__setattr__(helper, name, item)
        if accessors is not None:
            accessors.set_state(helper, state)
        return helper

    def class_of(self, record: Record) -> type | None:
        """None unless the object can be made again."""
        cls = loaded_class(record.type_name)
        if holds_data(cls):
            return cls
        cls = defined_class(record.type_name)
        if cls is None or not _is_helper(cls) or (record.inert and not _PICKLED.isdisjoint(record)):
            return None
        if _OWNER in record:
            return cls if type(self._attributes.get(record[_OWNER])) is cls else None
        if _REGISTERED in record:
            return cls if accessors_of(cls) else None
        is_reference = record.keys() == {_SHARED}
        return cls if is_reference or (_GENERATOR in record if is_generator_class(cls) else _is_plain(cls)) else None

    def knows(self, name: str) -> bool:
        return name in self._parameters


def _is_plain(cls: type) -> bool:
    """Whether its attributes are all that an object of this class holds."""
    form = form_for_class(cls)
    return type(form) is Holder and form.can_be_made and form.native is object


def _is_helper(cls: type) -> bool:
    return _is_plain(cls) or is_generator_class(cls) or accessors_of(cls) is not None


def _blank(cls: Any, is_registered: bool) -> Any:
    return cls.__new__(cls) if is_registered else object.__new__(cls)


def _read_at_once(leaf: Leaf, key: Any, value: Any) -> Any:
    """`set_state` needs the values now, and the load reads its tensors only after it has made all objects."""
    made = leaf(key, value)
    if isinstance(value, LazyTensor):
        fill([(value, made)])
    return made


def _is_storable(leaf: Any) -> bool:
    try:
        Encoder().encode(leaf, "")
    except UnsupportedError:
        return False
    return True


def _refusal(value: Any, enclosing: list[Any]) -> UnsupportedError:
    cls = type(enclosing[-1] if enclosing else value)
    inside = f" inside a {type_name(cls)}" if enclosing else ""
    cure = "Keep it in an attribute of the optimizer instead"
    if cls.__module__ != "builtins":
        cure += (
            f", or call resumable.register({cls.__name__}, get_state=..., set_state=...). At a load, set_state gets a "
            "new object that has only the attributes which can be stored, and must make the rest"
        )
    return UnsupportedError(
        f"Cannot store an optimizer's state: it holds a {type_name(type(value))}{inside}. {cure}. Nothing was written."
    )


def _tensor_record(tensor: Tensor) -> Record:
    record = as_tensor_record(tensor)
    if record is None or loaded_class(record.type_name) is not type(tensor):
        raise UnsupportedError(
            f"Cannot store optimizer state of class {type_name(type(tensor))}. Define the class at the top of a "
            "module, and give a wrapper __tensor_flatten__ and __tensor_unflatten__. Nothing was written."
        )
    return record


def _map_with_keys(value: Any, convert: Callable[[Any, Any], Any]) -> Any:
    if children(value) is None:
        return value
    if type(value) is list and is_flat(value):
        return list(value)
    made = map_children(value, convert)
    if isinstance(made, dict) and any(not is_flat([key]) for key in made):
        items = [(convert(None, key), item) for key, item in made.items()]
        made.clear()
        made.update(items)
    return made


def references_in(value: Any) -> list[Any]:
    """Every `ParameterName` and `Record` in saved data, as a key or as a value."""
    found = [value] if isinstance(value, (ParameterName, Record)) else []
    for key, item in children(value) or ():
        found += references_in(key) + references_in(item)
    return found
