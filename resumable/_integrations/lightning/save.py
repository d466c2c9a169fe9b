"""Adding our part to the checkpoint that Lightning is about to write."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.utils.data import RandomSampler

from ..._format.tree import identical, leaves
from ..._report import Change
from ..interface import Captured, drawing_from, random_state
from . import hooks, private, stored, volatile
from .fit import Fit
from .hooks import BATCH_END, VALIDATION_END
from .loop import IN_STEP, IN_VALIDATION, Place
from .owners import stateful

_SMALL = 100_000  # Elements.


def add_to(checkpoint: dict[str, Any], fit: Fit) -> None:
    """Called on every rank. Only rank 0's checkpoint is written, so only that gains anything."""
    if fit.unloaded is not None:  # Saving what is live would bury the run under one that started from nothing.
        checkpoint.update(fit.unloaded)
        return
    fit.register()
    place, accident = fit.loop.place(), _accident(fit.trainer)
    with drawing_from(fit.loop.training_random):
        encoded = _capture(fit, checkpoint, alone=bool(accident))
    if accident:  # The other ranks may be anywhere, so nothing is asked of them.
        ranks = [_rank_state(fit, place, accident)]
    else:
        ranks = fit.state.ranks.gather(fit.state.ranks.agree(lambda: _rank_state(fit, place, accident)))
    if encoded is not None:
        first = ranks[0]["states"]
        for rank in ranks:
            rank["states"] = {name: own for name, own in rank["states"].items() if not identical(own, first.get(name))}
        notes = {"place": place, "ranks": ranks, "settings": fit.settings, "applied": fit.state.notes}
        checkpoint[stored.KEY] = stored.pack(encoded, checkpoint) | notes


def _accident(trainer: Trainer) -> str | None:
    """What is causing this save at a moment that nobody chose."""
    error = sys.exc_info()[1]
    if trainer.interrupted and not isinstance(error, SIGTERMException):
        return "an exception" if error is None else f"a {type(error).__name__}"
    by_signal = any(frame.f_code.co_name == private.SLURM_HANDLER for frame in hooks.callers())
    return "SLURM's signal" if by_signal else None


def _capture(fit: Fit, checkpoint: Mapping[str, Any], *, alone: bool) -> Captured | None:
    optimizers = stored.numbered("optimizer", fit.trainer.optimizers)
    return fit.state.capture(
        # Lightning has gathered the shards of these already.
        without=[name for name, optimizer in optimizers.items() if hasattr(optimizer, "consolidate_state_dict")],
        weights=stored.stock_entries(checkpoint)["model"].keys(),  # A hook may have left some out, as a frozen base.
        positions={name: each.unread_state for name, each in fit.courses().items() if each.unread_state is not None},
        alone=alone,
    )


def _rank_state(fit: Fit, place: Place, accident: str | None) -> dict[str, Any]:
    doubts = [*_doubts_about_place(fit, place, accident), *_doubts_about_data(fit), *_doubts_about_validation(fit)]
    attributes, lost = fit.loop.saved_attributes()
    doubts += lost
    arguments = _batch_end_arguments(fit, place)
    if not volatile.is_plain(arguments):
        detail = (
            f"its {BATCH_END} had yet to run, and is left out, since only tensors and plain data can be kept for it"
        )
        doubts += [Change("hook", "trainer", name, detail) for name in place["still_to_run"]]
        arguments = None
    return {
        "doubts": [asdict(doubt) for doubt in doubts],
        "batch_end_arguments": None if arguments is None else volatile.on_cpu(arguments),
        "metrics": fit.loop.metrics(),
        "attributes": attributes,
        "states": _small_states(fit.trainer) if fit.trainer.world_size > 1 else {},
        "courses": {name: course.place() for name, course in fit.courses().items()},
        "validation_random": random_state() if place["stage"] == VALIDATION_END else None,
        "loaders_origin": fit.loop.loaders_origin,
    }


def _small_states(trainer: Trainer) -> dict[str, Any]:
    """Those that may differ by rank. A large one is taken for a copy of the weights, which all ranks share."""

    def is_small(state: object) -> bool:
        return sum(leaf.numel() for _, leaf in leaves(state) if isinstance(leaf, Tensor)) <= _SMALL

    states = {name: owner.state_dict() for name, owner in stateful(trainer).items()}
    return {
        name: volatile.on_cpu(state) for name, state in states.items() if is_small(state) and volatile.is_plain(state)
    }


def _batch_end_arguments(fit: Fit, place: Place) -> list[Any] | None:
    """The step's outputs and its batch, as far as a hook that has yet to run looks at them."""
    named = hooks.listeners(fit.trainer, BATCH_END)
    later = [named[name] for name in place["still_to_run"]] if place["stage"] == BATCH_END else []
    return [
        value if any(hooks.reads(listener, index) for listener in later) else None
        for index, value in enumerate(fit.loop.batch_end_arguments)
    ]


def _doubts_about_place(fit: Fit, place: Place, accident: str | None) -> Iterator[Change]:
    if accident:
        yield Change("place", "trainer", "", f"saved on {accident}, which may have cut a step or a hook short")
    elif place["stage"] in hooks.FOLLOWED and hooks.still_to_run(fit.trainer, place["stage"]) is None:
        yield Change("hook", "trainer", place["stage"], "saved by none of its callbacks, so some may not have run yet")
    if place["stage"] == IN_STEP:
        yield Change("place", "trainer", "", "saved inside a training step, whose rest is left out")
    if place["stage"] == IN_VALIDATION:
        yield Change("place", "trainer", "", "saved during validation, whose hooks will run a second time")
    for hook in dict.fromkeys(fit.loop.extra_hooks):
        yield Change("hook", "trainer", hook, "ran once more than in an unbroken run, because training was stopped")
    for name, callback in hooks.listeners(fit.trainer, VALIDATION_END).items():
        has_fired = isinstance(callback, EarlyStopping) and (
            callback.stopped_epoch or callback.wait_count >= callback.patience > 0
        )
        if has_fired and fit.trainer.should_stop and not place["stop_is_pending"]:
            yield Change("stopped", "trainer", name, "had ended this run, which now goes on")
    for name in volatile.unkept_metrics(fit.trainer):
        yield Change("missing", "trainer", name, "is logged with a sync_dist_group, so its total is not kept")


def _doubts_about_data(fit: Fit) -> Iterator[Change]:
    courses = fit.courses()
    takes_iterator = "dataloader_iter" in inspect.signature(fit.trainer.lightning_module.training_step).parameters
    for name, course in courses.items():
        if course.obstacle:
            yield Change("loader", name, "", f"its position and order are not kept. {course.obstacle}")
        elif takes_iterator:
            yield Change("loader", name, "", "training_step takes dataloader_iter, so its epoch may end elsewhere")
        elif course.is_read_ahead and len(courses) > 1:
            yield Change(
                "loader", name, "", "is combined with others and has no length, so its epoch may end elsewhere"
            )
        elif course.is_read_ahead and course.epoch is not None and not course.ended and course.unread_state is None:
            yield Change("loader", name, "", "has no length, so Lightning had fetched a batch early, which is lost")


def _doubts_about_validation(fit: Fit) -> Iterator[Change]:
    kept = [None, *(getattr(course.loader, "generator", None) for course in fit.courses().values())]
    for loader in CombinedLoader(fit.trainer.val_dataloaders).flattened:
        if isinstance(sampler := getattr(loader, "sampler", None), RandomSampler) and sampler.generator not in kept:
            yield Change("loader", "trainer", "validation", "is shuffled by a generator of its own, which is not kept")
