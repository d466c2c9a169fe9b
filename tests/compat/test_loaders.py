"""The private names of data loaders are where we look for them."""

import copy

import pytest
from torch import nn
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable._compat import loaders
from resumable._loader.hub import has_shuffle_buffer
from tests.loader.streams import hub


def test_a_subclass_with_its_own_iterator_is_told_from_the_stock_loader():
    assert loaders.GET_ITERATOR(StatefulDataLoader) is not loaders.GET_ITERATOR(DataLoader)


def test_an_iterator_tells_its_dataset_and_how_many_batches_it_has_served():
    iterator = iter(DataLoader(rows := [1, 2, 3]))
    next(iterator), next(iterator)
    assert loaders.SERVED_DATASET(iterator) is rows and loaders.SERVED_COUNT(iterator) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loaders_iterator_and_position(workers):
    loader = StatefulDataLoader(range(2), num_workers=workers)
    assert loaders.STATEFUL_ITERATOR(loader) is None
    iterator = iter(loader)
    assert loaders.STATEFUL_ITERATOR(loader) is iterator
    position = loader.state_dict()
    assert loaders.is_stateful_position(position)
    assert (loaders.saved_workers(position), loaders.is_finished(position)) == (workers, False)
    list(iterator)
    assert loaders.is_finished(loader.state_dict())
    loader.load_state_dict(position)
    assert loaders.PENDING_POSITION(loader) is position


def test_a_short_last_batch_ends_the_stream_of_a_stateful_loader():
    loader = StatefulDataLoader(hub(length=5), 3)
    assert [loaders.has_stream_ended(loader.state_dict()) for _ in loader] == [False, True]


def test_only_the_next_iterator_of_a_stateful_loader_goes_through_the_hook():
    loader, calls = StatefulDataLoader(range(2)), []
    loaders.around_next_iterator(loader, lambda make: calls.append(1) or make())
    assert (len(list(loader)), len(list(loader)), calls) == (2, 2, [1])


@pytest.mark.parametrize("workers", [0, 1])
def test_the_count_of_a_stateful_loaders_batches(workers):
    loader = StatefulDataLoader(range(5), num_workers=workers)
    iterator = iter(loader)
    next(iterator)
    position = copy.deepcopy(loader.state_dict())
    next(iterator)
    assert loaders.served_batches(loader.state_dict()) == 2
    loaders.correct_count(iterator, position)
    assert loaders.served_batches(loader.state_dict()) == 1


def test_the_iterator_and_position_of_a_loader_of_nodes():
    loader = nodes.Loader(nodes.IterableWrapper(range(2)))
    assert loaders.NODES_ITERATOR(loader) is None
    position = loader.state_dict()
    assert loaders.NODES_REUSES_ITERATOR(loader) is True
    loader.load_state_dict(position)
    assert loaders.NODES_PENDING_POSITION(loader) is position


def test_a_shuffle_buffer_is_found():
    assert (has_shuffle_buffer(hub()), has_shuffle_buffer(hub(4).map(dict))) == (False, True)


def test_accelerates_names():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(layer := nn.Identity())
    assert loaders.CUSTOM_OBJECTS(accelerator) == [layer]
    prepared = loaders.PREPARE_ONE(accelerator)(DataLoader(range(2)), first_pass=True)
    assert loaders.NON_BLOCKING(prepared) is False
    loaders.set_empty_pass(prepared.base_dataloader, True)
    assert (len(list(prepared)), len(list(prepared))) == (0, 2)


def test_fabrics_names():
    from lightning.fabric import Fabric

    fabric, plain = Fabric(accelerator="cpu"), DataLoader(range(2))
    loaders.FABRIC_VALIDATE(fabric)([plain])
    prepared = loaders.FABRIC_SET_UP(fabric)(plain)
    assert loaders.fabric_of(prepared) == "lightning.fabric"
    assert loaders.FABRIC_INNER_LOADER(prepared) is plain
