"""The values in another tool's checkpoint: their places, the words that name them, and which are taken."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from .._format.lazy import LazyTensor
from .._format.tree import leaves
from .._plan.names import bare
from .recognize import Path, is_scaler, kind_of, places, spell

Words = frozenset[str]

_SPELLINGS = {
    "module": "model models net nets network module weights params policy",
    "optimizer": "optimizer optimizers optimiser optim optims opt",
    "scheduler": "scheduler schedulers sched schedule schedular sch",
    "": "state states dict dicts statedict sd lr",  # These say nothing.
}
_MEANINGS = {word: meaning for meaning, words in _SPELLINGS.items() for word in words.split()}
_COPIES = frozenset({"ema", "swa", "avg", "average", "averaged", "shadow"})


def words(names: Iterable[Any]) -> Words:
    """`optimG` and `g_optimizer_state_dict` both give "optimizer" and "g"."""
    found = (
        word.lower() for name in names for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]+", str(name))
    )
    meant = frozenset(_MEANINGS.get(word, word) for word in found) - {""}
    return meant - {"amp", "grad", "loss"} if "scaler" in meant else meant


def qualifiers(some: Words) -> Words:
    """The words that tell one module, optimizer or scheduler from another."""
    return some.difference(_SPELLINGS)


def is_named(some: Words) -> bool:
    """Whether more than a number tells this one from others."""
    return any(not word.isdigit() for word in qualifiers(some))


def is_copy(some: Words) -> bool:
    """Whether the name is that of averaged weights, which fit the model as well as its own."""
    return not _COPIES.isdisjoint(some)


def counts_from_one(names: Collection[str]) -> bool:
    """Whether these are numbered as `opt1` and `opt2` are, or `opt` and `opt2`."""
    numbers = words(names)
    return len(names) > 1 and str(len(names)) in numbers and "0" not in numbers


def first_segment(name: str) -> str:
    return bare(name).partition(".")[0]


@dataclass(eq=False)
class Candidate:
    """What an entry could be loaded from: one value, several state dicts joined, or one prefix of a state dict."""

    paths: list[Path]
    value: Any
    prefix: str | None = None

    @property
    def name(self) -> str:
        return " and ".join(map(spell, self.paths)) if self.prefix is None else f"{spell(self.paths[0])}/{self.prefix}"

    def tensors(self) -> list[LazyTensor]:
        return [leaf for _, leaf in leaves(self.value) if isinstance(leaf, LazyTensor)]

    def is_same(self, other: Candidate) -> bool:
        """Whether it makes no difference which is loaded, as when a module is saved whole and as its state dict."""
        return self is other or self.tensors() == other.tensors() != []


class Contents:
    def __init__(self, top: dict[str, Any], *, is_list: bool, first_number: int) -> None:
        """`top` is the file's top level, which `is_list` or a dict. Live names count from `first_number`."""
        self.top = top
        self.values = {path: item for name, value in top.items() for path, item in places(value, (name,))}
        self.kinds = {path: kind_of(value) for path, value in self.values.items()}
        self.taken: set[Path] = set()
        self.taken_prefixes: dict[Path, set[str]] = {}  # Of the state dicts that hold several modules.
        self._numbers = {path: first_number + index for path, index in self._list_indices(is_list).items()}

    def _list_indices(self, top_is_list: bool) -> dict[Path, int]:
        """In a list of several kinds, such as [net, net, opt, opt], each kind is counted by itself."""
        lists = defaultdict(list)
        for path in self.values:
            in_list = isinstance(self.values[path[:-1]], (list, tuple)) if path[:-1] else top_is_list
            if in_list and str(path[-1]).isdecimal():
                lists[path[:-1]].append(path)
        indices = {}
        for items in lists.values():
            mixed = len({self.kinds[path] for path in items if self.values[path] is not None}) > 1
            seen: Counter[str] = Counter()
            for path in items:
                indices[path] = seen[self.kinds[path]] if mixed else int(path[-1])
                seen[self.kinds[path]] += 1
        return indices

    def at(self, path: Path) -> Candidate:
        return Candidate([path], self.values[path])

    def is_free(self, path: Path) -> bool:
        """Whether nothing at, above or below this place is taken."""
        overlaps = any(path[: len(other)] == other[: len(path)] for other in self.taken)
        return not overlaps and path not in self.taken_prefixes

    def free(self, kind: str) -> list[Candidate]:
        return [self.at(path) for path, found in self.kinds.items() if found == kind and self.is_free(path)]

    def free_prefixes(self, path: Path) -> list[str]:
        """The first segments of the names in a state dict that no entry has taken."""
        taken = tuple(f"{prefix}." for prefix in self.taken_prefixes.get(path, ()))
        left = (key for key in self.values[path] if not key.startswith(taken) and not bare(key).startswith(taken))
        return sorted(set(map(first_segment, left)))

    def unpack(self, name: str) -> None:
        """Put the items of the file's only dict at the top level."""
        self.top |= self.top.pop(name)
        self.values = {(key,): value for key, value in self.top.items()}
        self.kinds = dict.fromkeys(self.values, "value")

    def take(self, candidate: Candidate) -> None:
        if candidate.prefix is None:
            self.taken.update(candidate.paths)
        else:
            self.taken_prefixes.setdefault(candidate.paths[0], set()).add(candidate.prefix)

    def words(self, candidate: Candidate) -> Words:
        """What the whole way to a value calls it."""
        path = candidate.paths[0]
        if is_scaler(candidate.value) and "scaler" not in words(path):
            return words(["scaler"])
        if len(candidate.paths) > 1:
            return frozenset()
        way = (path[:depth] for depth in range(1, len(path) + 1))
        return words([*(self._key(place) for place in way if not self._is_only_item(place)), candidate.prefix or ""])

    def last_words(self, candidate: Candidate) -> Words:
        """What its own key calls it."""
        return words([candidate.prefix or self._key(candidate.paths[0])])

    def _key(self, path: Path) -> object:
        return self._numbers.get(path, path[-1])

    def _is_only_item(self, path: Path) -> bool:
        return len(path) > 1 and path[-1] == 0 and len(self.values[path[:-1]]) == 1
