"""What `check` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault. `name` says where it is, and `detail` what to do."""

    kind: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"[{self.kind}] {self.name}: {self.detail}"
