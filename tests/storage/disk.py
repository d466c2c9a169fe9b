"""A file layer that fails on demand, and that knows what a power cut at any moment could leave on the disk.

Work runs on the real filesystem. At each write, sync, rename and delete, the `Recorder` appends a picture of the
whole tree to a journal, which the ranks of one job share. A `Disk` replays the journal. It promises only what POSIX
does: a file's bytes are safe once the file is synced, and a name once its folder is. Any other change may or may not
have reached the disk, whatever became of the others.
"""

import errno
import fcntl
import itertools
import os
import pickle
from contextlib import ExitStack, contextmanager
from unittest import mock

from resumable._storage import local

OPERATIONS = {"write_all": local, **dict.fromkeys(["fsync", "replace", "rename", "unlink", "rmdir", "mkdir"], os)}


class Recorder:
    def __init__(self, root, journal):
        self._root, self._journal = root, journal
        self._held = {}  # An inode that is open is not given to another file.

    def __enter__(self):
        self._stack = ExitStack()
        self._record()
        self._stack.enter_context(_wrapped(self._step))
        return self

    def __exit__(self, *exception):
        self._stack.close()
        self._record()
        for descriptor in self._held.values():
            os.close(descriptor)

    def mark(self, label):
        """Note that something has been promised to the user."""
        self._record(label)

    def _step(self, name, operation, arguments, options):
        with open(self._journal, "ab") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)  # One rank at a time changes the tree.
            synced = os.fstat(arguments[0]).st_ino if name == "fsync" else None
            if synced:  # A change that went around the wrappers may not have reached the disk yet.
                pickle.dump((self._picture(), None, None), journal)
            result = None if synced else operation(*arguments, **options)
            pickle.dump((self._picture(), synced, None), journal)
        return result

    def _record(self, label=None):
        with open(self._journal, "ab") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            pickle.dump((self._picture(), None, label), journal)

    def _picture(self):
        """By inode, a file's bytes or a folder's names with their inodes. The root comes first."""
        picture = {}

        def visit(path):
            inode = os.stat(path).st_ino
            if inode not in self._held:
                self._held[inode] = os.open(path, os.O_RDONLY)
            picture[inode] = None
            picture[inode] = (
                {child.name: visit(child) for child in path.iterdir()} if path.is_dir() else path.read_bytes()
            )
            return inode

        visit(self._root)
        return picture


class Disk:
    """What is known of the disk at one moment. All that was there when the recording began is safe."""

    def __init__(self, picture):
        self.root, self.marks = next(iter(picture)), []
        self._versions = {inode: [content] for inode, content in picture.items()}  # The safe one, and all since.

    @classmethod
    def replay(cls, journal):
        """The same object at each moment in turn."""
        disk = None
        with open(journal, "rb") as file:
            while file.peek():
                picture, synced, label = pickle.load(file)
                disk = disk or cls(picture)
                disk.marks += [label] if label is not None else []
                for inode, content in picture.items():
                    versions = disk._versions.setdefault(inode, [type(content)()])
                    if inode == synced:
                        versions.clear()
                    if content not in versions[-1:]:
                        versions.append(content)
                yield disk

    def after_power_cuts(self, chance, mixtures):
        """Trees of names and bytes: all kept, as by a kill; all lost; names without bytes; and random mixtures."""
        first, last = (lambda versions: versions[0]), (lambda versions: versions[-1])
        for name, content in [(last, last), (first, first), (last, first), *[(chance.choice,) * 2] * mixtures]:
            yield self._tree(self.root, name, content)

    def _tree(self, inode, pick_name, pick_content):
        versions = self._versions[inode]
        if isinstance(versions[0], bytes):
            return pick_content(versions)
        ever_there = sorted(set().union(*versions))
        names = {name: pick_name([version.get(name) for version in versions]) for name in ever_there}
        return {name: self._tree(child, pick_name, pick_content) for name, child in names.items() if child}


def plant(tree, path):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.mkdir()
        for name, child in tree.items():
            plant(child, path / name)


@contextmanager
def failing(operation_name, index, *, from_then_on):
    """Fail the operation that has this index among those of this name. Gives the names of all that were failed."""
    failed, indices = [], itertools.count()

    def step(name, operation, arguments, options):
        if (name == operation_name and next(indices) == index) or (failed and from_then_on):
            failed.append(name)
            raise OSError(errno.EIO, "Input/output error")
        return None if name == "fsync" else operation(*arguments, **options)

    with _wrapped(step):
        yield failed


@contextmanager
def _wrapped(step):
    def wrap(name, operation):
        return lambda *arguments, **options: step(name, operation, arguments, options)

    with ExitStack() as stack:
        for name, owner in OPERATIONS.items():
            stack.enter_context(mock.patch.object(owner, name, wrap(name, getattr(owner, name))))
        yield
