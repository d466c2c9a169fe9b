"""`resumable.read`: a checkpoint as plain nested data."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ._compat.modules import versions_of, with_versions
from ._errors import MismatchError
from ._foreign.natural import natural, unfolded
from ._foreign.recognize import Path, is_tensor_dict, kind_of, spell
from ._format.damage import parsing
from ._format.lazy import realize
from ._format.snapshot import SavedChanges, SavedInstance, SavedModule, SavedObject, Snapshot
from ._format.tree import children, is_flat
from ._load.stages import join_stages
from ._opening import open_snapshot
from ._plan.names import Globs
from ._plan.options import parse_globs
from ._report import abridge, printable
from ._storage import PathOrFile, locate

_NOTHING = object()


def read(path: PathOrFile, *, only: Iterable[str] | None = None, storage_options: dict[str, Any] | None = None) -> Any:
    """A checkpoint's nested data on the CPU, whatever wrote it. No code that it names is imported or run.

    Another tool's file comes back in its own nesting: a pickled module or optimizer as its state dict, and any other
    unknown object as a dict of its fields. In a file from this library each entry is a key, modules and optimizers
    are in torch's layout, and the histories are under "metrics". Pipeline stages come back as one model. A variable of
    `loop` is a key too. A plain object is a dict of its stored values, under names such as `"stats.mean"`, and what
    training changed inside any other entry has a key such as `"model/block.calls"`. A module that was saved
    through `trainable` comes back without its frozen base.

    Args:
        path: A file or a folder, as a path or an fsspec URL, or a binary file object. A run's folder stands for its
            newest valid checkpoint, which is checked whole.
        only: Globs for the entries and weights to return, as `skip` takes them: `"optimizer"`, `"head.*"` or
            `"ema/head.*"`. No other tensor is read or checked. A list that loses items becomes a dict by index.
        storage_options: Passed to fsspec for a URL.

    Raises:
        MismatchError: A glob in `only` matches nothing.
    """
    globs = None if only is None else parse_globs("only", only)
    with open_snapshot(locate(path, storage_options)) as snapshot:
        with parsing(snapshot.name):
            join_stages(snapshot)
        if globs is not None:
            return realize(_chosen(snapshot, globs))
        data = realize(natural(snapshot))
        snapshot.verify()
    return data


def _chosen(snapshot: Snapshot, only: tuple[str, ...]) -> Any:
    """To look into plain data is to read its arrays, so what the walk has stored is opened only if it may be meant."""
    walked = (SavedChanges, SavedInstance)
    others = {name: saved for name, saved in snapshot.entries.items() if not isinstance(saved, walked)}
    data, idle = _select(replace(snapshot, entries=others), only)
    if idle or any(re.fullmatch(r"[^./]*[*?\[][^./]*", glob) for glob in only):
        snapshot = unfolded(snapshot)
        data, idle = _select(snapshot, only)
    if idle:
        raise MismatchError(
            printable(f"only={idle} matches nothing in {snapshot.name}{_what_is_there(snapshot, idle)}.")
        )
    return {} if data is _NOTHING else data


def _select(snapshot: Snapshot, only: tuple[str, ...]) -> tuple[Any, list[str]]:
    """The data that the globs name, and the globs that name none."""
    globs = Globs(only)

    def may_match(name: str) -> bool:
        has_weights = isinstance(snapshot.entries[name], (SavedModule, SavedObject))
        return has_weights or globs.entry(name) or any(glob.startswith(f"{name}/") for glob in only)

    entries = {name: saved for name, saved in snapshot.entries.items() if snapshot.foreign or may_match(name)}
    data = _matching(natural(replace(snapshot, entries=entries)), (), globs)
    return data, [glob for glob in only if glob not in globs.used]


def _what_is_there(snapshot: Snapshot, idle: list[str]) -> str:
    globs = Globs(idle)
    modules = {entry: saved for entry, saved in snapshot.entries.items() if isinstance(saved, SavedModule)}
    if frozen := [name for entry, saved in modules.items() for name in saved.base if globs.weight(entry, name)]:
        return f", which has only fingerprints of {abridge(frozen)}. Read those from the frozen base's own file"
    return (
        f", which holds {abridge(list(snapshot.entries), 20)}. "
        'Name an entry, or weights as in "head.*"; `resumable inspect --all` lists them'
    )


def _matching(value: Any, path: Path, globs: Globs) -> Any:
    """The value less what no glob names. It looks inside one that is named whole too, to note each glob's use."""
    items = children(value)
    is_list = isinstance(value, (list, tuple))
    if items is None or kind_of(value) in ("optimizer", "scheduler") or (is_list and is_flat(value)):
        kept = {}
    elif is_tensor_dict(value):
        copy_roots = ["module"] if "n_averaged" in value else []  # Where an AveragedModel keeps the model.
        kept = {key: item for key, item in items if globs.weight(spell(path), key, copy_roots)}
    else:
        kept = {key: part for key, item in items if (part := _matching(item, (*path, key), globs)) is not _NOTHING}
    if path and globs.entry(spell(path)):
        return value
    if not kept:
        return _NOTHING
    if is_list and len(kept) == len(value):
        return list(kept.values())
    return kept if versions_of(value) is None else with_versions(kept, versions_of(value))
