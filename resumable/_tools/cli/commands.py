"""The commands on checkpoints. Each takes the parsed arguments, and returns the exit status."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain

from ..._errors import CheckpointError, CorruptError
from ..._foreign.natural import natural
from ..._format import native
from ..._format.catalog import Catalog, is_run_folder
from ..._format.snapshot import Snapshot
from ..._opening import open_snapshot
from ..._report import abridge
from ..._run import checkpoints
from ..._storage import Location, locate
from ..weights.averaging import write_average
from ..weights.choosing import UsageError, Weights, make_whole, require_apart, weights_of
from ..weights.parts import hide_config
from ..weights.plain import TORCH_ENDINGS, plain, write_torch, write_weights
from .diff import differences
from .inspect import render, summarize
from .plot import draw
from .text import count, jsonable, say


def _locate(arguments: argparse.Namespace, path: str) -> Location:
    try:
        return locate(path, dict(arguments.storage_option))
    except (ValueError, TypeError, CheckpointError) as error:
        raise UsageError(str(error)) from None


def _open(arguments: argparse.Namespace, path: str) -> Snapshot:
    return open_snapshot(_locate(arguments, path))


def inspect(arguments: argparse.Namespace) -> int:
    location = _locate(arguments, arguments.path)
    listed = (
        checkpoints(arguments.path, storage_options=dict(arguments.storage_option)) if is_run_folder(location) else None
    )
    if listed is not None and not arguments.json:
        say(*str(listed).splitlines(), "")
    with open_snapshot(location, verify=False) as snapshot:
        summary = summarize(snapshot, everything=arguments.all)
    if not arguments.json:
        say(*render(summary, everything=arguments.all))
        return 0
    if listed is not None:
        summary["checkpoints"] = [
            {**asdict(c), "metrics": {k: jsonable(v) for k, v in c.metrics.items()}} for c in listed
        ]
    print(json.dumps(summary, indent=2))
    return 0


def verify(arguments: argparse.Namespace) -> int:
    location = _locate(arguments, arguments.path)
    if is_run_folder(location):
        return 0 if _verify_run(location) else 1
    say(_verdict(location))
    return 0


def _verdict(location: Location) -> str:
    """What can be said of a checkpoint that passes."""
    with open_snapshot(location) as snapshot:
        snapshot.verify()
    if snapshot.info.get("checksums", True):
        return f"{snapshot.name} is sound: every checksum matches."
    return (
        f"{snapshot.name} is complete and well formed. Its format ({snapshot.format}) leaves bytes without a "
        "checksum, so a changed value would go unseen."
    )


def _verify_run(folder: Location) -> bool:
    """Report on each checkpoint, newest first, and return whether all are valid. A trainer may be pruning them."""
    catalog = Catalog(folder)
    verdicts: list[bool] = []
    while not verdicts:  # All that were listed may be gone by their turn.
        listed = catalog.scan()
        if not listed:
            raise CorruptError(f"No save to {folder} has been completed. Try again once the run has saved.")
        for checkpoint in reversed(listed):
            try:
                say(_verdict(catalog.child(checkpoint.name)))
                verdicts.append(True)
            except (CorruptError, OSError) as error:
                if catalog.has_lost(checkpoint.name):
                    continue
                if isinstance(error, OSError):
                    raise
                say(f"resumable: {error}", file=sys.stderr)
                verdicts.append(False)
    return all(verdicts)


def diff(arguments: argparse.Namespace) -> int:
    with _open(arguments, arguments.a) as a, _open(arguments, arguments.b) as b:
        lines, total = differences(a, b, everything=arguments.all)
    if not total:
        say(f"{a.name} and {b.name} hold the same state.")
        return 0
    say(f"A is {a.name}, B is {b.name}", *lines, count(total, "difference"))
    return 1


def convert(arguments: argparse.Namespace) -> int:
    source, target = (_locate(arguments, path) for path in (arguments.source, arguments.target))
    if arguments.entry and arguments.to != "weights":
        raise UsageError("--entry chooses the module for --to weights. Add that, or leave it out.")
    with open_snapshot(source) as snapshot:
        require_apart(source, snapshot, target)
        say(*_convert(snapshot, target, arguments.to, arguments.entry))
    return 0


def _convert(snapshot: Snapshot, target: Location, to: str, entry: str | None) -> list[str]:
    """Write `target`, atomically, and return what to tell the user."""
    snapshot.verify()
    hide_config(snapshot)
    if to == "weights":
        weights = weights_of(snapshot, entry)
        write_weights(target, weights.state_dict())
        return [_written(weights, target), *weights.remarks, *_notes(weights.warnings)]
    if to == "torch":
        warnings = chain.from_iterable(make_whole(snapshot).values())
        data = plain(natural(snapshot))
        write_torch(target, data)
        keys = f", with the keys {abridge(list(map(str, data)), 12)}" if isinstance(data, dict) and data else ""
        return [f"Wrote {target}, which torch.load() reads{keys}.", *_notes(warnings)]
    snapshot.info.pop("checksums", None)
    native.encode(snapshot).write(target, durable=True)
    hint = ["For a file that torch.load() reads, add --to torch."] if target.name.endswith(TORCH_ENDINGS) else []
    return [f"Wrote {target}, which state.load() reads.", *_notes(snapshot.info.get("notes", ())), *hint]


def _written(weights: Weights, target: Location) -> str:
    form = "which torch.load() reads" if target.name.endswith(TORCH_ENDINGS) else "as plain safetensors"
    return f"Wrote {count(len(weights.values), 'tensor')} to {target}, {form}."


def _notes(warnings: Iterable[str]) -> list[str]:
    return [f"Note: {warning}." for warning in warnings]


def average(arguments: argparse.Namespace) -> int:
    sources = [_locate(arguments, path) for path in arguments.paths]
    target = sources.pop() if arguments.output is None else _locate(arguments, arguments.output)
    if arguments.output is None and target.exists():  # As in `resumable average runs/a/ckpt-*`.
        raise UsageError(f"{target} exists, and may be meant as a source. Name the result with -o.")
    weights = write_average(sources, target, arguments.entry)
    say(_written(weights, target), f"They are the mean of {count(len(sources), 'checkpoint')}.", *weights.remarks)
    return 0


def plot(arguments: argparse.Namespace) -> int:
    source, target = _locate(arguments, arguments.path), _locate(arguments, arguments.output)
    with open_snapshot(source, verify=False) as snapshot:
        require_apart(source, snapshot, target)
        say(draw(snapshot, target, everything=arguments.all))
    return 0
