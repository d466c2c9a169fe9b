"""The three containers that `torch.save` has had, and plain pickles."""

from __future__ import annotations

import io
import re
import struct
import tarfile
from functools import partial
from typing import Any

from ..._errors import UnsupportedError
from ..._format.damage import damaged, parsing
from ..._report import abridge
from ..._storage import Source
from ..._storage.stream import StreamSource
from ..found import Found, split
from ..recognize import is_tensor_dict, places, spell
from . import pickles
from .archive import Archive
from .builder import Builder
from .objects import maker_for
from .pickles import OldString
from .sources import Cursor, Window
from .torch_objects import storage_dtype
from .views import Blob, Storage, Views, verify_blobs

_MAGIC = 0x1950A86A20F9469CFC6C
_UNCHECKED = {"checksums": False}


def is_stream(start: bytes) -> bool:
    """Whether the file starts with the pickled number that marks the format before torch 1.6."""
    return _MAGIC.to_bytes(10, "little") in start[:32] or str(_MAGIC).encode() in start[:32]


def is_pickle(start: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05]|\([dl]p[01]\n|[}\]]q[\x00\x01]|c(copy_reg|collections)\n", start) is not None


def _word(node: Any) -> Any:
    """A key or a tag, which Python 2 wrote as bytes."""
    if type(node) not in (OldString, str, int):
        raise ValueError("a storage has no key")
    return node.decode() if type(node) is OldString else node


def _count(node: Any) -> int:
    if type(node) is not int or not 0 <= node < 2**60:
        raise ValueError("a storage has an impossible size")
    return node


def build(nodes: Any, source: Source, size: int, views: Views | None = None) -> Any:
    def embedded(data: bytes) -> Storage:
        storage = _parse_stream(StreamSource(io.BytesIO(data), source.name, owned=True))[0]
        if type(storage) is not Storage:
            raise ValueError("a tensor has no storage")
        return storage

    builder = Builder(source, size, views or Views(source), maker_for, embedded)
    data = builder.value(nodes)
    if builder.optimizers:
        _name_parameters(data, builder.optimizers)
    return data


def _name_parameters(data: Any, optimizers: list[list[tuple[dict[str, Any], list[Any]]]]) -> None:
    """Give pickled optimizers the names that their parameters have in the file's weights, as `place/name`."""
    names: dict[int, str] = {}
    found = [place for name, saved in split(data)[0].items() for place in places(getattr(saved, "value", 0), (name,))]
    for path, value in sorted(found, key=lambda place: len(place[0])):
        for key, item in value.items() if is_tensor_dict(value) else ():
            names.setdefault(id(item), f"{spell(path)}/{key}")
    for groups in optimizers:
        if any(id(parameter) in names for _, parameters in groups for parameter in parameters):
            for group, parameters in groups:
                pairs = zip(group["params"], parameters, strict=True)
                group["param_names"] = [names.get(id(parameter), f"unnamed/{index}") for index, parameter in pairs]


def read_zip(source: Source, archive: Archive) -> Found:
    members = archive.members
    root = next((name.removesuffix("data.pkl") for name in members if re.fullmatch(r"([^/]*/)?data\.pkl", name)), None)
    if root is None:
        raise _not_torch("zip", source, list(members))
    if f"{root}constants.pkl" in members:
        raise UnsupportedError(
            f"{source.name} is a TorchScript archive, which is a program rather than a checkpoint. If you trust it, "
            "save torch.jit.load(path).state_dict() with torch.save, and load that."
        )

    def storage(key: Any) -> Storage:
        tag, kind, name, _, count = key
        blob, dtype = members.get(f"{root}data/{_word(name)}"), storage_dtype(kind)
        if _word(tag) != "storage" or blob is None or _count(count) * dtype.itemsize > blob.size:
            raise damaged(source.name, f"storage {_word(name)} is absent or too short")
        return Storage(blob, dtype, 0, count * dtype.itemsize)

    with parsing(source.name):
        swapped = f"{root}byteorder" in members and members[f"{root}byteorder"].read() == b"big"
        program = members[f"{root}data.pkl"].read()
        nodes = pickles.load(io.BytesIO(program), source, storage)
        data = build(nodes, source, len(program), Views(source, ("swap",) if swapped else ()))
    return Found(data, "torch.save", [partial(verify_blobs, members.values())], {"checksums": archive.has_crcs})


def _not_torch(kind: str, source: Source, names: list[str]) -> UnsupportedError:
    if kind == "zip" and names and all(name.endswith(".npy") for name in names):
        return UnsupportedError(
            f"{source.name} is an .npz file of NumPy arrays. Open it with numpy.load(path). If the arrays are named "
            "as your model's weights or your entries are, state.load(dict(numpy.load(path))) loads them."
        )
    return UnsupportedError(
        f"{source.name} is a {kind} archive that torch.save did not write. It holds {abridge(names) or 'nothing'}. "
        "If a checkpoint is among these, unpack the archive and load that."
    )


def _parse_stream(source: Source) -> tuple[Any, int, list[Blob]]:
    """The nodes, where they end, and the storages, which follow them in an order that a last pickle gives."""
    file, storages, starts = Cursor(source), dict[Any, Storage](), dict[Any, int]()

    def find(key: Any) -> Source:
        whole = storages[key]
        if int.from_bytes(source.read(starts[key] - 8, 8), "little") * whole.dtype.itemsize != whole.size:
            raise damaged(source.name, f"storage {key} has two sizes")
        return Window(source, starts[key], whole.size, source.name)

    def persistent(key: Any) -> Any:
        if _word(key[0]) == "module":  # A class, with its source code.
            return key[1]
        _, kind, name, _, count, *view = key
        name, dtype = _word(name), storage_dtype(kind)
        size = _count(count) * dtype.itemsize
        whole = storages.setdefault(name, Storage(Blob(f"storage {name}", size, partial(find, name)), dtype, 0, size))
        return _part(whole, *view[0][1:]) if view and view[0] else whole

    if pickles.load(file, source) != _MAGIC or pickles.load(file, source) != 1001:
        raise ValueError("its header is not that of torch.save")
    pickles.load(file, source)  # The writer's byte order, which does not matter: storages are always little-endian.
    nodes, keys = pickles.load(file, source, persistent), pickles.load(file, source)
    end = position = file.tell()
    for key in map(_word, keys):
        starts[key] = position + 8
        position = starts[key] + storages[key].size
    if position > source.size:
        raise damaged(source.name, f"it is cut short, with {source.size:,} bytes of {position:,}")
    if len(starts) != len(storages):
        raise ValueError("a storage has no bytes")
    return nodes, end, [storage.blob for storage in storages.values()]


def _part(whole: Storage, offset: Any, count: Any) -> Storage:
    start, size = (_count(n) * whole.dtype.itemsize for n in (offset, count))
    if start + size > whole.size:
        raise ValueError("a view reaches past the end of its storage")
    return Storage(whole.blob, whole.dtype, whole.start + start, size)


def read_stream(source: Source) -> Found:
    with parsing(source.name):
        nodes, size, blobs = _parse_stream(source)
        data = build(nodes, source, size)
    return Found(data, "torch.save (before 1.6)", [partial(verify_blobs, blobs)], dict(_UNCHECKED))


def read_tar(source: Source) -> Found:
    """The format of torch 0.1, in which the first torchvision weights are still served."""
    with parsing(source.name, tarfile.TarError), tarfile.open(fileobj=Cursor(source), mode="r:") as tar:
        members: dict[str, Source] = {}
        for info in tar:
            if info.size < 0:  # Some versions of tarfile would go round in circles.
                raise ValueError("a member has a negative size")
            members[info.name] = Window(source, info.offset_data, info.size, source.name)
        if not members.keys() >= {"storages", "tensors", "pickle"}:
            raise _not_torch("tar", source, list(members))
        views = Views(source)
        objects = _tar_storages(members["storages"])
        _tar_tensors(members["tensors"], objects, views)
        file = Cursor(members["pickle"])
        nodes = pickles.load(file, source, lambda key: key[0] if type(key) is tuple else objects[int(_word(key))])
        data = build(nodes, source, members["pickle"].size, views)
    return Found(data, "torch.save (0.1)", info=dict(_UNCHECKED))


def _tar_storages(source: Source) -> dict[Any, Any]:
    file, storages = Cursor(source), dict[Any, Any]()
    for _ in range(pickles.load(file, source)):
        key, _, kind = pickles.load(file, source)
        dtype = storage_dtype(kind)
        size = _count(*struct.unpack("<q", file.read(8))) * dtype.itemsize
        window = Window(source, file.tell(), size, source.name)
        blob = Blob(f"storage {_word(key)}", size, partial(Window, window, 0, size, source.name))
        storages[_word(key)] = Storage(blob, dtype, 0, size)
        file.seek(size, io.SEEK_CUR)
    for key, root, offset, count in pickles.load(file, source):
        storages[_word(key)] = _part(storages[_word(root)], offset, count)
    return storages


def _tar_tensors(source: Source, objects: dict[Any, Any], views: Views) -> None:
    file = Cursor(source)
    for _ in range(pickles.load(file, source)):
        key, name, _ = pickles.load(file, source)
        (rank,) = struct.unpack("<B7x", file.read(8))
        *numbers, offset = struct.unpack(f"<{2 * rank + 1}q", file.read(16 * rank + 8))
        shape, stride = (numbers[:rank], numbers[rank:]) if rank else ([0], [1])
        storage = objects[_word(name)]
        start = storage.start + offset * storage.dtype.itemsize
        objects[_word(key)] = views.make(storage.blob, storage.dtype, start, shape, stride)


def read_pickle(source: Source) -> Found:
    source.expect([(0, source.size)])
    with parsing(source.name):
        return Found(build(pickles.load(Cursor(source), source), source, source.size), "pickle", info=dict(_UNCHECKED))
