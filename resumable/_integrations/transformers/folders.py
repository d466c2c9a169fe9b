"""The `checkpoint-N` folders of a run: which to resume from, how one is written, and which to delete."""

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

from ..._errors import CorruptError
from ..._format.snapshot import Snapshot
from ..._opening import open_snapshot
from ..._storage import locate
from .adapters import accept_replaced_layers
from .seal import SEAL, Seal

UNFINISHED = "checkpoint-is-incomplete.txt"  # The Trainer's just-in-time saves use the same mark.
_STOCK_ENTRIES = ("model", "optimizer", "scheduler", "scaler", "rng")  # The Trainer reads the rest itself.
_NAME = re.compile(r"\.?checkpoint-(\d+)(\.replaced)?")


@dataclass(frozen=True)
class Folder:
    """One checkpoint. Without a seal it is the stock Trainer's, or else torn."""

    path: Path
    seal: Seal | None = None
    fault: str | None = None  # What is known to be wrong with it.
    torn: bool = False  # Whether its save never ended.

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
        names = {file.name for file in path.iterdir()}
        lost_optimizer = "scheduler.pt" in names and "optimizer.pt" not in names
        if UNFINISHED in names or "trainer_state.json" not in names or lost_optimizer:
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

    def verify(self) -> None:
        if self.fault:
            raise CorruptError(self.fault)
        if self.seal:
            self.seal.verify(self.path)
        else:
            with open_snapshot(locate(self.path)) as snapshot:
                snapshot.verify()

    def open(self, model: nn.Module) -> Snapshot:
        if self.seal:
            snapshot = self.seal.snapshot(self.path, model)
            accept_replaced_layers(snapshot, model)
            return snapshot
        snapshot = open_snapshot(locate(self.path))
        snapshot.entries = {name: saved for name, saved in snapshot.entries.items() if name in _STOCK_ENTRIES}
        return snapshot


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


def checked(path: Path) -> Folder:
    folder = Folder.at(path)
    folder.verify()
    return folder


def choose(asked: Path | None, output: Path, *, missing_ok: bool) -> tuple[Folder | None, dict[int, str]]:
    """What to resume from, and by step the faults of the newer checkpoints that were passed over.

    `asked` is a checkpoint or a run's folder. None stands for `output`, the folder that this run writes to.
    """
    may_start_anew = missing_ok and all(folder.torn for folder in survey(output))  # Or it would lose checkpoints.
    if asked is None or _is_run(asked):
        return _newest_sound(asked or output, missing_ok=may_start_anew)
    try:
        return checked(asked), {}
    except FileNotFoundError:
        if may_start_anew:
            return None, {}
        raise
    except CorruptError as error:
        raise CorruptError(f"{error}\nresume_from_checkpoint=True takes the newest sound checkpoint.") from None


def _is_run(path: Path) -> bool:
    """A run's folder may have no checkpoint yet, and after `save_state` it has a `trainer_state.json` of its own."""
    like_checkpoint = _NAME.fullmatch(path.name) or (path / "trainer_state.json").exists() or (path / SEAL).exists()
    return bool(survey(path)) or (path.is_dir() and not like_checkpoint)


def _newest_sound(run: Path, *, missing_ok: bool) -> tuple[Folder | None, dict[int, str]]:
    folders, faults = survey(run), {}
    for folder in reversed(folders):
        try:
            folder.verify()
        except CorruptError as error:
            faults[folder.step] = str(error)
        else:
            return folder, faults
    if missing_ok and all(folder.torn for folder in folders):
        return None, faults
    if not folders:
        raise ValueError(
            f"No valid checkpoint found in output directory ({run}). To start a run that has none yet, pass "
            'resume_options={"missing_ok": True}.'
        )
    cure = "Restore one from a copy, or start over without resume_from_checkpoint."
    raise CorruptError("\n  ".join([f"Every checkpoint in {run} is damaged. {cure}", *faults.values()]))


class Writing:
    """One save. Whenever it is cut off, the checkpoints that were there before can still be resumed."""

    def __init__(self, run: Path, step: int) -> None:
        self.run, self.step, self.path = run, step, _place(run, step)

    def begin(self) -> int:
        """Make an empty folder that is marked as unfinished, and return the new checkpoint's branch."""
        others = [folder for folder in survey(self.run) if not folder.fault]
        if any(folder.path == self.path for folder in others):
            _delete(_replaced(self.path))
            self.path.rename(_replaced(self.path))
        _delete(self.path)
        self.path.mkdir(parents=True)
        (self.path / UNFINISHED).touch()
        return others[-1].branch + (others[-1].step > self.step) if others else 0

    def files(self) -> list[str]:
        written = (file for file in self.path.rglob("*") if file.is_file() and file.name != UNFINISHED)
        return sorted(file.relative_to(self.path).as_posix() for file in written)

    @contextmanager
    def undone_on_error(self, *, owner: bool) -> Iterator[None]:
        """Leave no torn folder for the stock Trainer to take as the newest. Only the rank that began it does this."""
        try:
            yield
        except BaseException:
            if owner and not (self.path / SEAL).exists():
                with suppress(OSError):  # The first error is the one to show.
                    shutil.rmtree(self.path)
                    _replaced(self.path).rename(self.path)
            raise

    def finish(self, limit: int | None, best: str | None, damaged: Collection[int]) -> None:
        """After the seal: tidy up, and keep `limit` checkpoints, among which torn and damaged ones do not count."""
        (self.path / UNFINISHED).unlink(missing_ok=True)
        _delete(_replaced(self.path))
        if limit is None or limit <= 0:
            return
        folders = survey(self.run)
        sound = [folder.step for folder in reversed(folders) if not folder.fault and folder.step not in damaged]
        steps_by_name = {_place(self.run, folder.step).name: folder.step for folder in folders}
        protected = {self.step, steps_by_name.get(Path(best or "").name, self.step)}
        kept = [*protected, *(step for step in sound if step not in protected)][: max(limit, len(protected))]
        for folder in folders:
            if folder.step not in kept:
                _delete(_place(self.run, folder.step))
                _delete(_replaced(_place(self.run, folder.step)))

    def withdraw(self) -> None:
        """For a save that is put off: remove the empty folder that a just-in-time save has made for it."""
        if [file.name for file in self.path.glob("*")] == [UNFINISHED]:
            shutil.rmtree(self.path)


def _delete(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    elif path.is_dir():
        # Without this file, what is left of a half-deleted folder cannot pass for a checkpoint.
        (path / "trainer_state.json").unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)  # As the Trainer does: a file that is in use must not end the run.
