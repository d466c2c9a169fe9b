"""Plain attributes that training has changed. A resume does not repeat the hooks and steps that changed them."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from ..._compat.modules import write_count
from ..._format.codec import Decoder, Encoder
from ..._format.lazy import as_lazy, realize
from ..._format.tree import is_flat, leaves
from ..._loader.reader import is_plain
from ..._report import Change
from ..interface import copy_to_cpu as on_cpu
from .feed import courses_of
from .hooks import EPOCH_START
from .owners import HPARAMS, MODEL, attributes_of, data_parts, emptied_by, owners

Key = tuple[str, str]  # The owner's name, and the attribute's.


class Mark:
    """Enough of a value to tell later whether it was replaced or edited, at less cost than a copy."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.items = list(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
        self.writes = write_count(value) if isinstance(value, Tensor) and not value.is_inference() else 0

    def differs_from(self, old: Mark) -> bool:
        if is_flat([old.value, self.value]):
            return bool(old.value != self.value)
        # A list that only grows is a log, with which each checkpoint would grow too.
        may_be_as_long = operator.ge if isinstance(self.value, list) else operator.eq
        same_items = may_be_as_long(len(self.items), len(old.items)) and all(map(operator.is_, old.items, self.items))
        return not (old.value is self.value and same_items and old.writes == self.writes)


def _values(of: Mapping[str, object]) -> dict[Key, Any]:
    return {(path, name): value for path, owner in of.items() for name, value in attributes_of(owner).items()}


class Watch:
    """These owners' attributes as they are now."""

    def __init__(self, of: Mapping[str, object]) -> None:
        self._owners = of
        self._marks = {key: Mark(value) for key, value in _values(of).items()}

    def changed(self) -> set[Key]:
        before, now = self._marks, _values(self._owners)
        return {key for key, value in now.items() if key not in before or Mark(value).differs_from(before[key])}


class Attributes:
    """Finds out which attributes are state, by watching the hooks at an epoch's start and end, and the module."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._known: set[Key] = set()  # Changed by those hooks, or restored.
        self._renewed: set[Key] | None = None  # Changed at the start of every epoch so far.
        self._hook = Watch({})  # Since the running hook began.
        self._training: Watch | None = None  # Since training began.

    @contextmanager
    def watching(self, hook: str) -> Iterator[None]:
        self._training = self._training or self._watch_module()
        # What a callback carries from one epoch to the next is for its `state_dict` to say.
        everyone = owners(self._trainer).items()
        self._hook = Watch({path: it for path, it in everyone if hook == EPOCH_START or not isinstance(it, Callback)})
        yield
        changed, self._hook = self._hook.changed(), Watch({})
        self._known |= changed
        if hook == EPOCH_START:
            self._renewed = changed if self._renewed is None else changed & self._renewed

    def _watch_module(self) -> Watch:
        return Watch({MODEL: self._trainer.lightning_module, HPARAMS: self._trainer.lightning_module.hparams})

    def current(self, *, epoch_is_over: bool) -> tuple[dict[Key, Any], list[Change]]:
        """The values to save, and those that matter but cannot be kept."""
        everyone = owners(self._trainer)
        live, wanted = _values(everyone), self._known | self._hook.changed()
        for path, owner in everyone.items():
            if isinstance(owner, (LightningModule, Callback)):
                emptied = {(path, name) for name in emptied_by(type(owner))}  # type: ignore[arg-type]
                wanted |= {key for key in emptied if isinstance(live.get(key), (list, dict))}
        # A flag that a step sets tends to stand for work that each process must do once.
        by_steps = self._training.changed() & live.keys() if self._training else set()
        wanted |= {key for key in by_steps if is_plain(live[key]) and not isinstance(live[key], bool)}

        loaders = [course.original for course in courses_of(self._trainer.fit_loop)]
        copied = (loader for loader in loaders if getattr(loader, "persistent_workers", False))
        in_workers = {id(part) for loader in copied for _, part in data_parts("", loader, set())}
        values, doubts = {}, []
        for key in sorted(wanted & live.keys(), key=str):
            if id(everyone[key[0]]) in in_workers:
                doubts.append(Change("attribute", *key, "was changed by a hook, but workers persist with their copy"))
            elif is_plain(live[key]):
                values[key] = live[key]
            elif not (epoch_is_over and key in (self._renewed or ())):
                doubts.append(Change("attribute", *key, "was changed by a hook, and is not plain data, so it is lost"))
        return values, doubts

    @contextmanager
    def restoring(self, values: Mapping[Key, Any]) -> Iterator[None]:
        """Around the load, which would report a layer that a hook had unfrozen, or a dataset that it had cut."""
        before = _values(owners(self._trainer))
        self._known |= assign(self._trainer, values)
        try:
            yield
        except BaseException:
            assign(self._trainer, {key: before[key] for key in values if key in before})
            raise
        self._training = self._watch_module()


def assign(trainer: Trainer, values: Mapping[Key, Any]) -> set[Key]:
    """Set those whose owner is here, and return them."""
    everyone = owners(trainer)
    assigned = {key for key in values if key[0] in everyone}
    for path, name in assigned:
        (operator.setitem if isinstance(everyone[path], dict) else setattr)(everyone[path], name, values[path, name])
    return assigned


def pack(values: Mapping[Key, Any]) -> tuple[str, list[tuple[str, Tensor]], list[Key]]:
    """As data that `torch.load` accepts, which NumPy's values are not. The keys are of those on the accelerator."""
    encoder = Encoder()
    text = json.dumps(encoder.encode(dict(values), "attributes"))
    on_device = [k for k, v in values.items() if any(isinstance(x, Tensor) and not x.is_cpu for _, x in leaves(v))]
    return text, on_cpu(list(encoder.tensors.items())), on_device


def unpack(packed: tuple[str, list[tuple[str, Tensor]], list[Key]], trainer: Trainer) -> dict[Key, Any]:
    text, tensors, on_device = packed
    values = realize(Decoder(as_lazy(dict(tensors)).__getitem__).decode(json.loads(text)))
    return values | {key: move_data_to_device(values[key], trainer.strategy.root_device) for key in on_device}
