"""The files near the run's folder and the working directory, and which of them have been written."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..._storage import LocalPath, Location
from .handles import all_open, identity_of

CACHE = re.compile(r"^\.|cache|^torchinductor", re.IGNORECASE)  # A folder's name.
OF_OTHERS = re.compile(r"\.(log|out|err|wandb)$|tfevents|^\.|^ckpt-\d+-")  # Logs, and other runs' checkpoints.
_MOST_SEARCHED = 1000  # Of the files and folders around the run.


def folders_around(location: Location) -> list[Path]:
    return [*([Path(location.identity).parent] if isinstance(location, LocalPath) else []), Path.cwd().resolve()]


def written_since(moment: float, folders: Iterable[Path]) -> Iterator[str]:
    """The files in and below these folders, without those that are open."""
    in_use = all_open()
    for entry in islice(_nearest_first(folders), _MOST_SEARCHED):
        with suppress(OSError):
            is_written = entry.is_file(follow_symlinks=False) and entry.stat().st_mtime >= moment
            if is_written and not OF_OTHERS.search(entry.name) and identity_of(entry.path) not in in_use:
                yield entry.path


def _nearest_first(roots: Iterable[Path]) -> Iterator[os.DirEntry[str]]:
    folders = list(dict.fromkeys(map(str, roots)))
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MOST_SEARCHED // 4):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not CACHE.search(entry.name):
                    folders.append(entry.path)
