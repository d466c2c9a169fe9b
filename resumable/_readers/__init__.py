"""Opening a checkpoint of any format as a `Snapshot`."""

from .._errors import CorruptError
from .._format import native
from .._format.snapshot import Snapshot
from .._format.tensorfile import is_tensor_file
from .._storage import Location


def open_snapshot(location: Location) -> Snapshot:
    """Tell the format from the content. Raises `FileNotFoundError` if nothing is there."""
    source = location.open()
    try:
        if not is_tensor_file(source):
            raise CorruptError(f"{location} is not a checkpoint.")
        snapshot = native.open_file(source)
    except BaseException:
        source.close()
        raise
    snapshot.resources.callback(source.close)
    return snapshot
