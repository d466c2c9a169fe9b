"""Stores other than S3: the real gcsfs and adlfs before stand-in servers, and filesystems that lack a move."""

import gc
import threading
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from resumable import ResumableState, Run, UnsupportedError
from resumable._storage import locate

from .clouds import AppendableWriter, Azure, Google
from .states import MIB, holding, stored


@pytest.fixture(params=["google", "zonal", "azure"])
def cloud(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Azure() if request.param == "azure" else Google() as cloud:
        writers = []
        if request.param == "zonal":
            from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

            async def open_writer(fs, bucket, name, *others, **options):
                writers.append(AppendableWriter(cloud, name))
                return writers[-1]

            monkeypatch.setattr(ExtendedGcsFileSystem, "_uses_grpc_write_path", lambda fs, layout: True)
            monkeypatch.setattr(ExtendedGcsFileSystem, "_init_aaow", open_writer)
        yield cloud
        assert request.param != "zonal" or writers[0].finalized


def test_a_checkpoint_is_replaced_whole(cloud):
    for value in 1, 2:
        holding(value, 9).save(f"{cloud.folder}/c[1]", storage_options=cloud.options)
        assert stored(f"{cloud.folder}/c[1]", cloud, 9) == value
    assert list(cloud.objects) == ["run/c[1]"]


@pytest.mark.sampled(2)
def test_the_old_checkpoint_stands_during_a_write_and_after_an_interrupt(cloud):
    holding(1).save(f"{cloud.folder}/c", storage_options=cloud.options)
    before, location = dict(cloud.objects), locate(f"{cloud.folder}/c", cloud.options)
    with pytest.raises(KeyboardInterrupt), location.create(size=9 * MIB, durable=True) as write:
        write(bytes(6 * MIB))
        assert cloud.objects["run/c"] == before["run/c"]
        raise KeyboardInterrupt
    del write
    gc.collect()
    assert cloud.objects == before


def test_a_refused_commit_leaves_the_old_checkpoint_and_nothing_else(cloud):
    holding(1).save(f"{cloud.folder}/c", storage_options=cloud.options)
    before = dict(cloud.objects)
    cloud.fails = lambda request: any(step in request.target for step in ("moveTo", "rewriteTo", "blocklist"))
    with pytest.raises(OSError, match="Cannot save"):
        holding(2).save(f"{cloud.folder}/c", storage_options=cloud.options)
    assert cloud.objects == before


def test_a_file_replaced_during_a_read_is_not_called_damaged(cloud):
    holding(1, 2).save(f"{cloud.folder}/c", storage_options=cloud.options)
    holding(2, 2).save(f"{cloud.folder}/d", storage_options=cloud.options)
    downloads = []

    def replace_after_the_first_download(request):
        if request.headers["Range"] or request.headers["x-ms-range"]:
            downloads.append(request)
            if len(downloads) == 2:
                cloud.put("run/c", cloud.objects["run/d"])

    cloud.fails = replace_after_the_first_download
    state = holding(0, 2)
    with pytest.raises(OSError, match="replacing the file"):
        state.load(f"{cloud.folder}/c", storage_options=cloud.options)
    assert state.data[0] == 0


def test_a_run_prunes_resumes_and_clears_what_a_killed_writer_left(cloud):
    cloud.put("run/.resumable-0123456789abcdef-ckpt-000001-step1-0123abcd.safetensors.tmp", b"part")
    options = {"storage_options": cloud.options, "ignore": ["cloud"]}  # The stand-in counts its requests.
    with Run(cloud.folder, ResumableState(), every_steps=1, keep_last=2, **options) as run:
        for _ in range(3):
            run.step()
    again = Run(cloud.folder, ResumableState(), **options)
    assert again.resume().exact and again.state.step == 3
    assert len(cloud.objects) == 2


def url_on(filesystem):
    """A checkpoint's URL on an in-memory filesystem, with the methods of the class given."""
    protocol = f"store{uuid.uuid4().hex}"
    members = {"protocol": protocol, "store": {}, "pseudo_dirs": [""]}
    members["_strip_protocol"] = staticmethod(lambda path: "/" + path.rpartition("://")[2].strip("/"))
    fsspec.register_implementation(protocol, type("Store", (filesystem, MemoryFileSystem), members))
    return f"{protocol}://folder/c"


def test_a_copy_that_ends_later_is_waited_for():
    class Slow:
        def cp_file(self, source, destination):
            threading.Timer(0.2, MemoryFileSystem.cp_file, (self, source, destination)).start()

    url, state = url_on(Slow), holding(0)
    for value in 1, 2:
        holding(value).save(url)
        state.load(url)
        assert state.data[0] == value
    assert locate(url).parent.names() == ["c"]


def test_a_copy_that_breaks_off_keeps_its_source_and_claims_nothing():
    class Breaking:
        def cp_file(self, source, destination):
            self.pipe_file(destination, b"half")
            raise ConnectionResetError

    location = locate(url_on(Breaking))
    with pytest.raises(OSError, match="new checkpoint is whole at") as caught:
        holding(1).save(str(location))
    (kept,) = (child for child in location.parent.children() if child.name != "c")
    assert str(kept) in str(caught.value) and "intact" not in str(caught.value)
    assert holding(0).load(str(kept)).found


def test_a_store_that_can_neither_move_nor_copy_is_refused():
    class Bare:
        def cp_file(self, source, destination):
            raise NotImplementedError

    location = locate(url_on(Bare))
    location.fs.pipe_file(location.path, b"old")
    with pytest.raises(UnsupportedError, match="cannot rename"):
        holding(1).save(str(location))
    assert location.parent.names() == ["c"] and location.fs.cat_file(location.path) == b"old"
