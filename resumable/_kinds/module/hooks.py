"""Loading the parts of a module that have load code of their own."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

from ..._compat.modules import FABRIC_ORIGINAL, children_of, load_method, load_post_hooks, load_pre_hooks, with_versions
from ..._errors import UserCodeError, user_code
from ..._format.tensors import is_sharded
from ..._generators import preserved
from ..._graph import back_up
from ..._graph.wrappers import key_cleaner, submodules, wrapped_attribute
from ..._plan.names import dotted
from ..base import from_torch

_METHODS = (load_method.name, "load_state_dict", "set_extra_state")


@cache
def _overrides(cls: type) -> list[Any]:
    load_method(cls)
    return [getattr(cls, name) for name in _METHODS if getattr(cls, name) is not getattr(nn.Module, name)]


def _load_code(module: nn.Module) -> list[Any]:
    patched = [vars(module)[name] for name in _METHODS if name in vars(module)]
    hooks = [*load_pre_hooks(module).values(), *load_post_hooks(module).values()]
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
    code = [] if wrapped == FABRIC_ORIGINAL else _load_code(module)
    torch_reconciles = (
        bool(code) and not wrapped and name in irregular and not any(map(is_sharded, module.parameters()))
    )
    if torch_reconciles or not all(map(from_torch, code)):
        yield Hooked(name, module, top)
        return
    for key, child in children_of(module).items():
        if child is not None and wrapped in (None, key):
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
        weights = with_versions(
            {keys.get(name, name[start:]): value for name, value in values.items()},
            {path: dict(metadata(name)) for name, path, _ in submodules(self.module, self.name)},
        )
        # Torch calls an overridden load_state_dict on the outermost module only.
        load = self.module.load_state_dict if self.top else nn.Module.load_state_dict.__get__(self.module)
        lenient = {"strict": False} if _takes(load, "strict") else {}
        with user_code():
            result = load(weights, **lenient)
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
        except UserCodeError:
            return None
        finally:
            restore()

    def backup(self) -> Callable[[], None]:
        modules = list(self.module.modules())
        undo = back_up([self.module], [*self.module.parameters(), *self.module.buffers()])
        extras = [
            (module, copy.deepcopy(module.get_extra_state()))
            for module in modules
            if type(module).get_extra_state is not nn.Module.get_extra_state
        ]

        def restore() -> None:
            for module, extra in extras:
                with suppress(UserCodeError), user_code():
                    module.set_extra_state(extra)
            undo()

        return restore
