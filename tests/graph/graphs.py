"""Random object graphs of every kind of container and leaf, random changes to them, and a picture to compare."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import random

import numpy as np
import torch


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


class Labelled(dict):
    pass


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@dataclasses.dataclass(frozen=True)
class Key:
    number: int


Pair = collections.namedtuple("Pair", "left right")
OBJECTS = (Plain, Slotted, argparse.Namespace)
LEAVES = [
    *(None, True, 0, -3, 2**70, 0.5, -0.0, float("nan"), 1j, "", "text", "a longer text", b"\x00", (1, "a")),
    *(Colour.RED, Colour.BLUE, np.float32(1.5), np.bool_(True), torch.float16, pathlib.Path("a/b"), range(3)),
    *(decimal.Decimal("1.5"), fractions.Fraction(1, 3), datetime.date(2000, 1, 1), datetime.timedelta(1, 2)),
]
KEYS = ["a", "b", "c.d", 1, 2.5, (1, 2), Colour.RED, None]


def new_value(draw, pool, depth=0):
    """`pool` holds every mutable object made so far, so that some are shared and some hold themselves."""

    def some():
        return [new_value(draw, pool, depth + 1) for _ in range(draw.randrange(4))]

    def filled(mapping):
        pool.append(mapping)
        mapping.update({draw.choice([*KEYS, Key(1)]): item for item in some()})
        return mapping

    def an_object():
        pool.append(made := draw.choice(OBJECTS)())
        for name, item in zip("abc", some(), strict=False):
            setattr(made, name, item)
        return made

    makers = [
        lambda: draw.choice(LEAVES),
        lambda: draw.choice(pool) if pool else None,
        lambda: torch.full((draw.randrange(4),), draw.randrange(9), dtype=draw.choice([torch.float32, torch.int16])),
        lambda: np.full((draw.randrange(4), 2), draw.randrange(9), draw.choice(["f8", "u1"])),
        lambda: draw.choice(
            [random.Random, np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed]
        )(1),
        lambda: draw.choice([bytearray(b"ab"), array.array("i", [1]), {1, 2}, frozenset([Key(2)])]),
        lambda: [float(draw.randrange(9))] * draw.choice([40, 1200]),
    ]
    nesting = [some, lambda: tuple(some()), lambda: collections.deque(some(), 5), an_object, an_object]
    nesting += [lambda: Pair(*(new_value(draw, pool, depth + 1) for _ in "lr"))]
    nesting += [lambda: filled(draw.choice([{}, Labelled(), collections.OrderedDict(), collections.defaultdict(list)]))]
    made = draw.choice(makers + nesting * 2 * (depth < 3))()
    if not any(made is item for item in (*pool, *LEAVES)) and not isinstance(made, (tuple, frozenset)):
        pool.append(made)
    return made


def build(seed):
    draw, pool = random.Random(seed), [Plain()]
    pool[0].a, pool[0].b = [new_value(draw, pool) for _ in range(4)], new_value(draw, pool)
    return pool[0]


def parts(value):
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, (list, tuple, collections.deque)):
        return list(enumerate(value))
    return [(name, getattr(value, name)) for name in "abc" if hasattr(value, name)] if type(value) in OBJECTS else []


def is_mutable(value):
    return not isinstance(value, (tuple, frozenset, *map(type, LEAVES)))


def reached(root):
    found, seen = [root], {id(root)}
    for value in found:
        new = {id(item): item for _, item in parts(value) if id(item) not in seen or isinstance(item, tuple)}
        seen.update(new)
        found += (item for item in new.values() if is_mutable(item) or isinstance(item, tuple))
    return [value for value in found if is_mutable(value)]


def change(root, seed):
    """A few changes that depend only on the seed and on the graph."""
    draw = random.Random(seed)
    for _ in range(draw.randrange(1, 8)):
        pool = reached(root)
        target = draw.choice(pool)
        if isinstance(target, (torch.Tensor, np.ndarray)):
            target += 1
        elif isinstance(target, torch.Generator):
            torch.rand(1, generator=target)
        elif hasattr(target, "random"):
            target.random()
        elif isinstance(target, set):
            target ^= {draw.randrange(4)}
        elif isinstance(target, (bytearray, array.array)):
            target.append(draw.randrange(9))
        elif isinstance(target, dict):
            moved = target.pop(draw.choice([*target, "absent"]), None)
            target[draw.choice(KEYS)] = draw.choice([moved, new_value(draw, pool)])
        elif isinstance(target, (list, collections.deque)):
            draw.choice([target.reverse, target.clear, lambda: target.append(new_value(draw, pool))])()  # noqa: B023
        elif hasattr(target, name := draw.choice("abc")) and draw.random() < 0.2 and target is not root:
            delattr(target, name)
        else:
            setattr(target, name, new_value(draw, pool))


def picture(root):
    """Equal for graphs with the same values, order and sharing."""
    objects = reached(root)
    numbers = {id(value): number for number, value in enumerate(objects)}

    def shown(value):
        if id(value) in numbers:
            return numbers[id(value)]
        return (type(value), [shown(item) for item in value]) if isinstance(value, tuple) else repr(value)

    def content(value):
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return value.dtype, value.shape, value.tolist()
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        if hasattr(value, "random"):
            state = getattr(value, "getstate", None) or getattr(value, "get_state", None)
            return repr(state() if state else value.bit_generator.state)
        if isinstance(value, (set, bytearray, array.array)):
            return list(value)
        extra = getattr(value, "maxlen", None), getattr(value, "default_factory", None)
        return extra, [(repr(key), shown(item)) for key, item in parts(value)]

    return [(type(value), content(value)) for value in objects]
