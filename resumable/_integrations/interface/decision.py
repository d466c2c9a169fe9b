"""What an owner's decision to stop the training reads, as the source of its methods and its helpers' methods shows."""

from __future__ import annotations

import ast
import builtins
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from itertools import chain, islice
from operator import attrgetter
from pathlib import PurePath
from threading import Event
from types import ModuleType
from typing import Any, Literal

from .statements import CALLED, ENVIRON, STOP, Method, Statement, methods_of
from .values import Path, amount_of, is_a_flag, is_helper, is_named_as_a_request, is_number, mentions_a_stop

PROGRESS = ("global_step", "current_epoch", "epoch", "num_input_tokens_seen")  # The trainers' own counts.
_COLLECTED = ("metrics", "logs", "outputs", "log_history")
_MEASURES = "metric|loss|score|acc|accuracy|best|patience|parameters|optimizers?|lr"
_RESULT = re.compile(rf"(^|_)({'|'.join(_COLLECTED)}|{_MEASURES})$")
_MOST_PARTS = 16
_MATHEMATICS = ("math", "numpy", "random", "torch")
_NEUTRAL_ARGUMENTS = ("args", "control", "batch", "inputs")  # Of a hook: settings, what is due, and what is counted.
_NEUTRAL_ATTRIBUTES = {"sanity_checking", "is_global_zero", "is_world_process_zero", "is_local_process_zero"}
_NEUTRAL_ATTRIBUTES |= {"world_size", "num_devices", "accumulate_grad_batches", "log_every_n_steps"}

# What a decision may read beside its own counts: the run's progress, the world outside the run, or anything at all.
Source = Literal["progress", "world", "unknown"]


class Decision:
    """That of the owner with this name. `step` is the trainer's `global_step`, where that matters."""

    def __init__(self, name: str, owners: Mapping[str, Any], step: int | None = None) -> None:
        self.name, self._owners, owner = name, owners, owners[name]
        holders: dict[Path, Any] = {(name,): owner}
        holders |= {(name, key): value for key, value in vars(owner).items() if is_helper(value)}
        self._methods = [method for path, holder in holders.items() for method in methods_of(holder, path)]
        self._others: dict[str, Decision] = {}
        callees: dict[Path, list[Method]] = {}
        for method in self._methods:
            callees.setdefault(method.path, []).append(method)
            method.callees = callees
        given: dict[str, Any] = dict.fromkeys(("pl_module", "module"), owners.get("model"))  # To Lightning's hooks.
        given["trainer"] = {"lightning_module": owners.get("model"), "datamodule": owners.get("datamodule")}
        given["args"] = getattr(owners.get("trainer"), "args", None)  # To the Trainer's.
        given["state"] = {"global_step": step}
        given["trainer"] |= given["state"]
        self._roots = {name: owner, ENVIRON: dict(os.environ)}
        self._roots |= {method.scope: given | method.outer for method in self._methods}
        self._all = [statement for method in self._methods for statement in method.statements]
        self._all += [argument for it in self._all for argument in it.method.arguments_in(it)]
        self._all = [it._replace(reads=self.with_parts(it.reads)) for it in self._all]
        self.reads = self._behind(STOP, attrgetter("reads"))
        self._leading = [it for it in self._all if it.sets & self.reads]  # To the stop.

    def setters(self, path: Path) -> list[Statement]:
        return [it for it in self._all if path in it.sets]

    def is_handed_out(self, method: Method) -> bool:
        """Whether it is no hook, and none of this code calls it. A timer or a thread then does."""
        is_called = any((*method.path, CALLED) in it.sets for it in self._all)
        is_a_hook = bool(method.parameters) or (len(method.path) == 2 and method.path[-1].startswith("on_"))
        return not is_called and not is_a_hook

    def is_computed(self, path: Path) -> bool:
        """Whether it is a local variable, or the result of a method or a function."""
        is_a_variable = len(path) == 2 and path[0] != self.name
        return any(is_a_variable or path == it.method.path for it in self.setters(path))

    def _behind(self, value: Path, inputs: Callable[[Statement], set[Path]]) -> set[Path]:
        """All that it is computed from, or set under."""
        found = {value}
        while more := {path for it in self._all if it.sets & found for path in inputs(it)} - found:
            found |= more
        return found

    def value_of(self, path: Path) -> Any:
        """None if there is none, as for a local variable. No property is run."""
        return reduce(_part, path[1:], self._roots.get(path[0]))

    def routes(self, path: Path) -> Iterator[Path]:
        """From any owner to the same attribute, as when the trainer counts for a callback."""
        holder = self.value_of(path[:-1]) if len(path) > 1 else None
        for name, owner in self._owners.items() if holder is not None else ():
            if owner is holder:
                yield name, path[-1]
            yield from ((name, key, path[-1]) for key, value in vars(owner).items() if value is holder)

    def elsewhere(self, path: Path) -> Iterator[tuple[Decision, Path]]:
        """The decisions of the other owners that reach this attribute, each with its own name for it."""
        return ((self._of(route[0]), route) for route in self.routes(path) if route[0] != self.name)

    def _of(self, name: str) -> Decision:
        if name not in self._others:
            self._others[name] = Decision(name, self._owners)
        return self._others[name]

    def is_none(self, path: Path) -> bool:
        """Whether it is an attribute of the owner's that is there, and is None."""
        return path[0] == self.name and inspect.getattr_static(self.value_of(path[:-1]), path[-1], path) is None

    def limit_at(self, path: Path) -> float | None:
        """It may be a text, as the environment's variables are."""
        value: Any = None if path[-1] in PROGRESS else self.value_of(path)
        return float(value) if is_number(value) else _as_number(value)

    def follows_results(self, value: Path) -> bool:
        """As early stopping and its patience do. Another owner may compute a part of it."""
        own = self.steered_by(value)
        theirs = (it for path in own for other, route in self.elsewhere(path) for it in other.steered_by(route))
        return any(_RESULT.search(part) for path in chain(own, theirs) for part in path[1:])

    def steered_by(self, value: Path) -> set[Path]:
        return self._behind(value, self.steering)

    def steering(self, statement: Statement) -> set[Path]:
        """What it reads, apart from the checks that nearly every step passes."""
        pending, kept = list(statement.conditions), [statement.value]
        for test, holds in pending:
            match test:
                case ast.UnaryOp(ast.Not(), operand):
                    pending.append((operand, not holds))
                case ast.BoolOp(_, operands):
                    pending += ((it, holds) for it in operands)
                case _ if not self.is_routine(test, holds, statement.method):
                    kept.append(test)
        return statement.method.reads(kept) | {path for path in statement.reads if path[-1] == CALLED}

    def is_routine(self, test: ast.AST, holds: bool, method: Method) -> bool:
        """Whether it only finds that a result is there, that it is finite, or that no stop has been asked for yet."""
        match test:
            case ast.Compare(operand, [ast.Is() | ast.IsNot() as kind], [ast.Constant(None)]):
                is_there = isinstance(kind, ast.IsNot) == holds
                return is_there != self.is_a_request(method.path_of(operand))
            case ast.Compare(ast.Constant(str()), [ast.In() | ast.NotIn() as kind]):
                return isinstance(kind, ast.In) == holds
            case ast.Call(function) if check := re.search(r"is(nan|inf|finite)", ast.unparse(function)):
                return (check[1] == "finite") == holds
        path = method.path_of(test)
        return bool(path) and (path[-1] in _COLLECTED if holds else self.is_a_request(path))

    def is_a_request(self, path: Path) -> bool:
        """Whether it is an owner's attribute that alone brings the stop about, or is named so."""
        is_an_attribute = (path[:1] == (self.name,) or any(self.routes(path))) and not self.is_computed(path)
        return is_an_attribute and (path in self._enough or is_named_as_a_request(path))

    def is_only_about_the_stop(self, flag: Path) -> bool:
        """By its name, or because the stop reads it or sets it and no other work depends on it."""
        if is_named_as_a_request(flag):
            return True
        if flag[0] != self.name:
            return self._of(flag[0]).is_only_reader(flag)
        raising = [it for it in self.setters(flag) if not isinstance(it.value, ast.Constant) or it.value.value]
        records_the_stop = bool(raising) and all(map(self._goes_with_the_stop, raising))
        return (flag in self.reads or records_the_stop) and self.is_only_reader(flag)

    def set_for_the_stop(self) -> list[Path]:
        """Other objects' attributes that get a constant where the stop is asked for, and nowhere else in this code."""
        constants = (it for it in self._all if it.conditions and isinstance(it.value, ast.Constant))
        others = {path for it in constants for path in it.sets if len(path) > 2 and path[-1] != CALLED}
        alike = {path: [it for it in self._all if any(at[-1:] == path[-1:] for at in it.sets)] for path in others}
        return sorted(path for path, setters in alike.items() if all(map(self._goes_with_the_stop, setters)))

    def with_parts(self, paths: set[Path]) -> set[Path]:
        """Also the items of the small dicts among them, and the attributes that the functions there name."""
        found = set(paths)
        for path in (path for path in paths if len(path) == 2 and path[0] == self.name):
            held = self.value_of(path)
            is_read_by_key = any(other[:-1] == path for other in paths)
            if isinstance(held, dict) and not is_read_by_key:
                found.update((*path, key) for key in islice(held, _MOST_PARTS) if type(key) is str)
            for function in islice(held, _MOST_PARTS) if type(held) in (list, tuple) else [held]:
                if inspect.isfunction(function) and function.__closure__ and not self.is_computed(path):
                    found.update((self.name, name) for name in function.__code__.co_names)
        return found

    def may_judge_in(self, hook: str) -> bool:
        """Of a hook that follows an evaluation: whether it may see results, or counts there, as patience is."""
        own = (path for it in self._leading if it.method.path == (self.name, hook) for path in it.sets if path)
        return "unknown" in self.sources or any(path[0] == self.name and is_number(self.value_of(path)) for path in own)

    @cached_property
    def sources(self) -> set[Source]:
        if not self._leading:  # The stop is made where the source does not show it.
            return {"unknown"}
        return {source for path in self._inputs(self.reads) if (source := self._source_of(path))}

    def sources_of(self, statement: Statement) -> set[Source]:
        """Of what it reads, apart from settings and mathematics."""
        reads = {it for path in statement.reads - statement.sets for it in self._behind(path, attrgetter("reads"))}
        inputs = (path for path in self._inputs(reads) if not self._is_inert(path))
        return {source for path in inputs if (source := self._source_of(path))}

    def _is_inert(self, path: Path) -> bool:
        if path[0] == ENVIRON or not {"environ", "getenv"}.isdisjoint(path):
            return not mentions_a_stop(path[-1])
        first = self.value_of(path[:2])
        computes = isinstance(first, ModuleType) and first.__name__.partition(".")[0] in _MATHEMATICS
        return computes or is_a_flag(self.value_of(path))

    def _inputs(self, reads: set[Path]) -> Iterator[Path]:
        """Those among them that this code does not compute."""
        followed = {path for it in self._all for path in it.sets if it.sets & reads} | {it.path for it in self._methods}
        ends = reads - {path[:length] for path in reads for length in range(len(path))}
        return (path for path in ends if followed.isdisjoint(path[: length + 1] for length in range(len(path))))

    def _source_of(self, path: Path) -> Source | None:
        """None for a setting or a count."""
        if path[-1] in PROGRESS:
            return "progress"
        is_own, value = path[0] == self.name, self.value_of(path)
        if path[-1] in _NEUTRAL_ATTRIBUTES:
            return None
        if path[0] == ENVIRON:
            return "world"
        if not is_own and (path[1] in _NEUTRAL_ARGUMENTS or hasattr(builtins, path[1])):
            return None
        holders = [self.value_of(path[:length]) for length in range(2, len(path) + 1)]
        if any(it is owner for it in holders for owner in self._owners.values()):  # Any code may have set that.
            return "unknown"
        if is_a_flag(value) or any(map(_shows_the_world, holders)):
            return "world"
        is_count = amount_of(value) is not None and (len(path) == 2 or type(value) is int)  # Not another's last loss.
        return None if is_count else "unknown"

    def has_raised(self, limits: Iterable[tuple[Path, float]]) -> bool:
        """Whether the code has raised one of a budget's limits since they were saved, or has turned it off."""
        pairs = ((self.limit_at(path), saved) for path, saved in limits)
        return any(now != saved and not (now is not None and 0 < now < saved) for now, saved in pairs)

    def marks(self) -> set[Path]:
        """What is computed from the trainer's progress, as the step at which a job began is."""
        return self._derived({path for path in self.reads if path[-1] in PROGRESS}, self._leading)

    def computed_from(self, path: Path) -> set[Path]:
        return self._derived({path}, self._leading) - {path}

    def is_only_reader(self, path: Path) -> bool:
        """Whether this value, and those that are computed from it, decide nothing but the stop."""
        idle = list(filter(self._is_idle, self._all))
        derived = self._derived({path}, [it for it in idle if not self._makes_a_request(it)], or_under=True)
        places = {place for it in idle for place in ast.walk(it.value)}
        if any(used in derived and at not in places for method in self._methods for used, at in method.loads()):
            return False
        calls = {(*method.path, CALLED) for method in self._methods if not all(map(self._is_idle, method.statements))}
        work = (it for it in self._all if it.sets & calls or not self._is_idle(it))
        return not any(self._is_steered(it, derived) for it in work)

    def _is_idle(self, statement: Statement) -> bool:
        """Whether it serves only the stop or a log. A call of a method that is read is judged by that method."""
        callee = statement.method.path_of(statement.value.func) if isinstance(statement.value, ast.Call) else ()
        is_a_bare_call = not statement.sets and any(callee == method.path for method in self._methods)
        serves_the_stop = bool(statement.sets & self.reads) or self._makes_a_request(statement)
        return statement.is_aside or serves_the_stop or is_a_bare_call

    def _makes_a_request(self, statement: Statement) -> bool:
        return bool(statement.sets) and all(map(self.is_a_request, statement.sets))

    def _derived(self, paths: set[Path], statements: list[Statement], *, or_under: bool = False) -> set[Path]:
        def follows(it: Statement) -> bool:
            tests = (test for test, _ in it.conditions if or_under)
            return any(it.method.mentions(paths, part) for part in (it.value, *tests))

        while more := {new for it in statements if it.sets - paths and follows(it) for new in it.sets} - paths:
            paths = paths | more
        return paths

    def _is_steered(self, work: Statement, paths: set[Path]) -> bool:
        """By one of these. It is not if it goes with the stop, or only has to wait for the stop's own test."""
        tests = {test for test, _ in work.conditions} - {test for it in self._asking for test, _ in it.conditions[-1:]}
        return not self._goes_with_the_stop(work) and any(work.method.mentions(paths, test) for test in tests)

    def _goes_with_the_stop(self, statement: Statement) -> bool:
        """Whether it runs only where the stop is asked for."""
        beside = (it.conditions for it in self._asking if it.method is statement.method)
        return any(statement.conditions[: len(conditions)] == conditions for conditions in beside)

    @cached_property
    def _asking(self) -> list[Statement]:
        """Each sets or returns a True that is enough for the stop, or calls a method that does so."""
        return [it for it in self._leading if _is_outright(it) and it.sets & self._enough]

    @cached_property
    def _enough(self) -> set[Path]:
        """The flags, results and calls of which one alone brings the stop about."""
        found = {STOP}
        while more := {path for it in self._leading if it.sets & found for path in _triggers(it)} - found:
            found |= more
        return found


def _triggers(statement: Statement) -> Iterator[Path]:
    """Those that are its value, its innermost condition or an `or` in either. Failing all, a call of its method."""
    is_outright = _is_outright(statement)
    if is_outright and not statement.conditions:
        yield *statement.method.path, CALLED
    pending = [test for test, holds in statement.conditions[-1:] if holds] if is_outright else [statement.value]
    for node in pending:
        match node:
            case ast.BoolOp(ast.Or(), operands) | ast.Call(ast.Name("bool"), operands):
                pending += operands
            case ast.Compare(operand, [ast.Eq() | ast.Is()], [ast.Constant(str()) | ast.Attribute() as other]) if (
                isinstance(other, ast.Constant) or other.attr.isupper()  # As the member of an enum is.
            ):
                pending.append(operand)
            case _:
                yield statement.method.path_of(getattr(node, "func", node))


def reads_anothers(holder: object, name: str) -> bool:
    """Whether a method of the user's reads an attribute of this name, of another object than its own."""
    for method in methods_of(holder, ("",)):
        called = {it.func for statement in method.statements for it in statement.nodes() if isinstance(it, ast.Call)}
        loads = (node for path, node in method.loads() if path != ("", name) and node not in called)
        if any(isinstance(node, ast.Attribute) and node.attr == name for node in loads):
            return True
    return False


def _is_outright(statement: Statement) -> bool:
    """Whether it is a call, or gives a plain True."""
    value = statement.value
    return isinstance(value, ast.Pass) or (isinstance(value, ast.Constant) and value.value is True)


def _shows_the_world(value: object) -> bool:
    """As `os`, a path, the class of paths and an event do."""
    return isinstance(value, (ModuleType, Event)) or issubclass(value if type(value) is type else type(value), PurePath)


def _as_number(value: object) -> float | None:
    with suppress(ValueError, OverflowError):
        return float(value) if type(value) is int or isinstance(value, (float, str)) else None
    return None


def _part(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else inspect.getattr_static(holder, name, None)
