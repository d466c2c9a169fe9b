"""Lists and dicts whose items are entries of their own in one run, and plain data in the other."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._format.snapshot import Saved, SavedValue
from .._format.tree import is_flat

_FORMS: dict[str, type] = {"dict": dict, "list": list, "tuple": tuple}


def labels(container: Any) -> list[Any]:
    """The keys whose text is in its entries' names. A live object as a key goes by its position."""
    keys = container if isinstance(container, dict) else range(len(container))
    named = (place if isinstance(key, (Tensor, nn.Module, Optimizer)) else key for place, key in enumerate(keys))
    return [key if is_flat([key]) else f"{key}" for key in named]


def describe_container(container: Any) -> list[Any]:
    form = next(name for name, cls in _FORMS.items() if isinstance(container, cls))
    return [form, *labels(container)]


def reassemble(
    entries: Mapping[str, Saved], containers: Mapping[str, Any], split_here: Collection[str]
) -> dict[str, Saved]:
    """A saved container of tensors and plain data becomes one value again, unless the live one holds live objects."""
    result = dict(entries)
    for path in sorted(containers.keys() - set(split_here), key=len, reverse=True):  # Innermost first.
        form, *keys = containers[path]
        if all(isinstance(result.get(f"{path}/{key}"), SavedValue) for key in keys):
            parts: dict[Any, Any] = {key: result.pop(f"{path}/{key}") for key in keys}
            items = {key: part.content for key, part in parts.items()}
            hidden = [(key, *inner) for key, part in parts.items() for inner in part.hidden]
            result[path] = SavedValue(items if form == "dict" else _FORMS[form](items.values()), hidden=hidden)
    return result


def saved_key(containers: Mapping[str, Any], name: str) -> tuple[str, Any] | None:
    """The saved container that an entry was an item of, and its key there."""
    for path, (_, *keys) in containers.items():
        if name.startswith(f"{path}/"):
            for key in keys:
                if f"{path}/{key}" == name:
                    return path, key
    return None
