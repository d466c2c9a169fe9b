"""Every name of another package that it does not promise to keep, except the trainers' in `_integrations`.

Each is a `Private`, in the file of its topic, with a test in `tests/compat` that fails if the name moves.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from .._errors import UnsupportedError


@dataclass(frozen=True)
class Private:
    """One attribute of a package's modules, classes or objects. Calling it with the owner gives the value."""

    package: str
    name: str

    def __call__(self, owner: object) -> Any:
        try:
            return getattr(owner, self.name)
        except AttributeError:
            raise self._moved(owner) from None

    def set(self, owner: object, value: object) -> None:
        """Replace the value. A name that has moved is not made anew, as nothing would read it."""
        self(owner)
        setattr(owner, self.name, value)

    def _moved(self, owner: object) -> UnsupportedError:
        version = getattr(sys.modules.get(self.package), "__version__", "in this version")
        holder = getattr(owner, "__name__", type(owner).__name__)
        return UnsupportedError(
            f"{self.package} {version} has no {holder}.{self.name}, which torch-resumable relies on. Upgrade "
            f"torch-resumable, or install an earlier {self.package}."
        )
