"""S3 and the stores that speak its protocol. s3fs makes the requests; its file objects make only one at a time."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from fsspec.asyn import sync
from s3fs.core import S3_RETRYABLE_ERRORS

from .._compat.storage import call_s3
from .base import Source, Write
from .download import PAGE, Download
from .faults import EITHER, deleting, replaced_while_read, saving
from .remote import RemotePath

_LEAST_PART = 5 << 20  # S3 allows no less.
_MAX_PARTS = 9_000  # S3 allows 10,000.
_OPENING = PAGE  # Enough for most headers.
_PIECE = 1 << 20
_DOWNLOADS_AT_ONCE = 10  # As many as botocore has connections. Older releases of s3fs default to one.
_UPLOADS_AT_ONCE = 5  # Each holds a part, and the HTTPS client a copy and buffers. Together they stay under 64 MB.


class S3Path(RemotePath):
    def _open(self) -> Source:
        return _S3Download(_Object(self.fs, self.path), str(self))

    @contextmanager
    def _create(self, size: int) -> Iterator[Write]:
        upload = _Upload(_Object(self.fs, self.path))
        part, part_size = _Part(), _part_size(size)

        def write(data: bytes | memoryview) -> None:
            nonlocal part
            view = memoryview(data)
            while len(part) + len(view) > part_size:
                room = part_size - len(part)
                part += view[:room]
                with saving(self):
                    sync(self.fs.loop, upload.add, part)
                part, view = _Part(), view[room:]
            part += view

        try:
            yield write
            with saving(self):
                commit = sync(self.fs.loop, upload.prepare, part)
            with saving(self, EITHER):
                sync(self.fs.loop, commit)
        except BaseException:
            with suppress(OSError), deleting(self):  # The first fault is the one to report.
                sync(self.fs.loop, upload.abort)
            raise

    def _remove_empty_folder(self, path: str) -> None:
        """Some servers have real folders, and go on listing an empty one."""
        bucket, key, _ = self.fs.split_path(path)
        self.fs.call_s3("delete_object", Bucket=bucket, Key=f"{key}/", **self.fs.req_kw)

    def discard_unfinished(self, abandoned: Callable[[str], bool]) -> None:
        """No listing shows the parts that a killed writer sent, but they are billed."""
        bucket, key, _ = self.fs.split_path(self.path)
        prefix, payer = f"{key}/" if key else "", self.fs.req_kw
        markers: dict[str, str] = {}
        with suppress(OSError), deleting(self):  # This takes permissions that saving does not.
            while True:
                page = self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **markers, **payer)
                for upload in page.get("Uploads", ()):
                    if abandoned(upload["Key"].removeprefix(prefix).partition("/")[0]):
                        names = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                        self.fs.call_s3("abort_multipart_upload", **names, **payer)
                if not page.get("IsTruncated"):
                    return
                markers = {
                    name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{name}")
                }


def _part_size(file_size: int) -> int:
    """Of all parts but the last. Cloudflare R2 demands that they are equal."""
    return max(_LEAST_PART, math.ceil(file_size / _MAX_PARTS))


class _Part(bytearray):
    """Not a file object, which s3fs would not rewind for a retry. The HTTP client slices it, so a slice is no copy."""

    def __getitem__(self, index: Any) -> Any:
        return memoryview(self)[index]


class _Object:
    def __init__(self, fs: Any, path: str) -> None:
        self.fs = fs
        self.bucket, self.key, self.version = fs.split_path(path)
        self.max_concurrency: int | None = fs.storage_options.get("max_concurrency")

    async def call(self, operation: str, **arguments: object) -> dict[str, Any]:
        """s3fs adds the user's settings, and retries. Before 2026.9 it leaves `requester_pays` to the caller."""
        return await call_s3(self.fs)(operation, Bucket=self.bucket, Key=self.key, **self.fs.req_kw, **arguments)


class _Upload:
    """Invisible until it is committed.

    All of it happens in the event loop's thread, which Ctrl-C never interrupts, so `abort` knows of all that began.
    """

    def __init__(self, target: _Object) -> None:
        self._target, self._at_once = target, target.max_concurrency or _UPLOADS_AT_ONCE
        acl = target.fs.s3_additional_kwargs.get("acl")  # s3fs takes this spelling too.
        self._acl = {"ACL": acl} if acl else {}
        self._begun: asyncio.Task[dict[str, Any]] | None = None
        self._parts: list[asyncio.Task[dict[str, Any]]] = []
        self._sending: set[asyncio.Task[dict[str, Any]]] = set()

    async def add(self, data: _Part) -> None:
        """Start to send a part, and return when there is room for another."""
        self._begun = self._begun or asyncio.create_task(self._target.call("create_multipart_upload", **self._acl))
        self._parts.append(asyncio.create_task(self._send(self._begun, len(self._parts) + 1, data)))
        self._sending.add(self._parts[-1])
        await self._wait_for_parts(self._at_once - 1)

    async def _send(self, begun: asyncio.Task[dict[str, Any]], number: int, data: _Part) -> dict[str, Any]:
        upload = await begun
        answer = await self._target.call("upload_part", UploadId=upload["UploadId"], PartNumber=number, Body=data)
        receipts = ("ETag", f"Checksum{upload.get('ChecksumAlgorithm', '')}")
        return {"PartNumber": number, **{name: answer[name] for name in receipts if name in answer}}

    async def _wait_for_parts(self, remaining: int) -> None:
        while len(self._sending) > remaining:
            done, self._sending = await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)
            for part in done:
                part.result()

    async def prepare(self, last: _Part) -> Callable[[], object]:
        """Do all but the one request that replaces the object, and return that."""
        if self._begun is None:
            return lambda: self._target.call("put_object", Body=last, **self._acl)
        await self.add(last)
        await self._wait_for_parts(0)
        upload_id, parts = self._begun.result()["UploadId"], [part.result() for part in self._parts]
        return lambda: self._target.call(
            "complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts}
        )

    async def abort(self) -> None:
        if self._begun is not None:
            await asyncio.gather(*self._parts, return_exceptions=True)  # A part that came later would be kept.
            await self._target.call("abort_multipart_upload", UploadId=(await self._begun)["UploadId"])


class _S3Download(Download):
    """The first request brings the size and the version, along with the start of the file."""

    def __init__(self, target: _Object, name: str) -> None:
        super().__init__(name, target.max_concurrency or _DOWNLOADS_AT_ONCE)
        self._target, self._etag, self.size = target, None, 0
        try:
            self._has_kept(self._fetch(0, _OPENING))
        except BaseException as error:
            is_empty = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "InvalidRange"
            if not is_empty:
                self.close()
                raise

    def _fetch(self, start: int, end: int) -> int:
        return sync(self._target.fs.loop, self._receive, start, end)

    async def _receive(self, start: int, end: int) -> int:
        """s3fs retries a request until its answer begins. One that breaks off later is taken up here."""
        position = start
        version = {"VersionId": self._target.version} if self._target.version else {}
        for attempt in count(1):
            answer = await self._target.call("get_object", Range=f"bytes={position}-{end - 1}", **version)
            try:
                self._require_same_object(answer)
                while data := await answer["Body"].read(_PIECE):
                    self._keep(position, data)
                    position += len(data)
                break
            except S3_RETRYABLE_ERRORS:
                if attempt >= self._target.fs.retries:
                    raise
            finally:
                answer["Body"].close()
        return position - start

    def _require_same_object(self, answer: dict[str, Any]) -> None:
        if self._etag is None:
            whole = answer.get("ContentRange") or f"/{answer['ContentLength']}"
            self._etag, self.size = answer.get("ETag", ""), int(whole.rpartition("/")[2])
        elif answer.get("ETag", "") != self._etag:
            raise replaced_while_read(self.name)
