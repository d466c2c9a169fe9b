"""From the records of the starts to a verdict."""

from __future__ import annotations

import shlex
from dataclasses import replace
from functools import cached_property

from ..._report import abridge
from .causes import Suspect, suspects
from .differences import Evidence, untried
from .journal import is_part_of
from .mentions import Place
from .names import shown_path
from .obstacles import halted, unknown, was_refused_at_its_end
from .source import Source
from .starts import Start
from .steps import Comparison, Parting, compare
from .verdict import Cause, Verdict

_DETERMINISM = "Some kernels are not deterministic. Call torch.use_deterministic_algorithms(True), or use the CPU."
_PLUG_INS = {
    "lightning": "Or add callbacks=[resumable.lightning.Resumable()] to the Trainer, which then keeps all of this.",
    "transformers": "Or use resumable.transformers.ResumableTrainer, which keeps all of this.",
}


class Judge:
    def __init__(self, first: Start, resumed: Start, resume: list[str], seconds: float) -> None:
        self._first, self._resumed, self._resume, self._seconds = first, resumed, resume, seconds
        self._stop = first.stop or 0
        self._comparisons = _compare(first, resumed, self._stop)
        self._parting = _earliest(self._comparisons)
        self._same = self._comparisons[0].same if 0 in self._comparisons else 0

    @cached_property
    def _evidence(self) -> list[Evidence]:
        found = (_evidence(self._first, self._resumed, *pair, self._stop) for pair in self._comparisons.items())
        return [evidence for evidence in found if evidence is not None]

    @cached_property
    def _source(self) -> Source:
        return Source(file for evidence in self._evidence for file in evidence.unbroken.files)

    @cached_property
    def _suspects(self) -> list[Suspect]:
        return suspects(self._evidence, self._parting, self._source)

    @property
    def _ends_elsewhere(self) -> bool:
        ours, theirs = self._first.last_step, self._resumed.last_step
        return (self._resumed.has_finished and theirs < ours) or (self._first.has_finished and theirs > ours)

    @property
    def _started_from_nothing(self) -> bool:
        if all(ranks.unbroken.facts["weights"] == ranks.resumed.facts["weights"] for ranks in self._evidence):
            return False
        read = (event["path"] for event in self._resumed.events.get("read", ()))
        if not any(is_part_of(path, found) for path in read for found in self._first.written):
            return True
        start, unbroken, resumed = self._evidence[0].start, self._evidence[0].unbroken, self._evidence[0].resumed
        has_first_weights = start is not None and start.facts["weights"] == resumed.facts["weights"]
        return start is not None and has_first_weights and resumed.counts == start.counts != unbroken.counts

    @property
    def _stood_still(self) -> bool:
        """Such steps agree whatever the resume has lost."""
        return bool(self._evidence) and all(
            each.comparison.weights == each.unbroken.facts["weights"] for each in self._evidence
        )

    @property
    def agrees(self) -> bool:
        return self._parting is None and not self._resumed.has_failed and not self._ends_elsewhere

    @property
    def wants_control(self) -> bool:
        """Whether the difference could be one that any two runs of this script have."""
        if self._parting is None or self._started_from_nothing or halted(self._resumed, ""):
            return False
        return not any(s.is_decisive or (s.is_certain and not self._parting.is_rounding) for s in self._suspects)

    @property
    def untried(self) -> list[str]:
        """What training depends on, and had not yet changed at the stop."""
        return untried(self._evidence[0], self._source) if self._evidence else []

    def verdict(self, control: Start | None = None) -> Verdict:
        verdict = self._decide(control)
        return replace(verdict, stop=self._stop, compared=self._same + (self._parting is not None))

    def _decide(self, control: Start | None) -> Verdict:
        cut_alike = was_refused_at_its_end(self._first) and self._resumed.last_step >= self._first.last_step
        if self._parting is None and not cut_alike and (verdict := halted(self._resumed, "the resumed script")):
            return verdict
        if self._started_from_nothing:
            return self._from_nothing()
        if self._parting is not None:
            return self._parted(self._parting, control)
        if self._ends_elsewhere:
            ours, theirs = self._first.last_step, self._resumed.last_step
            ending = f"ends at step {theirs:,}, too early" if theirs < ours else f"goes on past step {ours:,}, the last"
            causes = [s.cause for s in self._suspects if s.is_decisive] or [self._other_length(ending)]
            return self._differs(f"the resumed run {ending}.", causes)
        if not self._same:
            return unknown(
                f"the resumed script took no step within the time limit of {self._seconds:g} s.", "Raise --time-limit."
            )
        steps = f"steps {self._stop + 1:,} to {self._stop + self._same:,}"
        if any(suspect.is_decisive for suspect in self._suspects):
            causes = [suspect.cause for suspect in self._suspects if suspect.is_decisive]
            return self._differs(f"{steps} agree, but the resume loses state that matters later.", causes)
        if self._resumed.timed_out and not self._first.timed_out and self._resumed.last_step < self._first.last_step:
            reason = f"{steps} agree, but the resumed script then met the time limit, and the unbroken one did not."
            return unknown(
                reason, "Look for where it hangs, or raise --time-limit.", output=self._resumed.last_output()
            )
        if self._stood_still:
            advice = (
                "Look for a loss that is NaN, a rate of zero, or an optimizer that does not hold the model's weights."
            )
            return unknown(f"{steps} agree, but they change no weight.", advice, notes=self._unrestored())
        drawn = [suspect.cause.name for suspect in self._suspects if suspect.is_lost and suspect.is_generator]
        if drawn and (read_back := self._about_files_read_back()):
            return unknown(f"{steps} agree, but {drawn[0]} is not restored, and a file may hold its draws.", *read_back)
        reason = f"Exact: resumed after step {self._stop:,}, {steps} agree bit for bit."
        reached_the_end = self._first.has_finished and self._resumed.last_step >= self._first.last_step
        return Verdict("exact", reason + " No later step was compared." * (not reached_the_end), notes=self._limits())

    def _parted(self, parting: Parting, control: Start | None) -> Verdict:
        step = parting.actual.number
        causes = [suspect.cause for suspect in self._suspects if suspect.is_listed]
        if control is not None and (noise := _earliest(_compare(self._resumed, control, self._stop))):
            if noise.is_rounding and parting.is_rounding:
                reason = f"only rounding differs from step {step:,} on, as it does between two unbroken runs."
                return unknown(reason, _DETERMINISM, step=step, notes=self._unrestored())
            if not noise.is_rounding:
                reason = (
                    f"the script is not deterministic, so two unbroken runs differ too. Two starts from one "
                    f"checkpoint part at step {noise.actual.number:,}."
                )
                what = "batches" if noise.other_batch else "rates" if noise.other_rate else "steps"
                advice = f"Look for what its {what} take from a clock, from the system's entropy or from a race."
                return unknown(reason, advice, step=step, notes=self._unrestored())
        if parting.is_rounding and not any(s.is_decisive or s.is_likely for s in self._suspects):
            reason = f"only rounding differs from step {step:,} on, and no lost state explains it."
            return unknown(reason, _DETERMINISM, step=step, notes=self._unrestored())
        notes = ["The difference is no larger than rounding."] * parting.is_rounding + self._about_data(parting)
        reason = f"the resumed run differs from step {step:,} on."
        verdict = replace(self._differs(reason, causes or [self._unseen(parting)], notes), step=step)
        return verdict if causes else replace(verdict, advice=[])  # What no variable shows, the library would lose too.

    def _about_data(self, parting: Parting) -> list[str]:
        step = parting.actual.number
        served_at = next(found.served_at for found in self._comparisons.values() if found.parting is parting)
        if any(suspect.is_counter for suspect in self._suspects):  # Its own line says so.
            return []
        if parting.positions is not None:
            ours, theirs = parting.positions
            verb = "repeats" if theirs < ours else "is skipped"
            return [f"Data {verb}: step {step:,} gets batch {theirs:,} of its epoch, rather than batch {ours:,}."]
        if served_at is not None:
            verb = "repeats" if served_at < step else "is skipped"
            return [f"Data {verb}: step {step:,} gets the batch that the unbroken run had at step {served_at:,}."]
        return [f"Step {step:,} gets another batch."] * parting.other_batch

    def _unseen(self, parting: Parting) -> Cause:
        what = "the data" if parting.other_batch else "the rate" if parting.other_rate else "the step"
        fix = "Look for state in a running generator, a worker, a child process or an object written in C."
        blind = self._first.first("blind") or self._resumed.first("blind")
        detail = f"the state could not be read: {blind['error']}" if blind else "differs, though no variable does"
        return Cause(what, detail, fix)

    def _other_length(self, ending: str) -> Cause:
        return Cause(
            "the position in the loop", ending, "Save the epoch and the step, and go on with the very next one."
        )

    def _from_nothing(self) -> Verdict:
        if self._resume:
            fix = f"Check that the script loads its checkpoint when it is given {shlex.join(self._resume)}."
        else:
            fix = 'Give the words that make it resume, as in --resume "--resume {dir}/last.pt".'
        cause = Cause("the checkpoint", f"not loaded from {abridge(sorted(self._first.at_stop), 3)}", fix)
        return replace(self._differs("the resumed run started from nothing.", [cause]), step=self._stop + 1)

    def _differs(self, reason: str, causes: list[Cause], notes: list[str] | None = None) -> Verdict:
        numbers = {it for event in self._resumed.events.get("read back", ()) for it in event["numbers"]}
        misread = [suspect.cause for suspect in self._suspects if suspect.resumed_as in numbers]
        if (read_back := self._about_files_read_back()) and causes and causes[0] in misread:
            return unknown(f"{causes[0].name} differs, and may come from outside the scratch folder.", *read_back)
        return Verdict("differs", f"Not exact: {reason}", causes, [*(notes or ()), *read_back], self._alternative())

    def _about_files_read_back(self) -> list[str]:
        paths = [shown_path(event["path"]) for event in self._resumed.events.get("read back", ())]
        note = f"The resume read {abridge(paths, 3)} as later steps had left it. If that is state, keep it in {{dir}}."
        return [note] * bool(paths)

    def _alternative(self) -> list[str]:
        """How this library would keep all of it, unless the script uses the library already."""
        if not self._evidence:
            return []
        view = self._evidence[0].unbroken
        iterators = []
        if self._parting and self._parting.positions and (read := self._source.drawn_at(r"^next\(", view.running)):
            iterators.append(
                f"  {shown_path(read.file)}:{read.line}   next() of resumable.ResumableLoader(dataloader).forever(), "
                "in place of iter(dataloader)"
            )
        if "adopted" in self._first.events:
            return ["Or let the library keep the position:", *iterators] * bool(iterators)
        if plug_in := next((text for package, text in _PLUG_INS.items() if package in view.drivers), None):
            return [plug_in]
        heads = self._source.wrapped_loops([Place(*place) for place in view.stack])
        lines = [f"  {shown_path(place.file)}:{place.line}   {text}" for place, text in heads]
        offer = "Or leave the saving and loading to resumable.loop, which keeps all of this:"
        return [offer, *lines, *iterators] * bool(lines)

    def _unrestored(self) -> list[str]:
        names = [suspect.cause.name for suspect in self._suspects if suspect.is_lost]
        return [f"Not restored: {abridge(names)}."] * bool(names)

    def _limits(self) -> list[str]:
        notes = [f"{note} These steps do not depend on that." for note in self._unrestored()]
        if self._first.timed_out or self._resumed.timed_out:
            notes.append(
                f"The time limit of {self._seconds:g} s ended the comparison early. Raise --time-limit to see more."
            )
        if refused := self._first.first("refused"):
            notes.append(f"The script was then stopped, as it was about to {refused['deed']} {refused['path']}.")
        if blind := self._first.first("blind") or self._resumed.first("blind"):
            notes.append(f"Only the steps were compared, as the script's state could not be read: {blind['error']}")
        return notes


def _evidence(first: Start, resumed: Start, rank: int, comparison: Comparison, stop: int) -> Evidence | None:
    ours, theirs = first.view(rank, "next", stop), resumed.view(rank, "next", stop)
    if ours is None or theirs is None:
        return None
    later, later_resumed = first.view(rank, "later"), resumed.view(rank, "later")
    reused = {(event["rank"], event["step"], event["loader"]) for event in first.events.get("reused", ())}
    restarted = [
        e for e in resumed.events.get("workers", ()) if e["rank"] == rank and (rank, e["step"], e["loader"]) in reused
    ]
    return Evidence(
        ours,
        theirs,
        start=first.view(rank, "start"),
        saved=first.view(rank, "saved", stop),
        loaded=resumed.view(rank, "resumed"),
        later=(later, later_resumed) if later and later_resumed and later.step == later_resumed.step else None,
        last=later,
        comparison=comparison,
        restarted=restarted,
        rank=rank,
    )


def _compare(one: Start, other: Start, stop: int) -> dict[int, Comparison]:
    return {rank: compare(one.plan.steps_of(rank), other.plan.steps_of(rank), stop) for rank in one.ranks}


def _earliest(comparisons: dict[int, Comparison]) -> Parting | None:
    """Under DDP, one rank's other batch changes the weights of all."""
    partings = (comparison.parting for comparison in comparisons.values() if comparison.parting)
    return min(partings, key=lambda parting: (parting.actual.number, not parting.other_batch), default=None)
