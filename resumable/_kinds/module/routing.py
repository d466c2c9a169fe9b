"""Which weights are read straight into place, and which go through a module's own load code."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._compat.modules import FABRIC_ORIGINAL, children_of, load_method, load_post_hooks, load_pre_hooks, with_versions
from ..._errors import UserCodeError, user_code
from ..._format.tensors import copy_overlap, is_sharded
from ..._generators import preserved
from ..._graph import back_up
from ..._graph.wrappers import key_cleaner, submodules, unwrapped, wrapped_attribute
from ..._plan.names import all_prefixes, dotted, prefixes
from ..._plan.plan import Plan, Step
from ..aliases import has_memory
from ..base import from_torch
from ..inplace import copy_into
from ..rebuild import Rebuild
from .layout import Layout
from .matching import Match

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


class Routing:
    """`metadata` gives a submodule's saved version. `remade` are the buffers that may take another shape or dtype,
    each with whether it keeps its live dtype."""

    def __init__(
        self, plan: Plan, layout: Layout, match: Match, metadata: Callable[[str], Any], remade: Mapping[str, bool]
    ) -> None:
        self.plan, self.layout, self.match, self.metadata, self.remade = plan, layout, match, metadata, remade
        self.entry, self.weights = layout.entry, layout.weights

    def add_steps(self, values: dict[str, Any], kept: Collection[str]) -> None:
        """`kept` are the weights that keep their live values. What a module's hooks settle is taken out of `match`."""
        unmatched = [*self.match.missing, *self.match.unexpected, *self.match.misshapen]
        hooked = self._hooked(values, unmatched)
        routed: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for name, value in values.items():
            routed[_part_of(name, hooked)][name] = value
        for name in self.weights.keys() & kept:
            if (part := _part_of(name, hooked)) is not None and not is_lazy(self.weights[name]):
                routed[part][name] = self.weights[name]
        troubled = defaultdict(list)
        for name in unmatched:
            troubled[_part_of(name, hooked)].append(name)
        for part, names in troubled.items():
            if part is not None:
                self._rehearse(hooked[part], routed[part], names)
        self._add_direct_step({n: v for n, v in routed.pop(None, {}).items() if n in self.weights or n in self.remade})
        for part, some in routed.items():
            self._add_hooked_step(hooked[str(part)], some)

    def _hooked(self, values: Mapping[str, Any], unmatched: list[str]) -> dict[str, Hooked]:
        held = {id(tensor) for _, tensor in self.layout.tensors() if not is_lazy(tensor)}
        indirect = [name for name in values if name in self.weights and id(self.weights[name]) not in held]
        migrating = [name for name, now in self.layout.metadata.items() if self.metadata(name) != now]
        irregular = all_prefixes([*indirect, *unmatched, *migrating, *self.remade])
        hooked = {part.name: part for part in find_hooked(self.layout.root, {"", *irregular} if irregular else ())}
        if any(_part_of(name, hooked) is None for name in indirect):
            return {"": Hooked("", unwrapped(self.layout.root), top=True)}
        return hooked

    def _ready(self, values: dict[str, Any]) -> Rebuild:
        """Makes what `load_state_dict` is given: sharded tensors sharded, and extra state with its classes."""
        guides = {n: v for n in values if is_sharded(v := self.weights.get(n)) or not isinstance(v, Tensor)}
        return Rebuild(self.plan, self.entry, values, guides)

    def _rehearse(self, part: Hooked, values: dict[str, Any], unmatched: list[str]) -> None:
        lazy = {name for name, weight in self.weights.items() if is_lazy(weight)}
        outcome = part.rehearse(self._ready({n: v for n, v in values.items() if n not in lazy})(), self.metadata)
        if outcome is None:
            return
        match, (missing, unexpected), tried = self.match, outcome, set(unmatched)
        missing = [n for n in missing if n in tried or (n in values and n not in lazy)]
        match.missing = [*(name for name in match.missing if name not in tried), *missing]
        match.unexpected = [*(name for name in match.unexpected if name not in tried), *unexpected]
        match.misshapen = [name for name in match.misshapen if name not in tried]
        for name in sorted(tried.difference(missing, unexpected)):
            present = name in values and name in self.weights
            self.plan.note("migrated", self.entry, name, "settled by the module's own load hook", exact=present)

    def _add_direct_step(self, values: dict[str, Any]) -> None:
        def apply() -> None:
            targets = {}
            for name, value in values.items():
                if name in self.remade and value is not None:
                    self.layout.buffers.put(name, value, keep_dtype=self.remade[name])
                elif value is not None:
                    targets[id(self.weights[name])] = value, self.weights[name]
            copy_into(list(targets.values()))

        self.plan.steps.append(Step(self.entry, apply))

    def _add_hooked_step(self, part: Hooked, values: dict[str, Any]) -> None:
        make = self._ready(values)
        changed = (self.match.skipped | self.match.resized).intersection(values) if part.runs_user_code else ()
        untouched = [name for name in changed if has_memory(self.weights[name]) and self.weights[name].is_leaf]

        def apply() -> None:
            ready = make()
            for name in self.remade.keys() & ready:
                if isinstance(ready[name], Tensor):
                    self.layout.buffers.put(name, ready[name], keep_dtype=self.remade[name])
            kept = {name: self.weights[name].detach().clone() for name in untouched}
            part.load(ready, self.metadata)
            for name, before in kept.items():  # A hook that migrates saved values has had these too.
                if name in self.match.resized:
                    overlap = tuple(map(slice, self.match.saved[name].shape))
                    before[overlap] = self.weights[name].detach()[overlap]
                copy_overlap(self.weights[name], before)

        self.plan.steps.append(Step(self.entry, apply, backup=part.backup if part.runs_user_code else None))


def _part_of(name: str, hooked: Collection[str]) -> str | None:
    return next((prefix for prefix in (*prefixes(name), "") if prefix in hooked), None) if hooked else None
