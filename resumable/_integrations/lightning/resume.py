"""Loading a checkpoint by name, once everything that it restores exists."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from resumable import Change, LoadReport, MismatchError, ResumeWarning, read

from ..interface import (
    REST,
    detached_copy,
    drawing_from,
    is_native_file,
    load_weights,
    random_state,
    realize,
    require_intact,
)
from . import callbacks, feed, files, metrics, migration, objects, private, sharded, stored
from .fit import Fit
from .hooks import callbacks_of, nothing, replaced
from .loop import BETWEEN_BATCHES, BETWEEN_EPOCHS
from .packages import is_sharded, package_of

_SEARCHES = {"LearningRateFinder": "lr_find", "BatchSizeFinder": "scale_batch_size"}


def expect(fit: Fit, patches: ExitStack) -> None:
    """Take over the load of `ckpt_path`, if one comes."""
    strategy = fit.trainer.strategy
    stock_read, stock_load = strategy.load_checkpoint, strategy.load_model_state_dict

    def load_checkpoint(path: Any, **options: Any) -> dict[str, Any]:
        if fit.is_tuning:  # The tuner goes back to where it began.
            return stock_read(path, **options)
        until_loaded = patches.enter_context(ExitStack())
        checkpoint, withheld = _read(fit, path, stock_read, until_loaded, **options)
        Resume(fit, checkpoint, withheld).attach(patches, until_loaded, stock_load)
        return checkpoint

    patches.enter_context(replaced(strategy, "load_checkpoint", load_checkpoint))


def _read(
    fit: Fit, path: Any, stock_read: Callable[..., dict[str, Any]], resources: ExitStack, **options: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checkpoint for Lightning and its hooks, and the weights and optimizers if the strategy gives them none.

    Unlike `ModelParallelStrategy`'s own reading, this changes nothing.
    """
    strategy, ranks = fit.trainer.strategy, fit.state.ranks
    plugin = getattr(strategy.checkpoint_io, "checkpoint_io", strategy.checkpoint_io)  # AsyncCheckpointIO wraps one.
    path = ranks.broadcast(path) if is_sharded(strategy) else path
    if not (is_sharded(strategy) or files.is_stock(plugin) or isinstance(plugin, files.CheckpointIO)):
        return stock_read(path, **options), {}  # Another plug-in's files are its own affair.
    if ranks.on_first_rank(Path(path).is_dir):
        shards = sharded.read_shards(Path(path), fit.state, resources)
        rest = ranks.agree(partial(files.CheckpointIO().load_checkpoint, Path(path, sharded.REST), **options))
        return (rest, shards) if is_sharded(strategy) else (rest | realize(shards), {})
    if ranks.on_first_rank(partial(is_native_file, path)):
        checkpoint = ranks.agree(partial(read, path))
    else:
        ranks.on_first_rank(partial(require_intact, path))
        mapped = partial(torch.load, mmap=True, map_location="cpu")  # Each rank reads only its own shards.
        checkpoint = (mapped if is_sharded(strategy) else stock_read)(path, **options)
    return checkpoint, {}


class Resume:
    """Lightning restores its counters, the callbacks, the datamodule and the precision plug-in. This does the rest."""

    def __init__(self, fit: Fit, checkpoint: dict[str, Any], withheld: dict[str, Any]) -> None:
        self._fit, self._checkpoint = fit, checkpoint
        self._withheld = withheld | {REST: stored.rest_of(checkpoint)}
        self._preloaded: frozenset[str] = frozenset()  # The attributes that Lightning's load has set, through hooks.
        self._undo = ExitStack()  # For what is done ahead of the load, in case the checkpoint does not fit.
        self._part = stored.our_part(checkpoint)
        self._remarks: tuple[list[Change], list[Change]] = [], []  # What spoils `exact`, and what does not.
        self._why_stock = "saved without Resumable"  # Why it is loaded as a stock one, if it is.
        fit.state.continue_from(self._part["applied"] if self._part else {})
        fit.unloaded = dict(checkpoint)

    def attach(self, patches: ExitStack, until_loaded: ExitStack, stock_load: Callable[..., None]) -> None:
        trainer, fit_loop = self._fit.trainer, self._fit.loop.fit
        load_counters, load_precision = private.LOAD_STATE(fit_loop), trainer.precision_plugin.on_load_checkpoint
        set_up, before_hooks = trainer.strategy.setup, objects.attributes(trainer)

        def setup(trainer: Any) -> None:
            self._preloaded = frozenset(objects.differing(before_hooks, objects.attributes(trainer)))
            set_up(trainer)  # The baseline follows.

        def load_model_state_dict(checkpoint: dict[str, Any], strict: bool = True) -> None:
            self._checkpoint = checkpoint  # Lightning may have migrated it.
            self._load_weights_early(partial(stock_load, checkpoint, strict))

        def on_load_checkpoint(checkpoint: dict[str, Any]) -> None:
            load_precision(checkpoint)
            if self._part and stored.has_other_counters(self._part, checkpoint):
                self._part, self._why_stock = None, "its counters were changed after the save"
                checkpoint.pop(stored.KEY, None)
            if "loops" not in checkpoint:
                checkpoint["loops"] = {"fit_loop": fit_loop.state_dict()}

        def load_state_dict(counters: dict[str, Any]) -> None:
            load_counters((self._part or {}).get("counters", counters))
            self._take_over(patches, until_loaded)

        until_loaded.enter_context(replaced(trainer.strategy, "setup", setup))
        # The precision plug-in's hook comes after all of the user's, and right before the counters are loaded.
        until_loaded.enter_context(replaced(trainer.precision_plugin, "on_load_checkpoint", on_load_checkpoint))
        until_loaded.enter_context(replaced(trainer.strategy, "load_model_state_dict", load_model_state_dict))
        until_loaded.enter_context(replaced(fit_loop, private.LOAD_STATE.name, load_state_dict))
        for kind, search in _SEARCHES.items():  # What they found is in the checkpoint.
            for finder in callbacks_of(trainer, kind):
                until_loaded.enter_context(replaced(finder, search, nothing))

    def _load_weights_early(self, stock_load: Callable[[], None]) -> None:
        """For the hooks that run before training starts. The old weights are kept, in case the rest does not fit."""
        options, trainer = self._fit.state.options, self._fit.trainer
        live = trainer.lightning_module.state_dict(keep_vars=True)
        saved = (self._checkpoint | self._withheld)["state_dict"]
        if options.rename or options.skip or options.resize or options.only or _shapes(live) != _shapes(saved):
            return
        module = trainer.lightning_module
        self._undo.callback(module.load_state_dict, detached_copy(module.state_dict()), strict=False)
        if is_sharded(trainer.strategy):
            load_weights(live, saved)
        else:
            stock_load()

    def _take_over(self, patches: ExitStack, until_loaded: ExitStack) -> None:
        """Every hook has seen the checkpoint by now, and Lightning has loaded its counters."""
        loop, lightnings = self._fit.loop, self._checkpoint
        self._fit.unloaded, self._checkpoint = dict(lightnings), lightnings | self._withheld
        for key in lightnings.keys() & {"optimizer_states", "lr_schedulers"}:
            lightnings[key] = []  # Lightning loads these next, by position.
        if self._part:
            loop.take_over_restart(self._part["place"])
        run, start = private.RUN(loop.fit), private.ON_RUN_START(loop.fit)

        def load() -> None:
            with until_loaded:
                self._load()

        def on_run_start() -> None:
            start()
            load()  # After `on_train_start`, so that nothing which it draws or resets survives.
            if self._part:
                self._go_on(self._part)

        def run_from_checkpoint() -> None:
            only_once.close()
            if self._part:
                self._remarks = self._fit.watch.remarks(self._part["ranks"])
                with self._fit.watch.job.loading_early():
                    self._build_loaders(self._part)
                until_loaded.enter_context(replaced(loop.fit, private.SETUP_DATA.name, nothing))
            until_loaded.enter_context(replaced(loop.fit, private.ON_RUN_START.name, on_run_start))
            run()
            if self._fit.unloaded is None:
                return
            # Lightning has found no step left to take, but the last one may not have been finished.
            if self._part and self._part["place"]["stage"] not in (BETWEEN_BATCHES, BETWEEN_EPOCHS):
                on_run_start()
                private.ON_RUN_END(loop.fit)()
            else:
                load()

        only_once = patches.enter_context(ExitStack())
        only_once.enter_context(replaced(loop.fit, private.RUN.name, run_from_checkpoint))

    def _own(self, part: Mapping[str, Any]) -> dict[str, Any]:
        """What this rank saved. A new rank takes rank 0's."""
        rank = self._fit.state.ranks.rank
        return part["ranks"][rank if rank < len(part["ranks"]) else 0]

    def _build_loaders(self, part: Mapping[str, Any]) -> None:
        """`train_dataloader` finds the generators and the attributes as it did when the saved run last called it."""
        fit, origin = self._fit, self._own(part)["loaders_origin"]
        random, attributes = origin or (None, None)
        if attributes is not None and part["lightning"] == 1:
            migration.restore_attributes(fit, attributes, self._undo)
        elif attributes is not None:
            self._undo.callback(fit.state.restore_attributes(attributes))
        with drawing_from(random):
            fit.loop.build_loaders(part["place"])
        if part["lightning"] == stored.VERSION:
            fit.loaders_origin = origin

    def _load(self) -> None:
        fit = self._fit
        try:
            if self._part:
                self._load_ours(self._part)
            else:
                self._load_stock()
        except (MismatchError, ResumeWarning):
            self._undo.close()
            raise
        self._undo.pop_all()
        fit.unloaded, self._checkpoint, self._withheld = None, {}, {}

    def _restore(self, differences: Iterable[Change], edited: Collection[str] = ()) -> None:
        fit = self._fit
        overrides: dict[str, Any] = {} if fit.trainer.lightning_module.strict_loading else {"strict": False}
        fit.report = fit.state.restore(
            partial(stored.unpack, self._checkpoint, str(fit.trainer.ckpt_path), edited),
            differences=list(dict.fromkeys(differences)),
            keeps_new=True,
            preloaded=self._preloaded,
            **overrides,
        )

    def _load_stock(self) -> None:
        fit = self._fit
        fit.register(loaders=False)  # Lightning has restored those that it can.
        self._restore(self._lacks())
        if batches := fit.loop.batches_before_restart():
            for course in fit.courses().values():
                course.seek(batches)

    def _load_ours(self, part: Mapping[str, Any]) -> None:
        fit, own, is_first_version = self._fit, self._own(part), part["lightning"] == 1
        edited = stored.edited(part, self._checkpoint, fit.objects)
        differences, reservations = self._remarks
        differences += self._doubts(part, edited)
        callbacks.catch_up(fit.trainer, self._checkpoint, part)
        differences += fit.watch.start_epoch_again(own, part["ranks"])
        self._undo.enter_context(fit.watch.epoch_start.undo.pop_all())
        differences += self._changed_schedules(part.get("schedules", {}))
        if is_first_version:
            differences += migration.restore_attributes(fit, own["attributes"], self._undo)
        fit.register(**migration.generators(fit, part) if is_first_version else {})
        fit.state.settle()
        self._restore(differences, edited)
        fit.watch.job.rejoin()
        fit.report = LoadReport(True, fit.report.exact, [*fit.report.changes, *reservations])
        if is_first_version:
            migration.restore_rest(fit, own)
        settings = part.get("changed_settings", {}).items()
        vars(fit.trainer).update(it for it in settings if it[0] not in fit.watch.job.left_settings)
        for name, course in fit.courses().items():
            if name in own["courses"]:
                course.resume(own["courses"][name])
        metrics.restore_metrics(fit.trainer, own["metrics"])
        self._restore_validation_generators(own.get("validation_generators", []))

    def _restore_validation_generators(self, states: list[torch.Tensor]) -> None:
        trainer, validation = self._fit.trainer, self._fit.loop.validation
        if states and not feed.loaders_of(validation):  # Lightning asks for them in the first epoch that validates.
            trainer.validating = True
            with drawing_from(random_state()):
                private.SETUP_DATA(validation)()
            trainer.training = True
        for generator, state in zip(feed.generators_of(validation), states, strict=False):
            generator.set_state(state)

    def _go_on(self, part: Mapping[str, Any]) -> None:
        own, device = self._own(part), self._fit.trainer.strategy.root_device
        place, arguments = part["place"], own["batch_end_arguments"]
        if arguments is None:  # They could not be stored, and the report says so.
            place, arguments = place | {"still_to_run": []}, [None, None]
        arguments = package_of(self._fit.trainer).utilities.move_data_to_device(arguments, device)
        self._fit.loop.go_on(place, arguments, own)

    def _doubts(self, part: Mapping[str, Any], edited: Iterable[str]) -> Iterator[Change]:
        yield from (Change(**doubt) for rank in part["ranks"] for doubt in rank["doubts"])
        for name in edited:
            yield Change("edited", name, "", "was changed in the checkpoint after the save, and is taken as it is now")
        # Fewer devices or smaller batches may make up for it. The load names those.
        is_made_up_for = part.get("global_batch_size") == (self._fit.global_batch_size() or 0)
        for name, value in self._fit.settings.items():
            if part["settings"][name] != value and not (name == "accumulate_grad_batches" and is_made_up_for):
                yield Change("setting", "trainer", name, f"{part['settings'][name]} saved, {value} here")

    def _changed_schedules(self, saved: Mapping[str, str]) -> Iterator[Change]:
        for name, live in self._fit.schedules().items():
            is_skipped = any(fnmatchcase(name, glob) for glob in self._fit.state.options.skip)
            if saved.get(name, live) != live and not is_skipped:
                yield Change("setting", name, "", f"{saved[name]} saved, {live} here")

    def _lacks(self) -> Iterator[Change]:
        for name, course in self._fit.courses().items():
            if not course.is_kept_by_lightning:
                yield Change("missing", name, "", f"{self._why_stock}, so a shuffled epoch may repeat or miss samples")
        yield Change("missing", "trainer", "", f"{self._why_stock}, so the rest of its step or epoch may be left out")


def _shapes(weights: Mapping[str, Any]) -> dict[str, object]:
    return {name: None if is_lazy(value) else getattr(value, "shape", None) for name, value in weights.items()}
