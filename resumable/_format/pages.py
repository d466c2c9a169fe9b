"""Reading into new memory. On Linux, its page faults cost more than the reading and the hashing together."""

import ctypes
import mmap
import sys

from torch import Tensor

_MADV_POPULATE_WRITE = 23
_WORTHWHILE = 256 << 10
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def fault_in(tensor: Tensor, start: int, size: int) -> None:
    """Get the pages of some bytes of a raw tensor in one call, rather than in one fault each.

    No byte changes, so a kernel that refuses only makes the read slower. Huge pages are not asked for: they gain
    little more at best, and cost several times as much in a virtual machine that has given its free memory back.
    """
    if _LIBC is not None and size >= _WORTHWHILE:
        address = tensor.data_ptr() + start
        before = address % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(before + size), _MADV_POPULATE_WRITE)
