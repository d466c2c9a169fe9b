"""Parameters and helper objects inside an optimizer's state, as inert data and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._errors import UnsupportedError
from ..._format.codec import MAX_DEPTH, as_record
from ..._format.subclasses import as_tensor_record, attributes_of, has_own_class
from ..._format.tree import ParameterName, Record, as_builtin, children, is_flat, map_children, type_name
from ..._graph.classes import holds_data, instantiate, loaded_class
from ..parameters import Parameters
from .parts import Part

Leaf = Callable[[Any, Any], Any]  # From a key and a saved value to the live value.


class References:
    def __init__(self, outer: Part, parameters: Parameters) -> None:
        self._names = {id(p): slots[0].name for p in outer.parameters() if (slots := parameters.slots(p))}
        self._parameters = {self._names[id(p)]: p for p in outer.parameters() if id(p) in self._names}
        # Some optimizers keep preconditioners or projectors in their state. Only their own package's classes qualify.
        classes = (cls for part in outer.walk() for cls in type(part.stepper).__mro__)
        self._packages = {cls.__module__.partition(".")[0] for cls in classes} - {"torch", "builtins", "abc", "typing"}

    def _is_helper(self, cls: type) -> bool:
        own = cls.__module__.partition(".")[0] in self._packages
        return (
            own and cls.__new__ is object.__new__ and bool(cls.__dictoffset__) and loaded_class(type_name(cls)) is cls
        )

    def to_saved(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._names:
                return ParameterName(self._names[id(value)])
            decorated = has_own_class(value) or (type(value) is Tensor and attributes_of(value))
            if not decorated:
                return value
            value = _tensor_record(value)
        if type(value) in (int, float, bool, str) or depth > MAX_DEPTH:
            return value
        if type(value) is dict and is_flat(value):  # Plain keys, as nearly every parameter's state has.
            return {key: self.to_saved(item, depth + 1) for key, item in value.items()}
        if (record := as_record(value)) is not None:
            value = record
        elif self._is_helper(type(value)):
            value = Record(type_name(type(value)), vars(value), inert=False)
        return _map_with_keys(as_builtin(value), lambda _, item: self.to_saved(item, depth + 1))

    def to_live(self, value: Any, rename: Callable[[str], str], leaf: Leaf, key: Any = None) -> Any:
        """`rename` gives a saved parameter's live name. `leaf(key, value)` makes what is neither container nor name."""
        if isinstance(value, ParameterName):
            return self._parameters[rename(value.name)]
        if children(value) is None:
            return leaf(key, value)
        made = _map_with_keys(value, lambda key, item: self.to_live(item, rename, leaf, key))
        return instantiate(cls, made) if isinstance(value, Record) and (cls := self.class_of(value)) else made

    def class_of(self, record: Record) -> type | None:
        cls = loaded_class(record.type_name)
        return cls if cls is not None and (holds_data(cls) or self._is_helper(cls)) else None

    def knows(self, name: str) -> bool:
        return name in self._parameters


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
