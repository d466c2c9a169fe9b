"""How transformers, from version 5 on, converts between the names in its files and the names of its modules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from .._errors import UnsupportedError
from . import Private

_LOADING, _MAPPING = "transformers.core_model_loading", "transformers.conversion_mapping"
default_conversions = Private("transformers", "get_model_conversion_mapping")
Renaming = Private("transformers", "WeightRenaming")
Converter = Private("transformers", "WeightConverter")
rename_source_key = Private("transformers", "rename_source_key")
dot_natural_key = Private("transformers", "dot_natural_key")
source_patterns = Private("transformers", "source_patterns")
add_tensor = Private("transformers", "add_tensor")
convert = Private("transformers", "convert")
keys_to_ignore_on_save = Private("transformers", "_keys_to_ignore_on_save")
keys_to_ignore_on_load = Private("transformers", "_keys_to_ignore_on_load_unexpected")
USED_CONVERSIONS = "_weight_conversions"  # Only a model from `from_pretrained` has it.


class Conversions:
    """One list of a model's conversions. Some of them remember the names that they have seen, so it serves one file."""

    def __init__(self, model: nn.Module, conversions: Sequence[object]) -> None:
        self._model, self._loading = model, import_module(_LOADING)
        self._renamings = [item for item in conversions if isinstance(item, Renaming(self._loading))]
        self._converters = [item for item in conversions if isinstance(item, Converter(self._loading))]

    @classmethod
    def of(cls, model: nn.Module) -> list[Conversions]:
        """Those that `from_pretrained` would apply, and those that `save_pretrained` would undo, if they are others."""
        version = import_module("transformers").__version__
        if int(version.partition(".")[0]) < 5:
            return []
        if moved := [name for name in (_LOADING, _MAPPING) if find_spec(name) is None]:
            raise UnsupportedError(
                f"transformers {version} has no {moved[0]}, which torch-resumable relies on. Upgrade "
                "torch-resumable, or install an earlier transformers."
            )
        lists = [default_conversions(import_module(_MAPPING))(model), getattr(model, USED_CONVERSIONS, None)]
        return [cls(model, deepcopy(conversions)) for conversions in lists if conversions is not None]

    def targets(self, names: Collection[str], live: Mapping[str, object]) -> dict[str, tuple[str, str | None]]:
        """By saved name, the live one, and the pattern of its converter unless it is only renamed."""
        rename, prefix = rename_source_key(self._loading), self._model.base_model_prefix
        targets = {}
        for name in sorted(names, key=dot_natural_key(self._loading)):
            target, pattern = rename(name, self._renamings, self._converters, prefix, live)
            targets[name] = (name, None) if name in live and target not in live else (target, pattern)
        return targets

    def convert(self, target: str, sources: Sequence[tuple[str, str, Callable[[], Tensor]]]) -> dict[str, Tensor]:
        """The live tensors that are made of `sources`: each a saved name, its pattern and a function that reads it."""
        converter: Any = deepcopy(next(c for c in self._converters if sources[0][1] in source_patterns(c)))
        for name, pattern, read in sources:
            add_tensor(converter)(target, name, pattern, read)
        made = convert(converter)(target, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
