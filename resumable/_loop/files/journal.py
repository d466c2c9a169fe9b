"""What was at some paths before they were changed. It is on disk, so that the next start can undo a killed repeat.

Each path has a folder with a record and a copy, which gets its name in one step. Of several ranks that write one path,
only the first gets that name, and its copy is complete before any of them writes.

Only what the repeat has written is ever replaced. Where that is in doubt, both versions are kept.

The journal is `.repeat` in the run's folder or, with a URL for a folder, in the system's temporary one. Versions that
are kept go to `.repeat-kept`.
"""

from __future__ import annotations

import json
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from xxhash import xxh3_128, xxh3_128_hexdigest

from ..._errors import warn
from ..._storage.disk import make_folders, sync_file, sync_folder

JOURNAL = ".repeat"
_RECORD, _COPY, _WRITTEN, _UNFINISHED = "record", "copy", "written", "unfinished-"
_KEPT = "-kept"  # Ends the name of the folder, beside the journal, for versions that have no other place.
_CHUNK = 1 << 20

Kind = Literal["nothing", "file", "folder", "link", "other"]


def kind_at(path: str) -> Kind:
    try:
        mode = os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return "nothing"
    return (
        "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "link" if stat.S_ISLNK(mode) else "other"
    )


def version_at(path: str) -> list[int]:
    """Differs once the file has been written or replaced."""
    with suppress(OSError):
        status = os.lstat(path)
        return [status.st_ino, status.st_mtime_ns, status.st_size]
    return []


def digest_of(path: str | Path, length: int) -> str:
    """Of the start of a file."""
    hasher = xxh3_128()
    with open(path, "rb") as file:
        for start in range(0, length, _CHUNK):
            hasher.update(file.read(min(_CHUNK, length - start)))
    return hasher.hexdigest()


def starts_with(path: str | Path, start: str | Path) -> bool:
    """Whether one file begins with all of another."""
    length = os.path.getsize(start)
    return os.path.getsize(path) >= length and digest_of(path, length) == digest_of(start, length)


def is_made_here(status: os.stat_result, inode: int) -> bool:
    """Of a record that holds its own `inode`. One that was copied or downloaded must not write anywhere."""
    return status.st_ino == inode and (not hasattr(os, "getuid") or status.st_uid == os.getuid())


def _content_at(path: str) -> str:
    """Unlike a version, it stays the same when the script copies times to the file."""
    kind = kind_at(path)
    return digest_of(path, os.path.getsize(path)) if kind == "file" else os.readlink(path) if kind == "link" else kind


@dataclass
class Former:
    """What was at one path."""

    path: str
    kind: Kind
    target: str  # Of a link.
    rank: int
    inode: int  # Of its folder in the journal.
    folder_time: float  # When a name had last come or gone in the folder that holds the path.
    lent: list[int] | None = None  # The repeat's version, if the script was left with that.

    @property
    def is_superseded(self) -> bool:
        """Whether the script has written the file since the repeat."""
        return self.lent is not None and kind_at(self.path) != "folder" and version_at(self.path) not in (self.lent, [])


class Journal:
    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.folder, self._rank, self._ranks = folder, rank, ranks
        self.formers: dict[str, Former] = {}  # By path, those that this process is to put back.

    def recover(self) -> list[Former]:
        """Put back what a killed process of this rank had changed, and give its records."""
        for entry in sorted(self.folder.iterdir()) if self.folder.is_dir() else ():
            with suppress(FileNotFoundError):  # Another rank has dealt with it.
                if entry.name.startswith(_UNFINISHED):
                    shutil.rmtree(entry, ignore_errors=True)
                elif (former := self._read(entry)) is None:
                    warn(f"{entry} has a file that an interrupted resume had set aside. It was made in another place "
                         "or by another user, so it is not put back. Take what you need, and delete it.")  # fmt: skip
                elif former.rank % self._ranks == self._rank:
                    self.formers[former.path] = former
        found = list(self.formers.values())
        for former in (former for former in found if former.lent is None):
            self._spare_later_writes(former)
        self.put_back(list(self.formers.values()))
        return found

    def _spare_later_writes(self, former: Former) -> None:
        """Anyone may have written the file since the kill."""
        path, entry = former.path, self._entry(former.path)
        if self.is_anothers(former):
            if kept := self.give_up(former):
                warn(f"{path} was changed after an interrupted resume, and stays so. Its former content is in {kept}.")
        elif kind_at(path) == "file" and not (entry / _WRITTEN).exists():
            holds_news = not starts_with(entry / _COPY, path) if former.kind == "file" else os.path.getsize(path) > 0
            if holds_news:
                _copy(path, kept := place_to_keep(self.folder, path))
                warn(f"{path} was open as a resume was interrupted, and is put back. What it held is in {kept}.")

    def _read(self, entry: Path) -> Former | None:
        status, text = entry.stat(), (entry / _RECORD).read_bytes()
        with suppress(ValueError, TypeError):
            former = Former(**json.loads(text))
            return former if is_made_here(status, former.inode) else None
        return None

    def keep(self, path: str, folder_time: float) -> None:
        """Before the path is changed. Only the first call makes a copy."""
        kind = kind_at(path)
        if path in self.formers:
            (self._entry(path) / _WRITTEN).unlink(missing_ok=True)
        if path in self.formers or kind == "other" or Path(path).is_relative_to(self.folder):
            return
        make_folders(str(self.folder))
        unfinished = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.folder))
        target = os.readlink(path) if kind == "link" else ""
        former = Former(path, kind, target, self._rank, unfinished.stat().st_ino, folder_time)
        try:
            if kind == "file":
                _copy(path, unfinished / _COPY)
            _write_record(former, unfinished)
            unfinished.rename(self._entry(path))
        except OSError:
            shutil.rmtree(unfinished, ignore_errors=True)
            if not self._entry(path).exists():
                raise
        else:
            sync_folder(str(self.folder))
            self.formers[path] = former

    def note_content(self, path: str) -> None:
        """Once the repeat has finished writing it."""
        if path in self.formers and self.formers[path].lent is None:
            with suppress(OSError):
                (self._entry(path) / _WRITTEN).write_bytes(os.fsencode(_content_at(path)))

    def is_anothers(self, former: Former) -> bool:
        """Whether something else has written the path since the repeat had finished with it."""
        with suppress(OSError):
            written = os.fsdecode((self._entry(former.path) / _WRITTEN).read_bytes())
            return kind_at(former.path) in ("file", "link") and _content_at(former.path) != written
        return False

    def give_up(self, former: Former) -> Path | None:
        """Leave the path as it is. Gives the place of the former content, if that would be lost."""
        kept, copy = None, self.copy_of(former)
        if former.kind == "file" and not (kind_at(former.path) == "file" and starts_with(former.path, copy)):
            kept = copy.rename(place_to_keep(self.folder, former.path))
        self.forget([former])
        return kept

    def copy_of(self, former: Former) -> Path:
        return self._entry(former.path) / _COPY

    def lend(self, former: Former) -> None:
        """Leave the repeat's version in place for now."""
        former.lent = version_at(former.path)
        _write_record(former, self._entry(former.path))

    def put_back(self, formers: list[Former]) -> None:
        due = sorted((former for former in formers if not former.is_superseded), key=lambda former: former.path)
        for former in reversed(due):
            (self._entry(former.path) / _WRITTEN).unlink(missing_ok=True)
            _clear(former)
        for former in due:
            if former.kind != "nothing":
                os.makedirs(former.path if former.kind == "folder" else os.path.dirname(former.path), exist_ok=True)
            if former.kind == "file":
                _copy(self.copy_of(former), former.path)
                if former.lent is not None:  # It is of a later step than the saves since, too.
                    with suppress(OSError):
                        os.utime(former.path, ns=(time.time_ns(),) * 2)
            elif former.kind == "link":
                os.symlink(former.target, former.path)
        self.forget(formers)

    def forget(self, formers: list[Former]) -> None:
        for former in formers:
            entry = self._entry(self.formers.pop(former.path).path)
            shutil.rmtree(entry.rename(entry.with_name(_UNFINISHED + entry.name)), ignore_errors=True)

    def tidy(self) -> None:
        """Remove the folder if it is empty. No rank may be writing."""
        with suppress(OSError):
            self.folder.rmdir()

    def _entry(self, path: str) -> Path:
        return self.folder / xxh3_128_hexdigest(os.fsencode(path), seed=self.folder.stat().st_ino)


def place_to_keep(journal: Path, path: str) -> Path:
    """A new one, for a version of this file that cannot go back."""
    make_folders(folder := f"{journal}{_KEPT}")
    return Path(tempfile.mkdtemp(prefix="", dir=folder), os.path.basename(path))


def _clear(former: Former) -> None:
    """Remove what is in the way. A file stays, to be filled in place, since the script may have it open."""
    now = kind_at(former.path)
    if now == "folder" and former.kind != "folder":
        with suppress(OSError):  # It holds something that is to stay.
            os.rmdir(former.path)
    elif now == "link" or (now == "file" and (former.kind != "file" or not _may_fill(former.path))):
        os.unlink(former.path)


def _may_fill(path: str) -> bool:
    return os.access(path, os.W_OK) and os.stat(path).st_nlink == 1  # Or another name would get the content too.


def _copy(source: str | Path, target: str | Path) -> None:
    with open(source, "rb") as old, open(target, "wb") as new:
        shutil.copyfileobj(old, new)
        new.flush()
        sync_file(new.fileno())
    with suppress(OSError):  # Not every filesystem takes times and permissions.
        shutil.copystat(source, target)


def _write_record(former: Former, entry: Path) -> None:
    with open(entry / _UNFINISHED, "w") as file:
        json.dump(asdict(former), file)
        file.flush()
        sync_file(file.fileno())
    os.replace(file.name, entry / _RECORD)
    sync_folder(str(entry))
