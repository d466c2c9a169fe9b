"""The insides of FSDP2."""

from torch import nn

from . import Private

_state = Private("torch", "_get_fsdp_state")
_group = Private("torch", "_fsdp_param_group")
_GROUPS = "_fsdp_param_groups"  # Later versions allow several.
_parameters = Private("torch", "fsdp_params")
_accumulated = Private("torch", "unsharded_accumulated_grad")
_unreduced = Private("torch", "_partial_reduce_output")
_UNSHARDED = "_unsharded_param"  # Made by the first forward pass.


def holds_back_gradients(module: nn.Module) -> bool:
    """Whether this `FSDPModule` has gradients that are not in `.grad` yet, since their sync is turned off."""
    state = _state(module)()
    groups = getattr(state, _GROUPS) if hasattr(state, _GROUPS) else list(filter(None, [_group(state)]))
    parameters = [parameter for group in groups for parameter in _parameters(group)]
    unsharded = (getattr(parameter, _UNSHARDED).grad for parameter in parameters if hasattr(parameter, _UNSHARDED))
    return any(grad is not None for grad in (*map(_unreduced, groups), *map(_accumulated, parameters), *unsharded))
