"""A trainer's model, seen through its wrappers."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ..._foreign.adapters import has_adapters as has_adapters
from ..._format.snapshot import Saved, SavedModule
from ..._format.tensors import is_sharded as is_sharded
from ..._graph.contents import fingerprints as fingerprints
from ..._graph.wrappers import clean_parameters as clean_parameters
from ..._graph.wrappers import unwrapped as unwrapped
from .stored import Opened


def trusting(opened: Opened, model: nn.Module, is_trusted: Callable[[str], bool]) -> Opened:
    """Take these weights of a frozen base as they are, whatever fingerprints the checkpoint has of them."""
    live = fingerprints({name: value for name, value in clean_parameters(model) if is_trusted(name)})

    def trusted(entries: dict[str, Saved]) -> dict[str, Saved]:
        if isinstance(saved := entries.get("model"), SavedModule):
            saved.base = {name: live.get(name, text) for name, text in saved.base.items()}
        return entries

    def of_rank(own: Callable[[], dict[str, Saved]]) -> Callable[[], dict[str, Saved]]:
        return lambda: trusted(own())

    trusted(opened.snapshot.entries)
    opened.snapshot.other_ranks = list(map(of_rank, opened.snapshot.other_ranks))
    return opened
