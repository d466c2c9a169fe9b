"""The plan for one module: which weights are read straight into place, and which go through its hooks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._compat.modules import buffers_of, parameters_of
from ..._format.lazy import LazyTensor, realize
from ..._format.snapshot import SavedModule
from ..._format.tensors import copy_overlap, dtype_name, is_sharded
from ..._format.tree import identical, leaves
from ..._plan.names import all_prefixes, dotted, prefixes
from ..._plan.plan import Binding, Plan, Step
from ..aliases import has_memory
from ..base import Load
from ..gradients import restore_grad
from ..inplace import copy_into, overlay, shaped_like
from ..parameters import live_shape
from ..rebuild import Rebuild
from ..weights import Weights
from ..wrappers import submodules, unwrapped
from .advice import judge
from .buffers import Buffers, compare_constants, plan_non_persistent
from .frozen import Fingerprint, check_base
from .hooks import Hooked, find_hooked
from .matching import Match, match_weights
from .meta import plan_materializing

if TYPE_CHECKING:
    from .entry import ModuleEntry

FIRST_VERSION = {"version": 1}  # The metadata that a snapshot leaves out.


class ModuleLoad:
    def __init__(self, entry: ModuleEntry, plan: Plan, load: Load, saved: SavedModule, source: Binding) -> None:
        self.entry, self.root, self.plan, self.saved = entry.name, entry.value, plan, saved
        self.raw = saved is not source.saved  # A state dict as another tool wrote it.
        self.entries = list(load.live.entries.values())
        self.others = [other for other in load.live.of(type(entry)) if other is not entry]
        self.weights, self.live_metadata = entry.weights()
        self.buffers = Buffers(self.root)
        self.modules, self.is_first_rank = self.buffers.modules, load.live.rank == load.saved_rank == 0
        self.shapes = {name: live_shape(value) for name, value in self.weights.items()}
        self.lazy = {name for name, value in self.weights.items() if is_lazy(value)}
        self.unset = self._unset_buffers()
        tied = defaultdict(list)
        for name, value in self.weights.items():
            if isinstance(value, Tensor):
                tied[id(value)].append(name)
        self.ties = [names for names in tied.values() if len(names) > 1]
        self.match: Match = match_weights(
            plan,
            entry.name,
            source.name,
            saved.weights | {name: Fingerprint(text) for name, text in saved.base.items()},
            {**self.shapes, **dict.fromkeys(self.unset)},
            ties=self.ties,
            roots=entry.copy_roots(load.live),
            wrapped=self.raw,
            skipped_elsewhere=self._skipped_elsewhere(),
        )
        self.match.missing = [n for n in self.match.missing if n in self.weights and n not in source.left_out]
        self.base = {name: value for name, value in self.match.saved.items() if isinstance(value, Fingerprint)}
        self.is_cast = any(
            isinstance(live := self.weights.get(name), nn.Parameter)
            and getattr(value, "dtype", live.dtype) != live.dtype
            for name, value in self.match.saved.items()
        )
        self.retyped = set() if self.raw or self.is_cast else self._retyped_buffers()
        self.saved_metadata = {self.match.translate(dotted(k, "_"))[:-2]: v for k, v in saved.metadata.items()}
        self.saved_modules = {"", *all_prefixes(self.match.saved)}

    def _unset_buffers(self) -> set[str]:
        """Buffers that are absent, None or empty until the first batch, and so take any shape."""
        emptied = {name for name, value in self.saved.weights.items() if 0 in getattr(value, "shape", ())}
        return set(filter(self.buffers.has_room_for, self.saved.grown)) | {
            name
            for name, buffer in self.buffers.persistent.items()
            if buffer is None or 0 in (live_shape(buffer) or ()) or name in emptied
        }

    def _retyped_buffers(self) -> set[str]:
        """Buffers that training has given another dtype. A norm's statistics never change theirs but by a cast."""
        return {
            name
            for name, buffer in self.buffers.persistent.items()
            if has_memory(buffer)
            and isinstance(saved := self.match.saved.get(name), LazyTensor)
            and saved.dtype != self.weights.get(name, saved).dtype
            and name not in self.match.resized
            and not hasattr(self.buffers.owner(name), "track_running_stats")
        }

    def _skipped_elsewhere(self) -> set[str]:
        """This module may be part of another entry too, under whose names a glob skips its weights."""
        skip = self.plan.skip
        found: set[str] = set()
        for outer in self.others if self.plan.options.skip else ():
            for prefix, _, module in submodules(outer.value):
                if module is self.root and not skip.entry(outer.name):
                    found |= {name for name in self.weights if skip.weight(outer.name, dotted(prefix, name))}
        return found

    def metadata(self, name: str) -> Any:
        if name in self.saved_metadata or name in self.saved_modules:
            return self.saved_metadata.get(name, {} if self.raw else FIRST_VERSION)
        return self.live_metadata.get(name, {})

    def add_steps(self) -> Weights:
        match = self.match
        values = self._values()
        check_base(self.plan, self.entry, self.weights, {n: f for n, f in self.base.items() if n in self.weights})
        changed = self._renamed(self.saved.buffers)
        self._plan_meta(values, changed)
        owned = {id(t) for m in self.modules.values() for t in (*parameters_of(m).values(), *buffers_of(m).values())}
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
            hooked = {"": Hooked("", unwrapped(self.root), top=True)}
        routed: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for name, value in values.items():
            routed[part_of(name)][name] = value
        for name in self.weights.keys() & {*match.skipped, *self.base}:
            if (part := part_of(name)) is not None and not is_lazy(self.weights[name]):
                routed[part][name] = self.weights[name]
        troubled = defaultdict(list)
        for name in unmatched:
            troubled[part_of(name)].append(name)
        for part, names in troubled.items():
            if part is not None:
                self._rehearse(hooked[part], routed[part], names)
        judge(
            self.plan,
            self.entry,
            match,
            self.shapes,
            rivals=lambda: (n for other in self.others for n in other.weights()[0]),
        )
        self._add_direct_step({n: v for n, v in routed.pop(None, {}).items() if n in self.weights or n in self.unset})
        for part, some in routed.items():
            self._add_hooked_step(hooked[str(part)], some)
        self._add_training_step(values)
        plan_non_persistent(self.plan, self.entry, self.buffers, changed, keep_dtype=self.is_cast)
        if self.is_first_rank and not self.is_cast:
            constants = self._renamed(self.saved.constants)
            compare_constants(self.plan, self.entry, self.buffers, constants, self._restored_tensors)
        return match.weights

    def _restored_tensors(self) -> Iterator[object]:
        for entry in self.entries:
            yield from (leaf for _, leaf in leaves(entry.value)) if entry.kind == "value" else entry.owned()

    def _renamed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Under live names, and without what is skipped."""
        live = {self.match.translate(name): value for name, value in saved.items()}
        return {name: value for name, value in live.items() if not self.match.is_skipped(name)}

    def _plan_meta(self, values: dict[str, Any], non_persistent: dict[str, Any]) -> None:
        tables = ((name, t) for name, m in self.modules.items() for t in (parameters_of(m), buffers_of(m), vars(m)))
        tensors = {dotted(name, key): t for name, table in tables for key, t in table.items() if isinstance(t, Tensor)}
        needed = {name: tensor for name, tensor in tensors.items() if not self.match.is_left_out(name)}
        filled = (tensors.get(name) for name in (*values, *non_persistent) if name not in self.match.resized)
        plan_materializing(self.plan, self.entry, needed, filled)

    def _values(self) -> dict[str, Any]:
        """What each name is to be loaded with."""
        values, note = {n: v for n, v in self.match.saved.items() if n not in self.base}, self.plan.note
        for name, value in list(values.items()):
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
            self.match.weights.written[f"{self.entry}/{name}"] = tensor, value
            if name in self.retyped:
                note("retyped", self.entry, name, f"takes the dtype that it had, {dtype_name(value.dtype)}", exact=True)
            else:
                self.plan.note_cast(self.entry, name, value.dtype, tensor.dtype, trained=True)
            if name in self.match.resized:
                values[name] = overlay(tensor, value)
            elif value.shape == (1,) and self.shapes[name] == ():  # Torch had no scalars before 0.4.
                values[name] = shaped_like(tensor, value)
        for tied in self.ties:
            first, *others = [name for name in tied if name in values] or [""]
            for name in others:
                pair = [self.match.saved[first], self.match.saved[name]]
                if pair[0] is not pair[1] and not identical(*realize(pair)):
                    detail = f"is tied to {first} but was saved with other values; dropped"
                    note("tie", self.entry, name, detail, warn=True)
                values[name] = values[first]
        return values

    def _ready(self, values: dict[str, Any]) -> Rebuild:
        """Makes what `load_state_dict` is given: sharded tensors sharded, and extra state with its classes."""
        guides = {n: v for n in values if is_sharded(v := self.weights.get(n)) or not isinstance(v, Tensor)}
        return Rebuild(self.plan, self.entry, values, guides)

    def _rehearse(self, part: Hooked, values: dict[str, Any], unmatched: list[str]) -> None:
        outcome = part.rehearse(self._ready({n: v for n, v in values.items() if n not in self.lazy})(), self.metadata)
        if outcome is None:
            return
        match, (missing, unexpected), tried = self.match, outcome, set(unmatched)
        missing = [n for n in missing if n in tried or (n in values and n not in self.lazy)]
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
                if (name in self.unset or name in self.retyped) and value is not None:
                    self.buffers.put(name, value, keep_dtype=name not in self.retyped)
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
            for name in (self.unset | self.retyped).intersection(ready):
                if isinstance(ready[name], Tensor):
                    self.buffers.put(name, ready[name], keep_dtype=name not in self.retyped)
            kept = {name: self.weights[name].detach().clone() for name in untouched}
            part.load(ready, self.metadata)
            for name, before in kept.items():  # A hook that migrates saved values has had these too.
                if name in self.match.resized:
                    overlap = tuple(map(slice, self.match.saved[name].shape))
                    before[overlap] = self.weights[name].detach()[overlap]
                copy_overlap(self.weights[name], before)

        self.plan.steps.append(Step(self.entry, apply, backup=part.backup if part.runs_user_code else None))

    def _add_training_step(self, values: dict[str, Any]) -> None:
        """`requires_grad` is compared, and gradients become what they were."""
        if self.saved.frozen is None:
            return
        frozen = {*map(self.match.translate, self.saved.frozen), *self.base}
        grads = {self.match.translate(name): grad for name, grad in self.saved.grads.items()}
        restored = {}
        for name in (*values, *self.base):
            tensor = self.weights.get(name)
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad == (name in frozen):
                states = ("frozen", "trainable") if tensor.requires_grad else ("trainable", "frozen")
                detail = "was {} when saved and is {} here".format(*states)
                self.plan.note("requires-grad", self.entry, name, detail, warn=True)
                grads.pop(name, None)
            if isinstance(tensor, nn.Parameter) or (name in grads and isinstance(tensor, Tensor)):
                restored[tensor] = name

        def apply() -> None:
            for tensor, name in restored.items():
                restore_grad(tensor, grads.get(name), zeros=name in grads)

        self.plan.steps.append(Step(self.entry, apply))
