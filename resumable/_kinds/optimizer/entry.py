"""Optimizers, with their state keyed by parameter name."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._errors import UnsupportedError
from ..._format.snapshot import SavedOptimizer
from ..._format.tensors import axis_order, dtype_name
from ..._graph import Claims
from ..._plan.plan import Plan, Step
from ..attributes import claim_attributes
from ..base import AfterWeights, Assign, Entry, Live, Shapes
from ..parameters import Parameters, Slot, live_shape
from ..rebuild import Rebuild
from ..steps import watch
from .context import Context
from .load import OptimizerLoad
from .nameless import Candidates, is_torch_layout, name_state, odd_optimizer_form
from .own import back_up_optimizer, has_own_loader, own_state, run_own_loader
from .parts import Part, is_optimizer
from .references import References
from .resize import SCALARS
from .settings import Origins, settings_of


class OptimizerEntry(Entry):
    kind = "optimizer"

    accepts = staticmethod(is_optimizer)

    def __init__(self, name: str, value: Any, assign: Assign = lambda value: None, *, is_held: bool = True) -> None:
        super().__init__(name, value, assign)
        self.part = Part.of(value)
        optimizers = {id(one): one for part in self.part.walk() for one in (part.optimizer, part.stepper)}
        # First, since a watch must find the gradients as unread as they were.
        self.watches = list(filter(None, map(watch, optimizers.values()))) if is_held else []
        self.origins = Origins(self.part)
        self.observe()
        self.loose: dict[str, Tensor] = {}  # By name, its parameters that a plain object holds. The walk stores those.

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.loose.items())

    def observe(self, *, again: bool = False) -> None:
        if again or not self.origins.knows_all_groups(self.part):
            anonymous = Parameters((str(index), parameter) for index, parameter in enumerate(self.part.parameters()))
            self.origins.observe(self.part, References(self.part, anonymous).to_saved, again=again)

    def shapes(self, live: Live) -> Shapes:
        return {s.name: live_shape(s.tensor) for p in self.part.parameters() for s in live.parameters.slots(p)}

    def is_sharded(self) -> bool:
        return self.part.partial

    def claim(self, claims: Claims, captured: SavedOptimizer | None) -> None:
        loose = set(map(id, self.loose.values()))
        for part in self.part.walk():
            weights = [parameter for parameter in part.parameters() if id(parameter) not in loose]
            if part.partial:
                claims.close(part.optimizer)
            claims.hide(part.optimizer, "state", "defaults")
            claims.close(part.state)
            claims.cover(weights)  # A flat buffer comes back with the weights that are views of it.
            for parameter in weights:
                claims.hide(parameter, "grad")
            for group in part.groups:
                claims.hide(group, *(group.keys() - {"params"}))
        if captured is not None and isinstance(captured.own, Mapping):
            claim_attributes(
                claims, self.part.optimizer, {k: v for k, v in captured.own.items() if k != "param_groups"}
            )

    def capture(self, live: Live) -> SavedOptimizer:
        self.observe()
        if self.part.partial and live.group is not None:
            members = dist.get_process_group_ranks
            if not set(members(self.value.process_group)) <= set(members(live.group)):
                raise UnsupportedError(
                    f"Cannot store {self.name}: its state is spread over more ranks than process_group has. Pass the "
                    "optimizer's own group. Nothing was written."
                )
        references = References(self.part, live.parameters, refuses=True)
        saved = self._capture(self.part, live.parameters, references)
        saved.own = references.to_saved(own_state(self.part))
        return saved

    def _capture(self, part: Part, parameters: Parameters, references: References) -> SavedOptimizer:
        saved = SavedOptimizer({}, [], type=part.type, partial=part.partial)
        for index, group in enumerate(part.groups):
            names = []
            for position, parameter in enumerate(group["params"]):
                slots = parameters.slots(parameter)
                if not slots:
                    raise UnsupportedError(
                        f"Cannot store {self.name}: parameter {position} of group {index}, of shape "
                        f"{list(live_shape(parameter) or ())}, belongs to no entry and so has no name. Register it or "
                        "its module, as in ResumableState(model, optimizer, criterion=criterion). If a layer was "
                        "replaced after the optimizer was built, build the optimizer again. Nothing was written."
                    )
                state = references.to_saved(part.state.get(parameter))
                for slot in slots:
                    names.append(slot.name)
                    saved.parameters[slot.name] = _describe(slot.tensor, parameters.names(slot.tensor)[1:])
                    if state:
                        saved.state[slot.name] = state if slot.tensor is parameter else self._unfused(slot, state)
            built = self.origins.origin(part, index)
            settings = settings_of(group, references.to_saved)
            saved.groups.append(
                {"params": names, "settings": settings, "built": built.values, "unknown": built.unknown}
            )
        saved.shared = references.to_saved({k: v for k, v in part.state.items() if not isinstance(k, Tensor)})
        saved.inner = {name: vars(self._capture(inner, parameters, references)) for name, inner in part.inner().items()}
        return saved

    def _unfused(self, slot: Slot, state: dict[Any, Any]) -> dict[Any, Any]:
        """One parameter's part of a fused buffer's state."""
        part: dict[Any, Any] = {}
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == slot.owner.shape and key not in SCALARS:
                part[key] = slot.view(value.contiguous())
            elif isinstance(value, Tensor) and value.numel() == 1:
                part[key] = value.clone()  # Unfused, each parameter counts its own steps.
            elif value is None or isinstance(value, (bool, int, float, str)):
                part[key] = value
            else:
                raise UnsupportedError(
                    f"Cannot store {self.name}: the {key} of a fused buffer cannot be split among its parameters. "
                    "Register the buffer itself as an entry. Nothing was written."
                )
        return part

    def plan(self, plan: Plan, load: AfterWeights, planned: Collection[int]) -> OptimizerLoad | None:
        """`planned` are the ids of the groups that other entries have planned."""
        if (source := self.source(plan, load)) is None:
            return None
        self.observe()
        saved, raw, ambiguous = source.saved, False, set[str]()
        if not isinstance(saved, SavedOptimizer):
            if not is_torch_layout(saved.content):
                self._plan_own_layout(plan, saved.content)
                return None
            if fault := odd_optimizer_form(saved.content, self.part):
                plan.refuse(self.name, fault)
                return None
            (saved, ambiguous), raw = name_state(plan, self.name, saved.content, self._candidates(load)), True
        references = References(self.part, load.live.parameters)
        context = Context(self.name, plan, load.live, load.weights, saved, references, load.bindings, raw, ambiguous)
        loading = OptimizerLoad(context, self.part, self.origins, planned)
        loading.add_steps()
        return loading

    def _plan_own_layout(self, plan: Plan, state: object) -> None:
        if not isinstance(state, Mapping) or not has_own_loader(self.part):
            plan.refuse(self.name, "is an optimizer, but what was saved under its name has no state and param_groups")
            return
        plan.note("assumed", self.name, "", "has a layout of its own, and is taken to be in the live order")
        rebuild, backup = Rebuild(plan, self.name, state, None), partial(back_up_optimizer, self.part)
        plan.steps.append(Step(self.name, lambda: run_own_loader(self.part, rebuild(), {}), backup=backup))

    def _candidates(self, load: AfterWeights) -> Candidates:
        live, parameters = load.live, load.live.parameters
        labels = {name: parameters.primary(name) for name in parameters.by_name}
        shapes = {}
        for name in dict.fromkeys(labels.values()):
            weight = load.weights.saved.get(name)
            shapes[name] = live_shape(parameters.by_name[name]) if weight is None else tuple(weight.shape)
        for group in self.part.groups:
            for label, parameter in zip(group.get("param_names", ()), group["params"], strict=False):
                if names := parameters.names(parameter):
                    labels[label] = names[0]
        trainable = [name for name in shapes if parameters.by_name[name].requires_grad]
        sizes = [len(group["params"]) for group in self.part.groups]
        return Candidates(shapes, list(self.shapes(live)), sizes, trainable, labels, self.part.builtin, load.weights)


def _describe(parameter: Tensor, aliases: list[str]) -> dict[str, Any]:
    spec: dict[str, Any] = {"dtype": dtype_name(parameter.dtype)}
    if (shape := live_shape(parameter)) is not None:
        spec["shape"] = shape
        if order := axis_order(parameter):
            spec["order"] = order
    return spec | {"aliases": aliases} if aliases else spec
