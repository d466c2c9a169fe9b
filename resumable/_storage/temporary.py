"""The name that a file has while it is written. It tells which host is writing, and what the file will become."""

from __future__ import annotations

import os
import re
import socket
import zlib
from dataclasses import dataclass

_NAME = re.compile(r"\.resumable-(?P<host>[0-9a-f]{8})[0-9a-f]{8}(-(?P<target>.*))?\.tmp", re.DOTALL)
_TARGET_BYTES = 100  # Leaves room within the longest name that filesystems take.


@dataclass(frozen=True)
class Temporary:
    host: str
    target: str  # Empty in the names that the first release wrote.

    @classmethod
    def of(cls, target: str) -> Temporary:
        """This host's, for the file of this name."""
        host = zlib.crc32(os.fsencode(socket.gethostname()))
        return cls(f"{host:08x}", os.fsencode(target)[:_TARGET_BYTES].decode(errors="ignore"))

    @classmethod
    def parse(cls, name: str) -> Temporary | None:
        match = _NAME.fullmatch(name)
        return cls(match["host"], match["target"] or "") if match else None

    def new_name(self) -> str:
        return f".resumable-{self.host}{os.urandom(4).hex()}-{self.target}.tmp"


def is_temporary(name: str) -> bool:
    return Temporary.parse(name) is not None
