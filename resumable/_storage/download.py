"""Reading a remote file: each byte is fetched once, when it is needed or announced."""

from __future__ import annotations

import errno
import os
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from .base import Source
from .faults import reading

PAGE = 256 << 10  # The least that a request fetches.
_REQUEST_PAGES = 32


@dataclass(eq=False)
class Request:
    pages: range
    done: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Download(Source):
    """Keeps what it has fetched in a temporary file.

    A load verifies a checkpoint before it changes anything, and so reads the weights twice. The second reading must
    not depend on the network, and memory has no room for a copy.
    """

    def __init__(self, name: str, concurrency: int) -> None:
        self.name = name
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the source
        self._requests: dict[int, Request] = {}  # By page.
        self._lock = threading.Lock()
        self._ahead = ThreadPoolExecutor(concurrency, thread_name_prefix="resumable")

    @abstractmethod
    def _fetch(self, start: int, end: int) -> int:
        """Pass these bytes to `_keep`, and return how many came."""

    def _keep(self, offset: int, data: bytes) -> None:
        try:
            with self._lock:
                self._copy.seek(offset)
                self._copy.write(data)
                self._copy.flush()
        except OSError as error:
            advice = f"Free some space in {tempfile.gettempdir()}, or set TMPDIR"
            raise OSError(error.errno, f"Cannot keep the download: {error.strerror}. {advice}", self.name) from error

    def _has_kept(self, end: int) -> None:
        """Note that the bytes up to `end` came with the opening."""
        pages = range(end // PAGE + (end == self.size))
        self._requests.update(dict.fromkeys(pages, Request(pages, done=True)))

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        for request in self._plan(ranges):
            # A fault is left for the read, which tries again. So is all the work, once the interpreter is exiting.
            with suppress(RuntimeError):
                self._ahead.submit(self._complete, request)

    def _plan(self, ranges: Iterable[tuple[int, int]]) -> list[Request]:
        """New requests for the pages that have none."""
        inside = ((offset, min(count, self.size - offset)) for offset, count in ranges if 0 <= offset < self.size)
        wanted = {page for offset, count in inside if count for page in _pages(offset, count)}
        with self._lock:
            requests = [Request(run) for run in _runs(sorted(page for page in wanted if page not in self._requests))]
            self._requests.update({page: request for request in requests for page in request.pages})
        return requests

    def _complete(self, request: Request) -> None:
        start, end = request.pages.start * PAGE, min(request.pages.stop * PAGE, self.size)
        with request.lock:
            if request.done:
                return
            with reading(self.name):
                count = self._fetch(start, end)
            if count != end - start:  # The transfer's fault and not the file's, so no reason to pass over a checkpoint.
                raise OSError(errno.EIO, f"Cannot read: {count:,} of {end - start:,} bytes came. Try again", self.name)
            request.done = True

    def _planned(self) -> list[Request]:
        """In the order in which they were announced."""
        with self._lock:
            return list(dict.fromkeys(self._requests.values()))

    def _make_ready(self, request: Request) -> None:
        """Return once the request's bytes may be used."""
        self._complete(request)

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        self._plan([(offset, len(buffer))])
        request = self._requests[offset // PAGE]
        self._make_ready(request)
        buffer = buffer[: request.pages.stop * PAGE - offset]
        if hasattr(os, "preadv"):  # Needs no lock, and so does not hold up the download.
            return os.preadv(self._copy.fileno(), [buffer], offset)
        with self._lock:
            self._copy.seek(offset)
            return self._copy.readinto(buffer)

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)
        with suppress(OSError):  # A full disk has been reported.
            self._copy.close()


def _pages(offset: int, count: int) -> range:
    return range(offset // PAGE, (offset + count - 1) // PAGE + 1)


def _runs(pages: list[int]) -> Iterator[range]:
    """Sorted pages, with neighbours joined up to the size of one request."""
    run = range(0)
    for page in pages:
        if run and (page != run.stop or len(run) == _REQUEST_PAGES):
            yield run
            run = range(0)
        run = range(run.start if run else page, page + 1)
    if run:
        yield run
