"""`ResumableState`: the public front of saving and loading."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Literal, overload

import numpy as np
import torch

from ._check import Finding, check
from ._distributed.group import Group
from ._distributed.shares import needs_group, sharded_keys
from ._entries import Registry
from ._errors import CheckpointError, MismatchError, warn
from ._format import native
from ._format.folder import is_absent
from ._format.snapshot import Snapshot
from ._load import carry_out, make_plan
from ._plan.options import Options, Order, Prefer
from ._readers import open_snapshot
from ._report import LoadReport, abridge
from ._save import Saver, capture
from ._storage import Location, PathOrFile, locate

# Entries of these names are reached as state["name"] only. The list is fixed: a longer one would break programs.
RESERVED = frozenset({"check", "load", "load_state_dict", "log", "save", "state_dict", "wait"})


class ResumableState:
    """Everything that a training run needs in order to go on, under names.

    Each argument is an entry, which `state.name` and `state["name"]` read and assign. `epoch` and `step` always
    exist and start at 0, and the global random generators are saved too.

    Args:
        model, optimizer, scheduler: The usual three. Further ones can be given under any name.
        metrics: Histories by name: lists, tensors or arrays.
        config: A dict, Namespace or dataclass that is saved and compared, and never restored.
        process_group: If given, every rank in it calls `save` and `load`, and keeps its own random state.
        **entries: Modules, optimizers, schedulers, objects with a state dict, tensors, generators or plain data.

    Example:
        >>> import io, torch
        >>> state = ResumableState(torch.nn.Linear(2, 2), best=0.5)
        >>> file = io.BytesIO()
        >>> state.save(file)
        >>> resumed = ResumableState(torch.nn.Linear(2, 2), best=float("inf"))
        >>> resumed.load(io.BytesIO(file.getvalue())).exact, resumed.best
        (True, 0.5)
    """

    metrics: dict[str, Any]

    def __init__(
        self,
        model: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        config: Any = None,
        process_group: Any = None,
        **entries: Any,
    ) -> None:
        group = Group(process_group)
        vars(self).update(_registry=Registry(), _group=group, _saver=Saver(group))
        self._registry: Registry
        self._group: Group
        self._saver: Saver
        vars(self).update(_logged={}, _created=set(), _loads=0, _partly_loaded=False, _unused=None)
        self._logged: dict[str, tuple[Any, Any]]  # By metric, the step and the value of its latest record.
        self._created: set[str]  # The histories that `log` or a load has made, rather than the user.
        self._loads: int
        self._partly_loaded: bool
        self._unused: tuple[object, list[str]] | None  # The last loaded path, and the entries that only it has.
        histories = metrics if isinstance(metrics, dict) else dict(metrics or {})
        given = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0, "step": 0, **entries}
        for name, value in {**given, "metrics": histories, "config": config}.items():
            self[name] = value

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"There is no entry {name!r}. The entries are {abridge(list(self._registry.values), 20)}.")
        return self._registry.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"An entry's name must be a string that is not empty; got {name!r}.")
        self._registry.set(name, value)

    def __contains__(self, name: object) -> bool:
        return name in self._registry.values

    __iter__ = None  # Or Python would try state[0], state[1] and so on.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        elif name in RESERVED or name.startswith("_"):
            raise AttributeError(f'{name} is reserved as an attribute. Use state["{name}"] for an entry of that name.')
        else:
            self[name] = value

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *self._registry.values}

    def __repr__(self) -> str:
        values = self._registry.values
        shown = (f"{k}={v!r}" if isinstance(v, (int, float)) else k for k, v in values.items() if v is not None)
        return f"ResumableState({', '.join(shown)})"

    def log(self, /, **values: Any) -> None:
        """Append a number to each named history, which is made a list if there is none yet."""
        numbers = {}
        for name, value in values.items():
            if not hasattr(self.metrics.get(name, []), "append"):
                raise TypeError(f'{name} has a fixed length. Index it instead: state.metrics["{name}"][i] = value.')
            if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) and np.prod(value.shape) == 1:
                value = value.item()
            if not isinstance(value, (int, float, complex)):
                raise TypeError(f"log() takes one number for {name}, not a {type(value).__name__}. Reduce it first.")
            numbers[name] = value
        for name, value in numbers.items():
            if name not in self.metrics:
                self._created.add(f"metrics/{name}")
            self.metrics.setdefault(name, []).append(value)
            self._logged[name] = self.step, value

    @overload
    def save(
        self,
        path: PathOrFile,
        *,
        background: Literal[True],
        durable: bool = ...,
        grads: bool = ...,
        storage_options: dict[str, Any] | None = ...,
    ) -> Future[None]: ...

    @overload
    def save(
        self,
        path: PathOrFile,
        *,
        background: bool = ...,
        durable: bool = ...,
        grads: bool = ...,
        storage_options: dict[str, Any] | None = ...,
    ) -> Future[None] | None: ...

    def save(
        self,
        path: PathOrFile,
        *,
        background: bool = False,
        durable: bool = True,
        grads: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> Future[None] | None:
        """Write every entry to one safetensors file, which replaces the old one all at once or not at all.

        Args:
            path: A path, an fsspec URL or a binary file object.
            background: Return a future as soon as the state is copied. Its error is also raised by the next `save`
                or `wait`.
            durable: Sync the file and its folder, so that the checkpoint outlives a power cut.
            grads: Also store gradients, for a save inside an accumulation window.
            storage_options: For the fsspec filesystem.

        Raises:
            UnsupportedError: A value cannot be stored. Nothing was written.
        """
        return self._save(locate(path, storage_options), background=background, durable=durable, grads=grads)

    def _save(
        self,
        location: Location,
        *,
        background: bool,
        durable: bool,
        grads: bool,
        notes: Any = None,
        committed: Callable[[], object] | None = None,
    ) -> Future[None] | None:
        def snapshot() -> Snapshot:
            captured = self._capture(grads=grads, notes=notes)
            if self._unused is not None and self._unused[0] == location.identity:
                kept = {name for name, saved in captured.entries.items() if getattr(saved, "value", True) is not None}
                if lost := [name for name in self._unused[1] if name not in kept]:
                    warn(f"Saving over {location} loses {abridge(lost)}, which it holds and this run does not use.")
                self._unused = None
            return captured

        return self._saver.save(snapshot, location, background=background, durable=durable, committed=committed)

    def _capture(self, *, grads: bool = False, notes: Any = None) -> Snapshot:
        if self._partly_loaded:
            raise CheckpointError("A load failed midway and left this state partly loaded. Load again before saving.")
        return capture(self._registry, self._group, grads=grads, notes=notes)

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it had one."""
        self._saver.background.wait()

    def load(
        self,
        path: PathOrFile,
        *,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
        resize: Iterable[str] = (),
        skip: Iterable[str] = (),
        prefer: Prefer = "auto",
        order: Order | None = None,
        missing_ok: bool = False,
        dry_run: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> LoadReport:
        """Restore every entry in place, from a checkpoint of this library or of another tool.

        What is lost without being asked for raises one `ResumeWarning`, before anything changes.

        Args:
            path: A path, an fsspec URL or a binary file object.
            strict: If False, missing and unexpected weights warn instead of raising.
            rename: Saved leading segments or entry names, mapped to today's: `{"fc2": "body"}`.
            resize: Globs of weights that keep the overlap of their old and new shape: `["head.*"]`.
            skip: Globs of entries or weights that keep their live values.
            prefer: Who wins when a setting or schedule has changed: "checkpoint" or "code". With "auto" saved
                settings and the code's schedule win, with a warning.
            order: For optimizer state without names, the parameters as the saved optimizer had them.
            missing_ok: Return a report with `found=False` if there is no such file.
            dry_run: Plan, verify and report, but change nothing.
            storage_options: For the fsspec filesystem.

        Raises:
            MismatchError: The checkpoint does not fit. Nothing was changed.
            CorruptError: The checkpoint is damaged. Nothing was changed.
        """
        options = Options.parse(
            strict=strict,
            rename=rename,
            resize=resize,
            skip=skip,
            prefer=prefer,
            order=order,
            missing_ok=missing_ok,
            dry_run=dry_run,
        )
        return self._load(locate(path, storage_options), options)

    def _load(self, location: Location, options: Options, *, weights_only: bool = False) -> LoadReport:
        self._saver.background.wait(quietly=True)  # It may be writing this very file.

        def is_new() -> bool:
            # A sharded checkpoint is a folder, which may have been made or mounted beforehand.
            ready_made = self._group.process_group is not None and location.is_dir() and not location.names()
            return ready_made or is_absent(location)

        absent = self._group.all_gather(self._group.agree(lambda: options.missing_ok and is_new()))
        if all(absent):
            return LoadReport(found=False, exact=False)
        if any(absent):
            raise FileNotFoundError(errno.ENOENT, "Only some ranks see it; use storage that all share", str(location))
        with ExitStack() as stack:
            snapshot = self._group.agree(lambda: stack.enter_context(open_snapshot(location)))
            if len(set(self._group.all_gather(snapshot.digest))) > 1:
                raise MismatchError(
                    f"The ranks have opened different checkpoints; here it is {location}. Pass the same path on all, "
                    "on storage that they share. Nothing was changed."
                )
            return self._restore(snapshot, options, location.identity, weights_only)

    def _restore(self, snapshot: Snapshot, options: Options, source: object, weights_only: bool = False) -> LoadReport:
        group, created, before = self._group, self._created, set(self.metrics)
        plan = group.agree(
            lambda: make_plan(self._registry, snapshot, options, group, weights_only=weights_only, disposable=created)
        )
        carry_out(plan, snapshot, group, mark=lambda partly: setattr(self, "_partly_loaded", partly))
        if not options.dry_run:
            created.update(f"metrics/{name}" for name in self.metrics.keys() - before)
            self._logged.clear()
            self._loads += 1
            self._unused = (source, plan.unused) if plan.unused else None
        return plan.report()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state on the CPU, to nest in another tool's checkpoint. Its layout is private."""
        encoded = native.encode(self._capture())
        if sharded_keys(encoded) is not None:
            raise needs_group("save(path) rather than state_dict()")
        return native.to_dict(encoded)

    def load_state_dict(self, state_dict: Mapping[str, Any], **options: Any) -> LoadReport:
        """Like `load`, with its options, from what `state_dict` returned."""
        if not native.is_native_dict(state_dict):
            raise CheckpointError("This is not what ResumableState.state_dict() returns. For a file, use load(path).")
        return self._restore(native.open_dict(state_dict), Options.parse(**options), None)

    def check(self, device: torch.device | str | int | None = None) -> list[Finding]:
        """Look for what would spoil a resume. Empty for a sound set-up.

        Args:
            device: Also check that the state would fit in this device's free memory.
        """
        return check(self._registry, device)
