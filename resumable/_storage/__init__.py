"""Where bytes live: local paths, fsspec URLs and open files, behind one interface."""

import io
import os
import re
from typing import IO, Any

from .._errors import UnsupportedError, harmless
from .._secrets import hide_in_urls
from .base import Location, Source, Write
from .local import LocalPath
from .stream import OpenFile

__all__ = ["LocalPath", "Location", "OpenFile", "PathOrFile", "Source", "Write", "locate"]

PathOrFile = str | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_MANGLED_URL = re.compile(r"(^|[/\\])[\s'\"]*(\w+::)*(?P<protocol>[a-zA-Z][\w+.-]+):(?=[/\\]|$)")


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
        _refuse_mangled_url(text)
        return LocalPath(text)
    return _locate_url(text, storage_options or {})


def _refuse_mangled_url(path: str) -> None:
    """`pathlib` and `os.path.abspath` turn `s3://bucket` into a local path with a folder called `s3:`."""
    if (match := _MANGLED_URL.search(path)) is None:
        return
    from fsspec import available_protocols

    if match["protocol"].lower() not in available_protocols():
        return
    if _URL.match(path.lstrip(" \t\r\n'\"")):
        raise ValueError("This URL begins with a space or a quotation mark, which makes it a local path. Remove that.")
    is_meant = match.start() > 0 and os.path.isdir(path[: match.end()])
    if not is_meant:
        raise ValueError(
            f"This path has a folder called {match['protocol']}:, so it was a URL until pathlib or os.path dropped a "
            f'slash. Keep URLs as strings, as in f"{match["protocol"]}://bucket/runs/{{name}}". If there is such a '
            "local folder, pass its absolute path."
        )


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
        if not missing and hide_in_urls(url) != url:  # A parser's complaint may quote any part of it.
            raise UnsupportedError(f"Cannot reach {hide_in_urls(url)} ({type(error).__name__}). {cure}.") from None
        raise UnsupportedError(f"Cannot reach {hide_in_urls(url)}: {error}. {cure}.") from harmless(error)
    while isinstance(fs, CachingFileSystem):  # A cache would go on serving a checkpoint that has been replaced.
        fs = fs.fs
    if isinstance(fs, LocalFileSystem):
        return LocalPath(path)
    if hasattr(fs, "call_s3"):
        from .s3 import S3Path

        return S3Path(fs, path, url)
    return RemotePath(fs, path, url)
