"""Loading a checkpoint by name, once everything that it restores exists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch.nn.parameter import is_lazy

from ..._errors import MismatchError, ResumeWarning
from ..._format.tree import detached_copy
from ..._report import Change
from . import attributes, private, stored, volatile
from .fit import Fit
from .hooks import replaced
from .loop import BETWEEN_BATCHES, BETWEEN_EPOCHS, nothing
from .owners import TRAINABLE, owners, stateful

_BEFORE_ADOPTION = "saved without Resumable, so"


class Resume:
    """Lightning restores its counters, the callbacks, the datamodule and the precision plug-in. This does the rest."""

    def __init__(self, fit: Fit, checkpoint: dict[str, Any]) -> None:
        self._fit, self._checkpoint, self._part = fit, checkpoint, stored.our_part(checkpoint)
        fit.state.continue_from(self._part["applied"] if self._part else {})
        self._weights_before: dict[str, Any] | None = None
        fit.unloaded = dict(checkpoint)

    def load_weights_early(self, load: Callable[[], None]) -> None:
        """For the hooks that run before training starts. The old weights are kept, in case the rest does not fit."""
        if self._weights_fit_as_they_are():
            self._weights_before = detached_copy(self._fit.trainer.lightning_module.state_dict())
            load()

    def _weights_fit_as_they_are(self) -> bool:
        options = self._fit.state.options
        if options.rename or options.skip or options.resize or options.only:
            return False
        live = self._fit.trainer.lightning_module.state_dict(keep_vars=True)
        return _shapes(live) == _shapes(self._checkpoint["state_dict"])

    def attach(self, patches: ExitStack) -> None:
        strategy = self._fit.trainer.strategy
        load_by_position = strategy.load_optimizer_state_dict

        def load_optimizer_state_dict(checkpoint: dict[str, Any]) -> None:
            if checkpoint is self._checkpoint:
                self._take_over(patches)
            else:  # The tuner's own.
                load_by_position(checkpoint)

        patches.enter_context(replaced(strategy, "load_optimizer_state_dict", load_optimizer_state_dict))

    def _take_over(self, patches: ExitStack) -> None:
        """Every hook has seen the checkpoint by now, and Lightning has loaded its counters."""
        loop = self._fit.loop
        self._fit.unloaded = dict(self._checkpoint)
        self._checkpoint["lr_schedulers"] = []  # Lightning loads these next, by position.
        self._checkpoint = self._fit.unloaded
        if self._part:
            loop.take_over_restart(self._part["place"])
        run, start = private.RUN(loop.fit), private.ON_RUN_START(loop.fit)

        until_loaded = patches.enter_context(ExitStack())

        def on_run_start() -> None:
            until_loaded.close()
            start()
            self._load()  # After `on_train_start`, so that nothing which it draws or resets survives.
            if self._part:
                self._go_on(self._part)

        def run_from_checkpoint() -> None:
            if self._part:
                loop.build_loaders(self._part["place"], self._own(self._part)["loaders_origin"])
                until_loaded.enter_context(replaced(loop.fit, private.SETUP_DATA.name, nothing))
            with replaced(loop.fit, private.ON_RUN_START.name, on_run_start):
                run()
            if self._fit.unloaded is None:
                return
            # Lightning has found no step left to take, but the last one may not have been finished.
            if self._part and self._part["place"]["stage"] not in (BETWEEN_BATCHES, BETWEEN_EPOCHS):
                on_run_start()
                private.ON_RUN_END(loop.fit)()
            else:
                self._load()

        patches.enter_context(replaced(loop.fit, private.RUN.name, run_from_checkpoint))

    def _own(self, part: Mapping[str, Any]) -> dict[str, Any]:
        """What this rank saved. A new rank takes rank 0's."""
        rank = self._fit.state.ranks.rank
        return part["ranks"][rank if rank < len(part["ranks"]) else 0]

    def _load(self) -> None:
        before, self._weights_before = self._weights_before, None
        try:
            self._load_entries()
        except (MismatchError, ResumeWarning):
            if before is not None:
                self._fit.trainer.lightning_module.load_state_dict(before, strict=False)
            raise

    def _load_entries(self) -> None:
        fit, source = self._fit, str(self._fit.trainer.ckpt_path)
        fit.register(loaders=self._part is not None)  # Or Lightning has restored those that it can.
        overrides = {} if fit.trainer.lightning_module.strict_loading else {"strict": False}
        values = attributes.unpack(self._own(self._part)["attributes"], fit.trainer) if self._part else {}
        doubts = list(dict.fromkeys(self._doubts(self._part, values) if self._part else self._lacks()))
        with fit.loop.attributes.restoring(values):
            fit.report = fit.state.restore(
                lambda: stored.unpack(self._checkpoint, source), differences=doubts, **overrides
            )
        if self._part:
            self._restore_volatile(self._own(self._part))
        elif batches := fit.loop.batches_before_restart():
            for course in fit.courses().values():
                course.seek(batches)
        fit.unloaded, self._checkpoint = None, {}
        rank_zero_info(str(fit.report))

    def _restore_volatile(self, own: Mapping[str, Any]) -> None:
        fit = self._fit
        for name, course in fit.courses().items():
            if name in own["courses"]:
                course.resume(own["courses"][name])
        for name, owner in stateful(fit.trainer).items():
            if name in own["states"]:
                owner.load_state_dict(own["states"][name])
        volatile.restore_metrics(fit.trainer, own["metrics"])

    def _go_on(self, part: Mapping[str, Any]) -> None:
        own, device = self._own(part), self._fit.trainer.strategy.root_device
        place, arguments = part["place"], own["batch_end_arguments"]
        if arguments is None:  # They could not be stored, and the report says so.
            place, arguments = place | {"still_to_run": []}, [None, None]
        self._fit.loop.go_on(place, move_data_to_device(arguments, device), own["validation_random"])

    def _doubts(self, part: Mapping[str, Any], values: Mapping[attributes.Key, Any]) -> Iterator[Change]:
        yield from (Change(**doubt) for rank in part["ranks"] for doubt in rank["doubts"])
        here = owners(self._fit.trainer)
        for owner, name in values:
            if owner not in here and name != TRAINABLE:
                yield Change("attribute", owner, name, "was changed by a hook, and its owner is not here")
        for name in stored.edited(part, self._checkpoint):
            yield Change("edited", name, "", "was changed in the checkpoint after the save, and is taken as it is now")
        for name, value in self._fit.settings.items():
            if part["settings"][name] != value:
                yield Change("setting", "trainer", name, f"{part['settings'][name]} saved, {value} here")

    def _lacks(self) -> Iterator[Change]:
        for name, course in self._fit.courses().items():
            if not course.is_kept_by_lightning:
                yield Change("missing", name, "", f"{_BEFORE_ADOPTION} a shuffled epoch may repeat or miss samples")
        yield Change("missing", "trainer", "", f"{_BEFORE_ADOPTION} the rest of its step or epoch may be left out")


def _shapes(weights: Mapping[str, Any]) -> dict[str, object]:
    return {name: None if is_lazy(value) else getattr(value, "shape", None) for name, value in weights.items()}
