"""Whatever has changed in a model, pasting the advice never moves a weight to another layer.

Each saved layer is filled with a number of its own, so a load shows where it went.
"""

import ast
import io
import itertools
import random
import re
import warnings
from dataclasses import dataclass, replace

import pytest
from torch import nn

from resumable import MismatchError, ResumableState

NAMES = ["query", "key", "value", "out", "fc", "proj", "gate", "up", "down", "head", "stem", "mix", "left", "right"]
FRESH = -1.0


@dataclass(frozen=True)
class Layer:
    number: int
    name: str
    width: int  # Zero for an activation.
    is_norm: bool = False

    def build(self, value):
        if not self.width:
            return nn.Tanh()
        module = nn.LayerNorm(self.width) if self.is_norm else nn.Linear(2, self.width)
        for parameter in module.parameters():
            nn.init.constant_(parameter, value)
        return module


class Model:
    """Blocks of layers. In a numbered block, a layer's name is its place."""

    def __init__(self, chance):
        self.chance, self.numbers, self.widths = chance, itertools.count(1), itertools.count(10)
        self.names = (f"{name}{'x' * count}" for count in itertools.count() for name in chance.sample(NAMES, 14))
        self.blocks = {next(self.names): [self.layer() for _ in range(chance.randint(1, 5))] for _ in range(3)}
        self.numbered = {name for name in self.blocks if chance.random() < 0.5}
        self.saved, self.first_names = self.layers(), {name: name for name in self.blocks}

    def layer(self):
        width = self.chance.choice([0, 2, 2, 2, 3, 3, 4, next(self.widths)])
        return Layer(next(self.numbers), next(self.names), width, self.chance.random() < 0.2)

    def layers(self):
        return {
            f"{block}.{index if block in self.numbered else layer.name}": layer
            for block, layers in self.blocks.items()
            for index, layer in enumerate(layers)
        }

    def build(self, *, trained):
        model = nn.ModuleDict({block: nn.ModuleDict() for block in self.blocks})
        for name, layer in self.layers().items():
            block, key = name.split(".")
            model[block].add_module(key, layer.build(layer.number if trained else FRESH))
        return model

    def change(self):
        block = self.chance.choice(list(self.blocks))
        layers = self.blocks[block]
        i, j = (self.chance.randrange(len(layers)) for _ in range(2))
        edit = self.chance.choice(["rename", "rename", "extend", "rename block", "insert", "remove", "swap", "resize"])
        if edit in ("rename", "extend"):
            layers[i] = replace(layers[i], name=next(self.names) if edit == "rename" else f"{layers[i].name}_new")
        elif edit == "rename block":
            name = next(self.names)
            self.blocks = {name if key == block else key: value for key, value in self.blocks.items()}
            self.first_names[name] = self.first_names[block]
            self.numbered |= {name} if block in self.numbered else set()
        elif edit == "insert":
            layers.insert(i + self.chance.randint(0, 1), self.layer())
        elif edit == "remove" and len(layers) > 1:
            del layers[i]
        elif edit == "swap":
            layers[i], layers[j] = layers[j], layers[i]
        elif edit == "resize" and layers[i].width:
            layers[i] = replace(layers[i], width=next(self.widths))

    def has_replacement(self):
        """Whether a new layer looks like one that is gone, or as a resized one did. Nobody could tell them apart."""
        was, now = ({x.number: x for x in side.values() if x.width} for side in (self.saved, self.layers()))
        new = [now[number] for number in now.keys() - was.keys()]
        gone = [was[number] for number in was.keys() - now.keys()]
        resized = [was[number] for number in was.keys() & now.keys() if not fits(was[number], now[number])]
        return any(a.is_norm == b.is_norm for a in new for b in gone) or any(fits(a, b) for a in new for b in resized)


def cures(text):
    """The arguments in each line of advice, and whether the line is one of combined cures."""
    for line in text.splitlines()[1:]:
        found = {
            key: ast.literal_eval(value) for key, value in re.findall(r"(rename|resize|skip)=([\[{].*?[\]}])", line)
        }
        if not line.startswith("      ") and found:
            yield found, True
        elif found:
            if "resize" in found and "skip" in found:  # The one or the other.
                yield {"skip": found.pop("skip")}, False
            yield found, False


def check(seed):
    """The number of renames that were offered."""
    chance = random.Random(seed)
    model, file = Model(chance), io.BytesIO()
    ResumableState(model.build(trained=True)).save(file)
    for _ in range(chance.randint(1, 4)):
        model.change()
    if model.has_replacement():
        return 0

    def load(**options):
        state = ResumableState(model.build(trained=False))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state.load(io.BytesIO(file.getvalue()), **options)
        return state.model

    try:
        load()
    except MismatchError as error:
        text = str(error)
    else:
        return 0
    live = model.layers()

    def matched_already(name):
        """Equal layers that trade numbers leave no trace, and no advice is to blame for where they land."""
        block, key = name.split(".")
        return fits(model.saved.get(f"{model.first_names[block]}.{key}"), live[name])

    for options, combined in cures(text):
        for source, target in options.get("rename", {}).items():
            for name, layer in model.saved.items():
                if layer.width and f"{name}.".startswith(f"{source}.") and not target.endswith("_removed"):
                    there = target + name.removeprefix(source)
                    assert live[there].number == layer.number or matched_already(there), (seed, text)
                    assert not fits(layer, live.get(name)), (seed, text)
        try:
            loaded = load(**options, strict=combined and "All at once" in text)
        except MismatchError:
            assert not (combined and "All at once" in text), (seed, text)
            continue
        held = {name: int(loaded.get_submodule(name).bias[0]) for name, layer in live.items() if layer.width}
        for name, number in held.items():
            assert number in (FRESH, live[name].number) or matched_already(name), (seed, text)
        if combined and "All at once" in text:
            assert set(held.values()) >= {layer.number for layer in model.saved.values() if layer.width}, (seed, text)
    return text.count("pass rename=")


def fits(a, b):
    return a is not None and b is not None and (a.width, a.is_norm) == (b.width, b.is_norm)


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 4000), marks=pytest.mark.slow)], ids=str)
def test_pasted_advice_never_moves_a_weight_to_another_layer(seeds):
    offered = sum(map(check, seeds))
    assert offered > len(seeds) / 4  # Offering nothing would be safe too.
