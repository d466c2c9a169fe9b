"""What differs between the unbroken and the resumed run at their first step after the stop, and how it came to."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ..._compat.switches import SWITCHES
from . import views
from .journal import Event
from .mentions import Identifier, Place, identifier_of
from .names import holders_of, is_gradient, is_private, shown
from .source import Source
from .steps import GENERATORS, Comparison
from .views import Thing, Value, View

_CONTAINERS = {"dict", "list", "tuple", "defaultdict", "OrderedDict", "deque", "Counter"}
_PLAIN_CLASSES = {"Namespace", "SimpleNamespace", "defaultdict", "OrderedDict", "deque", "Counter", "function"}
# By a GradScaler's load, and by `save_pretrained`.
_SET_BY_CHECKPOINTS = re.compile(r"_init_growth_tracker|_init_scale|[./]config\.architectures")
_RECORD = re.compile(r"best|patience|bad_|stale|plateau|no_improve|(^|_)(wait|lowest|highest)|^(min|max)_\w*(loss|acc)")
READ_BY_TORCH = ("training", "requires_grad")
_OWNERS = (views.MODULE, views.OPTIMIZER, views.SCHEDULER, views.SCALER, views.DATA)


class Sort(enum.Enum):
    """Of state, each with its score when nothing else is known."""

    WEIGHTS = 61
    GRADIENTS = 55
    OPTIMIZER = 51
    GENERATOR = 50
    SCHEDULER = 48
    SCALER = 45
    DATA = 42
    SETTINGS = 41  # Of an optimizer's groups.
    VALUE = 40  # In the user's own variables and objects.
    ITERATOR = 38
    INTERNAL = 10  # In a library's objects.


_SORTS_OF_OWNERS = {views.SCHEDULER: Sort.SCHEDULER, views.SCALER: Sort.SCALER, views.DATA: Sort.DATA}


class History(enum.Enum):
    LOST = enum.auto()  # Training had changed it, and the resume has not brought that back.
    EARLY = enum.auto()  # It came back as saved, but the unbroken run changed it between the save and the next step.
    FRESH = enum.auto()  # Training leaves it alone, and each start makes another.
    MOVED = enum.auto()  # It came back as saved, and has changed since. Mostly that is an effect of something else.


@dataclass
class Evidence:
    """One rank's views. The two that are compared are from just before the first step after the stop."""

    unbroken: View
    resumed: View
    start: View | None = None  # Before the first step of all.
    saved: View | None = None  # As the checkpoint was written.
    loaded: View | None = None  # When the resumed run first called a module after reading it.
    later: tuple[View, View] | None = None  # Both runs', some steps on.
    last: View | None = None  # The unbroken run's latest, even if the resumed one has not got as far.
    comparison: Comparison = field(default_factory=Comparison)
    restarted: list[Event] = field(default_factory=list)  # Passes for which only the resumed run started workers.
    rank: int = 0

    def identifier(self, name: str) -> Identifier:
        """The last part of a name that the source would spell out."""
        root, _, rest = name.partition("/")
        spelled = [part for part in rest.split(".") if part.isidentifier()]
        if spelled:
            return Identifier(spelled[-1], is_callable=name in self.unbroken.callables)
        return self.unbroken.variables.get(root, Identifier(root))

    def is_used(self, name: str, source: Source) -> bool | None:
        """Whether it may feed more than logs, also as an item of containers. None if the script does not name it."""
        if name in SWITCHES or name.partition("/")[0] in self.unbroken.facts["outside"]:  # A package may read it.
            return True
        readers: list[tuple[Identifier, str | None]] = [(self.identifier(name), None)]
        for item, holder in pairwise(holders_of(name)):
            thing = self.unbroken.things.get(holder)
            if holder not in self.unbroken.values or (thing is not None and thing.cls not in _CONTAINERS):
                break
            readers.append((self.identifier(holder), item[len(holder) + 1 :]))
        if not any(source.mentions(identifier) for identifier, _ in readers):
            return None
        return not any(source.is_memo(reader) for reader, _ in readers) and any(source.is_used(*it) for it in readers)

    def is_record(self, name: str, source: Source) -> bool:
        """A best value so far, or a count of the validations since."""
        identifier, is_named_so = self.identifier(name), _RECORD.search(name.lower()) is not None
        return (is_named_so and bool(source.compared_at(identifier))) or source.keeps_a_record(identifier)

    def restoring_line(self, generator: str) -> Sequence[Any] | None:
        """Where the script gave a global generator the state that it was saved in. Empty if a library did."""
        states = (f"{generator} {view.values[generator].digest}" for view in (self.saved, self.unbroken) if view)
        restored = self.resumed.facts["restored"]
        if self.saved is None:  # This rank did not write the checkpoint, so its state at the save is unknown.
            return None
        return next((restored[state] or () for state in states if state in restored), None)


@dataclass(frozen=True)
class Difference:
    name: str
    history: History
    expected: Value | None
    actual: Value | None
    role: str  # Of the value itself.
    holder: str  # The name of the nearest object that is no plain container, or of the variable.
    owner: str | None  # That of the module, optimizer or the like that it is part of.
    owner_role: str | None
    is_users: bool  # Whether the user's own code holds it, as opposed to a library's object.
    is_initial: bool  # Whether the resumed run has the value that a new run has.
    heals: bool  # Whether the runs agree on it some steps later.

    @property
    def root(self) -> str:
        return self.name.partition("/")[0]

    @property
    def sort(self) -> Sort:
        if is_gradient(self.name):
            return Sort.GRADIENTS
        if self.role in (views.GENERATOR, views.SHUFFLER, views.WEIGHT):
            return Sort.WEIGHTS if self.role == views.WEIGHT else Sort.GENERATOR
        if self.owner_role == views.OPTIMIZER and re.search(r"[./](state|param_groups)($|\.)", self.name):
            return Sort.SETTINGS if "param_groups" in self.name else Sort.OPTIMIZER
        if self.owner_role in _SORTS_OF_OWNERS:
            return _SORTS_OF_OWNERS[self.owner_role]
        if self.role == views.COPY and self.history is not History.FRESH and self.name != self.root:
            return Sort.WEIGHTS  # As in an average that is kept in a dict.
        if self.role == views.UNSEEN:
            return Sort.ITERATOR
        is_of_a_layer = self.owner_role == views.MODULE and not re.search(r"[./]_", self.name)
        return Sort.VALUE if self.is_users or is_of_a_layer else Sort.INTERNAL

    @property
    def group(self) -> str:
        """The name under which it is told, with others of its sort."""
        if self.sort is Sort.GENERATOR:
            return self.name
        if self.sort is Sort.OPTIMIZER:
            return re.split(r"(?<=[./]state)\.", self.name)[0]
        return f"{self.owner or self.root}'s gradients" if self.sort is Sort.GRADIENTS else self.owner or self.holder


def differences(evidence: Evidence) -> Iterator[Difference]:
    """Without clocks, constant strings such as paths, and the variables that each step assigns before it reads them."""
    for name, ours, theirs in _unequal(evidence):
        expected, actual = ours.values[name], theirs.values.get(name)
        chain = [(above, ours.things[above]) for above in holders_of(name) if above in ours.things]
        root, owner, history = name.partition("/")[0], _owner(chain), _history(name, expected, actual, evidence)
        role = chain[0][1].role if chain and chain[0][0] == name else views.OTHER
        holder = next(((n, thing) for n, thing in chain if n != name and _is_holder(thing)), None)
        is_users = holder is None or holder[1].is_users
        is_text = any(value is not None and value.text.endswith(("a str", "Path")) for value in (expected, actual))
        is_scratch = role != views.WEIGHT and owner is None and _is_scratch(root, evidence)
        # A trainer builds the loaders and iterators of an evaluation when it needs them.
        is_data = role == views.UNSEEN or (owner is not None and owner[1].role == views.DATA)
        is_yet_to_be_built = is_data and actual is None and not is_users and bool(ours.drivers)
        if (
            is_scratch
            or is_yet_to_be_built
            or role == views.ALIAS
            or expected.is_timing
            or (is_text and not (is_users and history is History.LOST))
        ):
            continue
        yield Difference(
            name,
            history,
            expected,
            actual,
            role,
            holder[0] if holder else root,
            owner[0] if owner else None,
            owner[1].role if owner else None,
            is_users,
            is_initial=evidence.start is not None and _same(evidence.start.values.get(name), actual),
            heals=evidence.later is not None and _same(*(view.values.get(name) for view in evidence.later)),
        )


def _unequal(evidence: Evidence) -> Iterator[tuple[str, View, View]]:
    """Each name, with the two views in which it differs."""
    ours, theirs, saved, loaded = evidence.unbroken, evidence.resumed, evidence.saved, evidence.loaded
    names = [name for name, value in ours.values.items() if not _same(value, theirs.values.get(name))]
    yield from ((name, ours, theirs) for name in names if _is_comparable(name, evidence))
    parting = evidence.comparison.parting
    if saved and loaded and parting and parting.other_batch and parting.actual.number == ours.step + 1:
        # A batch that was drawn ahead has been replaced by the time of the step.
        arrays = {name for name, thing in saved.things.items() if thing.role in (views.ARRAY, views.COPY)}
        for name in sorted(arrays.difference(names) & saved.values.keys() & loaded.values.keys()):
            if not is_gradient(name) and not _same(saved.values[name], loaded.values[name]):
                yield name, saved, loaded


def late_differences(evidence: Evidence) -> list[str]:
    """The weights that no optimizer trains, such as an average, if they agree at first and differ later."""
    if evidence.later is None:
        return []
    (ours, theirs), first = evidence.later, (evidence.unbroken, evidence.resumed)
    weights = (name for name, thing in ours.things.items() if thing.role in (views.WEIGHT, views.COPY))
    differing = (
        name for name in weights if name in theirs.values and not _same(ours.values.get(name), theirs.values[name])
    )
    kept = (name for name in differing if not _is_scratch(name.partition("/")[0], evidence) and not is_gradient(name))
    return [name for name in kept if name in first[0].values and _same(*(view.values.get(name) for view in first))]


def untried(evidence: Evidence, source: Source) -> list[str]:
    """What training depends on, and first changes after the save, such as a best loss. That resume cannot lose it."""
    if evidence.start is None or evidence.saved is None or evidence.later is None:
        return []
    start, later = evidence.start, evidence.later[0]
    loops = source.loops_around([Place(*line) for line in evidence.unbroken.stack])
    counters = {identifier_of(getattr(loop, "target", None)) for _, loop in loops}  # A loop assigns these anew.

    def matters(name: str) -> bool:
        holders = (later.things[above] for above in holders_of(name)[1:] if above in later.things)
        holder = next(filter(_is_holder, holders), None)
        if name.endswith(READ_BY_TORCH) or (name in later.things and later.things[name].role == views.WEIGHT):
            return True
        if holder is not None and not holder.is_users:
            return holder.role == views.MODULE and not is_private(name)  # A layer's setting.
        return evidence.is_record(name, source) or evidence.is_used(name, source) is not False

    return [
        shown(name)
        for name, value in evidence.saved.values.items()
        if name in later.values and not _same(value, later.values[name]) and _same(value, start.values.get(name))
        if not (value.is_timing or is_gradient(name) or name in GENERATORS or shown(name) in counters) and matters(name)
    ]


def _same(one: Value | None, other: Value | None) -> bool:
    return (one and one.digest) == (other and other.digest)


def _is_comparable(name: str, evidence: Evidence) -> bool:
    if is_gradient(name):  # Unless some were waiting for a step at the save, they are only an effect.
        return evidence.saved is not None and bool(evidence.saved.facts.get("pending"))
    return _SET_BY_CHECKPOINTS.search(name) is None


def _is_scratch(root: str, evidence: Evidence) -> bool:
    """A variable holds state only if it is live at the save, and the resumed script assigns it before it trains."""
    if root not in evidence.unbroken.variables:
        return False
    saved, loaded = evidence.saved, evidence.loaded
    is_dead_at_save = saved is not None and root not in saved.facts["live"]
    is_in_scope = loaded is not None and (":" not in root or any(_scope(n) == _scope(root) for n in loaded.variables))
    return is_dead_at_save or (loaded is not None and is_in_scope and root not in loaded.variables)


def _scope(variable: str) -> str:
    return variable.rpartition(":")[0]


def _is_holder(thing: Thing) -> bool:
    return thing.role in (*_OWNERS, views.OTHER) and thing.cls not in _PLAIN_CLASSES


def _owner(chain: list[tuple[str, Thing]]) -> tuple[str, Thing] | None:
    """The nearest, and of nested modules or schedulers the outermost."""
    owners = [(name, thing) for name, thing in chain if thing.role in _OWNERS]
    if not owners:
        return None
    nested = 1
    while nested < len(owners) and owners[nested][1].role == owners[0][1].role != views.DATA:
        nested += 1
    return owners[nested - 1]


def _history(name: str, expected: Value, actual: Value | None, evidence: Evidence) -> History:
    if name in GENERATORS:  # A step draws its batch before any view, so only the script's own call tells.
        return History.LOST if evidence.restoring_line(name) is None else History.MOVED
    if evidence.saved and name.startswith("trainer:") and name.partition("/")[0] not in evidence.saved.facts["live"]:
        return History.LOST  # A trainer's optimizer has this name only during a step.
    saved = evidence.saved.values.get(name) if evidence.saved else expected
    loaded = evidence.loaded.values.get(name) if evidence.loaded else actual
    if _same(saved, loaded):
        return History.EARLY if saved is not None and _same(loaded, actual) else History.MOVED
    others = (evidence.start, evidence.saved, evidence.last)
    is_constant = all(_same(view.values.get(name), expected) for view in others if view)
    return History.FRESH if is_constant else History.LOST
