"""From the unpickler's nodes to data that the codec can store: no cycles, bounded depth and bounded size."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..._compat.modules import VERSIONS
from ..._errors import UnsupportedError
from ..._format.codec import MAX_DEPTH
from ..._format.lazy import LazyTensor
from ..._format.tensors import DTYPES
from ..._format.tree import Record, children, leaves
from ..._storage import Source
from .pickles import DICT, Call, Global, OldString
from .sources import stored_size
from .views import Storage, Views

_DEPTH = MAX_DEPTH - 8  # Makers and layouts add a few levels of their own.
_ITEM = 16  # What one value costs, in bytes of text.
_CONTAINER = 112  # Walking a container takes far longer than passing a scalar.
_MAX_INT_BITS = 14_000  # Python prints no longer one.
_SIMPLE = frozenset({type(None), bool, float})
_SEQUENCES: dict[type, type] = {list: list, tuple: tuple}
_DICTS = ("builtins.dict", "collections.OrderedDict")

Maker = Callable[["Builder", Call], Any]


class _Built(NamedTuple):
    node: Any  # Kept alive, since its id is the key.
    value: Any
    cost: int
    height: int


class Builder:
    """Builds the values of one pickle of `size` bytes.

    `makers` gives the maker for a class's or function's name, and `embedded` opens a storage that is a file within it.
    """

    def __init__(
        self,
        source: Source,
        size: int,
        views: Views,
        makers: Callable[[str], Maker],
        embedded: Callable[[bytes], Storage],
    ) -> None:
        self.views = views
        self.optimizers: list[list[tuple[dict[str, Any], list[Any]]]] = []  # Of each group, its parameters.
        self._source, self._makers, self._open_embedded = source, makers, embedded
        self._built: dict[int, _Built | None] = {}
        self._embedded: dict[Call, Storage] = {}
        # Later code walks the data as a tree, so a value costs again wherever it is referred to.
        self._spent, self._budget = 0, (16 << 20) + 4 * size + 64 * min(size, 16 * stored_size(source))
        self._tensor_budget = (16 << 20) + 16 * source.size
        self._depth = self._deepest = self._in_records = 0

    def spend(self, cost: int) -> None:
        self._spent += cost
        if self._spent > self._budget:
            raise self._refusal("refers to the same values so often that they would not fit in memory")

    def spend_on_tensors(self, tree: Any) -> None:
        """Account for tensors that are read now rather than on demand."""
        self._tensor_budget -= sum(leaf.nbytes for _, leaf in leaves(tree) if isinstance(leaf, LazyTensor))
        if self._tensor_budget < 0:
            raise self._refusal("builds far more sparse or quantized tensors than it has bytes for")

    def _refusal(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"{self._source.name} {cause}. If you trust it, save its state dicts alone.")

    def value(self, node: Any) -> Any:
        cls = type(node)
        self.spend(_ITEM + len(node) if cls in (str, bytes, OldString) else _ITEM)
        if cls is int and node.bit_length() > 64:
            self.spend(node.bit_length() // 4)
            if node.bit_length() > _MAX_INT_BITS:
                raise self._refusal("holds an integer of thousands of digits")
        if cls in _SIMPLE or cls in (int, str, bytes) or isinstance(node, LazyTensor):
            return node
        if cls is OldString:
            try:
                return node.decode()
            except UnicodeDecodeError:
                return bytes(node)
        if cls is Global:
            self.spend(len(node.name))
            package, _, name = node.name.partition(".")
            return DTYPES[name] if package == "torch" and name in DTYPES else Record(node.name)
        if cls is Storage:
            return self.views.make(node.blob, node.dtype, node.start, (node.size // node.dtype.itemsize,), (1,))
        return self._again(node) if id(node) in self._built else self._first(node)

    def _first(self, node: Any) -> Any:
        if self._depth >= _DEPTH:
            return self._too_deep(node)
        self._built[id(node)] = None
        spent, deepest = self._spent, self._deepest
        self.spend(_CONTAINER)
        self._deepest = self._depth = self._depth + 1
        value = self._object(node) if type(node) is Call else _SEQUENCES[type(node)](map(self.value, node))
        self._depth -= 1
        self._built[id(node)] = _Built(node, value, self._spent - spent, self._deepest - self._depth)
        self._deepest = max(deepest, self._deepest)
        return value

    def _again(self, node: Any) -> Any:
        built = self._built[id(node)]
        if built is None:
            return self._omitted(node, "it contains this place")
        if self._depth + built.height > _DEPTH:
            return self._too_deep(node)
        if self._in_records and type(built.value) is Record and self._spent + built.cost > self._budget // 2:
            return self._omitted(node, "it is given in full at an earlier place")
        self.spend(built.cost)
        self._deepest = max(self._deepest, self._depth + built.height)
        return built.value

    def _too_deep(self, node: Any) -> Record:
        # A trainer or logger that was pickled by accident must not keep the weights beside it from loading.
        if not self._in_records:
            raise self._refusal(f"nests values more than {_DEPTH} levels deep")
        return self._omitted(node, "it is nested too deeply")

    def _omitted(self, node: Any, reason: str) -> Record:
        name = self.name(node.target) if type(node) is Call else f"builtins.{type(node).__name__}"
        return Record(name, {"omitted": reason})

    def name(self, target: Any) -> str:
        """The name of the class or function that a node stands for."""
        if type(target) is Call and type(target.target) is Global and target.args:
            if target.target.name in ("dill._dill._load_type", "dill.dill._load_type"):
                target = Global(f"builtins.{_text(target.args[0])}")
            elif target.target.name == "builtins.getattr" and type(target.args[0]) is Global:
                target = Global(f"{target.args[0].name}.{_text(target.args[-1])}")
        name = target.name if type(target) is Global else "unnamed"
        self.spend(len(name))
        return name

    def raw(self, node: Any) -> bytes:
        """The bytes that a node stands for, in any protocol."""
        data = node if type(node) is OldString else self.value(node)
        if not isinstance(data, (bytes, bytearray)):
            raise ValueError("bytes are missing")
        self.spend(len(data) if data is node else 0)
        return data  # type: ignore[return-value]

    def embedded(self, call: Call) -> Storage:
        if call not in self._embedded:
            self._embedded[call] = self._open_embedded(self.raw(call.args[0]))
        return self._embedded[call]

    def pairs(self, node: Any) -> list[Any]:
        """The keys and values, as nodes, of a dict of any class. Python 2 gave an OrderedDict's as a list."""
        first = node.args[0] if node.args else None
        given = first if type(first) is list else first.pairs if type(first) is Call and first.target == DICT else []
        self.spend(len(given) + len(node.pairs))
        return [*given, *node.pairs]

    def attributes(self, state: Any) -> dict[Any, Any]:
        """An object's attributes, as nodes, from its `__dict__` and its slots."""
        parts = [part for part in (state if type(state) is tuple else [state]) if _is_dict(part)]
        return {self.key(self.value(key)): node for part in parts for key, node in self.pairs(part)}

    def fields(self, state: Any) -> dict[Any, Any]:
        self._in_records += 1
        fields = {key: self.value(node) for key, node in self.attributes(state).items()}
        self._in_records -= 1
        return fields

    def mapping(self, pairs: Iterable[Any]) -> dict[Any, Any]:
        return {self.key(self.value(key)): self.value(node) for key, node in pairs}

    def key(self, value: Any) -> Any:
        """A value in a form that can be hashed and stored. An object becomes its name and its fields, as a tuple."""
        if type(value) in (str, int):
            return value
        if isinstance(value, (LazyTensor, Tensor, np.ndarray, np.void)):
            return f"<{type(value).__name__.lower()} {id(value):x}>"
        if isinstance(value, (set, bytearray)):
            return frozenset(value) if isinstance(value, set) else bytes(value)
        items = children(value)
        if items is None:
            return value
        if isinstance(value, (tuple, list, deque)):
            return tuple(self.key(item) for _, item in items)
        name = value.type_name if type(value) is Record else type(value).__name__
        return (name, *(part for key, item in items for part in (key, self.key(item))))

    def _object(self, call: Call) -> Any:
        name = self.name(call.target)
        if name in ("copyreg._reconstructor", "copyreg.__newobj__"):  # Protocols 0 and 1, and some reducers.
            inner = Call(call.args[0], call.args[1:] if name.endswith("__") else filter(None, call.args[2:]))
            inner.state, inner.items, inner.pairs = call.state, call.items, call.pairs
            call, name = inner, self.name(inner.target)
        return self._makers(name)(self, call)

    def record(self, call: Call) -> Record:
        self._in_records += 1
        record = Record(self.name(call.target), self.mapping(call.pairs))
        state = call.state
        with_slots = type(state) is tuple and len(state) == 2 and all(x is None or _is_dict(x) for x in state)
        if _is_dict(state) or with_slots:
            extras = self.fields(state)
        else:
            extras = {} if state is None else {"state": self.value(state)}
        extras |= {key: self.value(nodes) for key, nodes in (("args", call.args), ("items", call.items)) if nodes}
        self._in_records -= 1
        if VERSIONS in extras and call.pairs:  # A subclass of OrderedDict that holds a state dict.
            del extras[VERSIONS]
        for key, value in extras.items():
            record.setdefault(key, value)
        return record


def _text(node: Any) -> str:
    return node if type(node) is str else node.decode()


def _is_dict(node: Any) -> bool:
    return type(node) is Call and type(node.target) is Global and node.target.name in _DICTS
