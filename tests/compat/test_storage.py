import inspect

from s3fs import S3FileSystem

from resumable._compat.storage import call_s3


def test_s3fs_makes_its_requests_through_one_coroutine():
    assert inspect.iscoroutinefunction(call_s3(S3FileSystem))
    assert S3FileSystem.call_s3.__wrapped__ is call_s3(S3FileSystem)
