"""What an epoch depends on that others change between its batches. A replay cannot repeat such an epoch.

A save cannot see every call of a model. So a resume in mid-epoch names one that a stream, a sampler, or a dataset or
collator in workers holds or names. A collator that is a method counts only if its code calls a model, hands one to a
library, or names one of its parameters. The collator classes of transformers and sentence-transformers run none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_hook

from .._compat.modules import is_module, write_count
from .._frames.reading import Reading
from .._generators import get_state, is_generator, is_global_generator, is_same_state
from .._graph import Ignored, Note
from .named_globals import objects_in_use

T = TypeVar("T")
_TURNS_OF_A_START = 2  # Making a stream's iterator, and its first batch.
_SHARED = "is also drawn from between this loader's batches, so the epoch cannot be run again; give the loader its own"
_TRAINED = "makes the stream's data and has been trained since, so the epoch cannot be read again; save at its end"
_REACHED = (
    "now has the weights of the save, and not those of the epoch's start; if it makes data, save at an epoch's end"
)


class Outside:
    """Follows one epoch of a sampler, or of a stream without workers. `objects` are all that it reaches, by name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._generators = {
            name: it for name, it in objects.items() if is_generator(it) and not is_global_generator(it)
        }
        self._models = {name: it for name, it in objects.items() if is_module(it)}
        self._left_at = self._states()
        self._shared: set[str] = set()
        self._weights: dict[torch.Tensor, tuple[str, int]] = {}  # That were used, with their model and write count.

    def _states(self) -> dict[str, Any]:
        return {name: get_state(generator) for name, generator in self._generators.items()}

    def begin_turn(self) -> dict[str, Any]:
        """The states of the generators that someone else has drawn from since the last turn."""
        return {name: now for name, now in self._states().items() if not is_same_state(now, self._left_at[name])}

    def end_turn(self, moved: Mapping[str, Any]) -> None:
        self._left_at = self._states()
        self._shared.update(name for name, state in moved.items() if not is_same_state(state, self._left_at[name]))

    def reading(self, items: Iterator[T]) -> Iterator[T]:
        """The items, each made in a turn."""
        return _Turns(self, items) if self._generators or self._models else items

    @contextmanager
    def noting_layers(self) -> Iterator[None]:
        """Of those that the block runs. This is too slow for every batch.

        A hook on a layer would be copied and pickled with it, and would turn off a transformer's fused kernel.
        """

        def note(layer: torch.nn.Module, *_: object) -> None:
            if not torch.compiler.is_compiling() and id(layer) in names:
                is_whole = isinstance(layer, torch.jit.ScriptModule)  # Its layers call no hooks.
                used = (p for p in layer.parameters(recurse=is_whole) if not p.is_inference())
                self._weights |= {p: (names[id(layer)], write_count(p)) for p in used}

        layers = [(layer, name) for name, model in self._models.items() for layer in model.modules()]
        names = {id(layer): name for layer, name in layers}
        is_compiled = any(type(layer).__name__ == "OptimizedModule" for layer, _ in layers)  # It warns of such a hook.
        with register_module_forward_hook(note) if layers and not is_compiled else nullcontext():
            yield

    def obstacles(self, ignored: Ignored, *, with_models: bool = True) -> dict[str, str]:
        """By name, why the epoch so far would come out otherwise."""
        trained = (name for p, (name, count) in self._weights.items() if with_models and write_count(p) != count)
        found = dict.fromkeys(sorted(self._shared), _SHARED) | dict.fromkeys(trained, _TRAINED)
        return {name: why for name, why in found.items() if not ignored(name)}


class _Turns(Iterator[T]):
    """A class and no generator, so that it goes on after an error of the stream's."""

    def __init__(self, outside: Outside, items: Iterator[T]) -> None:
        self._outside, self._items, self._count = outside, items, 0

    def __next__(self) -> T:
        moved, self._count = self._outside.begin_turn(), self._count + 1
        if self._count <= _TURNS_OF_A_START:
            with self._outside.noting_layers():
                item = next(self._items)
        else:
            item = next(self._items)
        self._outside.end_turn(moved)
        return item


def notes_of_models(
    roots: Mapping[str, Any], plain: Iterable[object], entries: Iterable[object], saved: Mapping[str, Any]
) -> list[Note]:
    """Of the restored models that the roots could run. `Outside` sees only some of the runs.

    `saved` is a tracked state, which says what the save was told to ignore.
    """
    ignored = Ignored(saved.get("changes", {}).get("ignore", ()))
    restored = {id(p) for entry in entries if is_module(entry) for p in entry.parameters()}
    plain = list(plain)
    if _only_refers(roots.get("collate_fn"), plain, restored):
        roots = {name: root for name, root in roots.items() if name != "collate_fn"}
    models = {name: it for name, it in objects_in_use(roots, plain).items() if is_module(it)}
    names = (name for name, model in models.items() if not restored.isdisjoint(map(id, model.parameters())))
    return [Note("model-in-data", name, _REACHED, exact=True, warn=False) for name in names if not ignored(name)]


def _only_refers(collate: object, plain: Iterable[object], restored: set[int]) -> bool:
    """To a model that it does not run: transformers' collators hold one, and a LightningModule's methods are one's."""
    if type(collate) is not MethodType:
        return type(collate).__module__.startswith(("transformers.", "sentence_transformers."))
    used = Reading().used_by(collate)
    reached = objects_in_use({str(at): it for at, it in enumerate(used)}, plain).values()
    weights = (p for it in reached if is_module(it) for p in it.parameters())
    return restored.isdisjoint(map(id, (*used, *weights)))


def notes_of_obstacles(saved: Mapping[str, Any]) -> list[Note]:
    return [Note("loader", name, why) for name, why in saved["obstacles"].items()]
