"""The private names of data loaders are where we look for them."""

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable._compat import loaders


def test_a_subclass_with_its_own_iterator_is_told_from_the_stock_loader():
    assert loaders.GET_ITERATOR(StatefulDataLoader) is not loaders.GET_ITERATOR(DataLoader)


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


def test_only_the_next_iterator_of_a_stateful_loader_goes_through_the_hook():
    loader, calls = StatefulDataLoader(range(2)), []
    loaders.around_next_iterator(loader, lambda make: calls.append(1) or make())
    assert (len(list(loader)), len(list(loader)), calls) == (2, 2, [1])
