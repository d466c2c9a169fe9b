"""Agreement between ranks. Without a process group there is one member, and nothing communicates."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _errors

T = TypeVar("T")


def world() -> tuple[int, int]:
    """This process's rank and the world size, with or without a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Group:
    def __init__(self, process_group: Any = None) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a group that this rank belongs to, such as torch.distributed.group.WORLD, "
                f"not {process_group!r}."
            )
        self.process_group: Any = process_group
        self.rank = 0 if process_group is None else dist.get_rank(process_group)
        self.size = 1 if process_group is None else dist.get_world_size(process_group)

    def all_gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.process_group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        first = dist.get_global_rank(self.process_group, 0)
        dist.gather_object(value, values or None, dst=first, group=self.process_group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=dist.get_global_rank(self.process_group, 0), group=self.process_group)
        return box[0]

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Its result, or its error, is every rank's."""
        result: Any = self.agree(lambda: work() if self.rank == 0 else None)
        return self.broadcast(result)

    def agree(self, work: Callable[[], T]) -> T:
        """Run `work`, which must not communicate, on every rank. If it raises on one, all raise the same class."""
        if self.size == 1:
            return work()
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        outcomes = self.all_gather(None if failure is None else _describe(failure))
        for rank, outcome in enumerate(outcomes):
            if outcome is not None:
                # Callers branch on the class, so every rank raises the first failure's.
                if failure is not None and _describe(failure)[0] == outcome[0]:
                    raise failure
                raise _rebuild(rank, *outcome) from failure
        return result

    @property
    def has_twin(self) -> bool:
        """Making a group takes every process, or an equal history of groups, and a subgroup can promise neither."""
        return self.size in (1, world()[1])

    def twin(self) -> Group:
        """The same ranks in a new group, whose messages cannot mix with those of training. All must call this."""
        if self.size == 1:
            return self
        return Group(dist.new_group(dist.get_process_group_ranks(self.process_group), backend="gloo"))


def _describe(error: Exception) -> tuple[str, int | None, str]:
    known = next(cls for cls in type(error).__mro__ if cls.__module__ in ("builtins", _errors.__name__))
    return known.__name__, getattr(error, "errno", None), str(error)


def _rebuild(rank: int, name: str, number: int | None, text: str) -> Exception:
    cls = getattr(_errors, name, None) or getattr(builtins, name)
    message = f"On rank {rank}: {text}"
    try:
        return cls(number, message) if issubclass(cls, OSError) and number is not None else cls(message)
    except TypeError:  # The Unicode errors take more than a message.
        return RuntimeError(message)
