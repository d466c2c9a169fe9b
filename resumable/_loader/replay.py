"""Where tracked objects are not what the run under way sees: in a resumed epoch's replay, and in workers' copies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

import torch

from .._compat.modules import is_module
from .._graph import Note, Terms
from .scope import DataScope, differing, digests
from .tracked import State, StateFit, Tracked, holder_name, is_within_any, with_holders


class Replay:
    """Takes loaded objects back to the start of their epoch. Once it has been run again, `finish` takes them on.

    They end as they were found, and not as they were saved: since the load, the script or another loader may have
    changed what it shares with this one. Only what differs is written, since a running iterator holds these objects.
    """

    def __init__(self, tracked: Tracked, stop: State, start: State | None, fit: StateFit) -> None:
        self._tracked, self._found = tracked, tracked.attributes_now()
        self._as_found = self._at_start = self._digests()
        self._in_models = self._models_digests()
        if start is not None:
            # What neither state has as changed stays, so that a script may still change it after the load.
            names = [*stop.get("names", ()), *start.get("names", ()), *self._tracked.own_digests()]
            has_own = start.get("stream") is not None  # Loading that may change any attribute.
            tracked.restore_whole(start, fit, Terms() if has_own else Terms(skips=_is_unrelated_to(names)))
            self._at_start = self._digests()

    def _digests(self) -> dict[str, str]:
        return digests(self._tracked.roots(), self._tracked.scope) | self._tracked.own_digests()

    def _models_digests(self) -> dict[str, str]:
        """Of the plain attributes of the models that the data refers to. The loader cannot take those back."""
        objects, scope = self._tracked.objects, self._tracked.scope
        models = {name: it for name, it in objects.items() if is_module(it) and scope.is_closed(it)}
        torchs = vars(torch.nn.Module())
        own = {
            f"{at}.{key}": it for at, model in models.items() for key, it in vars(model).items() if key not in torchs
        }
        return digests(own, DataScope(objects.values()))

    def finish(self, keeps: Callable[[str], bool] = lambda name: False) -> list[Note]:
        """`keeps` says which values stay as they are if the replay has changed them. Returns what is amiss."""
        tracked, now = self._tracked, self._digests()
        kept = set(filter(keeps, differing(self._at_start, now)))
        names = [name for name in differing(self._as_found, now) if name not in kept]
        detail = "belongs to a model, and reading the epoch again has changed it; save at the end of an epoch"
        notes = [Note("loader", name, detail) for name in differing(self._in_models, self._models_digests())[:1]]
        if not names:
            return notes
        is_unrelated = _is_unrelated_to(names)
        tracked.restore(self._found, StateFit(), Terms(skips=lambda name: name in kept or is_unrelated(name)))
        return notes + [note for note in tracked.unrestored if not note.exact]


def _is_unrelated_to(names: Collection[str]) -> Callable[[str], bool]:
    """Says of a name that it is none of these, and neither holds one nor lies in one."""
    holders, is_within = {part for name in names for part in with_holders(name)}, is_within_any(set(names))

    def is_unrelated(name: str) -> bool:
        # A closure's cell or a module's table is named in angle brackets, and what it holds is named without it.
        return (holder_name(name) if name.endswith(">") else name) not in holders and not is_within(name)

    return is_unrelated


class WorkersCopy:
    """Follows how the objects in the training process come to differ from the copies that workers have of them."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._copied = tracked, tracked.worker_digests()
        self._missed: list[str] = []

    def missed(self, changed: Collection[str] | None = None) -> list[str]:
        """The names of what has changed here since the workers copied it. `changed` is as for `worker_digests`."""
        return list(dict.fromkeys([*self._missed, *differing(self._copied, self._tracked.worker_digests(changed))]))

    @contextmanager
    def telling_epoch(self, number: int) -> Iterator[None]:
        """The block calls `set_epoch`, which the workers do too. The script may have called it already."""
        values = {name: self._tracked.attribute(name) for name in self.missed()}
        self._missed = [name for name, value in values.items() if not (type(value) is int and value == number)]
        yield
        self._copied = self._tracked.worker_digests()


def notes_of_missed(names: Iterable[str]) -> list[Note]:
    detail = (
        "changed after the workers had copied it, so they have not seen the change and new workers would; change it "
        "in set_epoch, or between epochs with workers that are not persistent"
    )
    return [Note("unsaved", name, detail) for name in names]
