"""From all that differs after a resume to a few causes, the likeliest first.

Differences are grouped by the object that owns them. A group's score adds up what sort of state it is, how it came to
differ, what the script does with it, and whether it explains the first step that differs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from . import views
from .differences import READ_BY_TORCH, Difference, Evidence, History, Sort, differences, late_differences
from .mentions import Place
from .names import is_private, shown
from .source import Source
from .steps import GENERATORS, NUMPY, PYTHON, TORCH, Parting
from .verdict import Cause
from .wording import cause_of, placed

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
# What a score gains or loses.
_HINT = 4  # Enough to settle a tie: the value is that of a new run, or the script has a line that changes it.
_PRIVATE = -6
_RARELY_DRAWN = -5  # For a generator, if the batch differs. Otherwise it is `_UNLIKELY`.
_EFFECT = -20
_LIKE_A_LOG = -32
_UNLIKELY = -40
_SEEDS = {TORCH: r"^torch\.(manual_)?seed$", NUMPY: r"^(np|numpy)\.random\.seed$", PYTHON: r"^random\.seed$"}
_SETTING = re.compile(r"weight|scale|coef|factor|ratio|lambda|alpha|beta")
_LOG = re.compile(r"loss|meter|hist(ory)?\b|metric|stat(s|istics)|log(s|ger)?\b|acc(uracy)?\b|correct")


@dataclass(frozen=True)
class Suspect:
    cause: Cause
    score: float
    is_decisive: bool = False  # It makes a resume inexact, even if the steps that were compared agree.
    is_certain: bool = False  # It would make any steps differ that depend on it.
    is_lost: bool = False  # It is the user's, and worth a note if it does not matter here.
    is_effect: bool = False  # It may well follow from another cause, so it is listed only if it comes first.
    is_counter: bool = False  # Of a loop around the step.
    is_generator: bool = False
    is_listed: bool = True
    resumed_as: str = ""  # Of a plain value: how it reads in the resumed run.

    @property
    def is_likely(self) -> bool:
        return self.score >= _LISTED


def suspects(ranks: Sequence[Evidence], parting: Parting | None, source: Source) -> list[Suspect]:
    by_name: dict[str, Suspect] = {}
    for evidence in ranks:
        for suspect in _Inquiry(evidence, parting, source).suspects():
            if evidence.rank:
                detail = f"{suspect.cause.detail}, on rank {evidence.rank}"
                fix = f"{suspect.cause.fix} Each rank needs its own." if suspect.cause.fix else ""
                suspect = replace(suspect, cause=replace(suspect.cause, detail=detail, fix=fix))
            known = by_name.get(suspect.cause.name)
            if known is None or suspect.is_decisive > known.is_decisive or suspect.score > known.score + 3 * _HINT:
                by_name[suspect.cause.name] = suspect
    found = sorted(by_name.values(), key=lambda suspect: -suspect.score)
    if found and found[0].score < _LISTED:
        return [replace(suspect, is_listed=place < 3 and suspect.score > 0) for place, suspect in enumerate(found)]
    return [
        replace(
            suspect, is_listed=suspect.is_decisive or (suspect.score >= _LISTED and not (suspect.is_effect and place))
        )
        for place, suspect in enumerate(found)
    ]


class _Inquiry:
    def __init__(self, evidence: Evidence, parting: Parting | None, source: Source) -> None:
        self._evidence, self._parting, self._source = evidence, parting, source
        self._own = evidence.comparison.parting or parting  # This rank's.
        self._has_other_weights = evidence.unbroken.facts.get("weights") != evidence.resumed.facts.get("weights")

    def suspects(self) -> Iterator[Suspect]:
        counters = list(self._counters())
        yield from counters or self._position()
        yield from self._workers()
        groups: dict[tuple[Sort, str], list[Difference]] = {}
        for found in differences(self._evidence):
            if all(shown(found.name) != counter.cause.name for counter in counters):
                groups.setdefault((found.sort, found.group), []).append(found)
        judged = {key: self._suspect(group) for key, group in groups.items()}
        decisive = {sort for (sort, _), suspect in judged.items() if suspect.is_decisive}
        for (sort, _), suspect in judged.items():
            follows_from_a_count = suspect.cause.name.endswith(".lr") and (Sort.SCHEDULER in decisive or counters)
            is_samplers_epoch = sort is Sort.DATA and suspect.cause.name.endswith("epoch") and bool(counters)
            is_effect = sort is Sort.SETTINGS and (follows_from_a_count or Sort.OPTIMIZER in decisive)
            if not is_effect and not is_samplers_epoch:
                yield suspect
        yield from self._late(list(judged.values()))
        yield from self._unseen()

    @property
    def _symptoms(self) -> list[str]:
        if (parting := self._own) is None:
            return []
        causes = ["batch"] * parting.other_batch + ["rate"] * parting.other_rate
        if parting.other_gradients and not parting.other_batch:
            return [*causes, "gradients"]
        return causes or ["update"]

    def _suspect(self, group: list[Difference]) -> Suspect:
        scores = {found.name: self._score(found) for found in group}
        lead, *others = sorted(group, key=lambda found: -scores[found.name])
        is_generator = lead.sort is Sort.GENERATOR
        is_input = self._is_drawn_from(lead) if is_generator else lead.role in (views.ARRAY, views.COPY)
        is_users = lead.is_users and (is_generator or not self._is_base_classes(lead))
        return Suspect(
            cause_of(
                [lead, *(found for found in others if found.history is lead.history)], self._evidence, self._source
            ),
            scores[lead.name],
            is_decisive=any(map(self._is_decisive, group)),
            is_certain=is_input and not self._is_effect(lead) and scores[lead.name] >= _LISTED,
            is_generator=is_generator,
            is_lost=lead.history is History.LOST and is_users and (is_input or not is_generator),
            is_effect=self._is_effect(lead),
            resumed_as=lead.actual.digest if lead.sort is Sort.VALUE and lead.actual and not lead.is_initial else "",
        )

    def _is_effect(self, found: Difference) -> bool:
        """Also a rate that the script computes, and a generator that it seeds again as it goes."""
        if found.sort is Sort.SETTINGS and self._source.changed_at(self._evidence.identifier(found.name)):
            return True
        is_reseeded = found.name in _SEEDS and self._source.is_called_in_training(_SEEDS[found.name])
        return is_reseeded or found.history is History.MOVED

    def _score(self, found: Difference) -> float:
        sort = found.sort
        score = sort.value + max((_EXPLAINS[symptom].get(sort, 0) for symptom in self._symptoms), default=0)
        score += _HINT * found.is_initial + _PRIVATE * is_private(found.name)
        if sort is Sort.GENERATOR:
            return score + self._by_its_draws(found) if self._is_drawn_from(found) else 0
        if found.history is History.MOVED:
            return score / 4
        if sort is Sort.WEIGHTS and self._has_other_weights and found.role == views.WEIGHT:
            return _OTHER_WEIGHTS
        if sort is Sort.SCHEDULER:
            is_progress = found.name.endswith(("last_epoch", "best"))
            return score + _HINT * is_progress + _UNLIKELY * (is_private(found.name) and found.heals)
        return score + self._by_its_use(found) if sort in (Sort.VALUE, Sort.DATA, Sort.ITERATOR) else score

    def _by_its_draws(self, found: Difference) -> float:
        """A generator that few steps draw from may shuffle the data, or only seed a loader's idle workers."""
        is_rare = found.name in GENERATORS and found.name not in self._evidence.comparison.often_used
        is_rare |= found.role == views.SHUFFLER and "batch" not in self._symptoms
        return _EFFECT * self._is_effect(found) + is_rare * (_RARELY_DRAWN if "batch" in self._symptoms else _UNLIKELY)

    def _by_its_use(self, found: Difference) -> float:
        identifier = self._evidence.identifier(found.name)
        if found.history is History.FRESH and found.role not in (views.ARRAY, views.COPY):
            return _UNLIKELY  # Mostly the script's own notes on the resume, such as its first epoch.
        if self._evidence.is_record(found.name, self._source):
            return 2 * _HINT if "rate" in self._symptoms or self._parting is None else -_HINT
        is_only_logged = self._evidence.is_used(found.name, self._source) is False
        if found.is_users and identifier.text not in READ_BY_TORCH and is_only_logged:
            return _UNLIKELY
        if self._is_base_classes(found):
            return _UNLIKELY
        is_named_like_a_log = _LOG.search(".".join(shown(found.name).lower().split(".")[-2:])) is not None
        is_a_setting = _SETTING.search(identifier.text) is not None
        return _HINT * bool(self._source.changed_at(identifier)) + _LIKE_A_LOG * (
            is_named_like_a_log and not is_a_setting
        )

    def _is_base_classes(self, found: Difference) -> bool:
        """Whether a base class in a library keeps it."""
        return is_private(found.name) and not self._source.mentions(self._evidence.identifier(found.name))

    def _is_drawn_from(self, found: Difference) -> bool:
        evidence = self._evidence
        if found.name not in GENERATORS:
            return found.history is not History.FRESH or self._parting is not None
        states = {
            view.values[found.name].digest for view in (evidence.start, evidence.saved, evidence.unbroken) if view
        }
        return len(states) > 1 or found.name in evidence.comparison.used

    def _is_decisive(self, found: Difference) -> bool:
        if found.history is History.MOVED:
            return False
        if found.sort is Sort.OPTIMIZER:  # Steps that agree have shown the state of their own optimizer to be right.
            return self._parting is not None or (found.name == found.group and not found.heals)
        if found.sort in (Sort.WEIGHTS, Sort.SCALER):
            return not found.heals
        if found.sort is Sort.SCHEDULER:
            # A function of the step may be given an offset at a resume, and then the scheduler counts from 0.
            is_function = any(f"{found.owner}{end}lr_lambdas" in self._evidence.unbroken.values for end in "./")
            has_offset = is_function and self._parting is None and self._evidence.comparison.rates_vary
            return not found.heals and not is_private(found.name) and not has_offset
        if found.sort is Sort.GRADIENTS:
            return self._parting is not None
        if found.history is History.FRESH:
            return False
        if found.sort is Sort.INTERNAL:
            return "patience" in self._evidence.identifier(found.name).text
        if found.sort not in (Sort.VALUE, Sort.DATA) or not found.is_users:
            return False
        if found.role == views.OTHER and self._evidence.is_record(found.name, self._source):
            return True
        return not found.heals and bool(self._evidence.is_used(found.name, self._source))

    def _counters(self) -> Iterator[Suspect]:
        """The variables of the loops around the step are assigned anew each time, and yet say where the run is."""
        ours, theirs = self._evidence.unbroken, self._evidence.resumed
        moved = {ours.variables[n][:2]: n for n, count in ours.counts.items() if theirs.counts.get(n, count) != count}
        unequal = (name for name, value in ours.values.items() if theirs.values.get(name) != value)
        differing = {self._evidence.identifier(name).text for name in (*moved.values(), *unequal)}
        for counter in self._source.counters([Place(*line) for line in ours.stack]):
            name = moved.get((counter.name, counter.place.file))
            if name is not None and differing.isdisjoint(counter.bounds):
                expected, actual = ours.counts[name], theirs.counts[name]
                effect = "repeats" if actual < expected else "is skipped"
                detail = f"{expected} in the unbroken run, {actual} in the resumed: data {effect}"
                fix = f"Go on with the very next value of {counter.name}, and save it if the checkpoint lacks it."
                yield Suspect(
                    placed(Cause(shown(name), detail, fix), counter.place), _POSITION, is_decisive=True, is_counter=True
                )
                return  # The inner ones follow from it.

    def _position(self) -> Iterator[Suspect]:
        parting = self._evidence.comparison.parting
        if parting is None or parting.positions is None or parting.actual.number != self._evidence.unbroken.step + 1:
            return
        view = self._evidence.unbroken
        loader = shown(view.loader) if view.loader and view.loader.count(".") < 2 else "the loader"
        detail = "batch {:,} of its epoch in the unbroken run, batch {:,} in the resumed".format(*parting.positions)
        fix = "Save at the end of an epoch, or go on in mid-epoch with the same order and the next batch."
        loops = self._source.loops_around([Place(*line) for line in view.stack])
        cause = Cause(f"{loader} (position in the data)", detail, fix)
        yield Suspect(placed(cause, loops[-1][0] if loops else None, "read"), _POSITION - 1, is_certain=True)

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
                cause = placed(
                    Cause(name, detail, fix), self._source.made_at(self._evidence.identifier(event["loader"])), "made"
                )
                is_restored = self._evidence.restoring_line(TORCH) is not None
                yield Suspect(cause, _WORKERS if is_restored else Sort.DATA.value, is_certain=True)

    def _unseen(self) -> Iterator[Suspect]:
        """What the walk cannot look into is left when nothing else explains a difference."""
        view = self._evidence.unbroken
        for name, thing in view.things.items() if self._parting else ():
            if thing.role == views.UNSEEN and name.partition("/")[0] in view.variables and not is_private(name):
                detail = f"{view.values[name].text}, whose state cannot be seen"
                fix = f"Bring {shown(name)} to where it was at the stop, or keep its state in plain attributes."
                place = self._source.made_at(self._evidence.identifier(name))
                yield Suspect(placed(Cause(shown(name), detail, fix), place, "made"), _LISTED - 2 - name.count("."))

    def _late(self, others: list[Suspect]) -> Iterator[Suspect]:
        """What agrees straight after the resume, and parts later."""
        if self._parting is None and (names := late_differences(self._evidence)):
            lost = [suspect for suspect in others if suspect.is_lost and suspect.is_likely]
            yield from (replace(suspect, is_decisive=True) for suspect in lost[:3])
            name = names[0].partition("/")[0]
            cause = Cause(
                shown(name),
                "the same after the resume, but differs some steps later",
                "",
                names=list(map(shown, names[:50])),
            )
            yield Suspect(cause, _LISTED - 1, is_decisive=True)
        for name in self._evidence.comparison.strayed if self._parting else ():
            if all(suspect.cause.name != name for suspect in others) and name in self._evidence.comparison.used:
                fix = "Look for something that draws from it only the first time in each process."
                yield Suspect(Cause(name, "the same after the resume, but in another state by then", fix), _LISTED - 1)
