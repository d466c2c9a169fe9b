"""`resumable.average`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._errors import MismatchError, UnsupportedError, warn
from ..._format.lazy import ComputedTensor, LazyTensor, fill
from ..._format.tensors import dtype_name
from ..._opening import open_snapshot
from ..._report import abridge, printable
from ..._storage import Location, PathOrFile, locate
from .choosing import UsageError, Weights, require_apart, weights_of
from .plain import is_packed, write_weights

_PIECE = 1 << 20  # So many values are widened at a time.


def average(
    sources: Iterable[PathOrFile],
    destination: PathOrFile,
    *,
    entry: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write the mean of several checkpoints' weights, as `export` writes one's.

    Each tensor is summed in float64, one at a time, and rounded to its own dtype. Complex tensors are averaged too.
    Integers, booleans and a module's extra state come from the last source.

    Args:
        sources: Checkpoints of one model, each anything that `read` takes, such as the records of `checkpoints`.
        destination: As for `export`.
        entry: As for `export`.
        storage_options: Passed to fsspec for URLs.

    Raises:
        MismatchError: The sources differ in their names, shapes or dtypes, there are none, or one is the destination.
    """
    if isinstance(sources, (str, bytes, os.PathLike)) or hasattr(sources, "read"):
        raise UsageError(
            "sources is a list of checkpoints. For all those of a run, pass resumable.checkpoints(folder)."
        )
    locations = [locate(source, storage_options) for source in sources]
    write_average(locations, locate(destination, storage_options), entry)


def write_average(sources: Sequence[Location], target: Location, entry: str | None) -> Weights:
    """Returns the last source's weights, whose names are those written."""
    if not sources:
        raise UsageError("There is nothing to average: the list of sources is empty. Pass at least one checkpoint.")
    with ExitStack() as stack:
        models = []
        for source in sources:
            snapshot = stack.enter_context(open_snapshot(source))
            require_apart(source, snapshot, target)
            models.append(weights_of(snapshot, entry))
            _require_one_model(models[0], models[-1])
            snapshot.verify()  # At once, since a trainer may be about to prune it.
        for warning in dict.fromkeys(warning for model in models for warning in model.warnings):
            warn(printable(f"Averaging into {target}: {warning}."))
        last, means = models[-1], {}
        columns = {key: [model.values[key] for model in models] for key in last.values}
        tied: dict[tuple[int, ...], Any] = {}
        for key, values in columns.items():
            means[key] = tied.setdefault(tuple(map(id, values)), _lazy_mean(key, values))
        write_weights(target, last.state_dict(means))
    return last


def _form(value: Any) -> str:
    return f"{dtype_name(value.dtype)} {list(value.shape)}" if isinstance(value, (Tensor, LazyTensor)) else "no tensor"


def _require_one_model(a: Weights, b: Weights) -> None:
    faults = [
        f"only {one.source} has {abridge(names)}"
        for one, other in ((a, b), (b, a))
        if (names := [key for key in one.values if key not in other.values])
    ]
    if unlike := [key for key in a.values if key in b.values and _form(a.values[key]) != _form(b.values[key])]:
        first, *others = unlike
        faults.append(f"{first} is {_form(a.values[first])} in one and {_form(b.values[first])} in the other")
        faults += [f"{abridge(others)} differ too"] if others else []
    if bases := [key for key in {**a.base, **b.base} if a.base.get(key) != b.base.get(key)]:
        faults.append(f"their frozen bases differ in {abridge(bases)}")
    if faults:
        raise MismatchError(
            printable(
                f"{a.source} and {b.source} cannot be averaged: {'; '.join(faults)}. Pass checkpoints of one model in "
                "one dtype, or choose an entry that they share. Nothing was written."
            )
        )


def _lazy_mean(key: str, values: Sequence[Any]) -> Any:
    last = values[-1]
    if not isinstance(last, (Tensor, LazyTensor)) or not (last.dtype.is_floating_point or last.dtype.is_complex):
        return last
    if is_packed(last.dtype) or not all(isinstance(value, LazyTensor) for value in values):
        raise UnsupportedError(
            printable(f"{key} is sparse or packed, and cannot be averaged. Save it as a dense tensor.")
        )
    return ComputedTensor(last.shape, last.dtype, partial(_mean, key, values))


def _mean(key: str, tensors: Sequence[LazyTensor]) -> Tensor:
    first, *others = tensors
    wide = torch.complex128 if first.dtype.is_complex else torch.float64
    total = torch.empty(first.shape, dtype=wide, device="cpu")
    fill([(first, total)])
    addend, pieces = torch.empty_like(total, dtype=first.dtype), total.view(-1).split(_PIECE)
    for other in others:
        fill([(other, addend)])
        for piece, values in zip(pieces, addend.view(-1).split(_PIECE), strict=True):
            piece.add_(values.to(wide))
    if any(piece.isnan().any() for piece in pieces):
        warn(printable(f"The mean of {key} holds NaN. Leave out the checkpoints whose weights are not finite."))
    return total.div_(len(tensors))
