"""Committing the ranks' shares: one file, or one generation of a sharded folder."""

from __future__ import annotations

from contextlib import suppress

from .._errors import UnsupportedError
from .._format import folder
from .._format.tensorfile import write_tensors
from .._storage import LocalPath, Location, OpenFile
from .group import Group
from .shares import Share


def must_stay_one_file(location: Location) -> bool:
    """Few filesystems can put a folder in a file's place safely, so that is tried only for state that is sharded."""
    return isinstance(location, OpenFile) or (location.exists() and not location.is_dir())


def write_share(share: Share, location: Location, group: Group, *, durable: bool) -> None:
    """Called on every rank. Either all return and the checkpoint is committed, or all raise."""
    # A path that has become a folder stays one, since only its pointer can be replaced atomically.
    if share.shard is None and not group.on_first_rank(lambda: folder.is_sharded_folder(location)):
        group.on_first_rank(lambda: share.state and share.state.write(location, durable=durable))
    elif group.on_first_rank(lambda: location.exists() and not location.is_dir()):
        _replace_file(share, location, group, durable)
    else:
        _write_generation(share, location, group, durable)
        if group.rank == 0 and isinstance(location, LocalPath):
            with suppress(OSError):
                _beside(location).remove()  # A kill just after the exchange leaves the old file there.


def _write_generation(share: Share, location: Location, group: Group, durable: bool) -> None:
    name = group.on_first_rank(lambda: folder.begin(location, durable=durable))
    generation = location.child(name)

    def write_shard() -> str | None:
        if share.shard is None:
            return None
        return write_tensors(generation.child(folder.shard_name(group.rank)), share.shard, {}, durable=durable)

    try:
        written = [digest for digest in group.gather(group.agree(write_shard)) if digest is not None]

        def write_state() -> str:
            assert share.state is not None
            share.state.manifest |= {"sharded": share.layout, "shard_digests": written}
            return share.state.write(generation.child(folder.STATE), durable=durable)

        digest = group.on_first_rank(write_state)
    except (OSError, UnsupportedError):
        if group.rank == 0:  # All ranks have stopped writing, and a full disk needs the room back.
            with suppress(OSError):
                generation.remove()
        raise
    group.on_first_rank(lambda: folder.commit(location, name, digest, len(written), durable=durable))


def _replace_file(share: Share, location: Location, group: Group, durable: bool) -> None:
    """A run that has outgrown one file: the folder is made beside it, and the two trade places in one step."""
    refusal = UnsupportedError(
        f"A sharded checkpoint is a folder, and {location} is a file that cannot be replaced by one safely. Save to a "
        "new path. Nothing was replaced."
    )
    if not isinstance(location, LocalPath):
        raise refusal
    real, beside = LocalPath(location.identity), _beside(location)
    group.on_first_rank(beside.remove)
    _write_generation(share, beside, group, durable)

    def swap() -> None:
        try:
            if not real.exchange(beside, durable=durable):
                raise refusal
        finally:
            beside.remove()

    group.on_first_rank(swap)


def _beside(location: LocalPath) -> LocalPath:
    real = LocalPath(location.identity)
    return real.parent.child(f".{real.name}.resumable-folder")
