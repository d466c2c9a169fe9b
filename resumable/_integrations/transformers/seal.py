"""The one file that is added to a Trainer's checkpoint folder. It is written last, so it marks the folder as whole.

It holds a checksum of every other file, and the engine's snapshot. A tensor that the Trainer's own files hold bit for
bit is *borrowed*: the seal stores only its address there.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from xxhash import xxh3_64

from ..._errors import CorruptError, MismatchError
from ..._foreign.readers.files import open_source, read_source
from ..._format import native
from ..._format.lazy import LazyTensor, fill
from ..._format.snapshot import Snapshot
from ..._format.tensorfile import CHUNK, TensorFile, digests, write_tensors
from ..._format.tree import leaves
from ..._load.conversion import live_names
from ..._report import abridge
from ..._storage import locate

# Not *.safetensors, although it is such a file: inference servers take all of those in a folder for weights.
SEAL = "resumable.state"
_OPTIMIZER = "optimizer.pt"
_CONVERTED = "converted"


@dataclass(frozen=True)
class Seal:
    """What a seal says without opening any other file."""

    files: dict[str, str]  # By path within the folder: a checksum.
    borrowed: dict[str, str]  # By the manifest's key: an address in those files.
    notes: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Seal:
        with closing(locate(folder / SEAL).open()) as source:
            fields = json.loads(TensorFile(source).metadata["seal"])
        return cls(fields["files"], fields["borrowed"], fields["notes"])

    def verify(self, folder: Path) -> None:
        """Check every byte in the folder, or raise `CorruptError`."""
        with closing(locate(folder / SEAL).open()) as source:
            TensorFile(source).verify()
        for name, checksum in self.files.items():
            if not (folder / name).is_file():
                raise _changed(folder / name, "is missing")
            if _checksum(folder / name) != checksum:
                raise _changed(folder / name, "fails its checksum")

    def snapshot(self, folder: Path, model: nn.Module) -> Snapshot:
        """The caller has verified the folder."""
        with ExitStack() as resources:
            file = TensorFile(resources.enter_context(closing(locate(folder / SEAL).open())))
            lent = _lendable(folder, list(self.files), model, resources)
            if lost := [key for key, address in self.borrowed.items() if address not in lent]:
                raise MismatchError(
                    f"{folder} holds {abridge(lost)} in a converted form, which transformers does not convert back "
                    f"for a {type(model).__name__}. Resume with the class of model that saved it. Nothing was changed."
                )
            tensors = {**file.tensors, **{key: _Borrowed(lent[address]) for key, address in self.borrowed.items()}}
            snapshot = native.decode(json.loads(file.metadata["state"]), tensors.__getitem__, str(folder))
            snapshot.resources.enter_context(resources.pop_all())
        return snapshot


def write_seal(folder: Path, names: list[str], state: native.Encoded, model: nn.Module, notes: dict[str, Any]) -> None:
    """Seal the named files, once they are safely on disk."""
    with ExitStack() as resources:
        lent = _lendable(folder, names, model, resources)
        addresses = {digest: address for address, digest in reversed(digests(lent).items())}
    borrowed = {key: addresses[digest] for key, digest in digests(state.tensors).items() if digest in addresses}
    own = {key: tensor for key, tensor in state.tensors.items() if key not in borrowed}
    for name in names:
        with open(folder / name, "rb+") as file:
            os.fsync(file.fileno())
    seal = Seal({name: _checksum(folder / name) for name in names}, borrowed, notes)
    dumps = partial(json.dumps, separators=(",", ":"))
    write_tensors(locate(folder / SEAL), own, {"seal": dumps(vars(seal)), "state": dumps(state.manifest)}, durable=True)


def _lendable(folder: Path, names: list[str], model: nn.Module, resources: ExitStack) -> dict[str, LazyTensor]:
    """By address, the tensors in the Trainer's files, and those that transformers would make from several of them."""
    lent: dict[str, LazyTensor] = {}
    weights: dict[str, Any] = {}
    for name in names:
        if name == _OPTIMIZER or name.endswith(".safetensors"):
            data = read_source(open_source(locate(folder / name), resources), resources).data
            lent |= _addressed(name, data)
            if name.startswith("model"):
                weights |= data
    if not weights:  # An adapter's are only renamed.
        return lent
    as_stored = set(lent.values())
    converted = {name: tensor for name, tensor in live_names(model, weights).items() if tensor not in as_stored}
    return lent | _addressed(_CONVERTED, converted)


def _addressed(file: str, data: Mapping[str, Any]) -> dict[str, LazyTensor]:
    return {"/".join(map(str, (file, *path))): leaf for path, leaf in leaves(data) if isinstance(leaf, LazyTensor)}


class _Borrowed(LazyTensor):
    """Each borrower is an object of its own, since equal tensors may share an address without being tied."""

    def __init__(self, lender: LazyTensor) -> None:
        super().__init__(lender.shape, lender.dtype)
        self.lender = lender

    @classmethod
    def fill(cls, transfers: Sequence[tuple[_Borrowed, Tensor]]) -> None:
        fill([(borrowed.lender, target) for borrowed, target in transfers])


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
