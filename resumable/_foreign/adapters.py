"""PEFT's files, which hold one adapter without its name and without the base model."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from .pretrained import is_pretrained, with_current_names

_PREFIX = "base_model.model."  # A file has it even if the adapter was put straight into a model.


def has_adapters(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(configs := getattr(module, "peft_config", None), dict) and bool(configs)


class Adapter:
    """The one of a model's adapters that a file is for."""

    def __init__(self, model: Any, live: Mapping[str, Any], folders: Sequence[str]) -> None:
        """PEFT writes "default" into the folder that it is given, and any other into a subfolder of its name."""
        self.model, self.live = model, live
        # PEFT's models and layers have a list. The method of this name in transformers may raise.
        lists = (getattr(module, "active_adapters", None) for module in model.modules())
        active = next((names for names in lists if isinstance(names, list)), [])
        likely = (*folders, "default", *active, *model.peft_config)
        adapter = next(name for name in likely if name in model.peft_config)
        self.config, self.names = model.peft_config[adapter], self._names(adapter)

    def _names(self, adapter: str) -> dict[str, str]:
        """The live name of each of its weights, by its name in a file. PEFT says what it would write."""
        if self.model.peft_config[adapter].is_prompt_learning:  # Asking would run the prompt encoder.
            return {"prompt_embeddings": f"prompt_encoder.{adapter}.embedding.weight"}
        probes = {
            name: torch.empty(value.shape, dtype=value.dtype, device="meta")
            for name, value in self.live.items()
            if isinstance(value, Tensor)
        }
        names = {id(probe): name for name, probe in probes.items()}
        peft = import_module("peft")
        would_write = peft.get_peft_model_state_dict(self.model, probes, adapter, save_embedding_layers=False)
        return {_short(key): names[id(probe)] for key, probe in would_write.items() if id(probe) in names}

    def convert(self, saved: Mapping[str, Any]) -> dict[str, Any] | None:
        """`saved` under live names. None if it is a plain state dict of the whole model."""
        # A file may also hold some of the base, such as embeddings that have grown.
        known = {_short(name): name for name in self.live} | self.names
        weights = {_short(key): value for key, value in saved.items()}
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        if is_pretrained(base) and not weights.keys() <= known.keys():  # Its layers may have had other names then.
            weights = with_current_names(base, known, weights)
        drops_the_name = any(_short(self.names[key]) != key for key in weights.keys() & self.names.keys())
        is_only_the_adapter = {known.get(key) for key in weights} == set(self.names.values())
        if not (drops_the_name or is_only_the_adapter):
            return None
        prefix = _PREFIX * any(name.startswith(_PREFIX) for name in self.live)
        return {known.get(key, prefix + key): value for key, value in weights.items()}

    def frozen_base(self) -> set[str]:
        frozen = {name for name, value in self.live.items() if not getattr(value, "requires_grad", False)}
        return frozen.difference(self.names.values())


def _short(name: str) -> str:
    return name.removeprefix(_PREFIX)
