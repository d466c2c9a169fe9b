"""torchdata's `StatefulDataLoader`, by itself or inside a loader that accelerate has prepared."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils import data

from .._compat import loaders as compat
from .._format.tree import detached_copy
from .._generators import get_state, preserved, set_state
from . import released
from .bare import CURE, Bare
from .frameworks import is_accelerates, is_dispatcher
from .hub import epochs_in, for_one_pass, has_shuffle_buffer, with_unread_positions
from .indexed import data_roots
from .sampling import Sampling, differences, is_seedable, length_of, released_sampler_roots, sampler_roots
from .scope import DataScope, held_generators
from .trial import trial_of
from .workers import is_persistent

_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Stateful(Bare):
    looks_ahead = False
    _resumed: tuple[weakref.ref[Any], Any] | None = None  # The iterator that took up a position, and that position.

    @staticmethod
    def accepts(value: object) -> bool:
        return compat.is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader")

    @property
    def inner(self) -> Any:
        return self.loader

    def _generators(self) -> dict[str, Any]:
        inner = self.inner
        read_here = not inner.num_workers and not isinstance(inner.dataset, data.IterableDataset)
        of_samplers = held_generators(sampler_roots(inner), DataScope([inner.dataset]))
        return of_samplers | (held_generators(data_roots(inner)) if read_here else {})

    def _restore_generators(self, saved: Mapping[str, Any]) -> None:
        if saved.get("version", 1) == 1:
            released.restore_generators(
                released_sampler_roots(self.inner) | data_roots(self.inner), saved["generators"]
            )
            return
        for name, generator in self._generators().items():
            if name in saved["generators"] and type(saved["generators"][name]) is type(get_state(generator)):
                set_state(generator, saved["generators"][name])

    def capture(self) -> dict[str, Any]:
        return {
            "position": self._position(),
            "version": 2,
            "generators": {name: get_state(generator) for name, generator in self._generators().items()},
            "layout": Sampling(self.inner).describe(),
        }

    def _position(self) -> Any:
        iterator = compat.STATEFUL_ITERATOR(self.inner)
        if iterator is None:  # state_dict() would make one, which draws a seed and starts workers.
            return compat.PENDING_POSITION(self.inner)
        position = self.loader.state_dict()
        if self.passes.is_abandoned:
            position = compat.finished(position)
        if self._resumed is None or self._resumed[0]() is not iterator:
            return position
        loaded = self._resumed[1]
        is_same_epoch = not compat.is_finished(loaded) and compat.served_batches(position) >= compat.served_batches(
            loaded
        )
        return with_unread_positions(position, loaded) if is_same_epoch else position

    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        if state.keys() >= {"position", "generators", "layout"}:
            return state
        own = compat.is_stateful_position(state)
        return {"position": dict(state), "generators": {}, "layout": None} if own else None

    def obstacle(self, saved: Mapping[str, Any]) -> tuple[str, str] | None:
        live = self.inner.num_workers
        if saved["position"] is None or (workers := compat.saved_workers(saved["position"])) == live:
            return None
        return f"{workers} workers saved, {live} here", f"build it with num_workers={workers}"

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        layout, position = Sampling(self.inner), saved["position"]
        causes = list(differences(saved["layout"], layout.describe()).values()) if saved["layout"] else []
        if position is None:
            return causes
        served = compat.served_batches(position)
        mid_epoch = not compat.is_finished(position) and served > 0
        if mid_epoch:
            causes += [
                f"torch's {type(sampler).__name__} draws a new order (a ResumableLoader would not)"
                for sampler in layout.samplers
                if isinstance(sampler, _SHUFFLING) and not hasattr(sampler, "state_dict") and not is_seedable(sampler)
            ]
        if causes:
            return (
                [f"{' and '.join(causes)}; the rest of the epoch may repeat or miss samples"] if mid_epoch else causes
            )
        is_stream = isinstance(self.inner.dataset, data.IterableDataset)
        flaw = self._flaw(saved, mid_epoch=mid_epoch and (is_stream or served != length_of(self.inner)))
        return [f"{flaw}. {CURE}"] if flaw else []

    def _flaw(self, saved: Mapping[str, Any], *, mid_epoch: bool) -> str | None:
        inner = self.inner
        if mid_epoch and hasattr(inner.dataset, "state_dict") and has_shuffle_buffer(inner.dataset):
            return "the samples in its stream's shuffle buffer are not saved, and will be missed"
        # An epoch above 0 shows that the loop calls set_epoch(), which makes the stream drop a loaded position.
        if mid_epoch and is_persistent(inner) and 0 in epochs_in(saved["position"]):
            return "its persistent workers will start every epoch at this position, unless the loop calls set_epoch()"
        if len(saved["generators"]) < len(self._generators()) and saved["layout"]:
            return "the checkpoint lacks the generators that its dataset holds"
        return trial_of(inner, mid_epoch=mid_epoch, looks_ahead=self.looks_ahead).run(inner.multiprocessing_context)

    def restore(self, saved: Mapping[str, Any]) -> None:
        # The iterator that takes up the position draws a seed and replays a shuffle, where the unbroken run drew
        # nothing. It cannot be made now: the loop may still have to call set_epoch().
        def without_drawing(make: Callable[[], Any]) -> Any:
            pending = compat.PENDING_POSITION(self.inner)
            if (ended := compat.has_stream_ended(pending)) or not self.inner.num_workers:  # A worker reads it twice.
                compat.PENDING_POSITION.set(self.inner, for_one_pass(pending, ended=ended))
            with preserved():
                iterator = make()
            self._resumed = weakref.ref(iterator), saved["position"]
            compat.correct_count(iterator, saved["position"])
            self._restore_generators(saved)
            return iterator

        self.passes.reset()
        self.inner.load_state_dict({})
        compat.PENDING_POSITION.set(self.inner, detached_copy(saved["position"]))
        self._restore_generators(saved)
        compat.around_next_iterator(self.inner, None if saved["position"] is None else without_drawing)


class Prepared(Stateful):
    """accelerate reads one batch ahead, and calls an epoch finished as it serves the last batch."""

    looks_ahead = True

    @staticmethod
    def accepts(value: object) -> bool:
        return is_accelerates(value) and Stateful.accepts(value)

    @property
    def inner(self) -> Any:
        return self.loader.base_dataloader

    def _seedable(self) -> list[Any]:
        return list(filter(is_seedable, Sampling(self.inner).samplers))

    def capture(self) -> dict[str, Any]:
        loader = self.loader
        is_active = any(active is loader for active in loader.gradient_state.dataloader_references)
        in_loop = is_active and not self.passes.is_abandoned
        return super().capture() | {
            "epoch": loader.iteration + (in_loop and loader.end_of_dataloader),
            "on_last_batch": (in_loop and loader.end_of_dataloader) or compat.has_empty_pass(self.inner),
            "seeds": [sampler.initial_seed for sampler in self._seedable()],
        }

    def _flaw(self, saved: Mapping[str, Any], *, mid_epoch: bool) -> str | None:
        if is_dispatcher(self.loader) and saved.get("on_last_batch"):
            return "it was saved on an epoch's last batch, and will go on with the next epoch within the same loop"
        if is_dispatcher(self.loader) and mid_epoch and self.loader.state.num_processes > 1:
            return "accelerate's position in batches that one rank shares out is only approximate"
        return super()._flaw(saved, mid_epoch=mid_epoch)

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self.loader.iteration = saved.get("epoch", self.loader.iteration)
        self.loader.end()
        for sampler, seed in zip(self._seedable(), saved.get("seeds", ()), strict=False):
            sampler.initial_seed = seed
        compat.set_empty_pass(self.inner, saved.get("on_last_batch", False) and not is_dispatcher(self.loader))
