"""The members of a zip file, each under its CRC."""

from __future__ import annotations

import struct
import threading
import zipfile
import zlib
from contextlib import ExitStack, closing
from functools import partial

from ..._errors import UnsupportedError
from ..._format.damage import damaged, parsing
from ..._storage import Source
from .sources import Cursor, Spool, Window, growth_limit, too_compressed
from .views import Blob


class Archive:
    """Only the directory is read on opening, so the size of the members does not matter."""

    def __init__(self, source: Source, resources: ExitStack) -> None:
        self._source, self._resources, self._lock = source, resources, threading.Lock()
        self._found: dict[str, Source] = {}
        self._spool: Spool | None = None
        try:
            with parsing(source.name):
                self._zip = zipfile.ZipFile(Cursor(source))
        except zipfile.BadZipFile:
            raise damaged(source.name, "it is cut short, or its zip directory is unreadable") from None
        infos = [info for info in self._zip.infolist() if not info.filename.endswith("/")]
        if sum(info.compress_size for info in infos) > source.size:
            raise damaged(source.name, "its members claim more bytes than it has")
        if sum(info.file_size for info in infos) > growth_limit(source):
            raise too_compressed(source)
        # torch can be told to compute no CRCs, and then writes zeros.
        self.has_crcs = any(info.CRC for info in infos)
        self.members = {
            info.filename: Blob(
                info.filename, info.file_size, partial(self._find, info), info.CRC if self.has_crcs else None
            )
            for info in infos
        }
        if len(self.members) != len(infos):
            raise damaged(source.name, "two of its members have one name")
        for info in infos:
            if info.compress_type == zipfile.ZIP_STORED and info.file_size != info.compress_size:
                raise damaged(source.name, f"{info.filename} has two sizes")

    def _find(self, info: zipfile.ZipInfo) -> Source:
        with self._lock:
            if info.filename not in self._found:
                stored = info.compress_type == zipfile.ZIP_STORED
                self._found[info.filename] = self._window(info) if stored else self._inflate(info)
            return self._found[info.filename]

    def _window(self, info: zipfile.ZipInfo) -> Source:
        signature, name_size, extra_size = struct.unpack("<4s22xHH", self._source.read(info.header_offset, 30))
        if signature != b"PK\x03\x04":
            raise damaged(self._source.name, f"{info.filename} is not where the directory says")
        start = info.header_offset + 30 + name_size + extra_size
        return Window(self._source, start, info.file_size, self._source.name)

    def _inflate(self, info: zipfile.ZipInfo) -> Source:
        if info.compress_type != zipfile.ZIP_DEFLATED or info.flag_bits & 1:
            raise UnsupportedError(
                f"{self._source.name} is encrypted, or compressed in a way that torch does not read either. "
                "Pack its members again as a plain zip."
            )
        self._source.expect([(info.header_offset, info.compress_size)])
        # All members share one temporary file, as there may be more of them than a process may open.
        self._spool = self._spool or self._resources.enter_context(closing(Spool(self._source)))
        with parsing(self._source.name, zipfile.BadZipFile, zlib.error), self._zip.open(info) as stream:
            start = self._spool.size
            self._spool.append(stream)
        return Window(self._spool, start, info.file_size, self._source.name)
