"""The settings of torch that hold for the whole process, and change what a step computes."""

from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller

import torch

# Each under the call that gives it.
_OF_AUTOCAST: dict[str, Callable[[], object]] = {
    "torch.is_autocast_enabled('cpu')": lambda: torch.is_autocast_enabled("cpu"),
    "torch.is_autocast_enabled('cuda')": lambda: torch.is_autocast_enabled("cuda"),
    "torch.get_autocast_dtype('cpu')": lambda: torch.get_autocast_dtype("cpu"),
    "torch.get_autocast_dtype('cuda')": lambda: torch.get_autocast_dtype("cuda"),
}
SWITCHES: dict[str, Callable[[], object]] = {
    **_OF_AUTOCAST,
    "torch.get_default_dtype()": torch.get_default_dtype,
    "torch.get_float32_matmul_precision()": torch.get_float32_matmul_precision,
    "torch.are_deterministic_algorithms_enabled()": torch.are_deterministic_algorithms_enabled,
    "torch.backends.cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "torch.backends.cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "torch.backends.mkldnn.enabled": lambda: torch.backends.mkldnn.enabled,
    "torch.backends.cuda.flash_sdp_enabled()": torch.backends.cuda.flash_sdp_enabled,
    "torch.backends.cuda.mem_efficient_sdp_enabled()": torch.backends.cuda.mem_efficient_sdp_enabled,
}


def switches() -> dict[str, str]:
    """As they are set now."""
    found = {}
    for name, switch in SWITCHES.items():
        with suppress(RuntimeError, TypeError):  # Some refuse to answer once a newer way to set them has been used.
            found[name] = str(switch())
    return found


def lasting_switches() -> dict[str, str]:
    """Without those that an open `with torch.autocast` will set back."""
    is_in_a_block = _autocast_depth() > 0
    return {name: setting for name, setting in switches().items() if not (is_in_a_block and name in _OF_AUTOCAST)}


def _autocast_depth() -> int:
    """Torch tells it only as it changes it. No bytecode may run between the two calls, or Ctrl-C could part them.

    Autocast would then never clear its casts of the weights again.
    """
    there_and_back = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    return int(min(map(methodcaller("__call__"), there_and_back)))
