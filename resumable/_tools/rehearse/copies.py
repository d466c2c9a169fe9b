"""Copies of the user's logs that a script replaces or deletes, and their return. Imports only the standard library."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from . import peers
from .journal import Plan, Tail

SUFFIX = ".copy"  # Of a folder among the marks. It holds the file, and a note of where that came from.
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


def look_for_real_runs(plan: Plan) -> None:
    """One may begin and end during the rehearsal. What it has written must then stay."""
    note = plan.marks / _SCRIPTS
    if note.exists() and not all(map(peers.is_rehearsed, peers.runs_of(set(Tail(note))))):
        (plan.marks / _REAL_RUN).touch()


def put_back(plan: Plan) -> list[str]:
    """Returns a note for each file whose place is taken. That one is moved out of the scratch folder instead."""
    look_for_real_runs(plan)
    notes, in_use, spare = [], peers.files_being_written(), None
    for folder in sorted(plan.marks.glob(f"*{SUFFIX}")):
        name, inode = json.loads((folder / "origin").read_text())
        copy, path = folder / "file", Path(name)
        try:
            _restore(copy, path, inode, is_in_use=name in in_use or (plan.marks / _REAL_RUN).exists())
        except OSError as error:
            spare = spare or Path(tempfile.mkdtemp(prefix="not-put-back-", dir=Path(plan.scratch).parent))
            kept = copy.rename(spare / (folder.stem if os.path.lexists(spare / path.name) else path.name))
            notes.append(f"Could not put back {path}: {error.strerror or error}. Your version is now {kept}.")
    return notes


def _restore(copy: Path, path: Path, inode: int, *, is_in_use: bool) -> None:
    """Into the same file if that is still there, for the sake of its owner and its other names."""
    if Path(os.path.realpath(path.parent)) != path.parent:
        raise OSError("its folder has become a link")
    with suppress(FileNotFoundError):
        ours, found = copy.lstat(), path.lstat()
        if (ours.st_size, ours.st_mtime_ns, inode) == (found.st_size, found.st_mtime_ns, found.st_ino):
            return
        if is_in_use:
            raise OSError("another process may have written it")
        if found.st_ino != inode or copy.is_symlink() or path.is_symlink() or not os.access(path, os.W_OK):
            path.unlink()
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(copy, path, follow_symlinks=False)
    with suppress(PermissionError):  # Only its owner may set a file's times.
        shutil.copystat(copy, path, follow_symlinks=False)
