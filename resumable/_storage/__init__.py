"""Where bytes live: local paths, fsspec URLs and open files, behind one interface."""

import io
import os
import re
from typing import IO, Any

from .._errors import UnsupportedError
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
    return _locate_url(text, storage_options or {})


def _locate_url(url: str, options: dict[str, Any]) -> Location:
    from fsspec.core import url_to_fs
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.local import LocalFileSystem

    from .remote import RemotePath

    try:
        fs, path = url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        missing = isinstance(error, ImportError) or "Protocol not known" in str(error)
        cure = "Check the protocol, and install its fsspec package" if missing else "Check the URL and storage_options"
        raise UnsupportedError(f"Cannot reach {url}: {error}. {cure}.") from error
    while isinstance(fs, CachingFileSystem):  # A cache would go on serving a checkpoint that has been replaced.
        fs = fs.fs
    if isinstance(fs, LocalFileSystem):
        return LocalPath(path)
    if hasattr(fs, "call_s3"):
        from .s3 import S3Path

        return S3Path(fs, path, url)
    return RemotePath(fs, path, url)
