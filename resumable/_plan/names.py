"""From saved names to live ones: globs, renames, and the prefixes that other tools leave."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

# Attributes under which torch's wrappers keep the module. `module` is one too, but may also be a real child.
WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class Name(NamedTuple):
    """A full name, `entry/inner`: an entry or a variable, and a dotted path within it, which may be empty."""

    entry: str
    inner: str

    @classmethod
    def parse(cls, text: str, entries: Collection[str] = ()) -> Name:
        """An entry's name may hold slashes too, so the longest of `entries` that fits is taken."""
        entry = next((prefix for prefix in prefixes(text, "/") if prefix in entries), None)
        entry = entry or text.rpartition("/")[0] or text
        return cls(entry, text[len(entry) + 1 :])

    def __str__(self) -> str:
        return f"{self.entry}/{self.inner}" if self.inner else self.entry


def prefixes(name: str, separator: str = ".") -> Iterator[str]:
    """`a.b.c`, then `a.b`, then `a`."""
    while name:
        yield name
        name = name.rpartition(separator)[0]


def all_prefixes(names: Iterable[str]) -> set[str]:
    return {prefix for name in names for prefix in prefixes(name)}


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def bare(name: str, *, keep_module: bool = False) -> str:
    """The name without the segments that a wrapper could have added."""
    return ".".join(s for s in name.split(".") if s not in WRAPPER_SEGMENTS and (keep_module or s != "module"))


class Globs:
    """The globs of `skip` or `resize`. Remembers which have matched."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._patterns = {glob: re.compile(fnmatch.translate(glob)).match for glob in globs}
        self.used: set[str] = set()

    def _any(self, spellings: Collection[str]) -> bool:
        hits = [glob for glob, match in self._patterns.items() if glob in spellings or any(map(match, spellings))]
        self.used.update(hits)
        return bool(hits)

    def entry(self, entry: str) -> bool:
        """Whether a glob names this entry or the list or dict that holds it."""
        return bool(self._patterns) and self._any([*prefixes(entry, "/"), entry.removeprefix("metrics/")])

    def weight(self, entry: str, name: str, roots: Sequence[str] = ()) -> bool:
        """`roots` are prefixes under which this entry keeps a copy of a model, as an EMA does."""
        if not self._patterns:
            return False
        inner = [name.removeprefix(f"{root}.") for root in roots if name.startswith(f"{root}.")]
        return self._any([name, f"{entry}/{name}", *inner, *prefixes(entry, "/")])


class Renames:
    """The rules of `rename`. Remembers which have had a use."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        self.rules = rules
        self.used: set[str] = set()

    def entries(self, saved: Collection[str], live: Collection[str]) -> dict[str, str]:
        """The live name of each saved entry."""
        rules = [
            (source, f"{scope}{source}", f"{scope}{target}")
            for source, target in self.rules.items()
            for scope in ("", "metrics/")
            if source and target
        ]
        translate = self._translator(rules, saved, live, "/")
        return {name: translate(name) for name in saved}

    def weights(
        self, entries: Sequence[str], saved: Collection[str], live: Collection[str], roots: Sequence[str] = ()
    ) -> Callable[[str], str]:
        """The translation of names within one entry, which `entries` calls by its saved and its live name."""
        rules = []
        for rule, new in self.rules.items():
            scope, _, source = rule.rpartition("/")
            target_scope, _, target = new.rpartition("/")
            if scope in ("", *entries) and target_scope in ("", *entries):
                inside = ("", *roots) if source and target else ("",)
                rules += [(rule, dotted(root, source), dotted(root, target)) for root in inside]
        return self._translator(rules, saved, live, ".")

    def _translator(
        self, rules: list[tuple[str, str, str]], saved: Collection[str], live: Collection[str], separator: str
    ) -> Callable[[str], str]:
        if not rules:
            return lambda name: name
        there, here = ({"", *(p for name in names for p in prefixes(name, separator))} for names in (saved, live))
        active, done = {}, _already_applied(rules, there)
        for rule, source, target in rules:
            # One rule serves every module, so it passes over those that still use the old name only.
            applies = source in there and (target in here or source not in here or target.endswith("_removed"))
            if applies and source not in done and (source or target in here):
                active[source] = target
            if source in active or source in done:
                self.used.add(rule)

        def translate(name: str) -> str:
            for source in (*prefixes(name, separator), ""):
                if source in active:
                    rest = name[len(source) :].removeprefix(separator)
                    return separator.join(part for part in (active[source], rest) if part)
            return name

        return translate


def _already_applied(rules: list[tuple[str, str, str]], saved: Collection[str]) -> set[str]:
    """The sources of the rules that the checkpoint has been through, and that were only left in a script."""
    present = {source: target for _, source, target in rules if target in saved}
    # Its source is gone, or holds only its target, as with {"fc": "fc.base_layer"}.
    done = {s for s, target in present.items() if s not in saved or not s or target.startswith(f"{s}.")}
    for source in list(done):  # In a shift such as {"0": "2", "2": "4"}, what is at a source now was put there.
        while (source := present[source]) in present and source not in done:
            done.add(source)
    return done
