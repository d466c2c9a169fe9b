"""Modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._format.lazy import LazyTensor, realize
from .._format.snapshot import SavedModule, SavedValue
from .._format.tensors import is_sharded
from .._format.tree import identical
from .._plan.names import all_prefixes, dotted, prefixes
from .._plan.plan import Plan, Step
from .._plan.problems import Problem, argument
from .._plan.weights import Match, judge, match_weights
from .base import Entry, Live
from .hooks import Hooked, find_hooked
from .inplace import copy_into, grad_of, overlay, restore_grad, shaped_like
from .parameters import live_shape
from .rebuild import place_of
from .wrappers import key_cleaner, regroups_buckets, submodules, wrapped_attribute

_FIRST_VERSION = {"version": 1}


class ModuleEntry(Entry):
    kind = "module"
    phase = 0

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, nn.Module)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, _, module in submodules(self.value):
            for key, tensor in module._parameters.items():
                if tensor is not None:
                    yield f"{self.name}/{dotted(name, key)}", tensor
            for key, buffer in module._buffers.items():
                if buffer is not None and buffer.requires_grad and buffer.is_leaf:
                    yield f"{self.name}/{dotted(name, key)}", buffer

    def shapes(self, live: Live) -> Mapping[str, tuple[int, ...] | None]:
        return {name: live_shape(value) for name, value in self.weights()[0].items()}

    def weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dict and its metadata, under names without wrappers' segments."""
        raw = self.value.state_dict(keep_vars=True) if _takes_keep_vars(self.value) else self.value.state_dict()
        clean = key_cleaner(self.value)
        metadata = {clean(dotted(path, "_"))[:-2]: value for path, value in getattr(raw, "_metadata", {}).items()}
        return {clean(key): value for key, value in raw.items()}, metadata

    def capture(self, live: Live) -> SavedModule:
        weights, metadata = self.weights()
        trained = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
        grads = {name: grad_of(tensor) for name, tensor in trained.items()} if live.grads else {}
        return SavedModule(
            {name: None if is_lazy(value) else value for name, value in weights.items()},
            {name: dict(value) for name, value in metadata.items() if value != _FIRST_VERSION},
            [name for name, value in trained.items() if isinstance(value, nn.Parameter) and not value.requires_grad],
            {name: grad for name, grad in grads.items() if grad is not None},
        )

    def plan_fresh(self, plan: Plan, live: Live, *, skipped: bool) -> None:
        names = self.weights()[0]
        plan.weights.skipped.update(f"{self.name}/{name}" for name in names)
        wanted = [name for name in names if not plan.skip.weight(self.name, name)]
        if skipped or (names and not wanted):
            super().plan_fresh(plan, live, skipped=True)
        elif wanted and (plan.options.strict or len(live.of_kind("module")) == 1):
            cure = f"start it fresh with {argument('skip', self.name)}, or name its source with rename"
            plan.problems.append(Problem(self.name, "is not in the checkpoint", cure, [], {"skip": [self.name]}))
        elif wanted:
            super().plan_fresh(plan, live, skipped=False)

    def plan(self, plan: Plan, live: Live, saved: SavedModule | SavedValue, saved_name: str) -> None:
        raw = isinstance(saved, SavedValue)
        if isinstance(saved, SavedValue):
            if not isinstance(saved.value, Mapping) or not all(isinstance(key, str) for key in saved.value):
                plan.refuse(self.name, f"is a module, but a {type(saved.value).__name__} was saved under its name")
                return
            saved = SavedModule(dict(saved.value), dict(getattr(saved.value, "_metadata", None) or {}))
        if any(map(regroups_buckets, self.value.modules())):
            detail = (
                "DDP sums its first gradients in another order than later ones, so the last bits may differ from an "
                "unbroken run's; find_unused_parameters=True keeps one order"
            )
            plan.note("rounding", self.name, "", detail, exact=True)
        _ModuleLoad(self, plan, live, saved, saved_name, raw).add_steps()

    def copy_roots(self, live: Live) -> list[str]:
        """The children that are copies of a whole model, as in an EMA, so that `rename` and globs reach into them."""
        others = {type(_unwrapped(entry.value)) for entry in live.of_kind("module") if entry is not self}
        children = _unwrapped(self.value).named_children()
        return [name for name, child in children if name == "module" or type(_unwrapped(child)) in others]


def _takes_keep_vars(module: nn.Module) -> bool:
    code = getattr(module.state_dict, "__code__", None)
    return code is None or "keep_vars" in code.co_varnames or bool(code.co_flags & 0x08)  # 0x08: takes **kwargs


def _unwrapped(module: nn.Module) -> nn.Module:
    wrapped = wrapped_attribute(module)
    return _unwrapped(getattr(module, wrapped)) if wrapped else module


class _ModuleLoad:
    """The plan for one module."""

    def __init__(
        self, entry: ModuleEntry, plan: Plan, live: Live, saved: SavedModule, saved_name: str, raw: bool
    ) -> None:
        self.entry, self.root, self.plan, self.live, self.saved, self.raw = (
            entry.name,
            entry.value,
            plan,
            live,
            saved,
            raw,
        )
        self.weights, self.live_metadata = entry.weights()
        self.modules = {name: module for name, _, module in submodules(self.root)}
        self.shapes = {name: live_shape(value) for name, value in self.weights.items()}
        self.unset = self._unset_buffers()
        tied = defaultdict(list)
        for name, value in self.weights.items():
            if isinstance(value, Tensor):
                tied[id(value)].append(name)
        self.ties = [names for names in tied.values() if len(names) > 1]
        self.match: Match = match_weights(
            plan,
            entry.name,
            saved_name,
            saved.weights,
            {**self.shapes, **dict.fromkeys(self.unset)},
            ties=self.ties,
            roots=entry.copy_roots(live),
            wrapped=raw,
        )
        self.match.missing = [name for name in self.match.missing if name in self.weights]
        self.saved_metadata = {self.match.translate(dotted(k, "_"))[:-2]: v for k, v in saved.metadata.items()}
        self.saved_modules = {"", *all_prefixes(self.match.saved)}

    def _unset_buffers(self) -> set[str]:
        """Buffers that are None or empty until the first batch, and so take any shape."""
        return {
            dotted(name, key)
            for name, module in self.modules.items()
            for key, buffer in module._buffers.items()
            if (buffer is None or live_shape(buffer) == (0,)) and key not in module._non_persistent_buffers_set
        }

    def metadata(self, name: str) -> Any:
        if name in self.saved_metadata or name in self.saved_modules:
            return self.saved_metadata.get(name, {} if self.raw else _FIRST_VERSION)
        return self.live_metadata.get(name, {})

    def add_steps(self) -> None:
        match = self.match
        values = self._values()
        owned = {id(t) for m in self.modules.values() for t in (*m._parameters.values(), *m._buffers.values())}
        indirect = [
            name
            for name, value in values.items()
            if name in self.weights and (id(self.weights[name]) not in owned or is_lazy(self.weights[name]))
        ]
        unmatched = [*match.missing, *match.unexpected, *match.misshapen]
        migrating = [name for name, now in self.live_metadata.items() if self.metadata(name) != now]
        irregular = all_prefixes([*indirect, *unmatched, *migrating, *self.unset])
        hooked = {part.name: part for part in find_hooked(self.root, {"", *irregular} if irregular else ())}

        def part_of(name: str) -> str | None:
            return next((p for p in (*prefixes(name), "") if p in hooked), None) if hooked else None

        if any(part_of(name) is None for name in indirect):
            hooked = {"": Hooked("", _unwrapped(self.root), top=True)}
        routed: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for name, value in values.items():
            routed[part_of(name)][name] = value
        for name in match.skipped.intersection(self.weights):
            if (part := part_of(name)) is not None and not is_lazy(self.weights[name]):
                routed[part][name] = self.weights[name]
        troubled = defaultdict(list)
        for name in unmatched:
            troubled[part_of(name)].append(name)
        for part, names in troubled.items():
            if part is not None:
                self._rehearse(hooked[part], routed[part], names)
        judge(self.plan, self.entry, match, self.shapes, qualify=len(self.live.of_kind("module")) > 1)
        self._add_direct_step({n: v for n, v in routed.pop(None, {}).items() if n in self.weights or n in self.unset})
        for part, some in routed.items():
            self._add_hooked_step(hooked[str(part)], some)
        self._add_training_step(values)

    def _values(self) -> dict[str, Any]:
        """What each name is to be loaded with."""
        values, note = dict(self.match.saved), self.plan.note
        for name, value in self.match.saved.items():
            tensor = self.weights.get(name)
            if not isinstance(tensor, Tensor):
                continue
            if not isinstance(value, (LazyTensor, Tensor)):
                if name.endswith("_extra_state"):
                    continue
                del values[name]
                if value is not None:
                    self.plan.refuse(self.entry, "is a tensor here, but not in the checkpoint", names=[name])
                elif not is_lazy(tensor):
                    note("missing", self.entry, name, "was not initialised when saved; keeps its live value", warn=True)
                continue
            self.live.claims[place_of(tensor)] = value
            self.plan.note_cast(self.entry, name, value.dtype, tensor.dtype)
            if tensor.is_meta:
                note("missing", self.entry, name, "is on the meta device, which holds no values", warn=True)
            if name in self.match.resized:
                values[name] = overlay(tensor, value)
            elif value.shape == (1,) and self.shapes[name] == ():  # Torch had no scalars before 0.4.
                values[name] = shaped_like(tensor, value)
        for tied in self.ties:
            first, *others = [name for name in tied if name in values] or [""]
            for name in others:
                pair = [self.match.saved[first], self.match.saved[name]]
                if pair[0] is not pair[1] and not identical(*realize(pair)):
                    note(
                        "tie",
                        self.entry,
                        name,
                        f"is tied to {first} but was saved with other values; dropped",
                        warn=True,
                    )
                values[name] = values[first]
        return values

    def _rehearse(self, part: Hooked, values: dict[str, Any], unmatched: list[str]) -> None:
        outcome = part.rehearse(realize(values), self.metadata)
        if outcome is None:
            return
        match, (missing, unexpected), tried = self.match, outcome, set(unmatched)
        missing = [name for name in missing if name in tried or name in values]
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
                if name in self.unset and value is not None:
                    self._make_buffer(name, value)
                elif value is not None:
                    targets[id(self.weights[name])] = value, self.weights[name]
            copy_into(list(targets.values()))

        self.plan.steps.append(Step(self.entry, apply))

    def _make_buffer(self, name: str, value: Any) -> None:
        path, _, key = name.rpartition(".")
        module, buffer = self.modules[path], self.weights.get(name)
        if buffer is not None:
            buffer.data = realize(value).to(buffer)
        else:
            neighbour = next(chain(module.parameters(), module.buffers(), self.root.parameters()), None)
            setattr(module, key, realize(value).to("cpu" if neighbour is None else neighbour.device))

    def _add_hooked_step(self, part: Hooked, values: dict[str, Any]) -> None:
        def apply() -> None:
            ready = realize({name: value for name, value in values.items() if not is_sharded(self.weights.get(name))})
            for name, value in values.items():
                if name not in ready:
                    ready[name] = torch.empty_like(self.weights[name].detach())
                    copy_into([(value, ready[name])])
                elif name in self.unset and isinstance(ready[name], Tensor) and ready[name].numel():
                    self._make_buffer(name, ready[name])
            part.load(ready, self.metadata)

        self.plan.steps.append(Step(self.entry, apply, backup=part.backup if part.runs_user_code else None))

    def _add_training_step(self, values: dict[str, Any]) -> None:
        """`requires_grad` is compared, and gradients become what they were."""
        if self.saved.frozen is None:
            return
        frozen = set(map(self.match.translate, self.saved.frozen))
        grads = {self.match.translate(name): grad for name, grad in self.saved.grads.items()}
        parameters = {}
        for name in values:
            tensor = self.weights.get(name)
            if isinstance(tensor, nn.Parameter):
                parameters[id(tensor)] = tensor, grads.get(name) if tensor.requires_grad else None
                if tensor.requires_grad == (name in frozen):
                    states = ("frozen", "trainable") if tensor.requires_grad else ("trainable", "frozen")
                    self.plan.note(
                        "requires-grad", self.entry, name, "was {} when saved and is {} here".format(*states), warn=True
                    )

        def apply() -> None:
            for tensor, grad in parameters.values():
                restore_grad(tensor, grad)

        self.plan.steps.append(Step(self.entry, apply))
