"""The plan for one module."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._format.lazy import LazyTensor, realize
from ..._format.snapshot import SavedModule
from ..._format.tensors import dtype_name
from ..._format.tree import identical
from ..._graph.wrappers import submodules
from ..._plan.names import all_prefixes, dotted
from ..._plan.plan import Binding, Plan, Step
from ..base import Load
from ..doubts import check_after_load, note_doubts
from ..gradients import restore_grad
from ..inplace import overlay, plan_materializing, shaped_like
from ..weights import Weights
from .advice import judge
from .frozen import Fingerprint, check_base
from .layout import Layout
from .matching import Match, match_weights
from .routing import Routing
from .version1 import compare_constants, plan_non_persistent

FIRST_VERSION = {"version": 1}  # The metadata that a snapshot leaves out.


class LiveModule(Protocol):
    """What the plan needs of a module's entry."""

    name: str
    value: nn.Module

    def weights(self) -> tuple[dict[str, Any], dict[str, Any]]: ...


def plan_module(
    entry: LiveModule,
    others: Sequence[LiveModule],
    roots: list[str],
    plan: Plan,
    load: Load,
    saved: SavedModule,
    source: Binding,
) -> Weights:
    """`others` are the state's other modules, and `roots` the children of this one that are copies of those."""
    foreign = saved is not source.saved  # A state dict as another tool wrote it.
    layout = Layout(entry.name, entry.value, *entry.weights())
    unset = layout.buffers.unset(saved)
    match = match_weights(
        plan,
        entry.name,
        source.name,
        saved.weights | {name: Fingerprint(text) for name, text in saved.base.items()},
        layout.shapes | dict.fromkeys(unset),
        ties=layout.ties,
        roots=roots,
        wrapped=foreign,
        skipped_elsewhere=_skipped_elsewhere(plan, layout, others),
    )
    match.missing = [name for name in match.missing if name in layout.weights and name not in source.left_out]
    base = {name: value for name, value in match.saved.items() if isinstance(value, Fingerprint)}
    check_base(plan, entry.name, layout.weights, base)

    is_cast = _is_cast(layout, match)
    retyped = set() if foreign or is_cast else layout.buffers.retyped(layout.weights, match.saved) - match.resized
    values, non_persistent = _values(plan, layout, match, retyped), match.chosen(saved.buffers)
    _plan_meta(plan, layout, match, [*values, *non_persistent])
    remade = {name: name not in retyped for name in unset | retyped}
    routing = Routing(plan, layout, match, _saved_metadata(layout, match, saved, foreign), remade)
    routing.add_steps(values, kept={*match.skipped, *base})
    judge(plan, entry.name, match, layout.shapes, rivals=lambda: (n for other in others for n in other.weights()[0]))
    _plan_training(plan, layout, match, saved, [*values, *base], load)
    plan_non_persistent(plan, entry.name, layout.buffers, non_persistent, match.saved, keep_dtype=is_cast)
    if load.live.rank == load.saved_rank == 0 and not is_cast:  # The fingerprints are the first rank's.
        compare_constants(plan, entry.name, layout.buffers, match.chosen(saved.constants), load.live.restored)
    return match.weights


def _saved_metadata(layout: Layout, match: Match, saved: SavedModule, foreign: bool) -> Callable[[str], Any]:
    """Gives the version of a submodule as it was saved, or the live one's if it is new."""
    unstated = dict.fromkeys(["", *all_prefixes(match.saved)], {} if foreign else FIRST_VERSION)
    stated = {match.translate(dotted(name, "_"))[:-2]: value for name, value in saved.metadata.items()}
    by_name = layout.metadata | unstated | stated
    return lambda name: by_name.get(name, {})


def _skipped_elsewhere(plan: Plan, layout: Layout, others: Sequence[LiveModule]) -> set[str]:
    """This module may be part of another entry too, under whose names a glob skips its weights."""
    found: set[str] = set()
    for outer in others if plan.options.skip else ():
        for prefix, _, module in submodules(outer.value):
            if module is layout.root and not plan.skip.entry(outer.name):
                found |= {name for name in layout.weights if plan.skip.weight(outer.name, dotted(prefix, name))}
    return found


def _is_cast(layout: Layout, match: Match) -> bool:
    """Whether the code has given a parameter another dtype."""
    pairs = ((layout.weights.get(name), saved) for name, saved in match.saved.items() if isinstance(saved, LazyTensor))
    return any(isinstance(live, nn.Parameter) and live.dtype != saved.dtype for live, saved in pairs)


def _values(plan: Plan, layout: Layout, match: Match, retyped: Collection[str]) -> dict[str, Any]:
    """What each name is to be loaded with."""
    entry, values = layout.entry, {n: value for n, value in match.saved.items() if not isinstance(value, Fingerprint)}
    for name, value in list(values.items()):
        tensor = layout.weights.get(name)
        if not isinstance(tensor, Tensor):
            continue
        if not isinstance(value, (LazyTensor, Tensor)):
            if name.endswith("_extra_state"):
                continue
            del values[name]
            if value is not None:
                plan.refuse(entry, "is a tensor here, but not in the checkpoint", names=[name])
            elif not is_lazy(tensor):
                plan.note("missing", entry, name, "was not initialised when saved; keeps its live value", warn=True)
            continue
        match.weights.written[f"{entry}/{name}"] = tensor, value
        if name in retyped:
            plan.note("retyped", entry, name, f"takes the dtype that it had, {dtype_name(value.dtype)}", exact=True)
        else:
            plan.note_cast(entry, name, value.dtype, tensor.dtype, trained=True)
        if name in match.resized:
            values[name] = overlay(tensor, value)
        elif value.shape == (1,) and layout.shapes[name] == ():  # Torch had no scalars before 0.4.
            values[name] = shaped_like(tensor, value)
    for tied in layout.ties:
        first, *others = [name for name in tied if name in values] or [""]
        for name in others:
            pair = [match.saved[first], match.saved[name]]
            if pair[0] is not pair[1] and not identical(*realize(pair)):
                plan.note("tie", entry, name, f"is tied to {first} but was saved with other values; dropped", warn=True)
            values[name] = values[first]
    return values


def _plan_meta(plan: Plan, layout: Layout, match: Match, loaded: list[str]) -> None:
    tensors = dict(layout.tensors(with_attributes=True))
    needed = {name: tensor for name, tensor in tensors.items() if not match.is_left_out(name)}
    plan_materializing(plan, layout.entry, needed, (tensors.get(name) for name in loaded if name not in match.resized))


def _plan_training(plan: Plan, layout: Layout, match: Match, saved: SavedModule, loaded: list[str], load: Load) -> None:
    """`requires_grad` is compared, and gradients become what they were."""
    if saved.frozen is None:
        return
    frozen = set(map(match.translate, [*saved.frozen, *saved.base]))
    grads = {match.translate(name): grad for name, grad in saved.grads.items()}
    restored = {}
    for name in loaded:
        tensor = layout.weights.get(name)
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad == (name in frozen):
            was, now = ("frozen", "trainable") if tensor.requires_grad else ("trainable", "frozen")
            plan.note("requires-grad", layout.entry, name, f"was {was} when saved and is {now} here", warn=True)
            grads.pop(name, None)
        if isinstance(tensor, nn.Parameter) or (name in grads and isinstance(tensor, Tensor)):
            restored[tensor] = name
    saved_doubts = {match.translate(name): doubt for name, doubt in saved.doubts.items()}
    doubts = {tensor: saved_doubts[name] for tensor, name in restored.items() if name in saved_doubts}
    note_doubts(plan, layout.entry, doubts.values())

    def apply() -> None:
        for tensor, name in restored.items():
            restore_grad(tensor, grads.get(name), zeros=name in grads, in_graph=load.live.has_cuda_graph)
        check_after_load(layout.entry, restored, doubts)

    plan.steps.append(Step(layout.entry, apply))
