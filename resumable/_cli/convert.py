"""`resumable convert`: into this library's file, and back out of it."""

from __future__ import annotations

from .._foreign.natural import natural
from .._format import native
from .._format.snapshot import Snapshot
from .._report import abridge
from .._storage import Location
from .._weights.choosing import weights_of
from .._weights.plain import TORCH_ENDINGS, plain, write_torch, write_weights
from .text import count


def convert(snapshot: Snapshot, target: Location, to: str, entry: str | None) -> list[str]:
    """Write `target`, atomically, and return what to tell the user."""
    snapshot.verify()
    notes = [f"Note: {note}." for note in snapshot.info.get("notes", ())]
    if to == "native":
        snapshot.info.pop("checksums", None)
        native.encode(snapshot).write(target, durable=True)
        notes += ["For a file that torch.load() reads, add --to torch."] * target.name.endswith(TORCH_ENDINGS)
        return [f"Wrote {target}, which state.load() reads.", *notes]
    if unshared := snapshot.unshared_weights():
        notes.append(f"Note: the weights of {abridge(unshared)} differ by rank, and only rank 0's were written.")
    if to == "torch":
        data = plain(natural(snapshot))
        write_torch(target, data)
        keys = f", with the keys {abridge(list(map(str, data)), 12)}" if isinstance(data, dict) and data else ""
        return [f"Wrote {target}, which torch.load() reads{keys}.", *notes]
    weights, remarks = weights_of(snapshot, entry)
    write_weights(target, weights)
    form = "which torch.load() reads" if target.name.endswith(TORCH_ENDINGS) else "as plain safetensors"
    return [f"Wrote {count(len(weights), 'tensor')} to {target}, {form}.", *remarks, *notes]
