"""The protocol that every kind of entry follows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from .._format.snapshot import Saved
from .._format.tensors import is_sharded
from .._plan.plan import Plan
from .aliases import Claims
from .parameters import Parameters


class Entry(ABC):
    """One live object under its name. It is made at registration, and may remember how the object was built."""

    kind: ClassVar[str]  # The kind of `Saved` that it captures.
    phase: ClassVar[int] = 3  # Entries are planned in this order: weights, optimizers, schedulers, the rest.

    def __init__(self, name: str, value: Any, assign: Callable[[Any], None]) -> None:
        self.name, self.value, self.assign = name, value, assign

    @staticmethod
    @abstractmethod
    def accepts(value: Any) -> bool: ...

    def registered(self, values: Mapping[str, Any]) -> None:  # noqa: B027 - few kinds need it
        """Called once, with a live view of all the state's values."""

    @abstractmethod
    def capture(self, live: Live) -> Saved:
        """The state as it is now, without changing anything. It may share memory with the live object."""

    @abstractmethod
    def plan(self, plan: Plan, live: Live, saved: Any, saved_name: str) -> None:
        """Add notes, mismatches and steps, and change nothing.

        `saved` is of this entry's kind, or a `SavedValue` that holds a state dict as another tool wrote it.
        """

    def plan_fresh(self, plan: Plan, live: Live, *, skipped: bool) -> None:
        """Like `plan`, for an entry that is skipped or that the checkpoint lacks."""
        if skipped:
            plan.note("skipped", self.name, "", "keeps its live state")
        else:
            plan.note("missing", self.name, "", "not in the checkpoint; starts fresh, or stays as it is", warn=True)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that an optimizer could train, by full name."""
        return iter(())

    def owned(self) -> Iterable[Any]:
        """The tensors and containers that a value which aliases them must not be written into."""
        return (tensor for _, tensor in self.tensors())

    def shapes(self, live: Live) -> Mapping[str, tuple[int, ...] | None]:
        """Names and shapes by which this entry can be recognised in another tool's file."""
        return {}


@dataclass
class Live:
    """All entries, for the span of one save or load."""

    entries: dict[str, Entry]
    grads: bool = False  # Whether to capture gradients.
    rank: int = 0
    group: Any = None  # The process group.
    values: dict[str, Any] | None = None  # The state's own table, by which it can be recognised.

    @cached_property
    def claims(self) -> Claims:
        entries = list(self.entries.values())
        return Claims(lambda: (item for entry in entries for item in entry.owned()))

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(pair for entry in self.entries.values() for pair in entry.tensors())

    @property
    def is_sharded(self) -> bool:
        zero = any(entry.part.partial for entry in self.of_kind("optimizer"))
        return zero or any(map(is_sharded, self.parameters.by_name.values()))

    @property
    def is_tensor_parallel(self) -> bool:
        """Whether all ranks work on one batch, and so must draw the same dropout."""
        modules = (module for entry in self.of_kind("module") for module in entry.value.modules())
        if self.group is None or any(
            cls.__name__ == "FSDPModule" for module in modules for cls in type(module).__mro__
        ):
            return False
        meshes = [tensor.device_mesh for tensor in self.parameters.by_name.values() if is_sharded(tensor)]  # type: ignore[attr-defined]
        return any(mesh.ndim == 1 and mesh.size() == self.group.size() for mesh in meshes)

    def of_kind(self, kind: str) -> list[Any]:
        return [entry for entry in self.entries.values() if entry.kind == kind]


def from_torch(code: Any) -> bool:
    """Whether a class, function or hook is torch's own."""
    for attribute in ("hook", "func", "__func__"):
        code = getattr(code, attribute, code)
    return str(getattr(code, "__module__", "")).partition(".")[0] == "torch"
