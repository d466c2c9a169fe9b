"""A shuffled stream of the `datasets` library resumes without reading its epoch again."""

import gc
import random
from itertools import islice
from types import GeneratorType

import datasets
import pytest
import torch
from torch.utils.data import DataLoader

from resumable import ResumableLoader, ResumableState, ResumeWarning

from .loop import reloaded
from .streams import AroundHub, hub, listed

ROWS, SHARDS, BUFFER = 1200, 120, 8
READ = []


def rows_of(shards):
    for shard in shards:
        for row in range(shard, ROWS, SHARDS):
            READ.append(row)
            yield {"i": row}


def generated(**options):
    return datasets.IterableDataset.from_generator(rows_of, gen_kwargs={"shards": list(range(SHARDS))}, **options)


def counted(table):
    READ.extend(table["i"].to_pylist())
    return table


def tables():
    return hub(length=ROWS).with_format("arrow").map(counted, batched=True, batch_size=4).with_format(None)


def shuffled(stream, seed=0):
    return stream.shuffle(seed=seed, buffer_size=BUFFER, max_buffer_input_shards=2)


def noisy(row):
    return {"i": row["i"] + ROWS * random.randrange(9)}


PIPELINES = {
    "rows": lambda: shuffled(generated()),
    "tables": lambda: shuffled(tables()),
    "a random map": lambda: shuffled(tables()).map(noisy),
    "a batched map": lambda: shuffled(generated()).map(lambda rows: {"i": rows["i"][::-1]}, batched=True, batch_size=7),
    "filtered": lambda: shuffled(tables().filter(lambda row: row["i"] % 7)).with_format("torch"),
    "twice": lambda: shuffled(shuffled(generated()), seed=1),
    "interleaved": lambda: datasets.interleave_datasets([shuffled(generated().shard(2, part)) for part in range(2)]),
}


def wrap(stream, **options):
    return ResumableLoader(DataLoader(stream, 10, **options))


QUICK = ("rows", "tables")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in PIPELINES])
def test_the_rows_that_are_read_again_do_not_grow_with_the_position(name):
    state = ResumableState(loader=wrap(PIPELINES[name]()))
    state.loader.set_epoch(1)
    batches, resumed = iter(state.loader), None
    for count in (2, 50, 30):
        expected = list(map(listed, islice(batches, count)))
        assert resumed is None or list(map(listed, islice(resumed, count))) == expected
        state, report = reloaded(state, wrap(PIPELINES[name]()))
        READ.clear()
        resumed = iter(state.loader)
        assert report.exact
        assert len(READ) < 250
    assert list(map(listed, resumed)) == list(map(listed, batches))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["rows", "tables"])
def test_the_batches_are_those_of_the_bare_loader(name, workers):
    loader = wrap(PIPELINES[name](), num_workers=workers)
    loader.set_epoch(2)
    assert list(map(listed, islice(loader, 9))) == list(map(listed, islice(loader.dataloader, 9)))


def test_a_random_map_before_the_buffer_is_read_again_from_the_start():
    def build():
        return wrap(generated().map(noisy).shuffle(seed=0, buffer_size=BUFFER, max_buffer_input_shards=1))

    state = ResumableState(loader=build())
    batches = iter(state.loader)
    list(islice(batches, 10))
    assert list(map(listed, islice(reloaded(state, build())[0].loader, 5))) == list(map(listed, islice(batches, 5)))


def test_other_rows_in_the_buffer_are_noticed():
    def build(changed):
        source = hub(length=200).map(lambda row: {"i": -1 if changed and row["i"] > 150 else row["i"]})
        return wrap(source.shuffle(seed=0, buffer_size=40))

    state = ResumableState(loader=build(changed=False))
    list(islice(state.loader, 10))
    resumed, _ = reloaded(state, build(changed=True))
    with pytest.warns(ResumeWarning, match="does not serve the data"):
        iter(resumed.loader)


class Endless(AroundHub):
    def __iter__(self):
        while True:
            yield from super().__iter__()


@pytest.mark.parametrize("buffer", [0, 6])
def test_a_stream_that_is_iterated_again_within_an_epoch_starts_from_its_top(buffer):
    state = ResumableState(loader=ResumableLoader(DataLoader(Endless(buffer), 2)))
    batches = iter(state.loader)
    list(islice(batches, 7))
    resumed, _ = reloaded(state, ResumableLoader(DataLoader(Endless(buffer), 2)))
    assert torch.equal(torch.cat(list(islice(resumed.loader, 30))), torch.cat(list(islice(batches, 30))))


def test_a_stop_straight_after_a_resume_is_as_cheap():
    state = ResumableState(loader=wrap(PIPELINES["rows"]()))
    batches = iter(state.loader)
    list(islice(batches, 60))
    for _ in range(3):
        state, _ = reloaded(state, wrap(PIPELINES["rows"]()))
        READ.clear()
        batch = listed(next(iter(state.loader)))
        assert len(READ) < 250
        assert batch == listed(next(batches))


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.sampled(2)
def test_a_pass_that_is_left_closes_its_source_without_the_cycle_collector(name):
    def open_sources():
        return sum(
            type(one) is GeneratorType and one.gi_frame is not None and "Cycling" in one.__qualname__
            for one in gc.get_objects()
        )

    loader = wrap(PIPELINES[name]())
    gc.collect()
    gc.disable()
    try:
        batches = iter(loader)
        next(batches)
        assert open_sources() > 0
        del batches
        assert open_sources() == 0
    finally:
        gc.enable()


def test_a_position_that_another_pass_over_the_stream_has_left_is_not_used():
    def build():
        stream = shuffled(hub(length=120))
        return stream, ResumableState(loader=wrap(stream))

    stream, state = build()
    for _ in islice(batches := iter(state.loader), 4):
        next(iter(stream))  # As a validation does.
    saved, (_, resumed) = state.state_dict(), build()
    assert resumed.load(saved).exact and list(map(listed, resumed.loader)) == list(map(listed, batches))
