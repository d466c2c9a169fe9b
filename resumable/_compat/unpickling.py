"""The standard library's unpickler in Python, which alone lets a subclass replace opcodes."""

import pickle
from typing import Any

from . import Private

_UNPICKLER = Private("pickle", "_Unpickler")
_OPCODES = Private("pickle", "dispatch")
_DECODE_STRING = Private("pickle", "_decode_string")
_INSTANTIATE = Private("pickle", "_instantiate")
_GET_EXTENSION = Private("pickle", "get_extension")
STACK = Private("pickle", "stack")
POP_MARK = Private("pickle", "pop_mark")
READ = Private("pickle", "read")


def stock_opcodes() -> dict[int, Any]:
    """By opcode, the function that carries it out on an unpickler."""
    return _OPCODES(_UNPICKLER(pickle))


def unpickler(file: Any, *, opcodes: Any, decode_string: Any, instantiate: Any, get_extension: Any) -> Any:
    """An unpickler that uses these in the place of its own table and methods."""
    made = _UNPICKLER(pickle)(file)
    _OPCODES.set(made, opcodes)
    _DECODE_STRING.set(made, decode_string)
    _INSTANTIATE.set(made, instantiate)
    _GET_EXTENSION.set(made, get_extension)
    return made
