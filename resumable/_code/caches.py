"""Telling a global that holds state from one that comes back by itself: a cache, or a note of what is set up.

A table is a cache if it is only filled where a key is missing, from that key and from what training leaves alone, and
if its items then stay as they are.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from types import CodeType

from .._generators import draws_unseeded
from .aliases import edits_of
from .flow import Flow, flow_of
from .functions import BUILDING
from .interpreter import Effect, Role, is_generator, nested_codes
from .stack import Expression, stacks_of
from .writes import COLLECTS, Write, is_part_of, reads, works_in_place, writes_to

_ASKS = ("get", "setdefault")
_SETTING = ("set", "use", "enable", "disable", "configure", "bind")
_OF_ITS_FORM = ("shape", "size", "ndim", "dim", "dtype", "device")
# Where torch and the trainers keep what changes at each step.
_OF_TRAINING = {
    *("weight", "bias", "grad", "parameters", "named_parameters", "state_dict", "running_mean", "running_var"),
    *("param_groups", "get_last_lr", "last_epoch", "step", "epoch", "global_step", "current_epoch"),
}
_SNAPSHOTS = ("clone", "detach", "deepcopy")  # One takes them of what is going to change.
RANDOM_LAYER = re.compile(r"Linear|Conv(Transpose)?\dd|Embedding|LSTM|GRU|MultiheadAttention|Transformer\w*Layer")
_TAKES_A_FORM = re.compile(r"to|type_as|\w+_like")  # Of their arguments, as `new_ones` does of its tensor.
_OF_LOGS = {"warn", "warned", "warning", "warnings", "logged", "printed", "shown", "tqdm", "verbose", "verbosity"}
_IS_SET_UP = {"inited", "initialized", "initialised"}
_OF_SETTING_UP = {*_IS_SET_UP, "init", "ready", "loaded", "progress"}
_OF_CACHES = {"cache", "cached", "caches", "memo", "memoized"}


class Writers:
    """Those among some code that assign a global or an attribute of this name, or put something into it."""

    def __init__(self, name: str, codes: Iterable[CodeType], changing: Collection[str] = ()) -> None:
        """`changing` has the names of the variables and attributes that training is known to change."""
        self._name, self._unread, self._changing = name, codes, changing

    @cached_property
    def _codes(self) -> list[CodeType]:
        return list(self._unread)

    @cached_property
    def _flows(self) -> list[Flow]:
        flows = (flow_of(it) for code in self._codes for it in nested_codes(code) if self._name in it.co_names)
        return [flow for flow in flows if writes_to(flow, self._name)]

    @cached_property
    def fill_a_cache(self) -> bool:
        """Whether each only makes what is missing, of nothing but its key."""
        return self.fill_what_is_missing and not self.keep_state

    @cached_property
    def keep_state(self) -> bool:
        """Although they only fill what is missing."""
        return self._keep_a_moment or self._edit_an_item

    @cached_property
    def _edit_an_item(self) -> bool:
        """Whether any code changes one in place, which it has from the table or from a function that hands it out."""
        edits = edits_of(self._codes, tables=[self._name])
        return any(all(at > write.place for write in writes_to(flow, self._name)) for flow, at in edits)

    @cached_property
    def fill_what_is_missing(self) -> bool:
        return bool(self._flows) and all(_makes_what_is_missing(flow, self._name) for flow in self._flows)

    @cached_property
    def _keep_a_moment(self) -> bool:
        """Whether one keeps what a later call would not give again, such as the first loss or the first weights."""
        for flow in self._flows:
            code = flow.code
            arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self", "cls"}
            for sources in (_beyond_its_key(flow, write) for write in writes_to(flow, self._name)):
                variables = {it.detail for it in sources if it.effect is Effect.VARIABLE}
                if variables & arguments or self._may_change(flow, sources):
                    return True
        return False

    def _may_change(self, flow: Flow, sources: list[Expression]) -> bool:
        """Whether these read what training changes, themselves or through the functions of the same file."""
        near = [code for code in self._codes if code.co_filename == flow.code.co_filename]
        functions = {code.co_name: code for code in near}
        called = [it.operands[0] for it in sources if it.effect is Effect.CALL and it.operands]
        names = [it.detail for it in sources if it.effect is Effect.ATTRIBUTE]
        names += (it.detail for it in sources if it.effect is Effect.VARIABLE and it.detail not in flow.local_names)
        methods = set(functions)
        for name in names:
            for inner in map(flow_of, nested_codes(functions.pop(name)) if name in functions else ()):
                names += inner.code.co_names
                calls = (at for at, it in enumerate(inner.instructions) if it.role is Role.CALL)
                called += (callee for at in calls for callee in stacks_of(inner).operands(at)[:1])
        # A layer or a transform that it holds may train or draw.
        if any(re.fullmatch(r"self(\.\w+)?", str(it)) and it.detail not in methods for it in called):
            return True
        if any(map(RANDOM_LAYER.fullmatch, names)) and "load_state_dict" not in [*names, *flow.code.co_names]:
            return True
        running = [code for code in near if code.co_name not in BUILDING]
        return draws_unseeded(names) or any(
            name in (*_OF_TRAINING, *_SNAPSHOTS) or name in self._changing or Writers(name, running).change_it
            for name in set(names) - {self._name}
        )

    @cached_property
    def change_it(self) -> bool:
        return bool(self._flows) and not self.fill_what_is_missing

    @cached_property
    def ask_first(self) -> bool:
        """Whether any tests it, as code does that is to run once."""
        return any(_asks(flow, self._name) for flow in self._flows)

    @cached_property
    def note_an_event(self) -> bool:
        """Whether they only assign constants, and none is called like a setter."""
        values = (value for flow in self._flows for write in writes_to(flow, self._name) for value in write.values)
        return bool(self._flows) and not self._has_a_setter and all(it.effect is Effect.CONSTANT for it in values)

    @cached_property
    def _has_a_setter(self) -> bool:
        return any(is_a_setters_name(flow.code.co_name) for flow in self._flows if not is_generator(flow.code))

    @cached_property
    def set_it_for_a_while(self) -> bool:
        """As a context manager does, which the code enters again."""
        sets_it_back = (is_generator(it.code) and len(writes_to(it, self._name)) > 1 for it in self._flows)
        has_a_manager = any(sets_it_back) or any(it.code.co_name == "__exit__" for it in self._flows)
        return has_a_manager and not self._has_a_setter

    def do_bookkeeping(self, value: object) -> bool:
        """By its name, unless that is a number of training's or the code shows that it is no cache."""
        words = set(re.findall("[a-z]+", self._name.lower()))
        if type(value) is float:
            return False
        if words & _OF_LOGS or (words & _OF_SETTING_UP and (type(value) is not int or words & _IS_SET_UP)):
            return True
        return bool(words & _OF_CACHES) and (self.fill_what_is_missing or not self._flows)


def is_a_setters_name(name: str) -> bool:
    return name.lstrip("_").partition("_")[0] in _SETTING


def _makes_what_is_missing(flow: Flow, name: str) -> bool:
    """It asks first, and neither draws nor builds on what is there, as a count or a running mean does."""
    always, names = flow.unconditional(range(len(flow.instructions))), flow.code.co_names
    for write in writes_to(flow, name):
        collects = write.method in COLLECTS or works_in_place(write.method)
        is_blind = write.place in always and write.method != "setdefault" and "KeyError" not in names
        if collects or is_blind or any(reads(it, name) for it in write.values):
            return False
    return _asks(flow, name) and not draws_unseeded(names)


def _beyond_its_key(flow: Flow, write: Write) -> list[Expression]:
    """What the value is made of, also by way of local variables. A shape, a type and a device are taken to stay."""
    assigned = [pair for some in stacks_of(flow).assigned.values() for pair in some.items()]

    def sources(expressions: Iterable[Expression], settled: set[str]) -> list[Expression]:
        found, seen, pending = list[Expression](), set(settled), list(expressions)
        for it in pending:
            if str(it) in seen or (it.effect is Effect.ATTRIBUTE and it.detail in _OF_ITS_FORM):
                continue
            found.append(it)
            pending += _with_values(it)
            if it.effect is Effect.VARIABLE:
                seen.add(it.detail)
                pending += (value for name, value in assigned if name == it.detail)
        return found

    keys = (str(it) for it in sources(write.keys, set()) if it.effect in (Effect.VARIABLE, Effect.ATTRIBUTE))
    return sources(write.values, settled={key for key in keys if not key.startswith("...")})


def _with_values(expression: Expression) -> list[Expression]:
    """Its operands, without those of which only the form counts."""
    operands = expression.operands
    is_a_method = expression.effect is Effect.CALL and bool(operands) and operands[0].effect is Effect.ATTRIBUTE
    if is_a_method and operands[0].detail.startswith("new_"):
        return operands[1:]
    return [operands[0], *operands[2:]] if is_a_method and _TAKES_A_FORM.fullmatch(operands[0].detail) else operands


def _asks(flow: Flow, name: str) -> bool:
    for at, instruction in enumerate(flow.instructions):
        operands, sign = stacks_of(flow).operands(at), str(instruction.detail)
        if instruction.role is Role.CALL and operands and str(operands[0]) in ("hasattr", "getattr"):
            asked = operands[1:2]
        elif instruction.effect is Effect.ATTRIBUTE:
            asked = operands * (sign in _ASKS)
        else:
            asked = operands * (sign in ("in", "not in", "is", "is not", "not", "bool") or sign.startswith("IF_"))
        if any(is_part_of(it, name) for it in asked):
            return True
    return "KeyError" in flow.code.co_names
