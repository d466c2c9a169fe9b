"""This package's version, and those that a checkpoint records."""

import sys

import numpy
import torch

__version__ = "0.2.0"


def versions() -> dict[str, str]:
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, "torch": str(torch.__version__), "numpy": numpy.__version__, "resumable": __version__}
