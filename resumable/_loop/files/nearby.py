"""The files near the run's folder and the working directory, and which of them have been written."""

from __future__ import annotations

import math
import os
import re
import sys
import tempfile
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

from ..._storage import LocalPath, Location
from .handles import all_open, identity_of, key_of_path

_CACHE = re.compile(r"^\.|cache|^torchinductor", re.IGNORECASE)  # A folder's name.
OF_OTHERS = re.compile(r"\.(log|out|err|wandb)$|tfevents|^\.|^ckpt-\d+-")  # Logs, and other runs' checkpoints.
_OF_TOOLS = re.compile(r"^\.|^__pycache__$|^torchinductor")  # The caches that are never looked into.
_MOST_SEARCHED = 1000  # Of the files and folders around the run.


def folders_around(location: Location) -> list[Path]:
    return [*([Path(location.identity).parent] if isinstance(location, LocalPath) else []), Path.cwd().resolve()]


def local_folder(run: Location, name: str) -> Path:
    """For what is known of this machine's files: in the run's folder or, if that is remote, in the temporary one."""
    if isinstance(run, LocalPath):
        return Path(run.identity, name).resolve()
    return Path(tempfile.gettempdir(), f"resumable{name}-{key_of_path(run.address)}").resolve()


def is_near(path: str, folders: Iterable[Path]) -> bool:
    return any(map(Path(path).is_relative_to, folders))


def way_to(path: str, folder: str | Path) -> str:
    """Relative if it is in the folder, so that it stays the same where the whole folder has moved."""
    return os.path.relpath(path, folder) if Path(path).is_relative_to(folder) else path


def start_of_the_process() -> float:
    with suppress(psutil.Error, OSError):  # Some containers hide it.
        start = float(psutil.Process().create_time())
        if sys.platform == "linux":  # It counts from the boot, whose time it gives only to the second.
            start += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
        return start
    return math.inf


def times_around(folders: Iterable[Path]) -> dict[str, float]:
    """By path, when each file and folder in and below these folders was last written."""
    times = {}
    for entry in islice(_nearest_first(folders), _MOST_SEARCHED):
        with suppress(OSError):
            if entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False):
                times[entry.path] = entry.stat().st_mtime
    return times


def finished_among(paths: Iterable[str]) -> list[str]:
    """Without what is open, and what others write."""
    own, in_use = (path for path in paths if not OF_OTHERS.search(os.path.basename(path))), all_open()
    return [path for path in own if identity_of(path) not in in_use]


def written_since(moment: float, folders: Collection[Path]) -> list[str]:
    """Of the files outside caches."""
    written = (path for path, at in times_around(folders).items() if at >= moment)
    return finished_among(path for path in written if os.path.isfile(path) and not is_in_a_cache(path, folders))


def is_in_a_cache(path: str, roots: Iterable[Path]) -> bool:
    root = next((root for root in roots if Path(path).is_relative_to(root)), Path(path).anchor)
    return any(map(_CACHE.search, Path(path).relative_to(root).parent.parts))


def _nearest_first(roots: Iterable[Path]) -> Iterator[os.DirEntry[str]]:
    """Caches come last."""
    folders, caches = deque(dict.fromkeys(map(str, roots))), deque[str]()
    while folders or caches:
        with suppress(OSError), os.scandir((folders or caches).popleft()) as entries:
            for entry in islice(entries, _MOST_SEARCHED // 4):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not _OF_TOOLS.search(entry.name):
                    (caches if _CACHE.search(entry.name) else folders).append(entry.path)
