"""The inert unpickler: it records what a pickle asks for, and does none of it.

A name becomes a `Global` and a call a `Call`, so nothing is imported, looked up or called. Dicts and sets are `Call`s
too, as hashing a hostile key can overflow the C stack. `builder.py` then turns these nodes into data.
"""

from __future__ import annotations

import pickle
import struct
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..._compat.stdlib import POP_MARK, READ, STACK, stock_opcodes, unpickler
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


def _call(machine: Any) -> None:
    stack = STACK(machine)
    args = stack.pop()
    if type(args) is not tuple:
        raise pickle.UnpicklingError("a call has no arguments")
    stack[-1] = Call(stack[-1], args)


def _call_with_keywords(machine: Any) -> None:
    keywords = STACK(machine).pop()
    _call(machine)
    STACK(machine)[-1].args += (keywords,)


def _build(machine: Any) -> None:
    state, target = STACK(machine).pop(), STACK(machine)[-1]
    if type(target) is not Call:
        raise pickle.UnpicklingError("state is given to something that is no object")
    target.state = state


def _push(machine: Any, node: Any) -> None:
    STACK(machine).append(node)


def _dict(machine: Any) -> None:
    items = POP_MARK(machine)()
    _push(machine, Call(DICT, pairs=zip(items[::2], items[1::2], strict=True)))


def _bytearray(machine: Any) -> None:  # The library's allocates the size that the file claims.
    read = READ(machine)
    _push(machine, Call(Global("builtins.bytearray"), [read(int.from_bytes(read(8), "little"))]))


# In the place of every opcode that would act on what the file names, or hash it.
_INERT: dict[int, Callable[[Any], None]] = {
    pickle.REDUCE[0]: _call,
    pickle.NEWOBJ[0]: _call,
    pickle.NEWOBJ_EX[0]: _call_with_keywords,
    pickle.BUILD[0]: _build,
    pickle.DICT[0]: _dict,
    pickle.EMPTY_DICT[0]: lambda machine: _push(machine, Call(DICT)),
    pickle.EMPTY_SET[0]: lambda machine: _push(machine, Call(SET)),
    pickle.FROZENSET[0]: lambda machine: _push(machine, Call(Global("builtins.frozenset"), [POP_MARK(machine)()])),
    pickle.BYTEARRAY8[0]: _bytearray,
}


class _Rationed:
    """A table of opcodes that gives out only so many: a few compressed kilobytes can hold millions."""

    def __init__(self, source: Source) -> None:
        self._source, self._left = source, ALLOWED_OPCODES + 32 * stored_size(source)
        self._opcodes = stock_opcodes() | _INERT

    def __getitem__(self, opcode: int) -> Any:
        self._left -= 1
        if self._left < 0:
            raise too_compressed(self._source)
        return self._opcodes[opcode]


def load(file: Any, source: Source, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The nodes of the next pickle in `file`, a part of `source` whose `read` allocates no more than it holds."""
    machine: Any = unpickler(
        file,
        opcodes=_Rationed(source),
        decode_string=OldString,
        instantiate=lambda target, args: _push(machine, Call(target, args)),
        get_extension=lambda code: _push(machine, Global(f"extension.{code}")),
    )
    machine.find_class = lambda module, name: Global(f"{_PYTHON2_MODULES.get(module, module)}.{name}")
    if persistent is not None:
        machine.persistent_load = persistent
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A stray backslash in a Python 2 string.
        try:
            return machine.load()
        except (pickle.UnpicklingError, struct.error, IndexError, ValueError, TypeError):
            if file.read(1):
                raise
            raise EOFError from None  # Each opcode has its own way to fail on half an argument.
        finally:
            vars(machine).clear()  # Its hooks refer to it, and would keep the file's bytes until a collection.
