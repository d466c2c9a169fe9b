"""Which folder an outermost loop gets, where a program has given the same one to several."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType

import torch
from torch import nn

from .._code.interpreter import get_locals, stack
from .._compat.modules import is_module
from .._errors import UnsupportedError
from .._frames.variables import users_frames
from .._report import LoadReport
from .spelling import where

Place = tuple[CodeType, int]


def _is_same(a: list[Place], b: list[Place]) -> bool:
    """A notebook's cell is compiled anew each time that it is run, and is then another place."""
    return len(a) == len(b) and all(x[0] is y[0] and x[1] == y[1] for x, y in zip(a, b, strict=True))


@dataclass
class Use:
    """One call of `loop` with a folder."""

    folder: str
    stack: list[Place]
    models: weakref.WeakSet[nn.Module]
    is_in_file: bool
    has_ended: bool = False
    is_rerun: bool = False  # Whether a notebook runs it again, with the variables as the last run has left them.
    random_start: bytes = field(default_factory=lambda: torch.get_rng_state().numpy().tobytes())
    follows_itself: bool = False  # Whether the program has ended this loop before, and calls it for another run.
    is_other_run: bool = False  # Whether it starts from other random numbers than then, or from the trained model.

    def refuse_if_repeated(self, frame: FrameType, report: LoadReport) -> None:
        """Called when a resume finds nothing left to do."""
        has_other_data = any(change.kind in ("code", "setting", "restored", "unsaved") for change in report.changes)
        if self.follows_itself and (self.is_other_run or has_other_data):
            raise UnsupportedError(
                f"{where(frame)}: this loop has just ended in {self.folder}, so it would now run no iteration. For "
                "separate runs, such as folds or seeds, give each a folder of its own. Or give the folder to the "
                "outermost loop, as in `for fold in loop(range(5), folder)`, and none to this one."
            )


_uses: dict[str, list[Use]] = {}


def use_folder(directory: str | os.PathLike[str], frame: FrameType) -> Use:
    """A program's second outermost loop gets the subfolder `loop-2`, so that each has a history of its own."""
    folder = os.fspath(directory)
    uses = _uses.setdefault(folder if "://" in folder else os.path.abspath(folder), [])
    callers = [(found.f_code, found.f_lasti) for found in users_frames(frame) if found is not frame]
    is_in_file = frame.f_code.co_filename == frame.f_globals.get("__file__")
    use = Use(folder, [*callers, (frame.f_code, frame.f_lasti)], weakref.WeakSet(_models_in(frame)), is_in_file)
    use.is_rerun = not is_in_file and any(set(old.models) == set(use.models) for old in uses)
    number = next((n for n, old in enumerate(uses) if _is_same(old.stack[-1:], use.stack[-1:])), None)
    if number is not None:
        old, uses[number] = uses[number], use
        shares_models = bool(use.models) and set(old.models) == set(use.models)
        is_a_program = _is_a_program(frame)  # A test calls its training again to see it resume, from another seed.
        use.follows_itself = old.has_ended and (is_a_program or _is_same(old.stack, use.stack))
        use.is_other_run = shares_models or (is_a_program and use.random_start != old.random_start)
    elif uses and _follows(use, uses[-1]):
        number = len(uses)
        uses.append(use)
    else:
        uses[:] = [use]
    if number:
        use.folder = f"{folder.rstrip('/')}/loop-{number + 1}"
    return use


def _is_a_program(innermost: FrameType) -> bool:
    """Whether a `__main__` file has called it, and not by way of a test runner."""
    for frame in stack(innermost):
        name = str(frame.f_globals.get("__name__"))
        if name.partition(".")[0] in ("unittest", "_pytest"):
            return False
        if name == "__main__" and frame.f_code.co_name == "<module>":
            return frame.f_code.co_filename == frame.f_globals.get("__file__")
    return False


def _follows(use: Use, earlier: Use) -> bool:
    """Whether it is the next loop of one program, rather than the earlier one after an edit."""
    is_in_same_code = use.stack[-1][0] is earlier.stack[-1][0]
    trains_same_model = use.is_in_file and not set(use.models).isdisjoint(earlier.models)
    return earlier.has_ended and (is_in_same_code or trains_same_model)


def _models_in(frame: FrameType) -> Iterator[nn.Module]:
    names = frame.f_code.co_names
    values = [*get_locals(frame).values(), *(frame.f_globals[name] for name in names if name in frame.f_globals)]
    for value in values:
        parts = (
            vars(value).values() if value is get_locals(frame).get("self") and hasattr(value, "__dict__") else [value]
        )
        yield from (part for part in parts if is_module(part))
