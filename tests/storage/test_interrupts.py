"""Ctrl-C at every point of the storage code leaves no lock, temporary file, upload or thread behind."""

import gc
import itertools
import os
import sys
import threading

import pytest

from resumable import _storage
from resumable._storage import locate

from .states import MIB

STORAGE = os.path.dirname(_storage.__file__)


def interruptions(work):
    """Interrupt `work` at one point after another, until it gets through. Python looks for signals at calls."""
    for point in itertools.count():
        points = itertools.count()

        def interrupt(frame, event, argument, point=point, points=points):
            caller = frame.f_back if event == "call" else frame
            if (
                event in ("call", "c_return")
                and caller.f_code.co_filename.startswith(STORAGE)
                and next(points) == point
            ):
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(points) <= point:
            assert point > 20
            return
        gc.collect(1)
        yield


def write(location, *pieces):
    with location.create(size=sum(map(len, pieces)), durable=True) as write:
        for piece in pieces:
            write(piece)


def read(location):
    source = location.open()
    try:
        source.expect([(0, source.size)])
        return source.read(0, source.size)
    finally:
        source.close()


pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def test_a_local_write(path):
    path.write_bytes(b"old")
    descriptors = len(os.listdir("/dev/fd"))
    for _ in interruptions(lambda: write(locate(path), b"n", b"ew")):
        assert path.read_bytes() in (b"old", b"new") and os.listdir(path.parent) == [path.name]
    assert len(os.listdir("/dev/fd")) <= descriptors + 2  # Those of the folder, which hold no lock.


def test_a_write_by_way_of_a_temporary_name(tmp_path):
    location = locate(f"memory://{tmp_path.name}/c")
    write(location, b"old")
    for _ in interruptions(lambda: write(location, b"n", b"ew")):
        assert read(location) in (b"old", b"new") and location.parent.names() == ["c"]


def test_a_multipart_upload(server, bucket):
    location = locate(f"{bucket}/c", server.options)
    write(location, b"old")
    for _ in interruptions(lambda: write(location, bytes(5 * MIB + 1))):
        assert location.size() in (3, 5 * MIB + 1) and server.unfinished_uploads(bucket) == []


def test_a_download(server, bucket):
    location = locate(f"{bucket}/c", server.options)
    write(location, bytes(MIB))
    before = set(threading.enumerate())
    for _ in interruptions(lambda: read(location)):
        for thread in set(threading.enumerate()) - before:
            thread.join(30)
            assert not thread.is_alive()
