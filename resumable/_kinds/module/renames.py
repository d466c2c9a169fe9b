"""Which saved layers may be which live ones, where their names differ.

A rename needs evidence: two parts hold the same names and shapes, and either no other part does, or their own names
or their parent set them apart from the others. Order is no evidence for a rename, but it may speak against one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..._plan.names import all_prefixes, dotted, prefixes
from .matching import Shape

Shapes = Mapping[str, Shape]
Content = frozenset[tuple[str, Shape]]  # The names beneath a prefix, and their shapes.
_MOST_RIVALS = 200  # Beyond this many parts of one content, only a common parent pairs them.


@dataclass(frozen=True)
class Rename:
    source: str
    target: str
    names: dict[str, str]  # Live by saved.
    same_shapes: bool = True


class Comparison:
    """The names and shapes of a saved module and a live one, each in its own order. A layer is a name's parent."""

    def __init__(self, saved: Shapes, live: Shapes) -> None:
        self.saved, self.live = saved, live
        self.saved_layers, self.live_layers = _layers(saved), _layers(live)
        self.matching = {name for name, content in self.saved_layers.items() if self.live_layers.get(name) == content}
        self._there, self._here = all_prefixes(saved), all_prefixes(live)
        # Where numbered children have come or gone, the others' numbers may have changed too.
        self._renumbered = {parent(name) for name in self._there ^ self._here if _is_numbered(name)}

    def renames(self) -> list[Rename]:
        """The largest parts first. No name is in two of them, and none is in a layer that matches already."""
        old = {name: shape for name, shape in self.saved.items() if parent(name) not in self.matching}
        new = {name: shape for name, shape in self.live.items() if parent(name) not in self.matching}
        taken = all_prefixes(self.matching) | ({""} if self.matching else set())
        # The live model may have gained a level above its matching layers, but the saved part must move as a whole.
        sources, targets = _by_content(_parts(old), without=taken), _by_content(_parts(new), without=set())
        found = []
        for content in sorted((content for content in sources if content in targets), key=_size, reverse=True):
            rests = sorted(rest for rest, _ in content)
            left = [source for source in sources[content] if all(dotted(source, rest) in old for rest in rests)]
            right = [target for target in targets[content] if all(dotted(target, rest) in new for rest in rests)]
            for source, target in self._pairs(left, right, single=rests == [""]):
                names = {dotted(source, rest): dotted(target, rest) for rest in rests}
                if self._may_move(source, target) and not self._passes_a_twin(source, target, content):
                    found.append(Rename(source, target, names))
                    for before, after in names.items():
                        del old[before], new[after]
        found.sort(key=lambda rename: rename.source)
        return found or self._reshaped(old, new)

    def _pairs(self, sources: Sequence[str], targets: Sequence[str], *, single: bool) -> list[tuple[str, str]]:
        """Of parts with one content. Any two layers have a bias or so in common, so one tensor needs more than that."""
        if len(sources) == len(targets) == 1 and not single:
            return [] if self._is_named_for_another(sources[0], targets[0]) else [(sources[0], targets[0])]
        by_name = max(len(sources), len(targets)) <= _MOST_RIVALS
        siblings = defaultdict(list)
        for target in targets:
            siblings[parent(target)].append(target)

        def evidence(source: str, target: str) -> int:
            if self.may_have_shifted(source) or self.may_have_shifted(target):
                return 0
            named_alike = by_name and (_is_within if single else _named_alike)(source, target)
            return (parent(source) == parent(target)) + named_alike

        scores = {
            (source, target): score
            for source in sources
            for target in (targets if by_name else siblings[parent(source)])
            if (score := evidence(source, target))
        }
        return mutual_best(scores)

    def _is_named_for_another(self, source: str, target: str) -> bool:
        """As `gate` is for a new `mlp.gate` of another size, whatever else has its old one."""
        new = (layer for layer in self.live_layers if layer not in self._there and target not in prefixes(layer))
        is_layer = source in self.saved_layers and not _named_alike(source, target)
        return is_layer and any(_named_alike(source, layer) for layer in new)

    def _may_move(self, source: str, target: str) -> bool:
        """A name that both sides have still means the same layer, unless numbers shift or a wrapper has taken it."""
        wraps = not source or not target or source in prefixes(target) or target in prefixes(source)
        both_are_free = source not in self._here and target not in self._there
        return source != target and (wraps or both_are_free or is_shift(source, target))

    def _passes_a_twin(self, source: str, target: str, content: Content) -> bool:
        """From a, b to b, c, it is as likely that both have moved on as that `a` has jumped over `b`."""
        contents = {self.saved_layers.get(parent(dotted(source, rest))) for rest, _ in content}
        twins = {name for name in self.matching if self.saved_layers[name] in contents}
        return bool(twins) and _before(self.saved, source, twins) != _before(self.live, target, twins)

    def _reshaped(self, old: Shapes, new: Shapes) -> list[Rename]:
        """The only layer that is gone and the only new one, if they are in one place and differ in one size."""
        gone = {parent(name) for name in old if name not in self.live}
        added = {parent(name) for name in new if name not in self.saved}
        if len(gone) != 1 or len(added) != 1:
            return []
        (source,), (target,) = gone, added
        before, after = dict(self.saved_layers[source]), dict(self.live_layers[target])
        is_whole = source not in self._here and target not in self._there and before.keys() == after.keys()
        in_place = _before(self.saved, source, self.matching) == _before(self.live, target, self.matching)
        if not (is_whole and in_place and source and target and parent(source) == parent(target)) or before == after:
            return []
        if not all(_differ_in_one_size(before[rest], after[rest]) for rest in before):
            return []
        return [Rename(source, target, {dotted(source, rest): dotted(target, rest) for rest in before}, False)]

    def may_have_shifted(self, name: str) -> bool:
        """Whether the name is in a numbered layer whose siblings have other numbers on the two sides."""
        return any(_is_numbered(prefix) and parent(prefix) in self._renumbered for prefix in prefixes(name))

    def may_be_another(self, layer: str) -> bool:
        """Whether a layer of another shape than was saved may be another layer, rather than a resized one."""
        was, now = self.saved_layers[layer], self.live_layers[layer]
        went_to = [name for name, content in self.live_layers.items() if content == was and name not in self.matching]
        came_from = [
            name for name, content in self.saved_layers.items() if content == now and name not in self.matching
        ]
        swapped = not set(went_to).isdisjoint(came_from)
        has_new_name = any(name not in self._there for name in went_to) or any(n not in self._here for n in came_from)
        has_new_number = any(map(_is_numbered, prefixes(layer))) and bool(went_to or came_from)
        return swapped or has_new_name or has_new_number or self.may_have_shifted(layer)


def mutual_best(scores: Mapping[tuple[str, str], float]) -> list[tuple[str, str]]:
    """The pairs in which each scores higher with the other than with anything else."""
    rivals: dict[tuple[int, str], list[float]] = defaultdict(list)
    for pair, score in scores.items():
        for member in enumerate(pair):
            rivals[member].append(score)
    best = {member: max(found) for member, found in rivals.items() if found.count(max(found)) == 1}
    return [pair for pair, score in scores.items() if all(best.get(member) == score for member in enumerate(pair))]


def is_shift(source: str, target: str) -> bool:
    return _is_numbered(source) and _is_numbered(target) and parent(source) == parent(target)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _is_numbered(name: str) -> bool:
    return _last(name).isdigit()


def _named_alike(a: str, b: str) -> bool:
    return (_last(a) == _last(b) and not _is_numbered(a)) or _is_within(a, b)


def _is_within(a: str, b: str) -> bool:
    """Whether one name is the other with words added, as `attn.q_proj` is `q`."""
    short, long = sorted((re.findall(r"[^\W\d_]+|\d+", name) for name in (a, b)), key=len)
    rest = iter(long)
    return not all(word.isdigit() for word in short) and all(word in rest for word in short)


def _differ_in_one_size(a: Shape, b: Shape) -> bool:
    if a is None or b is None or len(a) != len(b):
        return a == b
    return sum(x != y for x, y in zip(a, b, strict=True)) <= 1


def _before(names: Iterable[str], part: str, layers: set[str]) -> set[str]:
    """Those of the layers that come before the part."""
    found = set()
    for name in names:
        if part in prefixes(name):
            break
        found.add(parent(name))
    return found & layers


def _size(content: Content) -> tuple[int, int]:
    return len(content), sum(len(rest) for rest, _ in content)


def _layers(shapes: Shapes) -> dict[str, Content]:
    return _contents(shapes, lambda name: [parent(name)])


def _parts(shapes: Shapes) -> dict[str, Content]:
    return _contents(shapes, lambda name: [*prefixes(name), ""])


def _contents(shapes: Shapes, holders: Callable[[str], list[str]]) -> dict[str, Content]:
    items = defaultdict(list)
    for name, shape in shapes.items():
        for prefix in holders(name):
            items[prefix].append((name[len(prefix) :].removeprefix("."), shape))
    return {prefix: frozenset(content) for prefix, content in items.items()}


def _by_content(parts: Mapping[str, Content], without: set[str]) -> dict[Content, list[str]]:
    found = defaultdict(list)
    for prefix, content in parts.items():
        if prefix not in without:
            found[content].append(prefix)
    return found
