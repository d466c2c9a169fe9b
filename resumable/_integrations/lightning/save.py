"""Adding our part to the checkpoint that Lightning is about to write."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import RandomSampler

from resumable import Change

from ..._format.tree import identical
from ..interface import Captured, copy_to_cpu, drawing_from, leaves, random_state
from . import feed, hooks, metrics, sharded, stored
from .fit import Fit
from .hooks import BATCH_END, VALIDATION_END
from .loop import IN_STEP, IN_VALIDATION, Place
from .owners import stateful
from .packages import classes, is_sharded

_SMALL = 100_000  # Elements.


def save(fit: Fit, checkpoint: dict[str, Any], path: Any, write: Callable[[dict[str, Any], Any], None]) -> None:
    """Called on every rank, in place of the strategy's `write`."""
    if fit.unloaded is not None:
        _save_again(fit, fit.unloaded, path, write)
        return
    other_shards = _add_our_part(fit, checkpoint, fit.accident)
    if sharded.writes_folders(fit.trainer):
        sharded.write(path, fit.state, partial(write, checkpoint), other_shards)
    else:
        write(checkpoint, path)


def _save_again(fit: Fit, unloaded: dict[str, Any], path: Any, write: Callable[[dict[str, Any], Any], None]) -> None:
    """Before the load, saving what is live would bury the run under one that started from nothing."""
    source, ranks = Path(str(fit.trainer.ckpt_path)), fit.state.ranks
    if ranks.on_first_rank(source.is_dir):
        sharded.write(path, fit.state, lambda folder: ranks.rank or shutil.copytree(source, folder), {})
    elif ranks.rank == 0:
        fit.trainer.strategy.checkpoint_io.save_checkpoint(unloaded, path)


def _add_our_part(fit: Fit, checkpoint: dict[str, Any], accident: str | None) -> dict[str, Any]:
    """Only rank 0's checkpoint gains it. Returns the sharded tensors that have to be stored beside it."""
    fit.register()
    place, group = fit.loop.place(), fit.state.ranks
    # In an accident the other ranks may be anywhere, so nothing is asked of them, unless Lightning does that too.
    alone = accident is not None and not is_sharded(fit.trainer.strategy)
    with drawing_from(fit.loop.training_random):
        captured, other_shards = _capture(fit, checkpoint, alone=alone)
    own = partial(_rank_state, fit, place, accident)
    ranks = [own()] if alone else group.gather(group.agree(own))
    if captured is not None:
        first = ranks[0]["states"]
        for rank in ranks:
            rank["states"] = {name: own for name, own in rank["states"].items() if not identical(own, first.get(name))}
        checkpoint[stored.KEY] = stored.pack(captured, checkpoint, in_folder=sharded.writes_folders(fit.trainer)) | {
            "place": place,
            "ranks": ranks,
            "settings": fit.settings,
            "global_batch_size": fit.global_batch_size(),
            "applied": fit.state.notes,
        }
    return other_shards


def _capture(fit: Fit, checkpoint: Mapping[str, Any], *, alone: bool) -> tuple[Captured | None, dict[str, Any]]:
    optimizers, stock = stored.numbered("optimizer", fit.trainer.optimizers), stored.stock_entries(checkpoint)
    weights = list(stock["model"])  # A hook may have left some out, as a frozen base.
    # Lightning has gathered the shards of these already.
    without = [name for name, optimizer in optimizers.items() if hasattr(optimizer, "consolidate_state_dict")]
    if not is_sharded(fit.trainer.strategy):
        return fit.state.capture(alone=alone, weights=weights, without=without), {}
    gathered = not sharded.writes_folders(fit.trainer)
    return fit.state.capture_sharded(
        stock, gathered=gathered, weights=fit.state.ranks.broadcast(weights), without=without
    )


def _rank_state(fit: Fit, place: Place, accident: str | None) -> dict[str, Any]:
    doubts = [*_doubts_about_place(fit, place, accident), *_doubts_about_data(fit), *_doubts_about_validation(fit)]
    attributes, lost = fit.loop.saved_attributes()
    doubts += lost
    arguments = _batch_end_arguments(fit, place)
    if not stored.is_plain(arguments):
        detail = (
            f"its {BATCH_END} had yet to run, and is left out, since only tensors and plain data can be kept for it"
        )
        doubts += [Change("hook", "trainer", name, detail) for name in place["still_to_run"]]
        arguments = None
    return {
        "doubts": [asdict(doubt) for doubt in doubts],
        "batch_end_arguments": None if arguments is None else copy_to_cpu(arguments),
        "metrics": fit.loop.logged(),
        "attributes": attributes,
        "states": _small_states(fit.trainer) if fit.trainer.world_size > 1 else {},
        "courses": {name: course.place() for name, course in fit.courses().items()},
        "validation_random": random_state() if place["stage"] == VALIDATION_END else None,
        "loaders_origin": fit.loop.loaders_origin,
    }


def _small_states(trainer: Any) -> dict[str, Any]:
    """Those that may differ by rank. A large one is taken for a copy of the weights, which all ranks share."""

    def is_small(state: object) -> bool:
        return sum(leaf.numel() for _, leaf in leaves(state) if isinstance(leaf, Tensor)) <= _SMALL

    states = {name: owner.state_dict() for name, owner in stateful(trainer).items()}
    return {name: copy_to_cpu(state) for name, state in states.items() if is_small(state) and stored.is_plain(state)}


def _batch_end_arguments(fit: Fit, place: Place) -> list[Any] | None:
    """The step's outputs and its batch, if a hook that may look at them has yet to run."""
    named = hooks.listeners(fit.trainer, BATCH_END)
    later = [named[name] for name in place["still_to_run"]] if place["stage"] == BATCH_END else []
    needed = any(not isinstance(listener, classes("callbacks.ModelCheckpoint")) for listener in later)
    return list(fit.loop.batch_end_arguments) if needed else [None, None]


def _doubts_about_place(fit: Fit, place: Place, accident: str | None) -> Iterator[Change]:
    if accident:
        yield Change("place", "trainer", "", f"saved on {accident}, which may have cut a step or a hook short")
    elif place["stage"] in hooks.RESUMABLE_HOOKS and fit.loop.turns.still_to_run(place["stage"]) is None:
        yield Change("hook", "trainer", place["stage"], "saved by none of its callbacks, so some may not have run yet")
    if place["stage"] == IN_STEP:
        yield Change("place", "trainer", "", "saved inside a training step, whose rest is left out")
    if place["stage"] == IN_VALIDATION:
        yield Change("place", "trainer", "", "saved during validation, whose hooks will run a second time")
    for hook in dict.fromkeys(fit.loop.extra_hooks):
        yield Change("hook", "trainer", hook, "ran once more than in an unbroken run, because training was stopped")
    for name, callback in hooks.listeners(fit.trainer, VALIDATION_END).items():
        has_fired = isinstance(callback, classes("callbacks.EarlyStopping")) and (
            callback.stopped_epoch or callback.wait_count >= callback.patience > 0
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


def _doubts_about_validation(fit: Fit) -> Iterator[Change]:
    kept = [None, *(getattr(course.loader, "generator", None) for course in fit.courses().values())]
    for loader in feed.loaders_of(fit.loop.validation):
        if isinstance(sampler := getattr(loader, "sampler", None), RandomSampler) and sampler.generator not in kept:
            yield Change("loader", "trainer", "validation", "is shuffled by a generator of its own, which is not kept")
