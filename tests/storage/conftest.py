import pytest

from benchmarks.s3_server import ENVIRONMENT, S3Server


@pytest.fixture(scope="package")
def server():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with S3Server() as server:
            yield server


@pytest.fixture
def bucket(server):
    return server.new_bucket()
