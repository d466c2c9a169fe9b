import io

from fsspec.spec import AbstractBufferedFile

from resumable._compat.storage import fetch_range


def test_a_range_is_fetched_without_moving_the_cursor():
    class Store:
        def cat_file(self, path, start, end):
            return b"0123456789"[start:end]

    with AbstractBufferedFile(Store(), "file", size=10) as file:
        assert fetch_range(file)(2, 5) == b"234" and file.seek(0, io.SEEK_CUR) == 0
