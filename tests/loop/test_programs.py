"""Random programs of nested loops and variables. Stopped at any iteration, each gives what it gives without `loop`."""

import random
import shutil

import pytest

from .scripts import start

HEAD = """
import collections, random, types
from resumable import loop
random.seed(0)
a, b, c, trail, box, dice = 1, 2, 3, [], types.SimpleNamespace(n=0, last=collections.deque(maxlen=2)), random.Random(1)
"""
TAIL = "\nresult = (a, b, c, trail, box.n, list(box.last), dice.random(), random.random())\n"
ITERABLES = [
    "loop(range(2))",
    "loop(range(1 + {v} % 2))",
    "loop([{v}, {w}, 5][: 2 + {v} % 2])",
    "loop(iter(({v}, 7)))",
    "loop(random.randrange(9) for _ in range(2))",
    "loop(sorted([4, 5], key=lambda _: dice.random()))",
    "range(2)",
]
STATEMENTS = [
    "{v} = ({v} * 3 + {w}) % 101",
    "{v} = {w} + 1",
    "{v} += random.randrange(5)",
    "{v} = dice.randrange(7) + box.n",
    "trail.append({v})",
    "box.n += {v} % 3",
    "box.last.append({w})",
    "{v} = sum(box.last) + len(trail)",
    "{v} = (lambda: {w} + 2)()",
]


class Program:
    def __init__(self, seed):
        self.random, self.functions, self.count = random.Random(seed), [], 0

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def fill(self, text, names):
        return text.format(v=self.random.choice(names), w=self.random.choice(names))

    def block(self, names, depth, *, in_loop):
        lines = []
        for _ in range(self.random.randint(2, 3)):
            roll = self.random.random()
            if roll < 0.3 and depth:
                lines += self.loop(names, depth, self.fill(self.random.choice(ITERABLES), names))
            elif roll < 0.42 and depth:
                lines.append(self.fill(f"{{v}} += {self.function(depth)}({{w}})", names))
            elif roll < 0.54 and depth:
                lines += [self.fill("if {v} % 2:", names), *indented(self.block(names, depth, in_loop=in_loop))]
            elif roll < 0.66 and in_loop:
                lines.append(self.fill(f"if {{v}} % 3 == 0: {self.random.choice(in_loop)}", names))
            else:
                lines.append(self.fill(self.random.choice(STATEMENTS), names))
        return lines

    def loop(self, names, depth, iterable, ways_out=("break", "continue")):
        item, count = self.name("x"), self.name("i")
        counted = self.random.random() < 0.3
        header = f"for {count}, {item} in enumerate({iterable}):" if counted else f"for {item} in {iterable}:"
        inside = [*names, item, *[count] * counted]
        body = [*self.block(inside, depth - 1, in_loop=ways_out), f"trail.append({inside[-1]})"]
        otherwise = ["else:", self.fill("    {v} += 1", names)] * (self.random.random() < 0.15)
        return [header, *indented(body), *otherwise]

    def function(self, depth):
        name, iterable = self.name("f"), self.fill(self.random.choice(ITERABLES), ["p", "a"])
        loop = self.loop(["p", "total", "a"], depth, iterable, ("break", "continue", "return p"))
        self.functions += [f"def {name}(p):", *indented(["global a", "total = 0", *loop, "return total + p"])]
        return name

    def text(self):
        names = ["a", "b", "c"]
        lines = self.loop(names, 3, "loop(range(3), RUN)", ("continue",))
        if self.random.random() < 0.5:
            lines = ["def main(b, c):", *indented(["global a", *lines, "return b, c"]), "b, c = main(b, c)"]
        return "\n".join([*self.functions, *lines])


def indented(lines):
    return [f"    {line}" for line in lines]


def check(seed, folder):
    text = Program(seed).text()
    expected = start(text.replace(", RUN", "").replace("loop(", "("), folder, head=HEAD, tail=TAIL).result
    unbroken = start(text, folder / "all", head=HEAD, tail=TAIL, keep_last=None)
    assert unbroken.result == expected and not unbroken.warnings, f"{unbroken.warnings}\n{text}"
    checkpoints = sorted((folder / "all").glob("*.safetensors"))
    assert checkpoints
    for number, checkpoint in enumerate(checkpoints):
        (folder / str(number)).mkdir()
        shutil.copy(checkpoint, folder / str(number))
        resumed = start(text, folder / str(number), head=HEAD, tail=TAIL, every_steps=None, save_on_exit=False)
        assert str(resumed.report).startswith("Resumed exactly."), f"{checkpoint.name}: {resumed.report}\n{text}"
        assert resumed.result == expected, f"{checkpoint.name}\n{text}"


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(s, marks=pytest.mark.slow) for s in range(5, 100))])
@pytest.mark.sampled(2)
def test_a_random_program_resumes_from_every_iteration(seed, tmp_path):
    check(seed, tmp_path)
