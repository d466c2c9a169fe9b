"""The global random generators, and single ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_64_intdigest

from .._compat.accelerators import run_queued_seeds_first
from .._format.lazy import realize
from .._format.snapshot import SavedRandom, SavedValue
from .._format.tensors import is_sharded
from .._generators import (
    blank,
    family,
    get_spawning,
    get_state,
    global_generators,
    is_generator,
    seed,
    set_spawning,
    set_state,
)
from .._graph.wrappers import submodules
from .._plan.plan import Plan, Step
from .base import AfterWeights, IndependentEntry, Live, Load, is_named
from .module.entry import ModuleEntry

_ACCELERATORS = ("cuda", "xpu")
_BAD_STATE = (TypeError, ValueError, RuntimeError, LookupError, OverflowError)


class GeneratorEntry(IndependentEntry):
    kind = "random"

    accepts = staticmethod(is_generator)

    def generators(self) -> dict[str, Any]:
        return {family(self.value): self.value}

    def capture(self, live: Live) -> SavedRandom:
        states = {name: get_state(generator) for name, generator in self.generators().items()}
        spawning = get_spawning(self.value)
        return SavedRandom(states if spawning is None else {**states, "spawning": spawning})

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedRandom | SavedValue) -> None:
        live, writer, saved_name = load.live, load.saved_rank, load.bindings[self.name].name
        if writer != live.rank and live.group is None:
            detail = f"was saved by rank {writer}, so rank {live.rank} keeps its own; process_group saves every rank's"
            return plan.note("rank", self.name, "", detail, warn=True)
        # One stream on two ranks would repeat dropout and noise, unless the ranks that saved it shared it too.
        shared = _is_tensor_parallel(live) if self.name == "rng" else saved_name in load.same_on_all_ranks
        salt = live.rank if writer != live.rank and not shared else None
        if salt is not None:
            plan.note("rank", self.name, "", f"rank {salt} has no saved state and gets a stream of its own")
        states = realize(saved.states) if isinstance(saved, SavedRandom) else {family(self.value): realize(saved.value)}
        if "spawning" in states and get_spawning(self.value) is not None and salt is None:
            plan.steps.append(Step(self.name, partial(set_spawning, self.value, states["spawning"]), last=True))
        return self._plan_states(plan, live, states, salt)

    def _plan_states(self, plan: Plan, live: Live, states: dict[str, Any], salt: int | None) -> None:
        for name, generator in self.generators().items():
            try:
                trial = blank(generator)
                set_state(trial, states[name])
            except _BAD_STATE:
                self._unfit(plan, name, saved=name in states)
                continue
            if salt is not None:
                _reseed(trial, salt)
            plan.steps.append(Step(self.name, partial(set_state, generator, get_state(trial)), last=True))

    def _unfit(self, plan: Plan, name: str, *, saved: bool) -> None:
        plan.refuse(self.name, "was saved by another kind of generator, or by one on another kind of device")


class GlobalRandomEntry(GeneratorEntry):
    is_built_by_code = False

    def generators(self) -> dict[str, Any]:
        return {family(generator): generator for generator in global_generators()}

    def capture(self, live: Live) -> SavedRandom:
        saved = super().capture(live)
        for name in _accelerators_in_use(live):
            backend = getattr(torch, name)
            count, current = (1, 0) if name == "mps" else (backend.device_count(), backend.current_device())
            saved.states[name] = {"current": current, **{i: backend.get_rng_state(f"{name}:{i}") for i in range(count)}}
        return saved

    def note_fresh(self, plan: Plan, load: Load, *, skipped: bool) -> None:
        if skipped or not load.foreign:
            super().note_fresh(plan, load, skipped=skipped)
        else:  # Most tools never save it, so it is no news worth a warning.
            plan.note("missing", self.name, "", "not in the checkpoint; random draws will differ")

    def _unfit(self, plan: Plan, name: str, *, saved: bool) -> None:
        detail = "its saved state is for another kind of generator" if saved else "not in the checkpoint"
        plan.note("missing", self.name, name, f"{detail}; its draws will differ", warn=saved)

    def _plan_states(self, plan: Plan, live: Live, states: dict[str, Any], salt: int | None) -> None:
        super()._plan_states(plan, live, states, salt)
        in_use = _accelerators_in_use(live)
        for entry, name in _rnns_with_cudnn_dropout(live, trained_on_cuda="cuda" in states):
            detail = (
                "cuDNN draws its dropout from a state that cannot be saved; stack single layers with nn.Dropout "
                "between them, or set torch.backends.cudnn.enabled = False"
            )
            plan.note("unsaved", entry, name, detail, warn=True)
        for name in (*_ACCELERATORS, "mps"):
            if name in states and getattr(torch, name).is_available():
                plan.steps.append(
                    Step(self.name, _accelerator_setter(name, states[name], name in in_use, salt), last=True)
                )
            elif name in states or name in in_use:
                detail = "saved, but there is no such device here" if name in states else "not in the checkpoint"
                plan.note("unused" if name in states else "missing", self.name, name, f"{detail}; draws will differ")


def _is_tensor_parallel(live: Live) -> bool:
    """Whether all ranks work on one batch, and so must draw the same dropout."""
    modules = (module for entry in live.of(ModuleEntry) for module in entry.value.modules())
    if live.group is None or any(is_named(module, "FSDPModule") for module in modules):
        return False
    meshes = [tensor.device_mesh for tensor in live.parameters.by_name.values() if is_sharded(tensor)]  # type: ignore[attr-defined]
    return any(mesh.ndim == 1 and mesh.size() == live.group.size() for mesh in meshes)


def _rnns_with_cudnn_dropout(live: Live, *, trained_on_cuda: bool) -> Iterator[tuple[str, str]]:
    """By entry and name. cuDNN seeds that dropout from CUDA's generator once, and again whenever a state is set."""
    moves_later = trained_on_cuda and torch.cuda.is_available()  # A model may be loaded first.
    if not torch.backends.cudnn.enabled:
        return
    for entry in live.of(ModuleEntry):
        for name, _, module in submodules(entry.value):
            has_dropout = isinstance(module, nn.RNNBase) and module.num_layers > 1 and module.dropout > 0
            if has_dropout and (moves_later or any(weight.is_cuda for weight in module.parameters())):
                yield entry.name, name


def _accelerators_in_use(live: Live) -> list[str]:
    """Found without initialising any."""
    names = [name for name in _ACCELERATORS if getattr(torch, name).is_initialized()]
    on_mps = torch.backends.mps.is_built() and any(tensor.is_mps for tensor in live.parameters.by_name.values())
    return [*names, "mps"] if on_mps else names


def _accelerator_setter(name: str, saved: dict[Any, Any], initialized: bool, salt: int | None) -> Callable[[], None]:
    def apply() -> None:
        backend = getattr(torch, name)
        if name != "mps" and not backend.is_initialized():
            run_queued_seeds_first(backend)
        was = saved.get("current", 0)
        now = backend.current_device() if initialized and name != "mps" else was
        # The stream follows the work to whichever device does it now. Before initialisation torch only queues this.
        for index in range(backend.device_count()):
            state = saved.get({now: was, was: now}.get(index, index))
            if state is not None:
                backend.set_rng_state(state, f"{name}:{index}")
        if salt is not None and was in saved:
            backend.manual_seed(xxh3_64_intdigest(saved[was].numpy().tobytes(), salt))

    return apply


def _reseed(generator: Any, salt: int) -> None:
    """Move to a stream that depends on the present state and on `salt`."""
    state = get_state(generator)
    data = state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(state).encode()
    seed(generator, xxh3_64_intdigest(data, salt))
