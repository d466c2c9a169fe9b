"""The flow of control in one code object: which names are live where, and its `for` loops."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType, FrameType

from .interpreter import Effect, Instruction, Role, decode, is_function

_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>"}  # They have ended before the next statement begins.


@dataclass(frozen=True)
class ForLoop:
    """Places are indices into the code's instructions."""

    head: int
    exit: int  # Where it goes when the iterator is exhausted.
    body: frozenset[int]  # The places from which it can go round again.
    targets: tuple[str, ...]  # The variables between `for` and `in`.
    over: tuple[str, ...]  # The variables and attributes named after `in`.

    def spans(self, place: int) -> bool:
        """Whether this place is in the loop, or on a way out of it such as a `break`."""
        return place in self.body or self.head <= place < self.exit


@dataclass(frozen=True)
class Rest:
    """What may follow a place in one iteration of the innermost loop around it, or in its function if there is none."""

    places: frozenset[int]  # Those from which the loop goes round.
    handling: frozenset[int]  # Those in its `except` branches.
    ways_out: frozenset[int] = frozenset()  # Those in a branch that ends with `break` or `return`.
    head: int | None = None


class Flow:
    def __init__(self, code: CodeType) -> None:
        self.code, self.instructions = code, decode(code)
        self._offsets = [instruction.offset for instruction in self.instructions]
        self._cycles: dict[int, frozenset[int]] = {}
        self._assigning: dict[str, frozenset[int]] = {}

    def place(self, offset: int) -> int:
        return max(0, bisect_right(self._offsets, offset) - 1)

    def live_at(self, place: int) -> frozenset[str]:
        """The names that some path from here reads before it assigns them."""
        return self._live[place]

    @functools.cached_property
    def _live(self) -> list[frozenset[str]]:
        live: list[frozenset[str]] = [frozenset()] * len(self.instructions)
        shared: dict[frozenset[str], frozenset[str]] = {}  # Most places have the same names as their neighbours.
        is_settled = False
        while not is_settled:
            is_settled = True
            for place, instruction in reversed(list(enumerate(self.instructions))):
                names = set[str]().union(*(live[after] for after in self.successors(place)))
                for name, assigns in reversed(instruction.accesses):
                    (names.discard if assigns else names.add)(name)
                if isinstance(instruction.constant, CodeType) and instruction.constant.co_name in _COMPREHENSIONS:
                    names |= flow_of(instruction.constant).outer_reads
                names.update(*(live[self.place(handler)] for handler in instruction.handlers))
                if names != live[place]:
                    frozen = frozenset(names)
                    live[place], is_settled = shared.setdefault(frozen, frozen), False
        return live

    def successors(self, place: int) -> Iterator[int]:
        instruction = self.instructions[place]
        if instruction.falls_through and place + 1 < len(self.instructions):
            yield place + 1
        if instruction.target is not None:
            yield self.place(instruction.target)

    @functools.cached_property
    def local_names(self) -> tuple[str, ...]:
        code = self.code
        return tuple(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars)) if is_function(code) else ()

    @functools.cached_property
    def nested(self) -> list[Flow]:
        return [flow_of(constant) for constant in self.code.co_consts if isinstance(constant, CodeType)]

    @functools.cached_property
    def outer_reads(self) -> frozenset[str]:
        """The globals and enclosing functions' variables that this code, or any inside it, reads."""
        reads = {name for i in self.instructions for name, assigns in i.accesses if not assigns}
        own = set(self.local_names).difference(self.code.co_freevars)
        return frozenset(reads.union(*(inner.outer_reads for inner in self.nested)) - own)

    @functools.cached_property
    def read_by_functions(self) -> frozenset[str]:
        """The names that the functions and classes defined here read, whenever they are called."""
        reads = (f.read_by_functions if f.code.co_name in _COMPREHENSIONS else f.outer_reads for f in self.nested)
        return frozenset[str]().union(*reads)

    @functools.cached_property
    def assignments(self) -> dict[str, list[int]]:
        """By name, the lines that assign it, here or in a function that declares it `global` or `nonlocal`."""
        lines: dict[str, list[int]] = {}
        for instruction in self.instructions:
            for name in (name for name, assigns in instruction.accesses if assigns):
                lines.setdefault(name, []).append(instruction.line)
        for inner in (inner for inner in self.nested if is_function(inner.code) or inner.nested):
            for name, found in inner.outer_assignments.items():
                lines.setdefault(name, []).extend(found)
        return lines

    @functools.cached_property
    def only_imported(self) -> frozenset[str]:
        """The names that nothing but `import` assigns, here or in any code inside."""
        imported, bound = set[str](), set[str]()
        for before, instruction in pairwise(self.instructions):
            names = (name for name, assigns in instruction.accesses if assigns)
            (imported if before.role is Role.IMPORT else bound).update(names)
        for inner in self.nested:
            imported.update(inner.outer_assignments.keys() & inner.only_imported)
            bound.update(inner.outer_assignments.keys() - inner.only_imported)
        return frozenset(imported - bound)

    @functools.cached_property
    def outer_assignments(self) -> dict[str, list[int]]:
        if not is_function(self.code):  # A class's body, whose own assignments are its attributes.
            return {name: lines for inner in self.nested for name, lines in inner.outer_assignments.items()}
        own = set(self.local_names).difference(self.code.co_freevars)
        return {name: lines for name, lines in self.assignments.items() if name not in own}

    @functools.cached_property
    def mentions(self) -> frozenset[str]:
        """Every variable, attribute and module that this code, or any inside it, names."""
        own = frozenset(name for instruction in self.instructions for name in instruction.mentions)
        return own.union(*(inner.mentions for inner in self.nested))

    @functools.cached_property
    def numbers(self) -> frozenset[float]:
        """Those that are written in this code."""
        return frozenset(i.constant for i in self.instructions if type(i.constant) in (int, float, bool))

    @functools.cached_property
    def loops(self) -> dict[int, ForLoop]:
        """By head, in the order of the source."""
        heads = (place for place, instruction in enumerate(self.instructions) if instruction.role is Role.ADVANCE)
        return {head: self._loop(head) for head in heads}

    @functools.cached_property
    def _predecessors(self) -> dict[int, list[int]]:
        before: dict[int, list[int]] = {}
        for place, instruction in enumerate(self.instructions):
            for after in (*self.successors(place), *map(self.place, instruction.handlers)):
                before.setdefault(after, []).append(place)
        return before

    def leading_to(self, end: int) -> list[int]:
        """The places above this one from which the code can go on to it, without passing it first."""
        found, pending = set[int](), [end]
        while pending:
            new = {place for place in self._predecessors.get(pending.pop(), ()) if place < end} - found
            found |= new
            pending += new
        return sorted(found)

    def _loop(self, head: int) -> ForLoop:
        before = self._predecessors
        body, pending = {head}, [place for place in before.get(head, ()) if place > head]
        while pending:
            if (place := pending.pop()) not in body:
                body.add(place)
                pending += before.get(place, ())
        exit = self.place(self.instructions[head].target or 0)
        return ForLoop(head, exit, frozenset(body), tuple(self._targets(head)), self.operands(head - 1))

    def _targets(self, head: int) -> Iterator[str]:
        depth = 1
        for instruction in self.instructions[head + 1 :]:
            yield from (name for name, assigns in instruction.accesses if assigns)
            fused_reads = sum(not assigns for _, assigns in instruction.accesses[1:])  # They belong to the body.
            depth += instruction.growth - fused_reads
            if depth <= 0:
                return

    def operands(self, place: int) -> tuple[str, ...]:
        """The variables and attributes in the expression that ends with this instruction."""
        expression = self.instructions[self._start_of(place) : place + 1]
        return tuple(name for i in expression for name in i.mentions if (name, True) not in i.accesses)

    def _start_of(self, end: int) -> int:
        """Of the expression that ends with this instruction."""
        depth = 0
        for place in range(end, 0, -1):
            instruction = self.instructions[place]
            depth += instruction.growth + sum(assigns for _, assigns in instruction.accesses)
            if depth > 0:
                return place
        return 0

    def is_in_a_cycle(self, place: int) -> bool:
        """Whether a loop of any kind can come back to it."""
        return bool(self.cycle_through(place))

    def cycle_through(self, place: int) -> frozenset[int]:
        """The places on the ways from this one back to it."""
        if place not in self._cycles:
            ahead, found, pending = self.reachable(place), set[int](), [place]
            while pending:
                new = ahead.intersection(self._predecessors.get(pending.pop(), ())) - found
                found |= new
                pending += new
            self._cycles[place] = frozenset(found)
        return self._cycles[place]

    @functools.cached_property
    def last_turns(self) -> dict[int, int]:
        """By each place where a loop of any kind goes round, the last jump back to it."""
        return {after: at for at in sorted(self._ordinary) for after in self.successors(at) if after <= at}

    def heads_around(self, place: int) -> list[int]:
        """Where the loops go round whose lines hold this place, the outermost first."""
        turns = (head for head, last in self.last_turns.items() if head <= place <= last)
        return sorted({*turns, *(head for head, loop in self.loops.items() if loop.spans(place))})

    def places_assigning(self, name: str) -> frozenset[int]:
        if name not in self._assigning:
            steps = enumerate(self.instructions)
            self._assigning[name] = frozenset(at for at, it in steps if (name, True) in it.accesses)
        return self._assigning[name]

    def assigns_in_cycle(self, name: str, place: int) -> bool:
        """Whether the name is assigned on some way from this place back to it."""
        return not self.places_assigning(name).isdisjoint(self.cycle_through(place))

    def reachable(self, place: int, ends: Collection[int] = ()) -> set[int]:
        """The places that can follow this one, on ways that go no further than any of `ends`."""
        found, pending = set[int](), [place]
        while pending:
            place = pending.pop()
            new = {*self.successors(place), *map(self.place, self.instructions[place].handlers)} - found
            found |= new
            pending += new.difference(ends)
        return found

    def rest_after(self, place: int) -> Rest:
        ahead, turns = {place}, dict[int, int]()  # The latter has, by each loop's head, the last jump back to it.
        for at in range(place, len(self.instructions)):
            for after in self.successors(at) if at in ahead else ():
                ahead.add(after)
                if after <= place:
                    turns[after] = at
        if not turns:
            return Rest(places := frozenset(ahead - {place}), self._handling(places, place, turns=None))
        head = max(turns)
        # A `while` may have a second head, its test, to which a `continue` jumps.
        ways = {at for at in turns if at == head or (turns[at] < turns[head] and not self.loops.keys() & {at, head})}
        inside = sorted((at for at in ahead if at > place), reverse=True)
        known = 0
        while len(ways) > known:  # The body of an inner loop leads on by a jump back.
            known = len(ways)
            ways.update(at for at in inside if not ways.isdisjoint(self.successors(at)))
        places = frozenset(at for at in ways if at > place)
        ways_out = self._ways_out(places, self.instructions[place].line)
        return Rest(places, self._handling(places, place, turns=ways), ways_out, head)

    def _handling(self, places: frozenset[int], start: int, turns: set[int] | None) -> frozenset[int]:
        """Of a `try` that begins after `start`. Or of one around it and inside the loop, if it has a call left."""
        ahead, around = [self.instructions[at] for at in places], self._guards(start)
        of_calls = {handler for it in ahead if it.role is Role.CALL for handler in it.handlers}
        found = set[int]()
        for handler in {handler for it in ahead for handler in it.handlers}:
            branch = self.onward_from(self.place(handler), ends=self._ordinary)
            is_inside_the_loop = turns is None or not turns.isdisjoint(branch)
            if handler not in around or (handler in of_calls and is_inside_the_loop):
                found |= branch - self._ordinary
        return frozenset(found)

    def _guards(self, place: int) -> set[int]:
        """The handlers of every `try` and `with` around this place."""
        found = list(self.instructions[place].handlers)
        for handler in found:
            found += set(self.instructions[self.place(handler)].handlers).difference(found)
        return set(found)

    def withs_around(self, place: int, among: Iterable[int]) -> Iterator[int]:
        """Where each is entered."""
        entered = (at for at in among if at <= place and self.instructions[at].role is Role.ENTER)
        return (at for at in entered if not self._guards(place).isdisjoint(self.handlers_of(at)))

    def handlers_of(self, entered: int) -> set[int]:
        """Of the `with` that is entered at this place."""
        own = (self._guards(inside) - self._guards(entered - 1) for inside in range(entered, len(self.instructions)))
        return next(filter(None, own), set())

    @functools.cached_property
    def _ordinary(self) -> set[int]:
        return self.onward_from(0)

    def onward_from(self, place: int, ends: Collection[int] = ()) -> set[int]:
        """This place, and those that follow it if nothing raises."""
        found, pending = {place}, [place]
        while pending:
            new = set(self.successors(pending.pop())) - found
            found |= new
            pending += (at for at in new if at not in ends)
        return found

    def _ways_out(self, places: frozenset[int], line: int) -> frozenset[int]:
        """The branches that leave these places, each up to its `break`. One from above the `line` is a loop's test."""
        found = {after for at in places if self.instructions[at].line >= line for after in self._ahead_of(at)} - places
        for at in range(min(found, default=0), len(self.instructions)):
            this, before = self.instructions[at], self.instructions[at - 1]
            drops_an_iterator = this.role is Role.DISCARD and before.effect is Effect.NONE
            if at in found and this.role is not Role.FILLER and not drops_an_iterator:
                found.update(self._ahead_of(at))
        return frozenset(found)

    def _ahead_of(self, place: int) -> Iterator[int]:
        return (after for after in self.successors(place) if after > place)

    def unconditional(self, places: Sequence[int]) -> set[int]:
        """Those of these, in their order, that no jump among them passes over. A `for` is taken to run its body."""
        found, inside, resumes_at = set[int](), set(places), 0
        for place in places:
            instruction = self.instructions[place]
            if place >= resumes_at:
                found.add(place)
            target = None if instruction.target is None else self.place(instruction.target)
            if target is not None and target <= place:  # A `continue`, or the end of a loop.
                resumes_at = max(
                    resumes_at, self.loops[target].exit if target in self.loops else len(self.instructions)
                )
            elif target in inside and instruction.role is not Role.ADVANCE:
                resumes_at = max(resumes_at, target or 0)
            elif instruction.role is Role.RETURN:
                break
        return found

    def is_read_in(self, name: str, loop: ForLoop) -> bool:
        return any((name, False) in i.accesses for place, i in enumerate(self.instructions) if loop.spans(place))

    def is_assigned_in(self, name: str, loop: ForLoop) -> bool:
        return not loop.body.isdisjoint(self.places_assigning(name))

    def has(self, role: Role, loop: ForLoop) -> bool:
        return any(i.role is role for place, i in enumerate(self.instructions) if loop.spans(place))

    def is_comprehension(self, loop: ForLoop) -> bool:
        for place in (place for place in loop.body if self.instructions[place].role is Role.COLLECT):
            place = self.next_statement(place + 1)
            while place in self.loops and place > loop.head:
                place = self.next_statement(self.loops[place].exit)
            if place == loop.head:
                return True
        return False

    def next_statement(self, place: int) -> int:
        """Where the program goes on once it has dropped a loop's iterator here."""
        seen = set()
        while self.instructions[place].role in (Role.FILLER, Role.DISCARD) and place not in seen:
            seen.add(place)
            place = next(self.successors(place), place)
        return place


def flow_of(code: CodeType) -> Flow:
    return _flow_of(id(code), code)  # Code objects compare equal across files.


@functools.lru_cache(maxsize=4096)
def _flow_of(identity: int, code: CodeType) -> Flow:
    return Flow(code)


def place_of(frame: FrameType) -> int:
    return flow_of(frame.f_code).place(frame.f_lasti)


def instruction_of(frame: FrameType) -> Instruction:
    return flow_of(frame.f_code).instructions[place_of(frame)]
