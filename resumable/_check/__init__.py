"""Faults in a set-up that would spoil a resume, found before they do."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch

from .._errors import UnsupportedError
from .._format.native import encode
from .._format.snapshot import Saved, Snapshot
from .._kinds import Entry, Live, Registry
from .._kinds.module.entry import ModuleEntry
from .._kinds.values.objects import StatefulEntry
from .._report import join_name
from .faults import Finding, miswired_optimizers, miswired_schedulers, stray_tensors
from .memory import lack_of_memory

__all__ = ["Finding", "check"]


def check(registry: Registry, device: torch.device | str | int | None, ignore: Collection[str] = ()) -> list[Finding]:
    live = Live(registry.entries())
    for module in live.of(ModuleEntry):
        module.weights()  # Makes FSDP put back the parameters that the optimizer knows.
    findings = [*stray_tensors(live), *miswired_optimizers(live), *miswired_schedulers(live)]
    foreign = {finding.name.rpartition("/")[0] for finding in findings if finding.kind == "foreign-parameter"}
    if not registry.has_trained():
        registry.tracker.settle(live.entries)
    captured: dict[str, Saved] = {}
    for name, entry in live.entries.items():
        if name not in foreign and (not isinstance(entry, StatefulEntry) or entry.can_be_asked):
            findings += _unsavable(entry, live, captured)
    # Whatever has not been captured is taken to answer for all that it holds.
    unasked = [name for name in live.entries if name not in captured and name not in foreign]
    lost = registry.tracker.changes(live.entries, captured, [*ignore, *unasked]).lost
    findings += (Finding("unsaved", name, f"is {what}, which cannot be stored") for name, what in lost.items())
    return findings if device is None else [*findings, *lack_of_memory(live, torch.device(device))]


def _unsavable(entry: Entry, live: Live, captured: dict[str, Saved]) -> Iterator[Finding]:
    try:
        if (saved := entry.capture(live)) is not None:
            encode(Snapshot({entry.name: saved}))
            captured[entry.name] = saved
    except UnsupportedError as error:
        yield Finding("unsupported-value", entry.name, str(error).removesuffix(" Nothing was written."))
    else:
        yield from (Finding("unsaved", join_name(entry.name, n), why) for n, why in getattr(saved, "lost", {}).items())
