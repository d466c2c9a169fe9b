"""What sort of thing a value is: a leaf, a handle, a content, a holder of other values, or something opaque."""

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
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._code.functions import CACHED_FUNCTION
from .._compat import bookkeeping
from .._compat.modules import GRADIENT_HOOKS, is_module
from .._generators import is_generator_class, is_global_generator
from .classes import is_in, is_standard, is_users, native_base
from .holders import (
    Attribute,
    CellForm,
    ClassForm,
    Form,
    FrozenForm,
    FunctionForm,
    Holder,
    MappingForm,
    MethodForm,
    ModuleForm,
    ObjectArrayForm,
    OptimizerForm,
    PartialForm,
    ScriptedForm,
    SequenceForm,
    Slots,
    TensorForm,
)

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


LEAF = Form("a value")  # It cannot change, and can be stored.
HANDLE = Form("a handle")  # It is left alone.
FIXED = Form("an object that only the code can make")  # It is taken not to change, and cannot be stored.
CREDENTIAL = Form("a password or token")  # It could be stored, and must not be.
ITERATOR = Form("a running iterator")
PROCESS = Form("a child process")
NATIVE = Form("an object written in C")
DATA_FRAME = Form("a data frame")  # Or a table of `datasets`. Only the code can make one, but it is compared.
QUEUE = Form("a queue with items in it")  # Unless a thread stands beside it, which makes it a handle.
CACHE = Form("a cache of random draws or changing objects")  # The user's `lru_cache`, named only if it is that.
ARRAY = Form("an array")
BYTES = Form("a buffer")
GENERATOR = Form("a random generator")
OPAQUE = (ITERATOR, PROCESS, NATIVE)  # They may change unseen, and cannot be stored.


class HooksForm(Holder):
    """Of a table of hooks. Those that other packages install for themselves stay as they are."""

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


class HookedTensorForm(TensorForm):
    """A tensor's table of gradient hooks is one of its fields for as long as it holds any of the user's."""

    def read(self, value: Any) -> Slots:
        slots = super().read(value)
        for table_of in GRADIENT_HOOKS if "grad" in slots.fields else ():
            if (table := table_of(value)) and HOOKS.read(table).items:
                slots.fields[table_of.name] = table
        return slots

    def write(self, value: Any, slots: Slots) -> None:
        fields = dict(slots.fields)
        tables = {table_of: fields.pop(table_of.name, None) for table_of in GRADIENT_HOOKS}
        super().write(value, Slots(fields, []))
        for table_of, wanted in tables.items() if value.is_leaf and not nn.parameter.is_lazy(value) else ():
            table = table_of(value)
            if wanted is table or (wanted is None and not HOOKS.read(table or {}).items):
                continue
            wanted = OrderedDict() if wanted is None else wanted
            wanted.update({number: hook for number, hook in (table or {}).items() if _is_runtime_hook(hook)})
            table_of.set(value, wanted)


def _is_runtime_hook(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    if isinstance(hook, types.FunctionType) and hook.__name__ in bookkeeping.RUNTIME_HOOKS:
        return True
    return is_handle(hook.__self__ if isinstance(hook, types.MethodType) else hook)


TENSOR, HOOKS, CLASS = HookedTensorForm(), HooksForm(OrderedDict), ClassForm(type)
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
_UNBUILT: dict[type, Form] = {}  # For a module whose `__init__` has not called that of `nn.Module`.
_BY_CLASS: dict[type, Form] = {
    **dict.fromkeys((*ATOMS, *TEXTUAL, datetime.timedelta, slice, Attribute), LEAF),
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
    if type(form) is ModuleForm and not is_module(value):
        return _UNBUILT.get(cls) or _UNBUILT.setdefault(cls, Holder(cls))
    if cls is CACHED_FUNCTION and _is_users_function(vars(value).get("__wrapped__")):
        return CACHE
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
        return ScriptedForm(cls) if issubclass(cls, torch.jit.ScriptModule) else ModuleForm(cls)
    if issubclass(cls, torch.optim.Optimizer):
        return OptimizerForm(cls)
    trains = issubclass(cls, (torch.utils.data.Dataset, torch.utils.data.Sampler)) or bookkeeping.is_trainer(cls)
    if not trains and any(is_in(base.__module__, bookkeeping.HANDLE_PACKAGES) for base in cls.__mro__):
        return HANDLE
    is_of_pandas = is_in(cls.__module__, ["pandas"]) and cls.__name__ in ("DataFrame", "Series")
    if is_of_pandas or (cls.__module__ == "datasets.table" and cls.__name__.endswith("Table")):
        return DATA_FRAME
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


def _is_users_function(value: object) -> bool:
    return type(value) is types.FunctionType and is_users(value.__code__)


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


def code_name(value: Any) -> str | None:
    """Of a function, a class or a module: what tells it from others in any process. None for anything else."""
    if type(value) is types.FunctionType:
        return value.__code__.co_name
    if issubclass(type(value), types.ModuleType):
        return str(vars(value).get("__name__"))
    is_named = issubclass(type(value), (type, types.BuiltinFunctionType, types.MethodDescriptorType, np.ufunc))
    return value.__name__ if is_named else None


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
