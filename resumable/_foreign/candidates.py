"""The values that a live entry could be loaded from where none has its name, and how likely each is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._compat.modules import versions_of, with_versions
from .._format.lazy import LazyTensor
from .._plan.names import Renames, bare
from .._plan.plan import Plan
from .._report import common_segments
from .contents import Candidate, Contents, Words, first_segment, is_copy, is_named, qualifiers, words
from .recognize import is_tensor_dict, kind_of, spell

Shapes = Mapping[str, tuple[int, ...] | None]
Score = tuple[float, ...]  # Compared item by item; higher is better.
_ANOTHER_NAME, _LIKE_NAME, _SAME_NAME = range(3)
_WEIGHTS_FIT, _OPTIMIZER_FITS = 0.4, 0.5  # From here on, structure is enough whatever the name.


@dataclass(frozen=True)
class Wanted:
    """A live entry, described."""

    kind: str  # As in `Saved.kind`.
    # A module's weights by name, or an optimizer's parameters by full name, with their shapes where known.
    shapes: Shapes
    placeholder: bool = False  # The entry is None.


class Candidates:
    def __init__(self, plan: Plan, contents: Contents, wanted: Mapping[str, Wanted]) -> None:
        self.plan, self.contents, self.wanted = plan, contents, wanted
        self.counts = Counter(entry.kind for entry in wanted.values())
        # The file's qualifiers by live ones: an optimizer is likely to be named as its model was.
        self.aliases: dict[Words, Words] = {}

    def learn_alias(self, entry: str, candidate: Candidate) -> None:
        self.aliases[qualifiers(words([entry]))] = qualifiers(self.contents.words(candidate))

    def exported(self, entry: str) -> Candidate | None:
        """A module's part of a state dict that holds several, each under its entry's name, as `export` writes them."""
        contents, prefix, live = self.contents, entry.replace("/", "."), self.wanted[entry].shapes.keys()
        state_dicts = [path for path, kind in contents.kinds.items() if kind == "module"]
        if len(state_dicts) != 1 or self.plan.skip.entry(spell(path := state_dicts[0])):
            return None
        whole = contents.values[path]
        part = _under(prefix, whole, wrapped=False)
        fits_better = len(live & part.keys()) > len(live & whole.keys())
        is_open = contents.is_free(path) or path in contents.taken_prefixes
        return Candidate([path], part, prefix) if is_open and fits_better and len(part) < len(whole) else None

    def of(self, entry: str) -> Iterator[Candidate]:
        contents, kind, name = self.contents, self.wanted[entry].kind, words([entry])
        free = {
            path: value
            for path, value in contents.values.items()
            if isinstance(value, dict) and contents.is_free(path) and not self.plan.skip.entry(spell(path))
        }
        # Objects have no form to be told by, nor have other packages' schedulers.
        by_name_alone = bool(name) and kind in ("object", "scheduler") and kind not in contents.kinds.values()
        for path, value in free.items():
            in_form = is_tensor_dict(value) if kind == "module" else contents.kinds[path] == kind
            if in_form or (by_name_alone and contents.words(contents.at(path)) == name):
                yield contents.at(path)
        if kind != "module":
            return
        state_dicts = [path for path, found in contents.kinds.items() if found == "module"]
        children = set(map(first_segment, self.wanted[entry].shapes))
        pieces = [path for path in state_dicts if path in free and len(path) == 1 and path[0] in children]
        if len(pieces) > 1:
            yield Candidate(pieces, {f"{path[0]}.{key}": item for path in pieces for key, item in free[path].items()})
        own_name = qualifiers(words(entry.split("/")[-1:]))
        for path in state_dicts if self.counts["module"] > 1 else ():
            if path in free or path in contents.taken_prefixes:
                for prefix in contents.free_prefixes(path):
                    if qualifiers(words([prefix])) == own_name:
                        yield Candidate([path], _under(prefix, contents.values[path], wrapped=True), prefix)

    def score(self, entry: str, candidate: Candidate) -> Score | None:
        """None if the entry is better off with nothing. A module's or an optimizer's begins with whether it fits."""
        wanted, ours, theirs = self.wanted[entry], words([entry]), self.contents.words(candidate)
        last, alone = self.contents.last_words(candidate), self.counts[wanted.kind] == 1
        follows_alias = wanted.kind != "module" and self.aliases.get(qualifiers(ours)) == qualifiers(theirs)
        if qualifiers(theirs) == qualifiers(ours):
            name = _SAME_NAME
        elif follows_alias or (last and qualifiers(last) == qualifiers(ours)):
            name = _LIKE_NAME
        else:
            name = _ANOTHER_NAME
        if wanted.kind == "module":
            copy_would_take_an_original = is_copy(ours) and not is_copy(theirs) and not alone
            if not wanted.shapes or copy_would_take_an_original:
                return None
            fit = weights_fit(candidate.value, wanted.shapes, self.plan.rename.rules, (candidate.name, entry))
            # Weights that match nowhere are still taken where nothing else could be meant, for the error to name them.
            meant = name == _SAME_NAME or (alone and (fit > 0 or kind_of(candidate.value) == "module"))
            return (fit > 0, is_copy(ours) == is_copy(theirs), name, fit) if meant or fit >= _WEIGHTS_FIT else None
        named_alike = name != _ANOTHER_NAME
        if wanted.kind == "optimizer":
            fit = optimizer_fit(candidate.value, wanted.shapes)
            meant = named_alike or (alone and not qualifiers(ours) and not self._is_for_unused_weights(theirs))
            # A plain `optim` or `optims/0` may be another module's, so it gives way to one that fits.
            sure = fit >= _OPTIMIZER_FITS or (named_alike and is_named(ours))
            return (sure, name, follows_alias, fit) if meant or sure else None
        # A scheduler has no structure to tell whose it is, so one that is named for something else is left alone.
        named_for_another = (is_named(ours) and is_named(theirs)) or self._is_for_unused_weights(theirs)
        return None if wanted.kind == "scheduler" and not named_alike and named_for_another else (name, follows_alias)

    def _is_for_unused_weights(self, name: Words) -> bool:
        """Whether this is named for weights that no entry has taken, as `optD` is for `netD`."""
        owner = qualifiers(name)
        if not is_named(name) or owner in self.aliases.values():
            return False
        return any(qualifiers(self.contents.words(weights)) == owner for weights in self.contents.free("module"))


def _under(prefix: str, weights: Mapping[str, Any], *, wrapped: bool) -> Mapping[str, Any]:
    """The state dict of one child. If `wrapped`, wrappers' segments may come before the prefix."""

    def is_inside(key: object) -> bool:
        return isinstance(key, str) and f"{bare(key) if wrapped else key}.".startswith(f"{prefix}.")

    def within(mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {f".{key}.".partition(f".{prefix}.")[2][:-1]: mapping[key] for key in filter(is_inside, mapping)}

    return with_versions(within(weights), within(versions_of(weights) or {}))


def weights_fit(saved: Mapping[str, Any], live: Shapes, rules: Mapping[str, str], entries: tuple[str, str]) -> float:
    """The fraction of all names that both sides have, with any prefix dropped. Another shape counts half."""
    here = {bare(name): shape for name, shape in live.items()}
    names = {bare(name): value for name, value in saved.items()}
    best = 0.0
    for count in range(len(common_segments(list(names))) + 1):
        short = {name.split(".", count)[-1]: value for name, value in names.items()}
        rename = Renames(rules).weights(entries, short, here)
        there = {rename(name): tuple(getattr(value, "shape", ())) for name, value in short.items()}
        score = sum(1 if here[name] in (None, there[name]) else 0.5 for name in here.keys() & there.keys())
        best = max(best, score / (len(here.keys() | there.keys()) or 1))
    return best


def optimizer_fit(saved: Mapping[str, Any], live: Shapes) -> float:
    """Up to 1: by the shapes of the state, by the number of parameters, and by names if there are any."""
    groups, states = saved["param_groups"], saved.get("state")
    members = [group.get("param_names", group["params"]) for group in groups]
    names = [name for some in members if isinstance(some, (list, tuple)) for name in some]
    there = Counter(map(_parameter_shape, states.values() if isinstance(states, dict) else ()))
    del there[None]
    same_count = len(names) == len(live)
    by_shape = (there & Counter(live.values())).total() / there.total() if there else same_count
    here = {bare(name.rpartition("/")[2]) for name in live}
    by_name = sum(bare(name.rpartition("/")[2]) in here for name in names if isinstance(name, str)) / (len(names) or 1)
    return 0.8 * by_shape + 0.1 * by_name + 0.1 * same_count if by_shape or by_name else 0.0


def _parameter_shape(state: object) -> tuple[int, ...] | None:
    """That of the largest tensor in one parameter's state."""
    shapes = [item.shape for item in state.values() if isinstance(item, LazyTensor)] if isinstance(state, dict) else []
    return tuple(max(shapes, key=lambda shape: (len(shape), shape.numel()))) if shapes else None
