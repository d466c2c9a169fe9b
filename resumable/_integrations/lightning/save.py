"""Adding our part to the checkpoint that Lightning is about to write."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from resumable import Change

from ..interface import Captured, Earlier, copy_to_cpu, random_state
from . import callbacks, feed, hooks, metrics, sharded, stored
from .files import folder_of
from .fit import BeforeStop, Fit
from .hooks import BATCH_END, EPOCH_END, EPOCH_START, VALIDATION_END
from .loop import IN_STEP, IN_VALIDATION, Place
from .packages import classes, is_sharded


def save(fit: Fit, checkpoint: dict[str, Any], path: Any, write: Callable[[dict[str, Any], Any], None]) -> None:
    """Called on every rank, in place of the strategy's `write`."""
    if fit.unloaded is not None:
        _save_again(fit, fit.unloaded, path, write)
        return
    other_shards = _add_our_part(fit, checkpoint)
    if sharded.writes_folders(fit.trainer):
        sharded.write(path, fit.state, partial(write, checkpoint), other_shards)
    else:
        write(checkpoint, path)
    fit.watch.job.note_save(folder_of(path))


def _save_again(fit: Fit, unloaded: dict[str, Any], path: Any, write: Callable[[dict[str, Any], Any], None]) -> None:
    """Before the load, saving what is live would bury the run under one that started from nothing."""
    source, ranks = Path(str(fit.trainer.ckpt_path)), fit.state.ranks
    if ranks.on_first_rank(source.is_dir):
        sharded.write(path, fit.state, lambda folder: ranks.rank or shutil.copytree(source, folder), {})
    elif ranks.rank == 0:
        fit.trainer.strategy.checkpoint_io.save_checkpoint(unloaded, path)


def remember(fit: Fit, place: Place) -> None:
    """A stop is about to add a validation or an epoch's end. The saves that follow store the run as it is now."""
    if fit.before_stop is not None or fit.is_tuning:
        return
    fit.register()
    # By the time of the save, Lightning may have counted the step that it is validating as finished.
    counters = {} if place["cut_short"] else {"counters": deepcopy(fit.loop.fit.state_dict())}
    fit.before_stop = BeforeStop(fit.state.earlier(), _shared(fit, place) | counters, _own(fit, place))


def _add_our_part(fit: Fit, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Only rank 0's checkpoint gains it. Returns the sharded tensors that have to be stored beside it."""
    fit.register()
    group, earlier = fit.state.ranks, fit.before_stop
    # In an accident the other ranks may be anywhere, so nothing is asked of them, unless Lightning does that too.
    alone = fit.accident is not None and not is_sharded(fit.trainer.strategy)
    if earlier is None or fit.accident or not all(group.all_gather(group.agree(earlier.state.is_intact))):
        earlier = None
    with fit.loop.as_training_left_it():
        captured, other_shards = _capture(fit, checkpoint, earlier and earlier.state, alone=alone)
    place = fit.loop.place()

    def own() -> dict[str, Any]:
        return earlier.own if earlier else _own(fit, place)

    ranks = [own()] if alone else group.gather(group.agree(own))
    if captured is not None:
        part = stored.pack(captured, checkpoint, fit.objects, in_folder=sharded.writes_folders(fit.trainer))
        checkpoint[stored.KEY] = part | (earlier.shared if earlier else _shared(fit, place)) | {"ranks": ranks}
    return other_shards


def _capture(
    fit: Fit, checkpoint: Mapping[str, Any], earlier: Earlier | None, *, alone: bool
) -> tuple[Captured | None, dict[str, Any]]:
    optimizers, stock = stored.numbered("optimizer", fit.trainer.optimizers), stored.stock_entries(checkpoint)
    weights = list(stock["model"])  # A hook may have left some out, as a frozen base.
    # Lightning has gathered the shards of these already.
    without = [name for name, optimizer in optimizers.items() if hasattr(optimizer, "consolidate_state_dict")]
    if not is_sharded(fit.trainer.strategy):
        return fit.state.capture(alone=alone, weights=weights, without=without, earlier=earlier), {}
    gathered, weights = not sharded.writes_folders(fit.trainer), fit.state.ranks.broadcast(weights)
    return fit.state.capture_sharded(stock, gathered=gathered, weights=weights, without=without, earlier=earlier)


def _shared(fit: Fit, place: Place) -> dict[str, Any]:
    return {
        "place": place,
        "settings": fit.settings,
        "changed_settings": fit.changed_settings(),
        "global_batch_size": fit.global_batch_size(),
        "schedules": fit.schedules(),
        "has_drawn_ticket": callbacks.has_drawn_ticket(fit.trainer),
        "applied": fit.state.notes,
    }


def _own(fit: Fit, place: Place) -> dict[str, Any]:
    doubts = [*_doubts_about_place(fit, place), *_doubts_about_data(fit)]
    arguments = _batch_end_arguments(fit, place)
    if not stored.is_plain(arguments):
        detail = f"its {BATCH_END} had yet to run, and is left out, since the batch or the outputs are not plain data"
        doubts += [Change("hook", "trainer", name, detail) for name in place["still_to_run"]]
        arguments = None
    return {
        "doubts": [asdict(doubt) for doubt in doubts],
        "batch_end_arguments": copy_to_cpu(arguments),
        "metrics": metrics.capture_metrics(fit.trainer),
        "courses": {name: course.place() for name, course in fit.courses().items()},
        "validation_random": random_state() if place["stage"] == VALIDATION_END else None,
        "validation_generators": [each.get_state() for each in feed.generators_of(fit.loop.validation)],
        "loaders_origin": fit.loaders_origin,
        **fit.watch.saved(place),
    }


def _batch_end_arguments(fit: Fit, place: Place) -> list[Any] | None:
    """The step's outputs and its batch, if a hook that may look at them has yet to run."""
    named = hooks.listeners(fit.trainer, BATCH_END)
    later = [named[name] for name in place["still_to_run"]] if place["stage"] == BATCH_END else []
    needed = any(not isinstance(listener, classes("callbacks.ModelCheckpoint")) for listener in later)
    return list(fit.loop.batch_end_arguments) if needed else [None, None]


def _doubts_about_place(fit: Fit, place: Place) -> Iterator[Change]:
    if fit.accident:
        yield Change("place", "trainer", "", f"saved on {fit.accident}, which may have cut a step or a hook short")
    elif place["stage"] in (EPOCH_START, BATCH_END, EPOCH_END) and fit.loop.turns.still_to_run(place["stage"]) is None:
        yield Change("hook", "trainer", place["stage"], "saved by none of its callbacks, so some may not have run yet")
    if place["stage"] == IN_STEP:
        yield Change("place", "trainer", "", "saved inside a training step, whose rest is left out")
    if place["stage"] == IN_VALIDATION:
        yield Change("place", "trainer", "", "saved during validation, whose hooks will run a second time")
    for hook in dict.fromkeys(fit.loop.extra_hooks):
        yield Change("hook", "trainer", hook, "ran once more than in an unbroken run, because training was stopped")
    for name, callback in hooks.listeners(fit.trainer, VALIDATION_END).items():
        has_fired = isinstance(callback, classes("callbacks.EarlyStopping")) and callbacks.has_fired(
            callback, fit.trainer
        )
        if has_fired and fit.trainer.should_stop and not place["stop_is_pending"]:
            yield Change("stopped", "trainer", name, "had ended this run, which now goes on")
    for name in metrics.unkept_metrics(fit.trainer):
        yield Change("missing", "trainer", name, "is logged with a sync_dist_group, so its total is not kept")


def _doubts_about_data(fit: Fit) -> Iterator[Change]:
    courses = fit.courses()
    for name, course in courses.items():
        if course.obstacle:
            yield Change("loader", name, "", f"its position and order are not kept. {course.obstacle}")
        elif course.is_read_by_step:
            yield Change("loader", name, "", "training_step takes dataloader_iter, so its epoch may end elsewhere")
        elif course.is_read_ahead and len(courses) > 1:
            yield Change(
                "loader", name, "", "is combined with others and has no length, so its epoch may end elsewhere"
            )
        elif course.has_lost_batch:
            yield Change("loader", name, "", "has no length, so Lightning had fetched a batch early, which is lost")
