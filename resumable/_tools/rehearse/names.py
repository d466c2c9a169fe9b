"""What the name of a value tells about it, and how it is shown."""

from __future__ import annotations

import os
import re

from ..._graph import Description, is_clock
from ..._secrets import HIDDEN, hide

# A reading of a monotonic clock, or a duration, is a number like any other.
_TIMING = re.compile(
    r"(^|_)(time[rs]?|timestamp|elapsed|duration|eta|t\d|dt|tic|toc|sec(ond)?s?|speed|throughput|mfu|fps|sps)($|_)"
)


def is_timing(name: str, found: Description) -> bool:
    is_named_so = any(_TIMING.search(part.lower()) for part in re.split("[./:]", name)[-2:])
    return is_clock(name, found.value) or (is_named_so and isinstance(found.value, float))


def is_gradient(name: str) -> bool:
    return re.search(r"[./]grad($|\.)", name) is not None


def is_private(name: str) -> bool:
    return any(part.startswith("_") for part in re.split("[./]", name)[1:][-2:])


def holders_of(name: str) -> list[str]:
    """The name itself, and then those that it begins with, the longest first."""
    return [name, *(name[: separator.start()] for separator in reversed(list(re.finditer("[./]", name))))]


def shown(name: str) -> str:
    """As the script would spell it, without the function whose variable it is."""
    root, slash, rest = name.partition("/")
    variable = root.rpartition(":")[2].removeprefix("__main__.").removeprefix("__mp_main__.")
    return str(hide(variable + "." * bool(slash) + rest))  # A dict's key may be a secret.


def shown_value(name: str, found: Description) -> str:
    """A description shows no string, but a password may be a number."""
    return HIDDEN if hide(found.value, re.split("[./:]", name)) is HIDDEN else found.text


def shown_path(file: str) -> str:
    return os.path.abspath(file).removeprefix(os.getcwd() + os.sep)
