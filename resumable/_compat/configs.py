"""The settings of a config, read without running its code."""

import os
from typing import Any


def settings_of(config: Any, unknown: object) -> dict[Any, Any] | None:
    """None if it is no table. OmegaConf keeps each value in a node, and works out a text with `${` when it is asked."""
    cls = type(config)
    if issubclass(cls, dict):
        return config if cls is dict else dict(dict.items(config))
    if config is os.environ:
        return dict(config)
    is_omegaconfs = (cls.__module__, cls.__name__) == ("omegaconf.dictconfig", "DictConfig")
    if not is_omegaconfs or type(content := vars(config).get("_content")) is not dict:
        return None
    values = {key: vars(node).get("_val", node) for key, node in content.items()}
    return {key: unknown if type(it) is str and "${" in it else it for key, it in values.items()}
