"""Sees what a script does to files: notes its checkpoints in the scratch folder, and stops it short of any other.

It is in place before the script's first line, so it imports only the standard library.
"""

from __future__ import annotations

import functools
import glob
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .journal import Journal

_CHECKPOINT_FILE = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|pkl|pickle|bin|npz|msgpack)($|[._-])", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|global_step)[-_]?\d+", re.IGNORECASE)
# How the files of torch.save, pickle and safetensors begin.
_CHECKPOINT_START = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|.{4}\0{4}\{", re.DOTALL)
_SIDECAR = re.compile(r".*\.(json|ya?ml)|(latest|last|best)\w*(\.txt)?")
# These may hold weights or only a curve. So a script may make new ones, and not change those that were there.
_STORE_SUFFIXES = (".npy", ".joblib", ".dill", ".h5", ".hdf5", ".onnx", ".gz", ".bz2", ".xz", ".zst", ".tar")
_REMOTE_CHANGES = ("open", "pipe", "pipe_file", "put", "put_file", "rm", "rm_file", "mv")
_WRITING = os.O_WRONLY | os.O_RDWR


class Guard:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._plan = journal, journal.plan
        self._caches = [Path(folder).resolve() for folder in self._plan.caches]
        self._own = Path(self._plan.scratch, "data")  # Lists such files as the script has made elsewhere.
        self._thread = threading.local()
        self._just_made: Path | None = None
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "os.link": self._linked,
            "os.symlink": self._linked,
            "shutil.copyfile": self._copied,
            "os.remove": self._removed,
            "shutil.rmtree": self._removed,
            "os.truncate": self._truncated,
            "os.mkdir": self._made_folder,
            "os.system": self._ran,
            "subprocess.Popen": lambda program, words, folder, environment: self._ran(words, folder),
        }
        self._has_filled_buffer = False  # With a checkpoint, which the next file is then taken to get.
        self.has_optimizer = False  # Until then, a new file is taken for a cache of data.
        self.writers = 0  # How many calls are writing a checkpoint now.
        self.on_write: Callable[[Path], object] = lambda path: None
        self.on_read: Callable[[Path], object] = lambda path: None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the rehearsal's own work, in this thread."""
        before, self._thread.paused = getattr(self._thread, "paused", False), True
        try:
            yield
        finally:
            self._thread.paused = before

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        handle = self._handlers.get(event)
        if handle is not None and not getattr(self._thread, "paused", False):
            with self.paused():
                handle(*arguments)

    @contextmanager
    def saving(self, target: object) -> Iterator[None]:
        """Around a call that writes a checkpoint to a path or an open file, whatever its name."""
        is_path = isinstance(target, (str, bytes, os.PathLike))
        if path := _resolved(target if is_path else getattr(target, "name", None)):
            with self.paused():
                if path == self._just_made and not self._is_ours(path) and not path.stat().st_size:
                    path.unlink()  # The script has opened it for this call.
                    self.refuse("write", path)
                self._write(path, is_checkpoint=True)
        self._has_filled_buffer = path is None
        self.writers += 1
        try:
            yield
        finally:
            self.writers -= 1

    def refuse(self, deed: str, path: object) -> None:
        self._journal.halt("refused", deed=deed, path=str(path))

    def watch_safetensors(self, package: Any) -> None:
        """It opens its files in Rust, where no audit event is raised."""
        write, read = package.serialize_file, package.safe_open

        def serialize_file(tensors: Any, filename: Any, *rest: Any, **options: Any) -> Any:
            with self.saving(filename):
                return write(tensors, filename, *rest, **options)

        def safe_open(filename: Any, *rest: Any, **options: Any) -> Any:
            self.audit("open", (filename, "r", os.O_RDONLY))
            return read(filename, *rest, **options)

        package.serialize_file, package.safe_open = serialize_file, safe_open

    def watch_fsspec(self, package: Any) -> None:
        """Lightning writes to buckets through it. Some filesystems get their methods only once they are made."""
        maker: Any = type(package.AbstractFileSystem)
        make = maker.__call__

        def make_guarded(cls: type, *arguments: Any, **options: Any) -> Any:
            filesystem = make(cls, *arguments, **options)
            if not getattr(filesystem, "local_file", False):
                for name in _REMOTE_CHANGES:
                    if not isinstance(method := getattr(filesystem, name), functools.partial):
                        setattr(filesystem, name, functools.partial(self._change_remote, filesystem, name, method))
            return filesystem

        maker.__call__ = make_guarded

    def _change_remote(self, filesystem: Any, name: str, method: Any, /, *arguments: Any, **options: Any) -> Any:
        only_reads = name == "open" and "r" in (arguments[1] if len(arguments) > 1 else options.get("mode", "rb"))
        for path in () if only_reads else (*arguments[:2], options.get("path"), options.get("rpath")):
            if isinstance(path, str) and _is_named_like_checkpoint(Path(path)) and not os.path.exists(path):
                self.refuse("delete" if name.startswith("rm") else "write", filesystem.unstrip_protocol(path))
        return method(*arguments, **options)

    def _opened(self, target: object, mode: object, flags: int) -> None:
        if flags & _WRITING:
            if path := _resolved(target):
                self._just_made = None if path.exists() else path
                self._write(path, is_checkpoint=False)
        elif self._plan.stop is not None and (path := _resolved(target)) and path.is_relative_to(self._plan.out):
            self.on_read(path)

    def _renamed(self, source: object, target: object, *folders: object) -> None:
        if (old := _entry(source)) and (new := _entry(target)):
            self._remove(old, "move")
            self._write(new, is_checkpoint=not self._is_cached(new) and _holds_checkpoint(old))

    def _linked(self, source: Any, target: object, *folders: object) -> None:
        if new := _entry(target):
            self._write(
                new, is_checkpoint=not self._is_cached(new) and _holds_checkpoint(new.parent / os.fsdecode(source))
            )

    def _copied(self, source: object, target: object) -> None:
        if (old := _resolved(source)) and (new := _resolved(target)) and self._is_ours(old) and not self._is_ours(new):
            self._write(new, is_checkpoint=not self._is_cached(new) and _is_checkpoint(old))

    def _removed(self, target: object, folder: int | None = None) -> None:
        is_part_of_tree = folder not in (None, -1)  # `rmtree` has announced the whole.
        if not is_part_of_tree and (path := _entry(target)):
            self._remove(path, "delete")

    def _truncated(self, target: object, length: int) -> None:
        if path := _resolved(target):
            self._remove(path, "overwrite")

    def _made_folder(self, target: object, *rest: object) -> None:
        if (path := _entry(target)) and _CHECKPOINT_FOLDER.fullmatch(path.name) and not path.exists():
            self._write(path, is_checkpoint=False)

    def _ran(self, command: Any, folder: Any = None) -> None:
        """Of other programs, only the usual ones for files are understood."""
        words = [os.fsdecode(word) for word in ([command] if isinstance(command, (str, bytes)) else command)]
        if len(words) == 1 or words[1:2] == ["-c"]:
            commands = [part.split() for part in re.split(r"[;&|\n]", re.sub("[\"']", "", words[-1]))]
        else:
            commands = [words]
        for program, *arguments in filter(None, commands):
            if (name := os.path.basename(program)) not in ("rm", "mv", "cp", "ln", "rsync"):
                continue
            patterns = [os.path.join(folder or "", os.path.expanduser(word)) for word in arguments if word[:1] != "-"]
            paths = [Path(found) for pattern in patterns for found in glob.glob(pattern) or [pattern]]
            for path in paths if name == "rm" else paths[:-1]:
                if name in ("rm", "mv"):
                    self._removed(path)
                if name != "rm":
                    self._linked(path.absolute(), paths[-1] / path.name if paths[-1].is_dir() else paths[-1])

    def _write(self, path: Path, *, is_checkpoint: bool) -> None:
        """`is_checkpoint` says that it is known to be one, and not only by its name."""
        if self._is_ours(path):
            if path.is_relative_to(self._plan.out):
                is_named = path.relative_to(self._plan.out).as_posix() in self._plan.needs
                if is_checkpoint or is_named or self._has_filled_buffer or _CHECKPOINT_FILE.search(path.name):
                    self._has_filled_buffer = False
                    self.on_write(path)
            return
        self._has_filled_buffer = False
        if (self._is_cached(path) and not is_checkpoint) or path.is_char_device():
            return
        is_new = not os.path.lexists(path)
        is_guarded = is_checkpoint or _is_checkpoint(path)
        if is_guarded or _may_hold_state(path):
            is_users = not is_new and not self._has_made(path)
            if (is_guarded and is_users) or (self.has_optimizer and (is_guarded or is_users)):
                self.refuse("write", path)
            if is_new:
                with self._own.open("ab") as listing:
                    listing.write(os.fsencode(path) + b"\0")

    def _remove(self, path: Path, deed: str) -> None:
        if self._is_ours(path) or self._is_cached(path) or self._has_made(path):
            return
        stores = (file for file in _files_in(path) if file.suffix in _STORE_SUFFIXES and not self._has_made(file))
        if _holds_checkpoint(path) or (self.has_optimizer and any(stores)):
            self.refuse(deed, path)

    def _is_ours(self, path: Path) -> bool:
        return path.is_relative_to(self._plan.scratch)

    def _is_cached(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._caches))

    def _has_made(self, path: Path) -> bool:
        return self._own.exists() and os.fsencode(path) in self._own.read_bytes().split(b"\0")


def _resolved(target: object) -> Path | None:
    """The file that a path leads to. None for a descriptor."""
    return Path(os.path.realpath(os.fsdecode(target))) if isinstance(target, (str, bytes, os.PathLike)) else None


def _entry(target: object) -> Path | None:
    """Like `_resolved`, but a link at the end stands for itself."""
    if not isinstance(target, (str, bytes, os.PathLike)):
        return None
    folder, name = os.path.split(os.path.abspath(os.fsdecode(target)))
    return Path(os.path.realpath(folder), name)


def _is_named_like_checkpoint(path: Path) -> bool:
    in_numbered_folder = any(map(_CHECKPOINT_FOLDER.fullmatch, (path.name, path.parent.name)))
    return in_numbered_folder or _CHECKPOINT_FILE.search(path.name) is not None


def _is_checkpoint(path: Path) -> bool:
    """Or a part of one: by its name or by how it begins."""
    if _is_named_like_checkpoint(path):
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _CHECKPOINT_START.match(file.read(9)) is not None
    return False


def _holds_checkpoint(path: Path) -> bool:
    return any(map(_is_checkpoint, _files_in(path)))


def _files_in(path: Path) -> Iterator[Path]:
    """A folder's, or the file itself."""
    if path.is_dir():
        yield from (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    elif os.path.lexists(path):
        yield path


def _may_hold_state(path: Path) -> bool:
    """By its format, or since it lies beside a checkpoint and may give its step or settings."""
    if path.suffix in _STORE_SUFFIXES:
        return True
    neighbours = os.listdir(path.parent) if _SIDECAR.fullmatch(path.name) and path.parent.is_dir() else ()
    return any(_CHECKPOINT_FILE.search(name) or _CHECKPOINT_FOLDER.fullmatch(name) for name in neighbours)
