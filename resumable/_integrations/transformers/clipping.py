"""The last bits of the gradients' norm depend on the order of its terms, so a run keeps the order that it had."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from ..._graph.wrappers import clean_parameters


class ClippingOrder:
    """`saved` is an earlier `names()`. It is followed only if the model's layers have changed places since."""

    def __init__(self, model: nn.Module, saved: Sequence[str] = ()) -> None:
        places = {name: place for place, name in enumerate(saved)}
        live = [places[name] for name, _ in clean_parameters(model) if name in places]
        self._model, self._first = model, () if live == sorted(live) else saved

    def _parameters(self) -> dict[str, nn.Parameter]:
        live = dict(clean_parameters(self._model))
        return {name: live[name] for name in self._first if name in live} | live

    def names(self) -> list[str]:
        return [name for name, parameter in self._parameters().items() if parameter.requires_grad]

    def applied_to(self, model: nn.Module) -> nn.Module:
        """A module whose `parameters()` are the model's, in this order."""
        return nn.ParameterList(self._parameters().values()) if self._first else model
