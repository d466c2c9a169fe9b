"""Modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._compat.modules import EXTRA_STATE, buffers_of, parameters_of, versions_of
from ..._errors import UserCodeError, user_code
from ..._format.snapshot import Saved, SavedModule
from ..._generators import preserved
from ..._graph import Claims
from ..._graph.wrappers import clean_parameters, key_cleaner, submodules, unwrapped
from ..._plan.names import Globs, dotted
from ..._plan.plan import Plan
from ..._plan.problems import Problem, argument
from ..attributes import claim_attributes
from ..base import Assign, Live, Load, Shapes, WeightsEntry, is_named
from ..gradients import capture_grads
from ..parameters import live_shape
from ..weights import Weights
from .frozen import unchanged_base
from .load import FIRST_VERSION, plan_module
from .parallel import lost_by_wrappers, plan_wrappers, unsynced_passes
from .routing import state_dict_of


class ModuleEntry(WeightsEntry):
    kind = "module"
    saves_its_parts = False
    value: nn.Module

    def __init__(self, name: str, value: nn.Module, assign: Assign = lambda value: None) -> None:
        super().__init__(name, value, assign)
        self.base: Mapping[str, str] = {}  # The parameters' fingerprints, if it was registered through `trainable`.

    @staticmethod
    def accepts(value: object) -> bool:
        return isinstance(value, nn.Module)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        buffers = []
        for name, _, module in submodules(self.value):
            prefix = f"{self.name}/{name}." if name else f"{self.name}/"
            yield from [(prefix + key, tensor) for key, tensor in parameters_of(module).items() if tensor is not None]
            buffers += [(prefix + key, tensor) for key, tensor in buffers_of(module).items() if tensor is not None]
        yield from ((name, buffer) for name, buffer in buffers if buffer.requires_grad and buffer.is_leaf)

    def owned(self) -> Iterable[Any]:
        return self.weights()[0].values()

    def shapes(self, live: Live) -> Shapes:
        return {name: live_shape(value) for name, value in self.weights()[0].items()}

    def weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dict and its metadata, under names without wrappers' segments."""
        raw = state_dict_of(self.value)
        clean = key_cleaner(self.value)
        metadata = {clean(dotted(path, "_"))[:-2]: value for path, value in (versions_of(raw) or {}).items()}
        return {clean(key): value for key, value in raw.items()}, metadata

    def claim(self, claims: Claims, captured: SavedModule | None) -> None:
        weights = self._weights_if_ready() if captured is None else captured.weights
        for prefix, _, module in submodules(self.value):
            for key, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
                name = dotted(prefix, key)
                if tensor is not None and (name in weights or (captured is not None and name in captured.base)):
                    claims.weights[f"{self.name}/{name}"] = tensor
            if (extra := dotted(prefix, EXTRA_STATE)) in weights and captured is not None:
                claim_attributes(claims, module, weights[extra])
        claims.cover(value for name, value in weights.items() if f"{self.name}/{name}" not in claims.weights)

    def _weights_if_ready(self) -> dict[str, Any]:
        """Some modules have no state dict to show before their first batch."""
        try:
            with preserved(), user_code():
                return self.weights()[0]
        except UserCodeError:
            return dict(clean_parameters(self.value))

    def capture(self, live: Live) -> SavedModule:
        weights, metadata = self.weights()
        base = unchanged_base(weights, self.base) if live.trims_base else {}
        stored = {name: value for name, value in weights.items() if name not in base}
        tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
        grads, lost, doubts = capture_grads(tensors, live.grads)
        if grads and _is_in_unregistered_window(live):
            lost[""] = "was saved inside an Accelerator's accumulation window; register it with accelerator=accelerator"
        return SavedModule(
            {name: None if is_lazy(value) else value for name, value in stored.items()},
            {name: dict(value) for name, value in metadata.items() if value != FIRST_VERSION},
            [name for name, value in tensors.items() if isinstance(value, nn.Parameter) and not value.requires_grad],
            grads,
            base=base,
            lost=lost | lost_by_wrappers(self.value, live),
            unsynced=unsynced_passes(self.value),
            doubts=doubts,
        )

    def is_named_by(self, globs: Globs, live: Live) -> bool:
        roots = self.copy_roots(live)
        hits = [globs.weight(self.name, name, roots) for name in self.weights()[0]]  # All, so that each glob is tried.
        return globs.entry(self.name) or any(hits)

    def note_fresh(self, plan: Plan, load: Load, *, skipped: bool) -> None:
        names = self.weights()[0]
        wanted = [name for name in names if not plan.skip.weight(self.name, name)]
        if skipped or (names and not wanted):
            super().note_fresh(plan, load, skipped=True)
        elif wanted and (plan.options.strict or len(load.live.of(ModuleEntry)) == 1):
            cure = f"start it fresh with {argument('skip', self.name)}, or name its source with rename"
            plan.problems.append(Problem(self.name, "is not in the checkpoint", cure, [], {"skip": [self.name]}))
        elif wanted:
            super().note_fresh(plan, load, skipped=False)

    def plan(self, plan: Plan, load: Load) -> Weights:
        source = self.source(plan, load)
        saved = None if source is None else self._as_module(plan, source.saved)
        if source is None or saved is None:
            return Weights(skipped={f"{self.name}/{name}" for name in self.weights()[0]})
        plan_wrappers(plan, self.name, self.value, saved.unsynced, load.live)
        others = [other for other in load.live.of(ModuleEntry) if other is not self]
        weights = plan_module(self, others, self.copy_roots(load.live), plan, load, saved, source)
        if source.joined:  # A pickled optimizer names its parameters by the state dicts that they came from.
            weights.targets.update({key.replace(".", "/", 1): f"{self.name}/{key}" for key in saved.weights})
        return weights

    def _as_module(self, plan: Plan, saved: Saved) -> SavedModule | None:
        if isinstance(saved, SavedModule):
            return saved
        value = saved.content
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return SavedModule(dict(value), dict(versions_of(value) or {}))
        plan.refuse(self.name, f"is a module, but a {type(value).__name__} was saved under its name")
        return None

    def copy_roots(self, live: Live) -> list[str]:
        """The children that are copies of a whole model, as in an EMA, so that `rename` and globs reach into them."""
        others = {type(unwrapped(entry.value)) for entry in live.of(ModuleEntry) if entry is not self}
        children = dict(unwrapped(self.value).named_children())
        averaged = children.keys() == {"module"}
        return [name for name, child in children.items() if averaged or type(unwrapped(child)) in others]


def _is_in_unregistered_window(live: Live) -> bool:
    """Only the `Accelerator` counts the batches of an accumulation window."""
    values = [entry.value for entry in live.entries.values()]
    in_window = any(is_named(v, "AcceleratedOptimizer") and not v.gradient_state.sync_gradients for v in values)
    return in_window and not any(is_named(value, "Accelerator") for value in values)
