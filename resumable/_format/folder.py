"""Sharded checkpoints: a folder of generations, of which a pointer file names the committed one.

The pointer holds the digest of the generation's state file, and that holds the digest of each shard file, so every
byte is vouched for by the one small file that is replaced atomically.
"""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

from .._errors import CheckpointError, CorruptError
from .._storage import Location, Source
from .._storage.base import Temporary, is_temporary
from .._storage.faults import replaced_while_read
from . import native
from .damage import parsing
from .lazy import LazyTensor, ShardedTensor
from .snapshot import Snapshot
from .tensorfile import TensorFile

POINTER = "current.json"
STATE = "state.safetensors"
_GENERATION = re.compile(r"generation-(\d{6,18})-[0-9a-f]{8}")
# Written before the first generation, so that a first save that was killed can be told from a pointer that was lost.
_NOTHING_YET = b'{"generation":null}'


def shard_name(rank: int) -> str:
    return f"shard-{rank}.safetensors"


def _read_pointer(folder: Location) -> bytes:
    with closing(folder.child(POINTER).open()) as source:
        return source.read(0, min(source.size, 1000))


def _write_pointer(folder: Location, content: bytes, durable: bool) -> None:
    with folder.child(POINTER).create(size=len(content), durable=durable) as write:
        write(content)


def is_sharded_folder(location: Location) -> bool:
    return location.is_dir() and any(map(_is_ours, location.names()))


def _is_ours(name: str) -> bool:
    temporary = Temporary.parse(name)
    return (temporary.target if temporary else name) == POINTER or _GENERATION.fullmatch(name) is not None


def is_absent(location: Location) -> bool:
    """Whether nothing is there, or only the beginnings of a first sharded save."""
    if not location.is_dir():
        return not location.exists()
    names = location.names()
    if POINTER in names:
        return _read_pointer(location) == _NOTHING_YET and not _has_other_files(names)
    return bool(names) and all(map(is_temporary, names))


def _has_other_files(names: list[str]) -> bool:
    """They may be another tool's checkpoint, which counts until one of ours is committed beside it."""
    return any(name != POINTER and not _GENERATION.fullmatch(name) and not is_temporary(name) for name in names)


def is_committed(location: Location) -> bool:
    """Whether a save to this path has ever been completed."""
    return not is_absent(location) and (not location.is_dir() or is_sharded_folder(location))


def _number(generation: str) -> int:
    match = _GENERATION.fullmatch(generation)
    return int(match[1]) if match else -1


def begin(folder: Location, *, durable: bool) -> str:
    """The name for a new generation."""
    names = folder.names()
    if POINTER not in names:
        _write_pointer(folder, _NOTHING_YET, durable)
    return f"generation-{max([0, *map(_number, names)]) + 1:06d}-{os.urandom(4).hex()}"


def commit(folder: Location, generation: str, digest: str, shard_count: int, *, durable: bool) -> None:
    """Point to a generation whose files have all been written, and then remove the older ones."""
    absent = {STATE, *map(shard_name, range(shard_count))}.difference(folder.child(generation).names())
    if absent:
        raise CheckpointError(
            f"Rank 0 cannot see {', '.join(sorted(absent))} in {folder.child(generation)}. All ranks must save to "
            "the same path on storage that they share. Any earlier checkpoint is intact."
        )
    if any(_number(name) >= _number(generation) for name in folder.names() if name != generation):
        raise CheckpointError(f"Another job is saving to {folder} too. Give each its own path. Nothing was replaced.")
    pointer = json.dumps({"generation": generation, "digest": digest}, separators=(",", ":"))
    _write_pointer(folder, pointer.encode(), durable)
    for name in folder.names():
        if 0 <= _number(name) < _number(generation):
            with suppress(OSError):  # The save has succeeded, and the next one tries again.
                folder.child(name).remove()
    folder.discard_unfinished(lambda name: name == POINTER or 0 <= _number(name) < _number(generation))


def remove(location: Location) -> None:
    """Delete a checkpoint. A sharded one first ceases to be committed, so that no stop midway leaves a part of one."""
    names = location.names() if location.is_dir() else []
    if POINTER in names:
        try:
            _write_pointer(location, _NOTHING_YET, durable=True)
        except OSError as error:  # Whose own words are those of a failed save.
            raise OSError(error.errno, f"Cannot delete: its {POINTER} cannot be written", str(location)) from error
        for name in filter(_GENERATION.fullmatch, names):
            location.child(name).remove()
    location.remove()


class _Generation:
    """Opens files when they are first needed, and checks that each is the one that was committed."""

    def __init__(self, checkpoint: Location, name: str, pointer: bytes, resources: ExitStack) -> None:
        self._checkpoint, self._pointer, self._resources = checkpoint, pointer, resources
        self.folder = checkpoint.child(name)
        self.digests: list[str] = []
        self._shards: dict[int, TensorFile] = {}

    def open(self, name: str, digest: str) -> TensorFile:
        location = self.folder.child(name)
        try:
            source: Source = self._resources.enter_context(closing(location.open()))
        except FileNotFoundError:
            if _read_pointer(self._checkpoint) != self._pointer:
                raise replaced_while_read(self._checkpoint) from None
            raise CorruptError(f"{location} is missing. Copy the whole folder, or use an earlier checkpoint.") from None
        file = TensorFile(source)
        if file.digest != digest:
            raise file.damaged("it is not the file that this checkpoint was committed with")
        return file

    def shard(self, index: int) -> TensorFile:
        if index not in self._shards:
            self._shards[index] = self.open(shard_name(index), self.digests[index])
        return self._shards[index]

    def chunk(self, index: int, key: str) -> LazyTensor:
        with parsing(str(self.folder)):
            return self.shard(index).tensors[key]


def read_folder(folder: Location, names: list[str], resources: ExitStack) -> Snapshot | None:
    if POINTER not in names and not any(map(_GENERATION.fullmatch, names)):
        return None
    if POINTER not in names:
        raise CorruptError(f"{folder} has lost its {POINTER}. Copy the whole folder, or use an earlier checkpoint.")
    content = _read_pointer(folder)
    if content == _NOTHING_YET and _has_other_files(names):
        return None
    if content == _NOTHING_YET:
        raise FileNotFoundError(errno.ENOENT, "No save to this folder has been completed", str(folder))
    with parsing(str(folder.child(POINTER))):
        pointer: Mapping[str, Any] = json.loads(content)
        if not _GENERATION.fullmatch(pointer["generation"]):
            raise ValueError("it names no generation")
        generation = _Generation(folder, pointer["generation"], content, resources)
        digest = pointer["digest"]
    state = generation.open(STATE, digest)
    with parsing(str(folder)):
        manifest = json.loads(state.metadata["manifest"])
        generation.digests = list(manifest["shard_digests"])
        sharded = {key: ShardedTensor(key, item, generation.chunk) for key, item in manifest["sharded"].items()}
    snapshot = native.decode(manifest, {**state.tensors, **sharded}.__getitem__, str(folder))

    def verify() -> None:
        state.verify()
        for index in range(len(generation.digests))[snapshot.share]:
            generation.shard(index).verify()

    snapshot.verify, snapshot.format, snapshot.digest = verify, "resumable, sharded", digest
    return snapshot
