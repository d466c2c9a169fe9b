"""Finding the live entries among the values of another tool's checkpoint.

An entry takes what `rename` gives it, else what has its own name, else the best of what is left: by the usual
spellings, then by structure. A place within the file is spelled `optimizer_states/0`, in messages and in `rename`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._format import arrays
from .._format.lazy import ComputedTensor
from .._format.snapshot import Saved, SavedHistory, SavedModule, SavedObject, SavedRandom, SavedValue
from .._format.tree import Record, children, map_children
from .._plan.plan import Binding, Plan
from .._plan.problems import argument
from .candidates import Candidates, Wanted
from .contents import Candidate, Contents, counts_from_one, qualifiers, words
from .recognize import (
    STEP_NAMES,
    Path,
    generator_states,
    holds_only_generators,
    is_history,
    is_tensor_dict,
    spell,
    unlinked,
)

_FORMED = ("module", "optimizer", "scheduler")  # These can be told by their form.
_STATEFUL = ("object", *_FORMED)  # In the order in which they choose.
_USERS_RNG = "rng/own"  # The name of a user's entry called rng, as `rng` is the global generators.
_GONE = object()


def match_entries(
    plan: Plan, nesting: Any, found: Mapping[str, Saved], wanted: Mapping[str, Wanted]
) -> dict[str, Binding]:
    """By live entry name, what it is loaded from: a `SavedValue`, which the entry interprets.

    `found` is the file's top level, with `rename` applied to its keys, and `nesting` is as in `found.split`.
    """
    bindings = {name: Binding(name, saved) for name, saved in found.items() if not isinstance(saved, SavedValue)}
    top = {name: saved.value for name, saved in found.items() if isinstance(saved, SavedValue)}
    if holds_only_generators(top.get("rng")):
        bindings["rng"] = Binding("rng", SavedRandom(generator_states(top.pop("rng"))))
    elif "rng" in top:
        top[_USERS_RNG] = top.pop("rng")
    from_one = any(counts_from_one([name for name in wanted if wanted[name].kind == kind]) for kind in _FORMED)
    contents = Contents(top, is_list=isinstance(nesting, (list, tuple)), first_number=int(from_one))
    search = _Search(plan, contents, wanted, bindings)
    search.by_name()
    for kind in _STATEFUL:
        search.by_likeness(kind)
    search.warn_of_namesakes()
    if nesting == "state_dict" and contents.kinds.get((nesting,)) == "value" and contents.is_free((nesting,)):
        contents.unpack(nesting)  # No weights after all, but a few values that are all tensors.
    search.plain_values()
    return _with_leftovers(plan, contents, wanted, bindings)


class _Search:
    """Each step binds some of the entries that are still open."""

    def __init__(
        self, plan: Plan, contents: Contents, wanted: Mapping[str, Wanted], bindings: dict[str, Binding]
    ) -> None:
        self.plan, self.contents, self.wanted, self.bindings = plan, contents, wanted, bindings
        self.candidates = Candidates(plan, contents, wanted)

    def take(self, entry: str, candidate: Candidate) -> None:
        kind, value = self.wanted[entry].kind, candidate.value
        self.contents.take(candidate)
        if kind == "module" and isinstance(value, dict):
            value = map_children(value, lambda _, item: _as_tensor(item))
        joined = len(candidate.paths) > 1
        self.bindings[entry] = Binding(candidate.prefix or candidate.name, SavedValue(unlinked(value)), joined)
        if kind in _STATEFUL:
            self.candidates.learn_alias(entry, candidate)
        if candidate.name not in (entry, entry.removeprefix("metrics/")):
            self.plan.note("renamed", entry, "", f"saved as {candidate.name}", exact=True)

    def by_name(self) -> None:
        paths = {spell(path): path for path in sorted(self.contents.values, key=len, reverse=True)}
        for source, target in self.plan.rename.rules.items():
            entry = target if target in self.wanted else f"metrics/{target}"
            if entry in self.wanted and len(path := paths.get(source, ())) > 1:
                self.plan.rename.used.add(source)
                self.take(entry, self.contents.at(path))
        for entry, wanted in self.wanted.items():
            path = paths.get(entry, ())
            if path and entry not in self.bindings and self.suits(wanted, path):
                self.take(entry, self.contents.at(path))
        for entry, wanted in self.wanted.items():
            if wanted.kind == "module" and entry not in self.bindings and (part := self.candidates.exported(entry)):
                self.take(entry, part)

    def suits(self, wanted: Wanted, path: Path) -> bool:
        """Whether what has an entry's own name is its state, and not a label such as "adam" or a wrapping around it."""
        value, kinds = self.contents.values[path], self.contents.kinds
        if not self.contents.is_free(path):
            return False
        held = {kind for inner, kind in kinds.items() if inner[: len(path)] == path}
        if wanted.kind not in _FORMED:
            return not wanted.placeholder or held == {"value"}
        if value is None:
            return wanted.kind != "module"
        if kinds[path] != "value" or wanted.kind in held:
            return kinds[path] == wanted.kind
        is_class = type(value) is Record and not value
        if not isinstance(value, dict) or is_class:
            return False
        # It may be a layout of the entry's own, unless the file has a usual one elsewhere.
        stateless = not value and not wanted.shapes
        return is_tensor_dict(value) or stateless or wanted.kind not in kinds.values()

    def by_likeness(self, kind: str) -> None:
        while scored := [
            (score, entry, candidate)
            for entry, wanted in self.wanted.items()
            if wanted.kind == kind and entry not in self.bindings
            for candidate in self.candidates.of(entry)
            if (score := self.candidates.score(entry, candidate)) is not None
        ]:
            best, entry, candidate = max(scored, key=lambda item: item[0])
            equals = [(name, other) for score, name, other in scored if score == best]
            rivals = [other.name for name, other in equals if name == entry and not other.is_same(candidate)]
            takers = [name for name, other in equals if name != entry and other.name == candidate.name]
            if (rivals or takers) and not self.plan.skip.entry(entry):
                self.refuse_choice(entry, [candidate.name, *rivals], takers)
            self.take(entry, candidate)

    def refuse_choice(self, entry: str, sources: list[str], takers: list[str]) -> None:
        detail = f"could be loaded from {' or '.join(sources)}" + f", and so could {', '.join(takers)}" * bool(takers)
        choices = (argument("rename", {source: entry.removeprefix("metrics/")}) for source in sources)
        self.plan.refuse(entry, detail, f"choose with {' or '.join(choices)}")

    def warn_of_namesakes(self) -> None:
        """Scripts save a new instance as `model`, for its architecture, and the trained weights as `state_dict`."""
        for entry, wanted in self.wanted.items():
            decided = entry in self.plan.rename.rules.values() or self.plan.skip.entry(entry)
            if wanted.kind not in ("module", "optimizer") or (entry,) not in self.contents.taken or decided:
                continue
            for other in self.contents.free(wanted.kind):
                named_alike = qualifiers(self.contents.words(other)) == qualifiers(words([entry]))
                is_namesake = named_alike and len(other.paths[0]) == 1
                if not is_namesake or not other.tensors() or other.is_same(self.contents.at((entry,))):
                    continue
                score = None if self.plan.skip.entry(other.name) else self.candidates.score(entry, other)
                if score and score[0]:
                    cure = argument("rename", {other.name: entry})
                    detail = f"is loaded from {entry}, though {other.name} fits too; for that, pass {cure}"
                    self.plan.note("assumed", entry, "", detail, warn=True)

    def plain_values(self) -> None:
        """Histories, counters and other values, which may sit beside the weights in a nested dict."""
        contents = self.contents
        homes = {(), ("meta",), *(path[:-1] for path in (*contents.taken, *contents.taken_prefixes))}
        for entry, wanted in self.wanted.items():
            if entry in self.bindings or wanted.kind in _FORMED or entry == "rng":
                continue
            for name in STEP_NAMES if entry == "step" else (entry.removeprefix("metrics/"),):
                paths = [path for path in contents.values if path[-1] == name and self.suits(wanted, path)]
                if wanted.kind == "history":
                    paths = [path for path in paths if is_history(contents.values[path], or_number=len(path) == 1)]
                else:
                    paths = [path for path in paths if path[:-1] in homes]
                nearest = [path for path in paths if len(path) == min(map(len, paths))]
                if len(nearest) > 1:
                    self.refuse_choice(entry, [spell(path) for path in nearest], [])
                if nearest:
                    self.take(entry, contents.at(nearest[0]))
                    contents.taken -= {(name,) for name in STEP_NAMES[1:]}  # It also keeps its own name.
                    break
        if "step" not in self.bindings and "global_step" in self.bindings and "global_step" in contents.top:
            self.bindings["step"] = self.bindings["global_step"]


def _as_tensor(value: Any) -> Any:
    plain = isinstance(value, np.ndarray) and value.dtype.str[1:] in arrays.TORCH_HAS
    return ComputedTensor.of(arrays.from_numpy(value)) if plain else value


def _with_leftovers(
    plan: Plan, contents: Contents, wanted: Mapping[str, Wanted], matched: Mapping[str, Binding]
) -> dict[str, Binding]:
    """The bindings, and one for each thing left. Plain data and histories become entries; other kinds are unused."""
    bindings = dict(matched)

    def unused(name: str, saved: Saved) -> None:
        occupied = name in bindings or (name in wanted and not wanted[name].placeholder)
        bindings[f"{name} (as saved)" if occupied else name] = Binding(name, saved)

    def plain_data(path: Path, value: Any) -> Any:
        """The value without what was taken, and without weights and optimizer state."""
        kind = contents.kinds.get(path)
        if path in contents.taken:
            return _GONE
        if path in contents.taken_prefixes:
            if left := contents.free_prefixes(path):
                plan.note("unused", spell(path), ", ".join(left), "no module here has this name", warn=True)
            return _GONE
        if kind in ("module", "optimizer") or (kind == "scheduler" and path[0] in wanted):
            unused(spell(path), SavedModule(dict(value)) if kind == "module" else SavedObject(None))
            return _GONE
        if not any((*path, key) in contents.values for key, _ in children(value) or ()):
            return unlinked(value)
        return _without_gone(map_children(value, lambda key, item: plain_data((*path, key), item)))

    for name, value in contents.top.items():
        rest = plain_data((name,), value)
        if name == "metrics" and isinstance(rest, dict):
            for key in [key for key, item in rest.items() if is_history(item, or_number=True)]:
                bindings.setdefault(f"metrics/{key}", Binding(f"metrics/{key}", SavedHistory(rest[key])))
            rest = {key: item for key, item in rest.items() if f"metrics/{key}" not in bindings} or _GONE
        if rest is _GONE or (rest is None and name in (*wanted, "metrics")):
            continue
        if name in bindings or (name in wanted and wanted[name].kind in ("optimizer", "scheduler")):
            unused(name, SavedObject(None))
        else:  # `metrics` holds only histories here.
            bindings["metrics (as saved)" if name == "metrics" else name] = Binding(name, SavedValue(rest))
    return bindings


def _without_gone(container: Any) -> Any:
    items = dict(children(container) or ())
    gone = [key for key, item in items.items() if item is _GONE]
    if len(gone) == len(items):
        return _GONE
    if isinstance(container, (list, tuple, deque)):  # The other items keep their places.
        return map_children(container, lambda _, item: None if item is _GONE else item)
    for key in gone:
        del (container if isinstance(container, dict) else vars(container))[key]
    return container
