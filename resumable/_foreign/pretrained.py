"""Weights that `save_pretrained` wrote under other names, or in other pieces, than the model's modules have."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._compat.conversions import Conversions, keys_to_ignore_on_load, keys_to_ignore_on_save
from .._format.lazy import ComputedTensor, LazyTensor

_ONCE_SAVED = ("position_ids", "rotary_emb.inv_freq")  # Buffers that models compute now, and old files hold.


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers, which is not imported to find out."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def never_saved(model: nn.Module) -> frozenset[str]:
    """The weights that the model computes itself, such as sinusoidal positions."""
    return frozenset(keys_to_ignore_on_save(model) or ())


def obsolete(model: nn.Module, unexpected: Iterable[str]) -> list[str]:
    """Of the saved tensors that the model lacks, those that `from_pretrained` drops in silence."""
    inner = filter(is_pretrained, model.modules())
    patterns = [pattern for module in inner for pattern in keys_to_ignore_on_load(module) or ()]
    buffers = [name for name, _ in model.named_buffers()]
    patterns += [rf"(^|\.){re.escape(end)}$" for end in _ONCE_SAVED if any(name.endswith(end) for name in buffers)]
    return [name for name in unexpected if any(re.search(pattern, name) for pattern in patterns)]


def from_pretrained_names(model: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` as `from_pretrained` would convert it. Nothing is read. What is only renamed stays the same object."""
    results = [_convert(conversions, live, saved) for conversions in Conversions.of(model)]
    return max(results or _with_any_prefix(model, saved), key=lambda weights: len(weights.keys() & live.keys()))


def _with_any_prefix(model: nn.Module, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Before version 5 of transformers, names differ only between a base model and one with a head."""
    prefix = f"{model.base_model_prefix}."
    added = {prefix + name: value for name, value in saved.items()}
    return [dict(saved), added, {name.removeprefix(prefix): value for name, value in saved.items()}]


def with_current_names(model: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` with the model's renamings alone, for tensors that hang on its layers but are not their weights."""
    for conversions in Conversions.of(model):
        targets = conversions.targets(saved, live).items()
        renamed = {target: saved[name] for name, (target, pattern) in targets if pattern is None}
        if len(renamed) == len(saved):
            return renamed
    return dict(saved)


def _convert(conversions: Conversions, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    pieces: dict[str, dict[str, str]] = defaultdict(dict)
    for name, (target, pattern) in conversions.targets(saved, live).items():
        if pattern is not None and isinstance(saved[name], LazyTensor):
            pieces[target][name] = pattern
        elif target in weights:  # Two spellings of one weight are for the user to choose between.
            return dict(saved)
        else:
            weights[target] = saved[name]
    for target, patterns in pieces.items():
        made = _made_of(conversions, target, patterns, saved)
        if not weights.keys().isdisjoint(made):
            return dict(saved)
        weights |= made
    return weights


def _made_of(
    conversions: Conversions, target: str, patterns: Mapping[str, str], saved: Mapping[str, LazyTensor]
) -> dict[str, LazyTensor]:
    def run(get: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
        return conversions.convert(target, [(name, p, partial(get, saved[name])) for name, p in patterns.items()])

    def compute(name: str) -> Tensor:
        return run(lambda piece: piece.read())[name]

    try:
        described = run(lambda piece: piece.empty("meta"))
    except (RuntimeError, ValueError):  # The pieces do not go together, and the mismatch will name them.
        return {name: saved[name] for name in patterns}
    return {name: ComputedTensor(meta.shape, meta.dtype, partial(compute, name)) for name, meta in described.items()}
