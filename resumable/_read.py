"""`resumable.read`: a checkpoint as plain nested data."""

from __future__ import annotations

from typing import Any

from ._foreign.natural import natural
from ._format.lazy import realize
from ._opening import open_snapshot
from ._storage import PathOrFile, locate


def read(path: PathOrFile, *, storage_options: dict[str, Any] | None = None) -> Any:
    """A checkpoint's nested data on the CPU, whatever wrote it. No code that it names is imported or run.

    Another tool's file comes back in its own nesting: a pickled module or optimizer as its state dict, and any other
    unknown object as a dict of its fields. In a file from this library each entry is a key, modules and optimizers
    are in torch's layout, and the histories are under "metrics".

    Args:
        path: A file or a folder, as a path or an fsspec URL, or a binary file object.
        storage_options: Passed to fsspec for a URL.
    """
    with open_snapshot(locate(path, storage_options)) as snapshot:
        data = realize(natural(snapshot))
        snapshot.verify()
    return data
