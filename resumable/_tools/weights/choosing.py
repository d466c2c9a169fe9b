"""The weights of a checkpoint as one state dict, and calls that do not fit the checkpoints that they name."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from ..._compat.modules import versions_of, with_versions
from ..._errors import MismatchError, UnsupportedError
from ..._foreign.natural import unfolded
from ..._foreign.recognize import is_tensor_dict
from ..._format.catalog import parse
from ..._format.damage import parsing
from ..._format.lazy import LazyTensor
from ..._format.snapshot import SavedModule, SavedValue, Snapshot
from ..._format.tree import Record
from ..._graph.reading import AS_BUILT
from ..._load.stages import join_stages
from ..._plan.names import bare, dotted
from ..._report import abridge, common_segments, printable
from ..._storage import Location
from .parts import Part, parts
from .plain import plain


class UsageError(MismatchError, ValueError):
    """The call cannot be carried out as given. Nothing was written."""


def require_apart(source: Location, snapshot: Snapshot, target: Location) -> None:
    """Refuse a target that is the checkpoint opened from `source`, one of its files, or any checkpoint of a run."""
    checkpoint = source
    if snapshot.name != str(source) and source.is_dir():  # A run's folder, which may hold other files too.
        checkpoint = source.child(snapshot.name.replace("\\", "/").rpartition("/")[2])
    replaced = [target.identity]
    if checkpoint.is_dir() and target.exists():
        with suppress(UnsupportedError):  # An open file lies in no folder.
            replaced.append(target.parent.identity)
            if not snapshot.foreign:  # Our shards lie one folder down.
                replaced.append(target.parent.parent.identity)
    if source.identity == target.identity or checkpoint.identity in replaced:
        raise UsageError(f"Writing {target} would lose the original, {snapshot.name}. Give the result another name.")
    if parse(target.name) and target.exists():
        raise UsageError(f"Writing {target} would lose a checkpoint of a run. Give the result another name.")


@dataclass
class Weights:
    """Under the names that they are written with. Tensors are still lazy."""

    source: str
    values: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=OrderedDict)  # By submodule.
    base: dict[str, Any] = field(default_factory=dict)  # Fingerprints of the frozen tensors that were not saved.
    remarks: list[str] = field(default_factory=list)  # On how the names were made.
    warnings: list[str] = field(default_factory=list)  # Ways in which these may not be the weights that were meant.

    def state_dict(self, values: Mapping[str, Any] | None = None) -> OrderedDict[str, Any]:
        return with_versions(self.values if values is None else values, self.versions)


def weights_of(snapshot: Snapshot, entry: str | None) -> Weights:
    """Those of every module, or of the one that `entry` names. `ema/module` names a submodule of `ema`."""
    warnings = make_whole(snapshot)
    chosen = _choose(snapshot, entry)
    weights = Weights(snapshot.name, warnings=warnings[None])
    for part, inner in chosen:
        weights.warnings += warnings[part.name]
        if snapshot.foreign and not inner and (inner := _wrappers(part.value)):
            weights.remarks.append(f"The prefix {inner!r} was taken off the names in {part.name}.")
        outer = f"{part.name.replace('/', '.')}." if len(chosen) > 1 else ""
        for key, value in _moved(part.value, inner, outer).items():
            if key in weights.values:
                raise UsageError(printable(f"Two modules would both give the name {key}. Choose one entry."))
            weights.values[key] = _plain_weight(key, value)
        weights.base |= (base := _moved(part.base, inner, outer))
        if unchanged := [key for key, fingerprint in base.items() if fingerprint is AS_BUILT]:
            weights.warnings.append(f"the result lacks {abridge(unchanged)}, which training did not change")
        versions = {f"{key}.".lstrip("."): version for key, version in (versions_of(part.value) or {}).items()}
        weights.versions |= {key.removesuffix("."): version for key, version in _moved(versions, inner, outer).items()}
    if len(chosen) > 1:
        names = abridge([part.name for part, _ in chosen])
        weights.remarks.append(f"Each name starts with its module's ({names}). For one alone, add --entry.")
    return weights


def _choose(snapshot: Snapshot, entry: str | None) -> list[tuple[Part, str]]:
    """Each module to take, with the prefix of the names to take from it."""
    found = parts(snapshot)
    modules = [part for part in found if part.kind == "module" and (part.value or part.base)]
    if entry is None and modules:
        return [(part, "") for part in modules]
    if entry and (named := _named(found, entry) or _named(_walked_parts(snapshot), entry)):
        return [named]
    names = [part.name for part in modules or _walked_parts(snapshot)]
    if not names:
        raise UsageError(f"{snapshot.name} holds no weights. `resumable inspect` shows what it has.")
    wanted = f"module {entry}" if entry else "module as an entry"
    cure = "" if modules else ' Name the weights in one of these, as in entry="agent/actor".'
    raise UsageError(printable(f"{snapshot.name} has no {wanted}. It has {abridge(names, 12)}.{cure}"))


def _named(found: list[Part], entry: str) -> tuple[Part, str] | None:
    for part in (part for part in found if part.kind == "module" or is_tensor_dict(part.value)):
        if entry == part.name:
            return part, ""
        inner = entry.removeprefix(f"{part.name}/") + "."
        if entry.startswith(f"{part.name}/") and any(key.startswith(inner) for key in (*part.value, *part.base)):
            return part, inner
    return None


def _walked_parts(snapshot: Snapshot) -> list[Part]:
    """The tensors in each variable and plain object, as if that were a module."""
    weights: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, saved in unfolded(snapshot).entries.items():
        if isinstance(saved, SavedValue) and saved is not snapshot.entries.get(name):
            root, _, inner = name.rpartition("/")
            whole = saved.value if is_tensor_dict(saved.value) else {"": saved.value}
            for key, value in whole.items():
                if (isinstance(value, LazyTensor) or value is AS_BUILT) and (root or key):
                    weights[root or name][dotted(inner if root else "", key)] = value
    found = []
    for root, values in weights.items():
        is_stored = {key: value is not AS_BUILT for key, value in values.items() if not key.endswith(".grad")}
        stored = with_versions({key: values[key] for key in is_stored if is_stored[key]}, {})
        if stored and not isinstance(snapshot.entries.get(root), SavedModule):
            found.append(Part(root, "module", stored, base={key: AS_BUILT for key in is_stored if not is_stored[key]}))
    return found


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
    """The items whose keys start with `old`, with `new` in its place, and without wrappers' segments further in."""
    inside = {key.removeprefix(old): item for key, item in mapping.items() if key.startswith(old)}
    return {new + bare(key, keep_module=True): item for key, item in inside.items()}


def _wrappers(names: Collection[str]) -> str:
    """The wrappers' segments in front of every name. Anywhere else, `module` is taken for a real child."""
    leading = takewhile(lambda segment: not bare(segment), common_segments(list(names)))
    return "".join(f"{segment}." for segment in leading)


def make_whole(snapshot: Snapshot) -> defaultdict[str | None, list[str]]:
    """Join pipeline stages. Returns what to tell somebody who takes an entry out, or under None any entry."""
    warnings: defaultdict[str | None, list[str]] = defaultdict(list)
    with parsing(snapshot.name):
        warnings[None] += map(str, snapshot.info.get("notes", ()))
        for name in () if join_stages(snapshot) else snapshot.unshared_weights():
            warnings[name].append(f"the weights of {name} differ by rank, and only rank 0's were written")
        for name, saved in snapshot.entries.items():
            if isinstance(saved, SavedModule) and saved.base:
                warnings[name].append(
                    f"{name} was saved without its frozen base, so the result lacks {abridge(list(saved.base))}. "
                    "Load it over that base with strict=False"
                )
    return warnings
