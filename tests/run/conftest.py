from tests.distributed.conftest import ranks
from tests.storage.conftest import bucket, server

__all__ = ["bucket", "ranks", "server"]
