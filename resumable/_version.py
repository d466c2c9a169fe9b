"""This package's version, and those that a checkpoint records."""

import sys

import numpy
import torch

__version__ = "0.3.0"


def versions() -> dict[str, str]:
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, "torch": str(torch.__version__), "numpy": numpy.__version__, "resumable": __version__}


def surroundings(device: torch.device) -> dict[str, str]:
    """What else rounding depends on. `device` is that of the weights."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and torch.cuda.is_initialized() else device.type
    return {"device": name} | ({"threads": str(torch.get_num_threads())} if device.type == "cpu" else {})
