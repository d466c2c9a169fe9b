"""Calls that do not fit the checkpoints that they name."""

from contextlib import suppress

from ..._errors import MismatchError, UnsupportedError
from ..._format.catalog import parse
from ..._format.snapshot import Snapshot
from ..._storage import Location


class UsageError(MismatchError, ValueError):
    """The call cannot be carried out as given. Nothing was written."""


def require_apart(source: Location, snapshot: Snapshot, target: Location) -> None:
    """Refuse a target that is the checkpoint opened from `source`, one of its files, or any checkpoint of a run."""
    checkpoint = source
    if snapshot.name != str(source) and source.is_dir():  # A run's folder, which may hold other files too.
        checkpoint = source.child(snapshot.name.replace("\\", "/").rpartition("/")[2])
    replaced = [target.identity]
    if checkpoint.is_dir() and target.exists():
        with suppress(UnsupportedError):  # An open file lies in no folder.
            replaced.append(target.parent.identity)
            if not snapshot.foreign:  # Our shards lie one folder down.
                replaced.append(target.parent.parent.identity)
    if source.identity == target.identity or checkpoint.identity in replaced:
        raise UsageError(f"Writing {target} would lose the original, {snapshot.name}. Give the result another name.")
    if parse(target.name) and target.exists():
        raise UsageError(f"Writing {target} would lose a checkpoint of a run. Give the result another name.")
