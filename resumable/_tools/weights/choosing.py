"""The weights of a checkpoint as one state dict."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._compat.modules import versions_of, with_versions
from ..._errors import UnsupportedError
from ..._foreign.recognize import is_tensor_dict
from ..._format.damage import parsing
from ..._format.snapshot import SavedModule, Snapshot
from ..._format.tree import Record
from ..._load.stages import join_stages
from ..._report import abridge, printable
from .parts import Part, parts
from .plain import plain
from .request import UsageError


@dataclass
class Weights:
    """Under the names that they are written with. Tensors are still lazy."""

    source: str
    values: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=OrderedDict)  # By submodule.
    base: dict[str, Any] = field(default_factory=dict)  # Fingerprints of the frozen tensors that were not saved.
    remarks: list[str] = field(default_factory=list)  # On how the names were made.
    doubts: list[str] = field(default_factory=list)  # Ways in which these may not be the weights that were meant.

    def state_dict(self, values: Mapping[str, Any] | None = None) -> OrderedDict[str, Any]:
        return with_versions(self.values if values is None else values, self.versions)


def weights_of(snapshot: Snapshot, entry: str | None) -> Weights:
    """Those of every module, or of the one that `entry` names. `ema/module` names a submodule of `ema`."""
    doubts = make_whole(snapshot)
    chosen = _choose(snapshot, entry)
    weights = Weights(snapshot.name, doubts=doubts[None])
    for part, inner in chosen:
        weights.doubts += doubts[part.name]
        if snapshot.foreign and not inner and (inner := _wrappers(part.value)):
            weights.remarks.append(f"The prefix {inner!r} was taken off the names in {part.name}.")
        outer = f"{part.name.replace('/', '.')}." if len(chosen) > 1 else ""
        for key, value in _moved(part.value, inner, outer).items():
            if key in weights.values:
                raise UsageError(printable(f"Two modules would both give the name {key}. Choose one entry."))
            weights.values[key] = _plain_weight(key, value)
        weights.base |= _moved(part.base, inner, outer)
        versions = {f"{key}.".lstrip("."): version for key, version in (versions_of(part.value) or {}).items()}
        weights.versions |= {key.removesuffix("."): version for key, version in _moved(versions, inner, outer).items()}
    if len(chosen) > 1:
        names = abridge([part.name for part, _ in chosen])
        weights.remarks.append(f"Each name starts with its module's ({names}). For one alone, add --entry.")
    return weights


def _choose(snapshot: Snapshot, entry: str | None) -> list[tuple[Part, str]]:
    """Each module to take, with the prefix of the names to take from it."""
    candidates = [part for part in parts(snapshot) if part.kind == "module" or is_tensor_dict(part.value)]
    modules = [part for part in candidates if part.kind == "module" and (part.value or part.base)]
    if entry is None and modules:
        return [(part, "") for part in modules]
    for part in candidates:
        if entry == part.name:
            return [(part, "")]
        if entry and entry.startswith(f"{part.name}/"):
            submodule = entry.removeprefix(f"{part.name}/") + "."
            if any(key.startswith(submodule) for key in (*part.value, *part.base)):
                return [(part, submodule)]
    if not modules:
        raise UsageError(f"{snapshot.name} holds no weights. `resumable inspect` shows what it has.")
    names = abridge([part.name for part in modules], 12)
    raise UsageError(printable(f"{snapshot.name} has no module {entry}. It has {names}."))


def _plain_weight(key: str, value: Any) -> Any:
    if type(value) is Record and not key.endswith("_extra_state"):
        raise UnsupportedError(
            printable(
                f"{key} is a tensor subclass, {value.type_name}, which only its own code can put together. "
                "Load the checkpoint into the model, and save plain tensors from that."
            )
        )
    return plain(value)


def _moved(mapping: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    """The items whose keys start with `old`, with `new` in its place."""
    return {new + key.removeprefix(old): item for key, item in mapping.items() if key.startswith(old)}


def _wrappers(names: Collection[str], before: str = "") -> str:
    """The segments that DataParallel and torch.compile have put in front of every name."""
    for prefix in (f"{before}module.", f"{before}_orig_mod."):
        if names and all(name.startswith(prefix) for name in names):
            return _wrappers(names, prefix)
    return before


def make_whole(snapshot: Snapshot) -> defaultdict[str | None, list[str]]:
    """Join pipeline stages. Returns what to tell somebody who takes an entry out, or under None any entry."""
    doubts: defaultdict[str | None, list[str]] = defaultdict(list)
    with parsing(snapshot.name):
        doubts[None] += map(str, snapshot.info.get("notes", ()))
        for name in () if join_stages(snapshot) else snapshot.unshared_weights():
            doubts[name].append(f"the weights of {name} differ by rank, and only rank 0's were written")
        for name, saved in snapshot.entries.items():
            if isinstance(saved, SavedModule) and saved.base:
                doubts[name].append(
                    f"{name} was saved without its frozen base, so the result lacks {abridge(list(saved.base))}. "
                    "Load it over that base with strict=False"
                )
    return doubts
