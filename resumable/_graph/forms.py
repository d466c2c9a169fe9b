"""What sort of thing a value is, and how its slots are read and written without running any of its code."""

from __future__ import annotations

import array
import ctypes
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import multiprocessing.process
import operator
import pathlib
import subprocess
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._compat import bookkeeping
from .._generators import is_generator_class, is_global_generator
from .classes import is_in, is_standard, is_users, native_base

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Leaves that are stored as their text, with what reads it back.
TEXTUAL: dict[type, Any] = {
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
}
_LEAVES = (np.generic, np.dtype, torch.dtype, torch.device, torch.Size, range, pathlib.PurePath, enum.Enum)
_CHILD_PROCESSES = (multiprocessing.process.BaseProcess, subprocess.Popen)
_C_POINTERS = (ctypes.CDLL, ctypes.c_void_p, ctypes.POINTER(ctypes.c_char).__base__)
_C_VALUES = (ctypes.c_int.__base__, ctypes.Array, ctypes.Structure)
_STANDARD_DATA = ("argparse.Namespace", "types.SimpleNamespace", "collections.", "multiprocessing.sharedctypes.")


class Slots(NamedTuple):
    """What an object holds: attributes or a mapping's values by key, and a sequence's or set's items."""

    fields: dict[Any, Any]
    items: list[Any]


@dataclass(frozen=True)
class Attribute:
    """Among the fields of a mapping, the key of an attribute rather than of an item."""

    name: str

    def __str__(self) -> str:
        return self.name


class Form:
    """One sort of value. The plain instances are of those that the walk does not look into."""

    def __init__(self, description: str) -> None:
        self.description = description


LEAF = Form("a value")  # It cannot change, and can be stored.
HANDLE = Form("a handle")  # It is left alone.
FIXED = Form("an object that only the code can make")  # It is taken not to change, and cannot be stored.
ITERATOR = Form("a running iterator")
PROCESS = Form("a child process")
NATIVE = Form("an object written in C")
ARRAY = Form("an array")
BYTES = Form("a buffer")
GENERATOR = Form("a random generator")
OPAQUE = (ITERATOR, PROCESS, NATIVE)  # They may change unseen, and cannot be stored.


class Holder(Form):
    """An object with attributes, in its `__dict__` or its `__slots__`. Subclasses add the items of containers."""

    is_mutable = True
    is_data = True  # As opposed to code, and to what trains.

    def __init__(self, cls: type) -> None:
        super().__init__("an object")
        self.cls, self.native = cls, native_base(cls)
        self.hidden = bookkeeping.bookkeeping_of(cls)
        # A finalizer would run on an object that a load makes and then drops.
        self.can_be_made = not hasattr(cls, "__del__") and cls not in (types.FunctionType, type, Tensor)
        self._has_dict = bool(cls.__dictoffset__)
        self._members = {
            name: member
            for base in cls.__mro__
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
            if base is defaultdict or base not in self.native.__mro__
        }

    @property
    def has_only_a_dict(self) -> bool:
        """Whether `vars` gives all that its objects hold, and runs none of their code."""
        is_plain = self.native is object and self.cls.__getattribute__ is object.__getattribute__  # type: ignore[comparison-overlap]
        return is_plain and self._has_dict and not self._members and not self.hidden

    def read(self, value: Any) -> Slots:
        return Slots(self.attributes(value), [])

    def write(self, value: Any, slots: Slots) -> None:
        self.set_attributes(value, slots.fields)

    def has_other_class(self, value: Any) -> bool:
        """Whether the object has been given another class since it had this form, as a parametrization does."""
        return type(value) is not self.cls and self.native is object and "__class__" not in self.hidden

    def detail(self, value: Any) -> Any:
        """What must be known to make such an object, beside its class."""
        return None

    def make(self, detail: Any, items: list[Any]) -> Any:
        """A new object, without calling its class. A mutable one is empty, and gets no `items`."""
        return self.native.__new__(self.cls)  # type: ignore[call-overload]

    def attributes(self, value: Any) -> dict[Any, Any]:
        found = dict(object.__getattribute__(value, "__dict__")) if self._has_dict else {}
        for name in self.hidden:
            found.pop(name, None)
        for name, member in self._members.items():
            with suppress(AttributeError):  # Not assigned yet.
                found[name] = member.__get__(value)
        return found

    def set_attributes(self, value: Any, wanted: dict[Any, Any]) -> None:
        table = object.__getattribute__(value, "__dict__") if self._has_dict else {}
        for name in self.attributes(value).keys() - wanted.keys():
            if name in self._members:
                self._members[name].__delete__(value)
            else:
                del table[name]
        for name, item in wanted.items():
            if name in self._members:
                self._members[name].__set__(value, item)
            elif name not in self.hidden:
                table[name] = item


class ModuleForm(Holder):
    is_data = False

    def make(self, detail: Any, items: list[Any]) -> Any:
        module = object.__new__(self.cls)  # type: ignore[var-annotated]
        vars(module).update(vars(nn.Module()))  # The tables that the walk passes over.
        return module


class OptimizerForm(Holder):
    is_data = False

    def make(self, detail: Any, items: list[Any]) -> Any:
        optimizer = object.__new__(self.cls)  # type: ignore[var-annotated]
        tables = vars(torch.optim.Optimizer([torch.zeros(1)], {}))
        vars(optimizer).update({name: tables[name] for name in self.hidden.intersection(tables)})
        return optimizer


class MappingForm(Holder):
    def read(self, value: Any) -> Slots:
        if self.cls is dict:
            return Slots(value.copy(), [])
        fields = dict(self._base.items(value))
        if self._has_dict and object.__getattribute__(value, "__dict__") is value:  # Its items are its attributes.
            return Slots({**fields, Attribute("__dict__"): value}, [])
        return Slots(fields | {Attribute(name): item for name, item in self.attributes(value).items()}, [])

    def write(self, value: Any, slots: Slots) -> None:
        attributes = {key.name: item for key, item in slots.fields.items() if type(key) is Attribute}
        self._base.clear(value)
        for key, item in slots.fields.items():
            if type(key) is not Attribute:
                self._base.__setitem__(value, key, item)
        if attributes.get("__dict__") is value:
            object.__setattr__(value, "__dict__", value)
        else:
            self.set_attributes(value, attributes)

    @property
    def _base(self) -> Any:
        return OrderedDict if issubclass(self.cls, OrderedDict) else dict


class SequenceForm(Holder):
    """Of lists, deques and sets."""

    native: Any

    def read(self, value: Any) -> Slots:
        has_attributes = self._has_dict or self._members
        return Slots(self.attributes(value) if has_attributes else {}, list(self.native.__iter__(value)))

    def write(self, value: Any, slots: Slots) -> None:
        self.native.clear(value)
        (set.update if self.native is set else self.native.extend)(value, slots.items)
        self.set_attributes(value, slots.fields)

    def detail(self, value: Any) -> Any:
        return value.maxlen if self.native is deque else None

    def make(self, detail: Any, items: list[Any]) -> Any:
        made = self.native.__new__(self.cls)
        if self.native is deque:
            deque.__init__(made, (), detail)
        return made


class FrozenForm(SequenceForm):
    """Of tuples and frozen sets."""

    is_mutable = False

    def write(self, value: Any, slots: Slots) -> None:
        self.set_attributes(value, slots.fields)

    def make(self, detail: Any, items: list[Any]) -> Any:
        return self.native.__new__(self.cls, items)


class ObjectArrayForm(Holder):
    def read(self, value: Any) -> Slots:
        return Slots({}, list(value.flat))

    def write(self, value: Any, slots: Slots) -> None:
        for index, item in zip(np.ndindex(value.shape), slots.items, strict=True):
            value[index] = item

    def detail(self, value: Any) -> Any:
        return value.shape

    def make(self, detail: Any, items: list[Any]) -> Any:
        return np.empty(detail, object)


class HooksForm(Holder):
    """Of a module's table of hooks. Those that other packages install for themselves stay as they are."""

    is_data = False

    def read(self, value: Any) -> Slots:
        return Slots({}, [hook for hook in value.values() if not _is_runtime_hook(hook)])

    def write(self, value: Any, slots: Slots) -> None:
        numbers = {id(hook): number for number, hook in value.items()}
        kept = {number: hook for number, hook in value.items() if _is_runtime_hook(hook)}
        value.clear()
        value.update(kept)
        for hook in slots.items:
            value[numbers.pop(id(hook)) if id(hook) in numbers else RemovableHandle(value).id] = hook


def _is_runtime_hook(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return is_handle(hook.__self__ if isinstance(hook, types.MethodType) else hook)


class TensorForm(Holder):
    """Beside its values, a tensor has a flag, a gradient, and whatever public attributes the user has given it."""

    is_data = False

    def __init__(self) -> None:
        super().__init__(Tensor)
        self.description = "a tensor"

    def has_other_class(self, value: Any) -> bool:
        return False

    def read(self, value: Any) -> Slots:
        fields = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        if value.is_leaf and not nn.parameter.is_lazy(value):
            fields |= {"requires_grad": value.requires_grad, "grad": value.grad}
        return Slots(fields, [])

    def write(self, value: Any, slots: Slots) -> None:
        for name in self.read(value).fields.keys() - slots.fields.keys() - {"requires_grad", "grad"}:
            del vars(value)[name]
        for name, item in slots.fields.items():
            if name not in ("requires_grad", "grad"):
                vars(value)[name] = item
            elif value.is_leaf and getattr(value, name) is not item:
                setattr(value, name, item)


class FunctionForm(Holder):
    """A function's state is in its closure, its default arguments and its attributes."""

    is_data = False

    def read(self, value: Any) -> Slots:
        if "__wrapped__" in vars(value) and is_in(value.__globals__.get("__name__"), bookkeeping.HANDLE_PACKAGES):
            return Slots({Attribute("__wrapped__"): value.__wrapped__}, [])  # The rest is the runtime's.
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        cells.pop("__class__", None)
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return Slots(cells | {Attribute(name): item for name, item in vars(value).items()}, defaults)

    def write(self, value: Any, slots: Slots) -> None:
        for key in self.read(value).fields.keys() - slots.fields.keys():
            if type(key) is Attribute:
                del vars(value)[key.name]
        vars(value).update({key.name: item for key, item in slots.fields.items() if type(key) is Attribute})


class CellForm(Holder):
    def read(self, value: Any) -> Slots:
        try:
            return Slots({"": value.cell_contents}, [])
        except ValueError:  # Not assigned yet.
            return Slots({}, [])

    def make(self, detail: Any, items: list[Any]) -> Any:
        return types.CellType()

    def write(self, value: Any, slots: Slots) -> None:
        if "" in slots.fields:
            value.cell_contents = slots.fields[""]
        elif self.read(value).fields:
            del value.cell_contents


class MethodForm(Holder):
    is_mutable = is_data = False

    def read(self, value: Any) -> Slots:
        return Slots({}, [value.__self__])

    def write(self, value: Any, slots: Slots) -> None:
        pass

    def detail(self, value: Any) -> Any:
        return value.__name__

    def make(self, detail: Any, items: list[Any]) -> Any:
        method = inspect.getattr_static(type(items[0]), detail)
        if detail.startswith("__") or not inspect.isroutine(method):
            raise LookupError(detail)
        return method.__get__(items[0])


class PartialForm(Holder):
    is_mutable = is_data = False

    def read(self, value: Any) -> Slots:
        return Slots({}, [value.func, value.args, value.keywords])

    def write(self, value: Any, slots: Slots) -> None:
        pass

    def make(self, detail: Any, items: list[Any]) -> Any:
        made = functools.partial(items[0])
        made.__setstate__((*items, None))  # type: ignore[attr-defined]
        return made


class ClassForm(Holder):
    """Of the user's own classes, whose attributes may be counters too."""

    is_data = False

    def read(self, value: Any) -> Slots:
        def is_data(name: str, item: object) -> bool:
            return not name.startswith(("__", "_abc_")) and not hasattr(type(item), "__get__")

        return Slots({name: item for name, item in vars(value).items() if is_data(name, item)}, [])

    def write(self, value: Any, slots: Slots) -> None:
        present = self.read(value).fields
        for name in present.keys() - slots.fields.keys():
            type.__delattr__(value, name)
        for name, item in slots.fields.items():
            if name in present or not (name.startswith("__") or name in vars(value)):
                type.__setattr__(value, name, item)


TENSOR, HOOKS, CLASS = TensorForm(), HooksForm(OrderedDict), ClassForm(type)
FUNCTION, CELL = FunctionForm(types.FunctionType), CellForm(types.CellType)
METHOD, PARTIAL = MethodForm(types.MethodType), PartialForm(functools.partial)
OBJECT_ARRAY, PLAIN_DICT = ObjectArrayForm(np.ndarray), MappingForm(dict)
CONTENTS = (TENSOR, ARRAY, BYTES, GENERATOR)  # They have a content, which is compared by digest.

_CONTAINERS: dict[type, type[Holder]] = {
    **dict.fromkeys((dict, OrderedDict, defaultdict), MappingForm),
    **dict.fromkeys((list, deque, set), SequenceForm),
    **dict.fromkeys((tuple, frozenset), FrozenForm),
    **dict.fromkeys((object, types.SimpleNamespace), Holder),
}
_BY_CLASS: dict[type, Form] = {
    **dict.fromkeys((*ATOMS, *TEXTUAL, datetime.timedelta, Attribute), LEAF),
    **dict.fromkeys((types.MethodType, types.BuiltinMethodType), METHOD),
    **{types.FunctionType: FUNCTION, types.CellType: CELL, functools.partial: PARTIAL, object: FIXED},
}


def form_of(value: Any) -> Form:
    cls = type(value)
    form = _BY_CLASS.get(cls) or _BY_CLASS.setdefault(cls, _classify(cls))
    if form is ARRAY:
        return OBJECT_ARRAY if value.dtype == object else FIXED if value.dtype.hasobject else ARRAY
    if form is FUNCTION and is_in(value.__module__, bookkeeping.HANDLE_PACKAGES) and "__wrapped__" not in vars(value):
        return HANDLE
    if form is METHOD and isinstance(value.__self__, (types.ModuleType, type(None))):
        return FIXED
    if form is CLASS:
        return CLASS if is_users(value) and not issubclass(value, enum.Enum) else FIXED
    return HANDLE if form is GENERATOR and is_global_generator(value) else form


def form_for_class(cls: type) -> Form:
    """The form of a stored object of this class."""
    return OBJECT_ARRAY if cls is np.ndarray else _BY_CLASS.get(cls) or _BY_CLASS.setdefault(cls, _classify(cls))


def _classify(cls: type) -> Form:
    native = native_base(cls)
    for bases, form in (
        (_LEAVES, LEAF),
        (Tensor, TENSOR),
        (np.ndarray, ARRAY),
        (type, CLASS),
        (torch.jit.ScriptModule, FIXED),
        (_CHILD_PROCESSES, PROCESS),
        (_C_POINTERS, NATIVE),
        ((bytearray, array.array, *_C_VALUES), BYTES),
        (bookkeeping.LOADER_ITERATOR, ITERATOR),
        ((BaseException, types.ModuleType), HANDLE),
        (tuple(ATOMS), FIXED),
    ):
        if issubclass(cls, bases):  # type: ignore[arg-type]
            return form
    if is_generator_class(cls):
        return GENERATOR
    if issubclass(cls, nn.Module):
        return ModuleForm(cls)
    if issubclass(cls, torch.optim.Optimizer):
        return OptimizerForm(cls)
    trains = issubclass(cls, (torch.utils.data.Dataset, torch.utils.data.Sampler))
    if not trains and any(is_in(base.__module__, bookkeeping.HANDLE_PACKAGES) for base in cls.__mro__):
        return HANDLE
    if is_in(cls.__module__, bookkeeping.READ_ONLY_PACKAGES):
        return FIXED
    if native in _CONTAINERS:
        is_data = cls in _CONTAINERS or f"{cls.__module__}.{cls.__name__}".startswith(_STANDARD_DATA)
        return HANDLE if is_standard(cls) and not is_data else _CONTAINERS[native](cls)
    if issubclass(cls, Iterator) and is_in(native.__module__, ("builtins", "itertools", "collections", "_collections")):
        return ITERATOR
    if is_standard(native):
        return HANDLE
    is_numeric = any(is_in(some.__module__, bookkeeping.NUMERIC_PACKAGES) for some in (cls, native))
    return FIXED if is_numeric or _is_function(cls) else NATIVE


def _is_function(cls: type) -> bool:
    """One that a compiler such as Cython or pybind11 has made."""
    return hasattr(cls, "__call__") and hasattr(cls, "__get__")  # noqa: B004 - the question is about its objects


def is_handle(value: object) -> bool:
    """Whether this is a logger, writer, progress bar, file, lock or thread, or a container of nothing else."""
    if type(value) in (list, tuple, dict) and value:
        items = value.values() if isinstance(value, dict) else value
        return all(form_of(item) is HANDLE for item in items)  # type: ignore[attr-defined]
    return form_of(value) is HANDLE


def is_leaf(value: object) -> bool:
    """Whether it can never change: a number, a string and the like, or a flat tuple of those."""
    if type(value) is tuple:
        return ATOMS.issuperset(map(type, value)) or all(form_of(item) is LEAF for item in value)
    return type(value) in ATOMS or form_of(value) is LEAF


def is_address(value: object) -> bool:
    """Whether it could be the `id` of an object, which means nothing in another process."""
    return type(value) is int and value % 16 == 0 and 1 << 32 <= value < 1 << 48


def same_leaf(a: Any, b: Any) -> bool:
    """Bit for bit, so NaN is the same as itself, and 0.0 not the same as -0.0."""
    if type(a) is not type(b) or not is_leaf(a) or not is_leaf(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_leaf, a, b))
    return a is b or (repr(a) == repr(b) if isinstance(a, (float, complex, np.generic)) else bool(a == b))


def progress_of(iterator: Any) -> str | None:
    """Equal for an iterator that has not moved. None where that cannot be told."""
    if isinstance(iterator, types.GeneratorType):
        state = inspect.getgeneratorstate(iterator)
        return state if state in (inspect.GEN_CREATED, inspect.GEN_CLOSED) else None
    if type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__"):
        return f"{operator.length_hint(iterator)} items left"
    return repr(iterator) if type(iterator).__name__ == "count" else None
