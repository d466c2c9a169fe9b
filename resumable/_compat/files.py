"""Private names through which torch, pathlib and Python's compressors write files."""

from __future__ import annotations

import os
import pathlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import Private

TORCH_WRITER = Private("torch", "_open_zipfile_writer")  # `torch.save` hands it the path, which it opens in C++.
_PATH_ACCESSOR = Private("pathlib", "_normal_accessor")
_OF_THE_ACCESSOR = "open unlink rmdir rename replace mkdir link symlink stat listdir scandir"
# By suffix: a compressor's module and class, and the attribute that tells whether it closes its file.
_COMPRESSORS = {
    ".gz": ("gzip", "GzipFile", Private("gzip", "myfileobj")),
    ".bz2": ("bz2", "BZ2File", Private("bz2", "_closefp")),
    ".xz": ("lzma", "LZMAFile", Private("lzma", "_closefp")),
}


def path_accessor() -> dict[str, Any]:
    """Python 3.10's pathlib keeps the functions of `os` in a class. Gives a dict in which they can be replaced."""
    if sys.version_info < (3, 11):
        accessor = _PATH_ACCESSOR(pathlib)
        for name in _OF_THE_ACCESSOR.split():
            vars(accessor).setdefault(name, getattr(accessor, name))
        return vars(accessor)
    return {}


def keep_open_picklable() -> None:
    """`open` is pickled by its name in `io`, where a stand-in may be. Since Python 3.12 it goes by `_io` anyway."""
    sys.modules["_io"].open.__module__ = "_io"


def compressor_for(path: str) -> type | None:
    module, name, _ = _COMPRESSORS.get(os.path.splitext(path)[1], ("", "", None))
    return getattr(sys.modules.get(module), name, None)


def is_a_compressors_buffer(value: object) -> bool:
    """Since Python 3.12 a `GzipFile` has one, which refers back to it."""
    return (type(value).__module__, type(value).__name__) == ("gzip", "_WriteBufferStream")


@contextmanager
def between_streams(compressor: Any, file: Any) -> Iterator[None]:
    """End a compressor's stream, and afterwards begin the next one in the same file, at the default level."""
    module, _, ownership = next(it for it in _COMPRESSORS.values() if it[0] == type(compressor).__module__)
    owns = ownership(compressor)
    ownership.set(compressor, None)
    try:
        compressor.close()
        file.flush()
        yield
    finally:
        compressor.__init__(**{"fileobj" if module == "gzip" else "filename": file}, mode="wb")
        ownership.set(compressor, owns)
