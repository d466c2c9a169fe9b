"""From the unpickler's nodes to data that the codec can store: no cycles, bounded depth and bounded size.

A name in the file only ever selects one of our own makers. Any other object becomes a `Record`.
"""

from __future__ import annotations

import pathlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..._compat.modules import VERSIONS, with_versions
from ..._errors import UnsupportedError
from ..._format.codec import FACTORIES, MAX_DEPTH, UnknownFactory
from ..._format.lazy import LazyTensor
from ..._format.tree import Record, children, is_flat, leaves
from ..._storage import Source
from . import numpy_objects, torch_objects
from .pickles import DICT, Call, Global, OldString
from .sources import stored_size
from .torch_objects import Storage
from .views import Views

_DEPTH = MAX_DEPTH - 8  # Makers and layouts add a few levels of their own.
_ITEM = 16  # What one value costs, in bytes of text.
_CONTAINER = 112  # Walking a container takes far longer than passing a scalar.
_MAX_INT_BITS = 14_000  # Python prints no longer one.
_SIMPLE = frozenset({type(None), bool, float})
_MODULE_FIELDS = {"_parameters", "_buffers", "_modules"}


class _Built(NamedTuple):
    node: Any  # Kept alive, since its id is the key.
    value: Any
    cost: int
    height: int


class Builder:
    """Builds the values of one pickle of `size` bytes. `embedded` opens a storage that is a file within it."""

    def __init__(self, source: Source, size: int, views: Views, embedded: Callable[[bytes], Storage]) -> None:
        self.views = views
        self.optimizers: list[list[tuple[dict[str, Any], list[Any]]]] = []  # Of each group, its parameters.
        self._source, self._open_embedded = source, embedded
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
            return torch_objects.constant(node.name) or Record(node.name)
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
        if name in _MAKERS:
            return _MAKERS[name](self, call)
        # A traced GraphModule passes its attributes as an argument.
        fields = self.attributes(call.args[0] if call.state is None and call.args else call.state)
        if fields.keys() >= _MODULE_FIELDS and all(type(fields[key]) is Call for key in _MODULE_FIELDS):
            return torch_objects.module_state(self, fields)
        if type(fields.get("state")) is Call and type(fields.get("param_groups")) is list:
            return torch_objects.optimizer_state(self, name, fields)
        return self.record(name, call)

    def record(self, name: str, call: Call) -> Record:
        self._in_records += 1
        record = Record(name, self.mapping(call.pairs))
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


def _ordered_dict(builder: Builder, call: Call) -> OrderedDict[Any, Any]:
    items = builder.mapping(builder.pairs(call))
    versions = builder.value(builder.attributes(call.state).get(VERSIONS))
    if not isinstance(versions, dict):
        return OrderedDict(items)
    return with_versions(items, OrderedDict(item for item in versions.items() if _is_version(*item)))


def _is_version(name: Any, version: Any) -> bool:
    return isinstance(name, str) and isinstance(version, dict) and is_flat(leaf for _, leaf in leaves(version))


def _default_dict(builder: Builder, call: Call) -> defaultdict[Any, Any]:
    factory: Any = None
    if call.args and call.args[0] is not None:
        factory = FACTORIES.get(builder.name(call.args[0]).rpartition(".")[2], UnknownFactory())
    return defaultdict(factory, builder.mapping(call.pairs))


def _items(builder: Builder, call: Call) -> list[Any]:
    given = builder.value(call.args[0]) if call.args else []
    if not isinstance(given, (list, tuple)):
        raise ValueError("a collection is not made from a list")
    return [*given, *map(builder.value, call.items)]


def _set(cls: type) -> Callable[[Builder, Call], Any]:
    return lambda builder, call: cls(map(builder.key, _items(builder, call)))


def _bytes(builder: Builder, call: Call) -> bytes:
    if len(call.args) > 1:
        if builder.value(call.args[1]) not in ("latin1", "latin-1"):
            raise ValueError("bytes are in an unknown encoding")
        return builder.value(call.args[0]).encode("latin1")
    return bytes(builder.raw(call.args[0])) if call.args else b""


def _namespace(cls: type) -> Callable[[Builder, Call], Any]:
    def make(builder: Builder, call: Call) -> Any:
        space = cls()
        vars(space).update({str(key): value for key, value in builder.fields(call.state).items()})
        return space

    return make


def _applied(function: Callable[..., Any], *types: type) -> Callable[[Builder, Call], Any]:
    def make(builder: Builder, call: Call) -> Any:
        args = builder.value(call.args)
        if not all(type(arg) in types for arg in args):
            raise ValueError(f"{function.__name__} is given a value of the wrong type")
        return function(*args)

    return make


def _omegaconf(builder: Builder, call: Call) -> Any:
    """Hydra's lists end up in optimizers, as `betas`. Each node also points to its parent, which is left out."""
    name, fields = builder.name(call.target), builder.attributes(call.state)
    if "_content" not in fields and "_val" not in fields:
        return builder.record(name, call)
    content = builder.value(fields.get("_content", fields.get("_val")))
    return Record(name, content) if type(content) is dict else content


_SEQUENCES: dict[type, type] = {list: list, tuple: tuple}
_DICTS = ("builtins.dict", "collections.OrderedDict")
_OMEGACONF_NODES = ("Any", "Boolean", "Bytes", "Enum", "Float", "Integer", "Path", "String")
_PATHS: dict[str, type] = {
    **dict.fromkeys(("Path", "PosixPath"), pathlib.Path),
    **dict.fromkeys(("WindowsPath", "PureWindowsPath"), pathlib.PureWindowsPath),
    "PurePosixPath": pathlib.PurePosixPath,
}
_MAKERS: dict[str, Callable[[Builder, Call], Any]] = {
    "builtins.dict": lambda builder, call: builder.mapping(builder.pairs(call)),
    "builtins.list": _items,
    "builtins.tuple": lambda builder, call: tuple(_items(builder, call)),
    "builtins.set": _set(set),
    "builtins.frozenset": _set(frozenset),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda builder, call: bytearray(_bytes(builder, call)),
    "_codecs.encode": _bytes,
    "builtins.complex": _applied(complex, float, int),
    "builtins.range": _applied(range, int),
    "builtins.xrange": _applied(range, int),
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": _default_dict,
    "collections.Counter": lambda builder, call: Counter(builder.mapping(builder.pairs(call))),
    "collections.deque": lambda builder, call: deque(_items(builder, call), *map(builder.value, call.args[1:2])),
    "argparse.Namespace": _namespace(Namespace),
    "types.SimpleNamespace": _namespace(SimpleNamespace),
    **{
        f"{module}.{name}": _applied(cls, str)
        for module in ("pathlib", "pathlib._local")
        for name, cls in _PATHS.items()
    },
    "omegaconf.dictconfig.DictConfig": _omegaconf,
    "omegaconf.listconfig.ListConfig": _omegaconf,
    **{f"omegaconf.nodes.{kind}Node": _omegaconf for kind in _OMEGACONF_NODES},
    "ruamel.yaml.comments.CommentedSeq": _items,
    "ruamel.yaml.scalarfloat.ScalarFloat": _applied(float, float),
    "ruamel.yaml.scalarint.ScalarInt": _applied(int, int),
    **numpy_objects.MAKERS,
    **torch_objects.MAKERS,
}
