"""`ResumableState`: the user's namespace over an engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Generic, Literal, overload

import torch
from typing_extensions import TypeVar, Unpack

from ._check import Finding, check
from ._engine import Engine
from ._kinds.module.frozen import Trainable
from ._place.skipped import StateBase
from ._plan.options import LoadOptions, Options, Order, Prefer, parse_globs
from ._report import LoadReport, abridge, printable
from ._save.saver import Background, SaveOptions
from ._storage import PathOrFile, locate

# Editors and type checkers see the very classes that were passed in.
Model = TypeVar("Model", covariant=True, default=torch.nn.Module)
Optimizer = TypeVar("Optimizer", covariant=True, default=torch.optim.Optimizer)
Scheduler = TypeVar("Scheduler", covariant=True, default=torch.optim.lr_scheduler.LRScheduler)

# Entries of these names are reached as state["name"] only. The list is fixed: a longer one would break programs.
RESERVED = frozenset({"check", "load", "load_state_dict", "log", "save", "state_dict", "wait"})


class ResumableState(StateBase, Generic[Model, Optimizer, Scheduler]):
    """Everything that a training run needs in order to go on, under names.

    Each argument is an entry, which `state.name` and `state["name"]` read and assign. `epoch` and `step` always
    exist and start at 0, and the global random generators are saved too.

    Args:
        model: The main module. Further ones can be given under any name, as can further optimizers and schedulers.
        optimizer: Its optimizer.
        scheduler: The optimizer's learning-rate scheduler.
        metrics: Histories by name: lists, tensors or arrays.
        config: A dict, Namespace or dataclass that is saved and compared, and never restored.
        process_group: If given, every rank in it calls `save` and `load`, and keeps its own random state.
        **entries: Modules, optimizers, schedulers, loaders, tensors, generators, plain data or any other object.

    Examples:
        >>> import io, torch
        >>> state = ResumableState(torch.nn.Linear(2, 2), best=0.5)
        >>> file = io.BytesIO()
        >>> state.save(file)
        >>> resumed = ResumableState(torch.nn.Linear(2, 2), best=float("inf"))
        >>> resumed.load(io.BytesIO(file.getvalue())).exact, resumed.best
        (True, 0.5)
    """

    _engine: Engine
    model: Model
    optimizer: Optimizer
    scheduler: Scheduler
    epoch: int
    step: int
    metrics: dict[str, Any]
    config: Any

    def __init__(
        self,
        model: Model | Trainable[Model] | None = None,
        optimizer: Optimizer | None = None,
        scheduler: Scheduler | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        config: Any = None,
        process_group: torch.distributed.ProcessGroup | None = None,
        **entries: Any,
    ) -> None:
        vars(self)["_engine"] = Engine(process_group)
        histories = metrics if isinstance(metrics, dict) else dict(metrics or {})
        given = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0, "step": 0, **entries}
        self._engine.registry.update({**given, "metrics": histories, "config": config})

    @property
    def __entries__(self) -> dict[str, Any]:
        return self._engine.registry.values

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"There is no entry {name!r}. The entries are {abridge(list(self.__entries__), 20)}.")
        return self.__entries__[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"An entry's name must be a string that is not empty; got {name!r}.")
        self._engine.registry.set(name, value)

    def __contains__(self, name: object) -> bool:
        return name in self.__entries__

    __iter__ = None  # Or Python would try state[0], state[1] and so on.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(printable(error.args[0])) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RESERVED or name.startswith("_"):
            raise AttributeError(f'{name} is reserved as an attribute. Use state["{name}"] for an entry of that name.')
        self[name] = value

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *self.__entries__}

    def __repr__(self) -> str:
        values = self.__entries__
        shown = (f"{k}={v!r}" if isinstance(v, (int, float)) else k for k, v in values.items() if v is not None)
        return f"ResumableState({', '.join(shown)})"

    def log(self, /, **values: Any) -> None:
        """Append a number or a one-element tensor to each named history, which is made a list if there is none."""
        self._engine.metrics.log(values)

    @overload
    def save(
        self,
        path: PathOrFile,
        *,
        background: Literal[True, "overlap"],
        durable: bool = ...,
        grads: bool | None = ...,
        ignore: Iterable[str] = ...,
        storage_options: dict[str, Any] | None = ...,
    ) -> Future[None]: ...

    @overload
    def save(
        self,
        path: PathOrFile,
        *,
        background: Background = ...,
        durable: bool = ...,
        grads: bool | None = ...,
        ignore: Iterable[str] = ...,
        storage_options: dict[str, Any] | None = ...,
    ) -> Future[None] | None: ...

    def save(
        self,
        path: PathOrFile,
        *,
        background: Background = False,
        durable: bool = True,
        grads: bool | None = None,
        ignore: Iterable[str] = (),
        storage_options: dict[str, Any] | None = None,
    ) -> Future[None] | None:
        """Write every entry to one safetensors file, which replaces the old one all at once or not at all.

        Args:
            path: A path, an fsspec URL or a binary file object, which is left open. `~` is expanded and parent folders
                are made. A file that is replaced keeps its mode, and a symbolic link stays a link.
            background: True returns a future as soon as the state is copied. "overlap" returns before the optimizers'
                parameters and state are copied: the next optimizer step waits for that, and another write to them
                meanwhile fails the save. The future's error is also raised by the next `save` or `wait`.
            durable: Sync the file and its folder, so that the checkpoint outlives a power cut.
            grads: By default the gradients that no optimizer step has used yet are stored, as inside an accumulation
                window. True stores all. False stores none, and if that drops unused ones the resume is not exact.
            ignore: Globs of names that are neither saved nor compared: `["model/cache", "*.timer"]`.
            storage_options: For the fsspec filesystem.

        Raises:
            UnsupportedError: A value cannot be stored. Nothing was written.
        """
        options = SaveOptions(background, durable, grads, parse_globs("ignore", ignore))
        return self._engine.save(locate(path, storage_options), options)

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it had one."""
        self._engine.wait()

    def load(
        self,
        path: PathOrFile | Mapping[Any, Any],
        *,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
        resize: Iterable[str] = (),
        skip: Iterable[str] = (),
        only: Iterable[str] | None = None,
        prefer: Prefer = "auto",
        order: Order | None = None,
        missing_ok: bool = False,
        dry_run: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> LoadReport:
        """Restore every entry in place, from a checkpoint of this library or of another tool.

        What is lost without being asked for raises one `ResumeWarning`, before anything changes.

        Args:
            path: A path, an fsspec URL or a binary file object. A run's folder means its newest valid checkpoint.
                A dict in memory, such as a module's state dict, is loaded as the file of that dict would be.
            strict: If False, missing and unexpected weights warn instead of raising, unless no weight matches.
            rename: Saved leading segments or entry names, mapped to today's: `{"fc2": "body"}`.
            resize: Globs of weights that keep the overlap of their old and new shape: `["head.*"]`.
            skip: Globs of entries or weights that keep their live values.
            only: Globs of the entries or weights to restore. Nothing else is touched, not even the global generators.
            prefer: Who wins when a setting or schedule has changed: "checkpoint" or "code". With "auto" saved
                settings and the code's schedule win, with a warning.
            order: For optimizer state without names, the parameters as the saved optimizer had them.
            missing_ok: Return a report with `found=False` if there is no such file. An unreadable one still raises.
            dry_run: Plan, verify and report, but change nothing. It does not warn, and still raises on a mismatch.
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
            only=only,
            prefer=prefer,
            order=order,
            missing_ok=missing_ok,
            dry_run=dry_run,
        )
        if isinstance(path, Mapping):
            return self._engine.load_dict(path, options)
        return self._engine.load(locate(path, storage_options), options)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state on the CPU, to nest in another tool's checkpoint. Its layout is private."""
        return self._engine.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], **options: Unpack[LoadOptions]) -> LoadReport:
        """Like `load`, with its options, from what `state_dict` returned."""
        return self._engine.load_state_dict(state_dict, Options.parse(**options))

    def check(self, device: torch.device | str | int | None = None) -> list[Finding]:
        """Look for what would spoil a resume. Empty if nothing would.

        Args:
            device: Also check that the state would fit in this device's free memory.
        """
        return check(self._engine.registry, device, self._engine.ignore)


AnyState = ResumableState[Any, Any, Any]


def engine_of(state: AnyState) -> Engine:
    """A function, because any public attribute of the state would shadow an entry of that name."""
    return vars(state)["_engine"]
