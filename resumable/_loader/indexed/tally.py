"""A record of the samples that an epoch has served."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64

MAX_LENGTH = 1 << 28  # One bit a sample, so 32 MiB.
_AT_ONCE = 1 << 12  # NumPy takes as long over one batch of indices as over many.


class Tally:
    """A hash of the indices in order, to check a replay, and a bitmap of them, to go on where a replay differs."""

    def __init__(self, length: int | None, omitted: bytes | None) -> None:
        self._hash = xxh3_64()
        self._length = length or 0
        self._waiting: list[Any] = []
        self._bits: np.ndarray | None = None
        if length is not None and length <= MAX_LENGTH:
            earlier = np.frombuffer(omitted or b"", np.uint8)
            self._bits = np.zeros(max(len(earlier), (length + 7) // 8), np.uint8)
            self._bits[: len(earlier)] = earlier

    def add(self, indices: Sequence[Any]) -> None:
        self._waiting += indices
        if len(self._waiting) >= _AT_ONCE:
            self._settle()

    def _settle(self) -> None:
        indices, self._waiting = self._waiting, []
        try:
            numbers = np.frombuffer(array("q", indices), np.int64)
        except (TypeError, OverflowError):
            self._hash.update(b"".join(map(_key, indices)))
            self._bits = None
            return
        self._hash.update(numbers.tobytes())
        if self._bits is not None and len(numbers):
            ordered = np.sort(numbers)
            places, masks = ordered >> 3, (1 << (ordered & 7)).astype(np.uint8)
            in_range = ordered[0] >= 0 and ordered[-1] < self._length
            if in_range and (ordered[1:] != ordered[:-1]).all() and not (self._bits[places] & masks).any():
                np.bitwise_or.at(self._bits, places, masks)
            else:
                self._bits = None

    @property
    def digest(self) -> str:
        self._settle()
        return self._hash.hexdigest()

    @property
    def seen(self) -> bytes | None:
        """None unless the indices have been distinct positions in the dataset."""
        self._settle()
        return None if self._bits is None else self._bits.tobytes()


def _key(index: Any) -> bytes:
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, int) and -(2**63) <= index < 2**63:
        return array("q", [index]).tobytes()
    if isinstance(index, (list, tuple)):
        return b"(%b)" % b"".join(map(_key, index))
    # The repr of other objects may hold an address, which differs between processes.
    return (repr(index) if isinstance(index, (int, float, str, bytes, slice, range)) else "?").encode()


def unseen(seen: bytes) -> Callable[[Any], bool]:
    """A filter that drops each marked index once, so that an endless sampler comes back to it."""
    bits = bytearray(seen)

    def keep(index: Any) -> bool:
        place, bit = divmod(int(index), 8) if hasattr(index, "__index__") else (-1, 0)
        if 0 <= place < len(bits) and bits[place] >> bit & 1:
            bits[place] ^= 1 << bit
            return False
        return True

    return keep
