"""Why a saved variable has not been given its value."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator

from .._frames.process import ENVIRONMENT
from .._report import Change, Kind
from .script import PRIME, Script


def unplaced_changes(names: Collection[str], script: Script) -> Iterator[tuple[Change, bool]]:
    """Each with whether it surely spoils the resume."""
    found = script.variables() if names else {}
    for name in sorted(names):
        module, is_there = name.rpartition(".")[0], name in found or script.process.watches(name)
        if is_there:
            why = "a resume leaves it as it is; that matters unless the code sets it again in time"
        elif name.startswith(ENVIRONMENT):
            why = "a resume sets only the variables of the environment whose names the code spells out"
        elif module and module not in sys.modules:
            why = f"{module} has not been imported yet; import it before the loop"
        else:
            why = "no variable has that name here"
        kind: Kind = "unlisted" if is_there else "unexpected"
        yield Change(kind, name.rstrip(PRIME), "", f"was changed by training, and {why}"), not is_there
