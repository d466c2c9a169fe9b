"""`torch.save`, through this package's atomic writes.

Its CRCs leave out the archive's own tables. So the file ends with a zip comment that holds a hash of all before it.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from xxhash import xxh3_64

from .._progress import progress
from .._storage import Location, Source
from .damage import damaged
from .tensors import CHUNK
from .tree import leaves

_MARK = b"resumable xxh3 "
_COMMENT = len(_MARK) + 16
_LENGTH = 2  # The bytes in which an archive's end gives the length of its comment.


def write(target: Location, data: Any) -> None:
    dense = (leaf for _, leaf in leaves(data) if type(leaf) is torch.Tensor and leaf.layout == torch.strided)
    total = sum({tensor.data_ptr(): tensor.nbytes for tensor in dense}.values())
    with target.create(size=total, durable=True) as append, progress("writing", total) as advance:
        faults: list[BaseException] = []
        digest, last = xxh3_64(), bytearray()  # The last bytes are held back, since they may be that length.

        def put(data: Any) -> None:
            append(data)
            digest.update(data)

        def counted(piece: Any) -> int:
            # torch's writer turns an exception into a RuntimeError without its cause, so it is kept for later.
            try:
                if not faults:
                    data = memoryview(piece).cast("B")
                    if len(data) > _LENGTH:
                        put(bytes(last))
                        put(data[:-_LENGTH])
                        last.clear()
                    last.extend(data[-_LENGTH:])
                    advance(len(piece))
            except BaseException as fault:
                faults.append(fault)
            return len(piece)

        file: Any = SimpleNamespace(write=counted, flush=lambda: None)
        torch.save(data, file)
        if faults:
            raise faults[0]
        put(bytes(last[:-_LENGTH]) + _COMMENT.to_bytes(_LENGTH, "little"))
        append(_MARK + digest.hexdigest().encode())


def verify(source: Source) -> bool:
    """False if `write` did not write this file. Raises `CorruptError` if it has changed since."""
    end = max(0, source.size - _COMMENT)
    comment = source.read(end, source.size - end)
    if not comment.startswith(_MARK):
        return False
    source.expect([(0, end)])
    digest = xxh3_64()
    for offset in range(0, end, CHUNK):
        digest.update(source.read(offset, min(CHUNK, end - offset)))
    if comment != _MARK + digest.hexdigest().encode():
        raise damaged(source.name, "its checksum does not match")
    return True
