"""Differences that are only reported: versions, the world size and `config`."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from .._format.tree import equivalent
from .._report import brief
from .._version import __version__
from .plan import Plan


def versions() -> dict[str, str]:
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, "torch": str(torch.__version__), "numpy": numpy.__version__, "resumable": __version__}


def note_versions(plan: Plan) -> None:
    saved = plan.info.get("versions", {})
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


def config_differences(saved: Any, live: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name and a description of each value that differs."""
    if not isinstance(saved, Mapping) or not isinstance(live, Mapping):
        if not equivalent(saved, live):
            yield path, f"{brief(saved)} saved, {brief(live)} here"
        return
    for key in {**saved, **live}:
        name = f"{path}.{key}" if path else str(key)
        if key not in live:
            yield name, f"{brief(saved[key])} saved, not here"
        elif key not in saved:
            yield name, f"not saved, {brief(live[key])} here"
        else:
            yield from config_differences(saved[key], live[key], name)
