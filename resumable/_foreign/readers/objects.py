"""What the names of Python, NumPy and configuration libraries stand for in a pickle.

A name in the file only ever selects one of our own makers. Any other object becomes a `Record`.
"""

from __future__ import annotations

import math
import pathlib
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..._compat.modules import VERSIONS, with_versions
from ..._format import arrays
from ..._format.codec import FACTORIES, UnknownFactory
from ..._format.tensors import is_shape
from ..._format.tree import Record, is_flat, leaves
from . import torch_objects
from .builder import Builder, Maker
from .pickles import Call

_OBJECTS = "object"  # Stands for any dtype that holds Python objects, which cannot be stored as an array.


def maker_for(name: str) -> Maker:
    return _MAKERS.get(name, torch_objects.unknown_object)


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


def _set(cls: type) -> Maker:
    return lambda builder, call: cls(map(builder.key, _items(builder, call)))


def _bytes(builder: Builder, call: Call) -> bytes:
    if len(call.args) > 1:
        if builder.value(call.args[1]) not in ("latin1", "latin-1"):
            raise ValueError("bytes are in an unknown encoding")
        return builder.value(call.args[0]).encode("latin1")
    return bytes(builder.raw(call.args[0])) if call.args else b""


def _namespace(cls: type) -> Maker:
    def make(builder: Builder, call: Call) -> Any:
        space = cls()
        vars(space).update({str(key): value for key, value in builder.fields(call.state).items()})
        return space

    return make


def _applied(function: Callable[..., Any], *types: type) -> Maker:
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
        return builder.record(call)
    content = builder.value(fields.get("_content", fields.get("_val")))
    return Record(name, content) if type(content) is dict else content


def _dtype(builder: Builder, call: Call) -> Any:
    """NumPy's own `__setstate__` trusts its input, so none is called, here or for an array."""
    code = builder.value(call.args[0])
    if not isinstance(code, str):  # An extension type, such as bfloat16 from ml_dtypes.
        return np.dtype(f"V{int(builder.value(call.state[5]))}")
    _, order, subarray, names, fields, size, *rest = builder.value(call.state)
    if not re.fullmatch(r"[biufcmMOSUV]\d{0,9}", code) or order not in ("<", ">", "|", "="):
        raise ValueError("an array has an unknown dtype")
    parts = [subarray[0]] if subarray else [fields[name][0] for name in names or ()]
    if code[0] == "O" or not all(isinstance(part, np.dtype) for part in parts):
        return _OBJECTS
    if subarray:
        return np.dtype((parts[0], subarray[1]))
    if names:
        spec: Any = {"names": names, "formats": parts, "offsets": [fields[n][1] for n in names], "itemsize": size}
        return np.dtype(spec)
    if code[0] in "mM":
        unit, count = rest[2][1][:2]
        unit = unit.decode() if isinstance(unit, bytes) else unit
        if not re.fullmatch(r"[a-zA-Z]+", unit) or count < 1:
            raise ValueError("an array has an unknown unit of time")
        code += "" if unit == "generic" else f"[{count:d}{unit}]"
    return np.dtype(order + code)


def _from_bytes(data: bytes, dtype: Any, shape: Any, order: Any) -> np.ndarray[Any, Any]:
    if not isinstance(dtype, np.dtype) or not is_shape(shape) or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError("an array's bytes do not fit its shape")
    if not dtype.itemsize or dtype.subdtype:
        raise ValueError("an array has an impossible dtype")
    array = arrays.checked(np.frombuffer(data, dtype)).reshape(shape, order=order)
    return array.astype(dtype.newbyteorder("="), order="K")  # A copy, and in native order, as NumPy gives it.


def _array(builder: Builder, call: Call) -> Any:
    state = call.state[0] if len(call.state) == 2 else call.state  # Some subclasses add their attributes.
    shape, dtype, fortran, data = state[1:5] if type(state[0]) is int else state[:4]
    shape, dtype = builder.value(shape), builder.value(dtype)
    if type(data) is not list:  # Objects and strings of any length come as a list.
        return _from_bytes(builder.raw(data), dtype, shape, "F" if fortran else "C")
    items = builder.value(data)
    if not is_shape(shape) or len(shape) > 3 or math.prod(shape) != len(items):
        return items
    for size in reversed(shape[1:]):
        items = [items[start : start + size] for start in range(0, len(items), size or 1)]
    return items if shape else items[0]


def _array_from_buffer(builder: Builder, call: Call) -> np.ndarray[Any, Any]:
    dtype, shape, order, *axes = map(builder.value, call.args[1:])
    if order == "K" and axes:
        return _from_bytes(builder.raw(call.args[0]), dtype, shape, "C").transpose(axes[0])
    return _from_bytes(builder.raw(call.args[0]), dtype, shape, order)


def _scalar(builder: Builder, call: Call) -> Any:
    dtype = builder.value(call.args[0])
    if dtype is _OBJECTS:
        return builder.value(call.args[1])
    data = builder.raw(call.args[1])
    return _from_bytes(data, dtype, (), "C")[()] if dtype.itemsize else arrays.scalar(arrays.describe(dtype), b"")


_OMEGACONF_NODES = ("Any", "Boolean", "Bytes", "Enum", "Float", "Integer", "Path", "String")
_PATHS: dict[str, type] = {
    **dict.fromkeys(("Path", "PosixPath"), pathlib.Path),
    **dict.fromkeys(("WindowsPath", "PureWindowsPath"), pathlib.PureWindowsPath),
    "PurePosixPath": pathlib.PurePosixPath,
}
_MAKERS: dict[str, Maker] = {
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
    "numpy.dtype": _dtype,
    **{
        f"numpy.{core}.{name}": maker
        for core in ("core", "_core")
        for name, maker in (
            ("multiarray._reconstruct", _array),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", _array_from_buffer),
        )
    },
    **torch_objects.MAKERS,
}
