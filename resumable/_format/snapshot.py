"""The one intermediate between live objects and files. Every reader yields a `Snapshot`.

The fields of the `Saved` classes are the file format: rename or remove none, and give a new one a default.
A parameter's *full name* is `entry/name`, or just `entry` for a loose parameter. Tensors are live ones in a snapshot
about to be saved, and `LazyTensor`s in one that was opened.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

from typing_extensions import NotRequired, TypedDict

CHANGES = "<changes>"  # The name of the entry that holds what training has changed in all the others.


@dataclass
class Saved:
    """One entry. Its first field holds its content."""

    kind: ClassVar[str]

    @property
    def content(self) -> Any:
        return getattr(self, fields(self)[0].name)

    def defer(self, decode: Callable[[], object]) -> None:
        """Make the content when it is first asked for. Plain data is read whole, and may be a whole replay buffer."""
        delattr(self, fields(self)[0].name)
        self._decode = decode

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != fields(self)[0].name:
                raise AttributeError(name)
            setattr(self, name, self._decode())
            del self._decode
            return vars(self)[name]


@dataclass
class SavedModule(Saved):
    kind = "module"
    weights: dict[str, Any]  # The state dict, without wrappers' segments in its keys.
    metadata: dict[str, Any] = field(default_factory=dict)  # Each submodule's version, where it is not 1.
    frozen: list[str] | None = None  # Parameters that did not require grad; None if unknown.
    grads: dict[str, Any] = field(default_factory=dict)  # None stands for zeros.
    base: dict[str, str] = field(default_factory=dict)  # Fingerprints of frozen weights.
    lost: dict[str, str] = field(default_factory=dict)  # What the save had to leave out, and why.
    unsynced: list[str] = field(default_factory=list)  # For each DDP, why its last pass did not sync.
    doubts: dict[str, str] = field(default_factory=dict)  # Gradients that a step may or may not need, and why.
    # Only format version 1 has the rest.
    # Non-persistent buffers that had changed, and their layers' attributes, each of those in a list of one.
    buffers: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)  # Fingerprints of the unchanged ones.
    grown: list[str] = field(default_factory=list)  # Buffers that training had added or reshaped.


class SavedGroup(TypedDict):
    params: list[str]  # Full names.
    settings: dict[str, Any]  # Current values.
    built: dict[str, Any]  # Values at registration.
    unknown: set[str]  # Keys whose built value cannot be told.


@dataclass
class SavedOptimizer(Saved):
    kind = "optimizer"
    state: dict[str, Any]  # By full name.
    groups: list[SavedGroup]
    # By full name: "shape" and "dtype" if known, "aliases" if tied, and "order" if not row-major.
    parameters: dict[str, Any] = field(default_factory=dict)
    type: str | None = None
    shared: dict[Any, Any] = field(default_factory=dict)  # State that belongs to no one parameter.
    inner: dict[str, Any] = field(default_factory=dict)  # Wrapped optimizers, by attribute: these same fields.
    own: Any = None  # Its own state_dict(), where that holds more than state and groups.
    partial: bool = False  # Each rank holds the state of some parameters only.


class Node(TypedDict):
    """A scheduler and those nested in it. Only the first three fields are saved."""

    type: str
    state: dict[str, Any]  # Its state dict, without links and code.
    children: dict[str, list[Node]]  # By attribute.
    builtin: NotRequired[bool]  # Whether the class is torch's.
    arguments: NotRequired[set[str]]  # The keys of `state` that its constructor takes.


@dataclass
class SavedScheduler(Saved):
    kind = "scheduler"
    current: Node
    built: Node | None = None  # The node at registration; None if it had stepped by then.
    groups: list[Any] | None = None  # For each of its optimizer's groups, the full names.


@dataclass
class SavedObject(Saved):
    """Anything else with a state dict."""

    kind = "object"
    state: Any
    type: str | None = None
    lost: dict[str, str] = field(default_factory=dict)  # What the save had to leave out, and why.


@dataclass
class SavedValue(Saved):
    """Plain data or tensors. In another tool's file every entry is one, until a live entry claims it."""

    kind = "value"
    value: Any
    removed: list[Any] = field(default_factory=list)  # Paths of dict keys deleted since registration.
    grad: Any = None
    views: dict[Any, int] = field(default_factory=dict)  # By path, where a tensor or array began in a larger one.
    hidden: list[Any] = field(default_factory=list)  # Paths of the code's secrets, which are not stored.
    lost: dict[str, str] = field(default_factory=dict)  # What the save had to leave out, and why.
    doubts: dict[str, str] = field(default_factory=dict)  # Under "", why its gradient is in doubt.

    @staticmethod
    def is_none(saved: Saved | None) -> bool:
        """Whether this is what an entry that held None was saved as."""
        return isinstance(saved, SavedValue) and saved.value is None


@dataclass
class SavedHistory(Saved):
    """The entry `metrics/<name>`."""

    kind = "history"
    records: Any


@dataclass
class SavedRandom(Saved):
    """The entry `rng`, or a single generator.

    "torch": a uint8 tensor. "python": `random.getstate()`. "numpy": a bit generator's state dict, or the legacy
    tuple. An accelerator's type, such as "cuda": a dict from device index to uint8 tensor, with "current" the index
    in use. "spawning": the state of a NumPy generator's seed sequence. Any may be absent.
    """

    kind = "random"
    states: dict[str, Any]


@dataclass
class SavedConfig(Saved):
    kind = "config"
    values: Any


@dataclass
class SavedInstance(Saved):
    """An entry that only the walk can store. What training has changed in it is in the entry `CHANGES`."""

    kind = "instance"
    type: str


@dataclass
class SavedChanges(Saved):
    """The entry `CHANGES`."""

    kind = "changes"
    changes: dict[str, Any]


KINDS = {cls.kind: cls for cls in Saved.__subclasses__()}


@dataclass
class Snapshot:
    """Entries by name. An item of a list or dict of live objects is the entry `name/key`.

    Use an opened snapshot in a `with` block, which closes its files.
    """

    entries: dict[str, Saved]
    # "versions" (by package, and "python"), "world_size", "rank", and "run" for a checkpoint that a Run wrote.
    info: dict[str, Any] = field(default_factory=dict)
    # Whether the entries are another tool's top-level keys, still to be matched to live ones.
    foreign: bool = False
    name: str = "the state dict"  # For messages.
    format: str = "resumable"
    verify: Callable[[], None] = lambda: None  # Checks every byte not yet checked, or raises CorruptError.
    resources: ExitStack = field(default_factory=ExitStack)
    # Where a process group saved it, `entries` are rank 0's, and these are the names of those that differ by rank.
    per_rank: list[str] = field(default_factory=list)
    # For each rank from 1 on, a function that gives its own of those entries.
    other_ranks: list[Callable[[], dict[str, Saved]]] = field(default_factory=list)
    digest: str | None = None  # Of our own files: it stands for all their bytes.
    share: slice = field(default_factory=lambda: slice(None))  # The shard files that `verify` answers for.

    def become(self, rank: int) -> None:
        """Hold the entries that this rank saved, if it saved any."""
        if 0 < rank <= len(self.other_ranks):
            common = {name: saved for name, saved in self.entries.items() if name not in self.per_rank}
            self.entries, self.info = common | self.other_ranks[rank - 1](), self.info | {"rank": rank}

    def unshared_weights(self) -> list[str]:
        """The modules whose trained weights, rather than only their buffers, differ by rank. Before `become`."""
        found: set[str] = set()
        for own in self.other_ranks:
            theirs = own()
            optimizers = (saved for saved in (self.entries | theirs).values() if isinstance(saved, SavedOptimizer))
            trained = {name for saved in optimizers for name in saved.parameters}
            for entry, saved in theirs.items():
                if isinstance(saved, SavedModule):
                    first = getattr(self.entries.get(entry), "weights", {})
                    differing = (name for name, weight in saved.weights.items() if first.get(name) is not weight)
                    found.update(entry for name in differing if f"{entry}/{name}" in trained or name not in first)
        return sorted(found)

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resources.close()
