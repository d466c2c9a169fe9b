"""Loose parameters."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..._format.lazy import LazyTensor
from ..._format.snapshot import SavedValue
from ..._format.subclasses import plain_tensor
from ..._graph import Claims
from ..._plan.plan import Plan, Step
from ..._plan.problems import describe_shapes, other_shape
from ..base import Live, Load, WeightsEntry
from ..doubts import check_after_load, note_doubts
from ..gradients import USED_ONCE, capture_grads, restore_grad
from ..inplace import copy_into, overlay, plan_materializing
from ..weights import Weights


class ParameterEntry(WeightsEntry):
    """A trainable tensor outside any module. An optimizer holds it, so it is never rebound."""

    kind = "value"
    is_built_anew_when_replaced = False
    value: Tensor

    @staticmethod
    def accepts(value: object) -> bool:
        return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield self.name, self.value

    def claim(self, claims: Claims, captured: object) -> None:
        claims.weights[self.name] = self.value

    def capture(self, live: Live) -> SavedValue:
        grads, lost, doubts = capture_grads({"": self.value}, live.grads)
        grad, is_unsettled = grads.get(""), doubts.get("") == USED_ONCE
        if grads and grad is None and (live_grad := self.value.grad) is not None:  # Here None cannot stand for zeros.
            grad = live_grad if is_unsettled else torch.zeros_like(live_grad)  # A module's zero_grad does not clear it.
        return SavedValue(plain_tensor(self.value), grad=grad, lost=lost, doubts=doubts)

    def plan(self, plan: Plan, load: Load) -> Weights:
        source, tensor = self.source(plan, load), self.value
        if source is None or not isinstance(saved := source.saved, SavedValue):
            return Weights(skipped={self.name} if plan.skip.entry(self.name) else set())
        value = saved.value
        if not isinstance(value, LazyTensor):
            plan.refuse(self.name, f"is a parameter, but a {type(value).__name__} was saved under its name")
            return Weights()
        weights = Weights(
            targets={source.name: self.name}, saved={self.name: value}, written={self.name: (tensor, value)}
        )
        plan.note_cast(self.name, "", value.dtype, tensor.dtype, trained=True)
        plan_materializing(plan, self.name, {"": tensor}, [tensor] * (value.shape == tensor.shape))
        if value.shape != tensor.shape:
            if not plan.resize.entry(self.name) or len(value.shape) != tensor.dim():
                plan.problems.append(other_shape(self.name, self.name, [], [(value.shape, tensor.shape)]))
                return weights
            plan.note("resized", self.name, "", f"{describe_shapes(value.shape, tensor.shape)}; the overlap is kept")
            weights.resized.add(self.name)
            value = overlay(tensor, value)
        note_doubts(plan, self.name, saved.doubts.values())

        def apply() -> None:
            copy_into([(value, tensor)])
            restore_grad(tensor, saved.grad if tensor.requires_grad else None, in_graph=load.live.has_cuda_graph)
            check_after_load(self.name, [tensor], {tensor: saved.doubts[""]} if "" in saved.doubts else {})

        plan.steps.append(Step(self.name, apply))
        return weights
