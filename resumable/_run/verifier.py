"""`Run(verify=True)`: record the steps after each checkpoint, and compare them when a later run repeats them."""

from __future__ import annotations

import base64
import gzip
import json
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from .._engine import Engine
from .._errors import CheckpointError
from .._format.catalog import FINGERPRINTS, Name, parse
from .._report import LoadReport, abridge
from .._storage import Location
from .comparison import EARLY_STEPS, LATE_STEPS, Comparison, Fingerprints
from .fingerprint import Fingerprint, digests_by_name, take_fingerprints
from .unlisted import Unlisted

_VERSION = 2  # Fingerprints that were taken in another way cannot be compared.


class Verdict(IntEnum):
    """A run's is the highest of its ranks'."""

    OPEN = 0
    SAME = 1
    DIFFERENT = 2


class Difference(NamedTuple):
    step: int
    entries: list[str]
    causes: list[str]  # The likeliest first.


@dataclass
class Trail:
    """The fingerprints that one rank took after one checkpoint."""

    location: Location
    kernels: str
    steps: dict[int, Fingerprints] = field(default_factory=dict)
    unlisted: dict[int, dict[str, str]] = field(default_factory=dict)  # By step, the digests of what no entry holds.

    def write(self) -> None:
        steps = {step: {name: _to_json(f) for name, f in entries.items()} for step, entries in self.steps.items()}
        about = {"version": _VERSION, "of": self.location.name, "kernels": self.kernels}
        text = json.dumps({**about, "steps": steps, "unlisted": self.unlisted})
        data = gzip.compress(text.encode(), compresslevel=1)  # For its checksum, as much as for the size.
        with suppress(OSError), self.location.create(size=len(data), durable=False) as write:
            write(data)

    @classmethod
    def read(cls, location: Location) -> Trail | None:
        """None if it is absent, damaged or of no use here."""
        try:
            with closing(location.open()) as source:
                found = json.loads(gzip.decompress(source.read(0, source.size)))
        except (OSError, EOFError, zlib.error, ValueError, CheckpointError):
            return None
        if not isinstance(found, dict) or (found.get("version"), found.get("of")) != (_VERSION, location.name):
            return None
        steps = {int(step): {name: _from_json(f) for name, f in at.items()} for step, at in found["steps"].items()}
        return cls(location, found["kernels"], dict(steps), {int(step): at for step, at in found["unlisted"].items()})


def _to_json(fingerprint: Fingerprint) -> dict[str, Any]:
    samples = [[*key, base64.b64encode(values.tobytes()).decode()] for key, values in fingerprint.samples.items()]
    return {**vars(fingerprint), "samples": samples}


def _from_json(fields: dict[str, Any]) -> Fingerprint:
    samples = {
        (role, kind): np.frombuffer(base64.b64decode(text), np.float32) for role, kind, text in fields["samples"]
    }
    return replace(Fingerprint(**fields), samples=samples)


def _kernels() -> str:
    """What decides how the CPU rounds."""
    return f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"


def is_comparable(report: LoadReport) -> bool:
    """Whether a load was exact, or would be but for what no entry holds and for DDP's order of first sums."""
    kinds = {change.kind for change in report.changes}
    if kinds & {"renamed", "regrouped", "code"}:  # The earlier fingerprints are of other names, groups or settings.
        return False
    serious = {change.kind for change in report.changes if not change.is_harmless}
    return report.exact or serious <= {"rounding", "unlisted"}


class Verifier:
    """One rank's part. It never communicates, and never stops a run."""

    def __init__(self, engine: Engine, folder: Location, unlisted: Unlisted | None) -> None:
        self._engine, self._folder, self._unlisted = engine, folder, unlisted
        self.verdict = Verdict.OPEN
        self.difference: Difference | None = None
        self._loads = engine.loads
        self._steps_since = 0  # Since the checkpoint that was last saved or resumed.
        self._trail: Trail | None = None  # The one being recorded.
        self._expected: dict[int, Fingerprints] = {}  # By step: what an earlier run recorded, and is still to come.
        self._expected_unlisted: dict[int, dict[str, str]] = {}
        self._suspects: dict[str, None] = {}  # The unlisted names that have differed, in the order that they first did.
        self._comparison: Comparison | None = None

    def saved(self, name: Name) -> None:
        self._forget_if_loaded()
        self._trail, self._steps_since = Trail(self._location(name), _kernels()), 0

    def resumed(self, name: Name) -> None:
        """Call after a load of this checkpoint that `is_comparable`."""
        self._forget_if_loaded()
        earlier = Trail.read(self._location(name))
        if earlier is None:
            self.saved(name)
        elif (start := self._take()) is not None:
            self._expected, self._expected_unlisted = dict(earlier.steps), earlier.unlisted
            self._comparison = Comparison(start, same_kernels=earlier.kernels == _kernels())

    def stepped(self, step: int) -> None:
        self._forget_if_loaded()
        self._steps_since += 1
        trail = self._trail if self._steps_since in EARLY_STEPS + LATE_STEPS else None
        expected = self._expected.pop(step, None)
        if (trail is None and expected is None) or (now := self._take()) is None:
            return
        if expected is not None and self._comparison is not None:
            self.verdict = Verdict.SAME
            earlier = self._expected_unlisted.get(step, {})
            self._suspects |= {name: None for name, digest in self._digests(earlier).items() if digest != earlier[name]}
            if entries := self._comparison.differing(expected, now):
                causes = self._unlisted.likeliest(list(self._suspects)) if self._unlisted else []
                self.verdict, self.difference = Verdict.DIFFERENT, Difference(step, entries, causes)
            if entries or not self._comparison.can_go_on:
                self._expected = {}
        if trail is not None:
            trail.steps[step] = now
            trail.unlisted[step] = self._digests(self._unlisted.names if self._unlisted else ())
            trail.write()

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        if self._unlisted is None:
            return {}
        roots, claims = self._unlisted.roots()
        return digests_by_name(roots, list(names), claims, with_floats=True)

    def _forget_if_loaded(self) -> None:
        """After a rollback or any other load, the run no longer follows from its last checkpoint."""
        if self._loads != self._engine.loads:
            self._trail, self._expected, self._loads = None, {}, self._engine.loads

    def _take(self) -> Fingerprints | None:
        with suppress(CheckpointError):  # What cannot be stored is for the next save to report.
            return take_fingerprints(self._engine)
        return None

    def _location(self, name: Name) -> Location:
        return self._folder.child(FINGERPRINTS).child(f"{name}.rank{self._engine.group.rank}.gz")


def describe(by_rank: list[Difference | None]) -> str:
    """The warning, from what each rank has found."""
    found = {rank: difference for rank, difference in enumerate(by_rank) if difference}
    step = min(difference.step for difference in found.values())
    entries = list(dict.fromkeys(entry for difference in found.values() for entry in difference.entries))
    ranks = f" on rank{'s' * (len(found) > 1)} {abridge(list(map(str, found)))}" if len(by_rank) > 1 else ""
    causes = list(dict.fromkeys(cause for difference in found.values() for cause in difference.causes))
    differing = f"At step {step} these entries differ{ranks}: {abridge(entries, 10)}."
    opening = "This run has not repeated what it did before it was stopped."
    if causes:
        return (
            f"{opening} The likely cause is {abridge(causes)}, which no entry holds: add it to the state, or use "
            f"resumable.loop.\n{differing}"
        )
    return (
        f"{opening} {differing}\nThe usual cause is something that no entry holds, such as a counter, a generator or a "
        "data iterator. `resumable rehearse` helps to find it. Other causes:\n"
        "  run.step() or run.save() is not last in the loop: a resume skips what follows and repeats what precedes.\n"
        "  The script has changed, or it seeds or draws random numbers between run.resume() and the loop."
    )


def prune_fingerprints(folder: Location, is_gone: Callable[[Name], bool]) -> None:
    """Remove those of the checkpoints that are gone. What cannot be removed is only a few small files."""
    with suppress(OSError):
        for file in folder.child(FINGERPRINTS).children():
            if (name := parse(file.name.partition(".rank")[0])) and is_gone(name):
                file.remove()
