"""Differences in the surroundings, which are only reported."""

from collections.abc import Mapping

from .._plan.plan import Plan
from .._version import versions


def note_versions(plan: Plan, saved: Mapping[str, str]) -> None:
    for package, here in versions().items():
        there = str(saved.get(package, here))
        if there != here and (relation := _relation(there, here)):
            plan.note("version", "", package, f"{there} saved, {here} here ({relation})", exact=True)


def _relation(saved: str, live: str) -> str | None:
    from packaging.version import InvalidVersion, Version

    try:
        there, here = Version(saved), Version(live)
    except InvalidVersion:
        return "another version"
    if Version(there.public) == Version(here.public):
        return None if there == here else "another build"
    return "an upgrade" if here > there else "a downgrade"
