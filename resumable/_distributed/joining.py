"""Whether a rank has run out of batches inside DDP's `join()`, where it answers nothing but DDP's own messages.

Before each forward pass `Join` counts the ranks that still train. It keeps the count to itself and has no hook, so two
of its public methods are wrapped to read it. What they do is unchanged.
"""

from __future__ import annotations

import functools
from typing import Any

_last_count: list[tuple[Any, int]] = []  # At most one: the all-reduce that counts, and the size of its group.


@functools.cache
def watch_joins() -> None:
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
