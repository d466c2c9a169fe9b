"""Typed values to JSON and a table of tensors, and back. Nothing is pickled.

None, bool, str, finite floats and 64-bit ints are themselves in JSON. Every other value is a list that starts with a
tag, such as `["tuple", 1, 2]`.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import math
import pathlib
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat.modules import versions_of, with_versions
from .._compat.sets import make_set, members_of, with_layout
from .._errors import UnsupportedError
from . import arrays
from .lazy import LazyTensor
from .subclasses import as_tensor_record, has_own_class, inner_tensors, is_wrapper
from .tensors import DTYPES, axis_order, dtype_name, is_sharded
from .tree import ParameterName, Record, is_flat, type_name

MAX_DEPTH = 64
_PACK_FROM = 64  # Lists of numbers from this length on are stored as a tensor; so are bytes from 16 times that.

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordereddict": OrderedDict, "counter": Counter}
_NAMESPACES: dict[str, type] = {"namespace": Namespace, "simplenamespace": SimpleNamespace}
_TAGS = {cls: tag for table in (_SEQUENCES, _MAPPINGS, _NAMESPACES) for tag, cls in table.items()}
FACTORIES = {cls.__name__: cls for cls in (bool, int, float, str, list, tuple, set, dict, deque, Counter, OrderedDict)}
_PATHS = {cls.__name__: cls for cls in (pathlib.Path, pathlib.PurePosixPath, pathlib.PureWindowsPath)}


_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _is_json(value: Any) -> bool:
    """Whether it stands for itself in JSON."""
    cls = type(value)
    if cls is float:
        return math.isfinite(value)
    return -(2**63) <= value < 2**63 if cls is int else cls is str or cls is bool or value is None


class Encoder:
    """Encodes values, and collects their tensors in `tensors` under keys made from their paths."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor | LazyTensor] = {}
        self._keys: dict[object, str] = {}
        self._clashes: Counter[str] = Counter({"__metadata__": 1, "__checksums__": 1})

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        cls = type(value)
        if cls in _PLAIN_TENSORS and _is_dense(value):
            return self._live(value, path)
        if cls in (dict, list, tuple) and depth < MAX_DEPTH:  # By far the most frequent, so they come first.
            return [_TAGS[cls], *(self._pairs if cls is dict else self._items)(value, path, depth + 1)]
        if _is_json(value):
            return value
        if cls is int:
            return ["int", hex(value)]
        if cls is float:
            return ["float", struct.pack(">d", value).hex()]
        if isinstance(value, Tensor) and has_own_class(value):
            value = as_tensor_record(value) or value
        if isinstance(value, (Tensor, LazyTensor)):
            return self._tensor(value, path)
        if depth >= MAX_DEPTH:
            raise refusal(path, f"it is nested more than {MAX_DEPTH} levels deep, or contains itself", "Flatten it")
        return self._container(value, path, depth + 1) or self._leaf(value, path)

    def _items(self, values: Collection[Any], path: str, depth: int) -> list[Any]:
        if len(values) >= _PACK_FROM and (packed := arrays.pack(values)):
            return [["packed", packed[0], self._private(packed[1], path)]]
        if len(values) >= _PACK_FROM and (split := arrays.split_by_type(values)):
            return [["mixed", self._private(split[0], path), *(self.encode(part, path, depth) for part in split[1])]]
        return [item if _is_json(item) else self.encode(item, f"{path}/{i}", depth) for i, item in enumerate(values)]

    def _pairs(self, mapping: Mapping[Any, Any], path: str, depth: int) -> list[Any]:
        flat: list[Any] = []
        for key, item in mapping.items():
            if (type(key) is str or _is_json(key)) and _is_json(item):
                flat += key, item
                continue
            if type(key) is str:
                flat += key, self.encode(item, f"{path}/{key}", depth)
                continue
            if isinstance(key, (Tensor, LazyTensor)):
                raise refusal(path, "it has a tensor as a key", "Use names as keys")
            inner = f"{path}/{key.name if isinstance(key, ParameterName) else key}"
            flat += self.encode(key, inner, depth), self.encode(item, inner, depth)
        return flat

    def _container(self, value: Any, path: str, depth: int) -> list[Any] | None:
        items, pairs = (partial(method, path=path, depth=depth) for method in (self._items, self._pairs))
        cls = type(value)
        tag = _TAGS.get(cls)
        if cls in (set, frozenset):
            if any(isinstance(item, Tensor) for item in value):
                raise refusal(path, "it is a set of tensors", "Use a list")
            if (members := members_of(value)).layout is None:
                return [tag, *items(sorted(members, key=repr))]
            return ["layout", tag, self.encode(members.layout, f"{path}/layout"), *items(members)]
        if tag in _SEQUENCES:
            return [tag, *items(value)]
        if cls is OrderedDict and isinstance(metadata := versions_of(value), dict):
            return ["statedict", self.encode(metadata, path, depth), *pairs(value)]
        if tag in _MAPPINGS:
            return [tag, *pairs(value)]
        if tag in _NAMESPACES:
            return [tag, *pairs(vars(value))]
        if cls is deque:
            return ["deque", value.maxlen, *items(value)]
        if cls is defaultdict:
            factory = value.default_factory
            known = factory is None or factory in FACTORIES.values()
            return ["defaultdict", getattr(factory, "__name__", None) if known else "?", *pairs(value)]
        record = as_record(value)
        return None if record is None else ["record" if record.inert else "instance", record.type_name, *pairs(record)]

    def _leaf(self, value: Any, path: str) -> Any:
        cls = type(value)
        if cls is np.ndarray or cls is np.memmap or isinstance(value, np.generic):
            if value.dtype.hasobject:
                raise refusal(path, "it is a NumPy array of objects", "Use a list")
            if isinstance(value, np.generic):
                return ["scalar", arrays.describe(value.dtype), self.encode(value.tobytes(), path)]
            tensor = self._private(arrays.from_numpy(value), path)
            return ["array", arrays.describe(value.dtype), list(value.shape), tensor]
        if cls is bytes or cls is bytearray:
            if len(value) < 16 * _PACK_FROM:
                return [cls.__name__, base64.b64encode(value).decode()]
            return [cls.__name__, self._private(torch.frombuffer(bytearray(value), dtype=torch.uint8), path)]
        if cls is complex:
            return ["complex", self.encode(value.real, path), self.encode(value.imag, path)]
        if cls is range:
            return ["range", *(self.encode(bound, path) for bound in (value.start, value.stop, value.step))]
        if isinstance(value, pathlib.PurePath):
            return ["path", "Path" if isinstance(value, pathlib.Path) else cls.__name__, str(value)]
        if cls is torch.dtype:
            return ["dtype", dtype_name(value)]
        if isinstance(value, np.dtype) and not value.hasobject:
            return ["numpydtype", arrays.describe(value)]
        if cls is torch.device:
            return ["device", str(value)]
        if cls is ParameterName:
            return ["parameter", value.name]
        if cls is torch.torch_version.TorchVersion:
            return str(value)
        cure = (
            "Keep plain data or tensors there. Or make the object an entry of its own, and give it state_dict() and "
            f"load_state_dict() or call resumable.register({cls.__name__}, get_state=..., set_state=...)"
        )
        raise refusal(path, f"it is a {type_name(cls)}", cure)

    def _tensor(self, tensor: Tensor | LazyTensor, path: str) -> list[Any]:
        if isinstance(tensor, LazyTensor):
            return self._dense(tensor, tensor, tensor.order, path)
        if torch.nn.parameter.is_lazy(tensor):
            raise refusal(path, "it is not initialised yet", "Run one batch first")
        if tensor.is_meta:
            raise refusal(path, "it is on the meta device and has no values", "Move it to a real device")
        if is_sharded(tensor):
            with torch.no_grad():
                local = tensor.to_local()  # type: ignore[attr-defined]
            if inner_tensors(local) and type(local).__name__ != "AsyncCollectiveTensor":
                raise refusal(path, f"its shards are special tensors ({type(local).__name__})", "Use plain ones")
            return self._dense(tensor, id(tensor), None, path)
        if tensor.is_nested or tensor.is_mkldnn or is_wrapper(tensor):
            cure = "Convert it to a plain tensor or, if it is a frozen weight, register resumable.trainable(model)"
            raise refusal(path, f"it is a special tensor ({type(tensor).__name__})", cure)
        if tensor.layout != torch.strided or tensor.is_quantized:
            form, parts = arrays.take_apart(tensor.detach())
            nodes = [
                self._private(part, f"{path}/{index}") if isinstance(part, Tensor) else self.encode(part, path)
                for index, part in enumerate(parts)
            ]
            return ["special", form, *nodes]
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            tensor = tensor.as_subclass(Tensor)
        return self._live(tensor, path)

    def _live(self, tensor: Tensor, path: str) -> list[Any]:
        """A dense tensor in memory. Two that show the same values in the same memory are stored as one."""
        if not tensor.numel():
            return self._dense(tensor, id(tensor), axis_order(tensor), path)
        if not tensor.untyped_storage().nbytes():
            raise refusal(path, "its memory has been freed", "Save where the tensor holds its values")
        form = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return self._dense(tensor, (tensor.device, tensor.data_ptr(), form), axis_order(tensor), path)

    def _private(self, tensor: Tensor, path: str) -> list[Any]:
        """A tensor that is part of one value, and so is never tied to another."""
        return self._dense(tensor, object(), None, path)

    def _dense(self, tensor: Tensor | LazyTensor, identity: object, order: Any, path: str) -> list[Any]:
        key = self._keys.get(identity)
        if key is None:
            key = base = path.encode(errors="backslashreplace").decode()
            while key in self.tensors or key in self._clashes:
                self._clashes[base] += 1
                key = f"{base}~{self._clashes[base]}"
            self._keys[identity] = key
            self.tensors[key] = tensor
        return ["tensor", key, *(order or ())]


def tensor_keys(node: Any) -> Iterator[str]:
    """The tensors that an encoded value, or a dict of them, refers to."""
    stack = [node]
    while stack:
        node = stack.pop()
        if type(node) is dict:
            stack += reversed(node.values())
        elif type(node) is list and node and node[0] == "tensor":
            yield node[1]
        elif type(node) is list:
            stack += reversed(node)


def refusal(path: str, cause: str, cure: str) -> UnsupportedError:
    shown = path if len(path) < 200 else f"{path[:200]}..."
    return UnsupportedError(f"Cannot store {shown}: {cause}. {cure}. Nothing was written.")


def is_storable_leaf(value: Any) -> bool:
    if type(value) in (np.ndarray, np.memmap):
        return not value.dtype.hasobject
    simple = (type(None), bool, int, float, complex, str, bytes, bytearray, range, torch.dtype, torch.device)
    return type(value) in simple or isinstance(value, (Tensor, LazyTensor, np.generic, np.dtype, pathlib.PurePath))


def is_storable_container(value: Any) -> bool:
    return type(value) in _TAGS or type(value) in (deque, defaultdict)


def as_record(value: Any) -> Record | None:
    """A dataclass, enum member or named tuple as inert data; None for anything else."""
    cls = type(value)
    if cls is Record:
        return value
    if isinstance(value, enum.Enum):
        plain = value.value if type(value.value) in (bool, int, float, str) else None
        return Record(type_name(cls), {"name": value.name, "value": plain}, inert=False)
    if dataclasses.is_dataclass(cls) and cls is not ParameterName:
        declared = {f.name: getattr(value, f.name) for f in dataclasses.fields(cls) if hasattr(value, f.name)}
        return Record(type_name(cls), {**declared, **getattr(value, "__dict__", {})}, inert=False)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Record(type_name(cls), zip(cls._fields, value, strict=True), inert=False)
    return None


class UnknownFactory:
    """The default factory of a decoded `defaultdict` whose own factory was code."""

    def __call__(self) -> Any:
        raise KeyError("This defaultdict's factory was not saved. Register one that has it before loading.")


class Decoder:
    """The inverse of `Encoder`. Malformed input raises ValueError, TypeError, LookupError or RuntimeError."""

    def __init__(self, tensor: Callable[[str], LazyTensor]) -> None:
        self._tensor = tensor
        self._reads: Counter[LazyTensor] = Counter()

    def decode(self, node: Any, depth: int = 0) -> Any:
        if not isinstance(node, list):
            if isinstance(node, dict):
                raise ValueError("a value has no tag")
            return node
        if depth > MAX_DEPTH + 2:
            raise ValueError(f"values are nested more than {MAX_DEPTH} levels deep")
        tag, args = node[0], node[1:]
        if tag == "dict":
            return self._pairs(args, depth)
        if tag == "tensor":
            return self._lazy(node)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self._items(args, depth))
        items, pairs = partial(self._items, depth=depth), partial(self._pairs, depth=depth)
        if tag == "layout":
            cls = {"set": set, "frozenset": frozenset}[args[0]]
            return make_set(cls, with_layout(items(args[2:]), self.decode(args[1], depth + 1)))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](pairs(args))
        if tag in _NAMESPACES:
            space = _NAMESPACES[tag]()
            vars(space).update(pairs(args))
            return space
        if tag == "statedict":
            return with_versions(pairs(args[1:]), dict(self.decode(args[0], depth + 1)))
        if tag == "deque":
            return deque(items(args[1:]), args[0])
        if tag == "defaultdict":
            factory = UnknownFactory() if args[0] == "?" else FACTORIES[args[0]] if args[0] else None
            return defaultdict(factory, pairs(args[1:]))
        if tag in ("record", "instance"):
            return Record(str(args[0]), pairs(args[1:]), inert=tag == "record")
        if tag == "special":
            parts = [self._once(part).read() if isinstance(part, LazyTensor) else part for part in items(args[1:])]
            return arrays.put_together(args[0], parts)
        if tag == "scalar":
            return arrays.scalar(args[0], items(args[1:])[0])
        if tag == "complex":
            return complex(*map(float, items(args)))
        if tag == "range":
            return range(*items(args))
        return self._leaf(tag, *args)

    def _items(self, nodes: list[Any], depth: int) -> list[Any]:
        if len(nodes) == 1 and isinstance(nodes[0], list) and nodes[0][0] == "packed":
            return arrays.unpack(nodes[0][1], self._read(nodes[0][2]))
        if len(nodes) == 1 and isinstance(nodes[0], list) and nodes[0][0] == "mixed":
            return arrays.interleave(self._read(nodes[0][1]), [self.decode(part, depth + 1) for part in nodes[0][2:]])
        return nodes if is_flat(nodes) else [self.decode(item, depth + 1) for item in nodes]

    def _pairs(self, nodes: list[Any], depth: int) -> dict[Any, Any]:
        flat = iter(self._items(nodes, depth))
        return dict(zip(flat, flat, strict=True))

    def _leaf(self, tag: str, first: Any, *rest: Any) -> Any:
        if tag == "int":
            return int(first, 16)
        if tag == "float":
            return struct.unpack(">d", bytes.fromhex(first).ljust(8, b"\0")[:8])[0]
        if tag in ("bytes", "bytearray"):
            data = base64.b64decode(first) if isinstance(first, str) else self._read(first).numpy().tobytes()
            return data if tag == "bytes" else bytearray(data)
        if tag == "array":
            return arrays.to_numpy(self._read(rest[1]), first, rest[0])
        if tag == "path":
            return _PATHS[first](rest[0])
        if tag == "dtype":
            return DTYPES[first]
        if tag == "numpydtype":
            return arrays.parse_dtype(first)
        if tag == "device":
            return torch.device(str(first))
        if tag == "parameter":
            return ParameterName(str(first))
        raise ValueError(f"unknown tag {tag!r}")

    def _lazy(self, node: list[Any]) -> LazyTensor:
        _, key, *order = node
        lazy = self._tensor(key)
        if order:
            if any(type(axis) is not int for axis in order) or sorted(order) != list(range(len(lazy.shape))):
                raise ValueError(f"{key!r} has an impossible layout")
            lazy.order = tuple(order)
        return lazy

    def _read(self, node: list[Any]) -> Tensor:
        return self._once(self._lazy(node)).read()

    def _once(self, lazy: LazyTensor) -> LazyTensor:
        """Stops a small file from asking for one large tensor over and over."""
        self._reads[lazy] += 1
        if self._reads[lazy] > 1:
            raise ValueError("two values claim the same bytes")
        return lazy
