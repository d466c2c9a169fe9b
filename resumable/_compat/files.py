"""Private names through which torch and pathlib write files."""

from __future__ import annotations

import pathlib
import sys
from typing import Any

from . import Private

TORCH_WRITER = Private("torch", "_open_zipfile_writer")  # `torch.save` hands it the path, which it opens in C++.
_PATH_ACCESSOR = Private("pathlib", "_normal_accessor")


def path_accessor() -> dict[str, Any]:
    """Python 3.10's pathlib keeps the functions of `os` in a class. Gives a dict in which they can be replaced."""
    if sys.version_info < (3, 11):
        accessor = _PATH_ACCESSOR(pathlib)
        for name in ("open", "unlink", "rmdir", "rename", "replace", "mkdir", "link", "symlink"):
            vars(accessor).setdefault(name, getattr(accessor, name))
        return vars(accessor)
    return {}
