"""The insides of DDP."""

from torch import nn

from . import Private

_hooks = Private("torch", "_comm_hooks")


def hook_states(ddp: nn.Module) -> list[object]:
    """What was passed as `state` to `register_comm_hook`."""
    return [state for _, state in _hooks(ddp)]
