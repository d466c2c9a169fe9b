"""Which gradients the rest of a run depends on, and putting them back.

After each step of an optimizer that a state holds, its gradients are marked as used. A save stores all others.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.modules import USE_MARK, view_base, write_count
from .._format.lazy import LazyTensor, fill
from .._format.tensors import is_raw, is_sharded
from .._garbage import collection_postponed
from .clearing import Ahead, clearings_before_next_step
from .inplace import overlay

# What the loop does with a gradient between two steps: its *habit*. Unknown for one that is older than the state.
_REPLACES, _ZEROES, _ADDS_TO, _UNKNOWN, _LOOKS_USED = "replaces", "zeroes", "adds to", "unknown", "looks used"
_MAY_ADD_TO = "may add to"  # After one step of a loop whose code need not clear it.
# Why a gradient is in doubt: it was older than the state, and is stored or left out, or its loop's habit was not seen.
STORED, LEFT_OUT, USED_ONCE = "stored", "left out", "used once"
MAY_CLEAR = "may clear"  # Or the rest of the iteration may clear it, or may not.
# Plain data, since it is pickled with its tensor: the gradient's write count when it was marked, the habit, by
# optimizer id the write count at that optimizer's last step, and whether the peek at it is over.
_Mark = tuple[int, str, dict[int, int], bool]
_ALIGNMENT = 64
_has_stepped: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()  # Since its gradients began to be marked.
_peeks = WeakIdKeyDictionary()  # By gradient.
_first_peeks: WeakKeyDictionary[Optimizer, Tensor] = WeakKeyDictionary()  # At one gradient, after the first step.


class _Peek(NamedTuple):
    """Whether a backward pass found the last step's values still in a gradient."""

    uncleared: Tensor | bool  # A tensor, so that training does not wait for the device.
    asked_by: int | None = None  # The optimizer's id, until that pass has come.


def grad_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf and not is_lazy(tensor) else None


def _markable(optimizer: Optimizer) -> Iterator[tuple[Tensor, Tensor]]:
    """Parameters with their gradients. Torch counts no writes to a tensor that was made in inference mode."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            grad = parameter.grad if parameter.is_leaf else None
            if grad is not None and not grad.is_inference():
                yield parameter, grad


def begin_marking(optimizer: Optimizer) -> bool:
    """Judge the gradients that are there already, and return whether training has begun."""
    _has_stepped[optimizer] = False
    unread = _unread_gradients(optimizer)
    pairs = list(_markable(optimizer))
    doubted = [(p, grad) for p, grad in pairs if id(grad) not in unread and _habit_if_used(grad) is None]
    habit = _LOOKS_USED if not unread and all(_only_a_step_reads(*pair) for pair in doubted) else _UNKNOWN
    for _, grad in doubted:
        setattr(grad, USE_MARK, (write_count(grad), habit, {}, False))
    return bool(pairs or optimizer.state)


def _only_a_step_reads(parameter: Tensor, grad: Tensor) -> bool:
    """Whether it is as one backward pass has made it, and neither FSDP nor this library can have been its reader."""
    is_plain = type(grad) is Tensor and type(parameter) in (Tensor, Parameter) and view_base(grad) is None
    return is_plain and write_count(grad) == 0 and not _mark_of(grad)


def note_read(grad: Tensor | None) -> None:
    """Leave a mark that is out of date, so that our own reading is not taken for a step's."""
    if grad is None or grad.is_inference() or view_base(grad) is not None:  # A view goes by its buffer's mark.
        return
    if not _mark_of(grad):
        setattr(grad, USE_MARK, (-1, _UNKNOWN, {}, False))


def _unread_gradients(optimizer: Optimizer) -> set[int]:
    """The ids of those that no Python code has read since a backward pass made them. No step has used these.

    Autograd works in C++. A tensor gets its Python object when it is first read, and keeps it from then on.
    """
    with collection_postponed():
        young = gc.get_objects(0)  # Held, so that no id is used again.
        grads = {id(grad) for _, grad in _markable(optimizer)}
        return grads.difference(map(id, young)).intersection(map(id, gc.get_objects(0)))


def mark_unknown(parameter: Tensor) -> None:
    if (grad := parameter.grad) is not None and not grad.is_inference():
        setattr(grad, USE_MARK, (write_count(grad), _UNKNOWN, {}, False))


def mark_used(optimizer: Optimizer) -> None:
    """This runs after every step, so a loop that replaces its gradients takes a short way through it."""
    identity, pairs = id(optimizer), list(_markable(optimizer))
    marks: list[_Mark | None] = [getattr(grad, USE_MARK, None) for _, grad in pairs]
    # One step does not show the habit, and zeros suit a loop that replaces its gradients too.
    is_first = not _has_stepped.get(optimizer)
    keeps = is_first or any(mark and identity in mark[2] for mark in marks)
    _has_stepped[optimizer] = True
    certain = clearings_before_next_step(optimizer) if is_first and pairs else None
    likely: Tensor | bool = _first_peeks.pop(optimizer, False)
    if is_first and pairs and _can_peek(*pairs[-1]):  # Only one, since a hook slows every later pass a little.
        _at_next_pass(pairs[-1][0], partial(_note_first_peek, ref(optimizer)))
    for (parameter, grad), mark in zip(pairs, marks, strict=True):
        count, habit = write_count(grad), _ZEROES if keeps else _REPLACES
        if certain is not None and not any(it.may_cover(parameter) for it in certain):
            habit = _MAY_ADD_TO
        at_steps, has_peeked = mark[2:] if mark else ({}, False)
        if identity in at_steps:
            if count - at_steps[identity] < 2:  # Zeroing and adding would be two writes.
                habit = _ADDS_TO
            # Two may also be adding and clipping.
            has_peeked = has_peeked or _peek_once(parameter, grad, identity, likely)
        setattr(grad, USE_MARK, (count, habit, {**at_steps, identity: count}, has_peeked))


def _peek_once(parameter: Tensor, grad: Tensor, optimizer: int, likely: Tensor | bool) -> bool:
    """Find out whether the loop has cleared this gradient by the time that the next one is added to it.

    `likely` is the answer until then. Returns whether there is no more to do.
    """
    if (earlier := _peeks.get(grad)) is not None:
        if earlier.asked_by == optimizer:  # A whole step has not run the hook. Until one does, assume the worst.
            _peeks[grad] = _Peek(True)
        return earlier.asked_by is None
    if not _can_peek(parameter, grad):
        _peeks[grad] = _Peek(False)
        return True
    _at_next_pass(parameter, _note_peek)
    _peeks[grad] = _Peek(likely, optimizer)
    return False


def _note_peek(grad: Tensor) -> None:
    _peeks[grad] = _Peek(grad.any())


def _note_first_peek(owner: ref[Optimizer], grad: Tensor) -> None:
    if (optimizer := owner()) is not None:
        _first_peeks[optimizer] = grad.any()


def _can_peek(parameter: Tensor, grad: Tensor) -> bool:
    return parameter.requires_grad and not is_sharded(grad) and grad.layout == torch.strided and not grad.is_meta


def _at_next_pass(parameter: Tensor, note: Callable[[Tensor], None]) -> None:
    """Call `note` with the gradient that the next backward pass is about to add to, if there is one."""
    owner = ref(parameter)

    def peek(_: Tensor) -> None:
        if torch.compiler.is_compiling():  # Compiled autograd traces hooks.
            return
        handles.pop().remove()
        if (present := getattr(owner(), "grad", None)) is not None:
            note(present)

    # In a list, since torch 2.6 cannot trace a function that holds a handle itself.
    handles = [parameter.register_hook(unserializable_hook(peek))]


class Captured(NamedTuple):
    """Each by name."""

    grads: dict[str, Tensor | None]  # None stands for zeros.
    lost: dict[str, str]
    doubts: dict[str, str]  # Why the choice may be wrong. There is no doubt where the user has chosen.


def capture_grads(tensors: Mapping[str, Tensor], grads: bool | None) -> Captured:
    """`grads` is the argument of `save`.

    Zeros are not the same as no gradient: a layer that the next step leaves out is still decayed and moved.
    """
    stored: dict[str, Tensor | None] = {}
    dropped, doubts, ahead = {}, {}, Ahead()
    for name, tensor in tensors.items():
        if (grad := grad_of(tensor)) is None:
            continue
        habit, doubt = _habit_at_a_save(tensor, grad, ahead)
        if habit == _MAY_ADD_TO and grads is False:  # The user says that the loop clears them.
            habit = _ZEROES
        if doubt and grads is None:
            doubts[name] = doubt
        note_read(grad)
        if grads:
            stored[name] = grad
        elif habit == _LOOKS_USED:
            continue
        elif habit == _ZEROES and grad.layout != torch.strided:  # Dense zeros would make the next one dense.
            stored[name] = torch.zeros_like(grad)
        elif habit == _ZEROES or (habit != _REPLACES and is_zero(grad)):
            stored[name] = None
        elif habit != _REPLACES and grads is None:
            stored[name] = grad
        elif habit is None:
            dropped[name] = tensor
    why = "had a gradient that the next step would use, which grads=False dropped; leave that argument out"
    return Captured(stored, dict.fromkeys(_with_marked_steps(dropped) if dropped else (), why), doubts)


def _habit_at_a_save(parameter: Tensor, grad: Tensor, ahead: Ahead) -> tuple[str | None, str | None]:
    """With the doubt about it. A clearing that a resume skips has to be made for it, as after a compiled step."""
    habit, doubt = _habit_if_used(grad), _doubt(grad)
    if (habit in (_REPLACES, _ZEROES) and doubt is None) or not ahead.may_clear(parameter):
        return habit, doubt
    if clearing := ahead.certain_clearing(parameter):
        return _ZEROES if clearing.zeroes else _REPLACES, None
    is_open = ahead.is_after_training and habit in (None, _ADDS_TO, _MAY_ADD_TO) and not is_zero(grad)
    return _ZEROES if habit == _MAY_ADD_TO else habit, MAY_CLEAR if is_open else doubt


def _doubt(grad: Tensor) -> str | None:
    habit, peek = _habit_if_used(grad), _peeks.get(grad)
    if habit in (_UNKNOWN, _LOOKS_USED):
        return None if is_zero(grad) else STORED if habit == _UNKNOWN else LEFT_OUT
    has_no_answer = peek is None or (peek.uncleared is False and peek.asked_by is not None)
    return USED_ONCE if habit in (_ZEROES, _MAY_ADD_TO) and has_no_answer and view_base(grad) is None else None


def _with_marked_steps(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of those whose gradients a step would have marked. Of the others, nothing is known."""
    trained = {id(p) for optimizer in list(_has_stepped) for group in optimizer.param_groups for p in group["params"]}
    marked = {id(grad) for optimizer in list(_has_stepped) for _, grad in _markable(optimizer)}
    return [name for name, tensor in tensors.items() if id(tensor) in trained or id(view_base(tensor.grad)) in marked]


def in_accumulation_window(tensors: Iterable[Tensor]) -> bool:
    """Whether the next step is known to use a gradient that is there now."""
    grads = (grad for tensor in tensors if (grad := grad_of(tensor)) is not None)
    return any(_habit_if_used(grad) in (None, _ADDS_TO) and not is_zero(grad) for grad in grads)


def _mark_of(grad: Tensor) -> _Mark | None:
    return getattr(grad, USE_MARK, None) or getattr(view_base(grad), USE_MARK, None)  # Or its fused buffer's.


def _habit_if_used(grad: Tensor) -> str | None:
    """None if it has been written to since the last step, or if the next step is known to use it again."""
    mark = _mark_of(grad)
    if not mark or mark[0] != write_count(grad):
        return None
    return None if grad in _peeks and _peeks[grad].uncleared else mark[1]


def is_zero(grad: Tensor) -> bool:
    """Never for a sharded one, on which the ranks could disagree."""
    return not is_sharded(grad) and grad.layout == torch.strided and not grad.is_meta and not grad.any()


def restore_grad(tensor: Tensor, saved: Any, *, zeros: bool = False, in_graph: bool = False) -> None:
    """Give a parameter its saved gradient, or rid it of one that belongs to the run being abandoned.

    `in_graph`: a captured CUDA graph may hold the address of the gradient, which therefore has to stay.
    """
    grad = grad_of(tensor)
    dense = grad if grad is not None and grad.layout == torch.strided else None
    dtype = getattr(tensor, "grad_dtype", tensor.dtype) or getattr(saved, "dtype", tensor.dtype)  # None allows any.
    if isinstance(saved, Tensor):  # Sparse.
        tensor.grad = saved.to(tensor.device, dtype, copy=True) if saved.shape == tensor.shape else None
    elif isinstance(saved, LazyTensor):
        if dense is None:
            dense = tensor.grad = torch.empty_like(tensor.detach(), dtype=dtype)
        fill([(saved if saved.shape == dense.shape else overlay(dense.detach().zero_(), saved), dense)])
    elif dense is not None and (zeros or in_graph or dense.untyped_storage().nbytes() > dense.nbytes):
        with torch.inference_mode(dense.is_inference()):
            dense.detach().zero_()  # A view into a fused buffer or a DDP bucket has to stay one, too.
    else:
        tensor.grad = _zeros_like(tensor.detach(), dtype) if zeros else None
    note_read(grad_of(tensor))


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike torch's zeros, NumPy's take no time and no memory until they are written to."""
    if not is_raw(tensor) or not tensor.numel() or dtype != tensor.dtype:
        return torch.zeros_like(tensor, dtype=dtype)
    block = np.zeros(tensor.nbytes + _ALIGNMENT, np.uint8)
    aligned = block[-block.ctypes.data % _ALIGNMENT :][: tensor.nbytes]
    return torch.from_numpy(aligned).view(tensor.dtype).view(tensor.shape).detach()
