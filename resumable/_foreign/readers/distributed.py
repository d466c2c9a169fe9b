"""Folders from `torch.distributed.checkpoint`, read by one process and without its unpickler.

`.metadata` lists each value's chunks and where they are. Each chunk is a small `torch.save` file within a larger one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..._errors import UnsupportedError
from ..._format.damage import damaged, parsing
from ..._format.lazy import LazyTensor, ShardedTensor
from ..._format.tensors import dtype_name, is_shape
from ..._progress import progress
from ..._storage import Location, Source
from ..found import Found
from .files import open_part, read_source
from .sources import Window

METADATA = ".metadata"
_MAX_PATH = 16


class _Chunk:
    """Part of a tensor. Its file is parsed when first needed."""

    def __init__(self, source: Source, sizes: Any, dtype: torch.dtype, resources: ExitStack) -> None:
        self.source, self.sizes, self._dtype, self._resources = source, sizes, dtype, resources

    @cached_property
    def found(self) -> Found:
        found = read_source(self.source, self._resources)
        if not isinstance(found.data, LazyTensor) or (found.data.shape, found.data.dtype) != (self.sizes, self._dtype):
            raise damaged(self.source.name, f"it is not the tensor that {METADATA} describes")
        return found


class _Reader:
    def __init__(self, folder: Location, resources: ExitStack) -> None:
        self.folder, self.resources = folder, resources
        self.found = Found({}, "torch.distributed.checkpoint", [self.verify])
        self.chunks: list[_Chunk] = []
        self.places: dict[Any, Any] = {}
        self.files: dict[str, Source] = {}
        self.claimed: Counter[str] = Counter()  # Bytes, by file.

    def verify(self, share: slice = slice(None)) -> None:
        with progress("verifying", sum(chunk.source.size for chunk in self.chunks[share])) as advance:
            for chunk in self.chunks[share]:
                chunk.found.verify()
                advance(chunk.source.size)

    def read(self, metadata: Any) -> None:
        for (_, *fields), place in metadata["storage_data"].items():
            index = dict(zip(fields[::2], fields[1::2], strict=True))
            self.places[index["fqn"], index.get("offset")] = place
        paths = metadata.get("planner_data") or {}
        for key, item in metadata["state_dict_metadata"].items():
            if "chunks" in item:
                value = self.tensor(key, item)
            else:
                value = self.found.include(read_source(self.source(key, None), self.resources))
            _put(self.found.data, paths.get(key, (key,)), value, len(paths) + 1024)

    def source(self, key: str, offsets: Any) -> Source:
        place = self.places[key, offsets]
        name = place["relative_path"]
        if place.get("transform_descriptors") or "length" not in place or str(name).endswith(".safetensors"):
            raise UnsupportedError(
                f"{self.folder} was written with a compressing or safetensors writer. If you trust it, convert it "
                "with torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and load the result."
            )
        if name not in self.files:
            self.files[name] = open_part(self.folder, name, self.folder.child(METADATA), self.resources)
        file = self.files[name]
        if type(place["offset"]) is not int or type(place["length"]) is not int:
            raise ValueError(f"{key} has no place")
        self.claimed[name] += max(0, place["length"])
        if self.claimed[name] > file.size:
            raise damaged(file.name, f"it is cut short, with fewer bytes than {METADATA} places in it")
        return Window(file, place["offset"], place["length"], f"{key} in {file.name}")

    def tensor(self, key: str, item: Any) -> LazyTensor:
        properties, shape = item["properties"], item["size"]
        dtype = properties["state"][0] if "state" in properties else properties["dtype"]
        boxes = [(chunk["offsets"], chunk["sizes"]) for chunk in item["chunks"]]
        if not isinstance(dtype, torch.dtype) or not all(map(is_shape, [shape, *(x for box in boxes for x in box)])):
            raise ValueError(f"{key} has an impossible dtype or shape")
        boxes = [box for box in boxes if math.prod(box[1])]
        if not _tile(shape, boxes):
            raise damaged(self.folder, f"the shards of {key} do not make up the whole tensor")
        chunks = [_Chunk(self.source(key, offsets), sizes, dtype, self.resources) for offsets, sizes in boxes]
        if any(math.prod(chunk.sizes) * dtype.itemsize > chunk.source.size for chunk in chunks):
            raise ValueError(f"{key} is larger than its bytes")
        self.chunks += chunks
        description = {"shape": shape, "dtype": dtype_name(dtype), "chunks": [(i, *box) for i, box in enumerate(boxes)]}
        return ShardedTensor(key, description, lambda index, _: chunks[index].found.data)


def _tile(shape: Any, boxes: list[Any]) -> bool:
    """Whether the boxes cover every index exactly once."""
    if sum(math.prod(sizes) for _, sizes in boxes) != math.prod(shape):
        return False
    if any(len(part) != len(shape) for box in boxes for part in box):
        return False
    starts, sizes = (np.array([box[i] for box in boxes], np.int64).reshape(len(boxes), len(shape)) for i in (0, 1))
    ends = starts + sizes
    overlaps = (((starts[:i] < ends[i]) & (starts[i] < ends[:i])).all(axis=1).any() for i in range(1, len(boxes)))
    return bool((ends <= np.array(shape, np.int64)).all()) and not any(overlaps)


def _put(data: Any, path: Sequence[Any], value: Any, longest: int) -> None:
    """Undo the flattening: an int in a path is an index in a list."""
    if not 0 < len(path) <= _MAX_PATH:
        raise ValueError("a value has an impossible path")
    for depth, key in enumerate(path, 1):
        new = value if depth == len(path) else [] if type(path[depth]) is int else {}
        if type(data) is list:
            if not 0 <= key <= longest:
                raise ValueError("a list has an impossible index")
            data.extend([None] * (key + 1 - len(data)))
        elif type(data) is not dict or type(key) is not str:
            raise ValueError("two values have one path")
        if (data[key] if type(data) is list else data.get(key)) is None:
            data[key] = new
        data = data[key]


def _open(folder: Location, resources: ExitStack) -> _Reader:
    reader = _Reader(folder, resources)
    metadata = read_source(open_part(folder, METADATA, folder, resources), resources).data
    with parsing(folder.child(METADATA)):
        reader.read(metadata)
    return reader


def read_verified(folder: Location, resources: ExitStack, share: slice) -> Any:
    """The folder's nested data. Ranks divide the checking of its chunks among them, by `share`."""
    reader = _open(folder, resources)
    reader.verify(share)
    return reader.found.data


def read_folder(folder: Location, names: list[str], resources: ExitStack) -> Found | None:
    if METADATA not in names:
        if any(name.endswith(".distcp") for name in names):
            raise damaged(folder, f"it lacks the hidden file {METADATA}, so its save or its copy was not finished")
        return None
    reader = _open(folder, resources)
    with parsing(folder.child(METADATA)):
        if "meta.pt" in names:  # Lightning keeps all but the sharded state there.
            rest = reader.found.include(read_source(open_part(folder, "meta.pt", folder, resources), resources))
            reader.found.data = {**rest, **reader.found.data}
    return reader.found
