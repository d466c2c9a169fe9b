"""The attribute of a state dict in which torch keeps each submodule's version."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

VERSIONS = "_metadata"


def versions_of(state_dict: object) -> Any:
    """None for a dict that has no versions, as most that people make."""
    return getattr(state_dict, VERSIONS, None)


def with_versions(weights: Mapping[Any, Any], versions: Any) -> OrderedDict[Any, Any]:
    """A new state dict, whose versions `load_state_dict` passes on to the load hooks."""
    state_dict = OrderedDict(weights)
    if versions is not None:
        setattr(state_dict, VERSIONS, versions)
    return state_dict
