"""Agreement between ranks. Without a process group there is one member, and nothing communicates."""

from __future__ import annotations

import builtins
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _errors
from .._compat.distributed import default_store
from .connection import PATIENCE, Connection, connection_of

T = TypeVar("T")

_LOADS, _SECONDS_FOR_WORD = "resumable/loads", 5


def world() -> tuple[int, int]:
    """This process's rank and the world size, with or without a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


@dataclass(frozen=True)
class _Channel:
    connection: Connection
    tag: int
    timeout: timedelta


class Group:
    """All ranks make the same calls in the same order, from one thread.

    A rank that does not make a call is given up on after the process group's timeout. Work that takes long goes inside
    `agree` or `on_first_rank`, which wait for it.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a group that this rank belongs to, such as torch.distributed.group.WORLD, "
                f"not {process_group!r}."
            )
        self.process_group = process_group
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()
        if self.size > 1:
            watch_joins()

    @property
    def all_present(self) -> bool:
        """False while a rank that has run out of batches waits in DDP's `join()`. It does not communicate."""
        return self.size == 1 or not some_have_joined()

    def _channel(self, *, patient: bool = False) -> _Channel:
        if not self.all_present:
            raise _errors.CheckpointError(
                "A rank has run out of batches and waits in join(), so it cannot take part in a save or a load. Call "
                "this after the join block. run.step() may be called inside it. Nothing was changed."
            )
        assert self.process_group is not None
        connection = connection_of(self.process_group)
        return _Channel(connection, 0, max(PATIENCE, connection.timeout) if patient else connection.timeout)

    def for_one_task(self) -> Group:
        """The same ranks, for work that all have begun, in any thread. Its messages cannot mix with this one's."""
        if self.size == 1:
            return self
        channel = self._channel(patient=True)
        tag = self.broadcast(next(channel.connection.unused_tags))
        return _TaskGroup(self.process_group, _Channel(channel.connection, tag, channel.timeout))

    def highest(self, *numbers: int) -> list[int]:
        """The greatest of each number over the ranks. It is cheap enough for every step."""
        return list(numbers) if self.size == 1 else self._channel().connection.highest(numbers)

    def gather(self, value: T, *, patient: bool = False) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        channel = self._channel(patient=patient)
        if self.rank == 0:
            return [value, *channel.connection.receive(range(1, self.size), channel.tag, channel.timeout)]
        channel.connection.send({0: value}, channel.tag, channel.timeout)
        return []

    def scatter(self, values: Sequence[T], *, patient: bool = False) -> T:
        """Rank 0 gives a value for each rank, and each gets its own."""
        if self.size == 1:
            return values[0]
        channel = self._channel(patient=patient)
        if self.rank > 0:
            return channel.connection.receive([0], channel.tag, channel.timeout)[0]
        channel.connection.send({rank: values[rank] for rank in range(1, self.size)}, channel.tag, channel.timeout)
        return values[0]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.scatter([value] * self.size)

    def all_gather(self, value: T, *, patient: bool = False) -> list[T]:
        return self.scatter([self.gather(value, patient=patient)] * self.size, patient=patient)

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Its result, or its error, is every rank's."""
        if self.size == 1:
            return work()
        self._call_roll()
        result, failure = _attempt(work if self.rank == 0 else lambda: None)
        fault = None if failure is None else _describe(failure)
        result, fault = self.scatter([(result, fault)] * self.size, patient=True)
        if fault is not None:
            raise _rebuild(0, *fault) if failure is None else failure
        return result

    def agree(self, work: Callable[[], T]) -> T:
        """Run `work`, which must not communicate, on every rank. If it raises on one, all raise the same class."""
        if self.size == 1:
            return work()
        self._call_roll()
        result, failure = _attempt(work)
        outcomes = self.all_gather(None if failure is None else _describe(failure), patient=True)
        for rank, outcome in enumerate(outcomes):
            if outcome is not None:
                # Callers branch on the class, so every rank raises the first failure's.
                if failure is not None and _describe(failure)[0] == outcome[0]:
                    raise failure
                raise _rebuild(rank, *outcome) from failure
        return result

    def _call_roll(self) -> None:
        """Once all have made the call, whoever is late is at work."""
        self.all_gather(None)

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Hold Ctrl-C back until the block ends, since a rank that left midway would be out of step with the others.

        A second Ctrl-C raises at once.
        """
        interruptible = threading.current_thread() is threading.main_thread()
        if self.size == 1 or not interruptible or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))
        try:
            yield
        finally:
            if signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler:
                raise KeyboardInterrupt


class _TaskGroup(Group):
    def __init__(self, process_group: dist.ProcessGroup | None, channel: _Channel) -> None:
        super().__init__(process_group)
        self._own_channel = channel

    def _channel(self, *, patient: bool = False) -> _Channel:
        return self._own_channel

    def _call_roll(self) -> None:
        """All are known to come. So work starts at once, and a step that waits for it waits for no other rank."""


def _attempt(work: Callable[[], object]) -> tuple[Any, BaseException | None]:
    try:
        return work(), None
    except (Exception, KeyboardInterrupt) as error:
        return None, error


def _describe(error: BaseException) -> tuple[str, int | None, str]:
    known = next(cls for cls in type(error).__mro__ if cls.__module__ in ("builtins", _errors.__name__))
    return known.__name__, getattr(error, "errno", None), str(error)


def _rebuild(rank: int, name: str, number: int | None, text: str) -> BaseException:
    cls = getattr(_errors, name, None) or getattr(builtins, name)
    message = f"On rank {rank}: {text}"
    try:
        return cls(number, message) if issubclass(cls, OSError) and number is not None else cls(message)
    except TypeError:  # The Unicode errors take more than a message.
        return RuntimeError(message)


def others_load_their_own(has_own: bool) -> bool:
    """For a job whose ranks load without a process group: whether each rank has a checkpoint that it saved itself.

    They cannot ask each other, so they leave word in the job's store, under the number of the load. Rank 0 waits
    briefly for it, unless that has been in vain before.
    """
    (rank, size), store = world(), default_store()
    try:
        number = store.add(f"{_LOADS}/count/{rank}", 1)
        if rank > 0:
            store.set(f"{_LOADS}/{number}/{rank}", "own" if has_own else "another's")
            return True
        keys = [f"{_LOADS}/{number}/{other}" for other in range(1, size)]
        deadline = time.monotonic() + (0 if store.check([f"{_LOADS}/unanswered"]) else _SECONDS_FOR_WORD)
        while not store.check(keys):
            if time.monotonic() > deadline:
                store.set(f"{_LOADS}/unanswered", "")
                return False
            time.sleep(0.01)
        return all(store.get(key) == b"own" for key in keys)
    except dist.DistError:
        return rank > 0


_last_count: list[tuple[Any, int]] = []  # At most one: the all-reduce that counts, and the size of its group.


@functools.cache
def watch_joins() -> None:
    """Learn when a rank has run out of batches in DDP's `join()`, where it answers only DDP's own messages.

    Before each forward pass `Join` counts the ranks that still train. It has no hook for that count, so two of its
    public methods are wrapped to read it. What they do is unchanged.
    """
    from torch.distributed.algorithms.join import Join

    notify, leave = Join.notify_join_context, Join.__exit__

    @functools.wraps(notify)
    def notify_and_remember(joinable: Any) -> Any:
        work = notify(joinable)
        if work is not None:
            _last_count[:] = [(work, joinable.join_process_group.size())]
        return work

    @functools.wraps(leave)
    def forget_and_leave(join: Any, *exception: Any) -> None:
        _last_count.clear()
        leave(join, *exception)

    Join.notify_join_context = staticmethod(notify_and_remember)  # type: ignore[method-assign]
    Join.__exit__ = forget_and_leave  # type: ignore[method-assign]


def some_have_joined() -> bool:
    """The same on all ranks that took part in the last forward pass."""
    return any(work.get_future().wait()[0].item() < size for work, size in _last_count)
