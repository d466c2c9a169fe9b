"""The rule for what a script may do to files outside the scratch folder. Imports only the standard library.

It may make new files, but no checkpoint once it trains. It may not change a file of the user's that may hold state.
Any other that it replaces or deletes, such as a log, is kept first and put back after the rehearsal.
The change to a cache, to data or to a tool's records stays, and the user's version is set aside.
Another program may be adding to a log, so each version of one is kept, whoever has made it.
The guard asks within the script's process, and the warden asks for every system call. Each asks before the deed.

A program keeps the files of a cache or a data set in step, so putting back a few could spoil the rest. What a script
has deleted there goes back only if it is stopped before it trains. A file that training has made may be changed by
later rehearsals, unless the user has touched it; that needs a Linux filesystem with extended attributes.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from . import copies, files, peers
from .files import Harm
from .journal import Plan, first_event

Inode = str  # With its device.

_KERNELS_FOLDERS = ("/proc", "/sys")
_SHARED_MEMORY = Path("/dev/shm")
_SEARCH_SECONDS, _DAY = 1.0, 24 * 3600
_LEFTOVER = "user.resumable.leftover"  # An extended attribute, with the size and the time that the file was left with.


class Boundary:
    def __init__(
        self,
        plan: Plan,
        is_training: Callable[[], bool],
        refuse: Callable[[str, Path], NoReturn],
        on_write: Callable[[Path, bool], object] = lambda path, is_checkpoint: None,
        *,
        keeps_files: bool = True,
    ) -> None:
        """A process trains once it has an optimizer. Until then, what it writes is taken for a cache of data.

        Where there is a warden, it alone keeps files: it judges one call at a time, so no two ranks race for one.
        """
        self._keeps_files = keeps_files
        self._plan, self._is_training, self.refuse, self._on_write = plan, is_training, refuse, on_write
        self._project = Path(plan.project)
        self._caches = [Path(folder).resolve() for folder in plan.caches]
        self._in_use, self._scripts, self._other_runs, self._search_due = set[str](), set[str](), list[int](), 0.0

    def write(self, path: Path, harm: Harm | None = Harm.EDIT, *, is_checkpoint: bool = False) -> None:
        """Into a file. `is_checkpoint` says that it is known to be one, and not only by its name."""
        if os.path.isdir(path) and not is_checkpoint:  # `tempfile` opens a folder so, to make a file in it.
            return
        if os.path.isfile(path) and os.stat(path).st_nlink > 1 and self._mark(inode_of(os.lstat(path))).exists():
            self.refuse("write", path)
        self._put(path, is_checkpoint, harm)

    def keep_lines(self, log: Path, lines: bytes) -> None:
        """That the script is about to write over."""
        copies.keep_part(log, copies.folder_for(log, self._mark(log).name, self._plan), lines)

    def replaced_by(self, log: Path) -> Callable[[os.stat_result], bool] | None:
        return copies.replaced_by(log, Path(self._plan.shelf, self._mark(log).name))

    def move(self, old: Path, new: Path) -> None:
        if not self._is_scripts(old):  # As a draft is.
            self.remove(old, "move", Harm.MOVE)
        if self.is_shared_log(old) and not self.is_shared_log(new):
            self._keep(old, Harm.UNLINK)
        self._put(new, not self._is_free(new) and files.holds_checkpoint(old))

    def link(self, old: Path, new: Path, *, is_hard: bool) -> None:
        self._put(new, not self._is_free(new) and files.holds_checkpoint(old))
        if is_hard and any(self._users(old)):  # A write under the new name would change it.
            self._mark(inode_of(os.lstat(old))).touch()

    def copy(self, old: Path, new: Path) -> None:
        if self.is_scratch(old) and not self.is_scratch(new):
            self.write(new, Harm.EMPTY, is_checkpoint=not self._is_free(new) and files.is_checkpoint(old))

    def remove(self, path: Path, deed: str = "delete", harm: Harm = Harm.UNLINK) -> None:
        holds_a_shelf = os.path.lexists(path / os.path.basename(self._plan.shelf))
        records = () if path.is_symlink() else filter(self._is_a_record, self._users(path))
        is_precious = self.holds_users_state(path) or any(records)
        if is_precious or holds_a_shelf or copies.is_kept(path, self._plan):
            self.refuse(deed, path)
        for folder in files.folders_in(path):
            self.remove_folder(folder)
        self._keep(path, harm)

    def remove_folder(self, path: Path) -> None:
        """Without its files: that fails unless it is empty."""
        if self._is_users(path) and not self._can_be_made_again(path):
            copies.note_folder(path, self._mark(path))

    def touch(self, path: Path) -> None:
        """It changes a file's time, and takes nothing from it."""
        if not self.is_scratch(path) and os.path.lexists(path) and not self._is_newer_than_rehearsal(path):
            self._touched(path).touch()

    def make_folder(self, path: Path) -> None:
        if os.path.lexists(path):
            return
        if files.CHECKPOINT_FOLDER.fullmatch(path.name):
            self._put(path, False)
        elif not self.is_scratch(path) and not self._is_free(path):
            self._claim(path)

    def hand_over(self, paths: list[Path]) -> None:
        """To a program that no warden watches. If it also gets something in `{dir}`, it is taken to copy that out."""
        copies_out = any(path.is_relative_to(self._plan.out) for path in paths)
        for path in paths:
            is_program = os.path.isfile(path) and os.access(path, os.X_OK) and not files.is_checkpoint(path)
            if is_program or self.is_scratch(path) or (self._project.is_relative_to(path) and not copies_out):
                continue
            at_risk = files.checkpoints_at(path, self._project, is_training=self._is_training())
            for file in [path] if copies_out and os.path.isfile(path) else at_risk:
                if self.holds_users_state(file):
                    self.refuse("let another program have", file)
            if self.is_shared_log(path) and os.path.isfile(path):
                self._keep(path, Harm.EDIT)

    def is_scratch(self, path: Path) -> bool:
        return path.is_relative_to(self._plan.scratch) or copies.is_on_a_shelf(path, self._plan)

    def _put(self, path: Path, is_checkpoint: bool, harm: Harm | None = Harm.UNLINK) -> None:
        is_device = os.path.exists(path) and path.is_char_device()
        if not self.is_scratch(path) and not is_device and (is_checkpoint or not self._is_free(path)):
            is_new, is_data = not os.path.lexists(path), files.is_plainly_data(path, self._project)
            replaces_users = not is_new and is_checkpoint and not is_data and not self._is_scripts(path)
            saves_elsewhere = (is_checkpoint or files.is_checkpoint(path)) and self._is_training()
            if replaces_users or saves_elsewhere or self.holds_users_state(path) or self.is_in_a_repository(path):
                self.refuse("write", path)
            if harm is not None:
                self._keep(path, harm)
            else:
                self.touch(path)
            if _is_leftover(path) or (is_new and self._is_training()):
                self._mark(path).touch()
                self._mark(path).with_suffix(".output").write_bytes(os.fsencode(path))
            elif is_new:
                self._claim(path)
        elif harm is not None and self._is_a_librarys(path):
            self._keep(path, harm)
        self._on_write(path, is_checkpoint)

    def holds_users_state(self, path: Path) -> bool:
        return any(files.may_hold_state(it, self._project, is_training=self._is_training()) for it in self._users(path))

    def is_in_a_repository(self, path: Path) -> bool:
        """Among git's own files. A commit or a pull would not fit the working files once those are put back."""
        return ".git" in path.parent.parts and self._is_users(path) and not self._can_be_made_again(path)

    def _is_managed(self, path: Path) -> bool:
        return files.is_managed(path, self._project, is_training=self._is_training())

    def _can_be_made_again(self, path: Path) -> bool:
        return files.can_be_made_again(path, self._project, is_training=self._is_training())

    def _is_a_record(self, file: Path) -> bool:
        """Not a link, such as that to a tracker's latest run."""
        if not files.is_a_record(file, self._project) or file.is_symlink() or not file.is_file():
            return False
        return not (files.is_disposable(file) or self._can_be_made_again(file))

    def is_shared_log(self, path: Path) -> bool:
        """Whether another program may add lines to it, even if the script has made it."""
        is_a_file = os.path.isfile(path) or not os.path.lexists(path)
        if not (files.holds_lines(path) and is_a_file) or self.is_scratch(path) or self._is_free(path):
            return False
        return not self._is_managed(path)

    def is_output(self, path: Path) -> bool:
        """Outside the scratch folder: a file that the script has made in training, or a text that it has replaced."""
        mark, is_text = self._mark(path), path.suffix == ".json" or files.holds_lines(path)
        if mark.with_suffix(".output").exists():
            return not files.is_disposable(path)
        return is_text and copies.goes_back(Path(self._plan.shelf, mark.name))

    def _keep(self, path: Path, harm: Harm) -> None:
        is_a_librarys = self._is_a_librarys(path)
        if not self._keeps_files or self.is_scratch(path) or (self._is_free(path) and not is_a_librarys):
            return
        for file in [path] if path.is_symlink() else files.files_in(path):
            if not (file.is_file() or file.is_symlink()) or files.is_disposable(file):
                continue
            if is_a_librarys and file.lstat().st_ctime >= self._plan.began:  # No mark tells what the script has made.
                continue
            if is_a_librarys or self._is_managed(file):
                self._set_aside(file, Harm.UNLINK if harm is Harm.MOVE else harm)
            else:
                self._keep_to_put_back(file, Harm.EDIT if harm is Harm.MOVE else harm)

    def _set_aside(self, file: Path, harm: Harm) -> None:
        key = self._mark(file).name
        if self._is_scripts(file) or copies.has_users(Path(self._plan.shelf, key)):
            return
        folder, inode = copies.folder_for(file, key, self._plan), inode_of(os.lstat(file))
        is_linked = copies.set_aside(file, folder, harm, may_copy=file.lstat().st_size <= copies.LARGEST_COPY)
        if not copies.has_users(folder) and os.path.lexists(file):
            self.refuse("change a file that is too large to be copied first,", file)
        if is_linked and harm is Harm.UNLINK:  # A write under another name would change it.
            self._mark(inode).touch()

    def _keep_to_put_back(self, file: Path, harm: Harm) -> None:
        """Each time, since any program may have written to it since the last."""
        folder = Path(self._plan.shelf, self._mark(file).name)
        is_users = not copies.has_users(folder) and not self._is_scripts(file)
        if is_users:
            self._require_no_other_writer(file)
            copies.note_scripts(self._plan, self._scripts)
        elif _has_content(file):  # A real run may have added to it since the script made or replaced it.
            self._search()
            self._require_no_run(file, [it for it in self._other_runs if not peers.is_rehearsed(it)])
        is_a_log = self.is_shared_log(file) and not file.is_symlink()
        if is_users or copies.has_users(folder) or is_a_log:
            # A copy of a log would miss a line that comes just after it. An edit loses none, and nor does a move.
            must_link = is_a_log and (is_users or harm is not Harm.EDIT)
            folder = copies.folder_for(file, folder.name, self._plan)
            is_kept = copies.keep(file, folder, harm, is_users=is_users, may_copy=not must_link)
            if not is_kept and is_users and copies.has_users(folder) and must_link:  # Another rank was first.
                self._keep(file, harm)
            elif must_link and not is_kept and (harm is Harm.UNLINK or _has_content(file)):
                self._refuse_unless_gone(file)

    def _refuse_unless_gone(self, log: Path) -> None:
        if log.exists():  # Another rank may have just deleted it.
            self.refuse("replace a log that cannot be kept by a hard link,", log)

    def _require_no_other_writer(self, file: Path) -> None:
        """Another rehearsal is one, since what it has written would be taken for the user's."""
        self._search()
        has_grown = self._is_newer_than_rehearsal(file) and not self._touched(file).exists()
        self._require_no_run(file, self._other_runs, has_grown=has_grown)
        if time.time() - file.lstat().st_mtime < _DAY and peers.are_writers_hidden(file):
            self.refuse("replace a file that is less than a day old, and whose writers cannot be seen from here,", file)

    def _require_no_run(self, file: Path, runs: list[int], *, has_grown: bool = False) -> None:
        if has_grown or str(file) in self._in_use:
            self.refuse("replace a file that another process is writing,", file)
        if runs:
            self.refuse(f"replace a file while process {runs[0]} runs the same script,", file)

    def _search(self) -> None:
        """One search of all processes serves a while, since a folder may be deleted file by file."""
        if time.monotonic() >= self._search_due:
            warden = first_event(self._plan)["pid"]
            self._in_use, self._scripts = peers.files_being_written(unless_under=warden), peers.scripts_under(warden)
            self._other_runs = peers.runs_of(self._scripts, unless_under=warden)
            self._search_due = time.monotonic() + _SEARCH_SECONDS

    def _is_newer_than_rehearsal(self, file: Path) -> bool:
        """A time that lies ahead is another clock's."""
        return self._plan.began < file.lstat().st_mtime <= time.time()

    def _touched(self, file: Path) -> Path:
        """The mark of a file of the user's that only the script has added to or touched."""
        return self._mark(file).with_suffix(".touched")

    def _users(self, path: Path) -> Iterator[Path]:
        """The files at this path that were there before the rehearsal."""
        if self._is_users(path):
            yield from (file for file in files.files_in(path) if not self._is_scripts(file))

    def _is_users(self, path: Path) -> bool:
        return not (self.is_scratch(path) or self._is_free(path) or self._is_scripts(path))

    def _is_free(self, path: Path) -> bool:
        """Whatever lies there is a library's or the kernel's, even if it looks like a checkpoint."""
        is_shared_memory = path.parent == _SHARED_MEMORY and not os.path.isdir(path) and not _has_suffix(path)
        return is_shared_memory or self._is_a_librarys(path) or any(map(path.is_relative_to, _KERNELS_FOLDERS))

    def _is_a_librarys(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._caches))

    def _is_scripts(self, path: Path) -> bool:
        """Whether it has made this, or a folder above it, in this rehearsal, or has left it in an earlier one."""
        return any(self._mark(part).exists() for part in (path, *path.parents)) or _is_leftover(path)

    def _claim(self, path: Path) -> None:
        if not self._is_scripts(path):
            self._mark(path).touch()

    def _mark(self, key: Path | str) -> Path:
        """An empty file, so that all processes share what is known, and none keeps it in memory."""
        return self._plan.marks / hashlib.sha256(os.fsencode(key)).hexdigest()


def label_leftovers(plan: Plan) -> None:
    """The files that the script has made while it trained, so that they do not stop the next rehearsal."""
    for mark in plan.marks.glob("*.output"):
        path = Path(os.fsdecode(mark.read_bytes()))
        with suppress(OSError):
            is_obstacle = path.is_file() and files.may_hold_state(path, Path(plan.project), is_training=True)
            if sys.platform == "linux" and is_obstacle and not files.is_checkpoint(path):
                os.setxattr(path, _LEFTOVER, _version(path), follow_symlinks=False)


def _is_leftover(path: Path) -> bool:
    with suppress(OSError):
        return sys.platform == "linux" and os.getxattr(path, _LEFTOVER, follow_symlinks=False) == _version(path)
    return False


def _version(path: Path) -> bytes:
    """With its path, since a file that the user has moved or copied keeps the attribute."""
    status = os.lstat(path)
    return f"{status.st_size}:{status.st_mtime_ns}:".encode() + os.fsencode(path)


def _has_content(file: Path) -> bool:
    with suppress(FileNotFoundError):  # Another rank has just deleted it.
        return file.lstat().st_size > 0
    return False


def _has_suffix(path: Path) -> bool:
    """Semaphores are called sem.NAME."""
    return bool(path.suffix) and not path.name.startswith("sem.")


def inode_of(status: os.stat_result) -> Inode:
    return f"{status.st_dev}:{status.st_ino}"


def followed(path: str) -> Path:
    """The file that a path leads to."""
    return Path(os.path.realpath(path))


def unfollowed(path: str) -> Path:
    """Like `followed`, but a link at the end stands for itself."""
    folder, name = os.path.split(path.rstrip(os.sep) or path)
    return followed(path) if name in (os.curdir, os.pardir) else followed(folder) / name
