"""The weights of a checkpoint as one state dict."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from .._compat.state_dicts import versions_of, with_versions
from .._format.snapshot import Snapshot
from .._report import abridge
from .parts import parts
from .plain import plain
from .request import UsageError


def weights_of(snapshot: Snapshot, entry: str | None) -> tuple[Any, list[str]]:
    modules = {part.name: part.value for part in parts(snapshot) if part.kind == "module" and part.value}
    if not modules:
        raise UsageError(f"{snapshot.name} holds no weights. `resumable inspect` shows what it has.")
    if entry is not None and entry not in modules:
        raise UsageError(f"{snapshot.name} has no module {entry}. It has {abridge(list(modules), 12)}.")
    chosen = {entry: modules[entry]} if entry is not None else modules
    weights: dict[str, Any] = {}
    versions, remarks = OrderedDict(), []
    for name, module in chosen.items():
        prefix, wrappers = f"{name.replace('/', '.')}." * (len(chosen) > 1), ""
        while snapshot.foreign and module and (more := _shared_wrapper(module, wrappers)):
            wrappers += more
        remarks += [f"The prefix {wrappers!r} was taken off the names in {name}."] * bool(wrappers)
        weights.update((prefix + key.removeprefix(wrappers), plain(value)) for key, value in module.items())
        for key, version in (versions_of(module) or {}).items():
            versions[(prefix + f"{key}.".removeprefix(wrappers)).strip(".")] = version
    if len(chosen) > 1:
        remarks.append(f"Each name starts with its module's ({abridge(list(chosen))}). For one alone, add --entry.")
    return with_versions(weights, versions), remarks


def _shared_wrapper(names: Mapping[str, Any], before: str) -> str | None:
    return next((w for w in ("module.", "_orig_mod.") if all(name.startswith(before + w) for name in names)), None)
