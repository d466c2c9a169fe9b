"""All that depends on the interpreter's version: reading bytecode, and writing into frames and iterators.

Bytecode is read with `dis`, which knows each new version on its first day and keeps the offsets that frames go by.
"""

from __future__ import annotations

import builtins
import ctypes
import dis
import enum
import functools
import inspect
import re
import sys
import threading
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

# One instruction may name two variables, as in STORE_FAST_LOAD_FAST.
_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FROM_DICT_OR_)?(FAST|NAME|GLOBAL|DEREF|CLASSDEREF|CLOSURE)")
_STORE_ATTRIBUTE = re.compile(re.escape(bytes([dis.opmap["STORE_ATTR"]])))
_HIDDEN = "<"  # Before the name of a comprehension's variable, which is no global.
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_GOTOS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT"}
SPREAD = ("*",)  # In place of the keywords of a call with `*` or `**`.
BOUNDS, SLICING = "BUILD_SLICE", "BINARY_SLICE"  # The details of the operations that make `a:b` and `x[a:b]`.
HAS_NULL_FIRST = sys.version_info < (3, 13)
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}


class Role(enum.Enum):
    OTHER = enum.auto()
    START = enum.auto()  # Asks for an iterator.
    ADVANCE = enum.auto()  # The head of a `for` loop.
    ENTER = enum.auto()  # Takes a `with` statement's manager.
    DELEGATE = enum.auto()  # `yield from`.
    YIELD = enum.auto()
    RETURN = enum.auto()
    DISCARD = enum.auto()  # Drops a value, as `break` and `return` do with the iterator.
    CALL = enum.auto()
    COLLECT = enum.auto()  # Adds an item to a comprehension's result.
    WRITE = enum.auto()  # Assigns to an attribute or an item.
    DELETE = enum.auto()  # Deletes one.
    UPDATE = enum.auto()  # An operator that may work in place, such as `*=`.
    IMPORT = enum.auto()
    FILLER = enum.auto()


_ROLES = {
    "GET_ITER": Role.START,
    "FOR_ITER": Role.ADVANCE,
    "YIELD_VALUE": Role.YIELD,
    **dict.fromkeys(("RETURN_VALUE", "RETURN_CONST"), Role.RETURN),
    **dict.fromkeys(("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"), Role.ENTER),
    **dict.fromkeys(("YIELD_FROM", "SEND"), Role.DELEGATE),
    **dict.fromkeys(("POP_TOP", "POP_ITER"), Role.DISCARD),
    **dict.fromkeys(("LIST_APPEND", "SET_ADD", "MAP_ADD"), Role.COLLECT),
    **dict.fromkeys(("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"), Role.WRITE),
    **dict.fromkeys(("DELETE_ATTR", "DELETE_SUBSCR"), Role.DELETE),
    **{name: Role.UPDATE for name in dis.opmap if name.startswith("INPLACE_")},
    **dict.fromkeys(("IMPORT_NAME", "IMPORT_FROM"), Role.IMPORT),
    **dict.fromkeys(("NOP", "END_FOR", *_GOTOS), Role.FILLER),
    **{name: Role.CALL for name in dis.opmap if name.startswith("CALL") and "INTRINSIC" not in name},
}


class Effect(enum.Enum):
    """What an instruction does with the values that it takes from the stack."""

    UNKNOWN = enum.auto()  # It makes some other value of them.
    NONE = enum.auto()  # It pushes nothing, or only what the interpreter keeps for itself.
    CONSTANT = enum.auto()
    VARIABLE = enum.auto()  # Reads or assigns.
    ATTRIBUTE = enum.auto()
    INHERITED = enum.auto()  # An attribute of `super()`.
    ITEM = enum.auto()
    FUNCTION = enum.auto()  # Makes one.
    EITHER = enum.auto()  # No instruction: two ways meet, each with a value of its own.
    NEXT = enum.auto()  # Pushes a `for` loop's item.
    OPERATION = enum.auto()  # An operator, or a step of an f-string.
    CALL = enum.auto()
    PACK = enum.auto()  # Makes a tuple, list, set or dict.
    COLLECT = enum.auto()  # Adds them to one further down.
    EXTEND = enum.auto()  # Adds their items to one further down.
    UNPACK = enum.auto()
    SHUFFLE = enum.auto()  # Copies or swaps.
    RETURN = enum.auto()


_EFFECTS = {  # The first pattern that matches an instruction's name holds.
    Effect.CONSTANT: r"LOAD_(CONST|SMALL_INT|ASSERTION_ERROR|COMMON_CONSTANT|BUILD_CLASS)",
    Effect.ATTRIBUTE: r"LOAD_(ATTR|METHOD)",
    Effect.INHERITED: r"LOAD_SUPER_ATTR",
    Effect.ITEM: r"BINARY_SUBSCR",
    Effect.FUNCTION: r"MAKE_FUNCTION|SET_FUNCTION_ATTRIBUTE",
    Effect.NEXT: r"FOR_ITER",
    Effect.OPERATION: r"(BINARY|INPLACE|UNARY|FORMAT)_.*|(COMPARE|IS|CONTAINS)_OP|BUILD_(STRING|SLICE)"
    r"|CONVERT_VALUE|TO_BOOL",
    Effect.CALL: r"CALL(?!_INTRINSIC).*",
    Effect.PACK: r"BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP)",
    Effect.COLLECT: r"LIST_APPEND|SET_ADD|MAP_ADD",
    Effect.EXTEND: r"LIST_EXTEND|SET_UPDATE|DICT_UPDATE|DICT_MERGE",
    Effect.UNPACK: r"UNPACK_.*",
    Effect.RETURN: r"RETURN_VALUE",
    Effect.NONE: r"(STORE|DELETE|POP|JUMP|SETUP|END|PUSH|BEFORE)_.*|NOP|RESUME|PRECALL|KW_NAMES|GEN_START"
    r"|GET_ITER|MAKE_CELL|COPY_FREE_VARS|PRINT_EXPR|LOAD_(FAST_AND_CLEAR|SPECIAL)|RETURN_CONST|RAISE_VARARGS|RERAISE"
    r"|IMPORT_STAR",
}
_HAND_TO_THE_INTERPRETER = {"GET_ITER", "SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"}
_TEST = re.compile(r"POP_JUMP_(?:FORWARD_|BACKWARD_)?(IF_.*)")
_SIGNS = {"BINARY_ADD": "+", "BINARY_SUBTRACT": "-", "BINARY_MODULO": "%", "UNARY_NOT": "not", "TO_BOOL": "bool"}
_NEGATABLE = {"CONTAINS_OP": ("in", "not in"), "IS_OP": ("is", "is not")}
_ROTATED = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


@dataclass(frozen=True)
class Instruction:
    offset: int  # Of its first byte.
    line: int
    role: Role
    accesses: tuple[tuple[str, bool], ...]  # The variables that it names, in order, and whether it assigns each.
    variables: tuple[tuple[str, bool], ...]  # Also those of a comprehension that is inlined outside any function.
    mentions: tuple[str, ...]  # Its accesses, or the attribute or module that it names.
    constant: Any  # The one that it loads, which may be the code of a function or comprehension.
    growth: int  # Of the stack.
    jump_growth: int  # Of the stack, if it jumps.
    effect: Effect
    pops: int
    detail: Any  # Its constant, attribute or sign, how far down it collects, or the order in which it pushes.
    keywords: tuple[str, ...]  # Of a call's last arguments.
    falls_through: bool
    target: int | None  # The offset that it may jump to.
    handlers: tuple[int, ...]  # The offsets that an exception may go to.


def decode(code: CodeType) -> list[Instruction]:
    raw = [found for found in dis.get_instructions(code) if found.opname != "NOT_TAKEN"]  # A mark for profilers.
    lines = dict(dis.findlinestarts(code))
    guarded = list(_guarded_spans(code, raw))
    decoded, line, prefix, follows_keywords = [], code.co_firstlineno, None, False
    texts: Any = ()  # The constant that was named last. That of a call's keywords comes right before the call.
    for found in raw:
        line = lines.get(found.offset) or line
        offset = found.offset if prefix is None else prefix
        prefix = offset if found.opname == "EXTENDED_ARG" else None
        if prefix is not None:
            continue
        variables = tuple(_accesses(found, code))
        accesses = tuple(it for it in variables if not it[0].startswith(_HIDDEN))
        names_other = found.opcode in dis.hasname and not accesses
        constant = found.argval if found.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else None
        growth = _growth(found, jump=False)
        effect, pops, detail = _effect(found, growth, has_variables=bool(variables))
        role = Role.UPDATE if found.opname == "BINARY_OP" and "=" in found.argrepr else _ROLES.get(found.opname)
        has_keywords = role is Role.CALL and (found.opname.endswith("_KW") or follows_keywords)
        follows_keywords = found.opname == "KW_NAMES" or (follows_keywords and role is not Role.CALL)
        texts = code.co_consts[found.arg or 0] if found.opcode in dis.hasconst else texts
        instruction = Instruction(
            offset=offset,
            line=line,
            role=role or Role.OTHER,
            accesses=accesses,
            variables=variables,
            mentions=(found.argval,) if names_other else tuple(name for name, _ in accesses),
            constant=constant,
            growth=growth,
            jump_growth=_growth(found, jump=True),
            effect=effect,
            pops=pops,
            detail=detail,
            keywords=texts if has_keywords else SPREAD * (found.opname == "CALL_FUNCTION_EX"),
            falls_through=found.opname not in _GOTOS and found.opname not in _ENDS,
            target=found.argval if found.opcode in _JUMPS and not _begins_a_guard(found) else None,
            handlers=tuple(handler for start, end, handler in guarded if start <= found.offset < end),
        )
        decoded.append(instruction)
    return decoded


def _growth(found: dis.Instruction, *, jump: bool) -> int:
    if sys.version_info[:2] == (3, 11) and found.opname in ("PRECALL", "CALL"):  # `dis` counts the arguments early.
        return 0 if found.opname == "PRECALL" else -1 - found.argval
    return dis.stack_effect(found.opcode, found.arg, jump=jump)


def _effect(found: dis.Instruction, growth: int, *, has_variables: bool) -> tuple[Effect, int, Any]:
    """With the number of values that it pops, and its detail."""
    name, effect = found.opname, _effect_of(found.opname)
    if order := _order(found):
        return Effect.SHUFFLE, max(order) + 1, order
    if has_variables and not name.startswith("DELETE") and name != "LOAD_FAST_AND_CLEAR":
        return Effect.VARIABLE, 0, None
    if name == "BINARY_OP" and found.argrepr == "[]":
        return Effect.ITEM, 2, None
    if effect is Effect.INHERITED:
        return effect, 3, found.argval
    if name in (BOUNDS, SLICING):
        return effect, 1 - growth, name
    if name in _HAND_TO_THE_INTERPRETER or effect in (Effect.ATTRIBUTE, Effect.UNPACK, Effect.RETURN):
        return effect, 1, found.argval
    pushes = effect not in (Effect.NONE, Effect.COLLECT, Effect.EXTEND)
    return effect, max(0, pushes - growth), _sign(found) or found.argval


def _sign(found: dis.Instruction) -> str | None:
    """Of an operator, or of the test of a jump, such as `IF_FALSE`."""
    if test := _TEST.fullmatch(found.opname):
        return test[1]
    if found.opname in _NEGATABLE:
        return _NEGATABLE[found.opname][bool(found.arg)]
    return found.argrepr if found.opname == "BINARY_OP" else _SIGNS.get(found.opname)


@functools.cache
def _effect_of(name: str) -> Effect:
    return next((effect for effect, pattern in _EFFECTS.items() if re.fullmatch(pattern, name)), Effect.UNKNOWN)


def _order(found: dis.Instruction) -> tuple[int, ...]:
    """In which an instruction that copies or swaps pushes the values that it pops, counted from the lowest."""
    name, count = found.opname, _ROTATED.get(found.opname, found.arg or 0)
    if name.startswith("ROT_"):
        return count - 1, *range(count - 1)
    if name == "SWAP":
        return count - 1, *range(1, count - 1), 0
    if name == "COPY":
        return *range(count), 0
    return {"DUP_TOP": (0, 0), "DUP_TOP_TWO": (0, 1, 0, 1)}.get(name, ())


def _guarded_spans(code: CodeType, raw: list[dis.Instruction]) -> Iterator[tuple[int, int, int]]:
    if sys.version_info >= (3, 11):
        yield from ((e.start, e.end, e.target) for e in dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]
    else:
        yield from ((i.offset, i.argval, i.argval) for i in raw if _begins_a_guard(i))


def _begins_a_guard(found: dis.Instruction) -> bool:
    """Before 3.11 a `try` or a `with` names its handler as if it jumped there."""
    return found.opname.startswith("SETUP_") and found.opcode in _JUMPS


def _accesses(found: dis.Instruction, code: CodeType) -> Iterator[tuple[str, bool]]:
    """`del` counts as reading, since it needs the variable to be there."""
    names = found.argval if isinstance(found.argval, tuple) else (found.argval,)
    for (verb, space), name in zip(_ACCESS.findall(found.opname), names, strict=False):
        belongs_to_comprehension = space == "FAST" and not is_function(code)
        yield _HIDDEN * belongs_to_comprehension + name, verb == "STORE"


def is_function(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def nested_codes(code: CodeType) -> list[CodeType]:
    """This code and all inside it."""
    codes = [code]
    for outer in codes:
        codes += (constant for constant in outer.co_consts if isinstance(constant, CodeType))
    return codes


def assigns_globals(code: CodeType) -> bool:
    """Far quicker than `decode`, for the thousands of functions in a large project."""
    return any(dis.opmap["STORE_GLOBAL"] in inner.co_code[::2] for inner in nested_codes(code))


def assigns_closure(code: CodeType) -> bool:
    """Whether it may assign a variable of the function that has made it."""
    return bool(code.co_freevars) and not code.co_cellvars and dis.opmap["STORE_DEREF"] in code.co_code[::2]


def assigned_attributes(code: CodeType) -> set[str]:
    """On whatever object. As quick as `assigns_globals`."""
    operations, arguments = code.co_code[::2], code.co_code[1::2]
    places = (found.start() for found in _STORE_ATTRIBUTE.finditer(operations))
    highs = ((at, arguments[at - 1] if operations[at - 1] == dis.EXTENDED_ARG else 0) for at in places)
    return {code.co_names[high << 8 | arguments[at]] for at, high in highs}


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def caller(depth: int = 1) -> FrameType:
    """By default the frame that has called the function which calls this."""
    return sys._getframe(depth + 1)  # noqa: SLF001


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def frame_of_thread(identity: int) -> FrameType | None:
    """The innermost. None if that is this thread, or has ended."""
    return None if identity == threading.get_ident() else sys._current_frames().get(identity)  # noqa: SLF001


def raise_in(frame: FrameType, error: BaseException) -> None:
    """Raise at the frame's next instruction. What a finalizer raises itself is only printed."""

    def trace(*event: object) -> None:
        raise error

    frame.f_trace, frame.f_trace_opcodes = trace, True
    sys.settrace(lambda *event: None)  # Python takes it away again when `trace` raises.


def get_locals(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables, or the very namespace of other code."""
    code, found = frame.f_code, frame.f_locals
    if not is_function(code):
        is_comprehensions = found is not frame.f_globals and any(name in found for name in code.co_varnames)
        return frame.f_globals if is_comprehensions else found
    copy = dict(found)
    del found
    _release(frame)
    return copy


def names_in(frame: FrameType) -> ChainMap[str, Any]:
    """What each name stands for there."""
    return ChainMap(get_locals(frame), frame.f_globals, vars(builtins))


def set_locals(frame: FrameType, values: Mapping[str, Any]) -> None:
    found = frame.f_locals
    for name, value in values.items():
        found[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    del found
    _release(frame)


def _release(frame: FrameType) -> None:
    """Before 3.13 the frame keeps a dict of its variables, and with it tensors that the function has let go of."""
    if sys.version_info >= (3, 13):
        return
    code, found = frame.f_code, frame.f_locals
    is_kept_by_the_function = sys.getrefcount(found) > 3  # Beside the frame's, this function's and the argument.
    if not is_kept_by_the_function:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            found.pop(name, None)


def parts_of(iterator: Any) -> tuple[Any, ...]:
    """The arguments that would make one of Python's own iterators again, and then any further state."""
    return iterator.__reduce__()[1:]


def set_count(counter: enumerate[Any], count: int) -> None:
    """Python has no way to move an `enumerate` without moving the iterator inside it."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value != parts_of(counter)[0][1]:
        raise RuntimeError("This Python keeps enumerate's count elsewhere. Write loop(enumerate(...)) instead.")
    field.value = count


def replace_item(row: tuple[Any, ...], index: int, item: object) -> None:
    """For the row that a `zip` is still filling, and has shown to nobody."""
    field = ctypes.c_void_p.from_address(id(row) + tuple.__basicsize__ + index * tuple.__itemsize__)
    old = row[index]
    if field.value != id(old):
        raise RuntimeError("This Python keeps a tuple's items elsewhere. Write loop(zip(...)) instead.")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    field.value = id(item)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
