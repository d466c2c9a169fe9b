"""Anything with `state_dict` and `load_state_dict`."""

from __future__ import annotations

from contextlib import suppress

import torch

from ..._errors import UserCodeError, user_code
from ..._format.snapshot import SavedObject, SavedValue
from ..._format.tree import detached_copy, identical, leaves
from ..._plan.plan import Plan, Step
from ..backup import WayBack, back_up
from ..base import AfterWeights, IndependentEntry, Live, is_stateful
from ..rebuild import Rebuild
from .copies import Copies


class StatefulEntry(IndependentEntry):
    kind = "object"

    accepts = staticmethod(is_stateful)

    def capture(self, live: Live) -> SavedObject:
        return SavedObject(self._get_state(), type(self.value).__name__)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        state = saved.content
        current = self._present_state()
        if isinstance(self.value, torch.amp.GradScaler) and bool(state) != bool(current):
            detail = (
                "was enabled when saved; its scale is dropped" if state else "was disabled when saved; starts fresh"
            )
            return plan.note("unused" if state else "missing", self.name, "", detail, warn=True)
        copies = Copies(plan, load, self.name)
        rebuild = Rebuild(plan, self.name, copies.follow(state, current), current, guides=copies.guides)
        return plan.steps.append(Step(self.name, lambda: self._load(rebuild()), backup=self._back_up))

    def _get_state(self) -> object:
        return self.value.state_dict()

    def _set_state(self, state: object) -> None:
        self.value.load_state_dict(state)

    def _present_state(self) -> object:
        with suppress(UserCodeError), user_code():  # Some have nothing to show before their first update.
            return self._get_state()
        return None

    def _load(self, state: object) -> None:
        with user_code():
            self._set_state(state)

    def _back_up(self) -> WayBack:
        """The way back to the present state, even if the object's own loading always raises."""
        state = self._present_state()
        copied, way_back = detached_copy(state), back_up([self.value], (leaf for _, leaf in leaves(state)))

        def restore() -> None:
            with suppress(UserCodeError):
                self._load(detached_copy(copied))
            way_back()
            if not identical(self._present_state(), copied):
                raise RuntimeError("its earlier state could not be put back")

        return restore
