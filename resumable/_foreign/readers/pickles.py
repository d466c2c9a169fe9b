"""The inert unpickler: it records what a pickle asks for, and does none of it.

A name becomes a `Global` and a call a `Call`, so nothing is imported, looked up or called. Dicts and sets are `Call`s
too, as hashing a hostile key can overflow the C stack. `objects.py` then turns these nodes into data.
"""

from __future__ import annotations

import pickle
import struct
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from ..._storage import Source
from .sources import stored_size, too_compressed

ALLOWED_OPCODES = 4_000_000
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class Global(NamedTuple):
    """A class or function, by name only."""

    name: str


class OldString(bytes):
    """A Python 2 `str`, which may be text or raw bytes."""


class Call:
    """An object that the pickle would have made, with everything that it would have put into it."""

    __slots__ = ("args", "items", "pairs", "state", "target")

    def __init__(self, target: Any, args: Iterable[Any] = (), pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        self.target, self.args, self.pairs = target, tuple(args), list(pairs)
        self.items: list[Any] = []
        self.state: Any = None

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))


DICT, SET = Global("builtins.dict"), Global("builtins.set")


class _Unpickler(pickle._Unpickler):
    """The standard library's Python unpickler, less every opcode that would act on what the file names."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def find_class(self, module: str, name: str) -> Global:
        return Global(f"{_PYTHON2_MODULES.get(module, module)}.{name}")

    def get_extension(self, code: int) -> None:
        self.stack.append(Global(f"extension.{code}"))

    def _decode_string(self, value: bytes) -> OldString:
        return OldString(value)

    def _instantiate(self, target: Any, args: Any) -> None:
        self.stack.append(Call(target, args))

    def _call(self) -> None:
        args = self.stack.pop()
        if type(args) is not tuple:
            raise pickle.UnpicklingError("a call has no arguments")
        self.stack[-1] = Call(self.stack[-1], args)

    def _call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._call()
        self.stack[-1].args += (keywords,)

    def _build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is not Call:
            raise pickle.UnpicklingError("state is given to something that is no object")
        self.stack[-1].state = state

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append(Call(DICT, pairs=zip(items[::2], items[1::2], strict=True)))

    def _frozenset(self) -> None:
        self._instantiate(Global("builtins.frozenset"), [self.pop_mark()])

    def _bytearray(self) -> None:  # The library's allocates the size that the file claims.
        self._instantiate(Global("builtins.bytearray"), [self.read(int.from_bytes(self.read(8), "little"))])

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = _call
    dispatch[pickle.NEWOBJ_EX[0]] = _call_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.DICT[0]] = _dict
    dispatch[pickle.EMPTY_DICT[0]] = lambda self: self._instantiate(DICT, ())
    dispatch[pickle.EMPTY_SET[0]] = lambda self: self._instantiate(SET, ())
    dispatch[pickle.FROZENSET[0]] = _frozenset
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


class _Rationed:
    """A table of opcodes that gives out only so many: a few compressed kilobytes can hold millions."""

    def __init__(self, source: Source) -> None:
        self._source, self._left = source, ALLOWED_OPCODES + 32 * stored_size(source)

    def __getitem__(self, opcode: int) -> Any:
        self._left -= 1
        if self._left < 0:
            raise too_compressed(self._source)
        return _Unpickler.dispatch[opcode]


def load(file: Any, source: Source, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The nodes of the next pickle in `file`, a part of `source` whose `read` allocates no more than it holds."""
    unpickler = _Unpickler(file)
    vars(unpickler)["dispatch"] = _Rationed(source)
    if persistent is not None:
        unpickler.persistent_load = persistent  # type: ignore[method-assign, assignment]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A stray backslash in a Python 2 string.
        try:
            return unpickler.load()
        except (pickle.UnpicklingError, struct.error, IndexError, ValueError, TypeError):
            if file.read(1):
                raise
            raise EOFError from None  # Each opcode has its own way to fail on half an argument.
