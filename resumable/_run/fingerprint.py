"""A small stand-in for each entry, from which two runs can be compared.

A hash alone would differ after any rounding. So what rounding cannot change is hashed, and of floating-point values a
sample is kept, always from the same places.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from xxhash import xxh3_64

from .._compat.modules import is_module
from .._engine import Engine
from .._format.codec import MAX_DEPTH, as_record
from .._format.snapshot import (
    Node,
    Saved,
    SavedChanges,
    SavedConfig,
    SavedHistory,
    SavedInstance,
    SavedModule,
    SavedOptimizer,
    SavedScheduler,
)
from .._format.tensors import dtype_name, local_part
from .._format.tree import children, is_flat
from .._graph import Claims, Ignored, describe, is_clock
from .._loader import ResumableLoader
from .._plan.names import prefixes

Samples = np.ndarray[Any, np.dtype[np.float32]]

# The roles of samples. Those of an optimizer's state are its keys, such as "state/exp_avg".
NUMBERS, RATES, WEIGHTS, TENSORS, GRADS, SUMS = "numbers", "rates", "weights", "tensors", "grads", "sums"
STATE = "state/"
PYTHON_FLOAT = "float"  # In place of a dtype.

_LOADERS = (ResumableLoader, DataLoader)
_NOT_COMPARED = (SavedConfig, SavedChanges, SavedInstance)
_DURATION = re.compile(r"(?:^|[_.])(?:time|secs?|seconds|elapsed|duration|eta|throughput|fps|sps)(?:$|[_.])|_per_sec")
_MOST_CHANGES = 200
_SAMPLES = 1024  # For each role in an entry, shared among its tensors by their size.
_LEAST = 4  # For each tensor.
_HASHED = 8192  # How many items of one list or integer tensor are hashed. A generator's state has fewer.


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    samples: dict[tuple[str, str], Samples]  # By role and by the dtype that they were taken from.
    # False for logs, which may hold timings, and for loaders, whose batches show in the weights.
    decisive: bool = True
    on_cpu: bool = True


def take_fingerprints(engine: Engine) -> dict[str, Fingerprint]:
    """By entry. Changes nothing and draws no random number."""
    saved, live = engine.capture(grads=None, trims_base=False, warns=False).entries, engine.live().entries
    compared = {name: entry for name, entry in saved.items() if not isinstance(entry, _NOT_COMPARED)}
    with torch.no_grad():
        found = {name: _fingerprint(name, entry, live[name].value) for name, entry in compared.items()}
    return found | _of_changes(engine, saved)


def _of_changes(engine: Engine, saved: Mapping[str, Saved]) -> dict[str, Fingerprint]:
    """Of what the walk has found changed, by name. Its floats show in the weights, if they matter."""
    tracker, entries = engine.registry.tracker, engine.registry.entries()
    names = [name for name in tracker.changes(entries, saved, engine.ignore).names if not name.startswith("<")]
    names, roots = names[:_MOST_CHANGES], tracker.roots(entries)
    digests = digests_by_name(roots, names, tracker.claims_of(entries, saved), with_floats=False)
    is_in_an_entry = Ignored(entries.keys() & roots.keys())  # A variable may count what a log has printed.
    return {name: Fingerprint(digest, {}, is_in_an_entry(name)) for name, digest in digests.items()}


def digests_by_name(
    roots: Mapping[str, Any], names: Sequence[str], claims: Claims, *, with_floats: bool
) -> dict[str, str]:
    """Of all that each name leads to, but for readings of the time."""
    hashes = {name: xxh3_64() for name in names}
    for name, part in describe(roots, claims=claims, only=Ignored(names)).items() if names else ():
        owner = next((prefix for prefix in (*prefixes(name), name.partition("/")[0]) if prefix in hashes), None)
        may_be_rounded = isinstance(part.value, (float, np.floating)) or part.is_array
        if owner is not None and not is_time(name, part.value) and (with_floats or not may_be_rounded):
            hashes[owner].update(f"{name} {part.digest}".encode(errors="backslashreplace"))
    return {name: some.hexdigest() for name, some in hashes.items()}


def is_time(name: object, value: object) -> bool:
    """A reading of a clock, or a duration by its name."""
    text = name.rpartition("/")[2] if isinstance(name, str) else ""
    return is_clock(text, value) or (isinstance(value, float) and _DURATION.search(text) is not None)


def _fingerprint(name: str, saved: Saved, value: object) -> Fingerprint:
    taker = _Taker()
    if isinstance(saved, SavedModule) and is_module(value):
        taker.add({**saved.weights, **saved.buffers})
        for _, grad in sorted(saved.grads.items()):
            taker.sample(grad, GRADS)
        for module in value.modules():  # A step changes few of a table's rows, which a sample would miss.
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.weight.requires_grad:
                taker.sample_sums(module.weight)
    elif isinstance(saved, SavedOptimizer):
        _add_optimizer(taker, vars(saved))
    elif isinstance(saved, SavedScheduler):
        _add_scheduler(taker, saved.current)
    elif isinstance(saved, SavedHistory):
        taker.add(len(saved.records))  # Its values follow from the other entries, or are timings.
    elif isinstance(value, _LOADERS):
        taker.add(_served(saved.content))
    elif not is_time(name, saved.content):
        taker.add(saved.content)
    return taker.finish(decisive=not isinstance(saved, SavedHistory) and not isinstance(value, _LOADERS))


def _served(state: Any) -> list[Any]:
    """Which batches a loader has served. The rest of its state depends on its workers, and on how it got there."""
    position = state.get("position") if isinstance(state, Mapping) else None
    return [position.get(key) for key in ("epoch", "batches", "digest")] if isinstance(position, Mapping) else []


def _add_optimizer(taker: _Taker, fields: dict[str, Any]) -> None:
    for _, state in sorted(fields["state"].items()):
        for key, item in sorted(children(state) or [("", state)], key=lambda pair: str(pair[0])):
            taker.add(item, f"{STATE}{key}")
    taker.add(fields["shared"], STATE)
    for group in sorted(fields["groups"], key=lambda group: sorted(group["params"])):
        for key, item in sorted(group["settings"].items(), key=lambda pair: str(pair[0])):
            taker.add(item, RATES if key == "lr" else None)
    for _, inner in sorted(fields["inner"].items()):
        _add_optimizer(taker, inner)


def _add_scheduler(taker: _Taker, node: Node) -> None:
    """Lists are left out. They follow the order of the groups, which may change, and show in the optimizer's rates."""
    taker.add({key: value for key, value in node["state"].items() if not isinstance(value, list)})
    for nested in node["children"].values():
        for child in nested:
            _add_scheduler(taker, child)


class _Taker:
    def __init__(self) -> None:
        self._hash = xxh3_64()
        self._tensors: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        self._floats: dict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, value: Any, role: str | None = None, depth: int = 0) -> None:
        """Take in nested data. Without a `role`, each value's is told from what it is."""
        if isinstance(value, (np.ndarray, np.generic)):
            is_float_array = value.dtype.kind == "f" and value.ndim > 0
            spread = _spread(np.ravel(value), _HASHED)
            value = torch.from_numpy(spread.astype(np.float32)) if is_float_array else spread.tolist()
        if isinstance(value, Tensor):
            self._add_tensor(value, role)
        elif isinstance(value, float):
            self._floats[role or NUMBERS, PYTHON_FLOAT].append(value)
            self._note("float")
        elif depth < MAX_DEPTH and (items := _items(value)) is not None:
            for key, item in items:
                self._note(key)
                self.add(None if is_time(key, item) else item, role, depth + 1)
        else:
            self._note(value)

    def _note(self, value: object) -> None:
        # The repr of any other object may hold its address.
        self._hash.update((f"{value!r}," if is_flat([value]) else type(value).__name__).encode())

    def _add_tensor(self, tensor: Tensor, role: str | None) -> None:
        self._note(f"{tensor.dtype}{list(tensor.shape)}")
        if tensor.is_floating_point() or tensor.is_complex():
            unnamed = WEIGHTS if isinstance(tensor, nn.Parameter) else NUMBERS if tensor.numel() == 1 else TENSORS
            self.sample(tensor, role or unnamed)
        elif role is None and (values := _values(tensor)) is not None:  # An optimizer's integers may be rounded floats.
            self._note(str(_spread(values.reshape(-1), _HASHED).tolist()))

    def sample(self, tensor: object, role: str) -> None:
        if (values := _values(tensor)) is not None:
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            self._tensors[role, dtype_name(values.dtype)].append(values)

    def sample_sums(self, table: Tensor) -> None:
        if (values := _values(table)) is not None:
            self._tensors[SUMS, dtype_name(values.dtype)].append(values.sum(0))

    def finish(self, *, decisive: bool) -> Fingerprint:
        with np.errstate(over="ignore"):
            samples = {key: np.array(_spread(values, _SAMPLES), np.float32) for key, values in self._floats.items()}
        samples |= {key: _sampled(tensors) for key, tensors in self._tensors.items()}
        on_cpu = all(tensor.is_cpu for tensors in self._tensors.values() for tensor in tensors)
        return Fingerprint(self._hash.hexdigest(), samples, decisive, on_cpu)


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and items, in an order that a resume does not change. None for anything else."""
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=repr)
    container = as_record(value) or value
    if (found := children(container)) is None:
        return None
    items = sorted(found, key=lambda pair: str(pair[0])) if isinstance(container, dict) else list(found)
    return items if len(items) <= _HASHED else [*_spread(items, _SAMPLES), items[-1]]


def _values(tensor: object) -> Tensor | None:
    """This rank's part, unless it has no plain values to read."""
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
        return None
    local = local_part(tensor)[0]
    is_wrapper = type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_special = local.layout != torch.strided or local.is_quantized or local.is_nested or local.is_meta
    return None if is_wrapper or is_special or not local.numel() else local.as_subclass(Tensor)


def _spread(values: Any, count: int) -> Any:
    """At most `count` items from all over a sequence."""
    stride = max(1, (len(values) - 1) // count)  # Not a whole number of rows, or all would come from one column.
    return values[::stride][:count]


def _sampled(tensors: list[Tensor]) -> Samples:
    total = sum(tensor.numel() for tensor in tensors)
    parts = [_spread(t.reshape(-1), max(_LEAST, math.ceil(_SAMPLES * t.numel() / total))).float() for t in tensors]
    return torch.cat([part.to(parts[0].device) for part in parts]).cpu().numpy()  # One wait for the device.
