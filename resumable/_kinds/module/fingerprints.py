"""Short stand-ins for tensors that are not stored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._format.subclasses import inner_tensors, is_wrapper, plain_tensor
from ..._format.tensorfile import digests
from ..._format.tensors import is_sharded, local_part


def fingerprints(values: Mapping[str, object]) -> dict[str, str]:
    """Equal for tensors of the same dtype, shape and bits, on any device. What has no dense values gets none.

    A sharded tensor's is that of this rank's part.
    """
    parts = {name: list(_dense_parts(value)) for name, value in values.items() if isinstance(value, Tensor)}
    found = digests({str(id(part)): part for some in parts.values() for part in some})
    return {name: "".join(found[str(id(part))].hex() for part in some) for name, some in parts.items() if some}


def _dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    if is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        return
    if is_sharded(tensor):
        yield from _dense_parts(local_part(tensor)[0])
    elif is_wrapper(tensor):
        for inner in inner_tensors(tensor).values():
            yield from _dense_parts(inner)
    else:
        yield plain_tensor(tensor)
