"""PEFT's files, which hold one adapter without its name and without the base model."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

_PREFIX = "base_model.model."  # A file has it even if the adapter was put straight into a model.


def has_adapters(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(configs := getattr(module, "peft_config", None), dict) and bool(configs)


def choose_adapter(model: Any, folders: Sequence[str]) -> str:
    """PEFT writes "default" into the folder that it is given, and any other into a subfolder of its name."""
    active = getattr(model, "active_adapters", ())  # A list in PEFT's models, and a method in those of transformers.
    likely = (*folders, "default", *(active() if callable(active) else active), *model.peft_config)
    return next(name for name in likely if name in model.peft_config)


def adapter_names(model: Any, adapter: str, live: Mapping[str, Any]) -> dict[str, str]:
    """The live name of each of the adapter's weights, by its name in a file. PEFT says what it would write."""
    if model.peft_config[adapter].is_prompt_learning:  # Asking would run the prompt encoder.
        return {"prompt_embeddings": f"prompt_encoder.{adapter}.embedding.weight"}
    probes = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for name, value in live.items()
        if isinstance(value, Tensor)
    }
    names = {id(probe): name for name, probe in probes.items()}
    would_write = import_module("peft").get_peft_model_state_dict(model, probes, adapter, save_embedding_layers=False)
    return {_short(key): names[id(probe)] for key, probe in would_write.items() if id(probe) in names}


def from_adapter_names(names: Mapping[str, str], live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`names` are from `adapter_names`. A file may also hold some of the base, such as embeddings that have grown."""
    known = {_short(name): name for name in live} | dict(names)
    return {known.get(_short(key), key): value for key, value in saved.items()}


def is_adapter_file(names: Mapping[str, str], saved: Mapping[str, Any]) -> bool:
    """A plain state dict has the adapter's name in its keys."""
    return any(_short(key) in names and _short(names[_short(key)]) != _short(key) for key in saved)


def _short(name: str) -> str:
    return name.removeprefix(_PREFIX)
