"""A trainer's own files: writing them so that a kill loses nothing, and noticing damage in them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from ..._distributed.group import Group
from ..._foreign.readers.archive import Archive
from ..._foreign.readers.views import verify_blobs
from ..._format import torchfile
from ..._format.tensorfile import is_tensor_file
from ..._format.tree import leaves
from ..._storage import LocalPath, locate
from ..._storage.disk import make_folders, sync_file, sync_folder
from .stored import memory_of

T = TypeVar("T")
_ZIP = b"PK\x03\x04"


def save_atomically(data: Any, path: Any, storage_options: dict[str, Any] | None = None) -> None:
    """`torch.save` to a path or URL, which holds the old content until the new one is whole and synced."""
    torchfile.write(locate(path, storage_options), data)


def copy_to_cpu(data: T) -> T:
    """A deep copy that training cannot change. Tied weights stay one tensor."""
    by_memory: dict[object, Tensor] = {}
    memo: dict[int, Any] = {}
    for _, leaf in leaves(data):
        if memory := memory_of(leaf):
            if memory not in by_memory:
                by_memory[memory] = leaf.detach().to("cpu", copy=True)
            memo[id(leaf)] = by_memory[memory]
    return deepcopy(data, memo)


def is_native_file(path: Any) -> bool:
    """Whether it is in this package's own format, which `read` opens and `torch.load` does not."""
    with closing(locate(path).open()) as source:
        return is_tensor_file(source)


def require_intact(path: Any) -> None:
    """Check our checksum, or else the CRCs that `torch.save` writes and `torch.load` ignores. Other files pass."""
    with ExitStack() as resources:
        source = resources.enter_context(closing(locate(path).open()))
        if not torchfile.verify(source) and source.read(0, min(source.size, len(_ZIP))) == _ZIP:
            verify_blobs(Archive(source, resources).members.values())


@contextmanager
def replacing_folder(target: Path, ranks: Group) -> Iterator[Path]:
    """A new folder for all ranks to write. It takes the place of `target` only if the block succeeds."""
    new = target.with_name(f".{target.name}.saving")

    def clear() -> None:
        make_folders(str(new.absolute().parent))
        LocalPath(str(new)).remove()

    ranks.on_first_rank(clear)
    try:
        yield new
    except Exception:
        if ranks.rank == 0:  # A full disk needs the room back.
            with suppress(OSError):
                clear()
        raise
    ranks.on_first_rank(lambda: _put_in_place(new, target))


def _put_in_place(new: Path, target: Path) -> None:
    for path in [*new.rglob("*"), new]:
        if path.is_dir():
            sync_folder(str(path))
        else:
            with path.open("rb+") as file:
                sync_file(file.fileno())
    previous = target.with_stem(f"{target.stem}.previous")
    if not os.path.lexists(target):
        new.rename(target)
    elif not LocalPath(str(target)).exchange(LocalPath(str(new)), durable=False):
        # Two renames. A kill between them leaves the old one under a name that still starts like the target's.
        LocalPath(str(previous)).remove()
        target.rename(previous)
        new.rename(target)
    sync_folder(str(target.absolute().parent))
    for old in (new, previous):
        LocalPath(str(old)).remove()
