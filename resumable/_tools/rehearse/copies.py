"""Copies of the user's logs that a script replaces or deletes, and their return. Imports only the standard library."""

from __future__ import annotations

import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from . import peers
from .journal import Plan, Tail

SUFFIX = ".copy"  # Of a folder among the marks. It holds the file, a note of where that came from, and later versions.
_VERSION = "version-"
_SCRIPTS, _REAL_RUN = "scripts", "real-run"  # Among the marks: those that have replaced a file, and that one has run.


def keep(file: Path, folder: Path, scripts: Iterable[str]) -> None:
    """Of two processes that get here, the first has the user's version. A run of one of `scripts` may write it."""
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    (draft / "origin").write_text(json.dumps([str(file), file.lstat().st_ino]))
    with (folder.parent / _SCRIPTS).open("a") as note:
        note.writelines(f"{json.dumps(script)}\n" for script in scripts)
    try:
        shutil.copy2(file, draft / "file", follow_symlinks=False)
        draft.rename(folder)
    except OSError:
        if not folder.exists():
            raise


def keep_version(folder: Path, occasion: str) -> None:
    """Of a file that has a copy already, once for each occasion. Any program may have written to it since."""
    path, version = _origin(folder)[0], folder / f"{_VERSION}{occasion}"
    if version.exists() or path.is_symlink() or not path.is_file() or not path.stat().st_size:
        return
    if (copy := folder / "file").is_symlink() or not filecmp.cmp(path, copy, shallow=False):
        shutil.copy2(path, version)


def look_for_real_runs(plan: Plan) -> None:
    """One may begin and end during the rehearsal. What it has written must then stay."""
    note = plan.marks / _SCRIPTS
    if note.exists() and not all(map(peers.is_rehearsed, peers.runs_of(set(Tail(note))))):
        (plan.marks / _REAL_RUN).touch()


def put_back(plan: Plan) -> list[str]:
    """Returns notes on what is moved out of the scratch folder: the later versions, and files whose place is taken."""
    look_for_real_runs(plan)
    notes, in_use, spare = [], peers.files_being_written(), _Spare(Path(plan.scratch).parent)
    for folder in sorted(plan.marks.glob(f"*{SUFFIX}")):
        path = _origin(folder)[0]
        try:
            _restore(folder, is_in_use=str(path) in in_use or (plan.marks / _REAL_RUN).exists())
        except OSError as error:
            kept = spare.take(folder / "file", path.name)
            notes.append(f"Could not put back {path}: {error.strerror or error}. Your version is now {kept}.")
    versions = sorted(plan.marks.glob(f"*{SUFFIX}/{_VERSION}*"), key=os.path.getmtime)
    names = [_origin(version.parent)[0].name for version in versions]
    for version, name in zip(versions, names, strict=True):
        spare.take(version, name)
    if names:
        files = names[0] + " and others" * (len(set(names)) > 1)
        notes.append(f"Kept your {files}. What was written there during the rehearsal is in {spare.folder}.")
    return notes


class _Spare:
    """A folder that outlasts the rehearsal. It is made only for its first file."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent

    @cached_property
    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="kept-by-resumable-", dir=self._parent))

    def take(self, file: Path, name: str) -> Path:
        places = (self.folder / f"{number}-{name}" for number in count(1))
        return file.rename(next(place for place in places if not os.path.lexists(place)))


def _origin(folder: Path) -> tuple[Path, int]:
    """With the file's inode."""
    name, inode = json.loads((folder / "origin").read_text())
    return Path(name), inode


def _restore(folder: Path, *, is_in_use: bool) -> None:
    """Into the same file if that is still there, for the sake of its owner and its other names."""
    copy, (path, inode) = folder / "file", _origin(folder)
    if Path(os.path.realpath(path.parent)) != path.parent:
        raise OSError("its folder has become a link")
    with suppress(FileNotFoundError):
        ours, found = copy.lstat(), path.lstat()
        if (ours.st_size, ours.st_mtime_ns, inode) == (found.st_size, found.st_mtime_ns, found.st_ino):
            return
        if is_in_use:
            raise OSError("another process may have written it")
        keep_version(folder, "end")
        if found.st_ino != inode or copy.is_symlink() or path.is_symlink() or not os.access(path, os.W_OK):
            path.unlink()
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(copy, path, follow_symlinks=False)
    with suppress(PermissionError):  # Only its owner may set a file's times.
        shutil.copystat(copy, path, follow_symlinks=False)
