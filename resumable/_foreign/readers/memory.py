"""A dict in memory, read as the file that `torch.save` would make of it, but without copying its tensors."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import UnsupportedError
from ..._format.damage import parsing
from ..._format.lazy import ComputedTensor
from ..._format.snapshot import Snapshot
from ..._format.tensors import is_sharded
from ..._storage.stream import StreamSource
from ..found import Found
from . import pickles
from .torch_file import build

_NAME = "the state dict"


class _Pickler(pickle.Pickler):
    """Leaves out dense tensors, classes and functions, and lists what the inert unpickler is to put in their place."""

    def __init__(self, file: io.BytesIO, is_live: Callable[[Tensor], bool]) -> None:
        super().__init__(file, protocol=4)
        self.stand_ins: list[ComputedTensor | pickles.Global] = []
        self._is_live = is_live
        self._tensors: dict[object, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, (type, FunctionType)):  # Lambdas and local classes too, which pickle would refuse.
            return self._add(pickles.Global(f"{value.__module__}.{value.__qualname__}"))
        if is_sharded(value):
            return self._add(ComputedTensor(value.shape, value.dtype, value.detach().full_tensor))
        if not _is_dense(value):
            return None
        # `state_dict()` gives a tied weight as two objects over the same memory.
        view = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj())
        if view not in self._tensors:
            self._tensors[view] = self._add(ComputedTensor.of(value.clone() if self._is_live(value) else value))
        return self._tensors[view]

    def _add(self, stand_in: ComputedTensor | pickles.Global) -> int:
        self.stand_ins.append(stand_in)
        return len(self.stand_ins) - 1


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return is_plain and not (value.is_quantized or value.is_meta or value.is_nested)


def open_dict(data: Mapping[Any, Any], is_live: Callable[[Tensor], bool]) -> Snapshot:
    """A tensor that `is_live` is copied, since the load could overwrite it before reading it."""
    file = io.BytesIO()
    pickler = _Pickler(file, is_live)
    try:
        pickler.dump(data if isinstance(data, dict) else dict(data))
    except (pickle.PicklingError, TypeError, RecursionError) as error:
        raise UnsupportedError(
            f"The dict holds a value that torch.save would refuse too ({error}). Pass it without that value."
        ) from error
    file.seek(0)
    source = StreamSource(file, _NAME, owned=True)
    with parsing(_NAME):
        nodes = pickles.load(io.BytesIO(file.getvalue()), source, pickler.stand_ins.__getitem__)
        return Found(build(nodes, source, source.size), "dict").snapshot(_NAME)
