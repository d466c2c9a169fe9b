"""PEFT models, whose frozen base is checked at a resume and not stored."""

from __future__ import annotations

from functools import partial

from torch import nn
from transformers import Trainer

from ..._foreign.adapters import has_adapters
from ..._format.snapshot import Saved, SavedModule, Snapshot
from ..._graph.contents import fingerprints
from ..._graph.wrappers import clean_parameters, unwrapped
from ..._kinds.module.frozen import Trainable, trainable


def model_entry(trainer: Trainer) -> nn.Module | Trainable[nn.Module]:
    model = trainer.model_wrapped
    return trainable(model) if has_adapters(unwrapped(model)) else model


def accept_replaced_layers(snapshot: Snapshot, model: nn.Module) -> None:
    """Take the live values of the layers that `modules_to_save` has put trained copies in front of.

    They take no part in training, and a new head among them has other random values in every process.
    """
    live = fingerprints({name: value for name, value in clean_parameters(model) if ".original_module." in name})

    def accepted(entries: dict[str, Saved]) -> dict[str, Saved]:
        if isinstance(saved := entries.get("model"), SavedModule):
            saved.base = {name: live.get(name, text) for name, text in saved.base.items()}
        return entries

    accepted(snapshot.entries)
    snapshot.other_ranks = [partial(lambda own: accepted(own()), own) for own in snapshot.other_ranks]
