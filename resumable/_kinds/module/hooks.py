"""Loading the parts of a module that have load code of their own."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from ..._format.tensors import is_sharded
from ..._format.tree import identical
from ..._generators import preserved
from ..._plan.names import dotted
from ..base import from_torch
from ..inplace import restore_containers
from ..wrappers import key_cleaner, submodules, wrapped_attribute

_METHODS = ("_load_from_state_dict", "load_state_dict", "set_extra_state")


@cache
def _overrides(cls: type) -> list[Any]:
    return [getattr(cls, name) for name in _METHODS if getattr(cls, name) is not getattr(nn.Module, name)]


def _load_code(module: nn.Module) -> list[Any]:
    patched = [vars(module)[name] for name in _METHODS if name in vars(module)]
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    return [*_overrides(type(module)), *patched, *hooks]  # type: ignore[arg-type]


def _takes(method: Any, keyword: str) -> bool:
    accepted = inspect.signature(method).parameters
    return keyword in accepted or any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())


def state_dict_of(module: nn.Module) -> dict[str, Any]:
    """With the live tensors themselves, unless an override does not offer that."""
    return module.state_dict(keep_vars=True) if _takes(module.state_dict, "keep_vars") else module.state_dict()


def find_hooked(module: nn.Module, irregular: Collection[str], name: str = "", top: bool = True) -> Iterator[Hooked]:
    """The outermost submodules that must be loaded through `load_state_dict`. All else is read straight into place.

    Torch's own hooks only reconcile names, shapes and versions, so they matter only under the `irregular` prefixes.
    """
    wrapped = wrapped_attribute(module)
    code = _load_code(module)
    if not all(map(from_torch, code)) or (
        code and not wrapped and name in irregular and not any(map(is_sharded, module.parameters()))
    ):
        yield Hooked(name, module, top)
        return
    for key, child in module._modules.items():
        if child is not None:
            inner = key == wrapped
            yield from find_hooked(child, irregular, name if inner else dotted(name, key), top and inner)


@dataclass
class Hooked:
    """A submodule, addressed by the clean names that its weights have in the entry."""

    name: str
    module: nn.Module
    top: bool

    @property
    def runs_user_code(self) -> bool:
        return not all(from_torch(code) for module in self.module.modules() for code in _load_code(module))

    def load(self, values: Mapping[str, Any], metadata: Callable[[str], Any]) -> tuple[list[str], list[str]]:
        """Load, and return the names that the module's hooks left missing and unexpected."""
        clean = key_cleaner(self.module)
        keys = {dotted(self.name, clean(key)): key for key in state_dict_of(self.module)}
        start = len(self.name) + bool(self.name)
        weights: Any = OrderedDict((keys.get(name, name[start:]), value) for name, value in values.items())
        weights._metadata = {path: dict(metadata(name)) for name, path, _ in submodules(self.module, self.name)}
        # Torch calls an overridden load_state_dict on the outermost module only.
        load = self.module.load_state_dict if self.top else nn.Module.load_state_dict.__get__(self.module)
        result = load(weights, strict=False) if _takes(load, "strict") else load(weights)
        missing, unexpected = (getattr(result, side, ()) for side in ("missing_keys", "unexpected_keys"))
        return [dotted(self.name, clean(k)) for k in missing], [dotted(self.name, clean(k)) for k in unexpected]

    def rehearse(self, values: Mapping[str, Any], metadata: Callable[[str], Any]) -> tuple[list[str], list[str]] | None:
        """Try `load` and take it back, since only the hooks know what they can migrate. None if it fails."""
        # Not on a deep copy: a hook that is a closure would still reach the original.
        restore = self.backup()
        try:
            with warnings.catch_warnings(), preserved():
                warnings.simplefilter("ignore")
                return self.load(values, metadata)
        except Exception:
            return None
        finally:
            restore()

    def backup(self) -> Callable[[], None]:
        """The way back avoids the hooks, since it is taken when one of them has raised."""
        modules = list(self.module.modules())
        attributes = [(vars(module), dict(vars(module))) for module in modules]
        tables = [(table, table.copy()) for m in modules for table in vars(m).values() if type(table) in (dict, list)]
        tensors = [t for t in (*self.module.parameters(), *self.module.buffers()) if not is_lazy(t)]
        values = [
            (t, t.data, t.detach().to(t.device if is_sharded(t) or t.is_meta else "cpu", copy=True)) for t in tensors
        ]
        extras = [
            (module, copy.deepcopy(module.get_extra_state()))
            for module in modules
            if type(module).get_extra_state is not nn.Module.get_extra_state
        ]

        def restore() -> None:
            for module, extra in extras:
                with suppress(Exception):
                    module.set_extra_state(extra)
            restore_containers([*attributes, *tables])
            for tensor, data, value in values:
                tensor.data = data
                if not identical(data, value):
                    data.copy_(value)

        return restore
