"""Differences in the surroundings, which are only reported."""

from collections.abc import Mapping

import torch

from .._compat.switches import lasting_switches
from .._plan.plan import Plan
from .._report import Kind
from .._version import surroundings, versions


def note_versions(plan: Plan, saved: Mapping[str, str]) -> None:
    for package, here in versions().items():
        there = str(saved.get(package, here))
        if there != here and (relation := _relation(there, here)):
            plan.note("version", "", package, f"{there} saved, {here} here ({relation})", exact=True)


def note_surroundings(plan: Plan, saved: Mapping[str, str], device: torch.device) -> None:
    here = surroundings(device)
    subjects: dict[Kind, str] = {"device": "device", "threads": "number of threads"}
    for kind, subject in subjects.items():
        if kind in here and saved.get(kind, here[kind]) != here[kind]:
            plan.note(kind, "", subject, f"{saved[kind]} saved, {here[kind]} here", exact=True)


def note_switches(plan: Plan, saved: Mapping[str, str]) -> None:
    for name, here in lasting_switches().items():
        if saved.get(name, here) != here:
            plan.note("switch", "", name, f"{saved[name]} saved, {here} here; set it before the load", exact=True)


def _relation(saved: str, live: str) -> str | None:
    from packaging.version import InvalidVersion, Version

    try:
        there, here = Version(saved), Version(live)
    except InvalidVersion:
        return "another version"
    if Version(there.public) == Version(here.public):
        return None if there == here else "another build"
    return "an upgrade" if here > there else "a downgrade"
