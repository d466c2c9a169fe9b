"""Where bytes live: local paths, fsspec URLs and open files, behind one interface."""

import io
import os
import re
from typing import IO, Any

from .base import Location, Source, Write
from .local import LocalPath
from .stream import OpenFile

__all__ = ["LocalPath", "Location", "OpenFile", "PathOrFile", "Source", "Write", "locate"]

PathOrFile = str | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")


def locate(path: PathOrFile | Location, storage_options: dict[str, Any] | None = None) -> Location:
    """The location that a user's `path` argument stands for."""
    if isinstance(path, Location):
        return path
    if isinstance(path, io.TextIOBase):
        raise TypeError("A checkpoint is binary, but this file is open in text mode. Open it with 'rb' or 'wb'.")
    if hasattr(path, "read") or hasattr(path, "write"):
        return OpenFile(path)
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"Expected a path, a URL or a binary file object, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("The checkpoint's path is empty.")
    if not _URL.match(text):
        return LocalPath(text)
    from .remote import locate_url

    return locate_url(text, storage_options or {})
