"""Opening a checkpoint of any format as a `Snapshot`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from ._errors import CorruptError
from ._foreign.found import Found
from ._foreign.readers import distributed, hugging_face, paddle
from ._foreign.readers.files import is_json_object, open_source, read_json, read_source, start_of
from ._format import folder as sharded_folder
from ._format import native
from ._format.snapshot import Snapshot
from ._format.tensorfile import is_tensor_file
from ._report import abridge, printable
from ._storage import Location

# Each is given a folder, the names in it and a stack for the files it opens, and returns None if it is not its kind.
_FOLDER_READERS: list[Callable[[Location, list[str], ExitStack], Found | Snapshot | None]] = [
    sharded_folder.read_folder,
    distributed.read_folder,
    hugging_face.read_folder,
    paddle.read_folder,
]


def holds_nothing(location: Location) -> bool:
    """Whether no checkpoint has been saved here yet."""
    return sharded_folder.is_absent(location)


def open_snapshot(location: Location, *, verify: bool = True) -> Snapshot:
    """Tell the format from the content. Raises `FileNotFoundError` if nothing is there."""
    with ExitStack() as resources:
        opened = _open_folder(location, resources) if location.is_dir() else _open_file(location, resources)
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
    return paddle.translate(location, found.data, resources) if paddle.is_paddle(found.data, location.name) else found


def _open_folder(folder: Location, resources: ExitStack) -> Found | Snapshot:
    names = folder.names()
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
        "these is the checkpoint, pass its path. In a folder that a Run wrote, use run.resume() or run.latest."
    )
