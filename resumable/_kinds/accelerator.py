"""accelerate's `Accelerator`: its place in an accumulation window, its scaler, and what was registered with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._compat.loaders import CUSTOM_OBJECTS, is_instance
from .._errors import UnsupportedError
from .._format.snapshot import SavedObject, SavedValue
from .._plan.plan import Plan, Step
from .base import AfterWeights, Assign, IndependentEntry, Live
from .values.objects import StatefulEntry

_OWN_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_FIELDS = {"step", "sync_gradients", "accumulation_steps", "scaler", "objects"}


class AcceleratorEntry(IndependentEntry):
    kind = "object"

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        if engine := _OWN_ENGINES.get(value.distributed_type.name):
            raise UnsupportedError(
                f"{name} trains with {engine}, which keeps the weights and the optimizer's state where they cannot be "
                "saved by name. Use accelerator.save_state() for this run."
            )
        super().__init__(name, value, assign)

    @staticmethod
    def accepts(value: object) -> bool:
        return is_instance(value, "accelerate.accelerator", "Accelerator")

    def capture(self, live: Live) -> SavedObject:
        accelerator = self.value
        state = {
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "accumulation_steps": accelerator.gradient_accumulation_steps,
            "save_iteration": accelerator.save_iteration,  # By which `save_state` numbers its folders.
            "scaler": {} if accelerator.scaler is None else accelerator.scaler.state_dict(),
            "objects": [item.state_dict() for item in self._objects(live)],
        }
        return SavedObject(state, type(accelerator).__name__)

    def _objects(self, live: Live) -> list[Any]:
        """Those given to `register_for_checkpointing`, unless they are entries, which are loaded by name."""
        entries = {id(entry.value) for entry in live.entries.values()}
        return [item for item in CUSTOM_OBJECTS(self.value) if id(item) not in entries]

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        accelerator, state, objects = self.value, saved.content, self._objects(load.live)
        if not isinstance(state, Mapping) or not state.keys() >= _FIELDS:
            return plan.refuse(self.name, "an Accelerator here, but something else in the checkpoint")
        if len(objects) != len(state["objects"]):
            detail = f"{len(state['objects'])} objects were registered for checkpointing, and {len(objects)} are here"
            return plan.refuse(self.name, detail)

        for item, item_state in zip(objects, state["objects"], strict=True):
            StatefulEntry(self.name, item).plan(plan, load, SavedObject(item_state, type(item).__name__))
        if accelerator.scaler is not None:
            StatefulEntry(self.name, accelerator.scaler).plan(plan, load, SavedObject(state["scaler"], "GradScaler"))
        elif state["scaler"]:
            plan.note("unused", self.name, "scaler", "was enabled when saved; its scale is dropped", warn=True)

        before, now = state["accumulation_steps"], accelerator.gradient_accumulation_steps
        step = state["step"]
        if before != now:
            step = min(step % before, now - 1)  # The batches of the open window count towards the new one.
            plan.note("setting", self.name, "gradient_accumulation_steps", f"was {before} and is {now}", warn=True)

        def restore() -> None:
            accelerator.step, accelerator.sync_gradients = step, state["sync_gradients"]
            accelerator.project_configuration.iteration = state.get("save_iteration", accelerator.save_iteration)

        return plan.steps.append(Step(self.name, restore))
