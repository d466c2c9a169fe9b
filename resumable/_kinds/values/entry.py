"""Plain data, tensors, arrays and loose parameters."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ..._format.codec import MAX_DEPTH, as_record, is_storable_container
from ..._format.lazy import LazyTensor
from ..._format.snapshot import SavedValue
from ..._format.tree import children, is_flat
from ..._plan.plan import Plan, Step
from ..._plan.problems import Problem, argument, describe_shapes
from ..aliases import offset_of_part
from ..base import Entry, Live
from ..inplace import copy_into, grad_of, overlay, restore_grad
from ..rebuild import Path, Rebuild
from .copies import Copies


class ValueEntry(Entry):
    """Whatever no other kind accepts. It lasts as long as its name, whatever is assigned to that."""

    kind = "value"

    def __init__(self, name: str, value: Any, assign: Callable[[Any], None]) -> None:
        super().__init__(name, value, assign)
        self._registered = set(_key_paths(value))

    @staticmethod
    def accepts(value: Any) -> bool:
        return True

    def capture(self, live: Live) -> SavedValue:
        value = self.value
        if isinstance(value, (dict, list)) and not is_storable_container(value) and as_record(value) is None:
            value = dict(value) if isinstance(value, dict) else list(value)  # Refilled in place, it keeps its class.
        removed = self._registered.difference(_key_paths(value)) if self._registered else ()
        return SavedValue(value, sorted(removed, key=repr), views=dict(_view_paths(value)))

    def plan_fresh(self, plan: Plan, live: Live, *, skipped: bool) -> None:
        if self.name in ("epoch", "step") and not skipped:  # Always there, so not a sign that the user relies on them.
            plan.note("missing", self.name, "", f"not in the checkpoint; stays at {self.value}")
        elif self.value is not None:
            super().plan_fresh(plan, live, skipped=skipped)

    def plan(self, plan: Plan, live: Live, saved: SavedValue, saved_name: str) -> None:
        copies = Copies(plan, live, self.name)
        value = copies.follow(saved.value, self.value)
        kept, views = self._registered - _revived(plan, set(saved.removed)), _revived(plan, saved.views)
        rebuild = Rebuild(plan, self.name, value, self.value, live.claims, kept=kept, views=views, guides=copies.guides)
        plan.steps.append(Step(self.name, lambda: self.assign(rebuild())))


def _revived(plan: Plan, paths: Any) -> Any:
    """A path may hold enum members and named tuples."""
    return Rebuild(plan, "", paths, None)()


def _view_paths(value: Any, path: Path = ()) -> Iterator[tuple[Path, int]]:
    if (offset := offset_of_part(value)) is not None:
        yield path, offset
    elif len(path) >= MAX_DEPTH or (isinstance(value, list) and is_flat(value)):
        return
    for key, item in children(as_record(value) or value) or ():
        if item is not value:
            yield from _view_paths(item, (*path, key))


def _key_paths(value: Any, path: Path = ()) -> Iterator[Path]:
    mapping = vars(value) if isinstance(value, (Namespace, SimpleNamespace)) else value
    if isinstance(mapping, dict) and len(path) < MAX_DEPTH:
        for key, item in mapping.items():
            yield (*path, key)
            if item is not value:
                yield from _key_paths(item, (*path, key))


class ParameterEntry(Entry):
    """A trainable tensor outside any module. An optimizer holds it, so it is never rebound."""

    kind = "value"
    phase = 0

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield self.name, self.value

    def capture(self, live: Live) -> SavedValue:
        return SavedValue(self.value, grad=grad_of(self.value) if live.grads else None)

    def plan_fresh(self, plan: Plan, live: Live, *, skipped: bool) -> None:
        if skipped:
            plan.weights.skipped.add(self.name)
        super().plan_fresh(plan, live, skipped=skipped)

    def plan(self, plan: Plan, live: Live, saved: SavedValue, saved_name: str) -> None:
        value, tensor = saved.value, self.value
        if value is None:
            return self.plan_fresh(plan, live, skipped=False)
        if not isinstance(value, LazyTensor):
            return plan.refuse(self.name, f"is a parameter, but a {type(value).__name__} was saved under its name")
        plan.weights.targets[saved_name], plan.weights.saved[self.name] = self.name, value
        plan.note_cast(self.name, "", value.dtype, tensor.dtype)
        if value.shape != tensor.shape:
            detail, same_rank = describe_shapes(value.shape, tensor.shape), len(value.shape) == tensor.dim()
            if not plan.resize.entry(self.name) or not same_rank:
                name = "resize" if same_rank else "skip"
                cure = f"keep the overlap with {argument(name, self.name)}, or " if same_rank else ""
                cure += f"start it fresh with {argument('skip', self.name)}"
                return plan.problems.append(Problem(self.name, detail, cure, [], {name: [self.name]}))
            plan.note("resized", self.name, "", f"{detail}; the overlap is kept")
            plan.weights.resized.add(self.name)
            value = overlay(tensor, value)

        def apply() -> None:
            copy_into([(value, tensor)])
            restore_grad(tensor, saved.grad if tensor.requires_grad else None)

        return plan.steps.append(Step(self.name, apply))
