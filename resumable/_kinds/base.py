"""The protocol that every kind of entry follows, and what a kind is told about a save or a load."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._format.snapshot import Saved, SavedValue
from .._format.tensors import is_sharded
from .._format.tree import leaves
from .._graph import Claims
from .._plan.names import Globs
from .._plan.options import Options
from .._plan.plan import Binding, Plan
from .aliases import Aliases
from .parameters import Parameters
from .weights import Weights

Assign = Callable[[Any], None]
Shapes = Mapping[str, tuple[int, ...] | None]
E = TypeVar("E", bound="Entry")


def _assign_nowhere(value: object) -> None:
    """For an entry that is always restored in place."""


class Entry(ABC):
    """One live object under its name. It is made at registration, and may remember how the object was built."""

    kind: ClassVar[str]  # The kind of `Saved` that it captures.
    is_built_by_code: ClassVar[bool] = True  # Whether it must be there before a load, and so has a baseline.
    is_built_anew_when_replaced: ClassVar[bool] = True
    saves_its_parts: ClassVar[bool] = True  # Whether it answers for the objects in it that have a state dict.
    is_optional = False  # Whether the walk stores it where the entry does not.

    def __init__(self, name: str, value: Any, assign: Assign = _assign_nowhere) -> None:
        self.name, self.value, self.assign = name, value, assign

    @staticmethod
    @abstractmethod
    def accepts(value: object) -> bool: ...

    def registered(self, values: Mapping[str, Any]) -> None:  # noqa: B027 - few kinds need it
        """Called once, with a live view of all the state's values."""

    @abstractmethod
    def capture(self, live: Live) -> Saved | None:
        """The state as it is now, without changing anything. It may share memory with the live object."""

    def claim(self, claims: Claims, captured: Any) -> None:
        """Tell the walk what this kind stores itself. `captured` is that, at a save, and otherwise None."""
        claims.close(self.value)

    def inner_objects(self) -> Iterable[object]:
        """Those that it saves by a walk of its own."""
        return ()

    def holds_objects(self) -> bool:
        """Whether it is more than plain data, and so is stored by what has changed in it."""
        return False

    def is_walked(self) -> bool:
        """Whether the walk stores it, rather than its kind."""
        return False

    def source(self, plan: Plan, load: Load) -> Binding | None:
        """What this entry is loaded from. If nothing, the plan says why.

        That is of the entry's kind, or a `SavedValue` that holds a state dict as another tool wrote it.
        """
        if self.name in load.left_out:
            return None
        binding, skipped = load.bindings.get(self.name), plan.skip.entry(self.name)
        if binding is None and self.is_optional:
            return None
        if skipped or binding is None or self.is_absent(binding.saved):
            self.note_fresh(plan, load, skipped=skipped)
        elif self.can_load(binding.saved):
            plan.restored[self.name] = binding.name
            for name, why in getattr(binding.saved, "lost", {}).items():
                plan.note("unsaved", self.name, name, why, warn=True)
            return binding
        else:
            self.note_other_kind(plan, load, binding.saved)
        return None

    def can_load(self, saved: Saved) -> bool:
        return saved.kind == self.kind or (isinstance(saved, SavedValue) and self.name != "rng")

    def is_absent(self, saved: Saved) -> bool:
        return SavedValue.is_none(saved)

    def note_fresh(self, plan: Plan, load: Load, *, skipped: bool) -> None:
        if skipped:
            plan.note("skipped", self.name, "", "keeps its live state")
        else:
            plan.note("missing", self.name, "", "not in the checkpoint; starts fresh, or stays as it is", warn=True)

    def note_other_kind(self, plan: Plan, load: Load, saved: Saved) -> None:
        plan.refuse(self.name, f"is of kind {self.kind} here, and was saved as {saved.kind}")

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that an optimizer could train, by full name."""
        return iter(())

    def owned(self) -> Iterable[object]:
        """The tensors and containers that a value which aliases them must not be written into."""
        return (tensor for _, tensor in self.tensors())

    def shapes(self, live: Live) -> Shapes:
        """Names and shapes by which this entry can be recognised in another tool's file."""
        return {}

    def group_arguments(self, groups: Sequence[Mapping[str, Any]]) -> set[str]:
        """The settings of these parameter groups that are this entry's to set, as a scheduler's arguments are."""
        return set()

    def is_named_by(self, globs: Globs, live: Live) -> bool:
        return globs.entry(self.name)

    def is_sharded(self) -> bool:
        return any(is_sharded(tensor) for _, tensor in self.tensors())


class WeightsEntry(Entry):
    """An entry of the first stage, which everything else follows."""

    @abstractmethod
    def plan(self, plan: Plan, load: Load) -> Weights:
        """Add notes, mismatches and steps, and change nothing."""


class IndependentEntry(Entry):
    """An entry of the last stage, which nothing follows. A new kind is usually one of these."""

    @abstractmethod
    def plan(self, plan: Plan, load: AfterWeights, saved: Any) -> None:
        """Add notes, mismatches and steps, and change nothing."""


@dataclass(frozen=True)
class Live:
    """All entries, for the span of one save or load."""

    entries: Mapping[str, Entry]
    grads: bool | None = None  # The argument of `save`.
    trims_base: bool = True  # Whether a module's unchanged base is found, by reading all of it, and left out.
    ignore: tuple[str, ...] = ()  # The globs of a save.
    rank: int = 0
    group: ProcessGroup | None = None
    values: Mapping[str, Any] = field(default_factory=dict)  # The state's own table, by which it can be recognised.

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(pair for entry in self.entries.values() for pair in entry.tensors())

    @cached_property
    def has_cuda_graph(self) -> bool:
        """Whether a graph has been captured, which goes on using the addresses that tensors had then."""
        # The allocator gives each graph a pool of its own.
        segments = torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else []
        return any(any(segment.get("segment_pool_id", ())) for segment in segments)

    def restored(self) -> Iterator[object]:
        """The tensors and other values that a load writes into."""
        for entry in self.entries.values():
            is_data = entry.kind == "value" and not entry.is_walked()
            yield from (leaf for _, leaf in leaves(entry.value)) if is_data else entry.owned()

    def of(self, kind: type[E]) -> list[E]:
        return [entry for entry in self.entries.values() if isinstance(entry, kind)]


@dataclass(frozen=True)
class Load:
    """What is known of a load before any entry is planned."""

    options: Options
    live: Live
    bindings: Mapping[str, Binding]  # By live name.
    foreign: bool = False  # Another tool wrote the checkpoint.
    saved_rank: int = 0
    same_on_all_ranks: frozenset[str] = frozenset()  # The entries that several ranks saved alike.
    left_out: frozenset[str] = frozenset()  # The entries that `only` does not name.


@dataclass(frozen=True, kw_only=True)
class AfterWeights(Load):
    """What the later stages know."""

    weights: Weights

    @cached_property
    def aliases(self) -> Aliases:
        entries = list(self.live.entries.values())
        return Aliases(lambda: (item for entry in entries for item in entry.owned()), self.weights.written.values())


def is_stateful(value: object) -> bool:
    # An attribute dict may answer any name, so only its class is asked.
    owner = type(value) if isinstance(value, dict) else value
    return not isinstance(value, type) and all(
        callable(getattr(owner, m, None)) for m in ("state_dict", "load_state_dict")
    )


def from_torch(code: object) -> bool:
    """Whether a class, function or hook is torch's own."""
    for attribute in ("hook", "func", "__func__"):
        code = getattr(code, attribute, code)
    return str(getattr(code, "__module__", "")).partition(".")[0] == "torch"


def is_named(value: object, class_name: str) -> bool:
    """Like `isinstance`, for a class that would be slow to import or may not be installed."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)
