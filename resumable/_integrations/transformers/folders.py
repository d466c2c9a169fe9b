"""The `checkpoint-N` folders of a run: which to resume from, how one is written, and which to delete.

Even with a limit of 1, the last checkpoint stays if the run was stopped early or the best one is damaged. After a
resume from an earlier checkpoint, what is saved counts as newer than the steps that were left behind.
"""

from __future__ import annotations

import errno
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ... import CorruptError
from ..interface import PROGRESS, SEAL, Opened, Ranks, Seal

UNFINISHED = "checkpoint-is-incomplete.txt"  # The Trainer's just-in-time saves use the same mark.
_STOCK_ENTRIES = ("model", "optimizer", "scheduler", "scaler", "rng")  # The Trainer reads the rest itself.
_NAME = re.compile(r"\.?checkpoint-(\d+)(\.replaced)?")


@dataclass(frozen=True)
class Folder:
    """One checkpoint. Without a seal it is the stock Trainer's, or else torn."""

    path: Path
    seal: Seal | None = None
    fault: str | None = None  # What is known to be wrong with it.
    torn: bool = False  # Whether it looks as if its save never ended.

    @classmethod
    def at(cls, path: Path) -> Folder:
        """The folder or, if it is torn, the one that it was about to replace. Only a seal's header is read."""
        found = [cls._examine(place) for place in (path, _replaced(path)) if place.is_dir()]
        if not found:
            raise FileNotFoundError(errno.ENOENT, "There is no such checkpoint folder", str(path))
        return min(found, key=lambda folder: folder.torn)

    @classmethod
    def _examine(cls, path: Path) -> Folder:
        if (path / SEAL).exists():
            try:
                return cls(path, Seal.read(path))
            except CorruptError as error:
                return cls(path, fault=str(error))
        if (path / UNFINISHED).exists() or not (path / PROGRESS).exists():
            return cls(path, fault=f"{path} was never written to its end. Use an earlier checkpoint.", torn=True)
        return cls(path)

    @property
    def step(self) -> int:
        return int(_NAME.split(self.path.name)[1])

    @property
    def notes(self) -> dict[str, Any]:
        return self.seal.notes if self.seal else {}

    @property
    def branch(self) -> int:
        """How often the run had gone back behind its newest checkpoint when this one was written."""
        return self.notes.get("branch", 0)

    @property
    def is_unfinished(self) -> bool:
        """Whether it has the mark of a save that was cut off. One that is only torn may have been thinned by hand."""
        return self.torn and (self.path / UNFINISHED).exists()

    @property
    def has_lost_optimizer(self) -> bool:
        """Of a stock folder. A seal knows which files there were."""
        return self.seal is None and (self.path / "scheduler.pt").exists() and not any(self.path.glob("optimizer*"))

    def verify(self, ranks: Ranks, *, weights_only: bool = False) -> None:
        """Raise `CorruptError` on all ranks if the load would meet damage."""
        if self.seal:
            self.seal.verify(self.path, ranks, weights_only=weights_only)
        elif self.fault and not (weights_only and self.torn and not self.is_unfinished):
            raise CorruptError(self.fault)
        else:
            ranks.on_first_rank(lambda: Opened.foreign(self.path, _STOCK_ENTRIES).verify())

    def open(self, model: nn.Module, *, weights_only: bool = False) -> Opened:
        if self.seal:
            return self.seal.open(self.path, model, weights_only=weights_only)
        return Opened.foreign(self.path, _STOCK_ENTRIES)


def _replaced(path: Path) -> Path:
    """Where a checkpoint waits while another of the same step is written. The Trainer does not look there."""
    return path.parent / f".{path.name}.replaced"


def _place(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def survey(run: Path) -> list[Folder]:
    """Oldest first. Steps that a run abandoned when it went back are older than what it wrote afterwards."""
    matches = (_NAME.fullmatch(path.name) for path in run.glob("*checkpoint-*") if path.is_dir())
    places = {run / match[0].removeprefix(".").removesuffix(".replaced") for match in matches if match}
    folders = [Folder.at(place) for place in places]
    latest = max((folder.branch for folder in folders), default=0)
    return sorted(folders, key=lambda folder: (latest if folder.fault else folder.branch, folder.step))


def choose(asked: Path | None, output: Path, ranks: Ranks, *, missing_ok: bool) -> tuple[Folder | None, dict[int, str]]:
    """What to resume from, and by step the faults of the newer checkpoints that were passed over.

    `asked` is a checkpoint or a run's folder. None stands for `output`, the folder that this run writes to.
    """
    # Starting anew over finished checkpoints would lose them.
    may_start_anew = missing_ok and ranks.on_first_rank(lambda: all(folder.torn for folder in survey(output)))
    if asked is None or ranks.on_first_rank(lambda: _is_run(asked)):
        return _newest_valid(asked or output, ranks, missing_ok=may_start_anew)
    try:
        folder = ranks.on_first_rank(lambda: Folder.at(asked))
        folder.verify(ranks)
    except FileNotFoundError:
        if may_start_anew:
            return None, {}
        raise
    except CorruptError as error:
        raise CorruptError(f"{error}\nresume_from_checkpoint=True takes the newest valid checkpoint.") from None
    return folder, {}


def _is_run(path: Path) -> bool:
    """A run's folder may have no checkpoint yet, and after `save_state` it has a `trainer_state.json` of its own."""
    like_checkpoint = _NAME.fullmatch(path.name) or (path / PROGRESS).exists() or (path / SEAL).exists()
    return bool(survey(path)) or (path.is_dir() and not like_checkpoint)


def _newest_valid(run: Path, ranks: Ranks, *, missing_ok: bool) -> tuple[Folder | None, dict[int, str]]:
    folders, faults = ranks.on_first_rank(lambda: survey(run)), {}
    for folder in reversed(folders):
        try:
            folder.verify(ranks)
        except CorruptError as error:
            faults[folder.step] = str(error)
            continue
        if not ranks.broadcast(folder.has_lost_optimizer):
            return folder, faults
        faults[folder.step] = f"{folder.path} has lost its optimizer's file. Pass its path to go on with a fresh one."
    if missing_ok and all(folder.torn for folder in folders):
        return None, faults
    if not folders:
        raise ValueError(
            f"No valid checkpoint found in output directory ({run}). To start a run that has none yet, pass "
            'resume_options={"missing_ok": True}.'
        )
    cure = "Restore one from a copy, or start over without resume_from_checkpoint."
    raise CorruptError("\n  ".join([f"Every checkpoint in {run} is damaged. {cure}", *faults.values()]))


def branch_from(run: Path, step: int, damaged: Collection[int]) -> int:
    """The branch of a run that starts at this step. It is a new one if the run leaves valid checkpoints behind."""
    valid = [folder for folder in survey(run) if not folder.fault and folder.step not in damaged]
    return valid[-1].branch + (valid[-1].step > step) if valid else 0


class Writing:
    """One save. Whenever it is cut off, the checkpoints that were there before can still be resumed."""

    def __init__(self, run: Path, step: int) -> None:
        self.run, self.step, self.path = run, step, _place(run, step)

    def begin(self) -> None:
        """Make an empty folder that is marked as unfinished."""
        if self.path.is_dir() and (present := Folder.at(self.path)).path == self.path and not present.is_unfinished:
            _delete(_replaced(self.path))
            self.path.rename(_replaced(self.path))
        _delete(self.path)
        self.path.mkdir(parents=True)
        (self.path / UNFINISHED).touch()

    @contextmanager
    def undone_on_error(self, *, owner: bool) -> Iterator[None]:
        """Leave no torn folder for the stock Trainer to take as the newest. Only the rank that began it does this."""
        try:
            yield
        except BaseException:
            if owner and not (self.path / SEAL).exists():
                with suppress(OSError):  # The first error is the one to show.
                    self._undo()
            raise

    def _undo(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if _replaced(self.path).exists():
            _replaced(self.path).rename(self.path)

    def finish(self) -> bool:
        """Returns whether anything was written. A subclass's save may have had nothing to write here."""
        if self.is_empty:
            self._undo()
            return False
        (self.path / UNFINISHED).unlink(missing_ok=True)
        _delete(_replaced(self.path))
        return True

    @property
    def is_empty(self) -> bool:
        return all(file.name == UNFINISHED for file in self.path.glob("*"))

    def withdraw(self) -> None:
        """For a save that is put off: remove the empty folder that a just-in-time save has made for it."""
        if self.is_empty:
            self._undo()

    def prune(self, limit: int | None, best: str | None, damaged: Collection[int]) -> None:
        """Delete what `limit` newer checkpoints have made needless. The best is one of those, as for the Trainer.

        A later step is never deleted. It may be a longer history, or a damaged folder that someone will repair.
        """
        if limit is None or limit <= 0:
            return
        folders = survey(self.run)
        protected = {_place(self.run, self.step).name, Path(best or self.path).name}
        room = limit - sum(_place(self.run, folder.step).name in protected for folder in folders)
        for folder in reversed(folders):
            place = _place(self.run, folder.step)
            if place.name in protected:
                continue
            if folder.is_unfinished or (folder.step < self.step and room <= 0):
                _delete(place)
                _delete(_replaced(place))
            elif folder.step < self.step and folder.step not in damaged and (folder.torn or not folder.fault):
                room -= 1


def _delete(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    elif path.is_dir():
        # Without this file, what is left of a half-deleted folder cannot pass for a checkpoint.
        with suppress(OSError):
            (path / PROGRESS).unlink()
        shutil.rmtree(path, ignore_errors=True)  # As the Trainer does: a file that is in use must not end the run.
