"""Keeping the files that a script replaces or deletes, and their return. Imports only the standard library.

Another program may add to a file just after it has been copied. So the file itself is kept, by a hard link, and a
script that would change it in place gets a stand-in. Only where no link can be made, and never of a log, is it a copy.

- If `TMPDIR` is on another filesystem, the links lie in a hidden folder on the file's own until the rehearsal ends.
  What is set aside stays on that filesystem if it is over 1 GiB.
- The script is stopped before it replaces a log that no link can keep: another user's, or one on a disk without links.
- If a real run has begun meanwhile, or a file's place is taken, the user's version is not put back, and stays kept.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path

from . import peers
from .files import Harm
from .journal import Plan, Tail

# Each path has a folder on the shelf, with a note of that path, the user's file, and later versions.
_ORIGIN, _USERS, _VERSION, _DRAFT = "origin", "file", "version-", "draft-"
_STAYS = "stays"  # Beside the user's file, if the script's change to it is not to be undone.
_FIRST = "first-of-"  # With the inode of a file or its stand-in. It holds that of the first file which they stand for.
_SCRIPTS, _REAL_RUN = "scripts", "real-run"  # Among the marks: those that have replaced a file, and that one has run.
_FOLDER = ".folder"  # The suffix of a mark that holds the mode and the path of a folder which the script has removed.
_NAMED = 4  # Files, in a note.
_CHUNK, LARGEST_COPY = 1 << 20, 1 << 30  # In bytes.


def shelf_for(scratch: Path, project: Path) -> Path:
    """On the project's filesystem, since a link cannot leave it. It is made only for its first file."""
    is_apart = scratch.stat().st_dev != project.stat().st_dev and os.access(project, os.W_OK)
    return (project if is_apart else scratch) / f".{scratch.name}"


def is_kept(path: Path, plan: Plan) -> bool:
    return is_on_a_shelf(path, plan) and not path.name.startswith(_DRAFT)


def is_on_a_shelf(path: Path, plan: Plan) -> bool:
    return os.path.basename(plan.shelf) in path.parts


def folder_for(file: Path, key: str, plan: Plan) -> Path:
    """For a file on yet another filesystem it is a link, to a shelf in the highest folder there that can be written."""
    folder, device = Path(plan.shelf, key), file.parent.stat().st_dev
    if device != folder.parents[1].stat().st_dev and not os.path.lexists(folder):
        above = [it for it in file.parents if it.stat().st_dev == device and os.access(it, os.W_OK)]
        with suppress(IndexError, OSError):  # Another rank may be first.
            (apart := above[-1] / folder.parent.name / key).mkdir(parents=True, exist_ok=True)
            folder.parent.mkdir(exist_ok=True)
            folder.symlink_to(apart)
    return folder


def has_users(folder: Path) -> bool:
    return os.path.lexists(folder / _USERS)


def goes_back(folder: Path) -> bool:
    return has_users(folder) and not (folder / _STAYS).exists()


def note_folder(folder: Path, mark: Path) -> None:
    """It may be empty, and so not come back with a file."""
    with suppress(FileNotFoundError):  # Another rank has just deleted it.
        mark.with_suffix(_FOLDER).write_bytes(b"%o %b" % (folder.stat().st_mode, os.fsencode(folder)))


def set_aside(file: Path, folder: Path, harm: Harm, *, may_copy: bool) -> bool:
    """Like `keep`, for a file whose change is to stay."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _STAYS).touch()
    return keep(file, folder, harm, is_users=True, may_copy=may_copy)


def take_back_deletions(plan: Plan) -> None:
    """What has been set aside and left a gap is to go back after all."""
    for folder, path in _origins(plan).items():
        if not os.path.lexists(path):
            (folder / _STAYS).unlink(missing_ok=True)


def _origins(plan: Plan) -> dict[Path, Path]:
    return {note.parent: Path(os.fsdecode(note.read_bytes())) for note in Path(plan.shelf).glob(f"*/{_ORIGIN}")}


def note_scripts(plan: Plan, scripts: Iterable[str]) -> None:
    """A real run of one of these may write what the rehearsed one replaces."""
    with (plan.marks / _SCRIPTS).open("a") as note:
        note.writelines(f"{json.dumps(script)}\n" for script in scripts)


def keep(file: Path, folder: Path, harm: Harm, *, is_users: bool = False, may_copy: bool = True) -> bool:
    """Just before the harm is done. Returns whether the file itself is kept, and not a copy.

    Of two processes that get here, the first has the user's version.
    """
    kept = _place_for(file, folder, is_users=is_users)
    # What need not go back is edited where it is, since processes may share it under a lock.
    need_not_go_back = (folder / _STAYS).exists() if is_users else not _is_same(file, folder / _USERS)
    is_edited_in_place = harm is Harm.EDIT and need_not_go_back
    with suppress(FileNotFoundError):  # Another rank has just deleted it.
        if not is_edited_in_place and (_link(file, kept) or _is_same(file, kept)):
            is_spared = harm is Harm.UNLINK or not (file.lstat().st_size or _is_same(file, folder / _USERS))
            if not is_spared and (file.is_symlink() or os.access(file, os.W_OK)):
                _put_stand_in(file, folder, is_empty=harm is Harm.EMPTY)
            return True
        if not may_copy:
            return False
        shutil.copy2(file, draft := _draft(folder), follow_symlinks=False)
        if not os.path.lexists(kept):
            draft.rename(kept)
    return False


def keep_part(file: Path, folder: Path, content: bytes) -> None:
    place = _place_for(file, folder, is_users=False)
    _draft(folder, content).rename(place)


def _place_for(file: Path, folder: Path, *, is_users: bool) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if not has_users(folder):
        _draft(folder, os.fsencode(file)).replace(folder / _ORIGIN)
    return folder / (_USERS if is_users else f"{_VERSION}{time.time_ns()}-{os.getpid()}")


def _draft(folder: Path, content: bytes | None = None) -> Path:
    draft = folder / f"{_DRAFT}{os.urandom(8).hex()}"
    if content is not None:
        draft.write_bytes(content)
    return draft


def _link(file: Path, name: Path) -> bool:
    """Not to a file that no stand-in could replace, or that would get another owner so."""
    if sys.platform == "win32" or file.lstat().st_uid != os.getuid() or not os.access(file.parent, os.W_OK):
        return False
    with suppress(OSError):
        os.link(file, name, follow_symlinks=False)
        return True
    return False


def _put_stand_in(file: Path, folder: Path, *, is_empty: bool) -> None:
    old, draft = file.lstat(), _draft(folder, b"" if is_empty else None)
    (shutil.copymode if is_empty else shutil.copy2)(file, draft, follow_symlinks=False)
    _link(draft, _draft(folder))  # So that no other file gets its inode, whoever deletes it.
    first = _first_of(folder, old) or str(old.st_ino).encode()
    for status in (old, draft.lstat()):
        _draft(folder, first).replace(folder / f"{_FIRST}{status.st_ino}")
    draft.replace(file)


def replaced_by(file: Path, folder: Path) -> Callable[[os.stat_result], bool] | None:
    """If it is a stand-in: a test for the files that it stands for."""
    if not file.exists() or (first := _first_of(folder, now := file.stat())) is None:
        return None
    return lambda old: old.st_dev == now.st_dev and old.st_ino != now.st_ino and _first_of(folder, old) == first


def _first_of(folder: Path, status: os.stat_result) -> bytes | None:
    with suppress(FileNotFoundError):
        return (folder / f"{_FIRST}{status.st_ino}").read_bytes()
    return None


def look_for_real_runs(plan: Plan) -> None:
    """One may begin and end during the rehearsal. What it has written must then stay."""
    note = plan.marks / _SCRIPTS
    if note.exists() and not all(map(peers.is_rehearsed, peers.runs_of(set(Tail(note))))):
        (plan.marks / _REAL_RUN).touch()


def put_back(plan: Plan) -> list[str]:
    """Returns notes on what is moved off the shelf: later versions, files whose place is taken, and those set aside."""
    look_for_real_runs(plan)
    paths = _origins(plan)
    in_use, failures = peers.files_being_written(), dict[Path, object]()
    _remake_folders(plan)
    for folder in filter(goes_back, paths):
        try:
            _restore(folder, paths[folder], is_in_use=str(paths[folder]) in in_use or (plan.marks / _REAL_RUN).exists())
        except OSError as error:
            failures[folder] = error.strerror or error
    # A version that is still being written may be neither dropped, nor copied to another filesystem.
    in_use = peers.files_being_written() if paths else in_use
    busy = {folder for folder, path in paths.items() if f"{path} (deleted)" in in_use}
    aside = {folder: path for folder, path in paths.items() if _is_set_aside(folder, path, is_busy=folder in busy)}
    is_much = sum((folder / _USERS).lstat().st_size for folder in aside) > LARGEST_COPY
    shelves = (folder.resolve().parent for folder in busy.union(aside if is_much else ()))
    apart = [shelf for shelf in shelves if not shelf.is_relative_to(plan.scratch)]
    spare, notes, names = _Spare(Path(min(apart, default=plan.scratch)).parent), [], []
    for folder, path in sorted(paths.items(), key=lambda pair: pair[1]):
        versions = sorted(folder.glob(f"{_VERSION}*"))
        for version, following in pairwise([*versions, path]):
            if folder in busy or not any(_adds_nothing(version, other) for other in (following, folder / _USERS)):
                spare.take(version, path.name)
                names.append(path.name)
        if folder in failures:
            kept = spare.take(folder / _USERS, path.name)
            notes.append(f"Could not put back {path}: {failures[folder]}. Your version is now {kept}.")
    if names:
        notes.append(f"Kept your {_some(names)}. What was written there during the rehearsal is in {spare.folder}.")
    if aside:
        notes.append(_hand_back(aside, spare.folder / "yours", Path(plan.project)))
    for shelf in {*(folder.resolve().parent for folder in Path(plan.shelf).glob("*")), Path(plan.shelf)}:
        shutil.rmtree(shelf, ignore_errors=True)
    return notes


def _remake_folders(plan: Plan) -> None:
    for mark in plan.marks.glob(f"*{_FOLDER}"):
        mode, _, folder = os.fsdecode(mark.read_bytes()).partition(" ")
        with suppress(OSError):  # Its place is taken.
            if os.path.realpath(folder) == folder:
                os.makedirs(folder, exist_ok=True)
                os.chmod(folder, int(mode, 8))


def _is_set_aside(folder: Path, path: Path, *, is_busy: bool) -> bool:
    """Not if the script has made the same again."""
    if goes_back(folder) or not has_users(folder):
        return False
    if (users := folder / _USERS).is_symlink():
        return not path.is_symlink() or path.readlink() != users.readlink()
    return is_busy or not (os.path.lexists(path) and _adds_nothing(users, path))


def _hand_back(aside: dict[Path, Path], tree: Path, project: Path) -> str:
    """Each goes to its own path within the tree. Returns a note on it."""
    shown = {folder: path.relative_to(project) if project in path.parents else path for folder, path in aside.items()}
    for folder, path in shown.items():
        (place := tree / path.relative_to(path.anchor)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / _USERS, place)
    by_deed: dict[str, list[str]] = {}
    for folder, path in sorted(shown.items(), key=lambda pair: pair[1]):
        by_deed.setdefault("changed" if os.path.lexists(aside[folder]) else "moved or deleted", []).append(str(path))
    deeds = ", and has ".join(f"{deed} {_some(names)}" for deed, names in by_deed.items())
    return f"The script has {deeds}. That stays. What you had there is in {tree}."


def _some(names: list[str]) -> str:
    shown, others = (distinct := list(dict.fromkeys(names)))[:_NAMED], distinct[_NAMED:]
    return ", ".join(shown) + f" and {len(others):,} more" * bool(others)


class _Spare:
    """A folder that outlasts the rehearsal. It is made only for its first file."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent

    @cached_property
    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="kept-by-resumable-", dir=self._parent))

    def take(self, file: Path, name: str) -> Path:
        places = (self.folder / f"{number}-{name}" for number in count(1))
        return Path(shutil.move(file, next(place for place in places if not os.path.lexists(place))))


def _is_same(one: Path, other: Path) -> bool:
    return os.path.lexists(one) and os.path.lexists(other) and os.path.samestat(one.lstat(), other.lstat())


def _adds_nothing(version: Path, other: Path) -> bool:
    """Whether the other begins with all that it holds."""
    if version.is_symlink() or not version.stat().st_size or _is_same(version, other):
        return True
    if other.is_symlink() or not other.is_file():
        return False
    with suppress(OSError), version.open("rb") as ours, other.open("rb") as theirs:
        return all(chunk == theirs.read(len(chunk)) for chunk in iter(lambda: ours.read(_CHUNK), b""))
    return False


def _restore(folder: Path, path: Path, *, is_in_use: bool) -> None:
    """The file itself goes back, with its other names. Where no link can be made, its content does."""
    users = folder / _USERS
    if Path(os.path.realpath(path.parent)) != path.parent:
        raise OSError("its folder has become a link")
    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_same(users, path) or _link(users, path):
        return
    if is_in_use and os.path.lexists(path):
        raise OSError("another process may have written it")
    if (
        (path.is_file() or path.is_symlink())
        and keep(path, folder, Harm.UNLINK)
        and _link(users, draft := _draft(folder))
    ):
        draft.replace(path)
        return
    if os.path.lexists(path) and (users.is_symlink() or path.is_symlink() or not os.access(path, os.W_OK)):
        path.unlink()
    shutil.copyfile(users, path, follow_symlinks=False)
    with suppress(PermissionError):  # Only its owner may set a file's times.
        shutil.copystat(users, path, follow_symlinks=False)
