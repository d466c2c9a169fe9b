"""How much a value in another tool's file is like a live entry: by its name, and by its structure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .._format.lazy import LazyTensor
from .._plan.names import Renames, bare
from .._report import common_segments

Shapes = Mapping[str, tuple[int, ...] | None]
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
