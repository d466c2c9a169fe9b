"""From all that differs after a resume to a few causes, the likeliest first.

Differences are grouped by the object that owns them. A group's score adds up what sort of state it is, how it came to
differ, what the script does with it, and whether it explains the first step that differs.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from . import views
from .differences import Difference, Evidence, History, differences, late_differences
from .names import is_gradient, is_private, shown, shown_path
from .source import Identifier, Place, Source
from .steps import GENERATORS, NUMPY, PYTHON, TORCH, Parting
from .verdict import Cause
from .views import Value


class Sort(enum.Enum):
    """Of state, each with its score when nothing else is known."""

    WEIGHTS = 61
    GRADIENTS = 55
    OPTIMIZER = 51
    GENERATOR = 50
    SCHEDULER = 48
    SCALER = 45
    DATA = 42
    SETTINGS = 41  # Of an optimizer's groups.
    VALUE = 40  # In the user's own variables and objects.
    ITERATOR = 38
    INTERNAL = 10  # In a library's objects.


# What each sort gains if the first step that differs has another batch, another rate, other gradients from the same
# batch, or other weights from the same gradients.
_EXPLAINS = {
    "batch": {Sort.GENERATOR: 24, Sort.DATA: 34, Sort.ITERATOR: 34, Sort.VALUE: 18},
    "rate": {Sort.SCHEDULER: 40, Sort.SETTINGS: 25, Sort.VALUE: 30},
    "gradients": {Sort.WEIGHTS: 15, Sort.GRADIENTS: 30, Sort.GENERATOR: 18, Sort.SCALER: 10, Sort.VALUE: 18},
    "update": {Sort.OPTIMIZER: 35, Sort.SETTINGS: 25},
}
_OTHER_WEIGHTS, _POSITION, _WORKERS = 110, 100, 95  # The scores of causes that leave no doubt.
_LISTED = 36  # A lower score is shown only if there is no higher.
_RECORD = re.compile(r"best|patience|bad_|stale|plateau|no_improve|(^|_)(wait|lowest|highest)|^(min|max)_\w*(loss|acc)")
_LOG = re.compile(r"loss|meter|hist(ory)?\b|metric|stat(s|istics)|log(s|ger)?\b|acc(uracy)?\b|correct")
_CALLS = {
    TORCH: ("torch.get_rng_state()", "torch.set_rng_state"),
    NUMPY: ("np.random.get_state()", "np.random.set_state"),
    PYTHON: ("random.getstate()", "random.setstate"),
}


@dataclass(frozen=True)
class Suspect:
    cause: Cause
    score: float
    is_decisive: bool = False  # It makes a resume inexact, even if the steps that were compared agree.
    is_certain: bool = False  # It would make any steps differ that depend on it.
    is_lost: bool = False  # It is the user's, and worth a note if it does not matter here.
    is_listed: bool = True


def suspects(ranks: Sequence[Evidence], parting: Parting | None, source: Source) -> list[Suspect]:
    by_name: dict[str, Suspect] = {}
    for evidence in ranks:
        for suspect in _Inquiry(evidence, parting, source).suspects():
            if evidence.rank:
                detail = f"{suspect.cause.detail}, on rank {evidence.rank}"
                fix = f"{suspect.cause.fix} Each rank needs its own." if suspect.cause.fix else ""
                suspect = replace(suspect, cause=replace(suspect.cause, detail=detail, fix=fix))
            if suspect.cause.name not in by_name or by_name[suspect.cause.name].score + 10 < suspect.score:
                by_name[suspect.cause.name] = suspect
    found = sorted(by_name.values(), key=lambda suspect: -suspect.score)
    if found and found[0].score < _LISTED:
        return [replace(suspect, is_listed=place < 3 and suspect.score > 0) for place, suspect in enumerate(found)]
    return [replace(suspect, is_listed=suspect.score >= _LISTED or suspect.is_decisive) for suspect in found]


class _Inquiry:
    def __init__(self, evidence: Evidence, parting: Parting | None, source: Source) -> None:
        self._evidence, self._parting, self._source = evidence, parting, source
        self._own = evidence.comparison.parting or parting  # This rank's.
        self._has_other_weights = evidence.unbroken.facts.get("weights") != evidence.resumed.facts.get("weights")

    def suspects(self) -> Iterator[Suspect]:
        counters = list(self._counters())
        yield from counters
        yield from self._position()
        yield from self._workers()
        groups: dict[tuple[Sort, str], list[Difference]] = {}
        for found in differences(self._evidence):
            sort = _sort(found)
            if not _is_text(found) and all(shown(found.name) != counter.cause.name for counter in counters):
                groups.setdefault((sort, _group(found, sort)), []).append(found)
        judged = {key: self._suspect(*key, group) for key, group in groups.items()}
        has_scheduler = any(sort is Sort.SCHEDULER and suspect.is_decisive for (sort, _), suspect in judged.items())
        is_explained = has_scheduler or any(counter.is_decisive for counter in counters)
        for (sort, _), suspect in judged.items():
            is_only_the_rate = sort is Sort.SETTINGS and suspect.cause.name.endswith(".lr")
            if not (is_only_the_rate and is_explained):
                yield suspect
        yield from self._late(list(judged.values()))

    @property
    def _symptoms(self) -> list[str]:
        if (parting := self._own) is None:
            return []
        causes = ["batch"] * parting.other_batch + ["rate"] * parting.other_rate
        if parting.other_gradients and not parting.other_batch:
            return [*causes, "gradients"]
        return causes or ["update"]

    def _suspect(self, sort: Sort, name: str, group: list[Difference]) -> Suspect:
        lead = max(group, key=lambda found: self._score(sort, found))
        alike = [found for found in group if found.history is lead.history]
        is_bulk = len(alike) > 1 and sort in (Sort.WEIGHTS, Sort.GRADIENTS, Sort.OPTIMIZER)
        cause = self._cause(sort, lead, name if is_bulk else lead.name, len(alike) if is_bulk else 1)
        is_real = lead.history is not History.MOVED
        return Suspect(
            replace(cause, names=[shown(found.name) for found in alike[:50]]),
            self._score(sort, lead),
            is_decisive=any(self._is_decisive(sort, found) for found in group),
            is_certain=is_real and (self._is_drawn_from(lead) if sort is Sort.GENERATOR else lead.role == views.ARRAY),
            is_lost=lead.history is History.LOST
            and (self._is_drawn_from(lead) if sort is Sort.GENERATOR else lead.is_users),
        )

    def _score(self, sort: Sort, found: Difference) -> float:
        score = sort.value + max((_EXPLAINS[symptom].get(sort, 0) for symptom in self._symptoms), default=0)
        score += 4 * found.is_initial - 6 * is_private(found.name)
        if sort is Sort.GENERATOR:
            return score - 20 * (found.history is History.MOVED) if self._is_drawn_from(found) else 0
        if found.history is History.MOVED:
            return score / 4
        if sort is Sort.WEIGHTS and self._has_other_weights and found.role == views.WEIGHT:
            return _OTHER_WEIGHTS
        if sort is Sort.SCHEDULER:
            return score + 3 * found.name.endswith(("last_epoch", "best")) - 30 * is_private(found.name) * found.heals
        return score + self._by_its_use(found) if sort in (Sort.VALUE, Sort.DATA, Sort.ITERATOR) else score

    def _by_its_use(self, found: Difference) -> float:
        identifier = self._identifier(found.name)
        if found.history is History.FRESH and found.role != views.ARRAY:
            return -35  # Mostly the script's own notes on the resume, such as its first epoch.
        if _RECORD.search(found.name.lower()) and self._source.compared_at(identifier):
            return 8 if "rate" in self._symptoms or self._parting is None else -4
        if self._source.is_only_logged(identifier):
            return -40
        return 3 * bool(self._source.changed_at(identifier)) - 26 * bool(_LOG.search(found.name.lower()))

    def _is_drawn_from(self, found: Difference) -> bool:
        evidence = self._evidence
        if found.name in GENERATORS:
            views_ = (evidence.start, evidence.saved, evidence.unbroken)
            has_moved = len({view.values[found.name].digest for view in views_ if view}) > 1
            return has_moved or found.name in evidence.comparison.used
        return found.history is not History.FRESH

    def _is_decisive(self, sort: Sort, found: Difference) -> bool:
        if found.history is History.MOVED:
            return False
        if sort in (Sort.WEIGHTS, Sort.OPTIMIZER, Sort.SCALER):
            return not found.heals and (
                found.role != views.COPY or found.history is not History.FRESH or sort is not Sort.WEIGHTS
            )
        if sort is Sort.SCHEDULER:
            return not found.heals and not is_private(found.name)
        if sort is Sort.GRADIENTS:
            return self._parting is not None
        if sort not in (Sort.VALUE, Sort.INTERNAL) or found.history is History.FRESH or not _is_number(found):
            return False
        identifier = self._identifier(found.name)
        if sort is Sort.INTERNAL:
            return "patience" in identifier.text
        is_record = _RECORD.search(found.name.lower()) and self._source.compared_at(identifier)
        return bool(is_record or (not found.heals and self._source.decides_at(identifier)))

    def _identifier(self, name: str) -> Identifier:
        """The last part of the name that the source would spell out."""
        root, _, rest = name.partition("/")
        spelled = [part for part in rest.split(".") if part.isidentifier()]
        return Identifier(spelled[-1]) if spelled else Identifier(*self._evidence.unbroken.variables.get(root, (root,)))

    def _cause(self, sort: Sort, lead: Difference, name: str, count: int) -> Cause:
        is_librarys = lead.owner is not None and (count > 1 or not lead.is_users or sort is Sort.WEIGHTS)
        subject = lead.owner if is_librarys and lead.owner else name
        identifier = self._identifier(subject)
        at, place = "changed", self._source.changed_at(identifier)
        if lead.history is History.FRESH:
            at, place = "made", self._source.made_at(identifier)
        elif sort is Sort.GENERATOR:
            at, place = self._where_drawn(lead, identifier)
        elif place is None and (place := self._source.used_at(identifier)):
            at = "used"
        cause = Cause(shown(name), _detail(sort, lead, count), _fix(sort, lead, shown(subject)))
        return _placed(cause, place, at)

    def _where_drawn(self, lead: Difference, identifier: Identifier) -> tuple[str, Place | None]:
        if lead.name not in GENERATORS:
            return "drawn from", self._source.used_at(identifier)
        if line := self._evidence.restoring_line(lead.name):
            return "restored", Place(*line)
        return "drawn from", self._source.drawn_at(_DRAWS[lead.name])

    def _counters(self) -> Iterator[Suspect]:
        """The variables of the loops around the step are assigned anew each time, and yet say where the run is."""
        ours, theirs = self._evidence.unbroken, self._evidence.resumed
        differing = {name for name, count in ours.counts.items() if theirs.counts.get(name, count) != count}
        spellings = {ours.variables[name][0] for name in differing}
        for counter in self._source.counters([Place(*line) for line in ours.stack]):
            name = next(
                (n for n in sorted(differing) if tuple(ours.variables[n]) == (counter.name, counter.place.file)), None
            )
            if name is not None and spellings.isdisjoint(counter.bounds):
                expected, actual = ours.counts[name], theirs.counts[name]
                effect = "repeats" if actual < expected else "skips"
                detail = f"{expected} in the unbroken run, {actual} after the resume, which {effect} some"
                fix = f"Go on with the very next value of {counter.name}, and save it if the checkpoint lacks it."
                yield Suspect(_placed(Cause(shown(name), detail, fix), counter.place), _POSITION, is_decisive=True)
                return  # The inner ones follow from it.

    def _position(self) -> Iterator[Suspect]:
        parting = self._evidence.comparison.parting
        if parting is None or not parting.other_batch or parting.actual.number != self._evidence.unbroken.step + 1:
            return
        ours, theirs = parting.expected.position, parting.actual.position
        # A loader that skips by its sampler counts from 1 too, so the counts tell only together with another batch.
        if ours and theirs and ours != theirs:
            loader = shown(self._evidence.unbroken.loader or "loader")
            detail = f"at batch {ours:,} of its epoch in the unbroken run, at batch {theirs:,} after the resume"
            fix = "Save at the end of an epoch, or go on in mid-epoch with the same order and the next batch."
            loops = self._source.loops_around([Place(*line) for line in self._evidence.unbroken.stack])
            cause = _placed(
                Cause(f"{loader} (position in the data)", detail, fix), loops[-1][0] if loops else None, "read"
            )
            yield Suspect(cause, _POSITION - 1, is_certain=True)

    def _workers(self) -> Iterator[Suspect]:
        if (parting := self._own) is None:
            return
        for event in self._evidence.restarted:
            if event["step"] < parting.actual.number and (
                parting.other_batch or TORCH in self._evidence.comparison.strayed
            ):
                name = shown(event["loader"])
                detail = "its first pass starts the persistent workers anew, with a seed from torch's generator"
                fix = f"Build {name} without persistent_workers, so that each pass is like the first."
                cause = _placed(
                    Cause(name, detail, fix), self._source.made_at(self._identifier(event["loader"])), "made"
                )
                is_restored = self._evidence.restoring_line(TORCH) is not None
                yield Suspect(cause, _WORKERS if is_restored else Sort.DATA.value, is_certain=True)

    def _late(self, others: list[Suspect]) -> Iterator[Suspect]:
        """What agrees straight after the resume, and parts later."""
        if self._parting is None and (names := late_differences(self._evidence)):
            lost = [suspect for suspect in others if suspect.is_lost and suspect.score >= _LISTED - 6]
            yield from (replace(suspect, score=suspect.score + 11, is_decisive=True) for suspect in lost[:3])
            name = names[0].partition("/")[0]
            cause = Cause(
                shown(name),
                "the same after the resume, but differs some steps later",
                "",
                names=list(map(shown, names[:50])),
            )
            yield Suspect(cause, _LISTED - 7, is_decisive=True)
        for name in self._evidence.comparison.strayed if self._parting else ():
            if all(suspect.cause.name != name for suspect in others) and name in self._evidence.comparison.used:
                fix = "Look for something that draws from it only the first time in each process."
                yield Suspect(Cause(name, "the same after the resume, but in another state by then", fix), _LISTED - 1)


_DRAWS = {
    TORCH: r"^torch\.(rand\w*|bernoulli|multinomial|normal)$|dropout$|\.r?sample$",
    NUMPY: r"^(np|numpy)\.random\.(?!seed|get_state|set_state|default_rng)",
    PYTHON: r"^random\.(?!seed|getstate|setstate|Random)",
}


def _sort(found: Difference) -> Sort:
    if is_gradient(found.name):
        return Sort.GRADIENTS
    if found.role in (views.GENERATOR, views.WEIGHT):
        return Sort.GENERATOR if found.role == views.GENERATOR else Sort.WEIGHTS
    if found.owner_role == views.OPTIMIZER and not (found.is_users and "state" not in found.name):
        return Sort.OPTIMIZER if re.search(r"[./]state($|\.)", found.name) else Sort.SETTINGS
    if found.owner_role in (views.SCHEDULER, views.SCALER):
        return Sort.SCHEDULER if found.owner_role == views.SCHEDULER else Sort.SCALER
    if (
        found.role == views.COPY
        and found.history is not History.FRESH
        and "/" in found.name
        and found.owner_role != views.DATA
    ):
        return Sort.WEIGHTS
    if found.role == views.UNSEEN:
        return Sort.ITERATOR
    if found.owner_role == views.DATA:
        return Sort.DATA
    return Sort.VALUE if found.is_users or found.owner_role == views.MODULE else Sort.INTERNAL


def _group(found: Difference, sort: Sort) -> str:
    if sort is Sort.GENERATOR:
        return found.name
    if sort is Sort.OPTIMIZER:
        return re.split(r"(?<=[./]state)\.", found.name)[0]
    if sort is Sort.GRADIENTS:
        return f"{found.owner or found.root}'s gradients"
    if sort is Sort.VALUE:
        return found.holder
    return found.owner or found.holder


def _is_text(found: Difference) -> bool:
    """Such as a path or a run's id, unless training changes it."""
    is_text = any(
        value is not None and value.text.endswith(("a str", "Path")) for value in (found.expected, found.actual)
    )
    return is_text and found.history is not History.LOST


def _is_number(found: Difference) -> bool:
    return found.role == views.OTHER


def _detail(sort: Sort, lead: Difference, count: int) -> str:
    if sort is Sort.GENERATOR:
        if lead.history is History.MOVED:
            return "restored, but the two runs draw differently between the save and the next step"
        return "saved before its last draws" if lead.history is History.EARLY else "not restored"
    ours, theirs = _text(lead.expected), _text(lead.actual)
    if count > 1 or ours == theirs or lead.role in (views.WEIGHT, views.COPY):
        amount = f", in {count:,} values" * (count > 1)
        if lead.history is History.FRESH:
            return f"not saved, and differs at each start{amount}"
        if lead.history is History.LOST:
            return (
                f"not restored{amount}"
                if lead.is_initial or lead.actual is None
                else f"not as it was before the stop{amount}"
            )
        return (
            f"changes after the checkpoint is written{amount}" if lead.history is History.EARLY else f"differs{amount}"
        )
    if lead.history is History.EARLY:
        return f"saved as {theirs}, and then changed to {ours}"
    return f"{ours} before the stop, {theirs} after"


def _text(value: Value | None) -> str:
    return "absent" if value is None else value.text


def _fix(sort: Sort, lead: Difference, subject: str) -> str:
    if lead.name in GENERATORS:
        get, put = _CALLS[lead.name]
        if lead.history is History.MOVED:
            return f"Call {get} after the last draw before the next step, and {put} after all of the set-up."
        return f"Save {get} with the checkpoint, and pass it to {put} after all of the set-up."
    if lead.history is History.EARLY:
        return f"Write the checkpoint after {subject} has changed, not before."
    if lead.history is History.MOVED:
        return f"Check what changes {subject} between the load and the first step."
    if sort is Sort.GENERATOR:
        return f"Save the state of {subject} with the checkpoint, and set it at the resume."
    if sort is Sort.GRADIENTS:
        return "Write the checkpoint straight after an optimizer step, or save the gradients too."
    if sort is Sort.ITERATOR:
        return f"Save how far {subject} has come, and advance it that far at the resume."
    if lead.history is History.FRESH:
        return f"Make {subject} the same at each start, by a seed or from the checkpoint."
    if sort is Sort.SETTINGS:
        return f"Load {subject}.state_dict() after building any scheduler, and leave its settings as they were saved."
    if sort in (Sort.WEIGHTS, Sort.OPTIMIZER, Sort.SCHEDULER, Sort.SCALER) and lead.owner is not None:
        return f"Save {subject}.state_dict() with the checkpoint, and load it at the resume."
    return f"Save {subject} with the checkpoint, and restore it at the resume."


def _placed(cause: Cause, place: Place | None, at: str = "changed") -> Cause:
    return cause if place is None else replace(cause, file=shown_path(place.file), line=place.line, at=at)
