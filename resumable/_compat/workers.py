"""How a forked process can tell that it is to become a data worker, before it has begun."""

import multiprocessing

from . import Private

_TARGET = Private("multiprocessing", "_target")
# The function that torch's data workers run. Those of torchdata run one of the same name.
WORKER_LOOP = Private("torch", "_worker_loop")


def worker_loop_name() -> str:
    """Raises in the trainer if the name has moved, since in a worker nobody would see the error."""
    from torch.utils.data._utils import worker

    return WORKER_LOOP(worker).__name__


def process_runs(function_name: str) -> bool:
    """Whether this child process was started to run a function of that name."""
    return getattr(_TARGET(multiprocessing.current_process()), "__name__", None) == function_name
