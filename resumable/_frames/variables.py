"""The variables of some frames and of the user's modules, under names that are the same in any process.

Those of the first frame and of its module go by their own names, a deeper function's by `train:total`, and another
module's by `utils.counter`.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from .._code.flow import Flow, flow_of, place_of
from .._code.functions import codes_of
from .._code.interpreter import (
    Effect,
    assigns_globals,
    caller,
    get_locals,
    is_function,
    nested_codes,
    set_locals,
    stack,
)
from .._code.stack import stacks_of
from .._compat.loaders import is_used_up
from .._graph.classes import is_users
from .._graph.forms import ITERATOR, form_of

Namespace = dict[str, Any]

UNBOUND = object()
_READS_ANY_VARIABLE = frozenset({"locals", "globals", "eval", "exec"})
_SMALL = 4096  # In elements.
_assigning: dict[object, list[CodeType]] = {}


@dataclass(frozen=True)
class Variable:
    name: str
    bare: str  # As the source spells it.
    value: Any
    is_live: bool  # Whether the program may still read it.
    owner: FrameType | Namespace
    flows: Sequence[Flow]  # The code that may assign it, as far as that is at hand.
    is_for_later_cells: bool = False  # Whether it is live only because a notebook's next cell could read anything.

    @property
    def is_bound(self) -> bool:
        return self.value is not UNBOUND

    @property
    def file(self) -> str:
        flow = next((flow for flow in self.flows if self.bare in flow.assignments), None)
        if flow is not None:
            return flow.code.co_filename
        return self.owner.f_code.co_filename if isinstance(self.owner, FrameType) else self.owner.get("__file__", "")

    @property
    def lines(self) -> list[int]:
        """Those that assign it."""
        shares_name = (f.outer_assignments if _is_foreign(f, self.owner) else f.assignments for f in self.flows)
        return sorted({line for assignments in shares_name for line in assignments.get(self.bare, ())})

    def takes(self, value: Any) -> bool:
        """Whether `set` would assign this."""
        return True

    def set(self, value: Any) -> None:
        if isinstance(self.owner, FrameType):
            set_locals(self.owner, {self.bare: value})
        else:
            self.owner[self.bare] = value


def _is_foreign(flow: Flow, owner: FrameType | Namespace) -> bool:
    return is_function(flow.code) and not isinstance(owner, FrameType)


def users_frames(frame: FrameType | None = None) -> list[FrameType]:
    """Those on the stack that run the user's own code, outermost first."""
    return [found for found in stack(frame or caller()) if is_users(found.f_code)][::-1]


def live_values(frames: Sequence[FrameType], namespaces: Sequence[Namespace] | None = None) -> dict[str, Any]:
    return {name: v.value for name, v in variables(frames, namespaces).items() if v.is_live and v.is_bound}


def variables(frames: Sequence[FrameType], namespaces: Sequence[Namespace] | None = None) -> dict[str, Variable]:
    """Of these frames, outermost first, and of `namespaces`, by default those of the user's modules that they use."""
    if not frames:
        return {}
    first, *deeper = frames
    running = [frame for frame in stack(first) if not is_function(frame.f_code)]
    found = {variable.name: variable for variable in locals_of(first, "")}
    for variable in _globals_of(first.f_globals, running, "", taken=found):
        found[variable.name] = variable
    for frame, prefix in zip(deeper, prefixes(deeper), strict=True):
        found |= {variable.name: variable for variable in locals_of(frame, prefix)}
    for namespace in users_namespaces(frames) if namespaces is None else namespaces:
        if namespace is not first.f_globals:
            prefix = f"{namespace.get('__name__')}."
            found |= {variable.name: variable for variable in _globals_of(namespace, running, prefix, taken=())}
    return found


def prefixes(frames: Iterable[FrameType]) -> Iterator[str]:
    met = Counter[str]()
    for name in (frame.f_code.co_name for frame in frames):
        met[name] += 1
        yield f"{name}:" if met[name] == 1 else f"{name}#{met[name]}:"


def locals_of(frame: FrameType, prefix: str) -> Iterator[Variable]:
    flow, values = flow_of(frame.f_code), get_locals(frame)
    if values is frame.f_globals:
        return
    read_later = flow.live_at(place_of(frame))
    live = read_later | flow.read_by_functions | set(frame.f_code.co_freevars)
    owner = frame if is_function(frame.f_code) else values
    for name in filter(_is_variable, flow.local_names or dict.fromkeys([*values, *flow.assignments])):
        if owner is values or name in flow.local_names:
            value = values.get(name, UNBOUND)
            is_live = name in live or _is_read_by_name(name, value, read_later, frame.f_globals, [flow])
            yield Variable(prefix + name, name, value, is_live, owner, [flow])


def _globals_of(
    namespace: Namespace, running: Sequence[FrameType], prefix: str, taken: Iterable[str]
) -> Iterator[Variable]:
    """While a module's own code is running, that shows what is read. Any of an imported module's may be."""
    taken, hidden = set(taken), _of_the_shell(namespace)
    frames = [frame for frame in running if frame.f_globals is namespace]
    flows = [flow_of(frame.f_code) for frame in frames]
    codes = codes_of(namespace) if frames else _assigning_codes(namespace)
    functions = list(map(flow_of, codes))
    live = set[str]().union(
        *(flow.live_at(place_of(frame)) | flow.read_by_functions for frame, flow in zip(frames, flows, strict=True)),
        *(flow.outer_reads for flow in functions),
    )
    is_cell = any(flow.code.co_filename != namespace.get("__file__") for flow in flows)
    assigned = [name for flow in flows for name in flow.assignments]
    assigned += [name for flow in functions for name in flow.outer_assignments]
    bound = {name for flow in flows for name in flow.assignments.keys() - flow.only_imported}
    bound.update(name for flow in functions for name in flow.outer_assignments.keys() - flow.only_imported)
    for name in filter(_is_variable, dict.fromkeys([*namespace, *assigned])):
        value = namespace.get(name, UNBOUND)
        if (_is_imported(value) and name not in bound) or (name in hidden and hidden[name] is value):
            continue
        is_live = not frames or name in live or _is_read_by_name(name, value, live, namespace, flows + functions)
        for_later = is_cell and not is_live and name in assigned and _is_small(value)
        full = f"{namespace.get('__name__')}.{name}" if name in taken else prefix + name
        yield Variable(full, name, value, is_live or for_later, namespace, flows + functions, for_later)


def _is_variable(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not (name.startswith("__") and name.endswith("__"))


def _is_small(value: Any) -> bool:
    elements = value.numel() if _is(value, Tensor) else value.size if _is(value, np.ndarray) else 0
    return elements <= _SMALL


def _is(value: object, cls: type) -> bool:
    """Unlike `isinstance`, it asks nothing of the value, which may be a lazy proxy."""
    return issubclass(type(value), cls)


def _is_imported(value: Any) -> bool:
    if _is(value, FunctionType):
        return not is_users(value.__code__) and "<locals>" not in value.__qualname__ and not _wrapped(value)
    return _is(value, ModuleType) or (_is(value, type) and not is_users(value))


def _wrapped(function: FunctionType) -> bool:
    """Whether a library's decorator has put this around a function of the user's."""
    inner = vars(function).get("__wrapped__")
    return isinstance(inner, FunctionType) and (is_users(inner.__code__) or _wrapped(inner))


def _of_the_shell(namespace: Namespace) -> Namespace:
    """What IPython keeps among the user's variables, such as the cells' outputs."""
    shell = getattr(namespace.get("get_ipython"), "__self__", None)
    return getattr(shell, "user_ns_hidden", {})


def _is_read_by_name(name: str, value: object, reads: Container[str], namespace: Namespace, flows: list[Flow]) -> bool:
    """Scripts mostly use `locals()` and its like to log and to configure. So an iterator has to be taken out."""
    readers = {reader for reader in _READS_ANY_VARIABLE if reader in reads and reader not in namespace}
    if not readers or form_of(value) is not ITERATOR:
        return bool(readers)
    if "next" in reads or "eval" in readers:
        return True
    return not is_used_up(value) and any(_looks_up(flow, name, readers) for flow in flows)


def _looks_up(flow: Flow, name: str, readers: Container[str]) -> bool:
    """As `locals()[key]` does, with a key that is computed or is this name."""
    lookups = (stacks_of(flow).operands(at) for at, it in enumerate(flow.instructions) if it.effect is Effect.ITEM)
    for table, key in (operands for operands in lookups if len(operands) == 2):
        is_of_variables = table.effect is Effect.CALL and any(str(it) in readers for it in table.operands[:1])
        if is_of_variables and (key.effect is not Effect.CONSTANT or key.detail == name):
            return True
    return False


def assigning_flows(namespace: Namespace, frames: Sequence[FrameType]) -> list[Flow]:
    """The code that may assign a global: the module's own if it is among these frames, and its functions."""
    own = (frame.f_code for frame in frames if frame.f_globals is namespace and not is_function(frame.f_code))
    return list(map(flow_of, [*own, *_assigning_codes(namespace)]))


def _assigning_codes(namespace: Namespace) -> list[CodeType]:
    """Those of an imported module that assign its globals. They are looked for again only once it has grown."""
    key = id(namespace), namespace.get("__name__"), len(namespace)
    if key not in _assigning:
        _assigning[key] = list(filter(assigns_globals, codes_of(namespace)))
    return _assigning[key]


def users_namespaces(frames: Sequence[FrameType], objects: Iterable[object] = ()) -> list[Namespace]:
    """The globals of the user's modules that these frames or objects use, directly or through one another."""
    found: dict[int, Namespace] = {}
    pending: list[Any] = [*objects, *(value for frame in frames for value in get_locals(frame).values())]

    def add(namespace: Namespace) -> None:
        if id(namespace) not in found:
            found[id(namespace)] = namespace
            pending.extend(namespace.values())
            add_imports(codes_of(namespace))

    def add_imports(codes: Iterable[CodeType]) -> None:
        """A function may import a module that its file does not."""
        names = {name for code in codes for inner in nested_codes(code) for name in inner.co_names}
        pending.extend(sys.modules[name] for name in sorted(names & sys.modules.keys()))

    for frame in frames:
        if is_users(frame.f_code):
            add(frame.f_globals)
    seen = set()
    for value in pending:
        if id(value) in seen:
            continue
        if _is(value, ModuleType):
            seen.add(id(value))
            if is_users(value):
                add(vars(value))
        elif _is(value, FunctionType):
            pending.append(sys.modules.get(value.__module__))
        elif id(cls := value if _is(value, type) else type(value)) not in seen:
            seen.add(id(cls))
            pending.extend(sys.modules.get(base.__module__) for base in cls.__mro__)
    return list(found.values())
