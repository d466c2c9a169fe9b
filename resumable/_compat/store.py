"""The key-value store through which the ranks of a job found each other."""

import torch.distributed as dist

from . import Private

_DEFAULT_STORE = Private("torch", "_get_default_store")


def default_store() -> "dist.Store":
    return _DEFAULT_STORE(dist.distributed_c10d)()
