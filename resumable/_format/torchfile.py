"""`torch.save`, through this package's atomic writes."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from .._progress import progress
from .._storage import Location
from .tree import leaves


def write(target: Location, data: Any) -> None:
    dense = (leaf for _, leaf in leaves(data) if type(leaf) is torch.Tensor and leaf.layout == torch.strided)
    total = sum({tensor.data_ptr(): tensor.nbytes for tensor in dense}.values())
    with target.create(size=total, durable=True) as append, progress("writing", total) as advance:
        faults: list[BaseException] = []

        def counted(piece: Any) -> int:
            # torch's writer turns an exception into a RuntimeError without its cause, so it is kept for later.
            try:
                if not faults:
                    append(memoryview(piece).cast("B"))
                    advance(len(piece))
            except BaseException as fault:
                faults.append(fault)
            return len(piece)

        file: Any = SimpleNamespace(write=counted, flush=lambda: None)
        torch.save(data, file)
        if faults:
            raise faults[0]
