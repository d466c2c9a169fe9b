"""Which objects of a script become ordinary entries, and under which names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._compat.modules import is_module
from .._errors import UnsupportedError
from .._graph import is_leaf, reach
from .._graph.wrappers import unwrapped
from .._kinds.accelerator import AcceleratorEntry
from .._kinds.loader import LoaderEntry, StatefulLoaderEntry
from .._kinds.module.frozen import Trainable
from .._kinds.scheduler.entry import SchedulerEntry
from .._loader import HubStream, ResumableLoader, cursor_of
from .._loader.loader import Forever

Named = dict[str, Any]


def wrapped(dataloader: Any) -> ResumableLoader[Any] | None:
    """None for what `ResumableLoader` does not take, such as a subclass with an `__iter__` of its own."""
    if not LoaderEntry.accepts(dataloader) or keeps_own_position(dataloader):
        return None
    try:
        loader = ResumableLoader[Any](dataloader)
    except (UnsupportedError, TypeError):
        return None
    cursor_of(loader).owner.sets_epoch = False  # The script numbers its epochs, as it did without `loop`.
    return loader


def keeps_own_position(value: object) -> bool:
    """A `datasets` stream's position leaves out its shuffle buffer, so that is read again instead."""
    return isinstance(value, ResumableLoader) or (StatefulLoaderEntry.accepts(value) and not HubStream.accepts(value))


def find_entries(live: Mapping[str, Any], bound: Mapping[str, Any]) -> tuple[Named, list[Any]]:
    """The entries among what the live variables reach, and all that they reach. Any bound variable may give a name."""
    optimizers_last = dict(sorted(live.items(), key=lambda pair: _is(pair[1], Optimizer)))
    reached = dict(reach(optimizers_last, closed_classes=(DataLoader,)))
    reached = {name: loader_of(value) for name, value in reached.items()}
    names: dict[int, str] = {}
    for name, value in (*bound.items(), *reached.items()):
        if not is_leaf(value):
            names.setdefault(id(unwrapped(value) if is_module(value) else loader_of(value)), name)
    objects = list({id(value): value for value in reached.values()}.values())
    trainables = {id(unwrapped(value.module)): value for value in bound.values() if _is(value, Trainable)}
    modules = list(_models(objects))
    optimizers = _outermost(value for value in objects if _is(value, Optimizer))
    in_modules = {id(parameter) for module in modules for parameter in module.parameters()}
    trained = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    loose = [p for p in trained if id(p) not in in_modules and _is(p, Tensor) and p.requires_grad and id(p) in names]
    schedulers = _outermost(value for value in objects if not _is(value, Tensor) and SchedulerEntry.accepts(value))

    entries = {names[id(unwrapped(module))]: trainables.get(id(unwrapped(module)), module) for module in modules}
    entries |= {names[id(value)]: value for value in (*loose, *optimizers, *schedulers)}
    entries |= {names[id(value)]: value for value in objects if AcceleratorEntry.accepts(value)}
    taken = {id(value.dataloader) for value in objects if _is(value, ResumableLoader)}
    for value in (value for value in objects if id(value) not in taken and hasattr(type(value), "__iter__")):
        if (loader := value if keeps_own_position(value) else wrapped(value)) is not None:
            entries[names[id(value)]] = loader
    return entries, objects


def _is(value: object, cls: type) -> bool:
    return issubclass(type(value), cls)


def loader_of(value: Any) -> Any:
    """The loader behind `ResumableLoader.forever()`. Anything else as it is."""
    return value.loader if type(value) is Forever else value


def _models(objects: list[Any]) -> Iterator[nn.Module]:
    """The modules with weights that are part of no other, each in its outermost wrapper."""
    modules = [value for value in objects if is_module(value)]
    inside = {id(child) for module in modules for child in module.children() if child is not module}
    seen = set()
    for module in sorted((m for m in modules if id(m) not in inside), key=lambda m: m is unwrapped(m)):
        has_weights = next(module.parameters(), None) is not None or next(module.buffers(), None) is not None
        if has_weights and id(unwrapped(module)) not in seen:
            seen.add(id(unwrapped(module)))
            yield module


def _outermost(values: Iterable[Any]) -> list[Any]:
    """Without those that another one wraps or chains, and saves with itself."""
    found = list(values)
    held = (item for value in found for item in vars(value).values() if item is not value)
    inside = {id(part) for item in held for part in (item if type(item) in (list, tuple) else [item])}
    return [value for value in found if id(value) not in inside]
