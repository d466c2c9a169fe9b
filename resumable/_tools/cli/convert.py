"""`resumable convert`: into this library's file, and back out of it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from ..._foreign.natural import natural
from ..._format import native
from ..._format.snapshot import Snapshot
from ..._report import abridge
from ..._storage import Location
from ..weights.choosing import Weights, make_whole, weights_of
from ..weights.parts import hide_config
from ..weights.plain import TORCH_ENDINGS, plain, write_torch, write_weights
from .text import count


def convert(snapshot: Snapshot, target: Location, to: str, entry: str | None) -> list[str]:
    """Write `target`, atomically, and return what to tell the user."""
    snapshot.verify()
    hide_config(snapshot)
    if to == "weights":
        weights = weights_of(snapshot, entry)
        write_weights(target, weights.state_dict())
        return [written(weights, target), *weights.remarks, *_notes(weights.doubts)]
    if to == "torch":
        doubts = chain.from_iterable(make_whole(snapshot).values())
        data = plain(natural(snapshot))
        write_torch(target, data)
        keys = f", with the keys {abridge(list(map(str, data)), 12)}" if isinstance(data, dict) and data else ""
        return [f"Wrote {target}, which torch.load() reads{keys}.", *_notes(doubts)]
    snapshot.info.pop("checksums", None)
    native.encode(snapshot).write(target, durable=True)
    hint = ["For a file that torch.load() reads, add --to torch."] if target.name.endswith(TORCH_ENDINGS) else []
    return [f"Wrote {target}, which state.load() reads.", *_notes(snapshot.info.get("notes", ())), *hint]


def written(weights: Weights, target: Location) -> str:
    form = "which torch.load() reads" if target.name.endswith(TORCH_ENDINGS) else "as plain safetensors"
    return f"Wrote {count(len(weights.values), 'tensor')} to {target}, {form}."


def _notes(doubts: Iterable[str]) -> list[str]:
    return [f"Note: {doubt}." for doubt in doubts]
