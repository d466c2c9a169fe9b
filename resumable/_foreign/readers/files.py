"""Telling one file's format from its content, or saying what it is instead."""

from __future__ import annotations

import base64
import io
import json
import re
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from ..._errors import CheckpointError, CorruptError, UnsupportedError
from ..._format.damage import damaged, parsing
from ..._format.header import is_safetensors
from ..._format.tensorfile import TensorFile
from ..._format.tree import Record
from ..._storage import Location, Source
from ..._storage.stream import StreamSource
from ..found import Found
from . import torch_file
from .archive import Archive
from .sources import COMPRESSIONS, Window, decompress
from .views import verify_blobs

_MAX_JSON = 256 << 20
_STABLE_BASELINES = "_stable_baselines3_version"  # A member of its archives.
_PICKLED_DATA = re.compile(r"<class '(numpy\.\w+|collections\.\w+|dict|list|tuple|set)'>")
_NOT_CHECKPOINTS: list[tuple[bytes, type[CheckpointError], str]] = [
    (
        rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.",
        CorruptError,
        "is a Git LFS pointer, not the checkpoint itself. Fetch that with `git lfs pull`",
    ),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|meta|script|title)",
        CorruptError,
        "is a web page, not a checkpoint: the download gave a login, preview or error page. Download the raw file",
    ),
    (rb"\x00{64}", CorruptError, "starts with zeros: it was never fully written or copied. Use an earlier checkpoint"),
    (rb"\x89HDF", UnsupportedError, "is an HDF5 file, as Keras writes. Export its weights as safetensors"),
    (rb"GGUF", UnsupportedError, "is a GGUF file. Load the safetensors weights that it was made from"),
    (rb"\x93NUMPY", UnsupportedError, "is one NumPy array. Read it with numpy.load"),
    (rb"(?s)\x08.\x12.(pytorch|onnx|tf2onnx)", UnsupportedError, "is an ONNX graph. Load its source checkpoint"),
    (rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|\x04\x22\x4d\x18", UnsupportedError, "is a compressed archive. Unpack it"),
]


def start_of(source: Source) -> bytes:
    return source.read(0, min(source.size, 512))


def open_source(location: Location, resources: ExitStack) -> Source:
    """The file's content, decompressed if need be. It stays open as long as `resources`."""
    source = resources.enter_context(closing(location.open()))
    start = start_of(source)
    for magic, method in COMPRESSIONS.items():
        if start.startswith(magic) and not is_safetensors(start):
            return decompress(source, method, resources)
    return source


def read_source(source: Source, resources: ExitStack) -> Found:
    """The data in one file that another tool wrote."""
    start = start_of(source)
    if is_safetensors(start):  # First, as the size of its header can look like any mark.
        return _read_safetensors(source)
    if start.startswith(b"PK\x03\x04"):
        archive = Archive(source, resources)
        if _STABLE_BASELINES in archive.members:
            return _read_stable_baselines(source, archive, resources)
        return torch_file.read_zip(source, archive)
    if torch_file.is_stream(start):
        return torch_file.read_stream(source)
    if start[257:262] == b"ustar":
        return torch_file.read_tar(source)
    if torch_file.is_pickle(start):
        return torch_file.read_pickle(source)
    raise _not_a_checkpoint(source, start)


def _read_safetensors(source: Source) -> Found:
    file = TensorFile(source, plain=True)
    stored = file.tensors
    # The library's save_model stores a tied weight once, and notes its other names here.
    tied = {key: stored[to] for key, to in file.metadata.items() if to in stored and key not in stored and "." in key}
    return Found(stored | tied, "safetensors", info={"checksums": False, "metadata": file.metadata})


def _read_stable_baselines(source: Source, archive: Archive, resources: ExitStack) -> Found:
    """An agent's zip file: a torch.save file for its policy and for each optimizer, and its attributes as JSON."""
    members = archive.members

    def member(name: str) -> Source:
        if name not in members:
            raise damaged(source.name, f"it lacks {name}")
        return Window(members[name].find(), 0, members[name].size, f"{name} in {source.name}")

    found = Found({}, "stable-baselines3", [partial(verify_blobs, members.values())])
    for name in dict.fromkeys(["policy.pth", *(name for name in members if name.endswith(".pth"))]):
        found.data[name.removesuffix(".pth")] = found.include(read_source(member(name), resources))
    attributes = member("data")
    members["data"].verify()
    with parsing(attributes.name):
        rest = found.data.pop("pytorch_variables", None) or {}
        rest |= {key: _agent_attribute(value, attributes.name) for key, value in read_json(attributes).items()}
        found.data |= {key: value for key, value in rest.items() if key not in found.data}
        found.info["versions"] = {"stable-baselines3": members[_STABLE_BASELINES].read()[:64].decode()}
    return found


def _agent_attribute(value: Any, name: str) -> Any:
    """What JSON cannot hold is pickled, with its fields beside it as text. Data is unpickled, and code is not."""
    if not isinstance(value, dict) or ":serialized:" not in value:
        return value
    if _PICKLED_DATA.fullmatch(value[":type:"]):
        pickled = io.BytesIO(base64.b64decode(value[":serialized:"]))
        return torch_file.read_pickle(StreamSource(pickled, name, owned=True)).data
    fields = {key: item for key, item in value.items() if not key.startswith((":", "__"))}
    return Record(value[":type:"].removeprefix("<class '").removesuffix("'>"), fields)


def _not_a_checkpoint(source: Source, start: bytes) -> CheckpointError:
    if not start:
        return CorruptError(f"{source.name} is empty: its writer or its download stopped. Use an earlier checkpoint.")
    for pattern, error, cause in _NOT_CHECKPOINTS:
        if re.match(pattern, start):
            return error(f"{source.name} {cause}.")
    if source.size < 9:
        return damaged(source.name, f"it is cut short, with only {source.size} bytes")
    return CorruptError(
        f"{source.name} is not a checkpoint, or its start is damaged: it begins with {start[:24]!r}. "
        "Pass a file from resumable, torch.save, safetensors or Paddle, or a checkpoint's folder."
    )


def is_json_object(start: bytes) -> bool:
    return (
        not is_safetensors(start)
        and re.match(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{[\s\0]*["}]', start) is not None
    )


def read_json(source: Source) -> dict[str, Any]:
    """A JSON object in any Unicode encoding."""
    start = start_of(source)
    if not is_json_object(start):
        if not start or any(re.match(pattern, start) for pattern, _, _ in _NOT_CHECKPOINTS):
            raise _not_a_checkpoint(source, start)
        raise damaged(source.name, "it is not a JSON object")
    if source.size > _MAX_JSON:
        raise damaged(source.name, f"it has {source.size:,} bytes, and JSON may have {_MAX_JSON:,}")
    with parsing(source.name):
        data = json.loads(source.read(0, source.size))
        level = [data]
        for _ in range(32):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for items in inner for item in items if isinstance(item, (dict, list))]
        if level:
            raise ValueError("it is nested too deeply")
    return data


def open_part(folder: Location, name: Any, named_by: object, resources: ExitStack) -> Source:
    """A file that another file names. It must be in the same folder, and its absence is damage."""
    if not isinstance(name, str) or not name.isprintable() or re.search(r"[/\\:]|^\.*$|.{250}", name):
        raise CorruptError(f"{named_by} names {name!r}, and may name only files in its own folder. Get a valid copy.")
    if name not in folder.names() or folder.child(name).is_dir():
        raise CorruptError(f"{named_by} needs {name}, which is not in its folder. Copy the whole folder again.")
    try:
        return open_source(folder.child(name), resources)
    except FileNotFoundError:  # Or missing_ok would take a broken link for an absent checkpoint.
        raise CorruptError(
            f"{folder.child(name)} is a link to nothing. Copy the folder again, following links."
        ) from None
