"""A snapshot as a JSON manifest and a table of tensors: in one file, or in a dict."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, fields
from functools import cache, partial
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from torch import Tensor
from typing_extensions import is_typeddict

from .._errors import UnsupportedError
from .._garbage import collection_postponed
from .._storage import Location, Source
from .codec import Decoder, Encoder
from .damage import parsing
from .lazy import LazyTensor, Stack, as_lazy, realize
from .snapshot import KINDS, Saved, SavedModule, SavedOptimizer, Snapshot
from .subclasses import plain_tensor
from .tensorfile import VERSION, TensorFile, write_tensors


@dataclass
class Encoded:
    """A snapshot that is known to be storable. The manifest is a copy; the tensors are still the live ones."""

    manifest: dict[str, Any]
    tensors: dict[str, Tensor | LazyTensor]

    def add_info(self, info: Mapping[str, Any]) -> None:
        """For a snapshot that was encoded without any."""
        encoder = Encoder()
        encoder.tensors = self.tensors
        self.manifest["info"] = encoder.encode(info, "info")

    def write(self, location: Location, *, durable: bool) -> str:
        return write_tensors(location, self.tensors, {"manifest": _dumps(self.manifest)}, durable=durable)


def _dumps(manifest: dict[str, Any]) -> str:
    return json.dumps(manifest, separators=(",", ":"))


def encode(snapshot: Snapshot, *, keeps_stacks: bool = False) -> Encoded:
    """Raises `UnsupportedError`, with its path, for a value that cannot be stored.

    `keeps_stacks` is for a caller that takes the tensors one at a time, and so needs no memory for a `Stack`.
    """
    encoder = Encoder()
    # Modules go first, so that a tensor which others share is stored under its weight's name.
    ordered = sorted(snapshot.entries.items(), key=lambda item: item[1].kind != "module")
    nodes = {name: _encode_entry(encoder, name, saved) for name, saved in ordered}
    entries = {name: nodes[name] for name in snapshot.entries}
    manifest = {"info": encoder.encode(snapshot.info, "info"), "foreign": snapshot.foreign, "entries": entries}
    if snapshot.other_ranks:
        manifest |= {"per_rank": snapshot.per_rank, "ranks": {}}
    for rank, own in enumerate(snapshot.other_ranks, 1):
        theirs = {name: _encode_entry(encoder, f"rank{rank}/{name}", saved) for name, saved in own().items()}
        manifest["ranks"][str(rank)] = {"entries": dict.fromkeys(snapshot.per_rank) | theirs, "tensors": {}}
    stacks = {key: it.compute() for key, it in encoder.tensors.items() if isinstance(it, Stack) and not keeps_stacks}
    return Encoded(manifest, encoder.tensors | stacks)


def _is_empty_by_default(field: Field[Any], saved: Saved) -> bool:
    return field.default_factory in (dict, list) and not getattr(saved, field.name) and field.name != "inner"


def _encode_entry(encoder: Encoder, name: str, saved: Saved) -> dict[str, Any]:
    content = fields(saved)[0].name
    others = [field.name for field in fields(saved)[1:] if not _is_empty_by_default(field, saved)]
    node: dict[str, Any] = {"kind": saved.kind}
    if isinstance(saved, SavedOptimizer):  # Gives keys such as optimizer/fc1.weight/exp_avg.
        node[content] = ["dict"]
        for parameter, state in saved.state.items():
            node[content] += parameter, encoder.encode(state, f"{name}/{parameter.removeprefix('model/')}")
    elif isinstance(saved, SavedModule):  # A load writes into the live weights, which keep their own classes.
        node[content] = encoder.encode({key: plain_tensor(value) for key, value in saved.weights.items()}, name)
    else:
        node[content] = encoder.encode(getattr(saved, content), name)
    return node | {key: encoder.encode(getattr(saved, key), f"{name}/{key}") for key in others}


def decode(manifest: dict[str, Any], tensor: Callable[[str], LazyTensor], name: str) -> Snapshot:
    def own_entries(rank: int) -> dict[str, Saved]:
        with parsing(name):
            own = manifest["ranks"][str(rank)]
            nodes = manifest["entries"] | own["entries"]
            decoder = Decoder(lambda key: tensor(own["tensors"].get(key, key)))
            return {
                entry: _decode_entry(decoder, entry, hints.get(entry, {}) | nodes[entry], name)
                for entry in per_rank
                if nodes.get(entry)
            }

    decoder, hints = Decoder(tensor), manifest.get("hints", {})  # Format version 1 keeps some fields there.
    with parsing(name):
        entries = {
            entry: _decode_entry(decoder, entry, hints.get(entry, {}) | node, name)
            for entry, node in manifest["entries"].items()
        }
        per_rank = [str(entry) for entry in manifest.get("per_rank", ())]
        others: Any = [partial(own_entries, rank + 1) for rank in range(len(manifest.get("ranks", ())))]
        info = dict(decoder.decode(manifest["info"]))
        return Snapshot(entries, info, bool(manifest["foreign"]), name, per_rank=per_rank, other_ranks=others)


def _decode_entry(decoder: Decoder, entry: str, node: dict[str, Any], source: str) -> Saved:
    cls = KINDS.get(node["kind"])
    if cls is None or node.keys() - {"kind", *(field.name for field in fields(cls))}:
        # It has passed its checksum, so it must not be passed over and pruned as damaged.
        raise UnsupportedError(f"The entry {entry!r} is of a form that this release does not know. Upgrade it.")

    def decode_field(field: Field[Any]) -> Any:
        with parsing(source), collection_postponed():
            value, allowed = decoder.decode(node[field.name]), _containers(node["kind"])[field.name]
            if allowed and type(value) not in allowed:
                raise TypeError(f"{entry}'s {field.name} is no {allowed[0].__name__}")
            return value

    content, *others = fields(cls)
    saved = cls(**{content.name: None}, **{field.name: decode_field(field) for field in others if field.name in node})
    saved.defer(partial(decode_field, content))
    return saved


@cache
def _containers(kind: str) -> dict[str, tuple[type, ...]]:
    """By field, the types that it may have, where it is declared as a dict or a list."""
    found = {}
    for name, hint in get_type_hints(KINDS[kind]).items():
        options = get_args(hint) if isinstance(hint, UnionType) or get_origin(hint) is Union else (hint,)
        types = tuple(dict if is_typeddict(option) else get_origin(option) or option for option in options)
        found[name] = types if types[0] in (dict, list) else ()
    return found


@collection_postponed()
def open_file(source: Source) -> Snapshot:
    """The snapshot in a file that `is_tensor_file`. The caller closes the source."""
    file = TensorFile(source)
    with parsing(source.name):
        manifest = json.loads(file.metadata.get("manifest", "null"))
        if manifest is None or "sharded" in manifest:
            raise UnsupportedError(
                f"{source.name} is one part of a sharded checkpoint. Pass the folder that holds current.json."
            )
    snapshot = decode(manifest, file.tensors.__getitem__, source.name)
    snapshot.verify, snapshot.digest = file.verify, file.digest
    return snapshot


def to_dict(encoded: Encoded) -> dict[str, Any]:
    """A copy on the CPU, made only of what `torch.load(weights_only=True)` accepts."""
    return {"resumable": VERSION, "manifest": _dumps(encoded.manifest), "tensors": realize(as_lazy(encoded.tensors))}


def is_native_dict(data: object) -> bool:
    return isinstance(data, Mapping) and data.keys() == {"resumable", "manifest", "tensors"}


def open_dict(data: Mapping[str, Any], name: str = "the state dict") -> Snapshot:
    """The snapshot in a dict that `is_native_dict`."""
    with parsing(name):
        if data["resumable"] > VERSION:
            raise UnsupportedError(f"{name} has format version {data['resumable']}. Upgrade torch-resumable.")
        tensors = as_lazy(dict(data["tensors"]))
        if not all(isinstance(tensor, LazyTensor) for tensor in tensors.values()):
            raise TypeError("a tensor has been replaced")
        return decode(json.loads(data["manifest"]), tensors.__getitem__, name)
