"""Faults in a set-up that would spoil a resume, found before they do."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from .._errors import UnsupportedError
from .._format.native import encode
from .._format.snapshot import Snapshot
from .._kinds import Entry, Live, Registry
from .._kinds.module.entry import ModuleEntry
from .._kinds.values.objects import StatefulEntry
from .._report import join_name
from .attributes import unregistered_state
from .finding import Finding
from .memory import lack_of_memory
from .optimizers import miswired_optimizers, miswired_schedulers

__all__ = ["Finding", "check"]


def check(registry: Registry, device: torch.device | str | int | None) -> list[Finding]:
    live = Live(registry.entries())
    for module in live.of(ModuleEntry):
        module.weights()  # Makes FSDP put back the parameters that the optimizer knows.
    findings = [*unregistered_state(live), *miswired_optimizers(live), *miswired_schedulers(live)]
    foreign = {finding.name.rpartition("/")[0] for finding in findings if finding.kind == "foreign-parameter"}
    for name, entry in live.entries.items():
        if name not in foreign and (not isinstance(entry, StatefulEntry) or entry.can_be_asked):
            findings += _unsavable(entry, live)
    return findings if device is None else [*findings, *lack_of_memory(live, torch.device(device))]


def _unsavable(entry: Entry, live: Live) -> Iterator[Finding]:
    try:
        saved = entry.capture(live)
        encode(Snapshot({entry.name: saved}))
    except UnsupportedError as error:
        yield Finding("unsupported-value", entry.name, str(error).removesuffix(" Nothing was written."))
    else:
        yield from (Finding("unsaved", join_name(entry.name, n), why) for n, why in getattr(saved, "lost", {}).items())
