"""A description of the script's state at one moment: all that the walk reaches from the variables of its frames."""

from __future__ import annotations

import inspect
import json
import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ..._code.flow import flow_of
from ..._code.flow import place_of as place_in_code
from ..._code.interpreter import get_locals, stack
from ..._compat.loaders import SERVED_DATASET
from ..._compat.modules import is_module
from ..._compat.switches import switches
from ..._frames import Process, Variable, users_code, users_frames, users_namespaces, variables
from ..._generators import is_generator
from ..._graph import Description, describe, is_users, reach
from ..._graph.contents import place_of
from ..._graph.forms import OPAQUE, code_name, form_of, is_leaf
from . import steps
from .mentions import Identifier
from .names import is_timing, shown_value

# The roles of objects that own what lies below them.
MODULE, OPTIMIZER, SCHEDULER, SCALER, DATA = "module", "optimizer", "scheduler", "scaler", "data"
# Those of single values. A weight is a parameter or a buffer, and a copy has the shape of a parameter.
WEIGHT, COPY, ARRAY, GENERATOR, UNSEEN, OTHER = "weight", "copy", "array", "generator", "unseen", "other"
ALIAS = "alias"  # Another tensor for a weight's memory, as in a state dict.
SHUFFLER = "shuffler"  # A loader's generator.

_EPOCH = re.compile(r"(cur(rent)?_|i_?)?(epoch|ep)(_?(i|id|idx|index|num))?")
_DRIVERS = {"lightning": "lightning", "pytorch_lightning": "lightning", "transformers": "transformers"}
_CONTAINERS = (dict, list, tuple, set, Tensor, np.ndarray)


class Value(NamedTuple):
    digest: str
    text: str
    is_timing: bool = False
    number: float | None = None  # If it is a float.


class Thing(NamedTuple):
    role: str
    cls: str
    is_users: bool  # Whether its class is.


@dataclass
class View:
    step: int  # How many had been taken.
    values: dict[str, Value]
    things: dict[str, Thing]  # All objects but plain containers.
    variables: dict[str, Identifier] = field(default_factory=dict)
    callables: list[str] = field(default_factory=list)  # The values that are a function, or a layer's class.
    counts: dict[str, int] = field(default_factory=dict)  # Every variable that holds an integer, live or not.
    stack: list[tuple[str, int]] = field(default_factory=list)  # The user's lines, outermost first.
    running: list[str] = field(default_factory=list)  # The user's files that are on the stack, or define an object.
    files: list[str] = field(default_factory=list)  # Those and all that they use.
    drivers: list[str] = field(default_factory=list)  # The packages of the trainers that run the loop.
    loader: str | None = None  # The one that served the latest batch.
    facts: dict[str, Any] = field(default_factory=dict)


def _value(name: str, found: Description) -> Value:
    """A number counts by its value alone, since a script may restore a tensor's or an integer's as a float."""
    number = found.value.item() if isinstance(found.value, np.generic) else found.value
    is_whole = isinstance(number, float) and number.is_integer()
    digest = repr(int(number) if is_whole else number) if isinstance(number, (int, float)) else found.digest
    return Value(
        digest, shown_value(name, found), is_timing(name, found), number if isinstance(number, float) else None
    )


def take(step: int, optimizer: object, iterator: object, facts: dict[str, Any], also: Collection[str] = ()) -> View:
    """Of the running script. `iterator` is that of the loader which served the latest batch.

    `also` names variables to describe even if they are dead by now.
    """
    frames = _frames()
    found = {name: variable for name, variable in variables(frames).items() if variable.is_bound}
    roots = _roots(found, frames, optimizer, also)
    objects = dict(reach(roots))
    namespaces = users_namespaces(frames, objects.values())
    outside = Process(users_code(frames, namespaces), objects.values(), looks_inside=False).variables(unset=None)
    outside = {name: variable for name, variable in outside.items() if variable.is_bound and name not in found}
    found, roots = found | outside, roots | {name: variable.value for name, variable in outside.items()}
    objects = dict(reach(roots)) if outside else objects
    view = View(step, {name: _value(name, found) for name, found in describe(roots).items()}, dict(_things(objects)))
    for name, checksum in zip(steps.GENERATORS, steps.generator_checksums(), strict=True):
        view.values[name], view.things[name] = Value(str(checksum), ""), Thing(GENERATOR, "", True)
    view.values |= {name: Value(setting, setting) for name, setting in switches().items()}
    live = {name: variable.value for name, variable in found.items() if variable.is_live or name in also}
    callables = {name: text for name, value in (objects | live).items() if (text := _callable(value))}
    view.values = {name: Value(text, text.partition(":")[0]) for name, text in callables.items()} | view.values
    view.callables = list(callables)
    view.variables = {
        name: Identifier(variable.bare, variable.file, variable.lines) for name, variable in found.items()
    }
    view.counts = {name: variable.value for name, variable in found.items() if type(variable.value) is int}
    view.stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
    modules = (namespace.get("__file__") for namespace in namespaces)
    classes = (cls for cls in dict.fromkeys(map(type, objects.values())) if is_users(cls))
    defining = (getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in classes)
    view.running = list(dict.fromkeys([*(file for file, _ in view.stack), *filter(None, defining)]))
    view.files = list(dict.fromkeys([*view.running, *filter(None, modules)]))
    packages = (_package(frame) for frame in _stack())
    view.drivers = sorted({_DRIVERS[package] for package in packages if package in _DRIVERS})
    if iterator is not None:
        dataset = SERVED_DATASET(iterator)
        loaders = (name for name, value in objects.items() if _is(value, DataLoader) and value.dataset is dataset)
        view.loader = next(loaders, None)
    view.facts = {**facts, "live": list(roots | live), "outside": list(outside)}
    return view


def _callable(value: Any) -> str | None:
    """What tells it from another that the same name could stand for."""
    value = value.__func__ if _is(value, MethodType) else value
    if _is(value, FunctionType):
        return f"{value.__name__}:{value.__code__.co_firstlineno}"
    return f"a {type(value).__name__}" if _is(value, nn.Module) else code_name(value)


def _frames() -> list[FrameType]:
    """The user's or, where the script is part of an installed package, that package's. Not those of a launcher."""
    main = vars(sys.modules["__main__"])
    package = (main.get("__package__") or "").partition(".")[0]
    frames = users_frames() or [frame for frame in _stack() if _package(frame) in (package, "__main__")][::-1]
    if len(frames) > 1 and frames[0].f_code.co_filename == "<string>" and "spawn_main" in frames[0].f_globals:
        return frames[1:]
    return frames[next((depth for depth, frame in enumerate(frames) if frame.f_globals is main), 0) :]


def _stack() -> Iterator[FrameType]:
    return stack(inspect.currentframe())


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _roots(
    found: dict[str, Variable], frames: list[FrameType], optimizer: object, also: Collection[str]
) -> dict[str, Any]:
    """The live variables, and the trainers on the stack. Each object goes by the outermost variable that holds it.

    After `trainer.fit(model)` the script may read neither of the two again, and yet both are in use.
    """
    trainers = _trainers()
    in_trainers = [value for _, value in reach(trainers) if not _is(value, _CONTAINERS)]
    in_use = set(map(id, in_trainers)) | {id(v.value) for v in found.values() if v.is_live and not is_leaf(v.value)}
    roots = {name: v.value for name, v in found.items() if v.is_live or name in also or id(v.value) in in_use}
    # A checkpoint that is still in a variable shares the optimizer's tensors, and must not be what names them.
    roots = dict(sorted(roots.items(), key=lambda root: _may_be_checkpoint(root[1])))
    roots = _without_aliases(roots, found, frames)
    held = set(map(id, roots.values()))
    if optimizer is not None and not trainers and id(optimizer) not in held:  # As in `self.optimizer`.
        held |= {id(value) for _, value in reach(roots) if value is optimizer}
    model = next((value for value in in_trainers if is_module(value)), None)
    unnamed = {f"trainer:{type(value).__name__}": value for value in (model, *trainers.values(), optimizer)}
    return roots | {name: value for name, value in unnamed.items() if value is not None and id(value) not in held}


def _without_aliases(roots: dict[str, Any], found: dict[str, Variable], frames: list[FrameType]) -> dict[str, Any]:
    """An object must have one name at every moment, so not that of a variable which comes and goes.

    Such are those that a loop assigns, and those of inner functions, if an outer variable reaches their object.
    """

    def rank(name: str) -> tuple[int, bool]:
        variable = found[name]
        depth = next((depth for depth, frame in enumerate(frames) if frame is variable.owner), 0)
        flow, place = flow_of(frames[depth].f_code), place_in_code(frames[depth])
        return depth, flow in variable.flows and flow.assigns_in_cycle(variable.bare, place)

    ranks = {name: rank(name) for name, value in roots.items() if not is_leaf(value)}
    owners = [name for name in ranks if _role(roots[name]) in (MODULE, OPTIMIZER, SCHEDULER)]
    for level in sorted({ranks[name] for name in owners} - {(0, False)}):
        outer = {name: value for name, value in roots.items() if ranks.get(name, level) < level}
        held = set(map(id, outer.values()))
        named = [name for name in owners if ranks[name] == level]
        if any(id(roots[name]) not in held for name in named):
            held |= {id(value) for _, value in reach(outer)}
        roots = {name: value for name, value in roots.items() if name not in named or id(value) not in held}
    return roots


def _may_be_checkpoint(value: Any) -> bool:
    """A dict, unless it is where the script keeps its modules or optimizers."""
    return _is(value, dict) and not any(_is(item, (nn.Module, torch.optim.Optimizer)) for item in dict.values(value))


def _trainers() -> dict[str, Any]:
    """The outermost object whose method is running, for each trainer's package."""
    found = {}
    for frame in _stack():
        if _package(frame) in _DRIVERS and (owner := get_locals(frame).get("self")) is not None:
            found[_DRIVERS[_package(frame)]] = owner
    return {type(owner).__name__: owner for owner in found.values()}


def _things(objects: dict[str, Any]) -> Iterator[tuple[str, Thing]]:
    modules = [value for value in objects.values() if is_module(value)]
    optimizers = (value for value in objects.values() if _is(value, torch.optim.Optimizer))
    parameters: list[Tensor] = [tensor for module in modules for tensor in nn.Module.parameters(module, recurse=False)]
    parameters += (tensor for optimizer in optimizers for tensor in steps.parameters_of(optimizer))
    buffers = (tensor for module in modules for tensor in nn.Module.buffers(module, recurse=False))
    weights = {id(tensor) for tensor in (*parameters, *buffers)}
    addresses = set(map(place_of, parameters))
    shufflers = {id(vars(value).get("generator")) for value in objects.values() if _is(value, (DataLoader, Sampler))}
    shapes = {tensor.shape for tensor in parameters if not nn.parameter.is_lazy(tensor) and tensor.dim() > 1}
    for name, value in objects.items():
        if id(value) in weights or id(value) in shufflers:
            role = WEIGHT if id(value) in weights else SHUFFLER
        elif _is(value, Tensor) and place_of(value) in addresses:
            role = ALIAS
        elif _is(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_nested:
            role = (
                COPY if value.is_floating_point() and value.shape in shapes else ARRAY if value.numel() > 1 else OTHER
            )
        elif type(value) not in (dict, list, tuple):
            role = _role(value)
        elif len(value) > 16:
            role = ARRAY
        else:
            continue
        yield name, Thing(role, type(value).__name__, is_users(type(value)))


def _role(value: object) -> str:
    if is_generator(value):
        return GENERATOR
    for bases, role in (
        (nn.Module, MODULE),
        (torch.optim.Optimizer, OPTIMIZER),
        (torch.optim.lr_scheduler.LRScheduler, SCHEDULER),
        (torch.amp.GradScaler, SCALER),
        ((DataLoader, Dataset, Sampler), DATA),
        (np.ndarray, ARRAY),
    ):
        if _is(value, bases):
            return role
    return UNSEEN if form_of(value) in OPAQUE else OTHER


def _is(value: object, classes: Any) -> bool:
    """Unlike `isinstance`, it asks nothing of the value."""
    return issubclass(type(value), classes)


def name_of(target: object) -> str:
    """By which the script's variables reach this object."""
    found = {name: variable for name, variable in variables(_frames()).items() if variable.is_bound}
    roots = {name: variable.value for name, variable in found.items()}
    direct = (name for name, value in roots.items() if value is target)
    deeper = (name for name, value in reach(roots | _trainers()) if value is target)
    return next(direct, None) or next(deeper, type(target).__name__)


def users_line() -> tuple[str, int] | None:
    """The innermost."""
    frames = users_frames()
    return (frames[-1].f_code.co_filename, frames[-1].f_lineno) if frames else None


def epoch_count() -> int | None:
    """The value of a variable that is called `epoch` or the like, which tells how long to compare and no more."""
    for frame in users_frames():
        for name, value in get_locals(frame).items():
            if type(value) is int and _EPOCH.fullmatch(name):
                return value
    return None


def write(view: View, path: Path) -> None:
    """Whole or not at all, since the process may be killed at any time."""
    part = path.with_suffix(".part")
    part.write_text(json.dumps(vars(view)))
    os.replace(part, path)


def read(path: Path) -> View | None:
    if not path.exists():
        return None
    view = View(**json.loads(path.read_text()))
    view.values = {name: Value(*fields) for name, fields in view.values.items()}
    view.variables = {name: Identifier(*fields) for name, fields in view.variables.items()}
    view.things = {name: Thing(*fields) for name, fields in view.things.items()}
    return view
