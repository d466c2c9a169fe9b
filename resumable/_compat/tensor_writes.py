"""Noticing a write to a tensor, and keeping values safe from one."""

from __future__ import annotations

from torch import Tensor

from . import Private

VERSION = Private("torch", "_version")
LAZY_CLONE = Private("torch", "_lazy_clone")


def write_count(tensor: Tensor) -> int:
    """It grows with each in-place operation, except through `.data` and some fused kernels."""
    return VERSION(tensor)


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A clone that shares memory until either is written by any route, or None if torch does not own that memory.

    The one that is written first moves to new memory. Asking for a `data_ptr()` counts as a write.
    """
    if not tensor.untyped_storage().resizable() or tensor.is_pinned():  # NumPy or a device knows its address.
        return None
    clone = LAZY_CLONE(tensor)
    try:
        return clone()
    except RuntimeError:  # As for shared memory.
        return None
