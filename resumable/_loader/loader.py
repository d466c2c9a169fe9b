"""`ResumableLoader`: the user's face of a `EpochCursor`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader

from .._frames.found import HasEntries
from .cursor import EpochCursor
from .frameworks import teach_frameworks

T = TypeVar("T")


class ResumableLoader(HasEntries, Generic[T]):
    """A stock `DataLoader` that resumes mid-epoch, with the same batches and the same random augmentation.

    Iterate over this object instead of the `DataLoader`, whose attributes it also shows. Only the first iterator
    after a load resumes; any other starts an epoch.

    Args:
        dataloader: A stock `DataLoader`, over a dataset with indices or over an `IterableDataset`, or a loader from
            `accelerator.prepare` or `fabric.setup_dataloaders`. With indices, the number of workers may change at a
            resume.
    """

    dataloader: DataLoader[T]

    def __init__(self, dataloader: DataLoader[T]) -> None:
        self._cursor = EpochCursor(dataloader)
        teach_frameworks(ResumableLoader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._cursor.dataloader if name == "dataloader" else getattr(self._cursor.dataloader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataloader":
            self._cursor.wrap(value)
        elif not name.startswith("_") and hasattr(self.dataloader, name):
            setattr(self.dataloader, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def __entries__(self) -> dict[str, Any]:
        parts = {name: getattr(self.dataloader, name, None) for name in ("batch_sampler", "sampler", "dataset")}
        return {"dataloader": self.dataloader, "position": self.position, **parts}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": copy.copy(self._cursor)}

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self.dataloader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cursor)

    def forever(self) -> Iterator[Any]:
        """Batches without end, epoch after epoch, from where the loader was loaded or last left off.

        Use it in place of `itertools.cycle`, which replays a cache and so cannot resume. It does not change
        `state.epoch`.

        Raises:
            ValueError: An epoch has no batches.
        """
        return Forever(self)

    @property
    def position(self) -> int:
        """How many batches of the epoch under way have been served, before a stop too. 0 outside the loop."""
        return self._cursor.position

    def set_epoch(self, epoch: int) -> None:
        """Number the next iterator's epoch, where counting iterators will not do. It resumes only that same epoch."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain data. Draws no random number and starts no worker."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved position."""
        self._cursor.load_state_dict(state)


class Forever(Iterator[Any]):
    """What `forever()` returns. An object rather than a generator, so that `loop` can find the loader behind it."""

    def __init__(self, loader: ResumableLoader[Any]) -> None:
        self.loader, self._batches = loader, cursor_of(loader).forever()

    def __next__(self) -> Any:
        return next(self._batches)


def is_inside_an_epoch(value: Any) -> bool:
    return issubclass(type(value), ResumableLoader) and cursor_of(value).is_inside_an_epoch


def cursor_of(loader: ResumableLoader[Any]) -> EpochCursor:
    """A function, because any public attribute of the loader would hide the `DataLoader`'s of that name."""
    return vars(loader)["_cursor"]
