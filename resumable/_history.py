"""`resumable.history`: each logged value with its step."""

from __future__ import annotations

from typing import Any

from ._format.lazy import realize
from ._format.snapshot import SavedHistory
from ._metrics import saved_steps
from ._opening import open_snapshot
from ._state import AnyState, ResumableState, engine_of
from ._storage import PathOrFile, locate


def history(
    source: AnyState | PathOrFile, *, storage_options: dict[str, Any] | None = None
) -> dict[str, list[tuple[int | None, Any]]]:
    """Each metric's values as `(step, value)` pairs, where the step is `state.step` at the call of `state.log`.

    The step is None for a value that was put into a history by other means, or by a release that kept no steps.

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
