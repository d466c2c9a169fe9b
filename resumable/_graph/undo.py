"""Taking writes back, without running any code of the objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from .._compat.sets import fill_set
from .._format.tensors import is_sharded
from .._format.tree import identical
from .._generators import get_whole_state, set_whole_state
from .differences import is_untouched
from .forms import GENERATOR, TENSOR
from .holders import Holder, Slots
from .walk import Claims, Graph, Node


class Undo:
    """Remembers how things are. Calling it puts them back, the last one first."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def __call__(self) -> None:
        while self._steps:
            self._steps.pop()()

    def add(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def write(self, form: Holder, value: Any, slots: Slots) -> None:
        self.add(partial(form.write, value, form.read(value)))
        form.write(value, slots)

    def resize(self, tensor: Tensor, shape: tuple[int, ...]) -> None:
        """Give a tensor new memory of another shape. It keeps its identity, and so its place in an optimizer."""
        self.add(partial(setattr, tensor, "grad", tensor.grad))
        self.add(partial(setattr, tensor, "data", tensor.data))
        tensor.grad, tensor.data = None, tensor.data.new_empty(shape)


def back_up(objects: Iterable[object], tensors: Iterable[object] = (), closed: Iterable[object] = ()) -> Undo:
    """Of the slots and generators of all that these objects reach, and of these tensors' values."""
    undo, graph = Undo(), Graph(looks_into_long=True)
    for tensor in tensors:
        if isinstance(tensor, Tensor) and not is_lazy(tensor):
            device = tensor.device if is_sharded(tensor) or tensor.is_meta else "cpu"
            undo.add(partial(_put_back_values, tensor, tensor.data, tensor.detach().to(device, copy=True)))
    for node in graph.add({str(position): value for position, value in enumerate(objects)}, Claims(closed)):
        if node.form is GENERATOR:
            undo.add(partial(set_whole_state, node.value, get_whole_state(node.value)))
        elif node.slots is not None and node.form is not TENSOR:
            undo.add(partial(_put_back_slots, node))
    return undo


def _put_back_values(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    tensor.data = data
    if not identical(data, values):
        data.copy_(values)


def _put_back_slots(node: Node) -> None:
    assert isinstance(node.form, Holder) and node.slots is not None
    if not is_untouched(node, node.form.read(node.value)):
        node.form.write(node.value, node.slots)


def refill(container: Any, content: Any) -> None:
    """Give a dict, list, deque or set another content, in place."""
    if isinstance(container, set):
        fill_set(container, content)
        return
    container.clear()
    if type(container) is dict:
        container.update(content)
    elif isinstance(container, dict):
        for key, item in content.items():  # A subclass's update() may do more, as a Counter's adds.
            container[key] = item
    else:
        container.extend(content)
