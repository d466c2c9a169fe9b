"""What an overlapped save may copy late: the tensors that only a step writes, if that step can be made to wait.

No hook runs in a step that is compiled or `capturable`, or for an optimizer that neither is nor wraps one of torch's.
Tensors on MPS, and CPU tensors that are shared, pinned or seen by NumPy, are copied at the call too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from .._compat.modules import is_module
from .._format.codec import tensor_keys
from .._format.native import Encoded
from .._format.snapshot import SavedOptimizer, Snapshot
from .._kinds import Live
from .._kinds.optimizer.entry import OptimizerEntry
from .._kinds.steps import Watch


@dataclass(frozen=True)
class Late:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # By key in the file.
    watches: list[Watch] = field(default_factory=list)  # Of the optimizers that write them.


def find_late(live: Live, snapshot: Snapshot, encoded: Encoded) -> Late:
    by_name, late = live.parameters.by_name, Late()
    stepped: set[int] = set()
    state_keys: set[str] = set()
    written_otherwise = {id(weight) for entry in live.entries.values() for weight in _renormalised(entry.value)}
    for entry in live.of(OptimizerEntry):
        if not isinstance(saved := snapshot.entries.get(entry.name), SavedOptimizer):
            continue
        own = {id(by_name[name]) for name in saved.parameters}
        if entry.watches and all(watch.steps_wait for watch in entry.watches):
            stepped |= own
            node = encoded.manifest["entries"][entry.name]
            state_keys.update(tensor_keys([node["state"], node["inner"]]))
            late.watches.extend(entry.watches)
        else:
            written_otherwise |= own
    stepped -= written_otherwise
    parameters = set(map(id, by_name.values()))
    for key, tensor in encoded.tensors.items():
        only_steps_write = id(tensor) in stepped if id(tensor) in parameters else key in state_keys
        if only_steps_write and isinstance(tensor, Tensor) and _can_be_watched(tensor):
            late.tensors[key] = tensor
    return late


def _can_be_watched(tensor: Tensor) -> bool:
    """Whether torch counts the writes to it, and a clone shares its memory."""
    return not (tensor.is_inference() or tensor.is_conj() or tensor.is_neg())


def _renormalised(value: object) -> Iterator[Tensor]:
    """An embedding with `max_norm` writes to its weight in the forward pass."""
    for module in value.modules() if is_module(value) else ():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
            yield from module.parameters()
