"""The other names that torch itself may have given a weight."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from ..._plan.names import all_prefixes, bare
from ..._report import common_segments

_WEIGHT_NORM = re.compile(r"(.*\.|)([^.]+)_([gv])")
_PARAMETRIZED = re.compile(r"(.*\.|)parametrizations\.([^.]+)\.original([01])")


def respell(name: str, live: Collection[str]) -> str:
    """The live spelling of a `weight_norm` parameter, which has one name as a hook and one as a parametrization."""
    if name in live:
        return name
    if old := _WEIGHT_NORM.fullmatch(name):
        other = f"{old[1]}parametrizations.{old[2]}.original{'gv'.index(old[3])}"
    elif new := _PARAMETRIZED.fullmatch(name):
        other = f"{new[1]}{new[2]}_{'gv'[int(new[3])]}"
    else:
        return name
    return other if other in live else name


def unwrapper(
    saved: Collection[str], live: Collection[str], settle: Callable[[list[str]], tuple[set[str], set[str]]]
) -> Callable[[str], str]:
    """A function that takes wrappers' segments and a needless prefix off names that another tool wrote.

    `settle` gives the saved and the live names that are left to match once the load's options are applied.
    """
    real = all_prefixes(live)

    def dropping(count: int) -> Callable[[str], str]:
        def unwrap(name: str) -> str:
            kept: list[str] = []
            segments = bare(name, keep_module=True).split(".")[count:]
            for index, segment in enumerate(segments):
                if segment != "module" or index == len(segments) - 1 or ".".join([*kept, segment]) in real:
                    kept.append(segment)
            return ".".join(kept)

        return unwrap

    shared = common_segments([bare(name, keep_module=True) for name in saved])
    best, most = dropping(0), -1
    for count in range(len(shared) + 1):
        unwrap = dropping(count)
        there, here = settle([unwrap(name) for name in saved])
        # Batch norm's counter is younger than many files, and its own hook fills it in.
        exact = all(name.endswith("num_batches_tracked") for name in there ^ here)
        if len(there & here) > most and (exact or set(shared[:count]) <= {"module"}):
            best, most = unwrap, len(there & here)
    return best
