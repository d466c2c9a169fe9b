"""State that lies in no variable: torch's switches, and the cache of a function."""

import sys
from itertools import count

import pytest
import torch

from resumable import ResumableState
from resumable._compat.switches import lasting_switches

from .scripts import assert_same_result, assert_survives_every_kill, start

SCRIPT = """
import functools
{setup}
for epoch in loop(range(3), RUN):
    for i in loop(range(2)):
        learn(weight={use})
"""
SWITCHES = {
    "is_autocast_enabled('cpu')": (lambda value: torch.set_autocast_enabled("cpu", value), True, False),
    "get_default_dtype()": (torch.set_default_dtype, torch.float64, torch.float32),
    "get_float32_matmul_precision()": (torch.set_float32_matmul_precision, "medium", "highest"),
    "are_deterministic_algorithms_enabled()": (torch.use_deterministic_algorithms, True, False),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_that_was_set_otherwise_is_named_in_the_first_line(name, tmp_path):
    (switch, changed, usual), state = SWITCHES[name], ResumableState(torch.nn.Linear(1, 1))
    switch(changed)
    try:
        state.save(tmp_path / "a.ckpt")
        assert str(state.load(tmp_path / "a.ckpt")) == "Resumed exactly."
    finally:
        switch(usual)
    first_line = str(state.load(tmp_path / "a.ckpt")).splitlines()[0]
    assert first_line == f"Resumed, but rounding may differ with another torch.{name}."


def test_a_save_or_a_load_inside_autocast_names_no_switch(tmp_path):
    state = ResumableState(torch.nn.Linear(1, 1))
    with torch.autocast("cpu", torch.float16):
        state.save(tmp_path / "inside.ckpt")
    state.save(tmp_path / "outside.ckpt")
    assert str(state.load(tmp_path / "inside.ckpt")) == "Resumed exactly."
    with torch.autocast("cpu", torch.float16):
        assert str(state.load(tmp_path / "outside.ckpt")) == "Resumed exactly."


METHOD = """
class Weights:
    __module__ = "__main__"  # As in a real script.
    @functools.cache
    def of(self, i): return {}
box = Weights()
"""
CACHED = {
    "function": ("@functools.lru_cache\ndef weight(i): return {}", "weight(i)"),
    "method": (METHOD, "box.of(i)"),
}


def cached(kind, result):
    setup, use = CACHED[kind]
    return SCRIPT.format(setup=setup.format(result), use=use)


@pytest.mark.parametrize("draw", ["random.random()", "np.random.uniform()", "torch.rand(1).item()"])
@pytest.mark.parametrize("kind", CACHED)
@pytest.mark.sampled(2)
def test_a_cache_of_random_draws_is_named(kind, draw, tmp_path):
    unbroken = start(cached(kind, draw), tmp_path / "unbroken")
    assert "a cache of random draws" in unbroken.said
    start(cached(kind, draw), tmp_path, kill_at=4)
    again = start(cached(kind, draw), tmp_path)
    assert not again.report.exact and "keep the results in a dict" in str(again.report)
    with pytest.raises(AssertionError):
        assert_same_result(again, unbroken)


@pytest.mark.parametrize("cache", ["functools.cache", "functools.lru_cache(3)"])
def test_so_is_a_cache_that_holds_a_generator(cache, tmp_path):
    script = SCRIPT.format(setup=f"get = {cache}(lambda: [random.Random(0)])", use="get()[0].random()")
    start(script, tmp_path, kill_at=4)
    assert not start(script, tmp_path).report.exact


TALLY = """
class Tally:
    __module__ = "__main__"
    n = 0
    def tick(self):
        self.n += 1
        return self.n
    def size(self): return 3
"""


def with_a_cached(result, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    return SCRIPT.format(setup=f"{TALLY}@functools.cache\ndef get(): return {result}\ndef use():\n{body}", use="use()")


@pytest.mark.parametrize(
    "case",
    [
        ("Tally()", "return get().tick()"),
        ("{'n': 0}", "counts = get()", "counts['n'] += 1", "return counts['n']"),
        ("[]", "get().append('a')", "return len(get())"),
        ("torch.zeros(1)", "return get().add_(1).item()"),
        ("[0]", "def bump(counts): counts[0] += 1", "bump(get())", "return get()[0]"),
        ("[0]", "def bump(by, *, counts): counts[0] += by", "bump(1, counts=get())", "return get()[0]"),
        ("[0]", "def counts(): return get()", "counts()[0] += 1", "return get()[0]"),
        ("[0]", "box = Tally()", "box.counts = get()", "box.counts[0] += 1", "return get()[0]"),
        ("[0]", "held = {}", "held['a'] = get()", "held['a'][0] += 1", "return get()[0]"),
        ("[[0]]", "for counts in get(): counts[0] += 1", "return get()[0][0]"),
        ("torch.ones(2)", "part = get().float()[:1]", "part *= 0.9", "return get()[0].item()"),
        ("nn.Linear(2, 2)", "return get().in_features"),
        ("[1, 2, 3]", "random.shuffle(get())", "return get()[0]"),
        ("torch.zeros(1)", "torch.add(get(), 1, out=get())", "return get().item()"),
    ],
)
def test_so_is_one_whose_result_the_code_changes_or_draws_weights(case, tmp_path):
    start(with_a_cached(*case), tmp_path, kill_at=2)
    assert "get" in str(report := start(with_a_cached(*case), tmp_path).report) and not report.exact


def test_a_change_that_the_code_does_not_show_is_seen_between_two_saves(tmp_path):
    script = with_a_cached("[]", "getattr(get(), 'app' + 'end')(0)", "return len(get())")
    start(script, tmp_path, kill_at=4)
    assert "get" in str(report := start(script, tmp_path).report) and not report.exact


@pytest.mark.parametrize(
    "case",
    [
        ("Tally()", "return get().size()"),
        ("torch.zeros(1)", "return get().clone().add_(1).item()"),
        ("[0]", "own = get()", "own = own.copy()", "own[0] += 1", "return own[0]"),
        ("torch.ones(1)", "def scaled(x): x = x * 2; x += 1; return x", "return scaled(get()).item()"),
        ("torch.ones(1)", "def add(a, b): a += b; return a", "return add(torch.ones(1), get()).item()"),
        ("{'rate': 0.5}", "rate = get()['rate']", "rate *= 2", "return rate"),
        ("torch.ones(2).mul_(0.5)", "rows = get()[torch.tensor([0])]", "rows += 1", "return rows.item()"),
        ("{'rate': 0.5}", "box = Tally()", "box.rate = get()['rate']", "box.rate *= 2", "return box.rate"),
        ("torch.arange(2)", "return get().float().mul_(0.5).sum().item()"),
        ("torch.ones(1)", "masks = []", "masks.append(get())", "masks.append(get())", "return sum(masks).item()"),
    ],
)
def test_but_not_one_whose_result_it_only_reads(case, tmp_path):
    assert_survives_every_kill(with_a_cached(*case), tmp_path, stride=4)


@pytest.mark.parametrize("result", ["1 / (i + 1)", "np.random.default_rng(i).uniform()", "random.Random(i).random()"])
@pytest.mark.parametrize("kind", CACHED)
@pytest.mark.sampled(2)
def test_a_cache_that_fills_again_as_it_was_is_left_alone(kind, result, tmp_path):
    assert_survives_every_kill(cached(kind, result), tmp_path, stride=2)


def test_an_interrupt_while_the_switches_are_read_leaves_autocast_as_it_was():
    def interrupt(frame, event, argument):
        frame.f_trace_opcodes = True
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return interrupt

    for point in range(40):
        countdown, earlier = count(point, -1), sys.gettrace()
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(interrupt)
            lasting_switches()
        sys.settrace(earlier)
        assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
