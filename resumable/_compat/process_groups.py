"""What a process group was made with."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

from . import Private

STORE_OF = Private("torch", "_get_process_group_store")
DEVICE_TYPES = Private("torch", "_device_types")
GET_BACKEND = Private("torch", "_get_backend")
TIMEOUT = Private("torch", "_timeout")


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """The store through which the group's ranks found each other. Its keys are the group's own."""
    return STORE_OF(dist.distributed_c10d)(group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    backend = GET_BACKEND(group)(DEVICE_TYPES(group)[0])
    return TIMEOUT(backend.options) if hasattr(backend, "options") else dist.default_pg_timeout  # MPI has none.
