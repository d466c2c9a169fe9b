"""Which variables are live, and setting them. Every Python compiles these shapes in its own way."""

import sys
import textwrap
import types
import weakref

import pytest
import torch

from resumable._code.flow import flow_of
from resumable._code.interpreter import get_locals
from resumable._frames import live_values, users_frames, variables


def here(depth=1):
    return variables(users_frames(sys._getframe(1))[-depth:], namespaces=[])


def live_in(source, *, as_function):
    """The single-letter names that are live where the source first calls `stop()`."""
    seen = []
    source = textwrap.dedent(source)
    if as_function:
        source = f"def main():\n{textwrap.indent(source, '    ')}\nmain()"

    def stop():
        seen.append({name for name in live_values([sys._getframe(1)], []) if len(name) == 1})

    exec(compile(source, "train.py", "exec"), {"stop": stop, "__file__": "train.py", "__name__": "script"})
    return "".join(sorted(seen[0]))


CASES = {
    "assigned before it is read": ("a = b = 0\nstop()\na = 1\nprint(a, b)", "b"),
    "read in the next round": ("a = b = 0\nfor i in range(2):\n    b = a\n    a = b + i\n    stop()", "a"),
    "assigned on one branch only": ("a = b = 0\nstop()\nif b:\n    a = 1\nprint(a)", "ab"),
    "read by a handler": ("a = 0\ntry:\n    stop()\n    a = int('1')\nexcept ValueError:\n    print(a)", "a"),
    "read by finally": ("a = 0\ntry:\n    stop()\n    a = int('1')\nfinally:\n    print(a)", "a"),
    "read by a function": ("a = b = 0\ndef use():\n    return a\nstop()", "a"),
    "read by a method": ("a = b = 0\nclass Use:\n    def use(self):\n        return a\nstop()", "a"),
    "shadowed in a function": ("a = 0\ndef use(a):\n    return a\nstop()", ""),
    "read by a comprehension": ("a = b = 0\nprint([b for _ in 'x'])\nstop()\nprint([a for _ in 'x'])", "a"),
    "shadowed in a comprehension": ("a = 0\nstop()\nprint([a for a in 'x'])\nprint(a)", "a"),
    "swapped": ("a, b, c = 1, 2, 3\nstop()\nc, b = a, c\nprint(b, c)", "ac"),
    "deleted": ("a = b = 0\nstop()\ndel a", "a"),
    "read through locals": ("a = b = 0\nstop()\nprint(len(locals()))", "ab"),
    "far apart": ("a = b = 0\nfor i in range(2):\n    stop()\n" + "    b = abs(1)\n" * 200 + "print(a)", "a"),
}


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_live_names(case, as_function):
    source, expected = CASES[case]
    assert live_in(source, as_function=as_function) == expected


def test_variables_of_outer_frames_can_be_set_whether_bound_shared_or_neither():
    def outer():
        plain, shared = 1, 2
        if not plain:
            unbound = 0
        return inner(3), plain, (lambda: shared)(), unbound

    def inner(plain):
        for name, value in {"plain": 10, "shared": 20, "unbound": 30, "inner:plain": 40}.items():
            here(2)[name].set(value)
        return plain

    assert outer() == (40, 10, 20, 30)


def test_looking_at_a_frame_keeps_no_tensor_alive():
    def train():
        logits = torch.zeros(1)
        reference = weakref.ref(logits)
        here()
        del logits
        return reference()

    assert train() is None


def test_the_globals_of_the_users_modules_are_found_through_their_functions(tmp_path, monkeypatch):
    module = types.ModuleType("counting")
    module.__file__ = str(tmp_path / "counting.py")
    exec(compile("calls = 0\ndef count():\n    global calls\n    calls += 1", module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "counting", module)
    count = module.count
    count()
    found = variables([sys._getframe()])["counting.calls"]
    assert (found.value, found.is_live, found.lines, found.file) == (1, True, [4], module.__file__)


def test_a_loop_is_known_by_its_targets_and_operands():
    def train(self, loop, loader):
        total = 0
        for i, (x, y) in enumerate(loop(self.loader, every=total)):
            total = i + x + y
        for x in loader:
            x.backward()

    described = [(found.targets, found.over) for found in flow_of(train.__code__).loops.values()]
    assert described == [(("i", "x", "y"), ("enumerate", "loop", "self", "loader", "total")), (("x",), ("loader",))]


def test_a_function_that_names_locals_keeps_only_the_dict_that_it_holds():
    value, options = torch.ones(1), vars(types.SimpleNamespace(a=1))
    gone = weakref.ref(value)
    get_locals(sys._getframe())
    del value
    assert gone() is None
    held = locals()
    get_locals(sys._getframe())
    assert held["options"] is options
