"""A loader that changes something which it shares, with another loader or with the model."""

import copy
import random
import warnings
from contextlib import nullcontext
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, WeightedRandomSampler

from resumable import ResumableLoader, ResumableState, ResumeWarning

from .streams import listed

BATCH_SIZES, STEPS = (1, 2), 20


class Shuffled(IterableDataset):
    def __init__(self):
        self.items, self.rng = list(range(6)), random.Random(0)

    def __iter__(self):
        self.rng.shuffle(self.items)
        return iter(self.items.copy())


class DrawsAsItGoes(IterableDataset, Sampler):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        return (self.rng.randrange(6) for _ in range(6))


def share_a_generator():
    generator = torch.Generator().manual_seed(1)
    return [DataLoader(range(6), size, shuffle=True, generator=generator) for size in BATCH_SIZES]


def share_a_samplers_generator():
    generator = torch.Generator().manual_seed(1)
    samplers = [WeightedRandomSampler([1] * 6, 6, generator=generator) for _ in BATCH_SIZES]
    return [DataLoader(range(6), size, sampler=sampler) for size, sampler in zip(BATCH_SIZES, samplers, strict=True)]


def share_a_stream():
    stream = Shuffled()
    return [DataLoader(stream, size) for size in BATCH_SIZES]


def streams_draw_in_turn():
    rng = random.Random(0)
    return [DataLoader(DrawsAsItGoes(rng), size) for size in BATCH_SIZES]


def samplers_draw_in_turn():
    rng = random.Random(0)
    return [DataLoader(range(6), size, sampler=DrawsAsItGoes(rng)) for size in BATCH_SIZES]


def build(make):
    torch.manual_seed(0)
    first, second = map(ResumableLoader, make())
    return ResumableState(first=first, second=second)


def train(state, steps):
    pairs = zip(state.first.forever(), state.second.forever(), strict=True)
    return [(listed(x), listed(y)) for x, y in islice(pairs, steps)]


def resumed_at(stop, make):
    stopped = build(make)
    batches, saved = train(stopped, stop), stopped.state_dict()
    state = build(make)
    assert state.load(saved).exact
    return batches + train(state, STEPS - stop)


@pytest.mark.parametrize("make", [share_a_generator, share_a_samplers_generator, share_a_stream])
def test_a_resumed_epoch_does_not_take_back_what_the_other_loader_has_drawn(make):
    unbroken = train(build(make), STEPS)
    for stop in range(1, 8):
        assert resumed_at(stop, make) == unbroken


@pytest.mark.parametrize("make", [streams_draw_in_turn, samplers_draw_in_turn])
def test_draws_in_turn_go_on_or_are_named_at_the_save_and_in_the_report(make):
    unbroken = train(build(make), STEPS)
    for stop in range(1, 8):
        stopped, state = build(make), build(make)
        with warnings.catch_warnings(record=True) as at_save:
            warnings.simplefilter("always")
            batches, saved = train(stopped, stop), stopped.state_dict()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = state.load(saved)
            is_same = batches + train(state, STEPS - stop) == unbroken
        assert is_same or not report.exact, stop
        assert report.exact == (stop in (1, 7)) == (not at_save), stop  # There both epochs have just begun.
        assert report.exact or "rng: is also drawn from between" in str(report)


@pytest.mark.parametrize("wrap", [DataLoader, lambda drawn: DataLoader(range(6), sampler=drawn)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_generator_that_the_training_step_draws_from_too_is_named(wrap, is_shared):
    rng = random.Random(0)
    state = ResumableState(loader=ResumableLoader(wrap(DrawsAsItGoes(rng))))
    for _ in islice(state.loader, 3):
        (rng if is_shared else random).random()
    with pytest.warns(ResumeWarning, match="give the loader its own") if is_shared else nullcontext():
        assert state.load(state.state_dict()).exact != is_shared


class Calls(IterableDataset):
    def __init__(self, play):
        self.play = play

    def __iter__(self):
        return self.play()


class Agent(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.rollout = [0]

    def reads(self):
        return iter(self.rollout * 4)

    def plays(self):
        yield from self(torch.ones(4, 1)).detach()

    def plays_a_copy(self):
        yield from copy.deepcopy(self)(torch.ones(4, 1)).detach()

    def collects(self):
        self.rollout += range(4)
        yield from self.rollout


def resumed_agent(method):
    def build():
        agent = Agent()
        return ResumableState(agent, loader=ResumableLoader(DataLoader(Calls(getattr(agent, method)))))

    stopped, state = build(), build()
    next(batches := iter(stopped.loader))
    state.load(stopped.state_dict())
    return state, list(batches)


def test_a_stream_that_changes_the_model_as_it_is_read_again_is_named():
    state, _ = resumed_agent("collects")
    with pytest.warns(ResumeWarning, match="rollout: belongs to a model"):
        iter(state.loader)


def test_one_that_only_reads_the_model_goes_on():
    state, rest = resumed_agent("reads")
    assert list(state.loader) == rest


@pytest.mark.parametrize(("method", "trains"), [("plays", True), ("plays", False), ("reads", True)])
def test_a_stream_that_runs_a_model_in_training_is_named_at_the_save(method, trains):
    agent = Agent()
    optimizer = torch.optim.SGD(agent.parameters())
    state = ResumableState(agent, optimizer, loader=ResumableLoader(DataLoader(Calls(getattr(agent, method)))))
    next(batches := iter(state.loader))
    if trains:
        agent(torch.ones(1)).backward()
        optimizer.step()
    is_lost = trains and method == "plays"
    with pytest.warns(ResumeWarning, match="has been trained since") if is_lost else nullcontext():
        assert state.load(state.state_dict(), dry_run=True).exact != is_lost
    list(batches)
    assert state.load(state.state_dict()).exact


AGENT = Agent()


class PlaysAGlobal(IterableDataset):
    def __iter__(self):
        return AGENT.plays()


class Mines:
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(self.model(torch.arange(4.0)[:, None])[:, 0].argsort().tolist())


class Labels:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return AGENT(torch.ones(1)).detach()


class Collates:
    def __init__(self, model):
        self.model, self.pad = model, torch.tensor

    def label(self, x):
        return self.model(x).detach()

    def with_labels(self, samples):
        return self.label(torch.ones(1))

    def plainly(self, samples):
        return self.pad(samples), self.model.training, len(list(self.model.parameters()))


class CollatingModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.augment = torch.nn.ModuleList([torch.nn.Linear(1, 1)]), torch.nn.Identity()
        self.tokenize = torch.utils.data.default_collate

    def tokenized(self, samples):
        return self.augment(self.tokenize(samples))

    def layer_by_layer(self, samples):
        return [layer(torch.ones(1)).detach() for layer in self.layers]

    def by_a_weight(self, samples):
        return (torch.ones(1) @ self.layers[0].weight).detach()

    def mapped(self, samples):
        return list(map(self.layer_by_layer, samples))


@pytest.mark.parametrize("method", ["plainly", "tokenized", "layer_by_layer", "by_a_weight", "mapped"])
def test_a_collating_method_is_named_only_if_it_uses_the_model(method):
    model = CollatingModel()
    collate = getattr(Collates(model) if method == "plainly" else model, method)
    state = ResumableState(model, loader=ResumableLoader(DataLoader(range(4), collate_fn=collate, num_workers=1)))
    next(batches := iter(state.loader))
    is_silent = str(state.load(state.state_dict(), dry_run=True)) == "Resumed exactly."
    assert is_silent == (method in ("plainly", "tokenized"))
    list(batches)


RUNS_A_MODEL = {
    "a collating method's worker": lambda: DataLoader(range(4), collate_fn=Collates(AGENT).with_labels, num_workers=1),
    "a global": lambda: DataLoader(PlaysAGlobal()),
    "a stream's worker": lambda: DataLoader(Calls(AGENT.plays), num_workers=1),
    "a collator's worker": lambda: DataLoader(range(4), collate_fn=lambda _: Labels()[0], num_workers=1),
    "a sampler": lambda: DataLoader(range(4), sampler=Mines(AGENT)),
    "a dataset's worker": lambda: DataLoader(Labels(), num_workers=1),
}


@pytest.mark.parametrize("way", [*RUNS_A_MODEL, None])
def test_the_first_line_names_a_model_whose_calls_no_save_can_see(way):
    loader = RUNS_A_MODEL[way]() if way else DataLoader(Labels())
    state = ResumableState(AGENT, loader=ResumableLoader(loader))
    next(batches := iter(state.loader))
    verdict = str(state.load(state.state_dict(), dry_run=True)).split("\n")[0]
    assert "the data differs if it is made with loader/" in verdict if way else verdict == "Resumed exactly."
    list(batches)
    assert str(state.load(state.state_dict())) == "Resumed exactly."


@pytest.mark.parametrize("way", RUNS_A_MODEL)
def test_a_model_that_the_save_has_ignored_is_not_named(way, tmp_path):
    state, other = (ResumableState(AGENT, loader=ResumableLoader(RUNS_A_MODEL[way]())) for _ in range(2))
    next(batches := iter(state.loader))
    (change,) = state.load(state.state_dict(), dry_run=True).changes
    state.save(path := tmp_path / "ckpt.safetensors", ignore=[f"{change.entry}/{change.name}"])
    list(batches)
    assert str(other.load(path)) == "Resumed exactly."


def test_a_stream_may_copy_its_model():
    assert len(list(ResumableLoader(DataLoader(Calls(Agent().plays_a_copy))))) == 4


MODULES_RNG = random.Random()


class DrawsFromAGlobal(IterableDataset):
    def __iter__(self):
        return (MODULES_RNG.randrange(99) for _ in range(6))


@pytest.mark.parametrize("wrap", [DataLoader, lambda drawn: DataLoader(range(99), sampler=drawn)])
def test_a_generator_among_the_globals_is_followed_like_one_that_is_held(wrap):
    def start():
        MODULES_RNG.seed(0)
        return ResumableState(loader=ResumableLoader(wrap(DrawsFromAGlobal())))

    list((state := start()).loader)
    next(batches := iter(state.loader))
    saved, rest = state.state_dict(), list(batches)
    state = start()
    assert state.load(saved).exact and list(state.loader) == rest
    for _ in islice(state.loader, 3):
        MODULES_RNG.random()
    with pytest.warns(ResumeWarning, match="MODULES_RNG: is also drawn from"):
        state.load(state.state_dict(), dry_run=True)
