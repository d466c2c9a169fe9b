"""The file that is added to a folder of a trainer's own. It is written last, so it marks the folder as whole.

It holds the state, and a checksum of each of the trainer's files of state. A tensor that one of those holds bit for bit
is *borrowed*: the seal stores only its address there. Sharded tensors that cannot be borrowed go into a file per rank.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from ..._distributed.group import Group
from ..._distributed.parts import Part, keep_local_parts
from ..._distributed.shares import Share, divide
from ..._errors import CorruptError, MismatchError
from ..._foreign.readers import distributed
from ..._foreign.readers.files import open_source, read_source
from ..._format import native
from ..._format.lazy import LazyTensor, ShardedTensor, fill
from ..._format.tensorfile import CHUNK, TensorFile, digests, write_tensors
from ..._format.tensors import local_part
from ..._format.tree import leaves
from ..._load.conversion import live_names
from ..._report import abridge
from ..._storage import locate
from ..._storage.disk import sync_file, sync_folder
from .stored import Opened

# Not *.safetensors, although it is such a file: inference servers take all of those in a folder for weights.
SEAL = "resumable.state"
PROGRESS = "trainer_state.json"
_CONVERTED = "converted"
# Configs, tokenizers and cards are not among these, so users may edit them.
_STATE_FILE = re.compile(rf"(?!training_args\.bin).*\.(safetensors|pt|pth|bin|distcp|metadata|state)|{PROGRESS}")
_WEIGHTS_FILE = re.compile(r"model.*\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin")
_OTHER_LENDER = re.compile(r".*\.safetensors|adapter_model\.bin|optimizer\.(pt|bin)")
_MODEL_KEY = re.compile(r"(rank\d+/)?model/")


@dataclass(frozen=True)
class Seal:
    """What a seal says without opening any other file. Its fields are part of the stored format."""

    files: dict[str, str]  # By path within the folder: a checksum.
    borrowed: dict[str, str]  # By the manifest's key: an address in those files.
    notes: dict[str, Any]
    sharded: dict[str, Any] = field(default_factory=dict)  # By key: where its parts are in `shards`.
    shards: dict[str, str] = field(default_factory=dict)  # By rank: a file.
    # The addresses of the weights that have changed since the trainer wrote them.
    as_written: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Seal:
        with closing(locate(folder / SEAL).open()) as source:
            return cls(**json.loads(TensorFile(source).metadata["seal"]))

    def verify(self, folder: Path, ranks: Group, *, weights_only: bool = False) -> None:
        """Raise `CorruptError` if a file of state has changed, or one that the load needs is gone. On all ranks."""
        needed = {*self._files_lending(self._addresses(weights_only).values()), *self.shards.values()}
        if not weights_only:
            needed.add(PROGRESS)
            needed.update(name for name in self.files if _STATE_FILE.fullmatch(name) and (folder / name).exists())

        def verify_share() -> None:
            if ranks.rank == 0:
                with closing(locate(folder / SEAL).open()) as source:
                    TensorFile(source).verify()
            for name in sorted(needed)[ranks.rank :: ranks.size]:
                if not (folder / name).is_file():
                    raise _changed(folder / name, "is missing")
                if _checksum(folder / name) != self.files[name]:
                    raise _changed(folder / name, "fails its checksum")

        ranks.agree(verify_share)

    def open(self, folder: Path, model: nn.Module, *, weights_only: bool = False) -> Opened:
        """The caller has verified the folder."""
        addresses = self._addresses(weights_only)
        with ExitStack() as resources:

            @cache
            def own_file(name: str) -> TensorFile:
                return TensorFile(resources.enter_context(closing(locate(folder / name).open())))

            lent = _lendable(folder, self._files_lending(addresses.values()), model, resources)
            if lost := [key for key, address in addresses.items() if address not in lent]:
                raise MismatchError(
                    f"{folder} holds {abridge(lost)} in a converted form, which transformers does not convert back "
                    f"for a {type(model).__name__}. Resume with the class of model that saved it. Nothing was changed."
                )
            shards = {int(rank): own_file(name).tensors for rank, name in self.shards.items()}
            tensors: dict[str, LazyTensor] = {
                **own_file(SEAL).tensors,
                **{
                    key: ShardedTensor(key, item, lambda at, part: shards[at][part])
                    for key, item in self.sharded.items()
                },
                **{key: _Borrowed(lent[address]) for key, address in addresses.items()},
            }
            manifest = json.loads(own_file(SEAL).metadata["state"])
            snapshot = native.decode(
                _of_model(manifest) if weights_only else manifest, tensors.__getitem__, str(folder)
            )
            snapshot.resources.enter_context(resources.pop_all())
        return Opened(snapshot)

    def _addresses(self, weights_only: bool) -> dict[str, str]:
        return _of_weights(self.borrowed) | self.as_written if weights_only else self.borrowed

    def _files_lending(self, addresses: Collection[str]) -> list[str]:
        def lends(lender: str) -> bool:
            prefixes = (f"{lender}/", f"{_CONVERTED}/") if _WEIGHTS_FILE.fullmatch(lender) else f"{lender}/"
            return any(address.startswith(prefixes) for address in addresses)

        return [name for lender, names in _lenders(self.files).items() if lends(lender) for name in names]


class Sealer:
    """Seals one folder, and again if the state has moved on. Every rank makes the same calls."""

    def __init__(self, folder: Path, model: nn.Module, ranks: Group) -> None:
        self._folder, self._model, self._ranks = folder, model, ranks
        self._stamps: dict[str, tuple[int, int]] = {}  # The size and time of each file of state, when it was read.
        self._checksums: dict[str, str] = {}
        self._offers: dict[object, list[str]] = {}  # By the content of a tensor or of this rank's part: addresses.
        self._sealed: object = None
        self._first_weights: dict[str, str] | None = None

    def write(self, state: native.Encoded, notes: dict[str, Any]) -> None:
        """`state` is this rank's, from `PluginState.encoded`."""
        ranks, live = self._ranks, dict(state.tensors)
        stamps = ranks.on_first_rank(self._stamp_files)
        if self._stamps.keys() - stamps.keys():  # The user has deleted files, and does not want their content back.
            return
        parts = ranks.agree(lambda: keep_local_parts(state))
        hashes = ranks.agree(lambda: digests(state.tensors))
        content = json.dumps(state.manifest["entries"]), hashes, stamps, notes
        if all(ranks.all_gather(content == self._sealed)):
            return
        if stamps != self._stamps:
            self._stamps, self._first_weights = stamps, None
            self._read_files(live, parts or {})
        borrowed = self._borrow_shards(parts or {}, hashes)
        state.tensors = {key: tensor for key, tensor in state.tensors.items() if key not in borrowed}
        unborrowed = None if parts is None else {key: part for key, part in parts.items() if key not in borrowed}
        share = divide(state, unborrowed, ranks, keep_one_file=True)
        shards = ranks.gather(ranks.agree(lambda: self._write_shard(share)))
        ranks.on_first_rank(lambda: self._write_seal(share, shards, borrowed, hashes, notes))
        self._sealed = content

    def _stamp_files(self) -> dict[str, tuple[int, int]]:
        files = {path.relative_to(self._folder).as_posix(): path for path in self._folder.rglob("*") if path.is_file()}
        names = (name for name in sorted(files) if _STATE_FILE.fullmatch(name) and not name.startswith("resumable"))
        theirs = {name: files[name].stat() for name in names}
        return {name: (info.st_size, info.st_mtime_ns) for name, info in theirs.items()}

    def _read_files(self, live: Mapping[str, Any], parts: Mapping[str, Part]) -> None:
        ranks, names = self._ranks, list(self._stamps)

        def read_share() -> dict[str, str]:
            with ExitStack() as resources:
                lent = _lendable(self._folder, names, self._model, resources)
                self._offers = _offers(lent, live, parts, whole=ranks.rank == 0)
            return {name: _checksum(self._folder / name) for name in names[ranks.rank :: ranks.size]}

        self._checksums = {name: text for some in ranks.gather(ranks.agree(read_share)) for name, text in some.items()}

    def _addresses_for(self, key: str, content: object) -> list[str]:
        """A weight that happens to equal a moment must not come to depend on the optimizer's file."""
        offered = self._offers.get(content, [])
        return [address for address in offered if key.startswith("optimizer") == address.startswith("optimizer")]

    def _borrow_shards(self, parts: Mapping[str, Part], hashes: Mapping[str, bytes]) -> dict[str, str]:
        """For each sharded tensor that can be borrowed, an address at which every rank has found its part."""
        by_rank = self._ranks.gather(
            {key: self._addresses_for(key, (part, hashes[key])) for key, part in parts.items()}
        )

        def common() -> dict[str, str]:
            agreed = {
                key: set(some).intersection(*(own.get(key, ()) for own in by_rank)) for key, some in by_rank[0].items()
            }
            return {key: min(addresses) for key, addresses in agreed.items() if addresses}

        return self._ranks.on_first_rank(common)

    def _write_shard(self, share: Share) -> tuple[str, str] | None:
        """The file's name and checksum. The name is new, since an earlier seal may still rely on its own."""
        if not share.shard:
            return None
        path = self._folder / f"resumable-{self._ranks.rank}-{os.urandom(4).hex()}.state"
        write_tensors(locate(path), share.shard, {}, durable=True)
        return path.name, _checksum(path)

    def _write_seal(
        self,
        share: Share,
        shards: Sequence[tuple[str, str] | None],
        borrowed_shards: dict[str, str],
        hashes: Mapping[str, bytes],
        notes: dict[str, Any],
    ) -> None:
        assert share.state is not None  # The first rank has it.
        offered = {key: self._addresses_for(key, hashes.get(key)) for key in share.state.tensors}
        borrowed = borrowed_shards | {key: addresses[0] for key, addresses in offered.items() if addresses}
        if self._first_weights is None:
            self._first_weights = _of_weights(borrowed)
        seal = Seal(
            self._checksums | dict(filter(None, shards)),
            borrowed,
            notes,
            share.sharded,
            {str(rank): shard[0] for rank, shard in enumerate(shards) if shard},
            {key: address for key, address in self._first_weights.items() if borrowed.get(key) != address},
        )
        _sync(self._folder)
        dumps = partial(json.dumps, separators=(",", ":"))
        own = {key: tensor for key, tensor in share.state.tensors.items() if key not in borrowed}
        metadata = {"seal": dumps(vars(seal)), "state": dumps(share.state.manifest)}
        write_tensors(locate(self._folder / SEAL), own, metadata, durable=True)
        for path in self._folder.glob("resumable-*.state"):
            if path.name not in seal.files:
                path.unlink()


def _of_weights(addresses: Mapping[str, str]) -> dict[str, str]:
    return {key: address for key, address in addresses.items() if _MODEL_KEY.match(key)}


def _of_model(manifest: dict[str, Any]) -> dict[str, Any]:
    per_rank = [name for name in manifest.get("per_rank", ()) if name == "model"]
    return manifest | {"entries": {"model": manifest["entries"]["model"]}, "per_rank": per_rank}


def _lenders(names: Collection[str]) -> dict[str, list[str]]:
    """The files, and the `torch.distributed.checkpoint` folders, that tensors are borrowed from, with their files."""
    folders = [name.rpartition("/")[0] for name in names if name.endswith(f"/{distributed.METADATA}")]
    files = {name: [name] for name in names if _WEIGHTS_FILE.fullmatch(name) or _OTHER_LENDER.fullmatch(name)}
    return files | {folder: [name for name in names if name.startswith(f"{folder}/")] for folder in folders}


def _lendable(folder: Path, names: Collection[str], model: nn.Module, resources: ExitStack) -> dict[str, LazyTensor]:
    """By address, the tensors in the trainer's files, and those that transformers would make from several of them."""
    lent: dict[str, LazyTensor] = {}
    weights: dict[str, Any] = {}
    for lender, files in _lenders(names).items():
        location = locate(folder / lender)
        if files == [lender]:
            found = read_source(open_source(location, resources), resources)
        else:
            found = distributed.read_folder(location, [distributed.METADATA], resources)  # type: ignore[assignment]
        lent |= _addressed(lender, found.data)
        if _WEIGHTS_FILE.fullmatch(lender):
            weights |= found.data
    if not weights:  # An adapter's are only renamed.
        return lent
    as_stored = set(lent.values())
    converted = {name: tensor for name, tensor in live_names(model, weights).items() if tensor not in as_stored}
    return lent | _addressed(_CONVERTED, converted)


def _addressed(lender: str, data: Mapping[str, Any]) -> dict[str, LazyTensor]:
    return {"/".join(map(str, (lender, *path))): leaf for path, leaf in leaves(data) if isinstance(leaf, LazyTensor)}


def _offers(
    lent: Mapping[str, LazyTensor], live: Mapping[str, Any], parts: Mapping[str, Part], *, whole: bool
) -> dict[object, list[str]]:
    """Addresses by content. Of a tensor that is sharded here, only this rank's part is read."""

    def shaped_like(tensors: Iterable[Any]) -> dict[str, LazyTensor]:
        forms = {(tensor.shape, tensor.dtype) for tensor in tensors}
        return {address: tensor for address, tensor in lent.items() if (tensor.shape, tensor.dtype) in forms}

    offers: dict[object, list[str]] = defaultdict(list)
    unsharded = (tensor for key, tensor in live.items() if whole and key not in parts)
    for address, digest in digests(shaped_like(unsharded)).items():
        offers[digest].append(address)
    for part, example in {part: live[key] for key, part in parts.items()}.items():
        target = torch.empty_like(example, requires_grad=False)
        for address, tensor in shaped_like([example]).items():
            fill([(tensor, target)])
            offers[part, digests({"": local_part(target)[0]})[""]].append(address)
    return offers


class _Borrowed(LazyTensor):
    """Each borrower is an object of its own, since equal tensors may share an address without being tied."""

    def __init__(self, lender: LazyTensor) -> None:
        super().__init__(lender.shape, lender.dtype)
        self.lender = lender

    @classmethod
    def fill(cls, transfers: Sequence[tuple[_Borrowed, Tensor]]) -> None:
        fill([(borrowed.lender, target) for borrowed, target in transfers])


def _sync(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder, folder.parent]:
        if path.is_dir():
            sync_folder(str(path))
        else:
            with open(path, "rb+") as file:
                sync_file(file.fileno())


def _checksum(path: Path) -> str:
    digest = xxh3_64()
    with open(path, "rb") as file:
        for chunk in iter(partial(file.read, CHUNK), b""):
            digest.update(chunk)
    return digest.hexdigest()


def _changed(path: Path, fault: str) -> CorruptError:
    return CorruptError(
        f"{path} {fault}. Use an earlier checkpoint. If the change was meant, delete {SEAL} from that folder, and it "
        "resumes as the stock Trainer's checkpoints do."
    )
