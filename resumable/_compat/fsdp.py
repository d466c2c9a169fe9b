"""The gradients that FSDP2 holds outside `.grad` while their sync is turned off."""

from collections.abc import Iterator

from torch import nn

from . import Private

_state = Private("torch", "_get_fsdp_state")
_group = Private("torch", "_fsdp_param_group")
_GROUPS = "_fsdp_param_groups"  # Later versions allow several.
_parameters = Private("torch", "fsdp_params")
_accumulated = Private("torch", "unsharded_accumulated_grad")
_partly_reduced = Private("torch", "_partial_reduce_output")
_UNSHARDED = "_unsharded_param"  # Made by the first forward pass.
_grad = Private("torch", "grad")


def _places(module: nn.Module) -> Iterator[tuple[Private, object]]:
    """Each attribute that may hold one, with its owner."""
    state = _state(module)()
    for group in getattr(state, _GROUPS) if hasattr(state, _GROUPS) else filter(None, [_group(state)]):
        yield _partly_reduced, group
        for parameter in _parameters(group):
            yield _accumulated, parameter
            if hasattr(parameter, _UNSHARDED):
                yield _grad, getattr(parameter, _UNSHARDED)


def holds_gradients(module: nn.Module) -> bool:
    return any(attribute(owner) is not None for attribute, owner in _places(module))


def drop_held_gradients(module: nn.Module) -> None:
    for attribute, owner in _places(module):
        attribute.set(owner, None)
