"""How a cause is told: what differs, at which line of the script, and the fix in the script's own terms."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from . import views
from .differences import Difference, Evidence, History, Sort
from .mentions import Place
from .names import shown, shown_path
from .source import Source
from .steps import GENERATORS, NUMPY, PYTHON, TORCH
from .verdict import Cause
from .views import Value

_MOST_NAMES = 50
_OWNED = (Sort.WEIGHTS, Sort.GRADIENTS, Sort.OPTIMIZER, Sort.SETTINGS, Sort.SCHEDULER, Sort.SCALER)
# For each global generator: what gives its state, what sets it, and a pattern of the calls that draw from it.
_CALLS = {
    TORCH: (
        "torch.get_rng_state()",
        "torch.set_rng_state",
        r"^torch\.(rand\w*|bernoulli|multinomial|normal)\(|^[\w.]*([Dd]ropout(\dd)?\(|DataLoader\(.*shuffle=(?!False))",
    ),
    NUMPY: ("np.random.get_state()", "np.random.set_state", r"^(np|numpy)\.random\.(?!seed|[gs]et_state|default_rng)"),
    PYTHON: ("random.getstate()", "random.setstate", r"^random\.(?!seed|[gs]etstate|Random)"),
}


def cause_of(group: Sequence[Difference], evidence: Evidence, source: Source) -> Cause:
    """Of differences that belong together. The first is the one that says most."""
    lead = group[0]
    is_bulk = len(group) > 1 and lead.sort in (Sort.WEIGHTS, Sort.GRADIENTS, Sort.OPTIMIZER)
    is_item = len(group) > 1 and lead.sort in (Sort.VALUE, Sort.DATA) and lead.role in (views.ARRAY, views.COPY)
    name = lead.group if is_bulk else re.sub(r"([./]\d+)+$", "", lead.name) if is_item else lead.name
    subject = lead.owner if lead.sort in _OWNED and lead.owner else name
    detail = _detail(lead, evidence)
    if is_bulk and lead.sort is Sort.WEIGHTS:
        detail += f": {lead.name.removeprefix(lead.group)[1:]} and {len(group) - 1:,} more"
    names = [shown(found.name) for found in group[:_MOST_NAMES]]
    if place := _repeated_at(lead, subject, evidence, source):
        fix = (
            f"A resume in mid-epoch runs {shown_path(place.file)}:{place.line} again. "
            "Move that to the end of the epoch, or skip it in the resumed epoch."
        )
        return placed(Cause(shown(name), detail, fix, names=names), place)
    cause = Cause(shown(name), detail, _fix(lead, shown(subject), evidence), names=names)
    return placed(cause, *_line(lead, subject, evidence, source))


def placed(cause: Cause, place: Place | None, at: str = "changed") -> Cause:
    return cause if place is None else replace(cause, file=shown_path(place.file), line=place.line, at=at)


def _repeated_at(lead: Difference, subject: str, evidence: Evidence, source: Source) -> Place | None:
    """A value that is neither the saved one nor a new run's has been restored, and then updated once too often."""
    if evidence.saved is None or lead.is_initial or lead.history is History.EARLY or lead.sort is Sort.GENERATOR:
        return None
    identifiers = map(evidence.identifier, (lead.name, subject))
    return source.repeated_at(identifiers, [Place(*line) for line in evidence.saved.stack])


def _line(lead: Difference, subject: str, evidence: Evidence, source: Source) -> tuple[Place | None, str]:
    if lead.name in GENERATORS:
        line = evidence.restoring_line(lead.name)
        return (
            (Place(*line), "restored")
            if line
            else (source.drawn_at(_CALLS[lead.name][2], evidence.unbroken.running), "drawn from")
        )
    identifier = evidence.identifier(subject)
    if lead.history is not History.FRESH:
        if lead.sort is Sort.GENERATOR and (place := source.used_at(identifier)):
            return place, "drawn from"
        if place := source.updated_at(identifier) if lead.sort in _OWNED else source.changed_at(identifier):
            return place, "changed"
    return source.made_at(identifier) or source.made_at(evidence.identifier(lead.root)), "made"


def _detail(lead: Difference, evidence: Evidence) -> str:
    ours, theirs = _texts(lead.expected, lead.actual)
    if ours != theirs and lead.sort not in (Sort.WEIGHTS, Sort.GRADIENTS, Sort.OPTIMIZER):
        if lead.history is History.EARLY:
            return f"saved as {theirs}, and then changed to {ours}"
        was_so_at_the_stop = evidence.saved is None or evidence.saved.values.get(lead.name) == lead.expected
        if was_so_at_the_stop:
            return f"{ours} before the stop, {theirs} after"
        return f"{ours} in the unbroken run, {theirs} in the resumed"
    if lead.history is History.FRESH:
        return "not saved, and other at each start"
    if lead.history is History.EARLY:
        return "changes after the checkpoint is written"
    if lead.history is History.MOVED:
        return "restored, but then drawn from differently" if lead.sort is Sort.GENERATOR else "restored, then changed"
    has_other_values = lead.sort in (Sort.WEIGHTS, Sort.OPTIMIZER) and lead.actual is not None and not lead.is_initial
    return "not restored as it was" if has_other_values else "not restored"


def _texts(*values: Value | None) -> list[str]:
    """With as few digits as tell them apart."""
    texts = ["absent" if value is None else value.text for value in values]
    short = [
        f"{value.number:.4g}" if value and value.number is not None else text
        for value, text in zip(values, texts, strict=True)
    ]
    return short if len(set(short)) == len(set(texts)) else texts


def _fix(lead: Difference, subject: str, evidence: Evidence) -> str:
    parting = evidence.comparison.parting
    if lead.sort is Sort.GENERATOR and lead.history is not History.LOST and parting and parting.is_another_order:
        return (
            "Save at the end of an epoch, or give the first pass after the resume the draws that its epoch began with."
        )
    if lead.name in GENERATORS:
        get, put, _ = _CALLS[lead.name]
        if lead.history is History.MOVED:
            return f"Call {get} after any validation, and {put} after all else that the resumed script draws."
        return f"Save {get} with the checkpoint, and pass it to {put} after all of the set-up."
    if lead.history is History.EARLY:
        return f"Write the checkpoint after {subject} has changed, not before."
    if lead.history is History.MOVED:
        return f"Check what changes {subject} between the load and the first step."
    if lead.sort is Sort.GENERATOR:
        return f"Save the state of {subject} with the checkpoint, and set it at the resume."
    if lead.sort is Sort.GRADIENTS:
        return "Write the checkpoint straight after an optimizer step, or save the gradients too."
    if lead.sort is Sort.ITERATOR:
        return f"Save how far {subject} has come, and advance it that far at the resume."
    if lead.history is History.FRESH:
        made = shown(lead.name) if lead.sort in _OWNED and lead.role != views.WEIGHT else subject
        return f"Make {made} the same at each start, by a seed or from the checkpoint."
    if lead.sort is Sort.SETTINGS:
        return f"Load {subject}.state_dict() after building any scheduler, and leave its settings as they were saved."
    if lead.sort in _OWNED and lead.owner is not None:
        return f"Save {subject}.state_dict() with the checkpoint, and load it at the resume."
    return f"Save {subject} with the checkpoint, and restore it at the resume."
