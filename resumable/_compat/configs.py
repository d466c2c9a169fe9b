"""The settings of a config that serves its keys as attributes, read without running its code."""

from typing import Any


def setting_of(config: Any, name: str, default: Any) -> Any:
    """OmegaConf keeps each plain value in a node, and works out a text with `${` only when it is asked."""
    cls = type(config)
    if issubclass(cls, dict):
        return dict.get(config, name, default)
    if (cls.__module__, cls.__name__) != ("omegaconf.dictconfig", "DictConfig"):
        return default
    content = vars(config).get("_content")
    if type(content) is not dict or name not in content:
        return default
    value = vars(content[name]).get("_val", content[name])
    return default if type(value) is str and "${" in value else value
