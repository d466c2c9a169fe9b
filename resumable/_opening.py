"""Opening a checkpoint of any format as a `Snapshot`."""

from __future__ import annotations

import errno
from collections.abc import Callable
from contextlib import ExitStack

from ._errors import CorruptError
from ._foreign.found import Found
from ._foreign.readers import deepspeed, distributed, hugging_face, paddle
from ._foreign.readers.files import is_json_object, open_source, read_json, read_source, start_of
from ._format import folder as sharded_folder
from ._format import native
from ._format.catalog import FINGERPRINTS, parse
from ._format.search import open_newest
from ._format.snapshot import Snapshot
from ._format.tensorfile import is_tensor_file
from ._report import abridge, printable
from ._storage import Location
from ._storage.base import is_temporary

# Each is given a folder, the names in it and a stack for the files it opens, and returns None if it is not its kind.
_FOLDER_READERS: list[Callable[[Location, list[str], ExitStack], Found | Snapshot | None]] = [
    distributed.read_folder,
    deepspeed.read_folder,
    hugging_face.read_folder,
    paddle.read_folder,
]


def holds_nothing(location: Location) -> bool:
    """Whether nothing has been saved here yet: there is at most a folder, with a first save's beginnings."""

    def is_leftover(name: str) -> bool:
        if parse(name):
            return not sharded_folder.is_committed(location.child(name))
        return name == FINGERPRINTS or is_temporary(name)

    if sharded_folder.is_absent(location):
        return True
    # The second listing shows whether a trainer has committed one checkpoint and pruned another meanwhile.
    return location.is_dir() and all(map(is_leftover, names := location.names())) and names == location.names()


def open_snapshot(location: Location, *, verify: bool = True) -> Snapshot:
    """Tell the format from the content. Raises `FileNotFoundError` if nothing is there.

    A run's folder stands for its newest valid checkpoint. With `verify` that one is read whole, to know that it is.
    """
    with ExitStack() as resources:
        opened = _open_folder(location, resources, verify) if location.is_dir() else _open_file(location, resources)
        snapshot = opened.snapshot(str(location)) if isinstance(opened, Found) else opened
        snapshot.resources.enter_context(resources.pop_all())
    return snapshot


def _open_file(location: Location, resources: ExitStack) -> Found | Snapshot:
    source = open_source(location, resources)
    if is_tensor_file(source):
        return native.open_file(source)
    if is_json_object(start_of(source)):
        return hugging_face.read_index(location, read_json(source), resources)
    if weights := paddle.weights_beside(location):
        return _open_file(weights, resources)
    found = read_source(source, resources)
    if notes := deepspeed.notes_on_one_file(found.data):
        found.info["notes"] = notes
    return paddle.translate(location, found.data, resources) if paddle.is_paddle(found.data, location.name) else found


def _open_folder(folder: Location, resources: ExitStack, verify: bool) -> Found | Snapshot:
    names = folder.names()
    if (sharded := sharded_folder.read_folder(folder, names, resources)) is not None:
        return sharded
    if any(map(parse, names)):
        if (newest := open_newest(folder, resources, verify=verify)) is None:
            raise FileNotFoundError(errno.ENOENT, "No save to this run's folder has been completed", str(folder))
        return newest
    for reader in _FOLDER_READERS:
        if (opened := reader(folder, names, resources)) is not None:
            return opened
    if "data.pkl" in names:
        raise CorruptError(
            f"{folder} is a torch.save file that has been unzipped. Pack it again with "
            f"`python -m zipfile -c checkpoint.pt {folder}`, and load that."
        )
    shown = [name for name in names if not name.startswith(".")]
    if not shown:
        raise CorruptError(f"{folder} is an empty folder, with no checkpoint in it. Check the path.")
    raise CorruptError(
        f"{folder} is a folder, but not itself a checkpoint. It holds {printable(abridge(shown, 10))}. If one of "
        "these is a checkpoint or a run's folder, pass its path. For a Run that is open, that is run.latest."
    )
