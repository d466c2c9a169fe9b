"""How the slots of each sort of object are read and written, without running any of its code."""

from __future__ import annotations

import functools
import inspect
import types
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._code.functions import CACHED_FUNCTION
from .._compat import bookkeeping
from .._compat.optimizers import run_step_hooks
from .._compat.sets import fill_set, make_set, members_of, with_layout
from .classes import is_in, native_base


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


class Holder(Form):
    """An object with attributes, in its `__dict__` or its `__slots__`. Subclasses add the items of containers."""

    is_mutable = True
    is_data = True  # As opposed to code, and to what trains.

    def __init__(self, cls: type) -> None:
        super().__init__("an object")
        self.cls = cls
        self.native: Any = native_base(cls)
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
        is_plain = self.native is object and self.cls.__getattribute__ is object.__getattribute__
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
        return self.native.__new__(self.cls)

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


class ScriptedForm(Holder):
    """A TorchScript module keeps its attributes in C++. Its parameters and buffers are what can be reached of them."""

    is_data = False

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.can_be_made = False

    def read(self, value: Any) -> Slots:
        return Slots(dict(value.named_parameters()) | dict(value.named_buffers()), [])

    def write(self, value: Any, slots: Slots) -> None:
        for name, present in self.read(value).fields.items():
            if slots.fields.get(name, present) is not present:
                *path, key = name.split(".")
                setattr(functools.reduce(getattr, path, value), key, slots.fields[name])


class OptimizerForm(Holder):
    is_data = False

    def make(self, detail: Any, items: list[Any]) -> Any:
        optimizer = object.__new__(self.cls)  # type: ignore[var-annotated]
        tables = vars(torch.optim.Optimizer([torch.zeros(1)], {}))
        vars(optimizer).update({name: tables[name] for name in self.hidden.intersection(tables)})
        run_step_hooks(optimizer)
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

    @functools.cached_property
    def is_set(self) -> bool:
        return self.native in (set, frozenset)

    def read(self, value: Any) -> Slots:
        has_attributes = self._has_dict or self._members
        items = members_of(value) if self.is_set else list(self.native.__iter__(value))
        return Slots(self.attributes(value) if has_attributes else {}, items)

    def write(self, value: Any, slots: Slots) -> None:
        if self.is_set:
            fill_set(value, slots.items)
        else:
            self.native.clear(value)
            self.native.extend(value, slots.items)
        self.set_attributes(value, slots.fields)

    def detail(self, value: Any) -> Any:
        if self.is_set:
            return members_of(value).layout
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
        return make_set(self.cls, with_layout(items, detail)) if self.is_set else self.native.__new__(self.cls, items)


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
        for name in TensorForm.read(self, value).fields.keys() - slots.fields.keys() - {"requires_grad", "grad"}:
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
        return method.__get__(items[0])  # type: ignore[union-attr]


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
            is_plain = not name.startswith(("__", "_abc_")) and not hasattr(type(item), "__get__")
            return is_plain or type(item) is CACHED_FUNCTION

        return Slots({name: item for name, item in vars(value).items() if is_data(name, item)}, [])

    def write(self, value: Any, slots: Slots) -> None:
        present = self.read(value).fields
        for name in present.keys() - slots.fields.keys():
            type.__delattr__(value, name)
        for name, item in slots.fields.items():
            if name in present or not (name.startswith("__") or name in vars(value)):
                type.__setattr__(value, name, item)
