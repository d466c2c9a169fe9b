"""What torch queues for a CUDA or XPU device until its first use."""

from typing import Any

from . import Private

_seed_tracker = Private("torch", "_lazy_seed_tracker")
_lazy_call = Private("torch", "_lazy_call")


def run_queued_seeds_first(backend: Any) -> None:
    """Torch runs a queued `manual_seed` after all else, where it would undo a state that is queued later."""
    for call, _ in filter(None, list(_seed_tracker(backend).get_calls())):
        _lazy_call(backend)(call)
    _lazy_call(backend)(lambda: None, seed=True)
    _lazy_call(backend)(lambda: None, seed_all=True)
