"""`resumable verify`."""

from __future__ import annotations

import sys

from ..._errors import CorruptError
from ..._format.catalog import Catalog
from ..._opening import open_snapshot
from ..._storage import Location
from .text import say


def verify(location: Location) -> str:
    """What can be said of a checkpoint that passes."""
    with open_snapshot(location) as snapshot:
        snapshot.verify()
    if snapshot.info.get("checksums", True):
        return f"{snapshot.name} is sound: every checksum matches."
    return (
        f"{snapshot.name} is complete and well formed. Its format ({snapshot.format}) leaves bytes without a "
        "checksum, so a changed value would go unseen."
    )


def verify_run(folder: Location) -> bool:
    """Report on each checkpoint, newest first, and return whether all are sound. A trainer may be pruning them."""
    catalog = Catalog(folder)
    verdicts: list[bool] = []
    while not verdicts:  # All that were listed may be gone by their turn.
        listed = catalog.scan()
        if not listed:
            raise CorruptError(f"No save to {folder} has been completed. Try again once the run has saved.")
        for checkpoint in reversed(listed):
            try:
                say(verify(catalog.child(checkpoint.name)))
                verdicts.append(True)
            except (CorruptError, OSError) as error:
                if catalog.has_lost(checkpoint.name):
                    continue
                if isinstance(error, OSError):
                    raise
                say(f"resumable: {error}", file=sys.stderr)
                verdicts.append(False)
    return all(verdicts)
