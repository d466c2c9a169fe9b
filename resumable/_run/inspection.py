"""Looking at a run, even while it trains: `resumable.checkpoints` and `resumable.history`."""

from __future__ import annotations

import errno
import html
from dataclasses import dataclass
from os import PathLike
from typing import Any, SupportsIndex, overload

from tqdm import tqdm

from .._format.catalog import Catalog
from .._format.folder import is_sharded_folder
from .._format.lazy import realize
from .._format.snapshot import SavedHistory
from .._metrics import saved_steps
from .._opening import open_snapshot
from .._report import printable
from .._state import AnyState, ResumableState, engine_of
from .._storage import Location, PathOrFile, locate
from . import retention
from .retention import valid_ones


@dataclass(frozen=True)
class CheckpointRecord:
    """One checkpoint of a run. It can be passed wherever a path can.

    Attributes:
        path: Its path or URL.
        step: `state.step` when it was saved.
        epoch: `state.epoch` when it was saved, or None if that was no plain number.
        metrics: The values that were logged for its weights, by name.
        finite: Whether its weights are finite.
        best: Whether it has the best value of the run's `keep_best`.
        size: In bytes.
    """

    path: str
    step: int
    epoch: float | None
    metrics: dict[str, float]
    finite: bool
    best: bool
    size: int

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    def __hash__(self) -> int:
        return hash(self.path)


class CheckpointTable(list[CheckpointRecord]):
    """A list that prints as a table, and whose slices do."""

    @overload
    def __getitem__(self, index: SupportsIndex) -> CheckpointRecord: ...
    @overload
    def __getitem__(self, index: slice) -> CheckpointTable: ...
    def __getitem__(self, index: SupportsIndex | slice) -> CheckpointRecord | CheckpointTable:
        found = super().__getitem__(index)
        return CheckpointTable(found) if isinstance(found, list) else found

    def __repr__(self) -> str:
        if not self:
            return "No checkpoints."
        rows = self._rows()
        *numbers, note, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ([*map(str.rjust, row, numbers), row[-2].ljust(note), row[-1]] for row in rows)
        return "\n".join("  ".join(cells) for cells in lines)

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        head, *body = self._rows()
        return f"<table><thead>{row(head, 'th')}</thead><tbody>{''.join(row(r, 'td') for r in body)}</tbody></table>"

    def _rows(self) -> list[list[str]]:
        metrics = list(dict.fromkeys(name for record in self for name in record.metrics))
        rows = [["step", "epoch", *map(printable, metrics), "size", "note", "name"]]
        for record in self:
            values = [f"{record.metrics[name]:.5g}" if name in record.metrics else "" for name in metrics]
            epoch = "" if record.epoch is None else f"{record.epoch:g}"
            note = ", ".join(["best"] * record.best + ["not finite"] * (not record.finite))
            name = record.path[record.path.rindex("ckpt-") :]
            rows.append([str(record.step), epoch, *values, tqdm.format_sizeof(record.size, "B"), note, name])
        return rows


def checkpoints(folder: str | PathLike[str], *, storage_options: dict[str, Any] | None = None) -> CheckpointTable:
    """The checkpoints in a run's folder, oldest first, as a list of records that prints as a table.

    It takes no lock and writes nothing, so a trainer may be at work. It reads only headers, apart from a checkpoint
    that was once found damaged: that one is verified, and left out if it still is.

    Args:
        folder: A local folder or an fsspec URL.
        storage_options: For the fsspec filesystem.

    Raises:
        FileNotFoundError: There is no such folder.
    """
    catalog = Catalog(locate(folder, storage_options))
    if not catalog.location.is_dir() or is_sharded_folder(catalog.location):
        raise _no_run_folder(catalog.location)
    while True:
        if (table := _tabulate(catalog)) is not None:
            return table


def _tabulate(catalog: Catalog) -> CheckpointTable | None:
    """None if a trainer has pruned a checkpoint meanwhile, as then there is a newer one."""
    listing = catalog.listing()
    found = catalog.scan_rechecked(listing)
    best, table = retention.best(found), CheckpointTable()
    for c in valid_ones(found):
        try:
            size = (listing.get(c.name) or catalog.child(c.name)).size()
        except FileNotFoundError:
            if catalog.has_lost(c.name):
                return None
            raise
        path = catalog.path(c.name)
        table.append(CheckpointRecord(path, c.name.step, c.epoch, dict(c.metrics), c.finite, c == best, size))
    return table


def _no_run_folder(location: Location) -> OSError:
    if location.exists():
        return NotADirectoryError(f"{location} is not a run's folder. Pass the folder that Run was given.")
    return FileNotFoundError(errno.ENOENT, "There is no such folder. Pass the one that Run was given", str(location))


def history(
    source: AnyState | PathOrFile, *, storage_options: dict[str, Any] | None = None
) -> dict[str, list[tuple[int | None, Any]]]:
    """Each metric's values as `(step, value)` pairs, where the step is `state.step` at the call of `state.log`.

    The step is None for a value that was put into a history by other means, or stored without its step.

    Args:
        source: A state, a checkpoint or a run's folder.
        storage_options: For the fsspec filesystem.

    Examples:
        >>> state = ResumableState(step=100)
        >>> state.log(loss=0.5)
        >>> history(state)
        {'loss': [(100, 0.5)]}
    """
    if isinstance(source, ResumableState):
        log = engine_of(source).metrics
        return {name: _paired(log.steps(name), records) for name, records in log.histories.items()}
    with open_snapshot(locate(source, storage_options), verify=False) as snapshot:
        steps = saved_steps(snapshot)
        saved = {
            name.removeprefix("metrics/"): e for name, e in snapshot.entries.items() if isinstance(e, SavedHistory)
        }
        return {name: _paired(steps.get(name), realize(entry.records)) for name, entry in saved.items()}


def _paired(steps: list[int | None] | None, records: Any) -> list[tuple[int | None, Any]]:
    values = records.tolist() if hasattr(records, "tolist") else records
    return list(zip(steps or [None] * len(values), values, strict=True))
