"""Resumes under the trainers that own the loop: each stock one beside our plug-in for it.

Two layers with dropout train for two epochs of six steps, with a checkpoint at every step. The run is stopped after
step 4, or 6 for an epoch's last step, and its final weights are compared with an unbroken run's under the same trainer.
Lightning is given one checkpoint, so damage to it is refused; `ResumableTrainer` goes back to the one before.
"""

from __future__ import annotations

import gc
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from .faults import flip, largest
from .fitting import EPOCH, Fitter, Script, Stop, network, samples

_PLAIN = Script()
_MID_EPOCH = 4
_CUT_EPOCH = "before the epoch ended"  # From a warning of Lightning's.


def _cut(checkpoint: Path) -> None:
    file = largest(checkpoint)
    os.truncate(file, file.stat().st_size // 2)


def _flip_a_bit(checkpoint: Path) -> None:
    """One of middling weight, in a float near the middle of the largest file."""
    file = largest(checkpoint)
    flip(file, file.stat().st_size // 8 * 4 + 2, 1)


@dataclass(frozen=True)
class Case:
    name: str
    before: Script = _PLAIN
    after: Script = _PLAIN
    unbroken: Script | None = None  # Gives the right result without a stop, if `before` does not.
    stop: int = _MID_EPOCH
    harm: Callable[[Path], None] | None = None  # Done to the newest checkpoint.
    subject: str = ""  # A message that has this word is taken to say what differs.


_AUGMENTED, _WORKERS = Script(augmented=True), Script(augmented=True, workers=2)

CASES = (
    Case("Mid-epoch, shuffled data and dropout", subject=_CUT_EPOCH),
    Case("On an epoch's last step", stop=EPOCH, subject=_CUT_EPOCH),
    Case("Mid-epoch, random augmentation", _AUGMENTED, _AUGMENTED, subject=_CUT_EPOCH),
    Case("Mid-epoch, random augmentation in workers", _WORKERS, _WORKERS, subject=_CUT_EPOCH),
    Case("Layers defined in another order", after=Script(defined=("second", "first"))),
    Case("Unfrozen layer", before=Script(frozen=True), unbroken=Script(idle_steps=_MID_EPOCH), subject="first."),
    Case("Renamed layer", after=Script(defined=("first", "last")), subject="last."),
    Case("Newest checkpoint cut short", harm=_cut, subject="damaged"),
    Case("One flipped bit in the newest checkpoint", harm=_flip_a_bit, subject="damaged"),
)


@contextmanager
def _messages() -> Iterator[list[str]]:
    """Collects, and so keeps off the screen, what is warned of and what transformers logs."""
    said: list[str] = []
    handler, logger = logging.Handler(), logging.getLogger("transformers")
    handler.emit = lambda record: said.append(record.getMessage())
    handlers, logger.handlers = logger.handlers, [handler]
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: said.append(str(message))
        try:
            yield said
        finally:
            logger.handlers = handlers


def _weights(model: nn.Module) -> list[bytes]:
    """In the order of the layers' names, which a rename here leaves as it is."""
    return [weight.numpy().tobytes() for _, weight in sorted(model.state_dict().items())]


def judge_fit(fitter: type[Fitter], case: Case, path: Path) -> str:
    def fit(script: Script, model: nn.Module, folder: str, *, resume: bool = False, stop: int | None = None) -> str:
        return fitter().fit(model, samples(script), path / folder, workers=script.workers, resume=resume, stop=stop)

    unbroken = case.unbroken or case.before
    reference, resumed = network(unbroken), network(case.after, seed=1)
    with _messages(), suppress(Stop):
        fit(unbroken, reference, "unbroken")
        fit(case.before, network(case.before), "stopped", stop=case.stop)
    gc.collect()  # The stopped run's workers end with their iterator.
    if case.harm:
        case.harm(fitter().newest(path / "stopped"))
    untouched = _weights(resumed)

    def tells(message: str) -> bool:
        return bool(case.subject) and case.subject in message.replace(str(path), "")

    with _messages() as said:
        try:
            said.append(fit(case.after, resumed, "stopped", resume=True))
        except Exception as error:
            verdict = "refuses by name" if tells(str(error)) else "refuses"
            return verdict if _weights(resumed) == untouched else f"{verdict}, half loaded"
    told = tells(" ".join(said))
    if _weights(resumed) == _weights(reference):
        return "exact, says what changed" if told else "exact"
    return "differs, says so" if told else "**silently wrong**"
