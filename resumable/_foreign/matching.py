"""Finding the live entries among the values of another tool's checkpoint.

An entry takes what `rename` gives it, else what has its own name, else the best of what is left: by the usual
spellings, then by structure. A place within the file is spelled `optimizer_states/0`, in messages and in `rename`.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._compat.state_dicts import versions_of, with_versions
from .._format import arrays
from .._format.lazy import ComputedTensor, LazyTensor
from .._format.snapshot import Saved, SavedHistory, SavedModule, SavedObject, SavedRandom, SavedValue
from .._format.tree import Record, children, leaves, map_children
from .._plan.names import bare
from .._plan.plan import Binding, Plan
from .._plan.problems import argument
from .likeness import Shapes, is_copy, is_named, optimizer_fit, qualifiers, weights_fit, words
from .recognize import Path, generator_states, is_tensor_dict, kind_of, places, spell, unlinked

_KINDS = ("object", "module", "optimizer", "scheduler")  # In the order in which they choose.
_FORMED = _KINDS[1:]  # These can be told by their form.
_USERS_RNG = "rng/own"  # The name of a user's entry called rng, as `rng` is the global generators.
_GONE = object()


@dataclass(frozen=True)
class Wanted:
    """A live entry, described."""

    kind: str  # As in `Saved.kind`.
    # A module's weights by name, or an optimizer's parameters by full name, with their shapes where known.
    shapes: Shapes
    placeholder: bool = False  # The entry is None.


@dataclass(eq=False)
class _Candidate:
    """A value, or one module's share of a state dict that holds several, or several that make up one module."""

    paths: list[Path]
    value: Any
    share: str | None = None

    @property
    def name(self) -> str:
        return " and ".join(map(spell, self.paths)) if self.share is None else f"{spell(self.paths[0])}/{self.share}"


def claim(
    plan: Plan, info: Mapping[str, Any], found: Mapping[str, Saved], wanted: Mapping[str, Wanted]
) -> dict[str, Binding]:
    """By live entry name, what it is loaded from and the name that has in the file. `rename` is already applied.

    A claimed value stays a `SavedValue`, which the entry interprets. Of the unclaimed, a `SavedValue` or a
    `SavedHistory` becomes an entry, and any other kind is listed as unused.
    """
    for note in info.get("notes", ()):
        plan.note("assumed", "", "weights", note, warn=True)
    claims = _Claims(plan, info, found, wanted)
    claims.by_name()
    for kind in _KINDS:
        claims.by_likeness(kind)
    claims.warn_of_namesakes()
    claims.plain_values()
    claims.leftovers()
    return claims.result


class _Claims:
    def __init__(
        self, plan: Plan, info: Mapping[str, Any], found: Mapping[str, Saved], wanted: Mapping[str, Wanted]
    ) -> None:
        self.plan, self.info, self.wanted = plan, info, wanted
        self.result = {name: Binding(name, saved) for name, saved in found.items() if not isinstance(saved, SavedValue)}
        self.top = {name: saved.value for name, saved in found.items() if isinstance(saved, SavedValue)}
        if "rng" in self.top:
            states = generator_states(self.top["rng"])
            given = [item for _, item in children(self.top["rng"]) or () if not isinstance(item, list) or item]
            if states and len(states) == sum(item is not None for item in given):
                self.result["rng"] = Binding("rng", SavedRandom(states))
                del self.top["rng"]
            else:
                self.top[_USERS_RNG] = self.top.pop("rng")
        self.places = {path: item for name, value in self.top.items() for path, item in places(value, (name,))}
        self.kinds = {path: kind_of(value) for path, value in self.places.items()}
        self.numbers = self.list_numbers()
        self.taken: set[Path] = set()
        self.shares: dict[Path, set[str]] = {}  # The prefixes taken out of a state dict.
        # An optimizer is likelier to be named as its model was, and a scheduler as its optimizer.
        self.aliases: dict[frozenset[str], frozenset[str]] = {}

    def list_numbers(self) -> dict[Path, int]:
        """The number that a live name would have for each item of a list, as `opt2` for the last in [m, m, o, o]."""
        lists: dict[Path, list[Path]] = {}
        for path in self.places:
            holder = self.places[path[:-1]] if path[:-1] else self.info.get("nesting")
            if isinstance(holder, (list, tuple)) and str(path[-1]).isdecimal():
                lists.setdefault(path[:-1], []).append(path)
        names = [[name for name, entry in self.wanted.items() if entry.kind == kind] for kind in _FORMED]
        from_one = any(len(some) > 1 and str(len(some)) in words(some) and "0" not in words(some) for some in names)
        numbers = {}
        for items in lists.values():
            mixed = len({self.kinds[path] for path in items if self.places[path] is not None}) > 1
            seen: Counter[str] = Counter()
            for path in items:
                numbers[path] = from_one + (seen[self.kinds[path]] if mixed else int(path[-1]))
                seen[self.kinds[path]] += 1
        return numbers

    def open_entries(self, kind: str) -> list[str]:
        return [name for name, entry in self.wanted.items() if entry.kind == kind and name not in self.result]

    def is_free(self, path: Path) -> bool:
        return path not in self.shares and not any(path[: len(other)] == other[: len(path)] for other in self.taken)

    def take(self, entry: str, candidate: _Candidate) -> None:
        kind, value = self.wanted[entry].kind, candidate.value
        if candidate.share is not None:
            self.shares.setdefault(candidate.paths[0], set()).add(candidate.share)
        else:
            self.taken.update(candidate.paths)
        if kind == "module" and isinstance(value, dict):
            value = map_children(value, lambda _, item: _as_tensor(item))
        self.result[entry] = Binding(
            candidate.share or candidate.name, SavedValue(unlinked(value)), len(candidate.paths) > 1
        )
        if kind in _KINDS:
            self.aliases[qualifiers(words([entry]))] = qualifiers(self.words(candidate))
        if candidate.name not in (entry, entry.removeprefix("metrics/")):
            self.plan.note("renamed", entry, "", f"saved as {candidate.name}", exact=True)

    def by_name(self) -> None:
        spelled = {spell(path): path for path in sorted(self.places, key=len, reverse=True)}
        for source, target in self.plan.rename.rules.items():
            entry = target if target in self.wanted else f"metrics/{target}"
            if entry in self.wanted and len(path := spelled.get(source, ())) > 1:
                self.plan.rename.used.add(source)
                self.take(entry, _Candidate([path], self.places[path]))
        for entry, wanted in self.wanted.items():
            path = spelled.get(entry, ())
            if path and entry not in self.result and self.is_free(path) and self.suits(wanted, path):
                self.take(entry, _Candidate([path], self.places[path]))

    def suits(self, wanted: Wanted, path: Path) -> bool:
        """Whether what has an entry's own name is its state, and not a label such as "adam" or a wrapping around it."""
        value = self.places[path]
        held = {kind for inner, kind in self.kinds.items() if inner[: len(path)] == path}
        if wanted.kind not in _FORMED:
            return not wanted.placeholder or held == {"value"}
        if value is None:
            return wanted.kind != "module"
        if self.kinds[path] != "value" or wanted.kind in held:
            return self.kinds[path] == wanted.kind
        # It may be a layout of the entry's own, unless the file has a usual one elsewhere.
        is_label = type(value) is Record and not value  # A class.
        stateless = not value and not wanted.shapes
        own_layout = is_tensor_dict(value) or (isinstance(value, dict) and stateless)
        return isinstance(value, dict) and not is_label and (own_layout or wanted.kind not in self.kinds.values())

    def words(self, candidate: _Candidate) -> frozenset[str]:
        path = candidate.paths[0]
        if isinstance(candidate.value, dict) and "_growth_tracker" in candidate.value and "scaler" not in words(path):
            return words(["scaler"])
        # The index in a list of one says nothing.
        telling = [i for i, key in enumerate(path) if not (i and key == 0 and len(self.places[path[:i]]) == 1)]
        keys = [self.numbers.get(path[: i + 1], path[i]) for i in telling]
        return words([*keys, candidate.share or ""]) if len(candidate.paths) == 1 else frozenset()

    def candidates(self, entry: str) -> Iterator[_Candidate]:
        wanted = self.wanted[entry]
        free = {path: value for path, value in self.places.items() if isinstance(value, dict) and self.is_free(path)}
        free = {path: value for path, value in free.items() if not self.plan.skip.entry(spell(path))}
        # Objects have no form to be told by, nor have other packages' schedulers.
        by_name_alone = wanted.kind in ("object", "scheduler") and wanted.kind not in self.kinds.values()
        for path, value in free.items():
            candidate = _Candidate([path], value)
            in_form = is_tensor_dict(value) if wanted.kind == "module" else self.kinds[path] == wanted.kind
            if in_form or (by_name_alone and self.words(candidate) == words([entry]) != frozenset()):
                yield candidate
        if wanted.kind != "module":
            return
        parts = {bare(name).partition(".")[0] for name in wanted.shapes}
        pieces = [path for path in free if len(path) == 1 and path[0] in parts and self.kinds[path] == "module"]
        if len(pieces) > 1:
            yield _Candidate(pieces, {f"{path[0]}.{key}": item for path in pieces for key, item in free[path].items()})
        if sum(other.kind == "module" for other in self.wanted.values()) > 1:
            for path, kind in self.kinds.items():
                if kind == "module" and (path in free or path in self.shares):
                    for share in sorted({_first(key) for key in self.places[path]} - self.shares.get(path, set())):
                        if qualifiers(words([share])) == qualifiers(words(entry.split("/")[-1:])):
                            yield _Candidate([path], _share(self.places[path], share), share)

    def score(self, entry: str, candidate: _Candidate) -> tuple[Any, ...] | None:
        """Higher is better; None if the entry is better off with nothing."""
        wanted, ours, theirs = self.wanted[entry], words([entry]), self.words(candidate)
        last = words([candidate.share or self.numbers.get(candidate.paths[0], candidate.paths[0][-1])])
        spelled = (
            2 if qualifiers(theirs) == qualifiers(ours) else int(qualifiers(last) == qualifiers(ours) and bool(last))
        )
        follows = self.aliases.get(qualifiers(ours)) == qualifiers(theirs) and wanted.kind != "module"
        spelled = spelled or int(follows)
        alone = sum(other.kind == wanted.kind for other in self.wanted.values()) == 1
        if wanted.kind == "module":
            fit = weights_fit(candidate.value, wanted.shapes, self.plan.rename.rules, (candidate.name, entry))
            if not wanted.shapes or (is_copy(ours) and not is_copy(theirs) and not alone):
                return None
            # Weights that match nowhere are still taken where nothing else could be meant, for the error to name them.
            meant = spelled == 2 or (alone and (fit > 0 or kind_of(candidate.value) == "module"))
            return (fit > 0, is_copy(ours) == is_copy(theirs), spelled, fit) if meant or fit >= 0.4 else None
        if wanted.kind == "optimizer":
            fit = optimizer_fit(candidate.value, wanted.shapes)
            meant = spelled > 0 or (alone and not qualifiers(ours) and not self.is_anothers(theirs))
            # A plain `optim` or `optims/0` may be another module's, so it gives way to one that fits.
            sure = fit >= 0.5 or (spelled > 0 and is_named(ours))
            return (sure, spelled, follows, fit) if meant or sure else None
        # A scheduler has no structure to tell whose it is, so one that is named for something else is left alone.
        both_named = is_named(ours) and is_named(theirs)
        elsewhere = wanted.kind == "scheduler" and not spelled and (both_named or self.is_anothers(theirs))
        return None if elsewhere else (spelled, follows)

    def spare(self, kind: str) -> list[_Candidate]:
        paths = [path for path, found in self.kinds.items() if found == kind and self.is_free(path)]
        return [_Candidate([path], self.places[path]) for path in paths]

    def is_anothers(self, name: frozenset[str]) -> bool:
        """Whether this is named for weights that no entry has claimed, as `optD` is for `netD`."""
        owner = qualifiers(name)
        named = is_named(name) and owner not in self.aliases.values()
        return named and any(qualifiers(self.words(other)) == owner for other in self.spare("module"))

    def warn_of_namesakes(self) -> None:
        """Scripts save a new instance as `model`, for its architecture, and the trained weights as `state_dict`."""
        for entry, wanted in self.wanted.items():
            decided = entry in self.plan.rename.rules.values() or self.plan.skip.entry(entry)
            if wanted.kind not in ("module", "optimizer") or (entry,) not in self.taken or decided:
                continue
            chosen = _Candidate([(entry,)], self.places[entry,])
            for other in self.spare(wanted.kind):
                alike = qualifiers(self.words(other)) == qualifiers(words([entry])) and len(other.paths[0]) == 1
                if not alike or not _tensors(other) or _same(chosen, other) or self.plan.skip.entry(other.name):
                    continue
                if not (self.score(entry, other) or [False])[0]:  # It does not fit.
                    continue
                cure = argument("rename", {other.name: entry})
                detail = f"is loaded from {entry}, though {other.name} fits too; for that, pass {cure}"
                self.plan.note("assumed", entry, "", detail, warn=True)

    def by_likeness(self, kind: str) -> None:
        while True:
            pairs = [(entry, candidate) for entry in self.open_entries(kind) for candidate in self.candidates(entry)]
            scored = [(score, *pair) for pair in pairs if (score := self.score(*pair)) is not None]
            if not scored:
                return
            best, entry, candidate = max(scored, key=lambda item: item[0])
            equals = [(name, other) for score, name, other in scored if score == best]
            rivals = [other.name for name, other in equals if name == entry and not _same(other, candidate)]
            takers = [name for name, other in equals if name != entry and other.name == candidate.name]
            if (rivals or takers) and not self.plan.skip.entry(entry):
                sources = " or ".join([candidate.name, *rivals])
                detail = f"could be loaded from {sources}" + f", and so could {', '.join(takers)}" * bool(takers)
                self.plan.refuse(entry, detail, f"choose with {argument('rename', {candidate.name: entry})}")
            self.take(entry, candidate)

    def plain_values(self) -> None:
        """Histories, counters and other values, which may sit beside the weights in a nested dict."""
        bare_tensors = ("state_dict",)
        is_bare = self.info.get("nesting") == "state_dict" and self.kinds.get(bare_tensors) == "value"
        if is_bare and self.is_free(bare_tensors):  # No weights after all, but a few values that are all tensors.
            self.top |= self.top.pop("state_dict")
            self.places = {(name,): value for name, value in self.top.items()}
            self.kinds = dict.fromkeys(self.places, "value")
        homes = {(), ("meta",), *(path[:-1] for path in (*self.taken, *self.shares))}
        for entry, wanted in self.wanted.items():
            if entry in self.result or wanted.kind in ("module", "optimizer", "scheduler") or entry == "rng":
                continue
            for name in ("step", "global_step") if entry == "step" else (entry.removeprefix("metrics/"),):
                paths = [p for p in self.places if p[-1] == name and self.suits(wanted, p) and self.is_free(p)]
                if wanted.kind == "history":
                    paths = [path for path in paths if _is_history(self.places[path], or_number=len(path) == 1)]
                else:
                    paths = [path for path in paths if path[:-1] in homes]
                nearest = [path for path in paths if len(path) == min(map(len, paths))]
                if len(nearest) > 1:
                    cure = f"choose with {argument('rename', {spell(nearest[0]): entry.removeprefix('metrics/')})}"
                    self.plan.refuse(entry, f"could be loaded from {' or '.join(map(spell, nearest))}", cure)
                if nearest:
                    self.take(entry, _Candidate(nearest[:1], self.places[nearest[0]]))
                    self.taken -= {("global_step",)}  # It fills `step` as well as its own name.
                    break
        if "step" not in self.result and "global_step" in self.result and "global_step" in self.top:
            self.result["step"] = self.result["global_step"]

    def leftovers(self) -> None:
        for name, value in self.top.items():
            rest = self.rest((name,), value)
            if name == "metrics" and isinstance(rest, dict):
                for key in [key for key, item in rest.items() if _is_history(item, or_number=True)]:
                    self.result.setdefault(f"metrics/{key}", Binding(f"metrics/{key}", SavedHistory(rest[key])))
                rest = {key: item for key, item in rest.items() if f"metrics/{key}" not in self.result} or _GONE
            if rest is _GONE or (rest is None and name in (*self.wanted, "metrics")):
                continue
            wanted = self.wanted.get(name)
            if name in self.result or (wanted and wanted.kind in ("optimizer", "scheduler")):
                self.unused(name, SavedObject(None))
            else:  # `metrics` holds only histories here.
                self.result["metrics (as saved)" if name == "metrics" else name] = Binding(name, SavedValue(rest))

    def rest(self, path: Path, value: Any) -> Any:
        """The value without what was claimed, and without weights and optimizer state, which are listed as unused."""
        kind = self.kinds.get(path)
        if path in self.taken:
            return _GONE
        if path in self.shares:
            if left := sorted({_first(key) for key in value} - self.shares[path]):
                self.plan.note("unused", spell(path), ", ".join(left), "no module here has this name", warn=True)
            return _GONE
        if kind in ("module", "optimizer") or (kind == "scheduler" and path[0] in self.wanted):
            self.unused(spell(path), SavedModule(dict(value)) if kind == "module" else SavedObject(None))
            return _GONE
        if kind != "value" or not any((*path, key) in self.places for key, _ in children(value) or ()):
            return unlinked(value)
        result = map_children(value, lambda key, item: self.rest((*path, key), item))
        gone = [key for key, item in children(result) or () if item is _GONE]
        if len(gone) == len(list(children(result) or ())):
            return _GONE
        if isinstance(result, (list, tuple, deque)):
            return map_children(result, lambda _, item: None if item is _GONE else item)
        for key in gone:
            del (result if isinstance(result, dict) else vars(result))[key]
        return result

    def unused(self, name: str, saved: Saved) -> None:
        occupied = name in self.result or (name in self.wanted and not self.wanted[name].placeholder)
        self.result[f"{name} (as saved)" if occupied else name] = Binding(name, saved)


def _first(key: str) -> str:
    return bare(key).partition(".")[0]


def _share(weights: Any, prefix: str) -> Any:
    def within(mapping: Mapping[str, Any]) -> dict[str, Any]:
        inside = (key for key in mapping if isinstance(key, str) and _first(f"{key}.") == prefix)
        return {f".{key}.".partition(f".{prefix}.")[2][:-1]: mapping[key] for key in inside}

    return with_versions(within(weights), within(versions_of(weights) or {}))


def _same(a: _Candidate, b: _Candidate) -> bool:
    """Whether it makes no difference which is loaded, as when a module is saved whole and as its state dict."""
    return a is b or _tensors(a) == _tensors(b) != []


def _tensors(candidate: _Candidate) -> list[LazyTensor]:
    return [leaf for _, leaf in leaves(candidate.value) if isinstance(leaf, LazyTensor)]


def _as_tensor(value: Any) -> Any:
    plain = isinstance(value, np.ndarray) and value.dtype.str[1:] in arrays.TORCH_HAS
    return ComputedTensor.of(arrays.from_numpy(value)) if plain else value


def _is_history(value: Any, *, or_number: bool) -> bool:
    if isinstance(value, (LazyTensor, np.ndarray)):
        return or_number or bool(value.shape)
    return isinstance(value, (list, tuple, deque)) or (or_number and isinstance(value, (int, float, np.number)))
