"""Writing a snapshot: now, or in the background.

Only capturing, encoding and staging happen on the calling thread of a background save. Comparing the ranks' tensors,
dividing them and writing follow on the writer's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._distributed.group import Group
from .._distributed.parts import Part, keep_local_parts, needs_group
from .._distributed.shares import divide, must_stay_one_file, write_share
from .._format.codec import tensor_keys
from .._format.native import Encoded, encode
from .._format.snapshot import SavedOptimizer, Snapshot
from .._garbage import collection_postponed
from .._kinds import Entry, Registry
from .._kinds.optimizer.entry import OptimizerEntry
from .._kinds.steps import Watch, wait_for_copies
from .._storage import Location, OpenFile
from .background import BackgroundWriter
from .staging import Staged, Stager

Background = bool | Literal["overlap"]


@dataclass(frozen=True)
class SaveOptions:
    background: Background = False
    durable: bool = True
    grads: bool | None = False
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.background, str) and self.background != "overlap":
            raise ValueError(f'background must be False, True or "overlap", not {self.background!r}.')


@dataclass
class _Prepared:
    """All that a save takes from the live objects."""

    encoded: Encoded
    parts: dict[str, Part] | None
    staged: Staged | None
    notes: dict[str, Any]
    weights_to_judge: dict[str, bool] | None
    watches: list[Watch]  # Of the optimizers whose steps wait for the late copies.


class Saver:
    """Writes one state's checkpoints."""

    def __init__(self, registry: Registry, group: Group) -> None:
        self.registry, self.group = registry, group
        self.background, self.stager = BackgroundWriter(), Stager()

    def save(
        self,
        snapshot: Callable[[], Snapshot],
        location: Location,
        options: SaveOptions,
        committed: Callable[[], object] | None,
    ) -> Future[None] | None:
        """Where a run's notes have `"finite": None`, that is filled in from what is written, before `committed`.

        If the last background save has failed, this one is written in the foreground, and then that error is raised.
        """

        def write(prepared: _Prepared, group: Group) -> None:
            if prepared.staged is not None:
                group.agree(prepared.staged.finish)
            if prepared.weights_to_judge is not None:
                _note_whether_finite(prepared, prepared.weights_to_judge, group)
            keep_one_file = group.size > 1 and group.on_first_rank(lambda: must_stay_one_file(location))
            share = divide(prepared.encoded, prepared.parts, group, keep_one_file=keep_one_file)
            write_share(share, location, group, durable=options.durable)
            if committed is not None:
                group.on_first_rank(committed)

        with self.group.uninterrupted():
            self._require_same_call(location, options)
            try:
                self.group.agree(self.wait)
            except Exception:
                prepared = self.group.agree(lambda: self._prepare(snapshot, replace(options, background=False)))
                write(prepared, self.group.for_one_task())
                raise
            prepared = self.group.agree(lambda: self._prepare(snapshot, options))
            group = self.group.for_one_task()
            if prepared.staged is None:
                write(prepared, group)
                return None
            try:
                future = self.background.submit(lambda: write(prepared, group))
                if prepared.staged.copies_late:
                    prepared.staged.fence.put_up(prepared.watches)
            except BaseException:
                self.background.wait(quietly=True)  # Without its fence, the next step would spoil the copy.
                raise
            return future

    def wait(self, *, quietly: bool = False) -> None:
        """Wait for the write in flight and raise its error, once. `quietly` leaves the error for a later call."""
        wait_for_copies()  # Other states' too, as they may share tensors with this one.
        self.background.wait(quietly=quietly)

    def _require_same_call(self, location: Location, options: SaveOptions) -> None:
        path = None if isinstance(location, OpenFile) else str(location)
        paths, modes = map(set, zip(*self.group.all_gather((path, bool(options.background))), strict=True))
        if len(paths) > 1:
            raise ValueError(
                f"With process_group all ranks save one checkpoint, but they passed {sorted(map(str, paths))}. Pass "
                "the same path on all; what differs by rank is kept for each. Nothing was written."
            )
        if len(modes) > 1:
            raise ValueError("Only some ranks asked for a background save. Pass the same on all. Nothing was written.")

    def _prepare(self, capture: Callable[[], Snapshot], options: SaveOptions) -> _Prepared:
        with collection_postponed():
            snapshot = capture()
            encoded = encode(snapshot)
            notes = snapshot.info.get("run", {})
            entries = functools.cache(self.registry.entries)
            weights = weight_keys(entries(), encoded) if notes.get("finite", True) is None else None
            late = changed_only_by_steps(entries(), snapshot, encoded) if options.background == "overlap" else {}
            parts = keep_local_parts(encoded)
            if parts is not None and self.group.process_group is None:
                raise needs_group("save(path)")
            staged = self.stager.stage(encoded.tensors, late) if options.background else None
        if staged is not None:
            encoded.tensors = dict(staged.tensors)
        optimizers = [entry for entry in entries().values() if isinstance(entry, OptimizerEntry)] if late else []
        return _Prepared(encoded, parts, staged, notes, weights, [w for entry in optimizers for w in entry.watches])


def _note_whether_finite(prepared: _Prepared, weights: dict[str, bool], group: Group) -> None:
    faults = group.all_gather(group.agree(lambda: find_faults(prepared.encoded.tensors, weights)))
    found = {"finite": not any(ruined for ruined, _ in faults), "nan_buffers": any(nan for _, nan in faults)}
    info = prepared.encoded.manifest["info"]
    notes = info[_position(info, "run")]
    for name, value in found.items():
        prepared.notes[name] = notes[_position(notes, name)] = value


def _position(encoded_dict: list[Any], key: str) -> int:
    """Where a key's value is. An encoded dict is a tag, and then keys and values in turn."""
    return 2 + 2 * encoded_dict[1::2].index(key)


def changed_only_by_steps(entries: Mapping[str, Entry], snapshot: Snapshot, encoded: Encoded) -> dict[str, Tensor]:
    """The parameters and the state of optimizers whose step can be made to wait, by key."""
    by_name = {name: tensor for entry in entries.values() for name, tensor in entry.tensors()}
    parameters: set[int] = set()
    keys: set[str] = set()
    written_otherwise = {id(weight) for entry in entries.values() for weight in _renormalised_in_forward(entry.value)}
    for name, saved in snapshot.entries.items():
        if not isinstance(saved, SavedOptimizer) or not isinstance(entry := entries[name], OptimizerEntry):
            continue
        own = {id(by_name[parameter]) for parameter in saved.parameters}
        if entry.watches and all(watch.steps_wait for watch in entry.watches):
            parameters |= own
            node = encoded.manifest["entries"][name]
            keys.update(tensor_keys(node["state"]), tensor_keys(node["inner"]))
        else:
            written_otherwise |= own
    parameters -= written_otherwise
    trained = set(map(id, by_name.values()))
    return {
        key: tensor
        for key, tensor in encoded.tensors.items()
        if isinstance(tensor, Tensor) and not tensor.is_inference() and not tensor.is_conj() and not tensor.is_neg()
        if (id(tensor) in parameters if id(tensor) in trained else key in keys)
    }


def _renormalised_in_forward(value: object) -> Iterator[Tensor]:
    for module in value.modules() if isinstance(value, nn.Module) else ():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
            yield from module.parameters()


def weight_keys(entries: Mapping[str, Entry], encoded: Encoded) -> dict[str, bool]:
    """The keys of parameters and buffers, each with whether the model is ruined unless it is finite."""
    by_name = {name: tensor for entry in entries.values() for name, tensor in entry.tensors()}
    statistics = (buffer for entry in entries.values() for buffer in _running_statistics(entry.value))
    vital, found = set(map(id, [*by_name.values(), *statistics])), dict[str, bool]()
    for name, node in encoded.manifest["entries"].items():
        if name in by_name:  # A loose parameter.
            found |= dict.fromkeys(tensor_keys(node["value"]), True)
        elif node["kind"] == "module":
            keys = (key for key in tensor_keys(node["weights"]) if "_extra_state" not in key)
            found |= {key: id(encoded.tensors[key]) in vital for key in keys}
    return found


def _running_statistics(value: object) -> Iterator[Tensor]:
    for module in value.modules() if isinstance(value, nn.Module) else ():
        if vars(module).get("track_running_stats"):  # torch's norm layers, which evaluate with these buffers.
            yield from (buffer for name, buffer in module.named_buffers() if name in ("running_mean", "running_var"))


def find_faults(tensors: Mapping[str, Any], weights: Mapping[str, bool]) -> tuple[bool, bool]:
    """Whether a vital tensor is not finite, and whether another holds a NaN. Masks and bounds may be infinite."""
    faults: dict[tuple[bool, torch.device], list[Tensor]] = {}
    for key, is_vital in weights.items():
        tensor = tensors[key]
        if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
            bounds = _bounds(tensor.detach())
            fault = ~bounds.isfinite() if is_vital else bounds.isnan()
            faults.setdefault((is_vital, bounds.device), []).append(fault.any())
    found = {is_vital for (is_vital, _), some in faults.items() if torch.stack(some).any()}  # One wait for each.
    return True in found, False in found


def _bounds(values: Tensor) -> Tensor:
    """The least and the greatest value, either of which is NaN if any is. Unlike `isfinite` this needs no memory."""
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return torch.stack(torch.aminmax(values.float() if values.dtype.itemsize == 1 else values))
